"""Plan `ClearGaps`: if n divides the stride and the dilation, windows reach only every n-th slice."""

import math

from patchfold.codegen.cpu.frame import CpuJob, Tiling
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.writer import BUFFER_BYTES
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.geometry import Axis
from patchfold.operators.columns.cpu.kernels.clear_gaps import ClearGaps
from patchfold.operators.columns.cpu.planning.tuning import Tuning, contiguous_bytes, ruled_out
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.problem import Problem
from patchfold.operators.columns.simplify import simplify

# Short slices cost more to write apart, unless that spares dividing two in three, of so many elements each.
_DIVIDED_STEP, _DIVIDED_SLICE = 3, 48


def split(problem: Problem, tuning: Tuning) -> tuple[list[tuple[Problem, CpuJob]], Problem]:
    """Jobs that clear the slices which nothing reaches, and the problem of the others."""
    arithmetic, jobs = FoldTypes.of(problem).arithmetic, []
    gapped = [dim for dim, span in enumerate(problem.spans) if _reached_slices(span.axis).step > 1]
    adds = problem.bias or arithmetic.accumulate or arithmetic.fill
    objections = {
        "stride and dilation have no common factor": not gapped,
        "bias, fill or accumulate must reach the gaps": adds,
    }
    if ruled_out("ClearGaps", objections):
        return [], problem
    for dim in sorted(gapped, key=lambda dim: -problem.spans[dim].image):
        if job := _clearing(problem, dim, tuning):
            jobs.append((problem, job))
            problem = _reached(problem, dim)
    return jobs, simplify(problem) if jobs else problem


def _reached_slices(axis: Axis) -> range:
    step = math.gcd(axis.stride * (axis.windows > 1), axis.dilation * (axis.kernel > 1)) or 1
    return range(-axis.before % step, axis.size, step)


def _clearing(problem: Problem, dim: int, tuning: Tuning) -> CpuJob | None:
    span, reached = problem.spans[dim], _reached_slices(problem.spans[dim].axis)
    itemsize = problem.image.dtype.itemsize
    spares_divisions = FoldTypes.of(problem).arithmetic.divides and reached.step >= _DIVIDED_STEP
    least = min(tuning.cleared_slice, _DIVIDED_SLICE * itemsize) if spares_divisions else tuning.cleared_slice
    others = list(zip(*problem.dimensions("image"), strict=True))
    del others[len(problem.planes) + dim]
    others.sort(key=lambda other: abs(other[1]))
    inner = [(count, count, stride) for count, stride in others if abs(stride) < span.image]
    dense = [itemsize, *contiguous_bytes(inner, itemsize)][len(inner) :] == [span.image]
    along = f"along the axis of {span.axis.size} elements"
    objections = {
        f"{along}, the windows reach fewer than two slices": len(reached) < 2,
        f"{along}, a slice is shorter than {least} bytes": span.image < least,
        f"{along}, a slice is not contiguous": not dense,
    }
    if ruled_out("ClearGaps", objections):
        return None
    outer, period, gaps = others[len(inner) :][::-1], reached.step * span.image, len(reached) + 1
    at_once = max(1, tuning.tile // period)
    schedule = ClearGaps(
        outer=tuple((RuntimeArg(count), RuntimeArg(stride)) for count, stride in outer),
        gaps=Tiling(RuntimeArg(gaps), RuntimeArg(at_once)),
        length=RuntimeArg(span.axis.size * span.image),
        first=RuntimeArg(reached.start * span.image),
        period=RuntimeArg(period),
        kept=RuntimeArg(span.image),
        streaming=span.image >= LINE and tuning.streams(problem, period - span.image),
    )
    return CpuJob(schedule, math.prod(count for count, _ in outer) * -(-gaps // at_once), BUFFER_BYTES)


def _reached(problem: Problem, dim: int) -> Problem:
    axis = problem.spans[dim].axis
    kept = _reached_slices(axis)
    problem = problem.part(dim, range(kept.start, axis.size), range(axis.windows), range(axis.kernel))
    span = problem.spans[dim]
    stride, dilation = (max(1, step // kept.step) for step in (axis.stride, axis.dilation))
    before, reach = span.axis.before // kept.step, (axis.reach - 1) // kept.step + 1
    thin = Axis(len(kept), axis.kernel, stride, dilation, before, reach - before - len(kept))
    span = span._replace(axis=thin, image=span.image * kept.step)
    image = problem.image._replace(fresh=False)  # Clearing has touched its pages.
    return problem._replace(spans=(*problem.spans[:dim], span, *problem.spans[dim + 1 :]), image=image)
