"""A call of `map_patches` with its options checked, as far as they can be before the function has run."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from patchfold.composite.tiling import images as inputs
from patchfold.composite.tiling import placing, scaling, weighting
from patchfold.composite.tiling.grid import Grid
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.merging.rules import REDUCTIONS
from patchfold.composite.tiling.structure import Structure, mapped
from patchfold.core import dtypes, parsing
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.view import HOST
from patchfold.core.window import Shape, WindowOptions
from patchfold.operators.columns import coverage
from patchfold.operators.columns.options import pad_bytes

# The default batch: what stays in a CPU's cache, and what hides a GPU's launches.
_HOST_BATCH_BYTES, _DEVICE_BATCH_BYTES = 4 * 2**20, 32 * 2**20


class Options(NamedTuple):
    """As the caller spelled them."""

    kernel: Any
    stride: Any
    halo: Any
    scale: Any
    padding: Any
    pad_mode: Any
    pad_value: Any
    channels_last: Any
    channels: Any
    reduce: Any
    weights: Any
    fill: Any
    batch_size: Any


class Job(NamedTuple):
    fn: Callable[[Any], Any]
    structure: Structure  # of the images
    grids: tuple[Grid, ...]  # for each image, the tiles that are cut
    pad_values: tuple[bytes, ...]
    cores: Grid  # the tiles without their halo
    halo: Shape
    weights: weighting.Weights  # over a core
    batch_size: int
    channels_last: bool  # where a channel axis lies in a result
    # Each is for all results, or in their structure.
    scale: Any
    reduce: Any
    fill: Any


def parse(fn: Any, structure: Structure, images: list[Image], given: Options) -> Job:
    windowings = inputs.windows_of(images, given.kernel, given.pad_mode, given.channels_last, given.channels)
    first = inputs.leader(images)
    window = next(window for window, image in zip(windowings, images, strict=True) if image is first)
    halo, scale = placing.parse_halo(given.halo, window.kernel), scaling.parse(given.scale)
    weights = weighting.parse_weights(given.weights, window.kernel, placing.core_of(window.kernel, halo))
    fill = mapped(coverage.parse_fill, given.fill)
    counted = weights if fill is None else None
    lines = placing.place(window, first.shape, halo, scale, given.stride, given.padding, counted)
    scaling.check(scale, lines)
    if fill is None:
        placing.check_reached(lines, weights)
    widened = tuple(line.widened(rim) for line, rim in zip(lines, halo, strict=True))
    grids = tuple(
        Grid(each, *each.split(image.shape)[:2], widened)
        for each, image in zip(windowings, images, strict=True)
    )
    pad_values = structure.spread(given.pad_value, "pad_value", 0, "x")
    return Job(
        fn,
        structure,
        grids,
        tuple(map(functools.partial(_pad_bytes, window), pad_values, images)),
        Grid(window, *window.split(first.shape)[:2], lines),
        halo,
        weights,
        _batch_size(given.batch_size, grids, images),
        bool(inputs.channels_are_last(first, given.channels_last)),
        scale,
        mapped(lambda name: parsing.parse_choice(name, "reduce", ("auto", *REDUCTIONS)), given.reduce),
        fill,
    )


def _pad_bytes(window: WindowOptions, pad_value: Any, image: Image) -> bytes:
    if window.pad_mode != "constant" and dtypes.parse_number(pad_value, "pad_value") != 0:
        raise GeometryError(
            f"pad_value={pad_value!r} has no use under pad_mode={window.pad_mode!r}; pass "
            'pad_mode="constant" '
            "too"
        )
    try:
        return pad_bytes(window.pad_mode, pad_value, image.dtype)
    except DTypeError as error:
        if image.name == "x":
            raise
        raise DTypeError(
            f"pad_value={pad_value!r} does not fit {image.name}, which is {image.dtype}; give each image its "
            f"own value in the structure of x, such as pad_value=({pad_value!r}, 0)"
        ) from error


def _batch_size(given: Any, grids: tuple[Grid, ...], images: list[Image]) -> int:
    if given is not None:
        return parsing.parse_int(given, "batch_size", given, 1, 2**63)
    pairs = zip(grids, images, strict=True)
    tile_bytes = sum(math.prod(grid.stack_shape(image.dtype.itemsize)) for grid, image in pairs)
    budget = _HOST_BATCH_BYTES if images[0].device == HOST else _DEVICE_BATCH_BYTES
    return max(1, budget // max(1, tile_bytes))
