"""From stacks of tiles to one image, a band of rows at a time.

Each element's tiles are merged one by one, in row-major order. So its bits depend neither on how the tiles
are batched nor on how the image is chunked.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from patchfold.composite.tiling import pieces
from patchfold.composite.tiling.grid import Grid, Line, Run
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.results import Result
from patchfold.composite.tiling.strips import Strip, shifted, strips, under
from patchfold.composite.tiling.weighting import Table, Taper, Weights
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.errors import DTypeError
from patchfold.core.protocols import Argument
from patchfold.core.view import View, moved, sliced
from patchfold.core.window import Shape
from patchfold.operators.columns import coverage

# A band has at least this many bytes: few enough to stay in a CPU's cache, and enough to hide a GPU's
# launches.
_HOST_STEP, _DEVICE_STEP = 2 * 2**20, 32 * 2**20
_SINGLE, _DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


class Sink(Protocol):
    dtype: DType

    def whole(self, image: Shape) -> View | None:
        """An image's memory, if it may hold unfinished values."""

    def filling(self, image: Shape, rows: range) -> Iterator[tuple[range, View]]:
        """Where to put these rows, part by part. Rows come in order."""

    def flush(self) -> None:
        """No more rows will come."""


class InMemory:
    def __init__(self, view: View, grid: Grid, is_own: bool) -> None:
        self.view, self.dtype, self.is_own = pieces.channels_first(view, grid.window), view.dtype, is_own

    def whole(self, image: Shape) -> View | None:
        return pieces.one_image(self.view, image) if self.is_own else None

    def filling(self, image: Shape, rows: range) -> Iterator[tuple[range, View]]:
        yield rows, sliced(pieces.one_image(self.view, image), 1, rows)

    def flush(self) -> None:
        pass


def working_type(result: Result, stored: DType) -> DType:
    """Of unfinished elements. For a mean, float32 is enough for 16-bit integers to come back exactly."""
    tiles, stored = result.dtype, dtypes.native(stored)
    dtypes.check_arithmetic(stored, "out")
    if tiles.kind == "c" and stored.kind != "c":
        raise DTypeError(
            f"fn returns {tiles}, which out of type {stored} cannot hold without losing the imaginary part; "
            "pass a complex out, or return real tiles"
        )
    working = dtypes.part_type(stored)
    if result.reduce == "mean" or _may_hold_nan(tiles, stored):
        parts = dtypes.part_type(tiles), working
        wide = any(each.itemsize > (2 if dtypes.is_integer(each) else 4) for each in parts)
        working = _DOUBLE if wide else _SINGLE
    if result.fill is not None:
        coverage.encode_fill(result.fill, stored, working)
    return np.result_type(working, np.complex64) if tiles.kind == "c" else working


def _may_hold_nan(tiles: DType, stored: DType) -> bool:
    """Floats on their way to integers stay floats until they are finished, and are checked then."""
    return dtypes.is_integer(stored) and not dtypes.is_integer(tiles)


