"""The weight of each tile, and of the tiles before it: known in advance for a taper, tallied for an array."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from patchfold.composite.tiling.grid import Line
from patchfold.composite.tiling.merging import merge
from patchfold.composite.tiling.merging.rules import Rule
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.strips import Strip, shifted
from patchfold.core import parsing
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import GeometryError
from patchfold.core.view import View, repeated, restrided, sliced
from patchfold.core.window import Shape
from patchfold.operators.columns import arithmetic
from patchfold.operators.columns.options import check_weights
from patchfold.runtime.arguments import host_copy

# A taper's name, an array on the host, or None if all are equal.
Weights = str | Array | None

# Runs in the interior are all alike, and an axis has only a few other kinds.
_TABLES_KEPT = 64
# NumPy's Blackman window ends in -1.4e-17, which means 0.
_ROUNDING = 2.0**-23
# Of the greatest weight. In float32, the reciprocal of a smaller one could overflow.
_LEAST_WEIGHT = 2.0**-100


def parse_weights(weights: Any, kernel: Shape, core: Shape) -> Weights:
    """An array comes back with the shape of the core."""
    if weights is None:
        return None
    if isinstance(weights, str):
        return parsing.parse_choice(weights, "weights", arithmetic.TAPERS)
    table = host_copy(weights, "weights")
    check_weights(table.shape, table.dtype, core if table.shape == core else kernel)
    rims = np.subtract(table.shape, core) // 2
    kept = map(slice, rims, rims + core)
    values = table[*kept].astype(np.float32 if table.dtype == np.float32 else np.float64, copy=False)
    low, high = float(values.min()), float(values.max())
    if not (0 < high < np.inf and low >= -_ROUNDING * high):
        raise GeometryError(
            f"weights run from {low} to {high}; they must be finite, not negative, and not all 0"
        )
    return None if low == high else np.maximum(values, 0, out=values) if low < 0 else values


def resampled(values: Array, lines: Sequence[Line]) -> Array:
    """If the function scaled the tiles, each tap takes the nearest weight."""
    for dim, (given, line) in enumerate(zip(values.shape, lines, strict=True)):
        if given != line.kernel:
            values = values.take((2 * np.arange(line.kernel) + 1) * given // (2 * line.kernel), dim)
    return values


class Taper:
    """A product of one profile per axis, each scaled so that the tiles on an element sum to 1.

    The tiles before one are then the earlier rows of tiles, and the earlier tiles of its own row.
    """

    def __init__(
        self, place: Place, lines: Sequence[Line], name: str | None, reduce: str, dtype: DType
    ) -> None:
        self.lines, self.rule, self.on_host = lines, Rule(reduce, separable=True), place.on_host
        kept = functools.lru_cache(_TABLES_KEPT)
        self._nearby, shares = kept(_nearby), kept(functools.partial(_shares, name, reduce))
        self._across = kept(functools.partial(_across, place, shares, dtype))
        self._down = kept(functools.partial(_down, place, shares, dtype))

    def add(self, row: Sequence[Strip], strip: Strip, source: View, target: View) -> None:
        """Both are ``[*planes, *taps, tiles, taps]``. ``row`` has one tile of each axis before the last."""
        repeats = 1
        for dim in range(len(source.shape) - len(self.lines) - 1):
            if _is_interleaved(source, dim) and _is_interleaved(
                target, dim
            ):  # Whole pixels make longer vectors.
                repeats *= source.shape[dim]
                source, target = _by_pixels(source, dim), _by_pixels(target, dim)
        across = self._across(*self._nearby(self.lines[-1], strip), repeats)
        down = self._down(*map(self._nearby, self.lines, row))
        merge(self.rule, target, source, across, down, overlapping=self.on_host)


def _nearby(line: Line, strip: Strip) -> tuple[Line, Strip]:
    """With only the tiles that overlap it, a strip looks like most others, and shares their table."""
    cells = line.inside(line.cells(strip.tiles))
    near = line.touching(cells)
    return line.part(cells, near), Strip(shifted(strip.tiles, -near.start), strip.taps)


def _shares(name: str | None, reduce: str, line: Line, strip: Strip) -> Array:
    """``[2, tiles, taps]``: each tile's share of an element, and that of the tiles before it."""
    taps, starts = np.arange(line.kernel), [line.start(tile) - line.first for tile in range(line.tiles)]
    if reduce == "nearest":  # Every taper falls with the distance from the centre, which is exact.
        profile = np.ones(line.kernel) if name is None else line.kernel - abs(2.0 * taps + 1 - line.kernel)
    elif name is None or reduce != "mean":
        profile = np.ones(line.kernel)
    else:
        profile = arithmetic.taper(name, (line.kernel,), np.dtype(np.float64))
    total, before = np.zeros(starts[-1] + line.kernel), np.empty((line.tiles, line.kernel))
    combine = np.maximum if reduce == "nearest" else np.add
    for tile, start in enumerate(starts):
        before[tile] = under = total[start : start + line.kernel]
        combine(under, profile, out=under)
    kept = np.ix_(strip.tiles, strip.taps)
    weight, before, total = profile[strip.taps], before[kept], total[np.add.outer(starts, taps)[kept]]
    if reduce == "nearest":  # Only the first of the greatest counts.
        return np.stack([(weight == total) & (weight > before), np.zeros_like(before)])
    return np.stack([weight / total, before / total])


