"""im2col, chunk by chunk. A window belongs to the chunk in which it starts."""

import functools
import math
from collections.abc import Iterator
from typing import Any

from patchfold import calls
from patchfold.core import dtypes
from patchfold.core.geometry import Geometry
from patchfold.frameworks.dask import columns, graph, halos
from patchfold.frameworks.dask.columns import Division, picked
from patchfold.frameworks.dask.graph import between, borders
from patchfold.frameworks.requests import Unfolding


def unfold(geometry: Geometry, request: Unfolding, x: Any) -> Any:
    dtype = dtypes.native(x.dtype)
    if 0 in geometry.cols_shape:
        return graph.empty(x, geometry.cols_shape, dtype)
    division = _division(geometry, x)
    blocks, chunks = _blocks(geometry, division), columns.chunks_of(geometry, division)
    return graph.gathered("im2col", x, functools.partial(_unfold_block, request), blocks, chunks, dtype)


def _division(geometry: Geometry, x: Any) -> Division:
    window, flat = geometry.window, geometry.layout != "patches"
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
        reaches = [
            range(
                group.start * axis.stride - axis.before, group[-1] * axis.stride + axis.extent - axis.before
            )
            for group in groups
        ]
        per_axis.append([(cells, halos.reading(cells, axis.size, geometry.pad_mode)) for cells in reaches])
    for batch, channel, spatial in division.blocks():
        spans, readings = zip(
            *(each[number] for each, number in zip(per_axis, spatial, strict=True)), strict=True
        )
        padding = tuple(
            (each.elements.start - cells.start, cells.stop - each.elements.stop)
            for cells, each in zip(spans, readings, strict=True)
        )
        needs = geometry.window.join(
            [[kept] for kept in picked(division.batch, batch)],
            [division.channels[channel]],
            [each.needs for each in readings],
        )
        ones = geometry.append_ones and channel == len(division.channels) - 1
        yield graph.Block(
            columns.index_of(geometry, division, batch, channel, spatial), [needs], (readings, padding, ones)
        )


def _unfold_block(request: Unfolding, detail: Any, block: Any) -> Any:
    readings, padding, ones = detail
    window = request.window._replace(padding=padding, pad_mode="constant", append_ones=ones)
    image = halos.in_order(block, window.spatial_axes(block.ndim), readings)
    return calls.im2col(image, window.kernel, window[1:], request.pad_value, None, request.backend)
