"""What the innermost loops over the columns are."""

from typing import NamedTuple

from patchfold.backends.codegen.loops import Loop, column_order, count_of
from patchfold.core.geometry import Axis
from patchfold.core.problem import Problem, Span

# A shorter plane is better transposed with the rows than made one.
_SHORTEST_ROW = 8


class Nest(NamedTuple):
    """The order of the loops, and what the innermost ones are."""

    order: tuple[Loop, ...]
    depth: Loop | None  # a plane that is innermost, such as the channels in channels-last
    major: Loop  # the innermost tap or window loop; a row of the image runs along its axis


def nest_of(problem: Problem, short_run: int = 0) -> tuple[Problem, Nest]:
    """The problem, given a spatial axis if it has none, and its nest.

    A row of fewer windows than ``short_run`` gives way to a much longer loop around the windows.
    """
    problem = problem if problem.spans else _with_axis(problem)
    order = column_order(problem)
    around, windows = [loop for loop in order if loop.role != "window"][-1], count_of(problem, order[-1])
    if order[-1].role == "window" and windows < short_run and 2 * windows <= count_of(problem, around):
        order = [*(loop for loop in order if loop != around), around]
    major = next(loop for loop in reversed(order) if loop.role != "plane")
    return problem, Nest(tuple(order), order[-1] if order[-1].role == "plane" else None, major)


def _with_axis(problem: Problem) -> Problem:
    """Make the plane along which the image is densest an axis with a kernel of one tap."""
    candidates = [plane for plane in problem.planes if not plane.bias]
    if not candidates:
        return problem._replace(spans=(Span(Axis(1, 1, 1, 1, 0, 0), 0, 0, 0),))
    chosen = min(candidates, key=lambda plane: (plane.size < _SHORTEST_ROW, abs(plane.image)))
    planes = list(problem.planes)
    planes.remove(chosen)
    span = Span(Axis(chosen.size, 1, 1, 1, 0, 0), chosen.image, 0, chosen.cols)
    return problem._replace(planes=tuple(planes), spans=(span,))
