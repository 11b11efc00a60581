"""im2col of listed windows from a Dask array: a task for each chunk under a window, and one to join."""

import functools
import itertools
from typing import Any

import dask
import dask.array as da

from patchfold.arrays.numpy import converted
from patchfold.composite import sampling
from patchfold.core.dtypes import Array
from patchfold.core.view import ArrayType
from patchfold.operators.columns.options import UnfoldOptions


def unfold(options: UnfoldOptions, x: Any, at: Array) -> Any:
    plan, blocks = sampling.Sampling(options, ArrayType(x.shape, x.dtype), at), x.to_delayed()
    borders = [[0, *itertools.accumulate(sizes[:-1])] for sizes in x.chunks]
    chunks, tasks = plan.pieces(borders), []
    for index, pieces in chunks.items():
        origin = [starts[each] for starts, each in zip(borders, index, strict=True)]
        tasks.append(dask.delayed(functools.partial(_cut, origin, pieces))(blocks[index]))
    joined = dask.delayed(functools.partial(_joined, plan, list(chunks.values())))(*tasks)
    return da.from_delayed(joined, *plan.result)


def _cut(origin: list[int], pieces: list[sampling.Piece], block: Any) -> list[Array]:
    return sampling.cut(converted(block, "x"), origin, pieces)


def _joined(plan: sampling.Sampling, pieces: list[list[sampling.Piece]], *values: list[Array]) -> Array:
    return plan.assembled(zip(pieces, values, strict=True))
