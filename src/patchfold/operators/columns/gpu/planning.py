"""The GPU planner's entry: simplify a problem, map threads by rules, and pass large problems to `large`."""

import numpy as np

from patchfold.codegen.gpu.job import Abilities, GpuJob
from patchfold.core.decisions import turn_down
from patchfold.core.errors import BackendError
from patchfold.core.view import MAX_ALIGNMENT
from patchfold.operators.columns.gpu import jobs, tuning
from patchfold.operators.columns.gpu.strides import dimensions_of
from patchfold.operators.columns.gpu.thread_mapping import Dimension, vector_depth
from patchfold.operators.columns.narrowing import narrowed
from patchfold.operators.columns.problem import Problem
from patchfold.operators.columns.simplify import deepened, interleaved, simplify


def plan(problem: Problem, abilities: Abilities) -> GpuJob:
    if problem.algorithm == "scatter":
        raise BackendError(
            "algorithm='scatter' runs on the host, because on a GPU it would need atomic additions, whose "
            "order varies; use backend='cpu', or algorithm='gather' or 'gcd'"
        )
    problem = rewritten(problem, abilities)
    dimensions = dimensions_of(problem)
    choices, declined = by_rules(problem, dimensions), f"Tiled or {tuning.SEARCHED}"
    if abilities.shader:
        turn_down(declined, "GLSL shaders take their thread mapping from the rules alone")
        itemsize = getattr(problem, problem.result).dtype.itemsize
        return jobs.direct(problem, _for_shaders(choices, itemsize), pointers=False)
    if dimensions and not tuning.is_large(problem):
        small = f"the problem moves under {tuning.LARGE >> 20} MiB, so it shares a kernel with other sizes"
        classic = f"algorithm={problem.algorithm!r} has one thread for each element"
        turn_down(declined, small if problem.algorithm == "auto" else classic)
        return jobs.direct(problem, tuning.for_any_size(choices, problem, dimensions[-1].loop))
    # A program with only small problems starts sooner without the search and the tiles.
    from patchfold.operators.columns.gpu import large

    return large.plan(problem, dimensions, choices, abilities.shared_bytes)


def rewritten(problem: Problem, abilities: Abilities) -> Problem:
    """With the fewest dimensions, the cheapest arithmetic and the widest accesses."""
    problem = simplify(problem)
    if not problem.folds:
        wider = _widened(problem), _widened(interleaved(problem))
        return max(wider, key=lambda each: each.cols.dtype.itemsize)
    if problem.algorithm != "auto":
        return problem
    problem = problem if abilities.shader else narrowed(problem, abilities.divides_exactly)
    deep = deepened(problem, MAX_ALIGNMENT // problem.cols.dtype.itemsize)
    return deep if vector_depth(deep, ("image", "cols")) > 1 else problem


def by_rules(problem: Problem, dimensions: list[Dimension]) -> tuning.Choices:
    order = [each.loop for each in dimensions]
    if not problem.folds:
        return tuning.for_unfold(problem, order)
    return tuning.for_fold(problem, order) if problem.algorithm == "auto" else tuning.CLASSIC


def _for_shaders(choices: tuning.Choices, itemsize: int) -> tuning.Choices:
    """Their compilers do best with moderate unrolling and blocks, and a thread must own whole words."""
    choices = choices._replace(unrolled=min(choices.unrolled, 64), block=min(choices.block, 256))
    return choices if itemsize >= 4 else choices._replace(width=max(choices.width, 4 // itemsize), fastest=())


def _widened(problem: Problem) -> Problem:
    """An im2col of wider elements, where neighbours always move together."""
    deep = deepened(problem, MAX_ALIGNMENT // problem.cols.dtype.itemsize)
    group = vector_depth(deep, ("image", "cols"))
    if group == 1:
        return problem
    *planes, plane = deep.planes
    wide = np.dtype(f"V{plane.cols * group}")
    plane = plane._replace(size=plane.size // group, image=wide.itemsize, cols=wide.itemsize)
    image, cols = (operand._replace(dtype=wide) for operand in (deep.image, deep.cols))
    padding = deep.pad_value * group
    return simplify(deep._replace(planes=(*planes, plane), image=image, cols=cols, pad_value=padding))
