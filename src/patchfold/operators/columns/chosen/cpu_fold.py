"""col2im of listed windows on the CPU. An item adds, in order, all that touch one tile of sums in scratch."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import CpuJob, Frame, Piece
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import I64, Index, Value, dot, every, unravel
from patchfold.operators.columns.chosen import listing, terms
from patchfold.operators.columns.chosen.cpu_access import CpuAccess
from patchfold.operators.columns.chosen.listing import WORD, Slabs, offset
from patchfold.operators.columns.chosen.problem import Problem
from patchfold.operators.columns.folding import two_words

# Of sums, to stay in the L2 cache. Whole rows, up to this many elements, make the longest writes.
_TILE_BYTES, _ROW = 2**19, 2**10
# Planes of a tile: enough to read each window in pieces of this size.
_WINDOW_BYTES = 2**9
# Fewer channels do not fill a vector, and more would leave a tile too few elements.
_LEAST_INTERLEAVED, _MOST_INTERLEAVED = 8, 128
# Tiles to share among a machine's cores, as far as each has so many entries and is this many windows across.
_ITEMS, _LEAST_ENTRIES, _LEAST_EXTENTS = 16, 2**19, 4
# A tile's windows are scattered in the columns, so it prefetches those that come so many later.
_WINDOWS_AHEAD = 6
# Words of the index that are turned into a list of windows at once.
_WORDS = 256


def plan(problem: Problem) -> tuple[CpuJob, Slabs]:
    assert problem.arithmetic is not None
    channels, number_bytes = problem.channels.size, problem.arithmetic.accumulator.itemsize
    by_channels = problem.is_interleaved and channels >= _LEAST_INTERLEAVED
    chunk = -(-_WINDOW_BYTES // (problem.taps * problem.types.cols.itemsize))
    chunk = min(channels, _MOST_INTERLEAVED if problem.is_interleaved else min(chunk, _LEAST_INTERLEAVED))
    planes = math.prod(each.size for each in (*problem.batch, *problem.listed)) * -(-channels // chunk)
    slabs = Slabs.of(problem, _lengths(problem, _TILE_BYTES // (number_bytes * chunk), planes))
    schedule = FoldListed(problem.for_kernel(False), slabs, chunk, by_channels)
    return CpuJob(
        schedule, planes * math.prod(listing.tile_counts(problem, slabs.lengths)), schedule.scratch_bytes
    ), slabs


def _lengths(problem: Problem, room: int, planes: int) -> list[int]:
    """Powers of two, so that images of many sizes share a kernel."""
    lengths = [1 << (span.size - 1).bit_length() for span in problem.spans]
    wanted = min(_ITEMS, problem.entries // _LEAST_ENTRIES)
    while True:
        # An outer axis is halved first, the one that is the most windows across.
        cuts = [
            (dim < len(lengths) - 1 or length > _ROW, length / problem.spans[dim].extent, dim)
            for dim, length in enumerate(lengths)
            if length > 1
        ]
        _, extents, dim = max(cuts, key=lambda cut: (cut[0] and cut[1] > 1, cut[1]), default=(False, 0, 0))
        are_few = (
            planes * math.prod(listing.tile_counts(problem, lengths)) < wanted
            and extents >= 2 * _LEAST_EXTENTS
        )
        if math.prod(lengths) <= room and not are_few:
            return lengths
        lengths[dim] //= 2


class FoldListed(NamedTuple):
    problem: Problem
    slabs: Slabs
    chunk: int  # channels of a tile
    by_channels: bool  # Vectors run along the channels, and not along the last axis.

    @property
    def number_bytes(self) -> int:
        assert self.problem.arithmetic is not None
        return int(self.problem.arithmetic.accumulator.itemsize)

    def strides(self, channels: int) -> tuple[list[int], int]:
        """In scratch, of the channel and then each axis; and the size. Strides are odd numbers of lines."""
        counts = [*self.slabs.lengths, channels] if self.by_channels else [channels, *self.slabs.lengths]
        strides, size = list[int](), self.number_bytes
        for count in reversed(counts):
            strides.insert(0, size if size < 8 * LINE else (-(-size // LINE) | 1) * LINE)
            size = count * strides[0]
        return ([strides[-1], *strides[:-1]] if self.by_channels else strides), -(-size // LINE) * LINE + LINE

    @property
    def scratch_bytes(self) -> int:
        """For the sums, their high words, the divisors, and a list of windows."""
        return 2 * self.strides(self.chunk)[1] + self.strides(1)[1] + 8 * (_WORDS * WORD + _WINDOWS_AHEAD)

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        problem, access = self.problem, CpuAccess(b, frame, self.problem)
        images, tiles = (
            [each.size for each in (*problem.batch, *problem.listed)],
            listing.tile_counts(problem, self.slabs.lengths),
        )
        for item in frame.claimed(b):
            indices = unravel(item, [*images, -(-problem.channels.size // self.chunk), *tiles])
            tile = _Tile(
                self,
                access,
                frame.scratch,
                indices[: len(images)],
                indices[len(images)],
                indices[len(images) + 1 :],
            )
            tile.clear()
            for window in tile.windows():
                tile.add(window)
            tile.finish()


class _Tile:
    def __init__(
        self,
        schedule: FoldListed,
        access: CpuAccess,
        scratch: Index,
        image: Sequence[Index],
        chunk: Index,
        place: Sequence[Index],
    ) -> None:
        self.s, self.problem, self.access, self.b = schedule, schedule.problem, access, access.b
        b, problem, self.image, self.folder = (
            self.b,
            self.problem,
            image,
            terms.folder_for(access, self.problem),
        )
        self.batch, self.place, first = image[: len(problem.batch)], place, chunk * schedule.chunk
        is_full = problem.channels.size % schedule.chunk == 0
        self.channels = Piece(
            first, schedule.chunk if is_full else b.minimum(schedule.chunk, problem.channels.size - first)
        )
        per_axis = zip(place, schedule.slabs.lengths, problem.spans, strict=True)
        self.pieces = [
            Piece(at * length, b.minimum(length, span.size - at * length)) for at, length, span in per_axis
        ]
        (self.strides, self.size), (self.divisor_strides, self.divisor_size) = (
            schedule.strides(schedule.chunk),
            schedule.strides(1),
        )
        self.totals, self.highs, self.divisors = (scratch + at * self.size for at in range(3))
        self.queue = self.divisors + self.divisor_size
        self.kind = I64 if self.folder.types.two_words else self.folder.kind
        self.lanes = b.lanes_of(schedule.number_bytes)

    def clear(self) -> None:
        b, types = self.b, self.folder.types
        memory.fill(b, self.totals, self.size - LINE, b.constant(self.folder.identity, self.kind))
        if types.two_words:
            memory.fill(b, self.highs, self.size - LINE, b.constant(0, I64))
        if types.needs_divisor:
            memory.fill(b, self.divisors, self.divisor_size - LINE, b.constant(0, self.folder.kind))

    def windows(self) -> Iterator[Index]:
        b, slabs = self.b, self.s.slabs
        firsts = slabs.of_tile(self.problem, self.batch, [*self.image[len(self.batch) :], *self.place])
        for first in b.loop(0, slabs.words, _WORDS):
            count = b.variable(b.value(0))
            for word in b.loop(first, b.minimum(first + _WORDS, slabs.words)):
                for bit in listing.set_bits(b, listing.common_word(self.access, firsts, word)):
                    b.store(self.queue + count.get() * 8, b.value(word * WORD + bit))
                    count.set(count.get() + 1)
            for at in b.loop(0, count.get()):
                self._prefetch(b.load(self.queue + b.minimum(at + _WINDOWS_AHEAD, count.get() - 1) * 8, I64))
                yield b.load(self.queue + at * 8, I64)

    def _prefetch(self, window: Index) -> None:
        problem = self.problem
        dimensions, indices = (
            [*problem.batch, problem.windows, problem.channels],
            [*self.batch, window, self.channels.start],
        )
        size = min(2 * _WINDOW_BYTES, self.s.chunk * problem.taps * problem.types.cols.itemsize)
        for at in range(0, size + LINE - 1, LINE):
            self.b.prefetch(self.access.starts.cols + offset("cols", indices, dimensions) + at)
        if problem.types.at is not None:
            self.b.prefetch(self.access.starts.at + offset("at", indices, dimensions))

    def add(self, number: Index) -> None:
        b, problem, spans = self.b, self.problem, self.problem.spans
        window = listing.start(self.access, problem, self.batch, number)
        self.cols = (
            offset("cols", [*self.batch, self.channels.start], [*problem.batch, problem.channels])
            + window.cols
        )
        self.weight = terms.window_weight(self.access, self.folder, problem, self.batch, number)
        firsts = [
            b.value(position - piece.start)
            for position, piece in zip(window.positions, self.pieces, strict=True)
        ]
        is_own = every(
            b.value(a).equals(own)
            for a, own in zip(window.images, self.image[len(self.batch) :], strict=True)
        )
        is_whole = every(
            (first >= 0) & (first + span.extent <= piece.size)
            for first, span, piece in zip(firsts, spans, self.pieces, strict=True)
        )
        with b.when(is_own), b.either(is_whole, likely=True) as (whole, cut):  # type: ignore[arg-type]
            with whole:
                self._add_box(firsts, [Piece(0, span.kernel) for span in spans])
            with cut:
                self._add_part(window.positions, firsts)

    def _add_part(self, positions: Sequence[Index], firsts: Sequence[Value]) -> None:
        b, problem, spans, taps = self.b, self.problem, self.problem.spans, []
        for first, span, piece in zip(firsts, spans, self.pieces, strict=True):
            low = b.ceil_div(-first, span.dilation)
            taps.append(
                Piece(low, b.minimum(b.ceil_div(piece.size - first, span.dilation), span.kernel) - low)
            )
        if not problem.repeats:
            self._add_box(firsts, taps)
            return
        inside = every(
            listing.is_inside(b, span, position) for span, position in zip(spans, positions, strict=True)
        )
        with b.either(inside) as (direct, repeated):  # type: ignore[arg-type]
            with direct:
                self._add_box(firsts, taps)
            with repeated:
                for found in self._landing(positions):
                    self._add_row([tap for tap, _ in found], [at for _, at in found], 1)

    def _landing(self, positions: Sequence[Index], dim: int = 0) -> Iterator[list[tuple[Index, Index]]]:
        """Loop over the taps that repeat an element of the tile, each with that element."""
        if dim == len(positions):
            yield []
            return
        b, span, piece = self.b, self.problem.spans[dim], self.pieces[dim]
        for tap in b.loop(0, span.kernel):
            at = listing.element(b, self.problem, span, positions[dim] + tap * span.dilation)[0] - piece.start
            with b.when(b.within(at, piece.size)):
                yield from ([(tap, at), *rest] for rest in self._landing(positions, dim + 1))

    def _add_box(self, firsts: Sequence[Index], box: Sequence[Piece]) -> None:
        for row in self.b.nest([piece.size for piece in box[:-1]]):
            taps = [piece.start + at for piece, at in zip(box, [*row, 0], strict=True)]
            places = [
                first + tap * span.dilation
                for first, tap, span in zip(firsts, taps, self.problem.spans, strict=True)
            ]
            self._add_row(taps, places, box[-1].size)

    def _add_row(self, taps: Sequence[Index], places: Sequence[Index], count: Index) -> None:
        """So many taps along the last axis, from those on."""
        b, problem, last = self.b, self.problem, self.problem.spans[-1]
        cols, totals = self.cols + offset("cols", taps, problem.spans), dot(places, self.strides[1:])
        weights, along = (
            offset("weights", taps, problem.spans),
            (last.strides.cols, last.dilation * self.strides[-1]),
        )
        across = problem.channels.strides.cols, self.strides[0]
        if self.s.by_channels:
            for tap in b.loop(0, count):
                self._add_run(
                    cols + tap * along[0],
                    totals + tap * along[1],
                    self.channels.size,
                    across,
                    weights + tap * last.strides.weights,
                    0,
                )
        else:
            for channel in b.loop(0, self.channels.size):
                self._add_run(
                    cols + channel * across[0],
                    totals + channel * across[1],
                    count,
                    along,
                    weights,
                    last.strides.weights,
                )
        if self.folder.types.needs_divisor:

            def counted(at: Index, lanes: int, old: list[Value]) -> list[Value]:
                weight = self._weight(weights + at * last.strides.weights, lanes, last.strides.weights)
                return [old[0] + self.folder.share(weight)]

            first, step = (
                self.divisors + dot(places, self.divisor_strides[1:]),
                last.dilation * self.divisor_strides[-1],
            )
            self._update([first], self.folder.kind, count, step, counted)

    def _weight(self, at: Index, lanes: int, step: Index) -> Value | None:
        has_taps = self.problem.types.weights is not None
        of_tap = self.folder.weight(self.access.read("weights", at, lanes, step)) if has_taps else None
        weight = terms.term_weight(self.weight, of_tap)
        return None if weight is None else self.b.spread(weight, lanes)

    def _add_run(
        self,
        cols: Index,
        totals: Index,
        count: Index,
        steps: Sequence[Index],
        weights: Index,
        weight_step: Index,
    ) -> None:
        folder = self.folder

        def added(at: Index, lanes: int, old: list[Value]) -> list[Value]:
            bits = self.access.read("cols", cols + at * steps[0], lanes, steps[0])
            value = folder.contribution(bits, self._weight(weights + at * weight_step, lanes, weight_step))
            if not folder.types.two_words:
                return [folder.combine(old[0], value)]
            high, low = two_words(value)
            return [old[0] + low, old[1] + high]

        blocks = [self.totals, self.highs][: 1 + folder.types.two_words]
        self._update([each + totals for each in blocks], self.kind, count, steps[1], added)

    def _update(
        self, firsts: Sequence[Index], kind: Any, count: Index, step: Any, new: Callable[..., list[Value]]
    ) -> None:
        """Replace runs of numbers in scratch."""
        b, bits = self.b, np.dtype(f"u{self.s.number_bytes}")

        def load(at: Index, lanes: int) -> list[Value]:
            return [memory.load(b, first + at * step, bits, lanes, step).bits_as(kind) for first in firsts]

        def store(at: Index, lanes: int, old: list[Value]) -> None:
            for first, value in zip(firsts, new(at, lanes, old), strict=True):
                memory.store(b, first + at * step, bits, value.bits_as(memory.bits_kind(bits)), step)

        memory.cover(b, count, self.lanes if step == bits.itemsize else 1, store, load)

    def finish(self) -> None:
        b, sizes = self.b, [self.channels.size, *(piece.size for piece in self.pieces)]
        dim = 0 if self.s.by_channels else len(sizes) - 1
        for rest in b.nest(sizes[:dim] + sizes[dim + 1 :]):
            self._finish_run([*rest[:dim], 0, *rest[dim:]], dim, sizes[dim])

    def _finish_run(self, first: Sequence[Index], dim: int, count: Index) -> None:
        """Along the channels or the last axis, which are dimensions of ``first``."""
        b, problem, access, types = self.b, self.problem, self.access, self.folder.types
        own = problem.image_dimensions[-1 - len(problem.spans) :]
        whole = [piece.start + at for piece, at in zip([self.channels, *self.pieces], first, strict=True)]
        target = offset("image", [*self.image, *whole], problem.image_dimensions)
        step, bias_step = own[dim].strides.image, own[dim].strides.bias

        def old(at: Index, lanes: int) -> Value | None:
            return (
                access.read("image", target + at * step, lanes, step) if types.arithmetic.accumulate else None
            )

        def store(at: Index, lanes: int, old: Value | None) -> None:
            place = dot(first, self.strides) + at * self.s.number_bytes
            high = b.load(self.highs + place, I64, lanes) if types.two_words else None
            divisor = bias = None
            if types.needs_divisor:
                address = (
                    self.divisors
                    + dot(first[1:], self.divisor_strides[1:])
                    + at * (self.s.number_bytes if dim else 0)
                )
                divisor = b.spread(b.load(address, self.folder.kind, lanes if dim else 1), lanes)
            if types.bias is not None:
                bias = access.read(
                    "bias", whole[0] * problem.channels.strides.bias + at * bias_step, lanes, bias_step
                )
            bits = self.folder.finish(b.load(self.totals + place, self.kind, lanes), divisor, bias, old, high)
            access.write("image", target + at * step, bits, step)

        memory.cover(b, count, self.lanes, store, old)
