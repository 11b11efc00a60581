"""Run a thread kernel on the CPU, one number at a time. It takes whatever the tiled kernels do not."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from patchfold.codegen import formats
from patchfold.codegen.affine import Affine
from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import CpuJob, Frame
from patchfold.codegen.values import Condition
from patchfold.core import dtypes
from patchfold.operators.weighted.kernels import schedules
from patchfold.operators.weighted.kernels.arrays import Array, Memory, Number, Store, Sum, zero_of
from patchfold.operators.weighted.kernels.choices import Choices
from patchfold.operators.weighted.problem import Problem, Total
from patchfold.operators.weighted.walks import Tile

# Independent sums of one item. They hide the latency of a multiply-add, and share out the item's divisions.
_SUMS = 8
_MACHINE = schedules.Machine(is_gpu=False)


class Elementwise(NamedTuple):
    kernel: Any

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        for item in frame.claimed(b):
            self.kernel.emit(_Memory(b, frame), b.value(item), 0)


def plan(problem: Problem) -> CpuJob:
    tiles = [Tile()] * len(problem.spans)
    if problem.kind == "correlation":
        tiles[-1] = Tile(taps=min(_SUMS, problem.spans[-1].kernel))
    channels = 1 if problem.kind == "correlation" else min(_SUMS, problem.channels)
    kernel = schedules.schedule(problem, Choices(tuple(tiles), channels), _MACHINE)
    grid: Any = kernel.grid
    return CpuJob(Elementwise(kernel), grid.sites * grid.parts)


def plan_total(total: Total) -> CpuJob:
    kernel: Any = schedules.totals(total, _MACHINE, 1)
    return CpuJob(Elementwise(kernel), int(kernel.results))


class _Memory(Memory):
    b: VectorBuilder

    def __init__(self, b: VectorBuilder, frame: Frame) -> None:
        self.b, self.frame = b, frame

    def load(self, array: Array, offset: Affine, guard: Condition = True) -> Number:
        b, part = self.b, dtypes.part_type(array.dtype)
        number = Sum(b, zero_of(b, array.dtype))
        with b.when(guard):
            start = self.frame.arrays[array.slot] + offset.value
            places = range(0, array.dtype.itemsize, part.itemsize)
            number.set(tuple(formats.decode(b, memory.load(b, start + at, part), part) for at in places))
        return number.get()

    def store(self, array: Array, stores: Sequence[Store]) -> None:
        b, part = self.b, dtypes.part_type(array.dtype)
        for offset, number, guard in stores:
            with b.when(guard):
                for at, value in enumerate(number):
                    address = self.frame.arrays[array.slot] + (offset + at * part.itemsize).value
                    memory.store(b, address, part, formats.encode_float(b, value, part))
