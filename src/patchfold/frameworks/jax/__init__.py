"""JAX: from a public call to the kernels, directly or through primitives."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from patchfold.composite import convolution
from patchfold.composite.attention import check_bias
from patchfold.composite.convolution import checks, packing, products
from patchfold.composite.convolution.shapes import LayerOptions
from patchfold.core.dtypes import Array
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.operator import Arrays, CompiledOperator
from patchfold.frameworks.jax.primitives import JAX
from patchfold.runtime import calls
from patchfold.runtime.arguments import host_copy


def call(operator: CompiledOperator[Any], options: Any, arrays: Arrays) -> Any:
    """As `runtime.calls.call`."""
    inputs, outs = arrays[: len(operator.inputs)], arrays[len(operator.inputs) :]
    if any(out is not None for out in outs):
        raise GeometryError("JAX arrays are immutable, so a call on one takes no out; use the result")
    for name in operator.numbers:
        if isinstance(getattr(options, name), jax.core.Tracer):
            raise DTypeError(f"{name} is being traced, and must be a constant; pass a Python number")
    tables = dict(zip(operator.inputs, map(_array, inputs, operator.inputs), strict=True))

    def read(name: str) -> Array | None:
        return host_copy(tables[name], name) if _are_direct(tables[name]) else None

    options = operator.check(options, JAX.types(list(tables.values())), outs)
    if "dtype" in options._fields:  # Types are as wide as JAX is set to.
        options = options._replace(dtype=jax.dtypes.canonicalize_dtype(options.dtype))
    if _are_direct(*inputs):
        return calls.by_views(operator, options, arrays)
    operator.check_values(options, inputs, read)
    operator.check_traced(options, [name for name, each in tables.items() if is_variable(each)])
    operands = (None if each is None else jnp.asarray(each) for each in tables.values())
    return JAX.apply(operator.name, options, *operands)


def convolve(given: LayerOptions, x: Any, weight: Any, bias: Any) -> Any:
    if _are_direct(x, weight, bias):
        return convolution.convolve(given, x, weight, bias)
    weight, bias = _on_device(weight, "weight"), _on_device(bias, "bias")
    layer = products.conv_transpose if given.transposed else products.conv
    return layer(JAX, checks.check(given, x.shape, weight.shape), x, weight, bias)


def pack(weight: Any, bias: Any, channels_last: Any, backend: Any) -> Any:
    if _are_direct(weight, bias):
        return packing.pack(weight, bias, channels_last, backend)
    return packing.packed(JAX, weight, _on_device(bias, "bias"), channels_last, backend)


def is_variable(value: Any) -> bool:
    return isinstance(value, jax.core.Tracer)


def padded(unfold: Callable[[Any], Any], x: Any, value: Any) -> Any:
    """With a pad value that is being traced."""
    if value.ndim or (
        not np.can_cast(value.dtype, x.dtype, "same_kind") and not jnp.issubdtype(x.dtype, jnp.floating)
    ):
        raise DTypeError(
            f"pad_value is {value.dtype} of shape {value.shape}; pass one number that {x.dtype} holds"
        )
    return jnp.where(unfold(jnp.ones_like(x, bool)), unfold(x), value.astype(x.dtype))


def biased(logits: Any, bias: Any) -> Any:
    bias = _on_device(bias, "bias")
    check_bias(logits.shape, *JAX.types([bias]))
    return logits + bias.astype(logits.dtype)


def _are_direct(*arguments: Any) -> bool:
    """Values on the first CPU need no XLA program, which would be compiled anew for each shape."""
    return all(
        not isinstance(each, jax.core.Tracer)
        and [(device.platform, device.id) for device in each.devices()] == [("cpu", 0)]
        for each in arguments
        if isinstance(each, jax.Array)
    )


def _array(values: Any, name: str) -> Any:
    """JAX's or NumPy's."""
    return values if values is None or isinstance(values, jax.Array) else host_copy(values, name)


def _on_device(values: Any, name: str) -> Any:
    return None if values is None else jnp.asarray(_array(values, name))
