"""Which results a thread computes.

    result     | t0 t0 t0 t0 | t1 t1 t1 t1 | t2 ...      `width` neighbours, stored at once
    next plane | t0 t0 t0 t0 | t1 t1 t1 t1 | t2 ...      `repeat` times, reusing their coordinates

A thread's number is a mixed-radix number whose digits are coordinates. If the rows are not a multiple of the
width, the result is taken as one flat array and each neighbour gets digits of its own.

Where the input is dense across the result's rows, the first digit runs that way, so that loads are close
together. A block can then exchange its results through shared memory, so that stores are too:

    computed by   t0 t4 t8 ..       stored by   t0  t1  t2 ..
                  t1 t5 t9 ..                   t32 t33 t34 ..
"""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias, cast

from patchfold.backends.codegen.late import Late
from patchfold.backends.codegen.loops import Loop
from patchfold.backends.codegen.values import U32, Condition, Index, Value, every, total
from patchfold.backends.gpu.builder import Buffer, KernelBuilder, elements_of, words_of


class Divisor(NamedTuple):
    """A count to divide by. A late one brings a multiplier that does it in three instructions, not twenty."""

    number: Index
    multiplier: "Index | None" = None
    shift: Index = 0

    @staticmethod
    def late(count: int, index_bits: int) -> "Divisor":
        if index_bits > 32:
            return Divisor(Late(count))
        shift = (count - 1).bit_length()
        return Divisor(Late(count), Late(2**32 * (2**shift - count) // count + 1), Late(shift))

    def divide(self, b: KernelBuilder, dividend: Value) -> tuple[Value, Value]:
        if self.multiplier is None:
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
    """A coordinate whose digits can pass its count."""

    loop: Loop
    size: Index


class Point(NamedTuple):
    """Coordinates, apart from how far repeating has moved one: what follows from the first part is shared."""

    base: Mapping[Loop, Index]
    moved: Mapping[Loop, Index]
    exists: Condition

    def __call__(self, loop: Loop) -> Index:
        return self.base.get(loop, 0) + self.moved.get(loop, 0)

    def offset(self, strides: Sequence[tuple[Loop, Index]], start: Index = 0) -> Index:
        parts = (self.base, self.moved)
        return total(
            [start, *(part[loop] * stride for part in parts for loop, stride in strides if loop in part)]
        )


# The words of each neighbour of each repeat.
Results: TypeAlias = list[list[list[Value]]]


class Threads(NamedTuple):
    threads: Index
    digits: tuple[Digit, ...]  # fastest first
    starts: tuple[tuple[Loop, Index], ...]  # of the coordinates that run backward
    limits: tuple[Limit, ...]
    width: int
    along: Digit | None  # the step between neighbours, or None if the result is taken flat
    repeat: int
    repeated: Digit | None
    ragged: bool  # the last thread's neighbours may pass the end
    streaming: bool
    exchanges: bool  # The block is then a whole number of rounds of the first digit.

    def fill(
        self,
        b: KernelBuilder,
        buffer: Buffer,
        strides: Sequence[tuple[Loop, Index]],
        compute: Callable[[list[list[Point]]], Results],
    ) -> None:
        """The whole kernel, given how to compute the results at some points."""
        if not self.exchanges:
            with b.when(b.thread() < self.threads):
                repeats = self._points(b, b.thread())
                self._store_all(b, buffer, strides, repeats, compute(repeats))
            return
        assert self.digits[0].radix is not None
        lanes, own = cast("int", self.digits[0].radix.number), b.thread() % b.block
        # An odd pitch spreads both the rows and the columns over the banks.
        pitch, rows, count = lanes | 1, b.block // lanes, self.exchanged_words(buffer.itemsize)
        shared = b.shared(count * rows * pitch)
        with b.when(b.thread() < self.threads):
            flat = [word for row in compute(self._points(b, b.thread())) for each in row for word in each]
            for at, word in enumerate(words_of(flat, min(buffer.itemsize, 4))):
                shared.set(own // lanes * pitch + own % lanes + at * rows * pitch, word)
        b.barrier()
        other = b.thread() - own + own % rows * lanes + own // rows
        with b.when(other < self.threads):
            words = [shared.get(own % rows * pitch + own // rows + at * rows * pitch) for at in range(count)]
            self._store_all(
                b, buffer, strides, self._points(b, other), self._unpacked(words, buffer.itemsize)
            )

    def exchanged_words(self, itemsize: int) -> int:
        """For each thread."""
        return -(-self.repeat * self.width * itemsize // 4)

    def _unpacked(self, words: list[Value], itemsize: int) -> Results:
        each = max(1, itemsize // 4)
        rest = iter(elements_of(words, min(itemsize, 4), self.repeat * self.width * each))
        return [[[next(rest) for _ in range(each)] for _ in range(self.width)] for _ in range(self.repeat)]

    def _points(self, b: KernelBuilder, thread: Value) -> list[list[Point]]:
        """For each repeat, the neighbours."""
        if self.along is None:
            bases = [self._decode(b, thread * self.width + at) for at in range(self.width)]
        else:
            first, loop = self._decode(b, thread), self.along.loop
            bases = [{**first, loop: first[loop] + at * self.along.scale} for at in range(self.width)]
        moves = (
            [{}]
            if self.repeated is None
            else [{self.repeated.loop: at * self.repeated.scale} for at in range(self.repeat)]
        )
        return [[self._point(b, base, moved) for base in bases] for moved in moves]

    def _decode(self, b: KernelBuilder, number: Value) -> dict[Loop, Index]:
        coordinates: dict[Loop, Index] = dict(self.starts)
        for loop, radix, scale in self.digits:
            number, digit = (number, number) if radix is None else radix.divide(b, number)
            coordinates[loop] = coordinates.get(loop, 0) + digit * scale
        return coordinates

    def _point(self, b: KernelBuilder, base: dict[Loop, Index], moved: dict[Loop, Index]) -> Point:
        point = Point(base, moved, True)
        return point._replace(exists=every(b.within(point(loop), count) for loop, count in self.limits))

    def _store_all(
        self,
        b: KernelBuilder,
        buffer: Buffer,
        strides: Sequence[tuple[Loop, Index]],
        repeats: list[list[Point]],
        results: Results,
    ) -> None:
        for points, words in zip(repeats, results, strict=True):
            self._store(b, buffer, points[0].offset(strides), points, words)

    def _store(
        self, b: KernelBuilder, buffer: Buffer, index: Index, points: list[Point], words: list[list[Value]]
    ) -> None:
        """Store neighbours, given the words of each, from the first one's index."""
        flat = [word for element in words for word in element]
        with b.when(points[-1].exists):
            b.store(buffer, index, words_of(flat, min(buffer.itemsize, 4)), self.width, self.streaming)
        if self.ragged and isinstance(points[-1].exists, Value):
            with b.when(points[-1].exists.equals(False)):
                for at, (point, element) in enumerate(zip(points[:-1], words, strict=False)):
                    with b.when(point.exists):
                        b.store(buffer, index + at, element)
