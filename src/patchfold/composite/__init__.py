"""What is built from operators: convolution, and tiled inference."""
