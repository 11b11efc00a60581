"""The kernels of small problems in "columns": a row of windows at a time, with no tiles to plan.

    im2col   for each row of windows and each tap:  pad both ends, then copy from the image's row
             or, with a wide stride:  transpose the row's windows, a few taps at a time
    col2im   for each row of the image:  list the rows of windows on it, then sum them a vector at a time

Every row is at least a vector long, and its last vector overlaps the one before. im2col also serves large
planes if the result is fresh, and then takes all rows of one tap before the next. It transposes large
problems too, if the result is fresh or fits the cache.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen.axes import Window
from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Tiling, locate, points
from patchfold.codegen.cpu.readahead import Prefetcher
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.transposing import Matrix, MicroTile, transpose
from patchfold.codegen.values import Index, Value, dot, every
from patchfold.core.dtypes import DType
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.pad_value import PadValue
from patchfold.operators.columns.folding import Folder, FoldTypes, Tally

ADDRESS_BYTES = 8
# The rows that one tap reads lie too far apart for the hardware to prefetch them.
_ROWS_AHEAD = 2


class PlainAxis(NamedTuple):
    shape: Window
    image: Index
    tap: Index
    window: Index


class Planes(NamedTuple):
    sizes: tuple[Index, ...]
    image: tuple[Index, ...]
    cols: tuple[Index, ...]

    def rows(
        self, b: VectorBuilder, frame: ColumnsFrame, within: Sequence[Tiling]
    ) -> Iterator[tuple[Index, Index, list[Index]]]:
        """Loop over this thread's rows: the plane's address in the image and in the columns, and indices."""
        for item in frame.claimed(b):
            pieces = locate(b, item, [*(Tiling(size, 1) for size in self.sizes), *within])
            plane = [each.start for each in pieces[: len(self.sizes)]]
            image, cols = frame.image + dot(plane, self.image), frame.cols + dot(plane, self.cols)
            for indices in points(b, pieces[len(plane) :]):
                yield image, cols, indices


def _vectors(b: VectorBuilder, count: Index, lanes: int) -> Iterator[Index]:
    """Loop over the starts of a row's vectors."""
    last = count - lanes
    return (b.minimum(start, last) for start in b.loop(0, count, lanes))


class UnfoldPlain(NamedTuple):
    """At most a vector of windows lies on the padding at each end of a row."""

    dtype: DType
    lanes: int
    pad_value: PadValue
    planes: Planes
    axes: tuple[PlainAxis, ...]
    rows: tuple[Tiling, ...]  # the taps, and then the windows, of each axis but the last
    in_order: bool  # the last axis's taps are among them, so that the result is written from start to end
    micro: MicroTile | None  # if a row is transposed, which has no padding then

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        (*outer, row), element = self.axes, self.pad_value.element(b, self.dtype)
        padding = b.spread(element, self.lanes)
        # It stands in for the rows outside the image.
        memory.fill(b, frame.scratch, row.shape.size * self.dtype.itemsize, element)
        for source, target, indices in self.planes.rows(b, frame, self.rows):
            inside = []
            for axis, tap, window in zip(outer, indices, indices[len(outer) + self.in_order :], strict=False):
                position = window * axis.shape.stride + tap * axis.shape.dilation - axis.shape.before
                inside.append(b.within(position, axis.shape.size))
                source, target = (
                    source + position * axis.image,
                    target + tap * axis.tap + window * axis.window,
                )
            source = b.pointer(b.select(every(inside), source, frame.scratch))
            if self.micro is not None:
                self._transpose(b, self.micro, source, target)
                continue
            for tap in [indices[len(outer)]] if self.in_order else b.loop(0, row.shape.kernel):
                self._copy(b, source, target + tap * row.tap, tap, padding)

    def _transpose(self, b: VectorBuilder, micro: MicroTile, source: Index, target: Index) -> None:
        """The taps are the outer loop, since all of them at once may fall into one set of the L1 cache."""
        (shape, _, between_taps, _), size = self.axes[-1], self.dtype.itemsize
        leads = [_ROWS_AHEAD * axis.shape.stride * axis.image for axis in self.axes[-2:-1]]
        ahead = Prefetcher(b, next(iter(leads), None))
        for tap in _vectors(b, shape.kernel, micro.fields):
            windows = Matrix(source + (tap - shape.before) * size, shape.stride * size, self.dtype)
            taps = Matrix(target + tap * between_taps, between_taps, self.dtype)

            def prefetch(window: Index, _: Index, tap: Index = tap) -> None:
                """A micro-tile's worth of a later row, so that together they cover it."""
                first = source + (window * shape.stride + tap * micro.records) * size
                for at in range(0, micro.records * micro.fields * size, LINE):
                    ahead.touch(first + at)

            transpose(b, micro, (shape.windows, micro.fields), windows, taps, True, before_each=prefetch)

    def _copy(self, b: VectorBuilder, source: Index, target: Index, tap: Index, padding: Value) -> None:
        shape, size = self.axes[-1].shape, self.dtype.itemsize
        for end in (0, shape.windows - self.lanes):
            b.store(target + end * size, padding)
        first, step = tap * shape.dilation - shape.before, shape.stride * size
        start, stop = (b.ceil_div(end - first, shape.stride) for end in (0, shape.size))
        source, target = source + first * size + start * step, target + start * size
        last = b.minimum(stop, shape.windows) - start - self.lanes
        for at in itertools.chain(b.loop(0, last, self.lanes), [last]):
            b.store(target + at * size, memory.load(b, source + at * step, self.dtype, self.lanes, step))


