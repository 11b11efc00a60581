"""The inner loop of `FoldTiles` for the short runs of "rows": sum the runs of a few windows in registers.

    window 0     a a a a a a a .
    window 1     . . . . b b b b   b b b . . . . .
    window 2                       c c c c c c c .
    totals       [    vector   ]   [    vector   ]      each is loaded and stored once

The dots are neighbouring entries, which are loaded with a run and masked. The windows of a group go through
their patches side by side, so the columns are still read nearly in order.
"""

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import F32, Index, Value
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.fold_runs import Cursor, RunAdder
from patchfold.operators.columns.cpu.kernels.fold_schedule import FoldSchedule, Tile
from patchfold.operators.columns.folding import Folder


class GroupAdder(RunAdder):
    def __init__(self, b: VectorBuilder, frame: ColumnsFrame, schedule: FoldSchedule, folder: Folder) -> None:
        super().__init__(b, frame, schedule, folder)
        assert schedule.group is not None
        self.group, self.along_row = schedule.group, Loop("window", schedule.row_axis)
        place = schedule.loops.index(self.along_row)
        self.around, self.patch = list(schedule.loops[:place]), list(schedule.loops[place + 1 :])

    def add(self, tile: Tile, totals: Index, for_divisor: bool) -> None:
        if for_divisor:
            super().add(tile, totals, for_divisor)
            return
        b, most = self.b, self.group.windows
        for row in self._loops(self.around, tile, Cursor(self.frame.cols, totals, self.frame.weights, {})):
            start, stop = self._range(self.along_row, tile, row)
            left = b.maximum(stop - start, 0) % most
            for first in b.loop(start, stop - left, most):
                self._add_patches(tile, self._advanced(row, self.along_row, first, tile), most)
            # The rest of the row is one more group if its size is known.
            rest = max(left, 1) if isinstance(left, int) else 1
            for first in b.loop(stop - left, stop, rest):
                self._add_patches(tile, self._advanced(row, self.along_row, first, tile), rest)

    def _add_patches(self, tile: Tile, first: Cursor, windows: int) -> None:
        parts, in_run = self.group.part_loops, self.schedule.run
        for part in self._loops(self.patch[:parts], tile, first):
            self._prefetch_part(first.cols, part.cols, windows)
            for run in self._loops(self.patch[parts:-in_run], tile, part):
                self._add_runs(self._advanced(run, self.patch[-in_run], 0, tile), windows)

    def _prefetch_part(self, patch: Index, part: Index, windows: int) -> None:
        if self.ahead is not None:  # As far as if the same bytes had been read in order.
            self.ahead.reach(patch + (part - patch) * windows)
            return
        pitch = self.group.pitch * self.schedule.types.cols.itemsize
        for window in range(windows):
            for at in range(0, self.group.part_bytes, LINE):
                self.prefetcher.touch(part + (window * pitch + at))

    def _add_runs(self, first: Cursor, windows: int) -> None:
        """The same run of each window."""
        b, group, lanes = self.b, self.group, self.lanes
        end = (windows - 1) * group.pitch + group.run
        for cell in range(0, (windows - 1) * group.step + group.run, lanes):
            address = first.totals + cell * self.itemsize
            running = b.load(address, self.folder.kind, lanes)
            for window in range(windows):
                along = [cell + lane - window * group.step for lane in range(lanes)]
                wanted = {
                    lane: window * group.pitch + at for lane, at in enumerate(along) if 0 <= at < group.run
                }
                if wanted:
                    running = self.folder.combine(running, self._entries(first.cols, wanted, end))
            b.store(address, running)

    def _entries(self, cols: Index, wanted: dict[int, int], end: int) -> Value:
        """Consecutive entries in some lanes, and the identity in the rest. Only 0 to ``end`` may be read."""
        b, dtype, width = self.b, self.schedule.types.cols, min(self.lanes, end)
        first_lane = min(wanted)
        start = max(0, min(wanted[first_lane] - first_lane, end - width))
        bits = memory.load(b, cols + start * dtype.itemsize, dtype, width, dtype.itemsize)
        picks = [wanted[lane] - start if lane in wanted else width for lane in range(self.lanes)]
        if dtype.name == "bfloat16" and self.folder.kind == F32 and self.folder.identity == 0:
            return self._as_upper_halves(bits, picks)
        entries = self.folder.contribution(bits, None)
        return b.shuffle([entries, b.value(self.folder.identity, entries)], picks)

    def _as_upper_halves(self, bits: Value, picks: list[int]) -> Value:
        """A bfloat16 is half a float32, so one shuffle widens and masks it. Lanes past ``bits`` give 0."""
        # Each half of the result picks from a copy of its own, since shuffles across halves are slow.
        both, zero = self.b.shuffle([bits], [*range(bits.lanes)] * 2), 2 * bits.lanes
        uppers = [
            zero if pick >= bits.lanes else pick + bits.lanes * (2 * lane >= len(picks))
            for lane, pick in enumerate(picks)
        ]
        halves = [half for upper in uppers for half in (zero, upper)]
        return self.b.shuffle([both, self.b.value(0, both)], halves).bits_as(F32)
