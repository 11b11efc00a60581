"""The one problem that every im2col and col2im becomes.

The image is ``[*planes, *spatial]`` and the columns are ``[*planes, *taps, *windows]``. A plane is any
dimension that both have: batch axes, channels, a complex number's two parts. Layouts, flips and slices are
only strides, all in bytes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from patchfold.core.dtypes import DType
from patchfold.core.geometry import Axis
from patchfold.core.parsing import PadMode
from patchfold.core.view import MAX_ALIGNMENT, Device
from patchfold.operators.columns.arithmetic import Arithmetic

# In the order of a kernel's pointers.
OPERANDS = ("image", "cols", "weights", "bias")
# Among a call's arrays, where the source is the first and the result the last.
WEIGHTS, BIAS = 1, 2


class Plane(NamedTuple):
    size: int
    image: int
    cols: int
    bias: int = 0


class Span(NamedTuple):
    """A spatial axis, with the strides along it."""

    axis: Axis
    image: int
    tap: int
    window: int
    weight: int = 0


class Operand(NamedTuple):
    dtype: DType
    offset: int = 0  # from the view's address to the problem's element 0
    misalignment: int = 0  # of the view's address
    on_host: bool = True
    fresh: bool = False
    taper: str | None = None  # the name of weights, which then lie between 1e-25 and 1


class Problem(NamedTuple):
    planes: tuple[Plane, ...]
    spans: tuple[Span, ...]
    image: Operand
    cols: Operand
    device: Device
    pad_mode: PadMode = "constant"
    pad_value: bytes = b""  # im2col: one element, in native order
    arithmetic: Arithmetic | None = None  # col2im
    weights: Operand | None = None
    bias: Operand | None = None
    algorithm: str = "auto"

    @property
    def folds(self) -> bool:
        """Whether it is a col2im."""
        return self.arithmetic is not None

    @property
    def accumulates(self) -> bool:
        return self.arithmetic is not None and self.arithmetic.accumulate

    @property
    def result(self) -> str:
        return "image" if self.folds else "cols"

    @property
    def image_elements(self) -> int:
        count = 1
        for plane in self.planes:
            count *= plane.size
        for span in self.spans:
            count *= span.axis.size
        return count

    @property
    def cols_elements(self) -> int:
        count = 1  # Planners ask a dozen times, and plain loops are twice as quick as `math.prod`.
        for plane in self.planes:
            count *= plane.size
        for span in self.spans:
            count *= span.axis.kernel * span.axis.windows
        return count

    @property
    def image_bytes(self) -> int:
        return self.image_elements * self.image.dtype.itemsize

    @property
    def cols_bytes(self) -> int:
        return self.cols_elements * self.cols.dtype.itemsize

    def operands(self) -> dict[str, Operand]:
        """Those that it has, by name."""
        return {name: operand for name in OPERANDS if (operand := getattr(self, name))}

    def position(self, name: str) -> int:
        """Of an operand among the call's arrays."""
        return {self.result: -1, "weights": WEIGHTS, "bias": BIAS}.get(name, 0)

    def part(self, dim: int, elements: range, windows: range, taps: range) -> "Problem":
        """The problem of some of one axis."""
        span = self.spans[dim]
        spans = (
            *self.spans[:dim],
            span._replace(axis=span.axis.part(elements, windows, taps)),
            *self.spans[dim + 1 :],
        )
        cols = windows.start * span.window + taps.start * span.tap
        return self._replace(spans=spans)._shifted(
            elements.start * span.image, cols, taps.start * span.weight, 0
        )

    def some_planes(self, dim: int, kept: range) -> "Problem":
        plane = self.planes[dim]
        planes = (*self.planes[:dim], plane._replace(size=len(kept)), *self.planes[dim + 1 :])
        image, cols, bias = (kept.start * stride for stride in plane[1:])
        return self._replace(planes=planes)._shifted(image, cols, 0, bias)

    def _shifted(self, *offsets: int) -> "Problem":
        shifts = dict(zip(OPERANDS, offsets, strict=True))
        changes: dict[str, Any] = {
            name: each._replace(offset=each.offset + shifts[name]) for name, each in self.operands().items()
        }
        return self._replace(**changes)

    def alignment(self, name: str) -> int:
        """The largest power of two, up to `MAX_ALIGNMENT`, that divides the address of every element."""
        operand = getattr(self, name)
        strides = (stride for count, stride in zip(*self.dimensions(name), strict=True) if count > 1)
        return math.gcd(MAX_ALIGNMENT, operand.misalignment + operand.offset, *strides)

    def dimensions(self, name: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape and strides of an operand."""
        if name == "image":
            pairs = [(p.size, p.image) for p in self.planes] + [(s.axis.size, s.image) for s in self.spans]
        elif name == "cols":
            pairs = [(p.size, p.cols) for p in self.planes]
            pairs += [(s.axis.kernel, s.tap) for s in self.spans]
            pairs += [(s.axis.windows, s.window) for s in self.spans]
        elif name == "weights":
            pairs = [(s.axis.kernel, s.weight) for s in self.spans]
        else:
            pairs = [(p.size, p.bias) for p in self.planes]
        counts, strides = zip(*pairs, strict=True) if pairs else ((), ())
        return counts, strides

    def moved(self, name: str, operand: Operand, strides: Sequence[int]) -> "Problem":
        """The problem with one operand somewhere else; ``strides`` are in the order of `dimensions`."""
        rest: Iterator[Any] = iter(strides)
        planes, spans = self.planes, self.spans
        if name != "weights":
            planes = tuple(plane._replace(**{name: next(rest)}) for plane in planes)
        for field in {"image": ["image"], "cols": ["tap", "window"], "weights": ["weight"], "bias": []}[name]:
            spans = tuple(span._replace(**{field: next(rest)}) for span in spans)
        changes: dict[str, Any] = {name: operand}
        return self._replace(planes=planes, spans=spans, **changes)
