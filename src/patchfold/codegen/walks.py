"""Emit loops over the taps and windows that reach a cell: window·stride + tap·dilation = cell.

Both walks yield them in ascending window order, and take constants or run-time arguments.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple, cast

from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import Builder, Condition, Index, Value, every
from patchfold.core.geometry import Axis


class Contribution(NamedTuple):
    """Those that are written out share a tap and a window, and lie a known number of each beyond them."""

    tap: Index
    window: Index
    valid: Condition = True
    more_taps: int = 0
    more_windows: int = 0


class Spanning(NamedTuple):
    """Caffe's walk: try every window whose extent spans the cell. With dilation d, one in d is a hit."""

    extent: Index
    stride: Index
    dilation: Index
    windows: Index

    def contributions(self, b: Builder, cell: Index) -> Iterator[Contribution]:
        first = b.ceil_div(cell - self.extent + 1, self.stride)
        for window in b.loop(first, b.minimum(cell // self.stride + 1, self.windows)):
            distance = b.value(cell - window * self.stride)
            yield Contribution(distance // self.dilation, window, (distance % self.dilation).equals(0))


class Lattice(NamedTuple):
    """The GCD walk, which wastes no candidate.

    With g = gcd(stride, dilation) there is no solution unless g divides the cell. Then the taps are those
    congruent to (cell/g)·(dilation/g)⁻¹ modulo stride/g. No quotient of a negative number is used.
    """

    kernel: Index
    windows: Index
    common: Index
    tap_step: Index
    window_step: Index
    inverse: Index
    most: int  # that can reach a cell

    @staticmethod
    def of(kernel: int, stride: int, dilation: int, windows: Index) -> "Lattice":
        common = math.gcd(stride, dilation)
        tap_step, window_step = stride // common, dilation // common
        inverse = pow(window_step, -1, tap_step)
        return Lattice(kernel, windows, common, tap_step, window_step, inverse, -(-kernel // tap_step))

    def contributions(self, b: Builder, cell: Index) -> Iterator[Contribution]:
        """Loop over exactly the taps that reach a cell."""
        lowest = self._lowest(b, cell)
        first, stop = self._clipped(b, lowest)
        for rounds in b.loop(first, stop):
            steps = stop - 1 + first - rounds
            yield Contribution(lowest.tap + steps * self.tap_step, lowest.window - steps * self.window_step)

    def candidates(self, b: Builder, cell: Index, shift: int = 0) -> list[Contribution]:
        """Written out, every tap that could reach a cell, each with whether it does.

        If one of the steps is 1, the cell may be given as a number of strides, ``shift``, beyond another.
        """
        assert isinstance(self.tap_step, int)
        assert isinstance(self.window_step, int)
        lowest, found = self._lowest(b, cell), []
        for steps in reversed(range(self.most)):
            taps, windows = steps * self.tap_step, shift - steps * self.window_step
            valid = self._lands(b, lowest, taps, windows, steps)
            found.append(Contribution(lowest.tap, lowest.window, valid, taps, windows))
        return found

    def rotated(self, b: Builder, cell: Index) -> list[tuple[Contribution, Value]]:
        """The candidates, rotated so that at each place neighbouring cells have the same window.

        Each comes with whether it is early. The early ones, and then the others, are in ascending order.
        """
        lowest, most = self._lowest(b, cell), self.most
        last = b.value(b.maximum(lowest.window, 0)) // self.window_step % most
        found = []
        for place in range(most):
            steps = b.select(last < place, last + (most - place), last - place)
            taps, windows = steps * self.tap_step, -steps * self.window_step
            valid = self._lands(b, lowest, taps, windows, most - 1)
            found.append((Contribution(lowest.tap + taps, lowest.window + windows, valid), last < place))
        return found

    def _lands(self, b: Builder, lowest: Contribution, taps: Index, windows: Index, steps: int) -> Condition:
        """Whether there is a tap so far from the lowest, which is at most so many ``steps``."""
        surely = isinstance(self.kernel, int) and (steps + 1) * self.tap_step <= self.kernel
        in_kernel = surely or lowest.tap + taps < self.kernel
        return every((lowest.valid, in_kernel, b.within(lowest.window + windows, self.windows)))

    def solution(self, b: Builder, cell: Index) -> tuple[Index, Index, Index]:
        """The lowest tap, its window, which may be negative, and the number of taps from it on."""
        tap, _, exists, *_ = self._lowest(b, cell)
        taps = b.select(exists, b.ceil_div(self.kernel - tap, self.tap_step), 0)
        tap = b.minimum(tap, self.kernel - 1)
        window, _ = b.floor_divmod(b.value(cell // self.common - tap * self.window_step), self.tap_step)
        full = (
            _is_one(self.common)
            and isinstance(self.kernel, int)
            and self.kernel == self.most * cast("int", self.tap_step)
        )
        return tap, window, self.most if full else taps

    def steps(self, b: Builder, cell: Index) -> tuple[Index, Index]:
        """A range with as many rounds as taps reach the cell."""
        return self._clipped(b, self._lowest(b, cell))

    def _lowest(self, b: Builder, cell: Index) -> Contribution:
        """The solution with the lowest tap, whatever its window."""
        exists = _is_one(self.common) or b.value(cell % self.common).equals(0)
        units = cell // self.common
        if _is_one(self.tap_step):
            return Contribution(0, units, exists)
        tap = _times_modulo(b, units % self.tap_step, self.inverse, self.tap_step)
        if _is_one(self.window_step):
            return Contribution(tap, units // self.tap_step, exists)
        # Clamping a tap that does not exist keeps the product within the window's extent.
        rest = units - b.minimum(tap, self.kernel - 1) * self.window_step
        return Contribution(tap, b.select(rest < 0, -1, rest // self.tap_step), exists)

    def _clipped(self, b: Builder, lowest: Contribution) -> tuple[Index, Index]:
        """The steps from the lowest tap that stay among the taps and the windows."""
        tap, window, exists, *_ = lowest
        stop = b.minimum(
            b.ceil_div(self.kernel - tap, self.tap_step), b.ceil_div(window + 1, self.window_step)
        )
        return b.ceil_div(window - self.windows + 1, self.window_step), b.select(exists, stop, 0)


def classic_walk(algorithm: str, axis: Axis) -> Spanning | Lattice:
    """The walk of "gather" or "gcd", which like the originals read the geometry at run time."""
    if algorithm == "gather":
        return Spanning(*map(RuntimeArg, (axis.extent, axis.stride, axis.dilation, axis.windows)))
    lattice = Lattice.of(axis.kernel, axis.stride, axis.dilation, RuntimeArg(axis.windows))
    # Only compiled-in numbers can be multiplied past 31 bits without a wider type.
    return lattice if axis.stride**2 >= 2**31 else Lattice(*map(RuntimeArg, lattice[:-1]), lattice.most)  # type: ignore


def _is_one(number: Index) -> bool:
    return isinstance(number, int) and number == 1


def _times_modulo(b: Builder, residue: Index, factor: Index, modulus: Index) -> Index:
    if _is_one(factor):
        return residue
    if not isinstance(factor, int) or factor * modulus < 2 ** (b.index.bits - 1):
        return residue * factor % modulus
    # The product would overflow, so double and add; twice the modulus still fits an unsigned index.
    term = product = b.value(residue).to(b.index._replace(family="uint"))
    for bit in f"{factor:b}"[1:]:
        product = (product + product) % modulus
        if bit == "1":
            product = (product + term) % modulus
    return product.to(b.index)
