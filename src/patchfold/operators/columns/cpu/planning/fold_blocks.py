"""Plan `FoldBlocks`: a col2im of windows that tile the image exactly."""

import itertools
import math

from patchfold.codegen.cpu import readahead
from patchfold.codegen.cpu.frame import CpuJob, Tiling
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.writer import BUFFER_BYTES, BURST_BYTES
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.decisions import turn_down
from patchfold.core.tiles import shrink, tile_count
from patchfold.core.view import byte_span, contiguous_strides
from patchfold.operators.columns.cpu.kernels.fold_blocks import BlockDimension, FoldBlocks
from patchfold.operators.columns.cpu.planning.tuning import Baking, Tuning, contiguous_bytes, ruled_out
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.problem import Problem
from patchfold.operators.columns.simplify import Block, as_blocks

# Shorter blocks do not fill a vector; the tiled schedule gathers them into rows first.
_LEAST_BLOCK = 8
# Longer ones come from an image's size rather than a kernel's.
_MOST_BAKED_BLOCK = 64
# What a core reads while it waits for one line from memory, with room to spare.
_PREFETCH_BYTES = 4096


def plan(problem: Problem, tuning: Tuning) -> CpuJob | None:
    """A job, if the problem comes down to planes, of which one is dense on both sides."""
    types, blocks = FoldTypes.of(problem), as_blocks(problem)
    if not blocks:
        turn_down("FoldBlocks", "the windows do not tile the image exactly")
        return None
    block, planes, large = blocks[-1], _ordered(blocks, tuning.ordered_piece), tuning.is_large(problem)
    dense = (block.image, block.cols) == (types.image.itemsize, types.cols.itemsize)
    outruns = large and _outruns_read_ahead(planes, blocks) and not types.arithmetic.accumulate
    objections = {
        "it does not divide by weights": problem.weights and types.needs_divisor,
        "no dimension is contiguous in both the image and the columns": not dense,
        f"contiguous blocks are shorter than {_LEAST_BLOCK} elements": block.size < _LEAST_BLOCK,
        "short blocks lie too far apart in the columns to be prefetched": outruns,
    }
    if ruled_out("FoldBlocks", objections):
        return None
    counts = {Loop("plane", dim): plane.size for dim, plane in enumerate(planes)}
    tiles, steps = dict(counts), [(loop, 1) for loop in counts]
    shrink(tiles, steps, lambda: math.prod(tiles.values()) * types.image.itemsize <= tuning.tile)
    inward = [(x.size, tile, x.image) for x, tile in zip(planes, tiles.values(), strict=True)][::-1]
    pieces = contiguous_bytes(inward, block.image)
    burst = sum(size <= BURST_BYTES for size in pieces)
    streaming = not types.arithmetic.accumulate and tuning.streams(problem, pieces[-1])
    lowest, end = byte_span(*problem.dimensions("cols"), block.cols)
    paces = contiguous_strides([plane.size for plane in planes], block.cols)
    step = Baking(tiny=False).step
    dimensions = [
        BlockDimension(
            Tiling(RuntimeArg(plane.size), RuntimeArg(tile)),
            step(plane.image),
            step(plane.cols),
            step(plane.bias),
            step(plane.weight),
            RuntimeArg(pace),
        )
        for plane, tile, pace in zip(planes, tiles.values(), paces, strict=True)
    ]
    if block.size == inward[0][1] <= _MOST_BAKED_BLOCK:
        dimensions[-1] = dimensions[-1]._replace(tiling=Tiling(block.size))
    prefetch = _prefetch(planes) if types.arithmetic.accumulate else None
    reads_ahead = large and (burst > 0 or streaming) and end - lowest == problem.cols_bytes and not prefetch
    ahead_from, long = (
        RuntimeArg(lowest + _lead(planes, blocks)) if reads_ahead else None,
        streaming and not burst,
    )
    schedule = FoldBlocks(types, tuple(dimensions), max(burst, 1), streaming, long, ahead_from, prefetch)
    return CpuJob(schedule, tile_count(counts, tiles), BUFFER_BYTES)


def _reordered_span(planes: list[Block], cols_order: tuple[Block, ...]) -> int:
    """The bytes of the columns within which the loops go in another order than theirs."""
    moved = [plane for plane, own in zip(planes, cols_order, strict=True) if plane != own]
    return max((plane.size * abs(plane.cols) for plane in moved), default=0)


def _lead(planes: list[Block], cols_order: tuple[Block, ...]) -> int:
    """The loops start on all of that span at once, so it has to be prefetched by then."""
    return max(0, _reordered_span(planes, cols_order) - readahead.BLOCK_BYTES // 2)


def _outruns_read_ahead(planes: list[Block], cols_order: tuple[Block, ...]) -> bool:
    """Whether short, ragged blocks of narrow elements are picked from more columns than were prefetched."""
    block = planes[-1]
    ragged = block.cols < 4 and block.size.bit_count() > 1 and block.size * block.cols < 2 * LINE
    return ragged and _reordered_span(planes, cols_order) > readahead.BLOCK_BYTES // 2


def _prefetch(planes: list[Block]) -> tuple[RuntimeArg, RuntimeArg] | None:
    """Some rows on, if rows are too short for the hardware to follow."""
    span = 0
    for inner, outer in itertools.pairwise(planes[::-1]):
        span += inner.size * abs(inner.image) if not span else (inner.size - 1) * abs(inner.image)
        if span >= _PREFETCH_BYTES:
            break
        if abs(outer.image) > span and outer.size > _PREFETCH_BYTES // span:
            rows = -(-_PREFETCH_BYTES // span)
            return RuntimeArg(rows * outer.image), RuntimeArg(rows * outer.cols)
    return None


def _ordered(planes: tuple[Block, ...], piece_bytes: int) -> list[Block]:
    """Inside, the image's order until it makes a piece worth streaming; around that, the columns' order."""
    *outer, block = planes
    inner = [block]
    for plane in sorted(outer, key=lambda plane: abs(plane.image)):
        if abs(plane.image) >= piece_bytes:
            break
        outer.remove(plane)
        inner.insert(0, plane)
    return outer + inner
