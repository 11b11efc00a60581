"""Kernels that only move bytes. Their rates are the limit that the benchmark compares against."""

from typing import NamedTuple

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Frame
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import U32

# Not a power of two, so that its parts start in different cache sets and memory channels.
BLOCK_BYTES = 2**21 + 8 * 19 * LINE


class Stream(NamedTuple):
    """Reads blocks of the image, or writes blocks of the columns."""

    writes: bool
    streams: int = 1  # how many parts of a block advance together
    streaming: bool = True
    prefetch: int = 0  # bytes ahead

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        part = BLOCK_BYTES // self.streams
        seen = b.variable(b.spread(frame.items.to(U32), LINE // 4))
        for block in frame.claimed(b):
            for line in b.loop(block * BLOCK_BYTES, block * BLOCK_BYTES + part, LINE):
                for start in range(0, BLOCK_BYTES, part):
                    if self.writes:
                        (b.stream if self.streaming else b.store)(frame.arrays[1] + line + start, seen.get())
                        continue
                    if self.prefetch:
                        b.prefetch(frame.arrays[0] + line + (start + self.prefetch))
                    seen.set(seen.get() ^ b.load(frame.arrays[0] + line + start, U32, LINE // 4))
        b.store(frame.scratch, seen.get())  # Otherwise the reads would be optimised away.
        b.fence()
