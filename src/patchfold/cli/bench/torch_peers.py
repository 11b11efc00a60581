"""The two operations as PyTorch spells them: by `F.unfold` and `F.fold`, or by `Tensor.unfold`."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
import torch.nn.functional as F

from patchfold.cli.bench.workloads import Workload
from patchfold.operators.columns.arithmetic import taper

Operation: TypeAlias = Callable[[Any], Any]


def prepare(name: str, w: Workload, direction: str, tensor: Any) -> Callable[[], Any]:
    """``name`` is "eager", "tensor-unfold" or "compile"."""
    if name == "compile":
        torch.compiler.reset()
    finish: Callable[[Operation], Operation] = (
        functools.partial(torch.compile, dynamic=False) if name == "compile" else lambda each: each
    )
    # F.unfold and F.fold stop at two dimensions and at floats; there Tensor.unfold is what eager code uses.
    functional = len(w.kernel) <= 2 and (name == "eager" or (name == "compile" and direction == "col2im"))
    if direction == "im2col":
        return functools.partial(finish(_unfold(w, functional and tensor.is_floating_point())), tensor)
    like = tensor if tensor.is_floating_point() else tensor.new_empty(0, dtype=torch.float32)
    w = w if w.reduce == "sum" else dataclasses.replace(w, pad_mode="constant")
    if functional and w.pad_mode == "constant":
        fold = finish(_functional_fold(w))
    else:
        fold = _backward(finish(_unfold(w, functional)), like.new_zeros(w.shape))
    return functools.partial(fold if w.reduce == "sum" else _mean(w, fold, like), tensor)


def _backward(unfold: Operation, image: Any) -> Operation:
    cols = unfold(image.requires_grad_())
    return lambda gradient: torch.autograd.grad(cols, image, gradient, retain_graph=True)[0].contiguous()


def _mean(w: Workload, fold: Operation, like: Any) -> Operation:
    """The divisor is made beforehand."""
    table = np.ones(w.kernel) if w.weights is None else taper(w.weights, w.kernel, np.dtype(np.float64))
    patch = (*w.kernel, w.channels) if w.channels_last else (w.channels, *w.kernel)
    weights = like.new_tensor(table[..., None] if w.channels_last else table).expand(patch)
    if w.layout != "patches":
        weights = weights.reshape((-1, 1) if w.layout == "columns" else (-1,))
    divisor = fold(weights.expand(w.plan.cols_shape).contiguous())[:1]
    divisor = divisor.masked_fill(divisor == 0, math.inf)

    def mean(cols: Any) -> Any:
        image = fold(cols * weights if w.weights else cols.to(like.dtype)).div_(divisor)
        return image if cols.is_floating_point() else image.round_().to(cols.dtype)

    return mean


def _unfold(w: Workload, functional: bool) -> Operation:
    """The padding is `F.unfold`'s own where it can be."""
    order, cols_shape, windows = w.cols_order, w.plan.cols_shape, w.plan.windows
    pads_first = any(w.padding) and not (functional and w.pad_mode == "constant")
    sides = [pad for pad in reversed(w.padding) for _ in range(2)]
    options = _planar(dataclasses.replace(w, padding=(0,) * len(w.kernel)) if pads_first else w)
    rank, taps = len(w.kernel), (..., *(slice(None, None, step) for step in w.dilation))

    def unfold(x: Any) -> Any:
        x = x.movedim(-1, 1) if w.channels_last else x
        x = F.pad(x, sides, w.pad_mode) if pads_first else x
        if functional:
            x = F.unfold(x.unsqueeze(2) if rank == 1 else x, **options)
            x = x.view(-1, w.channels, *w.kernel, *windows)
            x = x.permute(0, 1, *range(2 + rank, 2 + 2 * rank), *range(2, 2 + rank))
        else:
            for axis, (k, s, d) in enumerate(zip(w.kernel, w.stride, w.dilation, strict=True), 2):
                x = x.unfold(axis, d * (k - 1) + 1, s)
            x = x[taps]
        x = x.permute(order)  # This may still be the input itself, in order.
        x = x.contiguous() if functional or pads_first else x.clone(memory_format=torch.contiguous_format)
        return x.view(cols_shape)

    return unfold


def _planar(w: Workload) -> dict[str, tuple[int, ...]]:
    """The options in two dimensions; a signal is an image of one row."""
    extra = 2 - len(w.kernel)
    options = {"kernel_size": w.kernel, "stride": w.stride, "dilation": w.dilation}
    return {**{k: (1,) * extra + v for k, v in options.items()}, "padding": (0,) * extra + w.padding}


def _functional_fold(w: Workload) -> Operation:
    size, options, windows = (1, *w.spatial)[-2:], _planar(w), math.prod(w.plan.windows)

    def fold(cols: Any) -> Any:
        cols = cols if w.layout == "columns" else cols.reshape(w.shape[0], windows, -1).transpose(1, 2)
        if w.channels_last:
            cols = cols.unflatten(1, (-1, w.channels)).transpose(1, 2).flatten(1, 2)
        image = F.fold(cols, size, **options)
        return (image.movedim(1, -1) if w.channels_last else image).contiguous().view(w.shape)

    return fold
