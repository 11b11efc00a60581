"""NumPy arrays, and whatever NumPy can make one of."""

import ctypes
import sys
from collections.abc import Hashable
from typing import Any

import numpy as np

from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import DTypeError
from patchfold.core.protocols import Allocator, WarmAdapter
from patchfold.core.view import MAX_ALIGNMENT, Device, View, host_view

_read_word, _HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__
# What holds an array without being one, by an attribute that tells it.
_HOLDERS = {
    "keys": "which holds arrays by name; pass one of them, such as {}[name]",  # Zarr's and HDF5's groups
    "dataobj": "which holds an array; pass {}.get_fdata(), or numpy.asarray({}.dataobj) to keep its type",
    "read_masks": "an open raster; pass {}.read()",
    "aszarr": "a part of a TIFF file; pass {}.asarray(), or zarr.open({}.aszarr()) to read it piece by piece",
    "toarray": "which is sparse; pass {}.toarray()",
    "__fspath__": "which names a file; load the image first",
    "isalpha": "not an array; if it names a file, load the image first",
}


class NumpyAdapter(WarmAdapter):
    namespace, plain_types = np, (np.ndarray,)

    def identify(self, array: Any) -> tuple[Hashable, int]:
        address = _address(array)
        key = array.shape, array.strides, array.dtype, address % MAX_ALIGNMENT, array.flags.writeable
        return key, address

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Allocator:
        return lambda _: (array := np.empty(shape, dtype), _address(array))

    def view(self, array: Any, name: str) -> View:
        return host_view(array if type(array) is np.ndarray else converted(array, name))

    def view_for_writing(self, array: Any) -> View:
        if not isinstance(array, np.ndarray):
            raise DTypeError(
                f"out is a {type(array).__name__}, whose memory cannot be written in place; pass an array"
            )
        return self.view(array, "out")

    def empty(self, like: View, shape: tuple[int, ...], dtype: DType) -> View:
        return host_view(np.empty(shape, dtype))


def _address(array: Array) -> int:
    """`array.ctypes.data` takes ten times as long. In NumPy's C interface, it follows the object's header."""
    return _read_word(id(array) + _HEADER_BYTES).value


def is_picture(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_holder(value: Any) -> bool:
    """Whether indexing it gives something other than a part of one dense array."""
    return any(hasattr(type(value), attribute) for attribute in _HOLDERS)


def converted(value: Any, name: str) -> Array:
    """A plain array, if nothing is lost on the way."""
    try:
        array = np.asanyarray(value)  # A netCDF variable shows its mask only once it is read.
    except (TypeError, ValueError) as error:
        raise _not_an_array(value, name, f"that is not an array: {error}") from error
    check_unmasked(value if isinstance(value, list | tuple) else array, name)
    if array.dtype.kind in "OSU" and not isinstance(value, np.ndarray | list | tuple):
        raise _not_an_array(value, name, "which no array of numbers holds")
    return np.asarray(array)


def check_unmasked(value: Any, name: str) -> None:
    masked = sys.modules.get("numpy.ma")
    if masked is None:
        return
    if isinstance(value, list | tuple):
        for index, item in enumerate(value):
            if not isinstance(item, int | float | np.generic):
                check_unmasked(
                    item if isinstance(item, list | tuple) else np.asanyarray(item), f"{name}[{index}]"
                )
    elif masked.is_masked(value):
        raise DTypeError(
            f"{name} has masked elements, and the mask would be lost; give them a value with "
            "array.filled(value), or variable[:].filled(value) in netCDF, or dask.array.ma.filled(array, "
            "value)"
        )


def _not_an_array(value: Any, name: str, otherwise: str) -> DTypeError:
    if isinstance(value, int):
        return DTypeError(f"{name} is an int beyond 64 bits, {otherwise}")
    known = (advice for attribute, advice in _HOLDERS.items() if hasattr(type(value), attribute))
    return DTypeError(f"{name} is a {type(value).__name__}, {next(known, otherwise).replace('{}', name)}")


ADAPTER = NumpyAdapter()
