"""A call as kernels see it: counts and byte strides, with no layouts, broadcasts or array library left."""

import math
from typing import Any, Literal, NamedTuple

from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.dtypes import DType
from patchfold.core.view import ArraySignature
from patchfold.core.window import Shape

Kind = Literal["conv", "transpose", "correlation"]
# By their roles, which `Problem` lists.
Signatures = dict[str, ArraySignature]
RESULTS = {"conv": ("outputs",), "transpose": ("image",), "correlation": ("weights", "probabilities")}


class Argument(NamedTuple):
    """One of a call's arrays, or a part of its workspace."""

    position: int
    signature: ArraySignature
    offset: int = 0


class Span(NamedTuple):
    """One spatial axis. Output ``window·upsample + phase`` has its tap ``k`` at ``start + k·dilation``.

    A window starts at ``window·stride - before``, unless it is ``clamped``.
    """

    kernel: int
    stride: int
    dilation: int
    upsample: int
    before: int
    clamped: bool
    padded: bool  # some tap lies outside the image
    near: bool  # the padding is shorter than the image
    size: Any  # an int to a planner, and a `Value` in a kernel
    windows: Any

    def at_run_time(self) -> "Span":
        return self._replace(size=RuntimeArg(self.size), windows=RuntimeArg(self.windows))

    @property
    def spacing(self) -> int:
        """Between the nearest windows that have elements in common."""
        return self.dilation // math.gcd(self.stride, self.dilation)


class Operand(NamedTuple):
    """Its strides are 0 where it broadcasts."""

    dtype: DType
    misalignment: int
    batch: Shape
    group: int
    inner: int  # between the channels of a group, or between taps
    spatial: Shape  # between elements, or between windows
    phase: Shape

    @property
    def is_interleaved(self) -> bool:
        """Whether its channels or taps lie closer together than its neighbours in space."""
        along = min((abs(each) for each in (*self.spatial, *self.phase) if each), default=math.inf)
        return 0 < (abs(self.inner) or abs(self.group)) < along


class Problem(NamedTuple):
    """A correlation with "logits" passes through their softmax. It may also, or only, store "probabilities".

    A correlation is summed over the batch entries and the windows that are a whole number of periods apart.
    """

    kind: Kind
    operands: dict[str, Operand]  # "image", "outputs", "weights", "logits" and "probabilities"
    batch: Shape
    groups: int
    channels: int  # of a group
    spans: tuple[Span, ...]
    pad_mode: str
    softmax: bool  # of a conv's weights
    scale: float
    batch_periods: Shape
    periods: Shape

    @property
    def dtype(self) -> DType:
        """Of the image and the outputs, if there are any."""
        return self.leading.dtype

    @property
    def windowed(self) -> str:
        """The operand that is read once for each tap."""
        return "outputs" if self.kind == "transpose" else "image"

    @property
    def leading(self) -> Operand:
        """The operand with the most loads. Work is ordered as it lies."""
        return self.operands.get(self.windowed) or self.operands["logits"]

    @property
    def written(self) -> tuple[str, ...]:
        return tuple(role for role in RESULTS[self.kind] if role in self.operands)

    @property
    def repeats(self) -> bool:
        """Whether some padding repeats elements."""
        return self.pad_mode not in ("constant", "ignore") and any(span.padded for span in self.spans)

    @property
    def extents(self) -> Shape:
        """Of the elements or windows that have a result."""
        return tuple(span.size for span in self.spans) if self.kind == "transpose" else self.periods

    @property
    def taps(self) -> int:
        return math.prod(span.kernel for span in self.spans)

    @property
    def weight_count(self) -> int:
        """If none were broadcast."""
        outputs = math.prod(int(span.windows) * span.upsample for span in self.spans)
        return math.prod(self.batch) * self.groups * self.taps * outputs

    @property
    def is_summed(self) -> bool:
        return self.batch_periods != self.batch or self.periods != tuple(span.windows for span in self.spans)


class Total(NamedTuple):
    """The last step of a summed correlation: adding up partial sums. Strides are in bytes."""

    dtypes: tuple[DType, DType]  # of the terms and of the result
    kept: tuple[tuple[int, int, int], ...]  # a count, and its stride in each
    summed: tuple[tuple[int, int], ...]  # a count, and its stride in the terms
