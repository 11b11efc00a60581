"""Plan `FoldDirect`: a large col2im of "columns" with a small stride, and small planes or few taps."""

import math

from patchfold.codegen.cpu.frame import CpuJob, Tiling
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.cpu.writer import BURST_BYTES
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import ceil_power_of_two
from patchfold.core.geometry import Axis
from patchfold.core.tiles import shrink, tile_count
from patchfold.core.view import byte_span
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.fold_direct import (
    MASKS_OFFSET,
    DirectAxis,
    DirectPlane,
    FoldDirect,
    PlaneAhead,
)
from patchfold.operators.columns.cpu.planning.tuning import (
    Baking,
    Tuning,
    contiguous_bytes,
    round_up,
    ruled_out,
)
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.problem import Problem, Span

# Each phase has its own totals, and more than these take too many shuffles to interleave.
_MOST_PHASES = 4
# Where a plane is too large to prefetch whole, each tap is a stream of its own. With more than these,
# FoldTiles is the faster, since it reads a few at a time; later for narrow elements, which cost it more work.
_MOST_STREAMS, _MOST_NARROW_STREAMS = 16, 32
# So far ahead in each stream, which covers the wait for memory.
_PREFETCH_BYTES = 512
# A longer burst of prefetches would leave the loads after it waiting.
_PREFETCHED_AT_ONCE = 2048
# Loops are written out while that takes no more loads than this.
_UNROLLED_LOADS = 160
# Totals that stay in registers: half of those that AVX2 has.
_VECTORS = 8
# A short row takes a narrower vector, which some processors load and add in half the time.
_LEAST_LANES = 8
# A shorter row of windows leaves most of any vector empty.
_LEAST_WINDOWS = 4
# Rows shorter than this that no tap slides along are joined, so that they fill whole vectors.
_JOINED_ROW = 64
# The table of masks is as long as a window's extent, and stays in L1 beside the passing streams.
_MOST_EXTENT = 1024


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    """A job, if the problem suits."""
    problem = _with_joined_rows(_with_inner_axes(problem))
    if not _suits(problem, tuning):
        return None
    planner = _Planner(problem, target, tuning)
    return planner.job() if planner.pays() else None


def _with_inner_axes(problem: Problem) -> Problem:
    """Along an axis with a kernel of one tap, the windows are a plane. Here it has to be an axis again."""
    taps = min((span.tap for span in problem.spans if span.axis.kernel > 1), default=0)
    spans = list(problem.spans)
    for plane in (plane for plane in problem.planes if plane.cols < taps):
        place = max((dim + 1 for dim, span in enumerate(spans) if span.window > plane.cols), default=0)
        spans.insert(place, Span(Axis(plane.size, 1, 1, 1, 0, 0), plane.image, 0, plane.cols))
    return problem._replace(planes=tuple(x for x in problem.planes if x.cols >= taps), spans=tuple(spans))


def _with_joined_rows(problem: Problem) -> Problem:
    """Short rows under a kernel of one column are one long row, under a dilated kernel."""
    if len(problem.spans) < 2:
        return problem
    *outer, down, row = problem.spans
    width = row.axis.size
    follows = (down.image, down.window) == (width * row.image, width * row.window)
    plain = row.axis == Axis(width, 1, 1, 1, 0, 0) and down.axis.stride == 1
    if not (follows and plain and width < _JOINED_ROW):
        return problem
    size, _, _, dilation, before, after = (number * width for number in down.axis)
    joined = row._replace(axis=Axis(size, down.axis.kernel, 1, dilation, before, after), tap=down.tap)
    return problem._replace(spans=(*outer, joined))


def _suits(problem: Problem, tuning: Tuning) -> bool:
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


