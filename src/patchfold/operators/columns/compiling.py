"""From a checked call to its launch: lower it to problems, and have a backend's planner prepare each."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from patchfold.core import dtypes, forking
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import Geometry
from patchfold.core.protocols import Arguments, InOrder, Launch
from patchfold.core.view import HOST, ArraySignature, array_at, contiguous_strides
from patchfold.devices import float_mode
from patchfold.operators.columns import arithmetic as numerics
from patchfold.operators.columns import coverage, lowering
from patchfold.operators.columns.options import FoldOptions, with_fill
from patchfold.operators.columns.problem import BIAS, WEIGHTS, Problem
from patchfold.runtime import cache

# Visiting so many padded cells takes well under a millisecond; and so many for each entry, about as long as
# the entry itself takes on the general path.
_FREE_PADDING, _PADDING_PER_ENTRY = 2**16, 16

# Runs before a launch. It may change an address, and returns what keeps that memory alive.
_Step = Callable[[list[int], Arguments], Any]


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
    exact = dtypes.is_integer(options.arithmetic(cols.dtype, weights is not None).accumulator)
    if exact and bias and not dtypes.is_integer(bias.dtype):
        return _ByBias(bias, launch_for)
    return launch_for(False)


# For the pieces of composite calls. Their geometries may have negative paddings, which no options could
# spell.
cached_unfold, cached_fold = cache.memoized(unfold), cache.memoized(fold)


def _fold(
    geometry: Geometry, options: FoldOptions, backend: str, signatures: Sequence[Any], fractional_bias: bool
) -> Launch:
    cols, weights, bias, image = signatures
    arithmetic = options.arithmetic(cols.dtype, weights is not None, fractional_bias)
    accumulator, steps, reads_device = arithmetic.accumulator, list[_Step](), False
    if weights and options.must_reach_all:
        if weights.device == HOST or dtypes.is_integer(options.dtype):
            steps.append(functools.partial(_check_reached, geometry, options.reduce, weights))
            reads_device = weights.device != HOST
        else:  # Reading them would make the host wait, so a mean of nothing shows as 0/0.
            options = options._replace(fill=math.nan)
    if options.taper:
        weights = _dense(geometry.window.kernel, accumulator)
        steps.append(functools.partial(_point_at_taper, (options.taper, geometry.window.kernel, accumulator)))
    tables = _converted(WEIGHTS, weights, accumulator, steps), _converted(BIAS, bias, accumulator, steps)
    arithmetic = with_fill(arithmetic, options.fill, options.dtype)
    problems = lowering.lower_col2im(geometry, image, cols, arithmetic, *tables, options.taper)
    launch = _prepared([problem._replace(algorithm=options.algorithm) for problem in problems], backend)
    return _AfterSteps(steps, launch, reads_device) if steps else launch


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


def _dense(shape: tuple[int, ...], dtype: DType) -> ArraySignature:
    return ArraySignature(shape, contiguous_strides(shape, dtype.itemsize), dtype, HOST)


def _values(position: int, table: ArraySignature, addresses: list[int], arguments: Arguments) -> Array:
    if table.device == HOST:
        return array_at(addresses[position], table.shape, table.strides, table.dtype, None)
    argument: Any = arguments[position]
    values: Array = argument.adapter.to_host(argument.view)
    return values


def _check_reached(geometry: Geometry, reduce: str, weights: ArraySignature, *arrays: Any) -> None:
    coverage.check_reached(geometry, reduce, _values(WEIGHTS, weights, *arrays))


@functools.lru_cache(16)  # Few, because a table is as large as the kernel.
@float_mode.standard
def _taper(name: str, kernel: tuple[int, ...], dtype: DType) -> tuple[Array, int]:
    table = numerics.taper(name, kernel, dtype)
    return table, table.ctypes.data


def _point_at_taper(which: tuple[Any, ...], addresses: list[int], _: Arguments) -> Array:
    table, addresses[WEIGHTS] = _taper(*which)
    return table


def _converted(position: int, table: ArraySignature | None, accumulator: DType, steps: list[_Step]) -> Any:
    """Kernels convert a table on a GPU as they read it. One on the host may need a step."""
    if table is None or table.device != HOST:
        return table
    wanted = _dense(table.shape, numerics.operand_type(table.dtype, accumulator))
    if table[:3] == wanted[:3] and table.misalignment % table.dtype.itemsize == 0:
        return table

    @float_mode.standard
    def convert(addresses: list[int], arguments: Arguments) -> Array:
        with np.errstate(over="ignore"):
            copy = _values(position, table, addresses, arguments).astype(wanted.dtype, order="C")
        addresses[position] = copy.ctypes.data
        return copy

    steps.append(convert)
    return wanted


class _AfterSteps(Launch):
    def __init__(self, steps: list[_Step], launch: Launch, needs_arguments: bool) -> None:
        self.steps, self.launch, self.needs_arguments = steps, launch, needs_arguments

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        _alive = [step(addresses, arguments) for step in self.steps]
        self.launch(addresses, stream, arguments)

    def explain(self) -> str:
        return self.launch.explain()


class _ByBias(Launch):
    """A float bias on integers decides the accumulator by its values, even if a GPU holds them."""

    def __init__(self, bias: ArraySignature, launch_for: Callable[[bool], Launch]) -> None:
        self.bias, self.needs_arguments = bias, bias.device != HOST
        self.launch_for: Callable[[bool], Launch] = functools.cache(
            functools.partial(cache.compiled, launch_for)
        )

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        whole = numerics.is_whole(_values(BIAS, self.bias, addresses, arguments))
        self.launch_for(not whole)(addresses, stream, arguments)

    def explain(self) -> str:
        return self.launch_for(False).explain()
