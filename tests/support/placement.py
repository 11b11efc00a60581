"""Every way in which an array can lie in memory, for the fuzzer."""

from typing import NamedTuple

import numpy as np

from patchfold.core.view import byte_span
from support import cases, memory
from support.memory import POISON, Arrangement


class Laid(NamedTuple):
    """An array in a buffer of bytes, in the order of the arguments of `Kind.wrap`."""

    buffer: np.ndarray
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: np.dtype

    def within(self, buffer):
        return np.ndarray(self.shape, self.dtype, buffer, self.offset, self.strides)


class Placement(NamedTuple):
    arrangement: Arrangement = Arrangement()
    repeated: int | None = None  # an axis whose stride is zero
    gap: int = 0  # bytes after each element, as in a field of packed records
    slack: int = 0  # bytes between the array and its guard page
    at_end: bool = True  # whether that page is the one after it

    def moved(self, rng, itemsize, aligned):
        """The same strides at another address."""
        slack = rng.choice([0, 0, 0, itemsize * rng.randint(1, 16), 0 if aligned else rng.randint(1, 63)])
        return self._replace(slack=slack, at_end=rng.random() < 0.5)

    def lay(self, values, backward=True):
        buffer, offset, strides = self._spread(values, backward)
        low, end = byte_span(values.shape, strides, values.itemsize) if values.size else (0, values.itemsize)
        before, after = (0, self.slack) if self.at_end else (self.slack, 0)
        tight = np.full(before + end - low + after, POISON, np.uint8)
        tight[before : before + end - low] = buffer[offset + low : offset + end]
        return Laid(tight, before - low, values.shape, strides, values.dtype)

    def _spread(self, values, backward):
        stored = values if self.repeated is None else values[(slice(None),) * self.repeated + (slice(1),)]
        buffer, offset, strides = self.arrangement.lay(stored, backward)
        size, pitch = values.itemsize, values.itemsize + self.gap
        if self.gap:
            buffer = np.pad(buffer.reshape(-1, size), [(0, 0), (0, self.gap)], constant_values=POISON).ravel()
        strides = [step // size * pitch * (axis != self.repeated) for axis, step in enumerate(strides)]
        return buffer, offset // size * pitch, tuple(strides)

    def guard(self, laid):
        return memory.guarded(laid.buffer, self.at_end)


def random_placement(rng, rank, aligned, written):
    return Placement(
        cases.arrangement(rng, rank)._replace(margin=0) if rng.random() < 0.7 else Arrangement(),
        repeated=rng.randrange(rank) if not written and rng.random() < 0.08 else None,
        gap=rng.choice([1, 3]) if not aligned and rng.random() < 0.05 else 0,
    )
