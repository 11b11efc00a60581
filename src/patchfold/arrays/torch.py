"""PyTorch tensors, on the CPU and on CUDA."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any, cast

import numpy as np
import torch
from torch.autograd import forward_ad

from patchfold.arrays import torch_private as private
from patchfold.arrays.torch_private import current_ordinal, empty_on_cpu, empty_on_cuda
from patchfold.core.dtypes import Array, DType, named
from patchfold.core.errors import BackendError, DTypeError, GeometryError
from patchfold.core.geometry import SHAPES_KEPT
from patchfold.core.protocols import Allocator, WarmAdapter
from patchfold.core.view import (
    FRESH_BYTES,
    HOST,
    MAX_ALIGNMENT,
    TORCH_THREADS,
    ArraySignature,
    Device,
    View,
    address_of,
    contiguous_strides,
    host_array,
)

# From this size NumPy asks Linux for huge pages, which fill several times faster than those of torch.empty.
HUGE_PAGES_FROM = 4 * 2**20
_HUGE_PAGE = 2 * 2**20


class TorchAdapter(WarmAdapter):
    namespace, plain_types = torch, (torch.Tensor, torch.nn.Parameter)

    def identify(self, array: Any) -> tuple[Hashable, int]:
        address, dtype = array.data_ptr(), array.dtype
        alignment = address and address % MAX_ALIGNMENT + 1  # Some tensors have no memory.
        lazy = array.is_neg() or (dtype.is_complex and array.is_conj())
        recorded = array.requires_grad and torch.is_grad_enabled()
        return (array.shape, array.stride(), dtype, array.device, alignment, lazy, recorded), address

    def allocator(self, shape: tuple[int, ...], dtype: DType, device: Device) -> Allocator:
        element, strides, ordinal = torch_type(dtype), contiguous_strides(shape, 1), device.key

        def on_cuda(first: Any) -> tuple[Any, int]:
            try:
                if ordinal == current_ordinal():
                    tensor = empty_on_cuda(shape, strides, element)
                else:
                    tensor = torch.empty(shape, dtype=element, device=first.device)
            except torch.cuda.OutOfMemoryError as error:
                raise MemoryError from error
            return tensor, tensor.data_ptr()

        if device != HOST:
            return on_cuda
        if (size := math.prod(shape) * dtype.itemsize) >= HUGE_PAGES_FROM:
            return lambda _: (tensor := shared(_on_huge_pages(shape, dtype, size)), tensor.data_ptr())
        return lambda _: (tensor := empty_on_cpu(shape, strides, element), tensor.data_ptr())

    def stream_finder(self, device: Device) -> Callable[[], int]:
        if device == HOST:
            return lambda: TORCH_THREADS
        return functools.partial(private.current_stream, cast("int", device.key))

    def devices(self, array: Any) -> list[Device]:
        """A meta tensor has nothing to run on, and needs no backend."""
        device = array.device
        if device.type == "cuda":  # A ROCm build calls its devices that too.
            return [Device("cuda" if torch.version.hip is None else "rocm", device.index)]
        return [HOST if device.type in ("cpu", "meta") else Device(device.type)]

    def has_doubles(self, array: Any) -> bool:
        if array.device.type == "xpu":
            return bool(torch.xpu.get_device_properties(array.device).has_fp64)
        return bool(array.device.type != "mps")

    def view(self, array: Any, name: str) -> View:
        check_no_gradient(array, name)
        if array.is_conj() or array.is_neg():
            array = array.resolve_conj().resolve_neg()
        # A ROCm build calls its devices "cuda" too.
        if not (array.is_cpu or (array.is_cuda and torch.version.hip is None)):
            place = f"{array.device} under ROCm" if array.is_cuda else array.device
            raise BackendError(f"{name} is on {place}, which no backend reaches; pass {name}.cpu()")
        try:
            return _view(array, None)
        except RuntimeError as error:
            if private.is_bare_zeros(array):
                zeros = torch.zeros(array.shape, dtype=array.dtype, device=array.device)
                return _view(zeros, None)._replace(writable=False)
            raise DTypeError(
                f"{name} is not a dense tensor with memory of its own ({error}); pass an ordinary tensor"
            ) from error

    def view_for_writing(self, array: Any) -> View:
        if array.is_conj() or array.is_neg():
            raise GeometryError("out is a lazily conjugated or negated view; pass an ordinary tensor")
        return self.view(array, "out")

    def empty(self, like: View, shape: tuple[int, ...], dtype: DType) -> View:
        return _view(self.allocator(shape, dtype, like.device)(like.owner)[0], like.stream)

    def written(self, array: Any) -> None:
        """Lets autograd notice that a tensor it saved has changed."""
        private.increment_versions((array,))

    def array_of(self, view: View) -> Any:
        owner, itemsize = view.owner, view.dtype.itemsize
        first = owner.storage_offset() + (view.address - owner.data_ptr()) // itemsize
        return owner.as_strided(view.shape, [stride // itemsize for stride in view.strides], first)

    def to_host(self, view: View) -> Array:
        return host_array(_view(view.owner.cpu(), None))

    def from_host(self, values: Array, like: View) -> Any:
        return shared(values) if like.device == HOST else torch.tensor(values, device=like.owner.device)

    def upload(self, values: Array, like: View) -> Any:
        if like.device == HOST:
            return shared(values)
        return shared(values).pin_memory().to(like.owner.device, non_blocking=True)


def _on_huge_pages(shape: tuple[int, ...], dtype: DType, size: int) -> Array:
    """A new block is padded to whole ones, since small pages at its ends take up to a fifth of the time."""
    if size < FRESH_BYTES:
        return np.empty(shape, dtype)
    memory = np.empty(size + -size % _HUGE_PAGE + _HUGE_PAGE, np.uint8)
    return np.ndarray(shape, dtype, memory, -address_of(memory) % _HUGE_PAGE)


def shared(values: Array) -> Any:
    """A tensor over the same memory."""
    if values.dtype.type.__module__ == "numpy":
        return torch.from_numpy(values)
    # PyTorch takes no bfloat16 or float8 from NumPy.
    return torch.from_numpy(values.view(f"i{values.itemsize}")).view(torch_type(values.dtype))


def can_bypass_dispatcher(tensor: Any) -> bool:
    """Whether it is an ordinary tensor with memory, on which nothing is recording operations."""
    if type(tensor) not in ADAPTER.plain_types or private.is_watched(tensor) or tensor.is_meta:
        return False
    try:
        return tensor.data_ptr() is not None
    except RuntimeError:  # as for a batch of gradients
        return False


def needs_gradient(tensor: Any) -> bool:
    """In reverse or in forward mode."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent(tensor)


