"""Plain NumPy: the definition of the right result. Every other backend must give these bits."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.geometry import Axis
from patchfold.core.padding import source_of
from patchfold.core.protocols import Arguments, Launch
from patchfold.core.view import array_at
from patchfold.devices import float_mode
from patchfold.operators.columns.arithmetic import Arithmetic
from patchfold.operators.columns.problem import Problem

# Other than a sum: what combines two terms, and what it starts from.
REDUCTIONS: dict[str, tuple[Any, float]] = {"max": (np.maximum, -math.inf), "min": (np.minimum, math.inf)}


def prepare(problem: Problem, backend: str) -> Launch:
    return _Launch(problem)


class _Launch(Launch):
    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        problem = self.problem
        arrays = {
            name: array_at(
                addresses[problem.position(name)] + each.offset, *problem.dimensions(name), each.dtype, None
            )
            for name, each in problem.operands().items()
        }
        if problem.arithmetic is None:
            _im2col(problem, **arrays)
        else:
            with np.errstate(all="ignore"):
                _col2im(problem, problem.arithmetic, **arrays)

    def explain(self) -> str:
        return "schedule: NumPy indexing, tap by tap; nothing is generated"


def _positions(axis: Axis) -> Array:
    """The image position of every [tap, window]; those outside the image are on the padding."""
    taps, windows = np.ogrid[: axis.kernel, : axis.windows]
    positions: Array = windows * axis.stride + taps * axis.dilation - axis.before
    return positions


def _taps(problem: Problem, tables: list[Array]) -> Iterator[tuple[tuple[int, ...], tuple[Any, ...], Any]]:
    """Each tap, its index in the columns, and an index of where ``tables`` put its windows."""
    for tap in np.ndindex(*(span.axis.kernel for span in problem.spans)):
        places = np.ix_(*(table[k] for table, k in zip(tables, tap, strict=True)))
        yield tap, (..., *tap, *(slice(None),) * len(tap)), (..., *places)


def _im2col(problem: Problem, image: Array, cols: Array) -> None:
    pad_value = np.frombuffer(problem.pad_value, dtypes.native(cols.dtype))
    # Index -1 is a spare element on every spatial axis, which holds the pad value.
    spatial = tuple(span.axis.size + 1 for span in problem.spans)
    padded = np.empty(image.shape[: len(problem.planes)] + spatial, pad_value.dtype)
    padded[...] = pad_value
    padded[tuple(map(slice, image.shape))] = image
    sources = [source_of(_positions(span.axis), span.axis.size, problem.pad_mode) for span in problem.spans]
    for _, entries, places in _taps(problem, sources):
        cols[entries] = padded[places]


@float_mode.standard
def _col2im(
    problem: Problem,
    arithmetic: Arithmetic,
    image: Array,
    cols: Array,
    weights: Array | None = None,
    bias: Array | None = None,
) -> None:
    total, divisor = _fold(problem, arithmetic, cols, weights, number_type(arithmetic))
    per_plane = None if bias is None else bias.reshape(bias.shape + (1,) * len(problem.spans))
    finish(arithmetic, image, total, divisor, per_plane)


def number_type(arithmetic: Arithmetic) -> DType:
    """Python's ints never overflow."""
    return np.dtype(object) if dtypes.is_integer(arithmetic.accumulator) else arithmetic.accumulator


def finish(arithmetic: Arithmetic, image: Array, total: Array, divisor: Array, bias: Array | None) -> None:
    """The divisor and the bias broadcast against the image."""
    exact, number = dtypes.is_integer(arithmetic.accumulator), number_type(arithmetic)
    touched = divisor != 0
    remainder: Any = 0
    if arithmetic.divides:
        divisor = np.where(touched, divisor, 1).astype(number)
        total, remainder = (total // divisor, total % divisor) if exact else (total / divisor, 0)
    if arithmetic.reduce != "sum":
        total = np.where(touched, total, 0).astype(number)
    if arithmetic.fill:
        fill = converted(np.frombuffer(arithmetic.fill, dtypes.native(image.dtype)), number)
        total = np.where(touched, total, fill)
    if bias is not None:
        total = total + converted(bias, number)
    if arithmetic.accumulate:
        total = total + converted(image, number)
    if exact and arithmetic.divides:
        total = total + (2 * remainder + total % 2 > divisor)  # to nearest, ties to even
    image[...] = _stored(total, image.dtype, arithmetic.saturate)


def _fold(
    problem: Problem, arithmetic: Arithmetic, cols: Array, weights: Array | None, number: DType
) -> tuple[Array, Array]:
    """Each element's combined contributions, and its divisor; for a sum, its number of entries."""
    axes = [span.axis for span in problem.spans]
    # Only the cells of the padded image that some tap touches are kept, in order.
    cells = [np.unique(_positions(axis)) for axis in axes]
    tables = [np.searchsorted(kept, _positions(axis)) for kept, axis in zip(cells, axes, strict=True)]
    planes, grid = cols.shape[: len(problem.planes)], tuple(map(len, cells))
    combine, start = REDUCTIONS.get(arithmetic.reduce, (np.add, 0))
    total, divisor = np.full(planes + grid, start, number), np.zeros(grid, number)
    # On any one cell, ascending windows are descending taps.
    for tap, entries, places in reversed(list(_taps(problem, tables))):
        values = converted(cols[entries], number)
        weight = 1 if weights is None else converted(weights[(*tap, ...)], number)
        if weight != 0:  # Otherwise the entry takes no part, even if it is NaN.
            total[places] = combine(total[places], values * weight)
            divisor[places] += {"sum": 1, "wola": weight * weight}.get(arithmetic.reduce, weight)
    sources = [source_of(kept, axis.size, problem.pad_mode) for kept, axis in zip(cells, axes, strict=True)]

    def onto_image(values: Array) -> Array:
        # Index -1 is a spare element on every axis. `add.at` adds the cells one by one, in row-major order.
        folded = np.zeros(values.shape[: -len(axes)] + tuple(axis.size + 1 for axis in axes), number)
        places: Any = (..., *np.ix_(*sources))
        np.add.at(folded, places, values)
        return folded[(slice(None),) * (folded.ndim - len(axes)) + (slice(-1),) * len(axes)]

    return onto_image(total), onto_image(divisor)


def converted(values: Array, number: DType) -> Array:
    if number.kind == "O" and values.dtype.kind != "u":
        values = values.astype(np.int64)
    return values.astype(number)


def _stored(total: Array, dtype: DType, saturate: bool) -> Array:
    if not dtypes.is_integer(dtype):
        if saturate:
            total = total.clip(-dtypes.largest_float(dtype), dtypes.largest_float(dtype))
        return dtypes.round_once(total, dtype)
    if total.dtype.kind == "f":
        whole = np.rint(np.nan_to_num(total.astype(np.float64)))
        total, saturate = np.asarray(np.frompyfunc(int, 1, 1)(whole)), True
    if saturate:
        total = total.clip(*dtypes.integer_range(dtype))
    wrapped: Array = (total % 2**64).astype(np.uint64)
    return wrapped.astype(dtype)
