"""Emit LLVM vector code: the builder, loads and stores, transposes, prefetches and streaming stores."""
