"""The entry point of CPU planning: simplify the problem, then try the schedules in order.

Planners are imported as they are needed: all of them together would be a third of a first call's time.
"""

from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.cpu.target import Target
from patchfold.operators.columns import fixed_sizes, loops
from patchfold.operators.columns.cpu.planning import plain
from patchfold.operators.columns.cpu.planning.tuning import Tuning, ruled_out
from patchfold.operators.columns.narrowing import without_idle_taper
from patchfold.operators.columns.problem import Problem
from patchfold.operators.columns.simplify import simplify

# Windows. A small problem with longer rows gains too little from UnfoldFlat to repay planning it.
_SHORT_ROW = 8


def plan(problem: Problem, target: Target, tuning: Tuning) -> list[tuple[Problem, CpuJob]]:
    """Jobs that write disjoint parts of the result, each with the problem that gives its addresses."""
    problem = simplify(without_idle_taper(problem))
    is_large = tuning.is_large(problem)
    is_plain = not is_large or plain.suits_large(problem, tuning)
    if is_plain and (job := plain.plan(problem, target, tuning)):
        return [(problem, job)]
    if is_large:
        from patchfold.operators.columns.cpu.planning import axis_order

        problem = axis_order.with_best_last_axis(problem)
        tuning = tuning._replace(fixes_sizes=_fixes_sizes(problem, tuning))
    if not problem.folds:
        return [(problem, _unfold(problem, target, tuning))]
    from patchfold.operators.columns.cpu.planning import fold_choice

    return fold_choice.plan(problem, target, tuning)


def _fixes_sizes(problem: Problem, tuning: Tuning) -> bool:
    """The number of planes stays a run-time argument, so that every batch shares the kernel."""
    pixels = problem.planes and abs(problem.planes[-1].cols) == problem.cols.dtype.itemsize
    short = problem.spans and problem.spans[-1].axis.windows <= tuning.fixed_row and not pixels
    return bool(short) and fixed_sizes.admits(problem, problem.spans, tuning.fixed_sizes)


def _unfold(problem: Problem, target: Target, tuning: Tuning) -> CpuJob:
    innermost = loops.column_order(problem)[-1:]
    dense = any(abs(loops.cols_stride(problem, loop)) == problem.cols.dtype.itemsize for loop in innermost)
    if tuning.elementwise or ruled_out("UnfoldTiles", {"the result has no contiguous dimension": not dense}):
        from patchfold.operators.columns.cpu.planning import elementwise

        return elementwise.unfold(problem)
    from patchfold.operators.columns.cpu.planning import unfold_tiles

    if not tuning.is_too_small(problem, "UnfoldFlat", _SHORT_ROW):
        from patchfold.operators.columns.cpu.planning import unfold_flat

        if flat := unfold_flat.plan(problem, target, tuning):
            return flat
    return unfold_tiles.plan(problem, target, tuning)
