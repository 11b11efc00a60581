"""A call on a list of windows as kernels see it: real numbers, counts and strides, with no layout left.

Strides are in bytes, and are 0 for an operand that lacks the dimension.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.geometry import place
from patchfold.core.view import ArraySignature
from patchfold.core.window import WindowOptions
from patchfold.operators.columns import lowering
from patchfold.operators.columns.arithmetic import Arithmetic

# By the names of `Strides`.
Signatures = Mapping[str, ArraySignature]


class Strides(NamedTuple):
    image: Any = 0
    cols: Any = 0
    weights: Any = 0
    bias: Any = 0
    at: Any = 0
    window_weights: Any = 0


class Dimension(NamedTuple):
    size: Any
    strides: Strides


class Span(NamedTuple):
    """A spatial axis. The image's stride is between elements, and the others are between taps."""

    kernel: int
    dilation: int
    size: Any
    strides: Strides

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1


class GridAxis(NamedTuple):
    stride: int
    before: Any
    windows: Dimension


class Problem(NamedTuple):
    """Numbers are ints to a planner, and values in a kernel."""

    types: Strides  # None for an operand that is absent
    offsets: Strides  # of each one's element 0
    batch: tuple[Dimension, ...]  # those that the columns have too
    listed: tuple[Dimension, ...]  # those that each row of `at` picks from
    channels: Dimension
    spans: tuple[Span, ...]
    windows: Dimension
    coordinate: Any  # the stride within a row of `at`
    grid: tuple[GridAxis, ...]  # if there is no `at`
    pad_mode: str
    pad_value: bytes = b""  # im2col
    ones: Any = None  # im2col: the offset of the first appended 1
    arithmetic: Arithmetic | None = None  # col2im

    @property
    def repeats(self) -> bool:
        return self.pad_mode != "constant"

    @property
    def lists(self) -> list[int]:
        """The batch axes along which the windows differ."""
        return [dim for dim, each in enumerate(self.batch) if not _is_zero(each.strides.at)]

    @property
    def taps(self) -> int:
        return math.prod(span.kernel for span in self.spans)

    @property
    def entries(self) -> int:
        """Of the columns."""
        return int(math.prod(each.size for each in (*self.batch, self.channels, self.windows)) * self.taps)

    @property
    def elements(self) -> int:
        return int(math.prod(each.size for each in self.image_dimensions))

    @property
    def image_dimensions(self) -> list[Dimension | Span]:
        return [*self.batch, *self.listed, self.channels, *self.spans]

    @property
    def cols_dimensions(self) -> list[Dimension | Span]:
        return [*self.batch, self.windows, self.channels, *self.spans]

    @property
    def is_interleaved(self) -> bool:
        """Whether the image's channels lie closer together than its neighbours in space."""
        return bool(0 < abs(self.channels.strides.image) < abs(self.spans[-1].strides.image))

    def for_kernel(self, in_elements: bool) -> "Problem":
        """With sizes and strides that arrive at run time, but for strides of 0 and of one element."""

        def converted(numbers: Strides) -> Strides:
            return Strides(
                *(
                    _stride(number, dtype, in_elements)
                    for number, dtype in zip(numbers, self.types, strict=True)
                )
            )

        def dimension(each: Any) -> Any:
            return each._replace(size=RuntimeArg(each.size), strides=converted(each.strides))

        return self._replace(
            offsets=converted(self.offsets),
            batch=tuple(map(dimension, self.batch)),
            listed=tuple(map(dimension, self.listed)),
            channels=Dimension(self.channels.size, converted(self.channels.strides)),
            spans=tuple(map(dimension, self.spans)),
            windows=dimension(self.windows),
            coordinate=_stride(self.coordinate, self.types.at, in_elements),
            grid=tuple(
                GridAxis(each.stride, RuntimeArg(each.before), dimension(each.windows)) for each in self.grid
            ),
            ones=None if self.ones is None else _stride(self.ones, self.types.cols, in_elements),
        )


def _is_zero(stride: Any) -> bool:
    return isinstance(stride, int) and stride == 0


