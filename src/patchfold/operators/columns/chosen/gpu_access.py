"""A GPU kernel's arrays, and the kernel that fills the index of windows."""

from collections.abc import Sequence
from typing import NamedTuple

from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder, elements_of
from patchfold.codegen.values import Condition, Index, Value
from patchfold.operators.columns.chosen.listing import Access, Slabs
from patchfold.operators.columns.chosen.problem import Problem

BLOCK = 256
# The buffer of the index of windows. The others are named as in `Strides`, but for a word of C's.
INDEX = "slabs"


class GpuAccess(Access):
    b: KernelBuilder

    def __init__(self, b: KernelBuilder, buffers: Sequence[Buffer], problem: Problem) -> None:
        self.b, self.problem, self.buffers = (
            b,
            problem,
            {each.name.removesuffix("_array"): each for each in buffers},
        )

    def words(
        self, name: str, offset: Index, guard: Condition = True, otherwise: Sequence[Value] = ()
    ) -> list[Value]:
        return self.b.load(self.buffers[name], self._address(name, offset), 1, guard, otherwise)

    def read(self, name: str, offset: Index, guard: Condition = True) -> Value:
        return elements_of(self.words(name, offset, guard), self.buffers[name].itemsize, 1)[0]

    def write(
        self, name: str, offset: Index, words: Sequence[Value], guard: Condition, count: int = 1
    ) -> None:
        self.b.store(self.buffers[name], self._address(name, offset), words, guard, count=count)

    def word(self, number: Index) -> Value:
        return self.b.load(self.buffers[INDEX], Address(number))[0]

    def set_word(self, number: Index, word: Value) -> None:
        self.b.store(self.buffers[INDEX], Address(number), [word], True)

    def _address(self, name: str, offset: Index) -> Address:
        return Address(offset + getattr(self.problem.offsets, name))


class ListWindows(NamedTuple):
    problem: Problem
    slabs: Slabs
    buffers: tuple[Buffer, ...]

    def emit(self, b: KernelBuilder) -> None:
        with b.when(b.thread() < self.slabs.items(self.problem)):
            self.slabs.fill(GpuAccess(b, self.buffers, self.problem), self.problem, b.thread())
