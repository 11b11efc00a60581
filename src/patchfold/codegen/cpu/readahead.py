"""Emit software prefetches: `ReadAhead` for one sequential stream, `Prefetcher` for short runs."""

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import Index

_STREAMS = 4
# Streams shorter than 16 kB end before the prefetcher has sped up; two blocks must fit L2 beside a tile.
BLOCK_BYTES = _STREAMS * 2**14
# Longer reads are cut into pieces of this size, so that prefetches are spread among the work.
PIECE_BYTES = 1024


class ReadAhead:
    """While one block is read, the next is prefetched as four streams.

        read        [ block n                 ]
        prefetched                             [ ->   | ->   | ->   | ->   ]

    A single stream leaves a core's memory bandwidth a third unused: its prefetcher keeps only so many lines
    of each in flight.
    """

    def __init__(self, b: VectorBuilder) -> None:
        self.b, self.cursor = b, b.variable(b.value(0))

    def reach(self, address: Index) -> None:
        """The kernel has come this far. After a jump, prefetching starts again from there."""
        b, step, cursor = self.b, _STREAMS * LINE, self.cursor.get()
        with b.when(b.within(address - cursor + BLOCK_BYTES // 8, BLOCK_BYTES // 4).equals(0), likely=False):
            self.cursor.set(address & -step)
        for at in b.loop(self.cursor.get(), address, step):
            first = (at & -BLOCK_BYTES) + (at & (BLOCK_BYTES - 1)) // _STREAMS
            for stream in range(_STREAMS):
                b.prefetch(self._address(first + (BLOCK_BYTES + stream * BLOCK_BYTES // _STREAMS)))
            self.cursor.set(at + step)

    def _address(self, position: Index) -> Index:
        return position


class RangesAhead(ReadAhead):
    """Reads ahead from the end of one range into the next, as if they were one stream.

    read        [ range n       ]       ...       [ range n + 1   ]
    prefetched        [ ------->|                 |------> ]
    """

    def __init__(self, b: VectorBuilder) -> None:
        super().__init__(b)
        # A position in the stream is an address plus the shift of its range.
        self.shift, self.next_shift, self.end = (b.variable(b.value(0)) for _ in range(3))

    def begin(self, end: Index, following: Index) -> None:
        """The range that is read now stops at ``end``, and the next one starts at ``following``."""
        shift = self.next_shift.get()
        self.shift.set(shift)
        self.end.set(shift + end)
        self.next_shift.set(shift + end - following)

    def reach(self, address: Index) -> None:
        super().reach(self.shift.get() + address)

    def _address(self, position: Index) -> Index:
        return position - self.b.select(self.end.get() > position, self.shift.get(), self.next_shift.get())


class Prefetcher:
    """Prefetches ``lead`` bytes ahead of each load, which is usually the same place in the next tile.

    That follows pieces of any length, which the hardware cannot. With no lead, nothing is prefetched.
    """

    def __init__(self, b: VectorBuilder, lead: "Index | None", cached: bool = False) -> None:
        self.b, self.lead, self.cached = b, lead, cached

    def touch(self, address: Index) -> None:
        if self.lead is not None:
            self.b.prefetch(address + self.lead, into_l1=self.cached)

    def vector(self, address: Index, lanes: int, step: Index) -> None:
        """The lines of a vector, but for the first, which the vector before it ended in."""
        every = max(1, LINE // max(1, abs(step))) if isinstance(step, int) else 1
        for lane in range(lanes - 1, -1, -every) if lanes > 1 else ():
            self.touch(address + lane * step)

    def rows(
        self, address: Index, count: int, pitch: Index, along: Index, width: Index, length: Index
    ) -> None:
        """A sweep along ``count`` rows of ``length`` bytes now reads ``width`` of each, at ``along``.

        Only a line of each row is asked for at once, since processors drop the prefetches of a long burst.
        """
        b = self.b
        if self.lead is None:
            return
        if isinstance(pitch, int) and 0 < pitch <= 2 * LINE:
            with b.when(b.value(along).equals(0)):
                for at in range(0, count * pitch, LINE):
                    self.touch(address + at)
            return
        with b.when((b.value(along) % LINE < width) | (b.value(along) + width >= length)):
            for row in b.loop(0, count, unroll=_STREAMS):
                self.touch(address + along + row * pitch)


class PiecesAhead:
    """Prefetches evenly spaced pieces, a few lines at each step of the work that comes before their use.

    A kernel that first transposes a tile and then sums it thus keeps the memory busy during both. The pieces
    are shared out among ``streams``, which advance together.
    """

    def __init__(self, b: VectorBuilder, length: Index, pitch: Index, streams: int) -> None:
        self.b, self.length, self.pitch = b, length + LINE, pitch  # A piece may start anywhere in a line.
        self.streams = streams
        self.piece, self.offset, self.end, self.apart = (b.variable(b.value(0)) for _ in range(4))

    def start(self, address: Index, count: Index) -> None:
        self.apart.set(self.b.ceil_div(count, self.streams) * self.pitch)
        self.piece.set(address)
        self.offset.set(0)
        self.end.set(address + self.apart.get())

    def advance(self, lines: Index) -> None:
        b = self.b
        with b.when(self.piece.get() < self.end.get()):
            for _ in b.loop(0, lines, self.streams):
                for stream in range(self.streams):
                    b.prefetch(self.piece.get() + self.offset.get() + stream * self.apart.get())
                more = self.offset.get() + LINE < self.length
                self.piece.set(self.piece.get() + b.select(more, 0, self.pitch))
                self.offset.set(b.select(more, self.offset.get() + LINE, 0))
