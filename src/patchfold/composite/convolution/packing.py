"""Weights as a matrix. They are an image with one window for each filter, so this too is im2col."""

import math
from typing import Any

from patchfold import devices
from patchfold.composite.convolution import checks, shapes
from patchfold.composite.convolution.layer import Layer, check_bias
from patchfold.core import dtypes, parsing
from patchfold.core.geometry import Geometry, resolve
from patchfold.core.library import Library
from patchfold.core.protocols import Argument, Arguments, Launch
from patchfold.core.view import restrided
from patchfold.operators.columns import compiling
from patchfold.runtime import calls
from patchfold.runtime.arguments import allocate, argument


def pack(weight: Any, bias: Any, channels_last: Any, backend: Any) -> Any:
    source = argument(weight, "weight")
    signature = source.view.signature
    shapes.check_packable(signature.shape)
    dtypes.check_movable(signature.dtype, "weight")
    filters, entries = signature.shape[0], math.prod(signature.shape[1:])
    offsets = None if bias is None else argument(bias, "bias")
    if offsets is not None:
        check_bias(offsets, filters, source, "weight")
    packed = allocate(source, (entries + (offsets is not None), filters), dtypes.native(signature.dtype))
    step = packed.dtype.itemsize
    # As (filters, 1 window, entries), the matrix is the transpose of the rows that im2col makes.
    rows = restrided(packed, (filters, 1, entries), (step, 0, filters * step))
    last = parsing.parse_flag(channels_last, "channels_last")
    backend = devices.choose(backend, signature.device)
    steps = [_whole_filters(source, last, source._replace(view=rows), backend)]
    if offsets is not None:
        row = restrided(packed, (filters, 1, 1), (step, 0, 0), entries * filters * step)
        column = restrided(offsets.view, (filters, 1), (*offsets.view.strides, 0))
        steps.append(_whole_filters(offsets._replace(view=column), last, source._replace(view=row), backend))
    for launch, arguments in steps:
        calls.run(launch, arguments)
    return source.adapter.result(packed, source.array)


def filter_rows(layer: Layer, weight: Any) -> Any:
    """Some weights with their second axis moved last and then flattened, to multiply channels-last rows."""
    if math.prod(layer.kernel) == 1:
        return weight.reshape(len(weight), -1)
    rows = layer.empty(len(weight), 1, math.prod(weight.shape[1:]))
    source, target = argument(weight, "weight"), argument(rows, "out")
    layer.program.launch(*_whole_filters(source, True, target, layer.backend))
    return rows[:, 0]


def _whole_filters(
    weight: Argument, channels_last: bool, out: Argument, backend: str
) -> tuple[Launch, Arguments]:
    """The im2col of a batch of filters, with one window that is all of each."""
    shape, strides = weight.view.signature[:2]
    if len(shape) == 2:
        shape, strides = (*shape, 1), (*strides, 0)
    kernel = shape[2:]
    if channels_last:
        shape, strides = ((first, *rest, second) for first, second, *rest in (shape, strides))
    geometry = resolve(shape, *shapes.window_of(kernel, by_rows=True, channels_last=channels_last))
    arguments = weight._replace(view=restrided(weight.view, shape, strides)), out
    return unfolding(geometry, backend, *arguments), arguments


def unfolding(geometry: Geometry, backend: str, image: Argument, cols: Argument) -> Launch:
    """An im2col that pads with zeros."""
    zero = bytes(image.view.dtype.itemsize)
    return compiling.cached_unfold(geometry, zero, backend, image.view.signature, cols.view.signature)


def packed(lib: Library, weight: Any, bias: Any, channels_last: Any, backend: Any) -> Any:
    """`pack`, by a framework's own operators."""
    shapes.check_packable(tuple(weight.shape))
    dtypes.check_movable(lib.dtype(weight), "weight")
    checks.check_beside("weight", lib.dtype(weight), weight.shape[0], bias=lib.types([bias])[0])
    devices.parse(backend)
    filters = lib.xp.moveaxis(weight, 1, -1) if parsing.parse_flag(channels_last, "channels_last") else weight
    rows = filters.reshape((weight.shape[0], math.prod(weight.shape[1:]))).T
    return lib.xp.concatenate([rows] if bias is None else [rows, bias[None]], 0)
