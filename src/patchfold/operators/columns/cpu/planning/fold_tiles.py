"""Plan `FoldTiles`: assemble its strategy and tile sizes, and choose prefetches and streaming stores."""

import itertools
import math

from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.cpu.readahead import PIECE_BYTES
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.cpu.writer import LINED_RUN_BYTES
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.tiles import cut_up, tile_count
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.fold_schedule import (
    Pace,
    Prefetching,
    TiledAxis,
    TiledPlane,
)
from patchfold.operators.columns.cpu.kernels.fold_tiles import FoldTiles
from patchfold.operators.columns.cpu.planning import fold_groups
from patchfold.operators.columns.cpu.planning.fold_strategy import Strategy
from patchfold.operators.columns.cpu.planning.fold_tile_size import TilePlanner
from patchfold.operators.columns.cpu.planning.tuning import Tuning, contiguous_bytes
from patchfold.operators.columns.problem import Problem

# Short streams are prefetched only this far ahead, since it runs past their ends.
_PREFETCH_BYTES = 512
# Short pieces are prefetched so many bytes of work ahead, which covers the wait for memory.
_PREFETCHED_PIECES = 4096
# Windows that are read side by side are prefetched at least a group ahead.
_PREFETCHED_WINDOWS = 16
# The columns of a tile are prefetched whole if they take no more of the L2 cache than so many tiles.
_PREFETCHED_TILES = 2
# Reading short runs in the columns' own order is worth so many times the usual room in L2.
_ROOMY_TILES = 2
# Pieces that lie apart have to be so many times as long for reading ahead to pay.
_LONGER_PIECES = 8


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob:
    tiles = tiles_of(problem, target, tuning)
    schedule, scratch_bytes = schedule_of(tiles, tiles.counts, tiles.sizes)
    return CpuJob(schedule, tile_count(tiles.counts, tiles.sizes), scratch_bytes, schedule.carry is not None)


def tiles_of(problem: Problem, target: Target, tuning: Tuning, carries: bool = True) -> TilePlanner:
    tiles = _sized(Strategy(problem, target, tuning), tuning, carries)
    if tiles.strategy.transposes and not tiles.is_whole(tiles.strategy.depth):
        # Patches would be read in slivers, and the halos of their tile would crowd out its own rows.
        return _sized(Strategy(problem, target, tuning, may_transpose=False), tuning, carries)
    return tiles


def _sized(strategy: Strategy, tuning: Tuning, carries: bool) -> TilePlanner:
    """With more room than usual, if that keeps the patches of a large problem together."""
    tiles = TilePlanner(strategy, tuning, carries)
    in_order = (strategy.groups or strategy.transposes) and carries and strategy.large
    if in_order and tiles.breaks_up_patches():
        roomy = TilePlanner(strategy, tuning._replace(tile=_ROOMY_TILES * tuning.tile), carries)
        return roomy if all(roomy.is_whole(x) for x in strategy.patch if x.role == "plane") else tiles
    return tiles


def schedule_of(tiles: TilePlanner, counts: dict[Loop, int], sizes: dict[Loop, int]) -> tuple[FoldTiles, int]:
    """With the size of its scratch. The image that it writes has ``counts``, and is cut into ``sizes``."""
    problem, strategy = tiles.problem, tiles.strategy
    order, run = strategy.order(tiles.is_whole(strategy.depth))
    (pitches, _), (scratch, scratch_bytes) = tiles.pitches(), tiles.scratch()
    streamed_run = _streamed_run(tiles, counts, sizes)
    schedule = FoldTiles(
        types=strategy.types,
        planes=tuple(_plane(tiles, loop, pitches[loop]) for loop in loops.loops_of(problem, "plane")),
        axes=tuple(_axis(tiles, loop, pitches[loop]) for loop in loops.loops_of(problem, "element")),
        tile_order=tiles.order,
        loops=order,
        run=run,
        run_lanes=strategy.run_lanes(order[-run:]),
        row_axis=strategy.row.dim,
        depth=strategy.depth,
        phases=strategy.phases,
        skew=strategy.row_span.axis.before % strategy.phases if strategy.fused else 0,
        carry=tiles.carry(),
        fused=strategy.fused_taps(),
        transposes=strategy.transposes,
        staging=tiles.stage.staging(order),
        group=fold_groups.plan(strategy, run) if strategy.groups and tiles.is_whole(strategy.depth) else None,
        recycles=tiles.recycles,
        disjoint=strategy.disjoint,
        reorder=tiles.reorder(),
        store_along=strategy.store_along,
        dense_rows=tiles.dense_rows(),
        streaming=streamed_run > 0,
        bursts=0 < streamed_run < LINED_RUN_BYTES,
        next_row=None if streamed_run else _next_row(tiles),
        prefetching=_prefetching(tiles, order),
        scratch=scratch,
    )
    return schedule, scratch_bytes


