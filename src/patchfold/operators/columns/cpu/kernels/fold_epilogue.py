"""The epilogue of `FoldTiles`: reorder each row of totals, divide, add the bias, round and store.

Where the image's elements are narrower than the totals, the epilogue comes first: less is transposed.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.writer import BurstWriter, LineWriter
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Index, Value
from patchfold.core import dtypes
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.fold_schedule import FoldSchedule, Tile
from patchfold.operators.columns.cpu.kernels.reorder_row import ScratchRow, reorder_row
from patchfold.operators.columns.folding import Folder


class _Row(NamedTuple):
    image: Index
    bias: Index
    totals: Index
    divisors: Index

    def advanced(self, rounds: Index, steps: "_Row") -> "_Row":
        return _Row(*(address + rounds * step for address, step in zip(self, steps, strict=True)))


_Dimension: TypeAlias = tuple[Index, _Row]  # a count, and the steps of one round


class RowEpilogue:
    def __init__(self, b: VectorBuilder, frame: ColumnsFrame, schedule: FoldSchedule, folder: Folder) -> None:
        self.b, self.frame, self.schedule, self.folder = b, frame, schedule, folder
        self.writer: BurstWriter | LineWriter | None = None
        if schedule.bursts:
            self.writer = BurstWriter(b, frame.scratch)
        elif schedule.streaming:
            self.writer = LineWriter(b, frame.scratch, schedule.types.image)
        self.itemsize = folder.kind.bits // 8
        self.lanes = b.lanes_of(self.itemsize)
        # Narrowing two vectors into one takes half the shuffles of narrowing each.
        self.width = self.lanes * (2 if schedule.types.image.itemsize < self.itemsize else 1)
        self.before_reorder = schedule.reorder is not None and schedule.reorder.finished
        # The size of an element in the row buffer.
        self.word = schedule.types.image.itemsize if self.before_reorder else self.itemsize

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()

    @property
    def _merges_only(self) -> bool:
        """Whether all that a row needs is to have its phases merged."""
        reorder = self.schedule.reorder
        plain = reorder is None or (reorder.across is None and not self.before_reorder)
        return self.schedule.phases > 1 and plain

    def merge_divisors(self, tile: Tile) -> None:
        """In place, if that is all they need: they serve many tiles."""
        if not self._merges_only:
            return
        b, schedule, buffer = self.b, self.schedule, self.frame.scratch + self.schedule.scratch.rows
        cells, first = tile.cells[schedule.row_axis], self.frame.scratch + schedule.scratch.divisors
        outer = [
            (cells.stop - cells.origin, _Row(0, 0, 0, axis.pitch))
            for dim, (axis, cells) in enumerate(zip(schedule.axes, tile.cells, strict=True))
            if dim != schedule.row_axis
        ]
        for row in self._rows(outer, _Row(0, 0, 0, first)):
            self._reorder(cells.stop - cells.origin, 1, row.divisors, 0, buffer)

            def copy(start: Index, width: int, _: Value | None, target: Index = row.divisors) -> None:
                offset = start * self.itemsize
                b.store(target + offset, b.load(buffer + offset, self.folder.kind, width))

            memory.cover(b, cells.stop - cells.origin, self.lanes, copy)

    def finish(self, tile: Tile) -> None:
        schedule, frame = self.schedule, self.frame
        totals, divisors = frame.scratch + schedule.scratch.totals, frame.scratch + schedule.scratch.divisors
        row = _Row(frame.image, frame.bias, totals, divisors)
        dimensions: dict[Loop, _Dimension] = {}
        for dim, (plane, piece) in enumerate(zip(schedule.planes, tile.planes, strict=True)):
            loop = Loop("plane", dim)
            row = row.advanced(piece.start, _Row(plane.image, plane.bias, 0, 0))
            divisor_pitch = plane.pitch if loop == schedule.depth else 0
            dimensions[loop] = piece.size, _Row(plane.image, plane.bias, plane.pitch, divisor_pitch)
        for dim, axis in enumerate(schedule.axes):
            piece, cells = tile.elements[dim], tile.cells[dim]
            row = row.advanced(piece.start, _Row(axis.image, 0, 0, 0))
            if dim != schedule.row_axis or schedule.phases == 1:
                row = row.advanced(cells.first - cells.origin, _Row(0, 0, axis.pitch, axis.pitch))
            dimensions[Loop("element", dim)] = piece.size, _Row(axis.image, 0, axis.pitch, axis.pitch)
        along_row = dimensions.pop(Loop("element", schedule.row_axis))
        plane_loop = schedule.store_along or (schedule.reorder and schedule.reorder.across)
        across = [dimensions.pop(plane_loop)] if plane_loop else []
        *around, (count, steps) = self._inner(along_row, across)
        for outer in self._rows_of_tile(tile, dimensions, row):
            for each in self._rows(around, self._reordered(tile, outer, across)):
                self._finish_run(count, each, steps)
            if schedule.recycles:
                self._clear(tile, outer.totals)

    def _rows_of_tile(self, tile: Tile, dimensions: dict[Loop, _Dimension], first: _Row) -> Iterator[_Row]:
        for at in self.b.nest([count for count, _ in dimensions.values()]):
            row = first
            for index, (loop, (_, steps)) in zip(at, dimensions.items(), strict=True):
                place = index if loop.role == "plane" else self.schedule.place(self.b, tile, loop.dim, index)
                row = row.advanced(index, steps)._replace(totals=row.totals + place * steps.totals)
            yield row

    def _clear(self, tile: Tile, totals: Index) -> None:
        """A row of totals with its halo, while they are still in the L1 cache."""
        b, schedule, cells = self.b, self.schedule, tile.cells[self.schedule.row_axis]
        if schedule.phases == 1:
            totals = totals - (cells.first - cells.origin) * schedule.axes[schedule.row_axis].pitch
        identity = b.constant(self.folder.identity, self.folder.kind)
        memory.fill(b, totals, schedule.phases * schedule.scratch.phase_pitch, identity)

    def _inner(self, row: _Dimension, across: list[_Dimension]) -> list[_Dimension]:
        """The row and the plane across it, if any, as they are finished: the run comes last."""
        schedule, reorder = self.schedule, self.schedule.reorder
        if not across:
            return [(row[0], row[1]._replace(totals=self.word)) if self.before_reorder else row]
        (plane,) = across
        if reorder is not None:
            pitches = (reorder.pitch, self.word) if schedule.store_along else (self.word, reorder.pitch)
            row, plane = (
                (count, steps._replace(totals=pitch, divisors=pitch))
                for (count, steps), pitch in zip((row, plane), pitches, strict=True)
            )
        if schedule.dense_rows:
            return [(row[0] * plane[0], plane[1])]
        return [row, plane] if schedule.store_along else [plane, row]

    def _rows(self, dimensions: list[_Dimension], row: _Row) -> Iterator[_Row]:
        if not dimensions:
            yield row
            return
        (count, steps), *rest = dimensions
        for index in self.b.loop(0, count):
            yield from self._rows(rest, row.advanced(index, steps))

    def _reordered(self, tile: Tile, row: _Row, across: list[_Dimension]) -> _Row:
        """The row in the row buffers, unless it is in the image's order already."""
        schedule, scratch, cells = self.schedule, self.schedule.scratch, tile.cells[self.schedule.row_axis]
        if schedule.reorder is None and schedule.phases == 1:
            return row
        first = cells.origin if schedule.phases > 1 else cells.first
        totals: Index = self.frame.scratch + scratch.rows
        divisors, (planes, steps) = totals + scratch.row_bytes, across[0] if across else (1, _Row(0, 0, 0, 0))
        count = cells.stop - first
        if self.before_reorder:
            finished = self._finished(count, planes, row, steps, buffer=divisors)
            reorder_row(self.b, schedule, count, planes, finished, totals)
        else:
            self._reorder(count, planes, row.totals, steps.totals, totals)
        if self._merges_only:
            divisors = row.divisors
        elif schedule.types.needs_divisor and not self.before_reorder:
            self._reorder(count, planes, row.divisors, steps.divisors, divisors)
        pitch = schedule.reorder.pitch if schedule.reorder and schedule.store_along else self.word
        skipped = (cells.first - first) * pitch
        return row._replace(totals=totals + skipped, divisors=divisors + skipped)

    def _reorder(self, count: Index, planes: Index, row: Index, plane_pitch: Index, target: Index) -> None:
        """Reorder a row of totals or of divisors."""
        schedule = self.schedule
        pitches = schedule.axes[schedule.row_axis].pitch, schedule.scratch.phase_pitch, plane_pitch
        source = ScratchRow(row, schedule.types.arithmetic.accumulator, *pitches)
        reorder_row(self.b, schedule, count, planes, source, target)

    def _finished(self, count: Index, planes: Index, row: _Row, steps: _Row, buffer: Index) -> ScratchRow:
        """Finish a row as it lies, all of its phases and its depth in one run, and close up its planes."""
        b, schedule, words = self.b, self.schedule, dtypes.native(self.schedule.types.image)
        cell_pitch, phase_pitch = (
            pitch // (self.itemsize // words.itemsize)
            for pitch in (schedule.axes[schedule.row_axis].pitch, schedule.scratch.phase_pitch)
        )
        size = schedule.phases * phase_pitch if schedule.phases > 1 else count * cell_pitch
        # Upward, so that each run replaces what the last one wrote past its end.
        for plane in b.loop(0, planes if schedule.depth is None else 1):
            at, dense = row.advanced(plane, steps), _Row(0, 0, self.itemsize, self.itemsize)
            for start in b.loop(0, size // words.itemsize, self.width):
                bits = self._result(at.advanced(start, dense), self.width, dense)
                memory.store(b, buffer + plane * size + start * words.itemsize, words, bits, words.itemsize)
        return ScratchRow(buffer, words, cell_pitch, phase_pitch, size)

    def _load(self, address: Index, width: int, step: Index) -> Value:
        words = self.schedule.types.arithmetic.accumulator
        return memory.load(self.b, address, words, width, step).bits_as(self.folder.kind)

    def _result(self, at: _Row, width: int, steps: _Row, old: Value | None = None) -> Value:
        types = self.schedule.types
        divisors = self._load(at.divisors, width, steps.divisors) if types.needs_divisor else None
        bias = None if types.bias is None else memory.load(self.b, at.bias, types.bias, width, steps.bias)
        return self.folder.finish(self._load(at.totals, width, steps.totals), divisors, bias, old)

    def _finish_run(self, count: Index, row: _Row, steps: _Row) -> None:
        b, types = self.b, self.schedule.types

        def finished(start: Index, width: int, old: Value | None = None) -> Value:
            at = row.advanced(start, steps)
            if self.before_reorder:
                return memory.load(b, at.totals, dtypes.native(types.image), width, steps.totals)
            return self._result(at, width, steps, old)

        def load_old(start: Index, width: int) -> Value | None:
            if not types.arithmetic.accumulate:
                return None
            return memory.load(b, row.image + start * steps.image, types.image, width, steps.image)

        def store(start: Index, width: int, old: Value | None) -> None:
            target = row.image + start * steps.image
            memory.store(b, target, types.image, finished(start, width, old), steps.image)

        if self.schedule.next_row is not None:
            for offset in b.loop(0, count * steps.image, LINE):
                b.prefetch(row.image + self.schedule.next_row + offset)
        lanes = b.lanes_of(self.word) if self.before_reorder else self.width
        if isinstance(self.writer, BurstWriter):
            lanes = min(lanes, 2 * LINE // types.image.itemsize)  # What a burst may overshoot.
            with self.writer.burst(row.image, count * steps.image) as slot:
                for start in b.loop(0, count, lanes, unroll=memory.UNROLLED_VECTORS):
                    memory.store(
                        b, slot + start * steps.image, types.image, finished(start, lanes), steps.image
                    )
        elif self.writer is not None:
            self.writer.write(row.image, count, finished)
        else:
            memory.cover(b, count, lanes, store, load_old)
