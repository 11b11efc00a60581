"""Plan `FoldDirect` for the patches of "rows": its tile, its prefetches, and whether to transpose them."""

import math

from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.cpu.transposing import SCALAR, MicroTile
from patchfold.codegen.cpu.writer import BURST_BYTES
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.tiles import tile_count
from patchfold.core.view import byte_span, contiguous_strides
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.fold_direct import FoldDirect, PatchesAhead, PatchStage
from patchfold.operators.columns.cpu.planning import costs
from patchfold.operators.columns.cpu.planning.direct_sums import VECTORS, SumsPlanner, suits
from patchfold.operators.columns.cpu.planning.fold_tile_size import CARRIED_EXTENT
from patchfold.operators.columns.cpu.planning.tuning import Tuning, padded_pitch, round_up, ruled_out
from patchfold.operators.columns.narrowing import most_contributions
from patchfold.operators.columns.problem import Plane, Problem

# Longer runs are added as they lie in less time than it takes to transpose them.
_MOST_STAGED_RUN_BYTES = 12
# So are these, if they are only copied and a patch has many.
_COPIED_RUN_BYTES = 8
# Beyond so many entries for each element, FoldTiles transposes less, or keeps what it transposes in L1.
_MOST_STAGED_ENTRIES = 4
# A large tile is transposed so many channels at a time, which fill whole micro-tiles and stay in L1.
_STAGED_CHANNELS = 8
# Overlapping runs are read so far out of order that only the prefetches make streams, of which one is slow.
_STREAMS = 4
# A run is loaded once for each vector that it lies on. Beyond so many loads for a vector of the result,
# FoldTiles is the faster: it loads each run once.
_MOST_RUN_LOADS = 5.5
# A wider vector counts as one of this size. FoldTiles gains no more from its width than FoldDirect does.
_COUNTED_BYTES = 32
# So it is beyond so many entries for each element, if its tile can hold whole patches and sum them in groups.
_GROUPED_ENTRIES, _GROUPED_PATCH_BYTES = 2, 2560


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    """A job, if the problem suits."""
    problem = _with_channels(problem)
    objections = {
        'the columns are neither contiguous "rows" nor "columns"': not _is_dense(problem),
        "the patches are not in the processor's byte order": not problem.cols.dtype.isnative,
        "FoldTiles is faster on small patches that overlap much": _suits_groups(problem, tuning),
    }
    if ruled_out("FoldDirect", objections):
        return None
    stages = _pays_to_stage(problem)
    if not suits(_as_columns(problem, None), tuning, runs=not stages):
        return None
    if not (stages or _pays_in_place(SumsPlanner(problem, target, tuning, runs=True))):
        return None
    planner = _Planner(problem, target, tuning)
    if not planner.cut(stages):
        return None
    return planner.staged() if stages else planner.in_place()


def _with_channels(problem: Problem) -> Problem:
    """The last plane lies within a patch, even if there is only one channel."""
    one_channel = math.prod(span.axis.kernel for span in problem.spans) * problem.cols.dtype.itemsize
    if problem.planes and problem.planes[-1].cols <= one_channel:
        return problem
    return problem._replace(planes=(*problem.planes, Plane(1, 0, one_channel)))


def _is_dense(problem: Problem) -> bool:
    channels = Loop("plane", len(problem.planes) - 1)
    nested = [*loops.loops_of(problem, "window"), channels, *loops.loops_of(problem, "tap")]
    counts = [loops.count_of(problem, loop) for loop in nested]
    strides = zip(nested, counts, contiguous_strides(counts, problem.cols.dtype.itemsize), strict=True)
    return all(count == 1 or loops.cols_stride(problem, loop) == stride for loop, count, stride in strides)


def _suits_groups(problem: Problem, tuning: Tuning) -> bool:
    first, row, channels = problem.spans[0].axis, problem.spans[-1].axis, problem.planes[-1]
    return (
        len(problem.spans) > 1
        and first.stride < first.extent <= CARRIED_EXTENT
        and row.stride < row.kernel == row.extent
        and _MOST_STAGED_RUN_BYTES <= row.kernel * problem.cols.dtype.itemsize <= tuning.grouped_run
        and channels.size * channels.cols <= _GROUPED_PATCH_BYTES
        and problem.cols_elements > _GROUPED_ENTRIES * problem.image_elements
    )


