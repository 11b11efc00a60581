"""Host arrays on a GPU: which bytes travel, and the problem as it is once they are there."""

import math
from typing import NamedTuple

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import Array
from patchfold.core.view import View, array_at, byte_span, contiguous_strides
from patchfold.operators.columns.problem import Operand, Problem, Views

_BYTE = np.dtype(np.uint8)


class Transfer(NamedTuple):
    """One operand. If it is not `packed` on the way, its bytes travel as they lie."""

    name: str
    host: Operand
    shape: tuple[int, ...]
    host_strides: tuple[int, ...]
    strides: tuple[int, ...]
    origin: int  # of element 0 in the copy
    size: int
    packed: bool

    def outgoing(self, view: View) -> Array:
        """The bytes to upload."""
        content = self.landing(view)
        if self.packed:
            np.copyto(self._copy(content), self._original(view))
        return content

    def landing(self, view: View) -> Array:
        """Where to download to."""
        if self.packed:
            return np.empty(self.size, _BYTE)
        return array_at(view.address + self.host.offset - self.origin, (self.size,), (1,), _BYTE, view)

    def unpack(self, landed: Array, view: View) -> None:
        if self.packed:
            np.copyto(self._original(view), self._copy(landed))

    def _original(self, view: View) -> Array:
        return array_at(view.address + self.host.offset, self.shape, self.host_strides, self.host.dtype, view)

    def _copy(self, content: Array) -> Array:
        address = content.ctypes.data + self.origin
        return array_at(address, self.shape, self.strides, dtypes.native(self.host.dtype), content)


def result_name(problem: Problem) -> str:
    return "cols" if problem.arithmetic is None else "image"


def stage(problem: Problem) -> tuple[Problem, list[Transfer]]:
    transfers = []
    for name, operand in zip(Views._fields, problem.operands(), strict=True):
        if operand is not None and operand.on_host:
            transfer = _transfer(problem, name, operand)
            transfers.append(transfer)
            copy = Operand(dtypes.native(operand.dtype), transfer.origin, taper=operand.taper)
            problem = problem.moved(name, copy, transfer.strides)
    return problem, transfers


def _transfer(problem: Problem, name: str, operand: Operand) -> Transfer:
    shape, strides = problem.dimensions(name)
    itemsize = operand.dtype.itemsize
    # An element that is broadcast travels once.
    shape = tuple(count if stride else min(count, 1) for count, stride in zip(shape, strides, strict=True))
    size = math.prod(shape) * itemsize
    low, end = byte_span(shape, strides, itemsize) if size else (0, 0)
    # The gaps of a result must not be written back; those of an input may come along if they are few.
    most = size if name == result_name(problem) else 2 * size
    regular = operand.dtype.isnative and all(stride % itemsize == 0 for stride in strides)
    if regular and end - low <= most:
        return Transfer(name, operand, shape, strides, strides, -low, end - low, packed=False)
    order = sorted(range(len(shape)), key=lambda dim: -abs(strides[dim]))
    dense = dict(zip(order, contiguous_strides([shape[dim] for dim in order], itemsize), strict=True))
    packed = tuple(dense[dim] if shape[dim] > 1 else 0 for dim in range(len(shape)))
    return Transfer(name, operand, shape, strides, packed, 0, size, packed=True)
