"""Choose the loop order of `FoldTiles` and its inner loop: runs, fused taps, groups, patches or a stage."""

import itertools
import math

from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import floor_power_of_two
from patchfold.core.view import byte_span, contiguous_strides
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.fold_patches import TAP_GROUP
from patchfold.operators.columns.cpu.kernels.fold_schedule import FusedTaps
from patchfold.operators.columns.cpu.kernels.fold_taps import TAPS_PER_PASS, most_shift
from patchfold.operators.columns.cpu.nest import LONG_ROW, Nest, nest_of
from patchfold.operators.columns.cpu.planning.tuning import Baking, Tuning
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.narrowing import most_contributions
from patchfold.operators.columns.problem import Problem

# Each phase takes a vector of scratch or more.
_MOST_PHASES = 2048
# Each fused phase has its own code, and so has each transposed tap.
MOST_FUSED_PHASES, _MOST_TRANSPOSED_TAPS = 4, 64
# More taps than this take too long to compile if each spans several vectors.
_WIDENED_TAPS = 8
# Bounds the table of masks.
_MOST_FUSED_SHIFT = 1024
# Windows up to this wide are added whole, so that their runs have one known length.
_HALO_EXTENT = 64
# So is a row of few windows, if a tile has room for this many such rows.
_HALO_ROWS = 8
# A row of fewer vectors has hardly any that all its taps cover.
_MASKED_VECTORS = 3
# A run shorter than this costs less than one round of a loop with run-time bounds.
_SHORT_RUN = 8
# Beyond this stride, splitting a row of few windows into phases costs more than gathering it.
_WIDE_STRIDE = 32
# Widening and adding so few bytes costs more than transposing them, if a row is long.
_TINY_RUN_BYTES, _TINY_PIXEL_RUN_BYTES = 12, 21
# So does only copying this many.
_TINY_LONE_RUN_BYTES = 6
# And adding runs of two, unless a loop over this many planes goes around them.
_MANY_PLANES = 16
# The stores of a patch of so few entries, or of one of pixels, are still under way for the next window.
_STALLING_PATCH, _STALLING_PIXELS = 16, 24
# Transposing fewer bytes of channels than this fills only part of the narrowest vector.
_LEAST_BYTE_CHANNELS = 16
# Runs that need few masks still gain from groups when they are so many times as long.
_LONGER_RUNS = 4
# Runs of so few entries are better transposed than summed in groups.
_TRANSPOSED_RUN = 4
# But not onto rows this narrow, which are slow to transpose back.
_NARROW_ROW = 16
# A run of weighted pixels has code for each channel, and more than so many fill vectors by themselves.
_WEIGHTED_CHANNELS = 16


def _gathered_row(problem: Problem) -> int:
    """A row of fewer windows than this is better gathered, along the loop around it."""
    wide = any(span.axis.stride > _WIDE_STRIDE for span in problem.spans[-1:])
    return _SHORT_RUN if wide else _SHORT_RUN // 2


