"""`adaptive_conv`, `local_correlation`, `adaptive_conv_transpose` and `local_attention`."""

from typing import Any

from patchfold.api import routing
from patchfold.composite import attention
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.operator import Spelled
from patchfold.core.parsing import Ints, Padding
from patchfold.operators.weighted.definition import ADAPTIVE_CONV, CORRELATION, TRANSPOSE


def _window(kernel: Any, stride: Any, padding: Any, dilation: Any, last: Any, pad_mode: Any) -> Spelled:
    return kernel, stride, padding, dilation, "columns", last, True, pad_mode, False, False


def adaptive_conv(
    x: Any,
    weight: Any,
    kernel: Ints,
    *,
    softmax: bool = False,
    stride: Ints = 1,
    padding: Padding = "same",
    dilation: Ints = 1,
    upsample: Ints = 1,
    pad_mode: str = "constant",
    channels_last: bool = False,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """A weighted sum of each window, with weights of its own: ``y[c,o] = Σk weight[g,k,o]·x[c,src(o,k)]``.

    ``src(o, k)`` is the element under tap ``k`` of output ``o``, as in `im2col`, whose columns are never
    made.

    Args:
        x: The image, ``(*batch, C, *spatial)``, of floats or complex numbers, with any strides.
        weight: ``(*batch, G, K, *outputs)``, of the same type. The channels form G consecutive groups, and K
            counts the taps in row-major order. Batch and output axes of size 1 broadcast. With ``upsample``
            it may also be ``(*batch, G, K, *upsample, *windows)``.
        kernel: Taps per axis. An int suits images of 1, 2, 4 or 5 axes; a sequence gives the rank itself.
        softmax: Normalise the weights over K first. A weight of -inf masks its tap.
        stride: The step between windows; an int, or one per axis.
        padding: As in `im2col`; or "clamp", which gives each element a window and moves it inward to fit.
        dilation: The step between taps; an int, or one per axis.
        upsample: Outputs per window; an int, or one per axis. Output ``o`` uses window ``o // upsample``.
        pad_mode: As in `im2col`. The zeros of "constant" count in a softmax; under "ignore" they do not.
        channels_last: ``x`` is ``(*batch, *spatial, C)``, and ``weight`` is ``(*batch, *outputs, G, K)``.
        out: Write here instead of to a new array.
        backend: A name from `backend_status`. By default, where ``x`` lives.

    Returns:
        ``out``, or a new contiguous array of the kind and type of ``x``, with outputs for its spatial axes.
    """
    window = _window(kernel, stride, padding, dilation, channels_last, pad_mode)
    y = routing.call(ADAPTIVE_CONV, (window, backend, upsample, False, softmax), (x, weight, out))
    return routing.as_fx_node(adaptive_conv, locals()) if y is None else y


def local_correlation(
    query: Any,
    x: Any,
    kernel: Ints,
    *,
    groups: int = 1,
    scale: float | None = 1.0,
    stride: Ints = 1,
    padding: Padding = "same",
    dilation: Ints = 1,
    upsample: Ints = 1,
    pad_mode: str = "constant",
    channels_last: bool = False,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Each query's product with each tap of its window: ``w[g,k,o] = scale·Σc query[c,o]·x[c,src(o,k)]``.

    `adaptive_conv` describes the window's options.

    Args:
        query: One vector of channels for each output: the shape that `adaptive_conv` returns for ``x``.
        x: The image that the windows lie on.
        groups: The channels form so many consecutive groups, each with a sum of its own.
        scale: A real factor of the result. None is one over the root of a group's channels.

    Returns:
        ``(*batch, G, K, *outputs)``, or ``(*batch, *outputs, G, K)`` with ``channels_last``.
    """
    window = _window(kernel, stride, padding, dilation, channels_last, pad_mode)
    sums = routing.call(
        CORRELATION, (window, backend, upsample, False, False, scale, groups), (query, x, out)
    )
    return routing.as_fx_node(local_correlation, locals()) if sums is None else sums


def adaptive_conv_transpose(
    y: Any,
    weight: Any,
    shape: Ints,
    kernel: Ints,
    *,
    softmax: bool = False,
    stride: Ints = 1,
    padding: Padding = "same",
    dilation: Ints = 1,
    upsample: Ints = 1,
    pad_mode: str = "constant",
    channels_last: bool = False,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Spread each output over its window by its weights, and add up: the adjoint of `adaptive_conv` in ``x``.

    `adaptive_conv` describes ``weight`` and the options.

    Args:
        y: The values to spread: the shape that `adaptive_conv` returns for an image of ``shape``.
        shape: The whole shape of the result, batch and channels included.
    """
    window = _window(kernel, stride, padding, dilation, channels_last, pad_mode)
    shape = (*shape,) if isinstance(shape, tuple) else shape  # A `torch.Size` is no key for the cache.
    x = routing.call(TRANSPOSE, (window, backend, upsample, False, softmax, 1.0, 1, shape), (y, weight, out))
    return routing.as_fx_node(adaptive_conv_transpose, locals()) if x is None else x


def local_attention(
    query: Any,
    key: Any,
    value: Any,
    kernel: Ints,
    *,
    heads: int = 1,
    scale: float | None = None,
    bias: Any = None,
    dilation: Ints = 1,
    padding: Padding = "clamp",
    pad_mode: str = "ignore",
    channels_last: bool = False,
) -> Any:
    """Attention of each element to the window around it: `local_correlation`, a softmax, `adaptive_conv`.

    By default the border is that of neighbourhood attention. With ``padding="same"`` windows stay centred,
    and taps beyond the image take no part. The logits are float32 or wider, whatever the arrays are.

    Args:
        query: ``(*batch, C, *spatial)``, or ``(*batch, *spatial, C)`` with ``channels_last``.
        key: Of the same shape.
        value: Likewise, but its number of channels may differ.
        heads: The channels form so many consecutive groups.
        scale: Of the logits. By default, one over the root of a head's channels.
        bias: Added to the logits, ``(*batch, heads, K, *spatial)`` or ``(*batch, *spatial, heads, K)``, to
            which it must broadcast. -inf masks a tap.

    Returns:
        An array like ``value``.
    """
    if routing.is_proxy(query):
        return routing.as_fx_node(local_attention, locals())
    attention.check(key, value, kernel, padding, pad_mode, channels_last)
    window = _window(kernel, 1, padding, dilation, channels_last, pad_mode)
    try:
        logits = routing.call(CORRELATION, (window, None, 1, True, False, scale, heads), (query, key, None))
        if bias is not None:
            logits = (routing.tracing(logits) or attention).biased(logits, bias)
        return routing.call(ADAPTIVE_CONV, (window, None, 1, True, True), (value, logits, None))
    except (GeometryError, DTypeError):
        attention.find_fault(query, key, value, kernel, heads, channels_last)
        raise
