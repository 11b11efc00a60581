"""Running patchfold's kernels on XLA's buffers, inside a compiled program."""

import functools
from collections.abc import Callable
from typing import Any

import jax

from patchfold import calls
from patchfold.arrays import capsule
from patchfold.arrays.dlpack import DLPackAdapter
from patchfold.core.view import View
from patchfold.frameworks import requests
from patchfold.frameworks.requests import Folding, Unfolding

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:  # It is experimental. Without it, every platform gets the portable lowering.
    buffer_callback = None
AVAILABLE = buffer_callback is not None


class _BufferAdapter(DLPackAdapter):
    def finished(self, view: View, written: bool) -> None:
        """XLA orders the work on its own stream, so there is nothing to wait for."""


_ADAPTER = _BufferAdapter()


def unfold(request: Unfolding, out: Any, x: Any) -> None:
    window = request.window
    calls.im2col(x, window.kernel, window[1:], request.pad_value, out, request.backend)


def fold(request: Folding, out: Any, cols: Any, weights: Any, bias: Any) -> None:
    how = request.reduce, request.taper or weights, bias, request.saturate, None, out, False
    # Tracing has checked what it could; an error from here would reach the caller as one of XLA's.
    rest = request.algorithm, request.backend, requests.fill_value(request)
    calls.col2im(cols, request.shape, request.window.kernel, request.window[1:], *how, *rest)


def staged(kernel: Callable[..., None], request: Any, result: Any, platform: str, *arrays: Any) -> Any:
    """Traces to a call of ``kernel(request, out, *arrays)``; ``result`` has the shape and type of ``out``."""
    callback = functools.partial(_on_buffers, kernel, request, platform == "cuda")
    return buffer_callback(callback, jax.ShapeDtypeStruct(result.shape, result.dtype))(*arrays)


def _on_buffers(
    kernel: Callable[..., None], request: Any, on_cuda: bool, context: Any, *buffers: Any
) -> None:
    stream = context.stream if on_cuda else None
    kernel(request, *(None if buffer is None else _argument(buffer, stream) for buffer in buffers))


def _argument(buffer: Any, stream: int | None) -> calls.Argument:
    return calls.Argument(buffer, _ADAPTER, capsule.read(buffer.__dlpack__(), "a JAX array", stream))
