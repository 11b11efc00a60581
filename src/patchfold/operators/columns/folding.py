"""Emit col2im's arithmetic, for the CPU and GPUs: the reduction of entries, and the epilogue."""

import math
import sys
from typing import NamedTuple

from patchfold.codegen import formats
from patchfold.codegen.values import I32, I64, U64, Builder, Value
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.operators.columns.arithmetic import Arithmetic
from patchfold.operators.columns.problem import Problem

_LOW_WORD = 2**32 - 1


class FoldTypes(NamedTuple):
    arithmetic: Arithmetic
    image: DType
    cols: DType
    weights: DType | None
    bias: DType | None
    moderate: bool  # Integers under a taper have sums that are far from overflow and underflow.
    masks: bool  # A weight may be 0 and its entry NaN or infinite; such an entry is left out.

    @staticmethod
    def of(problem: Problem) -> "FoldTypes":
        assert problem.arithmetic is not None
        weights, bias = (None if table is None else table.dtype for table in (problem.weights, problem.bias))
        taper, whole = bool(problem.weights and problem.weights.taper), dtypes.is_integer(problem.cols.dtype)
        flags = taper and whole, weights is not None and not (taper or whole)
        return FoldTypes(problem.arithmetic, problem.image.dtype, problem.cols.dtype, weights, bias, *flags)

    @property
    def needs_divisor(self) -> bool:
        """Max, min and a sum with a fill use it only to tell which elements no window touches."""
        return self.arithmetic.reduce != "sum" or bool(self.arithmetic.fill)

    @property
    def stays_in_range(self) -> bool:
        """A mean of narrow integers under a taper lies among them, and needs no clamping."""
        arithmetic = self.arithmetic
        plain = arithmetic.reduce == "mean" and not (arithmetic.accumulate or arithmetic.fill)
        narrow = self.image == self.cols and self.cols.itemsize < 4
        return self.moderate and plain and narrow and self.bias is None

    @property
    def two_words(self) -> bool:
        """Whether a sum could pass 64 bits where wrapping would show: it is then kept as high·2³² + low."""
        arithmetic = self.arithmetic
        shows = arithmetic.divides or (arithmetic.saturate and not arithmetic.selects)
        return dtypes.is_integer(arithmetic.accumulator) and self.cols.itemsize == 8 and shows


