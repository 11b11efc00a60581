"""What col2im computes with: the result's type, the accumulator's, and the tables of weights."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import DTypeError, GeometryError

REDUCTIONS = ("sum", "mean", "wola", "max", "min")
TAPERS: dict[str, Callable[[Array], Array]] = {
    "hann": lambda u: np.sin(np.pi * u) ** 2,
    "gaussian": lambda u: np.exp(-32 * (u - 0.5) ** 2),
}


class Arithmetic(NamedTuple):
    """How contributions combine. Complex numbers are folded part by part, so `accumulator` is real."""

    reduce: str
    accumulator: DType
    saturate: bool
    accumulate: bool
    # The float in which an int32 sum is finished, where `narrowing` has shown that to be exact.
    quotient: DType | None = None
    # If not 0, every count is a power of two up to 2**halvings, and a mean of integers needs no division.
    halvings: int = 0
    # What an element with no entry or no weight gets, as the bits of a real result; empty for 0.
    fill: bytes = b""

    @property
    def divides(self) -> bool:
        return self.reduce in ("mean", "wola")

    @property
    def selects(self) -> bool:
        return self.reduce in ("max", "min")

    @property
    def moves(self) -> bool:
        """No element has more than one entry, and the accumulator holds its bits."""
        return self.accumulator.itemsize < 4 and self.accumulator.kind == "u"


def result_type(cols: DType, reduce: str, dtype: DType | None, out: DType | None) -> DType:
    dtypes.check_arithmetic(cols, "cols")
    if out is not None:
        dtypes.check_arithmetic(out, "out")
        if dtype is not None and dtypes.native(dtype) != dtypes.native(out):
            raise DTypeError(f"dtype={dtype} differs from the type of out, {out}; drop dtype or match them")
        result = out
    elif dtype is not None:
        dtypes.check_arithmetic(dtype, "dtype")
        result = dtype
    elif reduce == "sum" and dtypes.is_integer(cols):
        result = np.dtype(np.uint64 if cols.kind == "u" else np.int64)
    else:
        result = dtypes.native(cols)
    if cols.kind == "c" and result.kind != "c":
        raise DTypeError(
            f"cols of type {cols} cannot be stored as {result} without losing the imaginary part; "
            "ask for a complex type, or fold cols.real"
        )
    return result


def with_window_weights(arithmetic: Arithmetic, weights: DType | None) -> Arithmetic:
    """A mean has no scale, so weights such as exp(-200) must not be rounded to float32's 0."""
    is_wide = weights is not None and weights.kind == "f" and weights.itemsize == 8
    return (
        arithmetic._replace(accumulator=np.dtype(np.float64))
        if is_wide and arithmetic.divides
        else arithmetic
    )


def shares(weights: Array, reduce: str, accumulator: DType) -> Array:
    """What they add to a divisor, which is nothing if they are too small for the sums' type."""
    with np.errstate(all="ignore"):
        own = weights.astype(accumulator)
        return own * own if reduce == "wola" else own


@functools.lru_cache
def choose_arithmetic(
    cols: DType,
    result: DType,
    reduce: str,
    weighted: bool,
    fractional_bias: bool,
    saturate: bool,
    accumulate: bool,
) -> Arithmetic:
    if dtypes.is_integer(cols):
        if dtypes.is_integer(result) and not weighted and not fractional_bias:
            accumulator = "uint64" if cols.name == "uint64" else "int64"
        else:
            accumulator = "float64"
    else:
        double = {cols.name, result.name} & {"float64", "complex128"}
        accumulator = "float64" if double else "float32"
    arithmetic = Arithmetic(reduce, np.dtype(accumulator), saturate, accumulate)
    if arithmetic.selects:
        if result.kind == "c":
            raise DTypeError(f"reduce={reduce!r} needs an order, and {result} has none; use a real type")
        if weighted or arithmetic.accumulate:
            raise GeometryError(
                f"{'weights' if weighted else 'accumulate=True'} does not go with reduce={reduce!r}; "
                "drop it, or use reduce='sum', 'mean' or 'wola'"
            )
    return arithmetic


def taper(name: str, kernel: tuple[int, ...], dtype: DType) -> Array:
    profile = TAPERS[name]
    per_axis = [profile((np.arange(taps) + 0.5) / taps) for taps in kernel]
    table: Array = functools.reduce(np.multiply.outer, per_axis).astype(dtype)
    return table


def is_whole(values: Array) -> bool:
    """Whether floats are all whole numbers that an int64 holds."""
    if dtypes.is_integer(values.dtype):
        return True
    if values.dtype.kind == "c":
        return False
    doubles = values.astype(np.float64)
    return bool(np.all((np.abs(doubles) < 2.0**63) & (doubles == np.rint(doubles))))


def operand_type(table: DType, accumulator: DType) -> DType:
    """In which kernels read weights or a bias from the host."""
    if table.kind == "c":
        return np.result_type(accumulator, np.complex64)
    return (
        np.dtype(np.uint64 if table.kind == "u" else np.int64)
        if dtypes.is_integer(accumulator)
        else accumulator
    )
