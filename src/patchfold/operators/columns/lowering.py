"""From a geometry and the signatures of its arrays to problems."""

from typing import NamedTuple

from patchfold.core import dtypes
from patchfold.core.geometry import Axis, Geometry
from patchfold.core.view import HOST, ArraySignature, contiguous_strides
from patchfold.core.window import Shape, WindowOptions
from patchfold.operators.columns.arithmetic import Arithmetic
from patchfold.operators.columns.coverage import covers
from patchfold.operators.columns.problem import Operand, Plane, Problem, Span


class _ColsStrides(NamedTuple):
    channel: int
    taps: tuple[int, ...]
    windows: tuple[int, ...]


def lower_im2col(
    geometry: Geometry, image: ArraySignature, cols: ArraySignature, pad_value: bytes
) -> list[Problem]:
    problem = without_skipped(_lower(geometry, image, cols))._replace(pad_value=pad_value)
    ones = [_trailing_ones(geometry, problem, cols)] if geometry.window.append_ones else []
    problems = [problem, *ones]
    return [problem for problem in problems if problem.cols_elements]


def lower_col2im(
    geometry: Geometry,
    image: ArraySignature,
    cols: ArraySignature,
    arithmetic: Arithmetic,
    weights: ArraySignature | None,
    bias: ArraySignature | None,
    taper: str | None = None,
) -> list[Problem]:
    if arithmetic.fill and (weights is None or taper) and all(map(covers, geometry.axes)):
        arithmetic = arithmetic._replace(fill=b"")
    problem = _lower(geometry, image, cols)._replace(arithmetic=arithmetic)
    if arithmetic.reduce != "sum":
        problem = problem._replace(pad_mode="constant")
    if weights is not None:
        problem = _with_weights(problem, weights, geometry.window.flip, taper)
    if bias is not None:
        strides = (0,) * (len(problem.planes) - len(bias.shape)) + bias.strides  # as NumPy broadcasts
        planes = tuple(plane._replace(bias=by) for plane, by in zip(problem.planes, strides, strict=True))
        problem = problem._replace(planes=planes, bias=_operand(bias))
    return _by_parts(problem) if problem.image_elements else []


def without_skipped(problem: Problem) -> Problem:
    """An im2col without the elements before its first window, unless the padding repeats them."""
    spans, offset = [], problem.image.offset
    for span in problem.spans:
        axis = span.axis
        if axis.before < 0 and (problem.pad_mode == "constant" or not axis.padded):
            kept = range(min(-axis.before, axis.size), axis.size)
            part = axis.part(kept, range(axis.windows))
            # If nothing is left, all that remains is padding.
            span = span._replace(axis=part._replace(before=0, after=part.after + part.before))
            offset += kept.start * span.image
        spans.append(span)
    return problem._replace(spans=tuple(spans), image=problem.image._replace(offset=offset))


def _operand(signature: ArraySignature, offset: int = 0) -> Operand:
    return Operand(signature.dtype, offset, signature.misalignment, signature.device == HOST, signature.fresh)


def _lower(geometry: Geometry, image: ArraySignature, cols: ArraySignature) -> Problem:
    batch = len(geometry.batch)
    channel, spatial = _split_channel(geometry.window, image.strides[batch:])
    strides = cols_strides(geometry.window, geometry.channels, geometry.windows, cols.strides[batch:])
    planes = [Plane(*entry) for entry in zip(geometry.batch, image.strides, cols.strides, strict=False)]
    planes.append(Plane(geometry.channels, channel, strides.channel))
    taps, offset = oriented(geometry.window.kernel, strides.taps, geometry.window.flip)
    spans = [Span(*entry) for entry in zip(geometry.axes, spatial, taps, strides.windows, strict=True)]
    operands = _operand(image), _operand(cols, offset)
    return Problem(tuple(planes), tuple(spans), *operands, image.device, geometry.window.pad_mode)


def _split_channel(window: WindowOptions, strides: tuple[int, ...]) -> tuple[int, tuple[int, ...]]:
    if not window.channels:
        return 0, strides[-window.rank :]
    return (strides[-1], strides[:-1]) if window.channels_last else (strides[0], strides[1:])


