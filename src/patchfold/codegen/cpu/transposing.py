"""Transposing a matrix, a block at a time in registers.

    a0 a1 a2 a3      split      a0 b0 c0 d0 e0 ..
    b0 b1 b2 b3     ------->    a1 b1 c1 d1 e1 ..
    c0 c1 c2 c3     <-------    a2 b2 c2 d2 e2 ..
    ..               merge      a3 b3 c3 d3 e3 ..
    records                     fields

A block is a vector of each of a few fields. Shuffles stay within 128 bits, where every processor has fast
ones; the narrow loads or stores on the side of the records do the rest.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.values import Index, Kind, Value, floor_power_of_two
from patchfold.core.dtypes import DType

_SHUFFLED_BYTES = 16
# Each record of a block has a load or a store of its own in the code.
_MOST_RECORDS = 32
# Whole vectors of short records are shuffled instead, at a cost that grows as the square of their fields.
_MOST_PACKED, _PACKED_BYTES = 7, 24


class Block(NamedTuple):
    """Both are powers of two, except that a ``packed`` block has whole records, which follow each other."""

    records: int
    fields: int
    packed: bool = False

    @staticmethod
    def of(
        records: int, fields: int, itemsize: int, vector_bytes: int, packed: bool = False
    ) -> "Block | None":
        """The largest within so many of each; None if that is no better than single elements."""
        lanes = floor_power_of_two(max(1, min(records, vector_bytes // itemsize)))
        if packed and lanes > 1 and 1 < fields <= _MOST_PACKED and fields * itemsize <= _PACKED_BYTES:
            return Block(lanes, fields, packed)
        records = min(lanes, _MOST_RECORDS)
        fields = floor_power_of_two(max(1, min(fields, records, _SHUFFLED_BYTES // itemsize)))
        return Block(records, fields) if fields > 1 else None


class Matrix(NamedTuple):
    address: Index
    pitch: Index  # between records, or between fields
    dtype: DType


def transpose(
    b: VectorBuilder,
    block: Block,
    counts: tuple[Index, Index],
    records: Matrix,
    fields: Matrix,
    splits: bool,
    step: int = 1,
    before_block: Callable[[Index, Index], None] = lambda record, field: None,
) -> None:
    """``counts`` are the records and the fields. Within a record that is split, fields are ``step`` apart.

    If the fields to merge are known to be fewer than a block's, zeros may be written for the rest.
    """
    itemsize = records.dtype.itemsize
    present = min(block.fields, counts[1]) if isinstance(counts[1], int) and not splits else block.fields

    def blocks(size: Block) -> None:
        for record in _starts(b, counts[0], size.records):
            for field in _starts(b, counts[1], min(size.fields, present)):
                if size == block:
                    before_block(record, field)
                narrow = records.address + record * records.pitch + field * (step * itemsize)
                wide = fields.address + field * fields.pitch + record * itemsize
                if splits:
                    _split(b, size, records._replace(address=narrow), step, fields._replace(address=wide))
                else:
                    sources = [wide + at * fields.pitch for at in range(min(size.fields, present))]
                    _merge(b, size, sources, fields.dtype, records._replace(address=narrow))

    fits = (b.value(counts[0]) >= block.records) & (b.value(counts[1]) >= present)
    with b.either(fits, likely=True) as (large, small):
        with large:
            blocks(block)
        with small:
            blocks(Block(1, 1))


def merge_scattered(
    b: VectorBuilder,
    block: Block,
    counts: tuple[Index, int],
    records: Matrix,
    field_at: Callable[[Index], Index],
) -> None:
    """Merge fields that are not evenly spaced. There must be a whole block of each count."""
    itemsize = records.dtype.itemsize
    for field in _starts(b, counts[1], block.fields):
        firsts = [field_at(field + at) for at in range(block.fields)]
        for record in _starts(b, counts[0], block.records):
            target = records._replace(address=records.address + record * records.pitch + field * itemsize)
            _merge(b, block, [first + record * itemsize for first in firsts], records.dtype, target)


def _starts(b: VectorBuilder, count: Index, width: int) -> Iterator[Index]:
    """The last overlaps its neighbour."""
    for start in b.loop(0, count, width):
        yield start if width == 1 else b.minimum(start, count - width)


def _split(b: VectorBuilder, block: Block, records: Matrix, step: int, fields: Matrix) -> None:
    dtype, kind = records.dtype, memory.bits_kind(records.dtype)
    if block.packed:
        whole_records = memory.load(b, records.address, dtype, block.records * block.fields, dtype.itemsize)
        for at in range(block.fields):
            field = b.shuffle([whole_records], range(at, whole_records.lanes, block.fields))
            b.store(fields.address + at * fields.pitch, field)
        return
    addresses = [records.address + at * records.pitch for at in range(block.records)]
    # A short record is inserted straight from memory if it is loaded as one number.
    whole, group = Kind("uint", kind.bits * block.fields), _group(block, dtype)
    as_numbers = step == 1 and dtype.isnative and whole.bits <= 64
    vectors = []
    for held in _places(block, group):
        if as_numbers:
            vectors.append(b.pack([b.load(addresses[at], whole) for at in held]).bits_as(kind))
        else:
            loaded = [
                memory.load(b, addresses[at], dtype, block.fields, step * dtype.itemsize) for at in held
            ]
            vectors.append(b.shuffle(loaded, range(block.records)))
    for at, vector in enumerate(_zipped(b, vectors, group, group)):
        b.store(fields.address + at * fields.pitch, vector)


def fields_of(b: VectorBuilder, records: Sequence[Value], convert: Callable[[Value], Value]) -> list[Value]:
    """A vector of each field of some loaded records, which are converted on the way."""
    block = Block(len(records), records[0].lanes)
    held = ([records[at] for at in places] for places in _places(block, block.fields))
    vectors = [convert(b.shuffle(each, range(block.records))) for each in held]
    return _zipped(b, vectors, block.fields, block.fields)


def _merge(b: VectorBuilder, block: Block, fields: Sequence[Index], dtype: DType, records: Matrix) -> None:
    vectors = [memory.load(b, address, dtype, block.records, dtype.itemsize) for address in fields]
    vectors += [b.value(0, vectors[0])] * (block.fields - len(fields))
    if block.packed:
        b.store(records.address, b.interleave(vectors))
        return
    group = _group(block, dtype)
    for vector, held in zip(_zipped(b, vectors, group, block.fields), _places(block, group), strict=True):
        for place, at in enumerate(held):
            record = b.shuffle([vector], range(place * block.fields, (place + 1) * block.fields))
            b.store(records.address + at * records.pitch, record)


def _group(block: Block, dtype: DType) -> int:
    """The lanes within which shuffles stay."""
    return max(1, min(block.records, _SHUFFLED_BYTES // dtype.itemsize))


def _places(block: Block, group: int) -> list[list[int]]:
    """The records that each vector holds."""
    each = group // block.fields
    return [
        [first + vector * each + at for first in range(0, block.records, group) for at in range(each)]
        for vector in range(block.fields)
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
