"""`reduce_windows`."""

import sys
from typing import Any

from patchfold.api import routing
from patchfold.core.errors import DTypeError
from patchfold.core.parsing import Ints, Padding
from patchfold.core.window import WindowOptions
from patchfold.operators.reductions.definition import REDUCE
from patchfold.operators.reductions.options import ReduceOptions

# Until they are checked, options hold whatever the caller passed.
_window: Any = WindowOptions
_options: Any = ReduceOptions


def reduce_windows(
    x: Any,
    kernel: Ints,
    reduce: str | int,
    *,
    stride: Ints = 1,
    padding: Padding = "same",
    dilation: Ints = 1,
    pad_mode: str = "symmetric",
    pad_value: float = 0,
    footprint: Any = None,
    skip_nan: bool = False,
    channels_last: bool = False,
    channels: bool = True,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """One number for each window and channel, such as its median. The columns of `im2col` are never made.

    Args:
        x: The image, ``(*batch, C, *spatial)``, of any real type and with any strides.
        kernel: Taps per axis. An int suits images of 1, 2, 4 or 5 axes; a sequence gives the rank itself.
        reduce: "min", "max", "median", "sum", "mean", "var" or "std"; or an int, which picks that entry of
            the sorted window and counts from the top if it is negative. An even count's median is the upper.
        stride: The step between windows; an int, or one per axis.
        padding: As in `im2col`.
        dilation: The step between taps; an int, or one per axis.
        pad_mode: As in `im2col`; or "ignore", which leaves out the taps beyond the image.
        pad_value: What "constant" pads with. With any other mode it must be 0.
        footprint: Bools of the kernel's shape. Only the true taps take part.
        skip_nan: Leave NaN out. Otherwise it spreads to the windows that hold it.
        channels_last: The image is ``(*batch, *spatial, C)``.
        channels: False if there is no channel axis, so that every leading axis is batch.
        out: Write here instead of to a new array. It must have exactly the result's type.
        backend: A name from `backend_status`. By default, where ``x`` lives.

    Returns:
        ``out``, or a new contiguous array of the kind of ``x``, with windows for its spatial axes. It has the
        type of ``x``, except that for integers a sum has 64 bits, and a mean, "var" or "std" is float64.
    """
    if (framework := routing.route(x)) is None:
        return routing.as_fx_node(reduce_windows, locals())
    window = _window(
        kernel, stride, padding, dilation, "columns", channels_last, channels, pad_mode, False, False
    )
    options = _options(window, backend, reduce, pad_value, skip_nan, listed(footprint))
    return framework.call(REDUCE, options, (x, out))


def is_compiling() -> bool:
    """Whether `torch.compile` is reading the caller."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()


def listed(footprint: Any) -> Any:
    """As nested lists, which is how every library hands over an array that may be on a device."""
    if footprint is None or isinstance(footprint, list | tuple):
        return footprint
    if is_compiling():  # Without `fullgraph`, this ends the graph, and the call then runs as usual.
        raise DTypeError(
            "footprint is an array, whose values torch.compile does not know; pass nested lists, from a "
            "footprint.tolist() outside the compiled function"
        )
    if isinstance(footprint, getattr(sys.modules.get("jax.core"), "Tracer", ())):
        raise DTypeError("footprint is being traced, and must be a constant; pass a NumPy array or lists")
    return footprint.tolist() if hasattr(footprint, "tolist") else footprint
