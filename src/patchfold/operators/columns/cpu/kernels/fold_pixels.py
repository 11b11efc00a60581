"""An inner loop of `FoldTiles` for weighted rows of a few channels, as in blending RGB tiles.

    columns   | r g b r | g b r g | b r g b |
    weights   | 0 0 0 1 | 1 1 2 2 | 2 3 3 3 |      one vector of four, shuffled three ways

A pixel at a time would fill little of a vector, and each would wait for the store of the last.
"""

from typing import cast

from patchfold.codegen.cpu import memory
from patchfold.codegen.values import Index, Value
from patchfold.operators.columns.cpu.kernels.fold_runs import Cursor, RunAdder
from patchfold.operators.columns.cpu.kernels.fold_schedule import Tile


class PixelAdder(RunAdder):
    """Its runs count pixels."""

    @property
    def _channels(self) -> int:
        return cast("int", self.schedule.planes[self.schedule.loops[-1].dim].tiling.size)

    def _add_innermost(self, tile: Tile, cursor: Cursor, for_divisor: bool) -> None:
        taps = self.schedule.loops[-2]
        start, stop = self._range(taps, tile, cursor)
        self._add_paced(stop - start, self._advanced(cursor, taps, start, tile), for_divisor)

    def _steps(self) -> tuple[Index, Index, Index]:
        cols, totals, _ = super()._steps()
        weight = self.schedule.axes[self.schedule.row_axis].weight
        return self._channels * cols, self._channels * totals, weight

    def _add_run(self, count: Index, cursor: Cursor, for_divisor: bool) -> None:
        b, folder, types, channels = self.b, self.folder, self.schedule.types, self._channels
        (cols_step, *_), (*_, weight_step) = super()._steps(), self._steps()

        def vectors(pixel: Index, width: int) -> list[Index]:
            """The first element of each."""
            return [pixel * channels + at * width for at in range(channels)]

        def load_old(pixel: Index, width: int) -> list[Value]:
            places = (cursor.totals + first * self.itemsize for first in vectors(pixel, width))
            return [self._load_totals(place, width, self.itemsize, for_divisor) for place in places]

        def add(pixel: Index, width: int, olds: list[Value]) -> None:
            assert types.weights is not None
            bits = memory.load(b, cursor.weight + pixel * weight_step, types.weights, width, weight_step)
            if not for_divisor:
                self._prefetch(cursor.cols + pixel * channels * cols_step, width * channels)
            for at, (first, old) in enumerate(zip(vectors(pixel, width), olds, strict=True)):
                picks = [(at * width + lane) // channels for lane in range(width)]
                weight = b.shuffle([folder.weight(bits)], picks)
                value = self._weighted(cursor.cols + first * cols_step, cols_step, weight, width, for_divisor)
                combined = self._combine(old, value, for_divisor)
                self._store_totals(cursor.totals + first * self.itemsize, combined, self.itemsize)

        memory.cover(b, count, self.lanes, add, load_old)
