"""Plan `UnfoldTiles`: its tile sizes, whether it stages the image, and how it stores."""

import functools
import itertools
import math
from typing import cast

from patchfold.codegen.cpu.frame import CpuJob, Tiling
from patchfold.codegen.cpu.memory import SHUFFLED_STEPS
from patchfold.codegen.cpu.target import LINE, PAGE, Target
from patchfold.codegen.cpu.writer import BURST_BYTES, LINED_RUN_BYTES
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import floor_power_of_two
from patchfold.core.tiles import shrink, tile_count
from patchfold.core.view import byte_span
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.unfold_stage import STAGE_OFFSET, LoopLevel
from patchfold.operators.columns.cpu.kernels.unfold_tiles import Shifts, UnfoldTiles
from patchfold.operators.columns.cpu.nest import nest_of
from patchfold.operators.columns.cpu.planning import costs
from patchfold.operators.columns.cpu.planning.tuning import Baking, Tuning, contiguous_bytes
from patchfold.operators.columns.cpu.planning.unfold_staging import ImageStagePlanner, SourceSteps
from patchfold.operators.columns.problem import Problem

# Shorter runs are faster from scratch, where a whole vector may be read whatever their length.
_DIRECT_RUN_BYTES = 32
# Unless each element is copied at most so often, which does not repay staging it.
_SHORT_RUN_COPIES = 2
# The writer's check before each burst should serve about this much.
_GROUP_BYTES = 640
# Staging a large image pays if each element is then copied more often than this.
_STAGED_COPIES = 4
# Sooner if runs are this short: in place, each has a prefetch of its own, and a ragged one takes two copies.
_TINY_RUN_BYTES = 8
# A tile of a fresh result may take only some of the taps, but enough to copy each staged element so often.
_FRESH_COPIES = 16
# Fewer would leave some of a large machine's threads idle.
_LEAST_TILES = 16
# The lines that an L1 cache keeps of those that lie whole pages apart.
_WAYS = 8


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob:
    return _Planner(problem, target, tuning).job()


