"""A box's minimum, maximum, sum or mean, in a time that hardly depends on its size.

A tile streams through its first axis. Each window along that gives a slab, which streams through the second
axis, and so on down to a row. So the image is read once, and only its own elements are reduced.

All axes but the last go by blocks as long as a window (van Herk 1992; Gil and Werman 1993). A window is the
suffix of one block and the prefix of the next, so nothing is subtracted, and nothing drifts:

    cells    | a b c d | e f g h |
    window       [-----|---]
"""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Frame, Piece, Tiling, locate
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import BOOL, Condition, Index, Value, dot, product
from patchfold.operators.reductions import tiles
from patchfold.operators.reductions.cpu.box_planning import BoxLayout
from patchfold.operators.reductions.cpu.box_states import box_states
from patchfold.operators.reductions.cpu.elementwise import pad_bits
from patchfold.operators.reductions.cpu.rows import Rows
from patchfold.operators.reductions.cpu.slabs import Slabs
from patchfold.operators.reductions.cpu.spans import span_of
from patchfold.operators.reductions.problem import Problem
from patchfold.operators.reductions.states import State

# Stores the slab of the window that starts at a cell, at an address.
_Window: TypeAlias = Callable[[Index, Index], None]


class _Steps(NamedTuple):
    """A cell or an address for each window of a phase."""

    first: Index
    step: Index

    def at(self, window: Index) -> Index:
        return self.first + window * self.step


class Boxes(NamedTuple):
    problem: Problem
    layout: BoxLayout

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        _, outer, inner = self.problem
        tilings = [Tiling(each.size, 1) for each in outer]
        tilings += map(Tiling, (each.windows for each in inner), self.layout.lengths)
        for item in frame.claimed(b):
            pieces = locate(b, item, tilings)
            starts = [each.start for each in pieces]
            image = frame.arrays[0] + dot(starts, (each.source for each in outer))
            tile = _Tile(b, self, frame.scratch, image, pieces[len(outer) :])
            tile.fill_padding()
            tile.reduce(0, frame.arrays[1] + dot(starts, (each.result for each in (*outer, *inner))))


