"""Choose a window reduction's schedule on the CPU, and make its launch."""

import math
from collections.abc import Sequence

from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.frame import CpuJob
from patchfold.core import dtypes
from patchfold.core.protocols import Launch
from patchfold.core.view import ArraySignature
from patchfold.devices.cpu.launch import CpuLaunch
from patchfold.operators.reductions import tiles
from patchfold.operators.reductions.cpu import arranging, box_planning, tiled
from patchfold.operators.reductions.cpu.boxes import Boxes
from patchfold.operators.reductions.cpu.elementwise import NARROWEST, Direct
from patchfold.operators.reductions.options import ReduceOptions
from patchfold.operators.reductions.problem import Problem, Reduction
from patchfold.operators.reductions.states import kinds_of

# The most scratch that a thread may take for a box. Only windows that span millions of elements need more.
_MOST_SCRATCH = 2**27
# Along all axes but the last, a box adds one tap after the other. So many in float32 are right to about 1e-5.
_LONGEST_CHAIN = 2**10


def _with_accumulators(problem: Problem) -> Problem:
    """For a box. GPUs have neither kind: some lack doubles, and a second sum would halve their tiles."""
    reduction, source = problem.reduction, problem.reduction.source
    if reduction.name in ("var", "std") and not reduction.runs:
        reduction = reduction._replace(sums_squares=dtypes.is_integer(source) and source.itemsize <= 2)
    elif reduction.name in ("sum", "mean") and not reduction.runs:
        is_long = any(each.kernel > _LONGEST_CHAIN for each in problem.inner[:-1])
        reduction = reduction._replace(in_doubles=is_long)
    return problem._replace(reduction=reduction)


class Plan:
    """Each of ``arrays`` is a position in the call, and an offset."""

    def __init__(
        self,
        options: ReduceOptions,
        locates: bool,
        signatures: Sequence[ArraySignature],
        arrays: Sequence[tuple[int, int]],
        whole: Reduction | None,
    ) -> None:
        self.problem = _with_accumulators(arranging.lower(options, locates, *signatures)).as_part_of(whole)
        self.arrays = arrays
        self.box = box_planning.plan(self.problem) if self.problem.reduction.is_separable else None

    def is_wasteful(self) -> bool:
        return self.box is not None and not box_planning.fits(self.problem, self.box)

    def launch(self) -> Launch:
        job = self._job()
        return CpuLaunch(job, target.current(), self._traffic(job), self.arrays)

    def _traffic(self, job: CpuJob) -> int:
        """Threads go by bytes: here, as many as a core could move in the time."""
        problem, reduction = self.problem, self.problem.reduction
        elements = int(math.prod(each.size for each in (*problem.outer, *problem.inner)))
        moved = elements * reduction.source.itemsize + problem.results * reduction.result.itemsize
        if isinstance(job.schedule, Boxes):
            return moved * (1 + any(each.by_blocks for each in job.schedule.layout.sweeps))
        # Three taps in vectors take about as long as moving an element. Bisection visits each tap often.
        visits = 32 if reduction.name in ("median", "rank") and not tiles.sorts(problem) else 1
        visits *= 32 if isinstance(job.schedule, Direct) else 1  # It has no vectors.
        visits *= 4 if reduction.name in ("var", "std") else 1  # Two passes, of two sums each.
        width = kinds_of(reduction, NARROWEST)[0].bits // 8
        return max(moved, problem.results * width * reduction.tap_count * visits // 3)

    def _job(self) -> CpuJob:
        problem, box, own = self.problem, self.box, self.problem.for_kernel(False)
        if box and box.size(problem) <= _MOST_SCRATCH:
            return CpuJob(Boxes(own, box), box.tile_count(problem), box.size(problem))
        if not box and (layout := tiles.plan(problem, tiled.machine())):
            return CpuJob(tiled.Tiled(own, layout), tiles.tile_count(problem, layout.lengths), layout.size)
        return CpuJob(Direct(own), problem.results)
