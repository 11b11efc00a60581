"""Size the scratch buffer in which `FoldTiles` transposes a row of windows from "rows" to "columns"."""

import math

from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.transposing import SCALAR, MicroTile
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.operators.columns.cpu.kernels.fold_schedule import WindowStage
from patchfold.operators.columns.cpu.kernels.fold_taps import most_shift
from patchfold.operators.columns.cpu.planning.fold_strategy import Strategy
from patchfold.operators.columns.cpu.planning.tuning import Tuning, padded_pitch, round_up

# Of each window at once: two micro-tiles, so that few are wasted on the overlap of the last.
_LEAST_STAGED_BYTES = 32


class WindowStagePlanner:
    """It follows ``sizes``, the tile, as that is cut. If the strategy stages nothing, it takes no room."""

    def __init__(self, strategy: Strategy, sizes: dict[Loop, int], tuning: Tuning) -> None:
        self.strategy, self.sizes, self.itemsize = strategy, sizes, strategy.types.cols.itemsize
        self.budget, self.row_budget = tuning.stage, tuning.tile

    def excess(self) -> float:
        """Over their budgets: the least that can be staged at once, or a row of windows as it waits in L2."""
        if not self.strategy.stages:
            return 0
        least = self._entries(self._least_group())
        all_planes = self._entries(self.sizes.get(self.strategy.patch[0], 1))
        return self._windows() * self.itemsize * max(least / self.budget, all_planes / self.row_budget)

    def margin(self) -> int:
        """Fused taps load this far outside the staged windows, and mask it."""
        strategy = self.strategy
        return round_up((most_shift(strategy.row_shape) + 2) * self.itemsize, LINE) * strategy.stages

    def room(self) -> int:
        if not self.strategy.stages:
            return 0
        return (self._entries(self._group() or 1) + 1) * self._pitch() + 2 * self.margin()

    def staging(self, order: tuple[Loop, ...]) -> WindowStage | None:
        strategy, baking = self.strategy, self.strategy.baking
        if not strategy.stages:
            return None
        group = self._group()
        entries = self._entries(group or 1)
        whole = all(self.sizes.get(loop) in (None, strategy.count(loop)) for loop in strategy.patch)
        packed = whole and strategy.row_span.window == entries * self.itemsize
        windows = min(self._windows(), max(1, self.sizes[strategy.row] // strategy.row_shape.stride))
        micro = MicroTile.of(windows, entries, self.itemsize, strategy.target.vector_bytes, packed)
        return WindowStage(
            outside=min(map(order.index, (*strategy.patch, strategy.nest.major))),
            steps=tuple((loop, baking.step(strategy.cols(loop) // self.itemsize)) for loop in strategy.patch),
            group=None if group is None else RuntimeArg(group),
            entries=baking.step(math.prod(map(strategy.count, strategy.patch))),
            micro=micro or SCALAR,
            pitch=baking.size(self._pitch()),
        )

    def _windows(self) -> int:
        """The most that reach a row of the tile."""
        axis = self.strategy.row_span.axis
        return min(axis.windows, -(-(self.sizes[self.strategy.row] + axis.extent - 1) // axis.stride))

    def _pitch(self) -> int:
        return padded_pitch(round_up(self._windows() * self.itemsize, LINE))

    def _least_group(self) -> int:
        first = self.strategy.patch[0]
        return min(self.sizes.get(first, 1), -(-_LEAST_STAGED_BYTES // self.strategy.cols(first)))

    def _group(self) -> int | None:
        first = self.strategy.patch[0]
        if first.role != "plane":
            return None
        most = max(
            self._least_group(), self.budget // (self.strategy.cols(first) // self.itemsize * self._pitch())
        )
        return -(-self.sizes[first] // -(-self.sizes[first] // most))

    def _entries(self, group: int) -> int:
        """Of a patch, from the first that so many planes of a tile need to the last."""
        strategy, first = self.strategy, self.strategy.patch[0]
        counts = {loop: self.sizes.get(loop, strategy.count(loop)) for loop in strategy.patch}
        counts |= {first: group} if first.role == "plane" else {}
        return 1 + sum((count - 1) * strategy.cols(loop) for loop, count in counts.items()) // self.itemsize
