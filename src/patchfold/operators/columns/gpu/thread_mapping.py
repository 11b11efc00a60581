"""Map thread indices to output coordinates: build a `ThreadMapping` from `Choices`, as alignment allows."""

import itertools
import math
import operator
from typing import NamedTuple

from patchfold.codegen.gpu.mapping import Digit, Divisor, Limit, ThreadMapping
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import Kind, floor_power_of_two
from patchfold.core.view import MAX_ALIGNMENT, byte_span
from patchfold.operators.columns.gpu.tuning import Choices
from patchfold.operators.columns.problem import Operand, Problem

# From here on a float32 count depends on whether taps are counted one at a time.
_EXACT_COUNT = 2**24


class Dimension(NamedTuple):
    loop: Loop
    size: int
    stride: int  # in the result
    static: bool  # its size does not follow from the image's, and is compiled in

    @property
    def sign(self) -> int:
        return -1 if self.stride < 0 else 1

    @property
    def limit(self) -> Limit:
        return Limit(self.loop, self.size if self.static else RuntimeArg(self.size))


class _Part(NamedTuple):
    """A digit of the thread index, before its radix becomes a `Divisor`."""

    dimension: Dimension
    radix: int
    scale: int
    fixed: bool = False  # the radix does not depend on the image's size


class _Stores(NamedTuple):
    width: int
    flat: bool = False
    slack: int = 0  # the most that a row's threads are shifted by


