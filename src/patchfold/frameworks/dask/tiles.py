"""`map_patches` in two steps, so that the function sees each tile once, however the image is chunked.

First each chunk runs the function on the tiles that start in it. Then each blends the tiles that touch it.
"""

import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
from dask.array.utils import meta_from_array

from patchfold import calls
from patchfold.core.view import sliced
from patchfold.frameworks.dask import graph, halos
from patchfold.frameworks.dask.columns import Division, divided, picked
from patchfold.frameworks.dask.graph import between, borders, lengths
from patchfold.tiling import blending, cutting, pieces, results
from patchfold.tiling.grid import Grid
from patchfold.tiling.mapping import Job
from patchfold.tiling.results import Outcome


def map_patches(job: Job, x: Any) -> Any:
    outcome, grid = _probe(job, x), job.grid
    if 0 in outcome.grid.shape:
        return graph.empty(x, outcome.grid.shape, outcome.dtype)
    batch, _, spatial = grid.spec.split([borders(chunks) for chunks in x.chunks])
    images = divided(batch, grid.batch)
    owned = [
        between(map(line.starting_from, marks[1:-1]), line.tiles)
        for line, marks in zip(grid.lines, spatial, strict=True)
    ]
    result = outcome.grid
    tiles = graph.gathered(
        "tiles",
        x,
        functools.partial(_apply, job, outcome),
        _applying(grid, result, Division(images, [range(grid.channels)], owned)),
        result.spec.join(
            list(map(lengths, (*images, *owned))), (result.channels,), [(k,) for k in result.spec.kernel]
        ),
        outcome.dtype,
    )
    elements = [
        between((edge * new.kernel // old.kernel for edge in marks), new.size)
        for new, old, marks in zip(result.lines, grid.lines, spatial, strict=True)
    ]
    return graph.gathered(
        "map_patches",
        tiles,
        functools.partial(_blend, job.weights),
        _blending(result, Division(images, [range(result.channels)], elements)),
        result.spec.join(list(map(lengths, images)), (result.channels,), list(map(lengths, elements))),
        outcome.dtype,
    )


def _probe(job: Job, x: Any) -> Outcome:
    """A lazy array must know its shape and type, so the function is called at once, on one tile of ones."""
    tile = np.ones_like(meta_from_array(x), x.dtype.newbyteorder("="), shape=job.grid.stack_shape(1))
    with np.errstate(all="ignore"):
        returned = results.view_of(job.fn(tile), calls.argument(tile, "x").view.form.device)
    return results.outcome(job.grid, job.grid.stack_shape(1), returned, job.channels_last)


def _applying(grid: Grid, result: Grid, division: Division) -> Iterator[graph.Block]:
    for batch, _, spatial in division.blocks():
        images = picked(division.batch, batch)
        pairs = list(zip(grid.lines, picked(division.spatial, spatial), strict=True))
        readings = [halos.reading(line.cells(tiles), line.size, grid.spec.pad_mode) for line, tiles in pairs]
        lines = tuple(
            line.part(each.elements, tiles) for (line, tiles), each in zip(pairs, readings, strict=True)
        )
        needs = grid.spec.join(
            [[kept] for kept in images], division.channels, [each.needs for each in readings]
        )
        index = result.spec.join((*batch, *spatial), 0, [0] * len(spatial))
        yield graph.Block(index, needs, (grid._replace(batch=lengths(images), lines=lines), readings))


def _apply(job: Job, outcome: Outcome, detail: Any, block: Any) -> Any:
    grid, readings = detail
    image = calls.argument(halos.in_order(block, grid.spec.spatial_axes(block.ndim), readings), "x")
    job, source, stacks = job._replace(grid=grid), cutting.InMemory(image.view, grid), cutting.Stacks(image)
    place, done = pieces.Place(image), 0
    tiles = place.empty(outcome.grid.stack_shape(grid.total), outcome.dtype)
    for runs in grid.batches(job.batch_size):
        returned, count = job.apply(source, stacks, runs), runs[-1].slots.stop
        results.check_like_first(outcome, grid.stack_shape(count), returned)
        pieces.combine(returned, sliced(tiles, 0, range(done, done + count)), accumulate=False)
        done += count
        del returned  # so that its memory can be used again
    return tiles.owner.reshape(outcome.grid.stack_shape(*grid.batch, *grid.counts))


def _blending(grid: Grid, division: Division) -> Iterator[graph.Block]:
    whole = [[range(count)] for count in grid.spec.kernel]
    for batch, _, spatial in division.blocks():
        images = picked(division.batch, batch)
        pairs = list(zip(grid.lines, picked(division.spatial, spatial), strict=True))
        touching = [line.touching(elements) for line, elements in pairs]
        lines = tuple(
            line.part(elements, tiles) for (line, elements), tiles in zip(pairs, touching, strict=True)
        )
        needs = grid.spec.join([[kept] for kept in (*images, *touching)], division.channels, whole)
        yield graph.Block(
            grid.spec.join(batch, 0, spatial), needs, grid._replace(batch=lengths(images), lines=lines)
        )


def _blend(weights: Any, grid: Grid, block: Any) -> Any:
    if not math.prod(grid.counts):
        return np.zeros_like(block, shape=grid.shape)
    tiles = calls.argument(block.reshape(grid.stack_shape(grid.total)), "tiles")
    place = pieces.Place(tiles)
    image = place.empty(grid.shape, block.dtype)
    blender = blending.Blender(
        place, grid, block.dtype, weights, blending.InMemory(image, grid, is_own=True), grid.total
    )
    for run in next(grid.batches(grid.total)):
        blender.add(run, tiles.view)
    blender.finish()
    return image.owner
