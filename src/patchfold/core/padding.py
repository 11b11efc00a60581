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


def nearer(starts: Any, size: int, extent: int, pad_mode: str, xp: Any = np) -> Any:
    """First elements of windows that read the same as these, and are so near that no position overflows."""
    if xp is np:  # Unsigned numbers may be beyond the signed ones, and narrow types below the size.
        starts = starts.astype(np.uint64 if starts.dtype.kind == "u" else np.int64)
    if pad_mode in ("constant", "edge"):
        near = xp.where(starts > size, size, xp.where(starts < -extent, 0, starts))
        return xp.where(starts < -extent, -extent, near.astype(np.int64) if xp is np else near)
    period = size if pad_mode == "wrap" else 2 * size if pad_mode == "symmetric" else max(2 * size - 2, 1)
    near = starts % xp.full_like(starts, period)
    return near.astype(np.int64) if xp is np else near
