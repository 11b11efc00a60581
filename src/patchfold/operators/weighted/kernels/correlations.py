"""Local correlation. A thread keeps the sums of a tile of outputs and a run of taps, over all channels.

With logits, the sums then pass through their softmax: p·(c − Σ p·c). That needs three numbers of each window,
which a site's threads exchange through shared memory. Where they cannot, one thread does all the runs twice.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from patchfold.codegen.affine import Affine
from patchfold.codegen.values import F32, U32, Condition, Index, Value, every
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
from patchfold.operators.weighted.kernels.records import Records
from patchfold.operators.weighted.kernels.softmax import Summary, bounded
from patchfold.operators.weighted.kernels.threads import Axis, Grid, Source, Target, Thread
from patchfold.operators.weighted.walks import Position


class Correlations(NamedTuple):
    grid: Grid
    axes: tuple[Axis, ...]
    channels: int
    unroll: int  # channels in each round of their loop
    # The sites of a warp start that loop at so many different places, to spread their loads over the banks.
    rotations: int
    groups: Index
    pad_mode: str
    scale: float
    # For each batch axis, and then each spatial one: None, or the period and the end of the loop that sums
    # it.
    summed: tuple[tuple[Index, Index] | None, ...]
    by_records: bool  # Results are stored through shared memory.
    image: Array | None
    outputs: Array | None
    weights: Array | None
    logits: Array | None
    probabilities: Array | None

    @property
    def runs(self) -> int:
        return math.prod(-(-axis.span.kernel // axis.tile.taps) for axis in self.axes)

    def emit(self, memory: Memory, block: Value, lane: Index) -> None:
        emitter = _Emitter(
            self, memory, Thread(memory.b, self.grid, self.axes, self.pad_mode, block, lane), lane
        )
        if self.logits is None:
            emitter.plain()
        else:
            (emitter.softmax_together if self.grid.parts == self.runs else emitter.softmax_alone)()


class _Entry(NamedTuple):
    """One tap of one output."""

    target: int
    tap: Affine
    valid: Condition
    inside: Condition


class _Window(NamedTuple):
    """Of some of a window's taps: the top logit, and the sums of the powers and of power·correlation."""

    top: Value
    total: Value
    moment: Value


