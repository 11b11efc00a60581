"""Listed windows in plain NumPy: the definition of the right result. Every backend must give these bits."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import Array
from patchfold.core.padding import nearer, source_of
from patchfold.core.protocols import Arguments, Launch
from patchfold.core.view import array_at
from patchfold.devices import float_mode
from patchfold.operators.columns import reference
from patchfold.operators.columns.chosen.problem import Dimension, Problem


class Reference(Launch):
    def __init__(self, problem: Problem, positions: Any) -> None:
        self.problem, self.positions = problem, positions

    @float_mode.standard
    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        problem = self.problem

        def array(name: str, *dimensions: Any, offset: int | None = None) -> Any:
            if getattr(problem.types, name) is None:
                return None
            first = addresses[self.positions[name]] + (
                getattr(problem.offsets, name) if offset is None else offset
            )
            strides = [getattr(each.strides, name) for each in dimensions]
            return array_at(
                first, [each.size for each in dimensions], strides, getattr(problem.types, name), None
            )

        taps = [Dimension(span.kernel, span.strides) for span in problem.spans]
        windows = (
            [each.windows for each in problem.grid]
            if problem.grid and problem.windows.size
            else [problem.windows]
        )
        row = Dimension(
            len(problem.listed) + len(taps), problem.windows.strides._replace(at=problem.coordinate)
        )
        image = array("image", *problem.batch, problem.channels, *problem.listed, *problem.spans)
        cols = array("cols", *problem.batch, problem.channels, *windows, *taps)
        at, window_weights = (
            array("at", *problem.batch, problem.windows, row),
            array("window_weights", *problem.batch, problem.windows),
        )
        for each in np.ndindex(*(dimension.size for dimension in problem.batch)):
            places = _places(problem, _grid(problem) if at is None else at[each])
            if problem.arithmetic is None:
                cols[each] = _unfolded(problem, image[each], places)
                continue
            weights = array("weights", *taps), None if window_weights is None else window_weights[each]
            with np.errstate(all="ignore"):
                _fold(problem, image[each], cols[each], places, weights, array("bias", problem.channels))
        if problem.arithmetic is None and problem.ones is not None:
            array("cols", *problem.batch, problem.windows, offset=problem.ones)[...] = 1

    def explain(self) -> str:
        return "schedule: NumPy indexing; nothing is generated"


def _grid(problem: Problem) -> Array:
    starts = [np.arange(each.windows.size) * each.stride - each.before for each in problem.grid]
    at: Array = np.stack(np.meshgrid(*starts, indexing="ij"), -1).reshape(-1, len(starts))
    return at[: problem.windows.size]


def _places(problem: Problem, at: Array) -> Array:
    """For each window and its taps, the flat index of the element in one channel; -1 for none."""
    places, rank = np.zeros((len(at), *[1] * len(problem.spans)), np.int64), len(problem.spans)
    axes = [(each.size, 1, 1, "constant") for each in problem.listed]
    axes += [(span.size, span.kernel, span.dilation, problem.pad_mode) for span in problem.spans]
    for dim, (size, kernel, dilation, mode) in enumerate(axes):
        first = nearer(at[:, dim], size, (kernel - 1) * dilation + 1, mode)
        shape = [kernel if each == dim - len(problem.listed) else 1 for each in range(rank)]
        along = source_of(first[:, None] + np.arange(kernel) * dilation, size, mode).reshape(len(at), *shape)
        places = np.where((places < 0) | (along < 0), -1, places * size + along)
    return places


def _unfolded(problem: Problem, image: Array, places: Array) -> Array:
    padding = np.frombuffer(problem.pad_value, dtypes.native(image.dtype))
    padded = np.concatenate(
        [image.reshape(len(image), -1).astype(padding.dtype), np.tile(padding, (len(image), 1))], 1
    )
    return padded[:, places]


def _fold(
    problem: Problem, image: Array, cols: Array, places: Array, tables: Sequence[Any], bias: Any
) -> None:
    arithmetic = problem.arithmetic
    assert arithmetic is not None
    number, (of_taps, of_windows) = reference.number_type(arithmetic), tables
    weights: Any = np.ones(places.shape, number)
    if of_taps is not None:
        weights = weights * reference.converted(of_taps, number)
    if of_windows is not None:
        weights = weights * reference.converted(of_windows, number).reshape(-1, *[1] * len(problem.spans))
    counts = (places >= 0) & (weights != 0)  # Otherwise the entry takes no part, even if it is NaN.
    entries = reference.converted(cols, number).reshape(len(cols), *places.shape)[:, counts] * weights[counts]
    combine, start = reference.REDUCTIONS.get(arithmetic.reduce, (np.add, 0))
    size = math.prod(image.shape[1:])
    total, divisor = np.full((len(image), size), start, number), np.zeros(size, number)
    combine.at(total, (slice(None), places[counts]), entries)  # one by one, in order
    shares = {"sum": 1, "wola": weights[counts] ** 2}.get(arithmetic.reduce, weights[counts])
    np.add.at(divisor, places[counts], shares)
    per_channel = None if bias is None else bias.reshape(-1, *[1] * (image.ndim - 1))
    reference.finish(
        arithmetic, image, total.reshape(image.shape), divisor.reshape(image.shape[1:]), per_channel
    )
