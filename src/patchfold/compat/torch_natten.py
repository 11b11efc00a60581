"""The two halves of neighbourhood attention, as `natten.functional` 0.17 spells them.

A ``(batch, heads, *spatial, dim)`` tensor is a channels-last image with two batch axes and one group.
"""

import math
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from patchfold.api.weighted import adaptive_conv, local_correlation
from patchfold.compat.torch_arguments import check_axes, check_floats, check_shape, of_one_type
from patchfold.core.errors import GeometryError
from patchfold.core.parsing import Ints, is_sequence, parse_flag, per_axis
from patchfold.core.window import Shape
from patchfold.frameworks.torch.dispatch import in_graph

_SPATIAL_AXES = {1: ("length",), 2: ("height", "width"), 3: ("depth", "height", "width")}


def na1d_qk(
    query: Any,
    key: Any,
    kernel_size: Ints,
    dilation: Ints | None = 1,
    additional_keys: Any = None,
    is_causal: Any = False,
    rpb: Any = None,
) -> Any:
    """Unscaled logits ``(B, heads, L, taps + tokens)`` of two ``(B, heads, L, dim)`` tensors."""
    return _qk(1, query, key, kernel_size, dilation, additional_keys, is_causal, rpb)


def na1d_av(
    attn: Any,
    value: Any,
    kernel_size: Ints,
    dilation: Ints | None = 1,
    additional_values: Any = None,
    is_causal: Any = False,
) -> Any:
    """Each neighbourhood of ``value``, summed with weights that are laid out as `na1d_qk`'s result."""
    return _av(1, attn, value, kernel_size, dilation, additional_values, is_causal)


def na2d_qk(
    query: Any,
    key: Any,
    kernel_size: Ints,
    dilation: Ints | None = 1,
    additional_keys: Any = None,
    is_causal: Any = False,
    rpb: Any = None,
) -> Any:
    """Unscaled logits ``(B, heads, H, W, taps + tokens)`` of two ``(B, heads, H, W, dim)`` tensors."""
    return _qk(2, query, key, kernel_size, dilation, additional_keys, is_causal, rpb)


def na2d_av(
    attn: Any,
    value: Any,
    kernel_size: Ints,
    dilation: Ints | None = 1,
    additional_values: Any = None,
    is_causal: Any = False,
) -> Any:
    """Each neighbourhood of ``value``, summed with weights that are laid out as `na2d_qk`'s result."""
    return _av(2, attn, value, kernel_size, dilation, additional_values, is_causal)


def na3d_qk(
    query: Any,
    key: Any,
    kernel_size: Ints,
    dilation: Ints | None = 1,
    additional_keys: Any = None,
    is_causal: Any = False,
    rpb: Any = None,
) -> Any:
    """Unscaled logits ``(B, heads, D, H, W, taps + tokens)`` of two ``(B, heads, D, H, W, dim)`` tensors."""
    return _qk(3, query, key, kernel_size, dilation, additional_keys, is_causal, rpb)


def na3d_av(
    attn: Any,
    value: Any,
    kernel_size: Ints,
    dilation: Ints | None,
    additional_values: Any = None,
    is_causal: Any = False,
) -> Any:
    """Each neighbourhood of ``value``, summed with weights that are laid out as `na3d_qk`'s result."""
    return _av(3, attn, value, kernel_size, dilation, additional_values, is_causal)


def _qk(
    rank: int, query: Any, key: Any, kernel_size: Any, dilation: Any, tokens: Any, is_causal: Any, rpb: Any
) -> Any:
    if is_dynamo_compiling():
        return in_graph(__name__, "_qk", rank, query, key, kernel_size, dilation, tokens, is_causal, rpb)
    query, key = of_one_type(query=query, key=key)
    kernel, gaps = _window(rank, query, "query", kernel_size, dilation, is_causal)
    check_shape(key, "key", query.shape, "that of query")
    logits = local_correlation(query, key, kernel, dilation=gaps, padding="clamp", channels_last=True)
    logits = logits.squeeze(-2)
    if rpb is not None:
        logits = logits + _bias(rpb, query, kernel, gaps).to(logits.dtype)
    if tokens is None:
        return logits
    tokens = _tokens(tokens, "additional_keys", query, "query")
    return torch.cat([logits, torch.einsum("bh...d,bhtd->bh...t", query, tokens)], -1)


