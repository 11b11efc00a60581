"""im2col of listed windows on the CPU: each row of a window is one copy."""

import math
import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import CpuJob, Frame, Piece, Tiling, locate
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import Condition, Index, Value, every, product, unravel
from patchfold.core import dtypes
from patchfold.core.view import ArraySignature
from patchfold.operators.columns.chosen import listing
from patchfold.operators.columns.chosen.cpu_access import CpuAccess
from patchfold.operators.columns.chosen.listing import Start, offset
from patchfold.operators.columns.chosen.problem import Dimension, Problem, Span, Strides

# An item takes a few channels of many windows: few enough planes for the cache to keep what windows share,
# and yet so many bytes of each window that whole lines are written.
_WINDOW_BYTES, _ITEM_BYTES = 2**10, 2**17
# Rows are scattered, so the hardware does not foresee them. The next window's are prefetched if it has at
# most so many bytes. In a larger one, it is the row that is copied so many bytes later: that takes longer to
# copy than memory takes to answer, and from 2 to 8 kB are equally fast.
_SMALL_WINDOW_BYTES, _BYTES_AHEAD = 2**12, 2**12
# Of a longer row only so many lines, which set the hardware going.
_PREFETCHED_LINES = 16
# An unaligned vector of more bytes always spans two lines.
_VECTOR_BYTES = 32
# Columns this large will not stay in the cache, so their lines are written without being read first.
_STREAMED_FROM = 2**24


