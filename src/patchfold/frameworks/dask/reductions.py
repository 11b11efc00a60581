"""reduce_windows, chunk by chunk.

A window belongs to the chunk that holds its centre, so a result of the image's shape has the image's chunks.
"""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from patchfold.core.geometry import Axis, Geometry, resolve
from patchfold.frameworks.dask import columns, graph, halos
from patchfold.frameworks.dask.columns import Division, picked
from patchfold.frameworks.dask.graph import between, borders, lengths
from patchfold.operators.reductions.definition import REDUCE
from patchfold.operators.reductions.options import ReduceOptions
from patchfold.runtime import calls


class _Span(NamedTuple):
    """What a group of windows reads along one axis, and the padding that this still needs."""

    reading: halos.Reading
    padding: tuple[int, int]
    windows: int


def reduce(options: ReduceOptions, x: Any) -> Any:
    geometry = resolve(x.shape, *options.plain_window)
    join = geometry.window.join
    if 0 in (shape := join(geometry.batch, geometry.channels, geometry.windows)):
        return graph.empty(x, shape, options.dtype)
    batch, channels, spatial = division = _division(geometry, x)
    chunks = join([*map(lengths, batch)], lengths(channels), [*map(lengths, spatial)])
    function = functools.partial(_reduce_block, options)
    return graph.gathered(REDUCE.name, x, function, _blocks(geometry, division), chunks, options.dtype)


def _division(geometry: Geometry, x: Any) -> Division:
    batch, channels, spatial = geometry.window.split([borders(chunks) for chunks in x.chunks])
    windows = [
        between((_first_centred_from(edge, axis) for edge in edges[1:-1]), axis.windows)
        for axis, edges in zip(geometry.axes, spatial, strict=True)
    ]
    groups = between(channels if geometry.window.channels else (), geometry.channels)
    return Division(columns.divided(batch, geometry.batch), groups, windows)


def _first_centred_from(element: int, axis: Axis) -> int:
    return -(-(element + axis.before - (axis.extent - 1) // 2) // axis.stride)


def _span(axis: Axis, windows: range, pad_mode: str) -> _Span:
    start = windows.start * axis.stride - axis.before
    cells = range(start, start + (len(windows) - 1) * axis.stride + axis.extent)
    reading = halos.reading(cells, axis.size, pad_mode)
    if there := reading.elements:
        return _Span(reading, (there.start - cells.start, cells.stop - there.stop), len(windows))
    # These windows see only padding, but an image may not be empty. So an element follows the last of them.
    nearest = min(max(start, 0), axis.size - 1)
    return _Span(
        halos.reading(range(nearest, nearest + 1), axis.size, pad_mode), (len(cells), 0), len(windows)
    )


def _blocks(geometry: Geometry, division: Division) -> Iterator[graph.Block]:
    window = geometry.window
    per_axis = [
        [_span(axis, group, window.pad_mode) for group in groups]
        for axis, groups in zip(geometry.axes, division.spatial, strict=True)
    ]
    for batch, channel, spatial in division.blocks():
        spans = [each[number] for each, number in zip(per_axis, spatial, strict=True)]
        images = [[kept] for kept in picked(division.batch, batch)]
        needs = window.join(images, [division.channels[channel]], [span.reading.needs for span in spans])
        yield graph.Block(window.join(batch, channel, spatial), [needs], spans)


def _reduce_block(options: ReduceOptions, spans: list[_Span], block: Any) -> Any:
    """Padding that repeats the image arrives with the block. Any other is left to the kernels."""
    readings, padding, counts = zip(*spans, strict=True)
    window = options.window._replace(padding=padding)
    image = halos.in_order(block, window.spatial_axes(block.ndim), readings)
    result = calls.call(REDUCE, options._replace(window=window), (image, None))
    return result[(..., *window.join((), slice(None), [slice(count) for count in counts]))]
