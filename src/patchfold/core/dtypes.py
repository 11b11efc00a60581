"""Element types: which exist, what family each is in, and how values round into them."""

import functools
import numbers
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

from patchfold.core import forking
from patchfold.core.errors import BackendError, DTypeError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]
Family: TypeAlias = Literal["bool", "int", "uint", "float", "complex", "float8"]

_FAMILIES: dict[str, Family] = {
    "bool": "bool",
    **{f"int{bits}": "int" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": "uint" for bits in (8, 16, 32, 64)},
    **dict.fromkeys(("float16", "bfloat16", "float32", "float64"), "float"),
    **dict.fromkeys(("complex64", "complex128"), "complex"),
}
_SUPPORTED = "bool, 8- to 64-bit integers, float16, bfloat16, float32, float64, complex64 or complex128"


@functools.lru_cache(64)  # NumPy takes microseconds to tell a name.
def family(dtype: DType) -> Family:
    return _FAMILIES.get(dtype.name, "float8")


def named(name: Any) -> DType:
    """`numpy.dtype`, which knows the names of ml_dtypes only after its import, and that can be slow."""
    if isinstance(name, str) and name.startswith(("bfloat", "float8")):
        forking.load("ml_dtypes")
    dtype: DType = np.dtype(name)
    return dtype


def is_integer(dtype: DType) -> bool:
    """Whether values are whole numbers; bool counts."""
    return dtype.kind in "biu"


def native(dtype: DType) -> DType:
    return dtype if dtype.isnative else dtype.newbyteorder("=")


def part_type(dtype: DType) -> DType:
    """The type of a complex number's two parts, byte order kept; other types are their own."""
    return np.dtype(f"{dtype.byteorder}f{dtype.itemsize // 2}") if dtype.kind == "c" else dtype


def integer_range(dtype: DType) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    limits = np.iinfo(dtype)
    return int(limits.min), int(limits.max)


def float_limits(dtype: DType) -> Any:
    """`numpy.finfo`, for bfloat16 too."""
    return (forking.load("ml_dtypes") if dtype.name == "bfloat16" else np).finfo(native(dtype))


def largest_float(dtype: DType) -> float:
    return float(float_limits(dtype).max)


def check_movable(dtype: DType, name: str) -> None:
    if family(dtype) == "float8" and not dtype.name.startswith("float8_"):
        raise DTypeError(f"{name} has type {dtype}, which patchfold does not handle; use {_SUPPORTED}")


def check_arithmetic(dtype: DType, name: str) -> None:
    check_movable(dtype, name)
    if family(dtype) == "float8":
        raise DTypeError(f"{name} has type {dtype}, which only im2col can move; col2im needs {_SUPPORTED}")


def parse_dtype(value: Any) -> DType:
    """A NumPy type from any library's spelling of one."""
    try:
        return named(str(value).removeprefix("torch.") if type(value).__module__ == "torch" else value)
    except (TypeError, ValueError):
        raise DTypeError(f"dtype={value!r} is not an element type; use {_SUPPORTED}") from None


def round_once(values: Array, dtype: DType) -> Array:
    """Cast floats to a float type with a single rounding.

    ml_dtypes narrows float64 by way of float32, which rounds twice. Rounding that first step to odd keeps
    the information that the second one needs.
    """
    with np.errstate(all="ignore"):
        if values.dtype != np.float64 or dtype.itemsize >= 4:
            return values.astype(dtype)
        single = values.astype(np.float32)
        inexact = (single != values) & ~np.isnan(values)
        toward_zero = single.view(np.uint32) - (np.abs(single) > np.abs(values)).astype(np.uint32)
        odd: Array = np.asarray(toward_zero | inexact.astype(np.uint32))
        return odd.view(np.float32).astype(dtype)


def parse_number(value: Any, name: str) -> int | float | complex:
    """A Python number from a number of any library, or a 0-d array."""
    if getattr(value, "requires_grad", False) and (value * 1).requires_grad:  # unless gradients are off
        raise BackendError(f"{name} needs a gradient, which this call cannot give; pass {name}.detach()")
    number = value.item() if getattr(value, "ndim", None) == 0 else value
    if isinstance(number, numbers.Integral):
        return int(number)
    if isinstance(number, numbers.Real):
        return float(number)
    if isinstance(number, numbers.Complex):
        return complex(number)
    given = f"{name}, of shape {tuple(value.shape)}," if getattr(value, "ndim", 0) else f"{name}={value!r}"
    raise DTypeError(f"{given} must be a single number, such as 0 or -1.5")


def encode_element(value: int | float | complex, dtype: DType, name: str) -> bytes:
    """The native bytes of ``value`` as one element."""
    if dtype.kind != "c":
        if value.imag != 0:
            raise DTypeError(f"{name}={value!r} is complex but the image is {dtype}; pass a real number")
        value = value.real
    if is_integer(dtype):
        low, high = integer_range(dtype)
        if not (low <= value.real <= high and value == int(value.real)):
            raise DTypeError(
                f"{name}={value!r} does not fit {dtype}, which holds the whole numbers from {low} to "
                f"{high}; pass one of those, or use a wider type"
            )
        return np.array(int(value.real), native(dtype)).tobytes()
    try:
        parts = np.array([value.real, value.imag] if dtype.kind == "c" else [value], np.float64)
    except OverflowError:
        raise DTypeError(f"{name}={value!r} is beyond every float; pass float('inf')") from None
    return round_once(parts, part_type(native(dtype))).tobytes()
