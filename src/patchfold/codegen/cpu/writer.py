"""Emit streaming (non-temporal) stores for runs of any length and alignment.

An ordinary store first reads its cache line from memory, which halves the rate. Streaming stores do not, but
need whole aligned lines, while runs have any length and alignment:

    runs     ..aaaaaaaaaaaaabbbbbbbbbbbbbccccccccccccc...
    lines    |       |       |       |       |       |

A line at either end of a contiguous piece may be shared with another thread, and is stored plainly. That
store would hold up all behind it until its line arrived, so it is prefetched and made a few pieces later.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import TypeAlias

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import I64, U8, U32, Index, Kind, Value
from patchfold.core.dtypes import DType

# From this length of run, blending lines in registers costs less than passing through a buffer.
LINED_RUN_BYTES = 128
# The most that one burst may write.
BURST_BYTES = 1024
# Flushing in small amounts lets the write-combining buffers drain while the next runs are assembled.
_FLUSH_BYTES = 512
# Room for a burst that starts just short of a flush, and overshoots.
_BURST_ROOM = _FLUSH_BYTES + BURST_BYTES + 2 * LINE
# Shared lines that wait, each beside its address and range.
_SLOTS, _SLOT = 8, 2 * LINE
# The start of scratch is the writer's. It lies within one page, because a store across two stalls streaming
# stores for as long as five lines take.
BUFFER_BYTES = _BURST_ROOM + _SLOTS * _SLOT
# How far outside a run the streaming writers may ask for its elements, in elements or bytes.
OVERSHOOT = LINE

# The bits of ``width`` elements of a run, from ``start``.
Produce: TypeAlias = Callable[[Index, int], Value]


class _Streamer:
    def __init__(self, b: VectorBuilder, buffer: Index) -> None:
        self.b, self.buffer, self.slots = b, buffer, buffer + _BURST_ROOM
        self.oldest = b.variable(b.value(0))
        for slot in b.loop(0, _SLOTS * _SLOT, _SLOT):
            b.store(self.slots + slot + LINE, b.constant(0, I64, 4))

    def _store_part(self, line: Index, content: Value, start: Index, stop: Index) -> None:
        """Some bytes of a line."""
        b, slot = self.b, self.slots + self.oldest.get()
        with b.when(b.value(start) < stop):
            b.prefetch(line)
            self._store_slot(slot)
            b.store(slot, content)
            for at, number in enumerate((line, start, stop)):
                b.store(slot + (LINE + 8 * at), b.number(b.value(number)))
            self.oldest.set((self.oldest.get() + _SLOT) & (_SLOTS * _SLOT - 1))

    def _store_slot(self, slot: Index) -> None:
        b = self.b
        line, start, stop = (b.load(slot + (LINE + 8 * at), I64) for at in range(3))

        def copy(at: Index, width: int, _: Value | None) -> None:
            b.store(line + start + at, b.load(slot + start + at, U8, width))

        if b.target.vector_bytes < LINE:
            memory.cover(b, stop - start, 16, copy)
            return
        with b.when(start < stop, likely=True):
            numbers = b.lane_numbers(U8, LINE)
            b.store_where(line, b.load(slot, U8, LINE), (numbers >= start.to(U8)) & (numbers < stop.to(U8)))

    def close(self) -> None:
        for slot in self.b.loop(0, _SLOTS * _SLOT, _SLOT):
            self._store_slot(self.slots + slot)
        self.b.fence()


class LineWriter(_Streamer):
    """For runs of a line or more, whose source may be read up to a line past either end.

    Each line is produced at the result's alignment. The one that a run ends in stays in registers, and is
    blended with the start of the next run.
    """

    def __init__(self, b: VectorBuilder, buffer: Index, dtype: DType) -> None:
        super().__init__(b, buffer)
        self.dtype, self.lanes = dtype, LINE // dtype.itemsize
        self.unit = Kind("uint", 8 * min(dtype.itemsize, 4))
        self.carried = b.variable(b.constant(0, self.unit, 8 * LINE // self.unit.bits))
        self.end, self.skip = b.variable(b.value(0)), b.variable(b.value(0))
        self.masks = buffer + LINE  # A line of ones and a line of zeros.
        b.store(self.masks, b.constant(-1, U32, LINE // 4))
        b.store(self.masks + LINE, b.constant(0, U32, LINE // 4))

    def write(self, address: Index, count: Index, produce: Produce) -> None:
        b, itemsize = self.b, self.dtype.itemsize
        into, end = address & (LINE - 1), address + count * itemsize
        with b.when(self.end.get().differs(address), likely=False):
            self._drain()
            self.skip.set(into)

        def line_from(start: Index) -> Value:
            return memory.stored_bits(b, produce(start, self.lanes), self.dtype).bits_as(self.unit)

        start = b.variable(b.value(-(into // itemsize)))
        first, carried = line_from(start.get()), self.carried.get()
        self.carried.set(
            ((first ^ carried) & b.load(self.masks + LINE - into, self.unit, carried.lanes)) ^ first
        )
        for line in b.loop(address - into, end & -LINE, LINE):
            with b.either(self.skip.get().equals(0), likely=True) as (whole, shared):
                with whole:
                    b.stream(line, self.carried.get())
                with shared:
                    self._store_carried(line, LINE)
                    self.skip.set(0)
            start.set(start.get() + self.lanes)
            self.carried.set(line_from(start.get()))
        self.end.set(end)

    def close(self) -> None:
        self._drain()
        super().close()

    def _drain(self) -> None:
        self._store_carried(self.end.get() & -LINE, self.end.get() & (LINE - 1))

    def _store_carried(self, line: Index, stop: Index) -> None:
        self._store_part(line, self.carried.get(), self.skip.get(), stop)


class RunWriter:
    """Writes contiguous runs through a `LineWriter` if ``streaming``, and else ``lanes`` at a time."""

    def __init__(self, b: VectorBuilder, buffer: Index, dtype: DType, lanes: int, streaming: bool) -> None:
        self.b, self.dtype, self.lanes = b, dtype, lanes
        self.lines = LineWriter(b, buffer, dtype) if streaming else None

    def write(self, address: Index, count: Index, produce: Produce) -> None:
        def store(start: Index, width: int, _: Value | None) -> None:
            size = self.dtype.itemsize
            memory.store(self.b, address + start * size, self.dtype, produce(start, width), size)

        if self.lines is not None:
            self.lines.write(address, count, produce)
        else:
            memory.cover(self.b, count, self.lanes, store)

    def close(self) -> None:
        if self.lines is not None:
            self.lines.close()


class BurstWriter(_Streamer):
    """For shorter runs: each is stored in a buffer over the last one's overshoot, and streamed from there.

    buffer   |..skip..|run|run|run|run|ru|n|run|......|
             ^ line                      ^ whole   ^ fill
    """

    def __init__(self, b: VectorBuilder, buffer: Index, streaming: bool = True) -> None:
        super().__init__(b, buffer)
        self.store_line = b.stream if streaming else b.store
        self.line, self.skip, self.fill = (b.variable(b.value(0)) for _ in range(3))

    @contextlib.contextmanager
    def burst(self, address: Index, size: Index) -> Iterator[Index]:
        """Where to put the ``size`` bytes that belong at ``address``."""
        jumps = (self.line.get() + self.fill.get()).differs(address)
        with self.b.when(jumps | (self.fill.get() >= _FLUSH_BYTES)):
            self._flush(jumps, address)
        yield self.buffer + self.fill.get()
        self.fill.set(self.fill.get() + size)

    def close(self) -> None:
        self._flush(self.fill.get() > 0, 0)
        super().close()

    def _flush(self, jumps: Value, address: Index) -> None:
        b, line, fill, skip = self.b, self.line.get(), self.fill.get(), self.skip.get()
        whole, first = fill & -LINE, (skip + (LINE - 1)) & -LINE
        with b.when(skip > 0, likely=False):
            self._store_part(line, b.load(self.buffer, U32, LINE // 4), skip, b.minimum(fill, LINE))
        for offset in b.loop(first, whole, LINE):
            self.store_line(line + offset, b.load(self.buffer + offset, U32, LINE // 4))
        rest = b.load(self.buffer + whole, U32, LINE // 4)
        with b.when(jumps & (whole >= first), likely=False):
            self._store_part(line + whole, rest, 0, fill - whole)
        b.store(self.buffer, rest)
        self.line.set(b.select(jumps, address & -LINE, line + whole))
        self.fill.set(b.select(jumps, address, fill) & (LINE - 1))
        self.skip.set(b.select(jumps, self.fill.get(), 0))
