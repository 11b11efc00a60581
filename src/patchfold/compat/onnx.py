"""ONNX's ``Col2Im`` operator."""

import math
from typing import Any

from patchfold.api.columns import col2im
from patchfold.compat.common import as_array, exactly, ints
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import Axis
from patchfold.core.parsing import MAX_RANK, Ints, Pairs


def onnx_col2im(
    input: Any,
    image_shape: Ints,
    block_shape: Ints,
    *,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Any:
    """Sum blocks into a batch of images, with the inputs and attributes of ONNX's ``Col2Im``.

    Args:
        input: ``(N, C · prod(block_shape), blocks)``.
        image_shape: The result's spatial axes, of which there may be 1 to 6.
        block_shape: A block's size on each of them, before dilation.
        dilations: One per axis; by default 1.
        pads: The padding before each axis, then that after each axis; by default 0.
        strides: One per axis; by default 1.

    Returns:
        ``(N, C, *image_shape)``, of the type of ``input``.
    """
    cols = as_array(input, "input")
    spatial = ints(image_shape, "image_shape", least=0)
    rank = len(spatial)
    if not 1 <= rank <= MAX_RANK:
        raise GeometryError(f"image_shape={spatial} has {rank} axes; it may have 1 to {MAX_RANK}")
    per_axis = f"one for each axis of image_shape={spatial}"
    block = exactly(rank, block_shape, "block_shape", per_axis)
    stride = (1,) * rank if strides is None else exactly(rank, strides, "strides", per_axis)
    dilation = (1,) * rank if dilations is None else exactly(rank, dilations, "dilations", per_axis)
    padding = _pairs(pads, rank)
    axes = zip(spatial, block, stride, dilation, padding, strict=True)
    windows = tuple(_windows(Axis(size, taps, step, gap, *sides)) for size, taps, step, gap, sides in axes)
    shape = (*_batch_and_channels(tuple(cols.shape), block, windows), *spatial)
    return col2im(cols, shape, block, stride=stride, padding=padding, dilation=dilation, dtype=cols.dtype)


def _pairs(pads: Ints | None, rank: int) -> Pairs:
    if pads is None:
        return ((0, 0),) * rank
    sides = exactly(2 * rank, pads, "pads", "every axis's beginning, then every axis's end", least=0)
    return tuple(zip(sides[:rank], sides[rank:], strict=True))


def _windows(axis: Axis) -> int:
    if axis.windows < 1:
        raise GeometryError(
            f"block_shape and dilations make a block span {axis.extent} elements of an axis where "
            f"image_shape and pads give {axis.size + axis.before + axis.after}; use a smaller block or more "
            "padding"
        )
    return axis.windows


def _batch_and_channels(
    given: tuple[int, ...], block: tuple[int, ...], windows: tuple[int, ...]
) -> tuple[int, int]:
    taps, blocks = math.prod(block), math.prod(windows)
    if len(given) != 3 or given[1] % taps or given[2] != blocks:
        raise GeometryError(
            f"input has shape {given}, and must be (N, C·{taps}, {blocks}): block_shape={block} has {taps} "
            f"elements, and {blocks} blocks were expected, as {windows}, from image_shape and the attributes"
        )
    return given[0], given[1] // taps
