"""Checks of the tensors that the weighted windows' drop-ins take, under the drop-ins' own names."""

from typing import Any

import torch

from patchfold.core.errors import DTypeError, GeometryError
from patchfold.frameworks.torch.registration import autocast

_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def check_floats(**tensors: Any) -> None:
    """They are dense tensors of floats, on one device."""
    first = next(iter(tensors))
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            raise DTypeError(f"{name} is a {type(tensor).__name__}; pass a tensor")
        if tensor.is_nested:
            raise DTypeError(f"{name} is a nested tensor, which is not supported; make a call for each part")
        if tensor.layout != torch.strided:
            raise DTypeError(f"{name} has layout {tensor.layout}; pass a dense tensor")
        if tensor.dtype not in _FLOATS:
            raise DTypeError(
                f"{name} has type {tensor.dtype}; convert it to float16, bfloat16, float32 or float64"
            )
        if tensor.device != tensors[first].device:
            raise DTypeError(
                f"{name} is on {tensor.device} but {first} is on {tensors[first].device}; move one of them"
            )


def of_one_type(**tensors: Any) -> tuple[Any, ...]:
    """The tensors after any autocast, which must leave them with one type."""
    check_floats(**tensors)
    first = next(iter(tensors))
    cast = tuple(autocast(tensors[first].device.type, tuple(tensors.values())))
    for name, tensor in zip(tensors, cast, strict=True):
        if tensor.dtype != cast[0].dtype:
            raise DTypeError(
                f"{name} has type {tensors[name].dtype} but {first} has type {tensors[first].dtype}; "
                "convert one of them"
            )
    return cast


def check_axes(tensor: Any, name: str, *axes: str) -> None:
    if tensor.ndim != len(axes):
        raise GeometryError(
            f"{name} has shape {tuple(tensor.shape)}, but needs {len(axes)} axes: ({', '.join(axes)})"
        )


def check_shape(tensor: Any, name: str, shape: tuple[int, ...], reason: str) -> None:
    if tuple(tensor.shape) != tuple(shape):
        raise GeometryError(
            f"{name} has shape {tuple(tensor.shape)}, but must have shape {tuple(shape)}: {reason}"
        )


def check_images(tensor: Any, name: str) -> None:
    check_axes(tensor, name, "batch", "channels", "height", "width")
    if 0 in tensor.shape[2:]:
        raise GeometryError(f"{name} has shape {tuple(tensor.shape)}; its height and width must not be 0")
