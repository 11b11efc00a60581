"""From a stored image to the band of rows that a run of tiles is cut from.

The image is read in blocks: some rows of a group of images, as wide as the region. A block is kept until no
tile needs it. Of its chunks, those under skipped tiles alone are left unread.
"""

import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from patchfold.composite.tiling import pieces, storage
from patchfold.composite.tiling.grid import Box, Grid, Line, slices, within
from patchfold.composite.tiling.walk import Front, Run, Walk, stretches
from patchfold.core.dtypes import Array
from patchfold.core.padding import source_of
from patchfold.core.view import View, host_view


class Reader:
    """A `cutting.Source`."""

    def __init__(self, stored: storage.Stored, grid: Grid, pad_value: bytes, walk: Walk) -> None:
        self.stored, self.grid, self.walk, self.mode = stored, grid, walk, grid.window.pad_mode
        self.pad_value, self.axes = (
            np.frombuffer(pad_value, stored.dtype),
            grid.window.spatial_axes(stored.ndim),
        )
        self.spans = [
            _span(line, tiles, self.mode) for line, tiles in zip(grid.lines, walk.tiles, strict=True)
        ]
        self.lines = [
            line.part(span, range(line.tiles)) for line, span in zip(grid.lines, self.spans, strict=True)
        ]
        row_bytes = (
            walk.most_images * grid.channels * math.prod(map(len, self.spans[1:])) * stored.dtype.itemsize
        )
        if walk.chosen is None:
            self.edges = stored.blocks(self.axes.start, self.spans[0], row_bytes, grid.lines[0].kernel)
        else:
            first, *others = map(self._chunk_edges, range(len(self.spans)))
            self.edges = storage.edges(first, self.spans[0], most=storage.most_rows(row_bytes))
            self.chunks = [list(itertools.starmap(range, itertools.pairwise(each))) for each in others]
            self.readers = [
                [self._readers(dim, chunk) for chunk in each] for dim, each in enumerate(self.chunks, 1)
            ]
        self.blocks: dict[tuple[Box, range], Array] = {}
        self.latest: tuple[Any, View] | None = None

    def around(self, run: Run) -> tuple[View, tuple[Line, ...], Box]:
        line, (tiles, *rest) = self.grid.lines[0], run.tiles
        cells = line.cells(tiles)
        if self.latest is None or self.latest[0] != (run.image, cells):
            self.latest = None
            self._forget(run.front)
            band = host_view(self._band(run, cells))
            self.latest = (run.image, cells), pieces.channels_first(band, self.grid.window)
        return self.latest[1], (line.part(cells, tiles), *self.lines[1:]), (range(len(tiles)), *rest)

    def _forget(self, front: Front) -> None:
        line = self.grid.lines[0]
        needed = _read(line, line.cells(range(front.row, self.walk.tiles[0].stop)), self.mode)
        self.blocks = {
            (group, rows): block
            for (group, rows), block in self.blocks.items()
            if group == front.group and _meets(needed, rows)
        }

    def _band(self, run: Run, cells: range) -> Array:
        """These rows of the padded image."""
        window, group, dim = self.grid.window, run.front.group, self.axes.start - len(run.image)
        image = tuple(at - each.start for at, each in zip(run.image, group, strict=True))
        sources = source_of(np.arange(cells.start, cells.stop), self.grid.lines[0].size, self.mode)
        shape = window.join((), self.grid.channels, (len(cells), *map(len, self.spans[1:])))
        band = np.empty(shape, self.stored.dtype)
        by_row = np.moveaxis(band, dim, 0)
        by_row[sources < 0] = self.pad_value
        for number in np.unique(np.searchsorted(self.edges, sources[sources >= 0], "right")).tolist():
            rows = range(self.edges[number - 1], self.edges[number])
            if (group, rows) not in self.blocks:
                self.blocks[group, rows] = self._block(group, rows)
            here = np.flatnonzero((sources >= rows.start) & (sources < rows.stop))
            block = np.moveaxis(self.blocks[group, rows][image], dim, 0)
            by_row[_as_slice(here)] = block[_as_slice(sources[here] - rows.start)]
        return band

    def _block(self, group: Box, rows: range) -> Array:
        def box(rest: Any) -> Box:
            return self.grid.window.join(group, range(self.grid.channels), (rows, *rest))

        whole = box(self.spans[1:])
        parts = list(map(box, self._wanted(group, rows))) if all(whole) else []
        if parts == [whole]:
            return self.stored[slices(whole)]
        block = np.empty(list(map(len, whole)), self.stored.dtype)
        for part in parts:
            block[slices(within(part, whole))] = self.stored[slices(part)]
        return block

    def _wanted(self, group: Box, rows: range) -> Iterator[Box]:
        """The parts of a block that some chosen tile reads, along the later axes."""
        wanted: Any = np.True_
        if self.walk.chosen is not None:
            index: Any = (*slices(group), self._readers(0, rows))
            wanted = self.walk.chosen[index].any(tuple(range(len(group) + 1)))
            for dim, readers in enumerate(self.readers):
                wanted = np.stack([wanted.take(tiles, dim).any(dim) for tiles in readers], dim)
        if wanted.all():
            yield tuple(self.spans[1:])
        elif wanted.any():
            *outer, last = self.chunks
            for place in np.ndindex(wanted.shape[:-1]):
                row = [chunks[at] for chunks, at in zip(outer, place, strict=True)]
                yield from (
                    (*row, range(last[each[0]].start, last[each[-1]].stop))
                    for each in stretches(wanted[place])
                )

    def _chunk_edges(self, dim: int) -> list[int]:
        """An array with no chunks is cut where tiles start and end."""
        line, borders = self.grid.lines[dim], self.stored.borders(self.axes[dim], shards=False)
        if borders is None:
            borders = sorted(
                {line.start(tile) + end for tile in self.walk.tiles[dim] for end in (0, line.kernel)}
            )
        return storage.edges(borders, self.spans[dim])

    def _readers(self, dim: int, elements: range) -> Array:
        """The tiles that read any of these elements, directly or as padding."""
        line, tiles = self.grid.lines[dim], self.walk.tiles[dim]
        inner = line.starting_from(0), line.starting_from(line.size - line.kernel + 1)
        near = {*range(inner[0]), *line.touching(elements), *range(inner[1], line.tiles)}
        cells = ((tile, line.cells(range(tile, tile + 1))) for tile in near if tile in tiles)
        return np.array([tile for tile, each in cells if _meets(_read(line, each, self.mode), elements)], int)


