"""Emit a window's variance or standard deviation, in two passes over its taps.

The first finds the mean as an offset from one of the taps, so its error is in proportion to their spread and
not to their size, and equal taps give exactly 0. The second squares the deviations from that mean, in a unit
near their own size, so that the squares neither overflow nor underflow.
"""

from collections.abc import Callable
from typing import TypeAlias

import numpy as np

from patchfold.codegen import formats
from patchfold.codegen.values import Value
from patchfold.operators.reductions.states import INFINITIES, State, States

# Adds up a function of each tap's state. The second argument is the number of parts that it returns.
Total: TypeAlias = Callable[[Callable[[State], State], int], State]


def of_window(states: States, pivot: Value, total: Total) -> Value:
    """The result's bits. ``pivot`` is a tap that takes part."""
    b = states.b

    def offsets(tap: State) -> State:
        offset = _deviation(tap, pivot)
        return offset, _magnitude(offset), *tap[1:]

    def powers(tap: State) -> State:
        deviation = _deviation(tap, mean) * reciprocal
        return deviation, deviation * deviation

    shift, spread, *counted = total(offsets, 2 + states.counts)
    count = counted[0] if counted else b.value(states.reduction.tap_count, pivot)
    mean, (unit, reciprocal) = pivot + shift / count, _unit(spread)
    residue, squares = total(powers, 2)  # The residue makes up for the rounding of the mean.
    variance = (squares - residue * (residue / count)) / count
    return _finished(states, b.select(variance < 0, 0, variance), unit)


def _deviation(tap: State, centre: Value) -> Value:
    deviation: Value = tap[0] - centre
    return centre.builder.select(tap[1] > 0, deviation, 0) if len(tap) > 1 else deviation


def _bits(number: Value) -> Value:
    return number.bits_as(number.kind._replace(family="uint"))


def _magnitude(number: Value) -> Value:
    unsigned: Value = _bits(number) & (2 ** (number.kind.bits - 1) - 1)
    return unsigned.bits_as(number.kind)


def _unit(spread: Value) -> tuple[Value, Value]:
    """The normal power of two at or below it, and the reciprocal of that."""
    mask = INFINITIES[f"float{spread.kind.bits}"]
    least, exponent = mask & -mask, _bits(spread) & mask
    exponent = spread.builder.select(exponent < least, least, exponent)
    return exponent.bits_as(spread.kind), (mask - least - exponent).bits_as(spread.kind)


def _finished(states: States, variance: Value, unit: Value) -> Value:
    """The factors come in an order that overflows or underflows only if the result does."""
    b, variance = states.b, variance * states.scale**-2
    if states.reduction.name == "var":
        return formats.encode_float(b, variance * unit * unit, states.reduction.result)
    # Only rounding can take a standard deviation beyond the largest tap.
    largest = float(np.finfo(f"float{unit.kind.bits}").max)
    return formats.encode_float(b, b.at_most(b.sqrt(variance) * unit, largest), states.reduction.result)
