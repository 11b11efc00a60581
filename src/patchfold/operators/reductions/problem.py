"""A window reduction as kernels see it. Strides are in elements on a GPU, and in bytes on the CPU."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.geometry import Axis, place
from patchfold.core.view import ArraySignature
from patchfold.operators.reductions.options import SEPARABLE, ReduceOptions

# From so many interleaved channels on, they fill vectors by themselves.
_WIDE_RECORD = 16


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

    @property
    def step(self) -> int:
        """Between taps."""
        return self.dilation * self.record

    def reach(self, windows: Any) -> Any:
        """The cells under so many windows."""
        return (windows - 1) * self.stride + (self.kernel - 1) * self.step + 1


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

    @property
    def is_separable(self) -> bool:
        return self.name in SEPARABLE and not self.runs and not self.locates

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
            )

        return self._replace(outer=tuple(map(converted, self.outer)), inner=tuple(map(converted, self.inner)))


def lower(options: ReduceOptions, locates: bool, x: ArraySignature, out: ArraySignature) -> Problem:
    window = options.plain_window
    plain = [Dimension(*each) for each in zip(x.shape, out.shape, x.strides, out.strides, strict=True)]
    (batch, channels, spatial), axes = window.split(plain), place(window, x.shape)
    positions = [math.prod(axis.size for axis in axes[dim + 1 :]) for dim in range(len(axes))]
    inner = list(itertools.starmap(_with_window, zip(spatial, axes, positions, strict=True)))
    if window.channels and channels.size > 1:
        if not 0 < abs(channels.source) < abs(inner[-1].source):
            batch += (channels,)
        elif channels.size < _WIDE_RECORD and _can_merge(inner[-1], channels):
            inner[-1] = _merged(inner[-1], channels)
        elif channels.size < _WIDE_RECORD:
            batch += (channels,)
        else:
            inner.append(channels)
    padding = dtypes.encode_element(options.pad_value, dtypes.native(x.dtype), "pad_value")
    reduction = Reduction(
        *(
            options.reduce,
            options.rank,
            options.tap_count,
            _runs(options.taps, window.kernel),
            x.dtype,
            out.dtype,
        ),
        *(
            options.window.pad_mode,
            int(np.frombuffer(padding, f"u{len(padding)}")[0]),
            options.skip_nan,
            locates,
        ),
    )
    return Problem(reduction, _joined(batch), tuple(inner))


def _with_window(plain: Dimension, axis: Axis, position: int) -> Dimension:
    window = {
        "kernel": axis.kernel,
        "stride": axis.stride,
        "dilation": axis.dilation if axis.kernel > 1 else 1,
    }
    return plain._replace(before=axis.before, position=position, near=axis.near, **window)


def _can_merge(last: Dimension, channels: Dimension) -> bool:
    follows = (last.source, last.result) == (channels.size * channels.source, channels.size * channels.result)
    return last.stride == 1 and follows


def _merged(last: Dimension, channels: Dimension) -> Dimension:
    size, windows, before = (each * channels.size for each in (last.size, last.windows, last.before))
    return last._replace(
        size=size,
        windows=windows,
        before=before,
        source=channels.source,
        result=channels.result,
        record=channels.size,
    )


def _joined(dimensions: Sequence[Dimension]) -> tuple[Dimension, ...]:
    """As few as say the same, and at least one, so that more calls share a kernel."""
    joined: list[Dimension] = []
    for each in (each for each in dimensions if each.size > 1):
        if joined and (joined[-1].source, joined[-1].result) == (
            each.size * each.source,
            each.size * each.result,
        ):
            size = joined.pop().size * each.size
            each = each._replace(size=size, windows=size)
        joined.append(each)
    return tuple(joined) or (Dimension(1, 1, 2**10, 2**10),)


def _runs(taps: Sequence[int], kernel: Sequence[int]) -> tuple[Run, ...]:
    groups = itertools.groupby(enumerate(taps), lambda pair: (pair[1] - pair[0], pair[1] // kernel[-1]))
    runs = ([tap for _, tap in group] for _, group in groups)
    return tuple(Run(tuple(map(int, np.unravel_index(run[0], kernel))), len(run)) for run in runs)
