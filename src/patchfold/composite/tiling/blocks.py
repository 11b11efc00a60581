"""The two steps of a job that is done block by block: running a block's tiles, and assembling a block."""

from typing import Any, NamedTuple

import numpy as np

from patchfold.composite.tiling import images, probing, walk
from patchfold.composite.tiling.applying import Applied, Applier
from patchfold.composite.tiling.arranging import arrange
from patchfold.composite.tiling.grid import Grid, Layout, Line, slices
from patchfold.composite.tiling.job import Job
from patchfold.composite.tiling.outputs import Output
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.results import Result, Results
from patchfold.composite.tiling.walk import Walk
from patchfold.composite.tiling.weighting import Weights
from patchfold.core.dtypes import Array
from patchfold.core.view import sliced
from patchfold.core.window import Shape


class Block(NamedTuple):
    shape: Shape  # how many images and tiles along each axis
    lines: tuple[Line, ...] = ()  # over the block's own elements; none if no tile is to run
    origin: Shape = ()  # of those in the whole
    chosen: Array | None = None


def core_shape(result: Result) -> Shape:
    return result.tile if result.reduce == "grid" else result.grid.stack_shape()


def apply(job: Job, expected: Results, block: Block, arrays: tuple[Any, ...]) -> tuple[Any, ...]:
    """For each result, the cores as ``[*batch, *tiles, *core]``; and last, whether each tile has run."""
    opened, ran = images.open_all(arrays)[1], np.zeros(block.shape, bool)
    place, described = Place(opened[0].like), None if job.meta else expected
    stores = [place.empty((*block.shape, *core_shape(result)), result.dtype) for result in expected.each]

    def take(applied: Applied) -> None:
        nonlocal described
        if applied.returned is None:
            return
        described = described or probing.confirmed(job, expected, applied.returned, place)
        for store, stack in zip(stores, described.cores(applied.returned, place), strict=True):
            for run in applied.runs:
                arrange(place, sliced(stack.view, 0, run.slots), store, run.image, run.tiles)
                ran[run.image][slices(run.tiles)] = True

    if block.lines:
        batch = block.shape[: -len(block.lines)]
        own = job._replace(grids=tuple(grid._replace(batch=batch, lines=block.lines) for grid in job.grids))
        order = Walk.over_all(batch, block.lines, job.batch_size)._replace(chosen=block.chosen)
        Applier(own, opened, block.origin).over(order, take)
    return (*(store.owner for store in stores), ran)


def assemble(result: Result, weights: Weights, grid: Grid, cores: Any, ran: Array | None = None) -> Any:
    """The elements of ``grid``, from all tiles that touch them."""
    (image,), outer = images.open_all(cores.reshape(grid.total, *core_shape(result)))[1], len(grid.batch)
    if result.reduce == "grid":
        shape = (*grid.batch, *grid.counts, *result.tile)
        layout = Layout(shape, tuple(map(range, shape)), outer, result.layout.spatial)
    else:
        layout = grid.layout(tuple(map(range, grid.batch)), tuple(range(line.size) for line in grid.lines))
    order = Walk.over_all(grid.batch, grid.lines, max(1, grid.total))._replace(skips=ran is not None)
    output = Output(result._replace(grid=grid, layout=layout), weights, order, image)
    for runs in order.batches():
        for run in runs if ran is None else walk.selected(runs, ran.ravel(), packed=False):
            if result.reduce == "mean":
                output.assembler.check(image.like._replace(view=sliced(image.like.view, 0, run.slots)))
            output.assembler.add(run, image.like.view)
    output.assembler.finish()
    return output.array()
