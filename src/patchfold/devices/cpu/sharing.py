"""Share a kernel's items among threads. Each does a part of its own, and then helps with the others.

    items    | thread 0 ------->      | thread 1 ----------------| thread 2 ---------->   |
                                                                      thread 1 helps ^

Threads that worked side by side would often be the first to touch one huge page of a new result, and each
would clear a copy of it. PyTorch splits its work the same way, so a thread finds its part in its own cache.
"""

import functools
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import NamedTuple

from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import I32, I64
from patchfold.devices.cpu import jit

_WORD = 8
# The numbers of a thread's task that come before the kernel's arrays.
_HEADER = 9


class Split(NamedTuple):
    """A range of items in equal parts, as the threads find them at the start."""

    workers: int
    least: int  # that a thread takes at once
    parts: bytes  # a line for each, with the first item that no thread has taken and then the part's end

    @staticmethod
    def of(items: range, workers: int, least: int) -> "Split":
        ends = [items.start + len(items) * part // workers for part in range(workers + 1)]
        parts = (array("q", pair).tobytes().ljust(LINE, b"\0") for pair in pairwise(ends))
        return Split(workers, least, b"".join(parts))


class Shares:
    """One run of a kernel. ``arguments`` are the addresses of its run-time arguments and of its arrays."""

    def __init__(self, kernel: jit.Function, arguments: Sequence[int], split: Split) -> None:
        self.workers, least, parts = split
        self._member, self._parts = _member(len(arguments) - 1), array("q", parts)
        self._common = kernel.address, self._parts.buffer_info()[0], self.workers, least, *arguments

    def run(self, scratch: int, number: int) -> None:
        """Work as the thread of that number, until no item is left."""
        task = array("q", (scratch, number, 0, 0, *self._common))
        self._member.call(task.buffer_info()[0])

    def run_all(self, start: Callable[[int, int], None], ask_number: int, scratch: int, pitch: int) -> None:
        """``start`` runs a C function of one argument on every thread, whose scratches are ``pitch`` apart.

        Each thread learns its number from the C function ``ask_number``.
        """
        task = array("q", (scratch, 0, pitch, ask_number, *self._common))
        start(self._member.address, task.buffer_info()[0])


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
