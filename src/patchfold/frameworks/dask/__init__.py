"""Dask: the public functions as lazy graphs over the chunks."""

import math
from typing import Any

from patchfold import calls
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.job import Job
from patchfold.core.dtypes import Array
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import resolve
from patchfold.frameworks import requests
from patchfold.frameworks.dask import folding, tiles, unfolding
from patchfold.operators.columns.coverage import check_reached
from patchfold.operators.columns.mismatch import fold_geometry


def im2col(x: Any, kernel: Any, spelled: tuple[Any, ...], pad_value: Any, out: Any, backend: Any) -> Any:
    check(x, "x", out)
    geometry = resolve(x.shape, kernel, *spelled)
    return unfolding.unfold(geometry, requests.unfolding(geometry.window, x.dtype, pad_value, backend), x)


def col2im(cols: Any, shape: Any, kernel: Any, spelled: tuple[Any, ...], *how: Any) -> Any:
    _, weights, bias, _, _, out, *_ = how
    check(cols, "cols", out)
    geometry = fold_geometry(cols.shape, shape, kernel, spelled)
    request = requests.folding(geometry.window, geometry.shape, cols.dtype, None, how)
    tables = None if request.taper else _on_host(weights, "weights"), _on_host(bias, "bias")
    requests.check_tables(request, *(None if each is None else (each.shape, each.dtype) for each in tables))
    if request.fill is None:
        check_reached(geometry, request.reduce, tables[0])
    return folding.fold(geometry, request, cols, *tables)


def map_patches(job: Job, images: list[Image], out: Any, progress: bool) -> Any:
    check(images[0], "x", out)
    if progress:
        raise GeometryError(
            "progress=True has nothing to show for a Dask array, whose result is lazy; compute that under "
            "tqdm.dask.TqdmCallback or dask.distributed.progress"
        )
    return tiles.map_patches(job, images)


def check(array: Any, name: str, out: Any) -> None:
    if out is not None:
        raise GeometryError("the result for a Dask array is lazy, so there is no out; use dask.array.store")
    if any(map(math.isnan, array.shape)):
        raise GeometryError(f"{name} has chunks of unknown size; call {name}.compute_chunk_sizes() first")


def _on_host(values: Any, name: str) -> Array | None:
    """A copy, since the graph may run after the caller has changed the original."""
    return None if values is None else calls.host_copy(values, name)
