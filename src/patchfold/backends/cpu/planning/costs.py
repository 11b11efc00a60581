"""Rough times by which tiles are chosen, as the bytes that a core moves in the same time."""

from collections.abc import Iterable

from patchfold.backends.cpu.target import LINE

# Starting a contiguous piece of memory, of which a line is wasted; and starting a loop of vectors.
_PIECE, RUN = 2 * LINE, 48
# A load or a store of a record that is transposed, which holds up to 16 bytes.
_RECORD, _RECORD_BYTES = 4, 16


def fair(large: bool) -> float:
    """No search is made for a better tile than one that takes this long, over the time to move its bytes.

    A search takes a millisecond or two, which a small problem of a new size would feel.
    """
    return 1.15 if large else 2.5


def access(dimensions: Iterable[tuple[float, int]], itemsize: int) -> float:
    """Reading or writing a box of (count, stride)."""
    box = list(dimensions)
    (piece, pieces), (dense, records) = cut_up(box, itemsize), cut_up(box, itemsize, gap=0)
    return pieces * (piece + _PIECE) + (_RECORD * records if dense < _RECORD_BYTES else 0)


def cut_up(
    dimensions: Iterable[tuple[float, int]], itemsize: int, gap: int = LINE - 1
) -> tuple[float, float]:
    """The length and the number of the pieces of memory that a box lies in, if short gaps count as used."""
    piece, pieces = float(itemsize), 1.0
    for stride, count in sorted((abs(stride), count) for count, stride in dimensions if count > 1):
        if pieces > 1 or stride > piece + gap:
            pieces *= count
        else:
            piece += (count - 1) * stride
    return piece, pieces
