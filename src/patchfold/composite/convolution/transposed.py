"""Transposed convolution: a GEMM with the weights, and col2im, a piece of the result at a time."""

import math
from typing import Any

from patchfold.composite.convolution import shapes
from patchfold.composite.convolution.layer import Layer, part
from patchfold.composite.convolution.packing import filter_rows
from patchfold.composite.convolution.program import Program
from patchfold.core.geometry import Axis, piece
from patchfold.core.protocols import Argument
from patchfold.core.tiles import boxes, shrink
from patchfold.operators.columns import compiling
from patchfold.operators.columns.options import FoldOptions
from patchfold.runtime.arguments import argument

# A band of the result is at least this many windows high, or its halo would be much of the work.
_BAND_EXTENTS = 8


def deconvolve(program: Program, arguments: list[Argument], options: shapes.LayerOptions) -> Any:
    layer = Layer(program, arguments, options)
    steps = options.stride, options.padding, options.output_padding, options.dilation
    axes = shapes.transposed_axes(layer.spatial, layer.kernel, *steps)
    least = math.prod(axis.kernel * _most_windows(axis, 1) for axis in axes)
    budget = layer.budget(options.workspace, least)
    result = layer.new_result(tuple(axis.size for axis in axes))
    if len(result):
        _Pieces(layer, axes, result).run(budget)
    return layer.result()


def _most_windows(axis: Axis, elements: int) -> int:
    """That `Axis.windows_on` gives for so many elements."""
    return min(axis.windows, (elements + axis.extent - 2) // axis.stride + 1 + (axis.stride > axis.extent))


class _Pieces:
    def __init__(self, layer: Layer, axes: tuple[Axis, ...], result: Any) -> None:
        self.layer, self.axes, self.taps = layer, axes, math.prod(layer.kernel)
        self.per_group = layer.filters // layer.groups
        self.image, self.out = (
            array if layer.by_rows else layer.channels_first(array) for array in (layer.x, result)
        )
        self.window = shapes.window_of(layer.kernel, layer.by_rows, channels_last=layer.by_rows)

    def run(self, budget: int) -> None:
        layer, dims = self.layer, range(len(self.axes))
        counts: dict[str | int, int] = {
            "group": layer.groups,
            "filter": self.per_group,
            "batch": len(self.out),
        }
        counts.update({dim: axis.size for dim, axis in enumerate(self.axes)})
        tiles = dict(counts)

        def entries() -> int:
            windows = math.prod(_most_windows(axis, tiles[dim]) for dim, axis in enumerate(self.axes))
            return tiles["batch"] * tiles["group"] * tiles["filter"] * self.taps * windows

        band = _BAND_EXTENTS * self.axes[0].extent
        cuts: list[tuple[str | int, int]] = [
            ("batch", 1),
            ("group", 1),
            (0, band),
            ("filter", 1),
            *((dim, 1) for dim in dims),
        ]
        shrink(tiles, cuts, lambda: entries() <= budget)
        space, chosen, weight = layer.empty(entries()), None, None
        for box in boxes(counts, tiles):
            if chosen != (box["group"], box["filter"]):
                chosen = box["group"], box["filter"]
                weight = self._weight(*chosen)
            self._deconvolve(box, [box[dim] for dim in dims], weight, space)

    def _weight(self, groups: range, filters: range) -> Any:
        """(C, entries) for rows, and otherwise (groups, entries, C/groups)."""
        layer = self.layer
        if layer.by_rows:
            return filter_rows(layer, layer.weight[:, part(filters)])
        grouped = layer.weight.reshape(layer.groups, -1, self.per_group * self.taps)
        return grouped[part(groups), :, filters.start * self.taps : filters.stop * self.taps].swapaxes(1, 2)

    def _deconvolve(
        self, box: dict[str | int, range], elements: list[range], weight: Any, space: Any
    ) -> None:
        layer, batch, groups, filters = self.layer, box["batch"], box["group"], box["filter"]
        windows = [axis.windows_on(kept) for axis, kept in zip(self.axes, elements, strict=True)]
        # Filters are cut only within a single group, so these are one range.
        made = slice(
            groups.start * self.per_group + filters.start, (groups.stop - 1) * self.per_group + filters.stop
        )
        taken = slice(*(group * layer.channels // layer.groups for group in (groups.start, groups.stop)))
        image = self.image[self._index(batch, taken, windows)]
        out = self.out[self._index(batch, made, elements)]
        axes = tuple(axis.part(*kept) for axis, *kept in zip(self.axes, elements, windows, strict=True))
        geometry = piece(self.window, tuple(out.shape), axes)
        cols = space[: math.prod(geometry.cols_shape)]
        if layer.by_rows:
            layer.multiply(image.reshape(-1, layer.channels), weight, cols.reshape(-1, weight.shape[1]))
        else:
            stack = len(batch), len(groups), -1, math.prod(geometry.windows)
            layer.multiply(weight, image.reshape(stack), cols.reshape(stack))
        bias = None if layer.bias is None else argument(layer.bias[made], "bias")
        arguments = argument(cols.reshape(geometry.cols_shape), "x"), None, bias, argument(out, "out")
        options = FoldOptions(geometry.window, layer.dtype, geometry.shape)
        signatures = (each and each.view.signature for each in arguments)
        layer.program.launch(compiling.cached_fold(geometry, options, layer.backend, *signatures), arguments)

    def _index(self, batch: range, channels: slice, spatial: list[range]) -> tuple[slice, ...]:
        inner = (*map(part, spatial), channels) if self.layer.by_rows else (channels, *map(part, spatial))
        return (part(batch), *inner)