class _Tile:
    def __init__(
        self, b: VectorBuilder, schedule: Boxes, scratch: Value, image: Value, pieces: Sequence[Piece]
    ) -> None:
        self.b, (self.problem, self.layout), self.scratch, self.image = b, schedule, scratch, image
        self.reduction, _, self.inner = self.problem
        self.states = box_states(b, self.reduction)
        self.slabs = Slabs(b, self.states, self.layout.plane)
        self.spans = [
            span_of(b, axis, self.reduction.pad_mode, piece)
            for axis, piece in zip(self.inner, pieces, strict=True)
        ]
        pitch = (self.spans[-1].held * self.slabs.itemsize + (LINE - 1)) & -LINE
        # The bytes of a slab, for each axis but the last.
        self.sizes = [
            product(each.held for each in self.spans[dim:-1]) * pitch for dim in range(1, len(self.inner))
        ]

    def _padding(self, dim: int) -> State:
        """Of an axis, once those before it are reduced."""
        state = self.states.of_tap(pad_bits(self.b, self.problem), self.b.constant(False, BOOL))
        return self.states.repeated(state, math.prod(each.kernel for each in self.inner[:dim]))

    def fill_padding(self) -> None:
        for dim, sweep in enumerate(self.layout.sweeps):
            if dim > 0 and not self.reduction.repeats:
                self.slabs.fill(self.scratch + sweep.padding, self._padding(dim), self.sizes[dim])

    def reduce(self, dim: int, result: Index) -> None:
        """This axis and the later ones. Under dilation, the windows that share taps are a phase."""
        b, axis, span, sweep = self.b, self.inner[dim], self.spans[dim], self.layout.sweeps[dim]
        phases = axis.step // math.gcd(axis.stride, axis.step) if sweep.by_blocks else 1
        for phase in b.loop(0, b.minimum(phases, span.windows) if phases > 1 else 1):
            first, count = span.first + phase * axis.stride, b.ceil_div(span.windows - phase, phases)
            read = self._by_blocks(dim, first) if sweep.by_blocks else functools.partial(self._directly, dim)
            firsts = _Steps(first, phases * axis.stride)
            results = _Steps(result + phase * axis.result, phases * axis.result)
            if dim == len(self.layout.sweeps) - 1:
                self._finish_rows(read, count, firsts, results)
                continue
            for window in b.loop(0, count):
                read(firsts.at(window), self.scratch + sweep.result)
                self.reduce(dim + 1, results.at(window))

    def _finish_rows(self, read: _Window, count: Index, firsts: _Steps, results: _Steps) -> None:
        """The windows of the last sweep, whose slabs are single rows."""
        b, height, padding = self.b, self.layout.rows.height, self._padding(len(self.inner) - 1)
        rows = Rows(self.slabs, self.inner[-1], self.spans[-1], self.layout, self.scratch)
        for window in b.loop(0, count, height):
            group = b.minimum(count - window, height)
            for at in b.loop(0, group):
                read(firsts.at(window + at), rows.address(at))
            rows.finish(group, padding, results.at(window), results.step)

    def _directly(self, dim: int, start: Index, target: Index) -> None:
        axis = self.inner[dim]
        self._read(dim, [start + tap * axis.step for tap in range(axis.kernel)], target)

    def _by_blocks(self, dim: int, first: Index) -> _Window:
        """For windows that are asked for in order, from the one that starts at ``first``."""
        b, axis = self.b, self.inner[dim]
        slot, unread = b.variable(b.value(0)), b.variable(b.value(first))

        def window(start: Index, target: Index) -> None:
            stop = start + axis.kernel * axis.step
            for cell in b.loop(b.maximum(start, unread.get()), stop, axis.step):
                self._push(dim, cell, slot.get(), b.value(start) < unread.get(), target)
                slot.set(b.select(slot.get() < axis.kernel - 1, slot.get() + 1, 0))
            unread.set(stop)

        return window

    def _push(self, dim: int, cell: Index, slot: Value, follows: Value, result: Index) -> None:
        """One more cell. If it ends a block or ``follows`` one, this gives the window that ends with it.

        The ring has the block's cells up to ``slot``, and after that the suffixes of the block before.
        """
        b, slabs, sweep, size = self.b, self.slabs, self.layout.sweeps[dim], self.sizes[dim]
        spacing = size | LINE  # An odd number of lines spreads the slabs over the cache's sets.
        own, prefix = self.scratch + sweep.ring + slot * spacing, self.scratch + sweep.prefix
        self._read(dim, [cell], own)
        with b.either(slot.equals(self.inner[dim].kernel - 1)) as (ends, within):
            with ends:
                for back in b.loop(1, self.inner[dim].kernel):
                    suffix = own - back * spacing
                    target = b.pointer(b.select(back < slot, suffix, result))
                    slabs.combine(target, [suffix, suffix + spacing], size)
                slabs.fill(prefix, self.states.neutral(), size)
            with within, b.when(follows):
                for at in slabs.lines(size):
                    longer = self.states.combined(slabs.load(prefix + at), slabs.load(own + at))
                    slabs.store(prefix + at, longer)
                    slabs.store(result + at, self.states.combined(slabs.load(own + spacing + at), longer))

    def _read(self, dim: int, cells: Sequence[Index], target: Index) -> None:
        """Combine the slabs at some cells of an axis."""
        if dim == 0:
            self._read_image(cells, target)
        else:
            self.slabs.combine(target, [self._slab(dim, cell) for cell in cells], self.sizes[dim])

    def _slab(self, dim: int, cell: Index) -> Index:
        """Its address, within the result of the axis before."""
        b, axis, span, sweeps = self.b, self.inner[dim], self.spans[dim], self.layout.sweeps
        if self.reduction.pad_mode == "wrap":
            place: Index = (cell - span.low) % axis.size
            return self.scratch + sweeps[dim - 1].result + place * self.sizes[dim]
        element, inside = tiles.element(b, self.problem, axis, cell)
        own = sweeps[dim - 1].result + (element - span.low) * self.sizes[dim]
        return self.scratch + b.select(inside, own, sweeps[dim].padding)

    def _read_image(self, cells: Sequence[Index], target: Index) -> None:
        b, (first, *middle, _) = self.b, self.inner
        found = [tiles.element(b, self.problem, first, cell) for cell in cells]
        planes = [(self.image + b.select(inside, at, 0) * first.source, inside) for at, inside in found]
        for place in b.nest([each.held for each in self.spans[1:-1]]):
            elements = (self._element(dim, at) for dim, at in enumerate(place, 1))
            offset = dot(elements, (each.source for each in middle))
            rows = [(plane + offset, inside) for plane, inside in planes]
            for start, element, count in self._runs():
                own = target + dot(place, self.sizes[1:]) + start * self.slabs.itemsize
                self._read_run(rows, element, count, own)

    def _element(self, dim: int, at: Index) -> Index:
        """Of the image, for one that the tile holds."""
        cell = self.spans[dim].low + at
        if self.reduction.pad_mode != "wrap":
            return cell
        return tiles.element(self.b, self.problem, self.inner[dim], cell)[0]

    def _runs(self) -> Iterator[tuple[Index, Index, Index]]:
        """Loop over the pieces of a row, which are two if it wraps: each one's place, element and length."""
        b, held, element = self.b, self.spans[-1].held, self._element(len(self.inner) - 1, 0)
        if self.reduction.pad_mode != "wrap":
            yield 0, element, held
            return
        head = b.minimum(held, self.inner[-1].size - element)
        for number in b.loop(0, 2):
            yield number * head, (1 - number) * element, b.select(number > 0, held - head, head)

    def _read_run(
        self, rows: Sequence[tuple[Index, Condition]], element: Index, count: Index, target: Index
    ) -> None:
        """It prefetches what the next window adds, since the hardware loses track between rows."""
        b, slabs, first, step = self.b, self.slabs, self.inner[0], self.inner[-1].source
        fresh = rows[-first.stride :] if memory.is_dense(step, self.reduction.source.itemsize) else ()

        def tap(address: Index, inside: Condition, lanes: int) -> State:
            bits = memory.load(b, address, self.reduction.source, lanes, step)
            return self.states.of_tap(b.select(inside, bits, pad_bits(b, self.problem)), inside)

        def move(at: Index, lanes: int, _: None) -> None:
            for row, _inside in fresh:
                b.prefetch(row + (element + at) * step + first.stride * first.source)
            taps = (tap(row + (element + at) * step, inside, lanes) for row, inside in rows)
            slabs.store(target + at * slabs.itemsize, slabs.combined(taps))

        memory.cover(b, count, self.layout.lanes, move)
