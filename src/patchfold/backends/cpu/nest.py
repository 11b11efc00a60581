"""What the innermost loops over the columns are."""

from typing import NamedTuple

from patchfold.backends.codegen.loops import Loop, column_order, count_of
from patchfold.core.geometry import Axis
from patchfold.core.problem import Plane, Problem, Span

# A shorter plane is better transposed with the rows than made one.
_SHORTEST_ROW = 8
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
    order = column_order(problem)
    around, windows = [loop for loop in order if loop.role != "window"][-1], count_of(problem, order[-1])
    if order[-1].role == "window" and windows < short_run and 2 * windows <= count_of(problem, around):
        order = [*(loop for loop in order if loop != around), around]
    major = next(loop for loop in reversed(order) if loop.role != "plane")
    if problem.arithmetic is not None and _has_column_of_pixels(problem, order, major):
        major = Loop("tap", len(problem.spans) - 1)
        order = [*(loop for loop in order[:-1] if loop != major), major, order[-1]]
    return problem, Nest(tuple(order), order[-1] if order[-1].role == "plane" else None, major)


def _has_column_of_pixels(problem: Problem, order: list[Loop], major: Loop) -> bool:
    """Whether the taps go down the image, and each is a run of its own. The lone tap across then leads."""
    last = problem.spans[-1]
    down = (
        major.role == "tap"
        and last.axis.kernel == 1
        and abs(last.image) < abs(problem.spans[major.dim].image)
    )
    return down and order[-1].role == "plane" and count_of(problem, order[-1]) >= _SHORTEST_ROW


def _with_axis(problem: Problem) -> Problem:
    """Make the plane along which the image is densest an axis with a kernel of one tap."""
    candidates = [plane for plane in problem.planes if not plane.bias]
    if not candidates:
        return problem._replace(spans=(Span(Axis(1, 1, 1, 1, 0, 0), 0, 0, 0),))
    chosen = min(candidates, key=lambda plane: (plane.size < _SHORTEST_ROW, abs(plane.image)))
    return _as_last_axis(problem, chosen)


def with_image_rows(problem: Problem) -> Problem:
    """Under a kernel of one column the image's rows are a plane, which may be better as an axis again.

    Otherwise a tile's rows would run down the image, and be written or read across.
    """
    for plane in problem.planes if problem.spans else ():
        last = problem.spans[-1]
        continues = abs(plane.image) < abs(last.image) and plane.cols * plane.size == last.window
        if continues and not plane.bias and _is_better_as_rows(problem, plane):
            return _as_last_axis(problem, plane)
    return problem


def _is_better_as_rows(problem: Problem, plane: Plane) -> bool:
    if plane.cols == problem.cols.dtype.itemsize:  # If the image is dense along it too, it is a good depth.
        return plane.image != problem.image.dtype.itemsize and plane.size >= _SHORTEST_ROW
    return problem.arithmetic is not None and len(problem.spans) == 1 and plane.size >= LONG_ROW


def _as_last_axis(problem: Problem, plane: Plane) -> Problem:
    planes = list(problem.planes)
    planes.remove(plane)
    span = Span(Axis(plane.size, 1, 1, 1, 0, 0), plane.image, 0, plane.cols)
    return problem._replace(planes=tuple(planes), spans=(*problem.spans, span))
