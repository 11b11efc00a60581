"""The definition of the right result: NumPy on each window's taps, with sums in double precision."""

import math
from typing import Any

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import Array
from patchfold.core.geometry import place
from patchfold.core.padding import source_of
from patchfold.core.protocols import Arguments, Launch
from patchfold.core.view import ArraySignature, array_at
from patchfold.devices import float_mode
from patchfold.operators.reductions.options import SELECTIONS, ReduceOptions


class Reference(Launch):
    def __init__(self, options: ReduceOptions, locates: bool, *signatures: ArraySignature) -> None:
        self.options, self.locates, self.signatures = options, locates, signatures

    @float_mode.standard
    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        options, window = self.options, self.options.window
        x, out = (array_at(at, *each[:3], None) for at, each in zip(addresses, self.signatures, strict=True))
        sources = _sources(options, x.shape)
        x, out = (np.moveaxis(each, -1, 0) if window.channels_last else each for each in (x, out))
        planes = x.reshape(*x.shape[: -window.rank], -1).astype(dtypes.native(x.dtype))
        padding = np.frombuffer(
            dtypes.encode_element(options.pad_value, planes.dtype, "pad_value"), planes.dtype
        )
        values = np.where(sources < 0, padding, planes[..., sources])
        with np.errstate(all="ignore"):
            absent = ((sources < 0) & options.ignores) | ((values != values) & options.skip_nan)
            if options.reduce not in SELECTIONS:
                out[...] = _statistic(options, values, absent)
                return
            tap, empty = _selected(options, values, absent), absent.all(-1)
        chosen = np.take_along_axis(
            np.broadcast_to(sources, values.shape) if self.locates else values, tap, -1
        )
        out[...] = chosen[..., 0]
        if empty.any():
            out[empty] = -1 if self.locates else np.nan

    def explain(self) -> str:
        return "schedule: NumPy on each window's taps; nothing is generated"


def _sources(options: ReduceOptions, shape: tuple[int, ...]) -> Array:
    """``(*windows, taps)``: indices into a flat plane, or -1 for padding."""
    window, sources = options.plain_window, np.zeros(options.tap_count, np.int64)
    for axis, taps in zip(place(window, shape), options.mask().nonzero(), strict=True):
        positions = np.arange(axis.windows)[:, None] * axis.stride + taps * axis.dilation - axis.before
        own, outer = source_of(positions, axis.size, window.pad_mode), sources[..., None, :]
        sources = np.where((outer < 0) | (own < 0), -1, outer * axis.size + own)
    return sources


def _selected(options: ReduceOptions, values: Array, absent: Array) -> Array:
    """The first tap that holds the selection. -0 sorts below +0."""
    exact = values if dtypes.is_integer(values.dtype) else values.astype(np.float64)
    negative, count = np.signbit(exact), (~absent).sum(-1, keepdims=True)
    ranks = {"min": 0, "max": count - 1, "median": count // 2}
    rank = ranks.get(options.reduce, options.rank if options.rank >= 0 else count + options.rank)
    tap = np.take_along_axis(np.lexsort((~negative, exact, absent)), np.clip(rank, 0, count - 1), -1)
    value, sign = (np.take_along_axis(each, tap, -1) for each in (exact, negative))
    nans = (exact != exact) & ~absent
    holds = np.where(nans.any(-1, keepdims=True), nans, (exact == value) & (negative == sign) & ~absent)
    first: Array = holds.argmax(-1, keepdims=True)
    return first


def _statistic(options: ReduceOptions, values: Array, absent: Array) -> Any:
    if dtypes.is_integer(options.dtype):
        return np.where(absent, 0, values.astype(options.dtype)).sum(-1, options.dtype)
    wide, count = np.where(absent, 0, values.astype(np.float64)), (~absent).sum(-1)
    if options.reduce == "sum":
        return dtypes.round_once(np.where(count, wide.sum(-1), math.nan), options.dtype)
    # Doubles have no wider type, so each window is scaled by a power of two that brings its taps below 1.
    _, exponent = np.frexp(np.where(np.isfinite(wide), abs(wide), 0).max(-1))
    wide = np.ldexp(wide, -exponent[..., None])
    if options.reduce == "mean":
        return dtypes.round_once(np.ldexp(wide.sum(-1) / count, exponent), options.dtype)
    offsets = np.where(absent, 0, wide - np.where(absent, -math.inf, wide).max(-1, keepdims=True))
    variance = np.where(absent, 0, (offsets - (offsets.sum(-1) / count)[..., None]) ** 2).sum(-1) / count
    is_root = options.reduce == "std"
    result = np.ldexp(np.sqrt(variance), exponent) if is_root else np.ldexp(variance, 2 * exponent)
    return dtypes.round_once(result, options.dtype)
