"""DLPack capsules: reading another library's, and making one for memory of our own."""

import ctypes
import math
import types
from typing import Any

import numpy as np

from patchfold.core import cuda
from patchfold.core.dtypes import DType, named
from patchfold.core.errors import BackendError, DTypeError
from patchfold.core.view import (
    HOST,
    MAX_ALIGNMENT,
    ArraySignature,
    Device,
    View,
    array_at,
    contiguous_strides,
    host_array,
    host_view,
)

CPU, CUDA, CUDA_HOST, CUDA_MANAGED = 1, 2, 3, 13
_READ_ONLY, _IS_COPY = 1, 2
# The names of DLPack's type codes, in order; "{}" stands for the number of bits.
_TYPE_CODES = (
    *("int{}", "uint{}", "float{}", "handle", "bfloat{}", "complex{}", "bool"),
    *("float8_e3m4", "float8_e4m3", "float8_e4m3b11fnuz", "float8_e4m3fn", "float8_e4m3fnuz"),
    *("float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
)


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("major", ctypes.c_uint32),
        ("minor", ctypes.c_uint32),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("tensor", _Tensor),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(("PyCapsule_GetName", ctypes.pythonapi))
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _contents(capsule: Any) -> Any:
    """A capsule's ``tensor`` and ``flags``, in place. Before version 1 it has no flags."""
    name = _capsule_name(capsule)
    pointer = _capsule_pointer(capsule, name)
    if name == b"dltensor":
        return types.SimpleNamespace(tensor=_Tensor.from_address(pointer), flags=0)
    versioned = _Versioned.from_address(pointer)
    if name != b"dltensor_versioned" or versioned.major != 1:
        raise BackendError(
            f"the DLPack capsule {name!r} is used up, or of a version after 1; pass another array"
        )
    return versioned


def read(capsule: Any, name: str, stream: int | None) -> View:
    """A view that owns the capsule. It is never marked as used, so its own destructor frees the tensor."""
    managed = _contents(capsule)
    tensor = managed.tensor
    try:
        dtype = named(_TYPE_CODES[tensor.code].format(tensor.bits))
    except (IndexError, TypeError):
        dtype = None
    if dtype is None or tensor.lanes != 1 or dtype.itemsize * 8 != tensor.bits:
        raise DTypeError(
            f"{name} has DLPack type code {tensor.code} with {tensor.lanes} lane(s) of {tensor.bits} bits, "
            "which patchfold does not handle; convert it to a plain number type"
        )
    shape = tuple(tensor.shape[: tensor.ndim])
    if tensor.strides:
        strides = tuple(step * dtype.itemsize for step in tensor.strides[: tensor.ndim])
    else:
        strides = contiguous_strides(shape, dtype.itemsize)
    address = tensor.data + tensor.byte_offset
    device = HOST if tensor.device_type in (CPU, CUDA_HOST) else Device("cuda", tensor.device_id)
    signature = ArraySignature(shape, strides, dtype, device, address % MAX_ALIGNMENT)
    return View(signature, address, capsule, not managed.flags & (_READ_ONLY | _IS_COPY), stream)


class Exported:
    """A finished result that any library can take with ``from_dlpack``."""

    def __init__(self, view: View) -> None:
        self._view = view
        self.shape: tuple[int, ...] = view.shape
        self.dtype: DType = view.dtype

    def __dlpack_device__(self) -> tuple[int, Any]:
        return _place(self._view.device)

    def __dlpack__(
        self, *, stream: Any = None, max_version: Any = None, dl_device: Any = None, copy: bool | None = None
    ) -> Any:
        own = self._view.device
        wanted = own if dl_device is None else {_place(HOST): HOST, _place(own): own}.get(tuple(dl_device))
        if wanted is None:
            raise BufferError(f"this result can be shared on {own} or on the host, not on {dl_device}")
        if wanted != own and copy is False:
            raise BufferError(f"this result is on {own} and reaches the host only as a copy; drop copy=False")
        copied = bool(copy) or wanted != own
        return _capsule(_copy(self._view, wanted) if copied else self._view, max_version, copied)


def _place(device: Device) -> tuple[int, Any]:
    return CPU if device == HOST else CUDA, device.key


def _copy(view: View, target: Device) -> View:
    """Of a contiguous view, on its own device or on the host."""
    signature = view.signature
    if signature.device == HOST:
        return host_view(host_array(view).copy())
    cuda.wait_for(signature.device)  # An earlier consumer may be writing to it.
    if target == HOST:
        values = np.empty(signature.shape, signature.dtype)
        cuda.download(signature.device, view.address, values, cuda.DEFAULT_STREAM)
        return host_view(values)
    memory = cuda.duplicate(
        signature.device, view.address, math.prod(signature.shape) * signature.dtype.itemsize
    )
    return view._replace(address=memory.address, owner=memory)


def _capsule(view: View, max_version: Any, copied: bool) -> Any:
    """NumPy builds it, with its deleter, around the bare address; then it is relabelled."""
    signature, bits = view.signature, 8 * view.dtype.itemsize
    words = np.dtype(np.complex128 if bits == 128 else f"u{bits // 8}")
    stand_in = array_at(view.address, signature.shape, signature.strides, words, view)
    capsule = stand_in.__dlpack__(max_version=max_version)
    managed = _contents(capsule)
    tensor = managed.tensor
    tensor.device_type, tensor.device_id = _place(signature.device)
    tensor.code = [pattern.format(bits) for pattern in _TYPE_CODES].index(signature.dtype.name)
    managed.flags = _IS_COPY * copied
    return capsule
