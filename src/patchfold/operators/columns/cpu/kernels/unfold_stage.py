"""Copy a tile of the image into scratch for `UnfoldTiles`: padded, byte-swapped and split into phases."""

from collections.abc import Iterator
from typing import NamedTuple

from patchfold.codegen import axes
from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece, Tiling
from patchfold.codegen.cpu.readahead import PIECE_BYTES, Prefetcher, ReadAhead
from patchfold.codegen.cpu.transposing import Matrix, MicroTile, transpose
from patchfold.codegen.cpu.writer import BUFFER_BYTES, OVERSHOOT
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Condition, Index, Value, total
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.pad_value import PadValue

STAGE_OFFSET = BUFFER_BYTES + OVERSHOOT
_UNROLLED_ROWS = 12


class LoopLevel(NamedTuple):
    """One loop over the result. Round ``i`` reads at ``i % period * source + i // period * carry``."""

    loop: Loop
    tiling: Tiling
    cols: Index
    image: Index
    source: Index
    period: int | None = None
    carry: Index = 0
    backward: bool = False  # run from the end, so that the result is still written upward

    def source_offset(self, index: Index) -> Index:
        if self.period is None:
            return index * self.source
        return index % self.period * self.source + index // self.period * self.carry


class StagedAxis(NamedTuple):
    """Cell ``j`` of phase ``p`` holds the element ``p*phase_step + j*cell_step`` after the tile's first."""

    dim: int
    size: Index
    before: Index
    near: bool  # as in `Window`
    stride: int
    dilation: int
    image: Index
    phases: Index
    phase_step: int
    phase_pitch: Index
    cells: Index
    cell_step: int
    cell_pitch: Index


class RowTranspose(NamedTuple):
    """A row is a matrix of cells and of what lies across them, dense one way in the image only."""

    across: Loop | None  # a plane, or None for the phases
    micro: MicroTile
    step: int  # in the image, between the fields of a record


class ImageStage(NamedTuple):
    axes: tuple[StagedAxis, ...]  # the axis of the rows last
    depth: Loop | None
    dense_rows: bool  # a row's cells and their depth are one run in the image
    size: Index
    pad_mode: str | None  # None: no tap falls on padding
    pad_value: PadValue
    transposing: RowTranspose | None
    reads_ahead: bool


