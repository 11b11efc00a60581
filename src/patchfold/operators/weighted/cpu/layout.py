"""The schedule of the CPU's tiled kernels, and how a tile lies in scratch memory.

Whatever the arrays' types and strides, scratch holds rows of floats along the last axis, whose entries are a
vector's lanes. A *column* is a tap of that axis. Lane ``j`` of the outputs and of the weights is output
``j``, and finds the element under a column at a fixed distance in the image's row:

    image      x0 x1 x2 x3 ..            under a stride of 2    x0 x2 x4 ..      with an upsampling of 2
                                         it is two rows         x1 x3 x5 ..      x0 x0 x1 x1 ..

A clamped window that has moved is still within k - 1 taps of its element. So there are 2k - 1 columns, of
which each lane uses k.
"""

from typing import Any, NamedTuple

from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Index, dot
from patchfold.core.dtypes import DType
from patchfold.operators.weighted.problem import Kind, Span
from patchfold.operators.weighted.walks import Tile


class Strided(NamedTuple):
    """An operand, with strides in bytes."""

    slot: int  # among the kernel's arrays
    dtype: DType
    batch: tuple[Index, ...]
    group: Index
    inner: Index
    spatial: tuple[Index, ...]
    phase: tuple[Index, ...]
    in_order: bool  # Along the last axis, all outputs are `phase` apart; or `spatial`, with no upsampling.


class Cut(NamedTuple):
    """One axis."""

    span: Span
    tile: Tile  # in registers; the last axis has none
    length: (
        int  # of a tile in scratch: windows; when transposed, elements, or on the last axis strides of them
    )
    period: Any  # The tiles cover so many windows. Those beyond are summed onto them.


class Block(NamedTuple):
    """A part of scratch memory."""

    start: int
    strides: tuple[int, ...]
    end: int

    def at(self, scratch: Index, *indices: Index) -> Index:
        return scratch + (self.start + dot(indices, self.strides))


class Plan(NamedTuple):
    kind: Kind
    operands: tuple[tuple[str, Strided], ...]
    cuts: tuple[Cut, ...]
    digits: tuple[tuple[Loop, Index], ...]  # of an item's number, innermost first
    batch: tuple[tuple[Index, Index], ...]  # each axis's period and size
    summed: bool
    channels: Index  # of a group
    chunk: int  # channels in scratch
    held: int  # in registers: channels, or for a correlation, columns
    pad_mode: str
    softmax: bool
    scale: float
    number_bytes: int
    lanes: int

    @property
    def last(self) -> Span:
        return self.cuts[-1].span

    @property
    def transposed(self) -> bool:
        return self.kind == "transpose"

    @property
    def repeats(self) -> bool:
        """Whether some padding repeats elements."""
        return self.pad_mode not in ("constant", "ignore") and any(cut.span.padded for cut in self.cuts)

    @property
    def columns(self) -> int:
        return 2 * self.last.kernel - 1 if self.last.clamped else self.last.kernel

    @property
    def first_column(self) -> int:
        """That of tap 0, in a window that has not moved."""
        return self.last.kernel - 1 - self.last.kernel // 2 if self.last.clamped else 0

    @property
    def before(self) -> int:
        """From column 0 to a window's element."""
        return self.last.before + self.first_column * self.last.dilation

    @property
    def halo(self) -> int:
        """In windows."""
        return (self.columns - 1) * self.last.dilation // self.last.stride

    @property
    def respaces(self) -> bool:
        return self.last.stride * self.last.upsample > 1

    def domain(self, dim: int) -> tuple[int, Any]:
        """What the tiles of an axis cover: the first and the end, counted as a `Cut`'s length is."""
        span = self.cuts[dim].span
        if not self.transposed:
            return 0, self.cuts[dim].period
        if dim < len(self.cuts) - 1:
            return 0, span.size
        return self.before // span.stride, (self.before + span.size - 1) // span.stride + 1


class Layout:
    """Indices of the image are [channel, *rows, phase of the stride, lane], of the outputs [channel, *rows,
    lane], and of the weights [*target rows, *slots, column, lane]. A slot is a tap of an outer axis, or when
    transposed, an output that reaches the target.
    """

    def __init__(self, plan: Plan) -> None:
        self.plan, self.bytes = plan, 0
        last, outer, transposed = plan.last, plan.cuts[:-1], plan.transposed
        near, far = (
            self._rounded(count) for count in (plan.cuts[-1].length, plan.cuts[-1].length + plan.halo)
        )
        targets = [cut.length * (1 if transposed else cut.span.upsample) for cut in outer]
        sources = [_sources(cut, transposed) for cut in outer]
        self.slots = [_slots(cut.span, transposed) for cut in outer]
        channels = -(-plan.chunk // plan.held) * plan.held if plan.kind != "correlation" else plan.chunk
        image_rows, output_rows = (targets, sources) if transposed else (sources, targets)
        image_lanes, output_lanes = (near, far) if transposed else (far, near)
        self.image = self._block(channels, *image_rows, last.stride, image_lanes * last.upsample)
        self.outputs = self._block(channels, *output_rows, output_lanes * last.upsample)
        weights = *targets, *self.slots, plan.columns, output_lanes * last.upsample
        self.weights = self._block(*weights)
        # Logits; or the totals of a summed correlation, or of a transpose whose padding repeats elements.
        has_second = plan.summed or "logits" in dict(plan.operands)
        self.second = self._block(*weights) if has_second else self._block(0, 0)
        self.totals = self._block(channels * (transposed and plan.repeats), *targets, near * last.stride)
        self.row = self._block(channels * plan.respaces, far * last.stride)  # of the image, as it lies there
        self.own_taps = self._block(
            1, far * last.upsample
        )  # of clamped windows: the tap on their own element

    def _rounded(self, windows: int) -> int:
        """With a stride or an upsampling, whole vectors of windows are moved."""
        return -(-windows // self.plan.lanes) * self.plan.lanes if self.plan.respaces else windows

    def _block(self, *counts: int) -> Block:
        """Rows have a vector to spare. Strides are odd numbers of lines, to use all the cache's sets."""
        size, strides = (counts[-1] + self.plan.lanes) * self.plan.number_bytes, [self.plan.number_bytes]
        for count in reversed(counts[:-1]):
            strides.insert(0, (-(-size // LINE) | 1) * LINE)
            size = count * strides[0]
        start, self.bytes = self.bytes, self.bytes + size
        return Block(start, tuple(strides), self.bytes)


def _sources(cut: Cut, transposed: bool) -> int:
    """The rows that a tile is computed from."""
    span = cut.span
    reach = (-(-span.kernel // cut.tile.taps) * cut.tile.taps - 1) * span.dilation
    if not transposed:  # A clamped window starts anywhere within a dilation of the border.
        return (max(cut.length, span.dilation * span.clamped) - 1) * span.stride + reach + 1
    windows = (
        cut.length + 2 * span.kernel * span.dilation
        if span.clamped
        else (cut.length - 1 + reach) // span.stride + 2
    )
    return windows * span.upsample


def _slots(span: Span, transposed: bool) -> int:
    return (
        (2 * span.kernel - 1 if span.clamped else span.kernel) * span.upsample if transposed else span.kernel
    )
