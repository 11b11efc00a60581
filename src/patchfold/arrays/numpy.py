"""NumPy arrays, and whatever NumPy can make one of."""

import sys
from collections import deque
from collections.abc import Hashable, Iterator
from typing import Any

import numpy as np

from patchfold.core import forking
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import DTypeError
from patchfold.core.protocols import Allocator, WarmAdapter
from patchfold.core.view import MAX_ALIGNMENT, Device, View, address_of, host_view

# NumPy has no more axes, so it looks no deeper into a list.
_DEEPEST = 64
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
        address = address_of(array)
        key = array.shape, array.strides, array.dtype, address % MAX_ALIGNMENT, array.flags.writeable
        return key, address

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Allocator:
        return lambda _: (array := np.empty(shape, dtype), address_of(array))

    def view(self, array: Any, name: str) -> View:
        return host_view(array if type(array) is np.ndarray else converted(array, name))

    def view_for_writing(self, array: Any) -> View:
        if not isinstance(array, np.ndarray):
            raise _not_writable(array)
        return self.view(array, "out")

    def empty(self, like: View, shape: tuple[int, ...], dtype: DType) -> View:
        return host_view(np.empty(shape, dtype))


def _not_writable(out: Any) -> DTypeError:
    is_lazy = hasattr(out, "__dask_graph__")  # Assigning to it would store nothing.
    if is_lazy or not (hasattr(out, "shape") and hasattr(out, "__setitem__")):
        return DTypeError(
            f"out is a {type(out).__name__}, whose memory cannot be written in place; pass an array"
        )
    library = type(out).__module__.partition(".")[0]
    return DTypeError(
        f"out is {library}'s {type(out).__name__}, which is written by slices, but this call writes straight "
        "to memory; drop out, and store the result with out[...] = result"
    )


def is_picture(value: Any) -> bool:
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def is_holder(value: Any) -> bool:
    """Whether indexing it gives something other than a part of one dense array."""
    return any(hasattr(type(value), attribute) for attribute in _HOLDERS)


def converted(value: Any, name: str) -> Array:
    """A plain array, if nothing is lost on the way."""
    try:
        array = np.asanyarray(value)  # A netCDF variable shows its mask only once it is read.
    except (TypeError, ValueError, RuntimeError) as error:
        if not isinstance(error, ValueError) and any(True for _ in _foreign_items(value)):
            raise _not_stacked(
                value, name, "need gradients, are being traced or are foreign to NumPy"
            ) from error
        if isinstance(error, RuntimeError):  # A file could not be read.
            raise
        raise _not_an_array(value, name, f"that is not an array: {error}") from error
    if _holds_tangents(value):
        raise _not_stacked(value, name, "have tangents")
    check_unmasked(value if isinstance(value, list | tuple) else array, name)
    if array.dtype.kind in "OSU" and not isinstance(value, np.ndarray | list | tuple):
        raise _not_an_array(value, name, "which no array of numbers holds")
    return np.asarray(array)


def _is_list(value: Any) -> bool:
    parameters = getattr(sys.modules.get("torch.nn"), "ParameterList", ())
    return isinstance(value, (list, tuple, deque, parameters))


def _foreign_items(value: Any, depth: int = 0) -> Iterator[Any]:
    """The arrays of other libraries in a nested list."""
    for item in value if _is_list(value) and depth < _DEEPEST else ():
        if hasattr(item, "__dlpack__") and not isinstance(item, np.ndarray):
            yield item
        else:
            yield from _foreign_items(item, depth + 1)


def _holds_tangents(value: Any) -> bool:
    """PyTorch gives NumPy the value of a dual tensor, and drops its tangent in silence."""
    tensor = getattr(sys.modules.get("torch"), "Tensor", None)
    if tensor is None or not _is_list(value):
        return False
    if not forking.load("patchfold.arrays.torch_private").may_have_tangents():  # This saves the search.
        return False
    has_tangent = forking.load("patchfold.arrays.torch").has_tangent
    return any(isinstance(item, tensor) and has_tangent(item) for item in _foreign_items(value))


def _not_stacked(value: Any, name: str, reason: str) -> DTypeError:
    return DTypeError(
        f"{name} is a {type(value).__name__} of arrays that {reason}, and a list is read only as plain "
        "numbers; join them into one array, as torch.stack and jax.numpy.stack do"
    )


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
