"""col2im of listed windows on a GPU. A block owns a tile of the image, and a thread one element of it.

The block turns the index's bits into a queue of windows in shared memory, in order. Each thread then goes
down the queue and adds what lands on its element, so nothing needs an atomic.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from patchfold.codegen.gpu.builder import Buffer, KernelBuilder, words_of
from patchfold.codegen.values import U32, Condition, Index, Value, ceil_power_of_two, every, unravel
from patchfold.operators.columns.chosen import listing, terms
from patchfold.operators.columns.chosen.gpu_access import BLOCK, GpuAccess
from patchfold.operators.columns.chosen.listing import WORD, Slabs, offset
from patchfold.operators.columns.chosen.problem import Problem
from patchfold.operators.columns.folding import Tally

_WARP = 32
# Loads of a thread that are in flight together: its channels, of so many windows as fit.
_LOADS, _MOST_WINDOWS = 16, 8
# Words of the index that a thread reads in a round, and the windows that the queue holds.
_WORDS, _QUEUE = 8, 2048
# A block counts its bits in groups of so many threads, so that no sum has more terms.
_GROUP = 16


def plan(problem: Problem, buffers: tuple[Buffer, ...]) -> tuple["FoldListed", int]:
    """And its number of blocks."""
    channels = problem.channels.size
    lanes = min(ceil_power_of_two(channels), _WARP) if problem.is_interleaved else 1
    lengths = [1] * len(problem.spans)
    while math.prod(lengths) * lanes < BLOCK:
        # First along the last axis, until a warp writes 64 bytes of floats; then towards a cube.
        short = [dim for dim, span in enumerate(problem.spans) if lengths[dim] < span.size] or [
            len(lengths) - 1
        ]
        wide = short[-1] == len(lengths) - 1 and lengths[-1] * lanes < _WARP // 2
        lengths[short[-1] if wide else min(reversed(short), key=lengths.__getitem__)] *= 2
    chunks = -(-channels // (lanes * _LOADS))
    own = -(-channels // (lanes * chunks))
    slabs = Slabs.of(problem, lengths)
    together = 1 if problem.repeats else max(1, min(_MOST_WINDOWS, _LOADS // own))
    words = 1 if slabs.words <= BLOCK else _WORDS
    schedule = FoldListed(problem.for_kernel(True), buffers, slabs, lanes, own, chunks, together, words)
    images = math.prod(each.size for each in (*problem.batch, *problem.listed))
    return schedule, images * chunks * math.prod(listing.tile_counts(problem, lengths))


class FoldListed(NamedTuple):
    problem: Problem
    buffers: tuple[Buffer, ...]
    slabs: Slabs
    lanes: int  # neighbouring threads that have one element, and take turns at its channels
    channels: int  # of a thread
    chunks: int  # blocks that share out a tile's channels
    together: int  # windows whose loads are issued before any is added
    words: int  # of a thread in each round

    def emit(self, b: KernelBuilder) -> None:
        queue, element = _Queue(b, self.words), _Element(self, GpuAccess(b, self.buffers, self.problem))
        slabs = self.slabs.of_tile(self.problem, element.batch, [*element.listed, *element.tile])
        for count in queue.fillings(element.access, slabs, self.slabs.words):
            for first in b.loop(0, count, self.together):
                places = [first + at for at in range(self.together)]
                element.add(
                    [
                        (queue.window(b.minimum(at, count - 1)), number == 0 or at < count)
                        for number, at in enumerate(places)
                    ]
                )
        element.finish()


class _Queue:
    def __init__(self, b: KernelBuilder, words: int) -> None:
        self.b, self.words = b, words
        self.counts, self.groups, self.windows = (b.shared(size) for size in (BLOCK, BLOCK // _GROUP, _QUEUE))

    def window(self, at: Index) -> Value:
        return self.windows.get(self.b.value(at)).to(self.b.index)

    def fillings(self, access: GpuAccess, slabs: Sequence[Index], words: Index) -> Iterator[Index]:
        """Loop over them, with the number of windows in each."""
        b = self.b
        for start in b.loop(0, words, BLOCK * self.words):
            numbers = [start + b.lane() * self.words + at for at in range(self.words)]
            own = [
                b.select(at < words, listing.common_word(access, slabs, b.minimum(at, words - 1)), 0)
                for at in numbers
            ]
            before, total = self._ranks(sum(b.popcount(each) for each in own))
            for first in b.loop(0, total, _QUEUE):
                place = b.variable(before - first)
                for number, word in zip(numbers, own, strict=True):
                    for bit in listing.set_bits(b, word):
                        with b.when(b.within(place.get(), _QUEUE)):
                            self.windows.set(place.get(), b.value(number * WORD + bit).to(U32))
                        place.set(place.get() + 1)
                b.barrier()
                yield b.minimum(total - first, _QUEUE)
                b.barrier()
            b.barrier()

    def _ranks(self, count: Any) -> tuple[Value, Value]:
        """The sum of the earlier threads' counts, and that of all."""
        b, lane = self.b, self.b.lane()
        self.counts.set(lane, count)
        b.barrier()
        group, earlier, total = lane // _GROUP, b.constant(0, U32), b.constant(0, U32)
        for at in range(_GROUP - 1):
            earlier = earlier + b.select(lane % _GROUP > at, self.counts.get(group * _GROUP + at), 0)
        with b.when((lane % _GROUP).equals(_GROUP - 1)):
            self.groups.set(group, earlier + count)
        b.barrier()
        for at in range(BLOCK // _GROUP):
            size = self.groups.get(b.value(at))
            earlier, total = earlier + b.select(group > at, size, 0), total + size
        return earlier.to(b.index), total.to(b.index)


class _Hit(NamedTuple):
    lands: Condition
    weight: Value | None
    entries: list[Value]


class _Element:
    """A thread's."""

    def __init__(self, schedule: FoldListed, access: GpuAccess) -> None:
        self.access, self.problem, self.b = access, schedule.problem, access.b
        b, problem, lengths = self.b, self.problem, schedule.slabs.lengths
        images = [each.size for each in (*problem.batch, *problem.listed)]
        *indices, chunk = unravel(
            b.block_number(), [*images, *listing.tile_counts(problem, lengths), schedule.chunks]
        )
        self.batch, self.listed, self.tile = (
            indices[: len(problem.batch)],
            indices[len(problem.batch) : len(images)],
            indices[len(images) :],
        )
        *within, lane = unravel(b.lane(), [*lengths, schedule.lanes])
        self.places = [
            b.value(tile * length + at) for tile, length, at in zip(self.tile, lengths, within, strict=True)
        ]
        self.exists = every(at < span.size for at, span in zip(self.places, problem.spans, strict=True))
        channels = [
            b.value((chunk * schedule.channels + at) * schedule.lanes + lane)
            for at in range(schedule.channels)
        ]
        is_full = schedule.chunks * schedule.channels * schedule.lanes == problem.channels.size
        self.channels = [(at, is_full or at < problem.channels.size) for at in channels]
        self.folder = terms.folder_for(access, problem)
        self.tallies = [Tally(self.folder) for _ in channels]

    def add(self, windows: Sequence[tuple[Index, Condition]]) -> None:
        """Each with whether it counts."""
        if self.problem.repeats:
            for hit in self._hits(*windows[0]):
                self._count(hit)
            return
        for hit in [hit for window in windows for hit in self._hits(*window)]:
            self._count(hit)

    def _hits(self, number: Index, counts: Condition) -> Iterator[_Hit]:
        b, problem, access = self.b, self.problem, self.access
        window = listing.start(access, problem, self.batch, number)
        is_own = (b.value(image).equals(own) for image, own in zip(window.images, self.listed, strict=True))
        of_window = terms.window_weight(access, self.folder, problem, self.batch, number)
        for taps, lands in self._taps(window.positions, every((counts, self.exists, *is_own))):
            of_tap = None
            if problem.types.weights is not None:
                of_tap = self.folder.weight(
                    access.read("weights", offset("weights", taps, problem.spans), lands)
                )
            first = offset("cols", [*self.batch, *taps], [*problem.batch, *problem.spans]) + window.cols
            entries = [
                access.read("cols", first + at * problem.channels.strides.cols, every((lands, exists)))
                for at, exists in self.channels
            ]
            yield _Hit(lands, terms.term_weight(of_window, of_tap), entries)

    def _taps(
        self, positions: Sequence[Index], lands: Condition, dim: int = 0
    ) -> Iterator[tuple[list[Index], Condition]]:
        """The tap that may lie on the element; or where padding repeats it, a loop over those that do."""
        if dim == len(positions):
            yield [], lands
            return
        b, span, first = self.b, self.problem.spans[dim], positions[dim]
        distance = self.places[dim] - first
        tap, is_on = (
            distance // span.dilation,
            b.within(distance, span.extent) & (span.dilation == 1 or (distance % span.dilation).equals(0)),
        )
        if not self.problem.repeats:
            yield from (
                ([tap, *rest], all_land)
                for rest, all_land in self._taps(positions, every((lands, is_on)), dim + 1)
            )
            return
        inside = listing.is_inside(b, span, first)
        low = b.select(every((inside, is_on)), tap, 0)
        for each in b.loop(low, b.select(inside, b.select(is_on, tap + 1, 0), span.kernel)):
            with b.when(
                b.value(listing.element(b, self.problem, span, first + each * span.dilation)[0]).equals(
                    self.places[dim]
                )
            ):
                yield from (
                    ([each, *rest], all_land) for rest, all_land in self._taps(positions, lands, dim + 1)
                )

    def _count(self, hit: _Hit) -> None:
        with self.b.when(hit.lands):
            for tally, bits in zip(self.tallies, hit.entries, strict=True):
                tally.add(self.folder.contribution(bits, hit.weight), self.folder.share(hit.weight))

    def finish(self) -> None:
        problem, access, types = self.problem, self.access, self.folder.types
        dimensions = problem.image_dimensions
        for tally, (channel, exists) in zip(self.tallies, self.channels, strict=True):
            with self.b.when(every((self.exists, exists))):
                target = offset("image", [*self.batch, *self.listed, channel, *self.places], dimensions)
                bias = (
                    None
                    if types.bias is None
                    else access.read("bias", channel * problem.channels.strides.bias)
                )
                old = access.read("image", target) if types.arithmetic.accumulate else None
                access.write("image", target, words_of([tally.finish(bias, old)], types.image.itemsize), True)