class _Planner:
    def __init__(self, problem: Problem, target: Target, tuning: Tuning) -> None:
        self.problem, self.nest = nest_of(problem)
        self.tuning, self.baking, self.itemsize = (
            tuning,
            Baking.of(self.problem, tuning),
            problem.cols.dtype.itemsize,
        )
        self.counts = {loop: loops.count_of(self.problem, loop) for loop in self.nest.order}
        self.shifts = self._shifts()
        if self.shifts is not None:
            self.counts[self.nest.order[self.shifts.level]] = self.shifts.stride
        self.tiles = dict(self.counts)
        self.staging = ImageStagePlanner(
            self.problem, self.nest, self.tiles, self.shift_count, target, tuning
        )

    @property
    def shift_count(self) -> int:
        return 1 if self.shifts is None else self.shifts.most

    def _shifts(self) -> Shifts | None:
        """Taps a stride apart read the same elements, so a tile that has them all transposes those once."""
        major, axis = self.nest.major, self.problem.spans[self.nest.major.dim].axis
        is_wide = self.tuning.wide_stride <= axis.stride * self.itemsize
        overlaps = axis.stride < axis.kernel <= _FRESH_COPIES * axis.stride  # Shifts are never cut.
        is_plain = major.role == "window" and self.nest.depth is None and axis.dilation == 1
        if not (is_wide and overlaps and is_plain and self.tuning.is_large(self.problem)):
            return None
        return Shifts(self.nest.order.index(Loop("tap", major.dim)), axis.kernel, axis.stride)

    def job(self) -> CpuJob:
        large = self.tuning.is_large(self.problem)
        direct = self._reads_in_place(large)
        is_fresh = large and self.problem.cols.fresh and not direct
        if is_fresh:
            self._keep_to_few_pages()
        if not (is_fresh and self._is_one_whole_plane()):
            self._cut(direct, large)
        run = 2 if self._merges(direct) else 1
        inward = [(self.counts[x], self.tiles[x], abs(self._cols(x))) for x in reversed(self.nest.order)]
        pieces = contiguous_bytes(inward, self.itemsize)
        # Short runs of a staged patch are quickest through the streaming writer's buffer in any case.
        is_simple = direct or self.nest.major.role == "window" or pieces[run - 1] >= LINED_RUN_BYTES
        in_memory = large and not (is_simple and self.tuning.stays_cached(self.problem))
        sources, stage = self.staging.stage(in_memory) if not direct else ({}, None)
        streaming = in_memory and self._streams(direct, pieces[run - 1], pieces[-1])
        short = streaming and pieces[run - 1] < LINED_RUN_BYTES
        burst = sum(size <= BURST_BYTES for size in pieces) if short else 0
        extends = 0 < burst < len(pieces) and self._cols(self.nest.order[-burst - 1]) == pieces[burst - 1]
        group = floor_power_of_two(max(1, _GROUP_BYTES // pieces[burst - 1])) if extends else 1
        levels = tuple(self._level(loop, sources.get(loop)) for loop in self.nest.order)
        lowest, end = byte_span(*self.problem.dimensions("image"), self.itemsize)
        schedule = UnfoldTiles(
            image=self.problem.image.dtype,
            cols=self.problem.cols.dtype,
            levels=levels,
            shifts=self.shifts,
            run=run,
            streaming=streaming,
            burst=burst,
            group=group,
            stage=stage,
            prefetches=in_memory and not (stage and stage.reads_ahead),
            writes_ahead=large and not (streaming or direct),
            readable=(RuntimeArg(lowest), RuntimeArg(end)) if direct and streaming and not burst else None,
        )
        scratch = STAGE_OFFSET + (0 if stage is None else cast("int", stage.size)) + 2 * LINE
        return CpuJob(schedule, tile_count(self.counts, self.tiles), scratch)

    def _streams(self, direct: bool, run: int, piece: int) -> bool:
        """Given the bytes of a run, and of a contiguous piece of the result."""
        is_columns = self.nest.major.role == "window"
        # Only a buffer lets a run be copied as one vector if its length is not yet known, or short and odd.
        ragged = run < LINE and is_columns and not self.baking.tiny
        ragged |= not direct and run < 2 * _TINY_RUN_BYTES and run.bit_count() > 1
        spread = self._span() > max(self.tuning.fresh_span, piece)
        even_if_fresh = (
            ragged or spread or (is_columns and self.tuning.streams_columns and run < self.tuning.fresh_piece)
        )
        aligned = self.problem.alignment("cols") >= self.itemsize
        return aligned and self.tuning.streams(self.problem, piece, even_if_fresh)

    def _cut(self, direct: bool, large: bool) -> None:
        if large or not direct:
            excess = functools.partial(self._excess, direct)
            is_copy = direct and self.counts[self.nest.order[-1]] * self.itemsize >= _DIRECT_RUN_BYTES
            cost = functools.partial(
                self._cost, costs.READ_PIECE * (self.tuning.slow_starts if is_copy else 1)
            )
            costs.cut(self.tiles, excess, cost, self.problem, self.nest, self.tuning)
        # Even a call that is only just worth its threads should have tiles for all of them.
        traffic = min(
            self.tuning.tile_traffic, max(self.problem.cols_bytes // 32, self.tuning.tile_traffic // 8)
        )
        cuts = [(loop, 1) for loop in self.nest.order]
        shrink(self.tiles, cuts, lambda: self._entries() * self.itemsize <= traffic)

    def _entries(self) -> int:
        return math.prod(self.tiles.values()) * self.shift_count

    def _cols(self, loop: Loop) -> int:
        return loops.cols_stride(self.problem, loop)

    def _span(self) -> int:
        """The bytes of the result from a tile's first entry to its last."""
        tiles = dict(self.tiles)
        if self.shifts is not None:
            tiles[self.nest.order[self.shifts.level]] += self.shifts.kernel - self.shifts.stride
        return sum((tile - 1) * abs(self._cols(loop)) for loop, tile in tiles.items())

    def _is_one_whole_plane(self) -> bool:
        """Then a fresh result is filled in order, which is worth a tile in the last-level cache."""
        is_one = all(tile == 1 for loop, tile in self.tiles.items() if loop.role == "plane")
        is_shared = tile_count(self.counts, self.tiles) >= _LEAST_TILES
        fits = self.staging.size() <= self.tuning.fresh_tile
        return self.nest.major.role == "window" and is_one and is_shared and fits

    def _keep_to_few_pages(self) -> None:
        """Cut the outer loops, so that a fresh page is filled soon after it is cleared, and by one thread."""
        floors: list[tuple[Loop, int]] = []
        inner, copies = (self.nest.major.role, "plane"), float(_FRESH_COPIES)
        for loop in itertools.dropwhile(lambda x: x.role in inner, reversed(self.nest.order)):
            floor = 1
            if loop.role == "tap":
                axis = self.problem.spans[loop.dim].axis
                floor = math.ceil(copies * axis.stride)
                copies /= max(1, min(floor, axis.kernel) / axis.stride)
            floors.insert(0, (loop, floor))
        shrink(self.tiles, floors, lambda: self._span() <= self.tuning.tile_traffic)

    def _reads_in_place(self, large: bool) -> bool:
        innermost = self.nest.order[-1]
        length = self.counts[innermost] * (self.counts[self.nest.major] if self._merges(direct=True) else 1)
        step = loops.image_stride(self.problem, innermost)
        copies = self.problem.cols_elements / max(1, self.problem.image_elements)
        if large:  # Reading in place lets the reads and the writes overlap.
            tiny = length * self.itemsize <= _TINY_RUN_BYTES
            few = copies <= (_SHORT_RUN_COPIES if tiny else _STAGED_COPIES)
            ragged = tiny and length.bit_count() > 1
            dense = step == self.itemsize == self._cols(innermost)
            return few and dense and not (self.staging.padded or ragged or self._evicts_itself(length))
        dense = abs(step) == self.itemsize
        # Staging prepares elements for several taps to read; with one tap it would only be a second copy.
        once = all(span.axis.kernel == 1 for span in self.problem.spans) and self.nest.depth is None
        once = once and abs(step) <= SHUFFLED_STEPS * self.itemsize
        is_cheap = copies <= _SHORT_RUN_COPIES or length * self.itemsize >= _DIRECT_RUN_BYTES
        return not self.staging.padded and (once or (dense and is_cheap))

    def _evicts_itself(self, run: int) -> bool:
        """Whether a patch has more runs in one set of the L1 cache than it keeps for the next window."""
        sets, runs = {0}, 1
        for loop in itertools.takewhile(lambda x: x.role != "window", self.nest.order[-2::-1]):
            step, count = loops.image_stride(self.problem, loop), self.counts[loop]
            sets = {(first + at * step) % PAGE for first in sets for at in range(min(count, PAGE // LINE))}
            sets, runs = {offset - offset % LINE for offset in sets}, runs * count
        return run * self.itemsize < LINE // 2 and runs > _WAYS * len(sets)

    def _merges(self, direct: bool) -> bool:
        """Whether the depth and the loop around it are one run, in the result and in its source."""
        depth, major = self.nest.depth, self.nest.major
        if depth is None or self.nest.order[-2] != major or self.tiles[depth] < self.counts[depth]:
            return False
        sides = (loops.cols_stride, loops.image_stride) if direct else (loops.cols_stride,)
        return all(
            stride(self.problem, major) == self.counts[depth] * stride(self.problem, depth) > 0
            for stride in sides
        )

    def _excess(self, direct: bool, budget: int) -> float:
        """Read in place, a tile is only how far to prefetch, and a part of L2 is far enough."""
        return self.staging.size() / (self.tuning.tile // 4 if direct else budget)

    def _cost(self, read_piece: int) -> float:
        """The time that the present tiles take, over that of moving both arrays once."""
        problem, tiles, splits = self.problem, self.tiles, self.staging.splits()
        read = [(tile, problem.planes[x.dim].image) for x, tile in tiles.items() if x.role == "plane"]
        for each in splits:
            step = problem.spans[each.major.dim].image
            read += [(each.phases, each.phase_step * step), (each.cells, each.cell_step * step)]
        written = [(tile, self._cols(x)) for x, tile in tiles.items()]
        rows = math.prod(count for count, _ in read) / splits[-1].cells
        rows += self._entries() / tiles[self.nest.major]
        runs = rows / (1 if self.nest.depth is None else tiles[self.nest.depth])
        each_tile = costs.TILE + costs.RUN * runs + costs.access(read, self.itemsize, read_piece)
        each_tile += self.shift_count * costs.access(written, self.itemsize, costs.WRITTEN_PIECE)
        share = math.prod(tile / self.counts[x] for x, tile in tiles.items())
        return each_tile / share / (problem.image_bytes + problem.cols_bytes)

    def _level(self, loop: Loop, source: SourceSteps | None) -> LoopLevel:
        baking, innermost = self.baking, loop in (self.nest.order[-1], self.nest.major)
        tiling = baking.tiling(loop, self.counts[loop], self.tiles[loop], innermost)
        if loop == self.nest.major and tiling.tile is None and self.tuning.has_short_rows(self.problem, loop):
            tiling = Tiling(self.counts[loop])
        image, cols = baking.step(loops.image_stride(self.problem, loop)), self._cols(loop)
        step, period, carry = source or SourceSteps(image)
        fixed_cols = cols if self._in_patch(loop) else baking.size(cols)
        return LoopLevel(loop, tiling, fixed_cols, image, step, period, carry, backward=cols < 0)

    def _in_patch(self, loop: Loop) -> bool:
        """Whether a loop's stride in the result is the same for every image size."""
        inside = self.nest.order[self.nest.order.index(loop) + 1 :]
        return (
            not any(other.role == "window" and self.counts[other] > 1 for other in inside)
            and abs(self._cols(loop)) <= BURST_BYTES
        )
