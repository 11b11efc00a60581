"""Map a block's threads onto a shared-memory tile, with few instructions and few bank conflicts."""

import collections
import itertools
import math
from typing import NamedTuple, cast

from patchfold.codegen.gpu.mapping import ThreadMapping
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import I32
from patchfold.operators.columns import loops
from patchfold.operators.columns.gpu.strides import dimensions_of
from patchfold.operators.columns.gpu.thread_mapping import Dimension, even_part, looped_axes, map_threads
from patchfold.operators.columns.gpu.tuning import BLOCK, WARP, Choices
from patchfold.operators.columns.problem import Problem

_BANKS = 32
_REPEATS = (4, 8, 16)
# That a thread of a col2im unrolls. An axis with more taps is a loop.
_MOST_LOADS = 64
# Of the repeats with the fewest instructions, so many are tried for their conflicts.
_REPEATS_TRIED = 3


class TileMapping(NamedTuple):
    choices: Choices
    mapping: ThreadMapping
    instructions: float  # of each thread
    passes: float  # of each warp over the banks

    @property
    def threads(self) -> int:
        return cast("int", self.mapping.threads)


def sharings(part: Problem) -> list[TileMapping]:
    """The candidate thread mappings: a few ways to repeat, with a warp's lanes along each dimension."""
    dimensions = dimensions_of(part)
    plain = [_mapped(part, dimensions, choices, conflicts=False) for choices in _repeats(part, dimensions)]
    plain.sort(key=lambda each: each.instructions * max(each.threads, BLOCK))
    return [
        _mapped(part, sorted(dimensions, key=first.__eq__), each.choices)
        for each in plain[:_REPEATS_TRIED]
        for first in dimensions
    ]


def _repeats(part: Problem, dimensions: list[Dimension]) -> list[Choices]:
    taps = _taps(part)
    found = {Choices(1, unrolled=_MOST_LOADS): None}
    for (loop, size, *_), most in itertools.product(dimensions, _REPEATS):
        apart = part.spans[loop.dim].axis.stride if loop.role == "element" else 1
        repeat = even_part(-(-size // apart), min(most, _MOST_LOADS // min(taps, max(_REPEATS))))
        found[Choices(1, repeat, loop, unrolled=_MOST_LOADS // repeat, apart=apart)] = None
    return list(found)


def _taps(part: Problem) -> int:
    return math.prod(span.axis.most_taps for span in part.spans) if part.arithmetic else 1


def _mapped(part: Problem, order: list[Dimension], choices: Choices, conflicts: bool = True) -> TileMapping:
    source, result = (part.cols, part.image) if part.arithmetic else (part.image, part.cols)
    mapping = map_threads(order, result, choices, I32)
    stored = loaded = 1
    if conflicts:
        # The first warp would be the least typical.
        first = WARP if cast("int", mapping.threads) >= 2 * WARP else 0
        lanes = [_coordinates(mapping, first + lane) for lane in range(WARP)]
        targets = [sum(each.stride * lane[each.loop] for each in order) for lane in lanes]
        stored = _passes(targets, result.dtype.itemsize)
        loaded = _passes([_source(part, lane) for lane in lanes], source.dtype.itemsize)
    work = (
        _fold_instructions(part, mapping, choices) if part.arithmetic else _unfold_instructions(part, mapping)
    )
    decoding = 5 * sum(digit.radix is None or digit.radix.number != 1 for digit in mapping.digits)
    return TileMapping(choices, mapping, decoding + work, mapping.repeat * (_taps(part) * loaded + stored))


def _unfold_instructions(part: Problem, mapping: ThreadMapping) -> float:
    """A load and a store for each result, and a check or a mirror for each position."""
    each = 2 if part.pad_mode == "constant" else 8
    padded = [dim for dim, span in enumerate(part.spans) if span.axis.padded]
    loop = mapping.repeated and mapping.repeated.loop
    moving = loop is not None and loop.role != "plane" and loop.dim in padded
    return each * (len(padded) + moving * (mapping.repeat - 1)) + 2.5 * mapping.repeat


def _fold_instructions(part: Problem, mapping: ThreadMapping, choices: Choices) -> float:
    """Finding the taps, checking each, loading and adding each entry, and the epilogue."""
    assert part.arithmetic is not None
    axes, looped = [span.axis for span in part.spans], looped_axes(part, choices)
    apart, serial = mapping.positions(len(axes)), mapping.positions(looped)
    finding = sum(3 if axis.stride == 1 else 8 if axis.dilation == 1 else 14 for axis in axes) + 15 * looped
    checking = (1.5 + 4 * (part.weights is not None)) * apart
    adding = (2.5 + (part.weights is not None) + (part.cols.dtype.itemsize == 2)) * mapping.repeat
    epilogue = 3 * mapping.repeat + part.arithmetic.divides * (6 * mapping.repeat + 8 * apart)
    mirroring = 1 if part.pad_mode == "constant" else 1.5 ** len(axes)
    return mirroring * (finding * serial + _taps(part) * (checking + adding)) + epilogue


def _coordinates(mapping: ThreadMapping, thread: int) -> dict[Loop, int]:
    found: dict[Loop, int] = {}
    for loop, radix, scale in mapping.digits:
        thread, digit = (0, thread) if radix is None else divmod(thread, cast("int", radix.number))
        found[loop] = found.get(loop, 0) + digit * cast("int", scale)
    return found


def _source(part: Problem, coordinates: dict[Loop, int]) -> int:
    """Where a result, or its first tap, comes from."""
    address = 0
    for loop, at in coordinates.items():
        if loop.role == "element":
            axis, _, tap, window, _ = part.spans[loop.dim]
            address += at // axis.stride * window + at % axis.stride * tap
        else:
            address += at * (loops.image_stride if part.arithmetic is None else loops.cols_stride)(part, loop)
    return address


def _passes(addresses: list[int], itemsize: int) -> int:
    """The passes that a warp's access to shared memory takes: a bank delivers one word in each."""
    words = {address // 4 + part for address in addresses for part in range(max(1, itemsize // 4))}
    return max(collections.Counter(word % _BANKS for word in words).values())
