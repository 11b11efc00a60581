"""col2im with no tile of totals: `direct_sums` makes each sum in registers.

It reads "columns" in place, and the longer runs of "rows". The shortest runs are first transposed into
"columns", for a few channels and as many rows of windows as fit the L2 cache.

    columns   | a0 a1 a2 .. | b0 b1 b2 .. | c0 c1 c2 .. |      transpose      entry 0   a0 b0 c0 ..
                                                               -------->      entry 1   a1 b1 c1 ..
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece, Tiling, locate, points
from patchfold.codegen.cpu.readahead import PiecesAhead, ReadAhead
from patchfold.codegen.cpu.transposing import Matrix, MicroTile, transpose
from patchfold.codegen.values import Index, dot, product
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.direct_sums import DirectSums, Summer


class DirectPlane(NamedTuple):
    tiling: Tiling
    image: Index
    cols: Index


class PlaneAhead(NamedTuple):
    """The next plane's columns are prefetched in order, ``step`` bytes at each step of the sums."""

    plane_bytes: Index
    step: Index


class PatchesAhead(NamedTuple):
    """For "rows", whose last plane is the channels. Only they and the first axis are cut into tiles."""

    patch_bytes: Index
    piece_bytes: Index  # the next tile is prefetched in such pieces
    piece_pitch: Index
    lines: Index  # so many at each step of the sums
    streams: int  # in so many places at once


class PatchStage(NamedTuple):
    offset: Index  # in scratch
    pitch: Index  # there, between two entries of a patch
    taps: int
    channels: Index  # so many are transposed at once
    micro: MicroTile
    lines: Index  # of the next tile, that are prefetched for each micro-tile


class FoldDirect(NamedTuple):
    sums: DirectSums
    planes: tuple[DirectPlane, ...]
    ahead: PlaneAhead | None = None
    patches: PatchesAhead | None = None
    stage: PatchStage | None = None

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        summer = Summer(b, frame, self.sums)
        if self.patches is None:
            self._fold_planes(b, frame, summer)
        else:
            self._fold_patches(b, frame, summer, self.patches)
        summer.writer.close()

    def _tile(self, b: VectorBuilder, item: Index) -> tuple[list[Piece], list[Piece]]:
        """Its planes and its box."""
        pieces = locate(b, item, [x.tiling for x in self.planes] + [x.tiling for x in self.sums.axes])
        return pieces[: len(self.planes)], pieces[len(self.planes) :]

    def _fold_planes(self, b: VectorBuilder, frame: ColumnsFrame, summer: Summer) -> None:
        reader, progress = ReadAhead(b), b.variable(b.value(0))

        def read_ahead() -> None:
            if self.ahead is not None:
                progress.set(progress.get() + self.ahead.step)
                reader.reach(progress.get())

        for item in frame.claimed(b):
            planes, box = self._tile(b, item)
            for at in points(b, planes):
                cols = frame.cols + dot(at, [plane.cols for plane in self.planes])
                progress.set(cols + (0 if self.ahead is None else self.ahead.plane_bytes))
                summer.fold(cols, frame.image + dot(at, [x.image for x in self.planes]), box, read_ahead)

    def _fold_patches(
        self, b: VectorBuilder, frame: ColumnsFrame, summer: Summer, spec: PatchesAhead
    ) -> None:
        ahead = PiecesAhead(b, spec.piece_bytes, spec.piece_pitch, spec.streams)
        row_bytes = product(axis.shape.windows for axis in self.sums.axes[1:]) * spec.patch_bytes
        for item in frame.claimed(b):
            planes, box = self._tile(b, item + 1)
            first, count = self._windows(b, box[0])
            following = frame.cols + self._offset(planes, "cols") + first * row_bytes
            ahead.start(following, b.ceil_div(count * row_bytes, spec.piece_pitch))
            planes, box = self._tile(b, item)
            cols: Index = frame.cols + self._offset(planes, "cols")
            channels = planes[-1].size
            sources: Iterator[tuple[Index, Index]]
            if self.stage is None:
                sources = (
                    (channel, cols + channel * self.planes[-1].cols) for channel in b.loop(0, channels)
                )
            else:
                sources = self._staged(b, frame, cols, channels, self._windows(b, box[0]), ahead)
            for channel, entries in sources:
                image = frame.image + self._offset(planes, "image") + channel * self.planes[-1].image
                summer.fold(entries, image, box, lambda: ahead.advance(spec.lines))

    def _staged(
        self,
        b: VectorBuilder,
        frame: ColumnsFrame,
        cols: Index,
        channels: Index,
        rows: Piece,
        ahead: PiecesAhead,
    ) -> Iterator[tuple[Index, Index]]:
        """Transpose rows of windows, some channels at a time. Yields each with its address in scratch."""
        assert self.stage is not None
        assert self.patches is not None
        stage, pitch, dtype = self.stage, self.patches.patch_bytes, self.sums.types.cols
        in_row = product(axis.shape.windows for axis in self.sums.axes[1:])
        staged = Matrix(frame.scratch + stage.offset, stage.pitch, dtype)
        origin = staged.address - rows.start * self.sums.axes[0].window
        for start in b.loop(0, channels, stage.channels):
            stop = b.minimum(start + stage.channels, channels)
            first = b.maximum(stop - stage.channels, 0)  # The last few overlap, to fill a micro-tile.
            patches = Matrix(cols + rows.start * in_row * pitch + first * self.planes[-1].cols, pitch, dtype)
            counts = rows.size * in_row, (stop - first) * stage.taps
            transpose(b, stage.micro, counts, patches, staged, True, 1, lambda *_: ahead.advance(stage.lines))
            for channel in b.loop(start, stop):
                yield channel, origin + (channel - first) * stage.taps * stage.pitch

    def _offset(self, planes: Sequence[Piece], side: str) -> Index:
        return dot([piece.start for piece in planes], [getattr(plane, side) for plane in self.planes])

    def _windows(self, b: VectorBuilder, elements: Piece) -> Piece:
        """Those of the first axis that reach a tile."""
        shape, (start, size) = self.sums.axes[0].shape, elements
        first = b.ceil_div(start + shape.before - shape.extent + 1, shape.stride)
        stop = b.minimum((start + size - 1 + shape.before) // shape.stride + 1, shape.windows)
        return Piece(first, b.maximum(stop - first, 0))
