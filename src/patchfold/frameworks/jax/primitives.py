"""The primitives ``im2col`` and ``col2im``, with their rules for jit, grad, jvp and vmap."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import GeometryError
from patchfold.frameworks import derivatives, portable, requests, versions
from patchfold.frameworks.jax import kernels, lowering
from patchfold.frameworks.jax.lowering import present, with_absent
from patchfold.frameworks.library import Library
from patchfold.frameworks.requests import Folding, Unfolding

versions.check(jax)
UNFOLD, FOLD = Primitive("im2col"), Primitive("col2im")


class _Jax(Library):
    xp = jnp

    def unfold(self, request: Unfolding, x: Any) -> Any:
        return UNFOLD.bind(x, request=request, given=(True,))

    def fold(self, request: Folding, cols: Any, weights: Any = None, bias: Any = None) -> Any:
        if isinstance(bias, jax.core.Tracer):  # Under `jax.shard_map`, this makes it vary as the columns do.
            bias = bias + jax.lax.full_like(cols, 0, bias.dtype, shape=())
        arrays = cols, weights, bias
        given = tuple(array is not None for array in arrays)
        return FOLD.bind(*present(arrays, given), request=request, given=given)

    def dtype(self, array: Any) -> DType:
        dtype: DType = np.dtype(array.dtype)
        return dtype

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.astype(jax.dtypes.canonicalize_dtype(dtype))

    def constant(self, values: Array, like: Any) -> Any:
        return jnp.asarray(values)

    def one(self, dtype: DType, like: Any) -> Any:
        return jnp.ones((), jax.dtypes.canonicalize_dtype(dtype))

    def arange(self, count: int, like: Any) -> Any:
        return jnp.arange(count)

    def reshape(self, array: Any, batch: int, shape: Sequence[int]) -> Any:
        sharding = jax.typeof(array).sharding
        kept = _batch_sharding(sharding, batch) if sharding.mesh.explicit_axes else None
        return jax.lax.reshape(array, shape, out_sharding=kept)

    def permute(self, array: Any, order: Sequence[int]) -> Any:
        return array.transpose(order)

    def append(self, array: Any, dim: int, value: complex) -> Any:
        sides = [(0, int(each == dim), 0) for each in range(array.ndim)]
        return jax.lax.pad(array, np.array(value).astype(array.dtype), sides)

    def take(self, array: Any, dim: int, index: Any) -> Any:
        return jnp.take(array, index, dim, mode="clip")

    def scatter(self, array: Any, dim: int, index: Any, size: int, reduce: str) -> Any:
        # XLA's GPU compiler has given zeros for a chain of these that is right when run step by step.
        entries, index = jax.lax.optimization_barrier((jnp.moveaxis(array, dim, 0), index))
        segments = getattr(jax.ops, f"segment_{reduce}")(entries, index, size)
        return jnp.moveaxis(jax.lax.optimization_barrier(segments), 0, dim)


JAX = _Jax()


def _batch_sharding(sharding: Any, batch: int) -> Any:
    return sharding.update(spec=jax.sharding.PartitionSpec(*tuple(sharding.spec)[:batch]))


def _like(array: Any, batch: int, shape: Sequence[int], dtype: DType) -> Any:
    """The result lies on the mesh as its input does, which only its batch axes can."""
    partition = tuple(array.sharding.spec)
    if any(partition[batch:]):
        raise GeometryError(
            f"an array of shape {array.shape} is explicitly sharded as {partition}, but only its {batch} "
            "batch axes may be; reshard it"
        )
    sharding = _batch_sharding(array.sharding, batch)
    return array.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def _unfold_result(x: Any, *, request: Unfolding, given: Sequence[bool]) -> Any:
    return _like(
        x, len(request.window.split(x.shape)[0]), requests.cols_shape(request.window, x.shape), x.dtype
    )


def _fold_result(*arrays: Any, request: Folding, given: Sequence[bool]) -> Any:
    cols, *tables = with_absent(arrays, given)
    requests.check_cols(request, cols.shape)
    weights, bias = (None if each is None else (each.shape, each.dtype) for each in tables)
    requests.check_tables(request, weights, bias)
    return _like(cols, len(request.window.split(request.shape)[0]), request.shape, request.dtype)


def _unfold_jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, request: Unfolding, given: Any) -> Any:
    cols = JAX.unfold(request, *arrays)
    if _is_zero(tangents[0]):
        return cols, _zero_like(cols)
    return cols, derivatives.unfold_tangent(JAX, request, tangents[0], functools.partial(JAX.append, value=0))


def _fold_jvp(arrays: Sequence[Any], tangents: Sequence[Any], *, request: Folding, given: Any) -> Any:
    cols, weights, bias = with_absent(arrays, given)
    image = JAX.fold(request, cols, weights, bias)
    of_cols, of_weights, of_bias = (None if _is_zero(each) else each for each in with_absent(tangents, given))
    requests.check_differentiable(request, of_cols is not None, of_weights is not None, of_bias is not None)
    if not jnp.issubdtype(request.dtype, jnp.inexact) or (of_cols is None and of_bias is None):
        return image, _zero_like(image)
    if of_cols is None and of_bias is not None:
        per_channel = of_bias.reshape(-1, *[1] * (0 if request.window.channels_last else request.window.rank))
        per_channel = per_channel if request.window.channels else of_bias.reshape(())
        return image, jnp.broadcast_to(per_channel.astype(request.dtype), request.shape)
    return image, JAX.fold(derivatives.linear_part(request), of_cols, weights, of_bias)


def _is_zero(tangent: Any) -> bool:
    return tangent is None or type(tangent) is ad.Zero or tangent.dtype == jax.dtypes.float0


def _zero_like(array: Any) -> Any:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def _unfold_transpose(gradient: Any, x: Any, *, request: Unfolding, given: Any) -> list[Any]:
    return [
        None if _is_zero(gradient) else derivatives.unfold_transpose(JAX, request, x.aval.shape, gradient)
    ]


def _fold_transpose(gradient: Any, *arrays: Any, request: Folding, given: Any) -> list[Any]:
    cols, weights, bias = with_absent(arrays, given)
    requests.check_differentiable(request, *map(ad.is_undefined_primal, (cols, weights, bias)))
    of_cols = of_bias = None
    if ad.is_undefined_primal(cols) and not _is_zero(gradient):
        of_cols = derivatives.fold_transpose(JAX, request, cols.aval.dtype, weights, gradient)
    if ad.is_undefined_primal(bias) and not _is_zero(gradient):
        of_bias = derivatives.bias_transpose(JAX, request, bias.aval.shape, bias.aval.dtype, gradient)
    return present((of_cols, None, of_bias), given)


def _batched(primitive: Any, arrays: Sequence[Any], dims: Sequence[Any], *, request: Any, given: Any) -> Any:
    """A batch of the data is one more batch axis. A batch of tables takes one call each."""
    mapped = {at: jnp.moveaxis(arrays[at], dim, 0) for at, dim in enumerate(dims) if dim is not None}
    if list(mapped) == [0]:
        whole = derivatives.batched(request, len(mapped[0])) if primitive is FOLD else request
        return primitive.bind(mapped[0], *arrays[1:], request=whole, given=given), 0

    def one(sample: dict[int, Any]) -> Any:
        operands = (sample.get(at, array) for at, array in enumerate(arrays))
        return primitive.bind(*operands, request=request, given=given)

    return jax.lax.map(one, mapped), 0


def _register(primitive: Any, result: Any, jvp: Any, transpose: Any, kernel: Any, fallback: Any) -> None:
    compiled = jax.jit(primitive.bind, static_argnames=("request", "given"))

    def run(*arrays: Any, **parameters: Any) -> Any:
        # Each of these modes would run the function without jit, which comes back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return compiled(*arrays, **parameters)

    primitive.def_impl(run)
    primitive.def_abstract_eval(result)
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = jvp, transpose
    batching.primitive_batchers[primitive] = functools.partial(_batched, primitive)
    mlir.register_lowering(primitive, functools.partial(lowering.lower, primitive, kernel, fallback))


_register(
    UNFOLD,
    _unfold_result,
    _unfold_jvp,
    _unfold_transpose,
    kernels.unfold,
    functools.partial(portable.unfold, JAX),
)
_register(FOLD, _fold_result, _fold_jvp, _fold_transpose, kernels.fold, functools.partial(portable.fold, JAX))
