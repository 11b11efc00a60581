"""Emit where a listed window starts, and an index of the windows that touch each tile of the image.

The index is a bit for each window and *slab*. A slab is the tiles at one place along one axis, so a tile's
windows are those that all its slabs have, and they come in the list's order without a sort:

    row 1 of tiles       1 0 1 1 0 ..
    column 4 of tiles    0 0 1 1 1 ..
    their tile           . . 2 3 . ..
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from patchfold.codegen import axes, formats
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import U32, Builder, Condition, Index, Value, every, total, unravel
from patchfold.operators.columns.chosen.problem import Dimension, Problem, Span

WORD = 32
# Of one axis. Further tiles share them in turn, and then meet some windows that do not touch them.
_MOST_SLABS = 512


class Access(ABC):
    """A kernel's arrays. Offsets are in the problem's units, from each operand's element 0."""

    b: Any

    @abstractmethod
    def read(self, name: str, offset: Index) -> Value:
        """An element's bits."""

    @abstractmethod
    def word(self, number: Index) -> Value:
        """Of the index."""

    @abstractmethod
    def set_word(self, number: Index, word: Value) -> None: ...


def offset(name: str, indices: Sequence[Index], dimensions: Sequence[Dimension | Span]) -> Index:
    return total(at * getattr(each.strides, name) for at, each in zip(indices, dimensions, strict=False))


class Start(NamedTuple):
    """Of one window. Its positions are moved, to where they mean the same and cannot overflow."""

    images: list[Index]  # along the listed axes; -1 or the size if there is no such image
    positions: list[Index]
    cols: Index  # the offset of its entries within one list's


def start(access: Access, problem: Problem, batch: Sequence[Index], window: Index) -> Start:
    b = access.b
    if problem.grid:
        counts = [each.windows for each in problem.grid]
        indices = unravel(window, [each.size for each in counts])
        positions = [at * each.stride - each.before for at, each in zip(indices, problem.grid, strict=True)]
        return Start([], positions, offset("cols", indices, counts))
    row = offset("at", [*batch, window], [*problem.batch, problem.windows])
    count = len(problem.listed)
    given = [
        formats.decode(b, access.read("at", row + dim * problem.coordinate), problem.types.at)
        for dim in range(count + len(problem.spans))
    ]
    given = [each.to(each.kind._replace(bits=max(each.kind.bits, b.index.bits))) for each in given]
    images = [_clipped(b, at, 1, each.size) for at, each in zip(given, problem.listed, strict=False)]
    positions = [
        _near(b, at, span, problem.pad_mode) for at, span in zip(given[count:], problem.spans, strict=True)
    ]
    return Start(images, positions, window * problem.windows.strides.cols)


def _clipped(b: Builder, at: Value, before: int, size: Index) -> Index:
    at = b.value(b.minimum(at, b.value(size).to(at.kind)))
    return b.value(at if at.kind.family == "uint" else b.maximum(at, -before)).to(b.index)


def _near(b: Builder, at: Value, span: Span, pad_mode: str) -> Index:
    if pad_mode in ("constant", "edge"):
        return _clipped(b, at, span.extent, span.size)
    position = b.variable(at.to(b.index))
    with b.when((at < 0) | (at >= b.value(span.size).to(at.kind))):  # Keeps the division off the interior.
        position.set(
            b.floor_divmod(at, b.value(axes.period(b, span.size, pad_mode)).to(at.kind))[1].to(b.index)
        )
    return position.get()


def is_inside(b: Builder, span: Span, position: Index) -> Condition:
    """Whether the whole window is, along one axis."""
    return every((b.value(position) >= 0, b.value(position) + span.extent <= span.size))


def element(b: Builder, problem: Problem, span: Span, position: Index) -> tuple[Index, Condition]:
    """Under a tap, and whether there is one."""
    if problem.repeats:
        return axes.source(b, b.value(position), span.size, problem.pad_mode), True
    return position, b.within(position, span.size)