def plan(problem: Problem, cols: ArraySignature) -> CpuJob:
    itemsize, channels, last = problem.types.cols.itemsize, problem.channels, problem.spans[-1]
    by_channels = problem.is_interleaved
    chunk = (
        channels.size if by_channels else min(channels.size, -(-_WINDOW_BYTES // (problem.taps * itemsize)))
    )
    window_bytes = chunk * problem.taps * itemsize
    windows = max(1, _ITEM_BYTES // window_bytes)
    record = channels.size * itemsize
    merges = (
        by_channels
        and last.dilation == 1
        and last.strides[:2] == (record,) * 2
        and channels.strides[:2] == (itemsize,) * 2
    )
    schedule = UnfoldListed(
        problem.for_kernel(False),
        chunk,
        windows,
        by_channels,
        merges,
        window_bytes <= _SMALL_WINDOW_BYTES,
        False,
    )
    row = last.kernel * itemsize * (channels.size if by_channels else 1)
    outer = [each.strides.cols for each in problem.cols_dimensions[:-1]]
    if by_channels:
        del outer[len(problem.batch) + 1]
    is_dense = merges if by_channels else last.strides.cols == itemsize
    is_aligned = (
        math.gcd(16, row, cols.misalignment, problem.offsets.cols, *outer) == 16 and cols.dtype.isnative
    )
    streams = (
        is_dense
        and is_aligned
        and row >= 2 * LINE
        and not cols.fresh
        and problem.entries * itemsize >= _STREAMED_FROM
    )
    counts = [each.size for each in problem.batch] + [
        -(-channels.size // chunk),
        -(-problem.windows.size // windows),
    ]
    return CpuJob(schedule._replace(streams=streams), math.prod(counts))


class UnfoldListed(NamedTuple):
    problem: Problem
    chunk: int  # channels of an item
    windows: int  # of an item
    by_channels: bool  # Vectors run along the channels, and not along the last axis.
    merges: bool  # Or along both, which follow each other in the image and in the columns.
    is_small: bool
    streams: bool

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        problem, access = self.problem, CpuAccess(b, frame, self.problem)
        chunk = None if self.chunk == problem.channels.size else self.chunk
        tilings = [Tiling(each.size, 1) for each in problem.batch]
        tilings += [Tiling(problem.channels.size, chunk), Tiling(problem.windows.size, self.windows)]
        for item in frame.claimed(b):
            *batch, channels, windows = locate(b, item, tilings)
            copier = _Copier(self, access, [each.start for each in batch], channels)
            for window in b.loop(windows.start, windows.start + windows.size):
                copier.copy(window)
        if self.streams:
            b.fence()


class _Row(NamedTuple):
    source: Index
    target: Index  # within the window's entries
    upcoming: Index  # the source of the row to prefetch


class _Copier:
    def __init__(
        self, schedule: UnfoldListed, access: CpuAccess, batch: Sequence[Index], channels: Piece
    ) -> None:
        self.s, self.problem, self.access, self.b = schedule, schedule.problem, access, access.b
        self.batch, self.channels, self.last = batch, channels, schedule.problem.spans[-1]
        self.itemsize = self.problem.types.cols.itemsize
        pixel_bytes = self.itemsize * (self.problem.channels.size if schedule.by_channels else 1)
        self.row_bytes: int = self.last.extent * pixel_bytes  # in the image

    def copy(self, number: Index) -> None:
        b, problem = self.b, self.problem
        window = listing.start(self.access, problem, self.batch, number)
        cols = offset("cols", self.batch, problem.batch) + window.cols
        exists = listing.exists(b, problem, window)
        inside = (listing.is_inside(b, *each) for each in zip(problem.spans, window.positions, strict=True))
        with b.either(every((exists, *inside)), likely=True) as (whole, cut):  # type: ignore[arg-type]
            with whole:
                self._copy_inside(window, cols, number)
            with cut:
                self._copy_at_border(window, cols, exists)
        if problem.ones is not None:
            with b.when(b.value(self.channels.start).equals(0)):
                self.access.write("cols", cols + (problem.ones - problem.offsets.cols), self._constant(1))

    def _plane(self, window: Start) -> Index:
        return offset("image", [*self.batch, *window.images], [*self.problem.batch, *self.problem.listed])

    def _rows(self) -> Iterator[tuple[Index, tuple[Index, ...]]]:
        """Loop over the first channel and the outer taps of each."""
        first, count = self.channels
        for channel in [first] if self.s.by_channels else self.b.loop(first, first + count):
            for taps in self.b.nest([span.kernel for span in self.problem.spans[:-1]]):
                yield channel, taps

    def _first(self, window: Start) -> Index:
        return self._plane(window) + offset("image", window.positions, self.problem.spans)

    def _copy_inside(self, window: Start, cols: Index, number: Index) -> None:
        b, problem = self.b, self.problem
        following = listing.start(
            self.access, problem, self.batch, b.minimum(number + 1, problem.windows.size - 1)
        )
        walk = self._rows_beside_next if self.s.is_small else self._rows_with_lookahead
        for source, target, upcoming in walk(self._first(window), self._first(following)):
            self._prefetch(upcoming)
            self._copy_taps(source, cols + target, self.last.kernel, self.s.streams)

    def _offsets(self, channel: Index, taps: Sequence[Index]) -> tuple[Index, Index]:
        """Of a row within its window: in the image, and in the columns."""
        spans = self.problem.spans
        steps = [tap * span.dilation for tap, span in zip(taps, spans, strict=False)]
        dimensions: list[Dimension | Span] = [self.problem.channels, *spans]
        return offset("image", [channel, *steps], dimensions), offset("cols", [channel, *taps], dimensions)

    def _rows_beside_next(self, first: Index, following: Index) -> Iterator[_Row]:
        """Each row prefetches the same one of the next window."""
        for channel, taps in self._rows():
            source, target = self._offsets(channel, taps)
            yield _Row(first + source, target, following + source)

    def _rows_with_lookahead(self, first: Index, following: Index) -> Iterator[_Row]:
        """Each row prefetches a later one. The last of a sheet prefetch the first of the next sheet.

        A sheet is the rows that differ only along the last axis but one. After a window's last sheet comes
        the next window's first.
        """
        b, outer = self.b, self.problem.spans[:-1]
        down = outer[-1] if outer else Span(1, 1, 1, Strides())
        pitch, ahead = (
            down.dilation * down.strides.image,
            min(down.kernel, -(-_BYTES_AHEAD // self.row_bytes)),
        )
        counts = [1 if self.s.by_channels else self.channels.size, *(span.kernel for span in outer[:-1])]

        def sheet(number: Index) -> tuple[Index, Index]:
            channel, *taps = unravel(number, counts)
            return self._offsets(self.channels.start + channel, taps)

        for number in b.loop(0, product(counts)):
            source, target = sheet(number)
            is_last = b.value(number + 1).equals(product(counts))
            after = b.select(is_last, b.value(following + sheet(0)[0]), first + sheet(number + 1)[0])
            for row in b.loop(0, down.kernel):
                later = b.value(row + ahead)
                upcoming = b.select(later < down.kernel, b.value(first + source), after - down.kernel * pitch)
                yield _Row(
                    first + source + row * pitch, target + row * down.strides.cols, upcoming + later * pitch
                )

    def _prefetch(self, source: Index) -> None:
        size = min(self.row_bytes, _PREFETCHED_LINES * LINE)
        for at in sorted({*range(0, size, LINE), size - 1}):
            self.b.prefetch(self.access.starts.image + source + at)

    def _copy_at_border(self, window: Start, cols: Index, exists: Condition) -> None:
        b, problem, last, position = self.b, self.problem, self.last, window.positions[-1]
        low = b.minimum(b.ceil_div(-position, last.dilation), last.kernel)
        high = b.maximum(b.minimum(b.ceil_div(last.size - position, last.dilation), last.kernel), low)
        for channel, taps in self._rows():
            per_axis = zip(problem.spans, window.positions, taps, strict=False)
            found = [
                listing.element(b, problem, span, first + tap * span.dilation)
                for span, first, tap in per_axis
            ]
            is_there = every((exists, *(inside for _, inside in found)))
            row = self._plane(window) + offset(
                "image", [channel, *(at for at, _ in found)], [problem.channels, *problem.spans]
            )
            target = cols + offset("cols", [channel, *taps], [problem.channels, *problem.spans])
            stop = b.select(is_there, b.value(high), low)
            self._copy_taps(
                row + (position + low * last.dilation) * last.strides.image,
                target + low * last.strides.cols,
                stop - low,
            )
            for at in b.loop(0, last.kernel - (stop - low)):
                tap = b.select(b.value(at) < low, at, at + (stop - low))
                self._pad(row, position + tap * last.dilation, target + tap * last.strides.cols, is_there)

    def _pad(self, row: Index, position: Index, target: Index, is_there: Condition) -> None:
        b, problem, step = self.b, self.problem, self.problem.channels.strides
        source = row + listing.element(b, problem, self.last, position)[0] * self.last.strides.image
        for channel in b.loop(0, self.channels.size) if self.s.by_channels else [0]:
            bits = b.variable(self._constant(problem.pad_value))
            with b.when(problem.repeats and is_there):
                bits.set(self.access.read("image", source + channel * step.image))
            self.access.write("cols", target + channel * step.cols, bits.get())

    def _constant(self, value: Any) -> Value:
        dtype = self.problem.types.cols
        bits = value if isinstance(value, bytes) else dtypes.encode_element(value, dtype, "append_ones")
        return self.b.constant(int.from_bytes(bits, sys.byteorder), memory.bits_kind(dtype))

    def _copy_taps(self, source: Index, target: Index, count: Index, streams: bool = False) -> None:
        channels, last = self.problem.channels, self.last
        between_taps = last.dilation * last.strides.image, last.strides.cols
        if self.s.merges:
            self._copy(source, target, count * channels.size, channels.strides[:2], streams)
        elif self.s.by_channels:
            for tap in self.b.loop(0, count):
                self._copy(
                    source + tap * between_taps[0],
                    target + tap * between_taps[1],
                    channels.size,
                    channels.strides[:2],
                )
        else:
            self._copy(source, target, count, between_taps, streams)

    def _copy(
        self, source: Index, target: Index, count: Index, steps: Sequence[Index], streams: bool = False
    ) -> None:
        def move(at: Index, lanes: int, _: None) -> None:
            bits = self.access.read("image", source + at * steps[0], lanes, steps[0])
            self.access.write("cols", target + at * steps[1], bits, steps[1])

        if streams:
            assert isinstance(count, int)
            self._stream(source, target, count, steps[0])
            return
        # Lanes that are moved one by one only make more code.
        is_dense = isinstance(steps[0], int) and memory.is_dense(steps[1], self.itemsize)
        size = min(_VECTOR_BYTES, self.b.target.vector_bytes) if is_dense else self.itemsize
        memory.cover(self.b, count, max(1, size // self.itemsize), move)

    def _stream(self, source: Index, target: Index, count: int, step: Index) -> None:
        """A row starts and ends on 16 bytes. Wider stores between them are faster, but must be aligned."""
        b, address = self.b, self.access.starts.cols + target
        narrow, wide = (size // self.itemsize for size in (16, min(_VECTOR_BYTES, b.target.vector_bytes)))

        def run(start: int, stop: int, lanes: int) -> None:
            for at in b.loop(start, stop, lanes, unroll=memory.UNROLLED_VECTORS):
                b.stream(
                    address + at * self.itemsize, self.access.read("image", source + at * step, lanes, step)
                )

        if wide == narrow:
            run(0, count, narrow)
            return
        with b.either((address & 16).equals(0)) as branches:
            for branch, head in zip(branches, (0, narrow), strict=True):
                with branch:
                    tail = count - (count - head) % wide
                    run(0, head, narrow)
                    run(head, tail, wide)
                    run(tail, count, narrow)
