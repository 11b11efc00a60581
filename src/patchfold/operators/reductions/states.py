"""Emit what a kernel keeps of each tap, and how a result follows from it.

A selection works on *keys*: integers in the order of the elements. So 16-bit floats need no conversion, and
-0 sorts below +0 on every backend. NaN gets the key that wins, and an absent tap the one that loses; both
decode as NaN. A *state* is a key or a number, then a count of present taps if some may be absent, then an
index if the kernel locates, or a square if it sums those.
"""

import math
from typing import TypeAlias

from patchfold.codegen import formats
from patchfold.codegen.values import F32, F64, I32, I64, Builder, Condition, Index, Kind, Value
from patchfold.core import dtypes
from patchfold.operators.reductions.options import SELECTIONS, tap_scale
from patchfold.operators.reductions.problem import Reduction

State: TypeAlias = tuple[Value, ...]

INFINITIES = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0x7F80 << 16, "float64": 0x7FF << 52}


def kinds_of(reduction: Reduction, narrowest: int) -> tuple[Kind, ...]:
    """Of a state. A target has no numbers of fewer than ``narrowest`` bits."""
    source, bits = reduction.source, reduction.tap_bits
    if reduction.name in SELECTIONS:
        first = Kind(
            "uint" if source.kind in "bu" else "int", max(bits, 32 if reduction.locates else narrowest)
        )
    elif not dtypes.is_integer(source):
        first = F64 if bits == 64 or reduction.in_doubles else F32
    elif reduction.sums_squares:
        first = I32 if 4**bits * reduction.tap_count < 2**31 else I64
    elif reduction.name in ("var", "std") or (
        reduction.name == "mean" and 2**bits * reduction.tap_count > 2**62
    ):
        first = F64
    else:
        first = I32 if 2**bits * reduction.tap_count < 2**31 else I64
    counts = reduction.has_gaps and (reduction.name not in ("min", "max") or reduction.locates)
    return (
        first,
        *[first] * (counts + reduction.sums_squares),
        *[Kind("int", first.bits)] * reduction.locates,
    )


class States:
    def __init__(self, b: Builder, reduction: Reduction, narrowest: int) -> None:
        self.b, self.reduction, self.kinds = b, reduction, kinds_of(reduction, narrowest)
        self.kind, self.bits = self.kinds[0], 8 * reduction.source.itemsize
        self.is_float = not dtypes.is_integer(reduction.source)
        self.counts = len(self.kinds) - reduction.locates - reduction.sums_squares > 1
        self.scale = tap_scale(reduction.name, reduction.tap_count, reduction.source)
        self.lowest = -1 << (self.bits - 1) if self.kind.family == "int" else 0
        self.highest = self.lowest + (1 << self.bits) - 1
        self.nan = self.lowest if reduction.name == "min" else self.highest

    def of_tap(self, bits: Value, inside: Condition = True, index: Index = 0) -> State:
        """``bits`` are the pad value's if the tap is not ``inside``."""
        b, reduction = self.b, self.reduction
        value, is_nan = self._key(bits) if reduction.name in SELECTIONS else self._number(bits)
        absent: Condition = is_nan if reduction.skips_nan else False
        if reduction.pad_mode == "ignore" and isinstance(inside, Value):
            outside = b.spread(inside, value.lanes) ^ 1
            absent = outside if absent is False else absent | outside
        if reduction.name in SELECTIONS and not reduction.skips_nan:
            value = b.select(is_nan, self.nan, value)
        state = [b.select(absent, self._loser(), value)]
        if self.counts:
            state.append(b.select(absent, 0, b.value(1, value)))
        if reduction.locates:
            own = b.spread(b.value(index).to(self.kinds[-1]), value.lanes)
            state.append(b.select(absent, -1, b.select(inside, own, -1)))
        if reduction.sums_squares:
            state.append(state[0] * state[0])
        return tuple(state)

    def _loser(self) -> int:
        losers = {"min": self.highest, "max": self.lowest}
        return losers.get(self.reduction.name, self.highest - self.is_float) * (
            self.reduction.name in SELECTIONS
        )

    def _key(self, bits: Value) -> tuple[Value, Condition]:
        key, unused = bits.to(self.kind), self.kind.bits - self.bits
        if self.reduction.source.kind == "b":
            return key.differs(0).to(self.kind), False
        key = (key << unused) >> unused
        if not self.is_float:
            return key, False
        return self._flipped(key), (key & self.highest) > INFINITIES[self.reduction.source.name]

    def _flipped(self, signed: Value) -> Value:
        """Between a float's bits and its key, either way."""
        return signed ^ ((signed >> (self.kind.bits - 1)) & self.highest)

    def _number(self, bits: Value) -> tuple[Value, Condition]:
        number = formats.decode(self.b, bits, self.reduction.source).to(self.kind)
        is_nan = self.is_float and number.differs(number)
        return number if self.scale == 1 else number * self.scale, is_nan

    def combined(self, left: State, right: State) -> State:
        if self.reduction.name not in ("min", "max"):
            return tuple(a + b for a, b in zip(left, right, strict=True))
        wins = left[0] < right[0] if self.reduction.name == "min" else left[0] > right[0]
        return (self.b.select(wins, left[0], right[0]),)

    def neutral(self) -> State:
        """Combining with it changes nothing."""
        first, *counts = self.kinds
        return self.b.constant(self._loser(), first), *(self.b.constant(0, kind) for kind in counts)

    def repeated(self, state: State, count: int) -> State:
        """So many of it, combined."""
        return state if self.reduction.name in SELECTIONS else tuple(part * count for part in state)

    def element(self, key: Value) -> Value:
        """Its bits, of which the unused ones are arbitrary."""
        return self._flipped(key) if self.is_float else key

    def finished(self, state: State) -> Value:
        """The result's bits, from a window's combined states."""
        b, reduction, total = self.b, self.reduction, state[0]
        if reduction.name in SELECTIONS:
            return self.element(total)
        if dtypes.is_integer(reduction.result):
            return total.to(I64)
        if reduction.sums_squares:
            return self._exact_variance(state)
        total = total if self.is_float else total.to(F64)
        count = state[1].to(total.kind) if self.counts else b.value(reduction.tap_count, total)
        if reduction.name == "mean":
            total = total / (count if self.scale == 1 else count * self.scale)
        elif self.counts:
            total = b.select(count > 0, total, math.nan)
        return formats.encode_float(b, total, reduction.result)

    def _exact_variance(self, state: State) -> Value:
        """The products may wrap, but for 2**16 taps of 16 bits their difference is at most 2**62."""
        b, reduction, total, squares = self.b, self.reduction, state[0].to(I64), state[-1].to(I64)
        count = state[1] if self.counts else b.value(reduction.tap_count, total)
        variance = (count.to(I64) * squares - total * total).to(F64) / (count.to(F64) * count.to(F64))
        result = b.sqrt(variance) if reduction.name == "std" else variance
        return formats.encode_float(b, result, reduction.result)
