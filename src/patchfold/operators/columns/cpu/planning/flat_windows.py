"""Decide whether all windows can be vectorised as one flat range, for `UnfoldFlat` and `FoldPhases`."""

from typing import NamedTuple

from patchfold.core.decisions import turn_down
from patchfold.core.view import contiguous_strides
from patchfold.operators.columns.cpu.planning.tuning import ruled_out
from patchfold.operators.columns.problem import Problem
from patchfold.operators.columns.simplify import interleaved

# A stride of fewer elements takes only a shuffle of whole vectors, which the tiled schedules do in passing.
_LEAST_STRIDE = 3


class FlatWindows(NamedTuple):
    problem: Problem  # its last axis is dense in the image, and has taken in the channels if they come last
    channels: int
    windows: tuple[int, ...]  # their strides, which are contiguous

    @staticmethod
    def of(problem: Problem, schedule: str) -> "FlatWindows | None":
        """None, with ``schedule`` turned down, if the windows cannot be one range."""
        problem = _with_stride(problem)
        if not (problem.spans and problem.spans[-1].axis.stride > 1):
            turn_down(schedule, "the windows have no stride along a row")
            return None
        # These schedules know the channels when they look up a weight or a mirrored element.
        joined = interleaved(problem._replace(weights=None, pad_mode="constant"))
        row = joined.spans[-1]._replace(weight=problem.spans[-1].weight)
        spans, axis = (*joined.spans[:-1], row), row.axis
        windows = contiguous_strides([span.axis.windows for span in spans], problem.cols.dtype.itemsize)
        dense = all(x.window == step or x.axis.windows == 1 for x, step in zip(spans, windows, strict=True))
        objections = {
            'the windows of a tap are not contiguous, as they are in "columns"': not dense,
            "the image's rows are not contiguous": row.image != problem.image.dtype.itemsize,
            "the kernel is dilated along a row": axis.dilation > 1,
            f"the stride along a row is less than {_LEAST_STRIDE}": axis.stride < _LEAST_STRIDE,
            "the kernel is one tap wide": axis.kernel == 1,
        }
        channels = axis.size // problem.spans[-1].axis.size
        flat = FlatWindows(problem._replace(planes=joined.planes, spans=spans), channels, windows)
        return None if ruled_out(schedule, objections) else flat


def _with_stride(problem: Problem) -> Problem:
    """A row with one window ends with it, and so may have any stride."""
    if len(problem.spans) < 2 or problem.spans[-1].axis.windows > 1:
        return problem
    *outer, row = problem.spans
    axis = row.axis._replace(stride=row.axis.extent)
    return problem._replace(spans=(*outer, row._replace(axis=axis)))
