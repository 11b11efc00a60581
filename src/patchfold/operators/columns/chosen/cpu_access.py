"""A CPU kernel's arrays, and the kernel that fills the index of windows."""

from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Frame
from patchfold.codegen.values import U32, Index, Value
from patchfold.operators.columns.chosen.listing import Access, Slabs
from patchfold.operators.columns.chosen.problem import Problem, Strides


class CpuAccess(Access):
    """The kernel has a pointer for each of `Strides`, and then the index's."""

    b: VectorBuilder

    def __init__(self, b: VectorBuilder, frame: Frame, problem: Problem) -> None:
        self.b, self.problem, self.index = b, problem, frame.arrays[-1]
        self.starts = Strides(*(array + at for array, at in zip(frame.arrays, problem.offsets, strict=False)))

    def read(self, name: str, offset: Index, lanes: int = 1, step: Index = 0) -> Value:
        return memory.load(
            self.b, getattr(self.starts, name) + offset, getattr(self.problem.types, name), lanes, step
        )

    def write(self, name: str, offset: Index, bits: Value, step: Index = 0) -> None:
        memory.store(
            self.b, getattr(self.starts, name) + offset, getattr(self.problem.types, name), bits, step
        )

    def word(self, number: Index) -> Value:
        return self.b.load(self.index + number * 4, U32)

    def set_word(self, number: Index, word: Value) -> None:
        self.b.store(self.index + number * 4, word)


class ListWindows(NamedTuple):
    problem: Problem
    slabs: Slabs

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        access = CpuAccess(b, frame, self.problem)
        for item in frame.claimed(b):
            self.slabs.fill(access, self.problem, item)
