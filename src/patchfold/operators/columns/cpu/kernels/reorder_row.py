"""Bringing a row of a tile into the image's order, in scratch.

    phase 0   a c e      merge
    phase 1   b d f      ----->   a b c d e f

If the totals and the image are dense along different dimensions, the row is transposed with that plane.
"""

from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.transposing import Matrix, merge_scattered, transpose
from patchfold.codegen.values import Index
from patchfold.core.dtypes import DType
from patchfold.operators.columns.cpu.kernels.fold_layout import FoldLayout


class Source(NamedTuple):
    """A row laid out as the totals are."""

    address: Index
    words: DType
    cell_pitch: Index
    phase_pitch: Index
    plane_pitch: Index  # of the plane that it is transposed with


def reorder(
    b: VectorBuilder, layout: FoldLayout, count: Index, planes: Index, source: Source, target: Index
) -> None:
    relay, phases, words = layout.relay, layout.phases, source.words
    if relay is None:
        _interleave(b, phases, count, source, target)
        return
    if relay.across is not None and relay.across == layout.depth:
        records = Matrix(source.address, source.cell_pitch, words)
        transpose(b, relay.block, (count, planes), records, Matrix(target, relay.pitch, words), splits=True)
        return
    # Scratch has room for a whole block, however short the row.
    cells = b.maximum((count + phases - 1) // phases, relay.block.records)
    if relay.across is None:
        fields = Matrix(source.address, source.phase_pitch, words)
        transpose(b, relay.block, (cells, phases), Matrix(target, relay.pitch, words), fields, splits=False)
    elif joined := relay.joined:
        merge_scattered(
            b,
            relay.block,
            (cells, phases * joined),
            Matrix(target, phases * relay.pitch, words),
            lambda at: source.address + at // joined * source.phase_pitch + at % joined * source.plane_pitch,
        )
    else:
        for phase in b.loop(0, phases):
            records = Matrix(target + phase * relay.pitch, phases * relay.pitch, words)
            fields = Matrix(source.address + phase * source.phase_pitch, source.plane_pitch, words)
            transpose(b, relay.block, (cells, planes), records, fields, splits=False)


def _interleave(b: VectorBuilder, phases: int, count: Index, source: Source, target: Index) -> None:
    kind, itemsize = memory.bits_kind(source.words), source.words.itemsize
    lanes = b.lanes_of(itemsize)
    for cell in b.loop(0, (count + phases - 1) // phases, lanes):
        first = source.address + cell * itemsize
        vectors = [b.load(first + phase * source.phase_pitch, kind, lanes) for phase in range(phases)]
        b.store(target + cell * phases * itemsize, b.interleave(vectors))
