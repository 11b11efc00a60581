"""The loop nest of `FoldTiles`, and its basic inner loop: add one contiguous run onto the totals.

    columns   | window 0  | window 1  | window 2  |
    totals    +-----------+
                    +-----------+
                          +-----------+

Of an axis's two loops the outer one fixes the order: windows run upward, or taps downward.
"""

from collections.abc import Iterator
from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece
from patchfold.codegen.cpu.readahead import PIECE_BYTES, Prefetcher, RangesAhead, ReadAhead
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Condition, Index, Value, ceil_power_of_two
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.fold_schedule import FoldSchedule, Tile
from patchfold.operators.columns.folding import Folder

# Rounds of a short inner loop that are written out together.
_GROUP = 4


class Cursor(NamedTuple):
    """The addresses that the enclosing loops have reached."""

    cols: Index
    totals: Index
    weight: Index
    cells: dict[int, Index]  # for the axes with only one of their loops open


class RunAdder:
    def __init__(self, b: VectorBuilder, frame: ColumnsFrame, schedule: FoldSchedule, folder: Folder) -> None:
        self.b, self.frame, self.schedule, self.folder = b, frame, schedule, folder
        self.itemsize = folder.kind.bits // 8
        self.lanes = b.lanes_of(self.itemsize)
        pace, distance, _, cached = schedule.prefetching
        self.ahead = None if pace is None else RangesAhead(b) if pace.jumps else ReadAhead(b)
        self.prefetcher = Prefetcher(b, distance, cached)
        self._paced_outside = pace is not None and pace.loop in schedule.loops[: -schedule.run]

    def begin(self, tile: Tile) -> None:
        """Prepare for a tile."""

    def ends(self, tile: Tile) -> tuple[Index, Index]:
        """The addresses of the first patch that is added to a tile, and of the last one's last entry."""
        first = last = Cursor(self.frame.cols, 0, 0, {})
        for loop in self.schedule.loops:
            taps = self.schedule.axes[loop.dim].shape.kernel if loop.role == "tap" else 0
            start, stop = (0, taps) if taps else self._range(loop, tile, first)
            first, last = self._advanced(first, loop, start, tile), self._advanced(last, loop, stop - 1, tile)
        return first.cols, last.cols

    def add(self, tile: Tile, totals: Index, for_divisor: bool) -> None:
        """Add every entry that lands on the tile; with ``for_divisor``, its share of one plane's divisors."""
        schedule = self.schedule
        if for_divisor:  # They outlast this tile, which may be short of planes.
            tile = tile._replace(planes=[Piece(0, plane.tiling.most) for plane in schedule.planes])
        self.add_inside(0, tile, Cursor(self.frame.cols, totals, self.frame.weights, {}), for_divisor)

    def add_inside(self, outside: int, tile: Tile, cursor: Cursor, for_divisor: bool = False) -> None:
        """The same within so many loops, which the caller has opened."""
        loops = self.schedule.loops[outside : -self.schedule.run]
        for inner in self._loops([x for x in loops if not (for_divisor and x.role == "plane")], tile, cursor):
            self._add_innermost(tile, inner, for_divisor)

    def _loops(self, loops: list[Loop], tile: Tile, cursor: Cursor) -> Iterator[Cursor]:
        if not loops:
            yield cursor
            return
        loop, *rest = loops
        start, stop = self._range(loop, tile, cursor)
        descends = loop.role == "tap" and loop.dim not in cursor.cells
        around_run = not rest and loop.role == "plane"
        grouped = self._in_groups(stop) if around_run and isinstance(stop, int) else None
        for rounds in grouped or self.b.loop(start, stop):
            index = start + stop - 1 - rounds if descends else rounds
            inside = self._advanced(cursor, loop, index, tile)
            pace = self.schedule.prefetching.pace
            if self.ahead is not None and pace is not None and loop == pace.loop:
                rounds = tile.planes[loop.dim].start + index if loop.role == "plane" else index
                self.ahead.reach(cursor.cols + pace.lead + rounds * pace.step)
            with self.b.when(self._reaches(loop, tile, inside) if descends else True):
                yield from self._loops(rest, tile, inside)

    def _reaches(self, tap: Loop, tile: Tile, cursor: Cursor) -> Condition:
        """Whether any window of a tap lands on the tile; few do if it is shorter than the stride."""
        if self.schedule.axes[tap.dim].shape.stride == 1:
            return True
        start, stop = self._range(Loop("window", tap.dim), tile, cursor)
        return start < stop

    def _in_groups(self, count: int) -> Iterator[Index]:
        """Loop over a known count, written out a few rounds at a time."""
        whole = count - count % _GROUP
        for first in self.b.loop(0, whole, _GROUP):
            yield from (first + at for at in range(_GROUP))
        yield from range(whole, count)

    def _range(self, loop: Loop, tile: Tile, cursor: Cursor) -> tuple[Index, Index]:
        """The rounds of a loop that can land on the tile."""
        b = self.b
        if loop.role == "plane":
            return 0, tile.planes[loop.dim].size
        axis, cells = self.schedule.axes[loop.dim], tile.cells[loop.dim]
        shape = axis.shape
        count, step = (shape.kernel, shape.dilation) if loop.role == "tap" else (shape.windows, shape.stride)
        if axis.halo is not None and (loop.role == "tap" or axis.tiling.tile is None):
            return 0, count
        if loop.dim in cursor.cells and axis.halo is None:
            nearest = farthest = cursor.cells[loop.dim]
        else:
            nearest, farthest = 0, shape.reach - 1 - (count - 1) * step
        stop = b.minimum(b.ceil_div(cells.stop - nearest, step), count)
        carry = self.schedule.carry
        if tile.continues is not None and carry is not None and carry.dim == loop.dim:
            if loop.role == "tap":
                stop = count
            else:
                farthest = b.select(tile.continues, 0, farthest)
        return b.ceil_div(cells.first - farthest, step), stop

    def _advanced(self, cursor: Cursor, loop: Loop, index: Index, tile: Tile) -> Cursor:
        schedule = self.schedule
        cols, totals, weight, cells = cursor
        if loop.role == "plane":
            plane = schedule.planes[loop.dim]
            cols = cols + (tile.planes[loop.dim].start + index) * plane.cols
            return Cursor(cols, totals + index * plane.pitch, weight, cells)
        axis = schedule.axes[loop.dim]
        if loop.role == "tap":
            cols, weight = cols + index * axis.tap, weight + index * axis.weight
            cell = index * axis.shape.dilation
        else:
            cols, cell = cols + index * axis.window, index * axis.shape.stride
        if loop.dim not in cells:
            return Cursor(cols, totals, weight, {**cells, loop.dim: cell})
        cell = schedule.place(self.b, tile, loop.dim, cell + cells[loop.dim] - tile.cells[loop.dim].origin)
        if loop.dim == schedule.row_axis and schedule.phases > 1:
            totals = totals + cell % schedule.phases * schedule.scratch.phase_pitch
            cell = cell // schedule.phases
        return Cursor(cols, totals + cell * axis.pitch, weight, cells)

    def _add_innermost(self, tile: Tile, cursor: Cursor, for_divisor: bool) -> None:
        schedule = self.schedule
        count: Index = 1
        for loop in schedule.loops[-schedule.run :]:
            start, stop = self._range(loop, tile, cursor)
            cursor, count = self._advanced(cursor, loop, start, tile), count * (stop - start)
        self._add_paced(count, cursor, for_divisor)

    def _add_paced(self, count: Index, cursor: Cursor, for_divisor: bool) -> None:
        """A long run goes in pieces, with some reading ahead before each."""
        cols_step, totals_step, weight_step = self._steps()
        if self.ahead is None or for_divisor or not isinstance(cols_step, int) or self._paced_outside:
            self._add_run(count, cursor, for_divisor)
            return
        for start, length in memory.pieces(self.b, count, PIECE_BYTES // self.schedule.types.cols.itemsize):
            cols, totals = cursor.cols + start * cols_step, cursor.totals + start * totals_step
            piece = Cursor(cols, totals, cursor.weight + start * weight_step, {})
            self.ahead.reach(piece.cols)
            self._add_run(length, piece, for_divisor)

    def _steps(self) -> tuple[Index, Index, Index]:
        """Along a run: the step in the columns, in the totals and in the weights."""
        schedule, loop = self.schedule, self.schedule.loops[-1]
        if loop.role == "plane":
            return schedule.planes[loop.dim].cols, self.itemsize, 0
        axis = schedule.axes[loop.dim]
        if loop.role == "tap":
            return axis.tap, axis.shape.dilation // schedule.phases * self.itemsize, axis.weight
        return axis.window, axis.shape.stride // schedule.phases * self.itemsize, 0

    def _add_run(self, count: Index, cursor: Cursor, for_divisor: bool) -> None:
        b, kind = self.b, self.folder.kind
        cols_step, totals_step, weight_step = self._steps()

        def load_old(start: Index, width: int) -> Value:
            return self._load_totals(cursor.totals + start * totals_step, width, totals_step, for_divisor)

        def values(start: Index, width: int) -> Value:
            entries, weights = cursor.cols + start * cols_step, cursor.weight + start * weight_step
            if not for_divisor and (width >= self.lanes or self.schedule.prefetching.next_tile):
                self._prefetch(entries, width)
            return self._values(entries, cols_step, weights, weight_step, width, for_divisor)

        def put(start: Index, combined: Value) -> None:
            self._store_totals(cursor.totals + start * totals_step, combined, totals_step)

        def add(start: Index, width: int, old: Value | None) -> None:
            assert old is not None
            put(start, self._combine(old, values(start, width), for_divisor))

        known = isinstance(count, int) and count > 0
        if not (known or for_divisor):
            self.prefetcher.touch(cursor.cols + (count - 1) * cols_step)
        if not (known and memory.is_dense(totals_step, self.itemsize) and self._may_pad):
            memory.cover(b, count, self.schedule.run_lanes, add, load_old)
            return
        # A known remainder is padded with the identity: overlapping stores would stall the next run's loads.
        assert isinstance(count, int)
        whole, left = count - count % self.lanes, count % self.lanes
        for vector in self._in_groups(whole // self.lanes):
            add(vector * self.lanes, self.lanes, load_old(vector * self.lanes, self.lanes))
        if left:
            width = ceil_power_of_two(left)
            filler = b.constant(self._identity(for_divisor), kind, left)
            padded = b.shuffle([values(whole, left), filler], [min(lane, left) for lane in range(width)])
            put(whole, self._combine(load_old(whole, width), padded, for_divisor))

    @property
    def _may_pad(self) -> bool:
        """Not if lone entries replace the totals, or if a weighted pixel would reach into the next."""
        schedule = self.schedule
        by_pixels = schedule.run == 1 and schedule.loops[-1] == schedule.depth
        return not (schedule.disjoint or (by_pixels and schedule.types.weights is not None))

    def _load_totals(self, address: Index, width: int, step: Index, for_divisor: bool) -> Value:
        if self.schedule.disjoint:
            return self.b.constant(self._identity(for_divisor), self.folder.kind, width)
        words = self.schedule.types.arithmetic.accumulator
        return memory.load(self.b, address, words, width, step).bits_as(self.folder.kind)

    def _store_totals(self, address: Index, totals: Value, step: Index) -> None:
        words = self.schedule.types.arithmetic.accumulator
        memory.store(self.b, address, words, totals.bits_as(memory.bits_kind(words)), step)

    def _values(
        self, entries: Index, step: Index, weights: Index, weight_step: Index, width: int, for_divisor: bool
    ) -> Value:
        dtype, weight = self.schedule.types.weights, None
        if dtype is not None:
            weight = self.folder.weight(memory.load(self.b, weights, dtype, width, weight_step))
        return self._weighted(entries, step, weight, width, for_divisor)

    def _weighted(
        self, entries: Index, step: Index, weight: Value | None, width: int, for_divisor: bool
    ) -> Value:
        if for_divisor:
            return self.b.spread(self.folder.share(weight), width)
        return self.folder.contribution(
            memory.load(self.b, entries, self.schedule.types.cols, width, step), weight
        )

    def _prefetch(self, entries: Index, width: int) -> None:
        for at in range(0, width * self.schedule.types.cols.itemsize, LINE):
            self.prefetcher.touch(entries + at)

    def _identity(self, for_divisor: bool) -> float:
        return 0 if for_divisor else self.folder.identity

    def _combine(self, total: Value, value: Value, for_divisor: bool) -> Value:
        return total + value if for_divisor else self.folder.combine(total, value)
