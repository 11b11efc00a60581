"""Grow a tile greedily within a budget of shared memory, from starts with long contiguous runs."""

import itertools
from collections.abc import Callable

from patchfold.codegen.loops import Loop
from patchfold.operators.columns.gpu.kernels.boxes import CHUNK
from patchfold.operators.columns.gpu.tiles.shapes import Tile
from patchfold.operators.columns.gpu.tiles.whole import Whole

# The lengths of runs that the search starts from, in bytes.
_RUNS = (16, 128, 1024)
# Bytes by which `_bytes` may fall short, for the chunks at the ends of the two boxes and their pitches.
_SPARE = 256


def cheapest(whole: Whole, budget: int, cost: Callable[[Tile], float]) -> Tile | None:
    """The cheapest tile found that takes about ``budget`` bytes of shared memory, or fewer."""
    least, starts = _least(whole), {}
    for read, written in itertools.product(_RUNS, repeat=2) if _bytes(least) <= budget else ():
        tile = _with_runs(_with_runs(least, False, written, budget), True, read, budget)
        starts[tuple(tile.advances.values())] = tile
    return min((_filled(tile, budget, cost) for tile in starts.values()), key=cost, default=None)


def _least(whole: Whole) -> Tile:
    """The smallest tile. Where the padding repeats the image, a col2im takes whole axes."""
    mirrored = whole.folds and whole.problem.pad_mode != "constant"
    advances = {loop: n if mirrored and loop.role == "element" else 1 for loop, n in whole.sizes.items()}
    return Tile(whole, advances)


def _bytes(tile: Tile) -> float:
    """`Tile.bytes`, roughly and quickly. Runs lie a chunk and a half apart."""
    sides = (tile.read, tile.whole.source), (tile.written, tile.whole.result)
    return sum(runs.number * (runs.length * layout.itemsize + 1.5 * CHUNK) for runs, layout in sides) + _SPARE


def _grown(tile: Tile, loop: Loop, factor: float) -> Tile:
    """The tile, longer along one loop by about ``factor``, so that tiles divide the loop evenly."""
    size, unit, old = tile.whole.sizes[loop], tile.whole.units[loop], tile.advances[loop]
    units = -(-size // unit)
    wanted = min(units, max(old // unit + 1, int(old * factor) // unit))
    even = -(-units // -(-units // wanted))
    if even * unit <= old:
        even = -(-units // max(1, -(-size // old) - 1))
    return Tile(tile.whole, {**tile.advances, loop: min(size, even * unit)})


def _with_runs(tile: Tile, of_source: bool, size: int, budget: int) -> Tile:
    """The tile, grown until its runs on one side take ``size`` bytes, if the budget allows."""
    whole = tile.whole
    layout = whole.source if of_source else whole.result
    while (
        runs := tile.read if of_source else tile.written
    ).length * layout.itemsize < size and runs.dimensions:
        last = layout.dimensions[runs.dimensions - 1]
        partial = [loop for loop in whole.behind(last.loop) if tile.advances[loop] < whole.sizes[loop]]
        if tile.lengths[last.loop] == last.size or not partial:
            break
        larger = _grown(tile, partial[0], min(size / layout.itemsize / runs.length, budget / _bytes(tile)))
        if _bytes(larger) > budget:
            break
        tile = larger
    return tile


def _filled(tile: Tile, budget: int, cost: Callable[[Tile], float]) -> Tile:
    """Each step grows the loop that saves most for the memory it takes."""
    while True:
        size, before = _bytes(tile), cost(tile)
        partial = [loop for loop, advance in tile.advances.items() if advance < tile.whole.sizes[loop]]
        larger = [_grown(tile, loop, min(2, budget / size)) for loop in partial]
        gains = [
            ((before - cost(each)) / max(1, _bytes(each) - size), each)
            for each in larger
            if _bytes(each) <= budget
        ]
        gain, best = max(gains, key=lambda pair: pair[0], default=(0, tile))
        if gain <= 0:
            return tile
        tile = best
