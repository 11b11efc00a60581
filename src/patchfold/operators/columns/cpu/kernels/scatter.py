"""The classic scatter col2im: for each plane, window and tap, add the entry onto the element under it.

The sums go to a plane of scratch, not to the image, so that they round as every other schedule's do.
"""

from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Tiling, locate
from patchfold.codegen.values import Index, dot, every, total
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.elementwise import AxisStrides, PlaneStrides
from patchfold.operators.columns.folding import Folder, FoldTypes


class Scatter(NamedTuple):
    types: FoldTypes
    planes: tuple[PlaneStrides, ...]
    axes: tuple[AxisStrides, ...]
    counts: tuple[Index, ...]  # of the planes
    pitches: tuple[Index, ...]  # of the axes, in scratch
    plane_bytes: Index

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        folder = Folder(b, self.types)
        for item in frame.claimed(b):
            pieces = locate(b, item, [Tiling(count, 1) for count in self.counts])
            starts = [piece.start for piece in pieces]
            image, cols, bias = (
                base + dot(starts, [plane[side] for plane in self.planes])
                for side, base in enumerate((frame.image, frame.cols, frame.bias))
            )
            memory.fill(b, frame.scratch, self.plane_bytes, b.constant(0, folder.kind))
            self._scatter(b, folder, cols, frame.scratch)
            self._finish(b, folder, frame.scratch, image, bias)

    def _scatter(self, b: VectorBuilder, folder: Folder, cols: Index, totals: Index) -> None:
        for windows in b.nest([axis.shape.windows for axis in self.axes]):
            for taps in b.nest([axis.shape.kernel for axis in self.axes]):
                steps = list(zip(windows, taps, self.axes, strict=True))
                positions = [o * x.shape.stride + k * x.shape.dilation - x.shape.before for o, k, x in steps]
                inside = (b.within(at, x.shape.size) for at, x in zip(positions, self.axes, strict=True))
                with b.when(every(inside)):
                    source = cols + total(o * axis.window + k * axis.tap for o, k, axis in steps)
                    entry = memory.load(b, source, self.types.cols)
                    place = totals + dot(positions, self.pitches)
                    b.store(place, b.load(place, folder.kind) + folder.contribution(entry, None))

    def _finish(self, b: VectorBuilder, folder: Folder, totals: Index, image: Index, bias_at: Index) -> None:
        types = self.types
        for element in b.nest([axis.shape.size for axis in self.axes]):
            place = totals + dot(element, self.pitches)
            target = image + total(at * axis.image for at, axis in zip(element, self.axes, strict=True))
            bias = None if types.bias is None else memory.load(b, bias_at, types.bias)
            old = memory.load(b, target, types.image) if types.arithmetic.accumulate else None
            memory.store(b, target, types.image, folder.finish(b.load(place, folder.kind), None, bias, old))
