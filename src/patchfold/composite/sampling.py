"""im2col of listed windows from an image that is read by slices. Each chunk under a window is read once."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from patchfold.composite.tiling.storage import Stored
from patchfold.core.dtypes import Array
from patchfold.core.errors import GeometryError
from patchfold.core.padding import nearer, source_of
from patchfold.core.view import ArrayType
from patchfold.operators.columns.chosen.definition import IM2COL_AT
from patchfold.operators.columns.chosen.options import kept_batch
from patchfold.operators.columns.options import UnfoldOptions, pad_bytes
from patchfold.runtime.arguments import destination, host_copy


class Piece(NamedTuple):
    """What one window has of one chunk: along each axis, places in the patch and in the image."""

    window: int
    places: tuple[Array, ...]
    sources: tuple[Array, ...]


class Sampling:
    def __init__(self, given: UnfoldOptions, image: ArrayType, at: Any, out: Any = None) -> None:
        at = host_copy(at, "at")
        types = [image, ArrayType(at.shape, at.dtype)]
        self.options = IM2COL_AT.check(
            given, types, [None if out is None else ArrayType(out.shape, out.dtype)]
        )
        (self.result,) = IM2COL_AT.result_types(self.options, types)
        self.window, self.image, self.count = self.options.window, image, at.shape[-2]
        if at.ndim > 2:  # One list over the batch reads the same.
            images = np.indices(at.shape[:-1]).reshape(at.ndim - 1, -1)[:-1]
            self.rows = [*images, *at.reshape(-1, at.shape[-1]).T]
        else:
            self.rows = list(at.T)

    def pieces(self, borders: Sequence[Sequence[int] | None]) -> dict[Any, list[Piece]]:
        """By the index of their chunk. ``borders`` are where chunks start; with none, each window is one."""
        found, per_axis = defaultdict(list), self._sources()
        starts = [np.asarray((0,) if each is None else each) for each in borders]
        for window in range(len(self.rows[0])):
            parts = [_by_chunk(sources[window], each) for sources, each in zip(per_axis, starts, strict=True)]
            for combination in itertools.product(*parts):
                chunk, places, sources = zip(*combination, strict=True)
                found[window if borders[-1] is None else chunk].append(Piece(window, places, sources))
        return found

    def assembled(self, filled: Iterable[tuple[Sequence[Piece], Sequence[Array]]]) -> Array:
        """The columns, from pieces with their values."""
        window, (shape, dtype) = self.window, self.result
        batch, channels, _ = window.split(self.image.shape)
        images = batch if len(self.rows) == window.rank else (1,) * len(batch)
        patches = np.empty((len(self.rows[0]), *window.join(images, channels, window.kernel)), dtype)
        patches[...] = np.frombuffer(pad_bytes(window.pad_mode, self.options.pad_value, dtype), dtype)
        for pieces, values in filled:
            for piece, own in zip(pieces, values, strict=True):
                patches[piece.window][np.ix_(*piece.places)] = own
        batch = kept_batch(window, self.image.shape, self.options.listed)
        if len(self.rows) == window.rank:  # Every image has these windows.
            patches = np.moveaxis(patches, 0, len(batch))
        if window.layout == "patches":
            return np.ascontiguousarray(patches).reshape(shape)
        rows = patches.reshape(*batch, self.count, channels * math.prod(window.kernel))
        rows = np.insert(rows, rows.shape[-1], 1, -1) if window.append_ones else rows
        return np.ascontiguousarray(rows.swapaxes(-1, -2) if window.layout == "columns" else rows)

    def _sources(self) -> Sequence[Array]:
        """For each axis of the image and each window, the indices that it reads; -1 for padding."""
        window, count, (batch, channels, spatial) = (
            self.window,
            len(self.rows[0]),
            self.window.split(self.image.shape),
        )

        def whole(size: int) -> Array:
            return np.broadcast_to(np.arange(size), (count, size))

        def under(
            starts: Array, size: int, kernel: int = 1, dilation: int = 1, mode: str = "constant"
        ) -> Array:
            taps = np.arange(kernel)[:: -1 if window.flip else 1] * dilation
            sources: Array = source_of(nearer(starts, size, taps.max() + 1, mode)[:, None] + taps, size, mode)
            return sources

        images, starts = self.rows[: -window.rank], self.rows[-window.rank :]
        per_axis = zip(starts, spatial, window.kernel, window.dilation, strict=True)
        of_batch = list(map(under, images, batch) if images else map(whole, batch))
        return window.join(of_batch, whole(channels), [under(*each, window.pad_mode) for each in per_axis])


def _by_chunk(sources: Array, starts: Array) -> list[tuple[int, Array, Array]]:
    chunks = np.searchsorted(starts, sources, "right") - 1
    return [
        (chunk, np.flatnonzero(chunks == chunk), sources[chunks == chunk])
        for chunk in {*chunks.tolist()} - {-1}
    ]


def cut(block: Array, origin: Sequence[int], pieces: Sequence[Piece]) -> list[Array]:
    """Their values, from a block of the image that starts there."""
    return [
        block[np.ix_(*(each - first for each, first in zip(piece.sources, origin, strict=True)))]
        for piece in pieces
    ]


def from_storage(options: UnfoldOptions, x: Any, at: Any, out: Any) -> Any:
    stored = Stored(x, "x")
    target = None if out is None else destination(out)
    sampling = Sampling(options, ArrayType(stored.shape, stored.dtype), at, target and target.view)
    if target and (target.view.shape != sampling.result.shape or not isinstance(out, np.ndarray)):
        raise GeometryError(
            f"for an image in storage, out must be a NumPy array of shape {sampling.result.shape}"
        )

    def read(pieces: Sequence[Piece]) -> list[Array]:
        along = zip(*(piece.sources for piece in pieces), strict=True)
        box = tuple(slice(int(each.min()), int(each.max()) + 1) for each in map(np.concatenate, along))
        return cut(stored[box], [each.start for each in box], pieces)

    chunks = sampling.pieces([stored.borders(axis, shards=False) for axis in range(stored.ndim)])
    cols = sampling.assembled((pieces, read(pieces)) for _, pieces in sorted(chunks.items()))
    if out is None:
        return cols
    out[...] = cols
    return out
