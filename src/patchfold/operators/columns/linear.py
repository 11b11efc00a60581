"""A col2im as a linear function of its columns and its bias, in terms of operators and a library."""

import functools
import math
from typing import Any

from patchfold.core import symbolic
from patchfold.core.dtypes import DType
from patchfold.core.library import Library
from patchfold.core.window import Shape, WindowOptions
from patchfold.operators.columns.arithmetic import choose_arithmetic, with_window_weights
from patchfold.operators.columns.entries import Entries
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions


class Fold:
    """One call. Of the columns and the bias, only the shapes and types may be known."""

    def __init__(
        self,
        lib: Library,
        options: FoldOptions,
        cols: Any,
        weights: Any,
        bias: Any,
        at: Any = None,
        window_weights: Any = None,
    ) -> None:
        self.lib, self.options, self.window = lib, options, options.window
        self.cols, self.weights, self.bias, self.at, self.window_weights = (
            cols,
            weights,
            bias,
            at,
            window_weights,
        )

    @functools.cached_property
    def accumulator(self) -> DType:
        options, of_windows = self.options, self.window_weights
        plain = choose_arithmetic(self.lib.dtype(self.cols), options.dtype, "sum", True, False, False, False)
        wide = None if of_windows is None else self.lib.dtype(of_windows)
        return with_window_weights(plain._replace(reduce=options.reduce), wide).accumulator

    @functools.cached_property
    def entries(self) -> Entries:
        return Entries(self.lib, self.window, self.options.shape, self.options.listed, self.at)

    def again(self, cols: Any, bias: Any = None, **changes: Any) -> Any:
        """With other columns, bias and options, and a fill of 0 unless that is among them."""
        options = self.options._replace(**{"fill": 0, **changes})
        return self._apply(options, cols, self.weights, bias, self.window_weights)

    def summed(self, entries: Any) -> Any:
        """Without weights, onto the elements that the reduction puts them on. One channel stands for all."""
        window = self._placing()
        batch, _, spatial = window.split(self.options.shape)
        shape = window.join(batch, entries.shape[-3], spatial)
        cols = Entries(self.lib, window, shape, self.options.listed, self.at).as_cols(entries)
        plain = FoldOptions(
            window, self.lib.dtype(cols), shape, self.options.backend, listed=self.options.listed
        )
        return self._apply(plain, cols, None, None, None)

    def unfolded(self, image: Any, like: Any = None) -> Any:
        """The transpose of `summed`, as columns."""
        options = UnfoldOptions(self._placing(), self.options.backend, listed=self.options.listed)
        if self.at is None:
            return self.lib.apply("im2col", options, image, like=like)
        return self.lib.apply("im2col_at", options, image, self.at, like=like)

    def tangent(self, of_cols: Any, of_bias: Any) -> Any:
        if of_cols is not None:
            return self.again(of_cols, of_bias, saturate=False)
        return self.lib.step(self.spread, of_bias)

    def spread(self, bias: Any) -> Any:
        """As an image of its own."""
        window = self.window
        shape = (-1, *[1] * (0 if window.channels_last else window.rank)) if window.channels else ()
        per_channel = self.lib.table(bias, self.options.dtype, self.cols).reshape(shape)
        return self.lib.xp.broadcast_to(per_channel, self.options.shape) * 1

    def of_cols(self, gradient: Any) -> Any:
        lib, dtype = self.lib, self.lib.dtype(self.cols)
        gradient = self.real_like(gradient, self.cols)
        table, of_windows = self.tables(gradient)
        if self.options.reduce != "sum":
            gradient = gradient * self.reciprocal(table, of_windows, gradient)
        if table is None and of_windows is None:
            gradient = gradient if lib.dtype(gradient) == dtype else lib.cast(gradient, dtype)
            return self.with_ones(self.unfolded(gradient, None if self.window.append_ones else self.cols))
        if of_windows is None:
            weights = _per_entry(lib, self.window, self.window.split(self.options.shape)[1], table)
            return self.with_ones(lib.cast(self.unfolded(gradient) * weights, dtype))
        weighted = self.unfolded_entries(gradient) * self.entries.weights(table, of_windows)
        return self.with_ones(lib.cast(self.entries.as_cols(weighted), dtype))

    def of_bias(self, gradient: Any) -> Any:
        window, ndim, bias = self.window, len(self.options.shape), self.bias
        kept = (
            ndim - 1 - (0 if window.channels_last else window.rank)
            if window.channels and bias.shape
            else None
        )
        total = self.real_like(gradient, bias).sum(tuple(dim for dim in range(ndim) if dim != kept))
        return self.lib.table(total.reshape(bias.shape), self.lib.dtype(bias), bias)

    def real_like(self, gradient: Any, array: Any) -> Any:
        return (
            gradient.real if self.lib.dtype(array).kind != "c" == self.lib.dtype(gradient).kind else gradient
        )

    def with_ones(self, gradient: Any) -> Any:
        """Appended ones have a gradient of 0."""
        return (
            self.lib.append(gradient, self.window.entry_axis(gradient.ndim), 0)
            if self.window.append_ones
            else gradient
        )

    def unfolded_entries(self, image: Any) -> Any:
        return Entries(self.lib, self._placing(), self.options.shape, self.options.listed, self.at).of(
            self.unfolded(image)
        )

    def tables(self, like: Any) -> tuple[Any, Any]:
        """The weights of the taps and of the windows, or None."""
        if self.weights is None and self.window_weights is None and not self.options.taper:
            return None, None
        of_taps = (
            self._taper(like) if self.options.taper else self.lib.table(self.weights, self.accumulator, like)
        )
        return of_taps, self.lib.table(self.window_weights, self.accumulator, like)

    def reciprocal(self, of_taps: Any, of_windows: Any, like: Any) -> Any:
        """Of the divisor, to broadcast against the image; 0 where the divisor is."""
        xp, squares = self.lib.xp, self.options.reduce == "wola"
        of_taps = (
            self.lib.one(self.accumulator, like)
            if of_taps is None
            else of_taps * of_taps
            if squares
            else of_taps
        )
        if self.at is None and of_windows is None:
            divisor = self._on_one_plane(self.window, self.window.split(self.options.shape)[2], of_taps)
            divisor = divisor[..., None] if self.window.channels_last else divisor
        else:
            of_windows = of_windows * of_windows if squares and of_windows is not None else of_windows
            divisor = self.summed(
                self.entries.weights(xp.broadcast_to(of_taps, self.window.kernel), of_windows)
            )
        return xp.where(divisor == 0, 0, 1 / xp.where(divisor == 0, 1, divisor))

    def _placing(self) -> WindowOptions:
        """Only a sum returns what falls on repeated padding."""
        pad_mode = self.window.pad_mode if self.options.reduce == "sum" else "constant"
        return self.window._replace(append_ones=False, pad_mode=pad_mode)

    def _apply(self, options: FoldOptions, cols: Any, weights: Any, bias: Any, window_weights: Any) -> Any:
        if self.at is None and window_weights is None:
            return self.lib.apply("col2im", options, cols, weights, bias)
        return self.lib.apply("col2im_at", options, cols, weights, bias, self.at, window_weights)

    def _on_one_plane(
        self, window: WindowOptions, shape: Shape, patches: Any, taper: str | None = None
    ) -> Any:
        window = window._replace(
            layout="patches", channels=False, channels_last=False, pad_mode="constant", append_ones=False
        )
        plain = FoldOptions(window, self.lib.dtype(patches), shape, self.options.backend, taper=taper)
        cols = self.lib.xp.broadcast_to(patches, symbolic.cols_shape(window, shape))
        return self.lib.apply("col2im", plain, cols, None, None)

    def _taper(self, like: Any) -> Any:
        """As the col2im of one window of ones, since a CUDA graph cannot capture the library's own upload."""
        window = self.window._replace(padding="valid", dilation=(1,) * self.window.rank, flip=False)
        return self._on_one_plane(
            window, window.kernel, self.lib.one(self.accumulator, like), self.options.taper
        )


def _per_entry(lib: Library, window: WindowOptions, channels: int, table: Any) -> Any:
    """The weights, to broadcast against the columns."""
    table = table[..., None] if window.channels_last else table
    if window.layout == "patches":
        return table
    entries = lib.xp.broadcast_to(table, window.join((), channels, window.kernel))
    count = channels * math.prod(window.kernel)
    return entries.reshape((count, 1) if window.layout == "columns" else (count,))
