"""The GPU backends: one set of kernels, printed in each API's dialect and run by its thin runtime."""
