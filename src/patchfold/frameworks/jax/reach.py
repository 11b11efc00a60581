"""Which of JAX's devices have a backend."""

from typing import Any

import jax

from patchfold import devices
from patchfold.core.view import Device


def is_out_of_reach(array: Any) -> bool:
    """An array that is being traced is on no device yet."""
    return not isinstance(array, jax.core.Tracer) and not all(map(has_backend, array.devices()))


def has_backend(device: Any) -> bool:
    if device.platform == "gpu":  # CUDA and ROCm share that name.
        is_cuda = "cuda" in device.client.platform_version.lower()
        return is_cuda and devices.reaches(Device("cuda", device.local_hardware_id))
    return bool(device.platform == "cpu")


def platform_has_backend(platform: str) -> bool:
    """For a program that is being compiled, which may come to run on any device of its platform."""
    if platform != "cuda":
        return platform == "cpu"
    try:
        return all(map(has_backend, jax.local_devices(backend=platform)))
    except RuntimeError:  # A program can be lowered for a platform that the machine lacks.
        return False
