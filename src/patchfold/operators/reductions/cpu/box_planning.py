"""Choose the tiles of a box, and lay out the scratch of one."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import floor_power_of_two
from patchfold.operators.reductions.cpu import spans
from patchfold.operators.reductions.cpu.elementwise import NARROWEST
from patchfold.operators.reductions.cpu.levels import Level, levels_of, stored
from patchfold.operators.reductions.problem import Dimension, Problem
from patchfold.operators.reductions.states import kinds_of

# Up to so many taps, reading them all costs no more than prefixes and suffixes do.
_MOST_DIRECT_TAPS = 5
# The half dozen rows that are in use together then stay in the L1 cache. That is worth so much halo.
_ROW_BYTES, _ROW_HALO = 5 * 2**10, 0.125
# If each element has a line to itself, the next rows use the rest of it. So many lines wait in the L1 cache.
_SCATTERED_ROW = 256
# Rows too short for a whole vector get narrower ones, down to so many lanes. Each width is another kernel.
_FEWEST_LANES = 8
# A load that spans two recent stores waits for both. So short rows take each step in groups, of up to so many
# rows and bytes.
_GROUP_ROWS, _GROUP_BYTES = 8, 2**11
# Bytes of scratch, and the share of halo worth paying to stay within them: in the L2 cache, and then in what
# a thread keeps between calls.
_BUDGETS = ((2**19, 0.5), (2**22, 1))
# Halo along a row goes through every step, and short rows are slow to read. So it counts so many times.
_ROW_HALO_COST = 4
# A tile along the first axis. Any more would leave threads idle, and any less is mostly starting up.
_BAND_BYTES, _BAND_HALO = 2**17, 0.35


class Sweep(NamedTuple):
    """Of an axis other than the last. Numbers are bytes into scratch, and each place holds a slab."""

    by_blocks: bool
    padding: int
    prefix: int
    ring: int  # a slab for each tap
    result: int  # The last sweep has none, since its results are rows.


class RowGroup(NamedTuple):
    """Rows that are finished together. Each has its cells, and the levels that are stored."""

    height: int
    pitch: int
    start: int  # of the elements that the first one holds
    levels: tuple[int, ...]  # counted from there


class BoxLayout(NamedTuple):
    lengths: tuple[int, ...]  # windows of a tile
    sweeps: tuple[Sweep, ...]
    levels: tuple[Level, ...]
    rows: RowGroup
    lanes: int  # for reading, padding and writing a row
    plane: int  # Each part of a state has scratch of its own, of so many bytes.

    def tile_count(self, problem: Problem) -> int:
        counts = (-(-each.windows // own) for each, own in zip(problem.inner, self.lengths, strict=True))
        return int(math.prod((*counts, *(each.size for each in problem.outer))))

    def size(self, problem: Problem) -> int:
        return self.plane * len(kinds_of(problem.reduction, NARROWEST))


def plan(problem: Problem) -> BoxLayout:
    """It does not depend on the number of threads, and so neither does the order of a sum."""
    inner, lengths = problem.inner, [each.windows for each in problem.inner]
    row = _SCATTERED_ROW if abs(inner[-1].source) >= LINE // 2 else _ROW_BYTES // _itemsize(problem)
    lengths[-1] = _cut(inner[-1], row // inner[-1].stride, _ROW_HALO)
    for budget, halo in _BUDGETS:
        while _layout(problem, lengths).size(problem) > budget:
            if not (cuts := _halvings(problem, lengths, halo)):
                break
            _, dim, lengths[dim] = min(cuts)
    slab = _itemsize(problem) * math.prod(map(spans.most_held, inner[1:], lengths[1:]))
    lengths[0] = _cut(inner[0], _BAND_BYTES // slab // inner[0].stride, _BAND_HALO)
    return _layout(problem, lengths)


def fits(problem: Problem, layout: BoxLayout) -> bool:
    return layout.size(problem) <= _BUDGETS[-1][0]


def _itemsize(problem: Problem) -> int:
    return kinds_of(problem.reduction, NARROWEST)[0].bits // 8


def _halo(axis: Dimension, length: int) -> float:
    """The cells that a tile shares with the next, for each of its own."""
    return float(max(0, axis.reach(length) / (length * axis.stride) - 1))


def _evenly(axis: Dimension, count: int) -> int:
    """The length of so many tiles, in whole records."""
    return int(-(-axis.windows // (count * axis.record)) * axis.record)


def _cut(axis: Dimension, wanted: int, halo: float) -> int:
    """A length near the wanted one, or more if the halo asks for it."""
    least = math.ceil(_halo(axis, 1) / halo)
    return _evenly(axis, max(1, min(-(-axis.windows // max(wanted, 1)), axis.windows // max(least, 1))))


def _halvings(problem: Problem, lengths: Sequence[int], halo: float) -> list[tuple[float, int, int]]:
    """The cost, axis and length of each way to shrink the slabs. Rows keep a few lines."""
    found = []
    for dim, axis in list(enumerate(problem.inner))[1:]:
        half = _evenly(axis, 2 * -(-axis.windows // lengths[dim]))
        least = 4 * LINE // _itemsize(problem) if dim == len(lengths) - 1 else 1
        cost = _halo(axis, half) * (_ROW_HALO_COST if dim == len(lengths) - 1 else 1)
        if least <= half < lengths[dim] and cost <= halo:
            found.append((cost, dim, half))
    return found


def _goes_by_blocks(problem: Problem, dim: int) -> bool:
    """Taps that are gathered from the image lane by lane should be read only once."""
    axis, is_dense = problem.inner[dim], problem.inner[-1].source == problem.reduction.source.itemsize
    is_gathered = dim == 0 and not is_dense and axis.kernel > axis.stride
    return axis.kernel > _MOST_DIRECT_TAPS or is_gathered


class _Scratch:
    """Hands out whole lines."""

    def __init__(self) -> None:
        self.size = 0

    def take(self, size: int) -> int:
        start, self.size = self.size, self.size + _in_lines(size)
        return RuntimeArg(start)


def _in_lines(size: int) -> int:
    return -(-size // LINE) * LINE


def _layout(problem: Problem, lengths: Sequence[int]) -> BoxLayout:
    (*firsts, last), itemsize, scratch = problem.inner, _itemsize(problem), _Scratch()
    held, sweeps = list(map(spans.most_held, problem.inner, lengths)), []
    for dim, axis in enumerate(firsts):
        slab = (math.prod(held[dim + 1 : -1]) * _in_lines(held[-1] * itemsize)) | LINE
        by_blocks, is_padded = _goes_by_blocks(problem, dim), dim > 0 and not problem.reduction.repeats
        counts = is_padded, by_blocks, by_blocks * axis.kernel, dim < len(firsts) - 1
        sweeps.append(Sweep(by_blocks, *(scratch.take(slab * count) for count in counts)))
    lanes = target.current().vector_bytes // itemsize
    levels = levels_of(last.kernel, last.step, lanes, problem.reduction.name in ("min", "max"))
    rows = _rows(scratch, last, lengths[-1], itemsize, len(stored(levels)))
    lanes = min(lanes, max(floor_power_of_two(min(last.size, last.windows)), _FEWEST_LANES))
    own = tuple(map(RuntimeArg, lengths))
    return BoxLayout(own, tuple(sweeps), levels, rows, lanes, RuntimeArg(scratch.size))


def _rows(scratch: _Scratch, axis: Dimension, length: int, itemsize: int, levels: int) -> RowGroup:
    """Padding is copied, and levels are computed, in vectors that may pass either end."""
    slack, reach = 2 * LINE + 2 * itemsize * axis.record, itemsize * axis.reach(length)
    before, after = (itemsize * each for each in spans.padding_of(axis))
    row, count = _Scratch(), min(max(_GROUP_BYTES // reach, 1), _GROUP_ROWS)
    row.take(before + slack)
    cells = row.take(max(itemsize * spans.most_held(axis, length) + after, reach) + slack)
    places = tuple(RuntimeArg(row.take(reach + slack) - cells) for _ in range(levels))
    pitch = row.size | LINE
    start = scratch.take(count * pitch) + cells
    return RowGroup(RuntimeArg(count), RuntimeArg(pitch), RuntimeArg(start), places)
