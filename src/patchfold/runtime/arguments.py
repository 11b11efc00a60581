"""From the caller's arrays to views: reading, writing, allocating, and whether a backend reaches them."""

import math
import sys
from typing import Any

from patchfold import arrays, devices
from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import AllocationError, GeometryError, format_bytes
from patchfold.core.overlap import overlaps_itself
from patchfold.core.protocols import Argument
from patchfold.core.view import FRESH_BYTES, HOST, ArraySignature, Device, View, contiguous_strides


def argument(array: Any, name: str) -> Argument:
    if type(array) is Argument:  # a part of an array that a composite call is working on
        return array
    adapter = arrays.adapter_for(array)
    return Argument(array, adapter, adapter.view(array, name))


def destination(out: Any) -> Argument:
    if type(out) is Argument:
        return out
    adapter = arrays.adapter_for(out)
    view = adapter.view_for_writing(out)
    if not view.writable:
        raise GeometryError("out is read-only; pass a writable array, or none to get a new one")
    return Argument(out, adapter, view)


def check_writable(out: ArraySignature) -> None:
    if out.strides != contiguous_strides(out.shape, out.dtype.itemsize) and overlaps_itself(out):
        raise GeometryError(
            f"out with shape {out.shape} and byte strides {out.strides} overlaps itself; pass an array in "
            "which each element has memory of its own"
        )


def shape_of(array: Any, name: str) -> tuple[int, ...]:
    arrays.check_not_proxy(array)
    return tuple(array.shape) if hasattr(array, "shape") else argument(array, name).view.shape


def host_copy(values: Any, name: str) -> Array:
    """Any library's table of numbers, as a contiguous NumPy array in native byte order."""
    _, adapter, view = argument(values, name)
    dtypes.check_arithmetic(view.dtype, name)
    return adapter.to_host(view).astype(dtypes.native(view.dtype), order="C")


def is_out_of_reach(array: Any) -> bool:
    """Whether it is a PyTorch or JAX array on a device that no backend runs, such as ROCm, MPS or a TPU."""
    return not all(map(devices.reaches, arrays.adapter_for(array).devices(array)))


def allocate(source: Argument, shape: tuple[int, ...], dtype: DType) -> View:
    """New memory of the same kind as ``source``, on its device."""
    size = math.prod(count or 1 for count in shape) * dtype.itemsize
    try:
        if size <= sys.maxsize:
            view = source.adapter.empty(source.view, shape, dtype)
            fresh = size >= FRESH_BYTES and view.device == HOST
            return view._replace(signature=view.signature._replace(fresh=True)) if fresh else view
    except MemoryError:
        pass
    raise cannot_allocate(shape, dtype, source.view.device)


def cannot_allocate(shape: tuple[int, ...], dtype: DType, device: Device) -> AllocationError:
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return AllocationError(
            f"the result of shape {shape} is empty, but its strides would pass 64 bits; use less padding"
        )
    return AllocationError(
        f"the result of shape {shape} and type {dtype} needs {format_bytes(size)} ({size} bytes), which "
        f"cannot be allocated in {device} memory; work on a part of the input at a time"
    )
