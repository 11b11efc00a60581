"""im2col: each thread gathers a few neighbouring entries of the columns, and stores them as one vector.

image     . a b c d .        loads scatter, and the cache gathers them
columns  [. a b c][a b c d][b c d .]
"""

from typing import NamedTuple, cast

from patchfold.codegen import axes
from patchfold.codegen.axes import Window
from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder
from patchfold.codegen.gpu.mapping import Point, Results, ThreadMapping
from patchfold.codegen.gpu.readahead import ReadAhead
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import U32, Index, Value


class UnfoldAxis(NamedTuple):
    shape: Window
    image: Index
    padded: bool


class Unfold(NamedTuple):
    buffers: tuple[Buffer, Buffer]  # the image and the columns
    mapping: ThreadMapping
    planes: tuple[tuple[Loop, Index], ...]  # strides in the image
    axes: tuple[UnfoldAxis, ...]
    cols: tuple[tuple[Loop, Index], ...]
    pad_mode: str
    pad_words: tuple[Index, ...]
    ahead: ReadAhead | None = None

    def emit(self, b: KernelBuilder) -> None:
        def results(repeats: list[list[Point]]) -> Results:
            """All loads come before the first store, so that they are in flight together."""
            return [[self._load(b, each) for each in row] for row in repeats]

        if self.ahead:
            self.ahead.emit(b, self.buffers[0])
        self.mapping.fill(b, self.buffers[1], self.cols, results)

    def _load(self, b: KernelBuilder, point: Point) -> list[Value]:
        index: Index = 0
        inside, moves = point.exists_along(loop for loop, _ in self.planes), []
        for dim, (shape, stride, padded) in enumerate(self.axes):
            steps = (Loop("window", dim), shape.stride), (Loop("tap", dim), shape.dilation)
            place = point.address(steps, -shape.before)
            position = place.whole
            if padded and self.pad_mode == "constant":
                inside = inside & b.within(position, shape.size)
            else:
                inside = inside & point.exists_along(loop for loop, _ in steps)
            if padded and self.pad_mode != "constant":
                place = Address(axes.source(b, position, shape.size, self.pad_mode, shape.near))
            index = index + place.start * stride
            moves += [(count * cast("int", step), stride) for count, step in place.moves]
        start, of_planes = point.address(self.planes, index)
        address = Address(start, (*of_planes, *moves))
        return b.load(self.buffers[0], address, 1, inside, [b.value(word).to(U32) for word in self.pad_words])
