"""Weights as a matrix. They are an image with one window for each filter, so this too is im2col."""

import math
from typing import Any

from patchfold import calls, frameworks
from patchfold.composite.convolution import shapes
from patchfold.composite.convolution.layer import Layer, check_bias
from patchfold.core import dtypes, parsing
from patchfold.core.geometry import resolve
from patchfold.core.view import restrided


def pack_weights(
    weight: Any, bias: Any = None, *, channels_last: bool = False, backend: str | None = None
) -> Any:
    """Each filter as a column, ``(C·K, filters)``, with its bias as one more row if there is one.

    With one group, ``im2col(x, k, layout="rows", append_ones=True) @ pack_weights(w, b)`` is the convolution.

    Args:
        weight: ``(filters, C, *kernel)``, or ``(filters, inputs)`` for a fully connected layer.
        channels_last: Order each column as `im2col` orders the rows of a channels-last image.
    """
    framework = frameworks.tracing(weight)
    if framework is not None:
        return framework.pack_weights(weight, bias, channels_last, backend)
    return pack(weight, bias, channels_last, backend)


def pack(weight: Any, bias: Any, channels_last: Any, backend: Any) -> Any:
    source = calls.argument(weight, "weight")
    signature = source.view.signature
    shapes.check_packable(signature.shape)
    dtypes.check_movable(signature.dtype, "weight")
    filters, entries = signature.shape[0], math.prod(signature.shape[1:])
    offsets = None if bias is None else calls.argument(bias, "bias")
    if offsets is not None:
        check_bias(offsets, filters, source, "weight")
    packed = calls.allocate(
        source, (entries + (offsets is not None), filters), dtypes.native(signature.dtype)
    )
    step = packed.dtype.itemsize
    # As (filters, 1 window, entries), the matrix is the transpose of the rows that im2col makes.
    rows = restrided(packed, (filters, 1, entries), (step, 0, filters * step))
    last = parsing.parse_flag(channels_last, "channels_last")
    steps = [_unfolding(source, last, source._replace(view=rows), backend)]
    if offsets is not None:
        row = restrided(packed, (filters, 1, 1), (step, 0, 0), entries * filters * step)
        column = restrided(offsets.view, (filters, 1), (*offsets.view.strides, 0))
        steps.append(_unfolding(offsets._replace(view=column), last, source._replace(view=row), backend))
    for call in steps:
        call.run()
    return source.adapter.result(packed, source.array)


def filter_rows(layer: Layer, weight: Any) -> Any:
    """Some weights with their second axis moved last and then flattened, to multiply channels-last rows."""
    if math.prod(layer.kernel) == 1:
        return weight.reshape(len(weight), -1)
    rows = layer.empty(len(weight), 1, math.prod(weight.shape[1:]))
    layer.program.launch(
        _unfolding(calls.argument(weight, "weight"), True, calls.argument(rows, "out"), layer.backend)
    )
    return rows[:, 0]


def _unfolding(
    weight: calls.Argument, channels_last: bool, out: calls.Argument, backend: str | None
) -> calls.Call:
    """The im2col of a batch of filters, with one window that is all of each."""
    shape, strides = weight.view.signature[:2]
    if len(shape) == 2:
        shape, strides = (*shape, 1), (*strides, 0)
    kernel = shape[2:]
    if channels_last:
        shape, strides = ((first, *rest, second) for first, second, *rest in (shape, strides))
    geometry = resolve(shape, kernel, *shapes.spelling(by_rows=True, channels_last=channels_last))
    return calls.unfold(
        geometry, weight._replace(view=restrided(weight.view, shape, strides)), 0, out, backend
    )
