"""Search for a faster thread mapping than the rules', by a cost model. Nothing is compiled or timed."""

import functools
import math
from typing import Any, NamedTuple, TypeAlias, cast

from patchfold.codegen.gpu.mapping import ThreadMapping
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import I64, floor_power_of_two
from patchfold.core.decisions import turn_down
from patchfold.operators.columns import loops
from patchfold.operators.columns.gpu import traffic, tuning
from patchfold.operators.columns.gpu.thread_mapping import (
    Dimension,
    even_part,
    load_width,
    looped_axes,
    map_threads,
)
from patchfold.operators.columns.gpu.tuning import BLOCK, LINE, MOST_BYTES, Choices, Exchange, cols_step
from patchfold.operators.columns.problem import Problem

# The model is rough, so the rules' choice stands unless another promises to be this much faster.
_RULES_BIAS = 0.97
# No search is made if the rules come within this factor of the time that memory takes.
_FAIR_FOLD, _FAIR_UNFOLD = 1.05, 1.02
# Beyond these a thread runs out of registers, and its code takes long to compile.
_MOST_COPIES, _MOST_SUMS, _MOST_LOADS = 32, 32, 64
# Words for each thread: under 24 kB a block, which every device has and which leaves room for the L1 cache.
_MOST_EXCHANGED = 16
# The waves of threads that a launch loses while it ramps up and drains. An im2col that waits for memory
# loses more, and so gains a few percent from threads that each do less.
_IDLE_WAVES, _IDLE_UNFOLD_WAVES = 0.25, 0.5
# An im2col to "columns" that fits the L2 cache has this share of the memory's costs, so that the others
# count for more. In "rows" that would turn down tiles that are a quarter faster.
_CACHED_SHARE = 0.8
_CYCLES_PER_BYTE = 0.076  # of a copy
# Cycles of one multiprocessor for each count of `traffic`, by hardware unit: roughly memory, arithmetic, and
# the L1 cache. They are fitted to kernel times on an H100, and benchmarks/gpu_costs.py refits them.
_CYCLES = (
    {
        "least_bytes": 0.034,
        "dram_bytes": 0.024,
        "l2_lines": 0.52,
        "written_lines": 3.0,
        "end_stores": 4.3,
        "guarded_loads": 0.53,
        "exchanged_words": 1.9,
        "held_sums": 0.68,
        "looped_values": 0.38,
    },
    {"index_steps": 0.5, "weight_loads": 4.8, "stalls": 12.0},
    {
        "least_bytes": 0.037,
        "evicted_sectors": 0.25,
        "end_lines": 1.6,
        "l1_lines": 0.24,
        "iterations": 4.8,
        "held_loads": 0.76,
    },
)

_Change: TypeAlias = dict[str, Any]  # to some fields of the choices


class Found(NamedTuple):
    choices: Choices
    cycles: float


def improved(problem: Problem, dimensions: list[Dimension], ruled: Choices, exchanges: bool) -> Found | None:
    """Coordinate descent from two starts. None if the rules leave too little to gain."""
    if not dimensions:
        turn_down(f"Tiled or {tuning.SEARCHED}", "the result is a single element")
        return None
    search = Search(problem, dimensions, exchanges)
    ruled_cycles = search.cycles(ruled)
    if ruled_cycles < search.fair_cycles():
        turn_down(f"Tiled or {tuning.SEARCHED}", "the rules are predicted to come near the speed of memory")
        return None
    kinds, plain = search.changes(), ruled._replace(width=1, repeat=1, repeated=None, fastest=())
    found = []
    for choices, order in ((ruled, kinds), (plain, kinds[::-1])):
        for kind in (*order, *order):
            choices = min((search.completed(choices._replace(**change)) for change in kind), key=search.cost)
        found.append(choices)
    best = min(found, key=search.cost)
    if search.cost(best) >= ruled_cycles * _RULES_BIAS:
        turn_down(tuning.SEARCHED, "the cost model finds none that is clearly faster than the rules' mapping")
        best = ruled
    return Found(best, search.cycles(best))


def idle_waves(folds: bool) -> float:
    return _IDLE_WAVES if folds else _IDLE_UNFOLD_WAVES


