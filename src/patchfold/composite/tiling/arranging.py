"""`reduce="grid"`: each tile's result has a place of its own, in ``[*batch, *tiles, *result]``."""

from collections.abc import Sequence

from patchfold.composite.tiling import pieces
from patchfold.composite.tiling.bands import Assembler
from patchfold.composite.tiling.grid import shifted
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.walk import Run
from patchfold.core.view import View, sliced
from patchfold.core.window import Shape


class Arranger(Assembler):
    def _add(self, run: Run, stack: View) -> None:
        lines, band = self.result.grid.lines, self.bands[0]
        places = [line.inside(line.cells(tiles)) for line, tiles in zip(lines, run.tiles, strict=True)]
        if not all(places):
            return
        self.reach(places[0].stop)
        slots = shifted(places[-1], run.slots.start - lines[-1].start(run.tiles[-1].start))
        image = tuple(at - each.start for at, each in zip(run.image, run.front.group, strict=True))
        arrange(
            self.place,
            sliced(stack, 0, slots),
            band.memory,
            image,
            [shifted(places[0], -band.top), *places[1:]],
        )


def arrange(place: Place, stack: View, grid: View, image: Shape, tiles: Sequence[range]) -> None:
    """Copies a run's results to their place."""
    row = pieces.one_image(grid, (*image, *(each.start for each in tiles[:-1])))
    place.copy(stack, sliced(row, 0, tiles[-1]))
