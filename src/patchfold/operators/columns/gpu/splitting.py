"""Running a problem of host arrays in pieces, each of which fits the device's buffers."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from patchfold.core.errors import BackendError, format_bytes
from patchfold.core.geometry import Axis
from patchfold.core.protocols import Arguments, InOrder, Launch
from patchfold.core.view import contiguous_strides
from patchfold.devices.gpu.launch import Runtime
from patchfold.operators.columns import reference
from patchfold.operators.columns.gpu import binding
from patchfold.operators.columns.lowering import without_skipped
from patchfold.operators.columns.problem import Operand, Problem, Span


def prepare(runtime: Runtime, problem: Problem) -> Launch:
    most = runtime.most_bytes
    if _fits(problem, most):
        return binding.launch(runtime, problem)
    if problem.pad_mode != "constant" and not _fits(_one_plane(problem), most):
        return _ThroughPadding(runtime, problem, most)
    return _Pieces([binding.launch(runtime, piece) for piece in _pieces(problem, most)])


class _Pieces(InOrder):
    def explain(self) -> str:
        return f"in {len(self.launches)} pieces, of which the first is:\n{self.launches[0].explain()}"


def _fits(problem: Problem, most: int) -> bool:
    return all(binding.transfer_of(problem, name).size <= most for name in problem.operands())


def _one_plane(problem: Problem) -> Problem:
    return problem._replace(planes=tuple(plane._replace(size=1) for plane in problem.planes))


def _halves(count: int) -> tuple[range, range]:
    return range(count // 2), range(count // 2, count)


def _pieces(problem: Problem, most: int) -> Iterator[Problem]:
    if _fits(problem, most):
        yield problem
        return
    halves = _halved_planes(problem) or (_halved_fold if problem.folds else _halved_unfold)(problem)
    if not halves:
        raise BackendError(
            f"what one element of the result needs does not fit a buffer of {format_bytes(most)}; "
            "use a smaller kernel, or backend='cpu'"
        )
    for half in halves:
        yield from _pieces(half, most)


def _halved_planes(problem: Problem) -> list[Problem]:
    dim = next((dim for dim, plane in enumerate(problem.planes) if plane.size > 1), None)
    return (
        [] if dim is None else [problem.some_planes(dim, half) for half in _halves(problem.planes[dim].size)]
    )


def _halved_unfold(problem: Problem) -> list[Problem]:
    """Halve the longest reach of windows or taps, and keep the elements that each half reads."""
    reaches = [
        ((count - 1) * step, dim, is_tap)
        for dim, (axis, *_) in enumerate(problem.spans)
        for is_tap, count, step in ((False, axis.windows, axis.stride), (True, axis.kernel, axis.dilation))
    ]
    longest, dim, is_tap = max(reaches)
    axis, halves = problem.spans[dim].axis, []
    for half in _halves(axis.kernel if is_tap else axis.windows) if longest else ():
        windows, taps = (range(axis.windows), half) if is_tap else (half, range(axis.kernel))
        end = windows[-1] * axis.stride + taps[-1] * axis.dilation + 1 - axis.before
        halves.append(without_skipped(problem.part(dim, range(min(max(end, 0), axis.size)), windows, taps)))
    return halves


def _halved_fold(problem: Problem) -> list[Problem]:
    """Halve the longest axis of the image, and keep the windows and taps that land on each half."""
    size, dim = max((span.axis.size, dim) for dim, span in enumerate(problem.spans))
    axis, halves = problem.spans[dim].axis, []
    for elements in _halves(size) if size > 1 else ():
        windows = axis.windows_on(elements)
        # Seen from the taps, an axis is the same with the two roles exchanged.
        part = axis.part(elements, windows)
        exchanged = part._replace(kernel=len(windows), stride=axis.dilation, dilation=axis.stride)
        taps = exchanged.windows_on(range(len(elements)))
        # Each number of taps is a kernel to compile, so they are only cut when that gains much.
        halves.append(
            problem.part(
                dim, elements, windows, taps if 4 * len(taps) <= 3 * axis.kernel else range(axis.kernel)
            )
        )
    return halves


class _ThroughPadding(Launch):
    """A plane whose padding repeats it cannot be cut, so its padded image is made, on the host, in between.

    im2col fills it by indexing. col2im sums onto it in pieces, and then folds its padding back.
    """

    def __init__(self, runtime: Runtime, problem: Problem, most: int) -> None:
        self.problem, arithmetic = problem, problem.arithmetic
        cells = [max(span.axis.reach, span.axis.before + span.axis.size) for span in problem.spans]
        self.shape = (*(plane.size for plane in problem.planes), *cells)
        padded = Operand(problem.image.dtype if arithmetic is None else arithmetic.accumulator)
        self.dtype, strides = padded.dtype, contiguous_strides(self.shape, padded.dtype.itemsize)
        inner = _with_axes(
            problem,
            [
                span.axis._replace(size=count, before=0, after=span.axis.reach - count)
                for span, count in zip(problem.spans, cells, strict=True)
            ],
        )
        inner = inner.moved("image", padded, strides)._replace(pad_mode="constant", bias=None)
        # One tap on each cell, between the image and the padded image.
        outer = _with_axes(
            problem,
            [
                Axis(span.axis.size, 1, 1, 1, span.axis.before, count - span.axis.before - span.axis.size)
                for span, count in zip(problem.spans, cells, strict=True)
            ],
        )
        planes = len(problem.planes)
        outer = outer.moved(
            "cols", padded, (*strides[:planes], *[0] * len(cells), *strides[planes:])
        )._replace(weights=None)
        if arithmetic is None:
            self.outer = reference.prepare(outer, "reference")
        elif arithmetic.fill:  # The padded image would not tell which of its cells were touched.
            raise BackendError(
                f"a sum with fill under pad_mode={problem.pad_mode!r} needs a plane's columns in one buffer "
                f"of {format_bytes(most)}; use backend='cpu'"
            )
        elif _fits(_one_plane(outer), most):
            inner = inner._replace(arithmetic=arithmetic._replace(saturate=False, accumulate=False))
            self.outer = prepare(runtime, outer)
        else:
            raise BackendError(
                f"a sum under pad_mode={problem.pad_mode!r} needs a whole padded plane, "
                f"{format_bytes(math.prod(cells) * self.dtype.itemsize)}, in a buffer of "
                f"{format_bytes(most)}; use backend='cpu'"
            )
        self.inner = prepare(runtime, inner)

    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        padded = np.empty(self.shape, self.dtype)
        first, second = (self.inner, self.outer) if self.problem.folds else (self.outer, self.inner)
        first([*addresses[:-1], padded.ctypes.data], stream)
        second([padded.ctypes.data, *addresses[1:]], stream)

    def explain(self) -> str:
        return f"through a padded image on the host, {self.inner.explain()}"


def _with_axes(problem: Problem, axes: list[Axis]) -> Problem:
    spans: list[Span] = [span._replace(axis=axis) for span, axis in zip(problem.spans, axes, strict=True)]
    return problem._replace(spans=tuple(spans))
