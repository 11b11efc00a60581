"""Listed windows in a framework's own operations, for exported graphs and devices with no backend."""

import math
from typing import Any

from patchfold.core.geometry import place
from patchfold.core.library import Library
from patchfold.core.operator import Arrays
from patchfold.core.padding import nearer, source_of
from patchfold.core.window import Shape, WindowOptions
from patchfold.operators.columns import portable
from patchfold.operators.columns.chosen.options import kept_batch
from patchfold.operators.columns.entries import Entries
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions


def unfold(lib: Library, options: UnfoldOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    (x, at), window, shape = inputs, options.window, tuple(inputs[0].shape)
    places = _Places(lib, window, shape, options.listed, at, x)
    flat = lib.append(places.flat(portable.planar(lib, window, x)), 1, options.pad_value)
    taken = lib.take(flat, 1, places.indices(window.pad_mode)).reshape((places.channels, *places.shape))
    cols = Entries(lib, window, shape, options.listed, at).as_cols(lib.xp.moveaxis(taken, 0, -3))
    return [lib.append(cols, window.entry_axis(cols.ndim), 1) if window.append_ones else cols]


def fold(lib: Library, options: FoldOptions, inputs: Arrays, outs: Arrays) -> Arrays:
    cols, weights, bias, at, window_weights = inputs
    window, reduce, xp = options.window, options.reduce, lib.xp
    accumulator, number = portable.number_types(
        lib, options, cols, window_weights if weights is None else weights, bias
    )
    entries, places = (
        Entries(lib, window, options.shape, options.listed, at),
        _Places(lib, window, options.shape, options.listed, at, cols),
    )
    indices = places.indices(window.pad_mode if reduce == "sum" else "constant")

    def combined(terms: Any, how: str) -> Any:
        count = terms.shape[-3]
        terms = xp.moveaxis(xp.broadcast_to(terms, (*places.shape[:-2], count, *places.shape[-2:])), -3, 0)
        return places.planar(
            lib.scatter(terms.reshape((count, math.prod(places.shape))), 1, indices, places.size, how)
        )

    terms, table = (
        lib.cast(entries.of(cols), number),
        portable.tap_weights(lib, options, weights, accumulator, cols),
    )
    weight = entries.weights(table, lib.table(window_weights, accumulator, cols))
    if weight is not None:
        terms = xp.where(weight == 0, 0, terms) * weight
    shares = xp.broadcast_to(lib.one(accumulator, cols), (1, 1, 1)) if weight is None else weight
    total = combined(terms, reduce if reduce in ("max", "min") else "sum")
    return [portable.finished(lib, options, total, shares, lambda each: combined(each, "sum"), bias, outs[0])]


class _Places:
    """Where each entry, (*batch, K, L), lies in a channel of all the images, which is flattened."""

    def __init__(
        self, lib: Library, window: WindowOptions, image: Shape, listed: int, at: Any, like: Any
    ) -> None:
        self.lib, self.window, self.listed, self.like = lib, window, listed, like
        self.batch, self.channels, self.spatial = window.split(image)
        self.size, self.kept = math.prod((*self.batch, *self.spatial)), kept_batch(window, image, listed)
        if at is None:
            axes = place(window, image)
            starts = [lib.arange(axis.windows, like) * axis.stride - axis.before for axis in axes]
            at = lib.xp.stack([each.reshape(-1) for each in lib.xp.meshgrid(*starts, indexing="ij")], -1)
        self.at = lib.table(at, lib.dtype(lib.arange(1, like)), like)
        self.shape = (*self.kept, math.prod(window.kernel), at.shape[-2])

    def flat(self, planar: Any) -> Any:
        return self.lib.xp.moveaxis(planar, len(self.batch), 0).reshape((self.channels, self.size))

    def planar(self, flat: Any) -> Any:
        return self.lib.xp.moveaxis(
            flat.reshape((flat.shape[0], *self.batch, *self.spatial)), 0, len(self.batch)
        )

    def indices(self, pad_mode: str) -> Any:
        """Flattened; the size for an entry with no element."""
        lib, xp, window = self.lib, self.lib.xp, self.window
        places = lib.arange(math.prod(self.kept), self.like).reshape((*self.kept, 1, 1))
        taps = lib.arange(self.shape[-2], self.like)[:, None]
        taps, later = self.shape[-2] - 1 - taps if window.flip else taps, self.shape[-2]
        axes = [(size, 1, 1, "constant") for size in self.batch[len(self.kept) :]]
        axes += [(*each, pad_mode) for each in zip(self.spatial, window.kernel, window.dilation, strict=True)]
        for dim, (size, kernel, dilation, mode) in enumerate(axes):
            later //= kernel
            first = nearer(self.at[..., None, :, dim], size, (kernel - 1) * dilation + 1, mode, xp)
            along = source_of(first + taps // later % kernel * dilation, size, mode, xp=xp)
            places = xp.where((places < 0) | (along < 0), -1, places * size + along)
        return xp.broadcast_to(xp.where(places < 0, self.size, places), self.shape).reshape(-1)
