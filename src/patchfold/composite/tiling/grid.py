"""Where the tiles lie, and the order and the batches in which they are taken."""

import bisect
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from patchfold.core.geometry import Axis
from patchfold.core.padding import inside
from patchfold.core.window import Shape, WindowOptions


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


class Run(NamedTuple):
    """Neighbouring tiles of one image, evenly spaced along its last axis."""

    image: Shape
    tiles: tuple[range, ...]  # All but the last hold one.
    slots: range  # in the batch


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

    def batches(self, size: int) -> Iterator[list[Run]]:
        """All tiles in row-major order, ``size`` at a time."""
        runs: list[Run] = []
        filled, line = 0, self.lines[-1]
        for index in itertools.product(*map(range, (*self.batch, *self.counts[:-1]))):
            image, row = index[: len(self.batch)], [range(at, at + 1) for at in index[len(self.batch) :]]
            for left in line.evenly(range(line.tiles)):
                while left:
                    taken, left = left[: size - filled], left[size - filled :]
                    runs.append(Run(image, (*row, taken), range(filled, filled + len(taken))))
                    filled += len(taken)
                    if filled == size:
                        yield runs
                        runs, filled = [], 0
        if runs:
            yield runs
