"""Which library's machinery takes a call: that of its first array."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from patchfold.arrays import is_lazy
from patchfold.arrays import is_proxy as is_proxy
from patchfold.core import forking
from patchfold.core.operator import Arrays, Operator, Spelled
from patchfold.runtime import calls


def route(array: Any) -> Any:
    """A module with ``call(operator, options, arrays)``; None for a proxy of `torch.fx`."""
    if type(array) is np.ndarray:
        return calls
    if (torch := sys.modules.get("torch")) is not None and isinstance(array, getattr(torch, "Tensor", ())):
        if not torch.compiler.is_dynamo_compiling():
            return forking.load("patchfold.frameworks.torch.entries")
        import patchfold.frameworks.torch.entries  # `torch.compile` follows only a statement.

        return patchfold.frameworks.torch.entries
    if isinstance(array, getattr(sys.modules.get("jax"), "Array", ())):
        return forking.load("patchfold.frameworks.jax")
    return forking.load("patchfold.frameworks.dask") if is_lazy(array) else None if is_proxy(array) else calls


def call(operator: Operator[Any], spelled: Spelled, arrays: Arrays) -> Any:
    """The operator's result; None for a proxy.

    A repeated call on tensors skips the route and the named options, which would be a fifth of its time.
    """
    torch: Any = sys.modules.get("torch")
    if type(arrays[0]) is getattr(torch, "Tensor", None) and not torch.compiler.is_dynamo_compiling():
        result = forking.load("patchfold.frameworks.torch.guarded").call(operator, spelled, arrays)
        if result is not None:
            return result
    framework = route(arrays[0])
    return None if framework is None else framework.call(operator, operator.named(spelled), arrays)


def tracing(array: Any) -> Any:
    """The framework of an array that may be differentiated or compiled, or None."""
    return None if is_lazy(array) or (framework := route(array)) is calls else framework


def is_variable(framework: Any, value: Any) -> bool:
    """Whether the framework differentiates or traces this number. NumPy and Dask do neither."""
    return hasattr(framework, "is_variable") and bool(framework.is_variable(value))


def is_stored(framework: Any, array: Any) -> bool:
    """Whether an array with this route is read by slices, as a Zarr array is."""
    if type(array) is np.ndarray or framework is not calls:
        return False
    return bool(forking.load("patchfold.composite.tiling.storage").is_stored(array))


def as_fx_node(function: Callable[..., Any], variables: dict[str, Any]) -> Any:
    """A proxy has no shape or type, so the public function itself becomes a node of the graph."""
    first, *rest = inspect.signature(function).parameters
    keywords = {name: variables[name] for name in rest}
    return variables[first].tracer.create_proxy("call_function", function, (variables[first],), keywords)


def uncompiled(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, out of the reach of a `torch.compile` around its caller."""
    if "torch._dynamo" in sys.modules:  # Otherwise nothing is being compiled, and loading it takes seconds.
        function = sys.modules["torch"].compiler.disable(function)
    return function
