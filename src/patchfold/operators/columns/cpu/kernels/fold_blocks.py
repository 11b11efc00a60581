"""col2im of windows that tile the image exactly: a copy through the epilogue, with no scratch tile.

columns   | block | block | block |   ->   finish   ->   image rows
"""

import contextlib
from collections.abc import Iterable
from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Tiling, locate
from patchfold.codegen.cpu.readahead import ReadAhead
from patchfold.codegen.cpu.writer import BURST_BYTES, BurstWriter
from patchfold.codegen.values import Index, Value, dot
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.folding import Folder, FoldTypes


class BlockDimension(NamedTuple):
    tiling: Tiling
    image: Index
    cols: Index
    bias: Index
    weight: Index
    pace: Index  # how much of the columns one round uses up


class FoldBlocks(NamedTuple):
    types: FoldTypes
    dimensions: tuple[BlockDimension, ...]  # outermost first; the last is the block itself
    burst: int  # how many of the last dimensions are written at once
    streaming: bool
    long: bool  # a block is streamed in several bursts
    read_ahead_from: "Index | None"  # where in the columns, for their first block
    # When accumulating: how far ahead of each vector to prefetch the image and the columns.
    prefetch: "tuple[Index, Index] | None" = None

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        writer = BurstWriter(b, frame.scratch) if self.streaming else None
        ahead = ReadAhead(b)
        for item in frame.claimed(b):
            pieces = locate(b, item, [dimension.tiling for dimension in self.dimensions])
            counts, outer = [piece.size for piece in pieces], len(pieces) - self.burst
            for rounds in b.nest(counts[:outer]):
                indices = (*rounds, *[0] * self.burst)
                at = [piece.start + index for piece, index in zip(pieces, indices, strict=True)]
                for first, length in self._pieces(b, counts[outer]):
                    moved = [*at[:outer], at[outer] + first, *at[outer + 1 :]]
                    if self.read_ahead_from is not None:
                        ahead.reach(frame.cols + self.read_ahead_from + self._offset("pace", moved))
                    self._write(b, frame, writer, moved, [length, *counts[outer + 1 :]])
        if writer:
            writer.close()

    def _pieces(self, b: VectorBuilder, count: Index) -> Iterable[tuple[Index, Index]]:
        """Of the outermost dimension of a burst."""
        length = BURST_BYTES // 2 // self.types.image.itemsize
        return memory.pieces(b, count, length) if self.long else [(0, count)]

    def _write(
        self,
        b: VectorBuilder,
        frame: ColumnsFrame,
        writer: BurstWriter | None,
        at: list[Index],
        counts: list[Index],
    ) -> None:
        """One burst, of so many rounds of the last dimensions."""
        image, size = frame.image + self._offset("image", at), counts[0] * self.dimensions[-len(counts)].image
        with writer.burst(image, size) if writer else contextlib.nullcontext(image) as target:
            for inner in b.nest(counts[:-1]):
                step = [*[0] * (len(at) - len(counts)), *inner, 0]
                cols, bias, weights = (
                    base + self._offset(side, at) + self._offset(side, step)
                    for side, base in (("cols", frame.cols), ("bias", frame.bias), ("weight", frame.weights))
                )
                self._finish_block(b, counts[-1], cols, bias, weights, target + self._offset("image", step))

    def _offset(self, side: str, indices: list[Index]) -> Index:
        return dot(indices, [getattr(dimension, side) for dimension in self.dimensions])

    def _finish_block(
        self, b: VectorBuilder, count: Index, cols: Index, bias_at: Index, weights: Index, image: Index
    ) -> None:
        types, folder, block = self.types, Folder(b, self.types), self.dimensions[-1]

        def load_old(start: Index, width: int) -> Value | None:
            if not types.arithmetic.accumulate:
                return None
            if self.prefetch is not None:
                b.prefetch(image + start * block.image + self.prefetch[0])
                b.prefetch(cols + start * block.cols + self.prefetch[1])
            return memory.load(b, image + start * block.image, types.image, width, block.image)

        def finish(start: Index, width: int, old: Value | None) -> None:
            weight = None
            if types.weights is not None:
                bits = memory.load(b, weights + start * block.weight, types.weights, width, block.weight)
                weight = folder.weight(bits)
            bits = memory.load(b, cols + start * block.cols, types.cols, width, block.cols)
            entry, bias = folder.contribution(bits, weight), None
            if types.bias is not None:
                bias = memory.load(b, bias_at + start * block.bias, types.bias, width, block.bias)
            # A sum starts from +0, which turns -0 into +0. A mean, max or min of one entry is that same sum.
            bits = folder.finish(entry + 0, None, bias, old)
            memory.store(b, image + start * block.image, types.image, bits, block.image)

        lanes = b.lanes_of(max(2, min(types.image.itemsize, types.cols.itemsize)))
        memory.cover(b, count, lanes, finish, load_old)
