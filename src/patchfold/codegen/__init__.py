"""What the CPU and GPU generators share: typed values, number formats, and the arithmetic of a fold."""
