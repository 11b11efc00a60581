"""The inner loop of `FoldTiles` for "columns": sum several taps of a row in registers.

    tap 2        . . c c c c c c          cell j takes window j - shift of each tap
    tap 1        . b b b b b b .
    tap 0        a a a a a a . .
    totals       [ vector ][ vector ]     summed in a register, and stored once

The dots are entries of neighbouring rows. They are loaded like the rest, and masked by a table of which
windows exist. The few rows whose dots would lie outside the array go one element at a time.
"""

from collections.abc import Iterator
from typing import NamedTuple, cast

from patchfold.codegen import axes
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.values import Index, Kind, Value
from patchfold.operators.columns.cpu.kernels.fold_runs import Cursor, RunAdder
from patchfold.operators.columns.cpu.kernels.fold_schedule import Tile

# Taps in one pass over a row. Each is a stream of its own, and hardware prefetchers follow about nine.
TAPS_PER_PASS = 8
# Up to so many in a row, each phase has its own code, and so takes one pass however many taps it has.
_UNROLLED_TAPS = 16


class _Tap(NamedTuple):
    tap: Index
    shift: Index


def most_shift(shape: axes.Window) -> int:
    return (shape.extent - 1) // shape.stride


def _taps_per_pass(shape: axes.Window) -> int:
    """The most that make for the fewest passes, counting one for each tap that is left over."""
    counts = [len(range(lowest, shape.kernel, shape.tap_step)) for lowest in range(shape.tap_step)]
    return min(range(TAPS_PER_PASS, 0, -1), key=lambda taps: sum(sum(divmod(n, taps)) for n in counts))


def windows_exist(b: VectorBuilder, first: Index, windows: Index, kind: Kind, lanes: int) -> Value:
    """Of a vector of windows. The edges are counted from its first, so that narrow lanes can compare them."""
    start, stop = (b.value(b.maximum(b.minimum(edge - first, lanes), 0)).to(kind) for edge in (0, windows))
    numbers = b.lane_numbers(kind, lanes)
    return (numbers >= start) & (numbers < stop)


