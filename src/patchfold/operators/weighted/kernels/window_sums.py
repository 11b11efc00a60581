"""Adaptive convolution and its transpose. A thread keeps the sums of a tile of positions and channels.

Each loaded value serves all of the tile's positions whose windows hold it, and each weight all its channels.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from patchfold.codegen.affine import Affine
from patchfold.codegen.values import Builder, Condition, Index, Value, every
from patchfold.operators.weighted.kernels.arrays import (
    Array,
    Memory,
    Number,
    Store,
    Sum,
    multiply_add,
    scaled,
    zero_of,
)
from patchfold.operators.weighted.kernels.softmax import Summary, bounded
from patchfold.operators.weighted.kernels.threads import Axis, Grid, Source, Term, Thread


class Channels(NamedTuple):
    """How a group's channels are cut into chunks."""

    total: int
    size: int  # of a chunk
    vector: int = 1
    interleaved: bool = False  # The chunks take turns, a vector each, so that their loads coalesce.

    @property
    def chunks(self) -> int:
        return -(-self.total // self.size)

    def of(self, b: Builder, chunk: Index) -> list[tuple[Affine, Condition]]:
        """Each channel, and whether it exists. One that does not is moved onto the last vector."""
        vectors, each = self.total // self.vector, self.size // self.vector
        step, spacing = (1, self.chunks) if self.interleaved else (each, 1)
        found = []
        for offset in range(0, each * spacing, spacing):
            at = Affine.of(chunk) * step + offset
            exists: Condition = True
            if (self.chunks - 1) * step + offset >= vectors:
                at, exists = Affine.of(b.minimum(at.value, vectors - 1)), at.value < vectors
            found += [(at * self.vector + within, exists) for within in range(self.vector)]
        return found


class WindowSums(NamedTuple):
    transposed: bool
    grid: Grid
    axes: tuple[Axis, ...]
    channels: Channels
    pad_mode: str
    softmax: bool
    scale: float
    source: Array
    weights: Array
    result: Array

    def emit(self, memory: Memory, block: Value, lane: Index) -> None:
        _Emitter(self, memory, Thread(memory.b, self.grid, self.axes, self.pad_mode, block, lane)).emit()


class _Emitter:
    def __init__(self, schedule: WindowSums, memory: Memory, thread: Thread) -> None:
        self.s, self.memory, self.b, self.thread = schedule, memory, memory.b, thread
        self.targets = thread.targets(thread.first, schedule.transposed)
        self.planes = {each.slot: each.plane(thread.batch, thread.group) for each in schedule[-3:]}
        self.zero = zero_of(self.b, schedule.source.dtype)

    def emit(self) -> None:
        b, channels = self.b, self.s.channels.of(self.b, self.thread.part)
        sums = [[Sum(b, self.zero) for _ in channels] for _ in self.targets]
        summaries = [Sum(b, Summary.empty(b, self.zero[0])) for _ in self.targets if self.s.softmax]
        for run in self.thread.runs(self.s.transposed):
            weights, values = self._weights(run), [[each.get() for each in row] for row in sums]
            for target, summary in enumerate(summaries):
                extended, factor = self._normalise(run, weights, target, Summary(*summary.get()))
                summary.set(extended)
                values[target] = [scaled(each, factor) for each in values[target]]
            self._accumulate(run, weights, channels, values)
            for row, new in zip(sums, values, strict=True):
                for each, value in zip(row, new, strict=True):
                    each.set(value)
        factors = [Summary(*each.get()).reciprocal(b) for each in summaries]
        self._store(channels, [[each.get() for each in row] for row in sums], factors)

    def _weights(self, run: Sequence[Source]) -> list[list[Number]]:
        """For each term of each source."""
        s, array = self.s, self.s.weights

        def load(source: Source, term: Term) -> Number:
            positions = source.positions if s.transposed else self.targets[term.target].positions
            offset = array.at(self.planes[array.slot], positions) + term.tap * array.inner
            return self.memory.load(array, offset, term.valid)

        return [[load(source, term) for term in source.terms] for source in run]

    def _normalise(
        self, run: Sequence[Source], weights: list[list[Number]], target: int, summary: Summary
    ) -> tuple[Summary, Value]:
        """Replaces a target's logits by their powers. Returns the new summary, and its sums' factor."""
        logits = {}
        for row, source in enumerate(run):
            for column, term in enumerate(source.terms):
                if term.target == target:
                    counts = every((term.valid, self.s.pad_mode != "ignore" or source.inside))
                    logits[row, column] = self.b.select(
                        counts, bounded(self.b, weights[row][column][0]), -math.inf
                    )
        summary, factor, powers = summary.extended(self.b, list(logits.values()))
        for (row, column), power in zip(logits, powers, strict=True):
            weights[row][column] = (power,)
        return summary, factor

    def _accumulate(
        self,
        run: Sequence[Source],
        weights: list[list[Number]],
        channels: Sequence[tuple[Affine, Condition]],
        sums: list[list[Number]],
    ) -> None:
        array = self.s.source
        for source, row in zip(run, weights, strict=True):
            start = array.at(self.planes[array.slot], source.positions)
            values = [self.memory.load(array, start + channel * array.inner) for channel, _ in channels]
            for (target, _, valid), weight in zip(source.terms, row, strict=True):
                valid = every((valid, source.inside))
                pairs = zip(values, sums[target], strict=True)
                sums[target] = [multiply_add(self.b, weight, value, total, valid) for value, total in pairs]

    def _store(
        self, channels: Sequence[tuple[Affine, Condition]], sums: list[list[Number]], factors: Sequence[Value]
    ) -> None:
        array, stores = self.s.result, []
        for at, (target, row) in enumerate(zip(self.targets, sums, strict=True)):
            start = array.at(self.planes[array.slot], target.positions)
            for (channel, exists), total in zip(channels, row, strict=True):
                number = scaled(scaled(total, factors[at]) if factors else total, self.s.scale)
                stores.append(Store(start + channel * array.inner, number, every((target.exists, exists))))
        self.memory.store(array, stores)
