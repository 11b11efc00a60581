"""Emit the moves of a tile's image, outputs and weights into scratch and out of it, with their padding."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen import axes, formats
from patchfold.codegen.affine import Affine
from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Frame, Piece
from patchfold.codegen.values import Condition, Index, Kind, Value, dot, every
from patchfold.operators.weighted import walks
from patchfold.operators.weighted.cpu.layout import Block, Cut, Layout, Plan
from patchfold.operators.weighted.cpu.moving import Mover, Rows
from patchfold.operators.weighted.problem import Span
from patchfold.operators.weighted.walks import Position, Step, Tile, Use

# With more taps, one row of weights is so long that what is prefetched for the next would leave the cache.
_TAPS_PREFETCHED_BY_ROW = 81


class Site(NamedTuple):
    """A tile of one group of one image. Its pieces count what a `Cut`'s length does."""

    batch: Sequence[Index]
    group: Index
    pieces: Sequence[Piece]


class Scratch:
    """One thread's."""

    def __init__(self, b: VectorBuilder, frame: Frame, plan: Plan) -> None:
        self.b, self.frame, self.plan, self.layout = b, frame, plan, Layout(plan)
        self.kind, self.lanes, self.size = Kind("float", 8 * plan.number_bytes), plan.lanes, plan.number_bytes
        self.arrays, self.zero = dict(plan.operands), b.constant(0, self.kind, plan.lanes)

    def at(self, block: Block, *indices: Index) -> Index:
        return block.at(self.frame.scratch, *indices)

    def load(self, address: Index) -> Value:
        return self.b.load(address, self.kind, self.lanes)

    def clear(self, address: Index, first: Index, stop: Index) -> None:
        """Up to a vector more."""
        for lane in self.b.loop(first, stop, self.lanes):
            self.b.store(address + lane * self.size, self.zero)

    def clear_block(self, block: Block) -> None:
        self.clear(self.frame.scratch, block.start // self.size, block.end // self.size)

    def target_rows(self, site: Site) -> Iterator[tuple[Index, ...]]:
        each = [1 if self.plan.transposed else cut.span.upsample for cut in self.plan.cuts]
        return self.b.nest([piece.size * count for piece, count in zip(site.pieces[:-1], each, strict=False)])

    def vectors(self, site: Site) -> Iterator[Index]:
        return self.b.loop(0, site.pieces[-1].size * self.plan.last.upsample, self.lanes)

    def sources(self, site: Site) -> list[Piece]:
        """For each axis, the positions or windows that a tile is computed from. Some may not exist."""
        b, plan, last = self.b, self.plan, site.pieces[-1]
        find = _windows_on if plan.transposed else _positions_under
        outer = [find(b, cut, piece) for cut, piece in zip(plan.cuts[:-1], site.pieces, strict=False)]
        if plan.transposed:
            return [*outer, Piece(last.start - plan.halo, last.size + plan.halo)]
        return [
            *outer,
            Piece(last.start * plan.last.stride - plan.before, (last.size + plan.halo) * plan.last.stride),
        ]

    def image_in(self, site: Site, channels: Piece) -> None:
        b, plan, layout, (*outer, last) = self.b, self.plan, self.layout, self.sources(site)
        for row in b.nest([piece.size for piece in outer]):
            found = [
                self._element(cut.span, piece.start + at)
                for cut, piece, at in zip(plan.cuts, outer, row, strict=False)
            ]
            block, place = (layout.row, ()) if plan.respaces else (layout.image, row)
            elements = [(at, 0) for at, _ in found]
            rows = self._rows("image", site, elements, channels, self.at(block, 0, *place), block.strides[0])
            self._padded_in(rows, last, plan.last.size, every(inside for _, inside in found))
            if plan.repeats and plan.last.padded:
                self._repeated_in(rows, last)
            if plan.respaces:
                self._respace(row, channels.size, last.size // plan.last.stride)

    def image_out(
        self, site: Site, channels: Piece, row: Sequence[Index], scratch: Index, pitch: int
    ) -> None:
        """One row, which lies in scratch as in the image."""
        b, plan, last = self.b, self.plan, site.pieces[-1]
        elements = [(piece.start + at, 0) for piece, at in zip(site.pieces, row, strict=False)]
        first = last.start * plan.last.stride - plan.before
        start, stop = b.maximum(first, 0), b.minimum(first + last.size * plan.last.stride, plan.last.size)
        rows = self._rows("image", site, elements, channels, scratch + (start - first) * self.size, pitch)
        self._mover(False).move(_from(rows, start), stop - start)

    def gathered(self, site: Site, channels: Index, row: Sequence[Index]) -> tuple[Index, int]:
        """The adjoint of `_respace`. Returns the address and the pitch of the row, in the image's order."""
        b, span, layout = self.b, self.plan.last, self.layout
        if not self.plan.respaces:
            return self.at(layout.image, 0, *row), layout.image.strides[0]
        for channel in b.loop(0, channels):
            for window in b.loop(0, site.pieces[-1].size, self.lanes):
                sums = []
                for phase in range(span.stride):
                    address = self.at(layout.image, channel, *row, phase, window * span.upsample)
                    wide = b.load(address, self.kind, self.lanes * span.upsample)
                    first, *rest = (
                        b.shuffle([wide], range(at, wide.lanes, span.upsample)) for at in range(span.upsample)
                    )
                    sums.append(sum(rest, first))
                b.store(self.at(layout.row, channel, window * span.stride), b.interleave(sums))
        return self.at(layout.row), layout.row.strides[0]

    def outputs(self, site: Site, channels: Piece, inward: bool) -> None:
        plan, block = self.plan, self.layout.outputs
        *outer, last = self.sources(site) if plan.transposed else site.pieces
        spans = [cut.span for cut in plan.cuts]
        for row in self.b.nest(
            [piece.size * span.upsample for piece, span in zip(outer, spans, strict=False)]
        ):
            places = [_output(*each) for each in zip(spans, outer, row, strict=False)]
            rows = self._rows("outputs", site, places, channels, self.at(block, 0, *row), block.strides[0])
            if inward:
                self._padded_in(rows, last, plan.last.windows, self._exist(places))
            else:
                self._mover(False).move(_from(rows, last.start), last.size)

    def weights(self, site: Site, role: str, block: Block, inward: bool) -> None:
        """Of a conv or a correlation."""
        plan, last = self.plan, site.pieces[-1]
        spans = [cut.span for cut in plan.cuts[:-1]]
        for row in self.target_rows(site):
            places = [_output(*each) for each in zip(spans, site.pieces, row, strict=False)]
            for taps in self.b.nest([span.kernel for span in spans]):
                rows = self._weight_rows(role, site, places, taps, block, (*row, *taps))
                self._mover(inward, role).move(_from(rows, last.start), last.size)

    def reaching_weights_in(self, site: Site) -> None:
        """Of a transpose: for each row of elements, the weights of the taps that land on it."""
        b, plan, last = self.b, self.plan, self.sources(site)[-1]
        for row in self.target_rows(site):
            targets = [piece.start + at for piece, at in zip(site.pieces, row, strict=False)]
            pairs = zip(plan.cuts, targets, strict=False)
            per_axis = [
                functools.partial(walks.transposed, b, cut.span, Tile(), Affine.of(at), "constant")
                for cut, at in pairs
            ]
            for (steps,) in walks.product(per_axis):
                places = [(step.source.at.value, step.source.phase.value) for step in steps]
                slots = [
                    slot(cut.span, at, step, step.uses[0])
                    for cut, at, step in zip(plan.cuts, targets, steps, strict=False)
                ]
                taps = [step.uses[0].tap.value for step in steps]
                rows = self._weight_rows("weights", site, places, taps, self.layout.weights, (*row, *slots))
                self._padded_in(rows, last, plan.last.windows, self._exist(places))

    def _mover(self, inward: bool, role: str = "") -> Mover:
        return Mover(
            self.b, self.kind, self.lanes, inward, 1.0 if role == "probabilities" else self.plan.scale
        )

    def _rows(
        self,
        role: str,
        site: Site,
        places: Sequence[tuple[Index, Index]],
        planes: Piece,
        scratch: Index,
        pitch: int,
    ) -> Rows:
        array = self.arrays[role]
        offset = dot(site.batch, array.batch) + site.group * array.group + planes.start * array.inner
        for (at, phase), spatial, between_phases in zip(places, array.spatial, array.phase, strict=False):
            offset = offset + at * spatial + phase * between_phases
        phases = 1 if role == "image" else self.plan.last.upsample
        lead = array.spatial[-2] if places else planes.size * array.inner
        return Rows(array, self.frame.arrays[array.slot] + offset, planes.size, phases, scratch, pitch, lead)

    def _weight_rows(
        self,
        role: str,
        site: Site,
        places: Sequence[tuple[Index, Index]],
        taps: Sequence[Index],
        block: Block,
        at: Sequence[Index],
    ) -> Rows:
        first: Index = 0
        count, kernel = 1, self.plan.last.kernel
        for cut, tap in zip(self.plan.cuts, [*taps, 0], strict=True):
            first, count = first * cut.span.kernel + tap, count * cut.span.kernel
        scratch = self.at(block, *at, self.plan.first_column)
        rows = self._rows(role, site, places, Piece(first, kernel), scratch, block.strides[-2])
        return rows if count <= _TAPS_PREFETCHED_BY_ROW else rows._replace(lead=kernel * rows.array.inner)

    def _exist(self, places: Sequence[tuple[Index, Index]]) -> Condition:
        return every(
            self.b.within(at, cut.span.windows) for (at, _), cut in zip(places, self.plan.cuts, strict=False)
        )

    def _element(self, span: Span, position: Index) -> tuple[Index, Condition]:
        """The one that a position repeats, and whether there is one."""
        if self.plan.repeats:
            return axes.source(self.b, self.b.value(position), span.size, self.plan.pad_mode), True
        return position, self.b.within(position, span.size)

    def _padded_in(self, rows: Rows, piece: Piece, size: Index, exists: Condition) -> None:
        """Zeros stand for what lies outside ``range(size)``, or for all of a row that does not exist."""
        b = self.b
        before = b.select(exists, b.value(b.minimum(b.maximum(-piece.start, 0), piece.size)), piece.size)
        end = b.maximum(b.minimum(size - piece.start, piece.size), before)
        for plane in b.loop(0, rows.planes):
            self.clear(rows.scratch + plane * rows.pitch, 0, before * rows.phases)
            self.clear(rows.scratch + plane * rows.pitch, end * rows.phases, piece.size * rows.phases)
        inside = rows._replace(scratch=rows.scratch + before * (rows.phases * self.size))
        self._mover(True).move(_from(inside, piece.start + before), end - before)

    def _repeated_in(self, rows: Rows, piece: Piece) -> None:
        b, array, span = self.b, rows.array, self.plan.last
        for first, stop in (
            (0, b.minimum(-piece.start, piece.size)),
            (b.maximum(span.size - piece.start, 0), piece.size),
        ):
            for cell in b.loop(first, stop):
                address = _from(rows, self._element(span, piece.start + cell)[0]).address
                for plane in b.loop(0, rows.planes):
                    number = formats.decode(
                        b, memory.load(b, address + plane * array.inner, array.dtype), array.dtype
                    )
                    b.store(rows.scratch + plane * rows.pitch + cell * self.size, number)

    def _respace(self, row: Sequence[Index], channels: Index, windows: Index) -> None:
        """Split a row by the stride, and repeat each element for each output of its window."""
        b, span, layout = self.b, self.plan.last, self.layout
        for channel in b.loop(0, channels):
            for window in b.loop(0, windows, self.lanes):
                cells = b.load(
                    self.at(layout.row, channel, window * span.stride), self.kind, self.lanes * span.stride
                )
                for phase in range(span.stride):
                    picks = [
                        lane // span.upsample * span.stride + phase
                        for lane in range(self.lanes * span.upsample)
                    ]
                    b.store(
                        self.at(layout.image, channel, *row, phase, window * span.upsample),
                        b.shuffle([cells], picks),
                    )


def slot(span: Span, target: Index, step: Step, use: Use) -> Index:
    """Among the outputs that reach an element. Clamped windows may all reach it with the same tap."""
    source: Position = step.source
    place = (
        (source.at.value - target + (span.kernel - 1) * span.dilation) // span.dilation
        if span.clamped
        else use.tap.value
    )
    return place * span.upsample + source.phase.value


def _from(rows: Rows, first: Index) -> Rows:
    return rows._replace(address=rows.address + first * rows.array.spatial[-1])


def _output(span: Span, windows: Piece, row: Index) -> tuple[Index, Index]:
    return (
        (windows.start + row // span.upsample, row % span.upsample)
        if span.upsample > 1
        else (windows.start + row, 0)
    )


def _positions_under(b: VectorBuilder, cut: Cut, windows: Piece) -> Piece:
    span = cut.span
    start, reach = windows.start * span.stride - span.before, (span.kernel - 1) * span.dilation + 1
    if not span.clamped:
        return Piece(start, (windows.size - 1) * span.stride + reach)
    start = b.maximum(b.minimum(start, span.size - span.kernel * span.dilation), 0)
    return Piece(start, b.minimum(max(cut.length, span.dilation) - 1 + reach, span.size - start))


def _windows_on(b: VectorBuilder, cut: Cut, positions: Piece) -> Piece:
    span, stop = cut.span, positions.start + positions.size
    first = positions.start + span.before - (span.kernel - 1) * span.dilation
    if span.clamped:
        border = span.kernel * span.dilation
        start = b.select(b.value(positions.start) < border, 0, b.value(first))
        return Piece(
            start, b.select(b.value(stop) > span.size - border, span.size, stop + span.before) - start
        )
    start = b.floor_divmod(b.value(first), span.stride)[0]
    return Piece(start, (stop - 1 + span.before) // span.stride + 1 - start)
