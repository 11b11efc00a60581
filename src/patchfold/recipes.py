"""Checking a call and preparing its kernels, once for each combination of signatures and options."""

import functools
import math
from typing import Any, NamedTuple

from patchfold import devices
from patchfold.core import dtypes, forking, parsing
from patchfold.core.dtypes import DType
from patchfold.core.errors import AllocationError, DTypeError, GeometryError, format_bytes
from patchfold.core.geometry import SHAPES_KEPT, Geometry
from patchfold.core.overlap import overlaps_itself
from patchfold.core.protocols import Launch
from patchfold.core.view import ArraySignature, Device, contiguous_strides
from patchfold.devices import float_mode
from patchfold.operators.columns import arithmetic as numerics
from patchfold.operators.columns import coverage, lowering
from patchfold.operators.columns.arithmetic import Arithmetic
from patchfold.operators.columns.problem import Problem

ALGORITHMS = ("auto", "scatter", "gather", "gcd")
# Visiting so many padded cells takes well under a millisecond; and so many for each entry, about as long as
# the entry itself takes on the general path.
_FREE_PADDING, _PADDING_PER_ENTRY = 2**16, 16


class Recipe(NamedTuple):
    backend: str
    launches: tuple[Launch, ...]


class FoldTypes(NamedTuple):
    result: DType
    arithmetic: Arithmetic


def cannot_allocate(shape: tuple[int, ...], dtype: DType, device: Device) -> AllocationError:
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return AllocationError(
            f"the result of shape {shape} is empty, but its strides would pass 64 bits; use less padding"
        )
    return AllocationError(
        f"the result of shape {shape} and type {dtype} needs {format_bytes(size)} ({size} bytes), which "
        f"cannot be allocated in {device} memory; work on a part of the input at a time"
    )


@functools.lru_cache(SHAPES_KEPT, typed=True)
def unfold_type(image: DType, out: DType | None) -> DType:
    dtypes.check_movable(image, "x")
    if out is not None and dtypes.native(out) != dtypes.native(image):
        raise DTypeError(f"out has type {out} but x has type {image}; im2col copies bits, so they must match")
    return dtypes.native(image)


@functools.lru_cache(SHAPES_KEPT, typed=True)
def unfold(
    geometry: Geometry, image: ArraySignature, cols: ArraySignature, pad_value: bytes, backend: Any
) -> Recipe:
    _check_out(cols, geometry.cols_shape, image, "x")
    return _prepared(lowering.lower_im2col(geometry, image, cols, pad_value), backend, image.device)


@functools.lru_cache(SHAPES_KEPT, typed=True)
def fold_types(
    cols: DType, dtype: DType | None, out: DType | None, reduce: Any, weighted: bool, *rest: Any
) -> FoldTypes:
    reduce = parsing.parse_choice(reduce, "reduce", numerics.REDUCTIONS)
    result = numerics.result_type(cols, reduce, dtype, out)
    arithmetic = numerics.choose_arithmetic(cols, result, reduce, weighted, *rest)
    if arithmetic.accumulate and out is None:
        raise GeometryError("accumulate=True adds to what out holds, but out=None; pass out")
    return FoldTypes(result, arithmetic)


@float_mode.standard
def with_fill(arithmetic: Arithmetic, fill: float | None, result: DType) -> Arithmetic:
    if not fill:
        return arithmetic
    return arithmetic._replace(fill=coverage.encode_fill(fill, result, arithmetic.accumulator))


@functools.lru_cache(SHAPES_KEPT, typed=True)
def fold(
    geometry: Geometry,
    image: ArraySignature,
    cols: ArraySignature,
    arithmetic: Arithmetic,
    weights: ArraySignature | None,
    bias: ArraySignature | None,
    algorithm: Any,
    backend: Any,
) -> Recipe:
    check_algorithm(algorithm, geometry.pad_mode, cols.dtype, arithmetic, weights is not None)
    if arithmetic.reduce == "sum" and geometry.pad_mode != "constant":
        _check_padding(geometry)
    _check_out(image, geometry.shape, cols, "cols")
    problems = lowering.lower_col2im(geometry, image, cols, arithmetic, weights, bias)
    return _prepared([problem._replace(algorithm=algorithm) for problem in problems], backend, cols.device)


def check_algorithm(
    algorithm: Any, pad_mode: str, cols: DType, arithmetic: Arithmetic, weighted: bool
) -> None:
    if parsing.parse_choice(algorithm, "algorithm", ALGORITHMS) == "auto":
        return
    exact = dtypes.is_integer(arithmetic.accumulator)
    beyond = {
        f"reduce={arithmetic.reduce!r}": arithmetic.reduce != "sum",
        "weights": weighted,
        "fill": arithmetic.fill,
        f"pad_mode={pad_mode!r}": pad_mode != "constant",
        f"saturate=True on {cols}": arithmetic.saturate and exact and cols.itemsize == 8,
    }
    for option in filter(beyond.get, beyond):
        raise GeometryError(
            f"algorithm={algorithm!r} only does plain sums, not {option}; use algorithm='auto'"
        )


def _check_padding(geometry: Geometry) -> None:
    """A sum visits every padded cell that repeats an element, even where the taps skip most of them."""
    for index, axis in enumerate(geometry.axes):
        padding = axis.before + max(axis.overhang, 0)
        most = max(_FREE_PADDING, _PADDING_PER_ENTRY * (axis.size + axis.kernel * axis.windows))
        if padding > most:
            raise GeometryError(
                f"spatial axis {index} has {padding} elements of padding, and a sum under pad_mode="
                f"{geometry.pad_mode!r} takes at most {most} there; use a smaller dilation or padding, or "
                "pad_mode='constant'"
            )


def _check_out(out: ArraySignature, shape: tuple[int, ...], source: ArraySignature, source_name: str) -> None:
    if out.shape != shape:
        raise GeometryError(f"out has shape {out.shape} but the result has shape {shape}; they must be equal")
    if out.device != source.device:
        raise GeometryError(
            f"out is on {out.device} but {source_name} is on {source.device}; move them to one device"
        )
    check_writable(out)


def check_writable(out: ArraySignature) -> None:
    if out.strides != contiguous_strides(out.shape, out.dtype.itemsize) and overlaps_itself(out):
        raise GeometryError(
            f"out with shape {out.shape} and byte strides {out.strides} overlaps itself; pass an array in "
            "which each element has memory of its own"
        )


@float_mode.standard  # Python computes a kernel's constants.
def _prepared(problems: list[Problem], backend: Any, device: Device) -> Recipe:
    name = devices.choose(backend, device)
    with forking.LOCK:
        return Recipe(name, tuple(devices.load(name).prepare(problem) for problem in problems))
