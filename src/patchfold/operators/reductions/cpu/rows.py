"""Emit a box's last axis: pad rows in scratch, reduce them level by level, and store the results."""

import itertools
from collections.abc import Mapping, Sequence

import numpy as np

from patchfold.codegen.cpu import memory
from patchfold.codegen.values import Index, Value
from patchfold.operators.reductions.cpu.box_planning import BoxLayout
from patchfold.operators.reductions.cpu.levels import Level, stored
from patchfold.operators.reductions.cpu.padding import Padding
from patchfold.operators.reductions.cpu.slabs import Slabs
from patchfold.operators.reductions.cpu.spans import Span
from patchfold.operators.reductions.problem import Dimension
from patchfold.operators.reductions.states import State


class _Delay:
    """Keeps the vectors that a loop has just been through."""

    def __init__(self, slabs: Slabs, shift: int, lanes: int) -> None:
        self.b, self.first = slabs.b, (shift - 1) % lanes + 1  # lane, within the oldest two
        self.parts = [
            [self.b.variable(self.b.constant(0, kind, lanes)) for _ in range(0, shift, lanes)]
            for kind in slabs.states.kinds
        ]

    def shifted(self, state: State) -> State:
        """The vector that starts ``shift`` lanes after this one."""
        found = []
        for newest, kept in zip(state, self.parts, strict=True):
            vectors = [newest, *(each.get() for each in kept)]
            found.append(self.b.shuffle(vectors[-2:], range(self.first, self.first + newest.lanes)))
            for variable, vector in zip(kept, vectors, strict=False):
                variable.set(vector)
        return tuple(found)


class Rows:
    """A group of them. Each step is taken for all, and then the next."""

    def __init__(self, slabs: Slabs, axis: Dimension, span: Span, layout: BoxLayout, scratch: Value) -> None:
        self.slabs, self.b, self.axis, self.span = slabs, slabs.b, axis, span
        self.levels, self.group, self.lanes, self.scratch = layout.levels, layout.rows, layout.lanes, scratch

    def address(self, row: Index) -> Value:
        """Where the elements that the span holds belong."""
        return self.scratch + self.group.start + row * self.group.pitch

    def finish(self, count: Index, padding: State, result: Index, pitch: Index) -> None:
        b, levels = self.b, self.levels
        for row in b.loop(0, count):
            Padding(self.slabs, self.axis, self.address(row), padding, self.lanes).add(self.span)
        loaded = [number for number, level in enumerate(levels) if level.parts and not level.is_carried]
        for start, stop in itertools.pairwise(loaded):
            for row in b.loop(0, count):
                self._pass(range(start, stop), self._places(row))
        for row in b.loop(0, count):
            self._write(
                self._parts(levels[-1], self._places(row)), result + row * pitch, self.group.height * pitch
            )

    def _places(self, row: Index) -> dict[int, Index]:
        """The address of each level that is stored."""
        cells = (self.span.first - self.span.low) * self.slabs.itemsize
        pairs = zip((0, *stored(self.levels)), (cells, *self.group.levels), strict=True)
        return {number: self.address(row) + offset for number, offset in pairs}

    def _pass(self, numbers: range, places: Mapping[int, Index]) -> None:
        """From the row's end to its start, so that what a carried level needs has just been computed."""
        b, slabs, step, first = self.b, self.slabs, self.axis.step, self.levels[numbers.start]
        lanes, count = b.lanes_of(slabs.itemsize), self.span.stop - self.span.first - (first.taps - 1) * step
        delays = {number: _Delay(slabs, self.levels[number - 1].taps * step, lanes) for number in numbers[1:]}
        parts, last = self._parts(first, places), (count - 1) & -lanes
        for back in b.loop(0, count, lanes):
            at = (last - back) * slabs.itemsize
            state = slabs.combined(slabs.load(each + at, lanes) for each in parts)
            for number in numbers:
                if number in delays:
                    state = slabs.combined([state, delays[number].shifted(state)])
                if number in places:
                    slabs.store(places[number] + at, state)

    def _parts(self, level: Level, places: Mapping[int, Index]) -> list[Index]:
        """The addresses of what its first window combines."""
        return [places[each.level] + each.tap * self.axis.step * self.slabs.itemsize for each in level.parts]

    def _write(self, parts: Sequence[Index], result: Index, lead: Index) -> None:
        """It prefetches the results that lie ``lead`` bytes on, so that their stores will not wait."""
        b, slabs, axis = self.b, self.slabs, self.axis
        unsigned, step = np.dtype(f"u{slabs.itemsize}"), axis.stride * slabs.itemsize

        def load(address: Index, lanes: int) -> State:
            return tuple(
                memory.load(b, address + part * slabs.plane, unsigned, lanes, step).bits_as(kind)
                for part, kind in enumerate(slabs.states.kinds)
            )

        def move(at: Index, lanes: int, _: None) -> None:
            bits = slabs.states.finished(slabs.combined(load(each + at * step, lanes) for each in parts))
            if memory.is_dense(axis.result, slabs.states.reduction.result.itemsize):
                b.prefetch(result + at * axis.result + lead)
            memory.store(b, result + at * axis.result, slabs.states.reduction.result, bits, axis.result)

        memory.cover(b, self.span.windows, self.lanes, move)
