"""A view of any library's array: where its elements are, and nothing about the library."""

import ctypes
import types
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from patchfold.core.dtypes import Array, DType

# No kernel makes a single aligned access wider than this.
MAX_ALIGNMENT = 16
# The C library recycles smaller blocks, and takes larger ones from the system each time.
FRESH_BYTES = 32 * 2**20
_read_word, _HEADER_BYTES = ctypes.c_size_t.from_address, object.__basicsize__


class Device(NamedTuple):
    kind: str  # "host", "cuda" or "opencl"
    key: Hashable = 0  # a CUDA ordinal or an OpenCL context

    def __str__(self) -> str:
        return f"{self.kind}:{self.key}" if self.kind == "cuda" else self.kind


HOST = Device("host")


class ArrayType(NamedTuple):
    """An array as a compiler knows it. Its sizes may be symbols."""

    shape: tuple[int, ...]
    dtype: DType


class ArraySignature(NamedTuple):
    """All of an array that a kernel is chosen by. Strides are in bytes."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType
    device: Device
    misalignment: int = 0  # the address modulo MAX_ALIGNMENT
    fresh: bool = False  # new pages, which the system clears as they are first written


class _TorchThreads(int):
    """The stream of a tensor on the host. A GPU that is given such a tensor takes it for its default one."""


TORCH_THREADS = _TorchThreads(0)


class View(NamedTuple):
    signature: ArraySignature
    address: int  # of element 0: a pointer, or a byte offset into `buffer`
    owner: Any  # keeps the memory alive
    writable: bool = True
    stream: Any = None  # a CUDA stream handle, an OpenCL queue or `TORCH_THREADS`
    buffer: Any = None  # the OpenCL memory object
    # The allocation that holds `buffer`, and at which byte. None stands for all that pointers reach.
    within: tuple[Hashable, int] = (None, 0)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.signature.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.signature.strides

    @property
    def dtype(self) -> DType:
        return self.signature.dtype

    @property
    def device(self) -> Device:
        return self.signature.device


def contiguous_strides(shape: Sequence[int], itemsize: int) -> tuple[int, ...]:
    strides = []
    for count in reversed(shape):
        strides.append(itemsize)
        itemsize *= max(count, 1)
    return tuple(reversed(strides))


def byte_span(shape: Sequence[int], strides: Sequence[int], itemsize: int) -> tuple[int, int]:
    """The first byte and the end of a non-empty array, relative to element 0."""
    reaches = [(count - 1) * stride for count, stride in zip(shape, strides, strict=True)]
    backward = sum(reach for reach in reaches if reach < 0)
    return backward, sum(reaches) - backward + itemsize


def array_at(address: int, shape: Sequence[int], strides: Sequence[int], dtype: DType, owner: Any) -> Array:
    """A NumPy array over memory that ``owner`` keeps alive."""
    interface = {
        "version": 3,
        "data": (address or MAX_ALIGNMENT, False),  # NumPy refuses the null pointer of an empty array.
        "shape": tuple(shape),
        "strides": tuple(strides),
        "typestr": f"|V{dtype.itemsize}",
    }
    return np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=owner)).view(dtype)


def host_array(view: View) -> Array:
    return array_at(view.address, view.shape, view.strides, view.dtype, view.owner)


def address_of(array: Array) -> int:
    """`array.ctypes.data` takes ten times as long. In NumPy's C interface, it follows the object's header."""
    return _read_word(id(array) + _HEADER_BYTES).value


def host_view(array: Array) -> View:
    address = array.ctypes.data
    signature = ArraySignature(array.shape, array.strides, array.dtype, HOST, address % MAX_ALIGNMENT)
    return View(signature, address, array, array.flags.writeable)


def restrided(view: View, shape: Sequence[int], strides: Sequence[int], offset: int = 0) -> View:
    """Other elements of the same memory."""
    signature, address, *rest = view
    address += offset
    fields = tuple(shape), tuple(strides), signature.dtype, signature.device, address % MAX_ALIGNMENT, False
    # Tiling makes thousands of views, and `tuple.__new__` takes half the time of the constructors.
    return tuple.__new__(View, (tuple.__new__(ArraySignature, fields), address, *rest))


def sliced(view: View, first: int, *kept: range) -> View:
    """A part of each dimension from ``first`` on."""
    shape, strides, offset = list(view.signature.shape), view.signature.strides, 0
    for dim, part in enumerate(kept, first):
        shape[dim] = len(part)
        offset += part.start * strides[dim]
    return restrided(view, shape, strides, offset)


def moved(view: View, source: int, target: int) -> View:
    """As `numpy.moveaxis`, for dimensions that are not negative."""
    shape, strides = list(view.shape), list(view.strides)
    for entries in (shape, strides):
        entries.insert(target, entries.pop(source))
    return restrided(view, shape, strides)


def repeated(view: View, dim: int, count: int, stride: int = 0) -> View:
    """With a new dimension."""
    shape, strides = view.signature[:2]
    return restrided(view, (*shape[:dim], count, *shape[dim:]), (*strides[:dim], stride, *strides[dim:]))
