"""Decide whether a large kernel prefetches its input: it must read nearly all of it, and about in order."""

import math
from collections.abc import Sequence
from typing import NamedTuple, cast

from patchfold.codegen.gpu.mapping import ThreadMapping
from patchfold.codegen.gpu.readahead import ReadAhead
from patchfold.codegen.loops import Loop
from patchfold.core.view import byte_span
from patchfold.operators.columns import loops
from patchfold.operators.columns.gpu import tuning
from patchfold.operators.columns.gpu.kernels.tiled import Cut
from patchfold.operators.columns.problem import Problem

# Of the bytes that the input spans. Whatever is prefetched and not read is wasted.
_LEAST_READ = 0.97
# Bytes. A line that is used further from where it is prefetched may leave the L2 cache, and be read twice.
_MOST_DISORDER = 16 * 2**20
# Bytes. A smaller input is mostly in that cache already, and asking for it again costs up to a tenth.
_LEAST_INPUT = tuning.L2_BYTES // 3


class _Step(NamedTuple):
    """A digit of a thread's or a block's number."""

    loop: Loop
    radix: float
    scale: int


def for_threads(problem: Problem, mapping: ThreadMapping, block: int) -> ReadAhead | None:
    steps, threads = [], cast("int", mapping.threads)
    left = threads * (mapping.width if mapping.along is None else 1)  # A flat mapping counts results.
    for loop, divisor, scale in mapping.digits:
        radix = cast("int", divisor.number) if divisor else max(1, left)
        steps.append(_Step(loop, radix, cast("int", scale)))
        left = round(left / radix)
    return _plan(problem, steps, -(-threads // block))


def for_tiles(problem: Problem, cuts: Sequence[Cut], skewed: Sequence[int]) -> ReadAhead | None:
    strides = {Loop("element", dim): problem.spans[dim].axis.stride for dim in skewed}
    steps = [_Step(x.loop, x.tiles, (x.length - x.overlap) * strides.get(x.loop, 1)) for x in cuts]
    return _plan(problem, steps, math.prod(cut.tiles for cut in cuts))


def _plan(problem: Problem, steps: list[_Step], blocks: int) -> ReadAhead | None:
    name = "cols" if problem.folds else "image"
    low, size = byte_span(*problem.dimensions(name), getattr(problem, name).dtype.itemsize)
    if low < 0 or _bytes_read(problem) < _LEAST_READ * size or not _waits_for_memory(problem, size):
        return None
    return ReadAhead.of(size, blocks) if _disorder(problem, steps, size) <= _MOST_DISORDER else None


def _waits_for_memory(problem: Problem, size: int) -> bool:
    """A col2im that sums has many loads under way already, and loses as often as it gains."""
    sums = problem.folds and problem.cols_elements > problem.image_elements
    return size >= _LEAST_INPUT and problem.image_bytes + problem.cols_bytes > tuning.L2_BYTES and not sums


def _bytes_read(problem: Problem) -> float:
    if problem.folds:
        return problem.cols_bytes
    return problem.image_bytes * math.prod(
        min(1 / math.gcd(axis.stride, axis.dilation), axis.kernel * axis.windows / max(1, axis.size))
        for axis, *_ in problem.spans
    )


def _disorder(problem: Problem, steps: list[_Step], size: int) -> float:
    """The range of bytes by which loads stray from one even sweep through the input."""
    even, strayed, covered = size / math.prod(step.radix for step in steps), 0.0, 0.0
    for loop, radix, scale in steps:
        stride = scale * _input_stride(problem, loop)
        strayed += (radix - 1) * abs(stride - even)
        covered += (radix - 1) * stride
        even *= radix
    return strayed + max(0, size - covered)  # The rest lies between the loads of one thread or tile.


def _input_stride(problem: Problem, loop: Loop) -> float:
    if not problem.folds:
        return loops.image_stride(problem, loop)
    if loop.role == "plane":
        return loops.cols_stride(problem, loop)
    span = problem.spans[loop.dim]
    return span.window / span.axis.stride
