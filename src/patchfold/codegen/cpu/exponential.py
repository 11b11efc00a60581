"""Emit the exponential of a vector from multiply-adds, so that a kernel needs no math library."""

import math

from patchfold.codegen.values import F32, Builder, Value

# ln 2 in two parts. The first has so few bits that its product with any exponent is exact.
_LN2_HIGH = 0.693145751953125
_LN2_LOW = 1.42860682030941723212e-6


def exponential(b: Builder, value: Value) -> Value:
    """2ⁿ·eʳ, for a whole n and |r| ≤ ½·ln 2. The value is not positive, and a subnormal result is 0."""
    # Within that range, Taylor's series of these degrees is exact to the last place or two.
    fraction_bits, bias, degree = (23, 127, 6) if value.kind == F32 else (52, 1023, 13)

    def constant(number: float) -> Value:
        return b.value(number, value)

    # Floats of this size have no fraction, so adding it rounds, and leaves n + bias in the lowest bits.
    shift = 1.5 * 2**fraction_bits + bias
    shifted = b.fma(value, constant(1 / math.log(2)), constant(shift))
    whole = shifted - shift
    rest = b.fma(whole, constant(-_LN2_LOW), b.fma(whole, constant(-_LN2_HIGH), value))
    series = constant(1 / math.factorial(degree))
    for order in reversed(range(degree)):
        series = b.fma(series, rest, constant(1 / math.factorial(order)))
    power = (shifted.bits_as(value.kind._replace(family="uint")) << fraction_bits).bits_as(value.kind)
    return b.select(value < (2 - bias) * math.log(2), 0, series * power)
