"""List a problem's loops, with their trip counts, strides and order in memory."""

import functools

from patchfold.codegen.loops import Loop
from patchfold.operators.columns.problem import Problem


def count_of(problem: Problem, loop: Loop) -> int:
    if loop.role == "plane":
        return problem.planes[loop.dim].size
    axis = problem.spans[loop.dim].axis
    return axis.kernel if loop.role == "tap" else axis.windows if loop.role == "window" else axis.size


def cols_stride(problem: Problem, loop: Loop) -> int:
    if loop.role == "plane":
        return problem.planes[loop.dim].cols
    span = problem.spans[loop.dim]
    return span.tap if loop.role == "tap" else span.window


def image_stride(problem: Problem, loop: Loop) -> int:
    if loop.role == "plane":
        return problem.planes[loop.dim].image
    span = problem.spans[loop.dim]
    return span.image * {"tap": span.axis.dilation, "window": span.axis.stride, "element": 1}[loop.role]


def loops_of(problem: Problem, *roles: str) -> list[Loop]:
    return list(_listed(len(problem.planes), len(problem.spans), roles))


@functools.cache
def _listed(planes: int, spans: int, roles: tuple[str, ...]) -> tuple[Loop, ...]:
    return tuple(Loop(role, dim) for role in roles for dim in range(planes if role == "plane" else spans))


def column_order(problem: Problem) -> list[Loop]:
    """Outermost first. Taps keep their axes' order among themselves, as do windows: sums depend on it."""
    loops = loops_of(problem, "plane", "tap", "window")
    idle = [loop for loop in loops if count_of(problem, loop) == 1]
    busy = sorted(
        (loop for loop in loops if loop not in idle), key=lambda loop: -abs(cols_stride(problem, loop))
    )
    in_order = {role: iter(sorted(loop for loop in busy if loop.role == role)) for role in ("tap", "window")}
    return idle + [loop if loop.role == "plane" else next(in_order[loop.role]) for loop in busy]
