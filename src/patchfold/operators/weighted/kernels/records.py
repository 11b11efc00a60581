"""Store a block's correlations through shared memory, where the taps of an output lie together.

A thread has a few taps of each of its outputs. Stored directly, each would be a part of a sector of its own.
"""

from collections.abc import Sequence
from typing import Any

from patchfold.codegen.affine import Affine
from patchfold.codegen.values import F32, I32, U32, Condition, Index, Value
from patchfold.operators.weighted.kernels.arrays import Array, Memory, Store
from patchfold.operators.weighted.kernels.threads import Grid, Thread

# No offset is this, since offsets are 32 bits wide and stay clear of the ends.
_NOWHERE = -(2**31) + 1


class Records:
    """A record is the taps of one output. The block must have all parts of its sites."""

    def __init__(
        self, memory: Memory, grid: Grid, thread: Thread, lane: Index, targets: int, taps: int
    ) -> None:
        b: Any = memory.b
        self.b = b
        self.memory, self.grid, self.thread, self.lane, self.taps = memory, grid, thread, lane, taps
        self.count = targets * grid.block_sites
        self.pitch = taps | 1  # Records then start in different banks.
        self.values, self.starts = b.shared(self.count * self.pitch), b.shared(self.count)
        self.used = False

    def store(
        self,
        array: Array,
        starts: Sequence[tuple[Affine, Condition]],
        entries: Sequence[tuple[int, Affine, Condition, Value]],
    ) -> None:
        """Each target has its offset and whether it exists; each entry its target, tap, validity, value."""
        b, sites, site = self.b, self.grid.block_sites, self.thread.local_site
        if self.used:
            b.barrier()
        self.used = True
        with b.when(b.value(self.thread.local_part).equals(0)):
            for target, (start, exists) in enumerate(starts):
                self.starts.set(
                    b.value(target * sites + site),
                    b.select(exists, b.value(start.value), _NOWHERE).bits_as(U32),
                )
        for target, tap, valid, value in entries:
            with b.when(valid):
                self.values.set(
                    b.value((tap + (target * sites + site) * self.pitch).value), value.bits_as(U32)
                )
        b.barrier()
        threads, total = sites * self.grid.block_parts, sites * self.taps
        for first in range(0, total, threads):
            with b.when(first + threads <= total or self.lane + first < total):
                record, tap_at = (
                    b.value(self.lane + first) // self.taps,
                    b.value(self.lane + first) % self.taps,
                )
                for target in range(len(starts)):
                    offset = self.starts.get(record + target * sites).bits_as(I32)
                    value = self.values.get((record + target * sites) * self.pitch + tap_at).bits_as(F32)
                    place = Affine.of(tap_at) * array.inner + offset
                    self.memory.store(array, [Store(place, (value,), offset.differs(_NOWHERE))])
