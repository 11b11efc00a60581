"""A problem as launches on the CPU."""

from patchfold.codegen.cpu import target
from patchfold.core.protocols import InOrder, Launch
from patchfold.devices.cpu.launch import CpuLaunch
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.planning import choice
from patchfold.operators.columns.cpu.planning.tuning import Tuning
from patchfold.operators.columns.problem import OPERANDS, Problem

TUNING = Tuning.of(target.native().cpu)


def prepare(problem: Problem, backend: str) -> Launch:
    chosen = target.current()._replace(quick=not TUNING.is_large(problem))
    if not problem.folds:  # Copies are unaligned, and then every access of 64 bytes spans two lines.
        chosen = chosen._replace(vector_bytes=min(chosen.vector_bytes, target.LINE // 2))
    jobs = choice.plan(problem, chosen, TUNING)
    launches = [CpuLaunch(job, chosen, _traffic(part), _arrays(part), ColumnsFrame) for part, job in jobs]
    return InOrder.of(launches)


def _traffic(problem: Problem) -> int:
    return problem.image_bytes * (1 + problem.accumulates) + problem.cols_bytes


def _arrays(problem: Problem) -> list[tuple[int, int]]:
    """Every kernel has all four pointers, and never follows that of an absent operand."""
    present = problem.operands()
    return [
        (problem.position(name), present[name].offset) if name in present else (0, 0) for name in OPERANDS
    ]
