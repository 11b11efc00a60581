"""im2col to "columns" with a wide stride: pieces of image rows are transposed into ranges of windows.

    image   a0 a1 a2 b0 b1 b2 c0 c1 c2     stage     a0 a1 a2     transpose     tap 0   a0 b0 c0 d0 e0 f0
            ..                             ----->    b0 b1 b2     -------->     tap 1   a1 b1 c1 d1 e1 f1
            d0 d1 d2 e0 e1 e2 f0 f1 f2               ..                         tap 2   a2 b2 c2 d2 e2 f2

The windows run on from one row to the next, so vectors are full however few a row has.
"""

from collections.abc import Iterator
from typing import NamedTuple

from patchfold.codegen import axes
from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece, Tiling, locate
from patchfold.codegen.cpu.readahead import Prefetcher
from patchfold.codegen.cpu.transposing import Matrix, MicroTile, transpose
from patchfold.codegen.cpu.writer import RunWriter
from patchfold.codegen.values import Condition, Index, Value, total
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.pad_value import PadValue
from patchfold.operators.columns.problem import Plane


class FlatAxis(NamedTuple):
    """The last one counts the channels of a channels-last image among its taps and elements."""

    size: Index
    before: Index
    stride: Index
    dilation: Index
    near: bool  # as in `Window`
    windows: Tiling  # only those of the first axis are cut
    taps: Tiling
    image: Index
    tap: Index
    window: Index


class _Tile(NamedTuple):
    image: Index  # of its plane
    cols: Index  # of its first window
    windows: list[Piece]
    taps: list[Piece]


class UnfoldFlat(NamedTuple):
    image: DType
    cols: DType
    planes: tuple[Plane, ...]
    axes: tuple[FlatAxis, ...]
    channels: int  # in the last axis
    fields: int  # how many of its taps are transposed at once
    whole_rows: bool  # a window is staged with all of its stride, so that a row of them is one run
    micro: MicroTile
    pad_mode: str
    pad_value: PadValue
    streaming: bool
    records: Index  # where in scratch the windows are staged
    transposed: Index

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        copier = _Copier(b, frame, self)
        for item in frame.claimed(b):
            tile = self._tile(b, frame, item)
            lead = self._origin(self._tile(b, frame, item + 1)) - self._origin(tile)
            copier.prefetcher = Prefetcher(b, lead)
            taps = tile.taps[-1]
            for steps in b.nest([piece.size for piece in tile.taps[:-1]]):
                outer = [piece.start + step for piece, step in zip(tile.taps, steps, strict=False)]
                for done in b.loop(0, taps.size, self.fields):
                    copier.copy(tile, [*outer, taps.start + done], b.minimum(self.fields, taps.size - done))
        copier.writer.close()

    def _tile(self, b: VectorBuilder, frame: ColumnsFrame, item: Index) -> _Tile:
        planes = [Tiling(plane.size, 1) for plane in self.planes]
        pieces = locate(b, item, [*planes, *(x for axis in self.axes for x in (axis.windows, axis.taps))])
        starts = [(piece.start, plane) for piece, plane in zip(pieces, self.planes, strict=False)]
        windows, taps = pieces[len(planes) :: 2], pieces[len(planes) + 1 :: 2]
        cols = total(start * plane.cols for start, plane in starts) + windows[0].start * self.axes[0].window
        image = total(start * plane.image for start, plane in starts)
        return _Tile(frame.image + image, frame.cols + cols, windows, taps)

    def _origin(self, tile: _Tile) -> Index:
        """Where a tile would start in the image, if there were no padding."""
        return tile.image + total(
            (windows.start * axis.stride + taps.start * axis.dilation) * axis.image
            for axis, windows, taps in zip(self.axes, tile.windows, tile.taps, strict=True)
        )


