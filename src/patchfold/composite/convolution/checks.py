"""A convolution as a framework stores it in a graph, and the shapes that follow."""

from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from patchfold import devices
from patchfold.composite.convolution import shapes
from patchfold.core import dtypes, parsing, symbolic
from patchfold.core.dtypes import DType
from patchfold.core.geometry import Axis
from patchfold.core.view import ArrayType
from patchfold.core.window import Shape, WindowOptions, parse


class ConvOptions(NamedTuple):
    """Checked."""

    window: WindowOptions
    groups: int
    workspace: int | None
    backend: str | None
    # A transposed convolution's output padding; for the gradient of an image, that image's spatial axes.
    sizes: Shape = ()

    def key(self) -> Hashable:
        return self

    def layer(self, transposed: bool) -> shapes.LayerOptions:
        window = self.window
        steps = window.stride, window.padding, window.dilation, self.groups, window.channels_last
        return shapes.LayerOptions(
            *steps, self.workspace, self.backend, window.pad_mode, self.sizes or 0, transposed
        )


def check(given: shapes.LayerOptions, image: Shape, weight: Shape) -> ConvOptions:
    groups, workspace = parsing.parse_int(given.groups, "groups", given.groups, 1), given.workspace
    last = parsing.parse_flag(given.channels_last, "channels_last")
    kernel = shapes.of_layer(image, weight, groups, last, given.transposed).kernel
    return ConvOptions(
        parse(image, *given.window(kernel, by_rows=last, channels_last=last)),
        groups,
        None if workspace is None else parsing.parse_int(workspace, "workspace", workspace, 1, 2**63),
        devices.parse(given.backend),
        parsing.per_axis(given.output_padding, "output_padding", len(kernel), least=0) * given.transposed,
    )


def transposed_axes(options: ConvOptions, image: Shape) -> tuple[Axis, ...]:
    window = options.window
    return shapes.transposed_axes(
        window.split(image)[2], window.kernel, window.stride, window.padding, options.sizes, window.dilation
    )


def adjoint_window(options: ConvOptions, image: Shape) -> tuple[WindowOptions, list[int]]:
    """The windows of a transposed convolution's result, and how many more each axis has than ``image``.

    An output padding of a stride or more makes room for those.
    """
    axes = transposed_axes(options, image)
    window = options.window._replace(padding=tuple((axis.before, max(axis.after, 0)) for axis in axes))
    return window, [max(-axis.after, 0) // axis.stride for axis in axes]


def result_shape(options: ConvOptions, inputs: Sequence[Any], transposed: bool) -> Shape:
    """Checks all that the `ArrayType`s of x, weight and bias decide."""
    window, ((image, dtype), weight, bias) = options.window, inputs
    dtypes.check_arithmetic(dtype, "x")
    layer = shapes.of_layer(image, weight.shape, options.groups, window.channels_last, transposed)
    check_beside("x", dtype, layer.filters, weight=weight, bias=bias)
    if transposed:
        sizes = [axis.size for axis in transposed_axes(options, image)]
        return window.join(layer.batch, layer.filters, sizes)
    return window.join(layer.batch, layer.filters, symbolic.window_counts(window, image))


def check_beside(first_name: str, dtype: DType, filters: int, **others: ArrayType | None) -> None:
    for name, other in others.items():
        if other is not None:
            shapes.check_alike(name, (None, other.dtype), first_name, (None, dtype))
            if name == "bias":
                shapes.check_bias(other.shape, filters)
