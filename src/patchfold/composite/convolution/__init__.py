"""Convolution by GEMM. The product is the array library's own; a backend does everything around it."""

from typing import Any

from patchfold.composite.convolution import forward, program, transposed
from patchfold.composite.convolution.shapes import LayerOptions


def convolve(options: LayerOptions, x: Any, weight: Any, bias: Any) -> Any:
    """In either direction, on arrays that hold values."""
    compute = transposed.deconvolve if options.transposed else forward.convolve
    return program.run(compute, options, x, weight, bias)
