"""From stacks of tiles to one image.

Each element's tiles are merged one by one, in row-major order. So its bits depend neither on how the tiles
are batched, nor on how the image is chunked, nor on the region.
"""

import operator
from collections.abc import Hashable, Sequence

import numpy as np

from patchfold.composite.tiling import pieces
from patchfold.composite.tiling.bands import Assembler, Band
from patchfold.composite.tiling.fitting import DOUBLE, SINGLE
from patchfold.composite.tiling.grid import Box, within
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.results import Result
from patchfold.composite.tiling.sinks import Sink
from patchfold.composite.tiling.strips import Part, cover
from patchfold.composite.tiling.walk import Run, Walk
from patchfold.composite.tiling.weighting import Merger, Resident, Table, Taper, Weights
from patchfold.core import dtypes
from patchfold.core.view import View, restrided, sliced
from patchfold.core.window import Shape


class Blender(Assembler):
    """Most strips differ only in their addresses, so views are made for the first of each size alone."""

    def __init__(self, place: Place, result: Result, weights: Weights, sink: Sink, walk: Walk) -> None:
        super().__init__(place, result, sink, walk)
        self.grid, lines = result.grid, result.grid.lines
        weight_type = dtypes.part_type(self.dtype) if result.reduce == "mean" else SINGLE
        self.weighting: Table | Taper
        self._tallies: View | None = None
        if isinstance(weights, np.ndarray | Resident) or walk.skips:
            # Two weights that float32 would round alike must not tie.
            weight_type = DOUBLE if result.reduce == "nearest" else weight_type
            self.weighting = Table(place, lines, weights, result.reduce, weight_type)
            shape = (*map(len, self.largest), 1, self.height, *(line.size for line in lines[1:]))
            self._tallies = place.empty(shape, weight_type)
        else:
            self.weighting = Taper(place, lines, weights, result.reduce, weight_type)
        one_plane = self.grid.channels == 1 and self.dtype.kind != "c"
        self._may_overlap = [place.on_host and (one_plane or self._tallies is None)] * len(lines)
        # Of each band: its memory with the channels first, the strides of its batch and spatial axes, and the
        # offset of the group's first image.
        self._views, self._steps, self._corners = list[View](), list[Shape](), list[int]()
        self._mergers: dict[Hashable, tuple[Merger, Shape]] = {}

    def _bands(self, group: Box) -> list[Band]:
        bands, rank = super()._bands(group), len(self.grid.lines)
        self._views = [pieces.channels_first(bands[0].memory, self.grid.window)]
        if self._tallies is not None:
            self._views.append(sliced(self._tallies, 0, *within(group, group)))
            bands.append(Band(self.place, self._views[1], len(group) + 1, 0))
        self._steps = [view.strides[: len(group)] + view.strides[-rank:] for view in self._views]
        self._corners = [
            sum(each.start * step for each, step in zip(group, steps, strict=False)) for steps in self._steps
        ]
        return bands

    def _add(self, run: Run, stack: View) -> None:
        covers = list(map(cover, self.grid.lines, run.tiles, self._may_overlap))
        if not (all(each.parts for each in covers) and self.grid.channels):
            return
        self.reach(covers[0].elements.stop)
        row = [each.parts[0] for each in covers[:-1]]
        at, taps = (*run.image, *[part.element for part in row]), [part.tap for part in row]
        rows = [
            (band.origin - corner + sum(map(operator.mul, at, steps)), steps[-1])
            for band, corner, steps in zip(self.bands, self._corners, self._steps, strict=True)
        ]
        kind = stack.signature.strides, stack.signature.dtype, *[part.size for part in row]
        first_slot = run.slots.start - run.tiles[-1].start
        for part in covers[-1].parts:
            parts = (*row, part)
            if (known := self._mergers.get((kind, part.size))) is None:
                known = self._mergers[kind, part.size] = self._merger(parts, stack)
            merge, steps = known
            source = stack.address + sum(map(operator.mul, (first_slot + part.tile, *taps, part.tap), steps))
            merge(parts, source, [start + part.element * step for start, step in rows])

    def _merger(self, parts: Sequence[Part], stack: View) -> tuple[Merger, Shape]:
        """For strips of this size; and the strides of the stack's slots and taps."""
        shape = (*(part.size[1] for part in parts[:-1]), *parts[-1].size)

        def strip_of(view: View, between_tiles: int) -> View:
            """``[*planes, *taps, tiles, taps]``, from a view that ends in ``[C, *spatial]``."""
            *outer, last = view.strides[-len(shape) :]
            return pieces.real(
                restrided(view, (view.shape[-len(shape)], *shape), (*outer, between_tiles, last))
            )

        tiles, stride = pieces.channels_first(stack, self.grid.window), self.grid.lines[-1].stride
        targets = [strip_of(view, stride * view.strides[-1]) for view in self._views]
        merger = self.weighting.merger(parts, strip_of(tiles, tiles.strides[0]), *targets)
        return merger, (tiles.strides[0], *tiles.strides[2:])
