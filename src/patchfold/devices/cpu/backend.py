"""Running problems on the host: plan, generate, compile, and share the work among threads."""

import ctypes
import functools
import threading
from collections.abc import Sequence
from typing import Any

import llvmlite.binding as llvm
import numpy as np

from patchfold.codegen import runtime_args
from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import CpuJob, Frame
from patchfold.codegen.cpu.target import LINE, PAGE, Target
from patchfold.codegen.values import I64
from patchfold.core.dtypes import Array
from patchfold.core.errors import BackendError
from patchfold.core.protocols import Launch, Shortcut, Status
from patchfold.devices.cpu import controls, jit, threads
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.planning import choice
from patchfold.operators.columns.cpu.planning.tuning import Tuning
from patchfold.operators.columns.problem import Problem, Views

TUNING = Tuning()
# Waking a worker takes about 0.1 ms, in which one core moves this much.
BYTES_PER_THREAD = 3 * 2**20
# The least that a thread takes at once: enough to keep its streams going.
_CHUNK_BYTES = 2**20
_CHAINED_CHUNK_BYTES = 8 * 2**20
# Between returns to Python, where Ctrl-C is seen: a few milliseconds.
_CALL_BYTES = 64 * 2**20
# A loaded kernel and its source take about 100 kB.
_KERNELS_KEPT = 256

# Only "scatter" needs more: a whole plane.
_SCRATCH_KEPT = 2**20

_local = threading.local()


def status() -> Status:
    try:
        chosen = target.current()
    except BackendError as error:
        return Status(False, str(error))
    version = ".".join(map(str, llvm.llvm_version_info))
    return Status(True, f"{chosen.cpu}, {8 * chosen.vector_bytes}-bit vectors, LLVM {version}")


def prepare(problem: Problem) -> Launch:
    chosen = target.current()
    if problem.arithmetic is None:  # Copies are unaligned, and then every access of 64 bytes spans two lines.
        chosen = chosen._replace(vector_bytes=min(chosen.vector_bytes, LINE // 2))
    return _Launch([_part(part, job, chosen) for part, job in choice.plan(problem, chosen, TUNING)])


def _part(problem: Problem, job: CpuJob, chosen: Target) -> "Part":
    rereads = problem.arithmetic is not None and problem.arithmetic.accumulate
    offsets = [0 if operand is None else operand.offset for operand in problem.operands()]
    return Part(job, chosen, problem.image_bytes * (1 + rereads) + problem.cols_bytes, offsets)


def generate(template: Any, chosen: Target) -> str:
    b = VectorBuilder(chosen, 4 + Frame.FIXED)
    frame = ColumnsFrame(b)
    with controls.standard(b):
        runtime_args.bind(template, lambda position, _: b.load(frame.runtime_args + 8 * position, I64)).emit(
            b, frame
        )
    return b.finish()


@functools.lru_cache(_KERNELS_KEPT)
def _kernel(template: Any, chosen: Target) -> jit.Function:
    return jit.Function(generate(template, chosen), chosen, 4 + Frame.FIXED)


def _scratch(size: int) -> tuple[Array, int]:
    """Scratch memory for this thread, and the address of its first whole page."""
    kept: tuple[Array, int] | None = getattr(_local, "scratch", None)
    if kept is None or kept[0].size < size + PAGE:
        memory = np.empty(size + PAGE, np.uint8)
        kept = memory, -(-memory.ctypes.data // PAGE) * PAGE
        if size <= _SCRATCH_KEPT:
            _local.scratch = kept
    return kept


class Part:
    """One compiled job. It moves ``traffic`` bytes, and its arrays start at ``offsets`` from their views."""

    def __init__(
        self, job: CpuJob, chosen: Target, traffic: int, offsets: Sequence[int] = (0, 0, 0, 0)
    ) -> None:
        template, arguments = runtime_args.split(job.schedule)
        self.job, self.kernel, self.traffic, self.offsets = job, _kernel(template, chosen), traffic, offsets
        self.runtime_args = (ctypes.c_int64 * len(arguments))(*arguments)

    def _workers(self) -> int:
        most = min(self.traffic // BYTES_PER_THREAD, self.job.items)
        return min(threads.get_num_threads(), most) if most > 1 else 1

    def _share(self, left: int, workers: int) -> tuple[int, int]:
        """How many of the items that are left a thread takes at once, and how often it does so in one call.

        Shares start large, because two threads that first touch one huge page each clear a copy of it. They
        shrink so that the threads finish together.
        """
        items, traffic = self.job.items, self.traffic
        most = max(1, items * _CALL_BYTES // traffic)
        if workers == 1:
            return min(most, items), 1
        least = items * (_CHAINED_CHUNK_BYTES if self.job.chained else _CHUNK_BYTES) // traffic
        least = max(1, min(least, items // (4 * workers)))
        chunk = min(most, left // (2 * workers))
        return (chunk, 1) if chunk > least else (least, max(1, min(most, left) // least))

    def run(self, views: Views) -> None:
        items, workers = self.job.items, self._workers()
        pairs = zip(views, self.offsets, strict=True)
        addresses = [0 if view is None else view.address + offset for view, offset in pairs]
        counter = ctypes.c_int64()

        def work() -> None:
            _memory, scratch = _scratch(self.job.scratch_bytes)
            rest = scratch, ctypes.addressof(self.runtime_args), items, ctypes.addressof(counter)
            while (left := items - counter.value) > 0:
                self.kernel.call(*addresses, *rest, *self._share(left, workers))

        def cancel() -> None:
            counter.value = items

        if workers == 1:
            work()
        else:
            threads.share(work, cancel, workers)

    def shortcut(self) -> Shortcut | None:
        """For a job that one thread does in one call."""
        if self.traffic >= 2 * BYTES_PER_THREAD:
            return None
        (image_offset, cols_offset, *_), items = self.offsets, self.job.items
        numbers, address = ctypes.addressof(self.runtime_args), ctypes.addressof

        def run(image: int, cols: int, _stream: int) -> None:
            counter, (_memory, scratch) = ctypes.c_int64(), _scratch(self.job.scratch_bytes)
            self.kernel.call(
                image + image_offset,
                cols + cols_offset,
                0,
                0,
                scratch,
                numbers,
                items,
                address(counter),
                items,
                1,
            )

        return run


class _Launch:
    def __init__(self, parts: list[Part]) -> None:
        self.parts = parts

    def __call__(self, views: Views) -> None:
        for part in self.parts:
            part.run(views)

    def shortcut(self) -> Shortcut | None:
        return self.parts[0].shortcut() if len(self.parts) == 1 else None

    def explain(self) -> str:
        return "\n\n".join(
            f"{runtime_args.describe(part.job.schedule)}\n\n{part.kernel.source}" for part in self.parts
        )
