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
from patchfold.operators.columns.cpu.kernels.fold_direct import DirectPlane
from patchfold.operators.columns.cpu.planning.tuning import Baking, Tuning, contiguous_bytes, ruled_out
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.problem import Problem

# Each phase has its own totals, and a vector of each has to fit one burst.
_MOST_PHASES = 32
# A longer burst of prefetches would leave the loads after it waiting.
_PREFETCHED_AT_ONCE = 2048
# Loops are written out while that takes no more loads than this.
_UNROLLED_LOADS = 160
# Fewer go between two calls to read ahead, whose prefetches would otherwise come in long bursts.
_PACED_LOADS = 64
# Totals that stay in registers: half of those that AVX2 has.
VECTORS = 8
# A row of more cells than this is summed so many vectors at a time, which hides the latency of their adds.
_LONG_ROW, _LONG_ROW_VECTORS = 64, 2
# Or twice as many, if a vector has so few taps that starting a group would show.
_FEW_TAPS = 5
# A short row takes a narrower vector, which some processors load and add in half the time.
_LEAST_LANES = 8
# Each lane of a transposed vector has a store of its own in the code.
_LEAST_TRANSPOSED_LANES, _MOST_LANES = 4, 16
# The table of masks is as long as a window's extent, and stays in L1 beside the passing streams.
_MOST_EXTENT = 1024


def suits(problem: Problem, tuning: Tuning, runs: bool = False) -> bool:
    """Of "columns". With ``runs``, the loads will be those of "rows", which need no row of windows."""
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
    ordered = roles == sorted(roles) and min(problem.dimensions("cols")[1]) >= 0  # Planes, taps, windows.
    dense = (row.image, row.window) == (types.image.itemsize, types.cols.itemsize)
    masked = max(axis.extent, axis.before, -axis.overhang)
    starts_early = axis.kernel > 1 and axis.dilation * row.window > row.tap
    objections = {
        'the columns are not in the order of "columns"': not ordered,
        "the rows of the image or of the windows are not contiguous": not dense,
        "the image is not aligned": problem.alignment("image") < types.image.itemsize,
        # Even two leave most of a vector empty, but they are still several times as fast as in a tile.
        "a row has only one window": axis.windows == 1 and not runs,
        f"a row has more than {tuning.direct_taps} taps": axis.kernel > tuning.direct_taps,
        f"the stride along a row is more than {_MOST_PHASES}": axis.stride > _MOST_PHASES,
        "the padding is negative": any(span.axis.before < 0 for span in problem.spans),
        "a window or the padding is too wide for the masks": masked > _MOST_EXTENT,
        "the dilation would start a load before its plane": starts_early,
    }
    return not ruled_out("FoldDirect", objections)


