"""Finishing a tile of totals: bring each row into the image's order, apply the epilogue, and write it.

Where the image's elements are narrower than the totals, the epilogue comes first: less is transposed.
"""

from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.writer import LineWriter
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Index, Value
from patchfold.core import dtypes
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.fold_layout import FoldLayout, Tile
from patchfold.operators.columns.cpu.kernels.reorder_row import Source, reorder
from patchfold.operators.columns.folding import Folder


class _Row(NamedTuple):
    image: Index
    bias: Index
    totals: Index
    divisors: Index

    def advanced(self, rounds: Index, steps: "_Row") -> "_Row":
        return _Row(*(address + rounds * step for address, step in zip(self, steps, strict=True)))


_Dimension: TypeAlias = tuple[Index, _Row]  # a count, and the steps of one round


class RowFinisher:
    def __init__(self, b: VectorBuilder, frame: ColumnsFrame, layout: FoldLayout, folder: Folder) -> None:
        self.b, self.frame, self.layout, self.folder = b, frame, layout, folder
        self.writer = LineWriter(b, frame.scratch, layout.types.image) if layout.streaming else None
        self.itemsize = folder.kind.bits // 8
        self.lanes = b.lanes_of(self.itemsize)
        # Narrowing two vectors into one takes half the shuffles of narrowing each.
        self.width = self.lanes * (2 if layout.types.image.itemsize < self.itemsize else 1)
        self.early = layout.relay is not None and layout.relay.finished
        self.word = layout.types.image.itemsize if self.early else self.itemsize  # in the row buffer

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()

    @property
    def _merges_only(self) -> bool:
        """Whether all that a row needs is to have its phases merged."""
        relay = self.layout.relay
        return self.layout.phases > 1 and (relay is None or (relay.across is None and not self.early))

    def merge_divisors(self, tile: Tile) -> None:
        """In place, if that is all they need: they serve many tiles."""
        if not self._merges_only:
            return
        b, layout, buffer = self.b, self.layout, self.frame.scratch + self.layout.scratch.rows
        cells, first = tile.cells[layout.row_axis], self.frame.scratch + layout.scratch.divisors
        outer = [
            (cells.stop - cells.origin, _Row(0, 0, 0, axis.pitch))
            for dim, (axis, cells) in enumerate(zip(layout.axes, tile.cells, strict=True))
            if dim != layout.row_axis
        ]
        for row in self._rows(outer, _Row(0, 0, 0, first)):
            self._relay(cells.stop - cells.origin, 1, row.divisors, 0, buffer)

            def copy(start: Index, width: int, _: Value | None, target: Index = row.divisors) -> None:
                offset = start * self.itemsize
                b.store(target + offset, b.load(buffer + offset, self.folder.kind, width))

            memory.cover(b, cells.stop - cells.origin, self.lanes, copy)

    def finish(self, tile: Tile) -> None:
        layout, frame = self.layout, self.frame
        totals, divisors = frame.scratch + layout.scratch.totals, frame.scratch + layout.scratch.divisors
        row = _Row(frame.image, frame.bias, totals, divisors)
        dimensions: dict[Loop, _Dimension] = {}
        for dim, (plane, piece) in enumerate(zip(layout.planes, tile.planes, strict=True)):
            loop = Loop("plane", dim)
            row = row.advanced(piece.start, _Row(plane.image, plane.bias, 0, 0))
            divisor_pitch = plane.pitch if loop == layout.depth else 0
            dimensions[loop] = piece.size, _Row(plane.image, plane.bias, plane.pitch, divisor_pitch)
        for dim, (axis, piece, cells) in enumerate(zip(layout.axes, tile.elements, tile.cells, strict=True)):
            row = row.advanced(piece.start, _Row(axis.image, 0, 0, 0))
            if dim != layout.row_axis or layout.phases == 1:
                row = row.advanced(cells.first - cells.origin, _Row(0, 0, axis.pitch, axis.pitch))
            dimensions[Loop("element", dim)] = piece.size, _Row(axis.image, 0, axis.pitch, axis.pitch)
        along_row = dimensions.pop(Loop("element", layout.row_axis))
        plane_loop = layout.finishes_along or (layout.relay and layout.relay.across)
        across = [dimensions.pop(plane_loop)] if plane_loop else []
        *around, (count, steps) = self._inner(along_row, across)
        for outer in self._rows(list(dimensions.values()), row):
            for each in self._rows(around, self._relaid(tile, outer, across)):
                self._finish_run(count, each, steps)

    def _inner(self, row: _Dimension, across: list[_Dimension]) -> list[_Dimension]:
        """The row and the plane across it, if any, as they are finished: the run comes last."""
        layout, relay = self.layout, self.layout.relay
        if not across:
            return [(row[0], row[1]._replace(totals=self.word)) if self.early else row]
        (plane,) = across
        if relay is not None:
            pitches = (relay.pitch, self.word) if layout.finishes_along else (self.word, relay.pitch)
            row, plane = (
                (count, steps._replace(totals=pitch, divisors=pitch))
                for (count, steps), pitch in zip((row, plane), pitches, strict=True)
            )
        if layout.dense_rows:
            return [(row[0] * plane[0], plane[1])]
        return [row, plane] if layout.finishes_along else [plane, row]

    def _rows(self, dimensions: list[_Dimension], row: _Row) -> Iterator[_Row]:
        if not dimensions:
            yield row
            return
        (count, steps), *rest = dimensions
        for index in self.b.loop(0, count):
            yield from self._rows(rest, row.advanced(index, steps))

    def _relaid(self, tile: Tile, row: _Row, across: list[_Dimension]) -> _Row:
        """The row in the row buffers, unless it is in the image's order already."""
        layout, scratch, cells = self.layout, self.layout.scratch, tile.cells[self.layout.row_axis]
        if layout.relay is None and layout.phases == 1:
            return row
        first = cells.origin if layout.phases > 1 else cells.first
        totals: Index = self.frame.scratch + scratch.rows
        divisors, (planes, steps) = totals + scratch.row_bytes, across[0] if across else (1, _Row(0, 0, 0, 0))
        count = cells.stop - first
        if self.early:
            finished = self._finished(count, planes, row, steps, buffer=divisors)
            reorder(self.b, layout, count, planes, finished, totals)
        else:
            self._relay(count, planes, row.totals, steps.totals, totals)
        if self._merges_only:
            divisors = row.divisors
        elif layout.types.needs_divisor and not self.early:
            self._relay(count, planes, row.divisors, steps.divisors, divisors)
        pitch = layout.relay.pitch if layout.relay and layout.finishes_along else self.word
        skipped = (cells.first - first) * pitch
        return row._replace(totals=totals + skipped, divisors=divisors + skipped)

    def _relay(self, count: Index, planes: Index, address: Index, plane_pitch: Index, target: Index) -> None:
        """Of totals or divisors."""
        layout = self.layout
        pitches = layout.axes[layout.row_axis].pitch, layout.scratch.phase_pitch, plane_pitch
        source = Source(address, layout.types.arithmetic.accumulator, *pitches)
        reorder(self.b, layout, count, planes, source, target)

    def _finished(self, count: Index, planes: Index, row: _Row, steps: _Row, buffer: Index) -> Source:
        """Finish a row as it lies, all of its phases and its depth in one run, and close up its planes."""
        b, layout, words = self.b, self.layout, dtypes.native(self.layout.types.image)
        cell_pitch, phase_pitch = (
            pitch // (self.itemsize // words.itemsize)
            for pitch in (layout.axes[layout.row_axis].pitch, layout.scratch.phase_pitch)
        )
        size = layout.phases * phase_pitch if layout.phases > 1 else count * cell_pitch
        # Upward, so that each run replaces what the last one wrote past its end.
        for plane in b.loop(0, planes if layout.depth is None else 1):
            at, dense = row.advanced(plane, steps), _Row(0, 0, self.itemsize, self.itemsize)
            for start in b.loop(0, size // words.itemsize, self.width):
                bits = self._result(at.advanced(start, dense), self.width, dense)
                memory.store(b, buffer + plane * size + start * words.itemsize, words, bits, words.itemsize)
        return Source(buffer, words, cell_pitch, phase_pitch, size)

    def _load(self, address: Index, width: int, step: Index) -> Value:
        words = self.layout.types.arithmetic.accumulator
        return memory.load(self.b, address, words, width, step).bits_as(self.folder.kind)

    def _result(self, at: _Row, width: int, steps: _Row, old: Value | None = None) -> Value:
        types = self.layout.types
        divisors = self._load(at.divisors, width, steps.divisors) if types.needs_divisor else None
        bias = None if types.bias is None else memory.load(self.b, at.bias, types.bias, width, steps.bias)
        return self.folder.finish(self._load(at.totals, width, steps.totals), divisors, bias, old)

    def _finish_run(self, count: Index, row: _Row, steps: _Row) -> None:
        b, types = self.b, self.layout.types

        def finished(start: Index, width: int, old: Value | None = None) -> Value:
            at = row.advanced(start, steps)
            if self.early:
                return memory.load(b, at.totals, dtypes.native(types.image), width, steps.totals)
            return self._result(at, width, steps, old)

        def peek(start: Index, width: int) -> Value | None:
            if not types.arithmetic.accumulate:
                return None
            return memory.load(b, row.image + start * steps.image, types.image, width, steps.image)

        def store(start: Index, width: int, old: Value | None) -> None:
            target = row.image + start * steps.image
            memory.store(b, target, types.image, finished(start, width, old), steps.image)

        if self.layout.next_row is not None:
            for offset in b.loop(0, count * steps.image, LINE):
                b.prefetch(row.image + self.layout.next_row + offset)
        if self.writer is not None:
            self.writer.write(row.image, count, finished)
        else:
            memory.cover(b, count, b.lanes_of(self.word) if self.early else self.width, store, peek)
