"""Share a kernel's items among threads. Each does a part of its own, and then helps with the others.

    items    | thread 0 ------->      | thread 1 ----------------| thread 2 ---------->   |
                                                                      thread 1 helps ^

Threads that worked side by side would often be the first to touch one huge page of a new result, and each
would clear a copy of it. PyTorch splits its work the same way, so a thread finds its part in its own cache.
"""

import ctypes
import functools
from collections.abc import Sequence

from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import I32, I64
from patchfold.devices.cpu import jit

_WORD = 8
# Each part has a line to itself, with the first item that no thread has taken and then the part's end.
_PART_WORDS = LINE // _WORD
# The numbers that `Shares.task` puts before a kernel's arrays.
_HEADER = 9


class Shares:
    """Some items of a kernel. ``arguments`` are the addresses of its run-time arguments and of its arrays."""

    def __init__(
        self, kernel: jit.Function, arguments: Sequence[int], items: range, workers: int, least: int
    ) -> None:
        self.workers, self.member = workers, _member(len(arguments) - 1)
        self._parts = (ctypes.c_int64 * (workers * _PART_WORDS))()
        ends = [items.start + len(items) * part // workers for part in range(workers + 1)]
        self._parts[::_PART_WORDS], self._parts[1::_PART_WORDS] = ends[:-1], ends[1:]
        self._common = kernel.address, ctypes.addressof(self._parts), workers, least, *arguments

    def task(
        self, scratch: int, number: int = 0, pitch: int = 0, ask_number: int = 0
    ) -> "ctypes.Array[ctypes.c_int64]":
        """The argument of `member`, for the thread of that ``number``.

        Or for all: then each calls the C function ``ask_number``, and their scratches are ``pitch`` apart.
        """
        numbers = scratch, number, pitch, ask_number, *self._common
        return (ctypes.c_int64 * len(numbers))(*numbers)


@functools.cache
def _member(count: int) -> jit.Function:
    """What each thread runs. It takes half of what is left of a part, so that all finish together."""
    chosen = target.native()._replace(quick=True)  # It has no vectors, so one serves every kernel.
    b = VectorBuilder(chosen, 1)
    numbers = [b.load(b.parameters[0] + _WORD * at, I64) for at in range(_HEADER + count)]
    scratch, given, pitch, ask_number, kernel, parts, workers, least, runtime_args, *arrays = numbers
    own = b.variable(given)
    with b.when(ask_number.differs(0)):
        own.set(b.call(ask_number, [], I32).to(I64))
    number = own.get()
    with b.when(number < workers):
        for turn in b.loop(0, workers):
            counter = parts + (number + turn) % workers * LINE
            end = b.load(counter + _WORD, I64)
            for _ in b.loop(b.fetch_add(counter, 0), end, least):
                left = end - b.fetch_add(counter, 0)
                with b.when(left > 0):
                    rest = runtime_args, end, counter, b.maximum(least, left // 2)
                    b.call(kernel, [*arrays, scratch + number * pitch, *rest])
    return jit.Function(b.finish(), chosen, 1)
