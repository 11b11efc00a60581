"""Emit a thread mapping: decode a thread's index into output coordinates, and store its results coalesced.

    result     | t0 t0 t0 t0 | t1 t1 t1 t1 | t2 ...      `width` neighbours, stored at once
    next plane | t0 t0 t0 t0 | t1 t1 t1 t1 | t2 ...      `repeat` times, reusing their coordinates

A thread's index is a mixed-radix number whose digits are coordinates. If the rows are not a multiple of the
width, either the result is taken as one flat array and each neighbour gets digits of its own, or the threads
of each row are shifted to where a store is aligned:

    row 0      | t0 t0 t0 t0 | t1 t1 t1
    row 1                                 t3 | t4 t4 t4 t4 | t5 t5

Repeats that would pass the end slide back, so that no load needs a check. A thread stores only its own:

    planes     0  1  2  3  4
    t0         *  *  *
    t1               .  *  *

Where the input is dense across the result's rows, the first digit runs that way, so that loads are close
together. A block can then exchange its results through shared memory, so that stores are too:

    computed by   t0 t4 t8 ..       stored by   t0  t1  t2 ..
                  t1 t5 t9 ..                   t32 t33 t34 ..
"""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder, elements_of, words_of
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import U32, Condition, Index, Value, every, product, total

Strides: TypeAlias = Sequence[tuple[Loop, Index]]
Coordinates: TypeAlias = dict[Loop, Index]