class Strategy:
    """``fused``, ``groups``, ``transposes`` and ``stages`` each select an adder: see `FoldTiles.adder`."""

    def __init__(self, problem: Problem, target: Target, tuning: Tuning, may_transpose: bool = True) -> None:
        (self.problem, self.nest), self.target = nest_of(problem, _gathered_row(problem)), target
        self.tuning, self.types, self.baking = tuning, FoldTypes.of(problem), Baking.of(self.problem, tuning)
        self.itemsize = self.types.arithmetic.accumulator.itemsize
        self.lanes = target.vector_bytes // self.itemsize
        self.cols_order, self.large = self.nest.order, tuning.is_large(self.problem)
        # The loops inside the last window loop.
        inward = itertools.takewhile(lambda loop: loop.role != "window", self.cols_order[::-1])
        self.patch = list(inward)[::-1]
        self.disjoint = most_contributions(self.problem) == 1
        patch_axes = self._transposed_axes()
        self.stages = self._can_stage() and self._pays_to_stage(patch_axes > 0, may_transpose)
        has_rival = may_transpose and (self.stages or patch_axes > 0)
        self.groups = self._can_group() and not (has_rival and self._has_few_lanes())
        if self.groups:
            self.stages, patch_axes = False, 0
        if self.stages:
            *outer, windows = self.cols_order[: -len(self.patch)]
            self.nest = Nest((*outer, *self.patch, windows), None, windows)
        major = self.nest.major
        self.transposed_axes = 0 if self.stages else patch_axes
        self.depth = self.patch[0] if self.transposes else self.nest.depth
        self.row = Loop("element", major.dim)
        self.row_span = self.problem.spans[major.dim]
        self.row_shape = self.baking.window(self.row_span)
        step = self.row_shape.dilation if major.role == "tap" else self.row_shape.stride
        self.phases = (
            step if self.depth is None and step <= min(_MOST_PHASES, self.row_span.axis.reach) else 1
        )
        self.fused = self._fuses()
        self.store_along = self._denser_than_rows()
        short_rows = tuning.has_short_rows(self.problem, major) and self._holds_rows()
        if short_rows:
            self.row_shape = self.row_shape._replace(windows=self.row_span.axis.windows)
        narrow = major.role == "tap" and self.row_shape.extent <= _HALO_EXTENT and self.cols(major) <= LINE
        rank, row_halo = len(self.problem.spans), (major.dim,) if narrow or short_rows else ()
        self.with_halo = tuple(range(rank - self.transposed_axes, rank)) or row_halo

    @property
    def transposes(self) -> bool:
        return self.transposed_axes > 0

    def count(self, loop: Loop) -> int:
        return loops.count_of(self.problem, loop)

    def cols(self, loop: Loop) -> int:
        return loops.cols_stride(self.problem, loop)

    def image(self, loop: Loop) -> int:
        return loops.image_stride(self.problem, loop)

    def _holds_rows(self) -> bool:
        """Whether runs of windows can be added whole, onto rows that have room for the padding."""
        fits = self.row_span.axis.reach * self.itemsize * _HALO_ROWS <= self.tuning.tile
        return fits and self.depth is None and not self.fused

    def _is_dense(self, nested: list[Loop]) -> bool:
        strides = contiguous_strides([self.count(loop) for loop in nested], self.types.cols.itemsize)
        return tuple(map(self.cols, nested)) == strides

    @property
    def _last_window(self) -> Loop:
        return self.cols_order[-len(self.patch) - 1]

    def _can_group(self) -> bool:
        """Whether the innermost loops are a row of windows, whose dense patches have short runs."""
        major, itemsize = self.nest.major, self.types.cols.itemsize
        if not self.large or major.role != "tap" or self.disjoint or self.problem.weights:
            return False
        span = self.problem.spans[major.dim]
        run, step = span.axis.kernel * span.tap, span.axis.stride * span.tap
        # Then a long run is mostly whole vectors, and a group needs no more windows than the least.
        aligned = 2 * step % (self.lanes * itemsize) == 0
        return (
            self._last_window.dim == major.dim
            and self._is_dense(self.patch)
            and (span.axis.dilation == 1 if self.nest.depth is None else self._merges())
            and span.axis.stride < span.axis.kernel
            and run
            <= min(self.tuning.grouped_run * (_LONGER_RUNS if aligned else 1), _HALO_EXTENT * itemsize)
            and span.tap <= LINE
            and span.window > 0
            and span.window % itemsize == 0
        )

    def _has_few_lanes(self) -> bool:
        """Whether a group would fill so little of each vector that transposing is the faster."""
        span, itemsize = self.problem.spans[self.nest.major.dim], self.types.cols.itemsize
        tiny = span.axis.kernel * span.tap <= _TRANSPOSED_RUN * itemsize
        # Entries that need no widening cost a group less. It then wins on a stride, and in a volume.
        close = itemsize == self.itemsize and (span.axis.stride > 1 or len(self.problem.spans) > 2)
        return tiny and span.axis.size > _NARROW_ROW and not close

    def _can_stage(self) -> bool:
        """Whether each row of windows is a matrix that there is room to transpose."""
        patch = self.patch
        taps = {loop for loop in loops.loops_of(self.problem, "tap") if self.count(loop) > 1}
        if not (self.large and patch and self._is_dense(patch) and taps <= set(patch)):
            return False
        axis = self.problem.spans[self._last_window.dim].axis
        # A plane's patch is staged whole, for a run of windows and those that overlap it.
        entries = math.prod(map(self.count, patch[patch[0].role == "plane" :]))
        least = entries * self.types.cols.itemsize * (_SHORT_RUN + axis.extent // axis.stride)
        return axis.windows >= _SHORT_RUN and 2 * least <= self.tuning.stage

    def _pays_to_stage(self, suits_transposing: bool, may_transpose: bool) -> bool:
        span, run = self.problem.spans[self._last_window.dim], self.patch[-1]
        if abs(span.image) < abs(self.problem.spans[self.nest.major.dim].image):
            return True  # Runs go down the image, which would be written an element at a time.
        if span.axis.stride > MOST_FUSED_PHASES:
            return False
        if self.disjoint:
            tiny = run.role == "tap" and self.count(run) * self.types.cols.itemsize <= _TINY_LONE_RUN_BYTES
            return tiny and span.axis.windows >= LONG_ROW
        if span.axis.most_taps == 1:  # There are no taps to fuse.
            return False
        return (not may_transpose or self._fills_no_vector()) if suits_transposing else self._has_tiny_runs()

    def _fills_no_vector(self) -> bool:
        """Whether a patch that could be added across its channels has too few of them, and of taps."""
        channels, *taps = map(self.count, self.patch)
        if self.types.cols.itemsize == 1 and channels < _LEAST_BYTE_CHANNELS:
            return True
        return max(channels, math.prod(taps)) < _SHORT_RUN or (taps[-1] == 2 and channels < _MANY_PLANES)

    def _has_tiny_runs(self) -> bool:
        merges, depth = self._merges(), self.nest.depth
        run = math.prod(map(self.count, self.patch[-2:] if merges else self.patch[-1:]))
        adjacent = self.problem.spans[self.nest.major.dim].axis.dilation == 1
        planes = math.prod(self.count(loop) for loop in self.patch if loop.role == "plane")
        # The vector of such a pixel overlaps the next pixel, which then waits for its store.
        ragged = depth is not None and not merges and run < _SHORT_RUN and run.bit_count() > 1
        if (run <= 2 and planes < _MANY_PLANES) or (adjacent and ragged):
            return True
        # Each window waits for the last.
        entries = math.prod(map(self.count, self.patch))
        stalls = entries <= (_STALLING_PATCH if depth is None else _STALLING_PIXELS)
        windows = self.count(self._last_window)
        return (stalls or (adjacent and self._is_narrow(run))) and windows >= LONG_ROW

    def _is_narrow(self, run: int) -> bool:
        itemsize, stride = self.types.cols.itemsize, self.problem.spans[self.nest.major.dim].axis.stride
        if stride == MOST_FUSED_PHASES and run >= _SHORT_RUN:  # Each of so many phases has few taps to fuse.
            return False
        most = _TINY_RUN_BYTES if self.nest.depth is None else _TINY_PIXEL_RUN_BYTES
        return itemsize < self.itemsize and run * itemsize <= most

    def _transposed_axes(self) -> int:
        """How many of the last axes have their taps transposed with the channels; 0 if that does not pay."""
        patch, counts = self.patch, [self.count(loop) for loop in self.patch]
        if not patch or patch[0].role != "plane" or patch[1:] != loops.loops_of(self.problem, "tap"):
            return 0
        # As few as will do, since each has a halo in scratch.
        axes = next((n for n in range(1, len(counts)) if math.prod(counts[-n:]) >= TAP_GROUP), 0)
        smallest_tile = math.prod(2 * span.axis.extent for span in self.problem.spans[-axes:]) * LINE
        suits = (
            self._is_dense(patch)
            and counts[0] >= TAP_GROUP
            and counts[-1] < _SHORT_RUN
            and not self.disjoint
            and math.prod(counts[-axes:]) <= _MOST_TRANSPOSED_TAPS
            and smallest_tile <= self.tuning.tile
        )
        return axes * suits

    def _fuses(self) -> bool:
        shape, later = self.row_shape, self.problem.spans[self.row.dim + 1 :]
        return (
            self.nest.order[-1] == Loop("window", self.row.dim)
            and (self.stages or self.row_span.window == self.types.cols.itemsize)
            and self.phases == shape.stride
            and shape.tap_step <= MOST_FUSED_PHASES
            and shape.most_taps > 1
            and most_shift(shape) <= _MOST_FUSED_SHIFT
            and not self._outruns(min(most_shift(shape), (TAPS_PER_PASS - 1) * shape.window_step))
            # The row's taps become the innermost loop, so no later axis may have a sum of its own to order.
            and all(min(span.axis.kernel, span.axis.windows) == 1 for span in later)
        )

    def fused_taps(self) -> FusedTaps | None:
        if not self.fused:
            return None
        lowest, end = byte_span(*self.problem.dimensions("cols"), self.problem.cols.dtype.itemsize)
        is_long = self.row_shape.kernel > self.tuning.long_kernel or self._outruns(most_shift(self.row_shape))
        return FusedTaps(RuntimeArg(lowest), RuntimeArg(end), is_long, self.has_wide_passes())

    def has_wide_passes(self) -> bool:
        """Whether a pass has many taps and nothing to widen, so that masks would be much of its work."""
        return (
            self.fused
            and self.large
            and not self.stages
            and self.row_shape.most_taps >= TAPS_PER_PASS
            and self.types.cols.itemsize == self.itemsize
            and self.row_span.axis.windows >= _MASKED_VECTORS * self.lanes
        )

    def _outruns(self, shift: int) -> bool:
        """Whether fused taps that lie so many cells apart would mostly load entries only to mask them."""
        return shift > 2 * self.row_span.axis.windows

    def _denser_than_rows(self) -> Loop | None:
        """The plane along which the image is best written, if not along its rows."""
        planes = loops.loops_of(self.problem, "plane") if self.depth is None else [self.depth]
        plane = min(planes, key=lambda loop: abs(self.image(loop)), default=None)
        if plane is None or (plane != self.depth and self.image(plane) != self.types.image.itemsize):
            return None
        return (
            plane if abs(self.image(plane)) <= abs(self.row_span.image) or self.count(self.row) == 1 else None
        )

    def order(self, whole_depth: bool) -> tuple[tuple[Loop, ...], int]:
        """The loops, outermost first, and how many of the last ones the adder takes over."""
        order, dim = list(self.nest.order), self.row.dim
        if self.transposes:
            order.remove(self.patch[0])
            order.insert(-self.transposed_axes, self.patch[0])
            return tuple(order), 1 + self.transposed_axes
        if self.fused:
            # With few taps in a row, the rows of taps advance together too.
            together = (
                [dim - 1, dim] if dim > 0 and self.row_shape.kernel <= self.tuning.few_streams else [dim]
            )
            taps = [Loop("tap", each) for each in together]
            return (*(loop for loop in order[:-1] if loop not in taps), *taps, order[-1]), 2
        run = 2 if whole_depth and self._merges() else 1
        planes = [loop for loop in self.patch[:-run] if loop.role == "plane"]
        short = math.prod(map(self.count, order[-run:])) < _SHORT_RUN
        if planes and self.with_halo and short and not self.groups:
            # Within a window the order is free, so the long loop over the planes goes around the run.
            order.remove(planes[-1])
            order.insert(-run, planes[-1])
        return tuple(order), run

    def _merges(self) -> bool:
        """Whether the depth and the loop around it are one run, in the columns and in the totals."""
        depth, major = self.nest.depth, self.nest.major
        if depth is None or self.nest.order[-2] != major:
            return False
        axis = self.problem.spans[major.dim].axis
        if major.role == "tap" and self.problem.weights and self.count(depth) > _WEIGHTED_CHANNELS:
            return False
        adjacent = (axis.stride if major.role == "window" else axis.dilation) == 1
        return adjacent and self.cols(major) == self.count(depth) * self.cols(depth)

    def run_lanes(self, run: tuple[Loop, ...]) -> int:
        """A cache line of the columns at a time, if runs are long enough to fill a few."""
        if self.transposes:
            return floor_power_of_two(min(self.count(self.patch[0]), max(self.lanes, TAP_GROUP)))
        if self.fused and min(self.row_shape.kernel, self.row_shape.tap_step * TAPS_PER_PASS) > _WIDENED_TAPS:
            return self.lanes
        length = math.prod(map(self.count, run[-1:] if self.fused else run))
        per_line = LINE // self.types.cols.itemsize
        dense = self.stages or self.cols(run[-1]) == self.types.cols.itemsize
        if not dense or length < 2 * per_line:
            return self.lanes
        return min(max(per_line, self.lanes), 4 * self.lanes)
