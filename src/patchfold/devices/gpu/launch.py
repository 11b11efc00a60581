"""What the GPU backends share: generating and keeping kernels, and running one with its transfers."""

import functools
import math
import statistics
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, Literal, NamedTuple

import numpy as np

from patchfold.codegen import runtime_args
from patchfold.codegen.gpu.builder import KernelBuilder
from patchfold.codegen.gpu.dialects import Dialect
from patchfold.codegen.gpu.job import Abilities, GpuJob
from patchfold.codegen.values import Kind
from patchfold.core import dtypes
from patchfold.core.dtypes import Array
from patchfold.core.errors import BackendError
from patchfold.core.protocols import Arguments, Launch
from patchfold.core.view import HOST, MAX_ALIGNMENT, ArraySignature
from patchfold.devices.gpu.staging import Transfer

# A loaded kernel and its source take about 50 kB.
_KERNELS_KEPT = 256
_BATCH_SECONDS, _MOST_LAUNCHES = 0.1, 200
# A graphics driver lowers the clocks during a transfer, and raises them only after some time under load.
_WARMING_SECONDS = 0.4


class Pointer(NamedTuple):
    buffer: Any  # the runtime's own handle; None where the offset is an address
    offset: int


class Binding(NamedTuple):
    """Where a call's array meets one of a kernel's buffers."""

    position: int  # among the call's arrays
    offset: int  # from its address to the buffer's element 0
    access: Literal["read", "table", "write", "update"] = (
        "read"  # A table is small, and may stay on the device.
    )
    transfer: Transfer | None = None  # if the array is on the host
    constant: Hashable = None  # names a table whose values never change


def bind(
    position: int, signature: ArraySignature, access: Any, offset: int = 0
) -> tuple[ArraySignature, Binding]:
    """And the array as the kernel finds it: one from the host may have other strides on the device."""
    shape, strides, dtype, device, misalignment, _ = signature
    if device == HOST:
        transfer = Transfer.of(shape, strides, dtype, access in ("write", "update"))
        staged = ArraySignature(
            shape, transfer.strides, dtypes.native(dtype), device, transfer.origin % MAX_ALIGNMENT
        )
        return staged, Binding(position, offset, access, transfer)
    steps = (stride for stride, count in zip(strides, shape, strict=True) if count > 1)
    if math.gcd(misalignment, *steps) % dtype.itemsize or not dtype.isnative:
        raise BackendError(
            f"a GPU cannot reach {dtype} elements that are byte-swapped or not aligned; pass a contiguous "
            "copy"
        )
    return signature, Binding(position, offset, access)


class Queue(ABC):
    """Ordered work on a device, for one call. What it allocates is released once that work is done."""

    @abstractmethod
    def allocate(self, size: int, content: Array | None) -> Pointer: ...

    def table(self, transfer: Transfer, address: int, constant: Hashable) -> Pointer:
        return self.allocate(transfer.size, transfer.outgoing(address))

    @abstractmethod
    def download(self, pointer: Pointer, target: Array) -> None:
        """Returns when the bytes have arrived."""

    @abstractmethod
    def launch(self, kernel: Any, job: GpuJob, pointers: Sequence[Pointer], numbers: Array) -> None:
        """``pointers`` are in the order of the buffers, and ``numbers`` are the run-time arguments."""

    @abstractmethod
    def seconds(self, launches: Callable[[], None]) -> float:
        """The device's own time for some launches."""


class Stopwatch:
    """For benchmarks: inside ``with``, every kernel is run again and timed, apart from its transfers."""

    def __init__(self, rounds: int) -> None:
        self.rounds, self.seconds = rounds, 0.0

    def __enter__(self) -> "Stopwatch":
        self._token = _stopwatch.set(self)
        return self

    def __exit__(self, *_: object) -> None:
        _stopwatch.reset(self._token)

    def add(self, queue: Queue, launch: Callable[[], None]) -> None:
        def several(count: int) -> None:
            for _ in range(count):
                launch()

        # Short kernels go back to back, so that the device never waits for Python, and one wait serves many.
        count = min(_MOST_LAUNCHES, math.ceil(_BATCH_SECONDS / max(queue.seconds(launch), 1e-6)))
        warm = time.perf_counter() + _WARMING_SECONDS
        while time.perf_counter() < warm:
            queue.seconds(functools.partial(several, count))
        timings = [queue.seconds(functools.partial(several, count)) for _ in range(self.rounds)]
        self.seconds += statistics.median(timings) / count


