"""Split a box into passes along its axes, each a window reduction of the one before."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from patchfold.codegen.values import I32
from patchfold.core import dtypes
from patchfold.core.geometry import place
from patchfold.core.view import ArraySignature
from patchfold.operators.reductions.options import ReduceOptions
from patchfold.operators.reductions.problem import Reduction
from patchfold.operators.reductions.states import kinds_of


def has_narrow_sums(reduction: Reduction) -> bool:
    """Whether passes can hand on exact sums in 32 bits, which halves the workspace and the work."""
    is_counted = reduction.name in ("sum", "mean") and not reduction.has_gaps
    return is_counted and kinds_of(reduction, 32)[0] == I32


def groupings(options: ReduceOptions, x: ArraySignature) -> list[list[list[int]]]:
    """The ways to share out the axes, with the fewest passes first. Only the last pass may take several."""
    axes = place(options.plain_window, x.shape)
    active = [dim for dim, axis in enumerate(axes) if axis[1:] != (1, 1, axis.dilation, 0, 0)]
    return [[*([dim] for dim in active[:alone]), active[alone:]] for alone in range(1, len(active))]


def split(
    options: ReduceOptions, x: ArraySignature, groups: Sequence[list[int]], in_narrow_sums: bool
) -> Iterator[ReduceOptions]:
    """One for each group of axes. ``in_narrow_sums``, the last must divide a mean by all the box's taps."""
    window, axes = options.window, place(options.plain_window, x.shape)
    earlier, source = _earlier(options, in_narrow_sums), dtypes.native(x.dtype)
    padding: Any = np.frombuffer(dtypes.encode_element(options.pad_value, source, "pad_value"), source)
    for group in groups:
        own = [
            axis if at in group else axis._replace(kernel=1, stride=1, before=0, after=0)
            for at, axis in enumerate(axes)
        ]
        yield (options if group is groups[-1] else earlier)._replace(
            window=window._replace(
                kernel=tuple(each.kernel for each in own),
                stride=tuple(each.stride for each in own),
                padding=tuple((each.before, each.after) for each in own),
            ),
            pad_value=padding.item(),
        )
        if earlier.reduce == "sum":  # The next pass pads with this one's sum of padding.
            with np.errstate(over="ignore"):
                padding = padding.astype(earlier.dtype) * np.array(axes[group[0]].kernel).astype(
                    earlier.dtype
                )


def _earlier(options: ReduceOptions, in_narrow_sums: bool) -> ReduceOptions:
    """What all passes but the last compute."""
    if in_narrow_sums:
        return options._replace(reduce="sum", dtype=np.dtype(np.int32))
    is_rounded = options.reduce in ("sum", "mean") and options.dtype.itemsize < 4
    return options._replace(dtype=np.dtype(np.float32)) if is_rounded else options
