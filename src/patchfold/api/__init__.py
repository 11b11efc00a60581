"""The public functions. Each names its options, and hands the call to the library of its first array."""
