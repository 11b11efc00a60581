"""Decide which large problems get a kernel for their one size.

Such a kernel takes a tenth of a second or more to make. So that changing sizes do not each pay that, only the
first few with the same window, types and layout get one.
"""

import functools
from collections.abc import Hashable

from patchfold.operators.columns import loops
from patchfold.operators.columns.problem import Problem

_FAMILIES_KEPT = 256


def admits(problem: Problem, size: Hashable, most: int) -> bool:
    """Whether ``size``, which is all that its kernel would compile in, is among the first ``most``."""
    windows = tuple((axis.kernel, axis.stride, axis.dilation) for axis, *_ in problem.spans)
    types = problem.image.dtype, problem.cols.dtype, problem.arithmetic
    sizes = _sizes((problem.device, problem.pad_mode, windows, types, tuple(loops.column_order(problem))))
    if len(sizes) < most:
        sizes.add(size)
    return size in sizes


@functools.lru_cache(_FAMILIES_KEPT)
def _sizes(family: Hashable) -> set[Hashable]:
    return set()
