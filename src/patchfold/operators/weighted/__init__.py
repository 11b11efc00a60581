"""Windows with a weight of their own for each tap: adaptive convolution, its transpose, and correlation."""