def _stride(stride: int, dtype: DType | None, in_elements: bool) -> int:
    if dtype is None or stride == 0:
        return 0
    # Up to this step, the CPU still loads whole vectors.
    is_short = stride % dtype.itemsize == 0 and abs(stride) <= 4 * dtype.itemsize
    number = stride // dtype.itemsize if in_elements else stride
    return number if is_short else RuntimeArg(number)


def lower(window: WindowOptions, listed: int, signatures: Signatures) -> Problem:
    strides = {
        name: tuple(stride if size > 1 else 0 for size, stride in zip(each.shape, each.strides, strict=True))
        for name, each in signatures.items()
    }
    image, at = signatures["image"], signatures.get("at")
    (batch, channels, spatial), of_image = window.split(image.shape), window.split(strides["image"])
    kept = len(batch) - listed
    axes = place(window, image.shape)
    counts = tuple(axis.windows for axis in axes) if at is None else (at.shape[-2],)
    of_cols = lowering.cols_strides(window, channels, counts, signatures["cols"].strides[kept:])
    taps, first_tap = lowering.oriented(window.kernel, of_cols.taps, window.flip)
    of_weights, first_weight = lowering.oriented(
        window.kernel, strides.get("weights", (0,) * window.rank), window.flip
    )
    *of_lists, of_rows, coordinate = strides.get("at", (0, 0))
    *of_weight_lists, of_window_weights = strides.get("window_weights", (0,))
    per_batch = zip(
        of_image[0], strides["cols"], of_lists or [0] * kept, of_weight_lists or [0] * kept, strict=False
    )
    per_axis = zip(window.kernel, window.dilation, spatial, of_image[2], taps, of_weights, strict=True)
    of_bias = (*strides.get("bias", ()), 0)[0]
    return Problem(
        types=Strides(*(signatures[name].dtype if name in signatures else None for name in Strides._fields)),
        offsets=Strides(cols=first_tap, weights=first_weight),
        batch=tuple(
            Dimension(size, Strides(a, b, 0, 0, c, d))
            for size, (a, b, c, d) in zip(batch[:kept], per_batch, strict=False)
        ),
        listed=tuple(
            Dimension(size, Strides(each))
            for size, each in zip(batch[kept:], of_image[0][kept:], strict=True)
        ),
        channels=Dimension(
            channels, Strides(of_image[1] * window.channels, of_cols.channel * (channels > 1), bias=of_bias)
        ),
        spans=tuple(
            Span(kernel, dilation, size, Strides(*rest)) for kernel, dilation, size, *rest in per_axis
        ),
        windows=Dimension(
            math.prod(counts),
            Strides(
                cols=0 if at is None else of_cols.windows[0], at=of_rows, window_weights=of_window_weights
            ),
        ),
        coordinate=coordinate,
        grid=()
        if at
        else tuple(
            GridAxis(axis.stride, axis.before, Dimension(axis.windows, Strides(cols=each)))
            for axis, each in zip(axes, of_cols.windows, strict=True)
        ),
        pad_mode=window.pad_mode,
        ones=_appended(window, signatures["cols"]) if window.append_ones else None,
    )


def _appended(window: WindowOptions, cols: ArraySignature) -> int:
    dim = window.entry_axis(len(cols.shape))
    return (cols.shape[dim] - 1) * cols.strides[dim]


def folds(problem: Problem, arithmetic: Arithmetic) -> list[Problem]:
    """A col2im's problems: one, or one for each part of a complex result."""
    problem = problem._replace(
        arithmetic=arithmetic, pad_mode=problem.pad_mode if arithmetic.reduce == "sum" else "constant"
    )
    types, offsets = problem.types, problem.offsets
    if types.image.kind != "c":
        return [problem]
    parts = Strides(*(None if each is None else dtypes.part_type(each) for each in types))
    moved = (
        at + each.itemsize // 2 if each is not None and each.kind == "c" else at
        for at, each in zip(offsets, types, strict=True)
    )
    imaginary = problem._replace(
        types=parts if types.bias is not None and types.bias.kind == "c" else parts._replace(bias=None),
        offsets=Strides(*moved),
        windows=problem.windows if types.cols.kind == "c" else problem.windows._replace(size=0),
        arithmetic=arithmetic._replace(fill=b""),
    )
    return [problem._replace(types=parts), imaginary]
