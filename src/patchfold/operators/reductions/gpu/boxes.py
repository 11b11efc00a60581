"""A box's minimum, maximum, sum or mean on a GPU: a sweep through the block's tile for each axis.

    taps      0 1 2 3 4 5 6 7 8 9 . . . . . .
    chunks    |  0  | |  1  | |  2  | |  3  |
    a strip   < < < = = = = = = = = = = =             < running totals away from the core, to the left
                < < = = = = = = = = = = = >           = the core, in which whole chunks are read as one total
                  < = = = = = = = = = = = > >         > running totals to the right
                    = = = = = = = = = = = > > >

So a window costs about three reads at any size. No tap is subtracted, so an infinity spoils only its windows.
"""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from patchfold.codegen.gpu.builder import Buffer, KernelBuilder
from patchfold.codegen.values import Index, dot
from patchfold.operators.reductions import tiles
from patchfold.operators.reductions.gpu.blocks import Block
from patchfold.operators.reductions.gpu.box_planning import Layout, Sweep
from patchfold.operators.reductions.problem import Problem
from patchfold.operators.reductions.states import State, States
from patchfold.operators.reductions.tiles import Area
from patchfold.operators.reductions.windows import along

# From a tap's number, counted from a strip's first.
Read: TypeAlias = Callable[[Index], State]

# Loads of a long core that are in flight together.
_LOADS = 16


class Boxes(NamedTuple):
    problem: Problem
    buffers: tuple[Buffer, Buffer]
    layout: Layout

    def emit(self, b: KernelBuilder) -> None:
        problem, buffers, (lengths, source, sweeps, size) = self
        block = Block(b, problem, buffers, lengths, size)
        extents = tiles.cell_extents(problem.inner, lengths)
        if source:
            block.fill(source)
            b.barrier()
        for sweep in sweeps:
            extents[sweep.axis] = lengths[sweep.axis] // sweep.strip
            strips = _Strips(block, sweep, source)
            if sweep.totals:
                strips.store_totals(sweep.totals)
                b.barrier()
            strips.store_windows(extents, sweep is sweeps[-1])
            extents[sweep.axis], source = lengths[sweep.axis], sweep.results
            if source:
                b.barrier()
        if source:
            block.copy_out(source)


class _Strips:
    """Along the sweep's axis, a place numbers a strip and the chunk that it starts with."""

    def __init__(self, block: Block, sweep: Sweep, source: Area | None) -> None:
        self.block, self.states, self.sweep, self.source = block, block.states, sweep, source
        self.axis = block.problem.inner[sweep.axis]

    def _each(self, counts: Sequence[int]) -> Iterator[tuple[list[Index], list[Index], Read]]:
        """Loop over this thread's places, with the first window and the taps of each."""
        axis, strip, phases = self.sweep[:3]
        for is_inside in [False] if self.source else self.block.by_position():
            for place in self.block.places(counts):
                window, cell = list(place), list(place)
                window[axis] = place[axis] * strip
                if phases > 1:
                    window[axis] = place[axis] // phases * (strip * phases) + place[axis] % phases
                cell[axis] = window[axis] * self.axis.stride
                with _unrolling(self.block.b):
                    yield place, window, functools.partial(self._read, cell, is_inside)

    def _read(self, first: Sequence[Index], is_inside: bool, tap: Index) -> State:
        axis, area, by = self.sweep.axis, self.source, tap * self.axis.step
        if area:
            return self.block.load(area, dot(first, area.pitches), by * area.pitches[axis])
        return self.block.read(tiles.moved(first, axis, by), is_inside)

    def store_totals(self, totals: Area) -> None:
        for place, _, read in self._each(totals.extents):
            self.block.store(totals, place, along(self.states, read, 0, self.sweep.chunk))

    def store_windows(self, counts: Sequence[int], finishes: bool) -> None:
        block, sweep = self.block, self.sweep
        for place, first, read in self._each(counts):
            for at, state in enumerate(self._windows(place, read)):
                window = tiles.moved(first, sweep.axis, at * sweep.phases)
                if not sweep.results:
                    block.write(window, self.states.finished(state))
                elif finishes:
                    block.store(
                        sweep.results, window, (self.states.finished(state).to(sweep.results.kinds[0]),)
                    )
                else:
                    block.store(sweep.results, window, state)

    def _windows(self, place: Sequence[Index], read: Read) -> Iterator[State]:
        """A strip that is longer than its windows has a core for each part of it."""
        (_, strip, _, shift, *_), taps, known = self.sweep, self.axis.kernel, functools.cache(read)
        part = min(strip, -(-taps // shift))
        for first in range(0, strip, part):
            count = min(part, strip - first)
            own = _from(read if part == strip else known, first * shift)
            core = self._core(place, own, (count - 1) * shift)
            yield from _around(self.states, own, core, taps, count, shift)

    def _core(self, place: Sequence[Index], read: Read, start: int) -> State:
        sweep, states, taps, totals = self.sweep, self.states, self.axis.kernel, self.sweep.totals
        if not totals:
            return along(states, read, start, taps)
        first, pitch = dot(place, totals.pitches), sweep.phases * totals.pitches[sweep.axis]
        chunks = along(
            states, lambda at: self.block.load(totals, first, at * pitch), 1, sweep.whole_chunks + 1
        )
        ends = ((start, sweep.chunk), ((sweep.whole_chunks + 1) * sweep.chunk, taps))
        rest = [along(states, read, *each) for each in ends if each[0] < each[1]]
        return functools.reduce(states.combined, rest, chunks)


def _from(read: Read, first: int) -> Read:
    return lambda tap: read(tap + first)


def _around(states: States, read: Read, core: State, taps: int, count: int, shift: int) -> list[State]:
    """So many windows, from their core and running totals on either side of it."""
    reach = (count - 1) * shift
    earlier = itertools.accumulate(map(read, reversed(range(reach))), states.combined, initial=core)
    first, *others = list(earlier)[::-shift]
    later = list(itertools.accumulate(map(read, range(taps, taps + reach)), states.combined))
    return [first, *map(states.combined, others, later[shift - 1 :: shift])]


@contextlib.contextmanager
def _unrolling(b: KernelBuilder) -> Iterator[None]:
    before, b.unroll_loops = b.unroll_loops, _LOADS
    yield
    b.unroll_loops = before
