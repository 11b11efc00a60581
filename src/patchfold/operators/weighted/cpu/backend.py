"""A stage of a call as one kernel on the CPU."""

import math
from collections.abc import Callable

from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.frame import CpuJob
from patchfold.core.protocols import Launch
from patchfold.devices.cpu.launch import CpuLaunch
from patchfold.operators.weighted.cpu import general, planning
from patchfold.operators.weighted.problem import Argument, Problem, Signatures, Total

# Threads share work by the bytes that it moves. A core moves one in the time of so many multiply-adds in
# vectors; one at a time, each takes as long as so many bytes.
_TILED_PER_BYTE, _BYTES_PER_GENERAL = 3, 4


def prepare(lower: Callable[[Signatures], Problem], arrays: dict[str, Argument], backend: str) -> Launch:
    problem = lower({role: each.signature for role, each in arrays.items()})
    work = problem.weight_count * max(problem.channels, 1)
    if job := planning.plan(problem, target.current()):
        return _launch(job, arrays, work // _TILED_PER_BYTE)
    return _launch(general.plan(problem), arrays, work * _BYTES_PER_GENERAL)


def prepare_total(lower: Callable[[Signatures], Total], arrays: dict[str, Argument], backend: str) -> Launch:
    return _launch(
        general.plan_total(lower({role: each.signature for role, each in arrays.items()})), arrays, 0
    )


def _launch(job: CpuJob, arrays: dict[str, Argument], work: int) -> Launch:
    moved = sum(math.prod(each.signature.shape) * each.signature.dtype.itemsize for each in arrays.values())
    return CpuLaunch(
        job, target.current(), moved + work, [(each.position, each.offset) for each in arrays.values()]
    )
