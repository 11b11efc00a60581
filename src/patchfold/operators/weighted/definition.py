"""The weighted windows as operators: the three derivatives of Σ y[g,c,o]·w[g,k,o]·x[g,c,src(o,k)]."""

from collections.abc import Callable, Sequence
from typing import cast

from patchfold.core import dtypes, forking, symbolic
from patchfold.core.errors import GeometryError
from patchfold.core.operator import Arrays, CompiledOperator
from patchfold.core.protocols import Launch
from patchfold.core.view import ArrayType
from patchfold.core.window import Shape
from patchfold.operators.weighted import derivatives, portable
from patchfold.operators.weighted.options import (
    Sizes,
    WeightAxes,
    WeightedOptions,
    check_groups,
    check_outputs,
    check_types,
    check_weights,
    check_window,
)


class _Weighted(CompiledOperator[WeightedOptions]):
    options, numbers, autocasts = WeightedOptions, ("scale",), True
    # In the words of `Problem`: what its kernel computes, and what its inputs and results are to that.
    kind: str
    roles: tuple[str, ...]

    def keeps_type(self, options: WeightedOptions, name: str) -> bool:
        return options.wide and name == "weight"

    def compile(self, options: WeightedOptions, backend: str, signatures: Arrays) -> Launch:
        if backend == "reference":
            reference = forking.load("patchfold.operators.weighted.reference")
            return cast("Launch", reference.Reference(self.portable, options, signatures, len(self.inputs)))
        prepare = forking.load("patchfold.operators.weighted.compiling").prepare
        return cast(
            "Launch", prepare(self.kind, options, backend, dict(zip(self.roles, signatures, strict=True)))
        )


class _AdaptiveConv(_Weighted):
    name, kind, roles = "adaptive_conv", "conv", ("image", "weights", "outputs")
    inputs = batched = saved = ("x", "weight")
    schema = "str? backend, int[] upsample, bool wide, bool softmax, float scale"

    portable = staticmethod(portable.conv)
    tangents = staticmethod(derivatives.conv_tangents)
    gradients = staticmethod(derivatives.conv_gradients)

    def check(self, options: WeightedOptions, inputs: Arrays, outs: Arrays) -> WeightedOptions:
        x, weight = inputs
        sizes = check_window(options, x.shape)
        check_weights(sizes, weight.shape)
        check_types(sizes.options, {"x": x, "out": outs[0]}, {"weight": weight})
        return sizes.options

    def result_types(self, options: WeightedOptions, inputs: Arrays) -> Sequence[ArrayType]:
        (shape, dtype), _ = inputs
        return [ArrayType(Sizes.of(options, shape).outputs_shape, dtypes.native(dtype))]


class _Transpose(_Weighted):
    name, kind, roles = "adaptive_conv_transpose", "transpose", ("outputs", "weights", "image")
    inputs = batched = saved = ("y", "weight")
    schema = "str? backend, int[] upsample, bool wide, bool softmax, float scale, SymInt[] shape"

    portable = staticmethod(portable.transpose)
    tangents = staticmethod(derivatives.transpose_tangents)
    gradients = staticmethod(derivatives.transpose_gradients)

    def check(self, options: WeightedOptions, inputs: Arrays, outs: Arrays) -> WeightedOptions:
        (y, weight), shape = inputs, symbolic.parse_shape(options.shape)
        sizes = check_window(options._replace(shape=shape), shape)
        check_outputs(sizes, y.shape, "y", f"shape={shape}")
        check_weights(sizes, weight.shape)
        check_types(sizes.options, {"y": y, "out": outs[0]}, {"weight": weight})
        return sizes.options

    def result_types(self, options: WeightedOptions, inputs: Arrays) -> Sequence[ArrayType]:
        return [ArrayType(options.shape, dtypes.native(inputs[0].dtype))]

    def with_batch(self, options: WeightedOptions, change: Callable[[Shape], Shape]) -> WeightedOptions:
        batch, channels, spatial = options.window.split(options.shape)
        return options._replace(shape=options.window.join(change(batch), channels, spatial))


class _Correlation(_Weighted):
    name, kind, roles = "local_correlation", "correlation", ("outputs", "image", "weights")
    inputs = batched = saved = ("query", "x")
    schema = "str? backend, int[] upsample, bool wide, float scale, int groups, SymInt[] shape, bool phased"

    portable = staticmethod(portable.correlation)
    tangents = staticmethod(derivatives.correlation_tangents)
    gradients = staticmethod(derivatives.correlation_gradients)

    def check(self, options: WeightedOptions, inputs: Arrays, outs: Arrays) -> WeightedOptions:
        query, x = inputs
        scale: float | None = options.scale
        sizes = check_window(options._replace(scale=1.0) if scale is None else options, x.shape)
        groups = check_groups(sizes, options.groups)
        scale = max(1, int(sizes.channels) // groups) ** -0.5 if scale is None else sizes.options.scale
        check_outputs(sizes, query.shape, "query", "key" if options.wide else "x")
        check_types(options, {"query": query, "x": x}, {"out": outs[0]})
        if options.shape:
            check_weights(sizes, options.shape, "the result")
        return sizes.options._replace(groups=groups, scale=scale)

    def result_types(self, options: WeightedOptions, inputs: Arrays) -> Sequence[ArrayType]:
        shape, dtype = inputs[1]
        sizes = Sizes.of(options, shape)
        whole = sizes.whole(options.groups).joined(options.window)
        return [ArrayType(options.shape or whole, options.weights_type(dtype))]

    def with_batch(self, options: WeightedOptions, change: Callable[[Shape], Shape]) -> WeightedOptions:
        if not options.shape:
            return options
        window = options.window
        axes = WeightAxes.of(
            window, options.shape, len(options.shape) - 2 - window.rank * (1 + options.phased)
        )
        return options._replace(shape=axes._replace(batch=change(axes.batch)).joined(window))


class _LogitGradient(_Weighted):
    """Through a softmax, in one pass over logits that do not broadcast. Unwanted probabilities are empty."""

    name, kind = "adaptive_conv_logit_gradient", "correlation"
    roles = ("outputs", "image", "logits", "weights", "probabilities")
    inputs = batched = saved = ("y", "x", "weight")
    results = ("out", "softmax")
    schema = "str? backend, int[] upsample, bool wide, float scale, bool probabilities"

    portable = staticmethod(portable.logit_gradient)
    tangents = staticmethod(derivatives.logit_tangents)
    gradients = staticmethod(derivatives.logit_gradients)

    def check(self, options: WeightedOptions, inputs: Arrays, outs: Arrays) -> WeightedOptions:
        y, x, weight = inputs
        sizes = check_window(options, x.shape)
        check_outputs(sizes, y.shape, "y", "x")
        check_weights(sizes, weight.shape)
        if sizes.broadcasts(weight.shape):
            raise GeometryError(f"weight has shape {weight.shape}, but {self.name} takes none that broadcast")
        weights = {"weight": weight, "out": outs[0], "softmax": outs[1]}
        check_types(options._replace(softmax=True), {"y": y, "x": x}, weights)
        return sizes.options

    def result_types(self, options: WeightedOptions, inputs: Arrays) -> Sequence[ArrayType]:
        (shape, dtype), batch = inputs[2], options.window.split(inputs[1].shape)[0]
        shapes = shape, shape if options.probabilities else (*batch, 0)
        return [ArrayType(each, dtypes.native(dtype)) for each in shapes]


ADAPTIVE_CONV, TRANSPOSE, CORRELATION = _AdaptiveConv(), _Transpose(), _Correlation()
LOGIT_GRADIENT = _LogitGradient()
