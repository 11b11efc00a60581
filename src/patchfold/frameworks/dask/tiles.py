"""`map_patches` in two steps, so that the function sees each tile once, however the image is chunked.

First each chunk runs the function on the tiles that start in it. Then each blends the tiles that touch it.
"""

import functools
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import dask.array as da
import numpy as np
from dask.array.utils import meta_from_array

from patchfold.arrays import is_lazy
from patchfold.composite.tiling import blocks, finishing, fitting, images, probing, weighting
from patchfold.composite.tiling.applying import Applier
from patchfold.composite.tiling.grid import Box, Grid, Layout, shifted, slices, within
from patchfold.composite.tiling.job import Job
from patchfold.composite.tiling.results import Result, Results
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.window import Shape
from patchfold.frameworks.dask import graph, halos
from patchfold.frameworks.dask.columns import Groups, picked
from patchfold.frameworks.dask.graph import between, borders, lengths


def map_patches(job: Job, opened: list[images.Image]) -> tuple[Results, list[Any]]:
    """The first Dask array among the images sets the chunks."""
    lead = next(at for at, image in enumerate(opened) if is_lazy(image.given))
    x, region, job = opened[lead].given, job.region, job._replace(weights=weighting.on_host(job.weights))
    batch, _, spatial = job.grids[lead].window.split(x.chunks)
    sources = [
        _lazy(image, grid.window.join(batch, (grid.channels,), spatial))
        for image, grid in zip(opened, job.grids, strict=True)
    ]
    examples = tuple(map(_example, sources))
    empties = images.open_all(examples)[1]
    # A lazy array must know its shape and type, so without `meta` the function is called at once.
    described = probing.from_meta(job) or probing.probe(Applier(job, empties))
    edges = list(map(borders, spatial))
    starts = [
        map(line.starting_from, marks[1:-1]) for line, marks in zip(job.cores.lines, edges, strict=True)
    ]
    groups = list(map(_cut, [*map(borders, batch), *starts], region.batch + region.tiles))
    without_mask = job if callable(job.where) else job._replace(where=None)  # Each block brings its part.
    apply = functools.partial(_apply, without_mask, described, examples[0])
    applied = graph.tasks("tiles", sources, apply, _applying(job, groups))
    ran = [] if job.where is None else [_entry(applied, len(described.each), groups, (), np.dtype(bool), x)]
    arrays = []
    for at, result in enumerate(described.each):
        fitting.working_type(result, result.dtype)  # which checks its fill
        layout, dtype = finishing.outcome(result, empties[0])
        if 0 in layout.part:
            arrays.append(graph.empty(x, layout.part, dtype))
            continue
        tiles = _entry(applied, at, groups, blocks.core_shape(result), result.dtype, x)
        division = [*groups[: layout.batch_axes], *_elements(job, result, edges, groups[layout.batch_axes :])]
        arrays.append(_assembled(job, result, [tiles, *ran], division, layout, dtype))
    return described, arrays


def _lazy(image: images.Image, chunks: Any) -> Any:
    if is_lazy(image.given):
        return image.given
    if image.stored is None:
        return da.from_array(image.like.adapter.to_host(image.like.view), chunks)
    is_netcdf = hasattr(image.given, "chunking")  # whose library one thread may enter at a time
    meta = np.empty((0,) * len(image.shape), image.dtype)
    return da.from_array(image.stored, chunks, name=False, lock=is_netcdf, fancy=False, meta=meta)


def _example(x: Any) -> Any:
    """An empty array of the kind of its chunks."""
    meta = meta_from_array(x)
    return np.empty_like(
        np.asarray(meta) if isinstance(meta, np.ndarray) else meta, dtypes.native(x.dtype), shape=(0,)
    )


def _cut(marks: Iterable[int], whole: range) -> Groups:
    return [
        shifted(part, whole.start) for part in between((mark - whole.start for mark in marks), len(whole))
    ]


def _indices(groups: Sequence[Groups]) -> Iterator[Shape]:
    return itertools.product(*(range(len(each)) for each in groups))


