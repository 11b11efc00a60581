"""The CUDA runtime: NVRTC's code, launched through the driver on the caller's stream and device."""

import contextlib
import ctypes
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from patchfold.codegen.gpu import dialects
from patchfold.codegen.gpu.job import GpuJob
from patchfold.core import cuda
from patchfold.core.cuda import check
from patchfold.core.dtypes import Array
from patchfold.core.errors import BackendError
from patchfold.core.protocols import Shortcut, Status
from patchfold.core.view import HOST, Device, View
from patchfold.devices.gpu import cuda_memory, cuda_shortcut, nvrtc
from patchfold.devices.gpu.launch import Launch, Pointer, Queue, Runtime
from patchfold.operators.columns.problem import Problem, Views

# A CUDA graph refers to its kernels and tables for as long as it likes.
_captured: dict[int, Any] = {}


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


def prepare(problem: Problem) -> Launch:
    if problem.device == HOST:
        runtimes = _runtime(cuda.current_device()), *_runtimes()
        return Launch(next(each for each in runtimes if not each.obstacle), problem)
    return _DeviceLaunch(runtime_of(problem.device), problem)


def runtime_of(device: Device) -> Runtime:
    runtime = _runtime(device)
    if runtime.obstacle:
        raise BackendError(f"backend='cuda' is unavailable on {runtime.name}: {runtime.obstacle}")
    return runtime


class _DeviceLaunch(Launch):
    def shortcut(self) -> Shortcut:
        keep = functools.partial(_captured.setdefault, id(self.kernel), self.kernel)
        return cuda_shortcut.launcher(self, keep)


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
        model = check(api.cuDeviceGetName(256, handle)).split(b"\0")[0].decode()
        self.name = f"{device} {model} (sm_{self.architecture})"

    @functools.cached_property
    def memory(self) -> cuda_memory.Memory:
        return cuda_memory.Memory(self.device)

    def compile(self, source: str) -> _Kernel:
        return _Kernel(self.device, nvrtc.binary(source, self.architecture))

    @contextlib.contextmanager
    def queue(self, views: Views, source: str) -> Iterator[Queue]:
        with cuda.on(self.device) as api:
            queue = _Queue(api, self, getattr(views, source))
            others = _other_streams(views, queue.stream)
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


def _other_streams(views: Views, own: int) -> set[int]:
    """Each library has a current stream of its own."""
    streams = {view.stream or cuda.DEFAULT_STREAM for view in views if view and view.stream is not None}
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
    def __init__(self, api: Any, runtime: _Runtime, source: View) -> None:
        self.api, self.runtime, self.stream = api, runtime, source.stream or 0
        self.outlasts_call = source.device != HOST
        self.allocated: list[int] = []
        self.tables: list[cuda_memory.Table] = []
        self.kernels: list[_Kernel] = []

    def is_capturing(self) -> bool:
        return bool(self.stream and check(self.api.cuStreamIsCapturing(self.stream)))

    def allocate(self, size: int, content: Array | None) -> Pointer:
        if content is not None and self.outlasts_call:  # Beside arrays on the device, it is only read.
            return self.table(content)
        address = self.runtime.memory.allocator.allocate(size, self.stream)
        self.allocated.append(address)
        if content is not None and size:
            check(self.api.cuMemcpyHtoDAsync(address, content.ctypes.data, size, self.stream))
        return Pointer(None, address)

    def table(self, content: Array, constant: bool = False) -> Pointer:
        self.tables.append(self.runtime.memory.table(content, constant))
        return Pointer(None, self.tables[-1].address)

    def close(self) -> None:
        for address in self.allocated:
            self.runtime.memory.allocator.free(address, self.stream)
        if self.is_capturing():  # Asked anew: a stream joins the capture of one that it waits for.
            _captured.update((id(each), each) for each in (*self.kernels, *self.tables))
        else:
            for table in self.tables:
                table.mark_read(self.stream)

    def download(self, pointer: Pointer, target: Array) -> None:
        cuda.download(self.runtime.device, pointer.offset, target, self.stream)

    def launch(self, kernel: Any, job: GpuJob, pointers: Sequence[Pointer | None], numbers: Array) -> None:
        self.kernels.append(kernel)
        # The arguments, followed by the table of their addresses that the driver asks for.
        addresses = [pointer.offset for pointer in pointers if pointer is not None]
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
