"""Plan `FoldPhases`: a large col2im of "columns" with a wide stride."""

import math

from patchfold.codegen.cpu.frame import CpuJob, Tiling
from patchfold.codegen.cpu.target import Target
from patchfold.codegen.cpu.transposing import SCALAR, MicroTile
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.tiles import tile_count
from patchfold.core.view import byte_span, contiguous_strides
from patchfold.operators.columns.cpu.kernels.fold_phases import FoldPhases
from patchfold.operators.columns.cpu.kernels.phases_schedule import Frames, PhasedAxis, PhasedScratch
from patchfold.operators.columns.cpu.planning import costs
from patchfold.operators.columns.cpu.planning.flat_windows import FlatWindows
from patchfold.operators.columns.cpu.planning.fold_strategy import MOST_FUSED_PHASES
from patchfold.operators.columns.cpu.planning.tuning import (
    Baking,
    Tuning,
    contiguous_bytes,
    ruled_out,
    scratch_offsets,
)
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.problem import Plane, Problem

# The table of weights repeats for about so many elements, which hides the start of the loop over it.
_TABLE = 256
# The columns of a tile and of the next, which is prefetched, share the L2 cache with the totals.
_TRAFFIC_TILES = 2
# Where frames are summed in registers, each shift has its own code.
_MOST_SHIFTS = 8
# A tile of this cost reads pieces of about 256 bytes. Longer ones gain less than a farther prefetch loses.
_GOOD = 1.6
# Pieces that are too short to stream cost so many times as much, since their lines are read first.
_UNSTREAMED = 2
# If they are only part of a stride, each line is also visited again by other tiles. That adds this cost.
_SLIVERS = 0.3
# Transposing 512-bit vectors takes longer than transposing their halves.
_VECTOR_BYTES = 32


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    """A job, if the problem suits."""
    arithmetic, axes = FoldTypes.of(problem).arithmetic, [span.axis for span in problem.spans]
    if not (flat := FlatWindows.of(problem, "FoldPhases")):
        return None
    row = flat.problem.spans[-1].axis
    fusable = flat.channels == 1 and row.stride < row.kernel and row.stride <= MOST_FUSED_PHASES
    objections = {
        "it does not support max, min, bias or accumulate": arithmetic.selects
        or arithmetic.accumulate
        or problem.bias,
        "the kernel is dilated": any(axis.dilation > 1 for axis in axes),
        "the padding is negative": any(axis.before < 0 for axis in axes),
        "FoldTiles sums overlapping taps at so small a stride in registers": fusable,
    }
    if ruled_out("FoldPhases", objections):
        return None
    planner = _Planner(flat, target, tuning)
    return planner.job() if planner.cut() else None


