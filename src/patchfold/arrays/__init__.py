"""The table of array libraries. A library is noticed only once the caller has imported it."""

import math
import sys
from collections.abc import Callable, Hashable
from typing import Any

from patchfold.core import forking
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.protocols import Adapter, WarmAdapter

# The library's module, its array class, and the adapter's module in this package.
LIBRARIES = (
    ("numpy", "ndarray", "numpy"),
    ("torch", "Tensor", "torch"),
    ("cupy", "ndarray", "cupy"),
    ("jax", "Array", "jax"),
    ("pyopencl.array", "Array", "opencl"),
)
# Bounded, because programs can make classes without end.
_CLASSES_KEPT = 256
_by_class: dict[type, Adapter] = {}
# For the classes that a warm call takes.
IDENTIFIERS: dict[type, Callable[[Any], tuple[Hashable, int]]] = {}


def adapter_for(array: Any) -> Adapter:
    adapter = _by_class.get(type(array))
    if adapter is None:
        if len(_by_class) >= _CLASSES_KEPT:
            _by_class.clear()
        adapter = _by_class[type(array)] = forking.load(f"{__name__}.{_adapter_name(array)}").ADAPTER
        if isinstance(adapter, WarmAdapter):
            IDENTIFIERS.update(dict.fromkeys(adapter.plain_types, adapter.identify))
    return adapter


def is_lazy(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("dask.array"), "Array", ()))


def check_sized(array: Any, name: str) -> None:
    if is_lazy(array) and any(map(math.isnan, array.shape)):
        raise GeometryError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")


def is_proxy(array: Any) -> bool:
    """What `torch.fx.symbolic_trace` passes in place of a tensor."""
    return isinstance(array, getattr(sys.modules.get("torch.fx"), "Proxy", ()))


def check_not_proxy(array: Any) -> None:
    if is_proxy(array):
        raise DTypeError(
            "this call needs an array's shape, which torch.fx.symbolic_trace does not give; move it into a "
            "function that is marked with torch.fx.wrap"
        )


def _adapter_name(array: Any) -> str:
    check_not_proxy(array)
    for library, class_name, name in LIBRARIES:
        if isinstance(array, getattr(sys.modules.get(library), class_name, ())):
            return name
    return "dlpack" if hasattr(array, "__dlpack__") else "numpy"
