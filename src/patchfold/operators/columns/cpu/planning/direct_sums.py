"""Plan the inner loops of `FoldDirect`: their vectors, their masks, and which of them are written out."""

import math

from patchfold.codegen.cpu.frame import Tiling
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.cpu.writer import BURST_BYTES
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import ceil_power_of_two, floor_power_of_two
from patchfold.core.geometry import Axis
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.direct_sums import (
    MASKS_OFFSET,
    SHUFFLED_PHASES,
    DirectAxis,
    DirectSums,
)
from patchfold.operators.columns.cpu.planning.tuning import (
    Baking,
    Tuning,
    contiguous_bytes,
    ruled_out,
)
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.problem import Problem

# Each phase has its own totals, and a vector of each has to fit one burst.
_MOST_PHASES = 32
# A longer burst of prefetches would leave the loads after it waiting.
_PREFETCHED_AT_ONCE = 2048
# Loops are written out while that takes no more loads than this.
_UNROLLED_LOADS = 160
# Totals that stay in registers: half of those that AVX2 has.
_VECTORS = 8
# A short row takes a narrower vector, which some processors load and add in half the time.
_LEAST_LANES = 8
# Each lane of a transposed vector has a store of its own in the code.
_MOST_LANES = 16
# A shorter row of windows leaves most of any vector empty.
_LEAST_WINDOWS = 4
# The table of masks is as long as a window's extent, and stays in L1 beside the passing streams.
_MOST_EXTENT = 1024


def suits(problem: Problem, tuning: Tuning) -> bool:
    types = FoldTypes.of(problem)
    extras = types.needs_divisor or types.arithmetic.accumulate or problem.weights or problem.bias
    first = {
        "it does only plain sums, with no weights, bias, fill or accumulate": extras,
        "no window slides": not problem.spans,
    }
    if ruled_out("FoldDirect", first):
        return False
    row, axis = problem.spans[-1], problem.spans[-1].axis
    roles = [x.role for x in loops.column_order(problem) if loops.count_of(problem, x) > 1]
    objections = {
        'the columns are not in the order of "columns"': roles != sorted(roles)
        or min(problem.dimensions("cols")[1]) < 0,
        "the rows of the image or of the windows are not contiguous": (row.image, row.window)
        != (types.image.itemsize, types.cols.itemsize),
        "the image is not aligned": problem.alignment("image") < types.image.itemsize,
        f"a row has fewer than {_LEAST_WINDOWS} windows": axis.windows < _LEAST_WINDOWS,
        f"a row has more than {tuning.direct_taps} taps": axis.kernel > tuning.direct_taps,
        f"the stride along a row is more than {_MOST_PHASES}": axis.stride > _MOST_PHASES,
        "the padding is negative": any(span.axis.before < 0 for span in problem.spans),
        "a window or the padding is too wide for the masks": max(axis.extent, axis.before, -axis.overhang)
        > _MOST_EXTENT,
        "the dilation would start a load before its plane": axis.kernel > 1
        and axis.dilation * row.window > row.tap,
    }
    return not ruled_out("FoldDirect", objections)


