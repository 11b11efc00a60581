"""PyOpenCL arrays, in place on their own queue."""

from collections.abc import Hashable
from typing import Any

import pyopencl
import pyopencl.array

from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import BackendError
from patchfold.core.protocols import Adapter
from patchfold.core.view import MAX_ALIGNMENT, ArraySignature, Device, View, array_at, byte_span


class OpenCLAdapter(Adapter):
    def view(self, array: Any, name: str) -> View:
        view = _view(array, name)
        if _has_flag(view.buffer, pyopencl.mem_flags.WRITE_ONLY):
            raise BackendError(f"{name} is in a WRITE_ONLY buffer, which no kernel may read; use READ_WRITE")
        return view

    def view_for_writing(self, array: Any) -> View:
        return _view(array, "out")

    def empty(self, like: View, shape: tuple[int, ...], dtype: DType) -> View:
        # The input's allocator may make only buffers that kernels cannot write.
        allocator = like.owner.allocator if like.writable else None
        try:
            array = pyopencl.array.empty(like.stream, shape, dtype, allocator=allocator)
        except pyopencl.Error as error:
            raise MemoryError from error
        return _view(array, "the result")

    def to_host(self, view: View) -> Array:
        signature = view.signature
        low, end = byte_span(signature.shape, signature.strides, signature.dtype.itemsize)
        content = pyopencl.array.Array(
            view.stream, end - low, "u1", data=view.buffer, offset=view.address + low
        )
        view.owner.finish()
        copy = content.get()
        return array_at(copy.ctypes.data - low, signature.shape, signature.strides, signature.dtype, copy)


def _view(array: Any, name: str) -> View:
    if array.queue is None:
        raise BackendError(f"{name} has no command queue to run on; pass {name}.with_queue(queue)")
    buffer, offset = array.base_data, int(array.offset)
    _check_buffer(buffer, name)
    shape, strides = tuple(map(int, array.shape)), tuple(map(int, array.strides))
    signature = ArraySignature(
        shape, strides, array.dtype, Device("opencl", array.queue.context), offset % MAX_ALIGNMENT
    )
    writable = not _has_flag(buffer, pyopencl.mem_flags.READ_ONLY)
    return View(signature, offset, array, writable, array.queue, buffer, _within(buffer))


def _within(buffer: Any) -> tuple[Hashable, int]:
    """Different buffers share memory if they are parts of one buffer, or lie over the same host memory."""
    if buffer is None:
        return None, 0
    if _has_flag(buffer, pyopencl.mem_flags.USE_HOST_PTR):
        return None, _host_address(buffer)
    parent = buffer.get_info(pyopencl.mem_info.ASSOCIATED_MEMOBJECT)
    if parent is None:
        return buffer.int_ptr, 0
    return parent.int_ptr, buffer.get_info(pyopencl.mem_info.OFFSET)


def _check_buffer(buffer: Any, name: str) -> None:
    if not isinstance(buffer, pyopencl.MemoryObjectHolder | None):
        raise BackendError(f"{name} lives in shared virtual memory; allocate it in a pyopencl.Buffer")
    # A device may use such memory where it lies or an aligned copy, and does not say which.
    if _has_flag(buffer, pyopencl.mem_flags.USE_HOST_PTR) and _host_address(buffer) % MAX_ALIGNMENT:
        raise BackendError(
            f"{name} is in a USE_HOST_PTR buffer whose memory is not aligned to {MAX_ALIGNMENT} bytes; "
            "make the buffer of a whole NumPy array, and give the pyopencl array an offset"
        )


def _host_address(buffer: Any) -> int:
    return int(buffer.get_host_array((1,), "u1").ctypes.data)


def _has_flag(buffer: Any, flag: int) -> bool:
    """An empty array has no buffer."""
    return buffer is not None and bool(buffer.flags & flag)


ADAPTER = OpenCLAdapter()
