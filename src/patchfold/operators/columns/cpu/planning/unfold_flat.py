"""Plan `UnfoldFlat`: im2col to "columns" with a wide stride and few windows in a row."""

import math

from patchfold.codegen.cpu.frame import CpuJob, Tiling
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.cpu.transposing import SCALAR, MicroTile
from patchfold.codegen.cpu.writer import BUFFER_BYTES, OVERSHOOT
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.tiles import shrink
from patchfold.operators.columns.cpu.kernels.unfold_flat import FlatAxis, UnfoldFlat
from patchfold.operators.columns.cpu.pad_value import PadValue
from patchfold.operators.columns.cpu.planning import costs
from patchfold.operators.columns.cpu.planning.flat_windows import FlatWindows
from patchfold.operators.columns.cpu.planning.tuning import Baking, Tuning, round_up, ruled_out
from patchfold.operators.columns.problem import Plane, Problem

# The tiled schedule has one pass fewer, and stages overlapping windows only once. It is the faster unless a
# row has so few windows that it fills no vector; or this many, and they do not overlap.
_VERY_FEW_WINDOWS, _FEW_WINDOWS = 8, 24
# It is also the faster with fewer windows in all than this, if they overlap at a stride of no more bytes.
_LEAST_WINDOWS, _NARROW_STRIDE_BYTES = 16, 32
# Or unless it would transpose such small pixels, one from each stride of so many.
_SMALL_PIXEL_BYTES, _SPARSE_STRIDE = 8, 8
_WINDOWS, _FIELDS = Loop("window", 0), Loop("tap", -1)


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    """A job, if the problem suits."""
    if not ((flat := FlatWindows.of(problem, "UnfoldFlat")) and _pays(problem, flat.channels)):
        return None
    planner = _Planner(flat, target, tuning)
    return planner.job() if planner.cut() else None


def _pays(problem: Problem, channels: int) -> bool:
    *outer, row = (span.axis for span in problem.spans)
    if channels > 1 and channels * problem.image.dtype.itemsize <= _SMALL_PIXEL_BYTES:
        objections = {f"small pixels need a stride of {_SPARSE_STRIDE} or more": row.stride < _SPARSE_STRIDE}
    else:
        most = _FEW_WINDOWS if all(x.kernel <= x.stride for x in (*outer, row)) else _VERY_FEW_WINDOWS
        objections = {f"a row of more than {most} windows fills its vectors already": row.windows > most}
        in_all = math.prod(x.windows for x in (*outer, row))
        narrow = row.stride < row.kernel and row.stride * problem.image.dtype.itemsize <= _NARROW_STRIDE_BYTES
        objections["too little would be transposed at once"] = narrow and in_all < _LEAST_WINDOWS
        objections["with one axis, the windows are one range already"] = not outer
    return not ruled_out("UnfoldFlat", objections)


