"""The GPU kernels, each written once for every dialect."""
