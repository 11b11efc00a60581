"""Cheaper arithmetic that provably gives the same bits."""

import math

import numpy as np

from patchfold.core import dtypes
from patchfold.core.arithmetic import Arithmetic
from patchfold.core.geometry import Axis
from patchfold.core.problem import Problem


def most_contributions(problem: Problem) -> int:
    """A bound on the entries that land on one element."""
    return math.prod(_most_along(span.axis, problem.pad_mode) for span in problem.spans)


def _most_along(axis: Axis, pad_mode: str) -> int:
    tap_step = axis.stride // math.gcd(axis.stride, axis.dilation)
    on_a_cell = min(-(-axis.kernel // tap_step), axis.windows)
    if pad_mode == "constant" or not axis.padded:
        return on_a_cell
    # Each repeat of the image holds an element once, but any cell of the padding may repeat the edge.
    repeats = axis.reach if pad_mode == "edge" else axis.reach // max(axis.size - 1, 1) + 2
    return on_a_cell * repeats


def narrowed(problem: Problem, divides_exactly: bool) -> Problem:
    """``divides_exactly``: the device rounds a quotient of floats correctly."""
    arithmetic, most = problem.arithmetic, most_contributions(problem)
    if arithmetic is None or problem.weights is not None:
        return problem
    if most == 1:  # The mean, max or min of one entry is its sum.
        arithmetic = arithmetic._replace(reduce="sum")
    if dtypes.is_integer(problem.cols.dtype):
        name = _integer_accumulator(problem, arithmetic, most, divides_exactly)
        arithmetic = arithmetic._replace(accumulator=np.dtype(name or arithmetic.accumulator))
    return problem._replace(arithmetic=arithmetic)


def _integer_accumulator(
    problem: Problem, arithmetic: Arithmetic, most: int, divides_exactly: bool
) -> str | None:
    lowest, highest = dtypes.integer_range(problem.cols.dtype)
    largest, result = most * max(-lowest, highest), problem.image.dtype
    if dtypes.is_integer(arithmetic.accumulator) and not arithmetic.divides:
        return "int32" if largest < 2**31 else None
    if problem.bias is not None or arithmetic.accumulate or (arithmetic.divides and not divides_exactly):
        return None
    if not dtypes.is_integer(result):
        # The sum is exact, and a quotient rounded twice is right if the first time kept twice the digits.
        return "float32" if result.itemsize <= 4 and largest < 2**24 else None
    low, high = dtypes.integer_range(result)
    if lowest < low or high < highest:  # An integer would wrap where a float is clamped.
        return None
    # A mean that is no tie lies 1 / (2·count) from one or more, which is then beyond the float's error.
    return "float32" if largest < 2**23 else "float64" if largest < 2**52 else None


def as_bits(problem: Problem) -> Problem:
    """A col2im that only moves narrow elements keeps them as they are stored; see `Arithmetic.moves`."""
    arithmetic, dtype = problem.arithmetic, dtypes.native(problem.cols.dtype)
    if (
        arithmetic is None
        or dtype != dtypes.native(problem.image.dtype)
        or dtype.itemsize >= 4
        or dtype.kind == "b"
        or arithmetic.saturate
        or arithmetic.accumulate
        or any((problem.weights, problem.bias))
        or most_contributions(problem) > 1
    ):
        return problem
    return problem._replace(arithmetic=Arithmetic("sum", np.dtype(f"u{dtype.itemsize}"), False, False))
