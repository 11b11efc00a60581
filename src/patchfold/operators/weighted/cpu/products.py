"""Emit the multiply-adds of a tile in scratch, a few rows of one vector at a time in registers."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen.affine import Affine
from patchfold.codegen.values import Condition, Index, Value, every
from patchfold.operators.weighted import walks
from patchfold.operators.weighted.cpu import weight_rows
from patchfold.operators.weighted.cpu.layout import Cut
from patchfold.operators.weighted.cpu.staging import Scratch, Site, slot
from patchfold.operators.weighted.walks import Position, Step


class _Term(NamedTuple):
    target: int
    slots: list[Index]
    valid: Condition


class _Rows:
    """The rows whose sums are in registers together."""

    def __init__(self, s: Scratch, site: Site, firsts: Sequence[Position]) -> None:
        self.s, self.site, self.firsts, self.origins = s, site, firsts, s.sources(site)
        self.cuts, self.transposed = s.plan.cuts[:-1], s.plan.transposed
        self.per_axis = [
            walks.targets(cut.tile, first, self.transposed)
            for cut, first in zip(self.cuts, firsts, strict=True)
        ]
        self.targets = [
            [
                self._row(cut, each, Affine(), not self.transposed)
                for cut, each in zip(self.cuts, positions, strict=True)
            ]
            for positions in itertools.product(*self.per_axis)
        ]

    def runs(self) -> Iterator[list[tuple[list[Index], list[_Term]]]]:
        """Loop over them. Each step has its source's row, and its terms."""
        per_axis = [functools.partial(self._walk, dim) for dim in range(len(self.cuts))]
        for run in walks.product(per_axis):
            yield [(self._source(steps), list(self._terms(steps))) for steps in run]

    def _walk(self, dim: int) -> Iterator[list[Step]]:
        b, (span, tile, *_), first = (
            self.s.b,
            self.cuts[dim],
            self.firsts[dim].at + self.site.pieces[dim].start,
        )
        if self.transposed:
            return walks.transposed(b, span, tile, first, "constant")
        return (walks.forward(b, span, tile, first, tap) for tap in walks.first_taps(b, span, tile))

    def _row(self, cut: Cut, position: Position, origin: Affine, is_output: bool) -> Index:
        at = position.at - origin
        return (at * cut.span.upsample + position.phase if is_output else at).value

    def _source(self, steps: Sequence[Step]) -> list[Index]:
        triples = zip(self.cuts, steps, self.origins, strict=False)
        return [
            self._row(cut, step.source, Affine.of(origin.start), self.transposed)
            for cut, step, origin in triples
        ]

    def _terms(self, steps: Sequence[Step]) -> Iterator[_Term]:
        for uses in itertools.product(*(step.uses for step in steps)):
            target, slots = 0, []
            for dim, (step, use) in enumerate(zip(steps, uses, strict=True)):
                element = (self.per_axis[dim][use.target].at + self.site.pieces[dim].start).value
                slots.append(
                    slot(self.cuts[dim].span, element, step, use) if self.transposed else use.tap.value
                )
                target = target * len(self.per_axis[dim]) + use.target
            yield _Term(target, slots, every(use.valid for use in uses))


def _row_groups(s: Scratch, site: Site, firsts: tuple[Position, ...] = ()) -> Iterator[_Rows]:
    b, dim = s.b, len(firsts)
    if dim == len(s.plan.cuts) - 1:
        yield _Rows(s, site, firsts)
        return
    span, tile, *_ = s.plan.cuts[dim]
    for start in b.loop(0, site.pieces[dim].size, tile.size * tile.spacing):
        for first in (
            b.loop(start, b.minimum(start + tile.spacing, site.pieces[dim].size))
            if tile.spacing > 1
            else [start]
        ):
            for phase in [0] if s.plan.transposed else b.loop(0, span.upsample, tile.phases):
                yield from _row_groups(s, site, (*firsts, Position(Affine.of(first), Affine.of(phase))))


def _place(s: Scratch, column: Index) -> tuple[Index, Index]:
    """The image's row under a column, by the phase of the stride; and how many lanes further on."""
    span = s.plan.last
    offset = column * span.dilation
    return offset % span.stride if span.stride > 1 else 0, offset // span.stride * span.upsample


