"""Merging on a GPU: one element to a thread."""

import math
from typing import NamedTuple

from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder, elements_of, words_of
from patchfold.codegen.gpu.job import NARROW, GpuJob
from patchfold.codegen.gpu.mapping import Divisor
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import I32, I64, Index, Value, total
from patchfold.composite.tiling.merging.rules import Element, Operand
from patchfold.core.errors import BackendError
from patchfold.core.protocols import Launch
from patchfold.core.view import byte_span
from patchfold.core.window import Shape
from patchfold.devices.gpu.launch import Binding, Runtime

_BLOCK = 256


class MergeElements(NamedTuple):
    element: Element[Index]
    buffers: tuple[Buffer, ...]
    threads: Index
    divisors: tuple[Divisor, ...]  # of all dimensions but the first, innermost first

    def emit(self, b: KernelBuilder) -> None:
        thread = b.thread()
        with b.when(thread < self.threads):
            rest, at = thread, list[Value]()
            for divisor in self.divisors:
                rest, index = divisor.divide(b, rest)
                at.insert(0, index)

            def place(operand: Operand[Index]) -> tuple[Buffer, Address]:
                steps = zip((rest, *at), operand.strides, strict=True)
                start = operand.offset + total(index * stride for index, stride in steps)
                return self.buffers[operand.pointer], Address(start)

            def load(operand: Operand[Index]) -> Value:
                return elements_of(b.load(*place(operand)), operand.dtype.itemsize, 1)[0]

            new = self.element.emit(b, load)
            for operand in self.element.written:
                b.store(*place(operand), words_of([new[operand.name]], operand.dtype.itemsize), True)


def prepare(runtime: Runtime, element: Element[int], shape: Shape) -> Launch:
    threads, written = math.prod(shape), {operand.pointer for operand in element.written}
    sizes = {operand.pointer: operand.dtype.itemsize for operand in element.operands}
    buffers = tuple(Buffer(f"array{at}", sizes[at], at in written) for at in sorted(sizes))
    index = I32 if max(threads, *(_reach(operand, shape) for operand in element.operands)) < NARROW else I64
    schedule = MergeElements(
        Element(element.rule, tuple(map(_in_elements, element.operands))),
        buffers,
        RuntimeArg(threads),
        tuple(Divisor.at_run_time(count, index.bits) for count in reversed(shape[1:])),
    )
    bindings = [Binding(at, 0, "update" if at in written else "read") for at in sorted(sizes)]
    return runtime.launch(GpuJob(schedule, threads, index, _BLOCK), bindings)


def _reach(operand: Operand[int], shape: Shape) -> int:
    low, end = byte_span(shape, operand.strides, operand.dtype.itemsize)
    return (operand.offset + end - low) // operand.dtype.itemsize


def _in_elements(operand: Operand[int]) -> Operand[Index]:
    name, pointer, offset, dtype, strides = operand
    if any(stride % dtype.itemsize for stride in strides):
        raise BackendError(
            f"a GPU cannot reach {dtype} elements that are not aligned; pass a contiguous copy"
        )
    steps = tuple(RuntimeArg(stride // dtype.itemsize) for stride in strides)
    return Operand(name, pointer, RuntimeArg(offset // dtype.itemsize), dtype, steps)