def _across(place: Place, shares: Any, dtype: DType, line: Line, strip: Strip, repeats: int) -> View:
    return place.upload(shares(line, strip).astype(dtype).repeat(repeats, 2))


def _down(place: Place, shares: Any, dtype: DType, *axes: tuple[Line, Strip]) -> View:
    """``[2, *taps, 1, 1]``: the same two for a whole row of tiles."""
    weight, before = np.ones(()), np.zeros(())
    for line, strip in axes:
        own, earlier = shares(line, strip)[:, 0]
        weight, before = weight[..., None] * own, before[..., None] + weight[..., None] * earlier
    return place.upload(np.stack([weight, before]).astype(dtype)[..., None, None])


def _is_interleaved(view: View, dim: int) -> bool:
    shape, strides = view.signature[:2]
    return shape[dim] > 1 and strides[-1] == shape[dim] * strides[dim]


def _by_pixels(view: View, dim: int) -> View:
    shape, strides = map(list, view.signature[:2])
    shape[dim], shape[-1], strides[-1] = 1, shape[-1] * shape[dim], strides[dim]
    return restrided(view, shape, strides)


class Table:
    """Any array of weights. What the earlier tiles weighed is kept for each element, beside the image."""

    def __init__(self, place: Place, lines: Sequence[Line], values: Array, reduce: str, dtype: DType) -> None:
        values = resampled(values, lines)
        if reduce != "nearest":
            least, most = float(values.min()), float(values.max())
            shares = np.divide(values, most, dtype=np.result_type(values, dtype))
            has_tiny = least <= most * _LEAST_WEIGHT
            values = np.maximum(shares, _LEAST_WEIGHT) * (values > 0) if has_tiny else shares
        self.reduce, self.on_host = reduce, place.on_host
        self.table = place.upload(np.ascontiguousarray(values, dtype))

    def add(self, row: Sequence[Strip], strip: Strip, source: View, target: View, before: View) -> None:
        """As `Taper.add`. With several planes, the strip must not overlap itself."""
        weights = repeated(sliced(self.table, 0, *(each.taps for each in (*row, strip))), len(row), 1)
        if target.shape == before.shape:
            merge(Rule(self.reduce, tallies=True), target, source, weights, before, overlapping=self.on_host)
        else:
            merge(Rule(self.reduce), target, source, weights, before)
            merge(Rule(self.reduce, merges=False, tallies=True), before, before, weights, before)