class _Emitter:
    def __init__(self, schedule: Correlations, memory: Memory, thread: Thread, lane: Index) -> None:
        self.s, self.memory, self.b, self.thread = schedule, memory, memory.b, thread
        self.lane, self.targets = lane, thread.targets(thread.first)
        some = schedule.logits or schedule.image
        assert some is not None
        self.zero = zero_of(self.b, some.dtype)
        taps = math.prod(axis.span.kernel for axis in schedule.axes)
        self.records = (
            Records(memory, schedule.grid, thread, lane, len(self.targets), taps)
            if schedule.by_records
            else None
        )

    def plain(self) -> None:
        thread, taps = self.thread, self._first_taps(self.thread.part)
        run = thread.forward(thread.first, taps)
        entries = _entries(run)
        if not any(self.s.summed):
            self._store(self.s.weights, entries, self._correlate(run, thread.batch, self.targets))
            return
        sums = [Sum(self.b, self.zero) for _ in entries]
        for indices in self._repeats([*thread.batch, *(each.at for each in thread.first)]):
            batch, windows = indices[: len(thread.batch)], indices[len(thread.batch) :]
            first = [Position(at, each.phase) for at, each in zip(windows, thread.first, strict=True)]
            found = self._correlate(thread.forward(first, taps), batch, thread.targets(first))
            for total, number in zip(sums, found, strict=True):
                total.set(tuple(old + new for old, new in zip(total.get(), number, strict=True)))
        self._store(self.s.weights, entries, [total.get() for total in sums])

    def softmax_together(self) -> None:
        entries, correlations, logits = self._run(self.thread.part)
        own, powers = self._summarise(entries, correlations, logits, [self._empty()] * len(self.targets))
        whole = self._exchanged(own) if self.s.runs > 1 else own
        factors = [self.b.exp(mine.top - each.top) for mine, each in zip(own, whole, strict=True)]
        self._finish(entries, correlations, powers, whole, factors)

    def softmax_alone(self) -> None:
        b, states = self.b, [Sum(self.b, self._empty()) for _ in self.targets]
        for part in b.loop(0, self.s.runs):
            windows, _ = self._summarise(*self._run(part), [_Window(*each.get()) for each in states])
            for state, window in zip(states, windows, strict=True):
                state.set(window)
        whole = [_Window(*each.get()) for each in states]
        for part in b.loop(0, self.s.runs):
            entries, correlations, logits = self._run(part)
            powers = [
                b.exp(logit - whole[entry.target].top) for entry, logit in zip(entries, logits, strict=True)
            ]
            self._finish(entries, correlations, powers, whole, [1.0] * len(whole))

    def _first_taps(self, part: Index) -> list[Affine]:
        taps: list[Affine] = []
        for axis in reversed(self.s.axes):
            runs = -(-axis.span.kernel // axis.tile.taps)
            taps.insert(0, Affine.of(part % runs if runs > 1 else 0) * axis.tile.taps)
            part = part // runs
        return taps

    def _repeats(self, starts: Sequence[Affine], dim: int = 0) -> Iterator[list[Affine]]:
        if dim == len(starts):
            yield []
            return
        summed = self.s.summed[dim]
        for at in self.b.loop(starts[dim].value, summed[1], summed[0]) if summed else [starts[dim]]:
            for rest in self._repeats(starts, dim + 1):
                yield [Affine.of(at), *rest]

    def _correlate(
        self, run: Sequence[Source], batch: Sequence[Affine], targets: Sequence[Target]
    ) -> list[Number]:
        """For each entry; 0 for one that is padding, or not valid."""
        s, b, image, outputs = self.s, self.b, self.s.image, self.s.outputs
        entries = _entries(run)
        if image is None or outputs is None:
            return [self.zero] * len(entries)
        sources = [image.at(image.plane(batch, self.thread.group), each.positions) for each in run]
        queries = [outputs.at(outputs.plane(batch, self.thread.group), each.positions) for each in targets]
        sums = [Sum(b, self.zero) for _ in entries]
        for channels in self._channels():
            values = [each.get() for each in sums]
            for channel in channels:
                own = [self.memory.load(outputs, each + channel * outputs.inner) for each in queries]
                loaded = (self.memory.load(image, each + channel * image.inner) for each in sources)
                pairs = (
                    (own[term.target], value)
                    for each, value in zip(run, loaded, strict=True)
                    for term in each.terms
                )
                values = [multiply_add(b, *pair, total) for pair, total in zip(pairs, values, strict=True)]
            for total, value in zip(sums, values, strict=True):
                total.set(value)
        return [
            tuple(
                b.select(every((entry.valid, entry.inside)), part, 0) for part in scaled(total.get(), s.scale)
            )
            for entry, total in zip(entries, sums, strict=True)
        ]

    def _channels(self) -> Iterator[list[Affine]]:
        s, thread = self.s, self.thread
        rounds, rest = divmod(s.channels, s.unroll)
        for at in self.b.loop(0, rounds):
            if s.rotations > 1:
                record = (thread.first[-1].at * s.groups + thread.group).value
                at = (
                    at
                    + (thread.local_part if s.grid.parts_first else record * s.rotations // 8) % s.rotations
                ) % rounds
            yield [Affine.of(at) * s.unroll + channel for channel in range(s.unroll)]
        if rest:
            yield [Affine.of(channel) for channel in range(s.channels - rest, s.channels)]

    def _run(self, part: Index) -> tuple[list[_Entry], list[Value], list[Value]]:
        """A run's entries, with their correlations and logits."""
        run, array = self.thread.forward(self.thread.first, self._first_taps(part)), self.s.logits
        assert array is not None
        entries, logits = _entries(run), []
        correlations = [number for (number,) in self._correlate(run, self.thread.batch, self.targets)]
        for entry in entries:
            (logit,) = self.memory.load(array, self._offset(array, entry), entry.valid)
            counts = every((entry.valid, self.s.pad_mode != "ignore" or entry.inside))
            logits.append(self.b.select(counts, bounded(self.b, logit), -math.inf))
        return entries, correlations, logits

    def _empty(self) -> _Window:
        return _Window(*Summary.empty(self.b, self.zero[0]), self.zero[0])

    def _summarise(
        self,
        entries: Sequence[_Entry],
        correlations: Sequence[Value],
        logits: Sequence[Value],
        earlier: Sequence[_Window],
    ) -> tuple[list[_Window], list[Value]]:
        """Each target's window so far, and each entry's power."""
        windows, powers = [], dict[int, Value]()
        for target, (top, total, moment) in enumerate(earlier):
            own = [at for at, entry in enumerate(entries) if entry.target == target]
            summary, factor, found = Summary(top, total).extended(self.b, [logits[at] for at in own])
            powers |= zip(own, found, strict=True)
            moment = moment * factor
            for at in own:
                moment = self.b.fma(powers[at], correlations[at], moment)
            windows.append(_Window(*summary, moment))
        return windows, [powers[at] for at in range(len(entries))]

    def _exchanged(self, own: Sequence[_Window]) -> list[_Window]:
        """Merged over the site's parts, in the same order in each."""
        b: Any = self.b
        grid, thread = self.s.grid, self.thread
        threads = grid.block_sites * grid.block_parts
        shared = b.shared(3 * len(own) * threads)

        def place(target: int, field: int, part: Index) -> Value:
            index: Value = b.value(
                (3 * target + field) * threads + part * grid.block_sites + thread.local_site
            )
            return index

        for target, window in enumerate(own):
            for field, value in enumerate(window):
                shared.set(place(target, field, thread.local_part), value.bits_as(U32))
        b.barrier()
        merged = []
        for target in range(len(own)):
            tops, totals, moments = (
                [shared.get(place(target, field, part)).bits_as(F32) for part in range(grid.parts)]
                for field in range(3)
            )
            summary, _, factors = Summary.empty(b, self.zero[0]).extended(b, tops)
            total = moment = self.zero[0]
            for factor, part_total, part_moment in zip(factors, totals, moments, strict=True):
                total, moment = b.fma(factor, part_total, total), b.fma(factor, part_moment, moment)
            merged.append(_Window(summary.top, total, moment))
        return merged

    def _finish(
        self,
        entries: Sequence[_Entry],
        correlations: Sequence[Value],
        powers: Sequence[Value],
        windows: Sequence[_Window],
        factors: Sequence[Value | float],
    ) -> None:
        """A target's powers times its factor are relative to its window's top."""
        reciprocals = [Summary(each.top, each.total).reciprocal(self.b) for each in windows]
        means = [each.moment * reciprocal for each, reciprocal in zip(windows, reciprocals, strict=True)]
        factors = [reciprocal * factor for reciprocal, factor in zip(reciprocals, factors, strict=True)]
        softmax = [power * factors[entry.target] for entry, power in zip(entries, powers, strict=True)]
        triples = zip(entries, softmax, correlations, strict=True)
        self._store(
            self.s.weights,
            entries,
            [(share * (value - means[entry.target]),) for entry, share, value in triples],
        )
        self._store(self.s.probabilities, entries, [(share,) for share in softmax])

    def _start(self, array: Array, target: int) -> Affine:
        return array.at(array.plane(self.thread.batch, self.thread.group), self.targets[target].positions)

    def _offset(self, array: Array, entry: _Entry) -> Affine:
        return self._start(array, entry.target) + entry.tap * array.inner

    def _store(self, array: Array | None, entries: Sequence[_Entry], numbers: Sequence[Number]) -> None:
        if array is None:
            return
        pairs = list(zip(entries, numbers, strict=True))
        if self.records:
            starts = [(self._start(array, at), each.exists) for at, each in enumerate(self.targets)]
            self.records.store(
                array, starts, [(each.target, each.tap, each.valid, number[0]) for each, number in pairs]
            )
            return
        guards = (every((entry.valid, self.targets[entry.target].exists)) for entry in entries)
        self.memory.store(
            array,
            [
                Store(self._offset(array, entry), number, guard)
                for (entry, number), guard in zip(pairs, guards, strict=True)
            ],
        )


def _entries(run: Sequence[Source]) -> list[_Entry]:
    return [_Entry(*term, source.inside) for source in run for term in source.terms]
