"""Plan `FoldDirect`: a plain sum whose planes or patches are small, or whose taps are few."""

import math

from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.cpu.target import Target
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.geometry import Axis
from patchfold.core.tiles import shrink, tile_count
from patchfold.core.view import byte_span
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.fold_direct import FoldDirect, PlaneAhead
from patchfold.operators.columns.cpu.planning import direct_patches
from patchfold.operators.columns.cpu.planning.direct_sums import SumsPlanner, suits
from patchfold.operators.columns.cpu.planning.tuning import Tuning, round_up, ruled_out
from patchfold.operators.columns.problem import Problem, Span
from patchfold.operators.columns.simplify import interleaved

# Where a plane is too large to prefetch whole, each tap is a stream of its own. With more than these,
# FoldTiles is the faster, since it reads a few at a time; later for narrow elements, which cost it more work.
_MOST_STREAMS, _MOST_NARROW_STREAMS = 16, 32
# The hardware follows so many streams well. With fewer than the least, it falls short of the bandwidth.
_LEAST_STREAMS, _FEW_STREAMS = 6, 9
# So far ahead in each stream, which covers the wait for memory.
_PREFETCH_BYTES = 512
# A plane is prefetched whole if it is no larger than so many tiles: two, and the read-ahead, then fit L2.
_PLANE_TILES = 1.3
# Rows shorter than this that no tap slides along are joined, so that they fill whole vectors.
_JOINED_ROW = 64


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    """A job, if the problem suits."""
    pixels = interleaved(problem)  # The channels of a pixel lengthen its run.
    busy = [loop for loop in loops.column_order(pixels) if loops.count_of(pixels, loop) > 1]
    if busy and busy[-1].role == "tap":
        return direct_patches.plan(pixels, target, tuning)
    return _in_place(_with_joined_rows(_with_inner_axes(problem)), target, tuning)


def _in_place(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    if not suits(problem, tuning):
        return None
    sums, itemsize = SumsPlanner(problem, target, tuning), problem.cols.dtype.itemsize
    streams = sums.row.kernel * math.prod(axis.most_taps for axis in sums.axes[:-1])
    most = _MOST_STREAMS if itemsize >= 4 else _MOST_NARROW_STREAMS
    tiles = _PLANE_TILES * (tuning.crowded_plane if _FEW_STREAMS < streams <= most else 1)
    small = sums.plane_bytes <= tiles * tuning.tile and not _is_followed(problem, streams, tuning)
    last = Loop("element", len(problem.spans) - 1)
    cuts = [(x, sums.group if x == last else 1) for x in sums.tiles if x.role == "plane" or not small]
    elements = tuning.tile * problem.image_elements / problem.cols_bytes
    shrink(sums.tiles, cuts, lambda: math.prod(sums.tiles.values()) <= elements)
    sums.tiles[last] = min(sums.counts[last], round_up(sums.tiles[last], sums.group))
    reads_ahead = small and bool(problem.planes) and problem.planes[-1].cols == sums.plane_bytes
    objections = {
        f"a large plane has over {most} taps to read at once": streams > most and not reads_ahead,
        "the image's rows are short and lie apart": sums.piece < tuning.scattered_piece,
    }
    if ruled_out("FoldDirect", objections):
        return None
    _, end = byte_span(*problem.dimensions("cols"), itemsize)
    distance = None if reads_ahead else min(_PREFETCH_BYTES, tuning.stream_lead)
    made = sums.made(RuntimeArg(end - sums.overrun), distance)
    ahead = PlaneAhead(*map(sums.baking.size, (sums.plane_bytes, sums.plane_bytes // sums.steps(made))))
    schedule = FoldDirect(made, sums.planes(problem), ahead if reads_ahead else None)
    return CpuJob(schedule, tile_count(sums.counts, sums.tiles), sums.scratch_bytes)


def _is_followed(problem: Problem, streams: int, tuning: Tuning) -> bool:
    """Whether the taps are read faster as streams. Narrow elements take too long to sum for that."""
    is_long = abs(problem.spans[-1].tap) >= tuning.followed_stream
    return is_long and _LEAST_STREAMS <= streams <= _FEW_STREAMS and problem.cols.dtype.itemsize >= 4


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
