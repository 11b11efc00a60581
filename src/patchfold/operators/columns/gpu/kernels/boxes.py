"""Copy a box of an operand between global and shared memory, in coalesced, aligned chunks of 16 bytes.

    memory   |..aa|aaaa|a...|....|...b|bbbb|bb..|       two runs of seven elements
    tile     |..aa|aaaa|a...|...b|bbbb|bb..|

The tile's strides equal the operand's modulo a chunk, so an element has the same place in its chunk on both
sides. Loads take whole chunks, neighbours and all. Stores take the ends of a run piece by piece.

That is slow, so tiles may overlap along their runs, and hand over from one to the next where a sector starts:

    tile 0   |..aa|aaaa|aaaa|...
    tile 1               ...|bbbb|bbbb|b...|
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Condition, Index, Value, every, total
from patchfold.core.view import byte_span

CHUNK = 16  # bytes


class Extent(NamedTuple):
    """A dimension of a box, in elements."""

    loop: Loop
    length: int
    stride: int  # in the operand
    pitch: int  # in the tile


class Box(NamedTuple):
    within: tuple[Extent, ...]  # those that make up a run, fastest first
    across: tuple[Extent, ...]  # the others
    chunk: int  # elements, as all below
    misalignment: int  # of the operand
    aligned: int  # what the start and the length of every run are multiples of
    extent: int  # of the operand
    strays: bool = False  # it may lie partly outside the operand, where nothing is loaded

    @property
    def run(self) -> int:
        return math.prod(side.length for side in self.within)

    @property
    def runs(self) -> int:
        return math.prod(side.length for side in self.across)

    @property
    def chunks(self) -> int:
        """The size of the tile in shared memory."""
        last = sum((side.length - 1) * side.pitch for side in self.across)
        return -(-(last + self.run + self.chunk - self.aligned) // self.chunk)


class Handover(NamedTuple):
    """How a block shares its runs with the tiles before and after it."""

    sector: int  # elements, as the overlap
    overlap: int
    is_first: Condition
    is_last: Condition


class BoxPosition(NamedTuple):
    """Where a block's box lies, and which part of it counts."""

    corner: Index
    skipped: Mapping[Loop, Index]  # so many at the start belong to another block
    lengths: Mapping[Loop, Index]  # of the sides that may be cut short
    handover: Handover | None = None


class _Run(NamedTuple):
    """A contiguous piece of the box. Indices count from the start of its first chunk."""

    memory: Index
    tile: Index
    start: Index
    stop: Index
    exists: Condition


