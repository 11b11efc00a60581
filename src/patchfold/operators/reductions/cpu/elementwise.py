"""One result at a time, straight from the image: for windows that span more than scratch can hold."""

from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Frame
from patchfold.codegen.values import Condition, Index, Value
from patchfold.operators.reductions import direct
from patchfold.operators.reductions.problem import Problem
from patchfold.operators.reductions.states import States

# The bits of the CPU's narrowest numbers.
NARROWEST = 8


def pad_bits(b: VectorBuilder, problem: Problem) -> Value:
    return b.constant(problem.reduction.pad_bits, memory.bits_kind(problem.reduction.source))


def load_or_pad(b: VectorBuilder, problem: Problem, address: Index, inside: Condition) -> Value:
    bits = b.variable(pad_bits(b, problem))
    with b.when(inside):
        bits.set(memory.load(b, address, problem.reduction.source))
    return bits.get()


class Direct(NamedTuple):
    problem: Problem

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        (source, result), problem = frame.arrays, self.problem
        for item in frame.claimed(b):
            offset, bits = direct.reduce_one(
                States(b, problem.reduction, NARROWEST),
                problem,
                item,
                lambda offset, inside: load_or_pad(b, problem, source + offset, inside),
            )
            memory.store(b, result + offset, problem.reduction.result, bits)