def _pays_to_stage(problem: Problem) -> bool:
    run, channels = problem.spans[-1].axis.kernel * problem.cols.dtype.itemsize, problem.planes[-1]
    copied = most_contributions(problem) == 1 and channels.size * channels.cols > LINE
    short = run < _COPIED_RUN_BYTES if copied else run <= _MOST_STAGED_RUN_BYTES
    return short and problem.cols_elements <= _MOST_STAGED_ENTRIES * problem.image_elements


def _pays_in_place(sums: SumsPlanner) -> bool:
    problem, row = sums.problem, sums.row
    lanes = min(sums.lanes, _COUNTED_BYTES // sums.itemsize)
    loads = problem.cols_elements / problem.image_elements * (lanes + row.kernel - 1) / row.kernel
    fits = sums.vectors <= VECTORS and sums.group * problem.image.dtype.itemsize <= BURST_BYTES
    objections = {
        "the runs of one axis are long enough for FoldTiles": len(problem.spans) < 2,
        "the runs are dilated, or of only one or two taps": row.dilation > 1 or row.kernel <= 2,
        "the columns have a negative stride": any(plane.cols < 0 for plane in problem.planes),
        "the windows overlap too much": loads > _MOST_RUN_LOADS,
        "too many vectors pass before the windows lie on them alike": not fits,
    }
    return not ruled_out("FoldDirect", objections)


def _as_columns(problem: Problem, pitch: int | None) -> Problem:
    """With the strides that its patches have once transposed, to entries that lie ``pitch`` bytes apart."""
    axes, itemsize = [span.axis for span in problem.spans], problem.cols.dtype.itemsize
    windows = contiguous_strides([axis.windows for axis in axes], itemsize)
    counts = [plane.size for plane in problem.planes] + [axis.kernel for axis in axes]
    outer = contiguous_strides(counts, pitch or windows[0] * axes[0].windows)
    return problem.moved("cols", problem.cols, (*outer, *windows))


class _Planner:
    """``tile`` counts channels, and strides along the first axis."""

    def __init__(self, problem: Problem, target: Target, tuning: Tuning) -> None:
        self.problem, self.target, self.tuning = problem, target, tuning
        self.first, self.itemsize = problem.spans[0].axis, problem.cols.dtype.itemsize
        self.taps = math.prod(span.axis.kernel for span in problem.spans)
        self.channels, self.cells = Loop("plane", len(problem.planes) - 1), Loop("element", 0)
        channels, cells = problem.planes[-1].size, -(-self.first.size // self.first.stride)
        self.whole = {self.channels: channels, self.cells: cells}
        self.tile, self.patch_bytes = dict(self.whole), channels * self.taps * self.itemsize

    def cut(self, stages: bool) -> bool:
        """Whether there is a tile that fits, and is worth using."""
        # A tile is in L2 beside the next one. If it is transposed, only whole patches earn the most room.
        budgets = [self.tuning.tile // share for share in (4, 2, 1)]
        cost = costs.fit(self.tile, budgets, self._excess, self._cost)
        if stages and self._is_large() and self._fields * self.itemsize < self.patch_bytes:
            self.tile.update(self.whole)
            cost = costs.fit(self.tile, budgets[:2], self._excess, self._cost)
        poor = cost > self.tuning.poor_tile
        return not ruled_out("FoldDirect", {"no tile that fits the cache moves long enough runs": poor})

    def _is_large(self) -> bool:
        """Whether the tile leaves no room for a transposed copy of all of it."""
        return self._excess(self.tuning.tile // 2) > 1

    @property
    def _windows(self) -> int:
        """The most that reach a tile."""
        axis = self.first
        spanned = self.tile[self.cells] * axis.stride - 1 + axis.before % axis.stride
        reaching = spanned // axis.stride + 1 + (axis.extent - 1 - axis.before % axis.stride) // axis.stride
        return min(axis.windows, reaching) * math.prod(span.axis.windows for span in self.problem.spans[1:])

    @property
    def _fields(self) -> int:
        return self.tile[self.channels] * self.taps

    @property
    def _rows(self) -> int:
        return min(self.first.size, self.tile[self.cells] * self.first.stride)

    def _excess(self, budget: int) -> float:
        return self._windows * self._fields * self.itemsize / budget

    def _cost(self) -> float:
        """The time that the present tiles take, over that of moving both arrays once."""
        problem = self.problem
        read = [(self._windows, self.patch_bytes), (self._fields, self.itemsize)]
        written = [(self.tile[self.channels], problem.planes[-1].image), (self._rows, problem.spans[0].image)]
        written += [(span.axis.size, span.image) for span in problem.spans[1:]]
        each_tile = costs.TILE + costs.access(read, self.itemsize, costs.READ_PIECE)
        each_tile += costs.access(written, problem.image.dtype.itemsize, costs.WRITTEN_PIECE)
        tiles = math.prod(plane.size for plane in problem.planes[:-1]) * tile_count(self.whole, self.tile)
        return each_tile * tiles / (problem.image_bytes + problem.cols_bytes)

    def _sums(self, problem: Problem, runs: bool) -> SumsPlanner:
        sums = SumsPlanner(problem, self.target, self.tuning, runs)
        sums.tiles |= (
            dict.fromkeys(loops.loops_of(problem, "plane"), 1) | self.tile | {self.cells: self._rows}
        )
        return sums

    def in_place(self) -> CpuJob:
        sums = self._sums(self.problem, runs=True)
        _, end = byte_span(*self.problem.dimensions("cols"), self.itemsize)
        made = sums.made(RuntimeArg(end - sums.overrun), None)
        schedule = FoldDirect(made, sums.planes(self.problem), patches=self._ahead(sums.steps(made), 0))
        return CpuJob(schedule, tile_count(sums.counts, sums.tiles), sums.scratch_bytes)

    def staged(self) -> CpuJob:
        """Half of the next tile is prefetched while this one is transposed, and half while it is summed."""
        windows, channels = self._windows, self.tile[self.channels]
        at_once = min(channels, _STAGED_CHANNELS) if self._is_large() else channels
        fields = at_once * self.taps
        pitch = padded_pitch(round_up(windows * self.itemsize, LINE))
        sums = self._sums(_as_columns(self.problem, pitch), runs=False)
        made, row = sums.made(None, None), sums.row
        # Loads start before a tile's first window, and end after its last.
        reach = row.extent + row.before + max(-row.overhang, 0)
        margin = round_up(reach * self.itemsize + sums.overrun, LINE)
        offset = round_up(sums.scratch_bytes, LINE) + margin
        whole = fields * self.itemsize == self.patch_bytes
        micro = MicroTile.of(windows, fields, self.itemsize, self.target.vector_bytes, whole) or SCALAR
        steps = -(-windows // micro.records) * -(-fields // micro.fields) * -(-channels // at_once)
        lines = math.ceil(self._lines / 2 / steps)
        stage = PatchStage(
            RuntimeArg(offset), RuntimeArg(pitch), self.taps, RuntimeArg(at_once), micro, RuntimeArg(lines)
        )
        ahead = self._ahead(sums.steps(made), lines * steps)
        schedule = FoldDirect(made, sums.planes(self.problem), patches=ahead, stage=stage)
        return CpuJob(schedule, tile_count(sums.counts, sums.tiles), offset + fields * pitch + margin)

    @property
    def _pieces(self) -> tuple[int, int, int]:
        """The length, pitch and number of those that a tile has of the columns."""
        length = self._fields * self.itemsize
        if length == self.patch_bytes:
            return self._windows * length, self._windows * length, 1
        return length, self.patch_bytes, self._windows

    @property
    def _lines(self) -> int:
        length, _, count = self._pieces
        return count * (-(-length // LINE) + 1)

    def _ahead(self, steps_in_plane: int, prefetched: int) -> PatchesAhead:
        steps = steps_in_plane * self.tile[self.channels] * self._rows / self.first.size
        lines = math.ceil(max(0, self._lines - prefetched) / steps)
        length, pitch, count = self._pieces
        streams = _STREAMS if not prefetched and most_contributions(self.problem) > 1 else 1
        if count == 1:  # Then each stream takes a part of it.
            length = pitch = -(-length // streams)
        return PatchesAhead(
            self.patch_bytes, RuntimeArg(length), RuntimeArg(pitch), RuntimeArg(lines), streams
        )
