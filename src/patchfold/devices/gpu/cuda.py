"""The CUDA runtime: NVRTC's code, launched through the driver on the caller's stream and device."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from patchfold.codegen.gpu import dialects
from patchfold.codegen.gpu.job import GpuJob
from patchfold.core import cuda
from patchfold.core.cuda import check
from patchfold.core.dtypes import Array
from patchfold.core.errors import BackendError
from patchfold.core.protocols import Arguments, Launch, Status
from patchfold.core.view import HOST, TORCH_THREADS, Device
from patchfold.devices.gpu import cuda_memory, nvrtc
from patchfold.devices.gpu.cuda_launch import InPlaceLaunch
from patchfold.devices.gpu.launch import Binding, Pointer, Queue, Runtime
from patchfold.devices.gpu.staging import Transfer


def status() -> Status:
    """Available if any device is."""
    try:
        runtimes = _runtimes()
    except BackendError as error:
        return Status(False, str(error))
    details = [f"{each.name}: {each.obstacle}" if each.obstacle else each.name for each in runtimes]
    if all(each.obstacle for each in runtimes):
        return Status(False, "; ".join(details) or "the CUDA driver lists no GPU; check nvidia-smi")
    return Status(True, "; ".join([*details, f"NVRTC {nvrtc.version()}"]))


def reaches(device: Device) -> bool:
    try:
        return any(each.device == device and not each.obstacle for each in _runtimes())
    except BackendError:
        return False


def _runtimes() -> list["_Runtime"]:
    cuda.library()  # Whatever is missing is reported before the driver starts.
    nvrtc.version()
    return [_runtime(Device("cuda", ordinal)) for ordinal in range(check(cuda.driver().cuDeviceGetCount()))]


def runtime_for(device: Device) -> Runtime:
    """Host arrays go to the calling thread's device, or else to the first that works."""
    if device == HOST:
        return next(each for each in (_runtime(cuda.current_device()), *_runtimes()) if not each.obstacle)
    runtime = _runtime(device)
    if runtime.obstacle:
        raise BackendError(f"backend='cuda' is unavailable on {runtime.name}: {runtime.obstacle}")
    return runtime


class _Kernel:
    def __init__(self, device: Device, binary: bytes) -> None:
        with cuda.on(device) as api:
            module = check(api.cuModuleLoadData(binary))
            weakref.finalize(self, _unload, device, module).atexit = False
            self.function = check(api.cuModuleGetFunction(module, dialects.ENTRY.encode()))


def _unload(device: Device, module: Any) -> None:
    with contextlib.suppress(BackendError), cuda.on(device) as api:  # A forked child has no context.
        api.cuModuleUnload(module)


