"""Where the finished rows of a result go: into memory, or into storage a block at a time."""

import bisect
import math
from typing import NamedTuple, Protocol

import numpy as np

from patchfold.composite.tiling.grid import Box, Layout, shifted, slices, within
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.storage import Stored
from patchfold.core.dtypes import Array, DType
from patchfold.core.view import View, host_view, sliced


class Mark(NamedTuple):
    """All earlier groups are in place, and so many rows of this one."""

    group: Box
    rows: int


class Sink(Protocol):
    dtype: DType

    @property
    def mark(self) -> Mark | None: ...

    def whole(self, group: Box) -> View | None:
        """These images' memory, if it may hold unfinished values."""

    def put(self, group: Box, rows: range, values: View) -> None:
        """Rows come in order. After an interruption, the last ones may come again."""

    def flush(self) -> None:
        """No more rows will come."""


class InMemory:
    mark: Mark | None = None

    def __init__(self, place: Place, part: View, layout: Layout, is_own: bool) -> None:
        self.place, self.part, self.layout, self.is_own, self.dtype = place, part, layout, is_own, part.dtype

    def whole(self, group: Box) -> View | None:
        return sliced(self.part, 0, *within(group, self.layout.box)) if self.is_own else None

    def put(self, group: Box, rows: range, values: View) -> None:
        target = sliced(self.part, 0, *within(self.layout.piece(group, rows), self.layout.box))
        if target.address != values.address:
            self.place.copy(values, target)
        self.mark = Mark(group, rows.stop)

    def flush(self) -> None:
        pass


class _Pending(NamedTuple):
    group: Box
    rows: range  # those that are filled
    values: Array  # with room up to the end of the block


class Writer:
    """A block ends where chunks do, so that each is encoded once."""

    mark: Mark | None = None
    _pending: _Pending | None = None

    def __init__(self, place: Place, stored: Stored, layout: Layout, images: int) -> None:
        self.place, self.stored, self.layout, self.dtype = place, stored, layout, stored.dtype
        self.axis, part = layout.spatial.start, layout.part
        rows = layout.box[self.axis]
        row_bytes = images * math.prod(part[layout.batch_axes :]) // max(1, len(rows)) * self.dtype.itemsize
        self.edges = [edge - rows.start for edge in stored.blocks(self.axis, rows, row_bytes)]

    def whole(self, group: Box) -> None:
        return None

    def put(self, group: Box, rows: range, values: View) -> None:
        done = rows.start
        while done < rows.stop:
            end = self.edges[bisect.bisect_right(self.edges, done)]
            pending, part = self._room(group, range(done, end)), range(done, min(end, rows.stop))
            target = sliced(host_view(pending.values), self.axis, shifted(part, -pending.rows.start))
            self.place.copy(sliced(values, self.axis, shifted(part, -rows.start)), target)
            self._pending, done = pending._replace(rows=range(pending.rows.start, part.stop)), part.stop
            if done == end:
                self.flush()

    def _room(self, group: Box, rows: range) -> _Pending:
        pending = self._pending
        if pending and pending.group == group and pending.rows.stop == rows.start:
            return pending
        self.flush()
        return _Pending(group, rows[:0], np.empty(list(map(len, self.layout.piece(group, rows))), self.dtype))

    def flush(self) -> None:
        if self._pending:
            group, rows, values = self._pending
            box = self.layout.piece(group, rows)
            self.stored.array[slices(box)] = values[slices(within(box, box))]
            self.mark, self._pending = Mark(group, rows.stop), None
