"""Plan a large problem: search thread mappings, try shared-memory tiles, and compile its sizes in."""

from typing import Any

from patchfold.codegen.gpu.job import GpuJob
from patchfold.core.decisions import turn_down
from patchfold.operators.columns import fixed_sizes
from patchfold.operators.columns.gpu import jobs, reading_ahead, search
from patchfold.operators.columns.gpu.kernels.tiled import Tiled
from patchfold.operators.columns.gpu.strides import window_of
from patchfold.operators.columns.gpu.thread_mapping import Dimension
from patchfold.operators.columns.gpu.tiles import choosing
from patchfold.operators.columns.gpu.tiles.banks import TileMapping
from patchfold.operators.columns.gpu.tiles.shapes import Tile
from patchfold.operators.columns.gpu.tuning import Choices, streams
from patchfold.operators.columns.problem import Problem

# More sizes than a network has layers of one kind.
_SIZES_FIXED = 16


def plan(problem: Problem, dimensions: list[Dimension], choices: Choices, shared_bytes: int) -> GpuJob:
    """``choices`` are those of the rules, where the search starts."""
    found = search.improved(problem, dimensions, choices, shared_bytes > 0)
    if found is None or not _may_fix(problem):
        return direct(problem, found.choices if found else choices)
    tiling = choosing.best(problem, shared_bytes, found.cycles)
    return tiled(*tiling) if tiling else jobs.fixed(direct(problem, found.choices))


def direct(problem: Problem, choices: Choices) -> GpuJob:
    job = jobs.direct(problem, choices)
    ahead = reading_ahead.for_threads(problem, job.schedule.mapping, job.block)
    return job._replace(schedule=job.schedule._replace(ahead=ahead))


def _may_fix(problem: Problem) -> bool:
    if not (admitted := fixed_sizes.admits(problem, problem, _SIZES_FIXED)):
        turn_down("Tiled", f"it is compiled for one size, and {_SIZES_FIXED} sizes of this call already are")
    return admitted


def tiled(tile: Tile, mapped: TileMapping) -> GpuJob:
    whole, problem, block = tile.whole, tile.whole.problem, mapped.choices.block
    inner: Any = jobs.schedule_of(tile.part, mapped.mapping, mapped.choices)
    axes = []
    for each, span in zip(inner.axes, problem.spans, strict=True):
        # Any tile may lie at the border.
        each = each._replace(shape=each.shape._replace(near=window_of(problem, span).near))
        axes.append(each if whole.folds else each._replace(padded=span.axis.padded))
    schedule = Tiled(
        buffers=jobs.buffers_of(problem),
        cuts=tile.cuts(),
        axes=tile.tiled_axes(),
        strides=(whole.source.strides, whole.result.strides),
        source=tile.box(whole.source),
        result=tile.box(whole.result),
        sector=whole.sector,
        streaming=streams(problem),
        ahead=reading_ahead.for_tiles(problem, tile.cuts(), whole.skewed),
        inner=inner._replace(axes=tuple(axes)),
    )
    return jobs.fixed(GpuJob(schedule, tile.number * block, jobs.pointer_kind(problem), block))
