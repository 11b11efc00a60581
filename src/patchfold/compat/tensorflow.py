"""TensorFlow's ``tf.image.extract_patches``."""

import math
from typing import Any

from patchfold.api.columns import im2col
from patchfold.compat.common import ParameterError, as_array, empty_like, exactly, whole_floats_as_ints
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import Axis
from patchfold.core.parsing import Ints


def extract_patches(
    images: Any, sizes: Ints, strides: Ints, rates: Ints, padding: str, name: str | None = None
) -> Any:
    """The patches of a batch of images, each flattened along the last axis, as TensorFlow gives.

    Args:
        images: ``(batch, rows, columns, depth)``.
        sizes: A patch's size, as ``[1, rows, columns, 1]``.
        strides: The step between patches, in the same signature.
        rates: The step between the elements of a patch, in the same signature.
        padding: "VALID" for the patches that lie inside the image, or "SAME" to pad with zeros.
        name: Ignored; it names the operation in a TensorFlow graph.

    Returns:
        ``(batch, patches down, patches across, patch rows · patch columns · depth)``.
    """
    images = as_array(images, "images")
    if images.ndim != 4:
        raise GeometryError(
            f"images has shape {tuple(images.shape)}, and must have the 4 axes (batch, rows, columns, "
            "depth); add those it lacks with length 1"
        )
    kernel, stride = _spatial(sizes, "sizes"), _spatial(strides, "strides")
    dilation = _spatial(rates, "rates")
    if not isinstance(padding, str) or padding not in ("VALID", "SAME"):
        raise ParameterError(f"padding={padding!r} is not known; use 'VALID' or 'SAME'")
    mode = padding.lower()
    batch, *spatial, depth = images.shape
    axes = [Axis(*numbers, 0, 0) for numbers in zip(spatial, kernel, stride, dilation, strict=True)]
    windows = [_windows(axis, mode) for axis in axes]
    shape = (batch, *windows, math.prod(kernel) * depth)
    if 0 in shape:
        return empty_like(images, shape)
    rows = im2col(
        images, kernel, stride=stride, padding=mode, dilation=dilation, layout="rows", channels_last=True
    )
    return rows.reshape(shape)


def _spatial(value: Ints, name: str) -> tuple[int, int]:
    batch, rows, columns, depth = exactly(4, whole_floats_as_ints(value), name, "[1, rows, columns, 1]")
    if batch != 1 or depth != 1:
        raise GeometryError(
            f"{name}={value!r} must start and end with 1, since patches span only rows and columns; "
            f"pass {[1, rows, columns, 1]}"
        )
    return rows, columns


def _windows(axis: Axis, mode: str) -> int:
    """The patches along an unpadded axis. Unlike im2col, TensorFlow allows there to be none."""
    if mode == "same":
        return -(-axis.size // axis.stride)
    if axis.extent - axis.size >= 2 * axis.stride:
        raise GeometryError(
            f"sizes and rates make a patch span {axis.extent} elements of an axis of images that has "
            f"{axis.size}; use a smaller patch, or padding='SAME'"
        )
    return max(0, axis.windows)
