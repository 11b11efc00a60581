"""col2im with no tile of totals: `direct_sums` makes each sum in registers.

It reads "columns" in place. Small patches of "rows" are first transposed into "columns", for a few channels
and as many rows of windows as fit the L2 cache.

    columns   | a0 a1 a2 .. | b0 b1 b2 .. | c0 c1 c2 .. |      transpose      entry 0   a0 b0 c0 ..
                                                               -------->      entry 1   a1 b1 c1 ..
"""

from collections.abc import Sequence
from typing import NamedTuple

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece, Tiling, locate, points
from patchfold.codegen.cpu.readahead import PiecesAhead, ReadAhead
from patchfold.codegen.cpu.transposing import Matrix, MicroTile, transpose
from patchfold.codegen.values import Index, dot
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


class PatchStage(NamedTuple):
    """The last plane is the channels. Only they and the first axis are cut."""

    offset: Index  # in scratch
    pitch: Index  # there, between two entries of a patch
    taps: int
    patch_bytes: Index
    micro: MicroTile
    piece_bytes: Index  # the next tile is prefetched in such pieces
    piece_pitch: Index
    lines_transposing: Index  # so many lines at each step
    lines_summing: Index


class FoldDirect(NamedTuple):
    sums: DirectSums
    planes: tuple[DirectPlane, ...]
    ahead: PlaneAhead | None = None
    stage: PatchStage | None = None

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        summer = Summer(b, frame, self.sums)
        (self._fold_in_place if self.stage is None else self._fold_staged)(b, frame, summer)
        summer.writer.close()

    def _tile(self, b: VectorBuilder, item: Index) -> tuple[list[Piece], list[Piece]]:
        """Its planes and its box."""
        pieces = locate(b, item, [x.tiling for x in self.planes] + [x.tiling for x in self.sums.axes])
        return pieces[: len(self.planes)], pieces[len(self.planes) :]

    def _fold_in_place(self, b: VectorBuilder, frame: ColumnsFrame, summer: Summer) -> None:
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

    def _fold_staged(self, b: VectorBuilder, frame: ColumnsFrame, summer: Summer) -> None:
        stage, first, dtype = self.stage, self.sums.axes[0], self.sums.types.cols
        assert stage is not None
        ahead, staged = PiecesAhead(b, stage.piece_bytes, stage.piece_pitch), frame.scratch + stage.offset
        for item in frame.claimed(b):
            following, _, count = self._patches(b, frame, *self._tile(b, item + 1))
            ahead.start(following, b.ceil_div(count * stage.patch_bytes, stage.piece_pitch))
            planes, box = self._tile(b, item)
            patches, window, count = self._patches(b, frame, planes, box)
            counts = count, planes[-1].size * stage.taps
            records, fields = Matrix(patches, stage.patch_bytes, dtype), Matrix(staged, stage.pitch, dtype)
            transpose(
                b,
                stage.micro,
                counts,
                records,
                fields,
                True,
                1,
                lambda *_: ahead.advance(stage.lines_transposing),
            )
            image = frame.image + dot([piece.start for piece in planes], [x.image for x in self.planes])
            for channel in b.loop(0, planes[-1].size):
                cols = staged + channel * stage.taps * stage.pitch - window * first.window
                target = image + channel * self.planes[-1].image
                summer.fold(cols, target, box, lambda: ahead.advance(stage.lines_summing))

    def _patches(
        self, b: VectorBuilder, frame: ColumnsFrame, planes: Sequence[Piece], box: Sequence[Piece]
    ) -> tuple[Index, Index, Index]:
        """Those that reach a tile: their address, the first one's window on the first axis, and how many."""
        assert self.stage is not None
        axis, (start, size) = self.sums.axes[0], box[0]
        shape, each = axis.shape, axis.window // self.sums.types.cols.itemsize
        first = b.ceil_div(start + shape.before - shape.extent + 1, shape.stride)
        stop = b.minimum((start + size - 1 + shape.before) // shape.stride + 1, shape.windows)
        address = frame.cols + dot([piece.start for piece in planes], [plane.cols for plane in self.planes])
        return address + first * each * self.stage.patch_bytes, first, (stop - first) * each
