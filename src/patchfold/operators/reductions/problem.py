"""A window reduction as kernels see it. Strides are in elements on a GPU, and in bytes on the CPU."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.geometry import Axis, place
from patchfold.core.view import ArraySignature
from patchfold.operators.reductions.options import SEPARABLE, ReduceOptions

# From so many interleaved channels on, they fill vectors by themselves.
WIDE_RECORD = 16


class Dimension(NamedTuple):
    """Of the image. Batch and channel axes have a window of one tap."""

    size: Any
    windows: Any
    source: Any  # strides
    result: Any
    before: Any = 0
    position: Any = 0  # its stride in a contiguous plane
    kernel: int = 1
    stride: int = 1
    dilation: int = 1
    near: bool = True  # The padding is shorter than the image, so it repeats no element twice on one side.
    record: int = 1  # So many interleaved channels are part of this axis, and each counts as an element.
    axis: int | None = None  # of the kernel, until the footprint is laid out

    @property
    def is_plain(self) -> bool:
        """Whether each window is just the element at its own place."""
        return (self.kernel, self.stride, self.before, self.windows) == (1, 1, 0, self.size)

    @property
    def step(self) -> int:
        """Between taps."""
        return self.dilation * self.record

    def reach(self, windows: Any) -> Any:
        """The cells under so many windows."""
        return (windows - 1) * self.stride + (self.kernel - 1) * self.step + 1


# Stands in where there is no axis. Its strides are too long to be compiled in.
SINGLE = Dimension(1, 1, 2**10, 2**10)


class Run(NamedTuple):
    """A footprint's consecutive taps along the last spatial axis."""

    first: tuple[int, ...]
    length: int


class Reduction(NamedTuple):
    """What is computed from a window's taps."""

    name: str
    rank: int
    tap_count: int
    runs: tuple[Run, ...]  # none for a box
    source: DType
    result: DType
    pad_mode: str  # or "ignore"
    pad_bits: int
    skips_nan: bool
    locates: bool  # The result is where the selection came from.
    tap_bits: int  # The source's, unless that holds sums of narrower taps from an earlier pass.
    in_doubles: bool = False  # Narrower floats are added as float64.
    sums_squares: bool = False  # A variance comes from exact sums of the taps and of their squares.

    @property
    def is_separable(self) -> bool:
        return (self.name in SEPARABLE or self.sums_squares) and not self.runs and not self.locates

    @property
    def has_gaps(self) -> bool:
        return self.skips_nan or self.pad_mode == "ignore"

    @property
    def repeats(self) -> bool:
        return self.pad_mode not in ("constant", "ignore")


class Problem(NamedTuple):
    """Numbers are ints to a planner, and values in a kernel."""

    reduction: Reduction
    outer: tuple[Dimension, ...]  # No tile spans these.
    inner: tuple[Dimension, ...]  # the spatial axes, and then the channels if they are many and interleaved

    @property
    def results(self) -> int:
        return int(math.prod(each.windows for each in (*self.outer, *self.inner)))

    def as_part_of(self, whole: Reduction | None) -> "Problem":
        """Of a pass that adds up some of the taps of a whole box, if there is one."""
        if whole is None:
            return self
        return self._replace(
            reduction=self.reduction._replace(tap_count=whole.tap_count, tap_bits=whole.tap_bits)
        )

    def for_kernel(self, in_elements: bool) -> "Problem":
        """With sizes and strides that arrive at run time, but for short strides, which vectors can follow."""

        def stride(number: int, dtype: DType) -> int:
            own = number // dtype.itemsize if in_elements else number
            return own if abs(number) <= 4 * dtype.itemsize else RuntimeArg(own)

        def converted(each: Dimension) -> Dimension:
            return each._replace(
                size=RuntimeArg(each.size),
                windows=RuntimeArg(each.windows),
                before=RuntimeArg(each.before),
                position=RuntimeArg(each.position) if self.reduction.locates else 0,
                source=stride(each.source, self.reduction.source),
                result=stride(each.result, self.reduction.result),
                axis=None,
            )

        return self._replace(outer=tuple(map(converted, self.outer)), inner=tuple(map(converted, self.inner)))


