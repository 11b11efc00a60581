"""Arrays on a device that patchfold cannot blend on. Their tiles go there and back by way of the host."""

import sys
from typing import Any

import numpy as np

from patchfold import frameworks
from patchfold.core import forking


def _is_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))


def needs_gradient(array: Any) -> bool:
    return _is_tensor(array) and bool(forking.load("patchfold.arrays.torch").needs_gradient(array))


def is_needed(array: Any) -> bool:
    """JAX's arrays cannot be written, so on any accelerator they take it."""
    if _is_tensor(array) or frameworks.tracing(array) is None:
        return frameworks.is_out_of_reach(array)
    traced = isinstance(array, sys.modules["jax"].core.Tracer)
    return not traced and (len(array.devices()) > 1 or _device_of(array).platform != "cpu")


def reachable(array: Any) -> Any:
    """The array, or a copy on the host."""
    if not is_needed(array):
        return array
    return array.cpu() if _is_tensor(array) else np.asarray(array)


def beside(array: Any, given: Any) -> Any:
    """From the host to where ``given`` is, if that took the detour."""
    if not is_needed(given):
        return array
    return (
        array.to(given.device)
        if _is_tensor(given)
        else sys.modules["jax"].device_put(array, _device_of(given))
    )


def _device_of(array: Any) -> Any:
    return min(array.devices(), key=lambda device: device.id)


def can_write(array: Any) -> bool:
    """Whether it is an ``out`` that is filled on the host and then copied."""
    return _is_tensor(array) and is_needed(array) and not needs_gradient(array)
