"""The operators for convolution. Three bilinear maps are closed under differentiation:

    conv(x, weight) -> y        conv_image(y, weight) -> x        conv_weight(x, y) -> weight

and ``conv_transpose`` is ``conv_image`` as PyTorch spells it, with a bias.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from torch.utils import _python_dispatch

from patchfold import calls
from patchfold.composite.convolution import forward, program, transposed
from patchfold.composite.convolution.layer import default_workspace
from patchfold.core.geometry import place, resolve, with_axes
from patchfold.core.tiles import boxes, shrink
from patchfold.frameworks import layers
from patchfold.frameworks.layers import Convolving
from patchfold.frameworks.requests import Folding
from patchfold.frameworks.torch import linear
from patchfold.frameworks.torch.operator import (
    LIBRARY,
    SPEC_ARGUMENTS,
    SPEC_SCHEMA,
    Operator,
    Tensors,
    spec_arguments,
    spec_of,
)
from patchfold.frameworks.torch.windows import FOLD, TORCH

# Private, and needed only for counting operations.
_active_modes = getattr(_python_dispatch, "_get_current_dispatch_mode_stack", list)


def autocast(device_type: str, tensors: Tensors) -> Tensors:
    """As autocast treats PyTorch's own convolution."""
    if not (torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)):
        return tensors
    lower = torch.get_autocast_dtype(device_type)
    castable = (torch.float32, torch.float16, torch.bfloat16)
    return [each.to(lower) if getattr(each, "dtype", None) in castable else each for each in tensors]


class _Bilinear(Operator[Convolving]):
    fields = f"{SPEC_SCHEMA}, int groups, int? workspace, str? backend, SymInt[] sizes"
    # Among the two factors and the result: the one that has an element for each window, and the weight.
    roles: ClassVar[tuple[int, int]]

    def __init__(self) -> None:
        super().__init__()
        for device_type in ("cpu", "cuda"):
            LIBRARY.impl(
                self.name, functools.partial(self._autocast, device_type), f"Autocast{device_type.upper()}"
            )

    def _autocast(self, device_type: str, *given: Any) -> Any:
        lowered = autocast(device_type, given)
        with torch.autocast(device_type, enabled=False):
            return self.op(*lowered)

    def announce(self) -> None:
        """`FlopCounterMode` copies all known formulas when it is made, maybe before this module loads."""
        for mode in _active_modes():
            formulas = getattr(getattr(mode, "counter", None), "flop_registry", {})
            if formulas:
                formulas.setdefault(self.op.overloadpacket, self._flops)

    def _flops(self, *given: Any, out_val: Any) -> int:
        """As PyTorch counts: each weight is multiplied and added once for each window."""
        windowed, weight = ((*given[:2], out_val)[at] for at in self.roles)
        return int(2 * windowed.numel() * math.prod(weight.shape[1:]))

    def arguments(self, request: Convolving) -> tuple[Any, ...]:
        return (
            *spec_arguments(request.window),
            request.groups,
            request.workspace,
            request.backend,
            request.sizes,
        )

    def request(self, arguments: Sequence[Any]) -> Convolving:
        groups, workspace, backend, sizes = arguments[SPEC_ARGUMENTS:]
        return Convolving(spec_of(*arguments[:SPEC_ARGUMENTS]), groups, workspace, backend, tuple(sizes))

    def keeps(self, position: int) -> bool:
        return position < 2

    def tangent(self, request: Convolving, tensors: Tensors, tangents: Tensors) -> Any:
        (left, right, *bias), (of_left, of_right, *of_bias) = tensors, tangents
        if of_left is None and of_right is None:
            of_left = torch.zeros_like(left)
        if of_left is None:
            return self(request, left, of_right, *of_bias)
        first = self(request, of_left, right, *of_bias)
        return (
            first
            if of_right is None
            else linear.add(first, self(request, left, of_right, *[None] * len(bias)))
        )


