"""Window reductions: the median, rank, extremes, sum, mean and variance of each window."""