class SumsPlanner:
    """It follows ``tiles`` as they are cut."""

    def __init__(self, problem: Problem, target: Target, tuning: Tuning) -> None:
        self.problem, self.tuning, self.types = problem, tuning, FoldTypes.of(problem)
        self.baking, self.axes = Baking.of(problem, tuning), [span.axis for span in problem.spans]
        self.row, self.itemsize = self.axes[-1], self.types.arithmetic.accumulator.itemsize
        self.cells = -(-self.row.size // self.row.stride)
        in_burst = floor_power_of_two(BURST_BYTES // (self.row.stride * self.types.image.itemsize))
        widest = min(
            target.vector_bytes // self.itemsize,
            in_burst,
            _MOST_LANES if self.row.stride > SHUFFLED_PHASES else in_burst,
        )
        self.lanes = min(widest, max(_LEAST_LANES, ceil_power_of_two(self.cells)))
        self.vectors = self._vectors()
        self.plane_bytes = math.prod(x.kernel * x.windows for x in self.axes) * self.types.cols.itemsize
        self.counts = {x: loops.count_of(problem, x) for x in loops.loops_of(problem, "plane", "element")}
        self.tiles = dict(self.counts)
        self.shift = (self.row.extent - 1) // self.row.stride
        unmasked = self.row.before // self.row.stride + self.shift + self.lanes * self.vectors + 1
        self.skipped_masks = max(0, self.row.windows - unmasked)

    def _vectors(self) -> int:
        """The widest group among those that waste least of a row. Less than a sixteenth does not count."""
        in_row, each = -(-self.cells // self.lanes), self.lanes * self.row.stride * self.types.image.itemsize
        most = min(_VECTORS // self.row.stride, _UNROLLED_LOADS // self.row.kernel, BURST_BYTES // each)
        return min(range(1, max(most, 1) + 1), key=lambda count: (-in_row % count * 16 // in_row, -count))

    @property
    def group(self) -> int:
        """The elements that are summed at once."""
        return self.lanes * self.vectors * self.row.stride

    @property
    def overrun(self) -> int:
        """The bytes that a load may reach past the last window that starts on a row."""
        return (self.lanes * self.vectors + 2) * self.types.cols.itemsize

    @property
    def scratch_bytes(self) -> int:
        masks = self.cells - self.skipped_masks + self.lanes * self.vectors + self.shift + 2
        return MASKS_OFFSET + masks * self.itemsize + 2 * LINE

    @property
    def piece(self) -> int:
        """The bytes of the image that a tile writes in one range."""
        inward = [(self.counts[x], self.tiles[x], loops.image_stride(self.problem, x)) for x in self.tiles]
        return contiguous_bytes(inward[::-1], self.types.image.itemsize)[-1]

    def made(self, last_safe: int | None, distance: int | None) -> DirectSums:
        axes, at_once = self._unrolled()
        skipped, streaming = (
            self.baking.size(self.skipped_masks),
            self.tuning.streams(self.problem, self.piece),
        )
        return DirectSums(
            self.types, axes, self.lanes, self.vectors, at_once, skipped, last_safe, streaming, distance
        )

    def _unrolled(self) -> tuple[tuple[DirectAxis, ...], bool]:
        """The axes, and whether a plane is one burst. Taps are written out first, from the innermost."""
        axes, loads = [self._axis(dim) for dim in range(len(self.axes))], self.row.kernel * self.vectors
        looped = False
        for dim in reversed(range(len(axes) - 1)):
            looped |= loads * self.axes[dim].most_taps > _UNROLLED_LOADS
            loads *= 1 if looped else self.axes[dim].most_taps
            axes[dim] = axes[dim]._replace(unrolls_taps=not looped)
        image_bytes = math.prod(axis.size for axis in self.axes) * self.types.image.itemsize
        fits = (
            image_bytes + self.group * self.types.image.itemsize <= BURST_BYTES and image_bytes <= self.piece
        )
        at_once = (
            fits
            and all(axis.tiling.tile is None for axis in axes)
            and self.plane_bytes <= _PREFETCHED_AT_ONCE
        )
        for dim in reversed(range(len(axes))):
            loads *= -(-self.row.size // self.group) if dim == len(axes) - 1 else self.axes[dim].size
            known = self.baking.tiny and axes[dim].tiling.tile is None and loads <= _UNROLLED_LOADS
            axes[dim] = axes[dim]._replace(unrolls_elements=known and (at_once or dim == len(axes) - 1))
        return tuple(axes), at_once

    def _axis(self, dim: int) -> DirectAxis:
        span, loop, baking = self.problem.spans[dim], Loop("element", dim), self.baking
        whole = self.tiles[loop] == self.counts[loop]
        tiling = Tiling(baking.size(span.axis.size), None if whole else RuntimeArg(self.tiles[loop]))
        shape, image, tap, window = baking.window(span), *map(baking.size, span[1:4])
        if dim == len(self.axes) - 1:
            return DirectAxis(shape._replace(before=span.axis.before), tiling, span.image, tap, span.window)
        return DirectAxis(shape, tiling, image, tap, window)

    def steps(self, sums: DirectSums) -> int:
        """How many a plane takes, as `Summer.fold` counts them."""
        rows = math.prod(
            axis.size if each.unrolls_taps else _entries_on_image(axis)
            for axis, each in zip(self.axes[:-1], sums.axes, strict=False)
        )
        return 1 if sums.at_once else max(1, rows * -(-self.row.size // self.group))


def _entries_on_image(axis: Axis) -> int:
    """The pairs of a tap and a window that do not fall on padding."""
    starts = (tap * axis.dilation - axis.before for tap in range(axis.kernel))
    return sum(
        max(0, min(axis.windows, -(-(axis.size - x) // axis.stride)) - max(0, -(x // axis.stride)))
        for x in starts
    )
