"""From a checked call to its launch: lower it to problems, and have a backend's planner prepare each."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from patchfold.core import dtypes, forking
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import Geometry
from patchfold.core.protocols import InOrder, Launch
from patchfold.core.view import HOST, ArraySignature
from patchfold.operators.columns import coverage, lowering, tables
from patchfold.operators.columns.arithmetic import Arithmetic, shares
from patchfold.operators.columns.options import FoldOptions, with_fill
from patchfold.operators.columns.problem import WEIGHTS, Problem
from patchfold.runtime import cache

# Visiting so many padded cells takes well under a millisecond; and so many for each entry, about as long as
# the entry itself takes on the general path.
_FREE_PADDING, _PADDING_PER_ENTRY = 2**16, 16


def unfold(
    geometry: Geometry, pad_value: bytes, backend: str, x: ArraySignature, cols: ArraySignature
) -> Launch:
    return _prepared(lowering.lower_im2col(geometry, x, cols, pad_value), backend)


def fold(geometry: Geometry, options: FoldOptions, backend: str, *signatures: Any) -> Launch:
    """Of the columns, weights, bias and image. The geometry stands in for the options' window and shape."""
    cols, weights, bias, _ = signatures
    if options.reduce == "sum" and geometry.window.pad_mode != "constant":
        _check_padding(geometry)
    launch_for = functools.partial(_fold, geometry, options, backend, signatures)
    return tables.by_bias(options.arithmetic(cols.dtype, weights is not None), bias, launch_for)


# For the pieces of composite calls. Their geometries may have negative paddings, which no options could
# spell.
cached_unfold, cached_fold = cache.memoized(unfold), cache.memoized(fold)


def _fold(
    geometry: Geometry, options: FoldOptions, backend: str, signatures: Sequence[Any], fractional_bias: bool
) -> Launch:
    cols, weights, bias, image = signatures
    arithmetic = options.arithmetic(cols.dtype, weights is not None, fractional_bias)
    steps, reads_device = list[tables.Step](), False
    if weights and options.must_reach_all:
        if weights.device == HOST or dtypes.is_integer(options.dtype):
            steps.append(functools.partial(_check_reached, geometry, arithmetic, weights))
            reads_device = weights.device != HOST
        else:  # Reading them would make the host wait, so a mean of nothing shows as 0/0.
            options = options._replace(fill=math.nan)
    ready = tables.for_kernels(options, arithmetic, weights, bias, steps)
    arithmetic = with_fill(arithmetic, options.fill, options.dtype)
    problems = lowering.lower_col2im(
        geometry, image, cols, arithmetic, ready.get("weights"), ready.get("bias"), options.taper
    )
    launch = _prepared([problem._replace(algorithm=options.algorithm) for problem in problems], backend)
    return tables.after(steps, launch, reads_device)


def _prepared(problems: list[Problem], backend: str) -> Launch:
    module = {"reference": "reference", "cpu": "cpu.backend"}.get(backend, "gpu.backend")
    prepare = forking.load(f"patchfold.operators.columns.{module}").prepare
    return InOrder.of([prepare(problem, backend) for problem in problems])


def _check_padding(geometry: Geometry) -> None:
    """A sum visits every padded cell that repeats an element, even where the taps skip most of them."""
    for index, axis in enumerate(geometry.axes):
        padding = axis.before + max(axis.overhang, 0)
        most = max(_FREE_PADDING, _PADDING_PER_ENTRY * (axis.size + axis.kernel * axis.windows))
        if padding > most:
            raise GeometryError(
                f"spatial axis {index} has {padding} elements of padding, and a sum under pad_mode="
                f"{geometry.window.pad_mode!r} takes at most {most} there; use a smaller dilation or "
                "padding, or "
                "pad_mode='constant'"
            )


def _check_reached(geometry: Geometry, arithmetic: Arithmetic, weights: ArraySignature, *arrays: Any) -> None:
    values = shares(tables.values(WEIGHTS, weights, *arrays), arithmetic.reduce, arithmetic.accumulator)
    coverage.check_reached(geometry, arithmetic.reduce, values)
