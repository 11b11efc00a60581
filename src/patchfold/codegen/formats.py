"""Emit conversions between an element's stored bits and the type that kernels compute in.

Stored bits are unsigned: 32 wide for elements of up to four bytes, else 64.
"""

from patchfold.codegen.values import F32, F64, I32, I64, U32, U64, Builder, Kind, Value
from patchfold.core import dtypes
from patchfold.core.dtypes import DType

_SIGN, _MAGNITUDE, _INFINITY = 0x8000_0000, 0x7FFF_FFFF, 0x7F80_0000


def word_kind(dtype: DType) -> Kind:
    return U64 if dtype.itemsize == 8 else U32


def number_kind(dtype: DType) -> Kind:
    """The narrowest kind that holds every value of a type."""
    family = dtypes.family(dtype)
    return Kind("uint" if family == "bool" else family, word_kind(dtype).bits)


def decode(b: Builder, bits: Value, dtype: DType) -> Value:
    bits, kind = bits.to(word_kind(dtype)), number_kind(dtype)
    if dtype.name == "bool":
        return bits.differs(0).to(kind)
    if dtype.name == "bfloat16":
        return (bits << 16).bits_as(F32)
    if dtype.name == "float16":
        return b.half_to_float(bits) if b.widens_halves else _half_to_float(b, bits)
    unused = kind.bits - 8 * dtype.itemsize if kind.family == "int" else 0
    return (bits << unused).bits_as(kind) >> unused if unused else bits.bits_as(kind)


def encode_float(b: Builder, value: Value, dtype: DType) -> Value:
    """Round once, to nearest even. Integers are also clamped, and NaN becomes 0."""
    if dtypes.is_integer(dtype):
        return encode_integer(_float_to_integer(b, value, dtype), dtype)
    if dtype.itemsize >= 4:
        return value.to(number_kind(dtype)).bits_as(word_kind(dtype))
    single = _round_to_odd(b, value) if value.kind == F64 else value
    if dtype.name == "bfloat16":
        bits = single.bits_as(U32)
        # A NaN that arithmetic has touched is quiet, and stays one if it is cut off instead of rounded.
        return (bits + b.select(single.equals(single), ((bits >> 16) & 1) + 0x7FFF, 0)) >> 16
    return b.float_to_half(single) if b.narrows_halves else _float_to_half(b, single)


def encode_integer(value: Value, dtype: DType) -> Value:
    """Keep the low bits; a bool is whether any is set."""
    if dtype.name == "bool":
        return value.differs(0).to(U32)
    bits = value.to(word_kind(dtype))
    return bits & (2 ** (8 * dtype.itemsize) - 1) if dtype.itemsize < 4 else bits


def _float_to_integer(b: Builder, value: Value, dtype: DType) -> Value:
    low, high = dtypes.integer_range(dtype)
    # Signed conversions are the fast ones, so use them wherever the range allows.
    kind = I32 if high < 2**31 else I64 if dtype.name == "int64" else word_kind(dtype)
    whole = b.rint(b.select(value.equals(value), value, 0))
    # `high` may not be a float, but `high + 1` is a power of two.
    over = whole >= high + 1
    return b.select(over, high, b.select(over, 0, b.select(whole < low, low, whole)).to(kind))


def _round_to_odd(b: Builder, value: Value) -> Value:
    """A float32 whose last bit records what was dropped, so that narrowing it further rounds only once."""
    single = value.to(F32)
    back, bits = single.to(F64), single.bits_as(U32)
    grew = ((value > 0) & (back > value)) | ((value < 0) & (back < value))
    inexact = (back < value) | (back > value)
    return ((bits - grew.to(U32)) | inexact.to(U32)).bits_as(F32)


def _half_to_float(b: Builder, bits: Value) -> Value:
    magnitude = bits & 0x7FFF
    normal = (magnitude << 13) + ((127 - 15) << 23)
    subnormal = (magnitude.bits_as(I32).to(F32) * 2.0**-24).bits_as(U32)
    widened = b.select(
        magnitude < 0x0400, subnormal, b.select(magnitude < 0x7C00, normal, normal | _INFINITY)
    )
    return (widened | ((bits << 16) & _SIGN)).bits_as(F32)


def _float_to_half(b: Builder, value: Value) -> Value:
    bits = value.bits_as(U32)
    magnitude = bits & _MAGNITUDE
    normal = (magnitude - ((127 - 15) << 23) + ((magnitude >> 13) & 1) + 0xFFF) >> 13
    # The last place of 0.5 is a subnormal half's, so the addition does the rounding.
    subnormal = (magnitude.bits_as(F32) + 0.5).bits_as(U32) & 0x7FF
    finite = b.select(magnitude < ((127 - 14) << 23), subnormal, b.select(normal < 0x7C00, normal, 0x7C00))
    return b.select(magnitude > _INFINITY, 0x7E00, finite) | ((bits & _SIGN) >> 16)
