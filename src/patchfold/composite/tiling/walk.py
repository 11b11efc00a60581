"""The order and the batches in which tiles are taken.

Images that share stored chunks form a group, and move down their rows together. Within an image the order is
row-major.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from patchfold.composite.tiling.grid import Box, Line, shifted, slices
from patchfold.core.dtypes import Array
from patchfold.core.window import Shape


class Front(NamedTuple):
    """All earlier groups are done, and so are this group's tiles above this row of tiles."""

    group: Box
    row: int


class Run(NamedTuple):
    """Neighbouring tiles of one image, evenly spaced along its last axis."""

    image: Shape
    tiles: Box  # All but the last hold one.
    slots: range  # in the batch
    front: Front


class Walk(NamedTuple):
    groups: tuple[list[range], ...]  # along each batch axis
    tiles: Box
    last: Line
    size: int  # of a batch
    chosen: Array | None = None  # ``[*batch, *tiles]``: whether each is taken
    skips: bool = False  # Some tiles may not be merged.

    @staticmethod
    def over_all(batch: Shape, lines: Sequence[Line], size: int) -> "Walk":
        groups = tuple([range(at, at + 1) for at in range(count)] for count in batch)
        return Walk(groups, tuple(range(line.tiles) for line in lines), lines[-1], size)

    @property
    def most_images(self) -> int:
        """In one group."""
        return math.prod(max(map(len, groups), default=1) for groups in self.groups)

    def batches(self) -> Iterator[list[Run]]:
        runs: list[Run] = []
        filled, size = 0, self.size
        for front, image, row, left in self._stretches():
            while left:
                taken, left = left[: size - filled], left[size - filled :]
                reached = front or Front(tuple(range(at, at + 1) for at in image), taken.start)
                runs.append(Run(image, (*row, taken), range(filled, filled + len(taken)), reached))
                filled += len(taken)
                if filled == size:
                    yield runs
                    runs, filled = [], 0
        if runs:
            yield runs

    def _stretches(self) -> Iterator[tuple[Front | None, Shape, Box, range]]:
        """Runs of any length. One signal on its own has no front, since that moves with each batch."""
        for front, image, row, tiles in self._rows():
            parts = [tiles]
            if self.chosen is not None:
                flags = self.chosen[image][slices((*row, tiles))].ravel()
                parts = [shifted(part, tiles.start) for part in stretches(flags)]
            for part in parts:
                for even in self.last.evenly(part):
                    yield front, image, row, even

    def _rows(self) -> Iterator[tuple[Front | None, Shape, Box, range]]:
        *outer, last = self.tiles
        singles = [[range(at, at + 1) for at in tiles] for tiles in outer]
        for group in itertools.product(*self.groups):
            if outer:
                for first in singles[0]:
                    front = Front(group, first.start)
                    for image in itertools.product(*group):
                        for rest in itertools.product(*singles[1:]):
                            yield front, image, (first, *rest), last
            elif math.prod(map(len, group)) == 1:
                yield None, tuple(each.start for each in group), (), last
            else:
                for start in last[:: self.size]:
                    for index in itertools.product(*group):
                        yield Front(group, start), index, (), range(start, min(start + self.size, last.stop))


def stretches(flags: Array) -> list[range]:
    """Of consecutive true entries."""
    changes = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return list(map(range, changes[::2], changes[1::2]))


def selected(runs: Sequence[Run], keep: Array, packed: bool) -> list[Run]:
    """The tiles of a batch for which ``keep`` is true. If ``packed``, the others have left the stack."""
    kept, filled = [], 0
    for image, (*row, tiles), slots, front in runs:
        for part in stretches(keep[slots.start : slots.stop]):
            place = range(filled, filled + len(part)) if packed else shifted(part, slots.start)
            kept.append(Run(image, (*row, shifted(part, tiles.start)), place, front))
            filled += len(part)
    return kept


def count(runs: Sequence[Run]) -> int:
    return runs[-1].slots.stop if runs else 0


def starts(runs: Sequence[Run], lines: Sequence[Line]) -> Array:
    """``[tiles, batch axes + rank]``: each tile's image and first cell."""
    table = np.empty((count(runs), len(runs[0].image) + len(lines)), np.int64)
    for image, tiles, slots, _ in runs:
        rows = table[slots.start : slots.stop]
        rows[:] = (*image, *(line.start(each.start) for line, each in zip(lines, tiles, strict=True)))
        rows[:, -1] += lines[-1].stride * np.arange(len(slots))
    return table