class Folder:
    """Emits the steps of a reduction: decode and weight an entry, combine it, and run the epilogue."""

    def __init__(self, b: Builder, types: FoldTypes) -> None:
        self.b, self.types, self.arithmetic = b, types, types.arithmetic
        self.kind = formats.number_kind(self.arithmetic.accumulator)
        self.kind = self.kind._replace(bits=8 * self.arithmetic.accumulator.itemsize)

    @property
    def identity(self) -> float:
        """What a total starts from. A sum is never -0, so adding +0 changes no bit of it."""
        if not self.arithmetic.selects:
            return 0
        exact = self.kind.family != "float"
        lowest, highest = (
            dtypes.integer_range(self.arithmetic.accumulator) if exact else (-math.inf, math.inf)
        )
        return lowest if self.arithmetic.reduce == "max" else highest

    def weight(self, bits: Value) -> Value:
        assert self.types.weights is not None
        return formats.decode(self.b, bits, self.types.weights).to(self.kind)

    def contribution(self, bits: Value, weight: Value | None) -> Value:
        if self.arithmetic.moves:
            return bits
        return self.weighted(formats.decode(self.b, bits, self.types.cols).to(self.kind), weight)

    def weighted(self, value: Value, weight: Value | None) -> Value:
        if weight is None:
            return value
        return self.b.select(weight.equals(0), 0, value * weight) if self.types.masks else value * weight

    def share(self, weight: Value | None) -> Value:
        """What one contribution adds to the divisor."""
        if weight is None:
            return self.b.constant(1, self.kind)
        if self.arithmetic.reduce == "sum":
            return self.b.select(weight.equals(0), weight, 1)
        return weight * weight if self.arithmetic.reduce == "wola" else weight

    def combine(self, total: Value, value: Value) -> Value:
        if not self.arithmetic.selects:
            return total + value
        better = value > total if self.arithmetic.reduce == "max" else value < total
        return self.b.select(
            better | value.differs(value) if self.kind.family == "float" else better, value, total
        )

    def finish(
        self,
        total: Value,
        divisor: Value | None,
        bias: Value | None,
        old: Value | None,
        high: Value | None = None,
    ) -> Value:
        """The epilogue: divide, add the bias and the old element (as bits), saturate, round once."""
        b, types = self.b, self.types
        if self.arithmetic.moves:  # A sum starts from +0, so it is never -0.
            negative_zero = total.equals(1 << (self.kind.bits - 1))
            return total if dtypes.is_integer(types.image) else b.select(negative_zero, 0, total)
        addends = [
            formats.decode(b, bits, dtype)
            for bits, dtype in ((bias, types.bias), (old, types.image))
            if bits is not None and dtype is not None
        ]
        if divisor is not None and self.arithmetic.fill:
            addends.insert(0, self._fill(divisor.equals(0)))
        if divisor is not None and not self.arithmetic.divides:
            total, divisor = b.select(divisor.equals(0), 0, total) + 0, None  # Adding quiets a NaN.
        if divisor is not None and self.arithmetic.halvings:
            return formats.encode_integer(self._halved(total, divisor), types.image)
        if self.arithmetic.quotient is not None:
            kind = formats.number_kind(self.arithmetic.quotient)
            total = total.to(kind)
            if divisor is not None:
                # Where the divisor is 0, so is the total.
                total, divisor = b.divide_moderate(total.equals(0), total, divisor.to(kind)), None
            if dtypes.is_integer(types.image):
                return formats.encode_integer(b.rint(total).to(I32), types.image)
        if total.kind.family != "float":
            return formats.encode_integer(self._finish_exactly(total, high, divisor, addends), types.image)
        if divisor is not None:
            divide = b.divide_moderate if types.moderate else b.divide_unless
            total = divide(divisor.equals(0), total, divisor)
        if types.stays_in_range:
            return formats.encode_integer(b.rint(total).to(I32), types.image)
        for addend in addends:
            total = total + addend.to(self.kind)
        if self.arithmetic.saturate and not dtypes.is_integer(types.image):
            largest = dtypes.largest_float(types.image)
            total = b.select(total > largest, largest, b.select(total < -largest, -largest, total))
        return formats.encode_float(b, total, types.image)

    def _fill(self, untouched: Value) -> Value:
        """An addend, which changes no bit of the elements that have a value."""
        b, image = self.b, self.types.image
        bits = int.from_bytes(self.arithmetic.fill, sys.byteorder)
        fill = formats.decode(b, b.constant(bits, formats.word_kind(image)), image)
        if self.kind.family == "float":
            return b.select(untouched, fill.to(self.kind), -0.0)
        return b.select(untouched, fill, 0)

    def _halved(self, total: Value, count: Value) -> Value:
        """The total is doubled up to the largest count, so that all lanes shift alike. Ties go to even."""
        shift = self.arithmetic.halvings
        for power in range(shift):
            total = self.b.select(count <= 2**power, total + total, total)
        return (total + ((1 << (shift - 1)) - 1) + ((total >> shift) & 1)) >> shift

    def _finish_exactly(
        self, low: Value, high: Value | None, divisor: Value | None, addends: list[Value]
    ) -> Value:
        b = self.b
        if divisor is not None:
            count = b.value(b.maximum(divisor.to(I64), 1))
            if high is not None:
                high, low = _carried(high, low)
                high, carry = b.floor_divmod(high, count)
                low = (carry << 32) + low
            low, remainder = b.floor_divmod(low.to(I64), count)
        if high is None and self.arithmetic.saturate:
            high, low = two_words(low)
        for addend in addends:
            if high is None:
                low = low.to(I64) + addend.to(I64)
            else:
                more_high, more_low = two_words(addend)
                high, low = high + more_high, low + more_low
        if divisor is not None:
            low = low + (remainder * 2 + (low & 1) > count).to(I64)  # to nearest, ties to even
        if high is None:
            return low
        return self._clamped(*_carried(high, low)) if self.arithmetic.saturate else (high << 32) + low

    def _clamped(self, high: Value, low: Value) -> Value:
        b, whole = self.b, (high << 32) + low
        if self.types.image.name == "uint64":
            return b.select(high < 0, 0, b.select(high > _LOW_WORD, 2**64 - 1, whole.to(U64)))
        lowest, highest = dtypes.integer_range(self.types.image)
        whole = b.select(high < -(2**31), lowest, b.select(high >= 2**31, highest, whole))
        return b.select(whole < lowest, lowest, b.select(whole > highest, highest, whole))


def two_words(value: Value) -> tuple[Value, Value]:
    """Signed words with high·2³² + low equal to ``value``."""
    value = value if value.kind == U64 else value.to(I64)
    return (value >> 32).to(I64), (value & _LOW_WORD).to(I64)


def _carried(high: Value, low: Value) -> tuple[Value, Value]:
    return high + (low >> 32), low & _LOW_WORD


class Tally:
    """One element's running total and divisor, for the schedules that gather."""

    def __init__(self, folder: Folder, lanes: int = 1) -> None:
        b, types = folder.b, folder.types
        self.folder = folder
        self.low = b.variable(b.constant(folder.identity, I64 if types.two_words else folder.kind, lanes))
        self.high = b.variable(b.constant(0, I64)) if types.two_words else None
        self.divisor = b.variable(b.constant(0, folder.kind)) if types.needs_divisor else None

    def add(self, value: Value, share: Value | None) -> None:
        if self.high is not None:
            high, value = two_words(value)
            self.high.set(self.high.get() + high)
        self.low.set(self.folder.combine(self.low.get(), value))
        if share is not None:
            self.count(share)

    def count(self, share: Value) -> None:
        if self.divisor is not None:
            self.divisor.set(self.divisor.get() + share)

    def absorb(self, cell: "Tally") -> None:
        """Add the sum of a padded cell that mirrors this element."""
        self.low.set(self.low.get() + cell.low.get())
        if self.high is not None and cell.high is not None:
            self.high.set(self.high.get() + cell.high.get())
        if cell.divisor is not None:
            self.count(cell.divisor.get())

    def finish(self, bias: Value | None, old: Value | None) -> Value:
        divisor, high = (None if part is None else part.get() for part in (self.divisor, self.high))
        return self.folder.finish(self.low.get(), divisor, bias, old, high)
