"""A pad value that is a tensor of the graph, and not a constant of the kernel."""

from collections.abc import Callable
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from patchfold.arrays.torch import can_bypass_dispatcher, needs_gradient
from patchfold.core.errors import DTypeError


def is_variable(value: Any) -> bool:
    if not isinstance(value, torch.Tensor):
        return False
    return is_dynamo_compiling() or needs_gradient(value) or not can_bypass_dispatcher(value)


def padded(unfold: Callable[[Any], Any], x: Any, value: Any) -> Any:
    rounds = x.is_complex() or (x.is_floating_point() and not value.is_complex())
    if value.ndim or not (rounds or value.dtype == x.dtype):
        raise DTypeError(
            f"pad_value is {value.dtype} of shape {tuple(value.shape)}; pass one of shape () that suits "
            f"{x.dtype}"
        )
    inside = unfold(x.new_ones((), dtype=torch.bool).expand(x.shape))
    return torch.where(inside, unfold(x), value.to(x))
