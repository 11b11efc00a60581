"""Merge and split a problem's dimensions into a canonical form, so that few schedules serve all calls."""

import math
from typing import NamedTuple, TypeVar

from patchfold.core.geometry import Axis
from patchfold.operators.columns.problem import Plane, Problem, Span


def simplify(problem: Problem) -> Problem:
    """An equal problem, its planes merged and ordered from the outermost in the columns."""
    planes, spans = list(problem.planes), []
    for span in problem.spans:
        if _is_a_copy(span.axis, problem):
            axis = span.axis
            planes.append(Plane(axis.windows, span.image * axis.stride, span.window))
            planes.append(Plane(axis.kernel, span.image * axis.dilation, span.tap))
        else:
            spans.append(_without_idle_steps(span))
    padded = any(span.axis.padded for span in spans)
    return problem._replace(
        planes=_merged(planes), spans=tuple(spans), pad_mode=problem.pad_mode if padded else "constant"
    )


def _is_a_copy(axis: Axis, problem: Problem) -> bool:
    """Whether only one tap or one window walks an axis, so that it is no more than a plane."""
    if axis.padded or min(axis.kernel, axis.windows) > 1 or (problem.weights is not None and axis.kernel > 1):
        return False
    # col2im must also write the elements that such a walk skips.
    return not problem.folds or axis.kernel * axis.windows == axis.size


class Block(NamedTuple):
    """A `Plane` along which the weights may vary."""

    size: int
    image: int
    cols: int
    bias: int = 0
    weight: int = 0


Dimension = TypeVar("Dimension", Plane, Block)


def as_blocks(problem: Problem) -> tuple[Block, ...] | None:
    """The problem with no spatial axes, if on each the windows tile the image exactly."""
    blocks = [Block(*plane) for plane in problem.planes]
    for span in problem.spans:
        axis = span.axis
        abut = axis.windows == 1 or axis.stride == axis.kernel
        if axis.padded or axis.dilation > 1 or not abut or axis.reach != axis.size:
            return None
        blocks += [
            Block(axis.windows, span.image * axis.stride, span.window),
            Block(axis.kernel, span.image, span.tap, 0, span.weight),
        ]
    return _merged(blocks)


def _without_idle_steps(span: Span) -> Span:
    """A step that is never taken should not select a kernel."""
    axis = span.axis
    if axis.windows == 1:
        axis = axis._replace(stride=1, after=axis.overhang)
        span = span._replace(window=0)
    if axis.kernel == 1:
        axis = axis._replace(dilation=1)
        span = span._replace(tap=0, weight=0)
    return span._replace(axis=axis)


def _merged(planes: list[Dimension]) -> tuple[Dimension, ...]:
    merged: list[Dimension] = []
    for plane in sorted((p for p in planes if p.size != 1), key=lambda p: -abs(p.cols)):
        _, *strides = plane
        if merged and list(merged[-1][1:]) == [stride * plane.size for stride in strides]:
            plane = plane._replace(size=merged.pop().size * plane.size)
        merged.append(plane)
    return tuple(merged)


def deepened(problem: Problem, most: int) -> Problem:
    """The problem with part of its last axis split off as a dense plane, of up to ``most`` elements.

    If the kernel, stride, padding and size are all multiples of n, then n neighbours always move together.
    """
    if not problem.spans or problem.weights is not None:
        return problem
    span = problem.spans[-1]
    if (span.image, span.tap) != (problem.image.dtype.itemsize, problem.cols.dtype.itemsize):
        return problem
    common = _common_factor(problem, span.axis)
    return _in_groups(problem, {len(problem.spans) - 1: common if common <= most else math.gcd(common, most)})


def coarsened(problem: Problem, least: int) -> Problem:
    """As `deepened`, on every axis where at least so many neighbours move together, however they are stored.

    Windows of 384 that lie 288 apart become windows of 4 that lie 3 apart, and a plane of 96.
    """
    if problem.weights is not None:
        return problem
    factors = [_common_factor(problem, span.axis) for span in problem.spans]
    return _in_groups(problem, {dim: each for dim, each in enumerate(factors) if each >= least})


def _common_factor(problem: Problem, axis: Axis) -> int:
    if axis.dilation > 1 or (axis.padded and problem.pad_mode != "constant"):
        return 1
    return math.gcd(axis.kernel, axis.stride if axis.windows > 1 else 0, axis.before, axis.size)


def _in_groups(problem: Problem, groups: dict[int, int]) -> Problem:
    """With a plane of so many neighbours split off each of these axes."""
    if math.prod(groups.values()) == 1:
        return problem
    planes, spans = list(problem.planes), list(problem.spans)
    for dim, group in groups.items():
        axis, image, tap, window, _ = spans[dim]
        size, kernel, stride, before = (
            n // group for n in (axis.size, axis.kernel, axis.stride, axis.before)
        )
        coarse = Axis(size, kernel, max(stride, 1), 1, before, axis.overhang // group)
        spans[dim] = Span(coarse, image * group, tap * group, window)
        planes.append(Plane(group, image, tap))
    return simplify(problem._replace(planes=tuple(planes), spans=tuple(spans)))


def interleaved(problem: Problem) -> Problem:
    """The problem with its innermost plane merged into the last axis, as in a row of RGB pixels."""
    if not (problem.spans and problem.planes) or problem.weights or problem.pad_mode != "constant":
        return problem
    span, (depth, image, cols, bias) = problem.spans[-1], problem.planes[-1]
    if span.axis.dilation > 1 or bias or (span.image, span.tap) != (depth * image, depth * cols):
        return problem
    size, kernel, stride, _, before, after = (number * depth for number in span.axis)
    fine = Span(Axis(size, kernel, stride, 1, before, after), image, cols, span.window)
    return problem._replace(planes=problem.planes[:-1], spans=(*problem.spans[:-1], fine))
