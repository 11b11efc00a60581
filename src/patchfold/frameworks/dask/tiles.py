"""`map_patches` in two steps, so that the function sees each tile once, however the image is chunked.

First each chunk runs the function on the tiles that start in it. Then each blends the tiles that touch it.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from patchfold.arrays import is_lazy
from patchfold.composite.tiling import blending, images, results
from patchfold.composite.tiling.grid import Grid
from patchfold.composite.tiling.job import Job
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.results import Result, Results
from patchfold.composite.tiling.streaming import Applier
from patchfold.composite.tiling.structure import AmbiguityError
from patchfold.composite.tiling.weighting import Weights
from patchfold.core import dtypes
from patchfold.core.view import sliced
from patchfold.frameworks.dask import graph, halos
from patchfold.frameworks.dask.columns import Division, divided, picked
from patchfold.frameworks.dask.graph import between, borders, lengths
from patchfold.runtime.arguments import argument


def map_patches(job: Job, opened: list[images.Image]) -> Any:
    """The first Dask array among the images sets the chunks."""
    lead = next(at for at, image in enumerate(opened) if is_lazy(image.given))
    x, cores = opened[lead].given, job.cores
    batch, _, spatial = job.grids[lead].window.split(x.chunks)
    sources = [
        _lazy(image, grid.window.join(batch, (grid.channels,), spatial))
        for image, grid in zip(opened, job.grids, strict=True)
    ]
    try:
        described = _probe(job, sources, 1)
    except AmbiguityError:  # A list of one tile can look like a list of one result; two cannot both.
        described = _probe(job, sources, 2)
    edges = list(map(borders, spatial))
    owned = [
        between(map(line.starting_from, marks[1:-1]), line.tiles)
        for line, marks in zip(cores.lines, edges, strict=True)
    ]
    division = Division(divided(list(map(borders, batch)), cores.batch), [range(1)], owned)
    blocks = _applying(job, division) if cores.total else ()
    applied = graph.tasks("tiles", sources, functools.partial(_apply, job, described), blocks)
    return described.structure.build(
        [
            _blended(job, result, _tiles(applied, at, result, division, x), division.batch, edges)
            if 0 not in result.grid.shape
            else graph.empty(x, result.grid.shape, result.dtype)
            for at, result in enumerate(described.each)
        ]
    )


def _lazy(image: images.Image, chunks: Any) -> Any:
    if is_lazy(image.given):
        return image.given
    memory = image.memory
    return da.from_array(image.given if memory is None else memory.adapter.to_host(memory.view), chunks)


def _probe(job: Job, sources: Sequence[Any], count: int) -> Results:
    """A lazy array must know its shape and type, so the function is called at once, on tiles of ones."""
    stacks = [
        np.ones_like(_plain(meta_from_array(x)), dtypes.native(x.dtype), shape=grid.stack_shape(count))
        for x, grid in zip(sources, job.grids, strict=True)
    ]
    with np.errstate(all="ignore"):
        value = job.fn(job.structure.build(stacks))
    described = results.describe(job, results.read(value, stacks[0].shape, Place(argument(stacks[0], "x"))))
    for result in described.each:
        blending.working_type(result, result.dtype)  # which checks its fill
    return described


def _plain(meta: Any) -> Any:
    return np.asarray(meta) if isinstance(meta, np.ndarray) else meta


def _applying(job: Job, division: Division) -> Iterator[graph.Block]:
    cut = job.grids[0]
    for batch, _, spatial in division.blocks():
        kept = picked(division.batch, batch)
        pairs = list(zip(cut.lines, picked(division.spatial, spatial), strict=True))
        readings = [halos.reading(line.cells(tiles), line.size, cut.window.pad_mode) for line, tiles in pairs]
        lines = tuple(
            line.part(each.elements, tiles) for (line, tiles), each in zip(pairs, readings, strict=True)
        )
        images, spatial_needs = [[each] for each in kept], [each.needs for each in readings]
        needs = [grid.window.join(images, [range(grid.channels)], spatial_needs) for grid in job.grids]
        yield graph.Block((*batch, *spatial), needs, (lengths(kept), lines, readings))


def _apply(job: Job, described: Results, detail: Any, *blocks: Any) -> tuple[Any, ...]:
    """For each result, the cores of this block's tiles."""
    batch, lines, readings = detail
    grids = tuple(grid._replace(batch=batch, lines=lines) for grid in job.grids)
    ordered = (
        halos.in_order(block, grid.window.spatial_axes(block.ndim), readings)
        for block, grid in zip(blocks, grids, strict=True)
    )
    apply, cut, done = Applier(job._replace(grids=grids), images.open_all(tuple(ordered))[1]), grids[0], 0
    stores = [
        apply.place.empty(result.grid.stack_shape(cut.total), result.dtype) for result in described.each
    ]
    for runs in cut.batches(job.batch_size):
        slots = range(done, done + runs[-1].slots.stop)
        for store, stack in zip(stores, described.cores(apply(runs), apply.place), strict=True):
            apply.place.copy(stack.view, sliced(store, 0, slots))
        done = slots.stop
        del stack  # so that its memory can be used again
    pairs = zip(stores, described.each, strict=True)
    return tuple(store.owner.reshape(result.grid.stack_shape(*batch, *cut.counts)) for store, result in pairs)


