"""Arrays with chosen strides inside a poisoned buffer, between pages that cannot be touched."""

import ctypes
import math
import mmap
import sys
from typing import NamedTuple

import numpy as np

POISON = 0xA5


class Arrangement(NamedTuple):
    """How an array lies in its buffer."""

    order: tuple[int, ...] = ()  # its axes, outermost first; by default as they come
    steps: tuple[int, ...] = ()
    margin: int = 0  # elements before it

    def lay(self, values, backward=True):
        """The buffer's bytes, the offset of element 0, and the strides."""
        order = self.order or range(values.ndim)
        steps = [step if backward else abs(step) for step in self.steps or (1,) * values.ndim]
        sizes = [max(1, values.shape[axis] * abs(steps[axis])) for axis in order]
        buffer = np.full((self.margin + math.prod(sizes)) * values.itemsize, POISON, np.uint8)
        whole = buffer.view(values.dtype)[self.margin :].reshape(sizes).transpose(np.argsort(order))
        view = whole[tuple(slice(None, None, step) for step in steps)][tuple(map(slice, values.shape))]
        view[...] = values
        return buffer, view.ctypes.data - buffer.ctypes.data if values.size else 0, view.strides


def guarded(content, at_end, alignment=1):
    """A copy of some bytes, flush against an inaccessible page after them or before them."""
    page = mmap.PAGESIZE
    size = -(-max(content.size, 1) // page) * page
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * page), np.uint8)
    for start in (0, page + size):
        _forbid(ctypes.c_void_p(pages.ctypes.data + start), ctypes.c_size_t(page))
    start = page + (size - content.size) // alignment * alignment * at_end
    pages[start : start + content.size] = content
    return pages[start : start + content.size]


def _forbid(address, size):
    if sys.platform == "win32":
        no_access, previous = 1, ctypes.c_uint32()
        assert ctypes.windll.kernel32.VirtualProtect(address, size, no_access, ctypes.byref(previous))
    else:
        assert ctypes.CDLL(None).mprotect(address, size, 0) == 0


def guarded_array(values, at_end):
    return guarded(values.reshape(-1).view(np.uint8), at_end).view(values.dtype).reshape(values.shape)


def assert_same_bits(got, expected, nans_alike=False):
    assert (got.shape, got.dtype.name) == (expected.shape, expected.dtype.name)
    got, expected = (array.astype(array.dtype.newbyteorder("="), order="C") for array in (got, expected))
    if got.dtype.kind == "c":
        got, expected = (array.reshape(-1).view(array.real.dtype) for array in (got, expected))
    differs = got.view(f"u{got.itemsize}") != expected.view(f"u{got.itemsize}")
    if nans_alike:
        differs &= (got == got) | (expected == expected)
    assert not differs.any(), (
        f"at {np.argwhere(differs)[:4].tolist()}: {got[differs][:4]} for {expected[differs][:4]}"
    )
