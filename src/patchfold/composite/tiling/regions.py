"""The part of the image that a call computes, and the part that an interrupted call leaves."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any, NamedTuple

from patchfold.composite.tiling.grid import Box, Grid, Line, slices
from patchfold.core.errors import DTypeError, GeometryError


class Region(NamedTuple):
    batch: Box
    spatial: Box  # in elements of the image
    tiles: Box  # those that must run
    owned: Box  # those whose cores start in it, so that regions side by side share none

    def scaled(self, ratios: Sequence[Fraction]) -> Box:
        """In elements of a result."""
        box = []
        for axis, (part, ratio) in enumerate(zip(self.spatial, ratios, strict=True)):
            above, below = ratio.as_integer_ratio()
            if part.start % below or part.stop % below:
                raise GeometryError(
                    f"region runs from {part.start} to {part.stop} on spatial axis {axis}, which a scale of "
                    f"{ratio} puts between two elements; make both multiples of {below}"
                )
            box.append(range(part.start // below * above, part.stop // below * above))
        return tuple(box)


def parse(region: Any, cores: Grid, merges: bool) -> Region:
    sizes, rank = [*cores.batch, *(line.size for line in cores.lines)], len(cores.lines)
    box = tuple(map(range, sizes))
    if region is None:
        every = tuple(map(range, cores.counts))
        return Region(box[:-rank], box[-rank:], every, every)
    parts = region if isinstance(region, tuple | list) else (region,)
    if any(part is ... for part in parts):
        raise GeometryError(f"region takes no '...'; pass a slice for each of the {rank} spatial axes")
    if len(parts) not in (rank, len(sizes)):
        batch = f", or {len(sizes)} with the batch axes first" * (len(sizes) > rank)
        raise GeometryError(
            f"region has {len(parts)} entries; pass a slice for each of the {rank} spatial axes{batch}"
        )
    box = (*box[: -len(parts)], *map(_range_of, parts, sizes[-len(parts) :]))
    owned = tuple(map(_owned, cores.lines, box[-rank:]))
    return Region(
        box[:-rank],
        box[-rank:],
        tuple(map(_needed, cores.lines, box[-rank:], owned)) if merges else owned,
        owned,
    )


def _range_of(part: Any, size: int) -> range:
    try:
        kept = range(size)[part]
    except (TypeError, IndexError, ValueError):
        kept = None
    if not isinstance(kept, range):
        raise DTypeError(f"region holds {part!r}; pass slices of integers, as in numpy.s_[100:200, :]")
    if kept.step != 1:
        raise GeometryError(f"region holds {part!r}, which has a step; pass slices without one")
    return range(kept.start, max(kept.start, kept.stop))


def _owned(line: Line, part: range) -> range:
    """Tiles that start on the padding belong to the nearest element."""
    first, stop = (
        line.tiles if at == line.size else at and line.starting_from(at) for at in (part.start, part.stop)
    )
    return range(first, stop)


def _needed(line: Line, part: range, owned: range) -> range:
    return range(min(line.touching(part).start, owned.start), owned.stop) if part else owned


def remaining(
    region: Region, cores: Grid, groups: Sequence[list[range]], group: Box, row: int
) -> tuple[slice, ...]:
    """The least region that holds this group from this row on, and all later groups."""
    rows, numbers = region.spatial[0], [each.index(part) for each, part in zip(groups, group, strict=True)]
    unfinished = [axis for axis, each in enumerate(groups) if numbers[axis] + 1 < len(each)]
    if row == rows.stop and unfinished:  # on to the next group
        axis, row = unfinished[-1], rows.start
        numbers[axis:] = [numbers[axis] + 1] + [0] * (len(groups) - axis - 1)
    box = [*region.batch, *region.spatial]
    for axis, (number, each) in enumerate(zip(numbers, groups, strict=True)):
        box[axis] = range(each[number].start, box[axis].stop)
        if number + 1 < len(each):
            break
    else:
        box[len(groups)] = range(row, rows.stop)
    all_images = math.prod(map(len, box[: len(groups)])) == math.prod(cores.batch)
    return slices(box[len(groups) :] if all_images else box)


def spelled(region: Sequence[slice]) -> str:
    return f"({', '.join(f'slice({part.start}, {part.stop})' for part in region)}{',' * (len(region) == 1)})"
