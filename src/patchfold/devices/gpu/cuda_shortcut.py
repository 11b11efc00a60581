"""The quickest launch on CUDA: the driver's own functions, called with arguments that are laid out once.

The bindings convert every argument and result on each call, which takes as long as a small kernel runs.
"""

import ctypes
import functools
import threading
from collections.abc import Callable
from typing import Any

from patchfold.core import cuda
from patchfold.core.protocols import Shortcut
from patchfold.devices.gpu.launch import Launch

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


class _Arguments(threading.local):
    """What a thread fills in for each launch, and the arguments of the driver that refer to it."""

    def __init__(self, launch: Launch) -> None:
        job, pointers, context = launch.job, (ctypes.c_uint64 * 2)(), ctypes.c_void_p()
        configuration = _Configuration((-(-job.threads // job.block), 1, 1), (job.block, 1, 1))
        start = ctypes.addressof(pointers)
        table = (ctypes.c_uint64 * 3)(start, start + 8, launch.numbers.ctypes.data)
        function = ctypes.c_void_p(int(launch.kernel.function))
        of_launch = ctypes.byref(configuration), function, ctypes.byref(table), None
        self.all = pointers, configuration, context, ctypes.byref(context), of_launch


@functools.cache
def _function(name: str) -> Any:
    """It returns the driver's status, and takes whatever ctypes objects it is given."""
    api = cuda.driver()
    legacy = int(api.CUdriverProcAddress_flags.CU_GET_PROC_ADDRESS_LEGACY_STREAM)
    status, address, _ = api.cuGetProcAddress(name.encode(), _VERSION, legacy)
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(cuda.check((status, address))))


def launcher(launch: Launch, on_capture: Callable[[], Any]) -> Shortcut:
    """``on_capture`` is called when a graph records the launch."""
    api, problem, arguments = cuda.driver(), launch.problem, _Arguments(launch)
    image_offset, cols_offset = problem.image.offset, problem.cols.offset
    primary = int(cuda.primary_context(problem.device))
    get_context, launch_kernel = _function("cuCtxGetCurrent"), _function("cuLaunchKernelEx")

    def run(image: int, cols: int, stream: int) -> None:
        if stream and cuda.check(api.cuStreamIsCapturing(stream)):
            on_capture()
        pointers, configuration, context, of_context, of_launch = arguments.all
        pointers[0], pointers[1], configuration.stream = image + image_offset, cols + cols_offset, stream
        if not get_context(of_context) and context.value == primary:
            status = launch_kernel(*of_launch)
        else:
            with cuda.on(problem.device):
                status = launch_kernel(*of_launch)
        if status:
            cuda.check((api.CUresult(status),))

    return run
