"""Telling a caller of col2im why the columns do not fit the shape, and which shape would."""

import contextlib
import math
from typing import Any

from patchfold.core import parsing
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import Geometry, resolve
from patchfold.core.window import WindowOptions


def fold_geometry(given: tuple[int, ...], shape: Any, window: WindowOptions) -> Geometry:
    """The geometry of a col2im of columns of shape ``given``."""
    try:
        geometry = resolve(shape, *window)
        if geometry.cols_shape != given:
            raise mismatch(geometry, given)
    except GeometryError as error:
        raise _with_whole_shape(error, given, shape, window) from None
    return geometry


def mismatch(geometry: Geometry, given: tuple[int, ...]) -> GeometryError:
    """The error for columns of shape ``given`` where ``geometry`` needs others."""
    return GeometryError(
        f"cols has shape {given}, but an image of shape {geometry.shape} needs {geometry.cols_shape} in "
        f"layout={geometry.window.layout!r}: {_cause(geometry, given)}"
    )


def _cause(geometry: Geometry, given: tuple[int, ...]) -> str:
    window, expected, batch = geometry.window, geometry.cols_shape, len(geometry.batch)
    for layout in parsing.LAYOUTS:
        if window._replace(layout=layout).cols_shape(geometry.shape, geometry.windows) == given:
            return f"cols is laid out otherwise; pass layout={layout!r}"
    if len(given) != len(expected):
        return f"that is {len(expected)} axes, not {len(given)}; check layout, channels and the batch axes"
    if given[:batch] != expected[:batch]:
        return f"the batch axes differ; start shape with {given[:batch]}"
    first = len(given) - 1 if window.layout == "columns" else batch
    windows = given[first : first + (window.rank if window.layout == "patches" else 1)]
    if window.cols_shape(geometry.shape, windows) == given:
        return (
            f"{math.prod(geometry.windows)} windows were expected, as {geometry.windows}, and cols holds "
            f"{math.prod(windows)}; {_for_windows(geometry, windows)}"
        )
    return (
        f"a window of {geometry.channels} channel(s) of {math.prod(window.kernel)} taps"
        f"{' and a trailing one' * window.append_ones} was expected; check kernel, channels_last, "
        "append_ones and the channels in shape"
    )


def _for_windows(geometry: Geometry, windows: tuple[int, ...]) -> str:
    """What to pass so that there are this many on each axis."""
    if len(windows) != len(geometry.axes) or 0 in windows:
        return "shape, stride, padding and dilation together set that number, so correct one of them"
    # The remedies below move no window, so they would hide a padding that the caller forgot to pass.
    first = "first check that stride, padding and dilation are those that made cols. If they are"
    sizes, padding = [], []
    for axis, count in zip(geometry.axes, windows, strict=True):
        reach = (count - 1) * axis.stride + axis.extent - axis.before
        sizes.append(axis.size if count == axis.windows else reach - axis.after)
        padding.append((axis.before, axis.after if count == axis.windows else reach - axis.size))
    if all(after >= 0 for _, after in padding):
        return f"{first}, then for a result of this shape, pass padding={padding}"
    shape = geometry.window.join(geometry.batch, geometry.channels, sizes)
    kept = [(axis.before, axis.after) for axis in geometry.axes]
    return f"{first}, the windows that it holds fit shape={shape} with padding={kept}"


def _with_whole_shape(
    error: GeometryError, given: tuple[int, ...], shape: Any, window: WindowOptions
) -> GeometryError:
    """``error``, naming the shape to pass if ``shape`` looks like the spatial part alone."""
    try:
        spatial = parsing.parse_shape(shape)
        window = window._replace(kernel=parsing.per_axis(window.kernel, "kernel", len(spatial)))
        plain = resolve(spatial, *window)
    except GeometryError:
        return error
    for candidate in _candidates(plain, given):
        with contextlib.suppress(GeometryError):
            if candidate != spatial and resolve(candidate, *window).cols_shape == given:
                return GeometryError(
                    f"shape={spatial} is only the spatial part of what cols of shape {given} hold; shape "
                    f"is the whole shape of the result, so pass shape={candidate} with kernel={window.kernel}"
                )
    return error


def _candidates(plain: Geometry, given: tuple[int, ...]) -> list[tuple[int, ...]]:
    """Whole shapes with ``plain``'s spatial axes and as many elements as the columns account for."""
    rank = len(plain.axes)
    if plain.window.layout == "patches":
        splits = [(given[: -2 * rank - 1], count) for count in (*given[-rank - 1 : -rank], *given[-1:])]
    else:
        entries = given[-2:-1] if plain.window.layout == "columns" else given[-1:]
        splits = [
            (given[:-2], (count - plain.window.append_ones) // math.prod(plain.window.kernel))
            for count in entries
        ]
    shapes = []
    for batch, channels in splits:
        if channels >= 0:
            shapes += [(*batch, channels, *plain.shape), (*batch, *plain.shape, channels)]
    # With a channel axis allowed, the batch-only reading is the last resort.
    return [*shapes, (*given[: -len(plain.cols_shape)], *plain.shape)]
