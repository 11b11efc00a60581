"""Which tiles `where` lets through."""

import itertools
import math
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from patchfold import arrays
from patchfold.composite.tiling import detour, labels, storage
from patchfold.composite.tiling.grid import Box, Grid, Line, slices
from patchfold.core.dtypes import Array
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.runtime.arguments import argument, host_copy

# A flag for each tile, as ``[*batch, *tiles]``; or a function that gives those of a stack.
Where: TypeAlias = Array | Callable[[Any], Any] | None


def parse(where: Any, cores: Grid, tiles: Box, fill: Any) -> Where:
    """Of a mask, only the part under these tiles is read."""
    if where is None:
        return None
    if fill is None:
        raise GeometryError("where skips tiles, whose elements then need a value; pass one, such as fill=0")
    if callable(where):
        return where  # type: ignore[no-any-return]
    mask, spatial = _opened(labels.without(where)), tuple(line.size for line in cores.lines)
    if mask.shape not in (spatial, cores.batch + spatial):
        each = f", or {cores.batch + spatial} for a mask of each image" * bool(cores.batch)
        raise GeometryError(
            f"where has shape {mask.shape}; it needs the image's spatial shape, {spatial}{each}"
        )
    if mask.dtype != bool:
        raise DTypeError(f"where has type {mask.dtype}; pass booleans, such as mask > 0")
    return np.broadcast_to(_flags(mask, cores.lines, tiles), cores.batch + cores.counts)


def _opened(mask: Any) -> storage.Stored:
    arrays.check_sized(mask, "where")
    if not storage.is_stored(mask):
        _, adapter, view = argument(detour.reachable(mask), "where")
        mask = adapter.to_host(view)
    return storage.Stored(mask, "where")


def _flags(mask: storage.Stored, lines: tuple[Line, ...], tiles: Box) -> Array:
    """The mask is read a block of rows at a time."""
    axis = mask.ndim - len(lines)
    flags = np.zeros((*mask.shape[:axis], *(line.tiles for line in lines)), bool)
    if not all(tiles) or not flags.size:
        return flags
    rows, *rest = (line.inside(line.cells(each)) for line, each in zip(lines, tiles, strict=True))
    images = tuple(map(range, mask.shape[:axis]))
    row_bytes = math.prod(map(len, (*images, *rest)))
    for block in itertools.starmap(range, itertools.pairwise(mask.blocks(axis, rows, row_bytes))):
        box, touching = (block, *rest), (lines[0].touching(block), *tiles[1:])
        part = mask[slices((*images, *box))]
        for dim in reversed(range(len(lines))):
            part = _any_under(part, axis + dim, lines[dim], box[dim], touching[dim])
        flags[slices((*images, *touching))] |= part
    return flags


def _any_under(mask: Array, axis: int, line: Line, elements: range, tiles: range) -> Array:
    """Along one axis, from these elements to these tiles. Each stretch between two borders is read once."""
    starts = (
        np.minimum(line.first + line.stride * np.arange(tiles.start, tiles.stop), line.last) - elements.start
    )
    ends = np.clip([starts, starts + line.kernel], 0, len(elements))
    borders = np.union1d(ends, [0, len(elements)])
    found = np.logical_or.reduceat(mask, borders[:-1], axis) if elements else mask
    running = np.insert(found.cumsum(axis), 0, 0, axis)
    before, through = (running.take(np.searchsorted(borders, each), axis) for each in ends)
    return np.asarray(through > before)


def answered(answer: Any, count: int) -> Array:
    """What a function returned for a stack of so many tiles."""
    flags = None if answer is None else host_copy(detour.reachable(answer), "the result of where")
    if flags is None or flags.shape != (count,) or flags.dtype != bool:
        what = None if flags is None else f"{flags.dtype} of shape {flags.shape}"
        raise GeometryError(
            f"where was given {count} tile(s) and returned {what}; it must return one bool for each"
        )
    return flags
