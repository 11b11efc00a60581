"""JAX's spelling of the operations in which derivatives and portable versions are written."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from patchfold.core.dtypes import Array, DType
from patchfold.core.library import Library


class JaxLibrary(Library):
    xp = jnp

    def map(self, function: Callable[[dict[int, Any]], Any], arrays: dict[int, Any]) -> Sequence[Any]:
        return list(jax.lax.map(function, arrays))

    def detached(self, array: Any) -> Any:
        return jax.lax.stop_gradient(array)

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
        kept = batch_sharding(sharding, batch) if sharding.mesh.explicit_axes else None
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


def batch_sharding(sharding: Any, batch: int) -> Any:
    return sharding.update(spec=jax.sharding.PartitionSpec(*tuple(sharding.spec)[:batch]))
