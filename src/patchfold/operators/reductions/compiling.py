"""From a checked call to its launch: one kernel, or for a box too large for tiles, passes along its axes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from patchfold.core import forking
from patchfold.core.errors import BackendError
from patchfold.core.protocols import InOrder, Launch
from patchfold.core.view import ArraySignature, ArrayType, contiguous_strides
from patchfold.operators.reductions import passes
from patchfold.operators.reductions.options import ReduceOptions
from patchfold.operators.reductions.problem import Problem, Reduction
from patchfold.operators.reductions.reference import Reference

# The workspace follows the image and the result among a call's arrays.
_WORKSPACE, _ALIGNMENT = 2, 256


class _Array(NamedTuple):
    position: int
    signature: ArraySignature
    offset: int = 0


class _Plan(Protocol):
    """For one pass from one array to another."""

    problem: Problem

    def is_wasteful(self) -> bool:
        """Whether a trip through memory between the axes of a box would cost less."""

    def launch(self) -> Launch: ...


def _plan(
    options: ReduceOptions,
    locates: bool,
    backend: str,
    arrays: Sequence[_Array],
    whole: Reduction | None = None,
) -> _Plan:
    signatures = [each.signature for each in arrays]
    places = [(each.position, each.offset) for each in arrays]
    if backend == "cpu":
        cpu = forking.load("patchfold.operators.reductions.cpu.backend")
        return cast("_Plan", cpu.Plan(options, locates, signatures, places, whole))
    gpu = forking.load("patchfold.operators.reductions.gpu.backend")
    return cast("_Plan", gpu.Plan(options, locates, signatures, places, whole, backend))


def _is_better_by_axis(plan: _Plan) -> bool:
    """A pass hands on one number: no sum of squares, and no count of the NaN that a sum has skipped."""
    reduction, _, inner = plan.problem
    skips_in_sums = reduction.name in ("sum", "mean") and reduction.skips_nan
    if not reduction.is_separable or reduction.sums_squares or skips_in_sums:
        return False
    return plan.is_wasteful() and sum(each.kernel > 1 for each in inner) > 1


def check_backend(backend: str) -> None:
    if backend == "gles":
        raise BackendError("backend='gles' has no kernels for window reductions; use 'opencl' or 'cpu'")


def prepare(
    options: ReduceOptions, locates: bool, backend: str, x: ArraySignature, out: ArraySignature
) -> Any:
    check_backend(backend)
    if 0 in out.shape:
        return InOrder([])
    if backend == "reference":
        return Reference(options, locates, x, out)
    whole = _plan(options, locates, backend, (_Array(0, x), _Array(1, out)))
    if not _is_better_by_axis(whole):
        return whole.launch()
    reduction, groupings = whole.problem.reduction, passes.groupings(options, x)
    summed = reduction if passes.has_narrow_sums(reduction) else None
    # A pass keeps no halo of its first axis, so the later axes may well fit one pass together.
    for groups in groupings:
        steps = list(passes.split(options, x, groups, summed is not None))
        arrays, workspace = _arrays(steps, x, out)
        plans = [_plan(each, False, backend, arrays[at : at + 2], summed) for at, each in enumerate(steps)]
        if not _is_better_by_axis(plans[-1]):
            break
    return InOrder([each.launch() for each in plans], workspace)


def _arrays(
    steps: Sequence[ReduceOptions], x: ArraySignature, out: ArraySignature
) -> tuple[list[_Array], ArrayType]:
    """Passes write to the two halves of a workspace in turn, and the last one to the result."""
    shapes = [x.shape]
    for each in steps[:-1]:
        shapes.append(each.result_shape(shapes[-1]))
    dtype = steps[0].dtype
    half = -(-max(map(math.prod, shapes[1:])) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    between = [
        _Array(
            _WORKSPACE,
            ArraySignature(shape, contiguous_strides(shape, dtype.itemsize), dtype, x.device),
            at % 2 * half,
        )
        for at, shape in enumerate(shapes[1:])
    ]
    workspace = ArrayType((half * min(2, len(between)),), np.dtype(np.uint8))
    return [_Array(0, x), *between, _Array(1, out)], workspace
