"""All private functions of PyTorch that are used. They only save time, so each has a public stand-in."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.autograd import forward_ad
from torch.overrides import has_torch_function_unary

MISSING: list[str] = []  # in this release of PyTorch


def _private(path: str, otherwise: Any) -> Any:
    try:
        return functools.reduce(getattr, path.split("."), torch)
    except AttributeError:
        MISSING.append(path)
        return otherwise


# Without one of these three, every call goes through the dispatcher.
is_transformed: Callable[[], bool] = _private("_C._are_functorch_transforms_active", lambda: True)
dispatch_modes: Callable[[], int] = _private("_C._len_torch_dispatch_stack", lambda: 1)
is_profiled: Callable[[], bool] = _private("autograd._profiler_enabled", lambda: True)
is_tracing: Callable[[], bool] = _private("_C._is_tracing", torch.jit.is_tracing)
may_autocast: Callable[[], bool] = _private("_C._is_any_autocast_enabled", lambda: True)
_knows_level = _private("autograd.forward_ad._current_level", None) is not None
# Only for counting operations.
active_modes: Callable[[], list[Any]] = _private(
    "utils._python_dispatch._get_current_dispatch_mode_stack", list
)
# Autograd passes zeros without memory, as the gradient of `sgn` for one.
is_bare_zeros: Callable[[Any], bool] = _private("Tensor._is_zerotensor", lambda tensor: False)
# `Function.apply` without what transforms need.
_FunctionBase = _private("_C._FunctionBase", None)

# PyTorch's own compiler uses these. They save about half of a small call's time.
current_stream: Callable[[int], int] = _private(
    "_C._cuda_getCurrentRawStream", lambda ordinal: torch.cuda.current_stream(ordinal).cuda_stream
)
current_ordinal: Callable[[], int] = _private("_C._cuda_getDevice", torch.cuda.current_device)
empty_on_cuda: Callable[..., Any] = _private(
    "_C._dynamo.guards._empty_strided_cuda",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cuda"),
)
empty_on_cpu: Callable[..., Any] = _private(
    "_C._dynamo.guards._empty_strided_cpu",
    lambda shape, strides, dtype: torch.empty_strided(shape, strides, dtype=dtype, device="cpu"),
)
TensorGuards = _private("_C._dynamo.guards.TensorGuards", None)
increment_versions: Callable[[tuple[Any, ...]], None] = _private(
    "_C._increment_version", torch.autograd.graph.increment_version
)


def may_have_tangents() -> bool:
    return not _knows_level or forward_ad._current_level >= 0


def is_watched(tensor: Any) -> bool:
    """Whether a subclass, mode, transform or tracer would notice an operation on the tensor."""
    return bool(has_torch_function_unary(tensor) or dispatch_modes() or is_transformed() or is_tracing())


def is_quiet(tensor: Any) -> bool:
    """Whether nothing would notice one but reverse-mode autograd."""
    if has_torch_function_unary(tensor) or dispatch_modes() or is_transformed() or is_tracing():
        return False  # `is_watched` is written out, because every warm call comes here.
    return _knows_level and forward_ad._current_level < 0 and not is_profiled()


def apply_untransformed(function: Any) -> Any:
    """The `apply` of an `autograd.Function`, for when no transform is active."""
    return super(torch.autograd.Function, function).apply if _FunctionBase else function.apply
