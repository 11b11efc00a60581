"""Arrays on a device that patchfold cannot blend on. Their tiles go there and back by way of the host."""

import sys
from typing import Any

import numpy as np

from patchfold import arrays
from patchfold.core import forking
from patchfold.core.view import HOST
from patchfold.runtime.arguments import is_out_of_reach


def _is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def needs_gradient(array: Any) -> bool:
    return _is_tensor(array) and bool(forking.load("patchfold.arrays.torch").needs_gradient(array))


def is_needed(array: Any) -> bool:
    """JAX's arrays cannot be written, so on any accelerator they take it."""
    if _is_tensor(array):
        return is_out_of_reach(array)
    return arrays.adapter_for(array).devices(array) not in ([], [HOST])


def reachable(array: Any) -> Any:
    """The array, or a copy on the host."""
    if not is_needed(array):
        return array
    return array.cpu() if _is_tensor(array) else np.asarray(array)


def beside(array: Any, given: Any) -> Any:
    """From the host to where ``given`` is, if that took the detour."""
    if not is_needed(given):
        return array
    if _is_tensor(given):
        return array.to(given.device)
    return sys.modules["jax"].device_put(array, min(given.devices(), key=lambda device: device.id))


def can_write(array: Any) -> bool:
    """Whether it is an ``out`` that is filled on the host and then copied."""
    return _is_tensor(array) and is_needed(array) and not needs_gradient(array)
