"""The convolution layers."""

from typing import Any

from patchfold.api import routing
from patchfold.composite import convolution
from patchfold.composite.convolution import packing
from patchfold.composite.convolution.shapes import LayerOptions
from patchfold.core.parsing import Ints, Padding


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    groups: int = 1,
    pad_mode: str = "constant",
    channels_last: bool = False,
    workspace: int | None = None,
    backend: str | None = None,
) -> Any:
    """A convolution layer (a cross-correlation, as in PyTorch), computed as im2col and a matrix product.

    Args:
        x: ``(*batch, C, *spatial)``, or ``(*batch, *spatial, C)`` with ``channels_last``.
        weight: ``(filters, C/groups, *kernel)`` in both image orders, of the type of ``x``.
        bias: One value per filter.
        workspace: The most bytes of columns alive at once. By default they stay in a CPU's cache.
        backend: Runs everything but the product, which is the array library's own and sets the rounding.

    The other options are those of `im2col`. The result is ordered as ``x`` is.
    """
    if routing.is_proxy(x):
        return routing.as_fx_node(conv, locals())
    options = LayerOptions(stride, padding, dilation, groups, channels_last, workspace, backend, pad_mode)
    return (routing.tracing(x) or convolution).convolve(options, x, weight, bias)


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Ints = 1,
    padding: Padding = 0,
    output_padding: Ints = 0,
    dilation: Ints = 1,
    groups: int = 1,
    channels_last: bool = False,
    workspace: int | None = None,
    backend: str | None = None,
) -> Any:
    """A transposed convolution layer, computed as a matrix product and col2im, which also adds the bias.

    Along each axis the result has ``(size - 1)*stride + dilation*(kernel - 1) + 1 + output_padding``
    elements, less the padding; ``padding="same"`` leaves ``size*stride``.

    Args:
        weight: ``(C, filters/groups, *kernel)`` in both image orders, of the type of ``x``.
        output_padding: Elements added at the end of each axis; below the stride or the dilation.

    The other arguments are those of `conv`.
    """
    if routing.is_proxy(x):
        return routing.as_fx_node(conv_transpose, locals())
    shared = stride, padding, dilation, groups, channels_last, workspace, backend
    options = LayerOptions(*shared, output_padding=output_padding, transposed=True)
    return (routing.tracing(x) or convolution).convolve(options, x, weight, bias)


def pack_weights(
    weight: Any, bias: Any = None, *, channels_last: bool = False, backend: str | None = None
) -> Any:
    """Each filter as a column, ``(C·K, filters)``, with its bias as one more row if there is one.

    With one group, ``im2col(x, k, layout="rows", append_ones=True) @ pack_weights(w, b)`` is the convolution.

    Args:
        weight: ``(filters, C, *kernel)``, or ``(filters, inputs)`` for a fully connected layer.
        channels_last: Order each column as `im2col` orders the rows of a channels-last image.
    """
    if routing.is_proxy(weight):
        return routing.as_fx_node(pack_weights, locals())
    return (routing.tracing(weight) or packing).pack(weight, bias, channels_last, backend)