class Divisor(NamedTuple):
    """A run-time divisor comes with a magic multiplier, which divides in three instructions, not twenty."""

    number: Index
    multiplier: "Index | None" = None
    shift: Index = 0

    @staticmethod
    def at_run_time(count: int, index_bits: int) -> "Divisor":
        if index_bits > 32:
            return Divisor(RuntimeArg(count))
        shift = (count - 1).bit_length()
        return Divisor(*map(RuntimeArg, (count, 2**32 * (2**shift - count) // count + 1, shift)))

    def divide(self, b: KernelBuilder, dividend: Value) -> tuple[Value, Value]:
        if self.multiplier is None or isinstance(self.number, int):
            quotient = dividend // self.number
        else:  # Granlund and Montgomery's method, exact for dividends below 2³¹
            unsigned, multiplier, shift = (
                b.value(x).to(U32) for x in (dividend, self.multiplier, self.shift)
            )
            quotient = ((b.mul_hi(unsigned, multiplier) + unsigned) >> shift).to(b.index)
        return quotient, dividend - quotient * self.number


class Digit(NamedTuple):
    loop: Loop
    radix: Divisor | None  # None for the last
    scale: Index = 1  # negative where the result runs against the coordinate


class Limit(NamedTuple):
    """A coordinate that needs a bounds check, since its digits can pass its size."""

    loop: Loop
    size: Index


class Point(NamedTuple):
    """One result's coordinates, as a base that the thread's results share and constant offsets from it."""

    base: Mapping[Loop, Index]
    moved: Mapping[Loop, int]
    checks: Mapping[Loop, Value]  # of the coordinates that may be out of range
    owned: Condition = True  # not if the thread has slid onto another's results

    @property
    def in_range(self) -> Condition:
        return every(self.checks.values())

    @property
    def exists(self) -> Condition:
        return self.in_range & self.owned

    def exists_along(self, loops: Iterable[Loop]) -> Condition:
        return every(self.checks[loop] for loop in loops if loop in self.checks)

    def __call__(self, loop: Loop) -> Index:
        return self.base.get(loop, 0) + self.moved.get(loop, 0)

    def address(self, strides: Strides, start: Index = 0) -> Address:
        first = total([start, *(self.base[loop] * stride for loop, stride in strides if loop in self.base)])
        moves = [(self.moved[loop], stride) for loop, stride in strides if self.moved.get(loop)]
        return Address(first, tuple(moves))


# The words of each neighbour of each repeat.
Results: TypeAlias = list[list[list[Value]]]


class ThreadMapping(NamedTuple):
    """Which results each thread computes, and how it stores them."""

    threads: Index
    digits: tuple[Digit, ...]  # fastest first
    starts: tuple[tuple[Loop, Index], ...]  # of the coordinates that run backward
    limits: tuple[Limit, ...]
    width: int
    along: Digit | None  # the step between neighbours, or None if the result is taken flat
    wrapping: int  # if it is flat: the first digits, which come round at most once among the neighbours
    repeat: int
    repeated: Digit | None
    slides: Limit | None  # if the last repeats slide back
    ragged: bool  # only some of a thread's neighbours may exist
    phase: "Index | None"  # if rows are shifted: the result's address in elements, modulo the width
    streaming: bool
    exchanges: bool  # The block is then a whole number of rounds of the first digit.

    def fill(
        self,
        b: KernelBuilder,
        buffer: Buffer,
        strides: Strides,
        compute: Callable[[list[list[Point]]], Results],
    ) -> None:
        """Emit the whole kernel, given how to compute the results at some points."""
        if buffer.tile:  # One block does it all.
            for thread in b.loop(b.lane(), self.threads, b.block):
                repeats = self._points(b, b.value(thread), strides)
                self._store_all(b, buffer, strides, repeats, compute(repeats))
            return
        if not self.exchanges:
            with b.when(b.thread() < self.threads):
                repeats = self._points(b, b.thread(), strides)
                self._store_all(b, buffer, strides, repeats, compute(repeats))
            return
        assert self.digits[0].radix is not None
        lanes, own = cast("int", self.digits[0].radix.number), b.thread() % b.block
        # An odd pitch spreads both the rows and the columns over the banks.
        pitch, rows, count = lanes | 1, b.block // lanes, self.exchanged_words(buffer.itemsize)
        shared = b.shared(count * rows * pitch)
        with b.when(b.thread() < self.threads):
            results = compute(self._points(b, b.thread(), strides))
            flat = [word for row in results for each in row for word in each]
            for at, word in enumerate(words_of(flat, min(buffer.itemsize, 4))):
                shared.set(own // lanes * pitch + own % lanes + at * rows * pitch, word)
        b.barrier()
        other = b.thread() - own + own % rows * lanes + own // rows
        with b.when(other < self.threads):
            words = [shared.get(own % rows * pitch + own // rows + at * rows * pitch) for at in range(count)]
            repeats = self._points(b, other, strides)
            self._store_all(b, buffer, strides, repeats, self._unpacked(words, buffer.itemsize))

    def exchanged_words(self, itemsize: int) -> int:
        """The 32-bit words that each thread passes through shared memory."""
        return -(-self.repeat * self.width * itemsize // 4)

    def positions(self, rank: int) -> int:
        """How many of a thread's results differ on the first ``rank`` axes."""
        steps = (self.along, self.width), (self.repeated, self.repeat)
        moving = (n for step, n in steps if not step or (step.loop.role != "plane" and step.loop.dim < rank))
        return math.prod(moving) if rank else 1

    def _unpacked(self, words: list[Value], itemsize: int) -> Results:
        each = max(1, itemsize // 4)
        rest = iter(elements_of(words, min(itemsize, 4), self.repeat * self.width * each))
        return [[[next(rest) for _ in range(each)] for _ in range(self.width)] for _ in range(self.repeat)]

    def _points(self, b: KernelBuilder, thread: Value, strides: Strides) -> list[list[Point]]:
        """For each repeat, the neighbours."""
        bases = [self._first(b, thread, strides)] if self.along else self._flat(b, thread * self.width)
        slid = self._slide(b, bases)
        return [
            [self._point(b, bases[at % len(bases)], at, turn, slid) for at in range(self.width)]
            for turn in range(self.repeat)
        ]

    def _first(self, b: KernelBuilder, thread: Value, strides: Strides) -> Coordinates:
        first = _decoded(b, thread, self.digits, self.starts)
        if self.along is not None and self.phase is not None:
            index = Point(first, {}, {}).address(strides, self.phase).start
            first[self.along.loop] -= index & (self.width - 1)
        return first

    def _flat(self, b: KernelBuilder, number: Value) -> list[Coordinates]:
        """Beyond the digits that wrap, a neighbour has those of the first or of the last."""
        inner, outer = self.digits[: self.wrapping], self.digits[self.wrapping :]
        if not outer:
            return [_decoded(b, number + at, inner, self.starts) for at in range(self.width)]
        *within, top = inner
        period = product(cast("Divisor", each.radix).number for each in inner)
        turns = number
        for each in inner:
            turns, _ = cast("Divisor", each.radix).divide(b, turns)
        early, late = (_decoded(b, turns + more, outer, self.starts) for more in (0, 1))
        offset, bases = number - turns * period, []
        for at in range(self.width):
            wrapped = at > 0 and offset >= period - at
            chosen = [(loop, b.select(wrapped, late[loop], early[loop])) for loop in early]
            rest = b.select(wrapped, offset + (at - period), offset + at)
            bases.append(_decoded(b, rest, (*within, top._replace(radix=None)), chosen))
        return bases

    def _slide(self, b: KernelBuilder, bases: list[Coordinates]) -> Index:
        """Moves the coordinates back, and returns by how many repeats."""
        if self.slides is None or self.repeated is None:
            return 0
        (loop, size), step = self.slides, self.repeated.scale
        slid = b.ceil_div(bases[0][loop] + ((self.repeat - 1) * step + 1) - size, step)
        for base in bases:
            base[loop] -= slid * step
        return slid

    def _point(self, b: KernelBuilder, base: Coordinates, at: int, turn: int, slid: Index) -> Point:
        point = Point(base, _moves(self.along, at) | _moves(self.repeated, turn), {}, slid <= turn)
        limits = list(self.limits)
        # A flat result may end among the neighbours of the last repeat.
        if self.slides and self.along is None and self.ragged and at > 0 and turn == self.repeat - 1:
            limits.append(self.slides)
        return point._replace(checks={loop: b.within(point(loop), count) for loop, count in limits})

    def multiple(self, loop: Loop) -> int:
        """What every thread's first coordinate is a multiple of, along an axis of the image."""
        shifted = self.along is None or (self.phase is not None and self.along.loop == loop)
        if shifted or loop in dict(self.starts):
            return 1
        return math.gcd(*(cast("int", each.scale) for each in self.digits if each.loop == loop))

    def _store_all(
        self, b: KernelBuilder, buffer: Buffer, strides: Strides, repeats: list[list[Point]], results: Results
    ) -> None:
        rows = list(zip([points[0].address(strides) for points in repeats], repeats, results, strict=True))
        for address, points, words in rows:
            packed = words_of([word for element in words for word in element], min(buffer.itemsize, 4))
            guard = self._whole(points) & points[0].owned
            b.store(buffer, address, packed, guard, self.streaming, self.width)
        rows = [row for row in rows if self.ragged and self._whole(row[1]) is not True]
        if not rows:
            return
        with b.when(b.value(every(self._whole(points) for _, points, _ in rows)).equals(False)):
            for address, points, words in rows:
                partly = b.value(self._whole(points)).equals(False)
                for at, (point, element) in enumerate(zip(points, words, strict=True)):
                    b.store(buffer, address.moved(at), element, partly & point.exists)

    def _whole(self, neighbours: list[Point]) -> Condition:
        return neighbours[-1].in_range & (self.phase is None or neighbours[0].in_range)


def _decoded(
    b: KernelBuilder, number: Value, digits: Iterable[Digit], starts: Iterable[tuple[Loop, Index]]
) -> Coordinates:
    coordinates = dict(starts)
    for loop, radix, scale in digits:
        number, digit = (number, number) if radix is None else radix.divide(b, number)
        coordinates[loop] = coordinates.get(loop, 0) + digit * scale
    return coordinates


def _moves(step: Digit | None, count: int) -> dict[Loop, int]:
    return {step.loop: count * cast("int", step.scale)} if step and count else {}
