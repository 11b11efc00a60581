"""What a primitive becomes in a compiled program: a call of a kernel, or plain JAX."""

import dataclasses
import functools
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from patchfold import devices
from patchfold.arrays.jax import device_of
from patchfold.core.errors import BackendError
from patchfold.core.library import Library
from patchfold.core.operator import Arrays, CompiledOperator
from patchfold.core.view import HOST, Device
from patchfold.frameworks.batching import batched_inputs
from patchfold.frameworks.jax import kernels


@dataclasses.dataclass(eq=False)
class Call:
    """A primitive's one parameter. It has no optional operands, so ``given`` says which inputs are there."""

    operator: CompiledOperator[Any]
    options: Any
    given: tuple[bool, ...]

    def __repr__(self) -> str:
        return f"{self.operator.name}({self.options}, {self.given})"

    def __eq__(self, other: object) -> bool:
        """JAX caches programs by it, so -0.0 must differ from 0.0, and NaN must equal itself."""
        return repr(self) == repr(other)

    def __hash__(self) -> int:
        return hash(repr(self))

    def present(self, values: Arrays) -> list[Any]:
        return [value for value, there in zip(values, self.given, strict=True) if there]

    def with_absent(self, values: Arrays) -> list[Any]:
        rest = iter(values)
        return [next(rest) if there else None for there in self.given]


def lower(lib: Library, primitive: Any, context: Any, *operands: Any, call: Call) -> Any:
    results, source, module = context.avals_out, context.avals_in[0], context.module_context
    operator, options = call.operator, call.operator.unchecked(call.options)

    def traced(*arrays: Any) -> Any:
        inputs = call.with_absent(arrays)
        if source.sharding.mesh.explicit_axes:
            return _on_each_shard(primitive, source, results, call, arrays)
        if _calls_kernel(module, options.backend) and any(result.size for result in results):
            return kernels.staged(operator, options, results, module.platforms[0], inputs)
        return operator.portable(lib, options, inputs, [None] * len(results))

    return mlir.lower_fun(traced, multiple_results=True)(context, *operands)


def _on_each_shard(primitive: Any, source: Any, results: Arrays, call: Call, arrays: Arrays) -> Any:
    """Only batch axes are sharded, so a shard needs nothing from the others. Each gets the whole tables."""
    operator, mesh, shard = call.operator, source.sharding.mesh, source.sharding.shard_shape(source.shape)
    options = operator.with_batch(operator.unchecked(call.options), lambda batch: shard[: len(batch)])
    by_batch = PartitionSpec(*tuple(source.sharding.spec)[: operator.batch_axes(options, source.shape)])
    batched = batched_inputs(operator, options, call.with_absent(arrays))
    named = [by_batch if name in batched else PartitionSpec() for name in operator.inputs]
    specs = call.present(named)
    return jax.shard_map(
        functools.partial(primitive.bind, call=dataclasses.replace(call, options=options)),
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=[result.sharding.spec for result in results],
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )(*(resharded(array, jax.NamedSharding(mesh, spec)) for array, spec in zip(arrays, specs, strict=True)))


def resharded(array: Any, sharding: Any) -> Any:
    now, wanted = (
        [*each.spec, *[None] * array.ndim][: array.ndim] for each in (jax.typeof(array).sharding, sharding)
    )
    return array if now == wanted else jax.sharding.reshard(array, sharding)


def _has_backend(platform: str) -> bool:
    """A program that is being compiled may come to run on any device of its platform."""
    if platform != "cuda":
        return platform == "cpu"
    try:
        return all(devices.reaches(device_of(device)) for device in jax.local_devices(backend=platform))
    except RuntimeError:  # A program can be lowered for a platform that the machine lacks.
        return False


def _calls_kernel(module: Any, backend: str | None) -> bool:
    """A backend that was named is never replaced, except in an exported program, which cannot call Python."""
    if module.lowering_parameters.for_export or len(module.platforms) > 1 or not kernels.AVAILABLE:
        return False
    (platform,) = module.platforms
    if backend is None:
        return _has_backend(platform) and not _is_partitioned(module.axis_context)
    if platform not in ("cpu", "cuda"):
        raise BackendError(f"backend={backend!r} cannot reach an array on {platform}; drop backend")
    devices.choose(backend, HOST if platform == "cpu" else Device("cuda", 0))
    return True


def _is_partitioned(axis_context: Any) -> bool:
    """Whether XLA spreads the program over devices. It would gather the arrays of a call into Python."""
    if hasattr(axis_context, "manual_axes"):  # inside `jax.shard_map`
        sizes = axis_context.mesh.shape
        return any(size > 1 for axis, size in sizes.items() if axis not in axis_context.manual_axes)
    return bool(getattr(axis_context, "num_devices", 1) > 1)
