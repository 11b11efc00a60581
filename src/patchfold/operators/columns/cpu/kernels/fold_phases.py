"""col2im of "columns" with a wide stride: the taps of one stride are transposed into pieces of image rows.

    columns   tap 0   a0 b0 c0 | d0 e0 f0      transpose     a0 a1 a2 b0 b1 b2 c0 c1 c2     each is added onto
              tap 1   a1 b1 c1 | d1 e1 f1      -------->     d0 d1 d2 e0 e1 e2 f0 f1 f2     a row of totals
              tap 2   a2 b2 c2 | d2 e2 f2

Along each axis an element lies in a *cell* of one stride, at some *phase*. Tap ``shift*stride + phase`` of
window ``w`` lands in cell ``w + shift``, so windows ascend as shifts descend. A tile is a range of cells and
of phases. It can therefore hold many windows however large they are, and read them in long pieces that run on
from one row of windows to the next.
"""

from collections.abc import Iterator
from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece, Tiling, locate
from patchfold.codegen.cpu.readahead import Prefetcher
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.transposing import Matrix, transpose
from patchfold.codegen.cpu.writer import RunWriter
from patchfold.codegen.values import U32, Index, Value, dot, floor_power_of_two, total
from patchfold.core import dtypes
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.fold_frames import FrameAdder
from patchfold.operators.columns.cpu.kernels.phases_schedule import PhasesSchedule
from patchfold.operators.columns.folding import Folder

# With so many phases, a loop over each window's last few taps costs less than adding the zeros after them.
_LONG_CELL = 32


class _Tile(NamedTuple):
    planes: list[Piece]
    cells: list[Piece]
    phases: list[Piece]


class _Taps(NamedTuple):
    """One tap of each axis opened so far."""

    cols: Index
    weight: Index
    totals: Index
    shifts: tuple[Index, ...]


class FoldPhases(PhasesSchedule):
    __slots__ = ()

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        folder = Folder(b, self.types)
        adder, epilogue = _Adder(b, frame, self, folder), _Epilogue(b, frame, self, folder)
        last_place = b.variable(b.value(-1))
        for item in frame.claimed(b):
            tile = self._tile(b, item)
            adder.prefetcher = Prefetcher(b, self._offset(self._tile(b, item + 1)) - self._offset(tile))
            if self.types.needs_divisor:
                place = item
                for plane in self.planes:
                    place = place // plane.size
                with b.when(last_place.get().differs(place)):
                    last_place.set(place)
                    adder.sum(tile, frame.scratch + self.scratch.divisors, for_divisor=True)
            adder.sum(tile, frame.scratch + self.scratch.totals, for_divisor=False)
            epilogue.finish(tile)
        epilogue.writer.close()

    def _tile(self, b: VectorBuilder, item: Index) -> _Tile:
        """Tiles follow the image, once for each range of a row's phases.

        A tile then has as many taps in a row as the next, and so prefetches all of those. Planes that can
        share their divisors follow each other.
        """
        planes = [Tiling(plane.size, 1) for plane in self.planes]
        *place, row_phases = (tiling for axis in self.axes for tiling in (axis.cells, axis.phases))
        place.insert(0, row_phases)
        if self.types.needs_divisor:
            pieces = locate(b, item, place + planes)
            at, which = pieces[: len(place)], pieces[len(place) :]
        else:
            pieces = locate(b, item, planes + place)
            at, which = pieces[len(planes) :], pieces[: len(planes)]
        return _Tile(which, at[1::2], [*at[2::2], at[0]])

    def _offset(self, tile: _Tile) -> Index:
        """Roughly where a tile's entries start in the columns."""
        planes = (piece.start * plane.cols for piece, plane in zip(tile.planes, self.planes, strict=True))
        phases = (piece.start * axis.tap for piece, axis in zip(tile.phases, self.axes, strict=True))
        return total(planes) + total(phases) + tile.cells[0].start * self.axes[0].window


