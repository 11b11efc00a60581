"""The operators for convolution. Three bilinear maps are closed under differentiation:

    conv(x, weight) -> y        conv_image(y, weight) -> x        conv_weight(x, y) -> weight

and ``conv_transpose`` is ``conv_image`` as PyTorch spells it, with a bias.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from patchfold import devices
from patchfold.arrays import torch_private as private
from patchfold.composite import convolution
from patchfold.composite.convolution import checks, packing
from patchfold.composite.convolution.checks import ConvOptions
from patchfold.composite.convolution.layer import default_workspace
from patchfold.composite.convolution.shapes import LayerOptions
from patchfold.core.geometry import piece, place, resolve
from patchfold.core.library import Library
from patchfold.core.operator import Arrays, Operator
from patchfold.core.tiles import boxes, shrink
from patchfold.core.view import ArrayType
from patchfold.frameworks.torch import native_convolution
from patchfold.frameworks.torch.direct import is_direct
from patchfold.frameworks.torch.dispatch import TORCH, as_tensor, in_graph
from patchfold.frameworks.torch.registration import Registered, autocast
from patchfold.operators.columns.definition import COL2IM
from patchfold.operators.columns.options import FoldOptions
from patchfold.runtime import calls
from patchfold.runtime.arguments import argument


def convolve(given: LayerOptions, x: Any, weight: Any, bias: Any) -> Any:
    if is_dynamo_compiling():
        return in_graph(__name__, "_convolve_in_graph", (*given,), x, weight, bias)
    x, weight, bias = autocast(x.device.type, (x, weight, bias))
    if is_direct(given.backend, (x, weight, bias)):
        return convolution.convolve(given, x, weight, bias)
    weight, bias = as_tensor(weight, "weight"), as_tensor(bias, "bias")
    options = checks.check(given, tuple(x.shape), tuple(weight.shape))
    return (CONV_TRANSPOSE if given.transposed else CONV)(options, x, weight, bias)


def _convolve_in_graph(given: tuple[Any, ...], *tensors: Any) -> Any:
    return convolve(LayerOptions(*given), *tensors)


def pack(weight: Any, bias: Any, channels_last: Any, backend: Any) -> Any:
    if is_dynamo_compiling():
        return in_graph(__name__, "pack", weight, bias, channels_last, backend)
    if is_direct(backend, (weight, bias)):
        return packing.pack(weight, bias, channels_last, backend)
    return packing.packed(TORCH, weight, as_tensor(bias, "bias"), channels_last, backend).contiguous()


class _RegisteredLayer(Registered):
    def __init__(self, operator: "_Bilinear") -> None:
        super().__init__(TORCH, operator, operator.compute)
        self.roles = operator.roles

    def announce(self) -> None:
        """`FlopCounterMode` copies all known formulas when it is made, maybe before this module loads."""
        for mode in private.active_modes():
            formulas = getattr(getattr(mode, "counter", None), "flop_registry", {})
            if formulas:
                formulas.setdefault(self.op.overloadpacket, self._flops)

    def _flops(self, *given: Any, out_val: Any) -> int:
        """As PyTorch counts: each weight is multiplied and added once for each window."""
        windowed, weight = ((*given[:2], out_val)[at] for at in self.roles)
        return int(2 * windowed.numel() * math.prod(weight.shape[1:]))


class _Bilinear(Operator[ConvOptions]):
    """The matrix products are PyTorch's own, so these are operators only in PyTorch."""

    options, optional, autocasts = ConvOptions, ("bias",), True
    schema = "int groups, int? workspace, str? backend, SymInt[] sizes"
    # Among the two factors and the result: the one that has an element for each window, and the weight.
    roles: tuple[int, int]

    @abstractmethod
    def compute(self, options: ConvOptions, arrays: Arrays) -> Any: ...

    def tangents(self, lib: Library, options: ConvOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
        (left, right, *bias), (of_left, of_right, *of_bias), apply = inputs, tangents, _BY_NAME[self.name]
        if of_left is None and of_right is not None:
            return [apply(options, left, of_right, *of_bias)]
        first = apply(options, torch.zeros_like(left) if of_left is None else of_left, right, *of_bias)
        if of_right is None:
            return [first]
        second = apply(options, left, of_right, *[None] * len(bias))
        return [lib.step(torch.add, first, second)]


class _Conv(_Bilinear):
    name, roles, transposed = "conv", (2, 1), False
    inputs, batched, saved = ("x", "weight", "bias"), ("x",), ("x", "weight")

    def compute(self, options: ConvOptions, arrays: Arrays) -> Any:
        return convolution.convolve(options.layer(self.transposed), *arrays[:3])

    def result_types(self, options: ConvOptions, inputs: Arrays) -> Sequence[ArrayType]:
        return [ArrayType(checks.result_shape(options, inputs, self.transposed), inputs[0].dtype)]

    def portable(self, lib: Library, options: ConvOptions, inputs: Arrays, outs: Arrays) -> Arrays:
        return [getattr(native_convolution, self.name)(lib, options, *inputs)]

    def gradients(
        self, lib: Library, options: ConvOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
    ) -> Arrays:
        (x, weight, _), (gradient,) = inputs, gradients
        options = _roomy(options, weight)
        return (
            _image(options, gradient, weight.conj(), x) if needed[0] else None,
            CONV_WEIGHT(options, x.conj(), gradient) if needed[1] else None,
            _per_filter(options, gradient) if needed[2] else None,
        )


class _ConvTranspose(_Conv):
    name, roles, transposed = "conv_transpose", (0, 1), True

    def gradients(
        self, lib: Library, options: ConvOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
    ) -> Arrays:
        (x, weight, _), (gradient,) = inputs, gradients
        window, counts = checks.adjoint_window(options, tuple(x.shape))
        adjoint = _roomy(options, weight)._replace(window=window, sizes=())
        surplus = [0, 0] * window.channels_last + [side for count in reversed(counts) for side in (0, count)]
        of_x = of_weight = None
        if needed[0]:
            of_x = _padded(CONV(adjoint, gradient, weight.conj(), None), [-side for side in surplus])
        if needed[1]:
            of_weight = CONV_WEIGHT(adjoint, gradient, _padded(x.conj(), surplus))
        return of_x, of_weight, _per_filter(options, gradient) if needed[2] else None


class _ConvImage(_Bilinear):
    name, roles, batched = "conv_image", (0, 1), ("y",)
    inputs = saved = ("y", "weight")

    def compute(self, options: ConvOptions, arrays: Arrays) -> Any:
        (y, weight, _), window = arrays, options.window
        ((shape, dtype),) = self.result_types(options, TORCH.types([y, weight]))
        if 0 in shape:
            return y.new_empty(shape)
        axes = place(window, shape)
        pairs = tuple((axis.before, axis.after) for axis in axes)
        direct = window.pad_mode == "constant"
        untouched = tuple(axis.after - axis.overhang for axis in axes)
        padded = window._replace(padding=pairs if direct else "valid")
        inner = options._replace(window=padded, sizes=untouched)
        image = convolution.convolve(inner.layer(transposed=True), y, weight, None)
        if direct:
            return image
        # A padded image is an im2col with a kernel of 1, so a col2im returns its border to the source.
        ones = (1,) * window.rank
        unpad = window._replace(kernel=ones, stride=ones, padding=pairs, dilation=ones)
        cols = image.reshape(resolve(shape, *unpad).cols_shape)
        return calls.call(COL2IM, FoldOptions(unpad, dtype, shape, options.backend), (cols, None, None, None))

    def result_types(self, options: ConvOptions, inputs: Arrays) -> Sequence[ArrayType]:
        (y, weight), window = inputs, options.window
        batch, channels = window.split(y.shape)[0], weight.shape[1] * options.groups
        return [ArrayType(window.join(batch, channels, options.sizes), y.dtype)]

    def gradients(
        self, lib: Library, options: ConvOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
    ) -> Arrays:
        (y, weight), (gradient,), options = inputs, gradients, options._replace(sizes=())
        return (
            CONV(options, gradient, weight.conj(), None) if needed[0] else None,
            CONV_WEIGHT(options, gradient, y.conj()) if needed[1] else None,
        )


class _ConvWeight(_Bilinear):
    name, roles, batched = "conv_weight", (1, 2), ()  # It sums over its batch axes.
    inputs = saved = ("x", "y")

    def compute(self, options: ConvOptions, arrays: Arrays) -> Any:
        """The result is no view, or autograd would forbid changing it in place."""
        x, y, _ = arrays
        ((shape, _),) = self.result_types(options, TORCH.types([x, y]))
        total = x.new_zeros(shape, dtype=torch.promote_types(x.dtype, torch.float32))
        with torch.autocast(x.device.type, enabled=False):
            _correlate(options, x, y, total.flatten(1).unflatten(0, (options.groups, -1)))
        return total.to(x.dtype)

    def result_types(self, options: ConvOptions, inputs: Arrays) -> Sequence[ArrayType]:
        (x, y), window = inputs, options.window
        filters, channels = (window.split(each.shape)[1] for each in (y, x))
        return [ArrayType((filters, channels // options.groups, *window.kernel), x.dtype)]

    def gradients(
        self, lib: Library, options: ConvOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
    ) -> Arrays:
        (x, y), (gradient,) = inputs, gradients
        return (
            _image(options, y.conj(), gradient, x) if needed[0] else None,
            CONV(options, x.conj(), gradient, None) if needed[1] else None,
        )


_OPERATORS = _Conv(), _ConvTranspose(), _ConvImage(), _ConvWeight()
_BY_NAME = {each.name: _RegisteredLayer(each) for each in _OPERATORS}
CONV, CONV_TRANSPOSE, CONV_IMAGE, CONV_WEIGHT = _BY_NAME.values()


def _image(options: ConvOptions, y: Any, weight: Any, like: Any) -> Any:
    return CONV_IMAGE(options._replace(sizes=options.window.split(like.shape)[2]), y, weight)


def _per_filter(options: ConvOptions, gradient: Any) -> Any:
    kept = gradient.ndim - 1 - (0 if options.window.channels_last else options.window.rank)
    return gradient.sum([dim for dim in range(gradient.ndim) if dim != kept])


def _padded(array: Any, sides: list[int]) -> Any:
    return torch.nn.functional.pad(array, sides) if any(sides) else array


def _roomy(options: ConvOptions, weight: Any) -> ConvOptions:
    """A workspace that held the least piece of the forward pass may not hold that of another direction."""
    if options.workspace is None:
        return options
    window = options.window
    reaching = math.prod(
        gap * (taps - 1) + 2 for taps, gap in zip(window.kernel, window.dilation, strict=True)
    )
    least = weight.itemsize * math.prod(window.kernel) * max(int(weight.shape[1]), reaching)
    return options._replace(workspace=max(options.workspace, least))


def _correlate(options: ConvOptions, x: Any, y: Any, total: Any) -> None:
    """Adds each image's y · columnsᵀ to ``total``, (groups, filters/groups, entries), a piece at a time."""
    window, groups = options.window, options.groups
    images = math.prod(window.split(x.shape)[0])
    x, y = (each.reshape(images, *each.shape[-window.rank - 1 :]) for each in (x, y))
    x, y = (each.movedim(-1, 1) if window.channels_last else each for each in (x, y))
    whole = resolve(tuple(x.shape), *window._replace(layout="columns", channels_last=False))
    x, y = x.unflatten(1, (groups, -1)), y.unflatten(1, (groups, -1))
    entries = total.shape[2]
    counts: dict[str | int, int] = {"batch": images, "group": groups, **dict(enumerate(whole.windows))}
    if not images:
        return
    tiles, budget = dict(counts), (options.workspace or default_workspace(x.is_cpu)) // x.itemsize
    shrink(tiles, [(key, 1) for key in counts], lambda: entries * math.prod(tiles.values()) <= budget)
    space = x.new_empty(entries * math.prod(tiles.values()))
    for box in boxes(counts, tiles):
        batch, group, *windows = (slice(kept.start, kept.stop) for kept in box.values())
        image, outputs = x[batch, group], y[(batch, group, slice(None), *windows)].flatten(3)
        axes = tuple(axis.part(range(axis.size), box[dim]) for dim, axis in enumerate(whole.axes))
        geometry = piece(whole.window, tuple(image.shape), axes)
        cols = space[: math.prod(geometry.cols_shape)].view(geometry.cols_shape)
        arguments = argument(image, "x"), argument(cols, "out")
        backend = devices.choose(options.backend, arguments[0].view.device)
        calls.run(packing.unfolding(geometry, backend, *arguments), arguments)
        total[group] += (outputs @ cols.mT).sum(0, dtype=total.dtype)
