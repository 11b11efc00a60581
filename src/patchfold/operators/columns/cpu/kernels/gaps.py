"""Clearing the slices of the image that lie between those which a col2im reaches.

slices   | 0 | x | 0 | 0 | x | 0 | 0 | x | 0 |
gaps      ---     -------     -------     ---
"""

from typing import NamedTuple

import numpy as np

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Tiling, locate
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.writer import LineWriter
from patchfold.codegen.values import U8, Index, Value, total
from patchfold.operators.columns.cpu.frame import ColumnsFrame


class ClearGaps(NamedTuple):
    outer: tuple[tuple[Index, Index], ...]  # counts and strides of the dimensions around the axis
    gaps: Tiling
    # In bytes: the whole axis, where its first reached slice starts, from one to the next, and a slice.
    length: Index
    first: Index
    period: Index
    kept: Index
    streaming: bool

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        writer = LineWriter(b, frame.scratch, np.dtype(np.uint8)) if self.streaming else None
        for item in frame.claimed(b):
            *around, gaps = locate(b, item, [*(Tiling(count, 1) for count, _ in self.outer), self.gaps])
            axis = frame.image + total(
                at.start * step for at, (_, step) in zip(around, self.outer, strict=True)
            )
            for gap in b.loop(gaps.start, gaps.start + gaps.size):
                end = self.first + gap * self.period
                start = b.maximum(end - self.period + self.kept, 0)
                size = b.minimum(end, self.length) - start
                with b.when(b.value(size) > 0):
                    _clear(b, writer, axis + start, size)
        if writer is not None:
            writer.close()


def _clear(b: VectorBuilder, writer: LineWriter | None, address: Index, size: Index) -> None:
    def store(start: Index, width: int, _: Value | None) -> None:
        b.store(address + start, b.constant(0, U8, width))

    if writer is None:
        memory.cover(b, size, LINE, store)
    else:
        writer.write(address, size, lambda _, width: b.constant(0, U8, width))
