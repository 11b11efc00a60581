"""Plan `FoldDirect`: a large col2im with a small stride, whose planes or patches are small or taps few."""

import math

from patchfold.codegen.cpu.frame import CpuJob, Tiling
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.cpu.transposing import SCALAR, MicroTile
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.geometry import Axis
from patchfold.core.tiles import shrink, tile_count
from patchfold.core.view import byte_span, contiguous_strides
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.fold_direct import (
    DirectPlane,
    FoldDirect,
    PatchStage,
    PlaneAhead,
)
from patchfold.operators.columns.cpu.planning import costs
from patchfold.operators.columns.cpu.planning.direct_sums import SumsPlanner, suits
from patchfold.operators.columns.cpu.planning.tuning import Tuning, padded_pitch, round_up, ruled_out
from patchfold.operators.columns.narrowing import most_contributions
from patchfold.operators.columns.problem import Plane, Problem, Span

# Where a plane is too large to prefetch whole, each tap is a stream of its own. With more than these,
# FoldTiles is the faster, since it reads a few at a time; later for narrow elements, which cost it more work.
_MOST_STREAMS, _MOST_NARROW_STREAMS = 16, 32
# So far ahead in each stream, which covers the wait for memory.
_PREFETCH_BYTES = 512
# A plane is prefetched whole if it takes no more of the L2 cache than so many tiles.
_PLANE_TILES = 2
# Rows shorter than this that no tap slides along are joined, so that they fill whole vectors.
_JOINED_ROW = 64
# Longer runs of "rows" are added as they lie in less time than it takes to transpose them.
_MOST_STAGED_RUN_BYTES = 12
# So are these, if they are only copied and a patch has many.
_COPIED_RUN_BYTES = 8
# Beyond so many entries for each element, FoldTiles transposes less, or keeps what it transposes in L1.
_MOST_STAGED_ENTRIES = 4


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    """A job, if the problem suits."""
    busy = [loop for loop in loops.column_order(problem) if loops.count_of(problem, loop) > 1]
    if busy and busy[-1].role == "tap":
        return _staged(problem, target, tuning)
    return _in_place(_with_joined_rows(_with_inner_axes(problem)), target, tuning)


def _planes(sums: SumsPlanner, problem: Problem) -> tuple[DirectPlane, ...]:
    return tuple(
        DirectPlane(Tiling(RuntimeArg(x.size), RuntimeArg(tile)), RuntimeArg(x.image), RuntimeArg(x.cols))
        for x, tile in zip(problem.planes, sums.tiles.values(), strict=False)
    )


