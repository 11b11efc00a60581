"""From an image to stacks of tiles."""

import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from patchfold.composite.tiling import pieces
from patchfold.composite.tiling.grid import Grid, Line, Run
from patchfold.core import dtypes
from patchfold.core.dtypes import Array
from patchfold.core.geometry import Axis
from patchfold.core.protocols import Argument
from patchfold.core.view import HOST, View, array_at, contiguous_strides, moved, repeated, sliced
from patchfold.core.window import Shape
from patchfold.runtime.arguments import allocate, argument

# Rows of tiles that start on a cache line are written and read faster.
_LINE = 64


class Source(Protocol):
    def rows(self, image: Shape, line: Line, tiles: range) -> tuple[View, Line, range]:
        """Enough of an image for these tiles of its first axis; and that axis and the tiles within it."""


class InMemory:
    def __init__(self, view: View, grid: Grid) -> None:
        self.view = pieces.channels_first(view, grid.window)

    def rows(self, image: Shape, line: Line, tiles: range) -> tuple[View, Line, range]:
        return pieces.one_image(self.view, image), line, tiles


class Cutter:
    """The function may change or keep its tiles. On the host their memory is reused once it lets go."""

    def __init__(self, source: Source, like: Argument, grid: Grid, pad_value: bytes) -> None:
        self.source, self.like, self.grid, self.pad_value = source, like, grid, pad_value
        self.dtype = dtypes.native(like.view.dtype)
        self._along = functools.lru_cache(1024)(functools.partial(_along, grid.window.pad_mode))
        self._memory: Array | None = None
        self._lent: Callable[[], Any] = lambda: None

    def stack(self, runs: list[Run]) -> Any:
        stack = self._empty(self.grid.stack_shape(runs[-1].slots.stop if runs else 0))
        for run in runs:
            self._cut(run, stack)
        return self.like.adapter.result(stack, self.like.array)

    def _empty(self, shape: Shape) -> View:
        adapter, size = self.like.adapter, math.prod(shape) * self.dtype.itemsize
        if self.like.view.device != HOST or adapter.namespace is None or not size:
            return allocate(self.like, shape, self.dtype)
        if self._memory is None or self._memory.size < size + _LINE or self._lent() is not None:
            self._memory = allocate(argument(np.empty(0), "x"), (size + _LINE,), np.dtype("u1")).owner
        # Every view of the tiles keeps this object alive.
        loan, address = self._memory[:], -(-self._memory.ctypes.data // _LINE) * _LINE
        self._lent = weakref.ref(loan)
        tiles = array_at(address, shape, contiguous_strides(shape, self.dtype.itemsize), self.dtype, loan)
        return adapter.view(adapter.from_host(tiles, self.like.view), "x")

    def _cut(self, run: Run, stack: View) -> None:
        """Fills the run's slots of the stack."""
        grid = self.grid
        image, first_line, first_tiles = self.source.rows(run.image, grid.lines[0], run.tiles[0])
        lines, tiles = (first_line, *grid.lines[1:]), (first_tiles, *run.tiles[1:])
        kept, axes = zip(*map(self._along, lines, tiles), strict=True)
        cols = moved(sliced(pieces.channels_first(stack, grid.window), 0, run.slots), 0, 1)
        for _ in axes[1:]:
            cols = repeated(cols, 1, 1)
        pieces.unfold(sliced(image, 1, *kept), cols, axes, grid.window.pad_mode, self.pad_value)


def _along(pad_mode: str, line: Line, tiles: range) -> tuple[range, Axis]:
    """With only the elements that it reads, a run has the geometry of most others, and shares their plan."""
    cells = line.cells(tiles)
    elements = line.inside(cells)
    if len(elements) < len(cells) and pad_mode != "constant":
        elements = range(line.size)
    return elements, line.axis(tiles, elements)
