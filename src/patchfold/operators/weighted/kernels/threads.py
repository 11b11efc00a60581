"""Map a thread to its tile, and emit the steps of that tile with every position inside its array.

A *site* is a tile of positions in one group of one image. The threads of a site are its *parts*: they share
out its channels, or in a correlation its taps. A block has a few parts of several neighbouring sites, so what
they both read comes from the L1 cache.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from patchfold.codegen import axes
from patchfold.codegen.affine import Affine
from patchfold.codegen.gpu.mapping import Divisor
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Builder, Condition, Index, Value, every
from patchfold.operators.weighted import walks
from patchfold.operators.weighted.problem import Span
from patchfold.operators.weighted.walks import Position, Step, Tile, Use


class Axis(NamedTuple):
    span: Span
    tile: Tile
    extent: Index  # the windows or elements that threads start at
    ragged: bool  # the last tile passes that
    vector: int = 1  # sources that are loaded at once; all of them lie inside, or none

    def first(self, b: Builder, number: Index, phases: Index) -> Position:
        """Of a tile, by its number. Tiles with a spacing interleave."""
        size, spacing = self.tile.size, self.tile.spacing
        at = (
            Affine.of(number) * size
            if spacing == 1
            else Affine.of(number // spacing * (size * spacing) + number % spacing)
        )
        return Position(at, Affine.of(phases) * self.tile.phases)


class Grid(NamedTuple):
    digits: tuple[tuple[Loop, Divisor], ...]  # of a site's number, innermost first
    sites: Index
    parts: int
    block_sites: int = 1
    block_parts: int = 1
    parts_first: bool = False  # neighbouring threads are parts of one site

    @property
    def blocks_per_site(self) -> int:
        return -(-self.parts // self.block_parts)


class Target(NamedTuple):
    """A result's position. One beyond the end is moved onto the last, so that loads need no check."""

    positions: tuple[Position, ...]
    exists: Condition


class Term(NamedTuple):
    target: int
    tap: Affine
    valid: Condition


class Source(NamedTuple):
    positions: tuple[Position, ...]
    inside: Condition  # If not, it is padding, and the positions are those of some element.
    terms: list[Term]