class _Planner:
    """``matrix`` is what is transposed at once: windows of the first axis, and taps of the last."""

    def __init__(self, flat: FlatWindows, target: Target, tuning: Tuning) -> None:
        (problem, self.channels, self.windows), self.target, self.tuning = flat, target, tuning
        self.problem = problem
        self.axes, self.itemsize = [span.axis for span in problem.spans], problem.cols.dtype.itemsize
        self.most_fields = min(self.axes[-1].kernel, self.axes[-1].stride)
        self.matrix = {_WINDOWS: self.axes[0].windows, _FIELDS: self.most_fields}

    def cut(self) -> bool:
        """Whether there is a matrix that fits, and is worth using."""
        budgets = self.tuning.small_tile // 2, self.tuning.tile // 2  # It is in scratch both ways round.
        limit = self.tuning.poor_tile * (_VERY_FEW_WINDOWS / min(self.axes[-1].windows, _VERY_FEW_WINDOWS))
        whole = dict(self.matrix)
        # The fewer windows a row has, the poorer is the tiled schedule too.
        poor = costs.fit(self.matrix, budgets, self._excess, self._cost) > limit
        # On small planes of windows that abut, tiles are far slower however short the runs are here.
        poor = poor and not (
            self.matrix == whole and all(x.kernel == x.extent == x.stride for x in self.axes)
        )
        return not ruled_out("UnfoldFlat", {"no tile that fits the cache moves long enough runs": poor})

    @property
    def _whole_rows(self) -> bool:
        """Staging the gaps between windows costs less than stepping over them, unless they are long."""
        gap, short = self.axes[-1].stride - self.most_fields, max(self.most_fields, LINE // self.itemsize)
        return self.matrix[_FIELDS] == self.most_fields and gap <= short

    @property
    def _length(self) -> int:
        """Of one tap's windows, in bytes."""
        return self.matrix[_WINDOWS] * self.windows[0]

    def _staged_bytes(self) -> int:
        return self._length * (self.axes[-1].stride if self._whole_rows else self.matrix[_FIELDS])

    def _excess(self, budget: int) -> float:
        return self._staged_bytes() / budget

    def _cost(self) -> float:
        """The time that the present matrices take, over that of moving their entries in and out."""
        spans, fields = self.problem.spans, self.matrix[_FIELDS]
        counts = [self.matrix[_WINDOWS], *(axis.windows for axis in self.axes[1:])]
        read = [(count, span.image * span.axis.stride) for count, span in zip(counts, spans, strict=True)]
        runs = math.prod(counts[:-1] if self._whole_rows else counts)
        each: float = costs.TILE + costs.RUN * runs
        each += costs.access([*read, (fields, self.itemsize)], self.itemsize, costs.READ_PIECE)
        written = [(self._length // self.itemsize, self.itemsize), (fields, spans[-1].tap)]
        each += costs.access(written, self.itemsize, costs.WRITTEN_PIECE)
        return each / (2 * self._length * fields)

    def _taps(self) -> list[int]:
        """How many of each axis a tile has: as many matrices as let the next tile be prefetched."""
        fields, staged = self.matrix[_FIELDS], self._staged_bytes()
        counts = dict(enumerate(axis.kernel for axis in self.axes))
        counts[len(counts) - 1] = -(-self.axes[-1].kernel // fields)
        steps = [(dim, 1) for dim in counts]
        shrink(counts, steps, lambda: math.prod(counts.values()) * staged <= self.tuning.tile)
        *outer, matrices = counts.values()
        return [*outer, matrices * fields]

    def _micro_tile(self) -> MicroTile:
        fields, records = self.matrix[_FIELDS], self._length // self.itemsize
        packed = fields == self.axes[-1].stride or not self._whole_rows
        return MicroTile.of(records, fields, self.itemsize, self.target.vector_bytes, packed) or SCALAR

    def job(self) -> CpuJob:
        problem, fields, taps = self.problem, self.matrix[_FIELDS], self._taps()
        together = self._length == problem.spans[-1].tap
        aligned = problem.alignment("cols") >= self.itemsize
        part = round_up(self._staged_bytes(), LINE) + 2 * OVERSHOOT
        schedule = UnfoldFlat(
            image=problem.image.dtype,
            cols=problem.cols.dtype,
            planes=tuple(Plane(*map(RuntimeArg, plane[:3])) for plane in problem.planes),
            axes=tuple(self._axis(dim, tile) for dim, tile in enumerate(taps)),
            channels=self.channels,
            fields=fields,
            whole_rows=self._whole_rows,
            micro=self._micro_tile(),
            pad_mode=problem.pad_mode,
            pad_value=PadValue.of(problem),
            streaming=aligned and self.tuning.streams(problem, self._length * (fields if together else 1)),
            records=BUFFER_BYTES,
            transposed=RuntimeArg(BUFFER_BYTES + part),
        )
        items = math.prod(-(-axis.kernel // tile) for axis, tile in zip(self.axes, taps, strict=True))
        items *= -(-self.axes[0].windows // self.matrix[_WINDOWS]) * math.prod(x.size for x in problem.planes)
        return CpuJob(schedule, items, BUFFER_BYTES + 2 * part)

    def _axis(self, dim: int, taps: int) -> FlatAxis:
        span, axis = self.problem.spans[dim], self.axes[dim]
        sized = Baking(self.tuning.fixes_sizes).size
        is_whole = self.tuning.fixes_sizes and self.matrix[_WINDOWS] == axis.windows
        known = int if dim == len(self.axes) - 1 else sized
        return FlatAxis(
            size=sized(axis.size),
            before=sized(axis.before),
            stride=axis.stride,
            dilation=axis.dilation,
            near=self.problem.pad_mode != "constant" and axis.near,
            windows=Tiling(sized(axis.windows), None if dim or is_whole else sized(self.matrix[_WINDOWS])),
            taps=Tiling(axis.kernel, sized(taps)),
            image=known(span.image),
            tap=sized(span.tap),
            window=known(self.windows[dim]),
        )
