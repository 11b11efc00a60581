"""The patch functions of ``sklearn.feature_extraction.image``."""

import math
import numbers
from typing import Any

import numpy as np

from patchfold.api.columns import col2im, im2col
from patchfold.arrays import adapter_for
from patchfold.compat.common import ParameterError, as_array, exactly, ints
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.parsing import Ints


def extract_patches_2d(
    image: Any,
    patch_size: Ints,
    *,
    max_patches: float | None = None,
    random_state: int | np.random.RandomState | None = None,
) -> Any:
    """Every patch of an image in row-major order, or a random sample of them, as scikit-learn gives.

    Args:
        image: ``(height, width)`` or ``(height, width, channels)``. Further axes merge into the channels.
        patch_size: A patch's ``(height, width)``.
        max_patches: A count, or a fraction of all patches. That many are drawn, with replacement, and only
            those are allocated.
        random_state: A seed, a `numpy.random.RandomState`, or None for NumPy's global one.

    Returns:
        ``(patches, *patch_size, channels)``, without the last axis if there is one channel.
    """
    image = as_array(image, "image")
    patch = exactly(2, patch_size, "patch_size", "(height, width)")
    _check_max_patches(max_patches)
    _check_random_state(random_state)
    down, across = _positions(tuple(image.shape), patch, "image.shape")
    image = _with_channels(_real_and_finite(image) if isinstance(image, np.ndarray) else image)
    if max_patches is None:
        count = down * across
        patches = im2col(image, patch, layout="rows", channels_last=True)
    else:
        count = _sample_size(max_patches, down * across)
        corners = np.stack(_draw_corners(random_state, down, across, count), -1)
        patches = im2col(image, patch, at=corners, layout="rows", channels_last=True)
    channels = image.shape[2]
    return patches.reshape((count, *patch) if channels == 1 else (count, *patch, channels))


def reconstruct_from_patches_2d(patches: Any, image_size: Ints) -> Any:
    """The image that all of its patches came from, averaged where they overlap, as scikit-learn gives.

    Args:
        patches: ``(patches, height, width)`` or ``(patches, height, width, channels)``, in row-major order.
        image_size: The result's whole shape.

    Returns:
        A float64 array of shape ``image_size``; float32 on a device that has no float64, such as MPS.
    """
    patches = as_array(patches, "patches")
    shape = ints(image_size, "image_size")
    _check_patches(patches, shape)
    count, height, width = patches.shape[:3]
    channels = math.prod(shape[2:])
    rows = patches.reshape((count, height * width * channels))
    image = col2im(
        rows,
        (*shape[:2], channels),
        (height, width),
        layout="rows",
        channels_last=True,
        reduce="mean",
        dtype="float64" if adapter_for(rows).has_doubles(rows) else "float32",
    )
    return image.reshape(shape)


def _positions(shape: tuple[int, ...], patch: tuple[int, ...], name: str) -> tuple[int, int]:
    """How many patches fit down and across."""
    if len(shape) < 2 or 0 in shape:
        raise GeometryError(
            f"{name}={shape} must be (height, width) or (height, width, channels), each at least 1"
        )
    for side, size, extent in zip(("height", "width"), shape[:2], patch, strict=True):
        if not 1 <= extent <= size:
            raise GeometryError(
                f"patches of size {patch} do not fit {name}={shape}: their {side} must be from 1 to {size}"
            )
    return shape[0] - patch[0] + 1, shape[1] - patch[1] + 1


def _check_patches(patches: Any, image_size: tuple[int, ...]) -> None:
    given = tuple(patches.shape)
    if len(given) < 3:
        raise GeometryError(
            f"patches has shape {given}; it must be (patches, height, width) or "
            "(patches, height, width, channels)"
        )
    if "complex" in str(patches.dtype):
        raise DTypeError(
            f"patches has type {patches.dtype}, but the result is float64; pass real patches, or use "
            "patchfold.col2im with reduce='mean'"
        )
    down, across = _positions(image_size, given[1:3], "image_size")
    needed = (down * across, *given[1:3], *image_size[2:])
    if given != needed:
        raise GeometryError(
            f"patches has shape {given}, but image_size={image_size} needs {needed}: a patch for each of "
            f"{down}×{across} positions. Pass the image's whole shape, and extract without max_patches"
        )


def _check_max_patches(value: Any) -> None:
    if isinstance(value, numbers.Integral):
        valid = int(value) >= 1 and not isinstance(value, bool)
    else:
        valid = value is None or (isinstance(value, numbers.Real) and 0 < float(value) < 1)
    if not valid:
        raise ParameterError(
            f"max_patches={value!r} must be an int of at least 1, a fraction strictly between 0 and 1, or "
            "None for every patch"
        )


def _check_random_state(value: Any) -> None:
    is_seed = isinstance(value, numbers.Integral) and 0 <= int(value) < 2**32
    if not (is_seed or value is None or isinstance(value, np.random.RandomState)):
        raise ParameterError(
            f"random_state={value!r} must be a seed from 0 to 2**32 - 1, a numpy.random.RandomState or None"
        )


def _real_and_finite(image: Any) -> Any:
    """A NumPy image, if its values are ones that scikit-learn takes."""
    if image.dtype.kind == "O":
        try:
            image = image.astype(np.float64)
        except (TypeError, ValueError) as error:
            raise ParameterError(f"image holds objects that must be real numbers: {error}") from error
    if image.dtype.kind == "c":
        raise ParameterError(
            f"image has type {image.dtype}, and must be real as in scikit-learn; patchfold.im2col takes "
            "complex numbers"
        )
    # The extremes show NaN and infinities without a mask of the image's size.
    if image.dtype.kind == "f" and not (np.isfinite(image.min()) and np.isfinite(image.max())):
        raise GeometryError(
            "image contains NaN or infinity, and must be finite as in scikit-learn; replace those values, "
            "or use patchfold.im2col, which copies them"
        )
    return image


def _with_channels(image: Any) -> Any:
    return image.reshape((*image.shape[:2], math.prod(image.shape[2:])))


def _sample_size(max_patches: float, available: int) -> int:
    return int(max_patches * available) if max_patches < 1 else min(int(max_patches), available)


def _draw_corners(random_state: Any, down: int, across: int, count: int) -> tuple[Any, Any]:
    """All the tops and then all the lefts: that order of draws reproduces scikit-learn's sample."""
    if isinstance(random_state, numbers.Integral):
        random_state = np.random.RandomState(int(random_state))
    draw = np.random.randint if random_state is None else random_state.randint
    return draw(down, size=count), draw(across, size=count)
