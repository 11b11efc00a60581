"""An image with its padding written out, in a framework's own operations."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from patchfold.core import dtypes
from patchfold.core.geometry import place
from patchfold.core.library import Library
from patchfold.core.padding import source_of
from patchfold.operators.reductions.options import ReduceOptions, tap_scale


class Padded:
    """A *cell* counts from the padding's first element. Arrays keep the image's order of axes."""

    def __init__(self, lib: Library, options: ReduceOptions, x: Any) -> None:
        self.lib, self.options, self.x, self.window = lib, options, x, options.plain_window
        self.axes = list(zip(self.window.spatial_axes(x.ndim), place(self.window, x.shape), strict=True))
        wide = options.dtype if options.dtype.itemsize >= 4 else np.dtype(np.float32)
        self.number = lib.computable(wide, x)  # of sums
        self.scale = tap_scale(options.reduce, options.tap_count, lib.dtype(x))

    def _sources(self, axis: Any) -> Any:
        positions = self.lib.arange(axis.reach, self.x) - axis.before
        return source_of(positions, axis.size, self.window.pad_mode, axis.size, self.lib.xp)

    def cells(self, image: Any, value: float = 0) -> Any:
        for dim, axis in self.axes:
            image = self.lib.append(image, dim, value) if self.window.pad_mode == "constant" else image
            image = self.lib.take(image, dim, self._sources(axis))
        return image

    def elements(self, cells: Any) -> Any:
        """The transpose of `cells`."""
        for dim, axis in self.axes:
            cells = self.lib.scatter(cells, dim, self._sources(axis), axis.size, "sum")
        return cells

    def present(self) -> Any:
        """For each cell, whether it takes part; None if all do."""
        options, x = self.options, self.x
        if not (options.skip_nan or options.ignores):
            return None
        padding = not options.ignores and not (options.skip_nan and math.isnan(options.pad_value))
        return self.cells(x == x if options.skip_nan else self.lib.xp.ones_like(x) > 0, int(padding))

    def taps(self, cells: Any) -> Iterator[Any]:
        """For each tap, its cell in every window."""
        for tap in np.argwhere(self.options.mask()).tolist():
            starts = (at * axis.dilation for at, (_, axis) in zip(tap, self.axes, strict=True))
            yield self._sliced(
                cells,
                [
                    slice(start, start + (axis.windows - 1) * axis.stride + 1, axis.stride)
                    for start, (_, axis) in zip(starts, self.axes, strict=True)
                ],
            )

    def stuffed(self, windows: Any) -> Any:
        """Each window's number on its last cell, and zeros around, so that transposes can gather."""
        for dim, axis in self.axes:
            places = self.lib.arange(axis.windows, self.x) * axis.stride + (axis.extent - 1)
            windows = self.lib.scatter(windows, dim, places, axis.reach + axis.extent - 1, "sum")
        return windows

    def covering(self, stuffed: Any) -> Iterator[Any]:
        """For each tap and every cell, the number of the window that has this tap there."""
        for tap in np.argwhere(self.options.mask()).tolist():
            starts = (
                axis.extent - 1 - at * axis.dilation for at, (_, axis) in zip(tap, self.axes, strict=True)
            )
            yield self._sliced(
                stuffed, [slice(at, at + axis.reach) for at, (_, axis) in zip(starts, self.axes, strict=True)]
            )

    def _sliced(self, array: Any, spatial: Sequence[slice]) -> Any:
        return array[(..., *spatial, *[slice(None)] * self.window.channels_last)]

    def summed(self, cells: Any) -> Any:
        """Over each window."""
        return self._sum(cells, self.window.stride, self.options.taps)

    def spread(self, windows: Any) -> Any:
        """The transpose of `summed`."""
        last = math.prod(self.window.kernel) - 1
        flipped = tuple(last - tap for tap in reversed(self.options.taps))
        return self._sum(self.stuffed(windows), (1,) * self.window.rank, flipped)

    def _sum(self, cells: Any, stride: tuple[int, ...], taps: tuple[int, ...]) -> Any:
        window = self.window._replace(stride=stride, padding="valid", pad_mode="edge")
        dtype = dtypes.native(self.lib.dtype(cells))
        options = ReduceOptions(window, self.options.backend, "sum", taps=taps, dtype=dtype)
        return self.lib.apply("reduce_windows", options, cells)
