"""A kernel that works on tiles in a core's scratch or a block's shared memory, and the choice of its tile.

    image -> states of the padded tile -> stage -> .. -> stage -> bits -> result

Only the first and the last step know of borders, strides and types. On a GPU, a box is reduced by a stage or
two for each axis. Anything else takes one stage.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from patchfold.codegen import axes
from patchfold.codegen.values import Builder, Condition, Index, Kind, Value, ceil_power_of_two, dot
from patchfold.operators.reductions.problem import Dimension, Problem
from patchfold.operators.reductions.states import State, States, kinds_of
from patchfold.operators.reductions.windows import MOST_SORTED_TAPS, Windows, along

# Takes a part of a state, for a place in the tile.
Store: TypeAlias = Callable[[int, Sequence[Index], Value], None]

# From so many taps, two stages of about their root each beat one.
_GROUPED_FROM = 9
# Windows that share a network. Up to 7×7, four of them still fit the registers fairly well.
_SORTED_STRIP, _MOST_TAPS_IN_STRIPS = 4, 81


class Machine(NamedTuple):
    """What tiles have to fit."""

    narrowest: int  # bits of a number
    vector_bytes: int  # 0 on a GPU, where neighbouring threads take the place of lanes
    row_bytes: int  # that a tile should have
    budgets: tuple[int, ...]  # bytes of scratch; the later ones only if the halo would be most of a tile
    strips: tuple[int, int] = (1, 1)  # of a box: along the last axis, and along the others


class Stage(NamedTuple):
    """Combines taps along ``axis``, or with none of them, reduces whole windows in strips along it."""

    axis: int
    strip: int = 1
    taps: int = 0
    step: int = 1  # between taps
    stride: int = 1
    singles: int = 0  # further taps after those, from before the previous stage


class Area(NamedTuple):
    """What one step stores. It has a plane for each kind."""

    extents: tuple[int, ...]
    pitches: tuple[int, ...]
    kinds: tuple[Kind, ...]
    plane: int  # elements, with room for what vectors and strips read beyond them
    start: int = 0  # bytes

    def offset(self, part: int) -> int:
        return self.start + self.plane * sum(kind.bits for kind in self.kinds[:part]) // 8


class Layout(NamedTuple):
    lengths: tuple[int, ...]  # windows of a tile
    stages: tuple[Stage, ...]
    areas: tuple[Area, ...]  # before each stage, and after the last
    lanes: int
    size: int  # bytes

    def tile_count(self, problem: Problem) -> int:
        counts = (
            -(-each.windows // length) for each, length in zip(problem.inner, self.lengths, strict=True)
        )
        return int(math.prod((*counts, *(each.size for each in problem.outer))))

    def efficiency(self, inner: Sequence[Dimension]) -> float:
        """The share of its cells that a tile would read anyway."""
        own = (length * each.stride for length, each in zip(self.lengths, inner, strict=True))
        return math.prod(own) / math.prod(self.areas[0].extents)


def sorts(problem: Problem) -> bool:
    return problem.reduction.name in ("median", "rank") and problem.reduction.tap_count <= MOST_SORTED_TAPS


def _slides(axis: Dimension) -> bool:
    """Whether each window's taps are its neighbour's, moved by one."""
    return axis.kernel > 1 and axis.stride == axis.step == 1


def _stages(problem: Problem, machine: Machine) -> Iterator[Stage]:
    last = len(problem.inner) - 1
    active = [axis for axis, each in enumerate(problem.inner) if each.kernel > 1 or each.stride > 1]
    if not problem.reduction.is_separable or not active:
        sliding = [axis for axis in active if axis < last and _slides(problem.inner[axis]) and sorts(problem)]
        strip = _SORTED_STRIP if problem.reduction.tap_count <= _MOST_TAPS_IN_STRIPS else _SORTED_STRIP // 2
        yield Stage(sliding[-1], strip) if sliding else Stage(0)
        return
    for axis in active:
        kernel, stride, step = (
            problem.inner[axis].kernel,
            problem.inner[axis].stride,
            problem.inner[axis].step,
        )
        if _slides(problem.inner[axis]):
            yield Stage(axis, machine.strips[axis < last], kernel)
        elif kernel < _GROUPED_FROM * stride:
            yield Stage(axis, 1, kernel, step, stride)
        else:
            group = min(range(2, 2 * math.isqrt(kernel)), key=lambda size: size + sum(divmod(kernel, size)))
            yield Stage(axis, 1, group, step)
            yield Stage(axis, 1, kernel // group, group * step, stride, kernel % group)


def extents_of(
    inner: Sequence[Dimension], stages: Sequence[Stage], lengths: Sequence[Any]
) -> list[list[Any]]:
    """Of each area, for a tile of so many windows."""
    extents = [[each.reach(length) for each, length in zip(inner, lengths, strict=True)]]
    for number, stage in enumerate(stages, 1):
        own, is_whole = list(extents[-1]), number == len(stages) or stages[number].axis != stage.axis
        own[stage.axis] = lengths[stage.axis] if is_whole else own[stage.axis] - (stage.taps - 1) * stage.step
        extents.append(own if stage.taps else list(lengths))
    return extents


def _layout(problem: Problem, machine: Machine, stages: tuple[Stage, ...], lengths: Sequence[int]) -> Layout:
    kinds = kinds_of(problem.reduction, machine.narrowest)
    bits = (Kind("uint", max(machine.narrowest, 8 * problem.reduction.result.itemsize)),)
    lanes, areas = max(1, 8 * machine.vector_bytes // kinds[0].bits), []
    for number, extents in enumerate(extents_of(problem.inner, stages, lengths)):
        # An odd number of vectors keeps the rows of a strip in different sets of the cache.
        row = (-(-extents[-1] // lanes) | 1) * lanes if lanes > 1 else extents[-1]
        pitches = [math.prod((*extents[dim + 1 : -1], row)) for dim in range(len(extents) - 1)] + [1]
        plane = math.prod(extents[:-1]) * row + lanes * problem.inner[-1].stride + machine.strips[0]
        own = kinds if number < len(stages) else bits
        areas.append(Area(tuple(extents), tuple(pitches), own, -(-plane // 64) * 64))
    # An area is free again once the stages that read it are done.
    turns = 3 if any(stage.singles for stage in stages) else 2
    sizes = [
        max((area.offset(len(area.kinds)) for area in areas[at::turns]), default=0) for at in range(turns)
    ]
    placed = (area._replace(start=sum(sizes[: number % turns])) for number, area in enumerate(areas))
    return Layout(tuple(lengths), stages, tuple(placed), lanes, sum(sizes))


def plan(problem: Problem, machine: Machine) -> Layout | None:
    """None if not even the smallest tile fits. Images of different sizes mostly get the same one."""
    stages, inner = tuple(_stages(problem, machine)), problem.inner
    lengths, last = [1] * len(inner), len(inner) - 1
    for stage in stages:
        lengths[stage.axis] = stage.strip if stage.axis < last else 1
    row = 8 * machine.row_bytes // kinds_of(problem.reduction, machine.narrowest)[0].bits

    def need(axis: int) -> float:
        """The share of halo; but a row of a useful length comes first."""
        halo = 1 - lengths[axis] * inner[axis].stride / inner[axis].reach(lengths[axis])
        return max(halo, 0) + (axis == last) * (
            1 if lengths[axis] < row // 8 else 0.2 * (lengths[axis] < row)
        )

    best = None
    for budget in machine.budgets:
        while (layout := _layout(problem, machine, stages, lengths)).size <= budget:
            best = layout
            short = [
                axis
                for axis, each in enumerate(inner)
                if lengths[axis] < max(ceil_power_of_two(each.windows), 64 * (axis == last))
            ]
            if not short:
                return best
            lengths[max(reversed(short), key=need)] *= 2
        if best and best.efficiency(inner) > 0.5:
            break
    return best


def element(b: Builder, problem: Problem, axis: Dimension, cell: Index) -> tuple[Index, Condition]:
    """Under a cell that counts from the image's first element, and whether there is one."""
    if not problem.reduction.repeats:
        return cell, b.within(cell, axis.size)
    position, channel = b.floor_divmod(b.value(cell), axis.record) if axis.record > 1 else (b.value(cell), 0)
    source = axes.source(b, position, axis.size // axis.record, problem.reduction.pad_mode, axis.near)
    return source * axis.record + channel, True


class Tile(ABC):
    """The stages of one tile. A target says how places are shared out, and how scratch is reached."""

    def __init__(self, states: States, problem: Problem, layout: Layout) -> None:
        self.states, self.problem, self.layout = states, problem, layout

    @abstractmethod
    def load(self, area: Area, part: int, base: Index, offset: Index, stride: int) -> Value: ...

    @abstractmethod
    def any_lane(self, condition: Value) -> Value: ...

    def run(self, number: int, places: Iterator[Sequence[Index]], store: Store) -> None:
        """One stage. ``places`` loops over the first of each strip."""
        stage, area = self.layout.stages[number], self.layout.areas[number + 1]
        for place in places:
            strip = self._along(number, place) if stage.taps else self._whole(stage, place)
            for at, state in enumerate(strip):
                for part, value in enumerate(state):
                    moved = [*place[: stage.axis], place[stage.axis] + at, *place[stage.axis + 1 :]]
                    store(part, moved, value.to(area.kinds[part]))

    def _read(
        self, area: Area, place: Sequence[Index], strides: Sequence[int], cells: Sequence[Index]
    ) -> State:
        base = dot((at * stride for at, stride in zip(place, strides, strict=True)), area.pitches)
        return tuple(
            self.load(area, part, base, dot(cells, area.pitches), strides[-1])
            for part in range(len(area.kinds))
        )

    def _along(self, number: int, place: Sequence[Index]) -> list[State]:
        stage, areas = self.layout.stages[number], self.layout.areas
        strides = [stage.stride if axis == stage.axis else 1 for axis in range(len(place))]

        def read(area: Area, cell: Index) -> State:
            return self._read(area, place, strides, [*[0] * stage.axis, cell])

        results = along(
            self.states, lambda tap: read(areas[number], tap * stage.step), stage.taps, stage.strip
        )
        for at in range(stage.singles):
            cell = stage.taps * stage.step + at * self.problem.inner[stage.axis].step
            results = [self.states.combined(results[0], read(areas[number - 1], cell))]
        return results if number + 2 < len(areas) else [(self.states.finished(each),) for each in results]

    def _whole(self, stage: Stage, place: Sequence[Index]) -> list[State]:
        inner = self.problem.inner

        def read(taps: Sequence[Index]) -> State:
            cells = [tap * each.step for tap, each in zip(taps, inner, strict=False)]
            return self._read(self.layout.areas[0], place, [each.stride for each in inner], cells)

        windows = Windows(self.states, inner, self.any_lane)
        return [(bits,) for bits in windows.strip(read, stage.axis, stage.strip, sorts(self.problem))]


def index_of(problem: Problem, elements: Sequence[Index]) -> Index:
    """In a contiguous plane, if the kernel locates."""
    positions = (at // each.record for at, each in zip(elements, problem.inner, strict=True))
    return dot(positions, (each.position for each in problem.inner)) if problem.reduction.locates else 0
