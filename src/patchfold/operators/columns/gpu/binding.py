"""A problem as one kernel, with its operands bound to buffers. Those on the host are staged on the device."""

from typing import Any

from patchfold.core import dtypes
from patchfold.core.errors import BackendError
from patchfold.core.protocols import Launch
from patchfold.devices.gpu.launch import Binding, Runtime
from patchfold.devices.gpu.staging import Transfer
from patchfold.operators.columns.gpu import planning, rounds
from patchfold.operators.columns.narrowing import without_idle_taper
from patchfold.operators.columns.problem import Operand, Problem


def launch(runtime: Runtime, problem: Problem) -> Launch:
    problem = staged = without_idle_taper(problem)
    bindings = []
    for name, operand in problem.operands().items():
        transfer = transfer_of(problem, name) if operand.on_host else None
        if transfer:
            copy = Operand(dtypes.native(operand.dtype), transfer.origin, taper=operand.taper)
            staged = staged.moved(name, copy, transfer.strides)
        elif problem.alignment(name) < operand.dtype.itemsize or not operand.dtype.isnative:
            raise BackendError(
                f"the {operand.dtype} elements of the {name} are byte-swapped or not aligned to their size, "
                "which a GPU cannot read in place; pass a contiguous copy"
            )
        constant = operand if operand.taper else None
        position, access = problem.position(name), _access(problem, name)
        bindings.append(Binding(position, operand.offset, access, transfer, constant))
    job = planning.plan(staged, runtime.abilities)
    if runtime.most_rounds and job.index_kind.bits == 32:  # Wider positions are refused there.
        job = job._replace(loop_bodies=rounds.bodies_for(job.schedule, runtime.most_rounds))
    return runtime.launch(job, bindings)


def transfer_of(problem: Problem, name: str) -> Transfer:
    return Transfer.of(*problem.dimensions(name), getattr(problem, name).dtype, name == problem.result)


def _access(problem: Problem, name: str) -> Any:
    if name == problem.result:
        return "update" if problem.accumulates else "write"
    return "table" if name in ("weights", "bias") else "read"