def lower(options: ReduceOptions, locates: bool, x: ArraySignature, out: ArraySignature) -> Problem:
    """With the spatial axes in the caller's order."""
    batch, own, inner = dimensions(options, x, out)
    for channels in own:
        if not 0 < abs(channels.source) < abs(inner[-1].source):
            batch.append(channels)
        elif channels.size < WIDE_RECORD and can_merge(inner[-1], channels):
            inner[-1] = merged(inner[-1], channels)
        elif channels.size < WIDE_RECORD:
            batch.append(channels)
        else:
            inner.append(channels)
    return Problem(reduction(options, locates, x, out, inner), joined(batch), tuple(inner))


def dimensions(
    options: ReduceOptions, x: ArraySignature, out: ArraySignature
) -> tuple[list[Dimension], list[Dimension], list[Dimension]]:
    """The batch axes, the channels if there are several, and the spatial axes."""
    window = options.plain_window
    plain = [Dimension(*each) for each in zip(x.shape, out.shape, x.strides, out.strides, strict=True)]
    (batch, channels, spatial), axes = window.split(plain), place(window, x.shape)
    return (
        list(batch),
        [channels] if window.channels and channels.size > 1 else [],
        [_with_window(each, axes, dim) for dim, each in enumerate(spatial)],
    )


def reduction(
    options: ReduceOptions, locates: bool, x: ArraySignature, out: ArraySignature, inner: Sequence[Dimension]
) -> Reduction:
    padding = dtypes.encode_element(options.pad_value, dtypes.native(x.dtype), "pad_value")
    return Reduction(
        name=options.reduce,
        rank=options.rank,
        tap_count=options.tap_count,
        runs=_runs(options.mask(), inner) if options.taps else (),
        source=x.dtype,
        result=out.dtype,
        pad_mode=options.window.pad_mode,
        pad_bits=int(np.frombuffer(padding, f"u{len(padding)}")[0]),
        skips_nan=options.skip_nan,
        locates=locates,
        tap_bits=8 * x.dtype.itemsize,
    )


def _with_window(plain: Dimension, axes: Sequence[Axis], dim: int) -> Dimension:
    axis = axes[dim]
    return plain._replace(
        before=axis.before,
        position=math.prod(each.size for each in axes[dim + 1 :]),
        kernel=axis.kernel,
        stride=axis.stride,
        dilation=axis.dilation if axis.kernel > 1 else 1,
        near=axis.near,
        axis=dim,
    )


def can_merge(last: Dimension, channels: Dimension) -> bool:
    follows = (last.source, last.result) == (channels.size * channels.source, channels.size * channels.result)
    return last.stride == 1 and follows


def merged(last: Dimension, channels: Dimension) -> Dimension:
    size, windows, before = (each * channels.size for each in (last.size, last.windows, last.before))
    return last._replace(
        size=size,
        windows=windows,
        before=before,
        source=channels.source,
        result=channels.result,
        record=channels.size,
    )


def joined(plain: Sequence[Dimension]) -> tuple[Dimension, ...]:
    """As few as say the same, and at least one, so that more calls share a kernel."""
    found: list[Dimension] = []
    for each in (each for each in plain if each.size > 1):
        whole = each.size * each.source, each.size * each.result
        if found and (found[-1].source, found[-1].result) == whole:
            size = found.pop().size * each.size
            each = each._replace(size=size, windows=size)
        found.append(each)
    return tuple(found) or (SINGLE,)


def _runs(footprint: Array, inner: Sequence[Dimension]) -> tuple[Run, ...]:
    """Along the last of the axes that is one of the kernel's."""
    last = max(dim for dim, each in enumerate(inner) if each.axis is not None)
    order = [each.axis for each in inner if each.kernel > 1 and each.axis is not None]
    kernel = [each.kernel for each in inner[: last + 1]]
    taps = np.flatnonzero(np.moveaxis(footprint, order, range(len(order)))).tolist()
    groups = itertools.groupby(enumerate(taps), lambda pair: (pair[1] - pair[0], pair[1] // kernel[-1]))
    runs = ([tap for _, tap in group] for _, group in groups)
    return tuple(Run(tuple(map(int, np.unravel_index(run[0], kernel))), len(run)) for run in runs)
