"""col2im, chunk by chunk. Each block gathers all its windows, so no partial sums are exchanged."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from patchfold import devices
from patchfold.core import dtypes
from patchfold.core.dtypes import Array
from patchfold.core.geometry import Geometry, piece, resolve
from patchfold.frameworks.dask import columns, graph, halos
from patchfold.frameworks.dask.columns import Division, picked
from patchfold.frameworks.dask.graph import between, borders, lengths
from patchfold.operators.columns import compiling
from patchfold.operators.columns.options import FoldOptions
from patchfold.runtime import calls
from patchfold.runtime.arguments import allocate, argument


def fold(options: FoldOptions, cols: Any, weights: Array | None, bias: Array | None) -> Any:
    geometry = resolve(options.shape, *options.window)
    if 0 in geometry.shape:
        return graph.empty(cols, geometry.shape, options.dtype)
    # Whether a float bias is whole decides how integers are summed, and must come out alike in each block.
    together = bias is not None and dtypes.is_integer(cols.dtype) and not dtypes.is_integer(bias.dtype)
    division = _division(geometry, cols, together)
    batch, spatial = (list(map(lengths, axes)) for axes in (division.batch, division.spatial))
    chunks = geometry.window.join(batch, lengths(division.channels), spatial)
    function = functools.partial(_fold_block, options._replace(fill=options.fill or 0), weights, bias)
    blocks = _blocks(geometry, division, geometry.window.pad_mode != "constant" and options.reduce == "sum")
    return graph.gathered("col2im", cols, function, blocks, chunks, options.dtype)


def _division(geometry: Geometry, cols: Any, together: bool) -> Division:
    """Of the image, after that of the columns."""
    window, taps, first = geometry.window, math.prod(geometry.window.kernel), len(geometry.batch)
    edges = [borders(chunks) for chunks in cols.chunks]
    batch = columns.divided(edges, geometry.batch)
    if window.layout == "patches":
        marks = edges[-1 if window.channels_last else first + window.rank] if window.channels else []
        channels = between(() if together else marks, geometry.channels)
        windows = columns.divided(edges[first:], geometry.windows)
    else:
        entries, flat = edges[-2:] if window.layout == "columns" else edges[:-3:-1]
        channels = between(
            () if together or window.channels_last else (edge // taps for edge in entries), geometry.channels
        )
        counts = geometry.windows
        # Along a later axis, the cuts of the first row stand for all.
        preferred = [
            between((edge // math.prod(counts[dim + 1 :]) for edge in flat), count)
            for dim, count in enumerate(counts)
        ]
        planes, usual = columns.largest([*batch, channels]), columns.largest([between(flat, flat[-1])])
        windows = columns.flattenable(geometry, preferred, usual, planes * taps * cols.dtype.itemsize)
    elements = [
        between((group.start * axis.stride - axis.before for group in groups[1:]), axis.size)
        for axis, groups in zip(geometry.axes, windows, strict=True)
    ]
    return Division(batch, channels, elements)


def _blocks(geometry: Geometry, division: Division, mirrored: bool) -> Iterator[graph.Block]:
    window, taps = geometry.window, math.prod(geometry.window.kernel)
    per_axis = [
        [halos.summing(axis, elements, mirrored) for elements in groups]
        for axis, groups in zip(geometry.axes, division.spatial, strict=True)
    ]
    for batch, channel, spatial in division.blocks():
        sums = [each[number] for each, number in zip(per_axis, spatial, strict=True)]
        images, channels = picked(division.batch, batch), division.channels[channel]
        front, windows = [[kept] for kept in images], [each.windows for each in sums]
        if window.layout == "patches":
            needs = window.join([*front, *windows], [channels], [[range(count)] for count in window.kernel])
        else:
            pair = (
                [range(channels.start * taps, channels.stop * taps)],
                columns.flat_ranges(geometry.windows, windows),
            )
            needs = (*front, *(pair if window.layout == "columns" else pair[::-1]))
        yield graph.Block(window.join(batch, channel, spatial), [needs], (lengths(images), channels, sums))


def _fold_block(options: FoldOptions, weights: Any, bias: Any, detail: Any, block: Any) -> Any:
    (batch, channels, sums), window = detail, options.window
    axes = tuple(each.axis for each in sums)
    shape = window.join(batch, len(channels), [axis.size for axis in axes])
    geometry = piece(window._replace(append_ones=False), shape, axes)
    if bias is not None and bias.ndim:
        bias = bias[channels.start : channels.stop]
    cols = argument(block, "cols")
    result = cols._replace(view=allocate(cols, geometry.shape, options.dtype))
    arguments = cols, *(None if each is None else argument(each, "table") for each in (weights, bias)), result
    backend = devices.choose(options.backend, cols.view.device)
    signatures = (each and each.view.signature for each in arguments)
    calls.run(compiling.cached_fold(geometry, options, backend, *signatures), arguments)
    image = cols.adapter.result(result.view, block)
    return image[window.join([slice(None)] * len(batch), slice(None), [each.kept for each in sums])]
