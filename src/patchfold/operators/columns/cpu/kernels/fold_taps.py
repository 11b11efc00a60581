"""The inner loop of `FoldTiles` for "columns": sum several taps of a row in registers.

    tap 2        . . c c c c c c          cell j takes window j - shift of each tap
    tap 1        . b b b b b b .
    tap 0        a a a a a a . .
    totals       [ vector ][ vector ]     summed in a register, and stored once

The dots are entries of neighbouring rows. They are loaded like the rest, and masked by a table of which
windows exist. The few rows whose dots would lie outside the array go one element at a time. A long kernel
takes many passes. Each visits only the cells that its taps reach, and goes singly only if it has to. Where a
pass has many taps, the middle of a row does without the masks.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias, cast

from patchfold.codegen import axes
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Condition, Index, Kind, Value
from patchfold.operators.columns.cpu.kernels.fold_runs import Cursor, RunAdder
from patchfold.operators.columns.cpu.kernels.fold_schedule import FusedTaps, Tile, TiledAxis

# Taps in one pass over a row. Each is a stream of its own, and hardware prefetchers follow about nine.
TAPS_PER_PASS = 8
# Up to so many in a row, each phase has its own code, and so takes one pass however many taps it has.
_UNROLLED_TAPS = 16

_Range: TypeAlias = tuple[Index, Index]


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
        shape = self._axis.shape
        first, cells = self._first_window(tile) - most_shift(shape), self._cells(tile) + most_shift(shape)
        fill_masks(self.b, self._masks, self.folder.kind, first, cells, shape.windows)

    @property
    def _axis(self) -> TiledAxis:
        return self.schedule.axes[self.schedule.row_axis]

    @property
    def _fused(self) -> FusedTaps:
        assert self.schedule.fused is not None
        return self.schedule.fused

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
        row = cursor.cols + self._first_window(tile) * self.schedule.types.cols.itemsize
        add = self._add_long_row if self._fused.is_long else self._add_row
        add(tile, cursor, row, for_divisor)

    def _add_row(self, tile: Tile, cursor: Cursor, row: Index, for_divisor: bool) -> None:
        cells = self._cells(tile)
        readable = self._is_readable(row, self._row_bytes(cells), for_divisor)
        with self.b.when(readable, likely=True):
            for phase, taps in self._passes():
                self._add_pass(tile, cursor._replace(cols=row), phase, taps, (0, cells), for_divisor)
        for _ in self._unless(readable):
            self._add_singly(self.schedule.loops[-2:], tile, cursor)

    def _add_long_row(self, tile: Tile, cursor: Cursor, row: Index, for_divisor: bool) -> None:
        tap_loop, window_loop = self.schedule.loops[-2:]
        for phase, taps in self._passes():
            cells = self._reached(tile, taps)
            readable = self._is_readable(row, self._pass_bytes(taps, *cells), for_divisor)
            with self.b.when(readable, likely=True):
                self._add_pass(tile, cursor._replace(cols=row), phase, taps, cells, for_divisor)
            for _ in self._unless(readable):
                for done in self.b.loop(0, len(taps)):
                    tap = taps[0].tap - done * self._axis.shape.tap_step
                    self._add_singly([window_loop], tile, self._advanced(cursor, tap_loop, tap, tile))

    def _unless(self, readable: Condition) -> Iterator[None]:
        if isinstance(readable, Value):
            with self.b.when(readable.equals(0), likely=False):
                yield

    def _reached(self, tile: Tile, taps: list[_Tap]) -> tuple[Index, Index]:
        """The cells on which the windows of some taps land, rounded out to whole vectors."""
        b, first = self.b, self._first_window(tile)
        start = b.maximum(taps[-1].shift - first, 0)
        stop = b.minimum(taps[0].shift - first + self._axis.shape.windows, self._cells(tile))
        return start & -self.lanes, (stop + self.lanes - 1) & -self.lanes

    def _entries(self, row: Index, tap: _Tap, cell: Index) -> Index:
        step = self.schedule.types.cols.itemsize
        return row + (tap.tap * self._axis.tap - tap.shift * step) + cell * step

    def _row_bytes(self, cells: Index) -> _Range:
        """Bounds on what all the taps of a row load, counted from its start."""
        b, axis, itemsize = self.b, self._axis, self.schedule.types.cols.itemsize
        last_tap = (axis.shape.kernel - 1) * axis.tap
        lowest = b.minimum(last_tap, 0) - most_shift(axis.shape) * itemsize
        return lowest, b.maximum(last_tap, 0) + (cells + 1) * itemsize

    def _pass_bytes(self, taps: list[_Tap], start: Index, stop: Index) -> _Range:
        """The same for some evenly spaced taps."""
        ends = taps[0], taps[-1]
        lowest = self.b.minimum(*(self._entries(0, tap, start) for tap in ends))
        return lowest, self.b.maximum(*(self._entries(0, tap, stop) for tap in ends))

    def _is_readable(self, row: Index, loaded: _Range, for_divisor: bool) -> Condition:
        """Whether such a range lies within the array. Divisors load no entries, and a stage has margins."""
        if for_divisor or self.schedule.staging is not None:
            return True
        first, last = self._fused.lowest - loaded[0], self._fused.end - loaded[1]
        return self.b.within(row - (self.frame.cols + first), self.b.maximum(last - first + 1, 0))

    def _passes(self) -> Iterator[tuple[Index, list[_Tap]]]:
        """Each phase, with its taps from the last. A wide kernel has the code of one pass, and of one tap."""
        b, shape = self.b, self._axis.shape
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

    def _add_pass(
        self, tile: Tile, row: Cursor, phase: Index, taps: list[_Tap], cells: _Range, for_divisor: bool
    ) -> None:
        b, (start, stop) = self.b, cells
        row = row._replace(totals=row.totals + phase * self.schedule.scratch.phase_pitch)
        lanes = self.lanes if for_divisor else self.schedule.run_lanes
        whole = start + (b.maximum(stop - start, 0) & -lanes) if lanes > self.lanes else stop
        for cell in b.loop(start, whole, lanes):
            if for_divisor or not self._fused.skips_masks:
                self._add_taps(row, cell, lanes, taps, for_divisor)
                continue
            with b.either(self._all_exist(tile, taps, cell, lanes), likely=True) as (inside, at_an_end):
                with inside:
                    self._add_taps(row, cell, lanes, taps, for_divisor, masked=False)
                with at_an_end:
                    self._add_taps(row, cell, lanes, taps, for_divisor)
        for cell in b.loop(whole, stop, self.lanes) if lanes > self.lanes else ():
            self._add_taps(row, cell, self.lanes, taps, for_divisor)

    def _all_exist(self, tile: Tile, taps: list[_Tap], cell: Index, lanes: int) -> Value:
        """Whether a vector of cells has a window in every lane, for each of some taps."""
        lowest, spread = self._first_window(tile) - taps[0].shift + cell, taps[0].shift - taps[-1].shift
        return self.b.within(lowest, self.b.maximum(self._axis.shape.windows - spread - lanes + 1, 0))

    def _add_taps(
        self, row: Cursor, cell: Index, lanes: int, taps: list[_Tap], for_divisor: bool, masked: bool = True
    ) -> None:
        b, step, totals = self.b, self.schedule.types.cols.itemsize, row.totals + cell * self.itemsize
        running = b.load(totals, self.folder.kind, lanes)
        for tap in taps:
            entries, weight = self._entries(row.cols, tap, cell), row.weight + tap.tap * self._axis.weight
            if not for_divisor:
                self._prefetch(entries, lanes)
            values = self._values(entries, step, weight, 0, lanes, for_divisor)
            kept = self._masked(values, cell - tap.shift, for_divisor) if masked else values
            running = self._combine(running, kept, for_divisor)
        b.store(totals, running)

    def _masked(self, values: Value, window: Index, for_divisor: bool) -> Value:
        """With the identity where there is no window. ``window`` counts from the tile's first."""
        b, kind, bits = self.b, self.folder.kind, Kind("uint", self.folder.kind.bits)
        identity = b.constant(self._identity(for_divisor), kind, values.lanes).bits_as(bits)
        place = most_shift(self._axis.shape) + window
        mask = b.load(self._masks + place * self.itemsize, bits, values.lanes)
        return (((values.bits_as(bits) ^ identity) & mask) ^ identity).bits_as(kind)

    def _add_singly(self, loops: Sequence[Loop], tile: Tile, cursor: Cursor) -> None:
        b = self.b
        for entry in self._loops(list(loops), tile, cursor):
            value = self._values(entry.cols, 0, entry.weight, 0, 1, for_divisor=False)
            b.store(entry.totals, self.folder.combine(b.load(entry.totals, self.folder.kind), value))