def _tiles(applied: graph.Tasks, position: int, result: Result, division: Division, like: Any) -> Any:
    """One result's cores, as an array ``[*batch, *tiles, C, *kernel]``."""
    grid, groups = result.grid, list(map(lengths, (*division.batch, *division.spatial)))
    indices = (
        (grid.window.join(index, 0, [0] * grid.window.rank), index) for index in np.ndindex(*map(len, groups))
    )
    chunks = grid.window.join(groups, (grid.channels,), [(size,) for size in grid.kernel])
    return graph.array(graph.entry(applied, position, indices), like, chunks, result.dtype)


def _blended(job: Job, result: Result, tiles: Any, batch: list[list[range]], edges: list[list[int]]) -> Any:
    grid = result.grid
    elements = [
        between((edge * new.kernel // old.kernel for edge in marks), new.size)
        for new, old, marks in zip(grid.lines, job.cores.lines, edges, strict=True)
    ]
    blocks = _blending(grid, Division(batch, [range(grid.channels)], elements))
    chunks = grid.window.join(list(map(lengths, batch)), (grid.channels,), list(map(lengths, elements)))
    blend = functools.partial(_blend, result, job.weights)
    return graph.gathered("map_patches", tiles, blend, blocks, chunks, result.dtype)


def _blending(grid: Grid, division: Division) -> Iterator[graph.Block]:
    whole = [[range(count)] for count in grid.kernel]
    for batch, _, spatial in division.blocks():
        kept = picked(division.batch, batch)
        pairs = list(zip(grid.lines, picked(division.spatial, spatial), strict=True))
        touching = [line.touching(elements) for line, elements in pairs]
        lines = tuple(
            line.part(elements, tiles) for (line, elements), tiles in zip(pairs, touching, strict=True)
        )
        needs = grid.window.join([[each] for each in (*kept, *touching)], division.channels, whole)
        yield graph.Block(
            grid.window.join(batch, 0, spatial), [needs], grid._replace(batch=lengths(kept), lines=lines)
        )


def _blend(result: Result, weights: Weights, grid: Grid, block: Any) -> Any:
    tiles = argument(block.reshape(grid.stack_shape(grid.total)), "tiles")
    place = Place(tiles)
    image = place.empty(grid.shape, result.dtype)
    if not math.prod(grid.counts):
        place.fill(image, result.fill or 0)
        return image.owner
    sink = blending.InMemory(image, grid, is_own=True)
    blender = blending.Blender(place, result._replace(grid=grid), weights, sink, grid.total)
    blender.check(tiles)
    for run in next(grid.batches(grid.total)):
        blender.add(run, tiles.view)
    blender.finish()
    return image.owner