def _prefetching(tiles: TilePlanner, order: tuple[Loop, ...]) -> Prefetching:
    strategy, tuning, entries = tiles.strategy, tiles.tuning, tiles.entries()
    if not strategy.large:
        return Prefetching(distance=_PREFETCH_BYTES, cached=True)
    if pace := _pace_in_order(tiles, order) or _pace_by_planes(tiles, order):
        return Prefetching(pace)
    if 0 < tiles.short_plane_bytes <= _PREFETCHED_TILES * tuning.tile:  # The same place in the next plane.
        return Prefetching(distance=RuntimeArg(tiles.short_plane_bytes))
    read = [(count, strategy.cols(loop)) for loop, count in entries.items()]
    piece, _ = cut_up(read, strategy.types.cols.itemsize, LINE - 1)
    if piece >= max(tuning.stream, tuning.followed_stream) and strategy.has_wide_passes():
        return Prefetching()  # With fewer instructions, more of the loads are in flight at once.
    if piece >= tuning.stream and not strategy.groups:
        return Prefetching(distance=tuning.stream_lead if strategy.fused else tuning.lone_lead)
    if tiles.traffic <= _PREFETCHED_TILES * tuning.tile:
        return Prefetching(next_tile=True)
    if strategy.stages or strategy.groups:  # Some windows on.
        windows = max(math.ceil(_PREFETCHED_PIECES / piece), _PREFETCHED_WINDOWS * strategy.groups)
        return Prefetching(distance=RuntimeArg(windows * strategy.row_span.window))
    return Prefetching(distance=_some_rounds_on(strategy, order, entries, piece))


def _some_rounds_on(
    strategy: Strategy, order: tuple[Loop, ...], entries: dict[Loop, float], piece: float
) -> int:
    """In the innermost loop that steps from one piece to another. Fused taps are all read at once."""
    together = list(itertools.takewhile(lambda x: x.role == "tap", order[-2::-1])) if strategy.fused else []
    stepping = [x for x in order if entries[x] >= 2 and abs(strategy.cols(x)) > piece and x not in together]
    if not stepping or (piece >= _PREFETCHED_PIECES and stepping[-1].role != "window"):
        return _PREFETCH_BYTES
    loop = stepping[-1]
    downward = loop.role == "tap" and order.index(loop) < order.index(Loop("window", loop.dim))
    rounds = math.ceil(_PREFETCHED_PIECES / (piece * math.prod(entries[x] for x in together)))
    return RuntimeArg(rounds * strategy.cols(loop) * (-1 if downward else 1))


def _pace_in_order(tiles: TilePlanner, order: tuple[Loop, ...]) -> Pace | None:
    """If a tile's columns are one long range: the outermost loop that goes up it in short steps."""
    strategy, cols_order = tiles.strategy, tiles.strategy.cols_order
    rounds = tiles.entries()
    # Only the few windows at a tile's ends are clipped.
    rounds |= {
        x: strategy.count(x) for x in cols_order if x.role == "tap" and 2 * rounds[x] > strategy.count(x)
    }
    inward = [(strategy.count(x), math.ceil(rounds[x]), abs(strategy.cols(x))) for x in cols_order[::-1]]
    piece = max(contiguous_bytes(inward, strategy.types.cols.itemsize), default=0)
    several = tiles.traffic >= 2 * piece  # Reading ahead then runs past each into what is not needed yet.
    if piece < tiles.tuning.read_ahead * (_LONGER_PIECES if several else 1) and not tiles.follows_on():
        return None
    jumps = tiles.carry() is not None and not (several or tiles.follows_on())
    if strategy.stages or strategy.groups:
        step = strategy.baking.step(strategy.row_span.window)
        return Pace(Loop("window", strategy.row.dim), step, jumps=jumps)

    def ascends(loop: Loop) -> bool:
        return loop.role != "tap" or cols_order.index(Loop("window", loop.dim)) < cols_order.index(loop)

    unmoved = (x for x, y in zip(order, cols_order, strict=True) if x == y and strategy.count(x) > 1)
    for loop in itertools.takewhile(ascends, unmoved):
        if 0 < strategy.cols(loop) <= 3 * PIECE_BYTES:
            return Pace(loop, strategy.baking.step(strategy.cols(loop)), jumps=jumps)
    return None


