"""From an image to stacks of tiles."""

import functools
import math
import operator
import weakref
from collections.abc import Callable, Hashable
from typing import Any, Protocol

import numpy as np

from patchfold.composite.tiling import pieces
from patchfold.composite.tiling.grid import Box, Grid, Line
from patchfold.composite.tiling.walk import Run
from patchfold.core.dtypes import Array, DType
from patchfold.core.geometry import Axis
from patchfold.core.protocols import Argument
from patchfold.core.view import (
    HOST,
    MAX_ALIGNMENT,
    View,
    array_at,
    contiguous_strides,
    moved,
    repeated,
    sliced,
)
from patchfold.core.window import Shape
from patchfold.runtime.arguments import allocate, argument

# Rows of tiles that start on a cache line are written and read faster.
_LINE = 64
# Every row of tiles asks the same of the later axes, and every image of one size the same of all.
_AXES_KEPT = 2048


class Source(Protocol):
    def around(self, run: Run) -> tuple[View, tuple[Line, ...], Box]:
        """Enough of an image for this run; and the lines and the run's tiles within that."""


class InMemory:
    def __init__(self, view: View, grid: Grid) -> None:
        self.lines = grid.lines
        self._image = functools.lru_cache(1)(
            functools.partial(pieces.one_image, pieces.channels_first(view, grid.window))
        )

    def around(self, run: Run) -> tuple[View, tuple[Line, ...], Box]:
        return self._image(run.image), self.lines, run.tiles


class Stacks:
    """The function may change or keep its tiles. On the host their memory is reused once it lets go."""

    def __init__(self, like: Argument) -> None:
        self.like = like
        self._memory: Array | None = None
        self._lent: Callable[[], Any] = lambda: None

    def __call__(self, shape: Shape, dtype: DType) -> View:
        adapter, size = self.like.adapter, math.prod(shape) * dtype.itemsize
        if self.like.view.device != HOST or adapter.namespace is None or not size:
            return allocate(self.like, shape, dtype)
        if self._memory is None or self._memory.size < size + _LINE or self._lent() is not None:
            self._memory = allocate(argument(np.empty(0), "x"), (size + _LINE,), np.dtype("u1")).owner
        # Every view of the tiles keeps this object alive.
        loan, address = self._memory[:], -(-self._memory.ctypes.data // _LINE) * _LINE
        self._lent = weakref.ref(loan)
        tiles = array_at(address, shape, contiguous_strides(shape, dtype.itemsize), dtype, loan)
        return adapter.view(adapter.from_host(tiles, self.like.view), "x")


class Cutter:
    """Most runs differ only in their addresses, so views are made for the first of each kind alone."""

    def __init__(self, source: Source, grid: Grid, pad_value: bytes) -> None:
        self.source, self.window, self.pad_value = source, grid.window, pad_value
        self._along = functools.partial(_along, grid.window.pad_mode)
        self._launches: dict[Hashable, Callable[[list[int], Any], None]] = {}

    def cut(self, run: Run, stack: View) -> None:
        """Fills the run's slots of a contiguous stack."""
        image, lines, tiles = self.source.around(run)
        starts, axes = zip(*map(self._along, lines, tiles), strict=True)
        strides = image.signature.strides
        source = image.address + sum(map(operator.mul, starts, strides[1:]))
        target = stack.address + run.slots.start * stack.signature.strides[0]
        launch = self._launches.get(key := (axes, strides, source % MAX_ALIGNMENT, target % MAX_ALIGNMENT))
        if launch is None:
            part = sliced(
                image, 1, *(range(at, at + axis.size) for at, axis in zip(starts, axes, strict=True))
            )
            cols = moved(sliced(pieces.channels_first(stack, self.window), 0, run.slots), 0, 1)
            for _ in axes[1:]:
                cols = repeated(cols, 1, 1)
            unfold = pieces.unfolding(
                part.signature, cols.signature, axes, self.window.pad_mode, self.pad_value
            )
            launch = self._launches[key] = unfold.by_address()
        launch([source, target], image.stream)


@functools.lru_cache(_AXES_KEPT)
def _along(pad_mode: str, line: Line, tiles: range) -> tuple[int, Axis]:
    """With only the elements that it reads, a run has the geometry of most others, and shares their plan."""
    cells = line.cells(tiles)
    elements = line.inside(cells)
    if len(elements) < len(cells) and pad_mode != "constant":
        elements = range(line.size)
    return elements.start, line.axis(tiles, elements)
