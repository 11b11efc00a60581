"""Whether the windows reach every element. A mean, max or min of nothing has no value unless one is given."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.geometry import SHAPES_KEPT, Axis, Geometry


def parse_fill(fill: Any) -> float | None:
    if fill is None:
        return None
    number = dtypes.parse_number(fill, "fill")
    if number.imag:
        raise DTypeError(f"fill={fill!r} has an imaginary part; pass a real number")
    return number.real


def encode_fill(fill: float, result: DType, accumulator: DType) -> bytes:
    """As one real element of the result, which it reaches by way of the accumulator."""
    bits = dtypes.encode_element(fill, dtypes.part_type(result), "fill")
    if dtypes.is_integer(result) and accumulator.kind == "f":
        kept = min(int(accumulator.type(fill)), dtypes.integer_range(result)[1])
        if kept != fill:
            raise DTypeError(
                f"fill={fill!r} would become {kept} in the {accumulator} sums; pass a smaller number"
            )
    return bits


def check_reached(geometry: Geometry, reduce: str, weights: Array | None = None) -> None:
    """For a call without ``fill``. ``weights`` are the caller's, if they are on the host."""
    if reduce == "sum" or 0 in geometry.shape:
        return
    remedy = "those elements a value, such as fill=0"
    for index, axis in enumerate(geometry.axes):
        if not covers(axis):
            raise GeometryError(f"{_gap(axis, index, geometry.window.padding)}, or give {remedy}")
    if weights is not None and not weights.all():
        counted = np.flip(weights != 0) if geometry.window.flip else weights != 0
        if not _weighs_all(geometry.axes, counted.tobytes()):
            raise GeometryError(
                "some elements lie only under weights of 0; use more padding or a smaller stride, or give "
                + remedy
            )


def _gap(axis: Axis, index: int, padding: Any) -> str:
    if axis.overhang < 0 and padding != "cover" and axis.stride <= axis.kernel:
        return (
            f"the last {min(-axis.overhang, axis.size)} element(s) of spatial axis {index} lie beyond every "
            'window; pass padding="cover" to both im2col and col2im'
        )
    spaced = f" and dilation {axis.dilation}" * (axis.dilation > 1)
    return (
        f"no window touches some elements of spatial axis {index}, which has kernel {axis.kernel}, stride "
        f"{axis.stride}{spaced}; use a smaller {'stride or dilation' if spaced else 'stride'}"
    )


@functools.lru_cache(SHAPES_KEPT)
def covers(axis: Axis) -> bool:
    if axis.dilation == 1 and axis.stride <= axis.kernel:
        return axis.before >= 0 and axis.overhang >= 0
    axis = shortened(axis)
    return axis.kernel * axis.windows >= axis.size and all_reached(np.ones(axis.kernel, bool), [_cells(axis)])


@functools.lru_cache(16)  # Few, because a key is as large as the kernel.
def _weighs_all(axes: tuple[Axis, ...], counted: bytes) -> bool:
    mask = np.frombuffer(counted, bool).reshape([axis.kernel for axis in axes])
    return all_reached(mask, [_cells(shortened(axis)) for axis in axes])


def shortened(axis: Axis) -> Axis:
    """Without most of its middle, where the same pattern of taps comes round with every stride."""
    kept = 2 * (-(-(axis.extent + abs(axis.before) + abs(axis.overhang)) // axis.stride) + 1)
    return axis._replace(size=axis.size - max(0, axis.windows - kept) * axis.stride)


def _cells(axis: Axis) -> tuple[int, Array]:
    starts = np.arange(axis.windows) * axis.stride - axis.before
    return axis.size, starts[:, None] + np.arange(axis.kernel) * axis.dilation


def all_reached(counted: Array, axes: Sequence[tuple[int, Array]]) -> bool:
    """Whether a tap that is ``counted`` lands on every element.

    Each axis is its size, and the position of every [window, tap].
    """
    for size, positions in axes:
        reached = np.zeros((size, *counted.shape[1:]), bool)
        for window in positions:
            within = (window >= 0) & (window < size)
            reached[window[within]] |= counted[within]
        # Equal neighbours need not be followed twice, which keeps a volume's mask small.
        differs = (reached[1:] != reached[:-1]).any(tuple(range(1, reached.ndim)))
        counted = np.moveaxis(reached[np.flatnonzero(np.append(size > 0, differs))], 0, -1)
    return bool(counted.all())
