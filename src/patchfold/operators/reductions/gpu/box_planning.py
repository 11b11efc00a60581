"""Choose the strips and the tile of a box on a GPU."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen.values import ceil_power_of_two, floor_power_of_two
from patchfold.core.geometry import SHAPES_KEPT
from patchfold.operators.reductions import tiles
from patchfold.operators.reductions.gpu.blocks import NARROWEST, THREADS
from patchfold.operators.reductions.problem import Dimension, Problem, joined
from patchfold.operators.reductions.states import kinds_of
from patchfold.operators.reductions.tiles import Area

# Taps by which strips advance, for kernels of up to so many taps. A strip's windows are all in registers.
_CHUNKS = ((8, 8), (math.inf, 16))
# Along the last axis they are odd, so that strips start in different banks of shared memory.
_LAST_CHUNKS = ((100, 9), (400, 17), (math.inf, 33))
# A core of fewer whole chunks is read tap by tap, which saves reading the tile once more for their totals.
_LEAST_TOTALS = 3
# A tile holds a strip of each phase, and more would leave a few blocks all the work.
_MOST_PHASES = THREADS
# Of a tile: about a strip for each thread. A larger one evicts from the L1 cache what it will read again.
_MOST_WINDOWS = 18 * THREADS
# In instructions: a load from the image, the trip of its cell from the L2 cache, an access to shared memory,
# and the start of a thread.
_READ, _FETCH, _SHARED, _START = 8, 8, 2, 80
# The time of a byte in memory, in those units. Fewer instructions than that gain nothing.
_BYTE = 5
# The cost per cell of two passes, with the trip through memory between them.
_TWO_PASSES = 100
# A tile on the image's border checks each read, and part of it may hang over. An axis has about so many
# tiles' worth of that work.
_BORDER_TILES = 0.6
# What a tile loses, at the budget, because fewer blocks share a multiprocessor.
_CROWDING = 0.15
_SECTOR_CELLS, _WARP = 8, 32


class Sweep(NamedTuple):
    """Along one axis. A thread takes a *strip* of windows, each of which is ``shift`` taps after the last.

    With dilation or interleaved channels, such windows are ``phases`` apart. The next strip starts a *chunk*
    of taps later. The taps that all of a strip's windows have are its *core*.
    """

    axis: int
    strip: int
    phases: int
    shift: int
    whole_chunks: int  # of a core, that come from their totals; 0 if it is read tap by tap
    totals: Area | None = None
    results: Area | None = None  # None if they go straight to the result

    @property
    def chunk(self) -> int:
        return self.strip * self.shift


class Layout(NamedTuple):
    lengths: tuple[int, ...]  # windows of a tile
    cells: Area | None  # None if the first sweep reads the image itself
    sweeps: tuple[Sweep, ...]
    size: int  # bytes


def swept_axes(problem: Problem) -> list[int]:
    return [axis for axis, each in enumerate(problem.inner) if each.kernel > 1 or each.stride > 1]


def with_long_rows(problem: Problem) -> Problem:
    """The axes after the last swept one are joined, so that fewer tiles end in the middle of a warp."""
    kept = 1 + max(axis for axis, each in enumerate(problem.inner) if not each.is_plain)
    if all(each.size == 1 for each in problem.inner[kept:]):
        return problem._replace(inner=problem.inner[:kept])
    return problem._replace(inner=(*problem.inner[:kept], *joined(problem.inner[kept:])))


def _sweep(inner: Sequence[Dimension], axis: int, has_strips: bool) -> Sweep:
    own, is_last = inner[axis], axis == len(inner) - 1
    phases, shift = (each // math.gcd(own.step, own.stride) for each in (own.step, own.stride))
    is_sparse = phases >= min(2 * own.windows, _MOST_PHASES)
    if not has_strips or is_sparse:
        return Sweep(axis, 1, 1, shift, 0)
    chunk = next(size for taps, size in (_LAST_CHUNKS if is_last else _CHUNKS) if own.kernel <= taps)
    useful = ceil_power_of_two(max(own.windows // phases, math.isqrt(own.kernel)))
    strip = max(1, min(chunk // shift, useful)) | is_last
    whole = own.kernel // (strip * shift) - 1
    return Sweep(axis, strip, phases, shift, whole * (whole >= _LEAST_TOTALS and strip * shift > 1))


def _layout(problem: Problem, sweeps: Sequence[Sweep], lengths: Sequence[int], fills: bool) -> Layout:
    """Sweeps write to two parts of shared memory in turn. Their totals have a third."""
    kinds = kinds_of(problem.reduction, NARROWEST)
    bits = tiles.result_kind(problem, NARROWEST)
    extents = tiles.cell_extents(problem.inner, lengths)
    areas, totals = [tiles.area_of(extents, kinds) if fills else None], []
    for each in sweeps:
        extents[each.axis] = lengths[each.axis] // each.strip + each.whole_chunks * each.phases
        totals.append(tiles.area_of(extents, kinds) if each.whole_chunks else None)
        extents[each.axis] = lengths[each.axis]
        areas.append(tiles.area_of(extents, (bits,) if each is sweeps[-1] else kinds))
    if sweeps[-1].strip == 1 or sweeps[-1].axis < len(lengths) - 1:
        areas[-1] = None  # Neighbouring threads have neighbouring results.
    sizes = [max([0, *(each.end for each in part if each)]) for part in (areas[::2], areas[1::2], totals)]
    cells, *results = (each and each._replace(start=at % 2 * sizes[0]) for at, each in enumerate(areas))
    placed = (
        sweep._replace(totals=own and own._replace(start=sum(sizes[:2])), results=area)
        for sweep, own, area in zip(sweeps, totals, results, strict=True)
    )
    # Never none: a budget of 0 says that the device cannot run a whole block together.
    return Layout(tuple(lengths), cells, tuple(placed), max(16, sum(sizes)))


def _cost(problem: Problem, layout: Layout) -> float:
    """Of a tile, for each cell that no other tile reads."""
    inner, lengths = problem.inner, layout.lengths
    extents = tiles.cell_extents(inner, lengths)
    # A row seldom starts with a sector, so it fetches one more.
    cost = _FETCH * math.prod(extents) * (1 + _SECTOR_CELLS / extents[-1]) + _START * THREADS
    cost += (_READ + _SHARED) * math.prod(extents) if layout.cells else 0
    for each in layout.sweeps:
        extents[each.axis] = lengths[each.axis]
        strips, taps = math.prod(extents) // each.strip, inner[each.axis].kernel + each.chunk - each.shift
        reads = strips * (taps - each.whole_chunks * each.chunk)
        reads += math.prod(each.totals.extents) * each.chunk if each.totals else 0
        if layout.cells or each is not layout.sweeps[0]:
            cost += reads * _SHARED
        elif each.axis == len(inner) - 1:  # Neighbouring threads are a chunk apart, and share few lines.
            cost += reads * (_READ + 2 * min(each.chunk, _WARP))
        else:  # A warp waits for each row that it spans.
            cost += reads * _READ * max(1, _WARP // extents[-1])
        cost += _SHARED * strips * (each.whole_chunks + each.strip)
    return float(cost / tiles.own_cells(inner, lengths))


def is_wasteful(problem: Problem, layout: Layout) -> bool:
    return _cost(problem, layout) > _TWO_PASSES


def _cost_in_image(problem: Problem, budget: int, layout: Layout) -> float:
    pairs = zip(layout.lengths, problem.inner, strict=True)
    shares = (length / max(each.windows, _WARP) for length, each in pairs)
    borders = math.prod(1 + _BORDER_TILES * each for each in shares)
    memory = _BYTE * (problem.reduction.source.itemsize + problem.reduction.result.itemsize)
    return max(_cost(problem, layout), memory) * borders * (1 + _CROWDING * layout.size / budget)


def _tiles(
    problem: Problem, sweeps: Sequence[Sweep], fills: bool, budget: int, cost: Callable[[Layout], float]
) -> Iterator[Layout]:
    """From the smallest on, by doubling the axis that saves most."""
    units = {each.axis: each.strip * each.phases for each in sweeps}
    options = [_layout(problem, sweeps, [units.get(axis, 1) for axis in range(len(problem.inner))], fills)]
    while fitting := [each for each in options if each.size <= budget]:
        yield (best := min(reversed(fitting), key=cost))
        lengths = best.lengths
        # An axis has up to twice its rounded windows.
        short = [axis for axis, each in enumerate(problem.inner) if lengths[axis] < 2 * each.windows]
        growing = short if 2 * math.prod(lengths) <= _MOST_WINDOWS else []
        options = [
            _layout(problem, sweeps, [*lengths[:axis], 2 * lengths[axis], *lengths[axis + 1 :]], fills)
            for axis in growing
        ]


def plan(problem: Problem, budget: int) -> Layout | None:
    """None if no tile fits. Sizes are rounded, so that most images share a search and a kernel."""

    def rounded(each: Dimension) -> Dimension:
        windows = floor_power_of_two(each.windows)
        return each._replace(size=0, windows=windows, source=0, result=0, before=0, position=0)

    return _best(Problem(problem.reduction, (), tuple(map(rounded, problem.inner))), budget)


@functools.lru_cache(SHAPES_KEPT)
def _best(problem: Problem, budget: int) -> Layout | None:
    """A tile that saves a pass comes first, even if it suits the image less well."""
    axes, in_image = swept_axes(problem), functools.partial(_cost_in_image, problem, budget)
    # Only a first sweep along the last axis can gain from a copy of the cells.
    ways = (False, True) if axes[0] == len(problem.inner) - 1 else (False,)
    costs = (in_image, functools.partial(_cost, problem)) if len(axes) > 1 else (in_image,)
    for has_strips in (True, False):
        sweeps = [_sweep(problem.inner, axis, has_strips) for axis in axes]
        searches = (_tiles(problem, sweeps, fills, budget, cost) for fills in ways for cost in costs)
        if layouts := list(itertools.chain(*searches)):
            return min([each for each in layouts if not is_wasteful(problem, each)] or layouts, key=in_image)
    return None