def window_sums(s: Scratch, site: Site, channels: Index) -> None:
    """Of a conv, or of a transpose."""
    b, plan, layout = s.b, s.plan, s.layout
    for rows in _row_groups(s, site):
        for lane in s.vectors(site):
            for phase in b.loop(0, plan.last.stride) if plan.transposed else [0]:
                for channel in b.loop(0, channels, plan.held):
                    sums = _sums(s, rows, lane, phase, channel)
                    block, phases = (layout.image, [phase]) if plan.transposed else (layout.outputs, [])
                    for row, own in zip(rows.targets, sums, strict=True):
                        for at, value in enumerate(own):
                            b.store(s.at(block, channel + at, *row, *phases, lane), value)


def _sums(s: Scratch, rows: _Rows, lane: Index, phase: Index, channel: Index) -> list[list[Value]]:
    b, plan, layout = s.b, s.plan, s.layout
    sums = [[b.variable(s.zero) for _ in range(plan.held)] for _ in rows.targets]
    for column in b.loop(*weight_rows.live_columns(s, rows.site, lane)):
        own_phase, shift = _place(s, column)
        output = lane + plan.halo * plan.last.upsample - shift if plan.transposed else lane
        with b.when(not plan.transposed or plan.last.stride == 1 or b.value(own_phase).equals(phase)):
            used = weight_rows.uses_column(s, output, column)
            for source, terms in itertools.chain.from_iterable(rows.runs()):
                first = (
                    s.at(layout.outputs, channel, *source, output)
                    if plan.transposed
                    else s.at(layout.image, channel, *source, own_phase, lane + shift)
                )
                pitch = (layout.outputs if plan.transposed else layout.image).strides[0]
                values = [s.load(first + at * pitch) for at in range(plan.held)]
                for target, slots, valid in terms:
                    with b.when(valid):
                        weight = s.load(s.at(layout.weights, *rows.targets[target], *slots, column, output))
                        for total, value in zip(sums[target], values, strict=True):
                            total.set(b.fma_if(used, weight, value, total.get()))
    return [[total.get() for total in own] for own in sums]


def correlations(s: Scratch, site: Site, channels: Index, adds: Condition) -> None:
    """Over the channels in scratch. They replace what the weights hold, unless it ``adds``."""
    b, held = s.b, s.plan.held
    for rows in _row_groups(s, site):
        for lane in s.vectors(site):
            first, stop = weight_rows.live_columns(s, site, lane)
            for column in b.loop(first, stop, held):
                columns = [
                    (b.minimum(column + at, stop - 1), at == 0 or column + at < stop) for at in range(held)
                ]
                for run in rows.runs():
                    _correlate(s, rows, lane, columns, run, channels, adds)


def _correlate(
    s: Scratch,
    rows: _Rows,
    lane: Index,
    columns: Sequence[tuple[Index, Condition]],
    run: Sequence[tuple[list[Index], list[_Term]]],
    channels: Index,
    adds: Condition,
) -> None:
    b, layout, places = s.b, s.layout, [_place(s, column) for column, _ in columns]
    sums = [[[b.variable(s.zero) for _ in terms] for _, terms in run] for _ in columns]
    for channel in b.loop(0, channels):
        queries = [s.load(s.at(layout.outputs, channel, *row, lane)) for row in rows.targets]
        for (phase, shift), of_column in zip(places, sums, strict=True):
            for (source, terms), totals in zip(run, of_column, strict=True):
                value = s.load(s.at(layout.image, channel, *source, phase, lane + shift))
                for term, total in zip(terms, totals, strict=True):
                    total.set(b.fma(queries[term.target], value, total.get()))
    for (column, exists), of_column in zip(columns, sums, strict=True):
        for (_, terms), totals in zip(run, of_column, strict=True):
            for (target, slots, valid), total in zip(terms, totals, strict=True):
                with b.when(every((exists, valid))):
                    address = s.at(layout.weights, *rows.targets[target], *slots, column, lane)
                    b.store(address, b.select(adds, total.get() + s.load(address), total.get()))
