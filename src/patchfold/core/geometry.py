"""Where windows lie: one axis, composed N times, and the shapes that follow."""

import contextlib
import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from patchfold.core import parsing
from patchfold.core.errors import GeometryError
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
        size, kernel, stride, dilation, before, after = self  # Planners ask fifty times, so it calls nothing.
        return (size + before + after - dilation * (kernel - 1) - 1) // stride + 1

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


class Geometry(NamedTuple):
    """An image's shape with checked options, and the axes that follow."""

    shape: tuple[int, ...]
    axes: tuple[Axis, ...]
    window: WindowOptions

    @property
    def batch(self) -> tuple[int, ...]:
        return self.window.split(self.shape)[0]

    @property
    def channels(self) -> int:
        return int(self.window.split(self.shape)[1])

    @property
    def windows(self) -> tuple[int, ...]:
        return tuple(axis.windows for axis in self.axes)

    @property
    def cols_shape(self) -> tuple[int, ...]:
        return self.window.cols_shape(self.shape, self.windows)


def piece(window: WindowOptions, shape: tuple[int, ...], axes: tuple[Axis, ...]) -> Geometry:
    """A part of a call, unchecked, laid out as ``window`` says. Only im2col takes a negative ``before``."""
    _, kernel, stride, dilation, before, after = zip(*axes, strict=True)
    padding = tuple(zip(before, after, strict=True))
    return Geometry(shape, axes, WindowOptions(kernel, stride, padding, dilation, *window[4:]))


def resolve(shape: Any, *window: Any) -> Geometry:
    """Check a shape and the fields of `WindowOptions`. A new size does not check the same options again."""
    shape = parsing.parse_shape(shape)
    if _is_plain(window):
        with contextlib.suppress(GeometryError):  # Its message would not show the shape.
            return placed(shape, _parsed(len(shape), *window))
    return placed(shape, parse(shape, *window))


def _is_plain(values: tuple[Any, ...], kinds: tuple[type, ...] = (int, str, bool)) -> bool:
    """Whether equal values are equally valid, as a cache needs: (3.0, 3.0) equals (3, 3) but is an error."""
    for each in values:
        if type(each) not in kinds and not (type(each) is tuple and _is_plain(each, (int,))):
            return False
    return True


@functools.lru_cache(SHAPES_KEPT, typed=True)
def _parsed(ndim: int, *window: Any) -> WindowOptions:
    return parse((1,) * ndim, *window)


@functools.lru_cache(SHAPES_KEPT)
def placed(shape: tuple[int, ...], window: WindowOptions) -> Geometry:
    """As `resolve`, of a shape and options that have each been checked."""
    geometry = Geometry(shape, place(window, shape), window)
    if len(geometry.cols_shape) > _MOST_AXES:
        raise GeometryError(
            f"an image of {len(shape)} axes gives columns of {len(geometry.cols_shape)}, and an array has "
            f"at most {_MOST_AXES}; merge some batch axes"
        )
    for index, (axis, dim) in enumerate(zip(geometry.axes, window.spatial_axes(len(shape)), strict=True)):
        _check_axis(geometry, axis, f"spatial axis {index} (axis {dim} of shape {shape})")
    return geometry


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
        return Axis(*axis[:4], *padding)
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
            f"padding={geometry.window.padding!r} comes to {(axis.before, axis.after)} on {where}, and "
            "padding "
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
    if axis.size == 0 and geometry.window.pad_mode != "constant":
        raise GeometryError(
            f"pad_mode={geometry.window.pad_mode!r} has no element to repeat on the empty {where}; "
            "use pad_mode='constant'"
        )
