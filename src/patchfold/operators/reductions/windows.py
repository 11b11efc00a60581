"""Emit the reduction of one window, or of a *strip* of neighbours that share taps."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

from patchfold.codegen.values import Index, Kind, Value, ceil_power_of_two
from patchfold.operators.reductions import variance
from patchfold.operators.reductions.networks import Network, Tap
from patchfold.operators.reductions.problem import Dimension
from patchfold.operators.reductions.states import State, States

# From the taps' numbers along each axis. A strip's later windows continue its first one's.
Read: TypeAlias = Callable[[Sequence[Index]], State]

# A network's code grows faster than its taps. At this size it compiles in about a second.
MOST_SORTED_TAPS = 125
# Taps of a row that are written out rather than looped over.
_UNROLLED = 16
# Likewise, runs of a footprint. Each takes up to 50 ms to compile.
_WRITTEN_RUNS = 16
# Floats that are added one after the other. In float32, the sum of so many drifts by less than 1e-5.
_CHAIN = 256


class Fold:
    """A state that a loop updates."""

    def __init__(self, states: States, first: State) -> None:
        self.states, self.parts = states, [states.b.variable(each) for each in first]

    def get(self) -> State:
        return tuple(part.get() for part in self.parts)

    def add(self, state: State) -> None:
        for part, value in zip(self.parts, self.states.combined(self.get(), state), strict=True):
            part.set(value)


def _sum(states: States, term: Callable[[Index], State], zero: State, count: Index, most: int) -> State:
    """Of ``count`` terms, which is at most ``most``. A long sum goes by blocks, and by blocks of those."""
    b, size = states.b, 1
    while size * _CHAIN < most:
        size *= _CHAIN

    def block(start: Index, stop: Index, step: int) -> State:
        fold = Fold(states, zero)
        for at in b.loop(start, stop, step, unroll=_UNROLLED if most <= _CHAIN else 1):
            fold.add(term(at) if step == 1 else block(at, b.minimum(at + step, stop), step // _CHAIN))
        return fold.get()

    return block(0, count, size)


def along(states: States, read: Callable[[Index], State], start: int, stop: int) -> State:
    """A range of taps along one axis, combined."""
    if states.kind.family == "float" and stop - start > _CHAIN:
        return _sum(states, lambda tap: read(start + tap), states.neutral(), stop - start, stop - start)
    fold = Fold(states, read(start))
    for tap in states.b.loop(start + 1, stop, unroll=_UNROLLED):
        fold.add(read(tap))
    return fold.get()


class Windows:
    """For any reduction and footprint. ``any_lane`` tells whether a condition holds somewhere in a vector."""

    def __init__(self, states: States, axes: Sequence[Dimension], any_lane: Callable[[Value], Value]) -> None:
        self.states, self.b, self.reduction, self.any_lane = states, states.b, states.reduction, any_lane
        self.kernel = [axis.kernel for axis in axes]

    def strip(self, read: Read, axis: int, count: int, sorts: bool) -> list[Value]:
        """The bits of each result."""
        name, reads = self.reduction.name, [functools.partial(_moved, read, axis, by) for by in range(count)]
        if name in ("sum", "mean") or self.reduction.sums_squares:
            return [self.states.finished(self._total(each, self._first(each))) for each in reads]
        if name in ("var", "std"):
            return list(map(self._variance, reads))
        if name in ("min", "max"):
            keys = list(map(self._extreme, reads))
        else:
            keys = self._by_network(read, axis, reads) if sorts else list(map(self._by_bisection, reads))
        if self.reduction.locates:
            return list(itertools.starmap(self._located, zip(reads, keys, strict=True)))
        return list(map(self.states.element, keys))

    def _taps(self, unrolled: int = _UNROLLED) -> Iterator[Sequence[Index]]:
        """Loop over them, in row-major order."""
        runs = self.reduction.runs
        for *outer, first, length in self._runs():
            for at in self.b.loop(0, length, unroll=unrolled):
                yield (*outer, first + at)
        if not runs:
            last = max((dim for dim, taps in enumerate(self.kernel) if taps > 1), default=0)
            for row in self.b.nest(self.kernel[:last]):
                for at in self.b.loop(0, self.kernel[last], unroll=unrolled):
                    yield (*row, at)

    def _runs(self) -> Iterator[Sequence[Index]]:
        """Loop over each one's first tap and length. Many come from a table, so that the code stays small."""
        rows = [(*run.first, run.length) for run in self.reduction.runs]
        if len(rows) <= _WRITTEN_RUNS:
            yield from rows
            return
        table, width = tuple(itertools.chain(*rows)), len(rows[0])
        for start in self.b.loop(0, len(table), width):
            yield [self.b.look_up(table, start + at) for at in range(width)]

    def _first(self, read: Read) -> State:
        return read(self.reduction.runs[0].first if self.reduction.runs else ())

    def _extreme(self, read: Read) -> Value:
        fold = Fold(self.states, self._first(read)[:1])
        for tap in self._taps():
            fold.add(read(tap))
        return fold.get()[0]

    def _total(self, term: Read, like: State) -> State:
        """Row by row, so that no sum is long."""
        zero = tuple(self.b.value(0, each) for each in like)
        return self._over_runs(term, zero) if self.reduction.runs else self._over_box(term, zero, ())

    def _over_box(self, term: Read, zero: State, row: Sequence[Index]) -> State:
        """Along the axes that ``row`` leaves open."""
        later = self.kernel[len(row) :]
        if all(taps == 1 for taps in later):
            return term(row)
        if all(taps == 1 for taps in later[1:]):
            return _sum(self.states, lambda at: term((*row, at)), zero, later[0], later[0])
        # As a value, the count keeps the rows from being written out.
        count = self.b.value(later[0]) if later[0] > 1 else 1
        return _sum(self.states, lambda at: self._over_box(term, zero, (*row, at)), zero, count, later[0])

    def _over_runs(self, term: Read, zero: State) -> State:
        rows = [(*run.first, run.length) for run in self.reduction.runs]
        table, width, longest = tuple(itertools.chain(*rows)), len(rows[0]), max(row[-1] for row in rows)

        def over_run(number: Index) -> State:
            looked_up = (self.b.look_up(table, number * width + at) for at in range(width))
            run: Sequence[Index] = rows[number] if isinstance(number, int) else list(looked_up)
            *outer, first, length = run
            return _sum(self.states, lambda at: term((*outer, first + at)), zero, length, longest)

        return _sum(self.states, over_run, zero, len(rows), len(rows))

    def _present(self, read: Read) -> Value:
        """One of the taps that take part."""
        found = self.b.variable(self._first(read)[0])
        for tap in self._taps(1) if self.states.counts else ():
            value, present = read(tap)
            found.set(self.b.select(present > 0, value, found.get()))
        return found.get()

    def _variance(self, read: Read) -> Value:
        pivot = self._present(read)
        return variance.of_window(
            self.states, pivot, lambda term, parts: self._total(lambda tap: term(read(tap)), (pivot,) * parts)
        )

    def _by_network(self, read: Read, axis: int, reads: Sequence[Read]) -> list[Value]:
        """It takes every tap for present. Where one is not, bisection does the work again."""
        b, reduction, known = self.b, self.reduction, functools.cache(read)
        taps = [(*run.first[:-1], run.first[-1] + at) for run in reduction.runs for at in range(run.length)]
        taps = taps or list(itertools.product(*map(range, self.kernel)))
        windows = [frozenset(_shifted(tap, axis, by) for tap in taps) for by in range(len(reads))]
        network = Network(b, lambda tap: known(tap)[0], axis)
        keys = network.select(
            windows,
            reduction.tap_count // 2 if reduction.name == "median" else reduction.rank % reduction.tap_count,
        )
        if self.states.is_float and not reduction.skips_nan:
            highest = network.select(windows, reduction.tap_count - 1)
            keys = [
                b.select(top.equals(self.states.nan), top, key)
                for top, key in zip(highest, keys, strict=True)
            ]
        if not reduction.has_gaps:
            return keys
        present = functools.reduce(
            Value.__and__, (known(tap)[1] for tap in sorted(frozenset.union(*windows)))
        )
        results = [b.variable(key) for key in keys]
        with b.when(self.any_lane(present.equals(0))):
            for result, each in zip(results, reads, strict=True):
                result.set(self._by_bisection(each))
        return [result.get() for result in results]

    def _by_bisection(self, read: Read) -> Value:
        """The greatest key that has no more taps below it than the rank, found bit by bit."""
        b, states, reduction, first = self.b, self.states, self.reduction, self._first(read)[0]
        least = reduction.tap_count.bit_length() + 1
        counter = Kind("int", max(first.kind.bits, ceil_power_of_two(least)))
        zero = b.constant(0, counter, first.lanes)
        count, top = b.variable(zero + (0 if states.counts else reduction.tap_count)), b.variable(first)
        spreads = states.is_float and not reduction.skips_nan
        for tap in self._taps(1) if spreads or states.counts else ():
            key, *rest = read(tap)
            top.set(b.maximum(top.get(), key))
            count.set(count.get() + (rest[0].to(counter) if states.counts else 0))
        key = self._narrowed(read, self._rank(count.get()), first, zero)
        return b.select(spreads and top.get().equals(states.nan), states.nan, key)

    def _narrowed(self, read: Read, rank: Index, like: Value, zero: Value) -> Value:
        """Each bit halves a range of keys. Once that holds one tap, the other bits need no counting."""
        b, states = self.b, self.states
        found, least = b.variable(b.value(states.lowest, like)), b.variable(b.value(states.highest, like))
        before, through = b.variable(zero), b.variable(zero + self.reduction.tap_count)  # taps, by the range
        for at in b.loop(0, states.bits):
            with b.when(self.any_lane(through.get() - before.get() > 1)):
                bit = b.constant(1, like.kind) << b.value(states.bits - 1 - at).to(like.kind)
                trial, below = found.get() + bit, b.variable(zero)
                for tap in self._taps():
                    below.set(b.select(read(tap)[0] < trial, below.get() + 1, below.get()))
                is_upper = below.get() <= rank
                found.set(b.select(is_upper, trial, found.get()))
                before.set(b.select(is_upper, below.get(), before.get()))
                through.set(b.select(is_upper, through.get(), below.get()))
        for tap in self._taps(1):
            key = read(tap)[0]
            least.set(b.select((key >= found.get()) & (key < least.get()), key, least.get()))
        return least.get()

    def _rank(self, count: Value) -> Index:
        b, rank = self.b, self.reduction.rank
        if self.reduction.name == "median":
            return count >> 1
        return b.maximum(count + rank if rank < 0 else b.minimum(count - 1, rank), 0)

    def _located(self, read: Read, key: Value) -> Value:
        b = self.b
        found = b.variable(b.value(-2, self._first(read)[-1]))  # until a tap holds the key
        for tap in self._taps():
            own, *rest = read(tap)
            holds = own.equals(key) & found.get().equals(-2) & (not self.states.counts or rest[0] > 0)
            found.set(b.select(holds, rest[-1], found.get()))
        return b.value(b.maximum(found.get(), -1))


def _shifted(tap: Sequence[Index], axis: int, by: int) -> Tap:
    padded = [*tap, *[0] * (axis + 1 - len(tap))]
    return (*padded[:axis], padded[axis] + by, *padded[axis + 1 :])  # type: ignore[arg-type]


def _moved(read: Read, axis: int, by: int, tap: Sequence[Index]) -> State:
    return read(_shifted(tap, axis, by))
