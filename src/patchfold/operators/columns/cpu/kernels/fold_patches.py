"""The inner loop of `FoldTiles` for small patches in "rows": vectorised across channels.

    one window    | c0: t0 t1 t2 t3 .. | c1: t0 t1 t2 t3 .. | c2: ...
    transposed      t0: [c0 c1 c2 ..]    t1: [c0 c1 c2 ..]    ...     each added to a channels-last tile

A row of a 3×3 patch is too short a run to be worth a load, an add and a store of its own.
"""

import itertools
import math

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.transposing import fields_of
from patchfold.codegen.values import I32, Condition, Index, Value, total
from patchfold.operators.columns.cpu.kernels.fold_runs import Cursor, RunAdder
from patchfold.operators.columns.cpu.kernels.fold_schedule import Tile

# Taps are transposed four at a time: x86 shuffles are cheapest within 128 bits.
TAP_GROUP = 4


class PatchAdder(RunAdder):
    def _add_innermost(self, tile: Tile, cursor: Cursor, for_divisor: bool) -> None:
        b, schedule, lanes = self.b, self.schedule, self.schedule.run_lanes
        assert schedule.depth is not None
        inner = schedule.loops[1 - schedule.run :]
        taps = list(itertools.product(*(range(schedule.axes[loop.dim].shape.kernel) for loop in inner)))
        for loop in inner:
            cursor = self._advanced(cursor, loop, 0, tile)
        depth, size = schedule.planes[schedule.depth.dim], tile.planes[schedule.depth.dim].size
        ragged = not (isinstance(depth.tiling.size, int) and depth.tiling.size % lanes == 0)
        for first in b.loop(0, size, lanes):
            # The last vector starts early, and leaves out the channels that are done or another tile's.
            early = b.maximum(first + lanes - size, 0) if ragged else 0
            group = self._advanced(cursor, schedule.depth, first - early, tile)
            if self.ahead is not None and not for_divisor and len(inner) == len(schedule.axes):
                self.ahead.reach(group.cols)  # A whole window's prefetches would be too long a burst.
            counted = b.lane_numbers(I32, lanes) >= b.value(early).to(I32) if ragged else True
            for start in range(0, len(taps), TAP_GROUP):
                done = max(0, start + TAP_GROUP - len(taps))  # Likewise the last group of taps.
                entries = [None] * TAP_GROUP if for_divisor else self._transposed(group.cols, start - done)
                for tap, entry in zip(taps[start : start + TAP_GROUP], entries[done:], strict=False):
                    self._add_tap(group, tap, entry, counted)

    def _add_tap(self, group: Cursor, tap: tuple[int, ...], entry: Value | None, counted: Condition) -> None:
        b, folder, types = self.b, self.folder, self.schedule.types
        steps = list(zip(tap, self.schedule.axes[-len(tap) :], strict=True))
        totals = group.totals + total(index * axis.shape.dilation * axis.pitch for index, axis in steps)
        weight = None
        if types.weights is not None:
            weight_at = group.weight + total(index * axis.weight for index, axis in steps)
            weight = folder.weight(memory.load(b, weight_at, types.weights))
        value = folder.share(weight) if entry is None else folder.weighted(entry, weight)
        old = b.load(totals, folder.kind, self.schedule.run_lanes)
        b.store(totals, b.select(counted, self._combine(old, value, entry is None), old))

    def _transposed(self, cols: Index, first_tap: int) -> list[Value | None]:
        """Four taps, each across the channels."""
        b, schedule, lanes, dtype = self.b, self.schedule, self.schedule.run_lanes, self.schedule.types.cols
        patch_bytes = math.prod(axis.shape.kernel for axis in schedule.axes) * dtype.itemsize
        first = cols + first_tap * dtype.itemsize
        loads = [
            memory.load(b, first + at * patch_bytes, dtype, TAP_GROUP, dtype.itemsize) for at in range(lanes)
        ]
        return [*fields_of(b, loads, lambda bits: self.folder.contribution(bits, None))]
