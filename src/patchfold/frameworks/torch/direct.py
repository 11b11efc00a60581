"""Which calls go straight to a backend, past the registered operators."""

from typing import Any

import torch

from patchfold.arrays import torch_private as private
from patchfold.arrays.torch import can_bypass_dispatcher, needs_gradient
from patchfold.core.operator import Arrays
from patchfold.runtime.arguments import is_out_of_reach


def is_direct(backend: Any, inputs: Arrays, outs: Arrays = ()) -> bool:
    if backend is None and is_out_of_reach(inputs[0]):
        return False
    # An operator cannot write to another library's array, and being profiled must not make a call fail.
    if private.is_profiled() and all(out is None or isinstance(out, torch.Tensor) for out in outs):
        return False
    return are_plain(*inputs, *outs)


def are_plain(*arrays: Any) -> bool:
    tensors = [each for each in arrays if isinstance(each, torch.Tensor)]
    return all(map(can_bypass_dispatcher, tensors)) and not any(map(needs_gradient, tensors))