class Slabs(NamedTuple):
    """The index of one tiling. Its words are [list, slab, word]; each listed axis has tiles of one image."""

    lengths: tuple[int, ...]  # of a tile, along the spatial axes
    counts: tuple[Any, ...]  # of slabs, along the listed and the spatial axes
    words: Any  # of a slab

    @staticmethod
    def of(problem: Problem, lengths: Sequence[int]) -> "Slabs":
        tiles = [each.size for each in problem.listed] + tile_counts(problem, lengths)
        counts = tuple(RuntimeArg(min(count, _MOST_SLABS)) for count in tiles)
        return Slabs(tuple(lengths), counts, RuntimeArg(-(-problem.windows.size // WORD)))

    def items(self, problem: Problem) -> Any:
        """Each fills one word of every slab of one list."""
        return math.prod(problem.batch[dim].size for dim in problem.lists) * self.words

    def size(self, problem: Problem) -> int:
        return int(self.items(problem) * sum(self.counts))

    def first_word(self, which: Index, dim: int, tile: Index) -> Index:
        slab = which * total(self.counts) + total(self.counts[:dim]) + tile % self.counts[dim]
        return slab * self.words  # type: ignore[no-any-return]

    def of_tile(self, problem: Problem, batch: Sequence[Index], tile: Sequence[Index]) -> list[Index]:
        """The first word of each of its slabs."""
        which: Index = 0
        for dim in problem.lists:
            which = which * problem.batch[dim].size + batch[dim]
        return [self.first_word(which, dim, at) for dim, at in enumerate(tile)]

    def fill(self, access: Access, problem: Problem, item: Index) -> None:
        b, which, word = access.b, item // self.words, item % self.words
        batch: list[Index] = [0] * len(problem.batch)
        for dim, at in zip(
            problem.lists, unravel(which, [problem.batch[dim].size for dim in problem.lists]), strict=True
        ):
            batch[dim] = at
        for slab in b.loop(0, total(self.counts)):
            access.set_word((which * total(self.counts) + slab) * self.words + word, b.constant(0, U32))
        for bit in b.loop(0, b.minimum(WORD, problem.windows.size - word * WORD)):
            window = start(access, problem, batch, word * WORD + bit)
            for dim, tile in self._touched(b, problem, window):
                number = self.first_word(which, dim, tile) + word
                access.set_word(number, access.word(number) | (b.constant(1, U32) << b.value(bit).to(U32)))

    def _touched(self, b: Builder, problem: Problem, window: Start) -> Iterator[tuple[int, Index]]:
        for dim, (image, listed) in enumerate(zip(window.images, problem.listed, strict=True)):
            with b.when(b.within(image, listed.size)):
                yield dim, image
        per_axis = zip(window.positions, problem.spans, self.lengths, strict=True)
        for dim, (first, span, length) in enumerate(per_axis, len(problem.listed)):
            low, end = b.maximum(first, 0), b.value(b.minimum(first + span.extent, span.size))
            with b.when(low < end):
                for tile in b.loop(
                    low // length, b.minimum((end - 1) // length + 1, low // length + self.counts[dim])
                ):
                    yield dim, tile
            if problem.repeats:
                for tap in b.loop(0, b.select(is_inside(b, span, first), 0, b.value(span.kernel))):
                    yield dim, element(b, problem, span, first + tap * span.dilation)[0] // length


def tile_counts(problem: Problem, lengths: Sequence[int]) -> list[Any]:
    return [(span.size + (length - 1)) // length for span, length in zip(problem.spans, lengths, strict=True)]


def common_word(access: Access, slabs: Sequence[Index], word: Index) -> Value:
    bits = access.word(slabs[0] + word)
    for first in slabs[1:]:
        bits = bits & access.word(first + word)
    return bits


def set_bits(b: Builder, word: Value) -> Iterator[Index]:
    """Loop over their places, in ascending order."""
    left = b.variable(word)
    for _ in b.loop(0, b.popcount(word).to(b.index)):
        bits = left.get()
        left.set(bits & (bits - 1))
        yield b.popcount((bits ^ (bits - 1)) >> 1).to(b.index)


def exists(b: Builder, problem: Problem, window: Start) -> Condition:
    """Whether its image does."""
    return every(b.within(at, each.size) for at, each in zip(window.images, problem.listed, strict=True))
