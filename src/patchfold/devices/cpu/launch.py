"""Running a CPU schedule: generate it, compile it, and share its work among threads."""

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
from patchfold.codegen.cpu.target import PAGE, Target
from patchfold.codegen.values import I64
from patchfold.core.dtypes import Array
from patchfold.core.errors import BackendError
from patchfold.core.protocols import Arguments, Launch, Status
from patchfold.core.view import TORCH_THREADS
from patchfold.devices.cpu import controls, jit, openmp, threads

# Waking a worker takes about 0.1 ms, in which one core moves this much.
BYTES_PER_THREAD = 3 * 2**20
# PyTorch's threads are mostly awake already, so they pay from less.
BYTES_PER_MEMBER = 2**20
# The least that a thread takes at once: enough to keep its streams going.
_CHUNK_BYTES = 2**20
_CHAINED_CHUNK_BYTES = 8 * 2**20
# Between returns to Python, where Ctrl-C is seen: a few milliseconds.
_CALL_BYTES = 64 * 2**20
# A team's members wait for each other at every return, so each does several times as much before it.
_CALLS_PER_ROUND = 4
# A loaded kernel and its source take about 100 kB.
_KERNELS_KEPT = 256

# Tiles fit a core's caches, so more is rare.
_SCRATCH_KEPT = 4 * 2**20

_local = threading.local()


def status() -> Status:
    try:
        chosen = target.current()
    except BackendError as error:
        return Status(False, str(error))
    version = ".".join(map(str, llvm.llvm_version_info))
    return Status(True, f"{chosen.cpu}, {8 * chosen.vector_bytes}-bit vectors, LLVM {version}")


def generate(template: Any, chosen: Target, frame_type: type[Frame], arrays: int) -> str:
    b = VectorBuilder(chosen, arrays + Frame.FIXED)
    frame = frame_type(b)
    with controls.standard(b):
        runtime_args.bind(template, lambda position, _: b.load(frame.runtime_args + 8 * position, I64)).emit(
            b, frame
        )
    return b.finish()


@functools.lru_cache(_KERNELS_KEPT)
def _kernel(template: Any, chosen: Target, frame_type: Any, arrays: int) -> tuple[jit.Function, Any]:
    """With the template, so that launches can share one copy of it."""
    return jit.Function(
        generate(template, chosen, frame_type, arrays), chosen, arrays + Frame.FIXED
    ), template


def _scratch(size: int, workers: int = 1) -> tuple[Array, int]:
    """Scratch memory for this thread or for its team, and the address of its first whole page."""
    kept: tuple[Array, int] | None = getattr(_local, "scratch", None)
    if kept is None or kept[0].size < size + PAGE:
        memory = np.empty(size + PAGE, np.uint8)
        kept = memory, -(-memory.ctypes.data // PAGE) * PAGE
        if size <= workers * _SCRATCH_KEPT:
            _local.scratch = kept
    return kept


class CpuLaunch(Launch):
    """It moves ``traffic`` bytes. Each of ``arrays`` is a position in the call, and an offset."""

    def __init__(
        self,
        job: CpuJob,
        chosen: Target,
        traffic: int,
        arrays: Sequence[tuple[int, int]],
        frame_type: Any = Frame,
    ) -> None:
        template, numbers = runtime_args.split(job.schedule)
        self.kernel, template = _kernel(template, chosen, frame_type, len(arrays))
        # Keeping each size's own schedule, of some fifty objects, would set off full garbage collections.
        self.job, self.traffic, self.arrays = job._replace(schedule=template), traffic, arrays
        self._numbers = (ctypes.c_int64 * len(numbers))(*numbers)

    @property
    def schedule(self) -> Any:
        return runtime_args.bind(self.job.schedule, lambda at, _: runtime_args.RuntimeArg(self._numbers[at]))

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        pointers = [addresses[position] + offset for position, offset in self.arrays]
        items, counter = self.job.items, ctypes.c_int64()
        rest = ctypes.addressof(self._numbers), items, ctypes.addressof(counter)
        may_borrow = stream is TORCH_THREADS and self.traffic >= 2 * BYTES_PER_MEMBER
        if may_borrow and self._ran_on_team(pointers, counter):
            return
        if self.traffic < 2 * BYTES_PER_THREAD:  # One thread does it in one call.
            _memory, scratch = _scratch(self.job.scratch_bytes)
            self.kernel.call(*pointers, scratch, *rest, items, 1)
        else:
            self._run_shared(pointers, rest, counter)

    def _ran_on_team(self, pointers: list[int], counter: ctypes.c_int64) -> bool:
        if (team := openmp.team()) is None:
            return False
        items = self.job.items
        wanted = min(threads.count_within(team.cores()), self.traffic // BYTES_PER_MEMBER, items)
        workers = min(wanted, team.size())
        pool_has_more = workers < min(wanted, self.traffic // BYTES_PER_THREAD) and not team.is_bound
        if workers == 1 or pool_has_more:
            return False
        pitch, (least, most) = -(-self.job.scratch_bytes // PAGE) * PAGE, self._share_limits(workers)
        _memory, scratch = _scratch(workers * pitch, workers)
        numbers, step = ctypes.addressof(self._numbers), _CALLS_PER_ROUND * workers * most
        for counter.value in range(0, items, step):
            rest = numbers, min(counter.value + step, items), ctypes.addressof(counter)
            team.run(self.kernel, (*pointers, scratch, *rest), workers, pitch, least, most)
        return True

    def _run_shared(self, pointers: list[int], rest: tuple[int, ...], counter: ctypes.c_int64) -> None:
        items, workers = self.job.items, self._workers()

        def work() -> None:
            _memory, scratch = _scratch(self.job.scratch_bytes)
            while (left := items - counter.value) > 0:
                self.kernel.call(*pointers, scratch, *rest, *self._share(left, workers))

        def cancel() -> None:
            counter.value = items

        if workers == 1:
            work()
        else:
            threads.share(work, cancel, workers)

    def _workers(self) -> int:
        most = min(self.traffic // BYTES_PER_THREAD, self.job.items)
        return min(threads.get_num_threads(), most) if most > 1 else 1

    def _share_limits(self, workers: int) -> tuple[int, int]:
        """The fewest and the most items that a thread takes at once."""
        items, traffic = self.job.items, self.traffic
        least = items * (_CHAINED_CHUNK_BYTES if self.job.chained else _CHUNK_BYTES) // traffic
        return max(1, min(least, items // (4 * workers))), max(1, items * _CALL_BYTES // traffic)

    def _share(self, left: int, workers: int) -> tuple[int, int]:
        """How many of the items that are left a thread takes at once, and how often it does so in one call.

        Shares start large, because two threads that first touch one huge page each clear a copy of it. They
        shrink so that the threads finish together.
        """
        least, most = self._share_limits(workers)
        if workers == 1:
            return min(most, self.job.items), 1
        chunk = min(most, left // (2 * workers))
        return (chunk, 1) if chunk > least else (least, max(1, min(most, left) // least))

    def explain(self) -> str:
        return f"{runtime_args.describe(self.schedule)}\n\n{self.kernel.source}"