def _av(
    rank: int, attn: Any, value: Any, kernel_size: Any, dilation: Any, tokens: Any, is_causal: Any
) -> Any:
    if is_dynamo_compiling():
        return in_graph(__name__, "_av", rank, attn, value, kernel_size, dilation, tokens, is_causal)
    check_floats(attn=attn, value=value)
    (value,) = of_one_type(value=value)
    kernel, gaps = _window(rank, value, "value", kernel_size, dilation, is_causal)
    tokens = None if tokens is None else _tokens(tokens, "additional_values", value, "value")
    taps, extra = math.prod(kernel), 0 if tokens is None else tokens.shape[2]
    reason = f"for each element of value, {taps} weights for kernel_size and {extra} for additional_values"
    check_shape(attn, "attn", (*value.shape[:-1], taps + extra), reason)
    attn = attn.to(value.dtype)
    near, far = (attn, None) if tokens is None else attn.split([taps, extra], -1)
    sums = adaptive_conv(
        value, near.unsqueeze(-2), kernel, dilation=gaps, padding="clamp", channels_last=True
    )
    return sums if tokens is None else sums + torch.einsum("bh...t,bhtd->bh...d", far, tokens)


def _window(
    rank: int, image: Any, name: str, kernel_size: Any, dilation: Any, is_causal: Any
) -> tuple[Shape, Shape]:
    """The taps and the dilation of each axis."""
    _refuse_causal(is_causal)
    check_axes(image, name, "batch", "heads", *_SPATIAL_AXES[rank], "dim")
    kernel = per_axis(kernel_size, "kernel_size", rank)
    gaps = per_axis(1 if dilation is None else dilation, "dilation", rank)
    for axis, size, taps, gap in zip(_SPATIAL_AXES[rank], image.shape[2:-1], kernel, gaps, strict=True):
        if taps % 2 == 0:
            raise GeometryError(f"kernel_size={kernel_size!r} must be odd on every axis")
        if size < taps * gap:
            raise GeometryError(
                f"{name} of shape {tuple(image.shape)} has a {axis} of {size}, but "
                f"kernel_size={kernel_size!r} with dilation={dilation!r} needs at least {taps * gap}"
            )
    return kernel, gaps


def _refuse_causal(is_causal: Any) -> None:
    flags = is_causal if is_sequence(is_causal) else (is_causal,)
    if is_causal is not None and any(parse_flag(flag, "is_causal") for flag in flags):
        raise GeometryError(f"is_causal={is_causal!r} is not supported: these functions have no causal mask")


def _tokens(tokens: Any, name: str, image: Any, image_name: str) -> Any:
    """Keys or values that every element attends to."""
    _, tokens = of_one_type(**{image_name: image, name: tokens})
    check_axes(tokens, name, "batch", "heads", "tokens", "dim")
    shape = (*image.shape[:2], tokens.shape[2], image.shape[-1])
    check_shape(tokens, name, shape, f"the batch, heads and dim of {image_name}")
    return tokens


def _bias(rpb: Any, query: Any, kernel: Shape, gaps: Shape) -> Any:
    """``(heads, *spatial, taps)``. Built from slices, since the gradient of indexing uses atomics on CUDA."""
    check_floats(query=query, rpb=rpb)
    offsets = (2 * taps - 1 for taps in kernel)
    check_shape(rpb, "rpb", (query.shape[1], *offsets), "the heads, then 2 * kernel_size - 1 for each axis")
    table, rank = rpb, len(kernel)
    for axis, (size, taps, gap) in enumerate(zip(query.shape[2:-1], kernel, gaps, strict=True)):
        table = _spread(table, 1 + axis, axis - rank, size, taps, gap)
    return table.flatten(-rank)


def _spread(table: Any, new_axis: int, offset_axis: int, size: int, taps: int, gap: int) -> Any:
    """Add an axis of ``size`` elements, each with the offsets that its window covers.

    Centred windows cover the middle ones. Toward a border, they move by one for every ``gap`` elements.
    """
    table, runs = table.unsqueeze(new_axis), []
    for start in reversed(range(taps)):
        shape = [-1] * table.ndim
        shape[new_axis] = size - (taps - 1) * gap if start == taps // 2 else gap
        runs.append(table.narrow(offset_axis, start, taps).expand(shape))
    return torch.cat(runs, new_axis)
