"""im2col and col2im on GPUs: one set of kernels for CUDA, OpenCL and GLSL."""
