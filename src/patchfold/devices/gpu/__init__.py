"""The GPU backends: a thin runtime for each API, which compiles a kernel's source and launches it."""
