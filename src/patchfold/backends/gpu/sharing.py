"""Turning the wishes of `tuning` into the digits by which threads find their results."""

import math
from typing import NamedTuple

from patchfold.backends.codegen.late import Late
from patchfold.backends.codegen.loops import Loop
from patchfold.backends.codegen.values import Kind, floor_power_of_two
from patchfold.backends.gpu.kernels.mapping import Digit, Divisor, Limit, Threads
from patchfold.backends.gpu.tuning import Choices
from patchfold.core.problem import Operand, Problem
from patchfold.core.view import MAX_ALIGNMENT, byte_span


class Dimension(NamedTuple):
    loop: Loop
    size: int
    stride: int  # in the result

    @property
    def sign(self) -> int:
        return -1 if self.stride < 0 else 1


class _Part(NamedTuple):
    """A digit in the making."""

    dimension: Dimension
    radix: int
    scale: int
    fixed: bool = False  # the radix does not depend on the image's size


def share(dimensions: list[Dimension], result: Operand, choices: Choices, index: Kind) -> Threads:
    """``dimensions`` are those with more than one element, outermost first."""
    width, flat = _width(dimensions, result, choices)
    repeated = next((each for each in dimensions if each.loop == choices.repeated), None)
    volume = (
        math.prod(each.size for each in dimensions[dimensions.index(repeated) + 1 :]) if repeated else width
    )
    # Taken flat, slices repeat in groups of whole widths, which only the outermost dimension can form.
    group = width // math.gcd(width, volume) if flat else 1
    if (
        repeated is None
        or (group > 1 and repeated != dimensions[0])
        or (width > 1 and repeated == dimensions[-1])
    ):
        repeated, group = None, 1
    repeat = 1 if repeated is None else choices.repeat
    if repeated is not None and repeat > repeated.size:
        repeat = floor_power_of_two(repeated.size)
    parts = _parts(dimensions, 1 if flat else width, repeated, repeat, group, choices)
    limited = {part.dimension for part in parts if _may_overrun(part, parts, width, flat)}
    radices = [
        Divisor(part.radix) if part.fixed else Divisor.late(part.radix, index.bits) for part in parts[:-1]
    ]
    return Threads(
        threads=Late(-(-math.prod(part.radix for part in parts) // (width if flat else 1))),
        digits=tuple(
            Digit(part.dimension.loop, radix, part.scale * part.dimension.sign)
            for part, radix in zip(parts, [*radices, None], strict=False)
        ),
        starts=tuple((each.loop, Late(each.size - 1)) for each in dimensions if each.stride < 0),
        limits=tuple(Limit(each.loop, Late(each.size)) for each in dimensions if each in limited),
        width=width,
        along=None if flat or not dimensions else Digit(dimensions[-1].loop, None, dimensions[-1].sign),
        repeat=repeat,
        repeated=Digit(repeated.loop, None, group * repeated.sign) if repeated else None,
        ragged=flat and math.prod(each.size for each in dimensions) % width > 0,
        streaming=choices.streaming,
        exchanges=choices.exchange is not None,
    )


def _width(dimensions: list[Dimension], result: Operand, choices: Choices) -> tuple[int, bool]:
    """The widest store that is aligned for every thread, and whether it takes the result as flat."""
    itemsize = result.dtype.itemsize
    if not dimensions or abs(dimensions[-1].stride) != itemsize:
        return 1, False
    counts, strides = [each.size for each in dimensions], [each.stride for each in dimensions]
    low, end = byte_span(counts, strides, itemsize)
    aligned = (
        math.gcd(choices.width * itemsize, MAX_ALIGNMENT, result.misalignment + result.offset + low)
        // itemsize
    )
    in_rows = math.gcd(aligned, counts[-1], *(stride // itemsize for stride in strides[:-1]))
    if (
        in_rows < aligned
        and end - low == math.prod(counts) * itemsize
        and not (choices.fastest or choices.exchange)
    ):
        return aligned, True
    return in_rows, False


def _parts(
    dimensions: list[Dimension],
    width: int,
    repeated: Dimension | None,
    repeat: int,
    group: int,
    choices: Choices,
) -> list[_Part]:
    """Fastest first. Each dimension's digits start above what one thread does along it."""
    scales = {each: repeat if each == repeated and group == 1 else 1 for each in dimensions}
    if dimensions:
        scales[dimensions[-1]] *= width
    wishes = [(each, radix) for loop, radix in choices.fastest for each in dimensions if each.loop == loop]
    parts = []
    if choices.exchange is not None:
        loop, lanes, step = choices.exchange
        each = next(each for each in dimensions if each.loop == loop)
        parts.append(_Part(each, lanes, scales[each] * step, fixed=True))
        parts += [_Part(each, step, scales[each], fixed=True)] * (step > 1)
        scales[each] *= lanes * step
    for each, radix in wishes:
        parts.append(_Part(each, radix, scales[each], fixed=True))
        scales[each] *= radix
    for each in reversed(dimensions):
        if each == repeated and group > 1:
            parts.append(_Part(each, group, 1, fixed=True))
            scales[each] = group * repeat
        parts.append(_Part(each, -(-each.size // scales[each]), scales[each], fixed=each.loop.role == "tap"))
    return parts


def _may_overrun(part: _Part, parts: list[_Part], width: int, flat: bool) -> bool:
    if flat and part == parts[-1] and math.prod(each.radix for each in parts) % width:
        return True
    return part.radix * part.scale > part.dimension.size


def depth_of(problem: Problem, sides: tuple[str, ...]) -> int:
    """How many elements of the last plane can be accessed at once, if it is dense on both sides."""
    if not problem.planes or problem.planes[-1][1:3] != (
        problem.image.dtype.itemsize,
        problem.cols.dtype.itemsize,
    ):
        return 1
    rest = problem._replace(planes=problem.planes[:-1])
    return math.gcd(
        problem.planes[-1].size,
        *(rest.alignment(side) // getattr(rest, side).dtype.itemsize for side in sides),
    )


def loaded_together(problem: Problem, mapping: Threads) -> int:
    """How many neighbours of a col2im take the same taps, and lie side by side in the columns."""
    along_depth = mapping.along is not None and mapping.along.loop == Loop("plane", len(problem.planes) - 1)
    return math.gcd(mapping.width, depth_of(problem, ("cols",))) if along_depth else 1


def looped_axes(problem: Problem, unrolled: int) -> int:
    """How many of the first axes of a col2im are loops, if so many taps may be written out."""
    taps = [span.axis.most_taps for span in problem.spans]
    return next((dim for dim in range(len(taps)) if math.prod(taps[dim:]) <= unrolled), len(taps))


def places(mapping: Threads) -> int:
    """How many of a thread's results differ in more than their plane."""
    along, repeated = mapping.along, mapping.repeated
    neighbours = 1 if along is not None and along.loop.role == "plane" else mapping.width
    return neighbours * (1 if repeated is None or repeated.loop.role == "plane" else mapping.repeat)
