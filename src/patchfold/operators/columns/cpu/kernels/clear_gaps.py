"""Zero the slices of the image that no window reaches, so that col2im can skip them.

slices   | 0 | x | 0 | 0 | x | 0 | 0 | x | 0 |
gaps      ---     -------     -------     ---
"""

from typing import NamedTuple

import numpy as np

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Tiling, locate
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.writer import RunWriter
from patchfold.codegen.values import U8, Index, total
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
        writer = RunWriter(b, frame.scratch, np.dtype(np.uint8), LINE, self.streaming)
        for item in frame.claimed(b):
            *around, gaps = locate(b, item, [*(Tiling(count, 1) for count, _ in self.outer), self.gaps])
            offsets = (at.start * step for at, (_, step) in zip(around, self.outer, strict=True))
            axis = frame.image + total(offsets)
            for gap in b.loop(gaps.start, gaps.start + gaps.size):
                end = self.first + gap * self.period
                start = b.maximum(end - self.period + self.kept, 0)
                size = b.minimum(end, self.length) - start
                with b.when(b.value(size) > 0):
                    writer.write(axis + start, size, lambda _, width: b.constant(0, U8, width))
        writer.close()
