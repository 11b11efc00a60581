"""Any other array that offers DLPack, on the host or on CUDA.

DLPack has no notion of a current stream. CUDA work therefore goes on the default stream, which the producer
is told of, and the call waits for it, since the producer may reuse its memory as soon as we return.
"""

import math
from typing import Any

import numpy as np

from patchfold.arrays import capsule
from patchfold.core import cuda
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import BackendError, DTypeError
from patchfold.core.protocols import Adapter
from patchfold.core.view import (
    HOST,
    ArraySignature,
    View,
    array_at,
    byte_span,
    contiguous_strides,
    host_array,
    host_view,
)


class DLPackAdapter(Adapter):
    def view(self, array: Any, name: str) -> View:
        try:
            device_type, _ = array.__dlpack_device__()
            if device_type not in (capsule.CPU, capsule.CUDA_HOST, capsule.CUDA, capsule.CUDA_MANAGED):
                raise BufferError(f"no backend reaches its device type, {device_type!r}")
            stream = cuda.DEFAULT_STREAM if device_type in (capsule.CUDA, capsule.CUDA_MANAGED) else None
            try:
                shared = array.__dlpack__(stream=stream, max_version=(1, 1))
            except TypeError:  # a producer from before DLPack 1.0
                shared = array.__dlpack__(stream=stream) if stream else array.__dlpack__()
        except (BufferError, AttributeError, RuntimeError, TypeError, ValueError) as error:
            raise BackendError(
                f"{name} cannot be shared through DLPack: {error}; convert it to a NumPy array"
            ) from error
        return capsule.read(shared, name, stream)

    def empty(self, like: View, shape: tuple[int, ...], dtype: DType) -> View:
        if not dtype.isnative:
            raise DTypeError(f"dtype={dtype} is byte-swapped, which DLPack cannot share; use {dtype.name}")
        device = like.device
        if device == HOST:
            return host_view(np.empty(shape, dtype))
        memory = cuda.Memory(device, math.prod(shape) * dtype.itemsize)
        signature = ArraySignature(shape, contiguous_strides(shape, dtype.itemsize), dtype, device)
        return View(signature, memory.address, memory, True, like.stream)

    def result(self, filled: View, like: Any) -> Any:
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().from_dlpack(capsule.Exported(filled))
        return filled.owner if filled.device == HOST else capsule.Exported(filled)

    def finished(self, view: View) -> None:
        if view.device != HOST:
            cuda.wait_for(view.device)

    def to_host(self, view: View) -> Array:
        signature = view.signature
        if signature.device == HOST:
            return host_array(view)
        low, end = byte_span(signature.shape, signature.strides, signature.dtype.itemsize)
        copy = np.empty(end - low, np.uint8)
        cuda.download(signature.device, view.address + low, copy, view.stream)
        return array_at(copy.ctypes.data - low, signature.shape, signature.strides, signature.dtype, copy)


ADAPTER = DLPackAdapter()
