"""Plan the fallback and scatter kernels, over a whole problem or one box of its image."""

import math
from collections.abc import Sequence

from patchfold.codegen.axes import Window
from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import floor_power_of_two
from patchfold.codegen.walks import classic_walk
from patchfold.core.view import contiguous_strides
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.elementwise import (
    RESULTS_PER_ITEM,
    AxisStrides,
    FoldElementwise,
    Grid,
    PlaneStrides,
    UnfoldElementwise,
    VectorPlane,
)
from patchfold.operators.columns.cpu.kernels.scatter import Scatter
from patchfold.operators.columns.cpu.nest import nest_of
from patchfold.operators.columns.cpu.pad_value import PadValue
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.problem import Problem

# Planes that lie apart are a stream each, and a core follows about this many.
_LANES = 8


def unfold(problem: Problem) -> CpuJob:
    problem, nest = nest_of(problem)
    grid, items = _grid({loop: range(loops.count_of(problem, loop)) for loop in nest.order})
    types = problem.image.dtype, problem.cols.dtype
    schedule = UnfoldElementwise(*types, problem.pad_mode, PadValue.of(problem), *_strides(problem), grid)
    return CpuJob(schedule, items)


def fold(problem: Problem, box: Sequence[range] | None = None) -> CpuJob:
    problem, _ = nest_of(problem)
    order = sorted(
        loops.loops_of(problem, "plane", "element"), key=lambda x: -abs(loops.image_stride(problem, x))
    )
    ranges = {
        loop: box[loop.dim] if box and loop.role == "element" else range(loops.count_of(problem, loop))
        for loop in order
    }
    types, (planes, axes) = FoldTypes.of(problem), _strides(problem)
    vectored = _vector_plane(problem) if problem.algorithm == "auto" else None
    if vectored is not None:
        plane = problem.planes[vectored.dim]
        ranges[Loop("plane", vectored.dim)] = range(-(-plane.size // vectored.lanes))
        dense = zip(plane[1:3], (types.image, types.cols), strict=True)
        image, cols = (step if step == dtype.itemsize else RuntimeArg(step) for step, dtype in dense)
        strides = planes[vectored.dim]._replace(image=image, cols=cols)
        planes = (*planes[: vectored.dim], strides, *planes[vectored.dim + 1 :])
    grid, items = _grid(ranges)
    return CpuJob(FoldElementwise(types, problem.pad_mode, planes, axes, grid, vectored), items)


def _vector_plane(problem: Problem) -> VectorPlane | None:
    """The longest plane; or rather the densest, if it is long enough."""
    types, sizes = FoldTypes.of(problem), [min(plane.size, _LANES) for plane in problem.planes]
    if max(sizes, default=1) < 2 or types.two_words or types.arithmetic.accumulate:
        return None
    dim = max(reversed(range(len(sizes))), key=sizes.__getitem__)
    return VectorPlane(dim, RuntimeArg(problem.planes[dim].size), floor_power_of_two(sizes[dim]))


def _grid(ranges: dict[Loop, range]) -> tuple[Grid, int]:
    *outer, inner = counts = [RuntimeArg(len(indices)) for indices in ranges.values()]
    grid = Grid(tuple(ranges), tuple(counts), tuple(RuntimeArg(indices.start) for indices in ranges.values()))
    return grid, math.prod(outer) * -(-inner // RESULTS_PER_ITEM)


def scatter(problem: Problem) -> CpuJob:
    problem, _ = nest_of(problem)
    types, sizes = FoldTypes.of(problem), [span.axis.size for span in problem.spans]
    itemsize, counts = types.arithmetic.accumulator.itemsize, [plane.size for plane in problem.planes]
    pitches, plane_bytes = contiguous_strides(sizes, itemsize), math.prod(sizes) * itemsize
    shape = tuple(map(RuntimeArg, counts)), tuple(map(RuntimeArg, pitches))
    schedule = Scatter(types, *_strides(problem), *shape, RuntimeArg(plane_bytes))
    return CpuJob(schedule, math.prod(counts), plane_bytes + LINE)


def _strides(problem: Problem) -> tuple[tuple[PlaneStrides, ...], tuple[AxisStrides, ...]]:
    axes = []
    for span in problem.spans:
        image, tap, window, weight = map(RuntimeArg, span[1:])
        shape = Window.of(span.axis, problem.pad_mode)
        walk = classic_walk(problem.algorithm, span.axis) if problem.algorithm in ("gather", "gcd") else None
        axes.append(AxisStrides(shape, image, tap, window, weight, walk))
    return tuple(PlaneStrides(*map(RuntimeArg, plane[1:])) for plane in problem.planes), tuple(axes)