class FoldPlain(NamedTuple):
    """A vector reads past the ends of a tap's row, towards other taps' rows, and masks those lanes."""

    types: FoldTypes
    lanes: int
    planes: Planes
    axes: tuple[PlainAxis, ...]
    rows: tuple[Tiling, ...]  # of each axis but the last
    part: Index  # the bytes of scratch for the masks, and for a row's totals; the list of rows follows

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        folder, totals, listed = (
            Folder(b, self.types),
            frame.scratch + self.part,
            frame.scratch + 2 * self.part,
        )
        memory.fill(b, frame.scratch, 2 * self.part, b.value(0))  # Cells that no window reaches stay so.
        masks = self._masks(b, frame.scratch)
        for image, cols, element in self.planes.rows(b, frame, self.rows):
            end = b.variable(b.value(0))
            for entries in self._rows_on(b, element, cols):
                b.store(listed + end.get(), b.number(b.value(entries)))
                end.set(end.get() + ADDRESS_BYTES)
            self._sum(b, folder, listed, end.get(), masks, totals)
            self._finish(b, folder, totals, image + dot(element, [each.image for each in self.axes[:-1]]))

    def _masks(self, b: VectorBuilder, zeros: Index) -> Index:
        """The address of a row with all bits set for each window, between zeros."""
        shape, dtype = self.axes[-1].shape, self.types.cols
        masks = zeros + shape.extent * dtype.itemsize
        for at in _vectors(b, shape.windows, self.lanes):
            b.store(masks + at * dtype.itemsize, b.constant(-1, memory.bits_kind(dtype), self.lanes))
        return masks

    def _rows_on(self, b: VectorBuilder, element: list[Index], cols: Index, dim: int = 0) -> Iterator[Index]:
        """Loop over the rows of windows that land on a row of the image, in ascending order."""
        if dim == len(element):
            yield cols
            return
        axis = self.axes[dim]
        for tap, window, *_ in axis.shape.lattice.contributions(b, element[dim] + axis.shape.before):
            yield from self._rows_on(b, element, cols + tap * axis.tap + window * axis.window, dim + 1)

    def _sum(
        self, b: VectorBuilder, folder: Folder, listed: Index, end: Index, masks: Index, totals: Index
    ) -> None:
        """Each phase of the stride has a vector of its own, until they are stored."""
        (shape, _, between_taps, _), dtype, size = self.axes[-1], self.types.cols, folder.kind.bits // 8
        lanes, kind = self.lanes, memory.bits_kind(dtype)
        # A later tap of a cell belongs to an earlier window, so it goes first.
        taps = [(tap, *divmod(tap * shape.dilation, shape.stride)) for tap in reversed(range(shape.kernel))]
        for at in _vectors(b, shape.windows + taps[0][1], lanes):
            tallies = [Tally(folder, lanes) for _ in range(shape.stride)]
            inside = {back: b.load(masks + (at - back) * dtype.itemsize, kind, lanes) for _, back, _ in taps}
            for place in b.loop(0, end, ADDRESS_BYTES):
                entries = b.pointer(b.load(listed + place, b.index)) + at * dtype.itemsize
                for tap, back, phase in taps:
                    bits = b.load(entries + tap * between_taps - back * dtype.itemsize, kind, lanes)
                    tallies[phase].add(folder.contribution(bits & inside[back], None), None)
            b.store(totals + at * (shape.stride * size), b.interleave([each.low.get() for each in tallies]))

    def _finish(self, b: VectorBuilder, folder: Folder, totals: Index, image: Index) -> None:
        shape, dtype, size = self.axes[-1].shape, self.types.image, folder.kind.bits // 8
        for at in _vectors(b, shape.size, self.lanes):
            total = b.load(totals + (shape.before + at) * size, folder.kind, self.lanes)
            bits = folder.finish(total, None, None, None)
            memory.store(b, image + at * dtype.itemsize, dtype, bits, dtype.itemsize)
