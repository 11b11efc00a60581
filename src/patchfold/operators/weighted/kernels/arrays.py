"""Emit the offsets, loads and stores of a thread's numbers, on a GPU or on a CPU."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from patchfold.codegen import formats
from patchfold.codegen.affine import Affine, Multiple
from patchfold.codegen.values import Builder, Condition, Value
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.operators.weighted.walks import Position

# A real number, or the two parts of a complex one.
Number: TypeAlias = tuple[Value, ...]


class Array(NamedTuple):
    """An operand, with strides in the units that its `Memory` counts in."""

    slot: int  # among the kernel's arrays
    dtype: DType
    batch: tuple[Multiple, ...] = ()
    group: Multiple = Multiple(0, 1)
    inner: Multiple = Multiple(0, 1)
    spatial: tuple[Multiple, ...] = ()
    phase: tuple[Multiple, ...] = ()
    # So many elements are accessed at once. They are aligned, and all exist if one does.
    vector: int = 1

    def plane(self, batch: Sequence[Affine], group: Affine) -> Affine:
        return sum((at * stride for at, stride in zip(batch, self.batch, strict=True)), group * self.group)

    def at(self, plane: Affine, positions: Sequence[Position]) -> Affine:
        for (at, phase), spatial, between_phases in zip(positions, self.spatial, self.phase, strict=True):
            plane = plane + at * spatial + phase * between_phases
        return plane


class Store(NamedTuple):
    offset: Affine
    number: Number
    guard: Condition


class Memory(ABC):
    b: Builder

    @abstractmethod
    def load(self, array: Array, offset: Affine, guard: Condition = True) -> Number:
        """As float32 or float64. If the guard fails, it is 0, and the offset may be out of range."""

    @abstractmethod
    def store(self, array: Array, stores: Sequence[Store]) -> None:
        """All elements of a vector must be among them, with one guard."""


def multiply_add(b: Builder, left: Number, right: Number, total: Number, valid: Condition = True) -> Number:
    """A term that is not valid adds nothing, not even NaN."""
    if len(left) == 1:
        return (b.fma_if(valid, left[0], right[0], total[0]),)
    (p, q), (r, s) = left, right
    return b.fma_if(valid, p, r, b.fma_if(valid, -q, s, total[0])), b.fma_if(
        valid, p, s, b.fma_if(valid, q, r, total[1])
    )


def scaled(number: Number, factor: "Value | float") -> Number:
    return number if isinstance(factor, float) and factor == 1 else tuple(part * factor for part in number)


class Sum:
    """A number that lives through the rounds of a loop."""

    def __init__(self, b: Builder, initial: Number) -> None:
        self.parts = [b.variable(part) for part in initial]

    def get(self) -> Number:
        return tuple(part.get() for part in self.parts)

    def set(self, number: Number) -> None:
        for part, value in zip(self.parts, number, strict=True):
            part.set(value)


def zero_of(b: Builder, dtype: DType) -> Number:
    return (b.constant(0, formats.number_kind(dtypes.part_type(dtype))),) * (1 + (dtype.kind == "c"))
