"""The operations in PyTorch's own operators: for ONNX, and for a device with no backend."""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

from patchfold.core.geometry import Axis, place
from patchfold.frameworks import layers, portable, products
from patchfold.frameworks.layers import Convolving
from patchfold.frameworks.library import Library
from patchfold.frameworks.requests import Folding, Unfolding
from patchfold.frameworks.torch.windows import TORCH

# Taken at import, which is before `patchfold.torch.patch` can replace them.
UNFOLD, FOLD = F.unfold, F.fold
# PyTorch's convolutions end at volumes.
_MOST_AXES = 3


def unfold(request: Unfolding, x: Any) -> Any:
    return portable.unfold(TORCH, request, x)


def fold(request: Folding, cols: Any, weights: Any, bias: Any, onto: Any = None) -> Any:
    return portable.fold(TORCH, request, cols, weights, bias, _combine, onto)


def _combine(lib: Library, grid: Any, axes: Sequence[Axis], pad_mode: str, reduce: str) -> Any:
    """`F.fold`, which becomes ONNX's Col2Im, where it applies. onnxruntime has that only for float32."""
    if (
        len(axes) > 2
        or pad_mode != "constant"
        or reduce != "sum"
        or grid.dtype != torch.float32
        or 0 in grid.shape
    ):
        return portable.scattered(lib, grid, axes, pad_mode, reduce)
    planes, plane = grid.shape[: -2 * len(axes)], [Axis(1, 1, 1, 1, 0, 0), *axes][-2:]
    size, kernel, stride, dilation, before, after = zip(*plane, strict=True)
    cols = grid.reshape(-1, planes[-1] * math.prod(kernel), math.prod(axis.windows for axis in plane))
    if all(type(side) is int for side in before + after) and before == after:
        image = FOLD(cols, size, kernel, dilation, before, stride)
    else:
        padded = FOLD(
            cols, [axis.before + axis.size + axis.after for axis in plane], kernel, dilation, 0, stride
        )
        image = padded[(..., *(slice(axis.before, axis.before + axis.size) for axis in plane))]
    return image.reshape((*planes, *(axis.size for axis in axes)))


def conv(request: Convolving, x: Any, weight: Any, bias: Any) -> Any:
    if request.window.rank > _MOST_AXES:
        return products.conv(TORCH, request, x, weight, bias)
    window, ones = request.window, (1,) * request.window.rank
    pairs = tuple((axis.before, axis.after) for axis in place(window, x.shape))
    batch, channels, _ = window.split(x.shape)
    padding: Any = [before for before, _ in pairs]
    if window.pad_mode != "constant" or any(
        type(after) is not int or before != after for before, after in pairs
    ):
        # An im2col with a kernel of 1 is the padded image.
        pad = window._replace(kernel=ones, stride=ones, padding=pairs, dilation=ones)
        padded = window.join(batch, channels, [axis.windows for axis in place(pad, x.shape)])
        x, padding = unfold(Unfolding(pad), x).reshape(padded), 0
    image = _channels_first(request, x)
    result = getattr(F, f"conv{window.rank}d")(
        image, weight, bias, window.stride, padding, window.dilation, request.groups
    )
    return _like_x(request, result, batch)


def conv_transpose(request: Convolving, x: Any, weight: Any, bias: Any) -> Any:
    if request.window.rank > _MOST_AXES:
        return products.conv_transpose(TORCH, request, x, weight, bias)
    window, axes = request.window, layers.transposed_axes(request, tuple(x.shape))
    function = getattr(F, f"conv_transpose{window.rank}d")
    whole = function(
        _channels_first(request, x), weight, None, window.stride, 0, 0, request.groups, window.dilation
    )
    result = F.pad(whole, [side for axis in reversed(axes) for side in (-axis.before, -axis.after)])
    result = result if bias is None else result + bias.reshape(-1, *[1] * window.rank)
    return _like_x(request, result, window.split(x.shape)[0])


def _channels_first(request: Convolving, x: Any) -> Any:
    image = x.reshape(-1, *x.shape[-request.window.rank - 1 :])
    return image.movedim(-1, 1) if request.window.channels_last else image


def _like_x(request: Convolving, result: Any, batch: Sequence[int]) -> Any:
    result = result.movedim(1, -1) if request.window.channels_last else result
    return result.reshape((*batch, *result.shape[1:]))
