"""Emit the walk, along one axis, over all that a tile of results is computed from.

Neighbouring results share most of their sources, so each source is visited once, with a list of its uses:

    source      0  1  2  3  4
    target 0    a  b  c             a, b and c are taps
    target 1       a  b  c
    target 2          a  b  c

Going forward, the targets are outputs and the sources are positions on the padded image. Transposed, the
targets are elements and the sources are outputs. A *run* is a list of steps that is written out in the code.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from patchfold.codegen import axes
from patchfold.codegen.affine import Affine
from patchfold.codegen.values import Builder, Condition, Index, every
from patchfold.operators.weighted.problem import Span

Entry = TypeVar("Entry")


class Tile(NamedTuple):
    """One axis of the results that are computed together."""

    size: int = 1  # windows, or when transposed, elements
    spacing: int = 1  # between them
    phases: int = 1  # of each window in a run; it divides the upsampling
    taps: int = 1  # in a run


class Position(NamedTuple):
    at: Affine  # an element or a window
    phase: Affine = Affine()


class Use(NamedTuple):
    target: int
    tap: Affine
    valid: Condition = True  # If not, there may be no such tap.


class Step(NamedTuple):
    source: Position  # It may lie outside its array.
    uses: list[Use]


def targets(tile: Tile, first: Position, transposed: bool) -> list[Position]:
    phases = range(1 if transposed else tile.phases)
    return [
        Position(first.at + at * tile.spacing, first.phase + phase)
        for at in range(tile.size)
        for phase in phases
    ]


def product(walks: Sequence[Callable[[], Iterator[list[Entry]]]]) -> Iterator[list[tuple[Entry, ...]]]:
    """The runs of several axes, with the first one's loops outermost."""
    if not walks:
        yield [()]
        return
    for run in walks[0]():
        for rest in product(walks[1:]):
            yield [(step, *others) for step, others in itertools.product(run, rest)]


def first_taps(b: Builder, span: Span, tile: Tile) -> Iterator[Affine]:
    """Loop over the first tap of each run."""
    for run in b.loop(0, -(-span.kernel // tile.taps)):
        yield Affine.of(run) * tile.taps


def forward(b: Builder, span: Span, tile: Tile, window: Affine, tap: Affine) -> list[Step]:
    """One run of the tile that starts at a window."""
    if span.clamped:
        return _forward_clamped(b, span, tile, window, tap)
    uses = defaultdict(list)
    for at, local, phase in itertools.product(range(tile.size), range(tile.taps), range(tile.phases)):
        use = Use(at * tile.phases + phase, tap + local, _exists(span, tile, tap, local))
        uses[at * tile.spacing * span.stride + local * span.dilation].append(use)
    start = window * span.stride + tap * span.dilation - span.before
    return [Step(Position(start + offset), uses[offset]) for offset in sorted(uses)]


def transposed(b: Builder, span: Span, tile: Tile, element: Affine, pad_mode: str) -> Iterator[list[Step]]:
    """Loop over the runs of the tile that starts at an element."""
    for chunk in b.loop(0, span.upsample // tile.phases):
        phases = [Affine.of(chunk) * tile.phases + phase for phase in range(tile.phases)]
        for run in _reaching(b, span, tile, element, pad_mode):
            yield [Step(Position(source.at, phase), uses) for source, uses in run for phase in phases]


def _exists(span: Span, tile: Tile, tap: Affine, local: int) -> Condition:
    """The last run may be short."""
    return local < (span.kernel % tile.taps or tile.taps) or (tap + local).value < span.kernel


def _reaching(b: Builder, span: Span, tile: Tile, element: Affine, pad_mode: str) -> Iterator[list[Step]]:
    if span.clamped:
        yield from _reaching_clamped(b, span, tile, element)
        return
    repeats = span.padded and pad_mode not in ("constant", "ignore")
    # Under a stride, the taps that reach an element differ from one to the next, so none are written out.
    written_out = span.stride == 1 and (tile.size * tile.taps > 1 or not repeats)
    for tap in first_taps(b, span, tile) if written_out else ():
        uses = defaultdict(list)
        for at, local in itertools.product(range(tile.size), range(tile.taps)):
            uses[at * tile.spacing - local * span.dilation].append(
                Use(at, tap + local, _exists(span, tile, tap, local))
            )
        start = element + span.before - tap * span.dilation
        yield [Step(Position(start + offset), uses[offset]) for offset in sorted(uses)]
    axis = axes.Window(
        span.kernel, span.stride, span.dilation, span.size, span.before, span.windows, span.near
    )
    for at in range(tile.size) if repeats or not written_out else ():
        own = b.value((element + at * tile.spacing).value)
        cells = (
            axes.mirrors(b, b.minimum(own, span.size - 1), axis, pad_mode) if repeats else [own + span.before]
        )
        for cell in cells:
            with b.when(not written_out or b.value(cell).differs(own + span.before)):
                for found in axis.lattice.contributions(b, cell):
                    yield [Step(Position(Affine.of(found.window)), [Use(at, Affine.of(found.tap))])]


class _Line(NamedTuple):
    """The elements that are congruent to one modulo the dilation. A clamped window stays among them."""

    span: Span
    residue: Index
    place: Index  # of that element among them
    last_start: Index

    @staticmethod
    def through(b: Builder, span: Span, element: Affine) -> "_Line":
        at = b.value(element.value)
        residue = at % span.dilation if span.dilation > 1 else 0
        return _Line(
            span, residue, at // span.dilation, (span.size - 1 - residue) // span.dilation + 1 - span.kernel
        )

    def start(self, b: Builder, window: Index) -> Index:
        return b.minimum(b.maximum(window - self.span.kernel // 2, 0), self.last_start)

    def position(self, place: Affine) -> Position:
        return Position(place * self.span.dilation + self.residue)


def _forward_clamped(b: Builder, span: Span, tile: Tile, window: Affine, tap: Affine) -> list[Step]:
    """The tile's n-th window lags 0 to n places behind its first. Most uses are valid whichever it is."""
    line = _Line.through(b, span, window)
    first = line.start(b, line.place)
    lags = [0, *(line.start(b, line.place + at) - first for at in range(1, tile.size))]
    steps = []
    for source in range(tile.size - 1 + tile.taps):
        uses = []
        for at in range(max(0, source - tile.taps + 1), tile.size):
            own = tap - lags[at] + source
            in_run = (source >= at or lags[at] <= source, source < tile.taps or lags[at] > source - tile.taps)
            valid = every((*in_run, span.kernel % tile.taps == 0 or own.value < span.kernel))
            uses += [Use(at * tile.phases + phase, own, valid) for phase in range(tile.phases)]
        steps.append(Step(line.position(tap + first + source), uses))
    return steps


def _reaching_clamped(b: Builder, span: Span, tile: Tile, element: Affine) -> Iterator[list[Step]]:
    """All the windows that were moved to a border hold each of the kernel's worth of elements there."""
    line, half = _Line.through(b, span, element), span.kernel // 2
    last = line.place + (tile.size - 1)
    low = b.select(line.place < span.kernel, 0, line.place - (span.kernel - 1 - half))
    for window in b.loop(
        low, b.select(last < line.last_start, last + half + 1, line.last_start + span.kernel)
    ):
        tap = Affine.of(line.place - line.start(b, window))
        uses = [
            Use(at, tap + at, tile.size == 1 or b.within((tap + at).value, span.kernel))
            for at in range(tile.size)
        ]
        yield [Step(line.position(Affine.of(window)), uses)]
