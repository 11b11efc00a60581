"""Recognising "columns" with a wide stride, whose windows are best taken as one flat range."""

from typing import NamedTuple

from patchfold.core.view import contiguous_strides
from patchfold.operators.columns.problem import Problem
from patchfold.operators.columns.simplify import interleaved

# A stride of fewer elements takes only a shuffle of whole vectors, which the tiled schedules do in passing.
_LEAST_STRIDE = 3


class Flat(NamedTuple):
    problem: Problem  # its last axis is dense in the image, and has taken in the channels if they come last
    channels: int
    windows: tuple[int, ...]  # their strides, which are contiguous

    @staticmethod
    def of(problem: Problem) -> "Flat | None":
        problem = _with_stride(problem)
        if not (problem.spans and problem.spans[-1].axis.stride > 1):
            return None
        # These schedules know the channels when they look up a weight or a mirrored element.
        joined = interleaved(problem._replace(weights=None, pad_mode="constant"))
        row = joined.spans[-1]._replace(weight=problem.spans[-1].weight)
        spans, axis = (*joined.spans[:-1], row), row.axis
        windows = contiguous_strides([span.axis.windows for span in spans], problem.cols.dtype.itemsize)
        suits = (
            all(
                span.window == step or span.axis.windows == 1
                for span, step in zip(spans, windows, strict=True)
            )
            and row.image == problem.image.dtype.itemsize
            and axis.dilation == 1
            and axis.stride >= _LEAST_STRIDE
            and axis.kernel > 1
        )
        channels = axis.size // problem.spans[-1].axis.size
        return Flat(problem._replace(planes=joined.planes, spans=spans), channels, windows) if suits else None


def _with_stride(problem: Problem) -> Problem:
    """A row with one window ends with it, and so may have any stride."""
    if len(problem.spans) < 2 or problem.spans[-1].axis.windows > 1:
        return problem
    *outer, row = problem.spans
    axis = row.axis._replace(stride=row.axis.extent)
    return problem._replace(spans=(*outer, row._replace(axis=axis)))
