"""col2im: each thread gathers everything that lands on a few elements, in ascending window order.

    columns   tap 2  . . c c c c        one solution of window·stride + tap·dilation = cell,
              tap 1  . b b b b .        then every other, a least common multiple apart
              tap 0  a a a a . .
    image              ^ one thread

The innermost taps are unrolled with predicated loads, so that many are in flight at once. They
share a pointer, as do the results of a thread that lie whole strides apart.

In "rows", the same tap of neighbouring elements lies in different windows, a cache line each. So the taps of
the last axis can be loaded in a rotated order, in which neighbours read one window, and then added in turn.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from patchfold.codegen import axes
from patchfold.codegen.axes import Window
from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder, elements_of, words_of
from patchfold.codegen.gpu.mapping import Point, Results, ThreadMapping
from patchfold.codegen.gpu.readahead import ReadAhead
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Condition, Index, Value, every, product, total
from patchfold.codegen.walks import Contribution, Lattice, Spanning
from patchfold.operators.columns.folding import Folder, FoldTypes, Tally

# The unroll factor of an innermost loop that has too many taps to unroll fully.
UNROLLED_ROUNDS = 8

_Taps: TypeAlias = tuple[Contribution, ...]  # one on each of the first axes
# What one tap adds to each neighbour of some targets, and its weight's part of their divisor.
_Entries: TypeAlias = tuple[list[Value], Value | None]


class _Target(NamedTuple):
    """A result, and the neighbours that are loaded with it."""

    point: Point
    tallies: list[Tally]


class FoldAxis(NamedTuple):
    shape: Window
    tap: Index
    window: Index
    weight: Index
    walk: Lattice | Spanning | None = None  # of a classic algorithm
    first_entry: Index = 0  # where tap 0 of window 0 lies
    first_weight: Index = 0


class Fold(NamedTuple):
    buffers: tuple[Buffer, ...]  # the image, the columns, and then the tables that there are
    mapping: ThreadMapping
    types: FoldTypes
    pad_mode: str
    axes: tuple[FoldAxis, ...]
    looped: int  # how many of the first axes are loops rather than unrolled
    load_width: int  # neighbours that take the same taps, and are loaded together
    rotates: bool
    cols: tuple[tuple[Loop, Index], ...]  # the planes' strides
    bias: tuple[tuple[Loop, Index], ...]
    image: tuple[tuple[Loop, Index], ...]
    ahead: ReadAhead | None = None

    def emit(self, b: KernelBuilder) -> None:
        if self.ahead:
            self.ahead.emit(b, self.buffers[1])
        self.mapping.fill(b, self.buffers[0], self.image, functools.partial(self._results, b))

    def _results(self, b: KernelBuilder, repeats: list[list[Point]]) -> Results:
        folder = Folder(b, self.types)
        tallies = [[Tally(folder) for _ in points] for points in repeats]
        targets = [
            _Target(points[at], sums[at : at + self.load_width])
            for points, sums in zip(repeats, tallies, strict=True)
            for at in range(0, self.mapping.width, self.load_width)
            if not self._is_missed(points[at])
        ]
        # Targets share the loops of the axes on which they agree, and mirrors are loops on every axis.
        for group in _agreeing(targets, self.looped if self.pad_mode == "constant" else len(self.axes)):
            self._gather(b, folder, group)
        return [self._epilogue(b, points, sums) for points, sums in zip(repeats, tallies, strict=True)]

    def _is_missed(self, point: Point) -> bool:
        """Whether it is known already that no tap reaches it, since stride and dilation share a factor."""
        for dim, (shape, *_) in enumerate(self.axes if self.pad_mode == "constant" else ()):
            loop, common = Loop("element", dim), math.gcd(shape.stride, shape.dilation)
            known = isinstance(shape.before, int) and self.mapping.multiple(loop) % common == 0
            if known and (shape.before + point.moved.get(loop, 0)) % common:
                return True
        return False

    def _buffer(self, name: str) -> Buffer:
        return next(buffer for buffer in self.buffers if buffer.name == name)

    def _read(
        self, b: KernelBuilder, name: str, address: Address, guard: Condition, count: int = 1
    ) -> list[Value]:
        buffer = self._buffer(name)
        return elements_of(b.load(buffer, address, count, guard), buffer.itemsize, count)

    def _gather(self, b: KernelBuilder, folder: Folder, group: list[_Target]) -> None:
        element = [group[0].point(Loop("element", dim)) for dim in range(len(self.axes))]
        mirrored = self.pad_mode != "constant"
        for cell in axes.cells(b, element, [axis.shape for axis in self.axes], self.pad_mode):
            own = group
            if mirrored:
                own = [_Target(point, [Tally(folder) for _ in sums]) for point, sums in group]
            for outer in self._loops(b, cell, ()):
                for place in _agreeing(own, len(self.axes)):
                    cells = [
                        (each, 0) if mirrored else self._cell(place[0].point, dim)
                        for dim, each in enumerate(cell)
                    ]
                    self._add_unrolled(b, folder, outer, cells, place)
            for whole, part in zip(_tallies(group), _tallies(own), strict=True) if mirrored else ():
                whole.absorb(part)

    def _cell(self, point: Point, dim: int) -> tuple[Index, int]:
        """As a number of strides beyond one that other results of the thread share."""
        loop, shape, mapping = Loop("element", dim), self.axes[dim].shape, self.mapping
        # The first cell of a shifted row may be negative, which only a stride of 1 can bear.
        shifted = mapping.phase is not None and mapping.along is not None and mapping.along.loop == loop
        shares = shape.stride == 1 or (1 in (shape.tap_step, shape.window_step) and not shifted)
        moved = point.moved.get(loop, 0)
        strides = max(moved, 0) // shape.stride if shares else 0
        return point.base.get(loop, 0) + shape.before + (moved - strides * shape.stride), strides

    def _loops(self, b: KernelBuilder, cell: list[Index], outer: _Taps) -> Iterator[_Taps]:
        dim = len(outer)
        if dim == self.looped:
            yield outer
            return
        axis = self.axes[dim]
        b.unroll_loops = None if axis.walk else UNROLLED_ROUNDS if dim == len(self.axes) - 1 else 1
        for each in (axis.walk or axis.shape.lattice).contributions(b, cell[dim]):
            yield from self._loops(b, cell, (*outer, each))
        b.unroll_loops = 1

    def _add_unrolled(
        self,
        b: KernelBuilder,
        folder: Folder,
        outer: _Taps,
        cells: list[tuple[Index, int]],
        place: list[_Target],
    ) -> None:
        pairs = list(zip(self.axes, cells, strict=True))[self.looped :]
        candidates = [axis.shape.lattice.candidates(b, *cell) for axis, cell in pairs]
        if self.rotates:
            shape, (cell, strides) = self.axes[-1].shape, cells[-1]
            rotated = shape.lattice.rotated(b, cell + strides * shape.stride)
            candidates[-1] = [each for each, _ in rotated]
            for middle in itertools.product(*candidates[:-1]):
                self._add_rotated(b, folder, (*outer, *middle), rotated, place)
        else:
            for inner in itertools.product(*candidates):
                _add(place, *self._entries(b, folder, (*outer, *inner), place))
        if self.types.needs_divisor and self.types.weights is None:
            landing = product(total(b.select(each.valid, 1, 0) for each in axis) for axis in candidates)
            for tally in _tallies(place):
                tally.count(b.value(landing).to(folder.kind))

    def _add_rotated(
        self,
        b: KernelBuilder,
        folder: Folder,
        outer: _Taps,
        rotated: list[tuple[Contribution, Value]],
        place: list[_Target],
    ) -> None:
        loaded = [(self._entries(b, folder, (*outer, each), place), early) for each, early in rotated]
        turns: list[tuple[_Entries, Condition]] = [(entries, True) for entries, _ in loaded]
        if folder.kind.family == "float":  # Integers may be added in any order.
            turns = [*loaded[1:], *((entries, early.equals(False)) for entries, early in loaded)]
        for entries, due in turns:
            with b.when(due):
                _add(place, *entries)

    def _entries(self, b: KernelBuilder, folder: Folder, taps: _Taps, place: list[_Target]) -> _Entries:
        valid, entry, tap = every(each.valid for each in taps), Address(0), Address(0)
        for each, axis in zip(taps, self.axes, strict=True):
            first = Address(axis.first_entry + each.tap * axis.tap + each.window * axis.window)
            entry = entry.plus(first.moved(each.more_taps, axis.tap).moved(each.more_windows, axis.window))
            first = Address(axis.first_weight + each.tap * axis.weight)
            tap = tap.plus(first.moved(each.more_taps, axis.weight))
        # A load that is skipped gives zero bits: an entry of 0 with a weight of 0, which a sum ignores.
        weight = None if self.types.weights is None else folder.weight(*self._read(b, "weights", tap, valid))
        # A valid tap is an entry of the columns, even for a position outside the image.
        planes, values = [loop for loop, _ in self.cols], []
        for point, _ in place:
            address, guard = entry.plus(point.address(self.cols)), valid & point.exists_along(planes)
            loaded = self._read(b, "cols", address, guard, self.load_width)
            values += [folder.contribution(bits, weight) for bits in loaded]
        if folder.arithmetic.selects:
            values = [b.select(valid, value, folder.identity) for value in values]
        return values, None if weight is None else folder.share(weight)

    def _epilogue(self, b: KernelBuilder, points: list[Point], tallies: list[Tally]) -> list[list[Value]]:
        image, first = self.buffers[0], points[0].address(self.image)
        words = []
        for at, (point, tally) in enumerate(zip(points, tallies, strict=True)):
            bias = old = None
            if self.types.bias is not None:
                (bias,) = self._read(b, "bias", point.address(self.bias), point.exists)
            if self.types.arithmetic.accumulate:
                (old,) = self._read(b, "image", first.moved(at), point.exists)
            words.append(words_of([tally.finish(bias, old)], image.itemsize))
        return words


def _agreeing(targets: list[_Target], rank: int) -> list[list[_Target]]:
    """In groups that have the same coordinates on the first axes."""
    groups: dict[tuple[tuple[int, int], ...], list[_Target]] = {}
    for target in targets:
        base, moved, *_ = target.point
        loops = (Loop("element", dim) for dim in range(rank))
        key = tuple((id(base.get(loop)), moved.get(loop, 0)) for loop in loops)
        groups.setdefault(key, []).append(target)
    return list(groups.values())


def _tallies(targets: list[_Target]) -> list[Tally]:
    return [tally for target in targets for tally in target.tallies]


def _add(place: list[_Target], values: list[Value], share: Value | None) -> None:
    for tally, value in zip(_tallies(place), values, strict=True):
        tally.add(value, share)
