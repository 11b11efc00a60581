"""The OpenCL runtime, through pyopencl: its arrays on their queue, host arrays on the chosen device."""

import contextlib
import functools
import os
import struct
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from patchfold.codegen.gpu import dialects
from patchfold.codegen.gpu.job import Abilities, GpuJob
from patchfold.codegen.values import F64, Kind
from patchfold.core.dtypes import Array
from patchfold.core.errors import AllocationError, BackendError, DTypeError
from patchfold.core.protocols import Arguments, Launch, Status
from patchfold.core.view import HOST, Device
from patchfold.devices.gpu import selection
from patchfold.devices.gpu.launch import Binding, GpuLaunch, Pointer, Queue, Runtime

_CHOICE = "PATCHFOLD_OPENCL_DEVICE"
# Contexts whose kernels stay compiled; a program rarely has more than one for each device.
_CONTEXTS_KEPT = 16
# No kernel that uses shared memory has more threads in a block.
_BLOCK = 256


@functools.cache
def _first_process() -> int:
    return os.getpid()


def _api() -> Any:
    if os.getpid() != _first_process():  # The child would wait for ever on the driver's threads.
        raise BackendError("OpenCL does not survive fork; start worker processes with 'spawn'")
    try:
        import pyopencl
    except ImportError as error:
        raise BackendError(
            f"pyopencl cannot be imported ({error}); install patchfold with its [opencl] extra"
        ) from error
    return pyopencl


@functools.cache
def _devices() -> list[Any]:
    """GPUs first."""
    cl, found = _api(), []
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    if not found:
        raise BackendError(
            "no OpenCL device was found; install your GPU's OpenCL driver, or pocl-opencl-icd for the CPU"
        )
    return sorted(found, key=lambda device: not device.type & cl.device_type.GPU)


def _name(device: Any) -> str:
    return f"{device.name.strip()} ({device.platform.name.strip()})"


def _chosen_device() -> Any:
    return _devices()[selection.chosen(_CHOICE, [_name(device) for device in _devices()])]


def status() -> Status:
    try:
        return Status(True, selection.described(_CHOICE, [_name(device) for device in _devices()]))
    except BackendError as error:
        return Status(False, str(error))


@functools.cache
def _own_queue(device: Any) -> Any:
    cl = _api()
    return cl.CommandQueue(cl.Context([device]), properties=cl.command_queue_properties.PROFILING_ENABLE)


def host_queue() -> Any:
    """The queue on which host arrays are processed."""
    return _own_queue(_chosen_device())


def runtime_for(device: Device) -> Runtime:
    return _runtime(host_queue().context, host_queue()) if device == HOST else _runtime(device.key, None)


class _DeviceLaunch(GpuLaunch):
    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        for out in (arguments[each.position] for each in self.bindings if each.access == "update"):
            if out and out.view.buffer.flags & _api().mem_flags.WRITE_ONLY:
                raise BackendError(
                    "out is in a WRITE_ONLY buffer, which accumulate=True would have to read; use READ_WRITE"
                )
        super().__call__(addresses, stream, arguments)


@contextlib.contextmanager
def _reported() -> Iterator[None]:
    cl = _api()
    try:
        yield
    except cl.MemoryError as error:
        raise AllocationError(
            f"the OpenCL device is out of memory ({error}); work on a part of the input at a time"
        ) from error
    except cl.Error as error:
        raise BackendError(f"OpenCL failed: {error}") from error


def _shared_bytes(device: Any) -> int:
    """OpenCL's embedded profile promises only 1 kB; the full one, 32. A driver may keep a little."""
    most = min(device.max_work_group_size, device.max_work_item_sizes[0])
    size = min(int(device.local_mem_size), Abilities().shared_bytes)
    return size - 2**8 if most >= _BLOCK and size >= 2**15 else 0


