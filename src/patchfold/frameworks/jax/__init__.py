"""JAX: from the public functions to the kernels, directly or through primitives."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from patchfold import calls
from patchfold.composite.convolution import forward, packing, program, transposed
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.window import parse
from patchfold.frameworks import layers, portable, products, requests
from patchfold.frameworks.jax import reach as reach
from patchfold.frameworks.jax.primitives import JAX
from patchfold.operators.columns.mismatch import fold_geometry


def im2col(x: Any, kernel: Any, spelled: tuple[Any, ...], pad_value: Any, out: Any, backend: Any) -> Any:
    _refuse(out)
    if isinstance(pad_value, jax.core.Tracer):
        raise DTypeError("pad_value is being traced, and must be a constant; pass a Python number")
    if _are_direct(x):
        return calls.im2col(x, kernel, spelled, pad_value, None, backend)
    window = parse(x.shape, kernel, *spelled)
    return JAX.unfold(requests.unfolding(window, JAX.dtype(x), pad_value, backend), x)


def col2im(cols: Any, shape: Any, kernel: Any, spelled: tuple[Any, ...], *how: Any) -> Any:
    reduce, weights, bias, saturate, _, out, *rest = how
    _refuse(out)
    if requests.is_concrete(cols.shape):
        geometry = fold_geometry(cols.shape, shape, kernel, spelled)
        shape, window = geometry.shape, geometry.window
    else:
        shape, window = tuple(shape), parse(tuple(shape), kernel, *spelled)
    request = requests.folding(window, shape, JAX.dtype(cols), None, how)
    request = dataclasses.replace(request, dtype=jax.dtypes.canonicalize_dtype(request.dtype))
    if _are_direct(cols, weights, bias):
        return calls.col2im(
            cols, shape, kernel, spelled, reduce, weights, bias, saturate, request.dtype, None, *rest
        )
    table = None if request.taper else weights
    if table is not None and requests.must_reach_all(request) and _are_direct(table):
        requests.check_reached(request, calls.host_copy(table, "weights"))
    return JAX.fold(request, cols, _array(table, "weights"), _array(bias, "bias"))


def conv(x: Any, weight: Any, bias: Any, *spelled: Any) -> Any:
    if _are_direct(x, weight, bias):
        return program.run(forward.convolve, x, weight, bias, *spelled)
    weight, bias = _array(weight, "weight"), _array(bias, "bias")
    return products.conv(JAX, layers.convolving(x.shape, weight.shape, spelled), x, weight, bias)


def conv_transpose(x: Any, weight: Any, bias: Any, *spelled: Any) -> Any:
    if _are_direct(x, weight, bias):
        return program.run(transposed.deconvolve, x, weight, bias, *spelled)
    weight, bias = _array(weight, "weight"), _array(bias, "bias")
    return products.conv_transpose(JAX, layers.transposing(x.shape, weight.shape, spelled), x, weight, bias)


def pack_weights(weight: Any, bias: Any, channels_last: Any, backend: Any) -> Any:
    if _are_direct(weight, bias):
        return packing.pack(weight, bias, channels_last, backend)
    bias = _array(bias, "bias")
    return portable.packed(JAX, weight, bias, layers.check_packing(JAX, weight, bias, channels_last, backend))


def _are_direct(*arguments: Any) -> bool:
    """Values on the first CPU need no XLA program, which would be compiled anew for each shape."""
    return all(
        not isinstance(each, jax.core.Tracer)
        and [(device.platform, device.id) for device in each.devices()] == [("cpu", 0)]
        for each in arguments
        if isinstance(each, jax.Array)
    )


def _array(values: Any, name: str) -> Any:
    if values is None or isinstance(values, jax.Array):
        return values
    return jnp.asarray(calls.host_copy(values, name))


def _refuse(out: Any) -> None:
    if out is not None:
        raise GeometryError("JAX arrays are immutable, so a call on one takes no out; use the result")
