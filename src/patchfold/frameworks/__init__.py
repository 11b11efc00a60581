"""Libraries whose arrays may stand for values not yet computed: PyTorch, JAX and Dask.

Each has a module here that takes the place of `patchfold.calls` for its arrays.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from patchfold import arrays, calls
from patchfold.core import forking


def tracing(array: Any) -> Any:
    """The module for an array that may be differentiated or compiled, or None."""
    if type(array) is np.ndarray:
        return None
    if isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ())):
        if not sys.modules["torch"].compiler.is_dynamo_compiling():
            return forking.load("patchfold.frameworks.torch")
        import patchfold.frameworks.torch  # `torch.compile` follows only a statement.

        return patchfold.frameworks.torch
    if isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):
        return forking.load("patchfold.frameworks.jax")
    if arrays.is_proxy(array):
        return forking.load("patchfold.frameworks.torch.symbolic")
    return None


def route(array: Any) -> Any:
    """The module whose ``im2col`` and ``col2im`` take this array."""
    framework = tracing(array)
    if framework is not None:
        return framework
    if is_lazy(array):
        return forking.load("patchfold.frameworks.dask")
    return calls


def is_out_of_reach(array: Any) -> bool:
    """Whether it is a PyTorch or JAX array on a device that no backend runs, such as ROCm, MPS or a TPU."""
    framework = tracing(array)
    return (
        framework is not None and not arrays.is_proxy(array) and bool(framework.reach.is_out_of_reach(array))
    )


def widest_float(array: Any) -> str:
    """The name of the most precise real type on the array's device."""
    is_tensor = isinstance(array, getattr(sys.modules.get("torch"), "Tensor", ()))
    return "float32" if is_tensor and not tracing(array).reach.has_doubles(array.device) else "float64"


def is_lazy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ()))


def shape_of(array: Any, name: str) -> tuple[int, ...]:
    has_shape = hasattr(array, "shape") and not arrays.is_proxy(array)
    return tuple(array.shape) if has_shape else calls.argument(array, name).view.shape


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, out of the reach of a `torch.compile` around its caller."""
    if "torch._dynamo" in sys.modules:  # Otherwise nothing is being compiled, and loading it takes seconds.
        function = sys.modules["torch"].compiler.disable(function)
    return function
