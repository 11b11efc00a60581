"""The options of the weighted windows, and their checks against the shapes and types of the arrays.

An operator has up to three kinds of array. The *image* holds the elements under the taps. The *outputs* have
the image's channels at each output. The *weights* have a number for each group, tap and output.

Nothing here needs a size to be an int, so a compiler's symbolic sizes will do.
"""

import math
from collections.abc import Hashable, Sequence
from marshal import dumps
from typing import Any, NamedTuple

import numpy as np

from patchfold import devices
from patchfold.core import dtypes, parsing, symbolic
from patchfold.core.dtypes import DType
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.view import ArrayType
from patchfold.core.window import Shape, WindowOptions, parse

_TYPES = "float16, bfloat16, float32, float64, complex64 or complex128"
Named = dict[str, ArrayType | None]


class WeightedOptions(NamedTuple):
    """In ``window``, the padding may also be "clamp", and the pad mode "ignore"."""

    window: WindowOptions
    backend: str | None = None
    upsample: Shape = ()
    wide: bool = False  # The weights are float32, even if the other arrays have 16 bits.
    softmax: bool = False
    scale: float = 1.0  # of the result
    groups: int = 1  # of a correlation
    shape: Shape = ()  # of a transpose's image, or of a correlation that is summed as weights broadcast
    phased: bool = False  # that correlation's phases have axes of their own
    probabilities: bool = False  # the logits' gradient comes with their softmax

    def key(self) -> Hashable:
        return dumps(self.window + self[1:], 2)

    def weights_type(self, others: DType) -> DType:
        return np.dtype(np.float32) if self.wide and others.itemsize == 2 else dtypes.native(others)

    @property
    def clamped(self) -> bool:
        return self.window.padding == "clamp"

    @property
    def ignores(self) -> bool:
        return str(self.window.pad_mode) == "ignore"

    @property
    def plain_window(self) -> WindowOptions:
        """That of im2col with the same number of windows."""
        window = self.window._replace(padding="same") if self.clamped else self.window
        return window._replace(pad_mode="constant") if self.ignores else window


class WeightAxes(NamedTuple):
    """The shape of weights, or whatever else they have one of per axis, by meaning."""

    batch: tuple[Any, ...]
    groups: Any
    taps: Any
    phases: tuple[Any, ...]  # empty unless they have axes of their own
    outputs: tuple[Any, ...]  # or with `phases`, windows

    @staticmethod
    def of(window: WindowOptions, entries: Sequence[Any], batch_axes: int) -> "WeightAxes":
        batch, rest = tuple(entries[:batch_axes]), tuple(entries[batch_axes:])
        if window.channels_last:
            return WeightAxes(batch, rest[-2], rest[-1], (), rest[:-2])
        return WeightAxes(batch, rest[0], rest[1], rest[2 : -window.rank], rest[-window.rank :])

    def joined(self, window: WindowOptions) -> tuple[Any, ...]:
        own, spatial = (self.groups, self.taps), (*self.phases, *self.outputs)
        return (*self.batch, *spatial, *own) if window.channels_last else (*self.batch, *own, *spatial)


class Sizes(NamedTuple):
    """What follows from an image's shape."""

    options: WeightedOptions
    batch: Shape
    channels: int
    spatial: Shape
    windows: Shape

    @staticmethod
    def of(options: WeightedOptions, image: Shape) -> "Sizes":
        windows = symbolic.window_counts(options.plain_window, tuple(image))
        return Sizes(options, *options.window.split(image), windows)

    @property
    def outputs(self) -> Shape:
        return tuple(count * each for count, each in zip(self.windows, self.options.upsample, strict=True))

    @property
    def outputs_shape(self) -> Shape:
        return self.options.window.join(self.batch, self.channels, self.outputs)

    def whole(self, groups: Any, phased: bool = False) -> WeightAxes:
        """Weights that do not broadcast."""
        spatial = (self.options.upsample, self.windows) if phased else ((), self.outputs)
        return WeightAxes(self.batch, groups, math.prod(self.options.window.kernel), *spatial)

    def broadcasts(self, weights: Shape) -> bool:
        given = self.split(weights)
        return given != self.whole(given.groups, bool(given.phases))

    def split(self, weights: Sequence[Any]) -> WeightAxes:
        return WeightAxes.of(self.options.window, weights, len(self.batch))


def check_window(options: WeightedOptions, image: Shape) -> Sizes:
    """The options that all operators of the family share, in their one spelling."""
    window = _parse_window(options.window, image)
    upsample = parsing.per_axis(options.upsample, "upsample", window.rank)
    softmax, scale = parsing.parse_flag(options.softmax, "softmax"), _parse_scale(options.scale)
    options = options._replace(
        window=window, backend=devices.parse(options.backend), upsample=upsample, softmax=softmax, scale=scale
    )
    for dim, size in enumerate(window.split(image)[2]):
        if size == 0:
            raise GeometryError(f"spatial axis {dim} of shape {image} is empty, so no window has an element")
        if options.clamped and size < (least := window.kernel[dim] * window.dilation[dim]):
            raise GeometryError(
                f'padding="clamp" moves each window into the image, but spatial axis {dim} of shape {image} '
                f"has {size} elements, and kernel {window.kernel[dim]} with dilation {window.dilation[dim]} "
                f'needs {least}; use a smaller window, or padding="same"'
            )
    return Sizes.of(options, image)


