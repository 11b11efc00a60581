"""Emit a block's traffic: between its tile of the image, its shared memory and the result."""

import math
from collections.abc import Iterator, Sequence

from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder, elements_of, words_of
from patchfold.codegen.values import (
    U32,
    U64,
    Condition,
    Index,
    Value,
    dot,
    every,
    floor_power_of_two,
    unravel,
)
from patchfold.operators.reductions import tiles
from patchfold.operators.reductions.problem import Problem
from patchfold.operators.reductions.states import State, States
from patchfold.operators.reductions.tiles import Area

THREADS, NARROWEST = 256, 32
# Loads of a thread that are in flight together, in the loop that fills a tile on the border.
_LOADS = 8


def words(bits: Value, itemsize: int) -> list[Value]:
    return words_of([bits.to(U64 if itemsize == 8 else U32)], itemsize)


def load_or_pad(b: KernelBuilder, problem: Problem, image: Buffer, offset: Index, inside: Condition) -> Value:
    padding = words(b.constant(problem.reduction.pad_bits, U64), image.itemsize)
    return elements_of(b.load(image, Address(offset), 1, inside, padding), image.itemsize, 1)[0]


class Block:
    """Every tile is computed whole. Cells beyond the image's last window repeat those before them."""

    def __init__(
        self, b: KernelBuilder, problem: Problem, buffers: Sequence[Buffer], lengths: Sequence[int], size: int
    ) -> None:
        self.b, self.problem, self.lengths, (self.image, self.result) = b, problem, lengths, buffers
        self.states, (_, outer, inner) = States(b, problem.reduction, NARROWEST), problem
        self.shared, self.lane = b.tile(Buffer("tile", 1), size // 16), b.lane() & (THREADS - 1)
        counts = [(each.windows + (own - 1)) // own for each, own in zip(inner, lengths, strict=True)]
        indices = unravel(b.block_number(), [*(each.size for each in outer), *counts])
        self.starts = [at * length for at, length in zip(indices[len(outer) :], lengths, strict=True)]
        self.firsts = [at * each.stride - each.before for at, each in zip(self.starts, inner, strict=True)]
        self.image_origin = dot(indices, (each.source for each in outer))
        self.result_origin = dot(indices, (each.result for each in outer))

    def places(self, counts: Sequence[int]) -> Iterator[list[Index]]:
        """Loop over those that fall to this thread."""
        for number in self.b.loop(self.lane, math.prod(counts), THREADS):
            yield unravel(number, counts)

    def _written_out(self, extents: Sequence[int]) -> Iterator[tuple[list[Index], Condition]]:
        """As `places`, with whether each is a new one; otherwise it repeats the last.

        In most of a row, a thread keeps to its column, so that its places need no division.
        """
        *others, row = extents
        width = min(THREADS, floor_power_of_two(row))
        pieces = (*others, row // width)
        for first in range(0, math.prod(pieces), THREADS // width):
            number, is_new = self._clamped(first, width, math.prod(pieces))
            *place, piece = unravel(number, pieces)
            yield [*place, piece * width + self.lane % width], is_new
        rest = (*others, row % width)
        for first in range(0, math.prod(rest), THREADS):
            number, is_new = self._clamped(first, 1, math.prod(rest))
            yield tiles.moved(unravel(number, rest), len(others), row - rest[-1]), is_new

    def _clamped(self, first: int, width: int, count: int) -> tuple[Index, Condition]:
        """The number of this thread's group of ``width``, from ``first`` on, and whether it is in range."""
        number = first if width == THREADS else self.lane // width + first
        if first + THREADS // width <= count:
            return number, True
        return self.b.minimum(number, count - 1), number < count

    def by_position(self) -> Iterator[bool]:
        """Branch on whether the tile is inside the image, where its cells need no checks."""
        b, per_axis = self.b, zip(self.problem.inner, self.firsts, self.lengths, strict=True)
        inside = b.value(
            every(
                (b.value(at) >= 0) & (at + each.reach(length) <= each.size) for each, at, length in per_axis
            )
        )
        with b.when(inside):
            yield True
        with b.when(inside ^ 1):
            yield False

    def read(self, place: Sequence[Index], is_inside: bool) -> State:
        """A cell of the padded tile, from the image."""
        found = [self._element(dim, at, is_inside) for dim, at in enumerate(place)]
        elements, inside = [at for at, _ in found], every(each for _, each in found)
        # The last axis comes first: a thread's reads mostly share it.
        offset = self.image_origin
        for at, each in reversed(list(zip(elements, self.problem.inner, strict=True))):
            offset = offset + at * each.source
        bits = load_or_pad(self.b, self.problem, self.image, offset, inside)
        return self.states.of_tap(bits, inside, tiles.index_of(self.problem, elements))

    def _element(self, dim: int, place: Index, is_inside: bool) -> tuple[Index, Condition]:
        axis, cell = self.problem.inner[dim], self.firsts[dim] + place
        if is_inside:
            return cell, True
        last = axis.reach(axis.windows) - axis.before - 1
        return tiles.element(self.b, self.problem, axis, self.b.minimum(cell, last))

    def fill(self, area: Area) -> None:
        """Loads come before stores, so that they are in flight together."""
        for is_inside in self.by_position():
            for batch in [list(self._written_out(area.extents))] if is_inside else self._batches(area):
                states = [self.read(place, is_inside) for place, _ in batch]
                for (place, is_new), state in zip(batch, states, strict=True):
                    self.store(area, place, state, is_new)

    def _batches(self, area: Area) -> Iterator[list[tuple[list[Index], Condition]]]:
        """As `_written_out`, but in a loop, since a border's code is long."""
        cells = math.prod(area.extents)
        rounds = -(-cells // THREADS)
        together = -(-rounds // -(-rounds // _LOADS))
        for first in self.b.loop(0, rounds, together):
            numbers = [self.lane + (first + at) * THREADS for at in range(together)]
            yield [(unravel(self.b.minimum(each, cells - 1), area.extents), each < cells) for each in numbers]

    def _plane(self, area: Area, part: int) -> tuple[Buffer, int]:
        """And its first element."""
        size = area.kinds[part].bits // 8
        return self.shared._replace(itemsize=size), area.offset(part) // size

    def load(self, area: Area, base: Index, offset: Index = 0) -> State:
        def load(part: int) -> Value:
            buffer, first = self._plane(area, part)
            loaded = self.b.load(buffer, Address(base).moved(first).moved(1, offset))
            return elements_of(loaded, buffer.itemsize, 1)[0].bits_as(area.kinds[part])

        return tuple(map(load, range(len(area.kinds))))

    def store(self, area: Area, place: Sequence[Index], state: State, exists: Condition = True) -> None:
        for part, value in enumerate(state):
            buffer, first = self._plane(area, part)
            own = words(value.bits_as(value.kind._replace(family="uint")), buffer.itemsize)
            self.b.store(buffer, Address(dot(place, area.pitches)).moved(first), own, exists)

    def write(self, place: Sequence[Index], bits: Value, is_new: Condition = True) -> None:
        """A window's result, if the image has that window."""
        inner, windows = self.problem.inner, [sum(pair) for pair in zip(self.starts, place, strict=True)]
        exists = every(self.b.value(at) < each.windows for at, each in zip(windows, inner, strict=True))
        address = Address(self.result_origin + dot(windows, (each.result for each in inner)))
        self.b.store(self.result, address, words(bits, self.result.itemsize), every((exists, is_new)))

    def copy_out(self, area: Area) -> None:
        for place, is_new in self._written_out(area.extents):
            self.write(place, self.load(area, dot(place, area.pitches))[0], is_new)
