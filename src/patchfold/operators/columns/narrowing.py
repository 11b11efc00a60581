"""Switch a col2im to narrower accumulators or cheaper arithmetic where the bits provably stay the same."""

import math

import numpy as np

from patchfold.core import dtypes
from patchfold.core.geometry import Axis
from patchfold.operators.columns.arithmetic import Arithmetic
from patchfold.operators.columns.problem import Problem


def most_contributions(problem: Problem) -> int:
    """A bound on the entries that land on one element."""
    return math.prod(_most_along(span.axis, problem.pad_mode) for span in problem.spans)


def _most_along(axis: Axis, pad_mode: str) -> int:
    on_a_cell = min(axis.most_taps, axis.windows)
    if pad_mode == "constant" or not axis.padded:
        return on_a_cell
    # Each repeat of the image holds an element once, but any cell of the padding may repeat the edge.
    repeats = axis.reach if pad_mode == "edge" else axis.reach // max(axis.size - 1, 1) + 2
    return on_a_cell * repeats


def without_idle_taper(problem: Problem) -> Problem:
    """The mean of one entry is w·x / w. That is x to within an ulp, which storing it as x's type rounds away.

    It takes a type much narrower than the accumulator, in range too, so that w·x cannot underflow.
    """
    arithmetic, dtype = problem.arithmetic, dtypes.native(problem.cols.dtype)
    whole = dtypes.is_integer(dtype)
    if (
        arithmetic is None
        or not (problem.weights and problem.weights.taper and arithmetic.reduce == "mean")
        or not (dtype.itemsize <= 4 if whole else dtype == np.float16)
        or dtype != dtypes.native(problem.image.dtype)
        or arithmetic.accumulate
        or arithmetic.fill
        or problem.bias is not None
        or most_contributions(problem) > 1
    ):
        return problem
    return problem._replace(
        spans=tuple(span._replace(weight=0) for span in problem.spans),
        weights=None,
        arithmetic=arithmetic._replace(accumulator=np.dtype(np.int64) if whole else arithmetic.accumulator),
    )


def narrowed(problem: Problem, divides_exactly: bool) -> Problem:
    """``divides_exactly``: the device rounds a quotient of floats correctly."""
    arithmetic, most = problem.arithmetic, most_contributions(problem)
    if arithmetic is None or problem.weights is not None or arithmetic.fill:
        return problem
    if most == 1:  # The mean, max or min of one entry is its sum.
        arithmetic = arithmetic._replace(reduce="sum")
    if dtypes.is_integer(problem.cols.dtype):
        arithmetic = _for_integers(problem, arithmetic, most, divides_exactly)
    return problem._replace(arithmetic=arithmetic)


def _for_integers(problem: Problem, arithmetic: Arithmetic, most: int, divides_exactly: bool) -> Arithmetic:
    lowest, highest = dtypes.integer_range(problem.cols.dtype)
    largest, result = most * max(-lowest, highest), problem.image.dtype
    if largest >= 2**31 or arithmetic.accumulator == np.int32:
        return arithmetic
    narrow = arithmetic._replace(accumulator=np.dtype(np.int32))
    if dtypes.is_integer(arithmetic.accumulator) and not arithmetic.divides:
        return narrow
    if problem.bias is not None or arithmetic.accumulate or (arithmetic.divides and not divides_exactly):
        return arithmetic
    if dtypes.is_integer(result):
        low, high = dtypes.integer_range(result)
        if lowest < low or high < highest:  # It may have to be clamped.
            return arithmetic
        # A mean that is no tie lies at least 1 / (2·count) from one, which is beyond the float's error.
        single = largest < 2**23
    else:
        # The sum is exact, and a quotient rounded twice is right if the first time kept twice the digits.
        single = result.itemsize <= 4 and largest < 2**24
    return narrow._replace(quotient=np.dtype(np.float32 if single else np.float64))


def with_int16_sums(problem: Problem) -> Problem:
    """Few enough bytes are summed in 16 bits, of which a vector holds twice as many."""
    arithmetic = problem.arithmetic
    if arithmetic is None or arithmetic.accumulator != np.int32 or problem.cols.dtype.itemsize > 1:
        return problem
    lowest, highest = dtypes.integer_range(problem.cols.dtype)
    if most_contributions(problem) * max(-lowest, highest) >= 2**15:
        return problem
    return problem._replace(arithmetic=arithmetic._replace(accumulator=np.dtype(np.int16)))


def with_mean_as_shift(problem: Problem) -> Problem:
    """With at most two entries on an element along each axis, a mean of bytes is a shift.

    Wider integers gain nothing from it.
    """
    arithmetic = problem.arithmetic
    if arithmetic is None or arithmetic.quotient is None or not dtypes.is_integer(problem.image.dtype):
        return problem
    if not arithmetic.divides or arithmetic.accumulator != np.int16:
        return problem
    counts = [_most_along(span.axis, problem.pad_mode) for span in problem.spans]
    if max(counts, default=1) > 2:
        return problem
    return problem._replace(arithmetic=arithmetic._replace(halvings=counts.count(2)))


def as_bit_copy(problem: Problem) -> Problem:
    """A col2im that only moves narrow elements keeps them as they are stored; see `Arithmetic.moves`."""
    arithmetic, dtype = problem.arithmetic, dtypes.native(problem.cols.dtype)
    if (
        arithmetic is None
        or dtype != dtypes.native(problem.image.dtype)
        or dtype.itemsize >= 4
        or dtype.kind == "b"
        or arithmetic.saturate
        or arithmetic.accumulate
        or any((problem.weights, problem.bias, arithmetic.fill))
        or most_contributions(problem) > 1
    ):
        return problem
    return problem._replace(arithmetic=Arithmetic("sum", np.dtype(f"u{dtype.itemsize}"), False, False))
