"""im2col or col2im through shared-memory tiles, so that global loads and stores are both coalesced.

    input  ==long runs==>  tile  --single elements-->  tile  ==long runs==>  result

The L2 cache serves a short piece no faster than a whole line, and is slow to write part of a sector. Here it
sees only long runs, however the two sides are laid out. The middle step is an `Unfold` or a `Fold` of a small
problem. Every tile is whole: the last along a loop slides back.

A col2im's tile needs a halo: all taps of the windows around it. Along a *skewed* axis it holds only elements
whole strides apart, which take the same few taps; and it loads each tap from just the windows that it needs:

    tap 2   . c c c . .
    tap 1   . . b b b .
    tap 0   . . . a a a
"""

from typing import Any, NamedTuple, cast

from patchfold.codegen.axes import Window
from patchfold.codegen.gpu.builder import Buffer, KernelBuilder
from patchfold.codegen.gpu.mapping import Point, Strides
from patchfold.codegen.gpu.readahead import ReadAhead
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Index
from patchfold.codegen.walks import Lattice
from patchfold.core.geometry import Axis
from patchfold.operators.columns.gpu.kernels.boxes import Box, BoxCopier, BoxPosition, Handover
from patchfold.operators.columns.gpu.kernels.fold import FoldAxis
from patchfold.operators.columns.gpu.kernels.unfold import UnfoldAxis


class Cut(NamedTuple):
    """How one loop of the result is cut into tiles."""

    loop: Loop
    size: int
    length: int  # of a tile
    overlap: int = 0  # with the next

    @property
    def tiles(self) -> int:
        return -(-(self.size - self.overlap) // (self.length - self.overlap))


class TiledAxis(NamedTuple):
    """A spatial axis of the whole problem."""

    axis: Axis
    step: int = 1  # between the elements of the image that a tile holds
    skewed: bool = False


class Tiled(NamedTuple):
    buffers: tuple[Buffer, ...]
    cuts: tuple[Cut, ...]  # fastest first
    axes: tuple[TiledAxis, ...]
    strides: tuple[Strides, Strides]  # of the input and of the result
    source: Box
    result: Box
    sector: int  # elements of the result, to whose multiples overlapping tiles hand over
    streaming: bool  # stores are marked evict-first
    ahead: ReadAhead | None
    inner: Any  # an `Unfold` or a `Fold`

    def emit(self, b: KernelBuilder) -> None:
        image, cols, *tables = self.buffers
        if self.ahead:
            self.ahead.emit(b, cols if image.written else image)
        block = _Block(b, self)
        axes = tuple(block.axis(dim, each) for dim, each in enumerate(self.inner.axes))
        read, written = (Point(block.corner, {}, {}).address(strides).start for strides in self.strides)
        source = BoxCopier(
            b, self.source, cols if image.written else image, BoxPosition(read, {}, block.lengths)
        )
        position = BoxPosition(written, block.skipped, block.lengths, block.handover)
        result = BoxCopier(b, self.result, image if image.written else cols, position)
        source.load()
        b.barrier()
        tiles = (result.tile, source.tile) if image.written else (source.tile, result.tile)
        self.inner._replace(buffers=(*tiles, *tables), axes=axes).emit(b)
        b.barrier()
        result.store(self.streaming)


class _Block:
    """Where a block's tile lies. The loops of the input are added as each axis is asked for."""

    def __init__(self, b: KernelBuilder, tiled: Tiled) -> None:
        self.b, self.axes = b, tiled.axes
        self.corner: dict[Loop, Index] = {}
        self.skipped: dict[Loop, Index] = {}
        self.lengths: dict[Loop, Index] = {}
        self.handover, number = None, b.block_number()
        for cut in tiled.cuts:
            tile, number = number % cut.tiles if cut.tiles > 1 else 0, number // cut.tiles
            self.corner[cut.loop] = own = tile * (cut.length - cut.overlap)
            if (cut.size - cut.length) % (cut.length - cut.overlap):
                self.corner[cut.loop] = b.minimum(own, cut.size - cut.length)
                self.skipped[cut.loop] = own - self.corner[cut.loop]
            if cut.overlap:
                overlap = cut.overlap * tiled.result.within[-1].stride
                self.handover = Handover(tiled.sector, overlap, tile < 1, tile >= cut.tiles - 1)

    def axis(self, dim: int, part: FoldAxis | UnfoldAxis) -> FoldAxis | UnfoldAxis:
        """The axis as the kernel inside this tile sees it."""
        if isinstance(part, UnfoldAxis):
            return part._replace(shape=self._unfolded(dim, part.shape))
        if self.axes[dim].skewed:
            return self._skewed(dim, part)
        return part._replace(shape=self._folded(dim, part.shape))

    def _unfolded(self, dim: int, part: Window) -> Window:
        b, corner, (axis, step, _), element = self.b, self.corner, self.axes[dim], Loop("element", dim)
        window, tap = corner[Loop("window", dim)], corner[Loop("tap", dim)]
        first = window * axis.stride + tap * axis.dilation - axis.before
        if not axis.padded:
            corner[element] = first
            return part._replace(before=0)
        if step == 1:
            corner[element] = b.maximum(b.minimum(first, axis.size - part.size), 0)
            return part._replace(before=corner[element] - first)
        before = b.ceil_div(-first, step)
        inside = first + before * step
        corner[element] = b.minimum(inside, axis.size - 1)
        self.lengths[element] = b.minimum(b.ceil_div(axis.size - inside, step), part.size)
        return part._replace(before=before, size=self.lengths[element])

    def _folded(self, dim: int, part: Window) -> Window:
        """The first window starts no later than the tile."""
        b, axis = self.b, self.axes[dim].axis
        cell = self.corner[Loop("element", dim)] + axis.before
        spare = axis.windows - cast("int", part.windows)
        first = b.ceil_div(cell - (max(axis.extent, axis.stride) - 1), axis.stride)
        self.corner[Loop("window", dim)] = window = b.minimum(first, spare) if spare else 0
        return part._replace(before=cell - window * axis.stride)

    def _skewed(self, dim: int, part: FoldAxis) -> FoldAxis:
        b, corner, axis, element = self.b, self.corner, self.axes[dim].axis, Loop("element", dim)
        corner[element] = corner[element] * axis.stride + corner.get(Loop("phase", dim), 0)
        if axis.size % axis.stride:
            self.lengths[element] = b.ceil_div(axis.size - corner[element], axis.stride)
        lattice = Lattice.of(axis.kernel, axis.stride, axis.dilation, axis.windows)
        tap, window, taps = lattice.solution(b, corner[element] + axis.before)
        corner[Loop("tap", dim)], corner[Loop("window", dim)] = tap, window
        self.lengths[Loop("tap", dim)] = taps
        return part._replace(
            shape=part.shape._replace(before=window, windows=axis.windows, taps=taps),
            weight=part.weight * lattice.tap_step,
            first_entry=-window * part.window,
            first_weight=tap * part.weight,
        )
