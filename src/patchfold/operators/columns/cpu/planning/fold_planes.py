"""Plan `FoldPlanes`: a large col2im of many small planes."""

import math

from patchfold.codegen.cpu.frame import CpuJob, Tiling
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.cpu.writer import BURST_BYTES
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import ceil_power_of_two
from patchfold.core.view import contiguous_strides
from patchfold.operators.columns.cpu.kernels.fold_planes import MASKS_OFFSET, FoldPlanes
from patchfold.operators.columns.cpu.kernels.fold_taps import most_shift
from patchfold.operators.columns.cpu.planning.fold_strategy import Strategy
from patchfold.operators.columns.cpu.planning.tuning import Tuning, ruled_out
from patchfold.operators.columns.problem import Problem

# Every tap has its own code.
_MOST_TAPS = 25
# A whole plane is written out if that takes no more loads than this.
_MOST_WRITTEN_OUT = 160
# Totals that stay in registers: half of those that AVX2 has.
_VECTORS = 8
# A short row takes a narrower vector, which some processors load and add in half the time.
_LEAST_LANES = 8
# The last plane goes one element at a time, which must not show.
_LEAST_PLANES = 256


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    """A job for all planes but the last, if the problem suits."""
    strategy = Strategy(problem, target, tuning)
    if not _suits(strategy, tuning):
        return None
    rows, row = (strategy.baking.window(span) for span in problem.spans)
    axis, planes = problem.spans[1].axis, problem.planes[0].size - 1
    cells = -(-axis.size // axis.stride)
    width = min(strategy.lanes, max(_LEAST_LANES, ceil_power_of_two(cells)))
    vectors = -(-cells // width)
    # The widest group among those that waste least of a row.
    at_a_time = min(
        range(1, max(1, _VECTORS // axis.stride) + 1), key=lambda count: (-vectors % count, -count)
    )
    lanes = at_a_time * width
    loads = problem.spans[0].axis.size * rows.most_taps * row.kernel * vectors
    at_once = strategy.baking.tiny and problem.planes[0].image <= BURST_BYTES and loads <= _MOST_WRITTEN_OUT
    overrun = (lanes + 1 + axis.before + axis.size) * problem.cols.dtype.itemsize > problem.planes[0].cols
    if ruled_out("FoldPlanes", {"a vector load would overrun the next plane": overrun}):
        return None
    tile = max(1, tuning.tile // problem.planes[0].cols)
    tiling = Tiling(RuntimeArg(planes), RuntimeArg(tile))
    schedule = FoldPlanes(strategy.types, tiling, rows, row._replace(before=axis.before), lanes, at_once)
    masks = (axis.size + lanes + most_shift(row) + 1) * strategy.itemsize + 2 * LINE
    return CpuJob(schedule, -(-planes // tile), MASKS_OFFSET + masks)


def _suits(strategy: Strategy, tuning: Tuning) -> bool:
    problem, types = strategy.problem, strategy.types
    axes, planes = [span.axis for span in problem.spans], math.prod(plane.size for plane in problem.planes)
    windows, taps = math.prod(axis.windows for axis in axes), math.prod(axis.kernel for axis in axes)
    arrays = (problem.dimensions("image"), types.image), (problem.dimensions("cols"), types.cols)
    dense = all(strides == contiguous_strides(shape, dtype.itemsize) for (shape, strides), dtype in arrays)
    extras = types.needs_divisor or types.arithmetic.accumulate or problem.weights or problem.bias
    objections = {
        "the windows do not slide along exactly two axes": len(axes) != 2,
        f"there are fewer than {_LEAST_PLANES} planes": planes < _LEAST_PLANES,
        'the arrays are not contiguous, channels first and "columns"': len(problem.planes) != 1 or not dense,
        "it does only plain sums, with no weights, bias, fill or accumulate": extras,
        f"the kernel has more than {_MOST_TAPS} taps": taps > _MOST_TAPS,
        "the stride along a row is more than 2": strategy.phases > 2,
        "the taps of a row do not overlap enough to be summed in registers": not strategy.fused,
        "the dilation would start a load before its plane": axes[-1].dilation > windows,
        "the planes are large enough for FoldTiles to stream": windows * types.cols.itemsize > tuning.stream,
    }
    return not ruled_out("FoldPlanes", objections)
