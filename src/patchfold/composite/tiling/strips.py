"""A run of overlapping tiles as parts that do not overlap, in an order that keeps each element's."""

from collections.abc import Iterator
from typing import NamedTuple

from patchfold.composite.tiling.grid import Line
from patchfold.core.view import View, repeated, sliced


class Strip(NamedTuple):
    """The same taps of some tiles."""

    tiles: range
    taps: range


def strips(line: Line, tiles: range, may_overlap: bool = False) -> Iterator[Strip]:
    """Tile by tile, cut to the image; or, if that is fewer, a stride's width of all whole tiles at a time."""
    inner = range(line.starting_from(0), line.starting_from(line.size - line.kernel + 1))
    whole = range(max(tiles.start, inner.start), min(tiles.stop, inner.stop))
    starts = range(0, line.kernel, line.kernel if may_overlap else line.stride)
    if len(whole) <= len(starts):
        whole = range(tiles.stop, tiles.stop)
    yield from _singly(line, range(tiles.start, whole.start))
    if whole:
        for start in reversed(starts):  # On any one element, ascending tiles are descending taps.
            yield Strip(whole, range(start, min(start + starts.step, line.kernel)))
    yield from _singly(line, range(whole.stop, tiles.stop))


def _singly(line: Line, tiles: range) -> Iterator[Strip]:
    for tile in tiles:
        if taps := line.taps_inside(tile):
            yield Strip(range(tile, tile + 1), taps)


def under(image: View, dim: int, line: Line, strip: Strip) -> View:
    """The elements that a strip covers, with ``dim`` made into two: its tiles and its taps."""
    elements = shifted(strip.taps, line.start(strip.tiles.start))
    return repeated(sliced(image, dim, elements), dim, len(strip.tiles), line.stride * image.strides[dim])


def shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)
