"""The CUDA driver, as far as both the backend and the DLPack adapter need it: errors, contexts, memory."""

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

from patchfold.core import cuda_extras
from patchfold.core.dtypes import Array
from patchfold.core.errors import AllocationError, BackendError, format_bytes
from patchfold.core.view import Device

_NOT_STARTED = "CUDA_ERROR_NOT_INITIALIZED"
_AFTER_FORK = ", as it does after fork; start worker processes with 'spawn'"
# In DLPack and in the driver alike. PyTorch and CuPy call the same stream 0.
DEFAULT_STREAM = 1


@functools.cache
def library() -> Any:
    """The driver API, loaded but not started: the process may still fork."""
    try:
        from cuda.bindings import driver as api
    except ImportError as error:
        raise BackendError(f"cuda-bindings cannot be imported ({error}); {cuda_extras.advice()}") from error
    try:
        api.cuDriverGetVersion()
    except Exception as error:  # Each version of the bindings has its own class for a missing library.
        raise BackendError(
            "no NVIDIA driver (libcuda) was found; it needs an NVIDIA GPU and its driver"
        ) from error
    return api


@functools.cache
def driver() -> Any:
    """The initialised driver API."""
    (status,) = library().cuInit(0)
    if status:
        advice = _AFTER_FORK if status.name == _NOT_STARTED else "; check nvidia-smi"
        raise BackendError(f"the CUDA driver did not start ({status.name}){advice}")
    return library()


def driver_version() -> tuple[int, int]:
    """The newest CUDA that the driver knows."""
    number = int(check(library().cuDriverGetVersion()))
    return number // 1000, number % 1000 // 10


def check(returned: tuple[Any, ...]) -> Any:
    """The value that a driver call returned after its status."""
    if returned[0]:
        name = returned[0].name
        advice = _AFTER_FORK if name == _NOT_STARTED else ""
        raise BackendError(f"the CUDA driver reported {name}{advice}")
    return returned[-1]


@functools.cache
def primary_context(device: Device) -> Any:
    """The context that PyTorch, CuPy and JAX all use for a device."""
    return check(driver().cuDevicePrimaryCtxRetain(check(driver().cuDeviceGet(device.key))))


def current_device() -> Device:
    """The calling thread's device, or the first."""
    has_context = int(check(driver().cuCtxGetCurrent()))
    return Device("cuda", int(check(driver().cuCtxGetDevice())) if has_context else 0)


@contextlib.contextmanager
def on(device: Device) -> Iterator[Any]:
    """The driver, with ``device`` current; the caller's own device is restored.

    While any thread captures a graph, allocating or unloading would end that capture, except in relaxed mode.
    """
    api = driver()
    check(api.cuCtxPushCurrent(primary_context(device)))
    _, mode = api.cuThreadExchangeStreamCaptureMode(api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED)
    try:
        yield api
    finally:
        api.cuThreadExchangeStreamCaptureMode(mode)
        api.cuCtxPopCurrent()


def attribute(device: Device, name: str) -> int:
    api = driver()
    which = getattr(api.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return int(check(api.cuDeviceGetAttribute(which, check(api.cuDeviceGet(device.key)))))


def new_event() -> Any:
    """One that orders streams, and keeps no time."""
    return check(driver().cuEventCreate(int(driver().CUevent_flags.CU_EVENT_DISABLE_TIMING)))


def allocated(returned: tuple[Any, ...], size: int, device: Device) -> int:
    if returned[0] == driver().CUresult.CUDA_ERROR_OUT_OF_MEMORY:
        raise AllocationError(
            f"{format_bytes(size)} cannot be allocated on {device}; work on a part of the input at a time"
        )
    return int(check(returned))


class Memory:
    """Device memory that lives as long as this object."""

    def __init__(self, device: Device, size: int) -> None:
        with on(device) as api:
            self.address = allocated(api.cuMemAlloc(max(size, 1)), size, device)
        weakref.finalize(self, _free, device, self.address).atexit = False


def _free(device: Device, address: int) -> None:
    with on(device) as api:
        api.cuCtxSynchronize()  # A consumer's kernels may still be reading it.
        api.cuMemFree(address)


def download(device: Device, address: int, target: Array, stream: int) -> None:
    with on(device) as api:
        check(api.cuMemcpyDtoHAsync(target.ctypes.data, address, target.nbytes, stream))
        check(api.cuStreamSynchronize(stream))


def duplicate(device: Device, address: int, size: int) -> Memory:
    memory = Memory(device, size)
    with on(device) as api:
        check(api.cuMemcpyDtoDAsync(memory.address, address, size, DEFAULT_STREAM))
        check(api.cuStreamSynchronize(DEFAULT_STREAM))
    return memory


def wait_for(device: Device) -> None:
    """Wait for all work on a device, whichever stream the arrays of the call put it on."""
    with on(device) as api:
        check(api.cuCtxSynchronize())
