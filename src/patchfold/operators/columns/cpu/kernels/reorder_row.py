"""Interleave the phases of a row of totals, in scratch, so that it is in the image's order.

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
from patchfold.operators.columns.cpu.kernels.fold_schedule import FoldSchedule


class ScratchRow(NamedTuple):
    """A row laid out as the totals are."""

    address: Index
    words: DType
    cell_pitch: Index
    phase_pitch: Index
    plane_pitch: Index  # of the plane that it is transposed with


def reorder_row(
    b: VectorBuilder, schedule: FoldSchedule, count: Index, planes: Index, source: ScratchRow, target: Index
) -> None:
    reorder, phases, words = schedule.reorder, schedule.phases, source.words
    if reorder is None:
        _interleave(b, phases, count, source, target)
        return
    if reorder.across is not None and reorder.across == schedule.depth:
        records = Matrix(source.address, source.cell_pitch, words)
        fields = Matrix(target, reorder.pitch, words)
        transpose(b, reorder.micro, (count, planes), records, fields, splits=True)
        return
    # Scratch has room for a whole micro-tile, however short the row.
    cells = b.maximum((count + phases - 1) // phases, reorder.micro.records)
    if reorder.across is None:
        fields = Matrix(source.address, source.phase_pitch, words)
        records = Matrix(target, reorder.pitch, words)
        transpose(b, reorder.micro, (cells, phases), records, fields, splits=False)
    elif joined := reorder.joined:
        merge_scattered(
            b,
            reorder.micro,
            (cells, phases * joined),
            Matrix(target, phases * reorder.pitch, words),
            lambda at: source.address + at // joined * source.phase_pitch + at % joined * source.plane_pitch,
        )
    else:
        for phase in b.loop(0, phases):
            records = Matrix(target + phase * reorder.pitch, phases * reorder.pitch, words)
            fields = Matrix(source.address + phase * source.phase_pitch, source.plane_pitch, words)
            transpose(b, reorder.micro, (cells, planes), records, fields, splits=False)


def _interleave(b: VectorBuilder, phases: int, count: Index, source: ScratchRow, target: Index) -> None:
    kind, itemsize = memory.bits_kind(source.words), source.words.itemsize
    lanes = b.lanes_of(itemsize)
    for cell in b.loop(0, (count + phases - 1) // phases, lanes):
        first = source.address + cell * itemsize
        vectors = [b.load(first + phase * source.phase_pitch, kind, lanes) for phase in range(phases)]
        b.store(target + cell * phases * itemsize, b.interleave(vectors))
