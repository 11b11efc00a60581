"""CuPy arrays."""

from collections.abc import Callable, Hashable
from typing import Any

import cupy

from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import BackendError
from patchfold.core.protocols import Allocator, WarmAdapter
from patchfold.core.view import MAX_ALIGNMENT, ArraySignature, Device, View


class CupyAdapter(WarmAdapter):
    namespace, plain_types = cupy, (cupy.ndarray,)

    def identify(self, array: Any) -> tuple[Hashable, int]:
        memory = array.data
        place = cupy, memory.device_id, memory.ptr % MAX_ALIGNMENT
        return (array.shape, array.strides, array.dtype, place), memory.ptr

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Allocator:
        def allocate(first: Any) -> tuple[Any, int]:
            with first.device:  # CuPy's OutOfMemoryError is a MemoryError.
                array = cupy.empty(shape, dtype)
            return array, array.data.ptr

        return allocate

    def stream_finder(self, device: Device) -> Callable[[], int]:
        return lambda: cupy.cuda.get_current_stream(device.key).ptr

    def view(self, array: Any, name: str) -> View:
        if cupy.cuda.runtime.is_hip:  # Its pointers would be taken for CUDA's.
            raise BackendError(f"{name} is a CuPy array on ROCm, which no backend reaches; pass {name}.get()")
        address, ordinal = array.data.ptr, array.device.id
        signature = ArraySignature(
            array.shape, array.strides, array.dtype, Device("cuda", ordinal), address % MAX_ALIGNMENT
        )
        return View(signature, address, array, True, cupy.cuda.get_current_stream(ordinal).ptr)

    def empty(self, like: View, shape: tuple[int, ...], dtype: DType) -> View:
        return self.view(self.allocator(shape, dtype, like.device)(like.owner)[0], "the result")

    def array_of(self, view: View) -> Any:
        signature, memory = view.signature, view.owner.data
        return cupy.ndarray(
            signature.shape, signature.dtype, memory + (view.address - memory.ptr), signature.strides
        )

    def to_host(self, view: View) -> Array:
        copy: Array = view.owner.get()
        return copy

    def from_host(self, values: Array, like: View) -> Any:
        with like.owner.device:
            return cupy.asarray(values)


ADAPTER = CupyAdapter()
