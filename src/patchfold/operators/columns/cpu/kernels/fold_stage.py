"""The inner loop of `FoldTiles` for "rows" with short runs: transpose to "columns" in scratch first.

    columns   | a0 a1 a2 | b0 b1 b2 | c0 c1 c2 | ..      transpose      entry 0   a0 b0 c0 ..
                                                         -------->      entry 1   a1 b1 c1 ..
                                                                        entry 2   a2 b2 c2 ..

From there the adders of "columns" take over, a vector of windows at a time.
"""

from collections.abc import Iterator

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece
from patchfold.codegen.cpu.transposing import Matrix, transpose
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Index, total
from patchfold.core import dtypes
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.fold_runs import Cursor, RunAdder
from patchfold.operators.columns.cpu.kernels.fold_schedule import FoldSchedule, Prefetching, Tile, WindowStage
from patchfold.operators.columns.cpu.kernels.fold_taps import TapAdder
from patchfold.operators.columns.folding import Folder


class StagingAdder(RunAdder):
    def __init__(self, b: VectorBuilder, frame: ColumnsFrame, schedule: FoldSchedule, folder: Folder) -> None:
        super().__init__(b, frame, schedule, folder)
        assert schedule.staging is not None
        self.staging = schedule.staging
        inner = TapAdder if schedule.fused else RunAdder
        self.inner = inner(b, frame, _as_staged(schedule, schedule.staging), folder)

    def begin(self, tile: Tile) -> None:
        self.inner.begin(tile)

    def add(self, tile: Tile, totals: Index, for_divisor: bool) -> None:
        if for_divisor:
            self.inner.add(tile, totals, for_divisor)
            return
        outside = self.staging.outside
        first = Cursor(self.frame.cols, totals, self.frame.weights, {})
        for cursor in self._loops(list(self.schedule.loops[:outside]), tile, first):
            windows = self._range(Loop("window", self.schedule.row_axis), tile, cursor)
            for part, totals_offset, done in self._groups(tile):
                staged = self._stage(part, cursor.cols, windows, done)
                inside = cursor._replace(cols=staged, totals=cursor.totals + totals_offset)
                self.inner.add_inside(outside, part, inside)

    def _groups(self, tile: Tile) -> Iterator[tuple[Tile, Index, Index]]:
        """The tile, a few planes at a time: the offset of their totals, and the entries before theirs."""
        if self.staging.group is None:
            yield tile, 0, 0
            return
        (loop, step), group = self.staging.steps[0], self.staging.group
        (start, size), planes = tile.planes[loop.dim], list(tile.planes)
        for first in self.b.loop(0, size, group):
            planes[loop.dim] = Piece(start + first, self.b.minimum(group, size - first))
            yield tile._replace(planes=planes), first * self.schedule.planes[loop.dim].pitch, first * step

    def _stage(self, tile: Tile, row: Index, windows: tuple[Index, Index], done: Index) -> Index:
        """Transpose some windows of a row. Returns where entry 0 of window 0 would lie in scratch."""
        staging, dtype, (start, stop) = self.staging, self.schedule.types.cols, windows
        pitch, (first, entries) = self.schedule.axes[self.schedule.row_axis].window, self._entries(tile)
        records = Matrix(row + start * pitch + first * dtype.itemsize, pitch, dtype)
        staged = self.frame.scratch + self.schedule.scratch.staged
        fields = Matrix(staged, staging.pitch, dtypes.native(dtype))
        micro, length = staging.micro, entries * dtype.itemsize

        def prefetch(record: Index, entry: Index) -> None:
            along, width = entry * dtype.itemsize, micro.fields * dtype.itemsize
            if self.ahead is None:
                first = records.address + record * pitch
                self.prefetcher.rows(first, micro.records, pitch, along, width, length)
            else:  # As far as if the same bytes had been read in order; with groups, a whole row further.
                groups = done * dtype.itemsize + (0 if staging.group is None else pitch)
                in_order = groups * (stop - start) + record * length + along * micro.records
                self.ahead.reach(row + start * pitch + in_order)

        transpose(self.b, micro, (stop - start, entries), records, fields, True, 1, prefetch)
        return fields.address - first * staging.pitch - start * dtype.itemsize

    def _entries(self, tile: Tile) -> tuple[Index, Index]:
        """The first entry of a patch that the tile needs, and how many from there on."""
        firsts: list[Index] = []
        lasts: list[Index] = []
        for loop, step in self.staging.steps:
            if loop.role == "plane":
                firsts.append(tile.planes[loop.dim].start * step)
                lasts.append((tile.planes[loop.dim].size - 1) * step)
            else:
                lasts.append((self.schedule.axes[loop.dim].shape.kernel - 1) * step)
        count = self.b.maximum(total(lasts) + 1, self.staging.micro.fields)  # A short group takes some more.
        return self.b.minimum(total(firsts), self.staging.entries - count), count


def _as_staged(schedule: FoldSchedule, staging: WindowStage) -> FoldSchedule:
    """The schedule with the strides that a row of windows has in scratch, where nothing needs prefetching."""
    planes, axes = list(schedule.planes), list(schedule.axes)
    for loop, step in staging.steps:
        if loop.role == "plane":
            planes[loop.dim] = planes[loop.dim]._replace(cols=step * staging.pitch)
        else:
            axes[loop.dim] = axes[loop.dim]._replace(tap=step * staging.pitch)
    axes[schedule.row_axis] = axes[schedule.row_axis]._replace(window=schedule.types.cols.itemsize)
    types = schedule.types._replace(cols=dtypes.native(schedule.types.cols))
    return schedule._replace(types=types, planes=tuple(planes), axes=tuple(axes), prefetching=Prefetching())
