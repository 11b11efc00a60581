"""A convolution without its arrays, and the shapes that follow."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from patchfold import devices
from patchfold.composite.convolution import shapes
from patchfold.core import dtypes, parsing
from patchfold.core.geometry import Axis
from patchfold.core.window import Shape, WindowOptions, parse
from patchfold.frameworks import requests
from patchfold.frameworks.library import Library


@dataclass(frozen=True)
class Convolving:
    window: WindowOptions
    groups: int
    workspace: int | None
    backend: str | None
    # A transposed convolution's output padding; for the gradient of an image, that image's spatial axes.
    sizes: Shape = ()

    def replace(self, **changes: Any) -> "Convolving":
        return dataclasses.replace(self, **changes)


def convolving(image: Shape, weight: Shape, spelled: tuple[Any, ...], transposed: bool = False) -> Convolving:
    """``spelled`` holds the options of `patchfold.conv`, in order."""
    stride, padding, dilation, groups, pad_mode, channels_last, workspace, backend = spelled
    groups = parsing.parse_int(groups, "groups", groups, 1)
    channels_last = parsing.parse_flag(channels_last, "channels_last")
    kernel = shapes.of_layer(image, weight, groups, channels_last, transposed).kernel
    windowing = shapes.spelling(channels_last, channels_last, stride, padding, dilation, pad_mode)
    return Convolving(
        parse(image, kernel, *windowing),
        groups,
        None if workspace is None else parsing.parse_int(workspace, "workspace", workspace, 1, 2**63),
        devices.parse(backend),
    )


def transposing(image: Shape, weight: Shape, spelled: tuple[Any, ...]) -> Convolving:
    """``spelled`` holds the options of `patchfold.conv_transpose`, in order."""
    stride, padding, output_padding, dilation, groups, *rest = spelled
    request = convolving(
        image, weight, (stride, padding, dilation, groups, "constant", *rest), transposed=True
    )
    return request.replace(
        sizes=parsing.per_axis(output_padding, "output_padding", request.window.rank, least=0)
    )


def transposed_axes(request: Convolving, image: Shape) -> tuple[Axis, ...]:
    window = request.window
    return shapes.transposed_axes(
        window.split(image)[2], window.kernel, window.stride, window.padding, request.sizes, window.dilation
    )


def adjoint_spec(request: Convolving, image: Shape) -> tuple[WindowOptions, list[int]]:
    """The windows of a transposed convolution's result, and how many more each axis has than ``image``.

    An output padding of a stride or more makes room for those.
    """
    axes = transposed_axes(request, image)
    window = request.window._replace(padding=tuple((axis.before, max(axis.after, 0)) for axis in axes))
    return window, [max(-axis.after, 0) // axis.stride for axis in axes]


def result_shape(
    lib: Library, request: Convolving, x: Any, weight: Any, bias: Any, transposed: bool
) -> Shape:
    """Checks all that the arrays' shapes and types decide."""
    window, image = request.window, tuple(x.shape)
    dtypes.check_arithmetic(lib.dtype(x), "x")
    layer = shapes.of_layer(image, tuple(weight.shape), request.groups, window.channels_last, transposed)
    check_beside(lib, "x", x, layer.filters, weight=weight, bias=bias)
    if transposed:
        return window.join(
            layer.batch, layer.filters, [axis.size for axis in transposed_axes(request, image)]
        )
    return window.join(layer.batch, layer.filters, requests.windows(window, image))


def check_beside(lib: Library, first_name: str, first: Any, filters: int, **others: Any) -> None:
    for name, array in others.items():
        if array is not None:
            shapes.check_alike(name, lib.place(array), first_name, lib.place(first))
            if name == "bias":
                shapes.check_bias(tuple(array.shape), filters)


def check_packing(lib: Library, weight: Any, bias: Any, channels_last: Any, backend: Any) -> bool:
    """Returns ``channels_last``."""
    shapes.check_packable(tuple(weight.shape))
    dtypes.check_movable(lib.dtype(weight), "weight")
    check_beside(lib, "weight", weight, weight.shape[0], bias=bias)
    devices.parse(backend)
    return parsing.parse_flag(channels_last, "channels_last")
