"""Emit the moves of rows between an array and scratch: any type and strides, never beyond the elements."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen import formats
from patchfold.codegen.cpu import memory, transposing
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import Index, Kind, Value
from patchfold.operators.weighted.cpu.layout import Strided

# Channels or taps that lie together are transposed so many at a time: the floats of a 128-bit shuffle.
_FIELDS = 4


class Rows(NamedTuple):
    """The same row of several planes, which are channels or taps."""

    array: Strided
    address: Index  # of the first plane's first element or window
    planes: Index
    phases: int  # of each window
    scratch: Index
    pitch: int  # between the planes in scratch
    lead: Index  # from these to what will be moved soon


class Mover(NamedTuple):
    """In either direction. On the way out, numbers are multiplied by ``scale``."""

    b: VectorBuilder
    kind: Kind
    lanes: int
    inward: bool
    scale: float = 1.0

    def move(self, rows: Rows, count: Index) -> None:
        """So many elements or windows."""
        array = rows.array
        step = array.spatial[-1]
        if rows.phases > 1 and array.in_order:
            rows, count, step = rows._replace(phases=1), count * rows.phases, array.phase[-1]
        dense = memory.is_dense(array.inner, array.dtype.itemsize)
        if not dense or rows.phases > 1 or (isinstance(rows.planes, int) and rows.planes < _FIELDS):
            self._by_planes(rows, count, step, self._widths(count))
        elif isinstance(rows.planes, int):
            self._by_records(rows, count, step)
        else:
            with self.b.either(rows.planes >= _FIELDS, likely=True) as (many, few):
                with many:
                    self._by_records(rows, count, step)
                with few:
                    self._by_planes(rows, count, step, [1])

    def _widths(self, count: Index) -> Iterator[int]:
        """Branch to the widest vector that the count fills."""
        widths = sorted({self.lanes, min(self.lanes, _FIELDS), 1}, reverse=True)
        for wider, width in zip([None, *widths], widths, strict=False):
            count = self.b.value(count)
            with self.b.when((count >= width) & (wider is None or count < wider)):
                yield width

    def _starts(self, count: Index, width: int) -> Iterator[Index]:
        """The last vector overlaps its neighbour."""
        for start in self.b.loop(0, count, width):
            yield self.b.minimum(start, count - width) if width > 1 else start

    def _by_planes(self, rows: Rows, count: Index, step: Index, widths: Iterator[int] | list[int]) -> None:
        b, array, size = self.b, rows.array, self.kind.bits // 8
        for width in widths:
            for plane in b.loop(0, rows.planes):
                first, row = rows.address + plane * array.inner, rows.scratch + plane * rows.pitch
                for start in self._starts(count, width):
                    phases = [first + start * step + phase * array.phase[-1] for phase in range(rows.phases)]
                    for address in phases if width == self.lanes else ():
                        b.prefetch(address + rows.lead)
                    place = row + start * (rows.phases * size)
                    if self.inward:
                        loaded = [
                            self._decoded(array, memory.load(b, each, array.dtype, width, step))
                            for each in phases
                        ]
                        b.store(place, b.interleave(loaded) if rows.phases > 1 else loaded[0])
                        continue
                    bits = self._encoded(array, b.load(place, self.kind, width * rows.phases))
                    for phase, address in enumerate(phases):
                        own = (
                            b.shuffle([bits], range(phase, bits.lanes, rows.phases))
                            if rows.phases > 1
                            else bits
                        )
                        memory.store(b, address, array.dtype, own, step)

    def _by_records(self, rows: Rows, count: Index, step: Index) -> None:
        """The planes of one element lie together."""
        b, itemsize, size = self.b, rows.array.dtype.itemsize, self.kind.bits // 8
        for width in self._widths(count):
            for start in self._starts(count, width):
                first = rows.address + start * step
                for line in b.loop(0, rows.planes * itemsize, LINE) if width == self.lanes else ():
                    for lane in range(width):
                        b.prefetch(first + lane * step + (line + rows.lead))
                for plane in self._starts(rows.planes, _FIELDS):
                    records = [first + plane * itemsize + lane * step for lane in range(width)]
                    places = [
                        rows.scratch + (plane + field) * rows.pitch + start * size for field in range(_FIELDS)
                    ]
                    (self._split if self.inward else self._merge)(rows.array, records, places)

    def _split(self, array: Strided, records: Sequence[Index], places: Sequence[Index]) -> None:
        b = self.b
        loaded = [memory.load(b, each, array.dtype, _FIELDS, array.dtype.itemsize) for each in records]
        if len(records) >= _FIELDS:
            fields = transposing.fields_of(b, loaded, lambda bits: self._decoded(array, bits))
        else:
            whole = self._decoded(array, b.shuffle(loaded, range(_FIELDS * len(records))))
            fields = [b.shuffle([whole], range(field, whole.lanes, _FIELDS)) for field in range(_FIELDS)]
        for place, field in zip(places, fields, strict=True):
            b.store(place, field)

    def _merge(self, array: Strided, records: Sequence[Index], places: Sequence[Index]) -> None:
        b = self.b
        bits = self._encoded(
            array, b.interleave([b.load(place, self.kind, len(records)) for place in places])
        )
        bits = memory.stored_bits(b, bits, array.dtype)
        for at, address in enumerate(records):
            b.store(address, b.shuffle([bits], range(at * _FIELDS, (at + 1) * _FIELDS)))

    def _decoded(self, array: Strided, bits: Value) -> Value:
        return formats.decode(self.b, bits, array.dtype)

    def _encoded(self, array: Strided, numbers: Value) -> Value:
        return formats.encode_float(self.b, numbers if self.scale == 1 else numbers * self.scale, array.dtype)
