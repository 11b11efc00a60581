"""Pick a shared-memory tile by a cost model, or none if the direct kernel is predicted to be as fast."""

import math
from typing import NamedTuple

from patchfold.core.decisions import turn_down
from patchfold.operators.columns.gpu import traffic
from patchfold.operators.columns.gpu.kernels.boxes import CHUNK
from patchfold.operators.columns.gpu.tiles import banks, growing
from patchfold.operators.columns.gpu.tiles.shapes import Tile
from patchfold.operators.columns.gpu.tiles.whole import Whole
from patchfold.operators.columns.gpu.tuning import BLOCK, BURST, L2_BYTES, SECTOR, WARP
from patchfold.operators.columns.problem import Problem
from patchfold.operators.columns.simplify import coarsened

# Of an H100's multiprocessor: its shared memory, and the most blocks that it runs at once.
_SHARED_BYTES, _MOST_BLOCKS = 228 * 2**10, 2048 // BLOCK
# Cycles for each count, fitted as in `search`: memory, the L2 cache, arithmetic, shared memory, and latency.
_CYCLES = (
    {"tiles": 70.0, "dram_bytes": 0.067, "read_runs": 1.1, "written_bytes": 0.012, "ragged_runs": 11.0},
    {"l2_bytes": 0.044, "read_runs": 1.5},
    {"instructions": 0.31},
    {"bank_passes": 0.89},
    {"latency": 4.5},
)
# Where the two models tie, a direct col2im is mostly the faster by this much, and a direct im2col is not.
_DIRECT_BIAS = 0.95
# The models assume that a kernel waits for memory, which hides a tile's trip through shared memory. If a
# problem fits the H100's L2 cache, nothing hides that trip, and the direct kernel gains this much.
_CACHED_BIAS = 0.9
# Mapping threads onto a tile takes milliseconds, and seldom beats the rough estimate by more than this.
_ROUGHNESS = 1.3
# Bytes of shared memory that the driver takes for each block.
_RESERVED = 2**10


class Counts(NamedTuple):
    """The cost model's inputs, summed over a launch. Instructions count once for each warp."""

    tiles: float
    dram_bytes: float
    l2_bytes: float  # read from the L2 cache
    read_runs: float
    written_bytes: float
    ragged_runs: float
    instructions: float  # that work on the tiles in shared memory
    bank_passes: float  # of their accesses, conflicts included
    latency: float  # a thread's instructions, over the occupancy in blocks


def best(problem: Problem, shared_bytes: int, to_beat: float) -> tuple[Tile, banks.TileMapping] | None:
    """None unless a tile is predicted to take clearly fewer cycles than ``to_beat``."""
    if not suits(problem):
        return None
    to_beat *= direct_bias(problem.folds, problem.image_bytes + problem.cols_bytes)
    grown = (growing.cheapest(whole, shared_bytes, rough_cycles) for whole in wholes(problem))
    tiles = [tile for tile in grown if tile and tile.bytes <= shared_bytes]
    found = [
        (cycles(tile, each.instructions, each.passes, each.threads), tile, each)
        for tile in tiles
        if rough_cycles(tile) < _ROUGHNESS * to_beat
        for each in banks.sharings(tile.part)
    ]
    time, tile, mapped = min(found, key=lambda each: each[0], default=(math.inf, None, None))
    if tile and mapped and time < to_beat:
        return tile, mapped
    slower = "the cost model predicts no clear gain over working in global memory"
    turn_down(
        "Tiled", slower if tiles else f"no tile fits the {shared_bytes} bytes of a block's shared memory"
    )
    return None


def direct_bias(folds: bool, moved: float) -> float:
    return (_DIRECT_BIAS if folds else 1) * (_CACHED_BIAS if moved <= L2_BYTES else 1)


def wholes(problem: Problem) -> list[Whole]:
    """The ways to lay a problem out for tiling.

    The long runs of a few large windows in "columns" go through all the windows, and then along the taps. A
    tile has such runs if it takes the same few phases of every stride, which a coarser problem calls a plane.
    """
    by_columns = (
        problem.folds and problem.spans and abs(problem.spans[-1].window) < abs(problem.spans[-1].tap)
    )
    coarse = coarsened(problem, SECTOR // problem.image.dtype.itemsize) if by_columns else problem
    return [whole for each in dict.fromkeys([problem, coarse]) for whole in _skews(each)]


def _skews(problem: Problem) -> list[Whole]:
    """With no axis skewed, with all but the last, and with that too unless it would break up the runs."""
    spans = problem.spans if problem.arithmetic and problem.pad_mode == "constant" else ()
    fit = [dim for dim, (axis, *_) in enumerate(spans) if axis.windows > 1]
    outer = [dim for dim in fit if dim < len(spans) - 1]
    dense = [
        dim for dim in fit if spans[dim].axis.stride == 1 or spans[dim].image > problem.image.dtype.itemsize
    ]
    skews = dict.fromkeys([(), tuple(outer), tuple(sorted({*outer, *dense}))])
    return [Whole(problem, skewed) for skewed in skews]


def suits(problem: Problem) -> bool:
    strides = [stride for name in ("image", "cols") for stride in problem.dimensions(name)[1]]
    obstacles = {
        "its epilogue adds no bias": problem.bias is not None,
        "it cannot accumulate into out": problem.arithmetic and problem.arithmetic.accumulate,
        "it takes no negative stride, as from a flip or a reversed view": min(strides) < 0,
        "the image is cropped or empty": any(axis.before < 0 or not axis.size for axis, *_ in problem.spans),
    }
    if reason := next(filter(obstacles.get, obstacles), None):
        turn_down("Tiled", reason)
    return reason is None


def rough_cycles(tile: Tile) -> float:
    """An estimate that needs no thread mapping: it assumes a typical one."""
    whole, results = tile.whole, tile.written.length * tile.written.number
    taps = math.prod(span.axis.most_taps for span in whole.problem.spans) if whole.folds else 1
    longest = max(tile.lengths[loop] // unit for loop, unit in whole.units.items())
    repeat = max(1, min(longest, 16, results // BLOCK, max(4, 64 // taps)))
    each = 3 + 4 * taps * whole.folds
    return cycles(tile, 30 + repeat * each, repeat * (taps + 1) * 1.5, -(-results // repeat))


def cycles(tile: Tile, instructions: float, passes: float, threads: int) -> float:
    return traffic.cycles(_CYCLES, count(tile, instructions, passes, threads)._asdict())


def count(tile: Tile, instructions: float, passes: float, threads: int) -> Counts:
    whole, tiles, read, written = tile.whole, tile.number, tile.read, tile.written
    run_in, run_out = read.length * whole.source.itemsize, written.length * whole.result.itemsize
    sizes = whole.problem.image_bytes, whole.problem.cols_bytes
    given, result = sizes[::-1] if whole.folds else sizes
    held = read.number * (run_in + CHUNK) + written.number * (run_out + CHUNK) + _RESERVED
    turns, warps = tiles / min(_MOST_BLOCKS, _SHARED_BYTES // held), tiles * -(-threads // WARP)
    return Counts(
        tiles=tiles,
        dram_bytes=min(given, tiles * read.number * (run_in + BURST)) + result,
        l2_bytes=tiles * read.number * run_in,
        read_runs=tiles * read.number,
        written_bytes=result,
        ragged_runs=tiles * tile.ragged_runs,
        instructions=warps * instructions,
        bank_passes=warps * passes,
        latency=turns * -(-threads // BLOCK) * instructions,
    )
