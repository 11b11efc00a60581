"""What every CPU kernel is called with, and how it takes its share of the work."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from patchfold.backends.codegen.values import Index, Value
from patchfold.backends.cpu.builder import VectorBuilder


class Frame(NamedTuple):
    image: Value
    cols: Value
    weights: Value
    bias: Value
    scratch: Value  # this thread's own, aligned to a page
    late: Value  # the schedule's run-time numbers
    items: Value  # how many pieces of work there are
    counter: Value  # the address of the first that no thread has taken
    chunk: Value  # how many to take at once
    rounds: Value  # how often to take some before returning to Python, where Ctrl-C is seen

    @staticmethod
    def of(b: VectorBuilder) -> "Frame":
        frame = Frame(*b.parameters)
        return frame._replace(**{name: b.pointer(getattr(frame, name)) for name in Frame._fields[:6]})

    def claimed(self, b: VectorBuilder) -> Iterator[Index]:
        """Loop over the items that fall to this thread."""
        for _ in b.loop(0, self.rounds):
            first = b.fetch_add(self.counter, self.chunk)
            yield from b.loop(first, b.minimum(first + self.chunk, self.items))


class Job(NamedTuple):
    schedule: Any  # a named tuple of all that its generator, `emit(builder, frame)`, needs to know
    items: int
    scratch_bytes: int = 0
    chained: bool = False  # an item is cheaper on the thread that did the one before


class Tiling(NamedTuple):
    """A dimension cut into tiles, of which the last may be short."""

    size: Index
    tile: "Index | None" = None  # None: it is not cut

    @property
    def most(self) -> Index:
        return self.size if self.tile is None else self.tile


class Piece(NamedTuple):
    start: Index
    size: Index


def locate(b: VectorBuilder, item: Index, tilings: Sequence[Tiling]) -> list[Piece]:
    """The piece of each dimension, outermost first, that makes up one tile."""
    pieces = []
    for count, tile in reversed(tilings):
        if tile is None:
            pieces.append(Piece(0, count))
        else:
            tiles = (count + tile - 1) // tile
            start, item = item % tiles * tile, item // tiles
            pieces.append(
                Piece(start, 1 if isinstance(tile, int) and tile == 1 else b.minimum(tile, count - start))
            )
    return pieces[::-1]
