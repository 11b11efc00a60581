"""Telling a caller of col2im why the columns do not fit the shape, and which shape would."""

import contextlib
import math
from typing import Any

from patchfold.core import options
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import Geometry, resolve


def fold_geometry(given: tuple[int, ...], shape: Any, kernel: Any, spelled: tuple[Any, ...]) -> Geometry:
    """The geometry of a col2im of columns of shape ``given``."""
    if type(shape) is not tuple and isinstance(shape, tuple):
        shape = tuple(shape)  # torch.Size, for the cache's quick path
    try:
        geometry = resolve(shape, kernel, *spelled)
        if geometry.cols_shape != given:
            raise mismatch(geometry, given)
    except GeometryError as error:
        raise _with_whole_shape(error, given, shape, kernel, *spelled) from None
    return geometry


def mismatch(geometry: Geometry, given: tuple[int, ...]) -> GeometryError:
    """The error for columns of shape ``given`` where ``geometry`` needs others."""
    taps, windows = math.prod(geometry.kernel), math.prod(geometry.windows)
    return GeometryError(
        f"cols has shape {given}, but an image of shape {geometry.shape} needs {geometry.cols_shape} in "
        f"layout={geometry.layout!r}: {windows} windows were expected, as {geometry.windows}, each with "
        f"{geometry.channels} channel(s) of {taps} taps{' and a trailing one' * geometry.append_ones}; "
        "use the options that im2col was given"
    )


def _with_whole_shape(
    error: GeometryError, given: tuple[int, ...], shape: Any, kernel: Any, *spelled: Any
) -> GeometryError:
    """``error``, naming the shape to pass if ``shape`` looks like the spatial part alone."""
    try:
        spatial = options.parse_shape(shape)
        kernel = options.per_axis(kernel, "kernel", len(spatial))
        plain = resolve(spatial, kernel, *spelled)
    except GeometryError:
        return error
    for candidate in _candidates(plain, given):
        with contextlib.suppress(GeometryError):
            if candidate != spatial and resolve(candidate, kernel, *spelled).cols_shape == given:
                return GeometryError(
                    f"shape={spatial} is only the spatial part of what cols of shape {given} hold; shape "
                    f"is the whole shape of the result, so pass shape={candidate} with kernel={kernel}"
                )
    return error


def _candidates(plain: Geometry, given: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Whole shapes with ``plain``'s spatial axes and as many elements as the columns account for."""
    rank = len(plain.axes)
    if plain.layout == "patches":
        splits = [(given[: -2 * rank - 1], count) for count in (*given[-rank - 1 : -rank], *given[-1:])]
    else:
        entries = given[-2:-1] if plain.layout == "columns" else given[-1:]
        splits = [(given[:-2], (count - plain.append_ones) // math.prod(plain.kernel)) for count in entries]
    shapes = []
    for batch, channels in splits:
        if channels >= 0:
            shapes += [(*batch, channels, *plain.shape), (*batch, *plain.shape, channels)]
    # With a channel axis allowed, the batch-only reading is the last resort.
    return [*shapes, (*given[: -len(plain.cols_shape)], *plain.shape)]
