"""Convolution in PyTorch's own operators: for ONNX, and for a device with no backend."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F

from patchfold.composite.convolution import checks, products
from patchfold.composite.convolution.checks import ConvOptions
from patchfold.core.geometry import place
from patchfold.core.library import Library
from patchfold.operators.columns import portable
from patchfold.operators.columns.options import UnfoldOptions

# PyTorch's convolutions end at volumes.
_MOST_AXES = 3


def conv(lib: Library, options: ConvOptions, x: Any, weight: Any, bias: Any) -> Any:
    if options.window.rank > _MOST_AXES:
        return products.conv(lib, options, x, weight, bias)
    window, ones = options.window, (1,) * options.window.rank
    pairs = tuple((axis.before, axis.after) for axis in place(window, x.shape))
    batch, channels, _ = window.split(x.shape)
    padding: Any = [before for before, _ in pairs]
    if window.pad_mode != "constant" or any(
        type(after) is not int or before != after for before, after in pairs
    ):
        # An im2col with a kernel of 1 is the padded image.
        pad = window._replace(kernel=ones, stride=ones, padding=pairs, dilation=ones)
        padded = window.join(batch, channels, [axis.windows for axis in place(pad, x.shape)])
        x, padding = portable.unfold(lib, UnfoldOptions(pad), [x], [None])[0].reshape(padded), 0
    image = _channels_first(options, x)
    result = getattr(F, f"conv{window.rank}d")(
        image, weight, bias, window.stride, padding, window.dilation, options.groups
    )
    return _like_x(options, result, batch)


def conv_transpose(lib: Library, options: ConvOptions, x: Any, weight: Any, bias: Any) -> Any:
    if options.window.rank > _MOST_AXES:
        return products.conv_transpose(lib, options, x, weight, bias)
    window, axes = options.window, checks.transposed_axes(options, tuple(x.shape))
    function = getattr(F, f"conv_transpose{window.rank}d")
    whole = function(
        _channels_first(options, x), weight, None, window.stride, 0, 0, options.groups, window.dilation
    )
    result = F.pad(whole, [side for axis in reversed(axes) for side in (-axis.before, -axis.after)])
    result = result if bias is None else result + bias.reshape(-1, *[1] * window.rank)
    return _like_x(options, result, window.split(x.shape)[0])


def _channels_first(options: ConvOptions, x: Any) -> Any:
    image = x.reshape(-1, *x.shape[-options.window.rank - 1 :])
    return image.movedim(-1, 1) if options.window.channels_last else image


def _like_x(options: ConvOptions, result: Any, batch: Sequence[int]) -> Any:
    result = result.movedim(1, -1) if options.window.channels_last else result
    return result.reshape((*batch, *result.shape[1:]))