class _Conv(_Bilinear):
    name, tensors, roles = "conv", "Tensor x, Tensor weight, Tensor? bias", (2, 1)

    def compute(self, request: Convolving, tensors: Tensors) -> Any:
        window = request.window
        spelled = (
            window.stride,
            window.padding,
            window.dilation,
            request.groups,
            window.pad_mode,
            window.channels_last,
        )
        return program.run(forward.convolve, *tensors, *spelled, request.workspace, request.backend)

    def fake(self, request: Convolving, tensors: Tensors) -> Any:
        x, weight, bias = tensors
        return x.new_empty(layers.result_shape(TORCH, request, x, weight, bias, transposed=False))

    def gradients(
        self, request: Convolving, tensors: Tensors, needed: Sequence[bool], gradient: Any
    ) -> Tensors:
        x, weight, _ = tensors
        request = _roomy(request, weight)
        return (
            _image(request, gradient, weight.conj(), x) if needed[0] else None,
            CONV_WEIGHT(request, x.conj(), gradient) if needed[1] else None,
            _per_filter(request, gradient) if needed[2] else None,
        )


class _ConvTranspose(_Bilinear):
    name, tensors, roles = "conv_transpose", "Tensor x, Tensor weight, Tensor? bias", (0, 1)

    def compute(self, request: Convolving, tensors: Tensors) -> Any:
        window = request.window
        spelled = (
            window.stride,
            window.padding,
            request.sizes,
            window.dilation,
            request.groups,
            window.channels_last,
        )
        return program.run(transposed.deconvolve, *tensors, *spelled, request.workspace, request.backend)

    def fake(self, request: Convolving, tensors: Tensors) -> Any:
        x, weight, bias = tensors
        return x.new_empty(layers.result_shape(TORCH, request, x, weight, bias, transposed=True))

    def gradients(
        self, request: Convolving, tensors: Tensors, needed: Sequence[bool], gradient: Any
    ) -> Tensors:
        x, weight, _ = tensors
        window, counts = layers.adjoint_spec(request, tuple(x.shape))
        adjoint = _roomy(request, weight).replace(window=window, sizes=())
        surplus = [0, 0] * window.channels_last + [side for count in reversed(counts) for side in (0, count)]
        of_x = of_weight = None
        if needed[0]:
            of_x = _padded(CONV(adjoint, gradient, weight.conj(), None), [-side for side in surplus])
        if needed[1]:
            of_weight = CONV_WEIGHT(adjoint, gradient, _padded(x.conj(), surplus))
        return of_x, of_weight, _per_filter(request, gradient) if needed[2] else None


class _ConvImage(_Bilinear):
    name, tensors, roles = "conv_image", "Tensor y, Tensor weight", (0, 1)

    def compute(self, request: Convolving, tensors: Tensors) -> Any:
        (y, weight), window = tensors, request.window
        shape = self._shape(request, y, weight)
        if 0 in shape:
            return y.new_empty(shape)
        axes = place(window, shape)
        pairs = tuple((axis.before, axis.after) for axis in axes)
        direct = window.pad_mode == "constant"
        untouched = tuple(axis.after - axis.overhang for axis in axes)
        inner = request.replace(window=window._replace(padding=pairs if direct else "valid"), sizes=untouched)
        image = CONV_TRANSPOSE.compute(inner, (y, weight, None))
        if direct:
            return image
        # A padded image is an im2col with a kernel of 1, so a col2im returns its border to the source.
        ones = (1,) * window.rank
        unpad = window._replace(kernel=ones, stride=ones, padding=pairs, dilation=ones)
        cols = image.reshape(resolve(shape, *unpad).cols_shape)
        return FOLD.compute(Folding(unpad, shape, TORCH.dtype(y), request.backend), (cols, None, None))

    def fake(self, request: Convolving, tensors: Tensors) -> Any:
        return tensors[0].new_empty(self._shape(request, *tensors))

    def gradients(
        self, request: Convolving, tensors: Tensors, needed: Sequence[bool], gradient: Any
    ) -> Tensors:
        (y, weight), request = tensors, request.replace(sizes=())
        return (
            CONV(request, gradient, weight.conj(), None) if needed[0] else None,
            CONV_WEIGHT(request, gradient, y.conj()) if needed[1] else None,
        )

    def _shape(self, request: Convolving, y: Any, weight: Any) -> tuple[int, ...]:
        return request.window.join(
            request.window.split(y.shape)[0], weight.shape[1] * request.groups, request.sizes
        )


