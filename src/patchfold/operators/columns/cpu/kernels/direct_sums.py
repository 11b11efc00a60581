"""The inner loops of `FoldDirect`: each sum is made in registers, and streamed to the result.

    for each row of the image, and each group of vectors along it:
        for each row of taps that reaches it, and each of its taps:   totals[phase] += masked load
        finish, interleave the phases, and stream

For "columns", a load is a vector of one tap's windows, and its mask is that of `fold_taps`. For "rows", it is
part of one window's run of taps. Either may take in its neighbours, so the few rows whose loads would leave
the array go one element at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple, cast

from patchfold.codegen.axes import Window
from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece, Tiling, points
from patchfold.codegen.cpu.readahead import Prefetcher
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.transposing import Matrix, MicroTile, store_transposed
from patchfold.codegen.cpu.writer import BUFFER_BYTES, BurstWriter
from patchfold.codegen.values import Condition, Index, Kind, Value, Variable, dot, total
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.finishing import CpuFolder
from patchfold.operators.columns.cpu.kernels.fold_taps import fill_masks, most_shift
from patchfold.operators.columns.folding import FoldTypes

MASKS_OFFSET = BUFFER_BYTES
# Up to this many phases are interleaved by shuffling whole vectors, and more by transposing.
SHUFFLED_PHASES = 4


class DirectAxis(NamedTuple):
    shape: Window  # the padding of the last axis is compiled in
    tiling: Tiling
    image: Index
    tap: Index
    window: Index
    unrolls_taps: bool = True
    unrolls_elements: bool = False


class DirectSums(NamedTuple):
    """The arithmetic is that of a plain sum, and the image is dense along the last axis."""

    types: FoldTypes
    axes: tuple[DirectAxis, ...]
    lanes: int
    vectors: int  # of each phase, that are summed at once
    runs: bool  # a row's taps are contiguous, as in "rows", and not its windows; there is then one phase
    at_once: bool  # a plane is one burst
    skipped_masks: Index  # the middle of a long row needs no masks of its own
    last_safe: "Index | None"  # loads that start beyond this offset may leave the columns
    streaming: bool
    distance: "Index | None"  # each tap is prefetched so far ahead


class Summer:
    def __init__(self, b: VectorBuilder, frame: ColumnsFrame, schedule: DirectSums) -> None:
        self.b, self.frame, self.schedule, self.types = b, frame, schedule, schedule.types
        *self.outer, self.row = schedule.axes
        self.folder, self.writer = CpuFolder(b, self.types), BurstWriter(b, frame.scratch, schedule.streaming)
        self.prefetcher = Prefetcher(b, schedule.distance)
        shape = self.row.shape
        self.first_window, self.skew = divmod(cast("int", shape.before), shape.stride)
        self.phases = 1 if schedule.runs else shape.stride
        self.group = schedule.lanes * schedule.vectors  # in cells
        if not schedule.runs:
            cells = shape.size // shape.stride - schedule.skipped_masks + self.group + most_shift(shape) + 1
            first, windows = self.first_window - most_shift(shape), shape.windows - schedule.skipped_masks
            fill_masks(b, frame.scratch + MASKS_OFFSET, self.folder.kind, first, cells, windows)

    def fold(self, cols: Index, image: Index, box: Sequence[Piece], on_step: Callable[[], None]) -> None:
        """A box of one plane. A step is a round of the innermost loop that is not written out."""
        b, last_safe, looped = (
            self.b,
            self.schedule.last_safe,
            0 if self.schedule.at_once else len(self.outer),
        )
        for at in points(b, box[:looped]):
            part = [*(Piece(index, 1) for index in at), *box[looped:]]
            if last_safe is None:
                self._fold_vectors(cols, image, part, on_step)
                continue
            excess = self._farthest(cols, part) - last_safe
            if not (self.outer or self.schedule.at_once or self.row.unrolls_elements):
                # A lone row may be very long, so only its end goes singly.
                (start, size), stride = part[0], self.row.shape.stride
                safe = b.maximum(size - b.ceil_div(excess, self.row.window) * stride, 0)
                self._fold_vectors(cols, image, [Piece(start, safe)], on_step)
                self._fold_singly(cols, image, [Piece(start + safe, size - safe)])
                continue
            with b.either((excess <= 0) & self._clears_start(cols, part), likely=True) as (
                inside,
                at_the_end,
            ):
                with inside:
                    self._fold_vectors(cols, image, part, on_step)
                with at_the_end:
                    self._fold_singly(cols, image, part)

    def _farthest(self, cols: Index, box: Sequence[Piece]) -> Value:
        """The offset in the columns of the last tap of the last window that starts on a box."""
        b, offsets = self.b, []
        for axis, (start, size) in zip(self.schedule.axes, box, strict=True):
            window = (start + size - 1 + axis.shape.before) // axis.shape.stride
            if axis is not self.row:
                window = b.minimum(window, axis.shape.windows - 1)
            elif self.schedule.runs:  # The last group takes in windows past the row's end.
                window = axis.shape.windows - 1
            offsets.append(window * axis.window + (axis.shape.kernel - 1) * axis.tap)
        return b.value(cols - self.frame.cols + total(offsets))

    def _clears_start(self, cols: Index, box: Sequence[Piece]) -> Condition:
        """The vector of a run may start before it, which those of the very first patch must not."""
        if not self.schedule.runs:
            return True
        nearest = cols - self.frame.cols
        for axis, (start, _) in zip(self.schedule.axes, box, strict=True):
            window = self.b.ceil_div(start + axis.shape.before - axis.shape.extent + 1, axis.shape.stride)
            nearest = nearest + window * axis.window
        return nearest >= self.schedule.lanes * self.types.cols.itemsize

    def _fold_vectors(
        self, cols: Index, image: Index, box: Sequence[Piece], on_step: Callable[[], None]
    ) -> None:
        b, at_once, itemsize = self.b, self.schedule.at_once, self.types.image.itemsize
        first, (start, size), step = self.schedule.axes[0], box[-1], self.group * self.phases
        if at_once:
            on_step()
        with self._burst(image, first.shape.size * first.image, at_once) as plane:
            for at in self._rows(box[:-1]):
                row = plane + dot(at, [axis.image for axis in self.outer])
                for x in b.loop(start, start + size, step, unroll=_rounds(self.row)):
                    count = b.minimum(step, start + size - x)
                    results = self._sums(self._tap_rows(cols, at, on_step), x, count)
                    with self._burst(row + x * itemsize, count * itemsize, not at_once) as slot:
                        for vector, phases in enumerate(results):
                            self._store(slot + vector * step // self.schedule.vectors * itemsize, phases)

    def _burst(self, address: Index, size: Index, begins: bool) -> AbstractContextManager[Index]:
        return self.writer.burst(address, size) if begins else nullcontext(address)

    def _rows(self, box: Sequence[Piece], at: tuple[Index, ...] = ()) -> Iterator[tuple[Index, ...]]:
        if len(at) == len(box):
            yield at
            return
        start, size = box[len(at)]
        for step in self.b.loop(0, size, unroll=_rounds(self.outer[len(at)])):
            yield from self._rows(box, (*at, start + step))

    def _sums(self, tap_rows: Iterator[Index], x: Index, count: Index) -> list[list[Value]]:
        """The results of a group that starts at element ``x`` of a row, by vector and phase."""
        b, shape, lanes, folder = self.b, self.row.shape, self.schedule.lanes, self.folder
        vectors = -(-count // (lanes * self.phases)) if isinstance(count, int) else self.schedule.vectors
        zeros = b.constant(0, folder.kind, lanes)
        totals = [[b.variable(zeros) for _ in range(self.phases)] for _ in range(vectors)]
        for taps in tap_rows:
            (self._add_runs if self.schedule.runs else self._add_taps)(totals, taps, x // shape.stride)
        return [[folder.finish(total.get(), None, None, None) for total in phases] for phases in totals]

    def _store(self, address: Index, phases: list[Value]) -> None:
        b, dtype, count = self.b, self.types.image, len(phases)
        micro = MicroTile.of(phases[0].lanes, count, dtype.itemsize, phases[0].lanes * dtype.itemsize)
        if count <= SHUFFLED_PHASES or micro is None:
            memory.store(b, address, dtype, self._interleaved(phases), dtype.itemsize)
            return
        bits = [memory.stored_bits(b, phase, dtype) for phase in phases]
        for first in range(0, count, micro.fields):
            first = min(first, count - micro.fields)  # The last overlaps its neighbour.
            records = Matrix(address + first * dtype.itemsize, count * dtype.itemsize, dtype)
            store_transposed(b, bits[first : first + micro.fields], records)

    def _interleaved(self, phases: list[Value]) -> Value:
        kind = memory.bits_kind(self.types.image)
        # The instruction that makes float16 packs its results already.
        half_empty = phases[0].kind.bits == 2 * kind.bits and self.types.image.name != "float16"
        if half_empty and len(phases) % 2 == 0:
            # Two narrow results fit the lane that each was computed in, with no shuffle.
            pairs = [low | high << kind.bits for low, high in zip(phases[::2], phases[1::2], strict=True)]
            return self.b.interleave(pairs).bits_as(kind)
        return self.b.interleave([phase.to(kind) for phase in phases])

    def _tap_rows(
        self, cols: Index, at: Sequence[Index], on_step: Callable[[], None], dim: int = 0
    ) -> Iterator[Index]:
        """Loop over the rows of taps that reach a row of the image: where their first window lies."""
        b, looped = self.b, sum(not axis.unrolls_taps for axis in self.outer)
        if dim == looped and not self.schedule.at_once:
            on_step()
        if dim == len(self.outer):
            yield cols
            return
        axis = self.outer[dim]
        walk = axis.shape.lattice.candidates if axis.unrolls_taps else axis.shape.lattice.contributions
        for each in walk(b, at[dim] + axis.shape.before):
            tap, window = each.tap + each.more_taps, each.window + each.more_windows
            with b.when(each.valid, likely=True):
                inside = cols + tap * axis.tap + window * axis.window
                yield from self._tap_rows(inside, at, on_step, dim + 1)

    def _add_taps(self, totals: Sequence[Sequence[Variable]], taps: Index, cell: Index) -> None:
        b, shape, lanes, itemsize = self.b, self.row.shape, self.schedule.lanes, self.types.cols.itemsize
        for tap in reversed(range(shape.kernel)):
            shift, phase = divmod(tap * shape.dilation - self.skew, shape.stride)
            for vector, phases in enumerate(totals):
                offset = vector * lanes - shift
                source = taps + tap * self.row.tap + (cell + (self.first_window + offset)) * itemsize
                if vector * lanes * itemsize % LINE == 0:
                    self.prefetcher.touch(source)
                bits = memory.load(b, source, self.types.cols, lanes, itemsize)
                entries = self.folder.contribution(bits, None)
                phases[phase].set(phases[phase].get() + self._masked(entries, cell, offset))

    def _add_runs(self, totals: Sequence[Sequence[Variable]], taps: Index, cell: Index) -> None:
        """Each window's run is loaded where it lies on a vector. The lanes beside it are known in advance."""
        b, shape, lanes, itemsize = self.b, self.row.shape, self.schedule.lanes, self.types.cols.itemsize
        last = (self.skew + len(totals) * lanes - 1) // shape.stride
        for step in range(-((shape.kernel - 1 - self.skew) // shape.stride), last + 1):
            window = cell + (self.first_window + step)
            with b.when(b.within(window, shape.windows), likely=True):
                for vector, (running,) in enumerate(totals):
                    first = vector * lanes + self.skew - step * shape.stride  # The tap in its first lane.
                    if not -lanes < first < shape.kernel:
                        continue
                    source = taps + window * self.row.window + first * itemsize
                    bits = memory.load(b, source, self.types.cols, lanes, itemsize)
                    entries = self.folder.contribution(bits, None)
                    picks = [
                        lane if 0 <= first + lane < shape.kernel else lanes + lane for lane in range(lanes)
                    ]
                    running.set(running.get() + b.shuffle([entries, b.value(0, entries)], picks))

    def _masked(self, entries: Value, cell: Index, offset: int) -> Value:
        """Without the lanes whose windows do not exist."""
        b, shape, bits = self.b, self.row.shape, Kind("uint", entries.kind.bits)
        if isinstance(cell, int) and isinstance(shape.windows, int):
            first = self.first_window + cell + offset
            if 0 <= first <= shape.windows - entries.lanes:
                return entries
        middle = most_shift(shape)
        place = b.minimum(cell, middle) + b.maximum(cell - middle - self.schedule.skipped_masks, 0)
        mask = self.frame.scratch + MASKS_OFFSET + (place + (middle + offset)) * (bits.bits // 8)
        return (entries.bits_as(bits) & b.load(mask, bits, entries.lanes)).bits_as(entries.kind)

    def _fold_singly(self, cols: Index, image: Index, box: Sequence[Piece]) -> None:
        b, axes, folder = self.b, self.schedule.axes, self.folder
        for at in points(b, box):
            running = b.variable(b.constant(0, folder.kind))
            for entry in self._entries(cols, at):
                running.set(running.get() + folder.contribution(memory.load(b, entry, self.types.cols), None))
            place = image + dot(at, [axis.image for axis in axes])
            with self.writer.burst(place, self.types.image.itemsize) as slot:
                memory.store(b, slot, self.types.image, folder.finish(running.get(), None, None, None))

    def _entries(self, cols: Index, at: Sequence[Index], dim: int = 0) -> Iterator[Index]:
        if dim == len(at):
            yield cols
            return
        axis = self.schedule.axes[dim]
        for each in axis.shape.lattice.contributions(self.b, at[dim] + axis.shape.before):
            yield from self._entries(cols + each.tap * axis.tap + each.window * axis.window, at, dim + 1)


def _rounds(axis: DirectAxis) -> int:
    """How many rounds of the loop over an axis's elements may be written out."""
    return cast("int", axis.shape.size) if axis.unrolls_elements else 1
