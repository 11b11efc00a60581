"""Emit matrix transposes, one micro-tile at a time in registers.

    a0 a1 a2 a3      split      a0 b0 c0 d0 e0 ..
    b0 b1 b2 b3     ------->    a1 b1 c1 d1 e1 ..
    c0 c1 c2 c3     <-------    a2 b2 c2 d2 e2 ..
    ..               merge      a3 b3 c3 d3 e3 ..
    records                     fields

A micro-tile is a vector of each of a few fields. Shuffles stay within 128 bits, where every processor has
fast ones; the narrow loads or stores on the side of the records do the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.values import Index, Kind, Value, floor_power_of_two
from patchfold.core.dtypes import DType

_SHUFFLED_BYTES = 16
# Each record of a micro-tile has a load or a store of its own in the code.
_MOST_RECORDS = 32
# Whole vectors of short records are shuffled instead, at a cost that grows as the square of their fields.
_MOST_PACKED, _PACKED_BYTES = 7, 24


class MicroTile(NamedTuple):
    """Both are powers of two, except that a ``packed`` one has whole records, which follow each other."""

    records: int
    fields: int
    packed: bool = False

    @staticmethod
    def of(
        records: int, fields: int, itemsize: int, vector_bytes: int, packed: bool = False
    ) -> "MicroTile | None":
        """The largest within so many of each; None if that is no better than single elements."""
        lanes = floor_power_of_two(max(1, min(records, vector_bytes // itemsize)))
        # Four fields that make a micro-tile of their own take fewer shuffles so.
        packed = packed and not (fields == 4 <= lanes and fields * itemsize <= _SHUFFLED_BYTES)
        if packed and lanes > 1 and 1 < fields <= _MOST_PACKED and fields * itemsize <= _PACKED_BYTES:
            return MicroTile(lanes, fields, packed)
        records = min(lanes, _MOST_RECORDS)
        fields = floor_power_of_two(max(1, min(fields, records, _SHUFFLED_BYTES // itemsize)))
        return MicroTile(records, fields) if fields > 1 else None


SCALAR = MicroTile(1, 1)


class Matrix(NamedTuple):
    address: Index
    pitch: Index  # between records, or between fields
    dtype: DType


def transpose(
    b: VectorBuilder,
    micro: MicroTile,
    counts: tuple[Index, Index],
    records: Matrix,
    fields: Matrix,
    splits: bool,
    step: int = 1,
    before_each: Callable[[Index, Index], None] = lambda record, field: None,
) -> None:
    """``counts`` are the records and the fields. Within a record that is split, fields are ``step`` apart.

    If the fields to merge are known to be fewer than a micro-tile's, zeros may be written for the rest.
    """
    itemsize = records.dtype.itemsize
    present = min(micro.fields, counts[1]) if isinstance(counts[1], int) and not splits else micro.fields

    def sweep(size: MicroTile) -> None:
        for record in _starts(b, counts[0], size.records):
            for field in _starts(b, counts[1], min(size.fields, present)):
                if size == micro:
                    before_each(record, field)
                narrow = records.address + record * records.pitch + field * (step * itemsize)
                wide = fields.address + field * fields.pitch + record * itemsize
                if splits:
                    _split(b, size, records._replace(address=narrow), step, fields._replace(address=wide))
                else:
                    sources = [wide + at * fields.pitch for at in range(min(size.fields, present))]
                    _merge(b, size, sources, fields.dtype, records._replace(address=narrow))

    fits = (b.value(counts[0]) >= micro.records) & (b.value(counts[1]) >= present)
    with b.either(fits, likely=True) as (large, small):
        with large:
            sweep(micro)
        with small:
            sweep(SCALAR)


def merge_scattered(
    b: VectorBuilder,
    micro: MicroTile,
    counts: tuple[Index, int],
    records: Matrix,
    field_at: Callable[[Index], Index],
) -> None:
    """Merge fields that are not evenly spaced. There must be a whole micro-tile of each count."""
    itemsize = records.dtype.itemsize
    for field in _starts(b, counts[1], micro.fields):
        firsts = [field_at(field + at) for at in range(micro.fields)]
        for record in _starts(b, counts[0], micro.records):
            target = records._replace(address=records.address + record * records.pitch + field * itemsize)
            _merge(b, micro, [first + record * itemsize for first in firsts], records.dtype, target)


def _starts(b: VectorBuilder, count: Index, width: int) -> Iterator[Index]:
    """The last overlaps its neighbour."""
    for start in b.loop(0, count, width):
        yield start if width == 1 else b.minimum(start, count - width)


def _split(b: VectorBuilder, micro: MicroTile, records: Matrix, step: int, fields: Matrix) -> None:
    dtype, kind = records.dtype, memory.bits_kind(records.dtype)
    if micro.packed:
        whole_records = memory.load(b, records.address, dtype, micro.records * micro.fields, dtype.itemsize)
        for at in range(micro.fields):
            field = b.shuffle([whole_records], range(at, whole_records.lanes, micro.fields))
            b.store(fields.address + at * fields.pitch, field)
        return
    addresses = [records.address + at * records.pitch for at in range(micro.records)]
    # A short record is inserted straight from memory if it is loaded as one number.
    whole, group = Kind("uint", kind.bits * micro.fields), _group(micro, dtype)
    as_numbers = step == 1 and dtype.isnative and whole.bits <= 64
    vectors = []
    for held in _places(micro, group):
        if as_numbers:
            vectors.append(b.pack([b.load(addresses[at], whole) for at in held]).bits_as(kind))
        else:
            loaded = [
                memory.load(b, addresses[at], dtype, micro.fields, step * dtype.itemsize) for at in held
            ]
            vectors.append(b.shuffle(loaded, range(micro.records)))
    for at, vector in enumerate(_zipped(b, vectors, group, group)):
        b.store(fields.address + at * fields.pitch, vector)


def fields_of(b: VectorBuilder, records: Sequence[Value], convert: Callable[[Value], Value]) -> list[Value]:
    """A vector of each field of some loaded records, which are converted on the way."""
    micro = MicroTile(len(records), records[0].lanes)
    held = ([records[at] for at in places] for places in _places(micro, micro.fields))
    vectors = [convert(b.shuffle(each, range(micro.records))) for each in held]
    return _zipped(b, vectors, micro.fields, micro.fields)


def _merge(
    b: VectorBuilder, micro: MicroTile, fields: Sequence[Index], dtype: DType, records: Matrix
) -> None:
    vectors = [memory.load(b, address, dtype, micro.records, dtype.itemsize) for address in fields]
    vectors += [b.value(0, vectors[0])] * (micro.fields - len(fields))
    if micro.packed:
        b.store(records.address, b.interleave(vectors))
    else:
        store_transposed(b, vectors, records)


def store_transposed(b: VectorBuilder, vectors: list[Value], records: Matrix) -> None:
    """A vector of each field of a micro-tile, as its records."""
    micro = MicroTile(vectors[0].lanes, len(vectors))
    group = _group(micro, records.dtype)
    for vector, held in zip(_zipped(b, vectors, group, micro.fields), _places(micro, group), strict=True):
        for place, at in enumerate(held):
            record = b.shuffle([vector], range(place * micro.fields, (place + 1) * micro.fields))
            b.store(records.address + at * records.pitch, record)


def _group(micro: MicroTile, dtype: DType) -> int:
    """The lanes within which shuffles stay."""
    return max(1, min(micro.records, _SHUFFLED_BYTES // dtype.itemsize))


def _places(micro: MicroTile, group: int) -> list[list[int]]:
    """The records that each vector holds."""
    each = group // micro.fields
    return [
        [first + vector * each + at for first in range(0, micro.records, group) for at in range(each)]
        for vector in range(micro.fields)
    ]


def _zipped(b: VectorBuilder, vectors: list[Value], group: int, rows: int) -> list[Value]:
    """Transposes the matrix of so many rows that each group of lanes holds, by halving and interleaving."""
    lanes, half = vectors[0].lanes, len(vectors) // 2
    low = [at - at % group + at % group // 2 + at % 2 * lanes for at in range(lanes)]
    for _ in range(rows.bit_length() - 1):
        vectors = [
            b.shuffle(pair, [pick + shift for pick in low])
            for pair in zip(vectors[:half], vectors[half:], strict=True)
            for shift in (0, group // 2)
        ]
    return vectors