class _ConvWeight(_Bilinear):
    name, tensors, roles = "conv_weight", "Tensor x, Tensor y", (1, 2)

    def compute(self, request: Convolving, tensors: Tensors) -> Any:
        """The result is no view, or autograd would forbid changing it in place."""
        x, y = tensors
        total = x.new_zeros(self._shape(request, x, y), dtype=torch.promote_types(x.dtype, torch.float32))
        with torch.autocast(x.device.type, enabled=False):
            _correlate(request, x, y, total.flatten(1).unflatten(0, (request.groups, -1)))
        return total.to(x.dtype)

    def fake(self, request: Convolving, tensors: Tensors) -> Any:
        return tensors[0].new_empty(self._shape(request, *tensors))

    def batched(self, request: Convolving, size: int) -> None:
        """It sums over its batch axes."""

    def gradients(
        self, request: Convolving, tensors: Tensors, needed: Sequence[bool], gradient: Any
    ) -> Tensors:
        x, y = tensors
        return (
            _image(request, y.conj(), gradient, x) if needed[0] else None,
            CONV(request, x.conj(), gradient, None) if needed[1] else None,
        )

    def _shape(self, request: Convolving, x: Any, y: Any) -> tuple[int, ...]:
        window = request.window
        return window.split(y.shape)[1], window.split(x.shape)[1] // request.groups, *window.kernel


CONV, CONV_TRANSPOSE, CONV_IMAGE, CONV_WEIGHT = _Conv(), _ConvTranspose(), _ConvImage(), _ConvWeight()


def _image(request: Convolving, y: Any, weight: Any, like: Any) -> Any:
    return CONV_IMAGE(request.replace(sizes=request.window.split(like.shape)[2]), y, weight)


def _per_filter(request: Convolving, gradient: Any) -> Any:
    kept = gradient.ndim - 1 - (0 if request.window.channels_last else request.window.rank)
    return gradient.sum([dim for dim in range(gradient.ndim) if dim != kept])


def _padded(array: Any, sides: list[int]) -> Any:
    return torch.nn.functional.pad(array, sides) if any(sides) else array


def _roomy(request: Convolving, weight: Any) -> Convolving:
    """A workspace that held the least piece of the forward pass may not hold that of another direction."""
    if request.workspace is None:
        return request
    window = request.window
    reaching = math.prod(
        gap * (taps - 1) + 2 for taps, gap in zip(window.kernel, window.dilation, strict=True)
    )
    least = weight.itemsize * math.prod(window.kernel) * max(int(weight.shape[1]), reaching)
    return request.replace(workspace=max(request.workspace, least))


def _correlate(request: Convolving, x: Any, y: Any, total: Any) -> None:
    """Adds each image's y · columnsᵀ to ``total``, (groups, filters/groups, entries), a piece at a time."""
    window, groups = request.window, request.groups
    images = math.prod(window.split(x.shape)[0])
    x, y = (each.reshape(images, *each.shape[-window.rank - 1 :]) for each in (x, y))
    x, y = (each.movedim(-1, 1) if window.channels_last else each for each in (x, y))
    whole = resolve(tuple(x.shape), *window._replace(layout="columns", channels_last=False))
    x, y = x.unflatten(1, (groups, -1)), y.unflatten(1, (groups, -1))
    entries = total.shape[2]
    counts: dict[str | int, int] = {"batch": images, "group": groups, **dict(enumerate(whole.windows))}
    if not images:
        return
    tiles, budget = dict(counts), (request.workspace or default_workspace(x.is_cpu)) // x.itemsize
    shrink(tiles, [(key, 1) for key in counts], lambda: entries * math.prod(tiles.values()) <= budget)
    space = x.new_empty(entries * math.prod(tiles.values()))
    for box in boxes(counts, tiles):
        batch, group, *windows = (slice(kept.start, kept.stop) for kept in box.values())
        image, outputs = x[batch, group], y[(batch, group, slice(None), *windows)].flatten(3)
        axes = tuple(axis.part(range(axis.size), box[dim]) for dim, axis in enumerate(whole.axes))
        piece = with_axes(whole, tuple(image.shape), axes)
        cols = space[: math.prod(piece.cols_shape)].view(piece.cols_shape)
        calls.unfold(piece, calls.argument(image, "x"), 0, cols, request.backend).run()
        total[group] += (outputs @ cols.mT).sum(0, dtype=total.dtype)
