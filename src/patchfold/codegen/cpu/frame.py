"""A CPU kernel's calling convention, and how threads claim tiles from a shared atomic counter."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.values import Index


class Frame:
    """A kernel's parameters: any number of arrays, and then `FIXED` that every kernel has."""

    FIXED = 5

    def __init__(self, b: VectorBuilder) -> None:
        *pointers, items, counter, chunk = b.parameters
        *arrays, scratch, runtime_args = map(b.pointer, pointers)
        self.arrays = arrays
        self.scratch = scratch  # this thread's own, aligned to a page
        self.runtime_args = runtime_args  # the address of the schedule's run-time arguments
        self.items = items  # where the pieces of work end
        self.counter = counter  # the address of the first that no thread has taken
        self.chunk = chunk  # how many to take at once

    def claimed(self, b: VectorBuilder) -> Iterator[Index]:
        """Loop over the items that fall to this thread."""
        first = b.fetch_add(self.counter, self.chunk)
        return b.loop(first, b.minimum(first + self.chunk, self.items))


class CpuJob(NamedTuple):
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


def points(b: VectorBuilder, box: Sequence[Piece]) -> Iterator[list[Index]]:
    """Loop over the indices within a box."""
    for steps in b.nest([piece.size for piece in box]):
        yield [piece.start + step for piece, step in zip(box, steps, strict=True)]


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
