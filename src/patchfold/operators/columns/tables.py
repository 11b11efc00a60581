"""What happens to col2im's small arrays on the host before a launch: checks, conversions and tapers."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.protocols import Arguments, Launch
from patchfold.core.view import HOST, ArraySignature, array_at, contiguous_strides
from patchfold.devices import float_mode
from patchfold.operators.columns import arithmetic as numerics
from patchfold.operators.columns.options import FoldOptions
from patchfold.operators.columns.problem import BIAS, WEIGHTS
from patchfold.runtime import cache

# Runs before a launch. It may change an address, and returns what keeps that memory alive.
Step = Callable[[list[int], Arguments], Any]


def for_kernels(
    options: FoldOptions,
    arithmetic: numerics.Arithmetic,
    weights: ArraySignature | None,
    bias: ArraySignature | None,
    steps: list[Step],
) -> dict[str, ArraySignature]:
    """The weights and the bias that there are, as kernels read them once the added steps have run."""
    accumulator, kernel = arithmetic.accumulator, options.window.kernel
    if options.taper:
        weights = _dense(kernel, accumulator)
        steps.append(functools.partial(_point_at_taper, (options.taper, kernel, accumulator)))
    given = {"weights": (WEIGHTS, weights), "bias": (BIAS, bias)}
    return {name: _converted(at, table, accumulator, steps) for name, (at, table) in given.items() if table}


def after(steps: list[Step], launch: Launch, reads_device: bool) -> Launch:
    return _AfterSteps(steps, launch, reads_device) if steps else launch


def by_bias(
    arithmetic: numerics.Arithmetic, bias: ArraySignature | None, launch_for: Callable[[bool], Launch]
) -> Launch:
    """``launch_for`` takes whether the bias has a fraction."""
    if dtypes.is_integer(arithmetic.accumulator) and bias and not dtypes.is_integer(bias.dtype):
        return _ByBias(bias, launch_for)
    return launch_for(False)


def _dense(shape: tuple[int, ...], dtype: DType) -> ArraySignature:
    return ArraySignature(shape, contiguous_strides(shape, dtype.itemsize), dtype, HOST)


def values(position: int, table: ArraySignature, addresses: list[int], arguments: Arguments) -> Array:
    if table.device == HOST:
        return array_at(addresses[position], table.shape, table.strides, table.dtype, None)
    argument: Any = arguments[position]
    copy: Array = argument.adapter.to_host(argument.view)
    return copy


@functools.lru_cache(16)  # Few, because a table is as large as the kernel.
@float_mode.standard
def _taper(name: str, kernel: tuple[int, ...], dtype: DType) -> tuple[Array, int]:
    table = numerics.taper(name, kernel, dtype)
    return table, table.ctypes.data


def _point_at_taper(which: tuple[Any, ...], addresses: list[int], _: Arguments) -> Array:
    table, addresses[WEIGHTS] = _taper(*which)
    return table


def _converted(position: int, table: ArraySignature | None, accumulator: DType, steps: list[Step]) -> Any:
    """Kernels convert a table on a GPU as they read it. One on the host may need a step."""
    if table is None or table.device != HOST:
        return table
    wanted = _dense(table.shape, numerics.operand_type(table.dtype, accumulator))
    if table[:3] == wanted[:3] and table.misalignment % table.dtype.itemsize == 0:
        return table

    @float_mode.standard
    def convert(addresses: list[int], arguments: Arguments) -> Array:
        with np.errstate(over="ignore"):
            copy = values(position, table, addresses, arguments).astype(wanted.dtype, order="C")
        addresses[position] = copy.ctypes.data
        return copy

    steps.append(convert)
    return wanted


class _AfterSteps(Launch):
    def __init__(self, steps: list[Step], launch: Launch, needs_arguments: bool) -> None:
        self.steps, self.launch, self.needs_arguments = steps, launch, needs_arguments
        self.workspace = launch.workspace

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
        self.workspace = self.launch_for(False).workspace  # Both have accumulators of one size.

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        whole = numerics.is_whole(values(BIAS, self.bias, addresses, arguments))
        self.launch_for(not whole)(addresses, stream, arguments)

    def explain(self) -> str:
        return self.launch_for(False).explain()
