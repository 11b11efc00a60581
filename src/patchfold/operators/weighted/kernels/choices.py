"""What a planner decides about a thread kernel."""

from typing import NamedTuple

from patchfold.operators.weighted.walks import Tile


class Choices(NamedTuple):
    tiles: tuple[Tile, ...]
    channels: int = 1  # of a thread at once
    block_sites: int = 1  # These three are `Grid`'s.
    block_parts: int = 1
    parts_first: bool = False
    by_records: bool = False  # A correlation is stored through shared memory.
    registers: int = 0  # the most for a thread; 0 leaves it to the compiler
