"""Building GPU kernels, and printing them in each C-like dialect."""