class Stager:
    def __init__(
        self,
        b: VectorBuilder,
        frame: ColumnsFrame,
        levels: tuple[LoopLevel, ...],
        stage: ImageStage,
        dtype: DType,
    ) -> None:
        self.prefetcher = Prefetcher(b, None)
        self.b, self.frame, self.spec, self.dtype = b, frame, stage, dtype
        self.levels = {level.loop: level for level in levels}
        self.mirrored = stage.pad_mode not in (None, "constant")
        self.tile = frame.scratch + STAGE_OFFSET
        self.lanes = b.lanes_of(self.dtype.itemsize)
        self.ahead = ReadAhead(b) if stage.reads_ahead else None
        # The rows of a tiny plane are a load and a store each, too little for a loop or for pacing.
        known_row = isinstance(stage.axes[-1].cells, int)
        self.tiny = known_row and stage.depth is None and stage.pad_mode == "constant"
        # Where the last tile began on each axis; none begins at the lowest int.
        self.last_origins = [b.variable(b.value(-(2**63))) for _ in stage.axes]

    def stage(self, pieces: dict[Loop, Piece], prefetcher: Prefetcher) -> Index:
        spec, self.prefetcher = self.spec, prefetcher
        origins = [
            pieces[Loop("window", axis.dim)].start * axis.stride
            + pieces[Loop("tap", axis.dim)].start * axis.dilation
            - axis.before
            for axis in spec.axes
        ]
        if spec.pad_mode == "constant":
            self._fill_padding(origins)
        planes = [loop for loop in self.levels if loop.role == "plane"]
        first = self.frame.image + total(pieces[loop].start * self.levels[loop].image for loop in planes)
        inner = spec.depth if spec.transposing is None else spec.transposing.across
        depth = 1 if inner is None else pieces[inner].size
        outer = [(self.levels[loop], pieces[loop].size) for loop in planes if loop != inner]
        for plane, staged_plane in self._planes(outer, first, self.tile):
            if self.ahead is not None and self.tiny:
                self.ahead.reach(plane)
            for row, staged_row in self._rows(0, origins, plane, staged_plane):
                self._stage_row(origins[-1], depth, row, staged_row)
        return self.tile

    def _fill_padding(self, origins: list[Index]) -> None:
        """Tiles at one place share their padding, so stepping through planes fills it once."""
        b, spec = self.b, self.spec
        moved: Condition = False
        outside: Condition = False
        for axis, origin, last in zip(spec.axes, origins, self.last_origins, strict=True):
            end = origin + (axis.phases - 1) * axis.phase_step + (axis.cells - 1) * axis.cell_step
            moved, outside = moved | last.get().differs(origin), outside | (origin < 0) | (end >= axis.size)
            last.set(origin)
        with b.when(moved & outside):
            memory.fill(b, self.tile, spec.size, spec.pad_value.element(b, self.dtype))

    def _planes(
        self, levels: list[tuple[LoopLevel, Index]], image: Index, tile: Index
    ) -> Iterator[tuple[Index, Index]]:
        if not levels:
            yield image, tile
            return
        (level, count), *rest = levels
        for index in self.b.loop(0, count):
            yield from self._planes(rest, image + index * level.image, tile + index * level.source)

    def _rows(
        self, at: int, origins: list[Index], image: Index, tile: Index
    ) -> Iterator[tuple[Index, Index]]:
        """Loop over the rows that hold anything but constant padding, in the image's order."""
        b, spec = self.b, self.spec
        if at == len(spec.axes) - 1:
            yield image, tile
            return
        axis = spec.axes[at]
        unroll = _UNROLLED_ROWS if self.tiny and at == len(spec.axes) - 2 else 1
        for cell in b.loop(0, axis.cells, unroll=unroll):
            for phase in b.loop(0, axis.phases):
                position = origins[at] + phase * axis.phase_step + cell * axis.cell_step
                with b.when(self.mirrored or b.within(position, axis.size)):
                    position = self._source(axis, position) if self.mirrored else position
                    staged = tile + phase * axis.phase_pitch + cell * axis.cell_pitch
                    yield from self._rows(at + 1, origins, image + position * axis.image, staged)

    def _source(self, axis: StagedAxis, position: Index) -> Index:
        """The element that a position repeats. The last tile has cells past the padding, of any value."""
        b = self.b
        element = axes.source(b, position, axis.size, str(self.spec.pad_mode), axis.near)
        return b.minimum(b.maximum(element, 0), axis.size - 1) if axis.near else element

    def _stage_row(self, origin: Index, depth: Index, row: Index, tile: Index) -> None:
        spec, axis = self.spec, self.spec.axes[-1]
        if spec.transposing is not None and spec.transposing.across is None:
            self._split_row(origin, row, tile)
            return
        for phase in self.b.loop(0, axis.phases, unroll=2):
            position, staged = origin + phase * axis.phase_step, tile + phase * axis.phase_pitch
            first, stop = self._inside(position, axis.cell_step, axis.cells)
            inside = row + (position + first * axis.cell_step) * axis.image
            self._stage_cells(stop - first, depth, inside, staged + first * axis.cell_pitch)
            for cell in self._other_cells(first, stop) if self.mirrored else ():
                element = self._source(axis, position + cell * axis.cell_step)
                self._stage_cells(1, depth, row + element * axis.image, staged + cell * axis.cell_pitch)

    def _split_row(self, origin: Index, row: Index, tile: Index) -> None:
        """The cells that lie inside the image in every phase are transposed, and the others go one by one."""
        b, axis = self.b, self.spec.axes[-1]
        first, _ = self._inside(origin, axis.cell_step, axis.cells)
        _, stop = self._inside(origin + (axis.phases - 1) * axis.phase_step, axis.cell_step, axis.cells)
        stop, source = b.maximum(first, stop), row + (origin + first * axis.cell_step) * axis.image
        self._split(stop - first, axis.phases, source, tile + first * axis.cell_pitch, axis.phase_pitch)
        for cell in self._other_cells(first, stop):
            position, staged = origin + cell * axis.cell_step, tile + cell * axis.cell_pitch
            phases = (
                (0, axis.phases) if self.mirrored else self._inside(position, axis.phase_step, axis.phases)
            )
            for phase in b.loop(*phases):
                element = position + phase * axis.phase_step
                element = self._source(axis, element) if self.mirrored else element
                bits = memory.load(b, row + element * axis.image, self.dtype)
                b.store(staged + phase * axis.phase_pitch, bits)

    def _inside(self, position: Index, step: int, count: Index) -> tuple[Index, Index]:
        """Of so many steps along a row, those that lie in the image."""
        first, stop = (self.b.ceil_div(edge - position, step) for edge in (0, self.spec.axes[-1].size))
        return self.b.minimum(first, count), self.b.minimum(stop, count)

    def _other_cells(self, first: Index, stop: Index) -> Iterator[Index]:
        """Loop over the cells of a row that lie before and after a range."""
        for rounds in self.b.loop(0, self.spec.axes[-1].cells - (stop - first)):
            yield self.b.select(rounds < first, rounds, rounds + (stop - first))

    def _stage_cells(self, cells: Index, depth: Index, source: Index, staged: Index) -> None:
        spec, axis = self.spec, self.spec.axes[-1]
        cell_stride = axis.cell_step * axis.image
        if spec.transposing is not None and spec.transposing.across is not None:
            across = self.levels[spec.transposing.across]
            if isinstance(cells, int) and cells == 1:
                for at in self.b.loop(0, depth):
                    self._copy(1, source + at * across.image, 0, staged + at * across.source)
            elif across.loop == spec.depth:
                self._merge(cells, depth, source, across.image, staged)
            else:
                self._split(cells, depth, source, staged, across.source)
        elif spec.depth is None:
            self._copy(cells, source, cell_stride, staged)
        elif spec.dense_rows:
            self._copy(cells * depth, source, self.dtype.itemsize, staged)
        else:
            for cell in self.b.loop(0, cells):
                depth_stride = self.levels[spec.depth].image
                self._copy(depth, source + cell * cell_stride, depth_stride, staged + cell * axis.cell_pitch)

    def _split(self, cells: Index, fields: Index, source: Index, staged: Index, pitch: Index) -> None:
        """From cells that each hold a run of planes or phases in the image, to a run of cells for each."""
        b, axis, transposing = self.b, self.spec.axes[-1], self.spec.transposing
        assert transposing is not None
        _, micro, step = transposing
        records = Matrix(source, axis.cell_step * axis.image, self.dtype)

        def prefetch(record: Index, field: Index) -> None:
            along, width, length = (n * (step * self.dtype.itemsize) for n in (field, micro.fields, fields))
            first = source + record * records.pitch
            self.prefetcher.rows(first, micro.records, records.pitch, along, width, length)

        target = Matrix(staged, pitch, dtypes.native(self.dtype))
        transpose(b, micro, (cells, fields), records, target, True, step, prefetch)

    def _merge(self, cells: Index, depth: Index, source: Index, pitch: Index, staged: Index) -> None:
        """From a run of cells for each plane in the image, to cells that each hold a run of planes."""
        assert self.spec.transposing is not None
        micro, itemsize = self.spec.transposing.micro, self.dtype.itemsize

        def prefetch(record: Index, field: Index) -> None:
            along, width, length = (n * itemsize for n in (record, micro.records, cells))
            self.prefetcher.rows(source + field * pitch, micro.fields, pitch, along, width, length)

        records = Matrix(staged, self.spec.axes[-1].cell_pitch, dtypes.native(self.dtype))
        fields = Matrix(source, pitch, self.dtype)
        transpose(self.b, micro, (cells, depth), records, fields, False, 1, prefetch)

    def _copy(self, count: Index, source: Index, step: Index, staged: Index) -> None:
        b, itemsize = self.b, self.dtype.itemsize
        lanes = self.lanes if isinstance(step, int) else min(self.lanes, 4)
        paced = self.ahead is not None and isinstance(step, int) and not self.tiny
        most = max(lanes, PIECE_BYTES // max(step, 1)) if isinstance(step, int) else 0
        self.prefetcher.touch(source)
        for first, length in memory.pieces(b, count, most) if paced else [(0, count)]:

            def copy(start: Index, width: int, _: Value | None, first: Index = first) -> None:
                at = first + start
                self.prefetcher.vector(source + at * step, width, step)
                b.store(staged + at * itemsize, memory.load(b, source + at * step, self.dtype, width, step))

            if self.ahead is not None and not self.tiny:
                self.ahead.reach(source + first * step)
            memory.cover(b, length, lanes, copy)
