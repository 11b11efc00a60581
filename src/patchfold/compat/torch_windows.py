"""mmcv's `carafe`, and `spatial_correlation_sample` of spatial-correlation-sampler."""

import math
from typing import Any, NamedTuple

from torch.compiler import is_dynamo_compiling

from patchfold.api.weighted import adaptive_conv, local_correlation
from patchfold.compat.torch_arguments import check_images, check_shape, of_one_type
from patchfold.core.errors import GeometryError
from patchfold.core.parsing import Ints, parse_int, per_axis
from patchfold.core.window import Shape
from patchfold.frameworks.torch.dispatch import in_graph


def carafe(features: Any, masks: Any, kernel_size: int, group_size: int, scale_factor: int) -> Any:
    """`mmcv.ops.carafe`: upsample ``(N, C, H, W)`` with a window of weights for each output.

    ``masks`` is ``(N, group_size·kernel_size², H·scale_factor, W·scale_factor)``, and is not normalised here.
    ``group_size`` is the number of groups of channels.
    """
    if is_dynamo_compiling():
        return in_graph(__name__, "carafe", features, masks, kernel_size, group_size, scale_factor)
    features, masks = of_one_type(features=features, masks=masks)
    check_images(features, "features")
    kernel = parse_int(kernel_size, "kernel_size", kernel_size, 1)
    groups = parse_int(group_size, "group_size", group_size, 1)
    scale = parse_int(scale_factor, "scale_factor", scale_factor, 1)
    batch, channels, height, width = features.shape
    if kernel % 2 == 0:
        raise GeometryError(f"kernel_size={kernel} must be odd")
    if channels % groups:
        raise GeometryError(f"group_size={groups} must divide the {channels} channels of features")
    shape = (batch, groups * kernel**2, height * scale, width * scale)
    check_shape(masks, "masks", shape, "group_size * kernel_size**2 channels, at scale_factor times the size")
    return adaptive_conv(features, masks.unflatten(1, (groups, kernel**2)), (kernel, kernel), upsample=scale)


class _Box(NamedTuple):
    """Along one axis, the windows that products are summed over."""

    kernel: int
    stride: int
    padding: int
    dilation: int

    @property
    def reach(self) -> int:
        return (self.kernel - 1) * self.dilation

    @property
    def step(self) -> int:
        """Every tap of every window lies on a multiple of this."""
        return math.gcd(self.stride, self.padding, self.dilation if self.kernel > 1 else 0)

    def in_steps(self) -> "_Box":
        step = self.step
        return _Box(self.kernel, self.stride // step, self.padding // step, max(1, self.dilation // step))


def spatial_correlation_sample(
    input1: Any,
    input2: Any,
    kernel_size: Ints = 1,
    patch_size: Ints = 1,
    stride: Ints = 1,
    padding: Ints = 0,
    dilation: Ints = 1,
    dilation_patch: Ints = 1,
) -> Any:
    """The cost volume of two ``(N, C, H, W)`` images: ``(N, *patch_size, *windows)``.

    Entry ``p`` of a patch shifts ``input2`` by ``(p - (patch_size - 1) // 2) * dilation_patch``. Its products
    with ``input1`` are summed over the channels, and over the windows that the other four options describe.
    """
    if is_dynamo_compiling():
        options = kernel_size, patch_size, stride, padding, dilation, dilation_patch
        return in_graph(__name__, "spatial_correlation_sample", input1, input2, *options)
    input1, input2 = of_one_type(input1=input1, input2=input2)
    check_images(input1, "input1")
    check_shape(input2, "input2", input1.shape, "that of input1")
    patch, spacing = per_axis(patch_size, "patch_size", 2), per_axis(dilation_patch, "dilation_patch", 2)
    rows, columns = _boxes(input1.shape[2:], kernel_size, stride, padding, dilation)
    volume = _pointwise(input1, input2, patch, spacing, (rows.step, columns.step))
    if any(box.kernel > 1 or box.padding for box in (rows, columns)):
        volume = _box_sum(volume, rows.in_steps(), columns.in_steps())
    return volume.unflatten(1, patch)


def _boxes(spatial: Shape, kernel_size: Ints, stride: Ints, padding: Ints, dilation: Ints) -> list[_Box]:
    kernels, strides = per_axis(kernel_size, "kernel_size", 2), per_axis(stride, "stride", 2)
    paddings, dilations = per_axis(padding, "padding", 2, least=0), per_axis(dilation, "dilation", 2)
    boxes = list(map(_Box, kernels, strides, paddings, dilations))
    if any(box.reach >= size + 2 * box.padding for box, size in zip(boxes, spatial, strict=True)):
        raise GeometryError(
            f"kernel_size={kernel_size!r} with dilation={dilation!r} does not fit the {tuple(spatial)} "
            f"pixels of input1 with padding={padding!r}; use a smaller kernel, or more padding"
        )
    return boxes


def _pointwise(input1: Any, input2: Any, patch: Shape, spacing: Shape, steps: Shape) -> Any:
    """``(N, shifts, *pixels)``, for the pixels at multiples of ``steps``."""
    margins = [((size - 1) // 2 * gap, size // 2 * gap) for size, gap in zip(patch, spacing, strict=True)]
    query = input1 if steps == (1, 1) else input1[:, :, :: steps[0], :: steps[1]]
    return local_correlation(query, input2, patch, stride=steps, padding=margins, dilation=spacing).squeeze(1)


def _box_sum(volume: Any, *boxes: _Box) -> Any:
    kernel, stride, padding, dilation = zip(*boxes, strict=True)
    ones = volume.new_ones((1, 1, math.prod(kernel), 1, 1))
    return adaptive_conv(volume, ones, kernel, stride=stride, padding=padding, dilation=dilation)
