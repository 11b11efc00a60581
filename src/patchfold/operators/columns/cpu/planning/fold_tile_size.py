"""Size the tiles of `FoldTiles` for the cache, and lay out their totals and halos in scratch."""

import math

from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.transposing import SCALAR, MicroTile
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.fold_schedule import Carry, Reorder, Scratch
from patchfold.operators.columns.cpu.kernels.fold_taps import most_shift
from patchfold.operators.columns.cpu.planning import costs
from patchfold.operators.columns.cpu.planning.fold_staging import WindowStagePlanner
from patchfold.operators.columns.cpu.planning.fold_strategy import Strategy
from patchfold.operators.columns.cpu.planning.tuning import Tuning, padded_pitch, round_up, scratch_offsets

# Taller windows have long enough rows of taps to be clipped, and would not fit a tile.
CARRIED_EXTENT = 16
# Each plane of a tile is written as one piece, and shorter ones lose too much to the lines that they share.
_RING_PIECE = 1536
# A run of fewer bytes, if it is added by itself, is slowed by finding its row in a ring.
_RING_RUN = 128
# Among so many tiles in a row, the few at its ends do not count.
_MANY_TILES = 32
# Up to this many phases are merged by shuffling whole vectors.
_SHUFFLED_PHASES = 4
# A plane this short leaves the micro-tiles of a transposition part empty, unless the phases join it.
_JOINED_BYTES = 48


