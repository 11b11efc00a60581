"""A kernel that reduces whole windows from a tile in a core's scratch or a block's shared memory.

    image -> states of the padded tile -> bits of each window -> result

Only the first and the last step know of borders, strides and types.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from patchfold.codegen import axes
from patchfold.codegen.values import Builder, Condition, Index, Kind, Value, ceil_power_of_two, dot
from patchfold.operators.reductions.problem import Dimension, Problem
from patchfold.operators.reductions.states import State, States, kinds_of
from patchfold.operators.reductions.windows import MOST_SORTED_TAPS, Windows


class Machine(NamedTuple):
    """What tiles have to fit."""

    narrowest: int  # bits of a number
    vector_bytes: int  # 0 on a GPU, where neighbouring threads take the place of lanes
    row_bytes: int  # that a tile should have
    budgets: tuple[int, ...]  # bytes of scratch; the later ones only if the halo would be most of a tile
    strips: tuple[tuple[int, int], ...]  # for up to so many taps, the windows that share a network


class Area(NamedTuple):
    """What one step stores. It has a plane for each kind."""

    extents: tuple[int, ...]
    pitches: tuple[int, ...]
    kinds: tuple[Kind, ...]
    plane: int  # elements, with room for what vectors read beyond them
    start: int = 0  # bytes

    def offset(self, part: int) -> int:
        return self.start + self.plane * sum(kind.bits for kind in self.kinds[:part]) // 8

    @property
    def end(self) -> int:
        return self.offset(len(self.kinds))


class Layout(NamedTuple):
    lengths: tuple[int, ...]  # windows of a tile
    axis: int  # along which a strip of windows shares a network
    strip: int
    cells: Area
    results: Area | None  # Threads need none, since they can write any element of the result.
    lanes: int
    size: int  # bytes


def tile_count(problem: Problem, lengths: Sequence[int]) -> int:
    counts = (-(-each.windows // length) for each, length in zip(problem.inner, lengths, strict=True))
    return int(math.prod((*counts, *(each.size for each in problem.outer))))


def cell_extents(inner: Sequence[Dimension], lengths: Sequence[Any]) -> list[Any]:
    """Of a tile of so many windows, with its halo."""
    return [each.reach(length) for each, length in zip(inner, lengths, strict=True)]


def own_cells(inner: Sequence[Dimension], lengths: Sequence[int]) -> int:
    """Of such a tile, without its halo."""
    return math.prod(length * each.stride for length, each in zip(lengths, inner, strict=True))


def result_kind(problem: Problem, narrowest: int) -> Kind:
    """In which a tile keeps the bits of its results."""
    return Kind("uint", max(narrowest, 8 * problem.reduction.result.itemsize))


def sorts(problem: Problem) -> bool:
    return problem.reduction.name in ("median", "rank") and problem.reduction.tap_count <= MOST_SORTED_TAPS


def _strip(problem: Problem, machine: Machine) -> tuple[int, int]:
    """Its axis and its length. There, each window's taps must be its neighbour's, moved by one."""
    sliding = [
        axis
        for axis, each in enumerate(problem.inner[:-1])
        if each.kernel > 1 and each.stride == each.step == 1
    ]
    if not sliding or not sorts(problem):
        return 0, 1
    return sliding[-1], next(strip for taps, strip in machine.strips if problem.reduction.tap_count <= taps)


def area_of(extents: Sequence[int], kinds: tuple[Kind, ...], lanes: int = 1, beyond: int = 0) -> Area:
    # An odd number of vectors keeps the rows of a strip in different sets of the cache.
    row = (-(-extents[-1] // lanes) | 1) * lanes if lanes > 1 else extents[-1]
    pitches = [math.prod((*extents[dim + 1 : -1], row)) for dim in range(len(extents) - 1)] + [1]
    plane = math.prod(extents[:-1]) * row + beyond
    return Area(tuple(extents), tuple(pitches), kinds, -(-plane // 64) * 64)


def _layout(problem: Problem, machine: Machine, lengths: Sequence[int]) -> Layout:
    kinds, inner = kinds_of(problem.reduction, machine.narrowest), problem.inner
    extents = cell_extents(inner, lengths)
    if not machine.vector_bytes:
        cells = area_of(extents, kinds)
        return Layout(tuple(lengths), *_strip(problem, machine), cells, None, 1, cells.end)
    bits = result_kind(problem, machine.narrowest)
    lanes = 8 * machine.vector_bytes // kinds[0].bits
    cells = area_of(extents, kinds, lanes, lanes * inner[-1].stride + 1)
    results = area_of(lengths, (bits,), lanes, lanes * inner[-1].stride + 1)._replace(start=cells.end)
    return Layout(tuple(lengths), *_strip(problem, machine), cells, results, lanes, results.end)


def plan(problem: Problem, machine: Machine) -> Layout | None:
    """None if not even the smallest tile fits. Images of different sizes mostly get the same one."""
    inner, (along, strip) = problem.inner, _strip(problem, machine)
    lengths, last = [strip if axis == along else 1 for axis in range(len(inner))], len(inner) - 1
    row = 8 * machine.row_bytes // kinds_of(problem.reduction, machine.narrowest)[0].bits

    def need(axis: int) -> float:
        """The share of halo; but a row of a useful length comes first."""
        halo = 1 - lengths[axis] * inner[axis].stride / inner[axis].reach(lengths[axis])
        return max(halo, 0) + (axis == last) * (
            1 if lengths[axis] < row // 8 else 0.2 * (lengths[axis] < row)
        )

    best = None
    for budget in machine.budgets:
        while (layout := _layout(problem, machine, lengths)).size <= budget:
            best = layout
            short = [
                axis
                for axis, each in enumerate(inner)
                if lengths[axis] < max(ceil_power_of_two(each.windows), 64 * (axis == last))
            ]
            if not short:
                return best
            lengths[max(reversed(short), key=need)] *= 2
        if best and 2 * own_cells(inner, best.lengths) > math.prod(best.cells.extents):
            break
    return best


def element(b: Builder, problem: Problem, axis: Dimension, cell: Index) -> tuple[Index, Condition]:
    """Under a cell that counts from the image's first element, and whether there is one."""
    if not problem.reduction.repeats:
        return cell, b.within(cell, axis.size)
    position, channel = b.floor_divmod(b.value(cell), axis.record) if axis.record > 1 else (b.value(cell), 0)
    source = axes.source(b, position, axis.size // axis.record, problem.reduction.pad_mode, axis.near)
    return source * axis.record + channel, True


def reduce_strip(
    states: States,
    problem: Problem,
    layout: Layout,
    place: Sequence[Index],
    load: Callable[[Index, Index], State],
    any_lane: Callable[[Value], Value],
) -> list[tuple[list[Index], Value]]:
    """The place and the bits of each window. ``load`` takes the first window's offset, and a tap's."""
    inner, pitches = problem.inner, layout.cells.pitches

    def read(taps: Sequence[Index]) -> State:
        first = dot((at * each.stride for at, each in zip(place, inner, strict=True)), pitches)
        return load(first, dot((tap * each.step for tap, each in zip(taps, inner, strict=False)), pitches))

    strip = Windows(states, inner, any_lane).strip(read, layout.axis, layout.strip, sorts(problem))
    return [(moved(place, layout.axis, at), bits) for at, bits in enumerate(strip)]


def moved(place: Sequence[Index], axis: int, by: Index) -> list[Index]:
    return [at + by if dim == axis else at for dim, at in enumerate(place)]


def index_of(problem: Problem, elements: Sequence[Index]) -> Index:
    """In a contiguous plane, if the kernel locates."""
    positions = (at // each.record for at, each in zip(elements, problem.inner, strict=True))
    return dot(positions, (each.position for each in problem.inner)) if problem.reduction.locates else 0
