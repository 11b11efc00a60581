"""The derivatives of window reductions, with no columns.

A selection moves its gradient to the element that it came from. With n taps present and m their mean, a sum
changes with a tap x by 1, a mean by 1 / n, and a variance by 2·(x − m) / n.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from patchfold.core.library import Library
from patchfold.core.operator import Arrays
from patchfold.operators.reductions.options import SELECTIONS, ReduceOptions
from patchfold.operators.reductions.padded import Padded
from patchfold.operators.reductions.portable import flat_indices


def tangents(lib: Library, options: ReduceOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
    def tangent(x: Any, change: Any) -> Any:
        if options.reduce in SELECTIONS:
            return _taken(lib, options, change, _sources(lib, options, x))
        moments = _Moments(lib, options, x)
        cells = moments.masked(moments.cells(lib.cast(change, moments.number)))
        if options.reduce in ("sum", "mean"):
            total = moments.summed(cells * moments.scale)
            return lib.cast(total * (moments.slope() / moments.scale), options.dtype)
        pairs, unit = zip(moments.deviations(moments.mean), moments.taps(cells), strict=True), moments.unit
        total = _pairwise(_over(deviation - moments.residue, unit) * each for deviation, each in pairs)
        return lib.cast(total * moments.slope(), options.dtype)

    return [lib.step(tangent, inputs[0], tangents[0])]


def gradients(
    lib: Library, options: ReduceOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
) -> Arrays:
    (x,), (gradient,) = inputs, gradients
    if options.reduce in SELECTIONS:
        y = lib.cast(gradient, Padded(lib, options, x).number)
        sums = lib.apply("window_source_sums", options, y, _sources(lib, options, x), lib.detached(x))
        return [lib.cast(sums, lib.dtype(x))]
    moments = _Moments(lib, options, x)
    scaled = lib.cast(gradient, moments.number) * moments.slope()
    if options.reduce in ("sum", "mean"):
        cells = moments.spread(scaled)
    else:
        # Tap by tap: as two sums over windows, the difference would cancel far from 0.
        factors, means = (moments.covering(moments.stuffed(each)) for each in (scaled, moments.mean))
        triples = zip(factors, means, moments.covering_units(), strict=False)
        cells = _pairwise(factor * _over(moments.values - mean, unit) for factor, mean, unit in triples)
        cells = cells - moments.spread(scaled * _over(moments.residue, moments.unit))
    return [lib.cast(moments.elements(moments.masked(cells)), lib.dtype(x))]


def source_sum_tangents(lib: Library, options: ReduceOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
    return [
        None if tangents[0] is None else lib.apply("window_source_sums", options, tangents[0], *inputs[1:])
    ]


def source_sum_gradients(
    lib: Library, options: ReduceOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
) -> Arrays:
    return [_taken(lib, options, gradients[0], inputs[1]) if needed[0] else None, None, None]


def _sources(lib: Library, options: ReduceOptions, x: Any) -> Any:
    return lib.apply("window_sources", options, lib.detached(x))


def _taken(lib: Library, options: ReduceOptions, image: Any, sources: Any) -> Any:
    """For each window, the element that is its source; or 0."""
    indices = flat_indices(lib, options, image, sources)
    return lib.take(lib.append(image.reshape(-1), 0, 0), 0, indices).reshape(sources.shape)


def _over(deviation: Any, unit: Any) -> Any:
    """A deviation meets its unit first. Times a gradient, either alone could leave the type's range."""
    return deviation if unit is None else deviation / unit


def _pairwise(terms: Iterable[Any]) -> Any:
    """Their sum, without the drift of a running one. It holds a partial sum for each bit of their number."""
    partial: list[Any] = []
    for number, term in enumerate(terms, 1):
        partial.append(term)
        for _ in range((number & -number).bit_length() - 1):
            partial.append(partial.pop() + partial.pop())
    return sum(partial[1:], partial[0])


class _Moments(Padded):
    """For a variance, the values, their mean and their deviations are all multiplied by ``scale``."""

    def __init__(self, lib: Library, options: ReduceOptions, x: Any) -> None:
        super().__init__(lib, options, x)
        self.mask, self.count, self.is_empty = self.present(), options.tap_count, False
        if self.mask is not None and options.reduce != "sum":
            counts = self.summed(lib.cast(self.mask, self.number))
            self.count, self.is_empty = lib.xp.where(counts > 0, counts, 1), counts == 0
        if options.reduce in ("var", "std"):
            self.values = self.masked(self.cells(lib.cast(x, self.number), options.pad_value)) * self.scale
            rough = self.summed(lib.detached(self.values)) / self.count
            self.mean = lib.detached(rough + self._offset(rough))
            self.residue = self._offset(self.mean)  # what rounding the mean has lost, and its derivative
            self.unit, self.is_flat = self._unit()

    def masked(self, cells: Any) -> Any:
        return cells if self.mask is None else self.lib.xp.where(self.mask, cells, 0)

    def deviations(self, centre: Any) -> Iterator[Any]:
        if self.mask is None:
            return (each - centre for each in self.taps(self.values))
        pairs = zip(self.taps(self.mask), self.taps(self.values), strict=True)
        return (self.lib.xp.where(present, each - centre, 0) for present, each in pairs)

    def _offset(self, centre: Any) -> Any:
        return _pairwise(self.deviations(centre)) / self.count

    def _unit(self) -> tuple[Any, Any]:
        """What a "std" divides each deviation by, and the flat windows, for which that is 1."""
        if self.options.reduce == "var":
            return None, False
        lib, wide = self.lib, self.lib.cast(self.x, self.number)
        std = lib.apply("reduce_windows", self.options._replace(dtype=lib.dtype(wide)), wide)
        is_flat = (std * (self.count * self.scale) == 0) | self.is_empty
        return lib.xp.where(is_flat, 1, lib.xp.where(is_flat, 1, std) * (self.count * self.scale)), is_flat

    def covering_units(self) -> Iterator[Any]:
        if self.unit is None:
            return itertools.repeat(None)
        units = self.stuffed(self.unit)
        return self.covering(self.lib.xp.where(units == 0, 1, units))

    def slope(self) -> Any:
        """The factor that all taps of a window share. A flat window's "std" has a slope of 0."""
        reduce = self.options.reduce
        if reduce in ("sum", "mean"):
            return 1 if reduce == "sum" else 1 / self.count
        return 2 / (self.count * self.scale) if reduce == "var" else self.lib.cast(~self.is_flat, self.number)