class Blender:
    def __init__(self, place: Place, result: Result, weights: Weights, sink: Sink, batch_size: int) -> None:
        self.place, self.result, self.sink, self.grid = place, result, sink, result.grid
        self.dtype, (first, *rest) = working_type(result, sink.dtype), self.grid.lines
        row_bytes = max(1, self.grid.channels * math.prod(line.size for line in rest) * self.dtype.itemsize)
        step = (_HOST_STEP if place.on_host else _DEVICE_STEP) // row_bytes
        run_height = first.kernel + (0 if rest else (batch_size - 1) * first.stride)
        self.height = min(first.size, max(run_height, step))
        weight_type = dtypes.part_type(self.dtype) if result.reduce == "mean" else _SINGLE
        self.weighting: Table | Taper
        self._tallies: View | None = None
        if isinstance(weights, np.ndarray):
            # Two weights that float32 would round alike must not tie.
            weight_type = _DOUBLE if result.reduce == "nearest" else weight_type
            self.weighting = Table(place, self.grid.lines, weights, result.reduce, weight_type)
            self._tallies = place.empty((1, self.height, *(line.size for line in rest)), weight_type)
        else:
            self.weighting = Taper(place, self.grid.lines, weights, result.reduce, weight_type)
        one_plane = self.grid.channels == 1 and self.dtype.kind != "c"
        may_overlap = place.on_host and (one_plane or self._tallies is None)
        # Every row of tiles asks the same of the later axes.
        self._covered = functools.lru_cache(1024)(functools.partial(_covered, self.grid.lines, may_overlap))
        self._spare: View | None = None
        self._image: Shape | None = None
        self._bands: list[_Band] = []  # the values, and then any tallies

    def check(self, stack: Argument) -> None:
        """An integer that the working type would round or wrap could pass for another class."""
        if not dtypes.is_integer(self.result.dtype) or 0 in stack.view.shape:
            return
        (low, high), (least, most) = _whole_numbers(self.dtype), dtypes.integer_range(self.result.dtype)
        if least < low or most > high:
            least, most = _extremes(stack)
        if least < low or most > high:
            holder, remedy = f"out of type {self.sink.dtype}", "pass a wider out, or clip them in fn"
            if self.result.reduce == "mean":
                holder, remedy = "a mean", 'use reduce="nearest", or return floats'
            raise DTypeError(
                f"fn returned integers from {least} to {most}, and {holder} keeps only those from {low} to "
                f"{high} exactly; {remedy}"
            )

    def add(self, run: Run, stack: View) -> None:
        if run.image != self._image:
            self._begin(run.image)
        *outer, (last_cells, last, parts) = map(self._covered, range(len(run.tiles)), run.tiles)
        cells, rank = [*(each.cells for each in outer), last_cells], len(run.tiles)
        if not (all(cells) and self.grid.channels):
            return
        bands = [sliced(rows, 2, *cells[1:]) for rows in self._reach(cells[0])]
        row = [each.strips[0] for each in outer]
        source = moved(pieces.channels_first(stack, self.grid.window), 0, rank)
        for strip in parts:
            slots = shifted(strip.tiles, run.slots.start - run.tiles[-1].start)
            part = sliced(source, 1, *(each.taps for each in row), slots, strip.taps)
            target, *tallies = (under(band, rank, last, strip) for band in bands)
            self.weighting.add(row, strip, pieces.real(part), pieces.real(target), *tallies)

    def finish(self, following: Run | None = None) -> None:
        """Writes the rows of the current image that no tile from the ``following`` run on would touch."""
        line = self.grid.lines[0]
        if following is not None and following.image == self._image:
            self._retire(line.inside(line.cells(following.tiles[0])).start)
        elif self._image is not None:
            self._retire(line.size)
        self._image = None

    def _begin(self, image: Shape) -> None:
        self.finish()
        memory = self.sink.whole(image) if self.sink.dtype == self.dtype else None
        if memory is None and self._spare is None:
            window, sizes = self.grid.window, [line.size for line in self.grid.lines[1:]]
            spare = self.place.empty(window.join((), self.grid.channels, (self.height, *sizes)), self.dtype)
            self._spare = pieces.channels_first(spare, window)
        pairs = (memory or self._spare, self.result.fill), (self._tallies, 0)
        self._image, self._bands = image, [_Band(self.place, view, blank) for view, blank in pairs if view]

    def _reach(self, rows: range) -> list[View]:
        """These rows of each band. No later tile touches those above them."""
        values, *tallies = self._bands
        if rows.stop > values.top + values.height:
            self._retire(rows.start)
        for band in tallies:
            if rows.stop > band.top + band.height:
                band.drop(rows.start - band.top)
        return [band.rows(rows) for band in self._bands]

    def _check_numbers(self, rows: View) -> None:
        if 0 not in rows.shape and math.isnan(self.place.like.adapter.array_of(rows).min()):
            raise DTypeError(
                f"the result holds NaN, which out of type {self.sink.dtype} cannot; replace it in fn, as "
                "with "
                "nan_to_num(tiles, nan=nodata), or pass a floating-point out"
            )

    def _retire(self, stop: int) -> None:
        band = self._bands[0]
        assert self._image is not None
        while band.top < stop:
            finished = range(band.top, min(stop, band.top + band.height))
            if _may_hold_nan(self.result.dtype, self.sink.dtype):
                self._check_numbers(band.rows(finished))
            for rows, target in self.sink.filling(self._image, finished):
                if (values := band.rows(rows)).address != target.address:
                    self.place.copy(values, target)
            band.drop(len(finished))


class _Covered(NamedTuple):
    """By a run of tiles along one axis."""

    cells: range
    line: Line  # of those cells
    strips: list[Strip]


def _covered(lines: Sequence[Line], may_overlap: bool, dim: int, tiles: range) -> _Covered:
    line = lines[dim]
    cells = line.inside(line.cells(tiles))
    part = line.part(cells, range(line.tiles))
    return _Covered(cells, part, list(strips(part, tiles, may_overlap)))


def _whole_numbers(dtype: DType) -> tuple[int, int]:
    """The range in which the type holds every one."""
    if dtypes.is_integer(dtype):
        return dtypes.integer_range(dtype)
    most = 2 ** (dtypes.float_limits(dtype).nmant + 1)
    return -most, most


def _extremes(stack: Argument) -> tuple[int, int]:
    _, adapter, view = stack
    # PyTorch has no minimum of wide unsigned integers.
    in_place = adapter.namespace is np or (adapter.namespace is not None and view.dtype.kind == "i")
    values = adapter.array_of(view) if in_place else adapter.to_host(adapter.view(stack.array, "tiles"))
    return int(values.min()), int(values.max())


class _Band:
    """One image's rows from `top` to `end`. Rows start as `blank` when they are first asked for."""

    def __init__(self, place: Place, memory: View, blank: float | None) -> None:
        self.place, self.memory, self.blank, self.height = place, memory, blank, memory.shape[1]
        self.top = self.end = 0

    def rows(self, rows: range) -> View:
        if rows.stop > self.end:
            if self.blank is not None:  # Otherwise the first tile on each element replaces what is there.
                self.place.fill(self._view(range(self.end, rows.stop)), self.blank)
            self.end = rows.stop
        return self._view(rows)

    def drop(self, count: int) -> None:
        for start in range(self.top + count, self.end, count):  # in steps that do not overlap
            kept = range(start, min(start + count, self.end))
            self.place.copy(self._view(kept), self._view(shifted(kept, -count)))
        self.top += count
        self.end = max(self.end, self.top)

    def _view(self, rows: range) -> View:
        return sliced(self.memory, 1, shifted(rows, -self.top))