def map_threads(dimensions: list[Dimension], result: Operand, choices: Choices, index: Kind) -> ThreadMapping:
    """``dimensions`` are those with more than one element, outermost first."""
    stores, itemsize = _stores(dimensions, result, choices), result.dtype.itemsize
    width, flat, slack = stores
    repeats = _repeats(dimensions, itemsize, stores, choices)
    parts, step = _parts(dimensions, stores, repeats, choices)
    limited = {part.dimension for part in parts if _may_overrun(part, parts, width, flat)}
    radices = [
        Divisor(part.radix) if part.fixed else Divisor.at_run_time(part.radix, index.bits)
        for part in parts[:-1]
    ]
    slides = {
        each for each in limited if each == repeats.dimension and _may_slide(each, repeats.number * step)
    }
    along, phase = dimensions[-1:], (result.misalignment + result.offset) // itemsize % width
    return ThreadMapping(
        threads=RuntimeArg(-(-math.prod(part.radix for part in parts) // (width if flat else 1))),
        digits=tuple(
            Digit(part.dimension.loop, radix, part.scale * part.dimension.sign)
            for part, radix in zip(parts, [*radices, None], strict=False)
        ),
        starts=tuple((each.loop, RuntimeArg(each.size - 1)) for each in dimensions if each.stride < 0),
        limits=tuple(
            each.limit for each in dimensions if each in limited - slides or (slack and each in along)
        ),
        width=width,
        wrapping=_wrapping(parts, width) if flat else 0,
        slides=next((each.limit for each in slides), None),
        along=None if flat or not along else Digit(along[0].loop, None, along[0].sign),
        repeat=repeats.number,
        repeated=repeats.dimension and Digit(repeats.dimension.loop, None, step * repeats.dimension.sign),
        ragged=slack > 0 or (flat and math.prod(each.size for each in dimensions) % width > 0),
        phase=RuntimeArg(phase) if slack else None,
        streaming=choices.streaming,
        exchanges=choices.exchange is not None,
    )


def _stores(dimensions: list[Dimension], result: Operand, choices: Choices) -> _Stores:
    """The widest store that is aligned for every thread."""
    itemsize = result.dtype.itemsize
    if not dimensions or abs(dimensions[-1].stride) != itemsize:
        return _Stores(1)
    counts, strides = [each.size for each in dimensions], [each.stride for each in dimensions]
    low, end = byte_span(counts, strides, itemsize)
    wanted = math.gcd(choices.width, MAX_ALIGNMENT // itemsize)
    aligned = math.gcd(wanted, (result.misalignment + result.offset + low) // itemsize)
    in_rows = math.gcd(aligned, counts[-1], *(stride // itemsize for stride in strides[:-1]))
    if choices.always_shifts and wanted > 1 and min(strides) > 0:
        return _Stores(wanted, slack=wanted - 1)
    if choices.shifts and in_rows < wanted <= counts[-1] // 2 and min(strides) > 0:
        return _Stores(wanted, slack=wanted - in_rows)
    dense = end - low == math.prod(counts) * itemsize
    if in_rows < aligned and dense and not (choices.fastest or choices.exchange):
        return _Stores(aligned, flat=True)
    return _Stores(in_rows)


class _Repeats(NamedTuple):
    dimension: Dimension | None = None
    number: int = 1
    group: int = 1  # Slices this far apart are aligned alike, or take the same taps.


def _repeats(dimensions: list[Dimension], itemsize: int, stores: _Stores, choices: Choices) -> _Repeats:
    repeated = next((each for each in dimensions if each.loop == choices.repeated), None)
    if repeated is None or (stores.width > 1 and repeated == dimensions[-1]):
        return _Repeats()
    group = stores.width // math.gcd(stores.width, repeated.stride // itemsize)
    if stores.flat and group > 1 and repeated != dimensions[0]:  # Its groups would straddle the next digit.
        return _Repeats()
    number = choices.repeat if choices.repeat <= repeated.size else floor_power_of_two(repeated.size)
    return _Repeats(repeated, number, math.lcm(group, choices.apart))


def _parts(
    dimensions: list[Dimension], stores: _Stores, repeats: _Repeats, choices: Choices
) -> tuple[list[_Part], int]:
    """Fastest first, and the step between repeats. Digits start above what one thread does."""
    scales = {
        each: repeats.number if each == repeats.dimension and repeats.group == 1 else 1 for each in dimensions
    }
    if dimensions and not stores.flat:
        scales[dimensions[-1]] *= stores.width
    leading = [(each, radix) for loop, radix in choices.fastest for each in dimensions if each.loop == loop]
    parts, phases, step = [], [], 1
    if choices.exchange is not None:
        loop, lanes, apart = choices.exchange
        each = next(each for each in dimensions if each.loop == loop)
        parts.append(_Part(each, lanes, scales[each] * apart, fixed=True))
        phases = [_Part(each, apart, scales[each], fixed=True)] * (apart > 1)
        scales[each] *= lanes * apart
    for each, radix in leading:
        parts.append(_Part(each, radix, scales[each], fixed=True))
        scales[each] *= radix
    for each in reversed(dimensions):
        parts += [part for part in phases if part.dimension == each]
        if each == repeats.dimension and repeats.group > 1:
            step = math.lcm(scales[each], repeats.group)
            parts += [_Part(each, step // scales[each], scales[each], fixed=True)] * (step > scales[each])
            scales[each] = step * repeats.number
        size = each.size + stores.slack * (each == dimensions[-1])
        parts.append(_Part(each, -(-size // scales[each]), scales[each], each.static))
    return parts, step


def _may_slide(dimension: Dimension, reach: int) -> bool:
    """Along a spatial axis a col2im need not slide, since its loads there are predicated anyway."""
    return dimension.loop.role != "element" and dimension.stride >= 0 and reach <= dimension.size


def _wrapping(parts: list[_Part], width: int) -> int:
    """The fewest first digits that count to the width."""
    periods = itertools.accumulate((part.radix for part in parts), operator.mul)
    return next((count for count, period in enumerate(periods, 1) if period >= width), len(parts))


def _may_overrun(part: _Part, parts: list[_Part], width: int, flat: bool) -> bool:
    if flat and part == parts[-1] and math.prod(each.radix for each in parts) % width:
        return True
    return part.radix * part.scale > part.dimension.size


def vector_depth(problem: Problem, sides: tuple[str, ...]) -> int:
    """How many elements of the last plane can be accessed at once, if it is dense on both sides."""
    dense = problem.image.dtype.itemsize, problem.cols.dtype.itemsize
    if not problem.planes or problem.planes[-1][1:3] != dense:
        return 1
    rest = problem._replace(planes=problem.planes[:-1])
    aligned = (rest.alignment(side) // getattr(rest, side).dtype.itemsize for side in sides)
    return math.gcd(problem.planes[-1].size, *aligned)


def load_width(problem: Problem, mapping: ThreadMapping) -> int:
    """A col2im's vector load: how many neighbours take the same taps, and are adjacent in the columns."""
    along_depth = mapping.along is not None and mapping.along.loop == Loop("plane", len(problem.planes) - 1)
    depth = vector_depth(problem, ("cols",)) if along_depth and mapping.phase is None else 1
    return math.gcd(mapping.width, depth)


def looped_axes(problem: Problem, choices: Choices) -> int:
    """How many of the first axes of a col2im are loops."""
    taps = [span.axis.most_taps for span in problem.spans]
    if math.prod(taps) >= _EXACT_COUNT:
        return len(taps)
    fitting = (dim for dim in range(choices.looped, len(taps)) if math.prod(taps[dim:]) <= choices.unrolled)
    return next(fitting, len(taps))


def even_part(size: int, most: int) -> int:
    """The length, up to ``most``, that cuts ``size`` into the fewest parts with the least waste."""
    return -(-size // -(-size // most))
