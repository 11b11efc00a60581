"""Emit what a tile of a box reads along one axis.

A *cell* counts from the image's first element, and may lie in the padding. A tile holds only elements:
padding repeats them or is constant, so it can be added after the other axes have been reduced.
"""

from typing import NamedTuple

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece
from patchfold.codegen.values import Index
from patchfold.operators.reductions.problem import Dimension


class Span(NamedTuple):
    """The windows of a tile cover the cells from ``first`` to ``stop``. It holds ``held`` from ``low`` on."""

    windows: Index
    first: Index
    stop: Index
    low: Index
    held: Index


def span_of(b: VectorBuilder, axis: Dimension, pad_mode: str, piece: Piece) -> Span:
    """It holds one element at least. Under "wrap" it holds up to a period of cells, wherever they start."""
    first, extent = piece.start * axis.stride - axis.before, axis.reach(piece.size)
    stop = first + extent
    if pad_mode == "wrap":
        return Span(piece.size, first, stop, first, b.minimum(extent, axis.size))
    low, high = first, stop
    if pad_mode in ("reflect", "symmetric"):
        low, high = b.minimum(first, 2 * axis.size - axis.record - stop), b.maximum(stop, axis.record - first)
    low = b.minimum(b.maximum(low, 0), axis.size - axis.record)
    high = b.minimum(b.maximum(high, low + axis.record), axis.size)
    return Span(piece.size, first, stop, low, high - low)


def padding_of(axis: Dimension) -> tuple[int, int]:
    """Before and after the image, as far as windows reach."""
    return axis.before, max(0, axis.reach(axis.windows) - axis.before - axis.size)


def most_held(axis: Dimension, windows: int) -> int:
    """By any tile of so many."""
    return int(min(axis.size, max(axis.reach(windows), max(padding_of(axis)) + axis.record)))
