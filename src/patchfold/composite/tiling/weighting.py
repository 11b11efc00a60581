"""The weight of each tile, and of the tiles before it: known in advance for a taper, tallied for an array."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from patchfold.composite.tiling import merging
from patchfold.composite.tiling.grid import Line
from patchfold.composite.tiling.merging.rules import Rule
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.strips import Part, Strip
from patchfold.core import parsing
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import GeometryError
from patchfold.core.view import View, repeated, restrided, sliced
from patchfold.core.window import Shape
from patchfold.operators.columns import arithmetic
from patchfold.operators.columns.options import check_weights
from patchfold.runtime.arguments import argument, host_copy


class Resident(NamedTuple):
    """Positive float32 weights in a tensor or a CuPy array. Fetching them takes as long as blending does."""

    values: Any


# A taper's name, an array, or None if all are equal.
Weights: TypeAlias = str | Array | Resident | None
# Merges one strip, given a part for each axis, and the addresses of the source, the target and any tallies.
Merger: TypeAlias = Callable[[Sequence[Part], int, list[int]], None]

# Runs in the interior are all alike, and an axis has only a few other kinds.
_TABLES_KEPT = 64
# Tables of up to so many weights, as for a row of 256³ tiles, also serve later calls.
_SMALL_TABLE = 2**16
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
    if _can_stay(weights, core):
        return Resident(weights)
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


def _can_stay(weights: Any, core: Shape) -> bool:
    _, adapter, view = argument(weights, "weights")
    if adapter.namespace in (None, np) or (view.shape, view.dtype) != (core, np.dtype(np.float32)):
        return False
    low, high = float(weights.min()), float(weights.max())
    return max(1.0, high) * _LEAST_WEIGHT < low < high


def on_host(weights: Weights) -> str | Array | None:
    return host_copy(weights.values, "weights") if isinstance(weights, Resident) else weights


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
        self.place, self.rank, self.rule = place, len(lines), Rule(reduce, separable=True)
        kept, uploaded = (
            functools.lru_cache(_TABLES_KEPT),
            functools.partial(_uploaded, place, name, reduce, dtype),
        )
        self._across, self._down = (
            kept(functools.partial(uploaded, _across)),
            kept(functools.partial(uploaded, _down)),
        )

    def merger(self, parts: Sequence[Part], source: View, target: View) -> Merger:
        """For all strips of this size. Both views are ``[*planes, *taps, tiles, taps]``."""
        repeats, across, down, stream = 1, self._across, self._down, self.place.stream
        for dim in range(len(source.shape) - self.rank - 1):
            # Whole pixels make longer vectors.
            if _is_interleaved(source, dim) and _is_interleaved(target, dim):
                repeats *= source.shape[dim]
                source, target = _by_pixels(source, dim), _by_pixels(target, dim)

        def tables(parts: Sequence[Part]) -> tuple[View, View]:
            *row, last = [part.nearby for part in parts]
            return across(repeats, last), down(1, *row)

        prepared = merging.prepare(self.rule, target, source, *tables(parts), overlapping=self.place.on_host)
        launch = prepared.by_address()

        def merge(parts: Sequence[Part], source: int, targets: list[int]) -> None:
            own, row = tables(parts)
            launch([targets[0], source, own.address, row.address], stream)

        return merge


def _uploaded(
    place: Place,
    name: str | None,
    reduce: str,
    dtype: DType,
    combine: Any,
    repeats: int,
    *axes: tuple[Line, Strip],
) -> View:
    size = repeats * math.prod(len(strip.tiles) * len(strip.taps) for _, strip in axes)
    table = _small_table if size <= _SMALL_TABLE else _table
    return place.upload(table(name, reduce, dtype, combine, repeats, *axes))


def _table(
    name: str | None, reduce: str, dtype: DType, combine: Any, repeats: int, *axes: tuple[Line, Strip]
) -> Array:
    table: Array = combine(*(_shares(name, reduce, *axis) for axis in axes))
    return table.astype(dtype).repeat(repeats, -1)


_small_table = functools.lru_cache(_TABLES_KEPT)(_table)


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


def _across(shares: Array) -> Array:
    return shares


def _down(*shares: Array) -> Array:
    """``[2, *taps, 1, 1]``: the same two for a whole row of tiles."""
    weight, before = np.ones(()), np.zeros(())
    for (own,), (earlier,) in shares:
        weight, before = weight[..., None] * own, before[..., None] + weight[..., None] * earlier
    return np.stack([weight, before])[..., None, None]


def _is_interleaved(view: View, dim: int) -> bool:
    shape, strides = view.signature[:2]
    return shape[dim] > 1 and strides[-1] == shape[dim] * strides[dim]


def _by_pixels(view: View, dim: int) -> View:
    shape, strides = map(list, view.signature[:2])
    shape[dim], shape[-1], strides[-1] = 1, shape[-1] * shape[dim], strides[dim]
    return restrided(view, shape, strides)


class Table:
    """For an array of weights, or if tiles may be skipped. What the earlier tiles weighed is then tallied."""

    def __init__(
        self, place: Place, lines: Sequence[Line], weights: Weights, reduce: str, dtype: DType
    ) -> None:
        self.place, self.reduce = place, reduce
        if isinstance(weights, Resident):
            given = argument(weights.values, "weights").view
            kernel = tuple(line.kernel for line in lines)
            if (given.shape, given.dtype, given.device) == (kernel, dtype, place.device):
                # By an array, since on a GPU PyTorch would multiply by the reciprocal of a number.
                self.table = argument(weights.values / weights.values.max(), "weights").view
                return
        held = on_host(weights)
        values = resampled(held, lines) if isinstance(held, np.ndarray) else _tapered(held, lines, reduce)
        if reduce != "nearest":
            least, most = float(values.min()), float(values.max())
            shares = np.divide(values, most, dtype=np.result_type(values, dtype))
            has_tiny = least <= most * _LEAST_WEIGHT
            values = np.maximum(shares, _LEAST_WEIGHT) * (values > 0) if has_tiny else shares
        self.table = place.upload(np.ascontiguousarray(values, dtype))

    def merger(self, parts: Sequence[Part], source: View, target: View, before: View) -> Merger:
        """As `Taper.merger`. With several planes, a strip must not overlap itself."""
        table, stream = self.table, self.place.stream
        weights = repeated(sliced(table, 0, *(range(part.size[1]) for part in parts)), len(parts) - 1, 1)
        at_once = target.shape == before.shape
        rule, overlapping = Rule(self.reduce, tallies=at_once), at_once and self.place.on_host
        launch = merging.prepare(rule, target, source, weights, before, overlapping=overlapping).by_address()
        only_tallies = Rule(self.reduce, merges=False, tallies=True)
        tally = (
            None if at_once else merging.prepare(only_tallies, before, before, weights, before).by_address()
        )

        def merge(parts: Sequence[Part], source: int, targets: list[int]) -> None:
            target, before = targets
            weights = table.address + sum(
                [part.tap * step for part, step in zip(parts, table.strides, strict=True)]
            )
            launch([target, source, weights, before], stream)
            if tally:
                tally([before, before, weights, before], stream)

        return merge


def _tapered(name: str | None, lines: Sequence[Line], reduce: str) -> Array:
    """Each profile is made exactly symmetric, so that two tiles at one distance from an element tie."""
    if name is None or reduce in ("max", "min"):
        return np.ones([line.kernel for line in lines], np.float32)
    profiles = (arithmetic.taper(name, (line.kernel,), np.dtype(np.float64)) for line in lines)
    product: Array = functools.reduce(np.multiply.outer, [each + each[::-1] for each in profiles])
    return product
