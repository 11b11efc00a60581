"""Running patchfold's kernels on XLA's buffers, inside a compiled program."""

from typing import Any

import jax

from patchfold.arrays import capsule
from patchfold.arrays.dlpack import DLPackAdapter
from patchfold.core.operator import Arrays, CompiledOperator
from patchfold.core.protocols import Argument
from patchfold.core.view import View
from patchfold.runtime import calls

try:
    from jax.experimental.buffer_callback import buffer_callback
except ImportError:  # It is experimental. Without it, every platform gets the portable lowering.
    buffer_callback = None
AVAILABLE = buffer_callback is not None


class _BufferAdapter(DLPackAdapter):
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
