"""Source generation for GPU kernels: the builder, its dialects, and thread mapping."""
