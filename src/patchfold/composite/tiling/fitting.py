"""The type in which a result is put together, and whether its values fit the type that stores them."""

import math

import numpy as np

from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.results import Result
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.errors import DTypeError
from patchfold.core.protocols import Argument
from patchfold.core.view import View
from patchfold.operators.columns import coverage

SINGLE, DOUBLE = np.dtype(np.float32), np.dtype(np.float64)


def working_type(result: Result, stored: DType) -> DType:
    """Of unfinished elements. For a mean, float32 is enough for 16-bit integers to come back exactly."""
    tiles, stored = result.dtype, dtypes.native(stored)
    check_kind(tiles, stored, "fn")
    working = dtypes.part_type(stored)
    if result.reduce == "mean" or may_hold_nan(tiles, stored):
        parts = dtypes.part_type(tiles), working
        wide = any(each.itemsize > (2 if dtypes.is_integer(each) else 4) for each in parts)
        working = DOUBLE if wide else SINGLE
    if result.fill is not None:
        coverage.encode_fill(result.fill, stored, working)
    return np.result_type(working, np.complex64) if tiles.kind == "c" else working


def check_kind(returned: DType, stored: DType, function: str) -> None:
    dtypes.check_arithmetic(stored, "out")
    if returned.kind == "c" and stored.kind != "c":
        raise DTypeError(
            f"{function} returns {returned}, which out of type {stored} cannot hold without losing the "
            "imaginary part; "
            "pass a complex out, or return real values"
        )


def may_hold_nan(tiles: DType, stored: DType) -> bool:
    """Floats on their way to integers stay floats until they are finished, and are checked then."""
    return dtypes.is_integer(stored) and not dtypes.is_integer(tiles)


def check_numbers(place: Place, rows: View, stored: DType, function: str) -> None:
    if 0 not in rows.shape and math.isnan(place.like.adapter.array_of(rows).min()):
        raise DTypeError(
            f"the result holds NaN, which out of type {stored} cannot; replace it in {function}, as with "
            "nan_to_num(values, nan=nodata), or pass a floating-point out"
        )


def check_integers(values: Argument, holder: DType, stored: DType | None, function: str) -> None:
    """An integer that ``holder`` rounds or wraps could pass for another class. A mean has no ``stored``."""
    dtype = values.view.dtype
    if dtype == holder or not dtypes.is_integer(dtype) or 0 in values.view.shape:
        return
    (low, high), (least, most) = _whole_numbers(dtypes.part_type(holder)), dtypes.integer_range(dtype)
    if least < low or most > high:
        least, most = _extremes(values)
    if least < low or most > high:
        what, remedy = f"out of type {stored}", f"pass a wider out, or clip them in {function}"
        if stored is None:
            what, remedy = "a mean", 'use reduce="nearest", or return floats'
        raise DTypeError(
            f"{function} returned integers from {least} to {most}, and {what} keeps only those from {low} to "
            f"{high} exactly; {remedy}"
        )


def _whole_numbers(dtype: DType) -> tuple[int, int]:
    """The range in which the type holds every one."""
    if dtypes.is_integer(dtype):
        return dtypes.integer_range(dtype)
    most = 2 ** (dtypes.float_limits(dtype).nmant + 1)
    return -most, most


def _extremes(stack: Argument) -> tuple[int, int]:
    _, adapter, view = stack
    # PyTorch has no minimum of wide unsigned integers.
    in_place = adapter.namespace is np or (adapter.namespace is not None and view.dtype.kind == "i")
    values = adapter.array_of(view) if in_place else adapter.to_host(adapter.view(stack.array, "tiles"))
    return int(values.min()), int(values.max())
