"""A call of `map_patches` with its options checked, as far as they can be before the function has run."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from patchfold.composite.tiling import detour, labels, masks, placing, regions, scaling, weighting
from patchfold.composite.tiling import images as inputs
from patchfold.composite.tiling.grid import Grid, Line, slices
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.merging.rules import REDUCTIONS
from patchfold.composite.tiling.structure import Structure, mapped
from patchfold.core import dtypes, forking, parsing
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.view import HOST, ArrayType
from patchfold.core.window import Shape, WindowOptions
from patchfold.operators.columns import coverage
from patchfold.operators.columns.options import pad_bytes
from patchfold.runtime.arguments import argument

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
    where: Any
    coords: Any
    finish: Any
    region: Any
    device: Any
    meta: Any
    batch_size: Any


class Job(NamedTuple):
    fn: Callable[..., Any]
    structure: Structure  # of the images
    grids: tuple[Grid, ...]  # for each image, the tiles that are cut
    pad_values: tuple[bytes, ...]
    cores: Grid  # the tiles without their halo
    halo: Shape
    weights: weighting.Weights  # over a core
    batch_size: int
    channels_last: bool  # where a channel axis lies in a result
    region: regions.Region
    where: masks.Where
    coords: bool
    device: Any  # PyTorch's, on which the function runs; None for the images' own
    # Each is for all results, or in their structure.
    scale: Any
    reduce: Any
    fill: Any
    finish: Any
    meta: tuple[Structure, list[ArrayType]] | None

    @property
    def total(self) -> int:
        """How many tiles are cut."""
        box = self.region.batch + self.region.tiles
        if isinstance(self.where, np.ndarray):
            return int(self.where[slices(box)].sum())
        return math.prod(map(len, box))


def parse(fn: Any, structure: Structure, images: list[Image], given: Options) -> Job:
    windowings = inputs.windows_of(images, given.kernel, given.pad_mode, given.channels_last, given.channels)
    labels.check_order([*((image.name, image.labelled) for image in images), ("where", given.where)])
    first = inputs.leader(images)
    window = next(window for window, image in zip(windowings, images, strict=True) if image is first)
    halo, scale = placing.parse_halo(given.halo, window.kernel), scaling.parse(given.scale)
    weights = weighting.parse_weights(given.weights, window.kernel, placing.core_of(window.kernel, halo))
    fill = mapped(coverage.parse_fill, given.fill)
    reduce = mapped(_parse_reduce, given.reduce)
    lines = _lines(window, first.shape, halo, scale, weights if fill is None else None, reduce, given)
    cores = Grid(window, *window.split(first.shape)[:2], lines)
    region = regions.parse(given.region, cores, _merges(reduce))
    widened = tuple(line.widened(rim) for line, rim in zip(lines, halo, strict=True))
    grids = tuple(
        Grid(each, *each.split(image.shape)[:2], widened)
        for each, image in zip(windowings, images, strict=True)
    )
    pad_values = structure.spread(given.pad_value, "pad_value", 0, "x")
    device = _parse_device(given.device)
    return Job(
        fn=fn,
        structure=structure,
        grids=grids,
        pad_values=tuple(map(functools.partial(_pad_bytes, window), pad_values, images)),
        cores=cores,
        halo=halo,
        weights=weights,
        batch_size=_batch_size(given.batch_size, grids, images, device),
        channels_last=bool(inputs.channels_are_last(first, given.channels_last)),
        region=region,
        coords=parsing.parse_flag(given.coords, "coords"),
        device=device,
        scale=scale,
        reduce=reduce,
        fill=fill,
        finish=mapped(_parse_finish, given.finish),
        meta=_parse_meta(given.meta),
        where=masks.parse(given.where, cores, region.tiles, fill),  # last, since it reads the mask
    )


def _lines(
    window: WindowOptions,
    shape: Shape,
    halo: Shape,
    scale: Any,
    counted: weighting.Weights,
    reduce: Any,
    given: Options,
) -> tuple[Line, ...]:
    stride = given.stride
    if stride is None:
        overlap = _merges(reduce) and not any(halo)
        stride = placing.default_stride(placing.core_of(window.kernel, halo), scale, overlap)
    lines = placing.place(window, shape, halo, scale, stride, given.padding, counted)
    scaling.check(scale, lines)
    if given.fill is None and given.where is None and "grid" not in Structure.of(reduce).leaves(reduce):
        placing.check_reached(lines, counted)
    return lines


def _merges(reduce: Any) -> bool:
    """Whether any result may be merged. A dict can leave some to the default."""
    return isinstance(reduce, dict) or set(Structure.of(reduce).leaves(reduce)) != {"grid"}


def _parse_reduce(name: Any) -> str:
    return parsing.parse_choice(name, "reduce", ("auto", *REDUCTIONS, "grid"))


def _parse_device(device: Any) -> Any:
    return None if device is None else forking.load("patchfold.composite.tiling.transfers").parse(device)


def _parse_finish(finish: Any) -> Any:
    if finish is not None and not callable(finish):
        raise DTypeError(f"finish is a {type(finish).__name__}; pass a function of a piece of the result")
    return finish


def _parse_meta(meta: Any) -> tuple[Structure, list[ArrayType]] | None:
    if meta is None:
        return None
    structure, types = Structure.of(meta), []
    for leaf, name in zip(structure.leaves(meta), structure.names("meta"), strict=True):
        if isinstance(leaf, type) or not (hasattr(leaf, "dtype") and len(getattr(leaf, "shape", ()))):
            raise DTypeError(
                f"{name} must be an array like the stacks that fn returns, such as numpy.empty((0, channels, "
                "*tile), dtype)"
            )
        view = argument(detour.reachable(leaf.detach() if detour.needs_gradient(leaf) else leaf), name).view
        dtypes.check_arithmetic(view.dtype, name)
        types.append(ArrayType(view.shape, dtypes.native(view.dtype)))
    return structure, types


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


def _batch_size(given: Any, grids: tuple[Grid, ...], images: list[Image], device: Any) -> int:
    if given is not None:
        return parsing.parse_int(given, "batch_size", given, 1, 2**63)
    pairs = zip(grids, images, strict=True)
    tile_bytes = sum(math.prod(grid.stack_shape(image.dtype.itemsize)) for grid, image in pairs)
    on_host = images[0].device == HOST if device is None else device.type == "cpu"
    budget = _HOST_BATCH_BYTES if on_host else _DEVICE_BATCH_BYTES
    return max(1, budget // max(1, tile_bytes))
