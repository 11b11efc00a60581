"""im2col and col2im in a framework's own operations, for exported graphs and devices with no backend.

They go one axis at a time, by tables of indices, so sums agree with the kernels' only to rounding.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.geometry import Axis, place
from patchfold.core.library import Library
from patchfold.core.operator import Arrays
from patchfold.core.padding import source_of
from patchfold.core.window import WindowOptions
from patchfold.operators.columns import arithmetic
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions


def unfold(lib: Library, options: UnfoldOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    (x,), window, shape = inputs, options.window, tuple(inputs[0].shape)
    (batch, channels, _), axes = window.split(shape), place(window, shape)
    planes, image = (*batch, channels), planar(lib, window, x)
    for dim, axis in enumerate(axes, len(planes)):
        if window.pad_mode == "constant":
            image = lib.append(image, dim, options.pad_value)
        image = lib.take(image, dim, _sources(lib, axis, window.pad_mode, window.flip, x))
    pairs = image.reshape((*planes, *(count for axis in axes for count in (axis.kernel, axis.windows))))
    first, end = len(planes), pairs.ndim
    grid = [*range(first), *range(first, end, 2), *range(first + 1, end, 2)]
    cols = lib.permute(pairs, [grid[dim] for dim in _stored_order(window, len(batch))])
    cols = cols.reshape(window._replace(append_ones=False).cols_shape(shape, [axis.windows for axis in axes]))
    return [lib.append(cols, window.entry_axis(cols.ndim), 1) if window.append_ones else cols]


def _combined(lib: Library, grid: Any, axes: Sequence[Axis], pad_mode: str, reduce: str) -> Any:
    """From a grid, ``(*planes, *taps, *windows)``, to ``(*planes, *spatial)``."""
    if (pad_mode, reduce) == ("constant", "sum") and (image := lib.overlap_add(grid, axes)) is not None:
        return image
    first = grid.ndim - 2 * len(axes)
    order = [*range(first), *(dim + by for dim in range(first, first + len(axes)) for by in (0, len(axes)))]
    counts = (axis.kernel * axis.windows for axis in axes)
    image = lib.permute(grid, order).reshape((*grid.shape[:first], *counts))
    for dim, axis in enumerate(axes, first):
        image = lib.scatter(image, dim, _sources(lib, axis, pad_mode, False, grid), axis.size, reduce)
    return image


def fold(lib: Library, options: FoldOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    cols, weights, bias = inputs
    window, reduce, axes = options.window, options.reduce, place(options.window, options.shape)
    accumulator, number = number_types(lib, options, cols, weights, bias)
    grid = lib.cast(_grid(lib, options, axes, cols), number)
    table = tap_weights(lib, options, weights, accumulator, cols)
    if table is None:
        table = lib.xp.broadcast_to(lib.one(accumulator, cols), window.kernel)
    else:
        per_tap = table.reshape((*window.kernel, *[1] * window.rank))
        grid = (grid if options.taper else lib.xp.where(per_tap == 0, 0, grid)) * per_tap
    if window.flip:
        grid = _flipped(lib, grid, grid.ndim - 2 * window.rank, window.kernel)
        table = _flipped(lib, table, 0, window.kernel)
    pad_mode = window.pad_mode if reduce == "sum" else "constant"
    total = _combined(lib, grid, axes, pad_mode, reduce if reduce in ("max", "min") else "sum")

    def summed(shares: Any) -> Any:
        shares = shares.reshape((1, *window.kernel, *[1] * window.rank))
        spread = lib.xp.broadcast_to(shares, (1, *window.kernel, *(axis.windows for axis in axes)))
        return _combined(lib, spread, axes, pad_mode, "sum")

    return [finished(lib, options, total, table, summed, bias, outs[0])]


def number_types(
    lib: Library, options: FoldOptions, cols: Any, weights: Any, bias: Any
) -> tuple[DType, DType]:
    """The accumulator, which is real; and the type of the sums."""
    fractional = weights is not None or (bias is not None and not dtypes.is_integer(lib.dtype(bias)))
    accumulator = lib.computable(options.arithmetic(lib.dtype(cols), False, fractional).accumulator, cols)
    return accumulator, np.result_type(
        accumulator, np.complex64
    ) if options.dtype.kind == "c" else accumulator


def tap_weights(lib: Library, options: FoldOptions, weights: Any, accumulator: DType, like: Any) -> Any:
    if options.taper is None:
        return lib.table(weights, accumulator, like)
    return lib.constant(arithmetic.taper(options.taper, options.window.kernel, accumulator), like)


def finished(
    lib: Library,
    options: FoldOptions,
    total: Any,
    weights: Any,
    summed: Callable[[Any], Any],
    bias: Any,
    out: Any,
) -> Any:
    """The epilogue of `planar` totals. ``summed`` adds up on the image what is shaped like the weights."""
    window, reduce, number = options.window, options.reduce, lib.dtype(total)
    if bias is not None:
        bias = lib.table(bias, number, total).reshape((-1, *[1] * window.rank))
    if options.accumulate:
        onto = lib.cast(planar(lib, window, out), number)
        bias = onto if bias is None else bias + onto
    if reduce != "sum" or options.fill:
        shares = lib.cast(weights != 0, lib.dtype(weights)) if reduce == "sum" else weights
        divisor = summed(shares * shares if reduce == "wola" else shares)
        value = np.array(options.unchecked().fill or 0).astype(options.dtype)
        total = lib.xp.where(divisor == 0, lib.constant(value.astype(number), total), total)
    if reduce in ("mean", "wola"):
        total = _quotient(lib, total, lib.xp.where(divisor == 0, 1, divisor), bias)
    elif bias is not None:
        total = total + bias
    image = _stored(lib, total, options.dtype, options.saturate)
    image = lib.xp.moveaxis(image, -window.rank - 1, -1) if window.channels_last else image
    return image.reshape(options.shape)


def planar(lib: Library, window: WindowOptions, image: Any) -> Any:
    """As (*batch, channels, *spatial)."""
    batch, channels, spatial = window.split(tuple(image.shape))
    image = lib.xp.moveaxis(image, -1, len(batch)) if window.channels_last else image
    return image.reshape((*batch, channels, *spatial))


def _sources(lib: Library, axis: Axis, pad_mode: str, flip: bool, like: Any) -> Any:
    """The element that each (tap, window) reads, flattened; ``axis.size`` for constant padding."""
    taps, windows = lib.arange(axis.kernel, like), lib.arange(axis.windows, like)
    taps = axis.kernel - 1 - taps if flip else taps
    positions = taps[:, None] * axis.dilation + windows * axis.stride - axis.before
    return source_of(positions.reshape(-1), axis.size, pad_mode, outside=axis.size, xp=lib.xp)


def _stored_order(window: WindowOptions, batch: int) -> list[int]:
    """The dimensions of the grid, in the order that they have in the columns."""
    taps = list(range(batch + 1, batch + 1 + window.rank))
    windows = [dim + window.rank for dim in taps]
    entries = [*taps, batch] if window.channels_last else [batch, *taps]
    return [*range(batch), *(entries + windows if window.layout == "columns" else windows + entries)]


def _grid(lib: Library, options: FoldOptions, axes: Sequence[Axis], cols: Any) -> Any:
    window = options.window
    if window.append_ones:
        cols = cols[..., :-1, :] if window.layout == "columns" else cols[..., :-1]
    batch, channels, _ = window.split(options.shape)
    counts = (*batch, channels, *window.kernel, *(axis.windows for axis in axes))
    order = _stored_order(window, len(batch))
    return lib.permute(cols.reshape([counts[dim] for dim in order]), np.argsort(order).tolist())


def _flipped(lib: Library, array: Any, first: int, kernel: Sequence[int]) -> Any:
    for dim, taps in enumerate(kernel, first):
        array = lib.take(array, dim, taps - 1 - lib.arange(taps, array))
    return array


def _quotient(lib: Library, total: Any, divisor: Any, bias: Any) -> Any:
    if not dtypes.is_integer(lib.dtype(total)):
        return total / divisor if bias is None else total / divisor + bias
    whole = total // divisor if bias is None else total // divisor + bias
    return whole + lib.cast(2 * (total % divisor) + whole % 2 > divisor, lib.dtype(whole))  # ties to even


def _stored(lib: Library, total: Any, dtype: DType, saturate: bool) -> Any:
    number = lib.dtype(total)
    if dtypes.is_integer(dtype):
        low, high = dtypes.integer_range(dtype)
        if not dtypes.is_integer(number):
            # The type's largest value may round up, and out of range, as a float.
            top = float(number.type(high))
            top = top if top <= high else float(np.nextafter(number.type(high), number.type(0)))
            total = lib.xp.clip(lib.xp.round(lib.xp.nan_to_num(total)), float(low), top)
        elif saturate:
            least, most = dtypes.integer_range(number)
            total = lib.xp.clip(total, max(low, least), min(high, most))
    elif saturate:
        top = min(dtypes.largest_float(dtype), dtypes.largest_float(number))
        parts = [
            lib.xp.clip(part, -top, top)
            for part in ((total.real, total.imag) if dtype.kind == "c" else (total,))
        ]
        total = parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]
    return lib.cast(total, dtype)
