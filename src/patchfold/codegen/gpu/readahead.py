"""Emit prefetches into the L2 cache, for a kernel whose blocks go through a buffer in about its own order.

    blocks    0   1   2   3   4
    buffer    | read now  | . . | 0 | 1 | 2 | 3 | 4 |      each block asks for its share, a little way ahead

Memory then serves long ranges in order, however the threads' own loads are scattered.
"""

from typing import NamedTuple

from patchfold.codegen.gpu.builder import Buffer, KernelBuilder
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import I64, Index

# Bytes that are asked for at once, and how far ahead. Pieces of 256 kB lose, and so does a lead of 8 MB.
PIECE, LEAD = 2**13, 2**21
# A block's share is a fraction of a piece, or a few, in fixed point with so many bits.
_FRACTION = 20
# More would reach past the lead.
_MOST_PIECES = LEAD // PIECE


class ReadAhead(NamedTuple):
    pieces: Index  # the whole ones in the buffer
    share: Index

    @staticmethod
    def of(size: int, blocks: int) -> "ReadAhead | None":
        """For a buffer of so many bytes. None if that is within the lead, or too much for so few blocks."""
        pieces = size // PIECE
        if size <= LEAD or pieces > blocks * _MOST_PIECES:
            return None
        return ReadAhead(RuntimeArg(pieces), RuntimeArg(-(-(pieces << _FRACTION) // blocks)))

    def emit(self, b: KernelBuilder, buffer: Buffer) -> None:
        if not b.dialect.read_ahead:
            return
        with b.when(b.lane().equals(0)):
            block, share, pieces = (b.value(x).to(I64) for x in (b.block_number(), self.share, self.pieces))
            first, end = ((each * share >> _FRACTION) + LEAD // PIECE for each in (block, block + 1))
            count = b.value(b.minimum(end, pieces)) - first
            with b.when(count > 0):
                b.read_ahead(buffer, first * PIECE, count * PIECE)
