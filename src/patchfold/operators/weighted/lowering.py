"""From a checked call's arrays to the problems of its stages, which a backend prepares."""

import math
from typing import Any

from patchfold.core import forking
from patchfold.core.dtypes import DType
from patchfold.core.geometry import Axis, place
from patchfold.core.protocols import Launch
from patchfold.core.view import MAX_ALIGNMENT, ArraySignature, contiguous_strides
from patchfold.core.window import Shape
from patchfold.operators.weighted.options import Sizes, WeightedOptions
from patchfold.operators.weighted.problem import Argument, Kind, Operand, Problem, Signatures, Span


class Call:
    """``signatures`` are in the call's order, by their roles."""

    def __init__(self, options: WeightedOptions, backend: str, signatures: Signatures) -> None:
        self.options, self.backend = options, backend
        self.arguments = {role: Argument(at, each) for at, (role, each) in enumerate(signatures.items())}
        self._workspace, image = len(signatures), signatures["image"]
        if not options.probabilities:
            self.arguments.pop("probabilities", None)
        self.sizes, self.axes = Sizes.of(options, image.shape), place(options.plain_window, image.shape)
        self.weights = self.sizes.split(signatures["weights"].shape)
        self.spans = tuple(map(self._span, self.axes, options.upsample))
        family = "cpu" if backend == "cpu" else "gpu"
        self.device: Any = forking.load(f"patchfold.operators.weighted.{family}.backend")

    def stage(self, kind: Kind, arguments: dict[str, Argument], **changes: Any) -> Launch:
        """``changes`` are fields of the problem. The backend may first give the arrays other strides."""
        options, sizes, groups = self.options, self.sizes, self.weights.groups

        def problem(signatures: Signatures) -> Problem:
            return Problem(
                kind=kind,
                operands={role: self._operand(role, each) for role, each in signatures.items()},
                batch=sizes.batch,
                groups=groups,
                channels=sizes.channels // groups,
                spans=self.spans,
                pad_mode=options.window.pad_mode,
                softmax=options.softmax and kind == "conv",
                scale=options.scale,
                batch_periods=sizes.batch,
                periods=sizes.windows,
            )._replace(**changes)

        launch: Launch = self.device.prepare(problem, arguments, self.backend)
        return launch

    def in_workspace(self, shape: Shape, dtype: DType, after: Argument | None = None) -> Argument:
        offset = math.prod(after.signature.shape) * dtype.itemsize if after else 0
        strides, device = contiguous_strides(shape, dtype.itemsize), self.arguments["image"].signature.device
        signature = ArraySignature(shape, strides, dtype, device, offset % MAX_ALIGNMENT)
        return Argument(self._workspace, signature, offset)

    def _span(self, axis: Axis, upsample: int) -> Span:
        shape = axis.kernel, axis.stride, axis.dilation, upsample
        if self.options.clamped:
            return Span(*shape, axis.kernel // 2 * axis.dilation, True, False, True, axis.size, axis.size)
        return Span(*shape, axis.before, False, axis.padded, axis.near, axis.size, axis.windows)

    def _operand(self, role: str, signature: ArraySignature) -> Operand:
        shape, dtype, window = signature.shape, signature.dtype, self.options.window
        strides = [stride if count > 1 else 0 for count, stride in zip(shape, signature.strides, strict=True)]
        phase: Shape = ()
        if role in ("image", "outputs"):
            batch, inner, spatial = window.split(strides)
            channels = self.sizes.channels // self.weights.groups
            group = inner * channels * (self.weights.groups > 1)
            inner = inner if channels > 1 else 0
        else:
            batch, group, inner, phase, spatial = self.sizes.split(strides)
        if role == "image":
            phase = (0,) * window.rank
        elif not phase:
            pairs = list(zip(spatial, self.options.upsample, strict=True))
            phase = tuple(stride if upsample > 1 else 0 for stride, upsample in pairs)
            spatial = tuple(stride * upsample for stride, upsample in pairs)
        return Operand(dtype, signature.misalignment, batch, group, inner, spatial, phase)
