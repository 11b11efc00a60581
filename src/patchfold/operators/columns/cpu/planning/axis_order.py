"""Reorder a large problem's axes so that tiles run along the contiguous one."""

from patchfold.core import dtypes
from patchfold.operators.columns.cpu.nest import LONG_ROW, SHORTEST_ROW, as_last_axis
from patchfold.operators.columns.loops import column_order
from patchfold.operators.columns.problem import Plane, Problem


def with_best_last_axis(problem: Problem) -> Problem:
    return _with_image_rows(_with_axes_in_order(problem))


def _with_axes_in_order(problem: Problem) -> Problem:
    """Reverse the axes if the columns have them so, as in Fortran order, and no sum would notice."""
    taps = [abs(span.tap) for span in problem.spans if span.axis.kernel > 1]
    windows = [abs(span.window) for span in problem.spans if span.axis.windows > 1]
    reverse = max(len(taps), len(windows)) > 1 and taps == sorted(taps) and windows == sorted(windows)
    if reverse and column_order(problem)[-1].role != "plane" and _is_unordered(problem):
        return problem._replace(spans=problem.spans[::-1])
    return problem


def _is_unordered(problem: Problem) -> bool:
    if problem.arithmetic is None or dtypes.is_integer(problem.arithmetic.accumulator):
        return True
    return problem.pad_mode == "constant" and sum(span.axis.most_taps > 1 for span in problem.spans) <= 1


def _with_image_rows(problem: Problem) -> Problem:
    """Under a kernel of one column the image's rows are a plane, which may be better as an axis again.

    Otherwise a tile's rows would run down the image, and be written or read across.
    """
    for plane in problem.planes if problem.spans else ():
        last = problem.spans[-1]
        continues = abs(plane.image) < abs(last.image) and plane.cols * plane.size == last.window
        if continues and not plane.bias and _is_better_as_rows(problem, plane):
            return as_last_axis(problem, plane)
    return problem


def _is_better_as_rows(problem: Problem, plane: Plane) -> bool:
    if plane.cols == problem.cols.dtype.itemsize:  # If the image is dense along it too, it is a good depth.
        return plane.image != problem.image.dtype.itemsize and plane.size >= SHORTEST_ROW
    return problem.folds and len(problem.spans) == 1 and plane.size >= LONG_ROW
