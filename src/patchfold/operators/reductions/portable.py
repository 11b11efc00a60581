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


def reduce(lib: Library, options: ReduceOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    stack, name = _Stack(lib, options, inputs[0]), options.reduce
    if name in SELECTIONS:
        result = stack.total(stack.values, stack.selected())
    else:
        values, count = lib.cast(stack.values, stack.number), lib.xp.where(stack.count > 0, stack.count, 1)
        result = stack.total(values, stack.mask)
        result = result if name == "sum" else result / count
    if name in ("var", "std"):
        deviations = lib.xp.where(stack.mask, values - result, 0)
        result = ((deviations - deviations.sum(0) / count) ** 2 * stack.mask).sum(0) / count
    if name == "std":  # so that a flat window's gradient is 0
        result = lib.xp.where(result == 0, 0, lib.xp.where(result == 0, 1, result) ** 0.5)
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