def _parse_window(given: WindowOptions, image: Shape) -> WindowOptions:
    padding: Any = given.padding
    if isinstance(padding, str) and padding in (*parsing.PAD_MODES, "ignore"):
        raise GeometryError(
            f"padding={padding!r} says how much to pad, not with what; pass pad_mode={padding!r}"
        )
    if isinstance(given.pad_mode, str) and str(given.pad_mode) == "clamp":
        raise GeometryError(
            "pad_mode='clamp' is not known; padding='clamp' moves windows inward, and pad_mode='edge' "
            "repeats the border"
        )
    if isinstance(padding, str):
        padding = parsing.parse_choice(padding, "padding", (*parsing.PADDING_NAMES, "clamp"))
    pad_mode: Any = parsing.parse_pad_mode(given.pad_mode, "ignore")
    clamped = isinstance(padding, str) and padding == "clamp"
    window = parse(image, *given._replace(padding="same" if clamped else padding, pad_mode="constant"))
    if not clamped:
        return window._replace(pad_mode=pad_mode)
    if set(window.stride) != {1}:
        raise GeometryError(
            f'padding="clamp" gives each element a window, so stride={given.stride!r} must be 1'
        )
    return window._replace(padding="clamp")  # No tap is padded, so the pad mode means nothing.


def _parse_scale(scale: Any) -> float:
    number = dtypes.parse_number(scale, "scale")
    if isinstance(number, complex):
        raise DTypeError(f"scale={scale!r} must be a real number")
    return float(number)


def check_types(options: WeightedOptions, data: Named, weights: Named) -> None:
    """``data`` are the image and the outputs."""
    (first, dtype), *_ = ((name, dtypes.native(each.dtype)) for name, each in data.items() if each)
    if dtypes.family(dtype) not in ("float", "complex"):
        raise DTypeError(f"{first} has type {dtype}; convert it to {_TYPES}")
    if options.softmax and dtype.kind == "c":
        raise DTypeError(f"softmax=True needs real weights, but the arrays have type {dtype}")
    for name, array in (data | weights).items():
        if array and dtypes.native(array.dtype) != (
            options.weights_type(dtype) if name in weights else dtype
        ):
            raise DTypeError(
                f"{name} has type {array.dtype} but {first} has type {dtype}; convert one of them"
            )


def check_outputs(sizes: Sizes, shape: Shape, name: str, image: str) -> None:
    """``image`` is the argument that the sizes come from."""
    window = sizes.options.window
    if tuple(shape) != sizes.outputs_shape:
        axes = ", ".join(window.join(["*batch"], "C", ["*outputs"]))
        raise GeometryError(
            f"{name} has shape {tuple(shape)}, but must have shape {sizes.outputs_shape}, which is ({axes}), "
            f"with the batch axes and channels of {image}. {_describe_outputs(sizes)}"
        )


def check_groups(sizes: Sizes, given: Any) -> int:
    groups = parsing.parse_int(given, "groups", given, 1)
    if sizes.channels % groups:
        raise GeometryError(
            f"{sizes.channels} channels do not split into {groups} groups or heads; pass a number that "
            "divides them"
        )
    return groups


def check_weights(sizes: Sizes, shape: Shape, name: str = "weight") -> None:
    window, shape = sizes.options.window, tuple(shape)
    spatial_axes = len(shape) - len(sizes.batch) - 2
    if spatial_axes != window.rank and (spatial_axes != 2 * window.rank or window.channels_last):
        hint = "; G needs an axis even if it is 1" * (spatial_axes == window.rank - 1)
        raise _wrong_weights(sizes, shape, name, f"it has {len(shape)} axes{hint}")
    given = sizes.split(shape)
    whole = sizes.whole(given.groups, bool(given.phases))
    if given.taps != whole.taps:
        raise _wrong_weights(sizes, shape, name, f"its K is {given.taps}")
    if given.groups == 0 or sizes.channels % given.groups:
        raise _wrong_weights(sizes, shape, name, f"its G is {given.groups}")
    # Equality is asked first, so that a compiler need not guard that a size differs from 1.
    if not all(own == full or own == 1 for own, full in zip(shape, whole.joined(window), strict=True)):
        raise _wrong_weights(sizes, shape, name, "its batch or output axes differ")


def _wrong_weights(sizes: Sizes, shape: Shape, name: str, fault: str) -> GeometryError:
    options, window = sizes.options, sizes.options.window

    def spelled(axes: WeightAxes) -> str:
        return f"({', '.join(map(str, axes.joined(window)))})"

    names = WeightAxes(("*batch",), "G", "K", (), ("*outputs",))
    forms = f"{spelled(sizes.whole('G'))}, which is {spelled(names)}"
    if set(options.upsample) != {1} and not window.channels_last:
        forms += f"; or {spelled(sizes.whole('G', True))}, which is (*batch, G, K, *upsample, *windows)"
    return GeometryError(
        f"{name} has shape {shape}, and {fault}. It must have shape {forms}. G is the number of groups, "
        f"which divides C = {sizes.channels}. K counts the taps of kernel {window.kernel} in row-major "
        f"order. {_describe_outputs(sizes)}. Batch and output axes may have size 1"
    )


def _describe_outputs(sizes: Sizes) -> str:
    options, window = sizes.options, sizes.options.window
    return (
        f"With stride={window.stride}, padding={window.padding!r}, upsample={options.upsample} and "
        f"channels_last={window.channels_last}, an image of spatial shape {sizes.spatial} has "
        f"{sizes.outputs} outputs"
    )
