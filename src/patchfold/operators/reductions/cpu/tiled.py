"""Whole windows, reduced from a padded tile in scratch. Vectors run along its last axis."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchfold.codegen.cpu import memory, target
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Frame, Piece, Tiling, locate
from patchfold.codegen.values import BOOL, Condition, Index, Kind, Value, dot, every
from patchfold.operators.reductions import tiles
from patchfold.operators.reductions.cpu.elementwise import NARROWEST, load_or_pad
from patchfold.operators.reductions.problem import Problem
from patchfold.operators.reductions.states import State, States
from patchfold.operators.reductions.tiles import Area, Layout, Machine
from patchfold.operators.reductions.windows import MOST_SORTED_TAPS

# A tile should stay in a small L2 cache. One that is mostly halo does better in the next one.
_BUDGETS = (2**17, 2**19, 2**21)
# Rows this long keep the hardware's prefetcher going.
_ROW_BYTES = 2**11
# Up to 9×9, four windows still fit the registers fairly well.
_STRIPS = ((81, 4), (MOST_SORTED_TAPS, 2))


def machine() -> Machine:
    return Machine(NARROWEST, target.current().vector_bytes, _ROW_BYTES, _BUDGETS, _STRIPS)


class Tiled(NamedTuple):
    problem: Problem
    layout: Layout

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        outer, inner, tile = self.problem.outer, self.problem.inner, _Tile(b, frame, *self)
        tilings = [Tiling(each.size, 1) for each in outer]
        tilings += [
            Tiling(each.windows, length) for each, length in zip(inner, self.layout.lengths, strict=True)
        ]
        for item in frame.claimed(b):
            pieces = locate(b, item, tilings)
            starts, own = [each.start for each in pieces], pieces[len(outer) :]
            extents = tiles.cell_extents(inner, lengths := [each.size for each in own])
            tile.fill(frame.arrays[0] + dot(starts, (each.source for each in outer)), own, extents)
            result = frame.arrays[1] + dot(starts, (each.result for each in (*outer, *inner)))
            following = frame.arrays[0] + self._first_cell(locate(b, item + 1, tilings))
            tile.finish(result, lengths, following)

    def _first_cell(self, pieces: Sequence[Piece]) -> Index:
        """Its offset in the image, as if the padding were there."""
        dimensions = (*self.problem.outer, *self.problem.inner)
        cells = (
            piece.start * each.stride - each.before for piece, each in zip(pieces, dimensions, strict=True)
        )
        return dot(cells, (each.source for each in dimensions))


def _any_lane(condition: Value) -> Value:
    return condition.bits_as(Kind("uint", condition.lanes)).differs(0)


class _Tile:
    """Vectors and strips may pass the end of a short tile. What they compute there is never written out."""

    def __init__(self, b: VectorBuilder, frame: Frame, problem: Problem, layout: Layout) -> None:
        assert layout.results
        self.b, self.scratch, self.states = b, frame.scratch, States(b, problem.reduction, NARROWEST)
        self.problem, self.layout, self.results = problem, layout, layout.results

    def _address(self, area: Area, part: int, offset: Index) -> Value:
        return self.scratch + area.offset(part) + offset * (area.kinds[part].bits // 8)

    def _places(self, extents: Sequence[Index], dim: int = 0) -> Iterator[Sequence[Index]]:
        is_last = dim == len(extents) - 1
        step = self.layout.lanes if is_last else self.layout.strip if dim == self.layout.axis else 1
        for at in self.b.loop(0, extents[dim], step):
            if step > 1:  # The last vector or strip moves back, so that it ends with the tile.
                at = self.b.minimum(at, self.b.maximum(extents[dim] - step, 0))
            for rest in [()] if is_last else self._places(extents, dim + 1):
                yield (at, *rest)

    def _load(self, base: Index, offset: Index) -> State:
        area, lanes, stride = self.layout.cells, self.layout.lanes, self.problem.inner[-1].stride

        def load(part: int, size: int) -> Value:
            address = self._address(area, part, base) + offset * size
            return memory.load(self.b, address, np.dtype(f"u{size}"), lanes, stride * size)

        return tuple(load(part, kind.bits // 8).bits_as(kind) for part, kind in enumerate(area.kinds))

    def fill(self, image: Value, pieces: Sequence[Piece], extents: Sequence[Index]) -> None:
        """The cells, a row at a time: vectors on the image, and single cells on its padding."""
        b, problem, last = self.b, self.problem, self.problem.inner[-1]
        *firsts, first = (
            piece.start * each.stride - each.before for piece, each in zip(pieces, problem.inner, strict=True)
        )
        low = b.minimum(b.maximum(-first, 0), extents[-1])
        high = b.maximum(b.minimum(last.size - first, extents[-1]), low)
        for place in b.nest(extents[:-1]):
            found = [
                tiles.element(b, problem, each, start + at)
                for each, start, at in zip(problem.inner, firsts, place, strict=False)
            ]
            elements, exists = [at for at, _ in found], every(inside for _, inside in found)
            row = image + dot(elements, (each.source for each in problem.inner))
            count = b.select(exists, high - low, 0)
            self._fill_run(row, [*elements, first + low], [*place, low], count)
            for at in b.loop(0, extents[-1] - count):
                cell = b.select(b.value(at) < low, at, at + count)
                own, inside = tiles.element(b, problem, last, first + cell)
                bits = load_or_pad(b, problem, row + own * last.source, every((exists, inside)))
                self._put([*place, cell], bits, every((exists, inside)), [*elements, own])

    def _fill_run(self, row: Value, elements: Sequence[Index], place: Sequence[Index], count: Index) -> None:
        b, last = self.b, self.problem.inner[-1]

        def move(at: Index, lanes: int, _: None) -> None:
            own = b.value(elements[-1] + at)
            bits = memory.load(b, row + own * last.source, self.problem.reduction.source, lanes, last.source)
            each = own + b.lane_numbers(b.index, lanes)
            self._put([*place[:-1], place[-1] + at], bits, True, [*elements[:-1], each])

        memory.cover(b, count, self.layout.lanes, move)

    def _put(self, place: Sequence[Index], bits: Value, inside: Condition, elements: Sequence[Index]) -> None:
        area = self.layout.cells
        state = self.states.of_tap(bits, inside, tiles.index_of(self.problem, elements))
        for part, value in enumerate(state):
            self.b.store(self._address(area, part, dot(place, area.pitches)), value)

    def finish(self, result: Value, extents: Sequence[Index], following: Value) -> None:
        """Strips go to the result itself, unless that is strided or too small for a vector.

        Meanwhile it prefetches the ``following`` tile, since filling one has no work to hide a wait behind.
        """
        b, area, inner, layout = self.b, self.results, self.problem.inner, self.layout
        dtype = self.problem.reduction.result
        fits = (b.value(extents[-1]) >= layout.lanes) & (extents[layout.axis] >= layout.strip)
        fits &= b.constant(dtype.isnative and memory.is_dense(inner[-1].result, dtype.itemsize), BOOL)
        first = b.pointer(b.select(fits, result, self._address(area, 0, 0)))
        pairs = zip(inner, area.pitches, strict=True)
        pitches = [b.select(fits, each.result, pitch * dtype.itemsize) for each, pitch in pairs]

        def store(place: Sequence[Index], bits: Value) -> None:
            if memory.is_dense(inner[-1].source, self.problem.reduction.source.itemsize):
                b.prefetch(following + dot(place, (each.stride * each.source for each in inner)))
            b.store(first + dot(place, [*pitches[:-1], dtype.itemsize]), bits.to(area.kinds[0]))

        for start in self._places(extents):
            for each in tiles.reduce_strip(self.states, self.problem, layout, start, self._load, _any_lane):
                store(*each)
        with b.when(fits ^ 1):
            for place in b.nest(extents[:-1]):
                self._write_row(result + dot(place, (each.result for each in inner)), place, extents[-1])

    def _write_row(self, row: Value, place: Sequence[Index], count: Index) -> None:
        b, area, step = self.b, self.results, self.problem.inner[-1].result

        def move(at: Index, lanes: int, _: None) -> None:
            bits = b.load(self._address(area, 0, dot([*place, at], area.pitches)), area.kinds[0], lanes)
            memory.store(b, row + at * step, self.problem.reduction.result, bits, step)

        memory.cover(b, count, b.lanes_of(area.kinds[0].bits // 8), move)
