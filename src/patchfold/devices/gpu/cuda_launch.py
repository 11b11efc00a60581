"""The quickest launch on CUDA: the driver's own functions, called with arguments that are laid out once.

The bindings convert every argument and result on each call, which takes as long as a small kernel runs.
"""

import ctypes
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from patchfold.codegen.gpu.job import GpuJob
from patchfold.core import cuda
from patchfold.core.dtypes import Array
from patchfold.core.protocols import Arguments
from patchfold.core.scripts import Script
from patchfold.devices.gpu import cuda_memory
from patchfold.devices.gpu.launch import GpuLaunch

# The version of CUDA whose signatures and structure these are.
_VERSION = 12000


class _Configuration(ctypes.Structure):
    """The driver's ``CUlaunchConfig``."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


class _Attribute(ctypes.Structure):
    """The driver's ``CUlaunchAttribute``."""

    _fields_ = (("name", ctypes.c_uint), ("padding", ctypes.c_uint), ("value", ctypes.c_int * 16))


# ``CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION``: the launch overlaps the end of the kernel before.
_EARLY = _Attribute(6, 0, (1,))


class _Parameters(threading.local):
    """What a thread fills in for each launch, and the arguments of the driver that refer to it."""

    def __init__(self, job: GpuJob, kernel: Any, count: int, numbers: Array, is_early: bool) -> None:
        pointers, context = (ctypes.c_uint64 * count)(), ctypes.c_void_p()
        configuration = _Configuration((-(-job.threads // job.block), 1, 1), (job.block, 1, 1))
        configuration.attributes, configuration.attribute_count = ctypes.addressof(_EARLY), is_early
        start = ctypes.addressof(pointers)
        table = (ctypes.c_uint64 * (count + 1))(*range(start, start + 8 * count, 8), numbers.ctypes.data)
        function = ctypes.c_void_p(int(kernel.function))
        of_launch = ctypes.byref(configuration), function, ctypes.byref(table), None
        self.all = pointers, configuration, context, ctypes.byref(context), of_launch


@functools.cache
def _function(name: str, may_wait: bool) -> Any:
    """It returns the driver's status, and takes whatever ctypes objects it is given."""
    api = cuda.driver()
    legacy = int(api.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
    status, address, _ = api.cuGetProcAddress(name.encode(), _VERSION, legacy)
    prototype = ctypes.CFUNCTYPE if may_wait else ctypes.PYFUNCTYPE  # Only the first releases the GIL.
    return prototype(ctypes.c_int)(int(cuda.check((status, address))))


class InPlaceLaunch(GpuLaunch):
    """Of a kernel whose arrays are on the device, except for tables."""

    runtime: Any  # that of `cuda`, which imports this module

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        if arguments:  # Their streams may differ.
            super().__call__(addresses, stream, arguments)
        else:
            self._directly(addresses, stream)

    def by_address(self) -> Callable[[list[int], Any], None]:
        return self._directly

    def write(self, script: Script) -> None:
        name, primary = script.name, int(cuda.primary_context(self.runtime.device))
        get_context = _function("cuCtxGetCurrent", False)
        script.add(
            f"pointers, configuration, context, of_context, of_launch = {name(self._parameters)}.all",
            f"if {name(get_context)}(of_context) or context.value != {name(primary)}:",
            f"    {name(self._on_own_device)}(addresses, stream)",
            "else:",
            *(f"    {line}" for line in self._launching(name)),
        )

    def _launching(self, name: Callable[[Any], str]) -> Iterator[str]:
        """The lines that run once the device is current."""
        yield "tables = []"
        for slot, (position, offset, _, transfer, constant) in enumerate(self.bindings):
            address = f"addresses[{position}] + {name(offset)}"
            if transfer is not None:
                uploaded = f"{name(self.runtime)}.memory.table({name(transfer)}, {address}, {name(constant)})"
                yield f"tables.append({uploaded})"
                address = f"tables[-1].address + {name(transfer.origin)}"
            yield f"pointers[{slot}] = {address}"
        yield "configuration.stream = stream"
        yield f"if status := {name(_function('cuLaunchKernelEx', True))}(*of_launch): {name(_raise)}(status)"
        yield f"capturing = stream and {name(cuda.check)}({name(cuda.driver().cuStreamIsCapturing)}(stream))"
        keep = name(cuda_memory.keep_for_kernels)
        yield f"if capturing or tables: {keep}(stream, bool(capturing), [{name(self.kernel)}], tables)"

    @functools.cached_property
    def _parameters(self) -> _Parameters:
        count, is_early = len(self.bindings), self.runtime.launches_early
        return _Parameters(self.job, self.kernel, count, self.numbers, is_early)

    @functools.cached_property
    def _directly(self) -> Callable[[list[int], int], None]:
        self.write(script := Script("addresses", "stream"))
        return script.function()

    def _on_own_device(self, addresses: list[int], stream: int) -> None:
        with cuda.on(self.runtime.device):
            self._directly(addresses, stream)


def _raise(status: int) -> None:
    cuda.check((cuda.driver().CUresult(status),))
