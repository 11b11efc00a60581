"""Host arrays on a GPU: which bytes travel, and how they lie once they are there."""

import math
from typing import NamedTuple

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.view import array_at, byte_span, contiguous_strides

_BYTE = np.dtype(np.uint8)


class Transfer(NamedTuple):
    """One array. If it is not `packed` on the way, its bytes travel as they lie."""

    dtype: DType  # on the host
    shape: tuple[int, ...]
    host_strides: tuple[int, ...]
    strides: tuple[int, ...]
    origin: int  # of element 0 in the copy
    size: int
    packed: bool

    @staticmethod
    def of(shape: tuple[int, ...], strides: tuple[int, ...], dtype: DType, is_result: bool) -> "Transfer":
        itemsize = dtype.itemsize
        # An element that is broadcast travels once.
        shape = tuple(
            count if stride else min(count, 1) for count, stride in zip(shape, strides, strict=True)
        )
        size = math.prod(shape) * itemsize
        low, end = byte_span(shape, strides, itemsize) if size else (0, 0)
        # The gaps of a result must not be written back; those of an input may come along if they are few.
        most = size if is_result else 2 * size
        regular = dtype.isnative and all(stride % itemsize == 0 for stride in strides)
        if regular and end - low <= most:
            return Transfer(dtype, shape, strides, strides, -low, end - low, packed=False)
        order = sorted(range(len(shape)), key=lambda dim: -abs(strides[dim]))
        dense = dict(zip(order, contiguous_strides([shape[dim] for dim in order], itemsize), strict=True))
        packed = tuple(dense[dim] if shape[dim] > 1 else 0 for dim in range(len(shape)))
        return Transfer(dtype, shape, strides, packed, 0, size, packed=True)

    def outgoing(self, address: int) -> Array:
        """The bytes to upload. ``address`` is that of element 0 on the host."""
        content = self.landing(address)
        if self.packed:
            np.copyto(self._copy(content), self._original(address))
        return content

    def landing(self, address: int) -> Array:
        """Where to download to."""
        if self.packed:
            return np.empty(self.size, _BYTE)
        return array_at(address - self.origin, (self.size,), (1,), _BYTE, None)

    def unpack(self, landed: Array, address: int) -> None:
        if self.packed:
            np.copyto(self._original(address), self._copy(landed))

    def _original(self, address: int) -> Array:
        return array_at(address, self.shape, self.host_strides, self.dtype, None)

    def _copy(self, content: Array) -> Array:
        address = content.ctypes.data + self.origin
        return array_at(address, self.shape, self.strides, dtypes.native(self.dtype), content)