def _in_place(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    if not suits(problem, tuning):
        return None
    sums, itemsize = SumsPlanner(problem, target, tuning), problem.cols.dtype.itemsize
    small, last = sums.plane_bytes <= _PLANE_TILES * tuning.tile, Loop("element", len(problem.spans) - 1)
    cuts = [(x, sums.group if x == last else 1) for x in sums.tiles if x.role == "plane" or not small]
    elements = tuning.tile * problem.image_elements / problem.cols_bytes
    shrink(sums.tiles, cuts, lambda: math.prod(sums.tiles.values()) <= elements)
    sums.tiles[last] = min(sums.counts[last], round_up(sums.tiles[last], sums.group))
    reads_ahead = small and bool(problem.planes) and problem.planes[-1].cols == sums.plane_bytes
    streams = sums.row.kernel * math.prod(axis.most_taps for axis in sums.axes[:-1])
    most = _MOST_STREAMS if itemsize >= 4 else _MOST_NARROW_STREAMS
    objections = {
        f"a large plane has over {most} taps to read at once": streams > most and not reads_ahead,
        "the image's rows are short and lie apart": sums.piece < tuning.scattered_piece,
    }
    if ruled_out("FoldDirect", objections):
        return None
    _, end = byte_span(*problem.dimensions("cols"), itemsize)
    made = sums.made(
        RuntimeArg(end - sums.overrun), None if reads_ahead else min(_PREFETCH_BYTES, tuning.stream_lead)
    )
    ahead = PlaneAhead(*map(sums.baking.size, (sums.plane_bytes, sums.plane_bytes // sums.steps(made))))
    schedule = FoldDirect(made, _planes(sums, problem), ahead if reads_ahead else None)
    return CpuJob(schedule, tile_count(sums.counts, sums.tiles), sums.scratch_bytes)


def _with_inner_axes(problem: Problem) -> Problem:
    """Along an axis with a kernel of one tap, the windows are a plane. Here it has to be an axis again."""
    taps = min((span.tap for span in problem.spans if span.axis.kernel > 1), default=0)
    spans = list(problem.spans)
    for plane in (plane for plane in problem.planes if plane.cols < taps):
        place = max((dim + 1 for dim, span in enumerate(spans) if span.window > plane.cols), default=0)
        spans.insert(place, Span(Axis(plane.size, 1, 1, 1, 0, 0), plane.image, 0, plane.cols))
    return problem._replace(planes=tuple(x for x in problem.planes if x.cols >= taps), spans=tuple(spans))


def _with_joined_rows(problem: Problem) -> Problem:
    """Short rows under a kernel of one column are one long row, under a dilated kernel."""
    if len(problem.spans) < 2:
        return problem
    *outer, down, row = problem.spans
    width = row.axis.size
    follows = (down.image, down.window) == (width * row.image, width * row.window)
    plain = row.axis == Axis(width, 1, 1, 1, 0, 0) and down.axis.stride == 1
    if not (follows and plain and width < _JOINED_ROW):
        return problem
    size, _, _, dilation, before, after = (number * width for number in down.axis)
    joined = row._replace(axis=Axis(size, down.axis.kernel, 1, dilation, before, after), tap=down.tap)
    return problem._replace(spans=(*outer, joined))


def _staged(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    itemsize, kernel = problem.cols.dtype.itemsize, [span.axis.kernel for span in problem.spans]
    if not problem.planes or problem.planes[-1].cols > math.prod(kernel) * itemsize:
        problem = problem._replace(planes=(*problem.planes, Plane(1, 0, math.prod(kernel) * itemsize)))
    nested = [
        *loops.loops_of(problem, "window"),
        loops.loops_of(problem, "plane")[-1],
        *loops.loops_of(problem, "tap"),
    ]
    counts = [loops.count_of(problem, loop) for loop in nested]
    strides = zip(nested, counts, contiguous_strides(counts, itemsize), strict=True)
    run, copies = (
        kernel[-1] * itemsize,
        most_contributions(problem) == 1 and math.prod(counts[len(kernel) :]) * itemsize > LINE,
    )
    objections = {
        'the columns are neither contiguous "rows" nor "columns"': not problem.cols.dtype.isnative
        or any(count > 1 and loops.cols_stride(problem, loop) != stride for loop, count, stride in strides),
        "the runs of a patch are long enough to add as they lie": run
        > (_COPIED_RUN_BYTES - 1 if copies else _MOST_STAGED_RUN_BYTES),
        "the windows overlap too much to transpose": problem.cols_elements
        > _MOST_STAGED_ENTRIES * problem.image_elements,
    }
    if ruled_out("FoldDirect", objections) or not suits(_as_columns(problem, None), tuning):
        return None
    planner = _StagePlanner(problem, target, tuning)
    return planner.job() if planner.cut() else None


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
        budgets = (
            self.tuning.tile // 4,
            self.tuning.tile // 2,
        )  # It is in L2 thrice: prefetched, read and staged.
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
        margin = round_up(
            sums.row.extent * self.itemsize
            + sums.overrun
            + sums.row.size * self.itemsize * (len(sums.axes) > 1),
            LINE,
        )
        offset = round_up(sums.scratch_bytes, LINE) + margin
        steps = sums.steps(made) * self.tile[self.channels] * sums.tiles[self.cells] / self.first.size
        schedule = FoldDirect(made, _planes(sums, self.problem), stage=self._stage(offset, pitch, steps))
        return CpuJob(
            schedule,
            tile_count(sums.counts, sums.tiles),
            offset + self._fields * pitch + margin + sums.row.before * self.itemsize,
        )

    def _stage(self, offset: int, pitch: int, summing_steps: float) -> PatchStage:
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
