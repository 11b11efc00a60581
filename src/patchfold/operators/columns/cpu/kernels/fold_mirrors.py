"""col2im under reflect, symmetric, wrap or edge padding: sum the padded image, then fold its borders in.

    copy         -1    |       0       |    1
    cells        c  b  |  a  b  c  d  |  c  b          "reflect"
    totals                a  b  c  d                    for each copy in order:  totals += its cells

Cells are summed as a tiled col2im of the padded image would. An axis that the tile does not cut is summed
whole, once for all its copies.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece, Tiling, locate
from patchfold.codegen.cpu.readahead import Prefetcher
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Condition, Index, Value, total
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.fold_epilogue import RowEpilogue
from patchfold.operators.columns.cpu.kernels.fold_schedule import Cells, Tile
from patchfold.operators.columns.cpu.kernels.fold_tiles import FoldTiles
from patchfold.operators.columns.folding import Folder


class MirroredAxis(NamedTuple):
    tiling: Tiling  # of the image itself; if it is not cut, a tile holds all of the padding too
    before: Index
    first_copy: Index
    last_copy: Index
    multiple: int  # of which the first cell of a tile must be one


class _Copy(NamedTuple):
    """Along one axis, element ``e`` of ``elements`` is repeated by the cell ``base + sign*e``."""

    number: Index
    elements: Piece
    base: Index
    sign: Index
    summed: Piece  # the cells to sum for it


class FoldMirrors(NamedTuple):
    padded: FoldTiles  # as planned for the padded image
    pad_mode: str
    axes: tuple[MirroredAxis, ...]
    sums: Index  # where in scratch the cells are summed, laid out as the totals are

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        schedule, folder = self.padded, Folder(b, self.padded.types)
        adder, epilogue = schedule.adder(b, frame, folder), RowEpilogue(b, frame, schedule, folder)
        totals, sums = frame.scratch + schedule.scratch.totals, frame.scratch + self.sums
        zero, held = b.constant(0, folder.kind), b.variable(b.value(0))
        for item in frame.claimed(b):
            tile = self._tile(b, item)
            if schedule.prefetching.next_tile:
                lead = schedule.offset(self._tile(b, item + 1)) - schedule.offset(tile)
                adder.prefetcher = Prefetcher(b, lead)
            memory.fill(b, totals, schedule.scratch.tile_bytes, zero)
            held.set(-1)
            for copies in self._copies(b, tile, []):
                cells = self._cells(b, tile, copies)
                with b.when(held.get().differs(key := self._key(copies))):
                    held.set(key)
                    adder.begin(cells)
                    memory.fill(b, sums, schedule.scratch.tile_bytes, zero)
                    adder.add(cells, sums, for_divisor=False)
                _CopyAdder(b, schedule, folder, tile, cells, copies).merge(totals, sums)
            epilogue.finish(tile)
        epilogue.close()

    def _tile(self, b: VectorBuilder, item: Index) -> Tile:
        order = self.padded.tile_order
        tilings = [self.axes[x.dim].tiling if x.role == "element" else self.padded.tiling(x) for x in order]
        tile = Tile.of(b, self.padded, dict(zip(order, locate(b, item, tilings), strict=True)))
        return tile._replace(cells=[Cells(start, start + size, start) for start, size in tile.elements])

    def _cells(self, b: VectorBuilder, tile: Tile, copies: list[_Copy]) -> Tile:
        pieces = {Loop("plane", dim): piece for dim, piece in enumerate(tile.planes)}
        pieces |= {Loop("element", dim): copy.summed for dim, copy in enumerate(copies)}
        return Tile.of(b, self.padded, pieces)

    def _key(self, copies: list[_Copy]) -> Index:
        """A number for the cells that are summed, which only the copies of the cut axes change."""
        key: Index = 0
        for axis, copy in zip(self.axes, copies, strict=True):
            if axis.tiling.tile is not None:
                key = key * (axis.last_copy - axis.first_copy + 1) + (copy.number - axis.first_copy)
        return key

    def _copies(self, b: VectorBuilder, tile: Tile, outer: list[_Copy]) -> Iterator[list[_Copy]]:
        """Loop in row-major order over the copies of the image that repeat any of the tile."""
        if len(outer) == len(self.axes):
            yield outer
            return
        axis = self.axes[len(outer)]
        for number in b.loop(axis.first_copy, axis.last_copy + 1):
            copy = self._copy(b, len(outer), b.value(number), tile.elements[len(outer)])
            with b.when(copy.elements.size > 0):
                yield from self._copies(b, tile, [*outer, copy])

    def _copy(self, b: VectorBuilder, dim: int, number: Value, wanted: Piece) -> _Copy:
        axis, shape = self.axes[dim], self.padded.axes[dim].shape
        base, backward, first, stop = self._placed(b, number, axis.tiling.size)
        base = base + axis.before
        lowest = b.select(backward, base - wanted.start - wanted.size + 1, base + wanted.start)
        first = b.maximum(b.maximum(first + axis.before, 0), lowest)
        stop = b.minimum(b.minimum(stop + axis.before, shape.size), lowest + wanted.size)
        elements = Piece(b.select(backward, base - stop + 1, first - base), stop - first)
        first = first - first % axis.multiple
        summed = Piece(0, shape.size) if axis.tiling.tile is None else Piece(first, stop - first)
        return _Copy(number, elements, base, b.select(backward, -1, 1), summed)

    def _placed(self, b: VectorBuilder, number: Value, size: Index) -> tuple[Index, Condition, Index, Index]:
        """Where a copy has element 0, whether it runs backward, and the range of positions that it fills."""
        if self.pad_mode == "edge":
            first = b.select(number > 0, number + size - 1, number)
            return number, False, first, b.select(number < 0, number + 1, number + size)
        if self.pad_mode == "wrap":
            return number * size, False, number * size, (number + 1) * size
        backward = (number & 1).equals(1)
        if self.pad_mode == "symmetric":
            return (number + (number & 1)) * size - (number & 1), backward, number * size, (number + 1) * size
        # Neighbouring copies share an end, which belongs to the one nearer the image.
        first, stop = number * (size - 1), (number + 1) * (size - 1)
        base = (number + (number & 1)) * (size - 1)
        return base, backward, first + b.select(number > 0, 1, 0), stop + b.select(number < 0, 0, 1)


class _CopyAdder:
    """Adds the sums of one copy's cells onto the totals of their elements."""

    def __init__(
        self,
        b: VectorBuilder,
        schedule: FoldTiles,
        folder: Folder,
        tile: Tile,
        cells: Tile,
        copies: list[_Copy],
    ) -> None:
        self.b, self.schedule, self.kind = b, schedule, folder.kind
        self.tile, self.cells, self.copies = tile, cells, copies
        self.itemsize = folder.kind.bits // 8

    def merge(self, totals: Index, sums: Index) -> None:
        b, schedule, row = self.b, self.schedule, self.schedule.row_axis
        planes = [dim for dim in range(len(schedule.planes)) if Loop("plane", dim) != schedule.depth]
        axes = [dim for dim in range(len(schedule.axes)) if dim != row]
        outer, inner = axes[:-1], axes[-1:]
        for at in b.nest([self.tile.planes[dim].size for dim in planes]):
            plane = total(index * schedule.planes[dim].pitch for dim, index in zip(planes, at, strict=True))
            for slab in self._places(outer, totals + plane, sums + plane):
                self._merge_rows(inner, *slab)

    def _places(self, axes: list[int], totals: Index, sums: Index) -> Iterator[tuple[Index, Index]]:
        """Loop over the copy's elements along some axes, none of them the row's."""
        if not axes:
            yield totals, sums
            return
        copy, pitch = self.copies[axes[0]], self.schedule.axes[axes[0]].pitch
        target, source = self._offsets(axes[0], 0)
        totals, sums, step = totals + target, sums + source, copy.sign * pitch
        for index in self.b.loop(0, copy.elements.size):
            yield from self._places(axes[1:], totals + index * pitch, sums + index * step)

    def _offsets(self, dim: int, step: Index) -> tuple[Index, ...]:
        """Of one of a copy's elements in the totals, and of its cell in the sums."""
        schedule, copy, pitch = self.schedule, self.copies[dim], self.schedule.axes[dim].pitch
        element, phases = copy.elements.start + step, schedule.phases if dim == schedule.row_axis else 1
        places = (
            element - self.tile.cells[dim].origin,
            copy.base + copy.sign * element - self.cells.cells[dim].origin,
        )
        return tuple(at % phases * schedule.scratch.phase_pitch + at // phases * pitch for at in places)

    def _merge_rows(self, axes: list[int], totals: Index, sums: Index) -> None:
        """A phase may have a single cell, so it is located once for all the rows."""
        b, schedule, itemsize = self.b, self.schedule, self.itemsize
        copy, pitch = self.copies[schedule.row_axis], schedule.axes[schedule.row_axis].pitch
        for phase in b.loop(0, b.minimum(copy.elements.size, schedule.phases)):
            first, mirrored = self._offsets(schedule.row_axis, phase)
            rows = functools.partial(self._places, axes, totals + first, sums + mirrored)
            count = b.ceil_div(copy.elements.size - phase, schedule.phases)
            with b.either(b.value(copy.sign) > 0) as (forward, backward):
                with forward:
                    for target, source in rows():
                        self._add(count * pitch // itemsize, target, source, itemsize)
                with backward:
                    for target, source in rows():
                        self._add_reversed(count, pitch, target, source)

    def _add_reversed(self, count: Index, pitch: Index, target: Index, source: Index) -> None:
        if self.schedule.depth is None:
            self._add(count, target, source, -self.itemsize)
            return
        for cell in self.b.loop(0, count):
            self._add(pitch // self.itemsize, target + cell * pitch, source - cell * pitch, self.itemsize)

    def _add(self, count: Index, target: Index, source: Index, step: int) -> None:
        b, words = self.b, self.schedule.types.arithmetic.accumulator

        def load_old(start: Index, width: int) -> Value:
            return b.load(target + start * self.itemsize, self.kind, width)

        def add(start: Index, width: int, old: Value | None) -> None:
            assert old is not None
            cells = memory.load(b, source + start * step, words, width, step).bits_as(self.kind)
            b.store(target + start * self.itemsize, old + cells)

        memory.cover(b, count, b.lanes_of(self.itemsize), add, load_old)
