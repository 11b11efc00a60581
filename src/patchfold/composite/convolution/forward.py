"""Convolution: im2col, a piece at a time, and a GEMM with the weights."""

import math
import operator
from typing import Any

from patchfold.composite.convolution import shapes
from patchfold.composite.convolution.layer import Layer, part
from patchfold.composite.convolution.packing import filter_rows, unfolding
from patchfold.composite.convolution.program import Program
from patchfold.core.geometry import Geometry, piece, resolve
from patchfold.core.protocols import Argument
from patchfold.core.tiles import boxes, shrink
from patchfold.runtime.arguments import argument

# With fewer windows than this, one image's GEMM is too narrow, and a piece's images share one.
_FEW_WINDOWS = 128


def convolve(program: Program, arguments: list[Argument], options: shapes.LayerOptions) -> Any:
    layer = Layer(program, arguments, options)
    image = layer.x if layer.by_rows else layer.channels_first(layer.x)
    window = options.window(layer.kernel, layer.by_rows, layer.channels_last)
    geometry = resolve(layer.given.view.shape, *window)  # Errors name the caller's shape.
    geometry = piece(geometry.window._replace(channels_last=layer.by_rows), tuple(image.shape), geometry.axes)
    entries = layer.channels // layer.groups * math.prod(layer.kernel)
    budget = layer.budget(options.workspace, entries)
    result = layer.new_result(geometry.windows)
    if len(image):
        _Pieces(layer, geometry, image, result, entries).run(budget)
    return layer.result()


class _Pieces:
    def __init__(self, layer: Layer, geometry: Geometry, image: Any, result: Any, entries: int) -> None:
        self.layer, self.geometry, self.image, self.entries = layer, geometry, image, entries
        windows, groups = math.prod(geometry.windows), layer.groups
        # In any order in memory: (N, groups, filters/groups, L) and (groups, filters/groups, entries).
        flat = len(image), *((windows, layer.filters) if layer.channels_last else (layer.filters, windows))
        self.out = layer.channels_first(result.reshape(flat)).reshape(len(image), groups, -1, windows)
        weight = filter_rows(layer, layer.weight) if layer.by_rows else layer.weight
        self.weight = weight.reshape(groups, -1, entries)
        self.bias = None if layer.bias is None else layer.bias.reshape(groups, -1, 1)
        self.products: Any = None  # for a GEMM that several images share

    def run(self, budget: int) -> None:
        layer, geometry = self.layer, self.geometry
        counts: dict[str | int, int] = {
            "batch": len(self.image),
            "group": layer.groups,
            **dict(enumerate(geometry.windows)),
        }
        tiles = dict(counts)
        pointwise = all(axis.kernel == axis.stride == 1 and not axis.padded for axis in geometry.axes)
        space = None
        if not (pointwise and layer.is_contiguous()):  # Otherwise the image already is its own columns.
            cuts = [(key, 1) for key in counts]
            shrink(tiles, cuts, lambda: self.entries * math.prod(tiles.values()) <= budget)
            space = layer.empty(self.entries * math.prod(tiles.values()))
            windows = math.prod(geometry.windows)
            if not layer.by_rows and tiles["batch"] > 1 and windows < _FEW_WINDOWS:
                self.products = layer.empty(tiles["batch"] * layer.filters * windows)
        for box in boxes(counts, tiles):
            self._convolve(box["batch"], box["group"], [box[dim] for dim in range(len(geometry.axes))], space)

    def _convolve(self, batch: range, groups: range, windows: list[range], space: Any) -> None:
        layer, per_group = self.layer, self.layer.channels // self.layer.groups
        image = self.image[part(batch)]
        if len(groups) < layer.groups:
            image = image[:, groups.start * per_group : groups.stop * per_group]
        # Only the outermost axis that is cut has more than one window, so a box of them is a range.
        first, count = 0, math.prod(map(len, windows))
        for kept, whole in zip(windows, self.geometry.windows, strict=True):
            first = first * whole + kept.start
        out, weight = self.out[part(batch), part(groups), :, first : first + count], self.weight[part(groups)]
        shared = self.products is not None
        cols = image if space is None else self._columns(image, windows, space, shared)
        if shared:
            product = self.products[: math.prod(out.shape)].reshape(len(groups), -1, len(batch) * count)
            layer.multiply(weight, cols.swapaxes(0, 1).reshape(len(groups), self.entries, -1), product)
            by_image = layer.xp.moveaxis(product.reshape(*product.shape[:2], -1, count), 2, 0)
            layer.program.apply(_assign, out, by_image)
        elif layer.by_rows:
            rows = out[:, 0].swapaxes(1, 2).reshape(-1, layer.filters)
            layer.multiply(cols.reshape(-1, self.entries), weight[0].swapaxes(0, 1), rows)
        else:
            layer.multiply(weight, cols.reshape(len(batch), len(groups), self.entries, count), out)
        if self.bias is not None:
            layer.program.apply(operator.iadd, out, self.bias[part(groups)])

    def _columns(self, image: Any, windows: list[range], space: Any, shared: bool) -> Any:
        """If ``shared``, the images lie side by side in each row."""
        axes = tuple(
            axis.part(range(axis.size), kept) for axis, kept in zip(self.geometry.axes, windows, strict=True)
        )
        geometry = piece(self.geometry.window, tuple(image.shape), axes)
        images, entries, count = geometry.cols_shape
        cols = space[: images * entries * count]
        cols = cols.reshape(entries, images, -1).swapaxes(0, 1) if shared else cols.reshape(images, -1, count)
        arguments = argument(image, "x"), argument(cols, "out")
        self.layer.program.launch(unfolding(geometry, self.layer.backend, *arguments), arguments)
        return cols


def _assign(target: Any, source: Any) -> None:
    target[...] = source