_stopwatch: ContextVar[Stopwatch | None] = ContextVar("stopwatch", default=None)


class Runtime(ABC):
    """One device of one API."""

    dialect: Dialect
    name: str
    abilities = Abilities()
    most_bytes = sys.maxsize  # in one buffer
    most_rounds: int | None = None  # of all the loops that one thread runs

    def launch(self, job: GpuJob, bindings: Sequence[Binding]) -> Launch:
        return GpuLaunch(self, job, bindings)

    def builder(self, job: GpuJob) -> KernelBuilder:
        return KernelBuilder(self.dialect, job.index_kind, job.block, job.least_blocks)

    def check(self, kinds: set[Kind]) -> None:  # noqa: B027 (an optional hook)
        """Refuse a kernel that computes with kinds the device lacks."""

    @abstractmethod
    def compile(self, source: str) -> Any: ...

    @abstractmethod
    def queue(self, stream: Any, arguments: Arguments) -> AbstractContextManager[Queue]: ...


def generate(b: KernelBuilder, template: Any) -> str:
    runtime_args.bind(template, b.runtime_arg).emit(b)
    return b.finish(template.buffers)


@functools.lru_cache(_KERNELS_KEPT)
def _kernel(runtime: Runtime, template: GpuJob) -> tuple[Any, str, GpuJob]:
    """The template comes back so that all sizes share it: thousands of copies would slow the collector."""
    b = runtime.builder(template)
    source = generate(b, template.schedule)
    runtime.check(b.kinds)
    return runtime.compile(source), source, template


class GpuLaunch(Launch):
    def __init__(self, runtime: Runtime, job: GpuJob, bindings: Sequence[Binding]) -> None:
        template, numbers = runtime_args.split(job.schedule)
        self.kernel, self.source, shared = _kernel(runtime, job._replace(schedule=template, threads=0))
        self.runtime, self.bindings, self.job = runtime, bindings, shared._replace(threads=job.threads)
        # No language has an argument of size 0.
        self.numbers = np.array(numbers or [0], np.int64).astype(f"i{job.index_kind.bits // 8}")

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        with self.runtime.queue(stream, arguments) as queue:
            pointers = [_pointer(queue, binding, addresses, arguments) for binding in self.bindings]
            launch = functools.partial(queue.launch, self.kernel, self.job, pointers, self.numbers)
            launch()
            if watch := _stopwatch.get():
                watch.add(queue, launch)
            for (position, offset, access, transfer, _), pointer in zip(self.bindings, pointers, strict=True):
                if transfer and access in ("write", "update"):
                    landed = transfer.landing(addresses[position] + offset)
                    queue.download(pointer._replace(offset=pointer.offset - transfer.origin), landed)
                    transfer.unpack(landed, addresses[position] + offset)

    def explain(self) -> str:
        schedule = runtime_args.bind(self.job.schedule, lambda position, _: int(self.numbers[position]))
        return f"device: {self.runtime.name}\n{runtime_args.describe(schedule)}\n\n{self.source}"


def _pointer(queue: Queue, binding: Binding, addresses: list[int], arguments: Arguments) -> Pointer:
    position, offset, access, transfer, constant = binding
    address = addresses[position] + offset
    if transfer is None:
        argument = arguments[position] if arguments else None
        return Pointer(argument and argument.view.buffer, address)
    if access == "table":
        buffer, start = queue.table(transfer, address, constant)
    else:
        buffer, start = queue.allocate(
            transfer.size, None if access == "write" else transfer.outgoing(address)
        )
    return Pointer(buffer, start + transfer.origin)
