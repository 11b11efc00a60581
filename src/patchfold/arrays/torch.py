"""PyTorch tensors, on the CPU and on CUDA."""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.autograd import forward_ad

from patchfold.core.dtypes import Array, DType, named
from patchfold.core.errors import BackendError, DTypeError, GeometryError
from patchfold.core.geometry import SHAPES_KEPT
from patchfold.core.protocols import Adapter
from patchfold.core.view import HOST, MAX_ALIGNMENT, ArraySignature, Device, View, host_array

# From this size NumPy asks Linux for huge pages, which fill several times faster than those of torch.empty.
HUGE_PAGES_FROM = 4 * 2**20


class TorchAdapter(Adapter):
    namespace = torch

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
            if _is_bare_zeros(array):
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
        element = torch_type(dtype)
        if like.device is HOST and math.prod(shape) * dtype.itemsize >= HUGE_PAGES_FROM:
            return _view(self.from_host(np.empty(shape, dtype), like), None)
        try:
            return _view(torch.empty(shape, dtype=element, device=like.owner.device), like.stream)
        except torch.cuda.OutOfMemoryError as error:
            raise MemoryError from error

    def finished(self, view: View, written: bool) -> None:
        if written:
            # Lets autograd notice that a tensor it saved has changed.
            torch.autograd.graph.increment_version(view.owner)

    def array_of(self, view: View) -> Any:
        owner, itemsize = view.owner, view.dtype.itemsize
        first = owner.storage_offset() + (view.address - owner.data_ptr()) // itemsize
        return owner.as_strided(view.shape, [stride // itemsize for stride in view.strides], first)

    def to_host(self, view: View) -> Array:
        return host_array(_view(view.owner.cpu(), None))

    def from_host(self, values: Array, like: View) -> Any:
        if like.device != HOST:
            return torch.tensor(values, device=like.owner.device)
        if values.dtype.type.__module__ == "numpy":
            return torch.from_numpy(values)
        # PyTorch takes no bfloat16 or float8 from NumPy.
        return torch.from_numpy(values.view(f"i{values.itemsize}")).view(torch_type(values.dtype))


def needs_gradient(tensor: Any) -> bool:
    """In reverse or in forward mode."""
    return (tensor.requires_grad and torch.is_grad_enabled()) or has_tangent(tensor)


def has_tangent(tensor: Any) -> bool:
    if getattr(forward_ad, "_current_level", 0) < 0:  # private, and only a quick way to the same answer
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


def _public_stream(ordinal: int) -> int:
    return int(torch.cuda.current_stream(ordinal).cuda_stream)


# PyTorch's own compiler uses the private function, which saves 3 µs of a call's 12.
current_stream: Callable[[int], int] = getattr(torch._C, "_cuda_getCurrentRawStream", _public_stream)
# Autograd passes zeros without memory, as the gradient of `sgn` for one, and has no public test for them.
_is_bare_zeros: Callable[[Any], bool] = getattr(torch.Tensor, "_is_zerotensor", lambda tensor: False)


def _view(tensor: Any, stream: int | None) -> View:
    address = tensor.data_ptr()
    ordinal = None if tensor.is_cpu else tensor.get_device()
    signature = signature_of(tensor.shape, tensor.stride(), tensor.dtype, ordinal, address % MAX_ALIGNMENT)
    if stream is None and ordinal is not None:
        stream = current_stream(ordinal)
    if not address and 0 not in signature.shape:
        raise RuntimeError("its data pointer is null")
    return View(signature, address, tensor, True, stream)


@functools.lru_cache(SHAPES_KEPT)
def signature_of(
    shape: Any, strides: tuple[int, ...], element: Any, ordinal: int | None, misalignment: int
) -> ArraySignature:
    dtype = numpy_type(element)
    device = HOST if ordinal is None else Device("cuda", ordinal)
    return ArraySignature(
        tuple(shape), tuple(step * dtype.itemsize for step in strides), dtype, device, misalignment
    )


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
