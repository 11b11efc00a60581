"""The main im2col kernel: stage a tile of the image in scratch, then copy runs from it in output order.

    image                     scratch (stride 2: two phases)          columns
      a b c d e f   stage     . b d f        tap 0: . b d     emit    . b d | a c e | b d f
                    ----->    a c e .        tap 1: a c e     ---->
                                             tap 2: b d f

Staging deals with padding, strides and byte order on the small side, once for each element. It leaves every
run of the result contiguous in scratch, so the large side is nothing but unmasked vector copies. An image
that needs none of that is not staged: the same loops read it in place.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece, locate
from patchfold.codegen.cpu.readahead import Prefetcher
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.writer import OVERSHOOT, BurstWriter, LineWriter, Produce
from patchfold.codegen.values import Index, Value, ceil_power_of_two, product, total
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.unfold_stage import ImageStage, LoopLevel, Stager

# Loops are written out while their body stays within this many vector copies.
_UNROLLED_COPIES = 64
# A loop takes longer over a round than a store does, so it makes this many lone copies in each.
_LONE_COPIES = 4
# Plain stores beyond the L2 cache wait for their lines. Fetching those this far ahead gains up to a third.
_WRITE_LEAD = 8192
# Longer runs take two vectors at a time, which AVX-512 makes one. That gains a tenth, but only in the cache.
_LONG_RUN_BYTES = 512


class Shifts(NamedTuple):
    """A level of taps ``shift*stride + phase``. Its tile is a range of phases, with all their shifts."""

    level: int
    kernel: int
    stride: int

    @property
    def most(self) -> int:
        """The shifts of phase 0."""
        return -(-self.kernel // self.stride)


class UnfoldTiles(NamedTuple):
    image: DType
    cols: DType
    levels: tuple[LoopLevel, ...]
    shifts: Shifts | None
    run: int  # how many of the last levels make one run
    streaming: bool
    burst: int  # if runs are too short to stream one by one, how many of the last levels go together
    group: int  # and how many rounds of the level around those
    stage: ImageStage | None
    prefetches: bool  # the next tile
    writes_ahead: bool  # the result's lines are prefetched
    readable: "tuple[Index, Index] | None"  # if lines are streamed from the image in place, its byte range

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        copier = _Copier(b, frame, self)
        stager = None if self.stage is None else Stager(b, frame, self.levels, self.stage, self.image)
        for item in frame.claimed(b):
            pieces, first = self._locate(b, item)
            prefetcher = Prefetcher(b, self._locate(b, item + 1)[1] - first if self.prefetches else None)
            source: Index = frame.image + first
            if stager is None:
                copier.prefetcher = prefetcher
            else:
                loops = (level.loop for level in self.levels)
                source = stager.stage(dict(zip(loops, pieces, strict=True)), prefetcher)
            for box, offset in self._shifted(b, pieces):
                offsets = (piece.start * level.cols for piece, level in zip(box, self.levels, strict=True))
                copier.copy(box, source + offset, frame.cols + total(offsets))
        copier.close()

    def _shifted(self, b: VectorBuilder, pieces: list[Piece]) -> Iterator[tuple[list[Piece], Index]]:
        """Loop over the boxes of the result that a tile has, and their offsets in what was staged."""
        if self.shifts is None:
            yield pieces, 0
            return
        at, kernel, stride = self.shifts
        for tap in b.loop(pieces[at].start, kernel, stride):
            taps = Piece(tap, b.minimum(pieces[at].size, kernel - tap))
            offset = self.levels[at].source_offset(tap - pieces[at].start)
            yield [*pieces[:at], taps, *pieces[at + 1 :]], offset

    def _locate(self, b: VectorBuilder, item: Index) -> tuple[list[Piece], Index]:
        """A tile, and its offset in the image if there were no padding."""
        pieces = locate(b, item, [level.tiling for level in self.levels])
        offsets = (piece.start * level.image for piece, level in zip(pieces, self.levels, strict=True))
        return pieces, total(offsets)


class _Copier:
    def __init__(self, b: VectorBuilder, frame: ColumnsFrame, schedule: UnfoldTiles) -> None:
        self.b, self.schedule, self.levels = b, schedule, schedule.levels
        self.itemsize, self.image, self.prefetcher = schedule.cols.itemsize, frame.image, Prefetcher(b, None)
        self.lanes = b.lanes_of(self.itemsize)
        self.source_type = schedule.image if schedule.stage is None else dtypes.native(schedule.image)
        self.writer: BurstWriter | LineWriter | None = None
        if schedule.streaming and schedule.burst:
            self.writer = BurstWriter(b, frame.scratch)
        elif schedule.streaming:
            self.writer = LineWriter(b, frame.scratch, schedule.cols)

    def close(self) -> None:
        if self.writer is not None:
            self.writer.close()

    def copy(self, pieces: list[Piece], source: Index, target: Index) -> None:
        counts = [piece.size for piece in pieces]
        outer = range(len(counts) - self.schedule.run)
        length = product(counts[outer.stop :])
        if isinstance(self.writer, BurstWriter):
            self._copy_bursts(self.writer, counts, source, target)
            return
        copies = self._copies(length) if self.writer is None else _UNROLLED_COPIES
        is_long = isinstance(length, int) and length * self.itemsize >= _LONG_RUN_BYTES
        lanes = self.lanes * (2 if is_long and not self.schedule.prefetches else 1)
        for row, place in self._loops(counts, outer, source, target, copies):
            row, place, step = self._oriented(length, row, place)
            produce = functools.partial(self._load, row, step)
            store = functools.partial(self._store, produce, place)
            self.prefetcher.touch(row)
            if self.writer is None:
                memory.cover(self.b, length, lanes, store)
            elif self.schedule.readable is None:
                self.writer.write(place, length, produce)
            else:
                with self.b.either(self._may_overshoot(row, length), likely=True) as (inside, at_an_end):
                    with inside:
                        self.writer.write(place, length, produce)
                    with at_an_end:
                        memory.cover(self.b, length, 1, store)

    def _may_overshoot(self, row: Index, length: Index) -> Value:
        """Whether the bytes on both sides of a run are the image's too."""
        assert self.schedule.readable is not None
        lowest, end = self.schedule.readable
        first = self.b.value(row - self.image)
        return (first >= lowest + OVERSHOOT) & (first + length * self.itemsize <= end - OVERSHOOT)

    def _copy_bursts(self, writer: BurstWriter, counts: list[Index], source: Index, target: Index) -> None:
        first, group = len(counts) - self.schedule.burst, self.schedule.group
        levels = zip(counts[first:], self.levels[first:], strict=True)
        lowest = total((count - 1) * level.cols for count, level in levels if level.backward)
        size = product(counts[first:]) * self.itemsize
        for rows, place in self._loops(counts, range(first - (group > 1)), source, target, _UNROLLED_COPIES):
            if group == 1:
                with writer.burst(place + lowest, size) as burst:
                    self._copy_short_runs(counts, rows, burst - lowest)
                continue
            for start in self.b.loop(0, counts[first - 1], group):
                rounds = self.b.minimum(group, counts[first - 1] - start)
                with writer.burst(place + lowest + start * size, rounds * size) as burst:
                    for at in self._rounds(rounds, counts[first:]):
                        offset = self.levels[first - 1].source_offset(start + at)
                        self._copy_short_runs(counts, rows + offset, burst - lowest + at * size)

    def _copy_short_runs(self, counts: list[Index], source: Index, target: Index) -> None:
        """The levels of one burst. A run in scratch is rounded up to whole vectors."""
        inner = range(len(counts) - self.schedule.burst, len(counts) - self.schedule.run)
        length = product(counts[inner.stop :])
        width = min(self.lanes, ceil_power_of_two(length)) if isinstance(length, int) else self.lanes
        for row, slot in self._loops(counts, inner, source, target, self._copies(length)):
            row, slot, step = self._oriented(length, row, slot)
            store = functools.partial(self._store, functools.partial(self._load, row, step), slot)
            if self.schedule.stage is None:
                memory.cover(self.b, length, self.lanes, store)
                continue
            for start in self.b.loop(0, length, width, unroll=memory.UNROLLED_VECTORS):
                store(start, width)

    def _load(self, row: Index, step: Index, start: Index, width: int) -> Value:
        self.prefetcher.vector(row + start * step, width, step)
        return memory.load(self.b, row + start * step, self.source_type, width, step)

    def _store(
        self, produce: Produce, place: Index, start: Index, width: int, _: Value | None = None
    ) -> None:
        step = self._cols_step
        if self.schedule.writes_ahead and width * self.itemsize >= LINE // 2:
            self.b.prefetch(place + start * step + _WRITE_LEAD)
        memory.store(self.b, place + start * step, self.schedule.cols, produce(start, width), step)

    @property
    def _cols_step(self) -> Index:
        level = self.levels[-1]
        return -level.cols if level.backward else level.cols

    def _oriented(self, length: Index, source: Index, target: Index) -> tuple[Index, Index, Index]:
        """Where a run starts in the source and in the result, and its step in the source."""
        level = self.levels[-1]
        if not level.backward:
            return source, target, level.source
        return source + (length - 1) * level.source, target + (length - 1) * level.cols, -level.source

    def _copies(self, length: Index) -> int:
        return -(-length // self.lanes) if isinstance(length, int) else _UNROLLED_COPIES

    def _rounds(self, count: Index, inside: list[Index]) -> Iterator[Index]:
        """A loop in a burst, around levels of those counts. Around a lone copy it is partly written out."""
        lone = len(inside) == self.schedule.run and self._copies(product(inside)) == 1
        whole = count & -_LONE_COPIES if lone and self.schedule.stage is not None else 0
        for first in self.b.loop(0, whole, _LONE_COPIES):
            yield from (first + at for at in range(_LONE_COPIES))
        yield from self.b.loop(whole, count)

    def _loops(
        self, counts: list[Index], which: range, source: Index, target: Index, copies: int
    ) -> Iterator[tuple[Index, Index]]:
        """Loop over some levels, around a body of so many vector copies."""
        if not which:
            yield source, target
            return
        level, count = self.levels[which[0]], counts[which[0]]
        inside = product(counts[at] for at in which[1:])
        unroll = _UNROLLED_COPIES // (inside * copies) if isinstance(inside, int) else 0
        is_last = self.schedule.burst and which[0] == len(counts) - self.schedule.run - 1
        if is_last and not isinstance(count, int):
            loop = self._rounds(count, counts[which[0] + 1 :])
        else:
            loop = self.b.loop(0, count, unroll=max(1, unroll))
        for rounds in loop:
            index = count - 1 - rounds if level.backward else rounds
            yield from self._loops(
                counts, which[1:], source + level.source_offset(index), target + index * level.cols, copies
            )
