"""How a row's windows are built up from narrower ones, when vectors run along the windows.

    cells     a b c d e f g h i j k
    level 1   [-] [-] [-] [-] [-]
    level 2   [-----] [-----]
    result    [-----] [-----] [-] k      a sum of 11 taps

Prefixes would be a chain from lane to lane here. Narrow levels come from shuffling the level below while it
is still in registers. After them, each pass through scratch makes windows four times as wide.
"""

from typing import NamedTuple

# Loading up to so many parts of a window costs less than another pass, or than another shuffle.
_WORTH_A_PASS, _WORTH_A_SHUFFLE = 6, 3
_PASS_PARTS = 4
# Vectors of one level that wait in registers. All levels together then take half of AVX2's.
_MOST_CARRIED = 2


class Part(NamedTuple):
    level: int  # 0 is the cells
    tap: int  # of the wider window, at which this one starts


class Level(NamedTuple):
    """Windows of so many taps, one for each cell."""

    taps: int
    parts: tuple[Part, ...] = ()
    is_carried: bool = False  # Its two parts come from registers.


def levels_of(taps: int, step: int, lanes: int, may_overlap: bool) -> tuple[Level, ...]:
    """From the cells to the result. Parts ``may_overlap`` if a tap can count twice, as in a maximum."""
    levels = [Level(1)]
    while True:
        number, width = len(levels) - 1, levels[-1].taps
        doubles = max(width, 2) * step <= _MOST_CARRIED * lanes
        is_carried = doubles and number > 0
        if taps <= width * (_WORTH_A_SHUFFLE if is_carried else _WORTH_A_PASS):
            return *levels, Level(taps, _parts(taps, levels, may_overlap))
        parts = tuple(Part(number, at * width) for at in range(2 if doubles else _PASS_PARTS))
        levels.append(Level(len(parts) * width, parts, is_carried))


def _parts(taps: int, levels: list[Level], may_overlap: bool) -> tuple[Part, ...]:
    """The widest first, so that most start on a whole vector."""
    if may_overlap:
        number, width = len(levels) - 1, levels[-1].taps
        return tuple(Part(number, min(tap, taps - width)) for tap in range(0, taps, width))
    parts, tap = [], 0
    for number, level in reversed(list(enumerate(levels))):
        while tap + level.taps <= taps:
            parts.append(Part(number, tap))
            tap += level.taps
    return tuple(parts)


def stored(levels: tuple[Level, ...]) -> list[int]:
    """The numbers of those that are read from scratch, apart from the cells."""
    return sorted({part.level for each in levels if not each.is_carried for part in each.parts} - {0})
