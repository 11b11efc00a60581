"""Convolution as the two operations and a framework's `einsum`, from which it derives its own gradients."""

import math
from typing import Any

from patchfold.composite.convolution import checks
from patchfold.composite.convolution.checks import ConvOptions
from patchfold.core import symbolic
from patchfold.core.errors import GeometryError
from patchfold.core.library import Library
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions


def conv(lib: Library, options: ConvOptions, x: Any, weight: Any, bias: Any) -> Any:
    shape = checks.result_shape(options, lib.types([x, weight, bias]), transposed=False)
    window, groups, taps = options.window, options.groups, math.prod(options.window.kernel)
    _check_workspace(options, symbolic.cols_shape(window, x.shape), x)
    cols = lib.apply("im2col", UnfoldOptions(window, options.backend), x)
    batch, _, windows = window.split(shape)
    channels, count = weight.shape[1], math.prod(windows)
    if window.channels_last:
        own, product = (count, taps, groups, channels), "...lkgc,gfck->...lgf"
    else:
        own, product = (groups, channels, taps, count), "...gckl,gfck->...gfl"
    grid, filters = lib.reshape(cols, len(batch), (*batch, *own)), weight.reshape(groups, -1, channels, taps)
    y = lib.reshape(lib.xp.einsum(product, grid, filters), len(batch), shape)
    return y if bias is None else y + bias.reshape(-1, *[1] * (0 if window.channels_last else window.rank))


def conv_transpose(lib: Library, options: ConvOptions, x: Any, weight: Any, bias: Any) -> Any:
    shape = checks.result_shape(options, lib.types([x, weight, bias]), transposed=True)
    (window, surplus), groups = checks.adjoint_window(options, tuple(x.shape)), options.groups
    for dim, extra in zip(window.spatial_axes(x.ndim), surplus, strict=True):
        for _ in range(extra):
            x = lib.append(x, dim, 0)
    batch, cols_shape = window.split(shape)[0], symbolic.cols_shape(window, shape)
    _check_workspace(options, cols_shape, x)
    channels, count = weight.shape[0] // groups, math.prod(window.split(x.shape)[2])
    if window.channels_last:
        own, product = (count, groups, channels), "...lgc,gcfk->...lkgf"
    else:
        own, product = (groups, channels, count), "...gcl,gcfk->...gfkl"
    grid = lib.reshape(x, len(batch), (*batch, *own))
    filters = weight.reshape(groups, channels, weight.shape[1], -1)
    cols = lib.reshape(lib.xp.einsum(product, grid, filters), len(batch), cols_shape)
    return lib.apply("col2im", FoldOptions(window, lib.dtype(x), shape, options.backend), cols, None, bias)


def _check_workspace(options: ConvOptions, cols_shape: tuple[int, ...], x: Any) -> None:
    size = math.prod(cols_shape) * x.dtype.itemsize
    if options.workspace is not None and size > options.workspace:
        raise GeometryError(
            f"workspace={options.workspace} is too small: this call makes all the columns at once, and "
            f"they take {size} bytes; pass None, or take a part of the batch at a time"
        )
