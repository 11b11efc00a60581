"""Emit the padding of a row of states in scratch, in vectors, from the row's own elements."""

from collections.abc import Sequence

from patchfold.codegen.values import Index, ceil_power_of_two
from patchfold.operators.reductions.cpu.slabs import Slabs
from patchfold.operators.reductions.cpu.spans import Span
from patchfold.operators.reductions.problem import Dimension
from patchfold.operators.reductions.states import State


class Padding:
    """What a span holds lies at ``address``, with room on either side. A vector has whole records."""

    def __init__(self, slabs: Slabs, axis: Dimension, address: Index, constant: State, lanes: int) -> None:
        self.slabs, self.b, self.reduction = slabs, slabs.b, slabs.states.reduction
        self.axis, self.address, self.constant = axis, address, constant
        self.records = ceil_power_of_two(max(1, lanes // axis.record))
        self.lanes = self.records * axis.record

    def add(self, span: Span) -> None:
        if self.reduction.pad_mode != "wrap":
            self._extend(0, span.low - span.first, -1)
        self._extend(span.held, span.stop - span.low - span.held, 1)

    def _extend(self, border: Index, count: Index, direction: int) -> None:
        """Outwards, a period at a time. Each repeats the one before, and overwrites that one's overshoot."""
        b, period = self.b, self._period(count)
        for done in b.loop(0, count, period):
            start = border + direction * done
            for at in b.loop(0, b.minimum(period, count - done), self.lanes):
                target = self._vector(start, at, direction)
                self.slabs.store(target, self._beyond(start, at, direction))

    def _period(self, count: Index) -> Index:
        if self.reduction.pad_mode == "reflect":
            return self.b.maximum(self.axis.size - self.axis.record, self.axis.record)
        return self.axis.size if self.reduction.pad_mode in ("symmetric", "wrap") else count

    def _vector(self, border: Index, distance: Index, direction: int) -> Index:
        """The address of the one that lies so far from a border, on one side of it."""
        first = border + distance if direction > 0 else border - distance - self.lanes
        return self.address + first * self.slabs.itemsize

    def _beyond(self, border: Index, distance: Index, direction: int) -> State:
        b, mode, record = self.b, self.reduction.pad_mode, self.axis.record
        if not self.reduction.repeats:
            return tuple(b.spread(each, self.lanes) for each in self.constant)
        if mode == "wrap":
            return self.slabs.load(self._vector(border - self.axis.size, distance, direction), self.lanes)
        if mode == "edge":
            address = self.address + (border - record * (direction > 0)) * self.slabs.itemsize
            return self._in_order(self.slabs.load(address, record), [0] * self.records)
        skipped = b.minimum(self.axis.size - record, record) if mode == "reflect" else 0
        mirrored = self.slabs.load(self._vector(border, distance + skipped, -direction), self.lanes)
        return self._in_order(mirrored, range(self.records)[::-1])

    def _in_order(self, state: State, records: Sequence[int]) -> State:
        picks = [each * self.axis.record + channel for each in records for channel in range(self.axis.record)]
        return tuple(self.b.shuffle([part], picks) for part in state)
