"""Building vector code for LLVM."""
