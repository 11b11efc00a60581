"""The images that `map_patches` is given: one or several, in memory, in storage or lazy."""

from typing import Any, NamedTuple

import numpy as np

from patchfold import arrays
from patchfold.arrays.numpy import is_picture
from patchfold.composite.tiling import detour, labels, storage
from patchfold.composite.tiling.structure import Structure
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.errors import BackendError, DTypeError, GeometryError
from patchfold.core.protocols import Argument
from patchfold.core.view import HOST, Device
from patchfold.core.window import Shape, WindowOptions, parse
from patchfold.runtime.arguments import argument

# Grey or colour, with or without alpha.
_MOST_COLOURS = 4


class Image(NamedTuple):
    name: str
    given: Any
    memory: Argument | None  # None if it is stored or lazy
    shape: Shape
    dtype: DType
    stored: storage.Stored | None = None
    labelled: Any = None  # the DataArray or the MetaTensor that held `given`

    @property
    def device(self) -> Device:
        return HOST if self.memory is None else self.memory.view.device

    @property
    def like(self) -> Argument:
        """The kind of array that its tiles are."""
        return self.memory or argument(np.empty(0, self.dtype), "x")


def open_all(x: Any) -> tuple[Structure, list[Image]]:
    """A list, or a tuple of numbers, is one array."""
    arrays.check_not_proxy(x)
    several = isinstance(x, dict) or (isinstance(x, tuple) and any(map(_is_image, x)))
    structure = Structure.of(x) if several else Structure()
    images = list(map(_opened, structure.leaves(x), structure.names("x")))
    if not images:
        raise DTypeError("x is an empty dict; pass at least one image")
    for image in images:
        if image.device != images[0].device:
            raise GeometryError(
                f"{image.name} is on {image.device} but {images[0].name} is on {images[0].device}; move them "
                "to one device"
            )
    return structure, images


def _is_image(value: Any) -> bool:
    return bool(getattr(value, "shape", ())) or is_picture(value)


def _opened(given: Any, name: str) -> Image:
    array = labels.without(given)
    if arrays.is_lazy(array):
        arrays.check_sized(array, name)
        image = Image(name, array, None, tuple(array.shape), np.dtype(array.dtype))
    elif storage.is_stored(array):
        stored = storage.Stored(array, name)
        image = Image(name, array, None, stored.shape, stored.dtype, stored)
    else:
        if detour.needs_gradient(array):
            raise BackendError(f"{name} needs a gradient, and map_patches gives none; pass {name}.detach()")
        memory = argument(detour.reachable(array), name)
        image = Image(name, array, memory, memory.view.shape, memory.view.dtype)
        if image.device != HOST and memory.adapter.namespace is None:
            raise BackendError(
                f"on {image.device}, {name} must be a PyTorch tensor or a CuPy array; convert it"
            )
    dtypes.check_movable(image.dtype, name)
    return image if array is given else image._replace(labelled=given)


def leader(images: list[Image]) -> Image:
    """The one that tells the batch and the spatial axes. The others may lack a channel axis."""
    return max(images, key=lambda image: len(image.shape))


def channels_are_last(image: Image, channels_last: Any) -> Any:
    return is_picture(image.given) if channels_last is None else channels_last


def windows_of(
    images: list[Image], kernel: Any, pad_mode: Any, channels_last: Any, channels: Any
) -> list[WindowOptions]:
    def spec_of(image: Image, kernel: Any, channels: Any) -> WindowOptions:
        last = channels_are_last(image, channels_last)
        window = parse(image.shape, kernel, 1, 0, 1, "patches", last, channels, pad_mode, False, False)
        if channels_last is None:
            _check_not_photograph(image, window)
        return window

    first = leader(images)
    lead = spec_of(first, kernel, channels)
    batch, _, spatial = lead.split(first.shape)
    windowings = [spec_of(image, lead.kernel, len(image.shape) > len(batch) + lead.rank) for image in images]
    for image, window in zip(images, windowings, strict=True):
        if window.split(image.shape)[::2] != (batch, spatial):
            raise GeometryError(
                f"{image.name} has shape {image.shape} and {first.name} has shape {first.shape}; all images "
                f"need the same batch axes, {batch}, and the same spatial axes, {spatial}"
            )
    return windowings


def _check_not_photograph(image: Image, window: WindowOptions) -> None:
    _, channels, spatial = window.split(image.shape)
    if (
        not window.channels_last
        and spatial[-1] <= _MOST_COLOURS
        and spatial[-1] < min(window.kernel[-1], channels)
    ):
        raise GeometryError(
            f"{image.name} has shape {image.shape}, which looks like {spatial[-1]} channel(s) on the last "
            f"axis; pass channels_last=True, or channels_last=False if it has {channels} channels"
        )
