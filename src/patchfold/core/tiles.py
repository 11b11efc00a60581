"""Cutting a box of dimensions into tiles that fit a budget."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

Key = TypeVar("Key")

# Costs are rough, so a search ends when they fall no faster than this.
_LEAST_GAIN = 0.97
# If so many guesses do not fit, the size hardly depends on that dimension.
_GUESSES = 3


def shrink(tiles: dict[Key, int], steps: Iterable[tuple[Key, int]], fits: Callable[[], bool]) -> None:
    """Cut each dimension in turn, but not below its floor, until the tile ``fits``. Cuts come out even."""
    for key, floor in steps:
        if fits():
            return
        count = tiles[key]

        def too_large(tile: int, key: Key = key) -> bool:
            tiles[key] = tile
            return not fits()

        floor = min(floor, count)
        largest = floor + bisect.bisect(range(floor + 1, count + 1), False, key=too_large)
        tiles[key] = -(-count // -(-count // largest))


def shrink_cheaply(
    tiles: dict[Key, int], excess: Callable[[], float], cost: Callable[[], float], fair: float
) -> None:
    """Cut until the tile's size over its budget, ``excess``, is at most 1.

    Cutting the first dimensions will do if the cost is then ``fair``. Otherwise each step halves the
    dimension that adds least to the cost for what it takes from the size.
    """
    counts = dict(tiles)
    shrink_in_turn(tiles, list(tiles), excess)
    if tiles == counts or cost() <= fair:
        return
    plain, plain_cost = dict(tiles), cost()
    tiles.update(counts)
    while excess() > 1 and max(tiles.values()) > 1:
        before = cost(), excess()

        def price(key: Key, before: tuple[float, float] = before) -> float:
            tile, tiles[key] = tiles[key], -(-tiles[key] // 2)
            added, saved = cost() - before[0], 1 - excess() / before[1]
            tiles[key] = tile
            return round(added / saved, 6) if saved > 0 else math.inf

        cheapest = min((key for key, tile in tiles.items() if tile > 1), key=price)
        shrink(tiles, [(cheapest, -(-tiles[cheapest] // 2))], lambda: excess() <= 1)
    if plain_cost <= cost():
        tiles.update(plain)
    while cost() > fair**2 and _traded(tiles, counts, excess, cost):
        pass


def shrink_in_turn(tiles: dict[Key, int], keys: Iterable[Key], excess: Callable[[], float]) -> None:
    """As `shrink` does. A tile's size is nearly in proportion to each count, so a guess mostly does."""
    over = excess()
    for key in keys:
        count = tiles[key]
        for _ in range(_GUESSES):
            if over > 1 and tiles[key] > 1:
                tiles[key] = -(-count // -(-count // max(1, int(tiles[key] / over))))
                over = excess()
        if over > 1 and tiles[key] > 1:
            tiles[key] = count
            shrink(tiles, [(key, 1)], lambda: excess() <= 1)
            over = excess()


def _traded(
    tiles: dict[Key, int], counts: dict[Key, int], excess: Callable[[], float], cost: Callable[[], float]
) -> bool:
    """Double one dimension at the expense of another, if any such trade pays."""
    start, enough = dict(tiles), _LEAST_GAIN * cost()
    for grown, cut in itertools.permutations(tiles, 2):
        if start[grown] < counts[grown] and start[cut] > 1:
            tiles[grown] = -(-counts[grown] // -(-counts[grown] // (2 * start[grown])))
            tiles[cut] = start[cut] * start[grown] // tiles[grown] or 1
            if excess() <= 1 and cost() < enough:
                return True
            tiles.update(start)
    return False


def tile_count(counts: dict[Key, int], tiles: dict[Key, int]) -> int:
    return math.prod(-(-counts[key] // tile) for key, tile in tiles.items())


def boxes(counts: dict[Key, int], tiles: dict[Key, int]) -> Iterator[dict[Key, range]]:
    """Every tile, the last dimension fastest."""
    cuts = [
        [range(count)[start : start + tiles[key]] for start in range(0, count, tiles[key])]
        for key, count in counts.items()
    ]
    return (dict(zip(counts, box, strict=True)) for box in itertools.product(*cuts))


def cut_up(box: Iterable[tuple[float, float]], itemsize: int, gap: int) -> tuple[float, float]:
    """The length and number of the pieces of memory that a box of (count, stride) lies in, bridging gaps."""
    piece, pieces = float(itemsize), 1.0
    for stride, count in sorted((abs(stride), count) for count, stride in box if count > 1):
        if pieces > 1 or stride > piece + gap:
            pieces *= count
        else:
            piece += (count - 1) * stride
    return piece, pieces
