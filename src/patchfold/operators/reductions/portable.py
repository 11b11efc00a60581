"""Window reductions in a framework's own operations, for exported graphs and devices with no backend.

Unlike the kernels, they stack each window's taps.
"""

import math
from typing import Any

import numpy as np

from patchfold.core import dtypes
from patchfold.core.library import Library
from patchfold.core.operator import Arrays
from patchfold.operators.reductions.options import SELECTIONS, ReduceOptions
from patchfold.operators.reductions.padded import Padded

# In a window's range. Even one outlier among 2**16 taps then gives a variance above 1, so the framework's own
# derivative, which multiplies by the unit, overflows only where the result does.
_UNITS = 2**9


class _Stack(Padded):
    def __init__(self, lib: Library, options: ReduceOptions, x: Any) -> None:
        super().__init__(lib, options, x)
        self.values, mask = self.stacked(self.cells(x, options.pad_value)), self.present()
        self.mask = lib.xp.ones_like(self.values) > 0 if mask is None else self.stacked(mask)
        self.count = self.mask.sum(0)

    def stacked(self, cells: Any) -> Any:
        return self.lib.xp.stack(list(self.taps(cells)))

    def total(self, terms: Any, where: Any) -> Any:
        return self.lib.xp.where(where, terms, self.lib.xp.zeros_like(terms)).sum(0)

    def selected(self) -> Any:
        """For each tap, whether it is the first that holds the selection."""
        lib, xp, options, count = self.lib, self.lib.xp, self.options, self.count
        dtype = lib.dtype(self.values)
        highest = dtypes.integer_range(dtype)[1] if dtypes.is_integer(dtype) else math.inf
        keys = xp.where(self.mask, lib.detached(self.values), xp.full_like(self.values, highest))
        ranks = {"min": 0 * count, "max": count - 1, "median": count // 2}
        rank = ranks.get(options.reduce, count * (options.rank < 0) + options.rank)
        rank = xp.where(rank < 0, 0, xp.where(rank < count, rank, count - 1))
        value = self.total(keys, xp.argsort(xp.argsort(keys, 0), 0) == rank)
        nans = keys != keys
        holds = xp.where(nans.any(0), nans, (keys == value) & self.mask)
        return holds & (xp.cumsum(holds, 0) == 1)


def _spread(stack: _Stack, values: Any, count: Any) -> Any:
    """The variance or its root, from offsets to the greatest tap, in a unit that keeps squares finite."""
    xp, fixed, is_root = stack.lib.xp, stack.lib.detached, stack.options.reduce == "std"
    halves = values / 2  # Their differences cannot overflow.
    offsets = xp.where(stack.mask, halves - xp.amax(xp.where(stack.mask, fixed(halves), -math.inf), 0), 0)
    unit = xp.amax(-fixed(offsets), 0) / _UNITS
    # The square of a small unit would underflow in a variance's gradient.
    unit = xp.where(unit > (0 if is_root else 1), unit, 1)
    offsets = offsets / unit
    variance = stack.total((offsets - offsets.sum(0) / count) ** 2, stack.mask) / count
    if not is_root:
        return 4 * variance * unit * unit
    # A flat window's gradient is 0.
    root = xp.where(variance == 0, 0, xp.where(variance == 0, 1, variance) ** 0.5)
    return _unscaled(stack.lib, root * unit, 0.5)


def _unscaled(lib: Library, scaled: Any, scale: float) -> Any:
    """XLA divides by way of a reciprocal, whose rounding could take the largest float to infinity."""
    fixed, limit = lib.detached(scaled), dtypes.largest_float(lib.dtype(scaled)) * scale
    excess = lib.xp.where(abs(fixed) < math.inf, fixed - lib.xp.clip(fixed, -limit, limit), 0)
    return (scaled - excess) / scale


def _statistic(stack: _Stack) -> Any:
    values, name = stack.lib.cast(stack.values, stack.number), stack.options.reduce
    if name == "sum":
        return stack.total(values, stack.mask)
    count = stack.lib.cast(stack.lib.xp.where(stack.count > 0, stack.count, 1), stack.number)
    if name == "mean":
        mean = stack.total(values * stack.scale, stack.mask) / count
        return mean if stack.scale == 1 else _unscaled(stack.lib, mean, stack.scale)
    return _spread(stack, values, count)


def reduce(lib: Library, options: ReduceOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    stack = _Stack(lib, options, inputs[0])
    selects = options.reduce in SELECTIONS
    result = stack.total(stack.values, stack.selected()) if selects else _statistic(stack)
    result = lib.cast(result, options.dtype)
    return [result if dtypes.is_integer(options.dtype) else lib.xp.where(stack.count > 0, result, math.nan)]


def sources(lib: Library, options: ReduceOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    stack, (batch, _, spatial) = _Stack(lib, options, inputs[0]), options.window.split(inputs[0].shape)
    numbers = lib.arange(math.prod(spatial), inputs[0]).reshape(
        options.window.join([1] * len(batch), 1, spatial)
    )
    from_one = stack.total(stack.stacked(stack.cells(numbers + 1)), stack.selected())
    return [lib.cast(from_one - 1, np.dtype(np.int32))]


def source_sums(lib: Library, options: ReduceOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    y, sources, x = inputs
    sums = lib.scatter(y.reshape(-1), 0, flat_indices(lib, options, x, sources), math.prod(x.shape), "sum")
    return [sums.reshape(x.shape)]


def flat_indices(lib: Library, options: ReduceOptions, x: Any, sources: Any) -> Any:
    """Of the sources in the flattened image, or its size for padding."""
    window, (batch, channels, spatial) = options.window, options.window.split(x.shape)
    plane, shape = math.prod(spatial), window.join(batch, channels, [1] * window.rank)
    planes = lib.arange(math.prod(batch) * channels, x).reshape(shape)
    if window.channels_last:
        firsts = planes // channels * (channels * plane) + planes % channels
        indices = firsts + lib.cast(sources, lib.dtype(planes)) * channels
    else:
        indices = planes * plane + sources
    may_lack = window.pad_mode in ("constant", "ignore") or options.skip_nan
    return (lib.xp.where(sources < 0, math.prod(x.shape), indices) if may_lack else indices).reshape(-1)