class Thread:
    """Surplus threads repeat the last one's work, but are not ``alive`` and store nothing."""

    def __init__(
        self, b: Builder, grid: Grid, spatial: Sequence[Axis], pad_mode: str, block: Value, lane: Index
    ) -> None:
        self.b, self.axes, self.pad_mode = b, spatial, pad_mode
        count = grid.block_parts if grid.parts_first else grid.block_sites
        outer, inner = lane // count, lane % count if count > 1 else 0
        self.local_site, self.local_part = (outer, inner) if grid.parts_first else (inner, outer)
        site = block // grid.blocks_per_site * grid.block_sites + self.local_site
        part: Index = (
            block % grid.blocks_per_site * grid.block_parts + self.local_part if grid.parts > 1 else 0
        )
        self.alive = every((site < grid.sites, grid.parts % grid.block_parts == 0 or part < grid.parts))
        self.part = b.minimum(part, grid.parts - 1) if grid.parts % grid.block_parts else part
        digits = _digits(b, b.value(b.minimum(site, grid.sites - 1)), grid.digits)
        self.batch = [Affine.of(digits[loop]) for loop in sorted(digits) if loop.role == "batch"]
        self.group = Affine.of(digits.get(Loop("group", 0), 0))
        self.first = [
            axis.first(b, digits.get(Loop("tile", dim), 0), digits.get(Loop("phase", dim), 0))
            for dim, axis in enumerate(spatial)
        ]

    def targets(self, first: Sequence[Position], transposed: bool = False) -> list[Target]:
        """In row-major order."""
        per_axis = [
            [self._target(axis, each) for each in walks.targets(axis.tile, start, transposed)]
            for axis, start in zip(self.axes, first, strict=True)
        ]
        pairs = (zip(*each, strict=True) for each in itertools.product(*per_axis))
        return [Target(positions, every(exists) & self.alive) for positions, exists in pairs]

    def forward(self, first: Sequence[Position], taps: Sequence[Affine]) -> list[Source]:
        """The run that starts at those taps."""
        per_axis = (self._forward(*each) for each in zip(self.axes, first, taps, strict=True))
        return [self._joined(steps, False) for steps in itertools.product(*per_axis)]

    def runs(self, transposed: bool) -> Iterator[list[Source]]:
        """Loop over all of them."""
        walk = self._transposed_runs if transposed else self._forward_runs
        for run in walks.product(
            [functools.partial(walk, *each) for each in zip(self.axes, self.first, strict=True)]
        ):
            yield [self._joined(steps, transposed) for steps in run]

    def _target(self, axis: Axis, position: Position) -> tuple[Position, Condition]:
        if not axis.ragged:
            return position, True
        at = position.at.value
        return Position(Affine.of(self.b.minimum(at, axis.extent - 1)), position.phase), at < axis.extent

    def _forward_runs(self, axis: Axis, first: Position) -> Iterator[list[tuple[Step, Condition]]]:
        for tap in walks.first_taps(self.b, axis.span, axis.tile):
            yield self._forward(axis, first, tap)

    def _forward(self, axis: Axis, first: Position, tap: Affine) -> list[tuple[Step, Condition]]:
        b, span, found = self.b, axis.span, []
        strays = axis.ragged or span.kernel % axis.tile.taps > 0 or (span.clamped and axis.tile.size > 1)
        repeats = span.padded and self.pad_mode not in ("constant", "ignore")
        for (at, _), uses in walks.forward(b, span, axis.tile, first.at, tap):
            inside: Condition = True
            if repeats:
                at = Affine.of(axes.source(b, b.value(at.value), span.size, self.pad_mode, span.near))
            if strays or (span.padded and not repeats):
                at, inside = self._clipped(at, span.size, axis.vector)
            found.append((Step(Position(at), uses), inside if span.padded and not repeats else True))
        return found

    def _transposed_runs(self, axis: Axis, first: Position) -> Iterator[list[tuple[Step, Condition]]]:
        span = axis.span
        for run in walks.transposed(self.b, span, axis.tile, first.at, self.pad_mode):
            found = []
            for (at, phase), uses in run:
                inside: Condition = True
                if not span.clamped and span.stride == 1:  # Other walks visit only windows that exist.
                    at, inside = self._clipped(at, span.windows, axis.vector)
                found.append((Step(Position(at, phase), uses), inside))
            yield found

    def _clipped(self, at: Affine, size: Index, vector: int) -> tuple[Affine, Condition]:
        b, (whole, within) = self.b, at.in_units(vector)
        index, count = b.value(whole.value), size // vector
        return Affine.of(b.minimum(b.maximum(index, 0), count - 1)) * vector + within, b.within(index, count)

    def _joined(self, steps: Sequence[tuple[Step, Condition]], transposed: bool) -> Source:
        terms = [Term(0, Affine(), True)]
        for (span, tile, *_), (step, _) in zip(self.axes, steps, strict=True):
            count = tile.size * (1 if transposed else tile.phases)
            terms = [_extended(term, use, count, span.kernel) for term in terms for use in step.uses]
        return Source(tuple(step.source for step, _ in steps), every(inside for _, inside in steps), terms)


def _extended(term: Term, use: Use, targets: int, taps: int) -> Term:
    return Term(term.target * targets + use.target, term.tap * taps + use.tap, every((term.valid, use.valid)))


def _digits(b: Any, number: Value, digits: Sequence[tuple[Loop, Divisor]]) -> dict[Loop, Index]:
    found: dict[Loop, Index] = {}
    for loop, divisor in digits[:-1]:
        number, found[loop] = divisor.divide(b, number)
    return found | {loop: number for loop, _ in digits[-1:]}
