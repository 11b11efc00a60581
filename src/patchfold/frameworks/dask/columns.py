"""How the columns are chunked. A block is a range of each batch axis, of channels, and of windows."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import dask
from dask.utils import parse_bytes

from patchfold.core.geometry import Geometry
from patchfold.core.window import Shape
from patchfold.frameworks.dask.graph import between, lengths

Groups = list[range]


class Division(NamedTuple):
    batch: list[Groups]
    channels: Groups
    spatial: list[Groups]

    def blocks(self) -> Iterator[tuple[Shape, int, Shape]]:
        """The number of each block's group, on each axis."""
        batch, spatial = ([range(len(groups)) for groups in axes] for axes in (self.batch, self.spatial))
        return itertools.product(
            itertools.product(*batch), range(len(self.channels)), itertools.product(*spatial)
        )


def picked(axes: Sequence[Groups], numbers: Shape) -> list[range]:
    return [groups[number] for groups, number in zip(axes, numbers, strict=True)]


def divided(edges: Iterable[Iterable[int]], counts: Shape) -> list[Groups]:
    """As many axes as there are counts, each cut at its edges."""
    return [between(marks, count) for marks, count in zip(edges, counts, strict=False)]


def largest(axes: Iterable[Groups]) -> int:
    """The size of the largest block."""
    return math.prod(max(lengths(groups)) for groups in axes)


def flattenable(geometry: Geometry, preferred: list[Groups], usual: int, window_bytes: int) -> list[Groups]:
    """Groups of windows each of whose boxes is one range of a flat axis.

    Those are whole along all axes after some axis, and single before it. The first axis is taken that keeps a
    box within the ``usual`` number of windows, or within Dask's configured chunk size.
    """
    windows = geometry.windows
    most = max(1, usual, parse_bytes(dask.config.get("array.chunk-size")) // max(window_bytes, 1))
    dim = next(dim for dim in range(len(windows)) if math.prod(windows[dim + 1 :]) <= most)
    step = most // math.prod(windows[dim + 1 :])
    marks = (mark for group in preferred[dim] for mark in group[::step])
    singles = [between(range(count), count) for count in windows[:dim]]
    return [*singles, between(marks, windows[dim]), *([range(count)] for count in windows[dim + 1 :])]


def flat_ranges(windows: Shape, needs: Sequence[Sequence[range]]) -> list[range]:
    """A product of ranges of windows, on the flat axis."""
    dim = len(windows) - 1
    while dim and sum(map(len, needs[dim])) == windows[dim]:
        dim -= 1
    inner = math.prod(windows[dim + 1 :])
    starts = [0]
    for count, ranges in zip(windows[:dim], needs, strict=False):
        starts = [start * count + window for start in starts for kept in ranges for window in kept]
    return [
        range((start * windows[dim] + kept.start) * inner, (start * windows[dim] + kept.stop) * inner)
        for start in starts
        for kept in needs[dim]
    ]


def chunks_of(geometry: Geometry, division: Division) -> list[Shape]:
    window, batch = geometry.window, [lengths(groups) for groups in division.batch]
    windows = [lengths(groups) for groups in division.spatial]
    if window.layout == "patches":
        return list(
            window.join([*batch, *windows], lengths(division.channels), [(k,) for k in window.kernel])
        )
    *entries, last = (len(group) * math.prod(window.kernel) for group in division.channels)
    pair = [(*entries, last + window.append_ones), tuple(map(math.prod, itertools.product(*windows)))]
    return [*batch, *(pair if window.layout == "columns" else pair[::-1])]


def index_of(geometry: Geometry, division: Division, batch: Shape, channel: int, spatial: Shape) -> Shape:
    if geometry.window.layout == "patches":
        return geometry.window.join((*batch, *spatial), channel, [0] * len(spatial))
    flat = 0
    for groups, number in zip(division.spatial, spatial, strict=True):
        flat = flat * len(groups) + number
    return (*batch, channel, flat) if geometry.window.layout == "columns" else (*batch, flat, channel)
