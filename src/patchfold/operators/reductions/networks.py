"""Selection by minima and maxima alone, for several overlapping windows at once.

Taps that windows share are sorted once. After each merge, only the entries that can still have the wanted
rank go on (Adams, "Fast median filters using separable sorting networks", 2021):

    rows      0 1 2 3 4 5 6 7
    all four        * *            sorted, and merged with
    a pair      * * . .            these, and then for each window with
    one       * . . . .            its last row

Nothing is emitted until a result needs it, so the unused half of a comparison costs nothing.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from patchfold.codegen.values import Builder, Value

Tap: TypeAlias = tuple[int, ...]
Window: TypeAlias = frozenset[Tap]


class Network:
    """Nodes are numbered. Taps are grouped by their place along ``axis``, on which the windows differ."""

    def __init__(self, b: Builder, read: Callable[[Tap], Value], axis: int) -> None:
        self.b, self.read, self.axis = b, read, axis
        self.numbers: dict[tuple[str, Tap], int] = {}
        self.nodes: list[tuple[str, Tap]] = []
        self.values: dict[int, Value] = {}

    def _node(self, operation: str, operands: Tap) -> int:
        if (node := (operation, operands)) not in self.numbers:
            self.numbers[node] = len(self.nodes)
            self.nodes.append(node)
        return self.numbers[node]

    def _ordered(self, left: int, right: int) -> list[int]:
        return [self._node(operation, (min(left, right), max(left, right))) for operation in ("min", "max")]

    def _merged(self, left: Sequence[int], right: Sequence[int]) -> list[int]:
        """Batcher's odd-even merge, for any two lengths."""
        if not left or not right:
            return [*left, *right]
        if len(left) == len(right) == 1:
            return self._ordered(left[0], right[0])
        (first, *evens), odds = (self._merged(left[at::2], right[at::2]) for at in (0, 1))
        pairs = min(len(evens), len(odds))
        middle = [node for pair in zip(odds, evens, strict=False) for node in self._ordered(*pair)]
        return [first, *middle, *odds[pairs:], *evens[pairs:]]

    def _sorted(self, taps: Window) -> list[int]:
        if len(taps) <= 1:
            return [self._node("tap", tap) for tap in taps]
        places = sorted({tap[self.axis] for tap in taps})
        if len(places) > 1:
            half = frozenset(tap for tap in taps if tap[self.axis] < places[len(places) // 2])
        else:
            half = frozenset(sorted(taps)[: len(taps) // 2])
        return self._merged(self._sorted(half), self._sorted(taps - half))

    def _selected(self, windows: Sequence[Window], rank: int, candidates: Sequence[int]) -> list[int]:
        """``windows`` hold the taps that are not yet among the sorted ``candidates``."""
        core = frozenset.intersection(*windows)
        merged, later = self._merged(candidates, self._sorted(core)), len(windows[0] - core)
        dropped = max(0, rank - later)
        if len(windows) == 1:
            return [merged[rank]]
        rest, half = [each - core for each in windows], len(windows) // 2
        kept = merged[dropped : rank + 1]
        return [
            node for part in (rest[:half], rest[half:]) for node in self._selected(part, rank - dropped, kept)
        ]

    def select(self, windows: Sequence[Window], rank: int) -> list[Value]:
        return [self._value(node) for node in self._selected(windows, rank, [])]

    def _value(self, node: int) -> Value:
        if node not in self.values:
            operation, operands = self.nodes[node]
            if operation == "tap":
                self.values[node] = self.read(operands)
            else:
                left, right = map(self._value, operands)
                self.values[node] = self.b.select(
                    left < right if operation == "min" else left > right, left, right
                )
        return self.values[node]
