"""How many elements of an operand a GPU thread can load or store at once."""

import math
from typing import NamedTuple

from patchfold.operators.weighted.kernels.choices import Choices
from patchfold.operators.weighted.problem import Problem
from patchfold.operators.weighted.walks import Tile

_VECTOR_BYTES = 16


class Vector(NamedTuple):
    size: int = 1
    of_channels: bool = False
    windows: int = 1  # or elements, that it spans along the last axis


def widest(problem: Problem, choices: Choices, role: str) -> Vector:
    """The widest access that is aligned wherever a thread makes it."""
    operand, span, tile = problem.operands[role], problem.spans[-1], choices.tiles[-1]
    itemsize, spatial, phase = operand.dtype.itemsize, operand.spatial[-1], operand.phase[-1]
    if operand.dtype.kind == "c" or (choices.by_records and role in problem.written):
        return Vector()
    planes = [*operand.batch, operand.group, *operand.spatial[:-1], *operand.phase[:-1]]

    def fitting(count: int, *strides: int) -> int:
        return math.gcd(_VECTOR_BYTES, count * itemsize, operand.misalignment, *planes, *strides) // itemsize

    if role in ("image", "outputs") and operand.inner == itemsize:
        return Vector(fitting(math.gcd(problem.channels, choices.channels), spatial, phase), of_channels=True)
    windows = _whole_windows(problem, tile, role)
    if role == "image" or span.upsample == 1 or phase != itemsize:
        size = fitting(windows, operand.inner, phase) if spatial == itemsize else 1
        return Vector(size, windows=size)
    if tile.phases < span.upsample or spatial != phase * span.upsample or span.upsample & (span.upsample - 1):
        return Vector(fitting(tile.phases, operand.inner, spatial))
    size = fitting(
        windows * span.upsample, operand.inner
    )  # With all their phases, windows follow each other.
    return Vector(size, windows=-(-size // span.upsample))


def of_leading(problem: Problem, choices: Choices) -> Vector:
    return widest(problem, choices, problem.windowed if problem.windowed in problem.operands else "logits")


def _whole_windows(problem: Problem, tile: Tile, role: str) -> int:
    """Along the last axis, a thread needs all or none of each so many windows or elements."""
    span, transposed = problem.spans[-1], problem.kind == "transpose"
    is_source = (role == "image") != transposed
    if tile.spacing > 1 or problem.extents[-1] % tile.size:
        return 1
    if span.clamped and (is_source or role not in ("image", "outputs")):  # Their lags differ.
        return 1
    if not is_source:
        return tile.size
    if (span.padded and problem.repeats) or (transposed and span.stride > 1):
        return 1
    # Each run must start at the same place in a vector, and the axis must end with one.
    between_runs = tile.taps * span.dilation if tile.taps < span.kernel else 0
    return math.gcd(tile.size * span.stride, between_runs, span.windows if transposed else span.size)
