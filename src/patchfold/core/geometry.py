"""Where windows lie: one axis, composed N times, and the shapes that follow."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from patchfold.core import parsing
from patchfold.core.errors import GeometryError
from patchfold.core.parsing import PadMode
from patchfold.core.window import WindowOptions, parse

# Entries of each per-shape cache. Enough for every layer of a large model, at about a kilobyte each.
SHAPES_KEPT = 1024
_MOST_AXES = 64  # in NumPy and PyTorch


class Axis(NamedTuple):
    """Tap ``k`` of window ``o`` is image element ``o*stride + k*dilation - before``."""

    size: int
    kernel: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def extent(self) -> int:
        """The elements that one window spans."""
        return self.dilation * (self.kernel - 1) + 1

    @property
    def windows(self) -> int:
        return (self.size + self.before + self.after - self.extent) // self.stride + 1

    @property
    def reach(self) -> int:
        """The cells of the padded axis up to the end of the last window."""
        return (self.windows - 1) * self.stride + self.extent

    @property
    def overhang(self) -> int:
        """How far the last window passes the image's end; negative if it stops short."""
        return self.reach - self.before - self.size

    @property
    def padded(self) -> bool:
        """Whether any tap falls outside the image."""
        return self.before > 0 or self.overhang > 0

    @property
    def most_taps(self) -> int:
        """That can reach one cell, were there no end to the windows."""
        return -(-self.kernel * math.gcd(self.stride, self.dilation) // self.stride)

    @property
    def near(self) -> bool:
        """Whether the padding on each side is shorter than the image."""
        return max(self.before, self.overhang) < self.size

    def part(self, elements: range, windows: range, taps: range | None = None) -> "Axis":
        """The axis of some of the elements, windows and taps. Its paddings may be negative."""
        taps = taps or range(self.kernel)
        before = self.before + elements.start - windows.start * self.stride - taps.start * self.dilation
        reach = (len(windows) - 1) * self.stride + (len(taps) - 1) * self.dilation + 1
        return Axis(
            len(elements), len(taps), self.stride, self.dilation, before, reach - before - len(elements)
        )

    def windows_on(self, elements: range) -> range:
        """The windows that span any of these elements, from one that starts no later than the first."""
        first, last = elements.start + self.before, elements.stop - 1 + self.before
        start = min(
            max(0, -((self.extent - 1 - first) // self.stride)), first // self.stride, self.windows - 1
        )
        return range(start, min(last // self.stride + 1, self.windows))


@dataclass(frozen=True, eq=False)
class Geometry:
    """An image's shape with validated options. It compares by identity, which makes it a cheap key."""

    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    layout: str
    channels_last: bool
    has_channels: bool
    pad_mode: PadMode
    flip: bool
    append_ones: bool
    padding_name: str | None

    @functools.cached_property
    def batch(self) -> tuple[int, ...]:
        return self.window.split(self.shape)[0]

    @functools.cached_property
    def channels(self) -> int:
        return int(self.window.split(self.shape)[1])

    @functools.cached_property
    def kernel(self) -> tuple[int, ...]:
        return tuple(axis.kernel for axis in self.axes)

    @functools.cached_property
    def windows(self) -> tuple[int, ...]:
        return tuple(axis.windows for axis in self.axes)

    @functools.cached_property
    def window(self) -> WindowOptions:
        return WindowOptions(
            self.kernel,
            tuple(axis.stride for axis in self.axes),
            self.padding_name or tuple((axis.before, axis.after) for axis in self.axes),
            tuple(axis.dilation for axis in self.axes),
            self.layout,
            self.channels_last,
            self.has_channels,
            self.pad_mode,
            self.flip,
            self.append_ones,
        )

    @functools.cached_property
    def cols_shape(self) -> tuple[int, ...]:
        return self.window.cols_shape(self.shape, self.windows)


def with_axes(geometry: Geometry, shape: tuple[int, ...], axes: tuple[Axis, ...]) -> Geometry:
    """The geometry of a piece of a call, unchecked. Only im2col takes a negative ``before``."""
    return _canonical(dataclasses.replace(geometry, shape=shape, axes=axes))


def resolve(shape: Any, kernel: Any, *spelled: Any) -> Geometry:
    """Validate a call's geometry, once for each spelling. The arguments are those of `window.parse`."""
    if is_plain((shape, kernel, *spelled[:3])):
        try:
            return _resolve_cached(shape, kernel, *spelled)
        except TypeError:  # An unhashable option, which the uncached call will name.
            pass
    return _canonical(_resolve(shape, kernel, *spelled))


def is_plain(values: tuple[Any, ...]) -> bool:
    """Whether equal values are equally valid, as a cache needs: (3.0, 3.0) equals (3, 3) but is an error."""
    for value in values:
        kind = type(value)
        if kind is not int and kind is not str and not (kind is tuple and is_plain(value)):
            return False
    return True


def _canonical(geometry: Geometry) -> Geometry:
    """The one object kept for this geometry, so that lists and NumPy ints reuse prepared kernels too."""
    return _intern(*(getattr(geometry, field.name) for field in dataclasses.fields(geometry)))


@functools.lru_cache(SHAPES_KEPT)
def _intern(*fields: Any) -> Geometry:
    return Geometry(*fields)


def _resolve(shape: Any, *spelled: Any) -> Geometry:
    shape = parsing.parse_shape(shape)
    window = parse(shape, *spelled)
    geometry = Geometry(
        shape=shape,
        axes=place(window, shape),
        layout=window.layout,
        channels_last=window.channels_last,
        has_channels=window.channels,
        pad_mode=window.pad_mode,
        flip=window.flip,
        append_ones=window.append_ones,
        padding_name=window.padding if isinstance(window.padding, str) else None,
    )
    if len(geometry.cols_shape) > _MOST_AXES:
        raise GeometryError(
            f"an image of {len(shape)} axes gives columns of {len(geometry.cols_shape)}, and an array has "
            f"at most {_MOST_AXES}; merge some batch axes"
        )
    for index, (axis, dim) in enumerate(zip(geometry.axes, window.spatial_axes(len(shape)), strict=True)):
        _check_axis(geometry, axis, f"spatial axis {index} (axis {dim} of shape {shape})")
    return geometry


_resolve_cached = functools.lru_cache(SHAPES_KEPT, typed=True)(_resolve)


def place(window: WindowOptions, shape: Sequence[int]) -> tuple[Axis, ...]:
    """The spatial axes of an image, unchecked."""
    pads = window.padding
    paddings: Sequence[str | tuple[int, int]] = [pads] * window.rank if isinstance(pads, str) else pads
    per_axis = zip(
        window.split(shape)[2], window.kernel, window.stride, window.dilation, paddings, strict=True
    )
    return tuple(_padded(Axis(size, k, s, d, 0, 0), pad) for size, k, s, d, pad in per_axis)


def _padded(axis: Axis, padding: str | tuple[int, int]) -> Axis:
    if not isinstance(padding, str):
        return axis._replace(before=padding[0], after=padding[1])
    if padding == "valid" or axis.size == 0:
        return axis
    windows = -(-axis.size // axis.stride)
    if padding == "cover":
        windows = min(windows, max(0, -(-(axis.size - axis.extent) // axis.stride)) + 1)
    total = max(0, (windows - 1) * axis.stride + axis.extent - axis.size)
    before = total // 2 if padding == "same" else 0
    return axis._replace(before=before, after=total - before)


def _check_axis(geometry: Geometry, axis: Axis, where: str) -> None:
    if max(axis.before, axis.after) >= parsing.OPTION_LIMIT:
        raise GeometryError(
            f"padding={geometry.padding_name!r} comes to {(axis.before, axis.after)} on {where}, and padding "
            "must be below 2**31; use a smaller kernel or dilation"
        )
    if axis.windows < 1:
        remedy = (
            "use a smaller kernel, more padding, or"
            if axis.size
            else "pad an empty axis by numbers, not by a name like"
        )
        raise GeometryError(
            f"no window fits {where}: kernel {axis.kernel} with dilation {axis.dilation} spans {axis.extent} "
            f"elements, but size {axis.size} with padding {(axis.before, axis.after)} has "
            f'{axis.size + axis.before + axis.after}; {remedy} padding="cover"'
        )
    if axis.size == 0 and geometry.pad_mode != "constant":
        raise GeometryError(
            f"pad_mode={geometry.pad_mode!r} has no element to repeat on the empty {where}; "
            "use pad_mode='constant'"
        )
