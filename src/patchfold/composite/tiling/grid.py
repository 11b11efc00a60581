"""Where the tiles lie, and where a result's pieces do."""

import bisect
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, TypeAlias

from patchfold.core.geometry import Axis
from patchfold.core.padding import inside
from patchfold.core.window import Shape, WindowOptions

# A range of each of some axes.
Box: TypeAlias = tuple[range, ...]


class Line(NamedTuple):
    """The tiles along one axis: evenly spaced, except that the last may be closer. Cells include padding."""

    size: int
    kernel: int
    stride: int
    first: int  # the cell at which the first tile starts; negative on padding
    tiles: int
    last: int

    def start(self, tile: int) -> int:
        return self.last if tile == self.tiles - 1 else self.first + tile * self.stride

    def cells(self, tiles: range) -> range:
        return range(self.start(tiles[0]), self.start(tiles[-1]) + self.kernel)

    def inside(self, cells: range) -> range:
        return inside(cells, self.size)

    def taps_inside(self, tile: int) -> range:
        start = self.start(tile)
        return range(max(0, -start), min(self.kernel, self.size - start))

    def evenly(self, tiles: range) -> list[range]:
        """These tiles, as runs with even spacing."""
        if len(tiles) > 1 and self.start(tiles[-1]) - self.start(tiles[-2]) != self.stride:
            return [tiles[:-1], tiles[-1:]]
        return [tiles] if tiles else []

    def starting_from(self, cell: int) -> int:
        """The first tile that starts no earlier."""
        return bisect.bisect_left(range(self.tiles), cell, key=self.start)

    def touching(self, elements: range) -> range:
        return range(self.starting_from(elements.start - self.kernel + 1), self.starting_from(elements.stop))

    def part(self, elements: range, tiles: range) -> "Line":
        """The line of some of the elements and tiles."""
        first, last = (self.start(tile) - elements.start for tile in (tiles.start, tiles.stop - 1))
        return Line(len(elements), self.kernel, self.stride, first, len(tiles), last)

    def axis(self, tiles: range, elements: range) -> Axis:
        """The geometry of an even run of tiles over some of the elements."""
        cells = self.cells(tiles)
        # The stride of a single tile must not make the kernel, or a second window.
        stride = self.stride if len(tiles) > 1 else self.kernel
        return Axis(
            len(elements), self.kernel, stride, 1, elements.start - cells.start, cells.stop - elements.stop
        )

    def widened(self, halo: int) -> "Line":
        """With so many more cells on both sides of each tile."""
        return self._replace(kernel=self.kernel + 2 * halo, first=self.first - halo, last=self.last - halo)


class Grid(NamedTuple):
    window: WindowOptions  # for the order of the axes and the pad mode
    batch: Shape
    channels: int
    lines: tuple[Line, ...]

    @property
    def shape(self) -> Shape:
        return self.window.join(self.batch, self.channels, [line.size for line in self.lines])

    @property
    def kernel(self) -> Shape:
        return tuple(line.kernel for line in self.lines)

    @property
    def counts(self) -> Shape:
        return tuple(line.tiles for line in self.lines)

    @property
    def total(self) -> int:
        return math.prod((*self.batch, *self.counts))

    def stack_shape(self, *leading: int) -> Shape:
        return self.window.join(leading, self.channels, self.kernel)

    def layout(self, batch: Box, spatial: Box) -> "Layout":
        axes = self.window.spatial_axes(len(self.shape))
        return Layout(self.shape, self.window.join(batch, range(self.channels), spatial), len(batch), axes)


class Layout(NamedTuple):
    """Of a result. It is made a piece at a time: some rows of a group of images."""

    shape: Shape  # of the whole
    box: Box  # the part that is computed
    batch_axes: int
    spatial: range  # the axes that the tiles lie along; the first one counts the rows

    @property
    def part(self) -> Shape:
        return tuple(map(len, self.box))

    def piece(self, group: Box, rows: range) -> Box:
        """Where in the whole it lies. ``rows`` count from the first of the part."""
        box, axis = [*group, *self.box[len(group) :]], self.spatial.start
        box[axis] = box[axis][rows.start : rows.stop]
        return tuple(box)


def shifted(indices: range, by: int) -> range:
    return range(indices.start + by, indices.stop + by)


def within(inner: Sequence[range], outer: Sequence[range]) -> Box:
    """The same indices, counted from the corner of ``outer``."""
    return tuple(shifted(part, -whole.start) for part, whole in zip(inner, outer, strict=False))


def slices(box: Iterable[range]) -> tuple[slice, ...]:
    return tuple(slice(part.start, part.stop) for part in box)
