"""The derivatives of im2col and col2im. Both are linear, and each is the other's transpose.

A col2im is ``fold(weights · cols) / divisor + bias``, so its transpose is ``weights · unfold(g / divisor)``.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

from patchfold.core.dtypes import DType
from patchfold.core.window import Shape, WindowOptions
from patchfold.frameworks import requests
from patchfold.frameworks.library import Library
from patchfold.frameworks.requests import Folding, Unfolding


def unfold_tangent(
    lib: Library, request: Unfolding, tangent: Any, append_zero: Callable[[Any, int], Any]
) -> Any:
    """The pad value and the appended ones are constants."""
    window = request.window
    cols = lib.unfold(Unfolding(window._replace(append_ones=False), request.backend), tangent)
    return append_zero(cols, window.entry_axis(cols.ndim)) if window.append_ones else cols


def unfold_transpose(lib: Library, request: Unfolding, shape: Shape, gradient: Any) -> Any:
    return lib.fold(Folding(request.window, shape, lib.dtype(gradient), request.backend), gradient)


def fold_transpose(lib: Library, request: Folding, dtype: DType, weights: Any, gradient: Any) -> Any:
    """The gradient of the columns, whose type is ``dtype``."""
    window = request.window._replace(append_ones=False)
    gradient = gradient.real if dtype.kind != "c" and request.dtype.kind == "c" else gradient
    accumulator = requests.accumulator(request, dtype, fractional=True)
    if request.taper is None:
        table = lib.table(weights, accumulator, gradient)
    else:
        table = _taper(lib, request, accumulator, gradient)
    if request.reduce != "sum":
        window = window._replace(pad_mode="constant")
        gradient = gradient * _reciprocal_divisor(lib, request, table, accumulator, gradient)
    if table is None:
        cols = lib.unfold(Unfolding(window, request.backend), lib.cast(gradient, dtype))
    else:
        cols = lib.unfold(Unfolding(window, request.backend), gradient)
        cols = lib.cast(cols * _per_entry(lib, window, window.split(request.shape)[1], table), dtype)
    return lib.append(cols, window.entry_axis(cols.ndim), 0) if request.window.append_ones else cols


def bias_transpose(lib: Library, request: Folding, shape: Shape, dtype: DType, gradient: Any) -> Any:
    window, ndim = request.window, len(request.shape)
    kept = (
        (ndim - 1 if window.channels_last else ndim - window.rank - 1) if window.channels and shape else None
    )
    gradient = gradient.real if dtype.kind != "c" and request.dtype.kind == "c" else gradient
    return lib.cast(gradient.sum(tuple(dim for dim in range(ndim) if dim != kept)).reshape(shape), dtype)


def _one_plane(window: WindowOptions) -> WindowOptions:
    return window._replace(
        layout="patches", channels=False, channels_last=False, pad_mode="constant", append_ones=False
    )


def _taper(lib: Library, request: Folding, accumulator: DType, like: Any) -> Any:
    """As the col2im of one window of ones, since a CUDA graph cannot capture the library's own upload."""
    kernel, ones = request.window.kernel, (1,) * request.window.rank
    window = _one_plane(request.window)._replace(padding="valid", dilation=ones, flip=False)
    patch = lib.xp.broadcast_to(lib.one(accumulator, like), (*ones, *kernel))
    return lib.fold(Folding(window, kernel, lib.dtype(patch), request.backend, taper=request.taper), patch)


def _reciprocal_divisor(lib: Library, request: Folding, table: Any, accumulator: DType, like: Any) -> Any:
    """One plane of it, which broadcasts against the image; 0 where the divisor is."""
    window, spatial = _one_plane(request.window), request.window.split(request.shape)[2]
    if table is None:
        table = lib.one(accumulator, like)
    elif request.reduce == "wola":
        table = table * table
    patches = lib.xp.broadcast_to(table, requests.cols_shape(window, spatial))
    divisor = lib.fold(Folding(window, spatial, lib.dtype(patches), request.backend), patches)
    reciprocal = lib.xp.where(divisor == 0, 0, 1 / divisor)
    return reciprocal[..., None] if request.window.channels_last else reciprocal


def _per_entry(lib: Library, window: WindowOptions, channels: int, table: Any) -> Any:
    """The weights, to broadcast against the columns."""
    table = table[..., None] if window.channels_last else table
    if window.layout == "patches":
        return table
    entries = lib.xp.broadcast_to(table, window.join((), channels, window.kernel))
    count = channels * math.prod(window.kernel)
    return entries.reshape((count, 1) if window.layout == "columns" else (count,))


def linear_part(request: Folding) -> Folding:
    """For tangents: the fill is a constant."""
    return dataclasses.replace(request, fill=0)


def batched(request: Folding, size: int) -> Folding:
    """With one more batch axis in front."""
    return dataclasses.replace(request, shape=(size, *request.shape))