class Search:
    """The candidate mappings of one problem. `cost` is infinite for those that are ruled out."""

    def __init__(self, problem: Problem, dimensions: list[Dimension], exchanges: bool) -> None:
        self.problem, self.dimensions, self.exchanges = problem, dimensions, exchanges
        self.folds = problem.folds
        self.result = problem.image if self.folds else problem.cols
        self.moved = problem.image_bytes + problem.cols_bytes
        is_cached = dimensions[-1].loop.role == "window" and self.moved <= tuning.L2_BYTES
        self.share = _CACHED_SHARE if is_cached else 1.0
        self.idle_waves = _IDLE_WAVES if is_cached else idle_waves(self.folds)
        self.units = {name: each * self.share for name, each in _CYCLES[0].items()}, *_CYCLES[1:]
        self.mapping = functools.cache(lambda choices: map_threads(dimensions, self.result, choices, I64))
        self.cost = functools.cache(lambda choices: self.cycles(choices) if self._fits(choices) else math.inf)

    def cycles(self, choices: Choices) -> float:
        counts = traffic.count(self.problem, self.mapping(choices), choices)
        return traffic.cycles(self.units, counts) * (1 + self.idle_waves / counts["waves"])

    def fair_cycles(self) -> float:
        return (_FAIR_FOLD if self.folds else _FAIR_UNFOLD) * self.share * self.moved * _CYCLES_PER_BYTE

    def completed(self, choices: Choices) -> Choices:
        """With repeats that come out even, and as many taps unrolled as suit a thread's results."""
        across = choices.exchange.lanes if choices.exchange else 1
        # The threads of an im2col are so short that starting their blocks counts.
        block = across * floor_power_of_two(BLOCK // across) if self.folds or choices.exchange else 2 * BLOCK
        choices = choices._replace(unrolled=0, block=block)
        mapping = self.mapping(choices)
        if mapping.repeated and mapping.repeated.loop.role != "element":
            size = loops.count_of(self.problem, mapping.repeated.loop)
            step = abs(cast("int", mapping.repeated.scale))
            repeat = min(even_part(-(-size // step), choices.repeat), size // step)
            choices = choices._replace(repeat=max(1, repeat))
            mapping = self.mapping(choices)
        loaded = _MOST_LOADS * load_width(self.problem, mapping) if self.folds else 0
        return choices._replace(unrolled=loaded // (mapping.width * mapping.repeat))

    def _fits(self, choices: Choices) -> bool:
        mapping, spans = self.mapping(choices), self.problem.spans
        if mapping.exchanges and mapping.exchanged_words(self.result.dtype.itemsize) > _MOST_EXCHANGED:
            return False
        if not (self.folds and spans):
            return mapping.width * mapping.repeat <= _MOST_COPIES
        # A loop over a row's taps has few loads in flight, and loops for each place run one after the other.
        row_looped = choices.unrolled < spans[-1].axis.most_taps <= _MOST_LOADS
        serial = mapping.positions(looped_axes(self.problem, choices)) > 1
        spoilt = choices.rotates and self._spoils_rotation(mapping)
        return mapping.width * mapping.repeat <= _MOST_SUMS and not (row_looped or serial or spoilt)

    def _spoils_rotation(self, mapping: ThreadMapping) -> bool:
        """Rotating pays if one load uses whole sectors, and not if a thread comes back for the rest."""
        if mapping.width > 1 and self.dimensions[-1].loop.role == "element":
            return True
        loop = mapping.repeated and mapping.repeated.loop
        return loop is not None and loop.role == "plane" and cols_step(self.problem, loop) < LINE

    def changes(self) -> list[list[_Change]]:
        """The alternatives of each kind."""
        *outer, inner = self.dimensions
        dense, most = sorted(outer, key=self._step), MOST_BYTES // self.result.dtype.itemsize
        widths: list[_Change] = [
            {"width": width, "shifts": shifts}
            for width in (1, 2, 4, 8)
            for shifts in (False, True)[: 1 + (width > 1)]
            if width <= most
        ]
        planes = [each for each in self.dimensions if each.loop.role == "plane"]
        repeats: list[_Change] = [
            {"repeat": even_part(each.size, repeat), "repeated": each.loop}
            for each in dict.fromkeys([*planes, *([*dense[:1], *outer[-1:]] if self.folds else dense[:2])])
            for repeat in (2, 4, 8, 16)
        ]
        repeats += [{"repeat": each, "repeated": loop} for loop, each in self._periods()]
        patches: list[_Change] = [
            {"fastest": ((inner.loop, lanes), (each.loop, even_part(each.size, across))), "exchange": None}
            for each in dense[:1]
            for lanes, across in ((32, 8), (8, 4), (8, 16), (2, 16))
            if inner.size > lanes
        ]
        patches += [{"fastest": (), "exchange": each} for each in self._exchanges(dense[:1])]
        rotations = [{"rotates": each} for each in (False, True)[: 1 + self._may_rotate()]]
        return [
            widths,
            [{"fastest": (), "exchange": None}, *patches],
            [{"repeat": 1, "repeated": None}, *repeats],
            rotations,
            [{"looped": each} for each in range(max(1, len(self.problem.spans) * self.folds))],
        ]

    def _periods(self) -> list[tuple[Loop, int]]:
        """Where stride and dilation share a factor, a thread with so many cells knows which are reached."""
        spans = self.problem.spans if self.folds else ()
        return [
            (Loop("element", dim), each * times)
            for dim, each in enumerate(math.gcd(axis.stride, axis.dilation) for axis, *_ in spans)
            for times in (1, 2, 4)
            if 1 < each <= _MOST_SUMS // times
        ]

    def _exchanges(self, dense: list[Dimension]) -> list[Exchange]:
        """Across the input's densest dimension; or across the windows of a row, if its taps lie apart."""
        if not self.exchanges:
            return []
        found = [Exchange(each.loop, even_part(each.size, lanes)) for each in dense for lanes in (4, 8, 16)]
        row = Loop("element", len(self.problem.spans) - 1)
        if row in [each.loop for each in self.dimensions[-2:]]:
            span = self.problem.spans[-1]
            if min(span.axis.stride, span.axis.windows) >= 4 and abs(span.window) < abs(span.tap):
                found += [
                    Exchange(row, even_part(span.axis.windows, n), span.axis.stride) for n in (8, 16, 32)
                ]
        return found

    def _step(self, dimension: Dimension) -> int:
        """In the input."""
        return abs((cols_step if self.folds else loops.image_stride)(self.problem, dimension.loop))

    def _may_rotate(self) -> bool:
        rows = self.problem.spans[-1:] if self.folds else ()
        return any(span.axis.most_taps > 1 and abs(span.tap) < abs(span.window) for span in rows)
