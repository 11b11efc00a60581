"""Window reductions on the CPU."""
