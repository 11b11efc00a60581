"""Kernels in which one thread computes a tile of results in registers. GPUs run them; so can a CPU."""
