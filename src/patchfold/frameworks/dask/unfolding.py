"""im2col, chunk by chunk. A window belongs to the chunk in which it starts."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from patchfold.core import dtypes
from patchfold.core.geometry import Geometry, resolve
from patchfold.frameworks.dask import columns, graph, halos
from patchfold.frameworks.dask.columns import Division, picked
from patchfold.frameworks.dask.graph import between, borders
from patchfold.operators.columns.definition import IM2COL
from patchfold.operators.columns.options import UnfoldOptions
from patchfold.runtime import calls


def unfold(options: UnfoldOptions, x: Any) -> Any:
    geometry, dtype = resolve(x.shape, *options.window), dtypes.native(x.dtype)
    if 0 in geometry.cols_shape:
        return graph.empty(x, geometry.cols_shape, dtype)
    division = _division(geometry, x)
    blocks, chunks = _blocks(geometry, division), columns.chunks_of(geometry, division)
    return graph.gathered("im2col", x, functools.partial(_unfold_block, options), blocks, chunks, dtype)


def _division(geometry: Geometry, x: Any) -> Division:
    window, flat = geometry.window, geometry.window.layout != "patches"
    batch, channels, spatial = window.split([borders(chunks) for chunks in x.chunks])
    # Channels that follow the taps interleave in a flat column.
    whole = not window.channels or (flat and window.channels_last)
    groups = between(() if whole else channels, geometry.channels)
    windows = [
        between((-(-(edge + axis.before) // axis.stride) for edge in marks[1:-1]), axis.windows)
        for axis, marks in zip(geometry.axes, spatial, strict=True)
    ]
    batches = columns.divided(batch, geometry.batch)
    if flat:
        planes, usual = columns.largest([*batches, groups]), columns.largest(windows)
        windows = columns.flattenable(
            geometry, windows, usual, planes * math.prod(window.kernel) * x.dtype.itemsize
        )
    return Division(batches, groups, windows)


def _blocks(geometry: Geometry, division: Division) -> Iterator[graph.Block]:
    per_axis = []
    for axis, groups in zip(geometry.axes, division.spatial, strict=True):
        ends = ((group[0] * axis.stride, group[-1] * axis.stride + axis.extent) for group in groups)
        reaches = [range(start - axis.before, stop - axis.before) for start, stop in ends]
        per_axis.append(
            [(cells, halos.reading(cells, axis.size, geometry.window.pad_mode)) for cells in reaches]
        )
    for batch, channel, spatial in division.blocks():
        spans, readings = zip(
            *(each[number] for each, number in zip(per_axis, spatial, strict=True)), strict=True
        )
        padding = tuple(
            (each.elements.start - cells.start, cells.stop - each.elements.stop)
            for cells, each in zip(spans, readings, strict=True)
        )
        images = [[kept] for kept in picked(division.batch, batch)]
        needs = geometry.window.join(images, [division.channels[channel]], [each.needs for each in readings])
        ones = geometry.window.append_ones and channel == len(division.channels) - 1
        yield graph.Block(
            columns.index_of(geometry, division, batch, channel, spatial), [needs], (readings, padding, ones)
        )


def _unfold_block(options: UnfoldOptions, detail: Any, block: Any) -> Any:
    readings, padding, ones = detail
    window = options.window._replace(padding=padding, pad_mode="constant", append_ones=ones)
    image = halos.in_order(block, window.spatial_axes(block.ndim), readings)
    return calls.call(IM2COL, options._replace(window=window), (image, None))
