"""Running a CPU schedule: generate it, compile it, and share its work among threads."""

import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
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
from patchfold.devices.cpu.sharing import Shares, Split

# Waking a worker takes about 0.1 ms, in which one core moves this much.
BYTES_PER_THREAD = 3 * 2**20
# PyTorch's threads are mostly awake already, so they pay from less.
BYTES_PER_MEMBER = 2**20
# The least that a thread takes at once: enough to keep its streams going.
_CHUNK_BYTES = 2**20
_CHAINED_CHUNK_BYTES = 8 * 2**20
# What each thread does between returns to Python, where Ctrl-C is seen and the threads wait for each other.
_ROUND_BYTES = 256 * 2**20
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
        self._splits_kept: dict[int, list[Split]] = {}

    @property
    def schedule(self) -> Any:
        return runtime_args.bind(self.job.schedule, lambda at, _: runtime_args.RuntimeArg(self._numbers[at]))

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        pointers = [addresses[position] + offset for position, offset in self.arrays]
        may_borrow = stream is TORCH_THREADS and self.traffic >= 2 * BYTES_PER_MEMBER
        if may_borrow and self._ran_on_team(pointers):
            return
        if self.traffic < 2 * BYTES_PER_THREAD:
            self._run_alone(pointers, 0, self.job.items)
        elif (workers := min(threads.get_num_threads(), self._most_workers(BYTES_PER_THREAD))) > 1:
            for split in self._splits(workers):
                threads.share(functools.partial(self._take_part, self._shares(pointers, split)), workers)
        else:
            for items in self._rounds(1):
                self._run_alone(pointers, items.start, items.stop)

    def _run_alone(self, pointers: list[int], start: int, stop: int) -> None:
        (_memory, scratch), counter = _scratch(self.job.scratch_bytes), ctypes.c_int64(start)
        numbers = ctypes.addressof(self._numbers)
        self.kernel.call(*pointers, scratch, numbers, stop, ctypes.addressof(counter), stop - start)

    def _take_part(self, shares: Shares, number: int) -> None:
        _memory, scratch = _scratch(self.job.scratch_bytes)
        shares.run(scratch, number)

    def _ran_on_team(self, pointers: list[int]) -> bool:
        if (team := openmp.team()) is None:
            return False
        wanted = min(threads.count_within(team.cores()), self._most_workers(BYTES_PER_MEMBER))
        workers = min(wanted, team.size())
        pool_has_more = workers < min(wanted, self.traffic // BYTES_PER_THREAD) and not team.is_bound
        if workers <= 1 or pool_has_more:
            return False
        pitch = -(-self.job.scratch_bytes // PAGE) * PAGE
        _memory, scratch = _scratch(workers * pitch, workers)
        for split in self._splits(workers):
            team.run(self._shares(pointers, split), scratch, pitch)
        return True

    def _most_workers(self, bytes_each: int) -> int:
        return min(self.traffic // bytes_each, self.job.items)

    def _rounds(self, workers: int) -> Iterator[range]:
        items = self.job.items
        step = workers * max(1, items * _ROUND_BYTES // self.traffic)
        return (range(start, min(start + step, items)) for start in range(0, items, step))

    def _splits(self, workers: int) -> list[Split]:
        """Of each round. They are kept, since after a large call all Python runs from cold caches."""
        if workers not in self._splits_kept:
            chunk = _CHAINED_CHUNK_BYTES if self.job.chained else _CHUNK_BYTES
            least = max(1, min(self.job.items * chunk // self.traffic, self.job.items // (4 * workers)))
            self._splits_kept[workers] = [Split.of(items, workers, least) for items in self._rounds(workers)]
        return self._splits_kept[workers]

    def _shares(self, pointers: list[int], split: Split) -> Shares:
        return Shares(self.kernel, (ctypes.addressof(self._numbers), *pointers), split)

    def explain(self) -> str:
        return f"{runtime_args.describe(self.schedule)}\n\n{self.kernel.source}"