def _applying(job: Job, groups: list[Groups]) -> Iterator[graph.Block]:
    """A block with no tile to run needs no chunk."""
    cut, outer = job.grids[0], len(job.cores.batch)
    for index in _indices(groups):
        box = picked(groups, index)
        chosen = job.where[slices(box)].copy() if isinstance(job.where, np.ndarray) else None
        if not all(box) or (chosen is not None and not chosen.any()):
            yield graph.Block(index, [], (blocks.Block(lengths(box)), []))
            continue
        pairs = list(zip(cut.lines, box[outer:], strict=True))
        readings = [halos.reading(line.cells(tiles), line.size, cut.window.pad_mode) for line, tiles in pairs]
        lines = tuple(
            line.part(each.elements, tiles) for (line, tiles), each in zip(pairs, readings, strict=True)
        )
        origin = tuple(each.start for each in (*box[:outer], *(each.elements for each in readings)))
        kept, spatial = [[each] for each in box[:outer]], [each.needs for each in readings]
        needs = [grid.window.join(kept, [range(grid.channels)], spatial) for grid in job.grids]
        yield graph.Block(index, needs, (blocks.Block(lengths(box), lines, origin, chosen), readings))


def _apply(job: Job, described: Results, example: Any, detail: Any, *chunks: Any) -> tuple[Any, ...]:
    block, readings = detail
    pairs = zip(chunks, job.grids, strict=False)
    ordered = tuple(
        halos.in_order(chunk, grid.window.spatial_axes(chunk.ndim), readings) for chunk, grid in pairs
    )
    return blocks.apply(job, described, block, ordered or (example,))


def _entry(
    applied: graph.Tasks, position: int, groups: list[Groups], tile: Shape, dtype: DType, like: Any
) -> Any:
    """One entry of the blocks, as an array ``[*batch, *tiles, *tile]`` over the region's tiles."""
    indices = (((*index, *[0] * len(tile)), index) for index in _indices(groups))
    chunks = [*map(lengths, groups), *((size,) for size in tile)]
    return graph.array(graph.entry(applied, position, indices), like, chunks, dtype)


def _elements(job: Job, result: Result, edges: list[list[int]], tiles: list[Groups]) -> list[Groups]:
    """The result's chunks along each spatial axis: the image's, scaled."""
    if result.scale:
        marks = [
            [int(edge * ratio) for edge in each] for each, ratio in zip(edges, result.scale, strict=True)
        ]
    else:
        marks = [[group.start for group in each] for each in tiles]
    return [
        _cut(each, result.layout.box[axis]) for each, axis in zip(marks, result.layout.spatial, strict=True)
    ]


def _assembled(
    job: Job, result: Result, sources: list[Any], division: list[Groups], layout: Layout, dtype: DType
) -> Any:
    axes = *range(layout.batch_axes), *layout.spatial
    whole = [[range(size)] for size in blocks.core_shape(result)]
    chunks: list[Shape] = [(size,) for size in layout.part]
    for axis, groups in zip(axes, division, strict=True):
        chunks[axis] = lengths(groups)

    def block(index: Shape) -> graph.Block:
        own = [index[axis] for axis in axes]
        part, tiles = _part(result, tuple(picked(division, tuple(own))))
        needs = [[each] for each in within(tiles, job.region.batch + job.region.tiles)]
        shape = tuple(sizes[at] for sizes, at in zip(chunks, index, strict=True))
        return graph.Block(index, [needs + whole, needs][: len(sources)], (part, shape))

    assemble = functools.partial(_assemble, result, job.weights, dtype)
    tasks = graph.tasks("map_patches", sources, assemble, map(block, np.ndindex(*map(len, chunks))))
    return graph.array(tasks, sources[0], chunks, dtype)


def _part(result: Result, box: Box) -> tuple[Grid, Box]:
    """For a chunk of a result: its own grid, and the images and tiles that it is made of."""
    grid, layout, outer = result.grid, result.layout, result.layout.batch_axes
    elements = within(box[outer:], [layout.box[axis] for axis in layout.spatial])
    tiles = [line.touching(each) for line, each in zip(grid.lines, elements, strict=True)]
    lines = tuple(line.part(each, near) for line, each, near in zip(grid.lines, elements, tiles, strict=True))
    return grid._replace(batch=lengths(box[:outer]), lines=lines), (*box[:outer], *tiles)


def _assemble(result: Result, weights: weighting.Weights, dtype: DType, detail: Any, *sources: Any) -> Any:
    grid, shape = detail
    chunk = blocks.assemble(result, weights, grid, *sources)
    finishing.check_same((chunk.shape, chunk.dtype), (shape, dtype))
    return chunk
