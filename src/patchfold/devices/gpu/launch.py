"""What the GPU backends share: generating and keeping kernels, and running one with its transfers."""

import functools
import math
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from patchfold.codegen import runtime_args
from patchfold.codegen.gpu.builder import KernelBuilder
from patchfold.codegen.gpu.dialects import Dialect
from patchfold.codegen.gpu.job import GpuJob
from patchfold.codegen.values import Kind
from patchfold.core.dtypes import Array
from patchfold.core.errors import BackendError
from patchfold.devices.gpu import staging
from patchfold.operators.columns.gpu import planning
from patchfold.operators.columns.narrowing import without_idle_taper
from patchfold.operators.columns.problem import Problem, Views

# A loaded kernel and its source take about 50 kB.
_KERNELS_KEPT = 256
_BATCH_SECONDS, _MOST_LAUNCHES = 0.1, 200
# A graphics driver lowers the clocks during a transfer, and raises them only after some time under load.
_WARMING_SECONDS = 0.4


class Pointer(NamedTuple):
    buffer: Any  # the runtime's own handle; None where the offset is an address
    offset: int


class Queue(ABC):
    """Ordered work on a device, for one call. What it allocates is released once that work is done."""

    @abstractmethod
    def allocate(self, size: int, content: Array | None) -> Pointer: ...

    def table(self, content: Array, constant: bool = False) -> Pointer:
        """Contiguous host values that kernels only read. Nobody ever writes to ``constant`` ones."""
        return self.allocate(content.nbytes, content)

    @abstractmethod
    def download(self, pointer: Pointer, target: Array) -> None:
        """Returns when the bytes have arrived."""

    @abstractmethod
    def launch(self, kernel: Any, job: GpuJob, pointers: Sequence[Pointer | None], numbers: Array) -> None:
        """``pointers`` are in the order of `Views`, and ``numbers`` are the late ones."""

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
    abilities = planning.Abilities()

    def plan(self, problem: Problem) -> GpuJob:
        return planning.plan(problem, self.abilities)

    def builder(self, job: GpuJob) -> KernelBuilder:
        return KernelBuilder(self.dialect, job.index_kind, job.block, job.least_blocks)

    def check(self, kinds: set[Kind]) -> None:  # noqa: B027 (an optional hook)
        """Refuse a kernel that computes with kinds the device lacks."""

    @abstractmethod
    def compile(self, source: str) -> Any: ...

    @abstractmethod
    def queue(self, views: Views, source: str) -> AbstractContextManager[Queue]:
        """On the stream of the view named ``source``."""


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


def loaded(runtime: Runtime, job: GpuJob) -> tuple[Any, str, GpuJob, Array]:
    """The compiled kernel, its source, the job with its template, and the late numbers."""
    template, numbers = runtime_args.split(job.schedule)
    kernel, source, shared = _kernel(runtime, job._replace(schedule=template, threads=0))
    # No language has an argument of size 0.
    arguments = np.array(numbers or [0], np.int64).astype(f"i{job.index_kind.bits // 8}")
    return kernel, source, shared._replace(threads=job.threads), arguments


class Launch:
    def __init__(self, runtime: Runtime, problem: Problem) -> None:
        problem, transfers = staging.stage(without_idle_taper(problem))
        _check_aligned(problem)
        self.runtime, self.problem, job = runtime, problem, runtime.plan(problem)
        self.transfers = {transfer.name: transfer for transfer in transfers}
        self.result = staging.result_name(problem)
        self.source_name = "image" if self.result == "cols" else "cols"
        self.kernel, self.source, self.job, self.numbers = loaded(runtime, job)

    def __call__(self, views: Views) -> None:
        with self.runtime.queue(views, self.source_name) as queue:
            pointers = [self._pointer(queue, name, views) for name in Views._fields]
            queue.launch(self.kernel, self.job, pointers, self.numbers)
            watch = _stopwatch.get()
            if watch is not None:
                watch.add(
                    queue, functools.partial(queue.launch, self.kernel, self.job, pointers, self.numbers)
                )
            transfer, pointer = self.transfers.get(self.result), pointers[Views._fields.index(self.result)]
            if transfer is not None and pointer is not None:
                view = getattr(views, self.result)
                landed = transfer.landing(view)
                queue.download(pointer._replace(offset=pointer.offset - transfer.origin), landed)
                transfer.unpack(landed, view)

    def _pointer(self, queue: Queue, name: str, views: Views) -> Pointer | None:
        view, operand, transfer = getattr(views, name), getattr(self.problem, name), self.transfers.get(name)
        if operand is None:
            return None
        if transfer is None:
            return Pointer(view.buffer, view.address + operand.offset)
        if name in ("weights", "bias"):
            buffer, offset = queue.table(transfer.outgoing(view), constant=operand.taper)
        else:
            arithmetic = self.problem.arithmetic
            is_read = name != self.result or (arithmetic is not None and arithmetic.accumulate)
            buffer, offset = queue.allocate(transfer.size, transfer.outgoing(view) if is_read else None)
        return Pointer(buffer, offset + transfer.origin)

    def explain(self) -> str:
        schedule = runtime_args.bind(self.job.schedule, lambda position, _: int(self.numbers[position]))
        return f"device: {self.runtime.name}\n{runtime_args.describe(schedule)}\n\n{self.source}"


def _check_aligned(problem: Problem) -> None:
    for name, operand in zip(Views._fields, problem.operands(), strict=True):
        if operand is not None and (
            problem.alignment(name) < operand.dtype.itemsize or not operand.dtype.isnative
        ):
            raise BackendError(
                f"the {operand.dtype} elements of the {name} are byte-swapped or not aligned to their size, "
                "which a GPU cannot read in place; pass a contiguous copy"
            )
