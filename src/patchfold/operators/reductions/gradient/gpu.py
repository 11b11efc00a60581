"""On a GPU, a thread owns an element, and gathers from the windows that hold it. Nothing needs an atomic."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen import axes, formats
from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder, elements_of, words_of
from patchfold.codegen.gpu.job import NARROW, GpuJob
from patchfold.codegen.values import I32, I64, Index, Value, dot, unravel
from patchfold.operators.reductions.gradient.problem import Dimension, Problem

_BLOCK = 256


def job(problem: Problem) -> GpuJob:
    dimensions, itemsize = problem.dimensions, problem.dtypes[2].itemsize
    buffers = Buffer("y", itemsize), Buffer("sources", 4), Buffer("result", itemsize, True)
    threads = math.prod(each.size for each in dimensions)
    largest = max(
        threads,
        sum(each.windows * max(abs(each.y), abs(each.sources)) for each in dimensions),
        sum(each.size * abs(each.result) for each in dimensions),
        *(2 * (each.window.reach + each.size) for each in dimensions if each.window),
    )
    return GpuJob(Gather(problem, buffers), threads, I32 if largest < NARROW else I64, _BLOCK)


class Gather(NamedTuple):
    problem: Problem
    buffers: tuple[Buffer, Buffer, Buffer]

    def emit(self, b: KernelBuilder) -> None:
        dimensions, result = self.problem.dimensions, self.buffers[2]
        sizes = [each.size for each in dimensions]
        with b.when(b.thread() < math.prod(sizes)):
            indices = unravel(b.thread(), sizes)
            bits = formats.encode_float(b, self._total(b, indices), self.problem.dtypes[2])
            address = Address(dot(indices, (each.result for each in dimensions)))
            b.store(result, address, words_of([bits], result.itemsize), True)

    def _total(self, b: KernelBuilder, indices: Sequence[Index]) -> Value:
        (dimensions, pad_mode, (dtype, *_)), (y, sources, _) = self
        position: Index = 0
        for at, each in zip(indices, dimensions, strict=True):
            position = position * each.size + at if each.window else position
        total = b.variable(b.constant(0, formats.number_kind(dtype)))
        for window in _holding(b, indices, dimensions, pad_mode):
            (source,) = b.load(sources, Address(dot(window, (each.sources for each in dimensions))))
            with b.when(source.bits_as(I32).to(b.index).equals(position)):
                words = b.load(y, Address(dot(window, (each.y for each in dimensions))))
                total.set(total.get() + formats.decode(b, elements_of(words, y.itemsize, 1)[0], dtype))
        return total.get()


def _holding(
    b: KernelBuilder, element: Sequence[Index], dimensions: Sequence[Dimension], pad_mode: str
) -> Iterator[list[Index]]:
    """Loop over the windows that hold an element, once each."""
    if not dimensions:
        yield []
        return
    axis = dimensions[0].window
    for window in _along(b, element[0], axis, pad_mode) if axis else [element[0]]:
        for rest in _holding(b, element[1:], dimensions[1:], pad_mode):
            yield [window, *rest]


def _along(b: KernelBuilder, element: Index, axis: axes.Window, pad_mode: str) -> Iterator[Index]:
    """If padding repeats the element, a window counts only for the first of its taps that holds it."""
    if pad_mode == "constant":
        yield from (each.window for each in axis.lattice.contributions(b, element + axis.before))
        return
    for cell in axes.mirrors(b, element, axis, pad_mode):
        earlier = b.variable(b.value(-1))  # the nearest such cell that is a whole number of taps before
        for other in axes.mirrors(b, element, axis, pad_mode):
            is_before = (b.value(other) < cell) & b.value(other % axis.dilation).equals(cell % axis.dilation)
            earlier.set(b.select(is_before, other, earlier.get()))
        for each in axis.lattice.contributions(b, cell):
            with b.when(earlier.get() < each.window * axis.stride):
                yield each.window
