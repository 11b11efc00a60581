"""Order a call's axes so that vectors get a long run of neighbouring elements.

An axis along which nothing slides is *plain*, whether the caller named it batch, channels or space.
"""

from collections.abc import Sequence

from patchfold.core.view import ArraySignature
from patchfold.operators.reductions import problem
from patchfold.operators.reductions.options import ReduceOptions
from patchfold.operators.reductions.problem import Dimension, Problem

# Up to so many interleaved channels, a longer row saves more than padding it record by record costs.
_MOST_MERGED = 64
# Starting a row shorter than this costs more than gathering its elements one by one along another axis.
_SHORT_ROW = 12


def lower(options: ReduceOptions, locates: bool, x: ArraySignature, out: ArraySignature) -> Problem:
    batch, channels, spatial = problem.dimensions(options, x, out)
    # A source's position is counted from the axes of its tile, so those keep all that have a share in it.
    last = max((dim for dim, each in enumerate(spatial) if not each.is_plain), default=len(spatial) - 1)
    kept = [dim for dim, each in enumerate(spatial) if locates or dim == last or not each.is_plain]
    others = [*batch, *channels, *(each for dim, each in enumerate(spatial) if dim not in kept)]
    outer = list(problem.joined(sorted(others, key=lambda each: -abs(each.result))))
    inner = [spatial[dim] for dim in kept]
    _take_channels(outer, inner)
    _lengthen_rows(outer, inner, locates)
    if len(inner) == 1:  # A tile of several rows shares the cost of finding it.
        inner.insert(0, outer.pop() if outer else problem.SINGLE)
    return Problem(problem.reduction(options, locates, x, out, inner), problem.joined(outer), tuple(inner))


def _take_channels(outer: list[Dimension], inner: list[Dimension]) -> None:
    """A plain axis whose elements lie between those of the last one joins that, or follows it."""
    between = [each for each in outer if 0 < abs(each.source) < abs(inner[-1].source) and each.size > 1]
    if not between:
        return
    channels = min(between, key=lambda each: abs(each.source))
    if channels.size <= _MOST_MERGED and problem.can_merge(inner[-1], channels):
        inner[-1] = problem.merged(inner[-1], channels)
    elif channels.size >= problem.WIDE_RECORD:
        inner.append(channels)
    else:
        return
    outer.remove(channels)


def _lengthen_rows(outer: list[Dimension], inner: list[Dimension], locates: bool) -> None:
    """A short last axis gives way to a long one."""
    if max(inner[-1].size, inner[-1].windows) >= _SHORT_ROW:
        return
    # Which tap is the first to hold a selection depends on the order of the axes that have several.
    movable: Sequence[Dimension] = [
        each
        for dim, each in enumerate(inner)
        if not locates or each.kernel == 1 or all(later.kernel == 1 for later in inner[dim + 1 :])
    ]
    long = [each for each in (*outer, *movable) if each.windows >= 2 * _SHORT_ROW]
    if long:
        nearest = min(long, key=lambda each: abs(each.source))
        (inner if nearest in inner else outer).remove(nearest)
        inner.append(nearest)
