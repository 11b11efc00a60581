"""Merging on the host: vectors along the last dimension, and threads over the outer ones."""

import math
from typing import NamedTuple

from patchfold.codegen.cpu import memory, target
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import CpuJob, Frame, Tiling, locate
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import Index, Value, total
from patchfold.composite.tiling.merging.rules import Element, Operand
from patchfold.core.protocols import Launch
from patchfold.core.window import Shape
from patchfold.devices.cpu.launch import CpuLaunch

# What a core reads while it waits for one line from memory, with room to spare.
_PREFETCH_BYTES = 4096
# An item of work is found by a division for each dimension, which takes far less than moving this much.
_ITEM_BYTES = 32 * 2**10
# Longer steps come from an image's size, which must not choose a kernel.
_MOST_FIXED_STEP = 64


class MergeRows(NamedTuple):
    element: Element[Index]
    tilings: tuple[Tiling, ...]  # outermost first
    ahead: tuple[Index, ...]  # for each operand, how far beyond a vector to prefetch

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        for item in frame.claimed(b):
            *outer, row = locate(b, item, self.tilings)
            for rounds in b.nest([piece.size for piece in outer]):
                at = [piece.start + index for piece, index in zip(outer, rounds, strict=True)]
                starts = {
                    operand.name: frame.arrays[operand.pointer]
                    + operand.offset
                    + total(index * stride for index, stride in zip(at, operand.strides, strict=False))
                    for operand in self.element.operands
                }
                self._row(b, starts, row.size)

    def _row(self, b: VectorBuilder, starts: dict[str, Value], count: Index) -> None:
        element = self.element

        def address(operand: Operand[Index], start: Index) -> Value:
            return starts[operand.name] + start * operand.strides[-1]

        def load(operand: Operand[Index], start: Index, lanes: int) -> Value:
            return memory.load(b, address(operand, start), operand.dtype, lanes, operand.strides[-1])

        def peek(start: Index, lanes: int) -> dict[str, Value]:
            return {operand.name: load(operand, start, lanes) for operand in element.written}

        def merge(start: Index, lanes: int, old: dict[str, Value]) -> None:
            for operand, ahead in zip(element.operands, self.ahead, strict=True):
                if isinstance(ahead, Value):
                    b.prefetch(address(operand, start) + ahead)
            new = element.emit(
                b, lambda each: old[each.name] if each.name in old else load(each, start, lanes)
            )
            for operand in element.written:
                place, step = address(operand, start), operand.strides[-1]
                memory.store(b, place, operand.dtype, new[operand.name], step)

        widest = max(operand.dtype.itemsize for operand in element.operands)
        memory.cover(b, count, b.lanes_of(max(4, widest)), merge, peek)


def prepare(element: Element[int], shape: Shape, serial: int) -> Launch:
    """The last ``serial`` dimensions run in order on one thread."""
    shared = len(shape) - serial
    row_bytes = math.prod(shape[shared:]) * max(each.dtype.itemsize for each in element.operands)
    rows = min(shape[shared - 1], -(-_ITEM_BYTES // row_bytes))
    tilings = (
        *(Tiling(RuntimeArg(count), 1) for count in shape[: shared - 1]),
        Tiling(RuntimeArg(shape[shared - 1]), RuntimeArg(rows)),
        *(Tiling(RuntimeArg(count)) for count in shape[shared:]),
    )
    # Rows are too short for the hardware to follow, so the large operands are fetched some rows ahead.
    rows_ahead = -(-_PREFETCH_BYTES // row_bytes) if row_bytes < _ITEM_BYTES else 0
    small = ("weight", "before", "row_weight", "row_before") * element.rule.separable
    ahead = tuple(
        0 if each.name in small else RuntimeArg(rows_ahead * each.strides[shared - 1])
        for each in element.operands
    )
    operands = tuple(map(_with_runtime_args, element.operands))
    schedule = MergeRows(Element(element.rule, operands), tilings, ahead)
    items = math.prod(shape[: shared - 1]) * -(-shape[shared - 1] // rows)
    traffic = 3 * row_bytes * math.prod(shape[:shared])
    arrays = [(at, 0) for at in range(element.operands[-1].pointer + 1)]
    return CpuLaunch(CpuJob(schedule, items), target.current(), traffic, arrays)


def _with_runtime_args(operand: Operand[int]) -> Operand[Index]:
    *outer, step = operand.strides
    inner = step if abs(step) <= _MOST_FIXED_STEP else RuntimeArg(step)
    name, pointer, offset, dtype, _ = operand
    return Operand(name, pointer, RuntimeArg(offset), dtype, (*map(RuntimeArg, outer), inner))