class _Copier:
    def __init__(self, b: VectorBuilder, frame: ColumnsFrame, schedule: UnfoldFlat) -> None:
        self.b, self.frame, self.schedule, self.row = b, frame, schedule, schedule.axes[-1]
        self.words, self.itemsize = dtypes.native(schedule.image), schedule.image.itemsize
        self.lanes, self.prefetcher = b.lanes_of(self.itemsize), Prefetcher(b, None)
        self.record = self.row.stride if schedule.whole_rows else schedule.fields  # in elements
        self.writer = RunWriter(b, frame.scratch, schedule.cols, self.lanes, schedule.streaming)

    def copy(self, tile: _Tile, taps: list[Index], fields: Index) -> None:
        """Every window of a tile, for one tap of each axis and so many more of the last."""
        b, schedule, itemsize = self.b, self.schedule, self.itemsize
        records = Matrix(self.frame.scratch + schedule.records, self.record * itemsize, self.words)
        for source, exists, first in self._rows(tile, taps, 0, tile.image, True, 0):
            staged = records.address + first * records.pitch
            self._stage_windows(tile.windows[-1], taps[-1], source, exists, staged)
        length = tile.windows[0].size * schedule.axes[0].window
        transposed = Matrix(self.frame.scratch + schedule.transposed, length, self.words)
        counts = length // itemsize, b.maximum(fields, schedule.micro.fields)
        transpose(b, schedule.micro, counts, records, transposed, splits=True)
        target = tile.cols + total(tap * axis.tap for tap, axis in zip(taps, schedule.axes, strict=True))
        # Uncut, the windows of one tap are followed by those of the next.
        together = b.value(length).equals(self.row.tap)
        for field in b.loop(0, b.select(together, 1, fields)):
            count = b.select(together, fields, 1) * (length // itemsize)
            self._write(count, transposed.address + field * length, target + field * self.row.tap)

    def _rows(
        self, tile: _Tile, taps: list[Index], dim: int, image: Index, exists: Condition, row: Index
    ) -> Iterator[tuple[Index, Condition, Index]]:
        """Loop over the rows of windows: the row of the image, whether it exists, and the first record."""
        b, axis, windows = self.b, self.schedule.axes[dim], tile.windows[dim]
        if dim == len(self.schedule.axes) - 1:
            yield image, exists, row * windows.size
            return
        for step in b.loop(0, windows.size):
            position = (windows.start + step) * axis.stride + taps[dim] * axis.dilation - axis.before
            inside = exists
            if self.schedule.pad_mode == "constant":
                inside = exists & b.within(position, axis.size)
            else:
                position = axes.source(b, position, axis.size, self.schedule.pad_mode, axis.near)
            source = image + position * axis.image
            yield from self._rows(tile, taps, dim + 1, source, inside, row * windows.size + step)

    def _stage_windows(
        self, windows: Piece, tap: Index, row: Index, exists: Condition, staged: Index
    ) -> None:
        first = windows.start * self.row.stride + tap - self.row.before
        if self.schedule.whole_rows:
            self._stage(first, windows.size * self.record, row, exists, staged)
            return
        for step in self.b.loop(0, windows.size):
            target = staged + step * self.record * self.itemsize
            self._stage(first + step * self.row.stride, self.record, row, exists, target)

    def _stage(self, position: Index, count: Index, row: Index, exists: Condition, staged: Index) -> None:
        """So many elements of a padded row. Upward, so that each part replaces the last one's overshoot."""
        b, itemsize = self.b, self.itemsize
        start = b.minimum(b.maximum(-position, 0), count)
        stop = b.select(exists, b.maximum(b.minimum(self.row.size - position, count), start), start)
        source, target = row + (position + start) * itemsize, staged + start * itemsize

        def copy(at: Index, width: int, _: Value | None) -> None:
            self.prefetcher.touch(source + at * itemsize)
            place = target + at * itemsize
            b.store(place, memory.load(b, source + at * itemsize, self.schedule.image, width, itemsize))

        self._pad(position, start, row, staged)
        memory.cover(b, stop - start, self.lanes, copy)
        self._pad(position + stop, count - stop, row, staged + stop * itemsize)

    def _pad(self, position: Index, count: Index, row: Index, staged: Index) -> None:
        b, schedule, itemsize = self.b, self.schedule, self.itemsize
        if schedule.pad_mode == "constant":
            memory.fill(b, staged, count * itemsize, schedule.pad_value.element(b, self.words))
            return
        pixels = self.row.size // schedule.channels
        for at in b.loop(0, count):
            pixel, channel = b.floor_divmod(b.value(position + at), schedule.channels)
            # Records may pass the padding, where any element will do.
            mirrored = axes.source(b, pixel, pixels, schedule.pad_mode, self.row.near)
            element = b.minimum(b.maximum(mirrored, 0), pixels - 1) * schedule.channels + channel
            bits = memory.load(b, row + element * itemsize, schedule.image)
            b.store(staged + at * itemsize, bits)

    def _write(self, count: Index, source: Index, target: Index) -> None:
        b, itemsize = self.b, self.itemsize

        def produce(start: Index, width: int) -> Value:
            return memory.load(b, source + start * itemsize, self.words, width, itemsize)

        self.writer.write(target, count, produce)