class _Planner:
    def __init__(self, problem: Problem, target: Target, tuning: Tuning) -> None:
        self.problem, self.tuning, self.types = problem, tuning, FoldTypes.of(problem)
        self.baking, self.axes = Baking.of(problem, tuning), [span.axis for span in problem.spans]
        self.row, self.itemsize = self.axes[-1], self.types.arithmetic.accumulator.itemsize
        self.cells = -(-self.row.size // self.row.stride)
        widest = min(
            target.vector_bytes // self.itemsize, BURST_BYTES // (_MOST_PHASES * self.types.image.itemsize)
        )
        self.lanes = min(widest, max(_LEAST_LANES, ceil_power_of_two(self.cells)))
        self.vectors = self._vectors()
        self.plane_bytes = math.prod(x.kernel * x.windows for x in self.axes) * self.types.cols.itemsize
        self.counts = {x: loops.count_of(problem, x) for x in loops.loops_of(problem, "plane", "element")}
        self.tiles = dict(self.counts)
        self._cut()

    def _vectors(self) -> int:
        """The widest group among those that waste least of a row. Less than a sixteenth does not count."""
        in_row, each = -(-self.cells // self.lanes), self.lanes * self.row.stride * self.types.image.itemsize
        most = min(_VECTORS // self.row.stride, _UNROLLED_LOADS // self.row.kernel, BURST_BYTES // each)
        return min(range(1, most + 1), key=lambda count: (-in_row % count * 16 // in_row, -count))

    @property
    def _group(self) -> int:
        """The elements that are summed at once."""
        return self.lanes * self.vectors * self.row.stride

    def _cut(self) -> None:
        per_element = self.problem.cols_bytes / self.problem.image_elements
        cuts = [x for x in self.tiles if x.role == "plane" or self.plane_bytes > self.tuning.tile]
        last = Loop("element", len(self.axes) - 1)
        shrink(
            self.tiles,
            [(x, self._group if x == last else 1) for x in cuts],
            lambda: math.prod(self.tiles.values()) * per_element <= self.tuning.tile,
        )
        self.tiles[last] = min(self.counts[last], round_up(self.tiles[last], self._group))

    @property
    def _reads_ahead(self) -> bool:
        follows = self.problem.planes and self.problem.planes[-1].cols == self.plane_bytes
        return bool(follows) and self.plane_bytes <= self.tuning.tile

    @property
    def _piece(self) -> int:
        """The bytes of the image that a tile writes in one range."""
        inward = [(self.counts[x], self.tiles[x], loops.image_stride(self.problem, x)) for x in self.tiles]
        return contiguous_bytes(inward[::-1], self.types.image.itemsize)[-1]

    def pays(self) -> bool:
        streams = self.row.kernel * math.prod(axis.most_taps for axis in self.axes[:-1])
        most = _MOST_STREAMS if self.types.cols.itemsize >= 4 else _MOST_NARROW_STREAMS
        objections = {
            f"a large plane has over {most} taps to read at once": not self._reads_ahead and streams > most,
            "the image's rows are short and lie apart": self._piece < self.tuning.scattered_piece,
        }
        return not ruled_out("FoldDirect", objections)

    def job(self) -> CpuJob:
        problem, row, size = self.problem, self.row, self.baking.size
        axes, at_once = self._unrolled()
        cells, shift = self.lanes * self.vectors, (row.extent - 1) // row.stride
        skipped = max(0, row.windows - (row.before // row.stride + shift + cells + 1))
        _, end = byte_span(*problem.dimensions("cols"), self.types.cols.itemsize)
        schedule = FoldDirect(
            types=self.types,
            planes=tuple(
                DirectPlane(
                    Tiling(RuntimeArg(x.size), RuntimeArg(tile)), RuntimeArg(x.image), RuntimeArg(x.cols)
                )
                for x, tile in zip(problem.planes, self.tiles.values(), strict=False)
            ),
            axes=axes,
            lanes=self.lanes,
            vectors=self.vectors,
            at_once=at_once,
            skipped_masks=size(skipped),
            last_safe=RuntimeArg(end - (cells + 2) * self.types.cols.itemsize),
            streaming=self.tuning.streams(problem, self._piece),
            ahead=self._ahead(axes, at_once),
            distance=None if self._reads_ahead else _PREFETCH_BYTES,
        )
        masks = (self.cells - skipped + cells + shift + 2) * self.itemsize + 2 * LINE
        return CpuJob(schedule, tile_count(self.counts, self.tiles), MASKS_OFFSET + masks)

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
            image_bytes + self._group * self.types.image.itemsize <= BURST_BYTES
            and image_bytes <= self._piece
        )
        at_once = fits and self._reads_ahead and self.plane_bytes <= _PREFETCHED_AT_ONCE
        for dim in reversed(range(len(axes))):
            loads *= -(-self.row.size // self._group) if dim == len(axes) - 1 else self.axes[dim].size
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

    def _ahead(self, axes: tuple[DirectAxis, ...], at_once: bool) -> PlaneAhead | None:
        if not self._reads_ahead:
            return None
        rounds = -(-self.row.size // self._group) * math.prod(
            axis.size if each.unrolls_taps else _entries_on_image(axis)
            for axis, each in zip(self.axes[:-1], axes, strict=False)
        )
        step = self.plane_bytes // (1 if at_once else max(1, rounds))
        return PlaneAhead(self.baking.size(self.plane_bytes), self.baking.size(step))


def _entries_on_image(axis: Axis) -> int:
    """The pairs of a tap and a window that do not fall on padding."""
    starts = (tap * axis.dilation - axis.before for tap in range(axis.kernel))
    return sum(
        max(0, min(axis.windows, -(-(axis.size - x) // axis.stride)) - max(0, -(x // axis.stride)))
        for x in starts
    )