def has_tangent(tensor: Any) -> bool:
    if not private.may_have_tangents():
        return False
    try:
        return forward_ad.unpack_dual(tensor).tangent is not None
    except RuntimeError:  # Below autograd, as inside an operator, there are no tangents to ask for.
        return False


def check_no_gradient(tensor: Any, name: str, with_out: bool = False) -> None:
    """For a call that has ``out``, or else one whose first array is no tensor."""
    if not needs_gradient(tensor):
        return
    if with_out or name == "out":
        cause = "is not given with out; drop out and use the result"
    else:
        cause = "is given only if the call's first array is a tensor too; convert that with torch.as_tensor"
    raise BackendError(f"{name} needs a gradient, which {cause}, or pass {name}.detach()")


def _view(tensor: Any, stream: int | None) -> View:
    address = tensor.data_ptr()
    ordinal = None if tensor.is_cpu else tensor.get_device()
    signature = signature_of(tensor.shape, tensor.stride(), tensor.dtype, ordinal, address % MAX_ALIGNMENT)
    if stream is None:
        stream = TORCH_THREADS if ordinal is None else private.current_stream(ordinal)
    if not address and 0 not in signature.shape:
        raise RuntimeError("its data pointer is null")
    return View(signature, address, tensor, True, stream)


@functools.lru_cache(SHAPES_KEPT)
def signature_of(
    shape: Any, strides: tuple[int, ...], element: Any, ordinal: int | None, misalignment: int
) -> ArraySignature:
    dtype = numpy_type(element)
    device = HOST if ordinal is None else Device("cuda", ordinal)
    byte_strides = tuple(step * dtype.itemsize for step in strides)
    return ArraySignature(tuple(shape), byte_strides, dtype, device, misalignment)


@functools.cache
def numpy_type(element: Any) -> DType:
    try:
        return named(str(element).removeprefix("torch."))
    except TypeError:
        raise DTypeError(f"patchfold does not handle {element}; convert the tensor with .to(dtype)") from None


@functools.cache
def torch_type(dtype: DType) -> Any:
    if not dtype.isnative:
        raise DTypeError(f"dtype={dtype} is byte-swapped, which a tensor cannot be; use {dtype.name}")
    return getattr(torch, dtype.name)


ADAPTER = TorchAdapter()
