"""Reading what callers spell: ints or sequences, paddings, names and flags."""

import operator
from collections.abc import Collection, Sequence
from typing import Any, Literal, SupportsIndex, TypeAlias, cast

import numpy as np

from patchfold.core.errors import GeometryError, one_of

Ints: TypeAlias = SupportsIndex | Sequence[SupportsIndex]
Padding: TypeAlias = str | SupportsIndex | Sequence[Ints]
PadMode: TypeAlias = Literal["constant", "edge", "reflect", "symmetric", "wrap"]
Pairs: TypeAlias = tuple[tuple[int, int], ...]

MAX_RANK = 6
# Products of two such values fit the 64-bit arithmetic of every kernel.
OPTION_LIMIT = 2**31

LAYOUTS = ("columns", "rows", "patches")
PADDING_NAMES = ("valid", "same", "cover")
PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")
_PAD_MODE_ALIASES = {"zeros": "constant", "replicate": "edge", "circular": "wrap"}


def is_sequence(value: Any) -> bool:
    return isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) >= 1


def _whole(value: Any) -> int | None:
    if isinstance(value, bool | np.bool_) or is_sequence(value):
        return None
    try:
        return operator.index(value)
    except TypeError:
        return None


def parse_int(entry: Any, name: str, given: Any, least: int, limit: int = OPTION_LIMIT) -> int:
    """One entry of the option ``name=given``."""
    number = _whole(entry)
    if number is None:
        hint = "; under jax.jit, make it static" * type(entry).__name__.endswith("Tracer")
        raise GeometryError(f"{name}={given!r} must be made of ints, but {entry!r} is not one{hint}")
    if not least <= number < limit:
        raise GeometryError(
            f"{name}={given!r} is out of range: {number} must be at least {least} and below "
            f"2**{limit.bit_length() - 1}"
        )
    return number


def parse_shape(shape: Any) -> tuple[int, ...]:
    if type(shape) is tuple and {*map(type, shape)} == {int} and 0 <= min(shape) <= max(shape) < 2**63:
        return shape  # The usual case, in a tenth of the time.
    entries = shape if is_sequence(shape) else (shape,)
    return tuple(parse_int(entry, "shape", shape, 0, 2**63) for entry in entries)


def _check_length(value: Any, name: str, rank: int) -> None:
    if len(value) != rank:
        raise GeometryError(
            f"{name}={value!r} has {len(value)} entries but the kernel has {rank} spatial "
            f"{'axis' if rank == 1 else 'axes'}; pass one int, or one entry per axis"
        )


def per_axis(value: Any, name: str, rank: int, least: int = 1) -> tuple[int, ...]:
    """An int for each axis."""
    if not is_sequence(value):
        return (parse_int(value, name, value, least),) * rank
    _check_length(value, name, rank)
    return tuple(parse_int(entry, name, value, least) for entry in value)


def parse_padding(padding: Any, rank: int) -> str | Pairs:
    """A padding's name, or its ``(before, after)`` pair for each axis."""
    if isinstance(padding, str):
        return parse_choice(padding, "padding", PADDING_NAMES)
    entries = padding if is_sequence(padding) else (padding,) * rank
    if rank == 1 and len(entries) == 2 and not any(map(is_sequence, entries)):
        entries = (entries,)
    _check_length(entries, "padding", rank)
    pairs = []
    for entry in entries:
        pair = entry if is_sequence(entry) else (entry, entry)
        if len(pair) != 2:
            raise GeometryError(
                f"padding={padding!r} has the entry {entry!r}; each must be an int or a (before, after) pair"
            )
        before, after = (parse_int(side, "padding", padding, 0) for side in pair)
        pairs.append((before, after))
    return tuple(pairs)


def parse_choice(value: Any, name: str, choices: Collection[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise GeometryError(f"{name}={value!r} is not known; use {one_of(choices)}")
    return str(value)


def parse_pad_mode(value: Any, *others: str) -> PadMode:
    mode = parse_choice(value, "pad_mode", (*PAD_MODES, *others, *_PAD_MODE_ALIASES))
    return cast("PadMode", _PAD_MODE_ALIASES.get(mode, mode))


def parse_flag(value: Any, name: str) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise GeometryError(f"{name}={value!r} must be True or False")
    return bool(value)
