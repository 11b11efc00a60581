"""A call without its arrays, as a framework stores it in a graph; and the shapes and types that follow."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from patchfold import calls, devices, recipes
from patchfold.core import dtypes, parsing
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import BackendError, GeometryError
from patchfold.core.geometry import resolve
from patchfold.core.window import Shape, WindowOptions
from patchfold.operators.columns import coverage, tables
from patchfold.operators.columns.arithmetic import TAPERS, choose_arithmetic
from patchfold.operators.columns.mismatch import fold_geometry


@dataclass(frozen=True)
class Unfolding:
    window: WindowOptions
    backend: str | None = None
    pad_value: complex = 0
    pad_bits: bytes = b""  # Tells -0.0 from 0.0 where a framework caches by equality.


@dataclass(frozen=True)
class Folding:
    window: WindowOptions
    shape: Shape
    dtype: DType
    backend: str | None = None
    reduce: str = "sum"
    taper: str | None = None
    saturate: bool = False
    algorithm: str = "auto"
    fill: float | None = 0  # None: elements that nothing reaches are an error, unless this is a sum


def unfolding(window: WindowOptions, image: DType, pad_value: Any, backend: Any) -> Unfolding:
    recipes.unfold_type(image, None)
    value = dtypes.parse_number(pad_value, "pad_value") if window.pad_mode == "constant" else 0
    return Unfolding(window, devices.parse(backend), value, calls.pad_bytes(window.pad_mode, value, image))


def folding(
    window: WindowOptions, shape: Shape, cols: DType, out: DType | None, how: Sequence[Any]
) -> Folding:
    """``how`` is as for `calls.col2im`."""
    reduce, weights, _, saturate, dtype, _, accumulate, algorithm, backend, fill = how
    result, arithmetic = recipes.fold_types(
        cols,
        None if dtype is None else dtypes.parse_dtype(dtype),
        out,
        calls.hashable(reduce),
        weights is not None,
        False,
        calls.hashable(saturate),
        calls.hashable(accumulate),
    )
    fill = coverage.parse_fill(fill)
    arithmetic = recipes.with_fill(arithmetic, fill, result)
    recipes.check_algorithm(algorithm, window.pad_mode, cols, arithmetic, weights is not None)
    taper = parsing.parse_choice(weights, "weights", TAPERS) if isinstance(weights, str) else None
    how = arithmetic.reduce, taper, arithmetic.saturate, algorithm, fill
    request = Folding(window, shape, result, devices.parse(backend), *how)
    check_reached(request, weights if type(weights) is np.ndarray else None)
    return request


def must_reach_all(request: Folding) -> bool:
    return request.fill is None and request.reduce != "sum"


def check_reached(request: Folding, weights: Array | None) -> None:
    """As far as the sizes are known. ``weights`` are the caller's, if their values are known."""
    window = request.window
    batch, channels, spatial = window.split(request.shape)
    if must_reach_all(request) and is_concrete(spatial):
        planes = [size if type(size) is int else 1 for size in (*batch, channels)]
        geometry = resolve(window.join(planes[:-1], planes[-1], spatial), *window)
        fits = weights is not None and weights.shape == window.kernel
        coverage.check_reached(geometry, request.reduce, weights if fits else None)


def fill_value(request: Folding) -> float:
    """A compiled program cannot raise for what `check_reached` could not see, so floats show it as NaN."""
    return math.nan if must_reach_all(request) and not dtypes.is_integer(request.dtype) else request.fill or 0


def accumulator(request: Folding, cols: DType, fractional: bool) -> DType:
    """``fractional``: there are weights, or a bias that may not be whole."""
    weighted = fractional or request.taper is not None
    return choose_arithmetic(cols, request.dtype, "sum", weighted, False, False, False).accumulator


def is_concrete(shape: Sequence[Any]) -> bool:
    return all(type(size) is int for size in shape)


