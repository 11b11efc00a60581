"""Plan `FoldMirrors`: a col2im under reflect, symmetric, wrap or edge padding."""

import math

from patchfold.codegen.cpu.frame import CpuJob, Tiling
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.geometry import Axis
from patchfold.core.tiles import tile_count
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.fold_mirrors import FoldMirrors, MirroredAxis
from patchfold.operators.columns.cpu.planning import fold_tiles
from patchfold.operators.columns.cpu.planning.tuning import Tuning, ruled_out
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.problem import Problem

# Every cell is summed, even if no tap reaches it, so there may be only so many for each element.
_MOST_CELLS = 8
# Every tile looks at each copy of the image along an axis.
_MOST_COPIES = 128


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    axes = [span.axis for span in problem.spans]
    padded = problem._replace(
        spans=tuple(span._replace(axis=_padded(span.axis)) for span in problem.spans), pad_mode="constant"
    )
    sparse = padded.image_elements > max(_MOST_CELLS * problem.image_elements, problem.cols_elements)
    types = FoldTypes.of(problem)
    copies = [_copies(axis, problem.pad_mode) for axis in axes]
    objections = {
        "the padding is much larger than the image": sparse or any(b - a >= _MOST_COPIES for a, b in copies),
        "exact sums need more than 64 bits": types.two_words,
        "it does only sums with no fill": types.needs_divisor,
        "the padding is negative": any(axis.before < 0 for axis in axes),
        "a padded axis has only one element": any(axis.size <= 1 and axis.padded for axis in axes),
    }
    if ruled_out("FoldMirrors", objections):
        return None
    # The cells' sums and the elements' totals share the cache.
    halved = tuning._replace(small_tile=tuning.small_tile // 2)
    tiles = fold_tiles.tiles_of(padded, target, halved, carries=False)
    counts, sizes, mirrored = dict(tiles.counts), dict(tiles.sizes), []
    for loop, axis, ends in zip(loops.loops_of(problem, "element"), axes, copies, strict=True):
        multiple = tiles.strategy.phases if tiles.strategy.fused and loop == tiles.strategy.row else 1
        whole = tiles.is_whole(loop)
        counts[loop] = axis.size
        sizes[loop] = axis.size if whole else min(axis.size, sizes[loop] - multiple + 1)
        tiling = Tiling(RuntimeArg(axis.size), None if whole else RuntimeArg(sizes[loop]))
        mirrored.append(MirroredAxis(tiling, RuntimeArg(axis.before), *ends, multiple))
    tiled, scratch_bytes = fold_tiles.schedule_of(tiles, counts, sizes)
    schedule = FoldMirrors(tiled, problem.pad_mode, tuple(mirrored), RuntimeArg(scratch_bytes))
    return CpuJob(schedule, tile_count(counts, sizes), scratch_bytes + tiles.pitches()[1] + 2 * LINE)


def _padded(axis: Axis) -> Axis:
    """The axis of the cells, up to the last that a window or the image reaches."""
    size = max(axis.reach, axis.before + axis.size)
    return axis._replace(size=size, before=0, after=axis.reach - size)


def _copies(axis: Axis, pad_mode: str) -> tuple[RuntimeArg, RuntimeArg]:
    """The numbers of the first and last copy of the image; under "edge" each cell of the padding is one."""
    length = 1 if pad_mode == "edge" else max(1, axis.size - (pad_mode == "reflect"))
    return RuntimeArg(-math.ceil(axis.before / length)), RuntimeArg(math.ceil(max(axis.overhang, 0) / length))