class _Runtime(Runtime):
    dialect = dialects.CUDA

    def __init__(self, device: Device) -> None:
        api, self.device = cuda.driver(), device
        handle = check(api.cuDeviceGet(device.key))
        major, minor = (cuda.attribute(device, f"COMPUTE_CAPABILITY_{part}") for part in ("MAJOR", "MINOR"))
        self.architecture = 10 * major + minor
        self.obstacle = nvrtc.obstacle(self.architecture, cuda.driver_version())
        # Kernels wait for their inputs from Hopper on, and a graph can capture such a launch from CUDA 12.3.
        self.launches_early = self.architecture >= 90 and cuda.driver_version() >= (12, 3)
        model = check(api.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
        self.name = f"{device} {model} (sm_{self.architecture})"

    @functools.cached_property
    def memory(self) -> cuda_memory.Memory:
        return cuda_memory.Memory(self.device)

    def launch(self, job: GpuJob, bindings: Sequence[Binding]) -> Launch:
        if any(each.transfer and each.access != "table" for each in bindings):
            return super().launch(job, bindings)
        return InPlaceLaunch(self, job, bindings)

    def compile(self, source: str) -> _Kernel:
        return _Kernel(self.device, nvrtc.binary(source, self.architecture))

    @contextlib.contextmanager
    def queue(self, stream: Any, arguments: Arguments) -> Iterator[Queue]:
        with cuda.on(self.device) as api:
            queue = _Queue(api, self, stream or 0)
            others = _other_streams(arguments, queue.stream)
            if others and queue.is_capturing():
                others = set()
            try:
                for other in others:
                    _order(api, other, queue.stream)
                yield queue
                for other in others:
                    _order(api, queue.stream, other)
            finally:
                queue.close()


_runtime = functools.cache(_Runtime)


def _other_streams(arguments: Arguments, own: int) -> set[int]:
    """Each library has a current stream of its own."""
    given = (each.view.stream for each in arguments if each)
    streams = {
        each or cuda.DEFAULT_STREAM for each in given if each is not None and each is not TORCH_THREADS
    }
    return streams - {own or cuda.DEFAULT_STREAM}


def _order(api: Any, first: int, second: int) -> None:
    """Later work on the second stream waits for what is on the first now. The host does not."""
    event = cuda.new_event()
    try:
        check(api.cuEventRecord(event, first))
        check(api.cuStreamWaitEvent(second, event, 0))
    finally:
        api.cuEventDestroy(event)


class _Queue(Queue):
    def __init__(self, api: Any, runtime: _Runtime, stream: int) -> None:
        self.api, self.runtime, self.stream = api, runtime, stream
        self.allocated: list[int] = []
        self.tables: list[cuda_memory.Table] = []
        self.kernels: list[_Kernel] = []

    def is_capturing(self) -> bool:
        return bool(self.stream and check(self.api.cuStreamIsCapturing(self.stream)))

    def allocate(self, size: int, content: Array | None) -> Pointer:
        address = self.runtime.memory.allocator.allocate(size, self.stream)
        self.allocated.append(address)
        if content is not None and size:
            check(self.api.cuMemcpyHtoDAsync(address, content.ctypes.data, size, self.stream))
        return Pointer(None, address)

    def table(self, transfer: Transfer, address: int, constant: Hashable) -> Pointer:
        self.tables.append(self.runtime.memory.table(transfer, address, constant))
        return Pointer(None, self.tables[-1].address)

    def close(self) -> None:
        for address in self.allocated:
            self.runtime.memory.allocator.free(address, self.stream)
        # Asked anew: a stream joins the capture of one that it waits for.
        cuda_memory.keep_for_kernels(self.stream, self.is_capturing(), self.kernels, self.tables)

    def download(self, pointer: Pointer, target: Array) -> None:
        cuda.download(self.runtime.device, pointer.offset, target, self.stream)

    def launch(self, kernel: Any, job: GpuJob, pointers: Sequence[Pointer], numbers: Array) -> None:
        self.kernels.append(kernel)
        # The arguments, followed by the table of their addresses that the driver asks for.
        addresses = [pointer.offset for pointer in pointers]
        block = (ctypes.c_uint64 * (2 * len(addresses) + 1))()
        start, table = ctypes.addressof(block), ctypes.addressof(block) + 8 * len(addresses)
        block[:] = [*addresses, *range(start, table, 8), numbers.ctypes.data]
        blocks = -(-job.threads // job.block)
        check(
            self.api.cuLaunchKernel(kernel.function, blocks, 1, 1, job.block, 1, 1, 0, self.stream, table, 0)
        )

    def seconds(self, launches: Callable[[], None]) -> float:
        api = self.api
        start, end = (check(api.cuEventCreate(0)) for _ in range(2))
        try:
            check(api.cuEventRecord(start, self.stream))
            launches()
            check(api.cuEventRecord(end, self.stream))
            check(api.cuEventSynchronize(end))
            return float(check(api.cuEventElapsedTime(start, end))) / 1000
        finally:
            api.cuEventDestroy(start)
            api.cuEventDestroy(end)
