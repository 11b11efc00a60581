"""Reading the drop-ins' arguments, and making results of the caller's kind of array."""

from typing import Any

import numpy as np

from patchfold.api.columns import im2col
from patchfold.arrays.numpy import check_unmasked
from patchfold.core import parsing
from patchfold.core.errors import DTypeError, GeometryError


class ParameterError(GeometryError, DTypeError):
    """Both a ValueError and a TypeError, as scikit-learn's error for an invalid parameter is."""


def as_array(value: Any, name: str) -> Any:
    """``value`` itself if it is another library's array that can be reshaped, else a plain NumPy array."""
    if hasattr(value, "reshape") and not isinstance(value, np.ndarray):
        return value
    only_dlpack = hasattr(value, "__dlpack__") and not hasattr(value, "__array__")
    try:
        array = np.from_dlpack(value) if only_dlpack else np.asanyarray(value)
    except (TypeError, ValueError, BufferError) as error:
        raise ParameterError(f"{name} is a {type(value).__name__} that is not an array: {error}") from error
    check_unmasked(value if isinstance(value, list | tuple) else array, name)
    if array.dtype.kind in "SU" or (array.dtype.kind == "O" and array.ndim == 0):
        raise ParameterError(
            f"{name} is a {type(value).__name__} that holds {array.dtype}; pass an array of numbers"
        )
    return np.asarray(array)


def ints(value: Any, name: str, least: int = 1) -> tuple[int, ...]:
    """The entries of a sequence of ints."""
    if not parsing.is_sequence(value):
        raise ParameterError(f"{name}={value!r} must be a sequence of ints; pass a tuple or a list")
    try:
        return tuple(parsing.parse_int(entry, name, value, least) for entry in value)
    except GeometryError as error:
        raise ParameterError(str(error)) from None


def exactly(count: int, value: Any, name: str, form: str, least: int = 1) -> tuple[int, ...]:
    """A sequence of ``count`` ints, which ``form`` describes for the error."""
    if not parsing.is_sequence(value) or len(value) != count:
        raise ParameterError(f"{name}={value!r} must be a sequence of {count} int(s); pass {form}")
    return ints(value, name, least)


def whole_floats_as_ints(value: Any) -> Any:
    """A list or tuple with 2 for 2.0, which MATLAB and TensorFlow take as a size. Others pass through."""
    if not isinstance(value, list | tuple):
        return value
    return [int(each) if isinstance(each, float) and each.is_integer() else each for each in value]


def copy_of(array: Any) -> Any:
    """A contiguous copy. Libraries spell that differently, but each one's im2col of one tap is one."""
    return im2col(array[..., None], (1,), channels=False).reshape(tuple(array.shape))


def empty_like(array: Any, shape: tuple[int, ...]) -> Any:
    """An array of no elements with the kind, type and device of ``array``."""
    return copy_of(array[:0]).reshape(shape)
