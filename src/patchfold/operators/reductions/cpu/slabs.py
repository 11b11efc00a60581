"""Emit loops over *slabs*: what a tile has at one place along an axis, as states in scratch.

A slab is dense, and its rows are whole cache lines. So most loops are flat, and know nothing of its shape.
"""

import functools
from collections.abc import Iterable, Iterator

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.values import Index
from patchfold.operators.reductions.states import State, States


class Slabs:
    """An address is that of a state's first part. Each further one lies ``plane`` bytes on."""

    def __init__(self, b: VectorBuilder, states: States, plane: Index) -> None:
        self.b, self.states, self.plane = b, states, plane
        self.itemsize = states.kind.bits // 8
        self.lanes = LINE // self.itemsize

    def load(self, address: Index, lanes: int | None = None) -> State:
        return tuple(
            self.b.load(address + part * self.plane, kind, lanes or self.lanes)
            for part, kind in enumerate(self.states.kinds)
        )

    def store(self, address: Index, state: State) -> None:
        for part, value in enumerate(state):
            self.b.store(address + part * self.plane, value)

    def combined(self, states: Iterable[State]) -> State:
        return functools.reduce(self.states.combined, states)

    def lines(self, size: Index) -> Iterator[Index]:
        return self.b.loop(0, size, LINE)

    def combine(self, target: Index, sources: Iterable[Index], size: Index) -> None:
        for at in self.lines(size):
            self.store(target + at, self.combined(self.load(each + at) for each in sources))

    def fill(self, target: Index, state: State, size: Index) -> None:
        for at in self.lines(size):
            self.store(target + at, tuple(self.b.spread(each, self.lanes) for each in state))
