"""What a primitive becomes in a compiled program: a call of a kernel, or plain JAX."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from patchfold import devices
from patchfold.core.errors import BackendError
from patchfold.core.view import HOST, Device
from patchfold.frameworks.jax import kernels, reach
from patchfold.frameworks.requests import Folding


def present(values: Sequence[Any], given: Sequence[bool]) -> list[Any]:
    """A primitive has no optional operands, so ``given`` says which are there."""
    return [value for value, there in zip(values, given, strict=True) if there]


def with_absent(values: Sequence[Any], given: Sequence[bool]) -> list[Any]:
    rest = iter(values)
    return [next(rest) if there else None for there in given]


def lower(
    primitive: Any,
    kernel: Callable[..., None],
    plain: Callable[..., Any],
    context: Any,
    *operands: Any,
    request: Any,
    given: Sequence[bool],
) -> Any:
    (result,), source = context.avals_out, context.avals_in[0]

    def traced(*arrays: Any) -> Any:
        if source.sharding.mesh.explicit_axes:
            return _on_each_shard(primitive, source, result, request, given, arrays)
        if _calls_kernel(context.module_context, request.backend) and result.size:
            return kernels.staged(
                kernel, request, result, *context.module_context.platforms, *with_absent(arrays, given)
            )
        return plain(request, *with_absent(arrays, given))

    return mlir.lower_fun(traced, multiple_results=False)(context, *operands)


def _on_each_shard(
    primitive: Any, source: Any, result: Any, request: Any, given: Sequence[bool], arrays: Sequence[Any]
) -> Any:
    """Only batch axes are sharded, so a shard needs nothing from the others. Each gets the whole tables."""
    if isinstance(request, Folding):
        request = dataclasses.replace(request, shape=result.sharding.shard_shape(result.shape))
    mesh, (first, *tables) = source.sharding.mesh, arrays
    whole = jax.NamedSharding(mesh, PartitionSpec())
    tables = [
        jax.sharding.reshard(each, whole) if any(jax.typeof(each).sharding.spec) else each for each in tables
    ]
    return jax.shard_map(
        functools.partial(primitive.bind, request=request, given=given),
        mesh=mesh,
        in_specs=(source.sharding.spec, *[whole.spec] * len(tables)),
        out_specs=result.sharding.spec,
        axis_names=set(mesh.explicit_axes),
        check_vma=False,
    )(first, *tables)


def _calls_kernel(module: Any, backend: str | None) -> bool:
    """A backend that was named is never replaced, except in an exported program, which cannot call Python."""
    if module.lowering_parameters.for_export or len(module.platforms) > 1 or not kernels.AVAILABLE:
        return False
    (platform,) = module.platforms
    if backend is None:
        return reach.platform_has_backend(platform) and not _is_partitioned(module.axis_context)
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