def _read(line: Line, cells: range, pad_mode: str) -> list[range]:
    """The elements that these cells hold or repeat."""
    parts = [line.inside(cells)]
    for padding in (range(cells.start, min(cells.stop, 0)), range(max(cells.start, line.size), cells.stop)):
        if padding and pad_mode != "constant":
            sources = source_of(np.arange(padding.start, padding.stop), line.size, pad_mode)
            parts.append(range(sources.min(), sources.max() + 1))
    return list(filter(None, parts))


def _span(line: Line, tiles: range, pad_mode: str) -> range:
    """Enough of an axis for these tiles. Padding it gives what padding the whole axis does."""
    if not tiles:
        return range(0)
    cells = line.cells(tiles)
    elements = line.inside(cells)
    if pad_mode == "wrap" and elements != cells:
        return range(line.size)
    parts = [elements, *_read(line, cells, pad_mode)]
    return range(min(part.start for part in parts), max(part.stop for part in parts))


def _meets(parts: list[range], other: range) -> bool:
    return any(part.start < other.stop and other.start < part.stop for part in parts)


def _as_slice(indices: Array) -> Any:
    """If they are consecutive, which NumPy copies faster."""
    return slice(indices[0], indices[-1] + 1) if (np.diff(indices) == 1).all() else indices
