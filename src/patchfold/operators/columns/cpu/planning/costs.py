"""The cost model that picks tile sizes. Its unit is the time that a core takes to move one byte."""

import functools
import math
from collections.abc import Callable, Iterable

from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.loops import Loop
from patchfold.core.tiles import cut_up, shrink_cheaply, shrink_in_turn
from patchfold.operators.columns.cpu.nest import Nest
from patchfold.operators.columns.cpu.planning.tuning import Tuning
from patchfold.operators.columns.problem import Problem

# Starting a contiguous piece of memory: a line is wasted, and a written piece shares one with its neighbour.
READ_PIECE, WRITTEN_PIECE = 2 * LINE, 4 * LINE
# Starting a loop of vectors, and locating a tile.
RUN, TILE = 48, 1024
# Clearing or moving a byte of scratch.
SCRATCH = 0.25
# A load or a store of a record that is transposed, which holds up to 16 bytes.
_RECORD, _RECORD_BYTES = 4, 16
# No search is made for a better tile than one that takes this long, over the time to move its bytes. It takes
# a millisecond or two, which a small problem of a new size would feel.
_FAIR, _FAIR_IF_SMALL = 1.15, 2.5
# A tile that takes longer than this gains from more of the cache.
_GOOD = 1.25
# What a tile costs beyond this is the work of its loops, which is the same in either cache.
_MEMORY_COST = 2
# Beyond so many entries for each element, the time goes to the columns.
_OVERLAPPING = 3
# A tile of fewer rows is mostly halo.
_LEAST_ROWS = 8


def access(dimensions: Iterable[tuple[float, int]], itemsize: int, each_piece: int) -> float:
    """Reading or writing a box of (count, stride)."""
    box = list(dimensions)
    (piece, pieces), (dense, records) = cut_up(box, itemsize, LINE - 1), cut_up(box, itemsize, 0)
    return pieces * (piece + each_piece) + (_RECORD * records if dense < _RECORD_BYTES else 0)


def cut(
    tiles: dict[Loop, int],
    excess: Callable[[int], float],
    cost: Callable[[], float],
    problem: Problem,
    nest: Nest,
    tuning: Tuning,
) -> None:
    """Cut the tile to fit the L1 cache, or the L2 cache if that costs less.

    ``excess`` is its size over a budget, and ``cost`` its time over that of moving its bytes.
    """
    if not tuning.is_large(problem) and _cut_plainly(
        tiles, functools.partial(excess, 2 * tuning.small_tile), nest
    ):
        return
    whole, fair = dict(tiles), _FAIR if tuning.is_large(problem) else _FAIR_IF_SMALL
    in_l2 = _slowdown_in_l2(problem, nest, tuning)
    shrink_cheaply(
        tiles, functools.partial(excess, tuning.small_tile if in_l2 > 1 else tuning.tile), cost, fair
    )
    small, small_cost = dict(tiles), cost()
    if in_l2 > 1 and small != whole and small_cost > fair:
        tiles.update(whole)
        shrink_cheaply(tiles, functools.partial(excess, tuning.tile), cost, fair)
        large_cost = cost()
        if large_cost + (in_l2 - 1) * min(large_cost, _MEMORY_COST) > small_cost:
            tiles.update(small)


def _cut_plainly(tiles: dict[Loop, int], excess: Callable[[], float], nest: Nest) -> bool:
    """Whether it is enough to cut the outer planes and axes. That needs no costs, and no new kernel."""
    whole, inward = dict(tiles), list(tiles)
    rows = [loop for loop in inward if loop.role not in ("plane", "tap")]
    outer = inward[: inward.index(rows[-1])] if rows else []
    shrink_in_turn(tiles, [loop for loop in outer if loop.role != "tap"], excess)
    if excess() <= 1 and (len(rows) < 2 or tiles[rows[-2]] >= min(whole[rows[-2]], _LEAST_ROWS)):
        return True
    tiles.update(whole)
    return False


def fit(
    tiles: dict[Loop, int],
    budgets: Iterable[int],
    excess: Callable[[int], float],
    cost: Callable[[], float],
    good: float = _GOOD,
) -> float:
    """Cut the tile to the first budget that lets it be good, or else the last. Returns its cost, or inf."""
    whole, found = dict(tiles), math.inf
    for budget in budgets:
        tiles.update(whole)
        shrink_cheaply(tiles, functools.partial(excess, budget), cost, _FAIR)
        found = cost() if excess(budget) <= 1 else math.inf
        if found <= good:
            break
    return found


def _slowdown_in_l2(problem: Problem, nest: Nest, tuning: Tuning) -> float:
    if problem.cols_elements <= _OVERLAPPING * problem.image_elements:
        return 1.12  # The tile is filled and read back about once.
    # Each tap sweeps all of it; or the windows move on slowly, and keep what they need in L1 anyway.
    return tuning.sweeps_in_l2 if nest.major.role == "window" else 1
