"""The options that shape the windows, validated, for an image of any size.

Nothing here needs a size to be an int, so a compiler's symbolic sizes will do.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar

from patchfold.core import parsing
from patchfold.core.errors import GeometryError
from patchfold.core.parsing import MAX_RANK, PadMode, Pairs

Shape: TypeAlias = tuple[int, ...]
Entry = TypeVar("Entry")


class WindowOptions(NamedTuple):
    """The public functions fill it with whatever the caller passed. `parse` returns the types shown here."""

    kernel: Shape
    stride: Shape
    padding: str | Pairs
    dilation: Shape
    layout: str
    channels_last: bool
    channels: bool  # whether the image has a channel axis
    pad_mode: PadMode
    flip: bool
    append_ones: bool

    @property
    def rank(self) -> int:
        return len(self.kernel)

    def spatial_axes(self, ndim: int) -> range:
        """Their positions in an image of ``ndim`` axes."""
        return range(ndim - self.rank - self.channels_last, ndim - self.channels_last)

    def entry_axis(self, ndim: int) -> int:
        """The axis of flat columns along which a window's entries lie."""
        return ndim - 2 if self.layout == "columns" else ndim - 1

    def split(self, shape: Sequence[Any]) -> tuple[tuple[Any, ...], Any, tuple[Any, ...]]:
        """An image's batch axes, channel count and spatial axes; or whatever else it has one of per axis."""
        shape, spatial = tuple(shape), self.spatial_axes(len(shape))
        batch = shape[: len(shape) - len(spatial) - self.channels]
        channels = shape[-1 if self.channels_last else len(batch)] if self.channels else 1
        return batch, channels, shape[spatial.start : spatial.stop]

    def join(self, batch: Sequence[Entry], channels: Entry, spatial: Sequence[Entry]) -> tuple[Entry, ...]:
        """The inverse of `split`."""
        own = (channels,) if self.channels else ()
        return (*batch, *spatial, *own) if self.channels_last else (*batch, *own, *spatial)

    def cols_shape(self, shape: Sequence[int], windows: Sequence[int]) -> Shape:
        batch, channels, _ = self.split(shape)
        if self.layout == "patches":
            return self.join((*batch, *windows), channels, self.kernel)
        entries, count = channels * math.prod(self.kernel) + int(self.append_ones), math.prod(windows)
        return (*batch, entries, count) if self.layout == "columns" else (*batch, count, entries)


def parse(
    shape: Shape,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    layout: Any,
    channels_last: Any,
    channels: Any,
    pad_mode: Any,
    flip: Any,
    append_ones: Any,
) -> WindowOptions:
    """Of ``shape``, only the number of axes matters."""
    channels = parsing.parse_flag(channels, "channels")
    rank = _spatial_rank(shape, kernel, channels)
    has_channels = channels and len(shape) > rank
    window = WindowOptions(
        kernel=parsing.per_axis(kernel, "kernel", rank),
        stride=parsing.per_axis(stride, "stride", rank),
        padding=parsing.parse_padding(padding, rank),
        dilation=parsing.per_axis(dilation, "dilation", rank),
        layout=parsing.parse_choice(layout, "layout", parsing.LAYOUTS),
        channels_last=parsing.parse_flag(channels_last, "channels_last") and has_channels,
        channels=has_channels,
        pad_mode=parsing.parse_pad_mode(pad_mode),
        flip=parsing.parse_flag(flip, "flip"),
        append_ones=parsing.parse_flag(append_ones, "append_ones"),
    )
    if window.append_ones and window.layout == "patches":
        raise GeometryError(
            "append_ones=True needs a column or row to extend, and layout='patches' has none; "
            "use layout='rows' or 'columns'"
        )
    return window


def _spatial_rank(shape: tuple[int, ...], kernel: Any, channels: bool) -> int:
    if parsing.is_sequence(kernel):
        if not 1 <= len(kernel) <= MAX_RANK:
            raise GeometryError(f"kernel={kernel!r} has {len(kernel)} axes; it may have 1 to {MAX_RANK}")
        if len(kernel) > len(shape):
            raise GeometryError(
                f"kernel={kernel!r} has {len(kernel)} axes but the image's shape {shape} has only "
                f"{len(shape)}; give the kernel one entry per spatial axis"
            )
        return len(kernel)
    taps = parsing.parse_int(kernel, "kernel", kernel, 1)
    if not shape:
        raise GeometryError("the image's shape is (), and windows need at least one axis; pass an array")
    if len(shape) == 1 or (channels and len(shape) in (2, 4, 5)):
        return len(shape) if len(shape) <= 2 else len(shape) - 2
    meanings = ("signals", "images", "volumes")[: len(shape)]
    spellings = ", ".join(f"kernel={(taps,) * rank} for {what}" for rank, what in enumerate(meanings, 1))
    raise GeometryError(
        f"kernel={taps} does not say how many axes of shape {shape} are spatial"
        f"{'' if channels else ' under channels=False'}; write {spellings}"
    )
