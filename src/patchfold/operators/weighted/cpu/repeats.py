"""Emit the transpose of a tile whose elements the padding repeats. Each copy of one adds its own sum."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen import axes
from patchfold.codegen.cpu.frame import Piece
from patchfold.codegen.values import BOOL, Condition, Index, every
from patchfold.operators.weighted.cpu import products
from patchfold.operators.weighted.cpu.layout import Cut, Plan
from patchfold.operators.weighted.cpu.staging import Scratch, Site


class _Cells(NamedTuple):
    """Along one axis: some positions, and the piece that holds them."""

    first: Index
    stop: Index
    piece: Piece
    is_own: Condition


def transpose(s: Scratch, site: Site, channels: Piece) -> None:
    """The tile's own sums, and those of each piece of the padding that repeats one of its elements."""
    totals = s.layout.totals
    s.clear_block(totals)
    for cells in _contributing(s, site):
        part = site._replace(pieces=[each.piece for each in cells])
        s.reaching_weights_in(part)
        s.outputs(part, channels, inward=True)
        products.window_sums(s, part, channels.size)
        for row in s.target_rows(part):
            found = [
                _own_place(s, site, dim, each.first + at)
                for dim, (each, at) in enumerate(zip(cells, row, strict=False))
            ]
            with s.b.when(every(is_own for _, is_own in found)):
                _add_row(
                    s,
                    site,
                    cells[-1],
                    channels.size,
                    s.gathered(part, channels.size, row),
                    [at for at, _ in found],
                )
    for row in s.target_rows(site):
        s.image_out(site, channels, row, s.at(totals, 0, *row), totals.strides[0])


def _positions(plan: Plan, dim: int, piece: Piece) -> tuple[Index, Index]:
    """The first and the end. On the last axis they may pass the image."""
    unit, before = (plan.last.stride, plan.before) if dim == len(plan.cuts) - 1 else (1, 0)
    return piece.start * unit - before, (piece.start + piece.size) * unit - before


def _own_place(s: Scratch, site: Site, dim: int, position: Index) -> tuple[Index, Condition]:
    """Where in the tile the element lies that a position repeats, and whether it does."""
    first, stop = _positions(s.plan, dim, site.pieces[dim])
    at = axes.source(s.b, s.b.value(position), s.plan.cuts[dim].span.size, s.plan.pad_mode) - first
    return at, s.b.within(at, stop - first)


def _contributing(s: Scratch, site: Site, outer: Sequence[_Cells] = ()) -> Iterator[Sequence[_Cells]]:
    b, dim = s.b, len(outer)
    if dim == len(s.plan.cuts):
        yield outer
        return
    for cells in _sides(s, site, dim, s.plan.cuts[dim]):
        counts = b.variable(b.select(cells.is_own, b.constant(True, BOOL), False))
        for position in b.loop(cells.first, b.select(cells.is_own, b.value(cells.first), cells.stop)):
            counts.set(counts.get() | _own_place(s, site, dim, position)[1])
        with b.when(counts.get()):
            yield from _contributing(s, site, (*outer, cells))


def _sides(s: Scratch, site: Site, dim: int, cut: Cut) -> Iterator[_Cells]:
    """Loop over pieces of the padding before the image, the tile itself, and pieces of that after it."""
    b, span = s.b, cut.span
    unit, before = (span.stride, span.before) if dim == len(s.plan.cuts) - 1 else (1, 0)
    own_first, own_stop = _positions(s.plan, dim, site.pieces[dim])
    reach = (span.windows - 1) * span.stride + (span.kernel - 1) * span.dilation + 1 - span.before
    for side in b.loop(0, 3):
        is_low, is_own = b.value(side).equals(0), b.value(side).equals(1)
        first = b.select(is_low, -span.before, b.select(is_own, b.maximum(own_first, 0), span.size))
        stop = b.select(is_low, 0, b.select(is_own, b.minimum(own_stop, span.size), reach))
        # A position before an outer axis is negative, but is then divided by 1.
        begin = (first + before) // unit
        end = b.select(first < stop, (stop - 1 + before) // unit + 1, begin)
        for start in b.loop(begin, end, cut.length):
            piece = Piece(start, b.minimum(cut.length, end - start))
            low, high = _positions(s.plan, dim, piece)
            yield _Cells(b.maximum(low, first), b.minimum(high, stop), piece, is_own)


def _add_row(
    s: Scratch, site: Site, cells: _Cells, channels: Index, sums: tuple[Index, int], row: Sequence[Index]
) -> None:
    """The tile's own row is added whole. What passes the image at its ends is never written out."""
    b, dim, totals, (address, pitch) = s.b, len(s.plan.cuts) - 1, s.layout.totals, sums
    low, high = _positions(s.plan, dim, cells.piece)
    with b.when(cells.is_own):
        for channel in b.loop(0, channels):
            for lane in b.loop(0, high - low, s.lanes):
                total = s.at(totals, channel, *row, lane)
                b.store(total, s.load(total) + s.load(address + channel * pitch + lane * s.size))
    for position in b.loop(cells.first, b.select(cells.is_own, b.value(cells.first), cells.stop)):
        at, is_own = _own_place(s, site, dim, position)
        with b.when(is_own):
            for channel in b.loop(0, channels):
                total, term = (
                    s.at(totals, channel, *row, at),
                    address + channel * pitch + (position - low) * s.size,
                )
                b.store(total, b.load(total, s.kind) + b.load(term, s.kind))