def windows(window: WindowOptions, shape: Shape) -> Shape:
    """Symbolic sizes get closed forms, which a compiler can simplify and need not guard."""
    if is_concrete(shape):
        return resolve(shape, *window).windows
    counts = []
    for dim, size in enumerate(window.split(shape)[2]):
        stride, extent = window.stride[dim], window.dilation[dim] * (window.kernel[dim] - 1) + 1
        if window.padding == "same" or (window.padding == "cover" and extent <= stride):
            count = (size + stride - 1) // stride
        elif window.padding == "cover":
            count = (size - extent + stride - 1) // stride + 1 if size >= extent else 1
        else:
            padding = 0 if isinstance(window.padding, str) else sum(window.padding[dim])
            count = (size + padding - extent) // stride + 1
        if count < 1:
            raise GeometryError(
                f"no window fits spatial axis {dim} of shape {shape}: the kernel spans {extent} elements; "
                'use a smaller kernel, more padding, or padding="cover"'
            )
        counts.append(count)
    return tuple(counts)


def cols_shape(window: WindowOptions, shape: Sequence[int]) -> Shape:
    return window.cols_shape(shape, windows(window, tuple(shape)))


def check_cols(request: Folding, given: Sequence[int]) -> None:
    window, shape = request.window, request.shape
    if is_concrete((*shape, *given)):
        fold_geometry(tuple(given), shape, window.kernel, window[1:])
    elif tuple(given) != cols_shape(window, shape):
        raise GeometryError(
            f"cols has shape {tuple(given)}, but an image of shape {shape} needs "
            f"{cols_shape(window, shape)}: "
            f"{math.prod(windows(window, shape))} windows were expected; check shape, stride and padding"
        )


def check_tables(
    request: Folding, weights: tuple[Shape, DType] | None, bias: tuple[Shape, DType] | None
) -> None:
    if weights is not None:
        dtypes.check_arithmetic(weights[1], "weights")
        tables.check_weights(*weights, request.window.kernel)
    if bias is not None:
        dtypes.check_arithmetic(bias[1], "bias")
        tables.check_bias_shape(bias[0], request.window.split(request.shape)[1])
        tables.check_bias_type(bias[1], request.dtype)


def check_differentiable(request: Folding, cols: bool, weights: bool, bias: bool) -> None:
    """The flags say which inputs need a gradient."""
    if weights:
        raise BackendError(
            "weights needs a gradient, which col2im does not give; detach it, or " + _by_hand(request)
        )
    if cols and request.reduce in ("max", "min"):
        raise BackendError(
            f"cols needs a gradient, which reduce={request.reduce!r} does not give; detach it, or use "
            "reduce='sum', 'mean' or 'wola'"
        )
    if request.saturate and (cols or bias):
        raise BackendError(
            f"{'cols' if cols else 'bias'} needs a gradient, which saturate=True does not give; detach it, "
            "or clip the result instead"
        )


def _by_hand(request: Folding) -> str:
    """A weighted result from plain sums, as expressions that suit both PyTorch and JAX."""
    window = request.window
    channels, taps = window.split(request.shape)[1], math.prod(window.kernel)
    if window.layout == "patches":
        spread = "weights[..., None]" if window.channels_last else "weights"
    else:
        tap = f"np.arange({channels * taps}) " + (f"// {channels}" if window.channels_last else f"% {taps}")
        tap = f"np.append({tap}, 0)" if window.append_ones else tap
        spread = f"weights.reshape(-1)[{tap}{', None' if window.layout == 'columns' else ''}]"
    if request.reduce == "sum":
        return f"set `w = {spread}` and take `col2im(cols * w, ...)` without weights"
    share = "w * w" if request.reduce == "wola" else "w"
    padding = "" if window.pad_mode == "constant" else ", pad_mode"
    gaps = "" if request.fill is None else ", putting fill where the divisor is 0"
    return (
        f"set `w = {spread}` and take `col2im(cols * w, ...) / col2im(ones_like(cols) * {share}, ...)` "
        f"without weights, reduce{padding}, fill and bias{gaps}; add any bias afterwards"
    )
