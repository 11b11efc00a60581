"""How a result's tiles relate to the tiles that were cut: cropped by the halo, scaled, or both."""

import functools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple, TypeAlias

from patchfold.composite.tiling.grid import Line
from patchfold.composite.tiling.structure import Structure, only_fit
from patchfold.core import dtypes, parsing
from patchfold.core.errors import GeometryError
from patchfold.core.window import Shape

# One ratio for each axis; None if they are to be inferred.
Scale: TypeAlias = tuple[Fraction, ...] | None
# A float stands for the nearest simple ratio. Up to this denominator even a float32 tells which.
_MOST_DENOMINATOR = 2**12


class Crop(NamedTuple):
    lines: tuple[Line, ...]  # of the result
    kept: tuple[range, ...]  # of a returned tile


def parse(scale: Any) -> Any:
    """The same nesting of ratios. It can only be told from the results what a flat sequence lists."""
    if isinstance(scale, dict):
        return {key: parse(entry) for key, entry in scale.items()}
    if parsing.is_sequence(scale):
        return tuple(map(parse, scale))
    if scale is None:
        return None
    number = scale if isinstance(scale, Fraction) else dtypes.parse_number(scale, "scale")
    if isinstance(number, complex) or not 0 < number < math.inf:
        raise GeometryError(f"scale={scale!r} must be a positive number, such as 0.5 or 2")
    simple = Fraction(number).limit_denominator(_MOST_DENOMINATOR)
    return simple if math.isclose(simple, number, rel_tol=1e-6) else Fraction(number)


def stride_unit(scale: Any, core: int) -> int:
    """What the default stride along an axis must be a multiple of."""
    structure = Structure.of(scale)
    if structure.kind is not None:
        return math.lcm(*(stride_unit(entry, core) for entry in structure.leaves(scale)))
    return scale.denominator if scale and core % scale.denominator == 0 else 1


def check(scale: Any, cores: Sequence[Line]) -> None:
    """Before the function has run: some reading of the option must suit the grid."""

    def suits(structure: Structure) -> None:
        for each in _for_each(scale, structure, len(cores)):
            if each is not None:
                _scaled(cores, each)

    structure = Structure.of(scale)
    flat = structure.kind is tuple and _lists_axes(scale, len(cores))
    only_fit([functools.partial(suits, each) for each in [Structure()] * flat + [structure]], "")


def readings(scale: Any, results: Structure, rank: int) -> list[list[Scale]]:
    """What the option may say about each result."""
    same = [[scale] * len(results.keys)] if _lists_axes(scale, rank) else []
    if same and not results.matches(Structure.of(scale)):
        return same
    if isinstance(scale, tuple) and results.kind is None:
        raise _wrong_length(scale, rank)
    return [*same, _for_each(scale, results, rank)]


def _lists_axes(scale: Any, rank: int) -> bool:
    return isinstance(scale, tuple) and len(scale) == rank and all(type(each) is Fraction for each in scale)


def _for_each(scale: Any, results: Structure, rank: int) -> list[Scale]:
    entries = [scale] if results.kind is None else results.spread(scale, "scale", None, "the result of fn")
    for entry in entries:
        if isinstance(entry, tuple | dict) and not _lists_axes(entry, rank):
            raise _wrong_length(entry, rank)
    return [(entry,) * rank if isinstance(entry, Fraction) else entry for entry in entries]


def _wrong_length(scale: Any, rank: int) -> GeometryError:
    return GeometryError(
        f"scale has {len(scale)} entries for one result, and the kernel has {rank} axes; pass one number, or "
        "one per axis"
    )


def crop(cores: Sequence[Line], halo: Shape, returned: Shape, scale: Scale) -> Crop:
    """``returned`` is the size of a tile as the function gives it back."""
    core = tuple(line.kernel for line in cores)
    whole = tuple(size + 2 * rim for size, rim in zip(core, halo, strict=True))
    scale = scale or _inferred(whole, core, returned)
    lines, kept = _scaled(cores, scale), []
    for line, rim, ratio, size in zip(lines, halo, scale, returned, strict=True):
        margin, odd = divmod(size - line.kernel, 2)
        if odd or (margin and margin != rim * ratio):
            sizes = (_spelled([k * s for k, s in zip(each, scale, strict=True)]) for each in (whole, core))
            raise GeometryError(
                f"scale={_spelled(scale)} needs tiles of {' or '.join(dict.fromkeys(sizes))}, and a halo "
                "that scales to a whole number; correct scale or halo"
            )
        kept.append(range(margin, margin + line.kernel))
    return Crop(lines, tuple(kept))


def _inferred(whole: Shape, core: Shape, returned: Shape) -> tuple[Fraction, ...]:
    if all(size in pair for size, *pair in zip(returned, whole, core, strict=True)):
        return (Fraction(1),) * len(whole)
    ratios = [tuple(map(Fraction, returned, sizes)) for sizes in dict.fromkeys((whole, core))]
    enlarged = [each for each in ratios if all(ratio and ratio.denominator == 1 for ratio in each)]
    if len(enlarged) == 1:
        return enlarged[0]
    if not all(returned):
        raise GeometryError("a tile cannot be empty")
    as_whole = f"scale={_spelled(ratios[0])}"
    if len(enlarged) == 2:
        raise GeometryError(
            f"that is neither the tile, {whole}, nor its core, {core}; pass {as_whole} if it is the whole "
            "tile "
            f"resized, or scale={_spelled(ratios[1])} if it is the core"
        )
    # What an unpadded network would have cut off, before it enlarged the rest by the least factor.
    rims = [
        (size - kept / Fraction(math.ceil(ratio))) / 2
        for size, kept, ratio in zip(whole, returned, ratios[0], strict=True)
    ]
    even = all(rim.denominator == 1 for rim in rims)
    as_core = f"pass halo={_spelled(rims)}" if even else "crop both sides alike and pass that as halo"
    resize = "shrink" if max(ratios[0]) <= 1 else "resize"
    raise GeometryError(
        f"that could be a crop or a {resize}: if fn crops its tiles, {as_core}; if it {resize}s them, pass "
        f"{as_whole}" + f", or scale={_spelled(ratios[-1])} if it returns only the core" * (whole != core)
    )


def _scaled(cores: Sequence[Line], scale: Sequence[Fraction]) -> tuple[Line, ...]:
    lines = []
    for axis, (line, ratio) in enumerate(zip(cores, scale, strict=True)):
        step = line.start(1) - line.first if line.tiles > 1 else line.kernel
        lengths = {
            "the kernel, less its halo,": line.kernel,
            "the image's size": line.size,
            "the stride": step,
            "the padding": -line.first,
            "the start of the last tile": line.last,
        }
        for what, length in lengths.items():
            if length % ratio.denominator:
                raise GeometryError(
                    f"scale={_spelled(scale)} puts a border between two elements of spatial axis {axis}, "
                    f"where {what} is {length}; make that a multiple of {ratio.denominator}"
                )
        kernel, size, stride, before, last = (int(length * ratio) for length in lengths.values())
        lines.append(Line(size, kernel, stride, -before, line.tiles, last))
    return tuple(lines)


def _spelled(ratios: Sequence[Fraction]) -> str:
    """As one would type it."""
    return str(ratios[0]) if len(set(ratios)) == 1 else f"({', '.join(map(str, ratios))})"
