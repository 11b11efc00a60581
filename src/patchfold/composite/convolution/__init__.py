"""Convolution by GEMM. The product is the array library's own; a backend does everything around it."""

from patchfold.composite.convolution.forward import conv
from patchfold.composite.convolution.packing import pack_weights
from patchfold.composite.convolution.transposed import conv_transpose

__all__ = ["conv", "conv_transpose", "pack_weights"]