def _pace_by_planes(tiles: TilePlanner, order: tuple[Loop, ...]) -> Pace | None:
    """If each tap of a plane is too short a stream, the next plane is read ahead as this one's rows go by."""
    first, per_plane = Loop("window", 0), tiles.short_plane_bytes
    if (
        not (per_plane and tiles.strategy.row.dim)
        or next(loop for loop in order if loop.role != "plane") != first
    ):
        return None
    return Pace(first, RuntimeArg(per_plane // tiles.strategy.count(first)), RuntimeArg(per_plane))


def _streamed_run(tiles: TilePlanner, counts: dict[Loop, int], sizes: dict[Loop, int]) -> int:
    """The bytes that the epilogue writes in one loop, or 0 if it is not to stream them."""
    strategy, problem, depth = tiles.strategy, tiles.problem, tiles.strategy.store_along
    itemsize = problem.image.dtype.itemsize
    # A line overshoots its run, which a table of biases does not allow.
    if depth is not None and problem.planes[depth.dim].bias:
        return 0
    outer = [x for x in loops.loops_of(problem, "plane", "element") if x not in (depth, strategy.row)]
    inward = [*([] if depth is None else [depth]), strategy.row, *reversed(outer)]
    pieces = contiguous_bytes([(counts[x], sizes[x], strategy.image(x)) for x in inward], itemsize)
    streams = (
        not strategy.types.arithmetic.accumulate
        and strategy.image(inward[0]) == itemsize
        and problem.alignment("image") >= itemsize
        and (strategy.depth in (None, depth) or pieces[tiles.dense_rows()] >= tiles.tuning.scattered_piece)
        and tiles.tuning.streams(problem, pieces[-1])
    )
    return pieces[tiles.dense_rows()] if streams else 0


def _next_row(tiles: TilePlanner) -> RuntimeArg | None:
    """A row goes to every channel in turn, which makes more streams than the hardware follows."""
    strategy, problem = tiles.strategy, tiles.problem
    scattered = strategy.depth is not None and strategy.store_along is None
    row, step = strategy.row, strategy.row_span.image
    if not (scattered and strategy.large and step == problem.image.dtype.itemsize):
        return None
    return RuntimeArg(problem.spans[row.dim - 1].image if row.dim else tiles.sizes[row] * step)


def _plane(tiles: TilePlanner, loop: Loop, pitch: int) -> TiledPlane:
    plane, baking = tiles.problem.planes[loop.dim], tiles.strategy.baking
    is_depth = loop == tiles.strategy.depth
    tiling = baking.tiling(
        loop, plane.size, tiles.sizes[loop], is_depth or loop in (tiles.order[-1], *tiles.strategy.patch)
    )
    image, cols, bias = map(baking.step, plane[1:])
    return TiledPlane(tiling, image, cols, bias, pitch if is_depth else RuntimeArg(pitch))


def _axis(tiles: TilePlanner, loop: Loop, pitch: int) -> TiledAxis:
    strategy, span, baking = tiles.strategy, tiles.problem.spans[loop.dim], tiles.strategy.baking
    tiling, halo = baking.tiling(loop, span.axis.size, tiles.sizes[loop], loop == strategy.row), None
    if loop.dim in strategy.with_halo and tiles.holds_padding(loop):
        halo, tiling = baking.size(span.axis.before), tiling._replace(tile=None)
    elif loop.dim in strategy.with_halo:
        halo, tiling = span.axis.extent - 1, tiling._replace(tile=RuntimeArg(tiles.sizes[loop]))
    image, tap, window, weight = (stride if baking.tiny else baking.step(stride) for stride in span[1:])
    if loop != strategy.row or not tiles.is_whole(strategy.depth):
        pitch = baking.size(pitch)
    if loop == strategy.row and strategy.stages:
        window = span.window  # Each record of a micro-tile would hold a register otherwise.
    shape = strategy.row_shape if loop == strategy.row else baking.window(span)
    return TiledAxis(shape, tiling, image, tap, window, weight, pitch, halo)
