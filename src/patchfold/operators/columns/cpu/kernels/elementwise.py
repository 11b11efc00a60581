"""The fallback kernels: one element at a time, for any strides, geometry and options.

for each piece of up to RESULTS_PER_ITEM results along the innermost dimension:
    for each result:  find its source (im2col), or gather all that lands on it (col2im)
"""

from collections.abc import Iterator
from typing import NamedTuple

from patchfold.codegen import axes
from patchfold.codegen.axes import Window
from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Tiling, locate
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Condition, Index, every, total
from patchfold.codegen.walks import Lattice, Spanning
from patchfold.core.dtypes import DType
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.pad_value import PadValue
from patchfold.operators.columns.folding import Folder, FoldTypes, Tally

# Enough results to hide the divisions that locate a piece.
RESULTS_PER_ITEM = 1024


class PlaneStrides(NamedTuple):
    image: Index
    cols: Index
    bias: Index


class AxisStrides(NamedTuple):
    shape: Window
    image: Index
    tap: Index
    window: Index
    weight: Index
    walk: Lattice | Spanning | None = None  # of a classic algorithm


class Grid(NamedTuple):
    """The dimensions of the result, outermost first."""

    loops: tuple[Loop, ...]
    counts: tuple[Index, ...]
    starts: tuple[Index, ...]

    def points(self, b: VectorBuilder, frame: ColumnsFrame) -> Iterator[dict[Loop, Index]]:
        *around, length = self.counts
        tilings = [*(Tiling(count, 1) for count in around), Tiling(length, RESULTS_PER_ITEM)]
        for item in frame.claimed(b):
            *outer, piece = locate(b, item, tilings)
            for inner in b.loop(piece.start, piece.start + piece.size):
                indices = [*(each.start for each in outer), inner]
                yield {
                    loop: start + at for loop, start, at in zip(self.loops, self.starts, indices, strict=True)
                }


class UnfoldElementwise(NamedTuple):
    image: DType
    cols: DType
    pad_mode: str
    pad_value: PadValue
    planes: tuple[PlaneStrides, ...]
    axes: tuple[AxisStrides, ...]
    grid: Grid

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        padding = self.pad_value.element(b, self.cols)
        for at in self.grid.points(b, frame):
            source = frame.image + total(at[Loop("plane", i)] * p.image for i, p in enumerate(self.planes))
            target = frame.cols + total(at[Loop("plane", i)] * p.cols for i, p in enumerate(self.planes))
            inside = []
            for index, axis in enumerate(self.axes):
                tap, window, shape = at[Loop("tap", index)], at[Loop("window", index)], axis.shape
                position = window * shape.stride + tap * shape.dilation - shape.before
                if self.pad_mode == "constant":
                    inside.append(b.within(position, shape.size))
                else:
                    position = axes.source(b, position, shape.size, self.pad_mode, shape.near)
                source += position * axis.image
                target = target + tap * axis.tap + window * axis.window
            element = b.variable(padding)
            with b.when(every(inside)):
                element.set(memory.load(b, source, self.image))
            memory.store(b, target, self.cols, element.get())


class VectorPlane(NamedTuple):
    """A plane that is taken a vector at a time, so that one search for entries serves several results."""

    dim: int
    size: Index
    lanes: int


class FoldElementwise(NamedTuple):
    types: FoldTypes
    pad_mode: str
    planes: tuple[PlaneStrides, ...]
    axes: tuple[AxisStrides, ...]
    grid: Grid
    vectored: VectorPlane | None

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        types, folder = self.types, Folder(b, self.types)
        lanes = self.vectored.lanes if self.vectored else 1
        step = self.planes[self.vectored.dim] if self.vectored else PlaneStrides(0, 0, 0)
        for at in self.grid.points(b, frame):
            planes = [(self._first(b, at, dim), plane) for dim, plane in enumerate(self.planes)]
            element = [at[Loop("element", index)] for index in range(len(self.axes))]
            cols = frame.cols + total(index * plane.cols for index, plane in planes)
            tally = Tally(folder, lanes)
            for cell in axes.cells(b, element, [axis.shape for axis in self.axes], self.pad_mode):
                own = tally if self.pad_mode == "constant" else Tally(folder, lanes)
                for entry, weight_at in self._entries(b, cell, cols, frame.weights):
                    weight = None
                    if types.weights is not None:
                        weight = folder.weight(memory.load(b, weight_at, types.weights))
                    bits = memory.load(b, entry, types.cols, lanes, step.cols)
                    own.add(folder.contribution(bits, weight), folder.share(weight))
                if own is not tally:
                    tally.absorb(own)
            target = frame.image + total(index * plane.image for index, plane in planes)
            target += total(index * axis.image for index, axis in zip(element, self.axes, strict=True))
            bias_at = frame.bias + total(index * plane.bias for index, plane in planes)
            bias = None if types.bias is None else memory.load(b, bias_at, types.bias, lanes, step.bias)
            old = memory.load(b, target, types.image) if types.arithmetic.accumulate else None
            memory.store(b, target, types.image, tally.finish(bias, old), step.image)

    def _first(self, b: VectorBuilder, at: dict[Loop, Index], dim: int) -> Index:
        """The first index along a plane. The last vector overlaps its neighbour."""
        index, vectored = at[Loop("plane", dim)], self.vectored
        if vectored is None or vectored.dim != dim:
            return index
        return b.minimum(index * vectored.lanes, vectored.size - vectored.lanes)

    def _entries(
        self,
        b: VectorBuilder,
        cell: list[Index],
        entry: Index,
        weight: Index,
        index: int = 0,
        valid: Condition = True,
    ) -> Iterator[tuple[Index, Index]]:
        """Loop over the addresses of the entries that land on a cell, and of their weights."""
        if index == len(self.axes):
            with b.when(valid):
                yield entry, weight
            return
        axis = self.axes[index]
        for tap, window, hits, *_ in (axis.walk or axis.shape.lattice).contributions(b, cell[index]):
            step = tap * axis.tap + window * axis.window
            yield from self._entries(
                b, cell, entry + step, weight + tap * axis.weight, index + 1, valid & hits
            )
