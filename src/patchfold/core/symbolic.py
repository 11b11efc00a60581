"""Shapes whose sizes may be a compiler's symbols."""

from collections.abc import Sequence
from typing import Any

from patchfold.core import parsing
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import resolve
from patchfold.core.window import Shape, WindowOptions

_SYMBOLS = ("SymInt", "_DimExpr")  # PyTorch's and JAX's


def is_concrete(shape: Sequence[Any]) -> bool:
    return {*map(type, shape)} <= {int}


def parse_shape(shape: Any) -> Shape:
    """A compiler's symbols pass as they are. Reading one as an int would fix it at its present value."""
    has_symbols = isinstance(shape, tuple | list) and any(type(size).__name__ in _SYMBOLS for size in shape)
    return tuple(shape) if has_symbols else parsing.parse_shape(shape)


def window_counts(window: WindowOptions, shape: Shape) -> Shape:
    """Symbolic sizes get closed forms, which a compiler can simplify and need not guard."""
    if is_concrete(shape):
        return resolve(shape, *window).windows
    counts = []
    for dim, size in enumerate(window.split(shape)[2]):
        stride, extent = window.stride[dim], window.dilation[dim] * (window.kernel[dim] - 1) + 1
        if window.padding == "same" or (window.padding == "cover" and extent <= stride):
            count = (size + stride - 1) // stride
        elif window.padding == "cover":
            count = (size - extent + stride - 1) // stride + 1 if size >= extent else 1
        else:
            padding = 0 if isinstance(window.padding, str) else sum(window.padding[dim])
            count = (size + padding - extent) // stride + 1
        if count < 1:
            raise GeometryError(
                f"no window fits spatial axis {dim} of shape {shape}: the kernel spans {extent} elements; "
                'use a smaller kernel, more padding, or padding="cover"'
            )
        counts.append(count)
    return tuple(counts)


def cols_shape(window: WindowOptions, shape: Sequence[int]) -> Shape:
    return window.cols_shape(shape, window_counts(window, tuple(shape)))
