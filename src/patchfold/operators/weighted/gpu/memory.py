"""Run a thread kernel on a GPU: its buffers, and loads and stores that are merged into vectors."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from patchfold.codegen import formats
from patchfold.codegen.affine import Affine
from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder, elements_of, words_of
from patchfold.codegen.values import U32, Condition, Value
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.operators.weighted.kernels.arrays import Array, Memory, Number, Store


class OnGpu(NamedTuple):
    kernel: Any
    buffers: tuple[Buffer, ...]  # A complex number is two of their elements.

    def emit(self, b: KernelBuilder) -> None:
        self.kernel.emit(_Memory(b, self.buffers), b.block_number(), b.lane())


class _Memory(Memory):
    b: KernelBuilder

    def __init__(self, b: KernelBuilder, buffers: Sequence[Buffer]) -> None:
        self.b, self.buffers = b, buffers

    def load(self, array: Array, offset: Affine, guard: Condition = True) -> Number:
        if array.dtype.kind == "c":
            part = Array(array.slot, dtypes.part_type(array.dtype))
            return tuple(self.load(part, offset * 2 + at, guard)[0] for at in range(2))
        b, buffer, count = self.b, self.buffers[array.slot], array.vector
        within = offset.in_units(count)[1]
        words = b.load_constant(buffer, _address(offset - within), count, guard)
        return (formats.decode(b, elements_of(words, buffer.itemsize, count)[within], array.dtype),)

    def store(self, array: Array, stores: Sequence[Store]) -> None:
        if array.dtype.kind == "c":
            parts = [
                Store(each.offset * 2 + at, (each.number[at],), each.guard)
                for each in stores
                for at in range(2)
            ]
            self.store(Array(array.slot, dtypes.part_type(array.dtype)), parts)
            return
        vectors: dict[Any, dict[int, Store]] = {}
        for each in stores:
            start, within = each.offset.in_units(array.vector)
            vectors.setdefault((start, each.guard), {})[within] = each
        for elements in vectors.values():
            words = self._words([elements[at].number[0] for at in range(array.vector)], array.dtype)
            offset, _, guard = elements[0]
            self.b.store(self.buffers[array.slot], _address(offset), words, guard, count=array.vector)

    def _words(self, values: Sequence[Value], dtype: DType) -> list[Value]:
        b = self.b
        if dtype.name == "bfloat16" and "bfloat16_pair" in b.dialect.functions:
            pairs = zip(values[::2], values[1::2] or values, strict=True)
            return [b.call("bfloat16_pair", U32, *pair) for pair in pairs]
        return words_of([formats.encode_float(b, value, dtype) for value in values], dtype.itemsize)


def _address(offset: Affine) -> Address:
    moves = [] if offset.variable is None else [(offset.scale, offset.variable)]
    return Address(0, (*moves, (offset.constant, 1)))
