"""What happens to one element when a tile's value arrives. Both generators emit this code.

Tiles arrive in order, so a rule needs only the value so far, the tile's weight, and `before`: the weight of
the earlier tiles, summed, or for "nearest" their greatest. `before` is 0 at the first tile that counts.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from patchfold.codegen import formats
from patchfold.codegen.values import F64, Builder, Value
from patchfold.core import dtypes
from patchfold.core.dtypes import DType

REDUCTIONS = ("mean", "nearest", "max", "min")
# An int while a kernel is planned, and an index while it is emitted.
Number = TypeVar("Number")


class Rule(NamedTuple):
    reduce: str  # one of REDUCTIONS, or "copy", which has no weights
    # The weights are a product over the axes, and `before` is known in advance. Otherwise it is an array.
    separable: bool = False
    merges: bool = True  # writes the target
    tallies: bool = False  # adds the tile's weight to the array `before`


class Operand(NamedTuple, Generic[Number]):
    name: str
    pointer: int  # which of the kernel's arrays
    offset: Number
    dtype: DType
    strides: tuple[Number, ...]


class Element(NamedTuple, Generic[Number]):
    """A rule with its operands. Their offsets and strides are in bytes on the CPU, and elements on a GPU."""

    rule: Rule
    operands: tuple[Operand[Number], ...]

    @property
    def written(self) -> list[Operand[Number]]:
        names = {"target": self.rule.merges, "before": self.rule.tallies}
        return [operand for operand in self.operands if names.get(operand.name)]

    def emit(self, b: Builder, load: Callable[[Operand[Number]], Value]) -> dict[str, Value]:
        """The new bits of each written operand."""
        types = {operand.name: operand.dtype for operand in self.operands}
        bits = {operand.name: load(operand).to(formats.word_kind(operand.dtype)) for operand in self.operands}
        if self.rule.reduce == "copy":
            return {"target": _converted(b, bits["source"], types["source"], types["target"])}
        number = {name: formats.decode(b, bits[name], types[name]) for name in bits}
        weight, before = number["weight"], number["before"]
        if self.rule.separable:
            before = number["row_before"] + number["row_weight"] * before
            weight = number["row_weight"] * weight
        results = {}
        if self.rule.merges:
            value = _converted(b, bits["source"], types["source"], types["target"])
            results["target"] = self._merged(b, types["target"], bits["target"], value, weight, before)
        if self.rule.tallies:
            nearest = self.rule.reduce == "nearest"
            after = b.select(weight > before, weight, before) if nearest else before + weight
            results["before"] = formats.encode_float(b, after, types["before"])
        return results

    def _merged(
        self, b: Builder, dtype: DType, old: Value, new: Value, weight: Value, before: Value
    ) -> Value:
        if self.rule.reduce == "nearest":
            return b.select(weight > before, new, old)
        held, value = formats.decode(b, old, dtype), formats.decode(b, new, dtype)
        if self.rule.reduce == "mean":
            mean = formats.encode_float(b, _running_mean(b, held, value, weight, before), dtype)
            combined = b.select(before.equals(0) | old.equals(new), new, mean)
        else:
            wins = value > held if self.rule.reduce == "max" else value < held
            combined = b.select(before.equals(0) | wins | value.differs(value), new, old)  # NaN spreads.
        return b.select(weight > 0, combined, old)


def _running_mean(b: Builder, held: Value, value: Value, weight: Value, before: Value) -> Value:
    """It stays between the two, so rounding can neither overflow nor leave the range of the tiles."""
    inverse = b.value(1, weight) / (before + weight)
    mean = held * (before * inverse) + value * (weight * inverse)
    low, high = b.select(held < value, held, value), b.select(held > value, held, value)
    mean = b.select(low > mean, low, mean)
    return b.select(high < mean, high, mean)


def _converted(b: Builder, bits: Value, source: DType, target: DType) -> Value:
    """Floats are rounded and clamped. Integers must fit."""
    if dtypes.native(source) == dtypes.native(target):
        return bits
    number = formats.decode(b, bits, source)
    if dtypes.is_integer(source) and dtypes.is_integer(target):
        return formats.encode_integer(number, target)
    if dtypes.is_integer(source):
        number = number.to(formats.number_kind(target) if source.itemsize <= 2 else F64)
    return formats.encode_float(b, number, target)
