"""Order the loops over the columns, and find the innermost ones, which are vectorised."""

from typing import NamedTuple

from patchfold.codegen.loops import Loop
from patchfold.core.geometry import Axis
from patchfold.operators.columns.loops import cols_stride, column_order, count_of
from patchfold.operators.columns.problem import Plane, Problem, Span

# A shorter plane is better transposed with the rows than made one.
SHORTEST_ROW = 8
# A row of so many windows of "rows" can be worth transposing into "columns".
LONG_ROW = 48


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
    order = _with_free_inner_loops(problem, column_order(problem))
    around, windows = [loop for loop in order if loop.role != "window"][-1], count_of(problem, order[-1])
    if order[-1].role == "window" and windows < short_run and 2 * windows <= count_of(problem, around):
        order = [*(loop for loop in order if loop != around), around]
    major = next(loop for loop in reversed(order) if loop.role != "plane")
    if problem.folds and _has_column_of_pixels(problem, order, major):
        major = Loop("tap", len(problem.spans) - 1)
        order = [*(loop for loop in order[:-1] if loop != major), major, order[-1]]
    return problem, Nest(tuple(order), order[-1] if order[-1].role == "plane" else None, major)


def _with_free_inner_loops(problem: Problem, order: list[Loop]) -> list[Loop]:
    """If all taps go around all windows they alone fix the order of a sum, and the other way round."""
    busy = [loop for loop in order if loop.role != "plane" and count_of(problem, loop) > 1]
    inner = [loop for loop in busy if loop.role == busy[-1].role]
    if order[-1].role == "plane" or busy[len(busy) - len(inner) :] != inner:
        return order
    by_stride = iter(sorted(inner, key=lambda loop: -abs(cols_stride(problem, loop))))
    return [next(by_stride) if loop in inner else loop for loop in order]


def _has_column_of_pixels(problem: Problem, order: list[Loop], major: Loop) -> bool:
    """Whether the taps go down the image, and each is a run of its own. The lone tap across then leads."""
    last, span = problem.spans[-1], problem.spans[major.dim]
    down = major.role == "tap" and last.axis.kernel == 1 and abs(last.image) < abs(span.image)
    return down and order[-1].role == "plane" and count_of(problem, order[-1]) >= SHORTEST_ROW


def _with_axis(problem: Problem) -> Problem:
    """Make the plane along which the image is densest an axis with a kernel of one tap."""
    candidates = [plane for plane in problem.planes if not plane.bias]
    if not candidates:
        return problem._replace(spans=(Span(Axis(1, 1, 1, 1, 0, 0), 0, 0, 0),))
    chosen = min(candidates, key=lambda plane: (plane.size < SHORTEST_ROW, abs(plane.image)))
    return as_last_axis(problem, chosen)


def as_last_axis(problem: Problem, plane: Plane) -> Problem:
    planes = list(problem.planes)
    planes.remove(plane)
    span = Span(Axis(plane.size, 1, 1, 1, 0, 0), plane.image, 0, plane.cols)
    return problem._replace(planes=tuple(planes), spans=(*problem.spans, span))