def fill_masks(
    b: VectorBuilder, table: Index, totals: Kind, first: Index, last: Index, windows: Index
) -> None:
    """Entries 0 to ``last``, as wide as the totals: all ones where window ``first + i`` exists."""
    kind, lanes = Kind("int", totals.bits), b.lanes_of(totals.bits // 8)
    for at in b.loop(0, last + 1, lanes):
        b.store(table + at * (totals.bits // 8), -windows_exist(b, first + at, windows, kind, lanes).to(kind))


class TapAdder(RunAdder):
    def begin(self, tile: Tile) -> None:
        shape = self.schedule.axes[self.schedule.row_axis].shape
        first, cells = self._first_window(tile) - most_shift(shape), self._cells(tile) + most_shift(shape)
        fill_masks(self.b, self._masks, self.folder.kind, first, cells, shape.windows)

    @property
    def _masks(self) -> Index:
        return self.frame.scratch + self.schedule.scratch.masks

    def _first_window(self, tile: Tile) -> Index:
        return tile.cells[self.schedule.row_axis].origin // self.schedule.phases

    def _cells(self, tile: Tile) -> Index:
        """In each phase, rounded up to whole vectors."""
        cells, width = tile.cells[self.schedule.row_axis], self.schedule.phases * self.lanes
        return (cells.stop - cells.origin + width - 1) // width * self.lanes

    def _add_innermost(self, tile: Tile, cursor: Cursor, for_divisor: bool) -> None:
        b, schedule = self.b, self.schedule
        cells = self._cells(tile)
        row = cursor._replace(cols=cursor.cols + self._first_window(tile) * schedule.types.cols.itemsize)
        readable = for_divisor or schedule.staging is not None or self._readable(row.cols, cells)
        with b.when(readable, likely=True):
            for phase, taps in self._passes():
                totals = row.totals + phase * schedule.scratch.phase_pitch
                lanes = self.lanes if for_divisor else schedule.run_lanes
                whole = cells & -lanes
                for cell in b.loop(0, whole, lanes):
                    self._add_taps(row, totals, cell, lanes, taps, for_divisor)
                for cell in b.loop(whole, cells, self.lanes) if lanes > self.lanes else ():
                    self._add_taps(row, totals, cell, self.lanes, taps, for_divisor)
        if isinstance(readable, Value):
            with b.when(readable.equals(0), likely=False):
                self._add_singly(tile, cursor)

    def _readable(self, row: Index, cells: Index) -> Value:
        """Whether all that the taps of a row load lies within the array."""
        b, fused, axis = self.b, self.schedule.fused, self.schedule.axes[self.schedule.row_axis]
        assert fused is not None
        itemsize, last_tap = self.schedule.types.cols.itemsize, (axis.shape.kernel - 1) * axis.tap
        lowest = self.frame.cols + fused.lowest + most_shift(axis.shape) * itemsize - b.minimum(last_tap, 0)
        highest = self.frame.cols + fused.end - (cells + 1) * itemsize - b.maximum(last_tap, 0)
        return b.within(row - lowest, b.maximum(highest - lowest + 1, 0))

    def _passes(self) -> Iterator[tuple[Index, list[_Tap]]]:
        """Each phase, with its taps from the last. A wide kernel has the code of one pass, and of one tap."""
        b, shape = self.b, self.schedule.axes[self.schedule.row_axis].shape
        narrow = shape.most_taps <= TAPS_PER_PASS and shape.kernel <= _UNROLLED_TAPS
        phases = min(shape.tap_step, shape.kernel)
        for lowest in b.loop(0, phases, unroll=phases if narrow else 1):
            cell = lowest * shape.dilation + (shape.stride - self.schedule.skew)
            phase, count = cell % shape.stride, b.ceil_div(shape.kernel - lowest, shape.tap_step)

            def taps(first: Index, count: int, lowest: Index = lowest, cell: Index = cell) -> list[_Tap]:
                shift, steps = cell // shape.stride - 1, [first + at for at in reversed(range(count))]
                return [
                    _Tap(lowest + step * shape.tap_step, shift + step * shape.window_step) for step in steps
                ]

            together = cast("int", count) if narrow else _taps_per_pass(shape)
            for done in b.loop(0, count % together):
                yield phase, taps(count - 1 - done, 1)
            for done in b.loop(0, count // together):
                yield phase, taps((count // together - 1 - done) * together, together)

    def _add_taps(
        self, row: Cursor, totals: Index, cell: Index, lanes: int, taps: list[_Tap], for_divisor: bool
    ) -> None:
        b, kind, axis = self.b, self.folder.kind, self.schedule.axes[self.schedule.row_axis]
        bits, step = Kind("uint", kind.bits), self.schedule.types.cols.itemsize
        identity = b.constant(self._identity(for_divisor), kind, lanes).bits_as(bits)
        running = b.load(totals + cell * self.itemsize, kind, lanes)
        for tap, shift in taps:
            entries = row.cols + (tap * axis.tap - shift * step) + cell * step
            if not for_divisor:
                self._prefetch(entries, lanes)
            values = self._values(entries, step, row.weight + tap * axis.weight, 0, lanes, for_divisor)
            mask = b.load(self._masks + (most_shift(axis.shape) - shift + cell) * self.itemsize, bits, lanes)
            kept = ((values.bits_as(bits) ^ identity) & mask) ^ identity
            running = self._combine(running, kept.bits_as(kind), for_divisor)
        b.store(totals + cell * self.itemsize, running)

    def _add_singly(self, tile: Tile, cursor: Cursor) -> None:
        b = self.b
        for entry in self._loops(list(self.schedule.loops[-2:]), tile, cursor):
            value = self._values(entry.cols, 0, entry.weight, 0, 1, for_divisor=False)
            b.store(entry.totals, self.folder.combine(b.load(entry.totals, self.folder.kind), value))
