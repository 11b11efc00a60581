"""The rules for a convolution's arguments, which need their shapes and types but not their memory."""

from collections.abc import Hashable
from marshal import dumps
from typing import Any, NamedTuple

from patchfold.core import dtypes, parsing
from patchfold.core.dtypes import DType
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.geometry import Axis
from patchfold.core.window import Shape, WindowOptions


class LayerOptions(NamedTuple):
    """Of `conv` or `conv_transpose`, as the caller spelled them."""

    stride: Any
    padding: Any
    dilation: Any
    groups: Any
    channels_last: Any
    workspace: Any
    backend: Any
    pad_mode: Any = "constant"
    output_padding: Any = 0
    transposed: bool = False

    def key(self) -> Hashable:
        return dumps(self[:], 2)

    def window(self, kernel: Shape, by_rows: bool, channels_last: bool) -> WindowOptions:
        plain = window_of(kernel, by_rows, channels_last)
        steps = {"stride": self.stride, "padding": self.padding, "dilation": self.dilation}
        return plain._replace(**steps, pad_mode=self.pad_mode)


class LayerShape(NamedTuple):
    batch: Shape
    channels: int
    spatial: Shape
    filters: int
    kernel: Shape


def of_layer(image: Shape, weight: Shape, groups: int, channels_last: bool, transposed: bool) -> LayerShape:
    spelled = "(C, filters/groups, *kernel)" if transposed else "(filters, C/groups, *kernel)"
    rank = len(weight) - 2
    if not 1 <= rank <= parsing.MAX_RANK or 0 in weight:
        raise GeometryError(f"weight has shape {weight}; it must be {spelled}, with no empty axis")
    if len(image) <= rank:
        raise GeometryError(
            f"x has shape {image}, but a weight of shape {weight} needs channels and {rank} spatial axes"
        )
    own = image[-rank - 1 :]
    channels, spatial = (own[-1], own[:-1]) if channels_last else (own[0], own[1:])
    if weight[0] % groups:
        raise GeometryError(f"groups={groups} must divide the first axis of weight, whose shape is {weight}")
    wanted, filters = (weight[0], weight[1] * groups) if transposed else (weight[1] * groups, weight[0])
    if channels != wanted:
        raise GeometryError(
            f"x of shape {image} has {channels} channel(s) with channels_last={channels_last}, "
            f"but weight of shape {weight}, read as {spelled} with groups={groups}, takes {wanted}"
        )
    return LayerShape(image[: -rank - 1], channels, spatial, filters, weight[2:])


def window_of(kernel: Shape, by_rows: bool, channels_last: bool) -> WindowOptions:
    """For the columns of a layer with no stride, padding or dilation."""
    ones, layout = (1,) * len(kernel), "rows" if by_rows else "columns"
    return WindowOptions(kernel, ones, "valid", ones, layout, channels_last, True, "constant", False, False)


def check_alike(name: str, place: tuple[Any, DType], first_name: str, wanted: tuple[Any, DType]) -> None:
    """An argument must have the device and the type of the first."""
    if place[0] != wanted[0]:
        raise GeometryError(
            f"{name} is on {place[0]} but {first_name} is on {wanted[0]}; move them to one device"
        )
    if dtypes.native(place[1]) != dtypes.native(wanted[1]):
        raise DTypeError(
            f"{name} has type {place[1]} but {first_name} has type {wanted[1]}; convert one of them"
        )


def check_bias(shape: Shape, filters: int) -> None:
    if shape != (filters,):
        raise GeometryError(f"bias has shape {shape}; it needs one value per filter, shape {(filters,)}")


def check_packable(shape: Shape) -> None:
    if not 2 <= len(shape) <= 2 + parsing.MAX_RANK or 0 in shape[1:]:
        raise GeometryError(
            f"weight has shape {shape}; it must be (filters, C, *kernel), with entries in each filter"
        )


def transposed_axes(
    spatial: Shape, kernel: Shape, stride: Any, padding: Any, output_padding: Any, dilation: Any
) -> tuple[Axis, ...]:
    """Those of the result, on which the elements of ``x`` are the windows."""
    rank = len(kernel)
    pads = parsing.parse_padding(padding, rank)
    if pads == "cover":
        raise GeometryError(
            "padding='cover' has no meaning for a transposed convolution; use 'valid', 'same' or numbers"
        )
    steps = zip(
        parsing.per_axis(stride, "stride", rank), parsing.per_axis(dilation, "dilation", rank), strict=True
    )
    extras = parsing.per_axis(output_padding, "output_padding", rank, least=0)
    axes = []
    for dim, (windows, taps, (step, gap), extra) in enumerate(
        zip(spatial, kernel, steps, extras, strict=True)
    ):
        if extra >= max(step, gap):
            raise GeometryError(
                f"output_padding={output_padding!r} must be below the stride or the dilation of each axis"
            )
        extent = gap * (taps - 1) + 1
        reach = (windows - 1) * step + extent
        if isinstance(pads, str):
            cut = extent - step if pads == "same" else 0
            before, after = max(cut, 0) // 2, cut - max(cut, 0) // 2
        else:
            before, after = pads[dim]
        if windows < 1 or reach - before - after + extra < 1:
            raise GeometryError(
                f"nothing is left of spatial axis {dim}: its {windows} elements reach {max(reach, 0)}, "
                f"of which padding={padding!r} cuts {before + after}; use less padding or a larger x"
            )
        axes.append(Axis(reach - before - after + extra, taps, step, gap, before, after - extra))
    return tuple(axes)
