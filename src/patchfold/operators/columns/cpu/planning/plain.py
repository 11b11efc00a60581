"""Plan `UnfoldPlain` and `FoldPlain`. A small problem of a new size takes longer to tile than to run."""

import math

from patchfold.codegen.axes import Window
from patchfold.codegen.cpu.frame import CpuJob, Tiling
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.cpu.transposing import MicroTile
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.geometry import Axis
from patchfold.operators.columns.cpu.kernels.plain import (
    ADDRESS_BYTES,
    FoldPlain,
    PlainAxis,
    Planes,
    UnfoldPlain,
)
from patchfold.operators.columns.cpu.pad_value import PadValue
from patchfold.operators.columns.cpu.planning.tuning import Tuning, round_up, ruled_out
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.problem import Problem

# Rows are short, and none is aligned, so wider vectors would gain little.
_VECTOR_BYTES = 32
# With fewer vectors in a row, or a wider stride, a staged tile is the faster.
_UNFOLD_VECTORS, _UNFOLD_STRIDE = 4, 2
_FOLD_VECTORS, _FOLD_STRIDE = 3, 4
# Each tap of a row has its own code, and a register for its mask.
_FOLD_TAPS = 16
# Elements. A row is never cut, and has to stay in the L1 cache.
_LONGEST_ROW = 2048
# That a thread takes at once: enough to hide the divisions that locate them.
_ROWS = 32
# With fewer windows in a row, UnfoldFlat is the faster. With more overlap, tiles are, as they transpose once.
_TRANSPOSED_WINDOWS, _TRANSPOSED_OVERLAP = 4, 4
# Shorter rows of pairs are too little work to pay for locating them.
_TRANSPOSED_PAIRS = 16
# While the arrays fit this share of the last-level cache, one pass is as fast as staging and streaming.
_CACHED_SHARE = 0.8


def suits_large(problem: Problem, tuning: Tuning) -> bool:
    if problem.folds or not problem.spans:
        return False
    is_cached = problem.image_bytes + problem.cols_bytes <= _CACHED_SHARE * tuning.last_cache
    row = problem.spans[-1].axis
    is_fresh = problem.cols.fresh and row.stride > _UNFOLD_STRIDE  # Its pages are cached, from being cleared.
    return ((is_cached or is_fresh) and _transposes(row)) or _fills_fresh_pages(problem, tuning)


def _fills_fresh_pages(problem: Problem, tuning: Tuning) -> bool:
    """Whether a large im2col is best made with no tiles, which would each have to stage a whole plane."""
    row, itemsize = problem.spans[-1].axis, problem.cols.dtype.itemsize
    plane = math.prod([span.axis.size for span in problem.spans]) * itemsize
    is_long = row.stride == 1 and row.windows * itemsize >= tuning.fresh_row
    return problem.cols.fresh and is_long and tuning.tile < plane <= tuning.fresh_tile


def plan(problem: Problem, target: Target, tuning: Tuning) -> CpuJob | None:
    """Of a small problem, or of one that `suits_large` admits."""
    if not problem.spans or tuning.elementwise or not tuning.plain:
        return None
    span, image, cols = problem.spans[-1], problem.image.dtype, problem.cols.dtype
    objections = {
        "a row of windows is not contiguous": (span.image, span.window) != (image.itemsize, cols.itemsize),
        "an array is byte-swapped": not (image.isnative and cols.isnative),
        "the padding is not constant": problem.pad_mode != "constant",
        "the rows are too long": max(span.axis.size, span.axis.reach) > _LONGEST_ROW,
    }
    if ruled_out("FoldPlain" if problem.folds else "UnfoldPlain", objections):
        return None
    vector_bytes = min(target.vector_bytes, _VECTOR_BYTES)
    if problem.folds:
        return _fold(problem, vector_bytes)
    return _unfold(problem, vector_bytes, in_order=tuning.is_large(problem))


