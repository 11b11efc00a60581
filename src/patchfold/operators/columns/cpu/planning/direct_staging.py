"""Plan `FoldDirect` for small patches of "rows": the tile that it transposes, and its prefetches."""

import math

from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.cpu.transposing import SCALAR, MicroTile
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.tiles import tile_count
from patchfold.core.view import contiguous_strides
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.fold_direct import FoldDirect, PatchStage
from patchfold.operators.columns.cpu.planning import costs
from patchfold.operators.columns.cpu.planning.direct_sums import SumsPlanner, suits
from patchfold.operators.columns.cpu.planning.tuning import Tuning, padded_pitch, round_up, ruled_out
from patchfold.operators.columns.narrowing import most_contributions
from patchfold.operators.columns.problem import Plane, Problem

# Longer runs of "rows" are added as they lie in less time than it takes to transpose them.
_MOST_STAGED_RUN_BYTES = 12
# So are these, if they are only copied and a patch has many.
_COPIED_RUN_BYTES = 8
# Beyond so many entries for each element, FoldTiles transposes less, or keeps what it transposes in L1.
_MOST_STAGED_ENTRIES = 4


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    """A job, if the problem suits."""
    problem = _with_channels(problem)
    if not (_pays(problem) and suits(_as_columns(problem, None), tuning)):
        return None
    planner = _StagePlanner(problem, target, tuning)
    return planner.job() if planner.cut() else None


def _with_channels(problem: Problem) -> Problem:
    """The last plane lies within a patch, even if there is only one channel."""
    one_channel = math.prod(span.axis.kernel for span in problem.spans) * problem.cols.dtype.itemsize
    if problem.planes and problem.planes[-1].cols <= one_channel:
        return problem
    return problem._replace(planes=(*problem.planes, Plane(1, 0, one_channel)))


def _pays(problem: Problem) -> bool:
    itemsize, channels = problem.cols.dtype.itemsize, Loop("plane", len(problem.planes) - 1)
    nested = [*loops.loops_of(problem, "window"), channels, *loops.loops_of(problem, "tap")]
    counts = [loops.count_of(problem, loop) for loop in nested]
    strides = zip(nested, counts, contiguous_strides(counts, itemsize), strict=True)
    dense = all(count == 1 or loops.cols_stride(problem, loop) == stride for loop, count, stride in strides)
    run, patch = counts[-1] * itemsize, math.prod(counts[len(problem.spans) :]) * itemsize
    copied = most_contributions(problem) == 1 and patch > LINE and run >= _COPIED_RUN_BYTES
    entries = problem.cols_elements / problem.image_elements
    objections = {
        'the columns are neither contiguous "rows" nor "columns"': not dense,
        "the patches are not in the processor's byte order": not problem.cols.dtype.isnative,
        "the runs of a patch are long enough to add as they lie": copied or run > _MOST_STAGED_RUN_BYTES,
        "the windows overlap too much to transpose": entries > _MOST_STAGED_ENTRIES,
    }
    return not ruled_out("FoldDirect", objections)


def _as_columns(problem: Problem, pitch: int | None) -> Problem:
    """With the strides that its patches have once transposed, to entries that lie ``pitch`` bytes apart."""
    axes, itemsize = [span.axis for span in problem.spans], problem.cols.dtype.itemsize
    windows = contiguous_strides([axis.windows for axis in axes], itemsize)
    counts = [plane.size for plane in problem.planes] + [axis.kernel for axis in axes]
    outer = contiguous_strides(counts, pitch or windows[0] * axes[0].windows)
    return problem.moved("cols", problem.cols, (*outer, *windows))


