"""`finish`: a function of each finished piece, of which only the result is stored."""

import math
from collections.abc import Callable

import numpy as np

from patchfold.composite.tiling import bands, detour, fitting, results
from patchfold.composite.tiling.grid import Box, Layout, shifted
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.results import Result
from patchfold.composite.tiling.sinks import Mark, Sink
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.protocols import Argument
from patchfold.core.view import View, sliced
from patchfold.core.window import Shape
from patchfold.runtime.arguments import allocate


class Finisher:
    """A sink. The one behind it is opened once the first piece has told its layout and type."""

    def __init__(self, result: Result, image: Image, open_sink: Callable[[Layout, DType], Sink]) -> None:
        self.result, self.image, self.open_sink, self.dtype = result, image, open_sink, result.dtype
        self.place = Place(image.like)
        self.opened: tuple[Sink, Layout, DType] | None = None

    @property
    def mark(self) -> Mark | None:
        return self.opened[0].mark if self.opened else None

    def whole(self, group: Box) -> None:
        return None

    def put(self, group: Box, rows: range, values: View) -> None:
        """A few rows at a time, since a function such as an argmax makes copies of its own."""
        axis = self.result.layout.spatial.start
        step = bands.rows_in_step(self.place, math.prod(values.shape) // len(rows) * self.dtype.itemsize)
        for start in rows[::step]:
            part = range(start, min(start + step, rows.stop))
            source = sliced(values, axis, shifted(part, -rows.start))
            piece = allocate(self.image.like, source.shape, self.dtype)
            self.place.copy(source, piece)
            finished, layout = _finished(self.result, self.image, piece)
            self._store(self._sink_for(layout, dtypes.native(finished.view.dtype)), group, part, finished)

    def _sink_for(self, layout: Layout, dtype: DType) -> Sink:
        self.opened = self.opened or (self.open_sink(layout, dtype), layout, dtype)
        sink, first, first_type = self.opened
        check_same((layout.shape, dtype), (first.shape, first_type))
        return sink

    def _store(self, sink: Sink, group: Box, rows: range, finished: Argument) -> None:
        dtype, stored = finished.view.dtype, dtypes.native(sink.dtype)
        fitting.check_kind(dtype, stored, "finish")
        fitting.check_integers(finished, stored, stored, "finish")
        if fitting.may_hold_nan(dtype, stored):
            fitting.check_numbers(Place(finished), finished.view, stored, "finish")
        sink.put(group, rows, finished.view)

    def flush(self) -> None:
        if self.opened:
            self.opened[0].flush()


def check_same(now: tuple[Shape, DType], before: tuple[Shape, DType]) -> None:
    if now != before:
        raise DTypeError(
            f"finish returned a piece of a {now[1]} result of shape {now[0]}, after one of a {before[1]} "
            "result of "
            f"shape {before[0]}; it must keep to one type and one number of channels"
        )


def outcome(result: Result, image: Image) -> tuple[Layout, DType]:
    """What `finish` makes of the result, going by one element of ones."""
    layout = result.layout
    if result.finish is None:
        return layout, result.dtype
    single = (*range(layout.batch_axes), *layout.spatial)
    piece = allocate(
        image.like,
        tuple(1 if axis in single else size for axis, size in enumerate(layout.shape)),
        result.dtype,
    )
    Place(image.like).fill(piece, 1)
    with np.errstate(all="ignore"):
        finished, layout = _finished(result, image, piece)
    return layout, dtypes.native(finished.view.dtype)


def _finished(result: Result, image: Image, piece: View) -> tuple[Argument, Layout]:
    assert result.finish is not None
    like = image.like
    value = result.finish(detour.beside(like.adapter.result(piece, like.array), image.given))
    finished = results.fetched(value, "the result of finish", Place(like))
    return finished, _layout(result, piece.shape, finished.view.shape)


def _layout(result: Result, given: Shape, returned: Shape) -> Layout:
    """The batch and spatial axes stay. What an element holds may change."""
    old, is_grid = result.layout, result.reduce == "grid"
    outer, rank = old.batch_axes, len(old.spatial)
    extra = len(returned) - outer - rank
    first = outer if is_grid or result.channels_last else outer + extra
    sources = dict(
        zip((*range(outer), *range(first, first + rank)), (*range(outer), *old.spatial), strict=True)
    )
    if (
        extra < 0
        or (extra > 1 and not is_grid)
        or any(returned[new] != given[axis] for new, axis in sources.items())
    ):
        raise GeometryError(
            f"finish was given a piece of shape {given} and returned shape {returned}; it must keep the "
            "batch and "
            f"spatial axes, {tuple(sources.values())}, and may change only the channels"
        )
    shape = tuple(old.shape[sources[axis]] if axis in sources else size for axis, size in enumerate(returned))
    box = tuple(
        old.box[sources[axis]] if axis in sources else range(size) for axis, size in enumerate(returned)
    )
    return Layout(shape, box, outer, range(first, first + rank))
