"""What each pad mode means."""

from typing import Any

import numpy as np


def inside(cells: range, size: int) -> range:
    """Those that are elements of the image."""
    return range(min(max(cells.start, 0), size), min(max(cells.stop, 0), size))


def source_of(positions: Any, size: int, pad_mode: str, outside: int = -1, xp: Any = np) -> Any:
    """The element that each position repeats, or ``outside`` for constant padding.

    ``xp`` is the positions' library. ``size`` may be a symbol, which ONNX's ``%`` takes only as an array.
    """
    if pad_mode == "constant":
        return xp.where((positions >= 0) & (positions < size), positions, outside)
    if pad_mode == "edge":
        return xp.where(positions < size, xp.where(positions < 0, 0, positions), size - 1)
    if pad_mode == "wrap":
        return positions % xp.full_like(positions, size)
    period = 2 * size if pad_mode == "symmetric" else max(2 * size - 2, 1)
    phase = positions % xp.full_like(positions, period)
    return xp.where(phase < size, phase, period - int(pad_mode == "symmetric") - phase)
