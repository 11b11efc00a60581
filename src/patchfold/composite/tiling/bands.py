"""A result is put together in a band of rows, which moves down each group of images behind the tiles."""

import itertools
import math
from abc import ABC, abstractmethod

from patchfold.composite.tiling import fitting
from patchfold.composite.tiling.grid import Box, shifted, within
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.results import Result
from patchfold.composite.tiling.sinks import Sink
from patchfold.composite.tiling.walk import Front, Run, Walk
from patchfold.core.protocols import Argument
from patchfold.core.view import View, sliced

# A band has at least this many bytes: few enough to stay in a CPU's cache, and enough to hide a GPU's
# launches.
_HOST_STEP, _DEVICE_STEP = 2 * 2**20, 32 * 2**20


def rows_in_step(place: Place, row_bytes: int) -> int:
    return max(1, (_HOST_STEP if place.on_host else _DEVICE_STEP) // max(1, row_bytes))


class Band:
    """The rows from `top` to `end`, along ``axis``. Rows start as ``blank`` when they are first asked for."""

    def __init__(self, place: Place, memory: View, axis: int, blank: float | None) -> None:
        self.place, self.memory, self.axis, self.blank = place, memory, axis, blank
        self.height, self.top, self.end = memory.shape[axis], 0, 0
        self.origin = memory.address  # where row 0 would be

    def extend(self, stop: int) -> None:
        if stop > self.end:
            if self.blank is not None:  # Otherwise the first tile on each element replaces what is there.
                self.place.fill(self.view(range(self.end, stop)), self.blank)
            self.end = stop

    def drop(self, count: int) -> None:
        for start in range(self.top + count, self.end, count):  # in steps that do not overlap
            kept = range(start, min(start + count, self.end))
            self.place.copy(self.view(kept), self.view(shifted(kept, -count)))
        self.top += count
        self.end = max(self.end, self.top)
        self.origin -= count * self.memory.strides[self.axis]

    def view(self, rows: range) -> View:
        return sliced(self.memory, self.axis, shifted(rows, -self.top))


class Assembler(ABC):
    """Takes the runs of a walk in order, any of them left out, and hands finished rows to a sink."""

    def __init__(self, place: Place, result: Result, sink: Sink, walk: Walk) -> None:
        self.place, self.result, self.sink = place, result, sink
        self.dtype, (self.line, *rest) = fitting.working_type(result, sink.dtype), result.grid.lines
        self.largest = tuple(range(max(map(len, groups), default=0)) for groups in walk.groups)
        row_bytes = math.prod(map(len, result.layout.piece(self.largest, range(1)))) * self.dtype.itemsize
        run_height = self.line.kernel + (0 if rest else (walk.size - 1) * self.line.stride)
        self.height = min(self.line.size, max(run_height, rows_in_step(place, row_bytes)))
        self.front: Front | None = None
        self.bands: list[Band] = []  # the values, and then any tallies
        self._groups = itertools.product(*walk.groups)
        self._spare: View | None = None
        self._group: Box | None = None
        # False while rows move, and once the sink has failed. The band then holds nothing that can be saved.
        self._is_sound, self._has_all = True, False

    def check(self, stack: Argument) -> None:
        stored = None if self.result.reduce == "mean" else self.sink.dtype
        fitting.check_integers(stack, self.dtype, stored, "fn")

    def add(self, run: Run, stack: View) -> None:
        self.front = run.front
        if run.front.group != self._group:
            self._enter(run.front.group)
        self._add(run, stack)

    @abstractmethod
    def _add(self, run: Run, stack: View) -> None: ...

    def advance(self, front: Front | None) -> None:
        """All runs before this front have been added; with None, all."""
        self.front, self._has_all = front, front is None

    def finish(self) -> None:
        self.advance(None)
        self._enter(None)

    def save(self) -> None:
        """After an exception: hands over the rows that no tile from the front on would touch."""
        if self._is_sound and self._has_all:
            self._enter(None)
        elif self._is_sound and self.front is not None:
            self._enter(self.front.group)
            self._retire(self._finished_rows())

    def _finished_rows(self) -> int:
        assert self.front is not None
        return min(max(self.line.start(self.front.row), 0), self.line.size)

    def _enter(self, group: Box | None) -> None:
        """Groups that all runs have passed over are filled. None is the end."""
        if self._group is None:
            self._begin()
        while self._group is not None and self._group != group:
            self._retire(self.line.size)
            self._begin()

    def _begin(self) -> None:
        self._is_sound = False
        self._group = next(self._groups, None)
        if self._group is not None:
            self.bands, self._is_sound = self._bands(self._group), True

    def _bands(self, group: Box) -> list[Band]:
        layout = self.result.layout
        memory = self.sink.whole(group) if self.sink.dtype == self.dtype else None
        if memory is None:
            shape = tuple(map(len, layout.piece(self.largest, range(self.height))))
            self._spare = self._spare or self.place.empty(shape, self.dtype)
            memory = sliced(self._spare, 0, *within(group, group))
        return [Band(self.place, memory, layout.spatial.start, self.result.fill)]

    def reach(self, stop: int) -> None:
        """Makes room in each band for the rows from the front to ``stop``."""
        for band in self.bands:
            if stop > band.top + band.height:
                if band is self.bands[0]:
                    self._retire(self._finished_rows())
                else:
                    band.drop(self._finished_rows() - band.top)
            band.extend(stop)

    def _retire(self, stop: int) -> None:
        band = self.bands[0]
        while band.top < stop:
            rows = range(band.top, min(stop, band.top + band.height))
            band.extend(rows.stop)
            self._hand_over(rows, band.view(rows))
            self._is_sound = False
            band.drop(len(rows))
            self._is_sound = True

    def _hand_over(self, rows: range, values: View) -> None:
        assert self._group is not None
        try:
            if fitting.may_hold_nan(self.result.dtype, self.sink.dtype):
                fitting.check_numbers(self.place, values, self.sink.dtype, "fn")
            self.sink.put(self._group, rows, values)
        except Exception:
            self._is_sound = False
            raise
