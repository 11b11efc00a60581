"""col2im: each thread gathers everything that lands on a few elements, in ascending window order.

    columns   tap 2  . . c c c c        one solution of window·stride + tap·dilation = cell,
              tap 1  . b b b b .        then every other, a least common multiple apart
              tap 0  a a a a . .
    image              ^ one thread

The innermost taps are written out with predicated loads, so that many are in flight at once.

In "rows", the same tap of neighbouring elements lies in different windows, a cache line each. So the taps of
the last axis can be loaded in a rotated order, in which neighbours read one window, and then added in turn.
"""

import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from patchfold.backends.codegen import axes
from patchfold.backends.codegen.axes import Window
from patchfold.backends.codegen.folding import Folder, FoldTypes, Tally
from patchfold.backends.codegen.loops import Loop
from patchfold.backends.codegen.values import Condition, Index, Value, every, total
from patchfold.backends.codegen.walks import Contribution, Lattice, Spanning
from patchfold.backends.gpu.builder import Address, Buffer, KernelBuilder, elements_of, words_of
from patchfold.backends.gpu.kernels.mapping import Point, Results, Threads

# Rounds that the compiler writes out of an innermost loop with too many taps to write out whole.
_UNROLLED_ROUNDS = 8


class FoldAxis(NamedTuple):
    shape: Window
    tap: Index
    window: Index
    weight: Index
    walk: Lattice | Spanning | None = None  # of a classic algorithm


class Fold(NamedTuple):
    buffers: tuple[Buffer, ...]  # the image, the columns, and then the tables that there are
    mapping: Threads
    types: FoldTypes
    pad_mode: str
    axes: tuple[FoldAxis, ...]
    looped: int  # how many of the first axes are loops rather than written out
    lanes: int  # neighbours that take the same taps, and are loaded together
    rotates: bool
    cols: tuple[tuple[Loop, Index], ...]  # the planes' strides
    bias: tuple[tuple[Loop, Index], ...]
    image: tuple[tuple[Loop, Index], ...]

    def emit(self, b: KernelBuilder) -> None:
        self.mapping.fill(b, self.buffers[0], self.image, functools.partial(self._results, b))

    def _results(self, b: KernelBuilder, repeats: list[list[Point]]) -> Results:
        folder, repeated = Folder(b, self.types), self.mapping.repeated
        tallies = [[Tally(folder) for _ in points] for points in repeats]
        # Repeats along a plane take the same taps too, so they share the loops.
        together = len(repeats) if repeated is None or repeated.loop.role == "plane" else 1
        for first, at in itertools.product(
            range(0, len(repeats), together), range(0, self.mapping.width, self.lanes)
        ):
            rows = range(first, first + together)
            self._gather(b, folder, [(repeats[row][at], tallies[row][at : at + self.lanes]) for row in rows])
        return [self._finish(b, points, sums) for points, sums in zip(repeats, tallies, strict=True)]

    def _buffer(self, name: str) -> Buffer:
        return next(buffer for buffer in self.buffers if buffer.name == name)

    def _read(
        self, b: KernelBuilder, name: str, address: Address, guard: Condition, count: int = 1
    ) -> list[Value]:
        buffer = self._buffer(name)
        return elements_of(b.load(buffer, address, count, guard), buffer.itemsize, count)

    def _gather(self, b: KernelBuilder, folder: Folder, group: list[tuple[Point, list[Tally]]]) -> None:
        element = [group[0][0](Loop("element", dim)) for dim in range(len(self.axes))]
        for cell in axes.cells(b, element, [axis.shape for axis in self.axes], self.pad_mode):
            mirrored = self.pad_mode != "constant"
            sums = [[Tally(folder) for _ in tallies] if mirrored else tallies for _, tallies in group]
            for taps in self._contributions(b, cell, ()):
                self._add(b, folder, taps, cell, [point for point, _ in group], sums)
            for (_, tallies), cells in zip(group, sums, strict=True) if mirrored else ():
                for tally, own in zip(tallies, cells, strict=True):
                    tally.absorb(own)

    def _contributions(
        self, b: KernelBuilder, cell: list[Index], outer: tuple[Contribution, ...]
    ) -> Iterator[tuple[Contribution, ...]]:
        dim = len(outer)
        if dim == len(self.axes) - self.rotates:
            yield outer
            return
        axis, lattice = self.axes[dim], self.axes[dim].shape.lattice
        b.unroll_loops = None if axis.walk else _UNROLLED_ROUNDS if dim == len(self.axes) - 1 else 1
        for each in (
            (axis.walk or lattice).contributions(b, cell[dim])
            if dim < self.looped
            else lattice.candidates(b, cell[dim])
        ):
            yield from self._contributions(b, cell, (*outer, each))
        b.unroll_loops = 1

    def _add(
        self,
        b: KernelBuilder,
        folder: Folder,
        taps: tuple[Contribution, ...],
        cell: list[Index],
        points: list[Point],
        sums: list[list[Tally]],
    ) -> None:
        tallies = [tally for lanes in sums for tally in lanes]
        if not self.rotates:
            values, share = self._entries(b, folder, taps, points)
            for tally, value in zip(tallies, values, strict=True):
                tally.add(value, share)
            return
        loaded = [
            (self._entries(b, folder, (*taps, each), points), early)
            for each, early in self.axes[-1].shape.lattice.rotated(b, cell[-1])
        ]
        turns = [*loaded[1:], *((entries, early.equals(False)) for entries, early in loaded)]
        for (values, share), due in turns:
            with b.when(due):
                for tally, value in zip(tallies, values, strict=True):
                    tally.add(value, share)

    def _entries(
        self, b: KernelBuilder, folder: Folder, taps: tuple[Contribution, ...], points: list[Point]
    ) -> tuple[list[Value], Value]:
        """What one tap adds to each lane of each point, and to their divisor."""
        steps = list(zip(taps, self.axes, strict=True))
        valid = every(each.valid for each in taps)
        entry = total(each.tap * axis.tap + each.window * axis.window for each, axis in steps)
        weight = None
        if self.types.weights is not None:
            tap = Address(total(each.tap * axis.weight for each, axis in steps))
            (bits,) = self._read(b, "weights", tap, valid)
            weight = folder.weight(bits)
        # A load that is skipped gives zero bits: an entry of 0 with a weight of 0, which a sum ignores.
        share = folder.share(weight) if weight is not None else b.select(valid, folder.share(None), 0)
        # A valid tap is an entry of the columns, even for a position outside the image.
        planes = [loop for loop, _ in self.cols]
        values = [
            folder.contribution(bits, weight)
            for point in points
            for bits in self._read(
                b, "cols", point.address(self.cols, entry), valid & point.exists_along(planes), self.lanes
            )
        ]
        if folder.arithmetic.selects:
            values = [b.select(valid, value, folder.identity) for value in values]
        return values, share

    def _finish(self, b: KernelBuilder, points: list[Point], tallies: list[Tally]) -> list[list[Value]]:
        image, first = self.buffers[0], points[0].address(self.image)
        words = []
        for at, (point, tally) in enumerate(zip(points, tallies, strict=True)):
            bias = (
                None
                if self.types.bias is None
                else self._read(b, "bias", point.address(self.bias), point.exists)[0]
            )
            old = (
                self._read(b, "image", first.moved(at), point.exists)[0]
                if self.types.arithmetic.accumulate
                else None
            )
            words.append(words_of([tally.finish(bias, old)], image.itemsize))
        return words
