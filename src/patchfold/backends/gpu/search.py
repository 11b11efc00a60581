"""Improving on the rules of `tuning` for a large problem, by a model of the time that each sharing takes."""

import functools
import math
from typing import Any, TypeAlias, cast

from patchfold.backends.codegen import loops
from patchfold.backends.codegen.loops import Loop
from patchfold.backends.codegen.values import I64, floor_power_of_two
from patchfold.backends.gpu import traffic
from patchfold.backends.gpu.kernels.mapping import Threads
from patchfold.backends.gpu.sharing import Dimension, loaded_together, looped_axes, places, share
from patchfold.backends.gpu.tuning import BLOCK, LINE, MOST_BYTES, Choices, Exchange, cols_step
from patchfold.core.problem import Problem

# A smaller problem takes little longer than its launch, and a search would cost each new size milliseconds.
LARGE = 16 * 2**20
# The model is rough, so the rules' choice stands unless another promises to be this much faster.
_RULES_BIAS = 0.93
# No search is made if the rules come within this factor of the time that memory takes.
_FAIR = 1.2
# Beyond these a thread runs out of registers, and its code takes long to compile.
_MOST_COPIES, _MOST_SUMS, _MOST_LOADS = 32, 32, 64
# Words for each thread: under 24 kB a block, which every device has and which leaves room for the L1 cache.
_MOST_EXCHANGED = 16
# The threads that an H100 runs at once, and the waves of them that starting and ending cost.
_RESIDENT, _IDLE_WAVES = 132 * 2048, 1.5
_CYCLES_PER_BYTE = 0.076  # of a copy
# What each count of `Traffic` costs, fitted to the times of many thousand kernels on an H100. The parts work
# side by side, so the slowest counts most: memory, the L2 cache, the L1 cache, arithmetic, and waiting.
_CYCLES = (
    {"dram": 0.052, "written_lines": 2.1, "read_lines": 0.58},
    {"read_lines": 0.97, "evicted": 0.37, "written_lines": 2.4, "written_sectors": 0.31, "end_lines": 1.8},
    {"exchanged": 6.2, "end_stores": 5.2, "stores": 3.4},
    {"searches": 0.71, "checks": 1.9, "values": 0.33, "divisions": 5.1, "guarded": 0.92, "rotated": 2.7},
    {"waits": 15, "awaited": 0.65, "loaded_lines": 0.28},
)

_Change: TypeAlias = dict[str, Any]  # to some fields of the choices


def is_large(problem: Problem) -> bool:
    return problem.algorithm == "auto" and problem.image_bytes + problem.cols_bytes >= LARGE


def improved(problem: Problem, dimensions: list[Dimension], ruled: Choices, exchanges: bool) -> Choices:
    """From a few starts, take the best change of each kind in turn."""
    moved = problem.image_bytes + problem.cols_bytes
    if not (is_large(problem) and dimensions):
        return ruled
    search = _Search(problem, dimensions, exchanges)
    to_beat = search.cycles(ruled) * _RULES_BIAS
    if to_beat < _FAIR * _RULES_BIAS * moved * _CYCLES_PER_BYTE:
        return ruled
    kinds, plain = search.changes(), ruled._replace(width=1, repeat=1, repeated=None, fastest=())
    found = []
    for choices, order in ((ruled, kinds), (plain, kinds[::-1])):
        for kind in (*order, *order):
            choices = min((search.fitted(choices._replace(**change)) for change in kind), key=search.cost)
        found.append(choices)
    best = min(found, key=search.cost)
    return best if search.cost(best) < to_beat else ruled


class _Search:
    def __init__(self, problem: Problem, dimensions: list[Dimension], exchanges: bool) -> None:
        self.exchanges = exchanges
        self.problem, self.dimensions, self.folds = problem, dimensions, problem.arithmetic is not None
        self.result = problem.image if self.folds else problem.cols
        self.mapping = functools.cache(lambda choices: share(dimensions, self.result, choices, I64))
        self.cost = functools.cache(lambda choices: self.cycles(choices) if self._fits(choices) else math.inf)

    def cycles(self, choices: Choices) -> float:
        mapping = self.mapping(choices)
        counts = traffic.count(self.problem, mapping, choices)
        parts = [sum(getattr(counts, name) * each for name, each in part.items()) for part in _CYCLES]
        waves = cast("int", mapping.threads) / _RESIDENT
        return math.cbrt(sum(part**3 for part in parts)) * (1 + _IDLE_WAVES / waves)

    def fitted(self, choices: Choices) -> Choices:
        """With as many taps written out as suit a thread's results."""
        across = choices.exchange.lanes if choices.exchange else 1
        block = across * floor_power_of_two(BLOCK // across)
        choices = choices._replace(unrolled=0, block=block)
        mapping = self.mapping(choices)
        lanes = loaded_together(self.problem, mapping) if self.folds else 1
        return choices._replace(unrolled=_MOST_LOADS * lanes // (mapping.width * mapping.repeat) * self.folds)

    def _fits(self, choices: Choices) -> bool:
        mapping, spans = self.mapping(choices), self.problem.spans
        if mapping.exchanges and mapping.exchanged_words(self.result.dtype.itemsize) > _MOST_EXCHANGED:
            return False
        if not (self.folds and spans):
            return mapping.width * mapping.repeat <= _MOST_COPIES
        # A loop over a row's taps has few loads in flight, and loops for each place run one after the other.
        row_looped = choices.unrolled < spans[-1].axis.most_taps <= _MOST_LOADS
        serial = looped_axes(self.problem, choices.unrolled) > 0 and places(mapping) > 1
        spoilt = choices.rotates and self._spoils_rotation(mapping)
        return mapping.width * mapping.repeat <= _MOST_SUMS and not (row_looped or serial or spoilt)

    def _spoils_rotation(self, mapping: Threads) -> bool:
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
            {"repeat": _even(each.size, repeat), "repeated": each.loop}
            for each in dict.fromkeys([*planes, *([*dense[:1], *outer[-1:]] if self.folds else dense[:2])])
            for repeat in (2, 4, 8, 16)
        ]
        patches: list[_Change] = [
            {"fastest": ((inner.loop, lanes), (each.loop, _even(each.size, across))), "exchange": None}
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
        ]

    def _exchanges(self, dense: list[Dimension]) -> list[Exchange]:
        """Across the input's densest dimension; or across the windows of a row, if its taps lie apart."""
        if not self.exchanges:
            return []
        found = [Exchange(each.loop, _even(each.size, lanes)) for each in dense for lanes in (4, 8, 16)]
        row = Loop("element", len(self.problem.spans) - 1)
        if row in [each.loop for each in self.dimensions[-2:]]:
            span = self.problem.spans[-1]
            if min(span.axis.stride, span.axis.windows) >= 4 and abs(span.window) < abs(span.tap):
                found += [Exchange(row, _even(span.axis.windows, n), span.axis.stride) for n in (8, 16, 32)]
        return found

    def _step(self, dimension: Dimension) -> int:
        """In the input."""
        return abs((cols_step if self.folds else loops.image_stride)(self.problem, dimension.loop))

    def _may_rotate(self) -> bool:
        rows = self.problem.spans[-1:] if self.folds else ()
        return any(span.axis.most_taps > 1 and abs(span.tap) < abs(span.window) for span in rows)


def _even(size: int, most: int) -> int:
    """The length of parts of up to ``most`` that wastes least."""
    return -(-size // -(-size // most))
