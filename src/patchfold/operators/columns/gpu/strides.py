"""Which strides and sizes are compile-time constants (static), and which are run-time arguments.

A constant offset costs no instruction, so a large problem compiles in its channels and padding.
"""

from typing import NamedTuple

from patchfold.codegen.axes import Window
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.operators.columns import loops
from patchfold.operators.columns.gpu.thread_mapping import Dimension
from patchfold.operators.columns.gpu.tuning import is_large
from patchfold.operators.columns.problem import Problem, Span

# Bytes. A longer stride hardly fits a load's constant offset, and suggests a part of an image, not a patch.
_LONGEST_STATIC = 2**20


class OperandStrides(NamedTuple):
    """The strides of one operand, each as a constant or a `RuntimeArg`."""

    problem: Problem
    name: str
    itemsize: int
    static: int  # the longest stride that is compiled in

    @staticmethod
    def of(problem: Problem, name: str) -> "OperandStrides":
        """What lies within one step along an axis does not depend on the image's size."""
        operand = getattr(problem, name)
        itemsize = 1 if operand is None else operand.dtype.itemsize
        steps = {
            "image": [span.image for span in problem.spans],
            "cols": [span.window for span in problem.spans],
            "weights": [_LONGEST_STATIC],
            "bias": [],
        }[name]
        static = min((abs(step) for step in steps if step), default=0) if operand and is_large(problem) else 0
        return OperandStrides(problem, name, itemsize, max(itemsize, min(static, _LONGEST_STATIC)))

    def step(self, stride: int) -> int:
        """In elements."""
        return stride // self.itemsize if abs(stride) <= self.static else RuntimeArg(stride // self.itemsize)

    def strides(self, which: list[Loop]) -> tuple[tuple[Loop, int], ...]:
        return tuple((loop, self.step(self._stride(loop))) for loop in which)

    def dimensions(self, which: list[Loop]) -> list[Dimension]:
        """Outermost first."""
        found = []
        for loop in which:
            count, stride = loops.count_of(self.problem, loop), self._stride(loop)
            if count > 1:
                found.append(Dimension(loop, count, stride, loop.role == "tap" or abs(stride) < self.static))
        return sorted(found, key=lambda each: -abs(each.stride))

    def _stride(self, loop: Loop) -> int:
        if self.name == "bias":
            return self.problem.planes[loop.dim].bias
        return (loops.image_stride if self.name == "image" else loops.cols_stride)(self.problem, loop)


def dimensions_of(problem: Problem) -> list[Dimension]:
    """The result's dimensions of more than one element, outermost first."""
    roles = ("element",) if problem.folds else ("tap", "window")
    result = OperandStrides.of(problem, problem.result)
    return result.dimensions(loops.loops_of(problem, "plane", *roles))


def window_of(problem: Problem, span: Span) -> Window:
    window = Window.of(span.axis, problem.pad_mode)
    return window._replace(before=span.axis.before) if is_large(problem) else window
