"""JAX arrays that hold values. Those that are being traced go through `patchfold.frameworks.jax`."""

from typing import Any

import jax

from patchfold.arrays.dlpack import DLPackAdapter
from patchfold.core.errors import BackendError, GeometryError
from patchfold.core.view import HOST, View


class JaxAdapter(DLPackAdapter):
    def view(self, array: Any, name: str) -> View:
        if isinstance(array, jax.core.Tracer):
            raise BackendError(
                f"{name} is being traced by JAX, which works only in a call whose first argument is a JAX "
                "array, and not in map_patches; convert that argument, or make the call outside jit and grad"
            )
        return super().view(array, name)

    def result(self, filled: View, like: Any) -> Any:
        if like.committed or filled.device != HOST:
            return super().result(filled, like)
        # DLPack would commit it, and then it could meet no sharded array.
        with jax.default_device(like.device):
            return jax.device_put(filled.owner)

    def view_for_writing(self, array: Any) -> View:
        raise GeometryError("out is a JAX array, which is immutable; drop out and use the result")


ADAPTER = JaxAdapter()
