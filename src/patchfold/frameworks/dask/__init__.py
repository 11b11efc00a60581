"""Dask: the public functions as lazy graphs over the chunks."""

from collections.abc import Callable
from typing import Any

from patchfold.arrays import check_sized
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.job import Job
from patchfold.composite.tiling.results import Results
from patchfold.core.errors import BackendError, GeometryError
from patchfold.core.operator import Arrays, Operator
from patchfold.core.view import ArrayType
from patchfold.frameworks.dask import folding, reductions, sampling, tiles, unfolding
from patchfold.runtime.arguments import host_copy

# How the chunks of a result follow from those of the inputs is particular to each operator.
_GRAPHS: dict[str, Callable[..., Any]] = {
    "im2col": unfolding.unfold,
    "col2im": folding.fold,
    "im2col_at": sampling.unfold,
    "reduce_windows": reductions.reduce,
}


def call(operator: Operator[Any], options: Any, arrays: Arrays) -> Any:
    """As `runtime.calls.call`. Tables are copied, since they may change before the graph runs."""
    if operator.name not in _GRAPHS:
        name = operator.name.replace("_at", " with at or window_weights")
        raise BackendError(f"{name} does not take Dask arrays; compute them, or use dask.array.map_overlap")
    named, outs = dict(zip(operator.inputs, arrays, strict=False)), arrays[len(operator.inputs) :]
    _refuse(*outs)
    for name, array in named.items():
        check_sized(array, name)
        named[name] = host_copy(array, name) if name in operator.tables and array is not None else array
    inputs = list(named.values())
    options = operator.check(
        options, [None if each is None else ArrayType(each.shape, each.dtype) for each in inputs], outs
    )
    operator.check_values(options, inputs, named.get)
    return _GRAPHS[operator.name](options, *inputs)


def map_patches(job: Job, images: list[Image], out: Any, progress: bool) -> tuple[Results, list[Any]]:
    _refuse(out)
    if progress:
        raise GeometryError(
            "progress=True has nothing to show for a Dask array, whose result is lazy; compute that under "
            "tqdm.dask.TqdmCallback or dask.distributed.progress"
        )
    return tiles.map_patches(job, images)


def _refuse(*outs: Any) -> None:
    if any(out is not None for out in outs):
        raise GeometryError("the result for a Dask array is lazy, so there is no out; use dask.array.store")