class _Runtime(Runtime):
    dialect = dialects.OPENCL

    def __init__(self, context: Any, own_queue: Any) -> None:
        self.context, self.own_queue = context, own_queue
        self.name = "; ".join(map(_name, context.devices))
        rounds = _api().device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT
        self.abilities = Abilities(
            divides_exactly=all(device.single_fp_config & rounds for device in context.devices),
            shared_bytes=min(map(_shared_bytes, context.devices)),
        )
        if own_queue is not None:
            self.most_bytes = own_queue.device.max_mem_alloc_size

    def launch(self, job: GpuJob, bindings: Sequence[Binding]) -> Launch:
        return (_DeviceLaunch if self.own_queue is None else GpuLaunch)(self, job, bindings)

    def check(self, kinds: set[Kind]) -> None:
        if F64 in kinds and not all(device.double_fp_config for device in self.context.devices):
            raise DTypeError(
                f"this call computes in float64, which {self.name} lacks; use float32, or backend='cpu'"
            )

    def compile(self, source: str) -> Any:
        cl = _api()
        with _reported(), warnings.catch_warnings():
            warnings.simplefilter("ignore", cl.CompilerWarning)
            # pyopencl, or the driver under it, keeps the binaries on disk.
            program = cl.Program(self.context, source).build(
                ["-cl-fp32-correctly-rounded-divide-sqrt"] * self.abilities.divides_exactly
            )
            return cl.Kernel(program, dialects.ENTRY), threading.Lock()

    @contextlib.contextmanager
    def queue(self, stream: Any, arguments: Arguments) -> Iterator[Queue]:
        arrays = [each.view.owner for each in arguments if each and each.view.device != HOST]
        with _reported():
            yield _Queue(self.own_queue or stream, arrays)


_runtime = functools.lru_cache(_CONTEXTS_KEPT)(_Runtime)


class _Queue(Queue):
    def __init__(self, queue: Any, arrays: list[Any]) -> None:
        self.queue, self.arrays = queue, arrays
        self.events: list[Any] = []

    def allocate(self, size: int, content: Array | None) -> Pointer:
        cl = _api()
        if content is None or not size:
            return Pointer(cl.Buffer(self.queue.context, cl.mem_flags.READ_WRITE, max(size, 1)), 0)
        return Pointer(cl.Buffer(self.queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=content), 0)

    def download(self, pointer: Pointer, target: Array) -> None:
        _api().enqueue_copy(self.queue, target, pointer.buffer, src_offset=pointer.offset)

    def launch(self, kernel: Any, job: GpuJob, pointers: Sequence[Pointer], numbers: Array) -> None:
        cl, (function, lock) = _api(), kernel
        device = self.queue.device
        group = function.get_work_group_info(cl.kernel_work_group_info.WORK_GROUP_SIZE, device)
        block = min(job.block, group, device.max_work_item_sizes[0])
        arguments = [
            part for pointer in pointers for part in (pointer.buffer, struct.pack("q", pointer.offset))
        ]
        earlier = self._earlier()
        with lock:  # A kernel object holds its arguments.
            for position, argument in enumerate([*arguments, numbers]):
                function.set_arg(position, argument)
            threads = -(-job.threads // block) * block
            event = cl.enqueue_nd_range_kernel(self.queue, function, (threads,), (block,), wait_for=earlier)
        if any(array.queue != self.queue for array in self.arrays):
            self.queue.flush()
        for array in self.arrays:
            array.add_event(event)
        self.events.append(event)

    def _earlier(self) -> list[Any]:
        """The arrays' events. A queue may wait for another's only once that one has been flushed."""
        events = [event for array in self.arrays for event in array.events]
        for queue in {event.command_queue for event in events} - {None, self.queue}:
            queue.flush()
        return events

    def seconds(self, launches: Callable[[], None]) -> float:
        self.events.clear()
        launches()
        _api().wait_for_events(self.events)
        return float(sum(event.profile.end - event.profile.start for event in self.events)) / 1e9