class _Planner:
    """In ``sizes``, an axis's "window" stands for its cells and its "tap" for its phases."""

    def __init__(self, flat: FlatWindows, target: Target, tuning: Tuning) -> None:
        (problem, self.channels, self.windows), self.tuning = flat, tuning
        self.problem, self.vector_bytes = problem, min(target.vector_bytes, _VECTOR_BYTES)
        self.types, self.axes = FoldTypes.of(problem), [span.axis for span in problem.spans]
        self.itemsize = self.types.arithmetic.accumulator.itemsize
        self.cells = [-(-(axis.before % axis.stride + axis.size) // axis.stride) for axis in self.axes]
        self.counts = {Loop("window", 0): self.cells[0]}
        self.counts |= {Loop("tap", dim): axis.stride for dim, axis in enumerate(self.axes)}
        self.sizes = dict(self.counts)

    def cut(self) -> bool:
        """Whether there is a tile that fits, and is worth using."""
        budgets = [self.tuning.tile * quarters // 4 for quarters in (1, 2, 4, 8)]
        poor = costs.fit(self.sizes, budgets, self._excess, self._cost, _GOOD) > self.tuning.poor_tile
        return not ruled_out("FoldPhases", {"no tile that fits the cache moves long enough runs": poor})

    def _box(self) -> list[tuple[int, int]]:
        """A tile's cells and phases along each axis."""
        cells = [self.sizes[Loop("window", 0)], *self.cells[1:]]
        return [(count, self.sizes[Loop("tap", dim)]) for dim, count in enumerate(cells)]

    def _elements(self) -> int:
        return math.prod(cells * phases for cells, phases in self._box())

    def _staged_bytes(self) -> int:
        (cells, _), (_, fields) = self._box()[0], self._box()[-1]
        return min(cells, self.axes[0].windows) * self.windows[0] * fields

    def _excess(self, budget: int) -> float:
        scratch = self._elements() * self.itemsize * (1 + self.types.needs_divisor) + self._staged_bytes()
        traffic = self.problem.cols_bytes * self._elements() / self.problem.image_elements
        return max(scratch, traffic / _TRAFFIC_TILES) / budget

    def _cost(self) -> float:
        """The time that the present tiles take, over that of moving both arrays once."""
        problem, box, read, written = self.problem, self._box(), [], []
        for span, step, (cells, phases) in zip(problem.spans, self.windows, box, strict=True):
            axis = span.axis
            read += [(min(cells, axis.windows), step), (min(phases, axis.kernel), span.tap)]
            written += [(min(cells, axis.size / axis.stride), span.image * axis.stride), (phases, span.image)]
        shifts = math.prod(max(1, axis.kernel / axis.stride) for axis in self.axes)
        each_tile = costs.TILE + shifts * costs.access(read, self.types.cols.itemsize, costs.READ_PIECE)
        passes = 1 if self._piece() >= self.tuning.scattered_piece else _UNSTREAMED
        each_tile += passes * costs.access(written, self.types.image.itemsize, costs.WRITTEN_PIECE)
        rows, (cells, fields) = math.prod(cells * phases for cells, phases in box[:-1]), box[-1]
        each_tile += costs.RUN * rows * (shifts + (1 if fields == self.axes[-1].stride else cells))
        tiles = math.prod(plane.size for plane in problem.planes) * tile_count(self.counts, self.sizes)
        slivers = passes > 1 and fields < self.axes[-1].stride
        return each_tile * tiles / (problem.image_bytes + problem.cols_bytes) + _SLIVERS * slivers

    def job(self) -> CpuJob:
        problem, box = self.problem, self._box()
        pitches = contiguous_strides([count for pair in box for count in pair], self.itemsize)
        fields = box[-1][1]
        period = fields * -(-_TABLE // fields)
        (scratch, scratch_bytes), (micro, by_taps) = self._scratch(period), self._micro_tile()
        schedule = FoldPhases(
            types=self.types,
            planes=tuple(Plane(*map(RuntimeArg, plane[:3])) for plane in problem.planes),
            axes=tuple(self._axis(dim, pitches[2 * dim : 2 * dim + 2]) for dim in range(len(box))),
            channels=self.channels,
            micro=micro,
            by_taps=by_taps,
            period=period,
            streaming=self._streams(),
            scratch=scratch,
            frames=self._frames(),
        )
        planes = math.prod(plane.size for plane in problem.planes)
        return CpuJob(schedule, planes * tile_count(self.counts, self.sizes), scratch_bytes)

    def _axis(self, dim: int, pitches: tuple[int, ...]) -> PhasedAxis:
        span, axis, (cells, phases) = self.problem.spans[dim], self.axes[dim], self._box()[dim]
        last = dim == len(self.axes) - 1
        known = int if last else RuntimeArg
        return PhasedAxis(
            kernel=axis.kernel,
            size=RuntimeArg(axis.size),
            windows=RuntimeArg(axis.windows),
            skipped=RuntimeArg(axis.before // axis.stride),
            skew=RuntimeArg(axis.before % axis.stride),
            cells=Tiling(RuntimeArg(self.cells[dim]), None if dim else RuntimeArg(cells)),
            phases=Tiling(axis.stride, None if phases == axis.stride else known(phases)),
            image=known(span.image),
            tap=Baking(tiny=False).step(span.tap),
            window=known(self.windows[dim]),
            weight=RuntimeArg(span.weight),
            cell_pitch=known(pitches[0]),
            phase_pitch=known(pitches[1]),
        )

    def _micro_tile(self) -> tuple[MicroTile, bool]:
        """And whether its records are the taps."""
        itemsize, (_, taps) = self.types.cols.itemsize, self._box()[-1]
        windows, uncut = self._staged_bytes() // (taps * itemsize), taps == self.axes[-1].stride
        micro = MicroTile.of(windows, taps, itemsize, self.vector_bytes, packed=uncut) or SCALAR
        turned = MicroTile.of(taps, windows, itemsize, self.vector_bytes)
        return (turned, True) if turned and turned.records > micro.records else (micro, False)

    def _frames(self) -> Frames | None:
        (axis, *others), (cells, fields) = self.axes, self._box()[0]
        micro = MicroTile.of(cells, fields, self.itemsize, self.vector_bytes)
        upward = self.problem.spans[0].tap >= self.windows[0]
        if others or self.channels > 1 or not (micro and upward) or axis.kernel > _MOST_SHIFTS * axis.stride:
            return None
        _, end = byte_span(*self.problem.dimensions("cols"), self.types.cols.itemsize)
        return Frames(micro, RuntimeArg(end - micro.records * self.types.cols.itemsize))

    def _piece(self) -> int:
        """The bytes of the image that a tile writes in one range."""
        problem, itemsize, box = self.problem, self.types.image.itemsize, self._box()
        inward = []
        for span, (cells, phases) in zip(problem.spans[::-1], box[::-1], strict=True):
            whole = phases == span.axis.stride
            size = span.axis.size
            inward.append((size, min(size, cells * phases if whole else phases), span.image))
        return contiguous_bytes(inward, itemsize)[-1]

    def _streams(self) -> bool:
        problem, piece = self.problem, self._piece()
        aligned = problem.alignment("image") >= problem.image.dtype.itemsize
        return aligned and piece >= self.tuning.scattered_piece and self.tuning.streams(problem, piece)

    def _scratch(self, period: int) -> tuple[PhasedScratch, int]:
        tile_bytes, staged_bytes = self._elements() * self.itemsize, self._staged_bytes()
        divisor_bytes, table_bytes = tile_bytes * self.types.needs_divisor, period * self.itemsize
        # The last vector of cells may pass the tile's end.
        spare = frames.micro.records * self._box()[0][1] * self.itemsize if (frames := self._frames()) else 0
        parts = tile_bytes + spare, divisor_bytes, staged_bytes, staged_bytes, table_bytes
        totals, divisors, whole, partial, table, end = map(RuntimeArg, scratch_offsets(parts, self.itemsize))
        tile, staged = RuntimeArg(tile_bytes), RuntimeArg(staged_bytes)
        return PhasedScratch(totals, divisors, tile, whole, partial, staged, table), end
