"""Images that carry labels: xarray's `DataArray` and MONAI's `MetaTensor`."""

import copy
import itertools
import sys
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from patchfold.composite.tiling.grid import Box, slices
from patchfold.core.errors import GeometryError
from patchfold.core.window import WindowOptions


def _is_data_array(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("xarray"), "DataArray", ()))


def _is_meta_tensor(array: Any) -> bool:
    return isinstance(array, getattr(sys.modules.get("monai.data"), "MetaTensor", ()))


def without(array: Any) -> Any:
    """The values alone. Those that xarray may not have read from a file stay unread."""
    if _is_data_array(array):
        return array.variable if array.chunks is None and array.encoding else array.data
    return array.as_tensor() if _is_meta_tensor(array) else array


def check_order(named: Sequence[tuple[str, Any]]) -> None:
    """Axes are matched by position, so names that say otherwise are a mistake."""
    labelled = [(name, array.dims) for name, array in named if _is_data_array(array)]
    for (first, mine), (name, theirs) in itertools.combinations(labelled, 2):
        if [dim for dim in mine if dim in theirs] != [dim for dim in theirs if dim in mine]:
            raise GeometryError(
                f"{name} has dimensions {theirs} but {first} has {mine}; transpose it to that order"
            )


def restored(
    array: Any,
    image: Any,
    window: WindowOptions,
    batch: Box,
    spatial: Box,
    scale: Sequence[Fraction],
    channels_last: bool,
) -> Any:
    """A result for this part of ``image``, with its labels. A grid of tiles has no ``scale``."""
    if _is_meta_tensor(image):
        return _meta_tensor(array, image, spatial, scale) if scale else array
    if not _is_data_array(image):
        return array
    outer, channel, inner = window.split(image.dims)
    extra = array.ndim - len(outer) - len(inner)
    if scale:
        own = [channel if window.channels else _unused("channel", image.dims)] * extra
    else:
        own = [_unused(f"result_{at}", image.dims) for at in range(extra)]
    dims = (*outer, *inner, *own) if channels_last or not scale else (*outer, *own, *inner)
    kept = {*outer, *(dim for dim, ratio in zip(inner, scale, strict=False) if ratio == 1)}
    kept |= {dim for dim in own if image.sizes.get(dim) == array.shape[dims.index(dim)]}
    part = image.isel(dict(zip((*outer, *inner), slices(batch + spatial), strict=True)))
    coords = part.drop_vars([name for name, each in part.coords.items() if not kept >= set(each.dims)]).coords
    labelled = sys.modules["xarray"].DataArray(array, coords, dims, attrs=image.attrs)
    labelled.name = image.name  # Given as None, it would be that of a Dask graph.
    return labelled


def _unused(name: str, dims: Sequence[Any]) -> str:
    return _unused(f"{name}_", dims) if name in dims else name


def _meta_tensor(tensor: Any, image: Any, spatial: Box, scale: Sequence[Fraction]) -> Any:
    """Its affine follows the region and the scale, so that each voxel keeps its place in the world."""
    result = type(image)(tensor)
    result.__dict__.update(copy.deepcopy(image.__dict__))
    if any(part.start for part in spatial) or set(scale) != {1}:
        affine = result.affine
        change = np.eye(affine.shape[-1])
        for axis, part, ratio in zip(range(len(change) - 1), spatial, scale, strict=False):
            change[axis, axis], change[axis, -1] = 1 / ratio, part.start + (1 / ratio - 1) / 2
        result.affine = affine @ affine.new_tensor(change)
    return result