class _StagePlanner:
    """``tile`` counts channels, and strides along the first axis."""

    def __init__(self, problem: Problem, target: Target, tuning: Tuning) -> None:
        self.problem, self.target, self.tuning = problem, target, tuning
        self.first, self.itemsize = problem.spans[0].axis, problem.cols.dtype.itemsize
        self.taps = math.prod(span.axis.kernel for span in problem.spans)
        self.channels, self.cells = Loop("plane", len(problem.planes) - 1), Loop("element", 0)
        self.whole = {
            self.channels: problem.planes[-1].size,
            self.cells: -(-self.first.size // self.first.stride),
        }
        self.tile, self.patch_bytes = dict(self.whole), problem.planes[-1].size * self.taps * self.itemsize

    def cut(self) -> bool:
        """Whether there is a tile that fits, and is worth using."""
        # A tile is in L2 three times: prefetched, being read, and transposed.
        budgets = self.tuning.tile // 4, self.tuning.tile // 2
        poor = costs.fit(self.tile, budgets, self._excess, self._cost) > self.tuning.poor_tile
        return not ruled_out("FoldDirect", {"no tile that fits the cache moves long enough runs": poor})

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

    def _excess(self, budget: int) -> float:
        return self._windows * self._fields * self.itemsize / budget

    def _cost(self) -> float:
        """The time that the present tiles take, over that of moving both arrays once."""
        problem, rows = self.problem, min(self.first.size, self.tile[self.cells] * self.first.stride)
        read = [(self._windows, self.patch_bytes), (self._fields, self.itemsize)]
        written = [(self.tile[self.channels], problem.planes[-1].image), (rows, problem.spans[0].image)]
        written += [(span.axis.size, span.image) for span in problem.spans[1:]]
        each_tile = costs.TILE + costs.access(read, self.itemsize, costs.READ_PIECE)
        each_tile += costs.access(written, problem.image.dtype.itemsize, costs.WRITTEN_PIECE)
        tiles = math.prod(plane.size for plane in problem.planes[:-1]) * tile_count(self.whole, self.tile)
        return each_tile * tiles / (problem.image_bytes + problem.cols_bytes)

    def job(self) -> CpuJob:
        pitch = padded_pitch(round_up(self._windows * self.itemsize, LINE))
        sums = SumsPlanner(_as_columns(self.problem, pitch), self.target, self.tuning)
        sums.tiles |= dict.fromkeys(loops.loops_of(self.problem, "plane"), 1) | self.tile
        sums.tiles[self.cells] = min(self.first.size, self.tile[self.cells] * self.first.stride)
        made = sums.made(None, None)
        # Loads start before a tile's first window, and end after its last.
        row = sums.row
        reach = row.extent + row.before + max(-row.overhang, 0)
        margin = round_up(reach * self.itemsize + sums.overrun, LINE)
        offset = round_up(sums.scratch_bytes, LINE) + margin
        steps = sums.steps(made) * self.tile[self.channels] * sums.tiles[self.cells] / self.first.size
        schedule = FoldDirect(made, sums.planes(self.problem), stage=self._stage(offset, pitch, steps))
        return CpuJob(schedule, tile_count(sums.counts, sums.tiles), offset + self._fields * pitch + margin)

    def _stage(self, offset: int, pitch: int, summing_steps: float) -> PatchStage:
        """Half of the next tile is prefetched while this one is transposed, and half while it is summed."""
        windows, fields, piece = self._windows, self._fields, self._fields * self.itemsize
        whole = piece == self.patch_bytes
        micro = MicroTile.of(windows, fields, self.itemsize, self.target.vector_bytes, whole) or SCALAR
        pieces = (windows * piece,) * 2 if whole else (piece, self.patch_bytes)
        half = (1 if whole else windows) * (-(-pieces[0] // LINE) + 1) / 2
        transposing_steps = -(-windows // micro.records) * -(-fields // micro.fields)
        lines = math.ceil(half / transposing_steps)
        rest = math.ceil(max(0, 2 * half - lines * transposing_steps) / summing_steps)
        numbers = map(RuntimeArg, (*pieces, lines, rest))
        return PatchStage(RuntimeArg(offset), RuntimeArg(pitch), self.taps, self.patch_bytes, micro, *numbers)
