"""Any operator as a primitive, with its rules for jit, grad, jvp and vmap."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from patchfold import operators
from patchfold.core.dtypes import DType
from patchfold.core.errors import GeometryError
from patchfold.core.operator import Arrays, CompiledOperator
from patchfold.frameworks import versions
from patchfold.frameworks.batching import batched_inputs, vmap
from patchfold.frameworks.jax import lowering
from patchfold.frameworks.jax.library import JaxLibrary, batch_sharding
from patchfold.frameworks.jax.lowering import Call

versions.check(jax)
_primitives: dict[str, tuple[CompiledOperator[Any], Any]] = {}


class _Jax(JaxLibrary):
    def apply(self, name: str, options: Any, *inputs: Any, like: Any = None) -> Any:
        results = _bind(name, options, inputs)
        return results[0] if len(results) == 1 else tuple(results)


JAX = _Jax()


def _bind(name: str, options: Any, inputs: Arrays) -> Any:
    (operator, primitive), inputs = _primitives[name], list(inputs)
    traced = [at for at, each in enumerate(inputs) if isinstance(each, jax.core.Tracer)]
    batched = batched_inputs(operator, options, inputs)
    data = [each for name, each in zip(operator.inputs, inputs, strict=True) if name in batched]
    for at in traced if jax.sharding.get_abstract_mesh().manual_axes else ():
        # Under `jax.shard_map`, this makes each input vary as all the data does.
        for other in (each for each in data if each is not inputs[at]):
            inputs[at] = inputs[at] + jax.lax.full_like(other, 0, inputs[at].dtype, shape=())
    if len(data) > 1 and jax.typeof(inputs[0]).sharding.mesh.explicit_axes:
        inputs = _sharded_alike(operator, options, inputs)
    call = Call(operator, options, tuple(each is not None for each in inputs))
    return primitive.bind(*call.present(inputs), call=call)


def _sharded_alike(operator: CompiledOperator[Any], options: Any, inputs: Arrays) -> list[Any]:
    """Each with the first's batch, so that JAX sums the gradient of one that broadcasts over the shards."""
    first, batch = inputs[0], operator.batch_axes(options, inputs[0].shape)
    sharding = batch_sharding(jax.typeof(first).sharding, batch)
    return [
        lowering.resharded(jnp.broadcast_to(each, first.shape[:batch] + each.shape[batch:]), sharding)
        if name in batched_inputs(operator, options, inputs)[1:]
        else each
        for name, each in zip(operator.inputs, inputs, strict=True)
    ]


def _results(*arrays: Any, call: Call) -> list[Any]:
    operator, options, first = call.operator, call.options, arrays[0]
    results = operator.result_types(options, JAX.types(call.with_absent(arrays)))
    return [_like(first, operator.batch_axes(options, first.shape), *result) for result in results]


def _like(array: Any, batch: int, shape: Sequence[int], dtype: DType) -> Any:
    """The result lies on the mesh as its input does, which only its batch axes can."""
    partition = tuple(array.sharding.spec)
    if any(partition[batch:]):
        raise GeometryError(
            f"an array of shape {array.shape} is explicitly sharded as {partition}, but only its {batch} "
            "batch axes may be; reshard it"
        )
    sharding = batch_sharding(array.sharding, batch)
    return array.update(shape=tuple(shape), dtype=dtype, weak_type=False, sharding=sharding)


def _jvp(arrays: Arrays, tangents: Arrays, *, call: Call) -> tuple[Arrays, Arrays]:
    operator, inputs, tangents = call.operator, call.with_absent(arrays), _nonzero(call.with_absent(tangents))
    results = _bind(operator.name, call.options, inputs)
    needed = [each is not None for each in tangents]
    inexact = [jnp.issubdtype(result.dtype, jnp.inexact) for result in results]
    found: Arrays = [None] * len(results)
    if any(needed) and any(inexact):
        found = operator.tangents(JAX, call.options, inputs, tangents)
    zeros = (ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results)
    return results, [zero if each is None else each for each, zero in zip(found, zeros, strict=True)]


def _nonzero(tangents: Arrays) -> Arrays:
    return [None if t is None or type(t) is ad.Zero or t.dtype == jax.dtypes.float0 else t for t in tangents]


def _transpose(gradients: Arrays, *arrays: Any, call: Call) -> Arrays:
    inputs, gradients = call.with_absent(arrays), _nonzero(gradients)
    needed = list(map(ad.is_undefined_primal, inputs))
    if all(gradient is None for gradient in gradients):
        return [None] * len(arrays)
    known = [each.aval if unknown else each for each, unknown in zip(inputs, needed, strict=True)]
    return call.present(call.operator.gradients(JAX, call.options, known, needed, gradients))


def _batched(arrays: Arrays, dims: Sequence[int | None], *, call: Call) -> tuple[Arrays, list[int]]:
    apply = functools.partial(_bind, call.operator.name)
    results = vmap(JAX, call.operator, apply, call.options, call.with_absent(arrays), call.with_absent(dims))
    return results, [0] * len(results)


def register(operator: CompiledOperator[Any]) -> None:
    primitive = Primitive(operator.name)
    primitive.multiple_results = True
    compiled = jax.jit(primitive.bind, static_argnames="call")

    def run(*arrays: Any, call: Call) -> Any:
        # Each of these modes would run the function without jit, which comes back here.
        with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
            return compiled(*arrays, call=call)

    primitive.def_impl(run)
    primitive.def_abstract_eval(_results)
    ad.primitive_jvps[primitive], ad.primitive_transposes[primitive] = _jvp, _transpose
    batching.primitive_batchers[primitive] = _batched
    mlir.register_lowering(primitive, functools.partial(lowering.lower, JAX, primitive))
    _primitives[operator.name] = operator, primitive


for _operator in operators.ALL:
    register(_operator)