class SumsPlanner:
    """It follows ``tiles`` as they are cut."""

    def __init__(self, problem: Problem, target: Target, tuning: Tuning, runs: bool = False) -> None:
        self.problem, self.tuning, self.types = problem, tuning, FoldTypes.of(problem)
        self.baking, self.axes = Baking.of(problem, tuning), [span.axis for span in problem.spans]
        self.row, self.itemsize = self.axes[-1], self.types.arithmetic.accumulator.itemsize
        self.runs, self.phases = runs, 1 if runs else self.row.stride
        self.cells = -(-self.row.size // self.phases)
        self.lanes = self._lanes(target)
        self.vectors = self._vectors()
        self.plane_bytes = math.prod(x.kernel * x.windows for x in self.axes) * self.types.cols.itemsize
        self.counts = {x: loops.count_of(problem, x) for x in loops.loops_of(problem, "plane", "element")}
        self.tiles = dict(self.counts)
        self.shift = (self.row.extent - 1) // self.row.stride
        unmasked = self.row.before // self.row.stride + self.shift + self.lanes * self.vectors + 1
        self.skipped_masks = max(0, min(self.row.windows - unmasked, self.cells - self.shift - 1))

    def _lanes(self, target: Target) -> int:
        in_burst = floor_power_of_two(BURST_BYTES // (self.phases * self.types.image.itemsize))
        lanes = min(target.vector_bytes // self.itemsize, in_burst)
        lanes = min(lanes, _MOST_LANES) if self.phases > SHUFFLED_PHASES else lanes
        least = _LEAST_TRANSPOSED_LANES if self.phases > SHUFFLED_PHASES else _LEAST_LANES
        return min(lanes, max(least, ceil_power_of_two(self.row.kernel if self.runs else self.cells)))

    def _vectors(self) -> int:
        """The widest group among those that waste least of a row."""
        if self.runs:  # All groups lie alike among the windows.
            least = math.lcm(self.lanes, self.row.stride) // self.lanes
            return least * max(1, min(VECTORS // 2, -(-self.cells // self.lanes)) // least)
        in_row, each = -(-self.cells // self.lanes), self.lanes * self.row.stride * self.types.image.itemsize
        most = min(VECTORS // self.row.stride, _UNROLLED_LOADS // self.row.kernel, BURST_BYTES // each)
        if in_row * self.lanes > _LONG_ROW:  # Little is wasted, so all such sizes share a kernel.
            few = math.prod(axis.most_taps for axis in self.axes) <= _FEW_TAPS
            return max(1, min(most, _LONG_ROW_VECTORS * (2 if few else 1)))
        return min(range(1, max(most, 1) + 1), key=lambda count: (-in_row % count, -count))

    @property
    def group(self) -> int:
        """The elements that are summed at once."""
        return self.lanes * self.vectors * self.phases

    @property
    def row_loads(self) -> int:
        """That a group makes of one row of taps."""
        return self.vectors * (
            -(-(self.lanes + self.row.kernel - 1) // self.row.stride) if self.runs else self.row.kernel
        )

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

    def planes(self, problem: Problem) -> tuple[DirectPlane, ...]:
        """With the strides that they have in ``problem``."""
        return tuple(
            DirectPlane(Tiling(RuntimeArg(size), RuntimeArg(tile)), RuntimeArg(image), RuntimeArg(cols))
            for (size, image, cols, _), tile in zip(problem.planes, self.tiles.values(), strict=False)
        )

    def made(self, last_safe: int | None, distance: int | None) -> DirectSums:
        axes, at_once = self._unrolled(_PACED_LOADS if distance is None else _UNROLLED_LOADS)
        return DirectSums(
            types=self.types,
            axes=axes,
            lanes=self.lanes,
            vectors=self.vectors,
            runs=self.runs,
            at_once=at_once,
            skipped_masks=self.baking.size(self.skipped_masks),
            last_safe=last_safe,
            streaming=self.tuning.streams(self.problem, self.piece),
            distance=distance,
        )

    def _unrolled(self, most_in_a_step: int) -> tuple[tuple[DirectAxis, ...], bool]:
        """The axes, and whether a plane is one burst. Taps are written out first, from the innermost."""
        axes, loads = [self._axis(dim) for dim in range(len(self.axes))], self.row_loads
        looped = False
        for dim in reversed(range(len(axes) - 1)):
            looped |= loads * self.axes[dim].most_taps > most_in_a_step
            loads *= 1 if looped else self.axes[dim].most_taps
            axes[dim] = axes[dim]._replace(unrolls_taps=not looped)
        image_bytes = math.prod(axis.size for axis in self.axes) * self.types.image.itemsize
        fits = image_bytes <= min(self.piece, BURST_BYTES - self.group * self.types.image.itemsize)
        uncut = all(axis.tiling.tile is None for axis in axes)
        at_once = fits and uncut and self.plane_bytes <= _PREFETCHED_AT_ONCE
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
            return DirectAxis(
                shape._replace(before=span.axis.before),
                tiling,
                span.image,
                *((span.tap, span.window) if self.runs else (tap, span.window)),
            )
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
