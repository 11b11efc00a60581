"""Typed values whose Python operators emit code, and the builder that each target implements.

Python ints mix freely with values, so whatever a schedule fixes is folded while the code is generated.
``//`` and ``%`` are for operands that are not negative; `Builder.ceil_div` and `Builder.floor_divmod` take
any.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol, TypeAlias


class Kind(NamedTuple):
    family: str  # "bool", "int", "uint" or "float"
    bits: int


BOOL = Kind("bool", 1)
I32, I64 = Kind("int", 32), Kind("int", 64)
U8, U16, U32, U64 = (Kind("uint", bits) for bits in (8, 16, 32, 64))
F32, F64 = Kind("float", 32), Kind("float", 64)

COMPARISONS = ("<", "<=", ">", ">=", "==", "!=")

Index: TypeAlias = "Value | int"
Number: TypeAlias = "Value | float"
Condition: TypeAlias = "Value | bool"


def _operator(symbol: str, reflected: bool = False) -> Callable[["Value", Number], "Value"]:
    def apply(self: "Value", other: Number) -> "Value":
        left, right = (other, self) if reflected else (self, other)
        return self.builder.apply(symbol, left, right)

    return apply


class Value:
    """One number, or ``lanes`` of them, in generated code."""

    __slots__ = ("builder", "handle", "kind", "lanes")

    def __init__(self, builder: "Builder", handle: Any, kind: Kind, lanes: int = 1) -> None:
        self.builder, self.handle, self.kind, self.lanes = builder, handle, kind, lanes

    __add__, __radd__ = _operator("+"), _operator("+", True)
    __sub__, __rsub__ = _operator("-"), _operator("-", True)
    __mul__, __rmul__ = _operator("*"), _operator("*", True)
    __floordiv__, __rfloordiv__ = _operator("//"), _operator("//", True)
    __mod__, __rmod__ = _operator("%"), _operator("%", True)
    __and__, __rand__ = _operator("&"), _operator("&", True)
    __or__, __ror__ = _operator("|"), _operator("|", True)
    __truediv__, __xor__ = _operator("/"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = map(_operator, COMPARISONS[:4])
    equals, differs = _operator("=="), _operator("!=")

    def __neg__(self) -> "Value":
        return 0 - self

    def __bool__(self) -> bool:
        raise TypeError("a generated value is not known until the kernel runs; use Builder.when or select")

    def to(self, kind: Kind) -> "Value":
        """The same number as another kind: floats are rounded to nearest, or truncated to integers."""
        return self if kind == self.kind else self.builder.convert(self, kind)

    def bits_as(self, kind: Kind) -> "Value":
        return self if kind == self.kind else self.builder.reinterpret(self, kind)


class Variable(Protocol):
    def get(self) -> Value: ...

    def set(self, value: Number) -> None: ...


class Builder(ABC):
    index: Kind  # of sizes, positions and addresses
    widens_halves: bool  # whether `half_to_float` exists
    narrows_halves: bool  # whether `float_to_half` does, and rounds to nearest even

    @abstractmethod
    def constant(self, number: float, kind: Kind, lanes: int = 1) -> Value: ...

    @abstractmethod
    def operate(self, symbol: str, left: Value, right: Value) -> Value:
        """A binary operator on operands of one kind. Integers wrap; floats are never fused or reordered."""

    @abstractmethod
    def choose(self, condition: Value, yes: Value, no: Value) -> Value: ...

    @abstractmethod
    def convert(self, value: Value, kind: Kind) -> Value: ...

    @abstractmethod
    def reinterpret(self, value: Value, kind: Kind) -> Value: ...

    @abstractmethod
    def rint(self, value: Value) -> Value:
        """The nearest whole float, ties to even."""

    @abstractmethod
    def look_up(self, table: tuple[int, ...], at: Index) -> Value:
        """An entry of a table of 32-bit integers that is part of the kernel, as an index."""

    @abstractmethod
    def sqrt(self, value: Value) -> Value: ...

    @abstractmethod
    def popcount(self, word: Value) -> Value:
        """The number of its bits that are set."""

    @abstractmethod
    def fma(self, left: Value, right: Value, addend: Value) -> Value:
        """``left * right + addend``, rounded once where the processor can."""

    def fma_if(self, condition: Condition, left: Value, right: Value, addend: Value) -> Value:
        """Otherwise the addend as it is, even if the product is NaN."""
        return self.select(condition, self.fma(left, right, addend), addend)

    @abstractmethod
    def exp(self, value: Value) -> Value:
        """Of a float that is not positive, within a few units in the last place. It may flush subnormals."""

    def at_most(self, value: Value, limit: float) -> Value:
        """NaN stays."""
        return self.select(value > limit, limit, value)

    def larger(self, left: Value, right: Value) -> Value:
        """Of two floats; ``right`` if ``left`` is NaN."""
        return self.select(left > right, left, right)

    @abstractmethod
    def half_to_float(self, bits: Value) -> Value: ...

    @abstractmethod
    def float_to_half(self, value: Value) -> Value: ...

    @abstractmethod
    def variable(self, initial: Value) -> Variable: ...

    @abstractmethod
    def when(self, condition: Condition) -> AbstractContextManager[None]: ...

    @abstractmethod
    def counted(self, start: Value, stop: Value, step: Value) -> AbstractContextManager[Value]:
        """A loop over ``range(start, stop, step)``, for a positive step."""

    def spread(self, value: Value, lanes: int) -> Value:
        """One number in every lane. Targets without vectors have only one."""
        return value

    def value(self, number: Number, like: Value | None = None) -> Value:
        """``number`` as a value with the kind and lanes of ``like``, or else as an index."""
        if isinstance(number, Value):
            return number if like is None else self.spread(number, like.lanes)
        kind, lanes = (self.index, 1) if like is None else (like.kind, like.lanes)
        return self.constant(number, kind, lanes)

    def _matched(self, left: Number, right: Number) -> tuple[Value, Value]:
        values = [operand for operand in (left, right) if isinstance(operand, Value)]
        widest = max(values, key=lambda value: value.lanes, default=None)
        pair = self.value(left, widest), self.value(right, widest)
        assert pair[0].kind == pair[1].kind, f"{pair[0].kind} does not mix with {pair[1].kind}"
        return pair

    def apply(self, symbol: str, left: Number, right: Number) -> Value:
        for value, other, identities in ((left, right, _RIGHT_IDENTITY), (right, left, _LEFT_IDENTITY)):
            if not isinstance(value, Value) or value.kind.family == "float" or isinstance(other, Value):
                continue
            if identities.get(symbol) == other or (value.kind == BOOL and symbol == "&" and other):
                return value
        return self.operate(symbol, *self._matched(left, right))

    def select(self, condition: Condition, yes: Number, no: Number) -> Value:
        pair = self._matched(yes, no)
        if not isinstance(condition, Value):
            return pair[0] if condition else pair[1]
        lanes = max(condition.lanes, pair[0].lanes)
        return self.choose(
            self.spread(condition, lanes), self.spread(pair[0], lanes), self.spread(pair[1], lanes)
        )

    def divide_unless(self, skipped: Value, dividend: Value, divisor: Value) -> Value:
        """A quotient of floats, or 0."""
        return self.select(skipped, 0, dividend / divisor)

    def divide_moderate(self, skipped: Value, dividend: Value, divisor: Value) -> Value:
        """`divide_unless`, far from overflow and underflow. Only a dividend of 0 may be skipped."""
        return self.divide_unless(skipped, dividend, divisor)

    def minimum(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return min(left, right)
        return self.select(left < right, left, right)

    def maximum(self, left: Index, right: Index) -> Index:
        if isinstance(left, int) and isinstance(right, int):
            return max(left, right)
        return self.select(left > right, left, right)

    def within(self, index: Index, count: Index) -> Value:
        """``0 <= index < count`` as one unsigned comparison."""
        unsigned = self.index._replace(family="uint")
        return self.value(index).to(unsigned) < self.value(count).to(unsigned)

    def ceil_div(self, dividend: Index, divisor: Index) -> Index:
        """The quotient rounded up, or 0 for a dividend that is negative."""
        return (self.maximum(dividend, 0) + (divisor - 1)) // divisor

    def floor_divmod(self, dividend: Value, divisor: Index) -> tuple[Value, Value]:
        """Python's `divmod`, for a positive divisor."""
        if dividend.kind.family == "uint":
            return dividend // divisor, dividend % divisor
        sign = dividend >> (dividend.kind.bits - 1)
        quotient = ((dividend ^ sign) // divisor) ^ sign
        return quotient, dividend - quotient * divisor

    def loop(self, start: Index, stop: Index, step: Index = 1, *, unroll: int = 1) -> Iterator[Index]:
        """``range``, written out if it is known to make at most ``unroll`` rounds and a loop otherwise."""
        known = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        if known and len(rounds := range(start, stop, step)) <= unroll:  # type: ignore[arg-type]
            yield from rounds
            return
        with self.counted(self.value(start), self.value(stop), self.value(step)) as counter:
            yield counter

    def nest(self, counts: Sequence[Index]) -> Iterator[tuple[Index, ...]]:
        """One loop inside the other, the first outermost."""
        if not counts:
            yield ()
            return
        for index in self.loop(0, counts[0]):
            for rest in self.nest(counts[1:]):
                yield (index, *rest)


_LEFT_IDENTITY = {"+": 0, "*": 1, "|": 0}
_RIGHT_IDENTITY = {**_LEFT_IDENTITY, "-": 0, "//": 1, "<<": 0, ">>": 0}


def every(conditions: Iterable[Condition]) -> Condition:
    result: Condition = True
    for condition in conditions:
        result = result & condition
    return result


def total(terms: Iterable[Index]) -> Index:
    result: Index = 0
    for term in terms:
        result = result + term
    return result


def dot(indices: Iterable[Index], strides: Iterable[Index]) -> Index:
    """The offset of an element. Strides beyond the last index are ignored."""
    return total(index * stride for index, stride in zip(indices, strides, strict=False))


def unravel(number: Index, counts: Sequence[Index]) -> list[Index]:
    """In row-major order."""
    indices: list[Index] = []
    for count in reversed(counts[1:]):
        indices, number = [number % count, *indices], number // count
    return [number, *indices][: len(counts)]


def product(factors: Iterable[Index]) -> Index:
    result: Index = 1
    for factor in factors:
        result = result * factor
    return result


def floor_power_of_two(count: int) -> int:
    return 1 << (count.bit_length() - 1)


def ceil_power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()
