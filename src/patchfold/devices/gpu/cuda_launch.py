"""The quickest launch on CUDA: the driver's own functions, called with arguments that are laid out once.

The bindings convert every argument and result on each call, which takes as long as a small kernel runs.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any, cast

from patchfold.codegen.gpu.job import GpuJob
from patchfold.core import cuda
from patchfold.core.dtypes import Array
from patchfold.core.protocols import Arguments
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

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        if arguments:  # Their streams may differ.
            super().__call__(addresses, stream, arguments)
        else:
            self._directly(addresses, stream)

    def by_address(self) -> Callable[[list[int], Any], None]:
        return self._directly

    @functools.cached_property
    def _directly(self) -> Callable[[list[int], int], None]:
        api, kernel, runtime = cuda.driver(), self.kernel, cast("Any", self.runtime)
        parameters = _Parameters(self.job, kernel, len(self.bindings), self.numbers, runtime.launches_early)
        primary = int(cuda.primary_context(runtime.device))
        get_context, launch_kernel = _function("cuCtxGetCurrent", False), _function("cuLaunchKernelEx", True)
        slots = list(enumerate(self.bindings))
        in_place = [(slot, each.position, each.offset) for slot, each in slots if each.transfer is None]
        from_host: Any = [(slot, each) for slot, each in slots if each.transfer is not None]

        def launch(addresses: list[int], stream: int) -> None:
            pointers, configuration, context, of_context, of_launch = parameters.all
            if get_context(of_context) or context.value != primary:
                with cuda.on(runtime.device):
                    return launch(addresses, stream)
            for slot, position, offset in in_place:
                pointers[slot] = addresses[position] + offset
            tables = []
            for slot, (position, offset, _, transfer, constant) in from_host:
                tables.append(runtime.memory.table(transfer, addresses[position] + offset, constant))
                pointers[slot] = tables[-1].address + transfer.origin
            configuration.stream = stream
            if status := launch_kernel(*of_launch):
                cuda.check((api.CUresult(status),))
            capturing = stream and cuda.check(api.cuStreamIsCapturing(stream))
            if capturing or tables:
                cuda_memory.keep_for_kernels(stream, bool(capturing), [kernel], tables)
            return None

        return launch
