"""Emit the index arithmetic of padding: which element a padded position repeats, and the reverse.

A *position* counts from the image's first element, and a *cell* from the padding's.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import Builder, Index
from patchfold.codegen.walks import Lattice
from patchfold.core.geometry import Axis


class Window(NamedTuple):
    """An axis as kernels see it: the window's shape is compiled in, and the sizes need not be."""

    kernel: int
    stride: int
    dilation: int
    size: Index
    before: Index
    windows: Index
    near: bool = False  # the padding is shorter than the image, so it repeats no element twice on one side
    taps: "Index | None" = None  # if only so many of the first exist

    @staticmethod
    def of(axis: Axis, pad_mode: str) -> "Window":
        """With all sizes as run-time arguments."""
        sizes = RuntimeArg(axis.size), RuntimeArg(axis.before), RuntimeArg(axis.windows)
        return Window(axis.kernel, axis.stride, axis.dilation, *sizes, pad_mode != "constant" and axis.near)

    @property
    def extent(self) -> int:
        return self.dilation * (self.kernel - 1) + 1

    @property
    def reach(self) -> Index:
        return (self.windows - 1) * self.stride + self.extent

    @property
    def lattice(self) -> Lattice:
        lattice = Lattice.of(self.kernel, self.stride, self.dilation, self.windows)
        return lattice if self.taps is None else lattice._replace(kernel=self.taps)

    @property
    def tap_step(self) -> int:
        """Between the taps that reach one cell."""
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def window_step(self) -> int:
        """Between the windows that reach one cell."""
        return self.dilation // math.gcd(self.stride, self.dilation)

    @property
    def most_taps(self) -> int:
        """That can reach one cell."""
        return -(-self.kernel // self.tap_step)


def period(b: Builder, size: Index, pad_mode: str) -> Index:
    if pad_mode == "reflect":
        return b.maximum(2 * size - 2, 1)
    return 2 * size if pad_mode == "symmetric" else size


def _images(position: Index, size: Index, pad_mode: str) -> tuple[Index, Index]:
    """Where the two ends of the image map a position to."""
    if pad_mode == "wrap":
        return position - size, position + size
    edge = int(pad_mode == "symmetric")
    return -edge - position, 2 * size - (2 - edge) - position


def source(b: Builder, position: Index, size: Index, pad_mode: str, near: bool = False) -> Index:
    """The element that a position repeats, under a mode other than "constant"."""
    if pad_mode == "edge":
        return b.minimum(b.maximum(position, 0), size - 1)
    if near:
        low, high = _images(position, size, pad_mode)
        below, above = (high, low) if pad_mode == "wrap" else (low, high)
        return b.select(position < 0, below, b.select(position < size, position, above))
    element = b.variable(b.value(position))
    with b.when((position < 0) | (position >= size)):  # Keeps the division off the interior.
        length = period(b, size, pad_mode)
        _, phase = b.floor_divmod(b.value(position), length)
        element.set(b.select(phase < size, phase, length - phase - int(pad_mode == "symmetric")))
    return element.get()


def cells(
    b: Builder, element: Sequence[Index], axes: Sequence[Window], pad_mode: str
) -> Iterator[list[Index]]:
    """Loop over the cells whose sums belong to an element, in row-major order."""
    if pad_mode == "constant" or not axes:
        yield [position + axis.before for position, axis in zip(element, axes, strict=True)]
        return
    for cell in mirrors(b, element[0], axes[0], pad_mode):
        # Skipping the cells that no tap reaches keeps wide, sparse paddings from multiplying across axes.
        first, stop = (0, 1) if axes[0].near else axes[0].lattice.steps(b, cell)
        with b.when(first < stop):
            for rest in cells(b, element[1:], axes[1:], pad_mode):
                yield [cell, *rest]


def mirrors(b: Builder, element: Index, axis: Window, pad_mode: str) -> Iterator[Index]:
    """Loop over the cells that repeat an element, its own included, in ascending order."""
    own = element + axis.before
    if pad_mode == "edge":
        yield from b.loop(
            b.select(element > 0, own, 0), b.select(element < axis.size - 1, own + 1, axis.reach)
        )
        return
    if axis.near:
        low, high = (image + axis.before for image in _images(element, axis.size, pad_mode))
        has_low, has_high = b.within(low, b.maximum(axis.before, 0)), (high > own) & (high < axis.reach)
        for side in b.loop(b.select(has_low, -1, 0), b.select(has_high, 2, 1)):
            yield b.select(side < 0, low, b.select(side > 0, high, own))
        return
    length = period(b, axis.size, pad_mode)
    if pad_mode == "wrap":
        yield from b.loop(own % length, axis.reach, length)
        return
    # Each period holds the element and its reflection; at the ends of "reflect" they are one cell.
    reflection = own + length - 2 * element - int(pad_mode == "symmetric")
    first, second = b.minimum(own % length, reflection % length), b.maximum(own % length, reflection % length)
    twice = b.select(first < second, 1, 0)
    for copy in b.loop(
        0, b.ceil_div(axis.reach - first, length) + twice * b.ceil_div(axis.reach - second, length)
    ):
        counted = b.value(copy)
        yield b.select((counted & twice).equals(0), first, second) + (counted >> twice) * length
