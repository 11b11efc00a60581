"""Running patchfold's kernels on XLA's buffers, inside a compiled program."""

import math
import weakref
from typing import Any

import jax

from patchfold import devices
from patchfold.arrays import capsule
from patchfold.arrays.dlpack import DLPackAdapter
from patchfold.core import cuda
from patchfold.core.dtypes import DType
from patchfold.core.operator import Arrays, CompiledOperator
from patchfold.core.protocols import Argument
from patchfold.core.view import HOST, ArraySignature, View, contiguous_strides
from patchfold.runtime import calls

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:  # It is experimental. Without it, every platform gets the portable lowering.
    buffer_callback = None
AVAILABLE = buffer_callback is not None


class _Workspace:
    """On a GPU. It is freed in the order of XLA's stream, so the host does not wait."""

    def __init__(self, like: View, size: int) -> None:
        allocator = devices.load("cuda").runtime_for(like.device).memory.allocator
        self.address = allocator.allocate(size, like.stream)
        weakref.finalize(self, allocator.free, self.address, like.stream)


class _BufferAdapter(DLPackAdapter):
    def empty(self, like: View, shape: tuple[int, ...], dtype: DType) -> View:
        """XLA brings the results, so this is a launch's workspace."""
        if like.device == HOST:
            return super().empty(like, shape, dtype)
        with cuda.on(like.device):
            memory = _Workspace(like, math.prod(shape) * dtype.itemsize)
        signature = ArraySignature(shape, contiguous_strides(shape, dtype.itemsize), dtype, like.device)
        return View(signature, memory.address, memory, True, like.stream)

    def finished(self, view: View) -> None:
        """XLA orders the work on its own stream, so there is nothing to wait for."""


_ADAPTER = _BufferAdapter()


def staged(
    operator: CompiledOperator[Any], options: Any, results: Arrays, platform: str, inputs: Arrays
) -> Any:
    """Traces to a call of the operator's kernels. ``results`` have the shapes and types of its results."""

    def run(context: Any, outs: Arrays, *buffers: Any) -> None:
        stream = context.stream if platform == "cuda" else None
        arrays = [None if each is None else _argument(each, stream) for each in (*buffers, *outs)]
        calls.by_views(operator, options, arrays)

    return buffer_callback(run, [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results])(*inputs)


def _argument(buffer: Any, stream: int | None) -> Argument:
    return Argument(buffer, _ADAPTER, capsule.read(buffer.__dlpack__(), "a JAX array", stream))
