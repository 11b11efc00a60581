"""The weighted windows in a library's own operations, tap by tap.

This is their definition: NumPy runs it as the reference, and PyTorch and JAX for exported graphs and on
devices with no backend.
"""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from patchfold.core.dtypes import DType
from patchfold.core.geometry import place
from patchfold.core.library import Library
from patchfold.core.operator import Arrays
from patchfold.core.padding import source_of
from patchfold.core.window import Shape
from patchfold.operators.weighted.options import Sizes, WeightAxes, WeightedOptions


def conv(lib: Library, options: WeightedOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    (x, weight), windows = inputs, Windows(lib, options, inputs[0].shape, inputs[0])
    weights, groups = windows.planar_weights(weight), windows.sizes.split(weight.shape).groups
    terms = zip(weights, windows.under_taps(windows.planar(x, groups)), strict=True)
    return [windows.stored(sum(each * values for each, values in terms), windows.sizes.outputs)]


def transpose(lib: Library, options: WeightedOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    (y, weight), windows = inputs, Windows(lib, options, options.shape, inputs[0])
    values = windows.planar(y, windows.sizes.split(weight.shape).groups)
    terms = (each * values for each in windows.planar_weights(weight))
    return [windows.stored(windows.added_back(terms), windows.sizes.spatial)]


def correlation(lib: Library, options: WeightedOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    windows = Windows(lib, options, inputs[1].shape, inputs[0])
    whole = windows.correlation(inputs[0], inputs[1], options.groups, options.phased)
    return [
        lib.cast(summed_to(lib, whole, options.shape or whole.shape), options.weights_type(windows.dtype))
    ]


def logit_gradient(lib: Library, options: WeightedOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    (y, x, weight), windows = inputs, Windows(lib, options, inputs[1].shape, inputs[2])
    axes, softmax = windows.sizes.split(weight.shape), windows.softmax(weight)
    gradient = windows.through(softmax, windows.correlation(y, x, axes.groups, bool(axes.phases)))
    kept = softmax if options.probabilities else softmax.reshape((*axes.batch, -1))[..., :0]
    return [windows.narrow(gradient), windows.narrow(kept)]


def summed_to(lib: Library, array: Any, shape: Shape) -> Any:
    """Over the axes along which that shape broadcasts."""
    dims = tuple(dim for dim, size in enumerate(shape) if size != array.shape[dim])
    return lib.xp.sum(array, axis=dims, keepdims=True) if dims else array


class Windows:
    """Those on one image. ``like`` has the type and device of the call; sums are at least float32."""

    def __init__(self, lib: Library, options: WeightedOptions, image: Shape, like: Any) -> None:
        self.lib, self.options, self.like, self.window = lib, options, like, options.window
        self.sizes, self.axes = Sizes.of(options, tuple(image)), place(options.plain_window, tuple(image))
        self.dtype = lib.dtype(like)
        self.number: DType = lib.computable(self.dtype if self.dtype.itemsize > 2 else np.dtype("f4"), like)
        self.tap_axis = -1 if self.window.channels_last else len(self.sizes.batch) + 1

    def wide(self, array: Any) -> Any:
        return self.lib.cast(array, self.number)

    def narrow(self, array: Any) -> Any:
        return self.lib.cast(array, self.dtype)

    def softmax(self, weight: Any) -> Any:
        """A window whose taps are all masked gets zeros. Under "ignore", output axes no longer broadcast."""
        xp, logits = self.lib.xp, self.wide(weight)
        logits = xp.where(logits == math.inf, float(np.finfo(self.number).max), logits)
        if self.options.ignores:
            logits = self._masked(logits, -math.inf)
        top = xp.amax(logits, axis=self.tap_axis, keepdims=True)
        powers = xp.exp(logits - xp.where(top == -math.inf, 0, top))
        total = self.over_taps(powers)
        return powers / xp.where(total == 0, 1, total)

    def over_taps(self, weights: Any) -> Any:
        return self.lib.xp.sum(weights, axis=self.tap_axis, keepdims=True)

    def centred(self, softmax: Any, change: Any) -> Any:
        return self.wide(change) - self.over_taps(softmax * self.wide(change))

    def through(self, softmax: Any, change: Any) -> Any:
        """The product with the softmax's Jacobian, which is symmetric."""
        return softmax * self.centred(softmax, change)

    def correlation(self, query: Any, x: Any, groups: int, phased: bool) -> Any:
        lib, sizes, rank, values = self.lib, self.sizes, self.window.rank, self.planar(query, groups)
        taps = [lib.xp.sum(values * each, axis=-rank - 1) for each in self.under_taps(self.planar(x, groups))]
        whole = lib.xp.stack(taps, -1 if self.window.channels_last else -rank - 1) * self.options.scale
        first = len(sizes.batch) + 2
        if self.window.channels_last:
            whole = lib.xp.moveaxis(whole, first - 2, -2)
        elif phased:
            pairs = [
                count for pair in zip(sizes.windows, self.options.upsample, strict=True) for count in pair
            ]
            whole = lib.reshape(whole, len(sizes.batch), (*whole.shape[:first], *pairs))
            end = whole.ndim
            whole = lib.permute(whole, [*range(first), *range(first + 1, end, 2), *range(first, end, 2)])
        return self._masked(whole, 0)

    def planar(self, array: Any, groups: int) -> Any:
        """An image or its outputs, as (*batch, G, channels of a group, *spatial)."""
        batch, channels, spatial = self.window.split(tuple(array.shape))
        array = self.lib.xp.moveaxis(array, -1, len(batch)) if self.window.channels_last else array
        return self.wide(self.lib.reshape(array, len(batch), (*batch, groups, channels // groups, *spatial)))

    def stored(self, planar: Any, spatial: Shape) -> Any:
        """The inverse of `planar`, scaled."""
        lib, batch, channels = self.lib, self.sizes.batch, self.sizes.channels
        array = lib.reshape(planar * self.options.scale, len(batch), (*batch, channels, *spatial))
        array = lib.xp.moveaxis(array, len(batch), -1) if self.window.channels_last else array
        return self.narrow(lib.reshape(array, len(batch), self.window.join(batch, channels, spatial)))

    def planar_weights(self, weight: Any) -> Iterator[Any]:
        """For each tap, what multiplies a `planar` array of outputs."""
        lib, rank, first = self.lib, self.window.rank, len(self.sizes.batch) + 2
        weights = self._masked(self.softmax(weight) if self.options.softmax else self.wide(weight), 0)
        if self.window.channels_last:
            weights = lib.xp.moveaxis(weights, (-2, -1), (first - 2, first - 1))
        elif weights.ndim > first + rank:
            leading = tuple(weights.shape[:first])
            weights = lib.xp.broadcast_to(weights, (*leading, *self.options.upsample, *self.sizes.windows))
            pairs = [dim + by for dim in range(first, first + rank) for by in (rank, 0)]
            weights = lib.permute(weights, [*range(first), *pairs])
            weights = lib.reshape(weights, first - 2, (*leading, *self.sizes.outputs))
        for tap in range(math.prod(self.window.kernel)):
            yield weights[(..., slice(tap, tap + 1), *[slice(None)] * rank)]

    def under_taps(self, image: Any, dim: int = 0) -> Iterator[Any]:
        """For each tap, the element of a `planar` image under it at each output."""
        if dim == self.window.rank:
            yield image
            return
        at = image.ndim - self.window.rank + dim
        image = self.lib.append(image, at, 0)
        for sources in self._sources(dim):
            yield from self.under_taps(self.lib.take(image, at, sources), dim + 1)

    def added_back(self, terms: Iterator[Any], dim: int = 0) -> Any:
        """The adjoint of `under_taps`."""
        if dim == self.window.rank:
            return next(terms)
        at, size = len(self.sizes.batch) + 2 + dim, self.sizes.spatial[dim]
        return sum(
            self.lib.scatter(self.added_back(terms, dim + 1), at, sources, size, "sum")
            for sources in self._sources(dim)
        )

    def _sources(self, dim: int) -> list[Any]:
        """For each tap, the element at each output; the axis's size for none."""
        size, mode, xp = self.axes[dim].size, self.options.plain_window.pad_mode, self.lib.xp
        sources = source_of(self._positions(dim, self.options.upsample[dim]), size, mode, size, xp)
        return [sources[tap] for tap in range(self.window.kernel[dim])]

    def _positions(self, dim: int, upsample: int) -> Any:
        """Of each tap of each output, on the padded axis."""
        lib, axis = self.lib, self.axes[dim]
        windows = lib.arange(self.sizes.windows[dim] * upsample, self.like) // upsample
        starts, step = windows * axis.stride - axis.before, axis.dilation
        if self.options.clamped:
            phase = windows % step
            first, last = (
                windows // step - axis.kernel // 2,
                (axis.size - 1 - phase) // step + 1 - axis.kernel,
            )
            starts = lib.xp.where(first < 0, 0, lib.xp.minimum(first, last)) * step + phase
        return lib.arange(axis.kernel, self.like)[:, None] * step + starts

    def _masked(self, weights: Any, value: float) -> Any:
        """With that value where a tap lies on padding that repeats no element."""
        if self.options.clamped or self.options.plain_window.pad_mode != "constant":
            return weights
        rank, inside, axes = self.window.rank, None, self.sizes.split(weights.shape)
        for dim, axis in enumerate(self.axes):
            positions = self._positions(dim, 1 if axes.phases else self.options.upsample[dim])
            shape = [1] * (2 * rank)
            shape[dim], shape[rank + dim] = positions.shape
            along = ((positions >= 0) & (positions < axis.size)).reshape(shape)
            inside = along if inside is None else inside & along
        assert inside is not None
        spatial = tuple(inside.shape[rank:])
        inside = inside.reshape((axes.taps, *spatial))
        inside = self.lib.xp.moveaxis(inside, 0, -1) if self.window.channels_last else inside
        own = WeightAxes((), 1, axes.taps, (1,) * len(axes.phases), spatial)
        return self.lib.xp.where(inside.reshape(own.joined(self.window)), weights, value)