class TilePlanner:
    def __init__(self, strategy: Strategy, tuning: Tuning, carries: bool) -> None:
        self.strategy, self.tuning, self.problem = strategy, tuning, strategy.problem
        self.carries = carries  # whether a tile may hand rows on to the next
        self.recycles = carries and strategy.large and self._recycles()
        # Tiles follow the columns: an axis stands where its window loop does.
        kept = (loop for loop in strategy.nest.order if loop.role != "tap")
        self.order = tuple(Loop("element", loop.dim) if loop.role == "window" else loop for loop in kept)
        self.counts = {loop: strategy.count(loop) for loop in self.order}
        # Planes that lie far apart in the columns gain nothing from sharing a tile, so they are cut first.
        apart = [x for x in self.order if x.role == "plane" and abs(strategy.cols(x)) >= tuning.read_ahead]
        self.sizes = {loop: self.counts[loop] for loop in (*apart, *self.order)}
        self.stage = WindowStagePlanner(strategy, self.sizes, tuning)
        self._cut(apart)

    def is_whole(self, loop: Loop | None) -> bool:
        return loop is None or self.sizes[loop] == self.counts[loop]

    def _recycles(self) -> bool:
        """Whether the epilogue is to clear the totals. It can if it goes through them a row at a time."""
        strategy = self.strategy
        by_rows = strategy.store_along == strategy.depth and not (strategy.transposes or strategy.disjoint)
        run = strategy.row_span.axis.kernel * abs(strategy.row_span.tap)
        short = strategy.nest.major.role == "tap" and run < _RING_RUN and not strategy.groups
        return by_rows and not short

    def _cut(self, apart: list[Loop]) -> None:
        strategy, tuning = self.strategy, self.tuning

        def excess(budget: int) -> float:
            return max(self.pitches()[1] / budget, self.traffic / tuning.tile_traffic, self.stage.excess())

        costs.cut(self.sizes, excess, self._cost, self.problem, strategy.nest, tuning)
        first, span = Loop("element", 0), self.problem.spans[0]
        if strategy.groups and self.recycles and self._may_carry():  # The ring is then best kept in L1.
            rows = round_up(math.ceil(_RING_PIECE / max(1, abs(span.image))), span.axis.stride)
            self.sizes[first] = min(self.sizes[first], rows)
        for loop in loops.loops_of(self.problem, "element"):
            # Tiles that start alike share their divisors, and fused taps need them to start in one phase.
            stride, size = self.problem.spans[loop.dim].axis.stride, self.sizes[loop]
            if not self.is_whole(loop) and (size > stride or (strategy.fused and loop == strategy.row)):
                self.sizes[loop] = min(self.counts[loop], max(stride, size - size % stride))
        if strategy.transposes:  # Channels go in whole vectors.
            depth = strategy.patch[0]
            self.sizes[depth] = min(self.counts[depth], round_up(self.sizes[depth], strategy.run_lanes(())))
        if self.carry() is not None:  # Tiles that hand rows on follow each other.
            if not all(map(self.is_whole, self.order[self.order.index(first) + 1 :])):
                self.order = (*(loop for loop in self.order if loop != first), first)
        elif strategy.types.needs_divisor and not self._mostly_alike():
            # Then the planes at one place follow each other, and its divisors are made once.
            self.order = (*(loop for loop in self.order if loop not in apart), *apart)

    def _mostly_alike(self) -> bool:
        """Whether nearly every tile has the divisors of the one before."""
        cut = [loop for loop in self.order if loop.role == "element" and not self.is_whole(loop)][-1:]
        return all(
            self.sizes[loop] % self.problem.spans[loop.dim].axis.stride == 0
            and self.counts[loop] >= _MANY_TILES * self.sizes[loop]
            for loop in cut
        )

    @property
    def traffic(self) -> int:
        """A tile's share of the columns."""
        return self.problem.cols_bytes * math.prod(self.sizes.values()) // self.problem.image_elements

    def entries(self) -> dict[Loop, float]:
        """The rounds that each loop over the columns makes for a tile, on average."""
        strategy, order, carried = self.strategy, self.strategy.cols_order, self._carried_rows()
        rounds: dict[Loop, float] = {loop: size for loop, size in self.sizes.items() if loop.role == "plane"}
        for dim, span in enumerate(self.problem.spans):
            axis, size = span.axis, self.sizes[Loop("element", dim)]
            tap, window = Loop("tap", dim), Loop("window", dim)
            own = axis.windows * size / axis.size
            if size == axis.size or order.index(tap) < order.index(window) or (carried and dim == 0):
                reaching = max(own, 1)
            else:
                reaching = max(1, min(axis.windows, own + max(0, axis.extent / axis.stride - 1)))
            rounds[window] = reaching
            whole = strategy.stages or dim in strategy.with_halo
            rounds[tap] = axis.kernel * (1 if whole else min(1, own / reaching))
        return rounds

    def _cost(self) -> float:
        """The time that the present tiles take, over that of moving both arrays once."""
        strategy, problem, entries, sizes = self.strategy, self.problem, self.entries(), self.sizes
        read = [(count, strategy.cols(loop)) for loop, count in entries.items()]
        written = [(count, strategy.image(loop)) for loop, count in sizes.items()]
        each_tile = costs.TILE + costs.access(read, strategy.types.cols.itemsize, costs.READ_PIECE)
        each_tile += costs.access(written, strategy.types.image.itemsize, costs.WRITTEN_PIECE)
        depth, major = 1 if strategy.depth is None else sizes[strategy.depth], strategy.nest.major
        runs = math.prod(sizes.values()) / self._finished_run()
        if major.role == "window" or major.dim not in strategy.with_halo or strategy.transposes:
            taps_at_once = strategy.row_shape.most_taps if strategy.fused else 1
            runs += math.prod(entries.values()) / (max(1, entries[major]) * depth * taps_at_once)
        # Only what a halo adds to scratch: the rest is the same for every tile.
        each_tile += costs.SCRATCH * (self._cleared_bytes() - math.prod(sizes.values()) * strategy.itemsize)
        share = math.prod(sizes.values()) / problem.image_elements
        return (each_tile + costs.RUN * runs) / share / (problem.image_bytes + problem.cols_bytes)

    def _cleared_bytes(self) -> float:
        """Of scratch, that count against a tile. Groups keep to a few rows of their ring, however large."""
        own, size = self.sizes[Loop("element", 0)], self.pitches()[1]
        return size * own / (own + self._carried_rows()) if self.recycles and self.strategy.groups else size

    def _finished_run(self) -> int:
        """How many elements of the image are written in one loop."""
        along, row = self.strategy.store_along, self.sizes[self.strategy.row]
        return row if along is None else self.sizes[along] * (row if self.dense_rows() else 1)

    def dense_rows(self) -> bool:
        """Whether a row's elements, and the plane that they are finished along, are one run in the image."""
        along = self.strategy.store_along
        if along is None or not self.is_whole(along):
            return False
        plane = self.problem.planes[along.dim]
        return not plane.bias and self.strategy.row_span.image == plane.size * plane.image

    def reorder(self) -> Reorder | None:
        strategy, depth = self.strategy, self.strategy.depth
        across = None if strategy.store_along == depth else strategy.store_along or depth
        if across is None and strategy.phases <= _SHUFFLED_PHASES:
            return None
        finished = self._finishes_first(across)
        word = strategy.types.image.itemsize if finished else strategy.itemsize
        if across is None or across != depth:
            return self._merging(across, word, finished)
        cells, planes = self.sizes[strategy.row], self.sizes[across]
        micro = MicroTile.of(cells, planes, word, strategy.target.vector_bytes, self.is_whole(across))
        pitch = strategy.baking.size(padded_pitch(cells * word))
        return Reorder(across, micro or SCALAR, pitch, finished, None)

    def _merging(self, across: Loop | None, word: int, finished: bool) -> Reorder:
        """Of the phases, of a plane that the image has innermost, or of both."""
        strategy, cells = self.strategy, max(self._phase_cells(), _SHUFFLED_PHASES)
        planes = 1 if across is None else self.sizes[across]
        joins = strategy.phases > 1 and 1 < planes * word <= _JOINED_BYTES and across is not None
        fields = planes * (strategy.phases if joins or across is None else 1)
        packed = across is None or joins or (self.is_whole(across) and strategy.phases == 1)
        micro = MicroTile.of(cells, fields, word, strategy.target.vector_bytes, packed)
        pitch = (fields if across is None else planes) * word
        # Compiled in, it saves a register for each record of a micro-tile.
        known = joins or (strategy.large and self.is_whole(across))
        pitch = pitch if known else strategy.baking.step(pitch)
        return Reorder(across, micro or SCALAR, pitch, finished, planes if joins else None)

    def _finishes_first(self, across: Loop | None) -> bool:
        """That saves transposing wide totals, or divisors. It cannot use what lies in the image's order."""
        types = self.strategy.types
        saves = types.image.itemsize < self.strategy.itemsize or (types.needs_divisor and across is not None)
        fits = types.image.itemsize <= self.strategy.itemsize
        return saves and fits and types.bias is None and not types.arithmetic.accumulate

    @property
    def short_plane_bytes(self) -> int:
        """One plane's columns, if they are contiguous and each tap has too few for a stream, or 0."""
        problem, strategy = self.problem, self.strategy
        in_place = strategy.fused and not strategy.stages
        if not (problem.planes and in_place and strategy.large):
            return 0
        per_plane = problem.cols_bytes // math.prod(plane.size for plane in problem.planes)
        per_tap = per_plane // math.prod(span.axis.kernel for span in problem.spans)
        return per_plane if problem.planes[-1].cols == per_plane and per_tap <= self.tuning.stream else 0

    def holds_padding(self, loop: Loop) -> bool:
        """Whether an axis with a halo is uncut, and scratch can hold all of its padding."""
        axis = self.problem.spans[loop.dim].axis
        return self.is_whole(loop) and max(axis.before, axis.overhang) < axis.extent

    def carry(self) -> Carry | None:
        """Clipping windows to a tile would read "rows" in slivers, so they are added whole and handed on."""
        return Carry(0, self.strategy.baking.size(rows)) if (rows := self._carried_rows()) else None

    def breaks_up_patches(self) -> bool:
        """Whether the tile cuts their channels, or clips them along an axis between the first and last."""
        between = loops.loops_of(self.problem, "element")[1:-1]
        return not all(map(self.is_whole, [*(x for x in self.strategy.patch if x.role == "plane"), *between]))

    def follows_on(self) -> bool:
        """Whether the columns of each tile start where those of the last one end."""
        inner = self.order[self.order.index(Loop("element", 0)) + 1 :]
        return self.carry() is not None and bool(inner) and all(map(self.is_whole, inner))

    def _carried_rows(self) -> int:
        first, axis = Loop("element", 0), self.problem.spans[0].axis
        if self.is_whole(first) or not self._may_carry():
            return 0
        # A tile of whole strides always ends so many rows after the start of its last window.
        strides = self.sizes[first] >= axis.stride and not self.strategy.transposes
        return axis.extent - 1 - strides * ((axis.before - 1) % axis.stride)

    def _may_carry(self) -> bool:
        order, axis = self.strategy.nest.order, self.problem.spans[0].axis
        return (
            self.carries
            and self.strategy.row.dim > 0
            and order.index(Loop("window", 0)) < order.index(Loop("tap", 0))
            and axis.stride < axis.extent <= CARRIED_EXTENT
        )

    def _cells(self, loop: Loop, carried: int = 0) -> int:
        """How many of a plane or an axis scratch holds."""
        if loop.role == "plane" or loop.dim not in self.strategy.with_halo:
            return self.sizes[loop] + carried
        axis = self.problem.spans[loop.dim].axis
        if self.holds_padding(loop):
            return max(axis.reach, axis.before + axis.size)
        return self.sizes[loop] + 2 * (axis.extent - 1)

    def _phase_cells(self) -> int:
        strategy = self.strategy
        cells = -(-self._cells(strategy.row) // strategy.phases)
        return round_up(cells, strategy.lanes) if strategy.fused else cells  # Fused taps add whole vectors.

    def pitches(self) -> tuple[dict[Loop, int], int]:
        """The totals' pitches and size. From the inside: depth, the row's axis, other axes, other planes."""
        strategy, depth = self.strategy, self.strategy.depth
        first, carried_rows = Loop("element", 0), self._carried_rows()
        pitches = {} if depth is None else {depth: strategy.itemsize}
        pitches[strategy.row] = strategy.itemsize * (1 if depth is None else self.sizes[depth])
        size = pitches[strategy.row] * self._phase_cells() * strategy.phases
        for loop in reversed(loops.loops_of(self.problem, "plane", "element")):
            if loop in pitches:
                continue
            carried = carried_rows if loop == first else 0
            # Planes stay evenly spaced, so that one loop can visit them all.
            around_a_plane = any(inner.role == "plane" and inner != depth for inner in pitches)
            aligned = round_up(size, LINE) if carried or self.recycles or strategy.groups else size
            pitches[loop] = size if around_a_plane else padded_pitch(aligned)
            size = pitches[loop] * self._cells(loop, carried)
        return pitches, size

    def scratch(self) -> tuple[Scratch, int]:
        """The parts of scratch, and its size."""
        strategy, (pitches, tile_bytes) = self.strategy, self.pitches()
        planes = [pitch for loop, pitch in pitches.items() if loop.role == "plane" and loop != strategy.depth]
        plane_bytes = min(planes, default=tile_bytes)
        phase_pitch = pitches[strategy.row] * self._phase_cells()
        reorder = self.reorder()
        across = self.sizes[reorder.across] if reorder and reorder.across else 1
        row_bytes = (self._phase_cells() * strategy.itemsize + 2 * LINE) * strategy.phases * across
        row_bytes = round_up(row_bytes, LINE) if reorder or strategy.phases > 1 else 0
        masks = phase_pitch + most_shift(strategy.row_shape) * strategy.itemsize if strategy.fused else 0
        divisor_bytes = plane_bytes * strategy.types.needs_divisor
        parts = masks, 2 * row_bytes, divisor_bytes, tile_bytes, self.stage.room()
        offsets = scratch_offsets(parts, strategy.itemsize)
        size = strategy.baking.size
        scratch = Scratch(
            masks=offsets[0],
            rows=size(offsets[1]),
            divisors=size(offsets[2]),
            totals=size(offsets[3]),
            staged=RuntimeArg(offsets[4] + self.stage.margin()),
            row_bytes=size(row_bytes),
            plane_bytes=RuntimeArg(plane_bytes),
            phase_pitch=size(phase_pitch),
            tile_bytes=RuntimeArg(tile_bytes),
        )
        return scratch, offsets[-1]
