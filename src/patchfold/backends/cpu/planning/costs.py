"""Rough times by which tiles are chosen, as the bytes that a core moves in the same time."""

import functools
from collections.abc import Callable, Iterable

from patchfold.backends.codegen.loops import Loop
from patchfold.backends.cpu.planning.tuning import Tuning
from patchfold.backends.cpu.target import LINE
from patchfold.core.tiles import cut_up, shrink_cheaply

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
# How much slower a kernel is if its tile outgrows the L1 cache: if each tap sweeps it, and if not.
_SWEPT_L2_COST, _L2_COST = 1.2, 1.08


def access(dimensions: Iterable[tuple[float, int]], itemsize: int, each_piece: int) -> float:
    """Reading or writing a box of (count, stride)."""
    box = list(dimensions)
    (piece, pieces), (dense, records) = cut_up(box, itemsize, LINE - 1), cut_up(box, itemsize, 0)
    return pieces * (piece + each_piece) + (_RECORD * records if dense < _RECORD_BYTES else 0)


def cut(
    tiles: dict[Loop, int],
    excess: Callable[[int], float],
    cost: Callable[[], float],
    tuning: Tuning,
    large: bool,
    swept: bool,
) -> None:
    """Cut the tile to fit the L1 cache, or the L2 cache if that costs much less.

    ``excess`` is its size over a budget, and ``cost`` its time over that of moving its bytes.
    """
    whole, fair = dict(tiles), _FAIR if large else _FAIR_IF_SMALL
    shrink_cheaply(tiles, functools.partial(excess, tuning.swept_tile), cost, fair)
    small, small_cost = dict(tiles), cost()
    if small != whole and small_cost > fair:
        tiles.update(whole)
        shrink_cheaply(tiles, functools.partial(excess, tuning.tile), cost, fair)
        if cost() * (_SWEPT_L2_COST if swept else _L2_COST) > small_cost:
            tiles.update(small)
