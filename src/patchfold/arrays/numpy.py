"""NumPy arrays, and whatever NumPy can make one of."""

import sys
from typing import Any

import numpy as np

from patchfold.core.dtypes import DType
from patchfold.core.errors import DTypeError
from patchfold.core.protocols import Adapter
from patchfold.core.view import View, host_view


class NumpyAdapter(Adapter):
    namespace = np

    def view(self, array: Any, name: str) -> View:
        return host_view(array if type(array) is np.ndarray else _converted(array, name))

    def view_for_writing(self, array: Any) -> View:
        if not isinstance(array, np.ndarray):
            raise DTypeError(
                f"out is a {type(array).__name__}, whose memory cannot be written in place; pass an array"
            )
        return self.view(array, "out")

    def empty(self, like: View, shape: tuple[int, ...], dtype: DType) -> View:
        return host_view(np.empty(shape, dtype))


def check_unmasked(array: Any, name: str) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked is not None and masked.is_masked(array):
        raise DTypeError(f"{name} has masked elements, and the mask would be lost; pass {name}.filled(value)")


def _converted(array: Any, name: str) -> np.ndarray[Any, Any]:
    check_unmasked(array, name)
    try:
        converted = np.asarray(array)
    except (TypeError, ValueError) as error:
        raise DTypeError(f"{name} is a {type(array).__name__} that is not an array: {error}") from error
    if converted.dtype.kind in "OSU" and converted.ndim == 0:
        what = "an int beyond 64 bits" if isinstance(array, int) else f"a {type(array).__name__}"
        raise DTypeError(f"{name} is {what}, which no array of numbers holds")
    return converted


ADAPTER = NumpyAdapter()