class _Adder:
    def __init__(self, b: VectorBuilder, frame: ColumnsFrame, schedule: FoldPhases, folder: Folder) -> None:
        self.b, self.frame, self.schedule, self.folder = b, frame, schedule, folder
        self.row, self.prefetcher = schedule.axes[-1], Prefetcher(b, None)
        self.itemsize, self.entry_size = folder.kind.bits // 8, schedule.types.cols.itemsize
        # Whether the last shift is filled up with zeros for the taps that it lacks.
        self.adds_zeros = not isinstance(self.row.phases.most, int) or self.row.phases.most < _LONG_CELL
        self.partial_fields = b.variable(b.value(0))  # of what is staged between zeros

    def sum(self, tile: _Tile, totals: Index, for_divisor: bool) -> None:
        """Sum the entries that land on a tile; with ``for_divisor``, their shares of the divisors."""
        planes = zip(tile.planes, self.schedule.planes, strict=True)
        cols = self.frame.cols + total(piece.start * plane.cols for piece, plane in planes)
        if for_divisor or self.schedule.frames is None:
            self._add_shifts(tile, cols, totals, for_divisor)
            return
        frames = FrameAdder(self.b, self.frame, self.schedule, self.folder)
        with self.b.either(frames.is_safe(cols, tile.cells[0]), likely=True) as (inside, at_the_end):
            with inside:
                frames.sum(cols, tile.cells[0], tile.phases[0], totals, self.prefetcher)
            with at_the_end:
                self._add_shifts(tile, cols, totals, for_divisor)

    def _add_shifts(self, tile: _Tile, cols: Index, totals: Index, for_divisor: bool) -> None:
        b, row = self.b, self.row
        memory.fill(b, totals, self.schedule.scratch.tile_bytes, b.constant(0, U32))
        first, fields = tile.phases[-1]
        whole = b.ceil_div(row.kernel - first - fields + 1, row.phases.size)
        left = row.kernel - first - whole * row.phases.size
        for taps in self._outer_taps(tile, _Taps(cols, self.frame.weights, totals, ())):
            if not isinstance(left, int) or left > 0:
                with b.when(left > 0):
                    self._add_shift(tile, taps, whole, left, for_divisor, partial=True)
            for done in b.loop(0, whole):
                self._add_shift(tile, taps, whole - 1 - done, fields, for_divisor, partial=False)

    def _outer_taps(self, tile: _Tile, taps: _Taps) -> Iterator[_Taps]:
        """Loop over those of all axes but the last."""
        b, dim = self.b, len(taps.shifts)
        if dim == len(self.schedule.axes) - 1:
            yield taps
            return
        axis, phases = self.schedule.axes[dim], tile.phases[dim]
        shifts = b.ceil_div(axis.kernel - phases.start, axis.phases.size)
        for done in b.loop(0, shifts):
            shift = shifts - 1 - done
            first = shift * axis.phases.size + phases.start
            for phase in b.loop(0, b.minimum(phases.size, axis.kernel - first)):
                inside = _Taps(
                    taps.cols + (first + phase) * axis.tap,
                    taps.weight + (first + phase) * axis.weight,
                    taps.totals + phase * axis.phase_pitch,
                    (*taps.shifts, shift),
                )
                yield from self._outer_taps(tile, inside)

    def _add_shift(
        self, tile: _Tile, taps: _Taps, shift: Index, fields: Index, for_divisor: bool, partial: bool
    ) -> None:
        """So many taps of the last axis, from the tile's first phase on, for every window that they reach."""
        b, axes = self.b, self.schedule.axes
        first_tap = shift * self.row.phases.size + tile.phases[-1].start
        windows, totals = [], taps.totals
        for axis, cells, each in zip(axes, tile.cells, (*taps.shifts, shift), strict=True):
            lowest = cells.start + axis.skipped - each
            start = b.maximum(lowest, 0)
            windows.append(Piece(start, b.minimum(lowest + cells.size, axis.windows) - start))
            totals = totals + (start - lowest) * axis.cell_pitch
        with b.when(b.value(windows[0].size) > 0):
            if for_divisor or self.schedule.types.weights is not None:
                self._fill_table(taps.weight, first_tap, fields)
            staged: Index = 0
            if not for_divisor:
                staged = self._stage(taps.cols + first_tap * self.row.tap, windows[0], fields, partial)
            pitches = [axis.window * self.row.phases.most for axis in axes]
            staged = staged + dot([piece.start for piece in windows[1:]], pitches[1:])
            for at in b.nest([piece.size for piece in windows[:-1]]):
                source = staged + dot(at, pitches)
                target = totals + dot(at, [axis.cell_pitch for axis in axes])
                for first, count in self._runs(windows[-1].size, fields, partial):
                    run = source + first * self.entry_size, target + first * self.itemsize
                    self._add_row(count, *run, for_divisor)

    def _runs(self, windows: Index, fields: Index, partial: bool) -> Iterator[tuple[Index, Index]]:
        """The start and length of each part of a staged row that is added."""
        phases = self.row.phases.most
        if partial and not self.adds_zeros:
            yield from ((first, fields) for first in self.b.loop(0, windows * phases, phases))
        else:
            yield 0, windows * phases

    def _stage(self, cols: Index, windows: Piece, fields: Index, partial: bool) -> Index:
        b, schedule, dtype = self.b, self.schedule, self.schedule.types.cols
        staged = self.frame.scratch + (schedule.scratch.partial if partial else schedule.scratch.whole)
        if partial and self.adds_zeros:
            with b.when(self.partial_fields.get().differs(fields)):
                self.partial_fields.set(fields)
                memory.fill(b, staged, schedule.scratch.staged_bytes, b.constant(0, U32))
        step = schedule.axes[0].window
        taps = Matrix(cols + windows.start * step, self.row.tap, dtype)
        runs = Matrix(staged, self.row.phases.most * self.entry_size, dtypes.native(dtype))
        (self._split_taps if schedule.by_taps else self._merge_taps)(taps, fields, windows.size * step, runs)
        return staged

    def _merge_taps(self, taps: Matrix, fields: Index, length: Index, runs: Matrix) -> None:
        """Each of so many taps has ``length`` bytes of windows, and is loaded in vectors."""
        b, micro, (source, pitch, _) = self.b, self.schedule.micro, taps

        def prefetch(record: Index, field: Index) -> None:
            along, width = record * self.entry_size, micro.records * self.entry_size
            with b.either(b.value(length).equals(pitch)) as (adjacent, apart):
                with adjacent:  # As far as if the same bytes had been read in order.
                    for at in range(0, width * micro.fields, LINE):
                        self.prefetcher.touch(source + along * fields + field * width + at)
                with apart:
                    self.prefetcher.rows(source + field * pitch, micro.fields, pitch, along, width, length)

        transpose(b, micro, (length // self.entry_size, fields), runs, taps, False, 1, prefetch)

    def _split_taps(self, taps: Matrix, count: Index, length: Index, runs: Matrix) -> None:
        """The same the other way round: each window's run is stored in vectors."""
        micro, (source, pitch, _) = self.schedule.micro, taps
        if isinstance(count, int):  # The last shift may have few taps.
            micro = micro._replace(records=max(micro.fields, min(micro.records, floor_power_of_two(count))))

        def prefetch(tap: Index, window: Index) -> None:
            along, width = window * self.entry_size, micro.fields * self.entry_size
            self.prefetcher.rows(source + tap * pitch, micro.records, pitch, along, width, length)

        transpose(self.b, micro, (count, length // self.entry_size), taps, runs, True, 1, prefetch)

    def _fill_table(self, weights: Index, first_tap: Index, fields: Index) -> None:
        """The weight of each phase, or 1, and 0 for those with no tap; repeated for a few cells."""
        b, schedule, kind = self.b, self.schedule, self.folder.kind
        table, cell = self.frame.scratch + schedule.scratch.table, self.row.phases.most * self.itemsize
        memory.fill(b, table, cell, b.constant(0, U32))
        for field in b.loop(0, fields):
            weight = b.constant(1, kind)
            if schedule.types.weights is not None:
                address = weights + (first_tap + field) // schedule.channels * self.row.weight
                weight = self.folder.weight(memory.load(b, address, schedule.types.weights))
            b.store(table + field * self.itemsize, weight)
        for copy in b.loop(cell, schedule.period * self.itemsize, cell):

            def repeat(start: Index, width: int, _: Value | None, copy: Index = copy) -> None:
                at = table + start * self.itemsize
                b.store(at + copy, b.load(at, kind, width))

            memory.cover(b, self.row.phases.most, b.lanes_of(self.itemsize), repeat)

    def _add_row(self, count: Index, staged: Index, totals: Index, for_divisor: bool) -> None:
        b, schedule, folder = self.b, self.schedule, self.folder
        table, dtype = self.frame.scratch + schedule.scratch.table, dtypes.native(schedule.types.cols)
        tabled = for_divisor or schedule.types.weights is not None
        for first in b.loop(0, count, schedule.period) if tabled else [0]:

            def load_old(start: Index, width: int, first: Index = first) -> Value:
                return b.load(totals + (first + start) * self.itemsize, folder.kind, width)

            def add(start: Index, width: int, old: Value | None, first: Index = first) -> None:
                assert old is not None
                weight = b.load(table + start * self.itemsize, folder.kind, width) if tabled else None
                if for_divisor:
                    value = folder.share(weight)
                else:
                    address = staged + (first + start) * self.entry_size
                    bits = memory.load(b, address, dtype, width, self.entry_size)
                    value = folder.contribution(bits, weight)
                b.store(totals + (first + start) * self.itemsize, old + value)

            length = b.minimum(count - first, schedule.period) if tabled else count
            memory.cover(b, length, b.lanes_of(self.itemsize), add, load_old)


class _Epilogue:
    def __init__(self, b: VectorBuilder, frame: ColumnsFrame, schedule: FoldPhases, folder: Folder) -> None:
        self.b, self.frame, self.schedule, self.folder = b, frame, schedule, folder
        self.itemsize = folder.kind.bits // 8
        lanes = b.lanes_of(self.itemsize)
        self.writer = RunWriter(b, frame.scratch, schedule.types.image, lanes, schedule.streaming)

    def finish(self, tile: _Tile) -> None:
        b, row, (cells, phases) = self.b, self.schedule.axes[-1], (tile.cells[-1], tile.phases[-1])
        planes = zip(tile.planes, self.schedule.planes, strict=True)
        image = self.frame.image + total(piece.start * plane.image for piece, plane in planes)
        cut = row.phases.tile is not None
        for target, offset in self._rows(tile, 0, image, 0):
            for cell in b.loop(0, cells.size if cut else 1):
                first = (cells.start + cell) * row.phases.size + phases.start - row.skew
                start = b.maximum(first, 0)
                stop = b.minimum(first + phases.size * (1 if cut else cells.size), row.size)
                at = offset + cell * row.cell_pitch + (start - first) * self.itemsize
                with b.when(b.value(start) < stop):
                    self._write(stop - start, at, target + start * row.image)

    def _rows(self, tile: _Tile, dim: int, image: Index, offset: Index) -> Iterator[tuple[Index, Index]]:
        """Loop over the rows that lie in the image: their addresses, and their offsets in the totals."""
        b, axis = self.b, self.schedule.axes[dim]
        if dim == len(self.schedule.axes) - 1:
            yield image, offset
            return
        cells, phases = tile.cells[dim], tile.phases[dim]
        for cell, phase in b.nest([cells.size, phases.size]):
            position = (cells.start + cell) * axis.phases.size + phases.start + phase - axis.skew
            with b.when(b.within(position, axis.size)):
                inside = offset + cell * axis.cell_pitch + phase * axis.phase_pitch
                yield from self._rows(tile, dim + 1, image + position * axis.image, inside)

    def _write(self, count: Index, offset: Index, image: Index) -> None:
        b, types, scratch, kind = self.b, self.schedule.types, self.schedule.scratch, self.folder.kind

        def finished(start: Index, width: int) -> Value:
            at = self.frame.scratch + offset + start * self.itemsize
            divisors = b.load(at + scratch.divisors, kind, width) if types.needs_divisor else None
            return self.folder.finish(b.load(at + scratch.totals, kind, width), divisors, None, None)

        self.writer.write(image, count, finished)
