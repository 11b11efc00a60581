"""Rough times by which tiles are chosen, as the bytes that a core moves in the same time."""

import math
from collections.abc import Iterable

from patchfold.backends.cpu.target import LINE

# Starting a contiguous piece of memory, of which a line is wasted; and starting a loop of vectors.
_PIECE, RUN = 2 * LINE, 48
# A load or a store of a record that is transposed, which holds up to 16 bytes.
_RECORD, _RECORD_BYTES = 4, 16
# No search is made for a better tile than one that takes this long, over the time to move its bytes.
FAIR = 1.3


def access(dimensions: Iterable[tuple[int, int]], itemsize: int) -> float:
    """Reading or writing a box of (count, stride). Gaps of less than a line are paid for as if they were used."""
    inward = sorted((abs(stride), count) for count, stride in dimensions if count > 1)
    piece, dense, pieces = itemsize, itemsize, 1
    for stride, count in inward:
        if pieces > 1 or stride >= piece + LINE:
            pieces *= count
            continue
        dense += (count - 1) * stride if stride <= dense else 0
        piece += (count - 1) * stride
    records = math.prod(count for _, count in inward) * itemsize / min(dense, _RECORD_BYTES)
    return pieces * (piece + _PIECE) + (_RECORD * records if dense < _RECORD_BYTES else 0)