class BoxCopier:
    """Emits the loads or the stores of one block's box."""

    def __init__(self, b: KernelBuilder, box: Box, buffer: Buffer, position: BoxPosition) -> None:
        self.b, self.box, self.buffer, self.position = b, box, buffer, position
        self.ragged = box.aligned < box.chunk
        self.phase = (position.corner + box.misalignment) % box.chunk if self.ragged else 0
        self.shared = b.tile(buffer, box.chunks)

    @property
    def tile(self) -> Buffer:
        """Indexed from the box's corner."""
        return self.b.moved(self.shared, self.phase)

    def load(self) -> None:
        b, exact = self.b, self.ragged and self._is_near_an_end()
        # A chunk that only overlaps a run is taken too, unless it might reach outside the operand.
        slack = b.select(exact, 0, self.box.chunk - 1) if self.ragged else 0
        chunks = [(run.memory + at, run.tile + at, inside) for run, at, inside in self._chunks(slack)]
        b.fetch(self.buffer, self.shared, chunks)
        for run, at in self._ends(exact):
            self._copy(self.buffer, run.memory + at, self.shared, run.tile + at, self.box.aligned)

    def store(self, streaming: bool) -> None:
        for run, at, inside in self._chunks(0):
            with self.b.when(inside):
                self._copy(
                    self.shared, run.tile + at, self.buffer, run.memory + at, self.box.chunk, streaming
                )
        handover = self.position.handover
        for run, at in self._ends(self.ragged and (handover is None or handover.is_first | handover.is_last)):
            self._copy(self.shared, run.tile + at, self.buffer, run.memory + at, self.box.aligned)

    def _copy(
        self, source: Buffer, start: Index, target: Buffer, place: Index, count: int, streaming: bool = False
    ) -> None:
        words = self.b.load(source, Address(start), count)
        self.b.store(target, Address(place), words, True, streaming, count)

    def _is_near_an_end(self) -> Condition:
        box, corner = self.box, self.position.corner
        low, end = byte_span([x.length for x in box.across], [x.stride for x in box.across], box.run)
        head, tail = -box.misalignment % box.chunk, (box.misalignment + box.extent) % box.chunk
        early = (head > 0 or box.strays) and corner < head - low
        return early | ((tail > 0 or box.strays) and corner > box.extent - tail - end)

    def _run(self, number: Value) -> _Run:
        (memory, skipped, lengths, _), tile = self.position, self.phase
        counts: list[Condition] = []
        for at, (loop, length, stride, pitch) in enumerate(self.box.across):
            is_last = math.prod(side.length for side in self.box.across[at + 1 :]) == 1
            digit = 0 if length == 1 else number if is_last else number % length
            number, memory, tile = number // length, memory + digit * stride, tile + digit * pitch
            counts += [
                loop not in skipped or digit >= skipped[loop],
                loop not in lengths or digit < lengths[loop],
            ]
        early = tile % self.box.chunk if self.ragged else 0
        start, stop = self._owned(memory)
        return _Run(memory - early, tile - early, early + start, early + stop, every(counts))

    def _owned(self, memory: Index) -> tuple[Index, Index]:
        """The part to move of the run that starts at this element."""
        b, (_, skipped, _, handover) = self.b, self.position
        start, stop = total(skipped.get(side.loop, 0) * side.stride for side in self.box.within), self.box.run
        if self.box.strays:
            return b.maximum(-memory, 0), b.minimum(self.box.extent - memory, stop)
        if handover is None:
            return start, stop
        sector, overlap, is_first, is_last = handover

        def next_sector(at: Index) -> Index:
            return at + (-(memory + at + self.box.misalignment) & (sector - 1))

        return b.select(is_first, 0, next_sector(start)), b.select(is_last, stop, next_sector(stop - overlap))

    def _chunks(self, slack: Index) -> Iterator[tuple[_Run, Value, Condition]]:
        """Unrolled: this thread's chunks, and whether each lies in its run but for ``slack`` elements."""
        b, box = self.b, self.box
        each = -(-(box.run + box.chunk - box.aligned) // box.chunk)
        count = box.runs * each
        for first in range(0, count, b.block):
            number = b.lane() + first
            run, at = self._run(number // each), (number % each if box.runs > 1 else number) * box.chunk
            inside = (at >= run.start - slack) & (at + box.chunk <= run.stop + slack)
            yield run, at, inside & run.exists & (first + b.block <= count or number < count)

    def _ends(self, needed: Condition) -> Iterator[tuple[_Run, Value]]:
        """Loop over this thread's pieces of the chunks that a run does not fill."""
        b, box, pieces = self.b, self.box, self.box.chunk // self.box.aligned
        if needed is False:
            return
        with b.when(needed):
            for number in map(b.value, b.loop(b.lane(), box.runs * 2 * pieces, b.block)):
                run, piece = self._run(number // (2 * pieces)), number % (2 * pieces)
                # The start of the first whole chunk, and the end of the last.
                begin = (run.start + (box.chunk - 1)) & -box.chunk
                end = b.maximum(run.stop & -box.chunk, begin)
                at = b.select(piece < pieces, begin, end) + (piece - pieces) * box.aligned
                with b.when(run.exists & (at >= run.start) & (at < run.stop)):
                    yield run, at
