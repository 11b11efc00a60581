"""On the CPU, one thread owns a plane, and adds its windows' gradients in order.

That takes one step for each window however large it is, where gathering would take one for each tap.
"""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from patchfold.codegen import formats
from patchfold.codegen.cpu import memory, target
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import CpuJob, Frame
from patchfold.codegen.values import I32, I64, Index, Value, dot, unravel
from patchfold.core.protocols import Launch
from patchfold.devices.cpu.launch import CpuLaunch
from patchfold.operators.reductions.gradient.problem import Problem

# A core could move so many bytes in the time that one window takes.
_WINDOW_BYTES = 32


def launch(problem: Problem, arrays: Sequence[tuple[int, int]]) -> Launch:
    """Interleaved channels share their lines, so they go to the same thread."""
    dimensions = problem.dimensions
    outer = next(dim for dim, each in enumerate(dimensions) if each.window)
    spatial = [each for each in dimensions if each.window]
    is_flat = all(each.result == later.size * later.result for each, later in itertools.pairwise(spatial))
    job = CpuJob(Scatter(problem, outer, is_flat), math.prod(each.size for each in dimensions[:outer]))
    traffic = _WINDOW_BYTES * math.prod(each.windows for each in dimensions)
    return CpuLaunch(job, target.current(), traffic, arrays)


class Scatter(NamedTuple):
    problem: Problem
    outer: int  # So many axes are shared among the threads.
    is_flat: bool  # The elements of the result's planes are evenly spaced.

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        (y, sources, result), (dimensions, _, dtypes) = frame.arrays, self.problem
        inner = dimensions[self.outer :]
        for item in frame.claimed(b):
            plane = unravel(item, [each.size for each in dimensions[: self.outer]])
            for place in b.nest([each.size for each in inner]):
                address = result + dot([*plane, *place], (each.result for each in dimensions))
                b.store(address, b.constant(0, memory.bits_kind(dtypes[2])))
            for place in b.nest([each.windows for each in inner]):
                indices = [*plane, *place]
                source = memory.load(
                    b, sources + dot(indices, (each.sources for each in dimensions)), dtypes[1]
                )
                self._add(b, y, result, indices, source.bits_as(I32).to(I64))

    def _add(
        self, b: VectorBuilder, y: Value, result: Value, indices: Sequence[Index], source: Value
    ) -> None:
        dimensions, _, (given, _, dtype) = self.problem
        spatial = [each for each in dimensions if each.window]
        sizes, strides = [each.size for each in spatial], [each.result for each in spatial]
        with b.when(b.within(source, math.prod(sizes))):
            offset = source * strides[-1] if self.is_flat else dot(unravel(source, sizes), strides)
            address = (
                result + offset + dot(indices, (0 if each.window else each.result for each in dimensions))
            )
            term = memory.load(b, y + dot(indices, (each.y for each in dimensions)), given)
            total = formats.decode(b, memory.load(b, address, dtype), dtype) + formats.decode(b, term, given)
            memory.store(b, address, dtype, formats.encode_float(b, total, dtype))
