"""A run of overlapping tiles as parts that do not overlap, in an order that keeps each element's."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from patchfold.composite.tiling.grid import Line, shifted

# Every row of tiles asks the same of the later axes, and every image of one size the same of all.
_COVERS_KEPT = 2048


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


class Part(NamedTuple):
    """A strip, and where it lands."""

    element: int  # under its first tap
    tile: int  # its first
    tap: int
    size: tuple[int, int]  # how many tiles and taps
    # With only the tiles that overlap it, a strip looks like most others, and shares their weights.
    nearby: tuple[Line, Strip]


class Cover(NamedTuple):
    """By a run of tiles along one axis."""

    elements: range
    parts: tuple[Part, ...]


@functools.lru_cache(_COVERS_KEPT)
def cover(line: Line, tiles: range, may_overlap: bool) -> Cover:
    parts = (_part(line, strip) for strip in strips(line, tiles, may_overlap))
    return Cover(line.inside(line.cells(tiles)), tuple(parts))


def _part(line: Line, strip: Strip) -> Part:
    (tiles, taps), elements = strip, line.inside(line.cells(strip.tiles))
    near = line.touching(elements)
    nearby = line.part(elements, near), Strip(shifted(tiles, -near.start), taps)
    return Part(
        line.start(tiles.start) + taps.start, tiles.start, taps.start, (len(tiles), len(taps)), nearby
    )
