"""A problem as launches on a GPU."""

from patchfold import devices
from patchfold.core.protocols import Launch
from patchfold.core.view import HOST
from patchfold.operators.columns.gpu import binding, splitting
from patchfold.operators.columns.problem import Problem


def prepare(problem: Problem, backend: str) -> Launch:
    runtime = devices.load(backend).runtime_for(problem.device)
    return (splitting.prepare if problem.device == HOST else binding.launch)(runtime, problem)
