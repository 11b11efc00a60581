"""The CPU backend: vector code generated through llvmlite. Importing this package loads no compiler."""
