"""Code generation that the CPU and GPUs share: typed values, number formats and index arithmetic."""
