"""JAX arrays that hold values. Those that are being traced go through `patchfold.frameworks.jax`."""

from typing import Any

import jax

from patchfold.arrays.dlpack import DLPackAdapter
from patchfold.core.errors import BackendError, GeometryError
from patchfold.core.view import HOST, Device, View


class JaxAdapter(DLPackAdapter):
    def view(self, array: Any, name: str) -> View:
        if isinstance(array, jax.core.Tracer):
            raise BackendError(
                f"{name} is being traced by JAX, which works only in a call whose first argument is a JAX "
                "array, and not in map_patches; convert that argument, or make the call outside jit and grad"
            )
        return super().view(array, name)

    def devices(self, array: Any) -> list[Device]:
        """An array that is being traced is on no device yet."""
        return [] if isinstance(array, jax.core.Tracer) else list(map(device_of, array.devices()))

    def result(self, filled: View, like: Any) -> Any:
        if like.committed or filled.device != HOST:
            return super().result(filled, like)
        # DLPack would commit it, and then it could meet no sharded array.
        with jax.default_device(like.device):
            return jax.device_put(filled.owner)

    def view_for_writing(self, array: Any) -> View:
        raise GeometryError("out is a JAX array, which is immutable; drop out and use the result")


def device_of(device: Any) -> Device:
    if device.platform == "gpu":  # CUDA and ROCm share that name.
        is_cuda = "cuda" in device.client.platform_version.lower()
        return Device("cuda" if is_cuda else "rocm", device.local_hardware_id)
    return HOST if device.platform == "cpu" else Device(device.platform)


ADAPTER = JaxAdapter()