def _entry_and_window(window: WindowOptions, strides: tuple[int, ...]) -> tuple[int, int]:
    return (strides[-2], strides[-1]) if window.layout == "columns" else (strides[-1], strides[-2])


def cols_strides(window: WindowOptions, channels: int, windows: Shape, strides: Shape) -> _ColsStrides:
    """From the strides of the columns after their batch axes."""
    if window.layout == "patches":
        of_windows, patch = strides[: len(windows)], strides[len(windows) :]
    else:
        entry, between = _entry_and_window(window, strides)
        of_windows = contiguous_strides(windows, between)
        counts = (*window.kernel, channels) if window.channels_last else (channels, *window.kernel)
        patch = contiguous_strides(counts, entry)
    return _ColsStrides(*_split_channel(window, patch), of_windows)


def oriented(kernel: tuple[int, ...], strides: tuple[int, ...], flip: bool) -> tuple[tuple[int, ...], int]:
    """Tap strides, and the offset of tap 0."""
    if not flip:
        return strides, 0
    last = sum((taps - 1) * stride for taps, stride in zip(kernel, strides, strict=True))
    return tuple(-stride for stride in strides), last


def _with_weights(problem: Problem, weights: ArraySignature, flip: bool, taper: str | None) -> Problem:
    strides, offset = oriented(weights.shape, weights.strides, flip)
    spans = tuple(span._replace(weight=stride) for span, stride in zip(problem.spans, strides, strict=True))
    return problem._replace(spans=spans, weights=_operand(weights, offset)._replace(taper=taper))


def _trailing_ones(geometry: Geometry, problem: Problem, cols: ArraySignature) -> Problem:
    """The appended entries are the im2col of an empty signal that is padded with ones."""
    entry, window = _entry_and_window(geometry.window, cols.strides)
    entries, windows = _entry_and_window(geometry.window, cols.shape)
    return problem._replace(
        planes=tuple(plane._replace(image=0) for plane in problem.planes[:-1]),
        spans=(Span(Axis(0, 1, 1, 1, 0, windows), 0, 0, window),),
        cols=_operand(cols, (entries - 1) * entry),
        pad_mode="constant",
        pad_value=dtypes.encode_element(1, cols.dtype, "append_ones"),
    )


def _by_parts(problem: Problem) -> list[Problem]:
    """Real problems that fold a complex one."""
    if problem.image.dtype.kind != "c":
        return [problem]
    image, cols, bias = problem.image, problem.cols, problem.bias
    real = problem._replace(image=_part(image, 0), cols=_part(cols, 0), bias=bias and _part(bias, 0))
    arithmetic = problem.arithmetic
    assert arithmetic is not None
    complex_bias = bias if bias is not None and bias.dtype.kind == "c" else None
    if cols.dtype.kind == "c" and bias == complex_bias and not arithmetic.fill:
        parts = Plane(2, *(_part_bytes(each) if each else 0 for each in (image, cols, complex_bias)))
        return [real._replace(planes=(*problem.planes, parts))]
    imaginary = problem._replace(
        image=_part(image, 1),
        bias=complex_bias and _part(complex_bias, 1),
        arithmetic=arithmetic._replace(fill=b""),
    )
    if cols.dtype.kind == "c":
        return [real, imaginary._replace(cols=_part(cols, 1))]
    # Real columns add nothing to the imaginary part: give it one window, which lies on the padding.
    untouched = tuple(
        span._replace(axis=Axis(span.axis.size, 1, 1, 1, 1, -span.axis.size)) for span in real.spans
    )
    return [real, imaginary._replace(spans=untouched, pad_mode="constant")]


def _part_bytes(operand: Operand) -> int:
    return operand.dtype.itemsize // 2


def _part(operand: Operand, index: int) -> Operand:
    offset = operand.offset + index * _part_bytes(operand)
    return operand._replace(dtype=dtypes.part_type(operand.dtype), offset=offset)
