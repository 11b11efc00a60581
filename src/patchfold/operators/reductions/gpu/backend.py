"""Choose a window reduction's schedule on a GPU, and make its launch."""

from collections.abc import Sequence

from patchfold import devices
from patchfold.codegen.gpu.builder import Buffer
from patchfold.codegen.gpu.job import NARROW, GpuJob
from patchfold.codegen.values import I32, I64, Kind
from patchfold.core.protocols import Launch
from patchfold.core.view import ArraySignature
from patchfold.devices.gpu.launch import bind
from patchfold.operators.reductions import tiles
from patchfold.operators.reductions.gpu import box_planning
from patchfold.operators.reductions.gpu.blocks import NARROWEST, THREADS
from patchfold.operators.reductions.gpu.boxes import Boxes
from patchfold.operators.reductions.gpu.whole import Direct, Tiled
from patchfold.operators.reductions.options import ReduceOptions
from patchfold.operators.reductions.problem import Problem, Reduction, lower
from patchfold.operators.reductions.windows import MOST_SORTED_TAPS

# Bytes of shared memory. With the larger, five blocks still share a multiprocessor of an H100.
_BUDGETS = (22 * 2**10, 44 * 2**10)
# A row of 512 bytes is four full lines.
_ROW_BYTES = 512
# Longer strips share more of their networks, until they take too many registers and too long to compile.
_STRIPS = ((49, 8), (81, 4), (MOST_SORTED_TAPS, 2))


class Plan:
    """Each of ``arrays`` is a position in the call, and an offset."""

    def __init__(
        self,
        options: ReduceOptions,
        locates: bool,
        signatures: Sequence[ArraySignature],
        arrays: Sequence[tuple[int, int]],
        whole: Reduction | None,
        backend: str,
    ) -> None:
        self.runtime = devices.load(backend).runtime_for(signatures[0].device)
        bound = [
            bind(position, each, access, offset)
            for each, (position, offset), access in zip(signatures, arrays, ("read", "write"), strict=True)
        ]
        self.bindings = [each for _, each in bound]
        self.problem = lower(options, locates, *(each for each, _ in bound)).as_part_of(whole)
        self.budgets = tuple(min(each, self.runtime.abilities.shared_bytes) for each in _BUDGETS)
        self.box = None
        if self.problem.reduction.is_separable and box_planning.swept_axes(self.problem):
            self.problem = box_planning.with_long_rows(self.problem)
            self.box = box_planning.plan(self.problem, self.budgets[-1])

    def is_wasteful(self) -> bool:
        return self.box is None or box_planning.is_wasteful(self.problem, self.box)

    def launch(self) -> Launch:
        launch: Launch = self.runtime.launch(self._job(), self.bindings)
        return launch

    def _machine(self) -> tiles.Machine:
        """The longest strips would spill keys of two words."""
        strips = _STRIPS[self.problem.reduction.source.itemsize > 4 :]
        return tiles.Machine(NARROWEST, 0, _ROW_BYTES, self.budgets, strips)

    def _job(self) -> GpuJob:
        problem, own = self.problem, self.problem.for_kernel(True)
        source, result = problem.reduction.source.itemsize, problem.reduction.result.itemsize
        buffers = Buffer("image", source), Buffer("result", result, True)
        schedule: Boxes | Tiled
        if self.box:
            schedule = Boxes(own, buffers, self.box)
        elif layout := tiles.plan(problem, self._machine()):
            schedule = Tiled(own, buffers, layout)
        else:
            index = _index(problem, problem.results, [1] * len(problem.inner))
            return GpuJob(Direct(own, buffers), problem.results, index, THREADS)
        threads = THREADS * tiles.tile_count(problem, schedule.layout.lengths)
        return GpuJob(schedule, threads, _index(problem, threads, schedule.layout.lengths), THREADS)


def _index(problem: Problem, threads: int, lengths: Sequence[int]) -> Kind:
    reduction, dimensions = problem.reduction, (*problem.outer, *problem.inner)
    largest = max(
        threads,
        sum(each.size * abs(each.source) for each in dimensions) // reduction.source.itemsize,
        sum(each.windows * abs(each.result) for each in dimensions) // reduction.result.itemsize,
        *(2 * (each.reach(each.windows) + each.size) for each in dimensions),
        *(each.reach(each.windows + length) for each, length in zip(problem.inner, lengths, strict=True)),
    )
    return I32 if largest < NARROW else I64
