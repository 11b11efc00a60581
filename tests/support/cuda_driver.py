"""A stand-in for the CUDA driver and NVRTC's version, for machines that this one is not. No kernel runs."""

import ctypes
import functools
import itertools
from unittest import mock

import numpy as np

from patchfold import devices
from patchfold.core import cuda as core
from patchfold.core.protocols import Argument
from patchfold.core.view import Device, host_view
from patchfold.devices.gpu import cuda, nvrtc

# What each version of NVRTC compiles for.
_ARCHITECTURES = {(12, 4): [50, 60, 70, 75, 80, 86, 89, 90], (13, 0): [75, 80, 86, 89, 90, 100, 120]}


class Driver:
    """`calls` lists the functions called; `memory` maps each live allocation to the bytes copied there."""

    def __init__(self, monkeypatch, gpus=(90,), version=13000, compiler=(13, 0), pools=True):
        self.gpus, self.version, self.pools, self.capturing = gpus, version, pools, False
        self.calls, self.memory, self.arguments = [], {}, []
        self._addresses = itertools.count(2**40, 2**30)
        self.CUdevice_attribute = _Names()
        compiles = mock.Mock(nvrtcGetSupportedArchs=lambda: (0, _ARCHITECTURES[compiler]))
        monkeypatch.setattr(nvrtc, "_api", lambda: (compiles, compiler))
        monkeypatch.setattr(core, "library", lambda: self)
        monkeypatch.setattr(core, "driver", lambda: self)
        monkeypatch.setattr(core, "primary_context", lambda device: 1)
        monkeypatch.setattr(cuda._Runtime, "compile", lambda runtime, source: mock.Mock())
        monkeypatch.setattr(cuda, "_runtime", functools.cache(cuda._Runtime))
        monkeypatch.setattr(devices, "reaches", functools.cache(devices.reaches.__wrapped__))

    def __getattr__(self, name):
        if name.startswith("CU"):
            return mock.MagicMock()

        def function(*arguments):
            self.calls.append(name)
            assert self.pools or "Pool" not in name, name
            answer = getattr(type(self), f"_{name}", None)
            return 0, answer(self, *arguments) if answer else 0

        return function

    def _cuDriverGetVersion(self):
        return self.version

    def _cuDeviceGetCount(self):
        return len(self.gpus)

    def _cuDeviceGet(self, ordinal):
        return ordinal

    def _cuDeviceGetName(self, size, ordinal):
        return b"GPU\0"

    def _cuDeviceGetAttribute(self, name, ordinal):
        major, minor = divmod(self.gpus[ordinal], 10)
        return {"MAJOR": major, "MINOR": minor, "SUPPORTED": self.pools}[name.rpartition("_")[2]]

    def _cuStreamIsCapturing(self, stream):
        return self.capturing

    def _cuMemAlloc(self, size, *_):
        address = next(self._addresses)
        self.memory[address] = b""
        return address

    def _cuMemFree(self, address, *_):
        del self.memory[address]

    _cuMemAllocFromPoolAsync, _cuMemFreeAsync = _cuMemAlloc, _cuMemFree

    def _cuMemcpyHtoDAsync(self, address, source, size, stream):
        self.memory[address] = ctypes.string_at(source, size)

    def _cuLaunchKernel(self, *arguments):
        """The first three arguments: the image, the columns and a table."""
        places = (ctypes.c_uint64 * 3).from_address(arguments[-2])
        self.arguments = [ctypes.c_uint64.from_address(place).value for place in places]

    def table(self):
        """What the latest kernel found as its weights."""
        return np.frombuffer(self.memory[self.arguments[2]], np.float32)


class _Names:
    def __getattr__(self, name):
        return name


def on_device(array, ordinal=0, stream=7):
    """A host array that passes for one on a GPU."""
    view = host_view(array)
    signature = view.signature._replace(device=Device("cuda", ordinal))
    return Argument(array, mock.Mock(), view._replace(signature=signature, stream=stream))
