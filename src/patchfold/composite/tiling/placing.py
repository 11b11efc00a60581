"""From the options to the tiles' cores along each axis, and whether they reach every element."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from patchfold.composite.tiling import scaling
from patchfold.composite.tiling.grid import Line
from patchfold.composite.tiling.weighting import Weights, resampled
from patchfold.core import parsing
from patchfold.core.dtypes import Array
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import Axis, resolve
from patchfold.core.window import Shape, WindowOptions
from patchfold.operators.columns import coverage


def parse_halo(halo: Any, kernel: Shape) -> Shape:
    rims = parsing.per_axis(halo, "halo", len(kernel), 0)
    if any(2 * rim >= size for rim, size in zip(rims, kernel, strict=True)):
        raise GeometryError(
            f"halo={halo!r} leaves no core of kernel={kernel}, which includes it on both sides; use a larger "
            "kernel"
        )
    return rims


def core_of(kernel: Shape, halo: Shape) -> Shape:
    return tuple(size - 2 * rim for size, rim in zip(kernel, halo, strict=True))


def default_stride(core: Shape, scale: Any, overlap: bool) -> Shape:
    if not overlap:
        return core
    units = [scaling.stride_unit(scale, size) for size in core]
    return tuple(max(1, 3 * size // 4 // unit) * unit for size, unit in zip(core, units, strict=True))


def place(
    window: WindowOptions, shape: Shape, halo: Shape, scale: Any, stride: Any, padding: Any, weights: Weights
) -> tuple[Line, ...]:
    """Under "shift", a rim where ``weights`` are all 0 is moved beyond the image."""
    core = core_of(window.kernel, halo)
    if isinstance(padding, str):
        parsing.parse_choice(padding, "padding", ("shift", *parsing.PADDING_NAMES))
    shifts = isinstance(padding, str) and padding == "shift"
    rest = 1, "patches", window.channels_last, window.channels, window.pad_mode, False, False
    axes = resolve(shape, core, stride, "cover" if shifts else padding, *rest).axes
    if not shifts:
        return tuple(map(_padded, axes))
    return tuple(
        _shifted(axis, *_zero_rim(weights, dim), any(halo), scaling.stride_unit(scale, axis.kernel))
        for dim, axis in enumerate(axes)
    )


def _padded(axis: Axis) -> Line:
    last = (axis.windows - 1) * axis.stride - axis.before
    return Line(axis.size, axis.kernel, axis.stride, -axis.before, axis.windows, last)


def _shifted(axis: Axis, before: int, after: int, has_halo: bool, unit: int) -> Line:
    spare = before + axis.size + after - axis.kernel
    if has_halo:  # A network that pools gives the untiled result only if every tile keeps to one grid.
        rest = -spare % axis.stride if spare > 0 else -spare
        return _padded(axis._replace(before=before, after=after + rest))
    if spare < 0:
        start = -(-spare // 2 // unit * unit) - before
        return Line(axis.size, axis.kernel, axis.stride, start, 1, start)
    return Line(axis.size, axis.kernel, axis.stride, -before, -(-spare // axis.stride) + 1, spare - before)


def _zero_rim(weights: Weights, dim: int) -> tuple[int, int]:
    if not isinstance(weights, np.ndarray):
        return 0, 0
    slices = np.moveaxis(weights, dim, 0)
    before, after = (
        next(at for at, part in enumerate(each) if part.any()) for each in (slices, slices[::-1])
    )
    return before, after


def check_reached(lines: Sequence[Line], weights: Weights) -> None:
    """For a result with no ``fill``."""
    remedy = "or give those elements a value, such as fill=0"
    for dim, line in enumerate(lines):
        where = f"spatial axis {dim}"
        if line.tiles > 1 and (step := line.start(1) - line.first) > line.kernel:
            raise GeometryError(
                f"a stride of {step} leaves gaps on {where}, where a tile, less its halo, has {line.kernel} "
                f"elements; use a smaller stride, {remedy}"
            )
        if (left := line.size - line.last - line.kernel) > 0:
            raise GeometryError(
                f'the last {left} element(s) of {where} lie beyond every tile; pass padding="shift", {remedy}'
            )
    if isinstance(weights, np.ndarray) and not weights.min():
        counted = resampled(weights, lines) > 0
        if not coverage.all_reached(counted, [_cells(line) for line in lines]):
            raise GeometryError(
                f"some elements lie only under weights of 0; use a smaller stride or more padding, {remedy}"
            )


def _cells(line: Line) -> tuple[int, Array]:
    """The size, and the cell of every [tile, tap], without a middle that only repeats itself."""
    beyond = -line.first + max(0, line.last + line.kernel - line.size)
    dropped = max(0, line.tiles - 2 * ((line.kernel + beyond) // line.stride + 3))
    line = line._replace(
        size=line.size - dropped * line.stride,
        tiles=line.tiles - dropped,
        last=line.last - dropped * line.stride,
    )
    starts = [line.start(tile) for tile in range(line.tiles)]
    return line.size, np.add.outer(starts, np.arange(line.kernel))
