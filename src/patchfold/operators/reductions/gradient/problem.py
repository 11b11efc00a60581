"""A selection's gradient as kernels see it. Strides are in elements on a GPU, and in bytes on the CPU."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from patchfold.codegen import axes
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.dtypes import DType
from patchfold.core.geometry import place
from patchfold.core.view import ArraySignature
from patchfold.operators.reductions.options import ReduceOptions


class Dimension(NamedTuple):
    size: Any
    windows: Any
    y: Any  # strides
    sources: Any
    result: Any
    window: axes.Window | None  # of a spatial axis


class Problem(NamedTuple):
    dimensions: tuple[Dimension, ...]  # in the arrays' order
    pad_mode: str
    dtypes: tuple[DType, ...]  # of the windows' gradients, their sources and the result


def lower(options: ReduceOptions, arrays: Sequence[ArraySignature], in_elements: bool) -> Problem:
    """``arrays`` are the windows' gradients, their sources and the result."""
    window, (y, _, result) = options.plain_window, arrays
    placed = (axes.Window.of(axis, window.pad_mode) for axis in place(window, result.shape))
    spatial = dict(zip(window.spatial_axes(len(result.shape)), placed, strict=True))

    def dimension(dim: int) -> Dimension:
        strides = (each.strides[dim] // (each.dtype.itemsize if in_elements else 1) for each in arrays)
        size, windows, *others = map(RuntimeArg, (result.shape[dim], y.shape[dim], *strides))
        return Dimension(size, windows, others[0], others[1], others[2], spatial.get(dim))

    dimensions = tuple(map(dimension, range(len(result.shape))))
    return Problem(dimensions, window.pad_mode, tuple(each.dtype for each in arrays))