def _unfold(problem: Problem, vector_bytes: int, in_order: bool) -> CpuJob | None:
    (*outer, row), dtype = [span.axis for span in problem.spans], problem.cols.dtype
    lanes, micro = vector_bytes // dtype.itemsize, None
    if _transposes(row):  # Two vectors of a tap are a whole line on most processors.
        micro = MicroTile.of(
            row.windows, row.kernel, dtype.itemsize, 2 * vector_bytes, row.kernel == row.stride
        )
    objections = {
        "the rows are too short": row.windows < _UNFOLD_VECTORS * lanes,
        "the stride is too wide": row.stride > _UNFOLD_STRIDE,
        "the padding is wider than a vector": max(row.before, row.overhang) > lanes * row.stride,
    }
    if micro is None and ruled_out("UnfoldPlain", objections):
        return None
    rows, items = _rows(problem, [axis.windows for axis in outer])
    taps = [Tiling(axis.kernel) for axis in outer]
    in_order = in_order and micro is None
    if in_order or micro:
        cut = [*outer, row] if in_order else outer
        taps = [Tiling(axis.kernel, 1) for axis in cut]
        items *= math.prod([axis.kernel for axis in cut])
    schedule = UnfoldPlain(
        dtype, lanes, PadValue.of(problem), *_strides(problem), (*taps, *rows), in_order, micro
    )
    return CpuJob(schedule, items, row.size * dtype.itemsize + LINE)


def _transposes(row: Axis) -> bool:
    """Whether a row is best transposed straight into the result."""
    if row.padded or row.dilation > 1:
        return False
    if row.stride > _UNFOLD_STRIDE:
        return row.windows >= _TRANSPOSED_WINDOWS and row.kernel <= _TRANSPOSED_OVERLAP * row.stride
    return row.kernel == row.stride == _UNFOLD_STRIDE and row.windows >= _TRANSPOSED_PAIRS


def _fold(problem: Problem, vector_bytes: int) -> CpuJob | None:
    (*outer, row), types = [span.axis for span in problem.spans], FoldTypes.of(problem)
    accumulator, tables = types.arithmetic.accumulator, problem.weights or problem.bias
    lanes, overrun = vector_bytes // accumulator.itemsize, (row.extent - 1) * types.cols.itemsize
    is_plain = not (tables or types.needs_divisor or problem.accumulates) and problem.algorithm == "auto"
    objections = {
        "it makes only plain sums of floats": not is_plain or accumulator.kind != "f",
        "the rows are too short": min(row.windows, row.size) < _FOLD_VECTORS * lanes,
        "the stride or the kernel is too wide": row.stride > _FOLD_STRIDE or row.kernel > _FOLD_TAPS,
        "a masked load could leave the columns": problem.spans[-1].tap < overrun or row.before < 0,
    }
    if ruled_out("FoldPlain", objections):
        return None
    rows, items = _rows(problem, [axis.size for axis in outer])
    cells = max(row.reach + 2 * row.extent + row.stride, row.before + row.size)
    part = round_up(cells * max(accumulator.itemsize, types.cols.itemsize), LINE)
    listed = ADDRESS_BYTES * math.prod([min(axis.most_taps, axis.windows) for axis in outer])
    schedule = FoldPlain(types, lanes, *_strides(problem), rows, RuntimeArg(part))
    return CpuJob(schedule, items, 2 * part + listed + LINE)


def _rows(problem: Problem, counts: list[int]) -> tuple[tuple[Tiling, ...], int]:
    """How the axes but the last are cut, and the number of items."""
    items, rows = math.prod([plane.size for plane in problem.planes]), []
    for dim, count in enumerate(counts, 1):
        tile = _ROWS if dim == len(counts) else 1
        rows.append(Tiling(RuntimeArg(count), tile))
        items *= -(-count // tile)
    return tuple(rows), items


def _strides(problem: Problem) -> tuple[Planes, tuple[PlainAxis, ...]]:
    planes = Planes(*[tuple([RuntimeArg(plane[at]) for plane in problem.planes]) for at in range(3)])
    axes = [
        PlainAxis(Window.of(span.axis, "constant"), *map(RuntimeArg, span[1:4])) for span in problem.spans
    ]
    return planes, tuple(axes)
