"""Every kind of array, built around a buffer of bytes, and the backends that reach each."""

import importlib
import os
import shutil
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

import patchfold as pf
from patchfold import devices
from support import memory

# No runner has an NVIDIA GPU; everything else must be there in CI.
_OPTIONAL_IN_CI = ("cuda",)


def _required():
    """The backends whose tests fail instead of being skipped. `cpu` needs nothing, so it is always one."""
    return set(devices.BACKENDS) - set(_OPTIONAL_IN_CI) if os.environ.get("CI") else {"cpu"}


def require(backend):
    status = devices.load(backend).status()
    if not status.available:
        (pytest.fail if backend in _required() else pytest.skip)(f"{backend}: {status.detail}")
    return backend


def require_cpp_compiler():
    """`torch.compile` needs one for its default backend; patchfold does not."""
    if shutil.which(os.environ.get("CXX", "g++")) is None:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install g++")


class Placed(NamedTuple):
    array: object
    buffer: Callable[[], np.ndarray]  # all of its bytes, as they are now


class OnlyDLPack:
    """An array of a library that patchfold has never heard of."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


class Kind:
    library, home = "numpy", "host"
    backward = True  # negative strides
    extra_types = True  # bfloat16 and float8
    swapped = True

    def holds(self, dtype):
        return (dtype.isnative or self.swapped) and (self.extra_types or dtype.type.__module__ == "numpy")

    def wrap(self, buffer, offset, shape, strides, dtype):
        buffer = memory.guarded(buffer, at_end=offset == 0 or shape[0] % 2)
        return Placed(np.ndarray(shape, dtype, buffer, offset, strides), lambda: buffer)

    def place(self, values, arrangement=memory.Arrangement()):  # noqa: B008
        buffer, offset, strides = arrangement.lay(values, self.backward)
        return self.wrap(buffer, offset, values.shape, strides, values.dtype)

    def fetch(self, result):
        """Checks that a result is a contiguous array of this kind."""
        assert type(result) is np.ndarray
        assert result.flags.c_contiguous
        return result


class Torch(Kind):
    library, backward, swapped = "torch", False, False

    def __init__(self, device):
        self.device, self.home = device, {"cpu": "host"}.get(device, device)

    def wrap(self, buffer, offset, shape, strides, dtype):
        import torch

        flat = torch.from_numpy(buffer).to(self.device)
        steps = [stride // dtype.itemsize for stride in strides]
        tensor = flat.view(getattr(torch, dtype.name)).as_strided(shape, steps, offset // dtype.itemsize)
        return Placed(tensor, lambda: flat.cpu().numpy())

    def fetch(self, result):
        import torch

        assert result.device.type == self.device
        assert result.is_contiguous()
        dtype = np.dtype(str(result.dtype).removeprefix("torch."))
        if not result.numel():
            return np.empty(result.shape, dtype)
        return result.cpu().reshape(-1).view(torch.uint8).numpy().view(dtype).reshape(result.shape)


class Cupy(Kind):
    library, home, extra_types, swapped = "cupy", "cuda", False, False

    def wrap(self, buffer, offset, shape, strides, dtype):
        import cupy

        flat = cupy.asarray(buffer)
        return Placed(cupy.ndarray(shape, dtype, flat.data + offset, strides), flat.get)

    def fetch(self, result):
        assert result.flags.c_contiguous
        return result.get()


class OpenCL(Kind):
    library, home, swapped, extra_types = "pyopencl.array", "opencl", False, False

    def wrap(self, buffer, offset, shape, strides, dtype):
        import pyopencl.array

        queue = devices.load("opencl").host_queue()
        flat = pyopencl.array.to_device(queue, buffer)
        array = pyopencl.array.Array(queue, shape, dtype, data=flat.base_data, offset=offset, strides=strides)
        return Placed(array, flat.get)

    def fetch(self, result):
        assert result.flags.c_contiguous
        return result.get()


class DLPack(Kind):
    swapped = False

    def __init__(self, inner):
        self.inner, self.library, self.home, self.backward = inner, inner.library, inner.home, inner.backward
        self.extra_types = inner.library == "torch"

    def wrap(self, *where):
        array, buffer = self.inner.wrap(*where)
        return Placed(OnlyDLPack(array), buffer)

    def fetch(self, result):
        return (
            result
            if self.home == "host"
            else self.inner.fetch(importlib.import_module(self.library).from_dlpack(result))
        )


KINDS = {
    "numpy": Kind(),
    "torch": Torch("cpu"),
    "dlpack": DLPack(Kind()),
    "torch_cuda": Torch("cuda"),
    "cupy": Cupy(),
    "dlpack_cuda": DLPack(Torch("cuda")),
    "pyopencl": OpenCL(),
}


class Target(NamedTuple):
    backend: str
    name: str

    def __str__(self):
        return f"{self.backend}-{self.name}"

    @property
    def kind(self):
        return KINDS[self.name]

    def required(self):
        require(self.backend)
        library = pytest.importorskip(self.kind.library)
        if self.kind.library == "torch" and self.kind.home == "cuda" and not library.cuda.is_available():
            pytest.skip("this build of PyTorch has no CUDA")
        return self

    def im2col(self, x, *args, **options):
        return self.kind.fetch(pf.im2col(self.kind.place(x).array, *args, **options, backend=self.backend))

    def col2im(self, cols, *args, **options):
        return self.kind.fetch(pf.col2im(self.kind.place(cols).array, *args, **options, backend=self.backend))


# Each backend with the kinds that live where it does, and with NumPy arrays that it copies.
TARGETS = [
    Target(backend, name)
    for backend, entry in devices.BACKENDS.items()
    for name, kind in KINDS.items()
    if backend != "reference" and (kind.home == entry.home or name == "numpy")
]
