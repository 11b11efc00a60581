"""Window reductions on a GPU. A block owns a tile, and neighbouring threads lie along its last axis."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder, elements_of, words_of
from patchfold.codegen.gpu.job import NARROW, GpuJob
from patchfold.codegen.values import I32, I64, U32, U64, Condition, Index, Value, dot, every, unravel
from patchfold.operators.reductions import direct, tiles
from patchfold.operators.reductions.problem import Problem
from patchfold.operators.reductions.states import States
from patchfold.operators.reductions.tiles import Area, Layout, Machine, Stage

_BLOCK, _NARROWEST = 256, 32
# Strips of an odd length start in different banks of shared memory. A row of 512 bytes is four full lines.
_STRIPS, _ROW_BYTES = (9, 8), 512
# So that five blocks share a multiprocessor of an H100.
_BUDGET = 44 * 2**10
# Loads of a thread that are in flight together.
_LOADS = 8


def machine(shared_bytes: int) -> Machine:
    return Machine(_NARROWEST, 0, _ROW_BYTES, (min(_BUDGET, shared_bytes),), _STRIPS)


def job(problem: Problem, layout: Layout | None) -> GpuJob:
    reduction, dimensions = problem.reduction, (*problem.outer, *problem.inner)
    buffers = Buffer("image", reduction.source.itemsize), Buffer("result", reduction.result.itemsize, True)
    own = problem.for_kernel(True)
    schedule = Tiled(own, buffers, layout) if layout else Direct(own, buffers)
    threads = _BLOCK * layout.tile_count(problem) if layout else problem.results
    largest = max(
        threads,
        sum(each.size * abs(each.source) for each in dimensions) // reduction.source.itemsize,
        sum(each.windows * abs(each.result) for each in dimensions) // reduction.result.itemsize,
        *(2 * (each.reach(each.windows) + each.size) for each in dimensions),
    )
    return GpuJob(schedule, threads, I32 if largest < NARROW else I64, _BLOCK)


def _words(bits: Value, itemsize: int) -> list[Value]:
    return words_of([bits.to(U64 if itemsize == 8 else U32)], itemsize)


def _load_or_pad(
    b: KernelBuilder, problem: Problem, image: Buffer, offset: Index, inside: Condition
) -> Value:
    padding = _words(
        b.constant(problem.reduction.pad_bits, U64 if image.itemsize == 8 else U32), image.itemsize
    )
    return elements_of(b.load(image, Address(offset), 1, inside, padding), image.itemsize, 1)[0]


class Direct(NamedTuple):
    problem: Problem
    buffers: tuple[Buffer, Buffer]

    def emit(self, b: KernelBuilder) -> None:
        problem, (image, result) = self
        with b.when(b.thread() < math.prod(each.windows for each in (*problem.outer, *problem.inner))):
            offset, bits = direct.reduce_one(
                States(b, problem.reduction, _NARROWEST),
                problem,
                b.thread(),
                lambda offset, inside: _load_or_pad(b, problem, image, offset, inside),
            )
            b.store(result, Address(offset), _words(bits, result.itemsize), True)


class Tiled(NamedTuple):
    problem: Problem
    buffers: tuple[Buffer, Buffer]
    layout: Layout

    def emit(self, b: KernelBuilder) -> None:
        (_, outer, inner), lengths = self.problem, self.layout.lengths
        counts = [
            (each.windows + (length - 1)) // length for each, length in zip(inner, lengths, strict=True)
        ]
        indices = unravel(b.block_number(), [*(each.size for each in outer), *counts])
        starts = [at * length for at, length in zip(indices[len(outer) :], lengths, strict=True)]
        tile = _Tile(b, self, starts, dot(indices, (each.result for each in outer)))
        tile.fill(dot(indices, (each.source for each in outer)))
        for number, area in enumerate(self.layout.areas[1:]):
            b.barrier()
            places = tile.places(area.extents, self.layout.stages[number])
            tile.run(number, places, functools.partial(tile.store, area))
        if not tile.is_coalesced:
            b.barrier()
            tile.copy_out()


class _Tile(tiles.Tile):
    """Every tile is computed whole. Cells beyond the image's last window repeat those before them."""

    def __init__(self, b: KernelBuilder, schedule: Tiled, starts: Sequence[Index], origin: Index) -> None:
        super().__init__(States(b, schedule.problem.reduction, _NARROWEST), schedule.problem, schedule.layout)
        self.b, self.starts, (self.image, self.result) = b, starts, schedule.buffers
        self.shared, self.lane = b.tile(Buffer("tile", 1), self.layout.size // 16), b.lane() & (_BLOCK - 1)
        last = self.layout.stages[-1]
        # Whether the last stage's threads have neighbouring results, which then need no shared memory.
        self.origin, self.is_coalesced = origin, last.strip == 1 or last.axis < len(starts) - 1
        self.firsts = [
            at * each.stride - each.before for at, each in zip(starts, self.problem.inner, strict=True)
        ]

    def _plane(self, area: Area, part: int) -> tuple[Buffer, int]:
        """And its first element."""
        size = area.kinds[part].bits // 8
        return self.shared._replace(itemsize=size), area.offset(part) // size

    def places(self, extents: Sequence[Any], stage: Stage) -> Iterator[Sequence[Index]]:
        """Loop over the first of each strip that falls to this thread."""
        steps = [stage.strip if dim == stage.axis else 1 for dim in range(len(extents))]
        counts = [-(-extent // step) for extent, step in zip(extents, steps, strict=True)]
        for number in self.b.loop(self.lane, math.prod(counts), _BLOCK):
            yield [at * step for at, step in zip(unravel(number, counts), steps, strict=True)]

    def load(self, area: Area, part: int, base: Index, offset: Index, stride: int) -> Value:
        buffer, first = self._plane(area, part)
        words = self.b.load(buffer, Address(base).moved(first).moved(1, offset))
        return elements_of(words, buffer.itemsize, 1)[0].bits_as(area.kinds[part])

    def store(self, area: Area, part: int, place: Sequence[Index], value: Value) -> None:
        buffer, first = self._plane(area, part)
        words = _words(value.bits_as(value.kind._replace(family="uint")), buffer.itemsize)
        if self.is_coalesced and area is self.layout.areas[-1]:
            self._write(place, words)
            return
        # Only a strip along the last axis can pass the end of its row.
        exists = self.b.value(place[-1]) < area.extents[-1]
        self.b.store(buffer, Address(dot(place, area.pitches)).moved(first), words, exists)

    def any_lane(self, condition: Value) -> Value:
        return condition

    def fill(self, image: Index) -> None:
        b, per_axis = self.b, zip(self.problem.inner, self.firsts, self.layout.areas[0].extents, strict=True)
        inside = b.value(
            every((b.value(first) >= 0) & (first + extent <= each.size) for each, first, extent in per_axis)
        )
        with b.when(inside):
            self._fill(image, True)
        with b.when(inside ^ 1):
            self._fill(image, False)

    def _fill(self, image: Index, is_inside: bool) -> None:
        """A thread's last cells may be the tile's last one again, so that no load needs a check."""
        b, area, problem = self.b, self.layout.areas[0], self.problem
        cells = math.prod(area.extents)
        rounds = -(-cells // _BLOCK)
        together = -(-rounds // -(-rounds // _LOADS))
        for first in b.loop(0, rounds, together, unroll=4 * is_inside):
            loaded = []
            for at in range(together):
                number = self.lane + (first + at) * _BLOCK
                is_there = (isinstance(first, int) and (first + at + 1) * _BLOCK <= cells) or number < cells
                place = unravel(b.select(is_there, number, cells - 1), area.extents)
                found = [self._element(dim, at, is_inside) for dim, at in enumerate(place)]
                elements, inside = [at for at, _ in found], every(each for _, each in found)
                offset = image + dot(elements, (each.source for each in problem.inner))
                loaded.append(
                    (number, is_there, _load_or_pad(b, problem, self.image, offset, inside), inside, elements)
                )
            for number, is_there, bits, inside, elements in loaded:
                for part, value in enumerate(
                    self.states.of_tap(bits, inside, tiles.index_of(problem, elements))
                ):
                    buffer, start = self._plane(area, part)
                    words = _words(value.bits_as(value.kind._replace(family="uint")), buffer.itemsize)
                    b.store(buffer, Address(number).moved(start), words, is_there)

    def _element(self, dim: int, place: Index, is_inside: bool) -> tuple[Index, Condition]:
        axis, cell = self.problem.inner[dim], self.firsts[dim] + place
        if is_inside:
            return cell, True
        last = axis.reach(axis.windows) - axis.before - 1
        return tiles.element(self.b, self.problem, axis, self.b.minimum(cell, last))

    def _write(self, place: Sequence[Index], words: Sequence[Value]) -> None:
        inner, windows = (
            self.problem.inner,
            [start + at for start, at in zip(self.starts, place, strict=True)],
        )
        exists = every(self.b.value(at) < each.windows for at, each in zip(windows, inner, strict=True))
        self.b.store(
            self.result, Address(self.origin + dot(windows, (each.result for each in inner))), words, exists
        )

    def copy_out(self) -> None:
        b, area = self.b, self.layout.areas[-1]
        count, (buffer, start) = math.prod(area.extents), self._plane(area, 0)
        for first in b.loop(0, count, _BLOCK, unroll=4 * _LOADS):
            with b.when(count % _BLOCK == 0 or self.lane + first < count):
                words = b.load(buffer, Address(self.lane).moved(start).moved(1, first))
                self._write(unravel(self.lane + first, area.extents), words)
