"""Columns of any layout as (*batch, C, K, L), in a library's own operations."""

import math
from typing import Any

from patchfold.core import symbolic
from patchfold.core.library import Library
from patchfold.core.window import Shape, WindowOptions


class Entries:
    """Of the windows on one image: a grid's, or those that ``at`` lists. Appended ones are left out."""

    def __init__(self, lib: Library, window: WindowOptions, image: Shape, listed: int, at: Any) -> None:
        batch, self.channels, spatial = window.split(image)
        self.lib, self.window, self.batch = lib, window, batch[: len(batch) - listed]
        windows = symbolic.window_counts(window, tuple(image)) if at is None else (at.shape[-2],)
        self.taps, self.count = math.prod(window.kernel), math.prod(windows)
        self.shape = window._replace(append_ones=False).cols_shape(
            window.join(self.batch, self.channels, spatial), windows
        )
        # Of the channels, taps and windows, the order in which the columns have them.
        entries = [1, 0] if window.channels_last else [0, 1]
        self.order = [*entries, 2] if window.layout == "columns" else [2, *entries]

    def of(self, cols: Any) -> Any:
        if self.window.append_ones:
            cols = cols[..., :-1, :] if self.window.layout == "columns" else cols[..., :-1]
        counts, first = (self.channels, self.taps, self.count), len(self.batch)
        stored = self.lib.reshape(cols, first, (*self.batch, *(counts[dim] for dim in self.order)))
        return self.lib.permute(stored, [*range(first), *(first + self.order.index(dim) for dim in range(3))])

    def as_cols(self, entries: Any) -> Any:
        """They may broadcast."""
        first = len(self.batch)
        whole = self.lib.xp.broadcast_to(entries, (*self.batch, self.channels, self.taps, self.count))
        return self.lib.reshape(
            self.lib.permute(whole, [*range(first), *(first + dim for dim in self.order)]), first, self.shape
        )

    def weights(self, of_taps: Any, of_windows: Any) -> Any:
        """Each term's, to broadcast against the entries; None if both tables are."""
        of_taps = None if of_taps is None else of_taps.reshape((1, self.taps, 1))
        of_windows = None if of_windows is None else of_windows[..., None, None, :]
        if of_taps is None or of_windows is None:
            return of_taps if of_windows is None else of_windows
        return of_taps * of_windows
