"""The rank and mean filters of ``scipy.ndimage``."""

import math
import operator
import sys
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from patchfold.api.reductions import is_compiling, listed, reduce_windows
from patchfold.arrays import adapter_for
from patchfold.compat.common import ParameterError, as_array, copy_of
from patchfold.core import dtypes, forking
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import DTypeError, GeometryError, one_of
from patchfold.core.parsing import MAX_RANK, Ints
from patchfold.operators.reductions.options import MOST_TAPS

Modes: TypeAlias = str | Sequence[str]

_PAD_MODES = {
    "reflect": "symmetric",
    "constant": "constant",
    "nearest": "edge",
    "mirror": "reflect",
    "wrap": "wrap",
    "grid-mirror": "symmetric",
    "grid-constant": "constant",
    "grid-wrap": "wrap",
}


class FilterError(ParameterError, RuntimeError):
    """A RuntimeError too, which is SciPy's error for many invalid arguments."""


class _Span(NamedTuple):
    """A window along one axis."""

    axis: int
    size: int
    origin: Any
    mode: Any


def minimum_filter(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The least element of the window around each element, as SciPy gives.

    Args:
        input: A real array.
        size: The window's length: one for all the filtered axes, or one for each.
        footprint: In place of ``size``, an array that is true at the window's taps.
        output: The result's type, or an array to write it to, which may be ``input``.
        mode: What lies beyond the edges: "reflect" (patchfold's "symmetric"), "mirror" (its "reflect"),
            "nearest", "wrap" or "constant". A window with no holes may have one for each axis.
        cval: The value for "constant".
        origin: How far the window moves toward lower indices. At 0, an even one has its extra tap there.
        axes: The axes to filter. None means all.

    Returns:
        An array of the shape of ``input``, and by default of its type.
    """
    if _is_compiled(input):
        return _in_graph("minimum_filter", input, output, size, mode, cval, origin, axes, footprint)
    return _extreme_filter("min", input, size, footprint, output, mode, cval, origin, axes)


def maximum_filter(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The greatest element of each window, as SciPy gives. See `minimum_filter` for the arguments."""
    if _is_compiled(input):
        return _in_graph("maximum_filter", input, output, size, mode, cval, origin, axes, footprint)
    return _extreme_filter("max", input, size, footprint, output, mode, cval, origin, axes)


def median_filter(
    input: Any,
    size: Ints | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The middle element of each window, or the upper of two, as SciPy gives. See `rank_filter`."""
    if _is_compiled(input):
        return _in_graph("median_filter", input, output, size, mode, cval, origin, axes, footprint)
    return _rank_filter(lambda taps: taps // 2, input, size, footprint, output, mode, cval, origin, axes)


def rank_filter(
    input: Any,
    rank: int,
    size: Ints | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The element at index ``rank`` of each sorted window, as SciPy gives; -1 is the greatest.

    The other arguments are those of `minimum_filter`. Only the two extreme ranks take a mode for each axis.
    """
    if _is_compiled(input):
        return _in_graph("rank_filter", input, output, size, mode, cval, origin, axes, footprint, rank)
    index = _int(rank, "rank")
    return _rank_filter(lambda _: index, input, size, footprint, output, mode, cval, origin, axes)


def percentile_filter(
    input: Any,
    percentile: float,
    size: Ints | None = None,
    footprint: Any = None,
    output: Any = None,
    mode: Modes = "reflect",
    cval: float = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The element ``percentile`` percent of the way up each sorted window, as SciPy gives.

    A negative percentile counts down from 100. Nothing is interpolated. See `rank_filter`.
    """
    if _is_compiled(input):
        return _in_graph(
            "percentile_filter", input, output, size, mode, cval, origin, axes, footprint, percentile
        )
    given = _real(percentile, "percentile")
    if not -100 <= given <= 100:
        raise FilterError(f"percentile={percentile!r} must be from -100 to 100")
    share = given + 100 if given < 0 else given

    def rank_among(taps: int) -> int:
        return min(int(taps * share / 100), taps - 1)

    return _rank_filter(rank_among, input, size, footprint, output, mode, cval, origin, axes)


def uniform_filter(
    input: Any,
    size: Ints = 3,
    output: Any = None,
    mode: Modes = "reflect",
    cval: complex = 0.0,
    origin: Ints = 0,
    *,
    axes: Ints | None = None,
) -> Any:
    """The mean of each window, as SciPy gives: an integer result is truncated after each axis.

    The arguments are those of `minimum_filter`, but ``input`` may be complex.
    """
    if _is_compiled(input):
        return _in_graph("uniform_filter", input, output, size, mode, cval, origin, axes)
    x = as_array(input, "input")
    dtype = _result_type(x, output)
    spans = _box(_axes(axes, x.ndim), size, origin, mode)
    if _type_of(x).kind != "c":
        return _deliver(_reduce_box(x, "mean", spans, _real(cval, "cval"), dtype), dtype, output)
    fill, part = dtypes.parse_number(cval, "cval"), dtypes.part_type(dtype)
    real = _reduce_box(x.real, "mean", spans, fill.real, part)
    imaginary = _reduce_box(x.imag, "mean", spans, fill.imag, part)
    return _deliver(real + 1j * imaginary, dtype, output)


def _is_compiled(input: Any) -> bool:
    return is_compiling() and isinstance(input, sys.modules["torch"].Tensor)


def _in_graph(
    name: str,
    input: Any,
    output: Any,
    size: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
    footprint: Any = None,
    *rank: Any,
) -> Any:
    """The filter as one node, since TorchDynamo cannot follow the checks. A node holds no NumPy type."""
    from patchfold.frameworks.torch.dispatch import in_graph

    if isinstance(output, type | np.dtype):
        output = np.dtype(output).name
    window = (size,) if footprint is None else (size, listed(footprint))
    return in_graph(
        __name__, "_from_graph", name, input, output, (*rank, *window), (mode, cval, origin, axes)
    )


def _from_graph(name: str, input: Any, output: Any, leading: Sequence[Any], others: Sequence[Any]) -> Any:
    mode, cval, origin, axes = _fixed(others)
    return globals()[name](
        input, *_fixed(leading), output=output, mode=mode, cval=cval, origin=origin, axes=axes
    )


def _fixed(value: Any) -> Any:
    """With each of the compiler's symbols at its present value."""
    if isinstance(value, list | tuple):
        return tuple(map(_fixed, value))
    return forking.load("patchfold.frameworks.torch.dispatch").present_value(value)


def _extreme_filter(
    reduce: str,
    input: Any,
    size: Any,
    footprint: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
) -> Any:
    x, taps = _real_array(input), _footprint(size, footprint)
    dtype, axes, fill = _result_type(x, output), _axes(axes, x.ndim), _real(cval, "cval")
    if taps is None or taps.all():
        spans = _box(axes, size if taps is None else taps.shape, origin, mode)
        return _deliver(_reduce_box(x, reduce, spans, fill, dtype), dtype, output)
    spans = _in_axis_order(axes, x.ndim, taps.shape, origin, mode)
    return _deliver(_select(x, reduce, spans, taps, _one_mode(mode), fill), dtype, output)


def _rank_filter(
    rank_among: Callable[[int], int],
    input: Any,
    size: Any,
    footprint: Any,
    output: Any,
    mode: Any,
    cval: Any,
    origin: Any,
    axes: Any,
) -> Any:
    x, taps = _real_array(input), _footprint(size, footprint)
    dtype, axes, fill = _result_type(x, output), _axes(axes, x.ndim), _real(cval, "cval")
    shape = _window_shape(size, len(axes)) if taps is None else taps.shape
    spans = _in_axis_order(axes, x.ndim, shape, origin, mode)
    count = math.prod(shape) if taps is None else int(taps.sum())
    reduce = _selection(rank_among(count), count)
    if count == math.prod(shape) and isinstance(reduce, str):
        return _deliver(_reduce_box(x, reduce, spans, fill, dtype), dtype, output)
    return _deliver(_select(x, reduce, spans, taps, _one_mode(mode), fill), dtype, output)


def _selection(rank: int, count: int) -> str | int:
    if not -count <= rank < count:
        raise FilterError(f"rank={rank} must be from {-count} to {count - 1}, for a window of {count} taps")
    return {count - 1: "max", 0: "min"}.get(rank % count, rank % count)


def _select(x: Any, reduce: str | int, spans: list[_Span], taps: Array | None, mode: Any, cval: float) -> Any:
    """All the axes at once, with ``cval`` converted to the type of ``x`` as in C."""
    if _pad_mode(mode) == "constant" and dtypes.is_integer(_type_of(x)):
        cval = math.trunc(cval) if math.isfinite(cval) else cval
        dtypes.encode_element(cval, _type_of(x), "cval")  # Raises if it does not fit.
    return _reduce(x, reduce, spans, cval, taps)


def _reduce_box(x: Any, reduce: str, spans: list[_Span], cval: float, dtype: DType) -> Any:
    """As if axis by axis in float64, with each pass stored as ``dtype``."""
    spans = [span for span in spans if span.size > 1]
    if not spans:
        return _cast(copy_of(x), dtype)
    modes = {_pad_mode(span.mode) for span in spans}
    fill = cval if "constant" in modes else 0
    truncates = reduce == "mean" and dtypes.is_integer(dtype)
    fits = math.prod(span.size for span in spans) <= MOST_TAPS
    if len(modes) == 1 and _type_of(x) == dtype and _holds(dtype, fill) and fits and not truncates:
        return _reduce(x, reduce, spans, fill)
    for span in spans:
        exact = _holds(_type_of(x), fill) and (dtypes.is_integer(_type_of(x)) or _type_of(x) == dtype)
        x = _cast(_reduce(x if exact else _widened(x), reduce, [span], fill), dtype)
    return x


def _reduce(x: Any, reduce: Any, spans: list[_Span], cval: float, taps: Array | None = None) -> Any:
    """One call, for spans that share a mode."""
    by_axis, mode = {span.axis: span for span in spans if span.size > 1}, _pad_mode(spans[0].mode)
    channels_last = x.ndim - 1 not in by_axis  # Much faster than a window of one tap along a short last axis.
    spatial = range(min(by_axis), x.ndim - channels_last)
    if len(spatial) > MAX_RANK:
        raise GeometryError(
            f"input has {x.ndim} axes, and only those from {spatial[-MAX_RANK]} on can be filtered, not axis "
            f"{spatial[0]}; choose the filtered ones with axes or size, and move them to the end"
        )
    window = [by_axis.get(axis, _Span(axis, 1, 0, mode)) for axis in spatial]
    kernel, padding = tuple(span.size for span in window), [_padding(span) for span in window]
    if 0 in x.shape:
        return copy_of(x)
    return reduce_windows(
        x,
        kernel,
        reduce,
        padding=padding,
        pad_mode=mode,
        pad_value=cval if mode == "constant" else 0,
        footprint=None if taps is None else taps.reshape(kernel),
        channels_last=channels_last,
        channels=channels_last,
    )


def _padding(span: _Span) -> tuple[int, int]:
    centre = span.size // 2
    before = centre + _int(span.origin, "origin")
    if not 0 <= before < span.size:
        raise GeometryError(
            f"origin={span.origin} must be from {-centre} to {span.size - 1 - centre}, for the window of "
            f"{span.size} along axis {span.axis}"
        )
    return before, span.size - 1 - before


def _pad_mode(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in _PAD_MODES:
        raise FilterError(f"mode={mode!r} is not known; use {one_of(_PAD_MODES)}")
    return _PAD_MODES[mode]


def _one_mode(mode: Any) -> Any:
    if _is_many(mode):
        raise FilterError(
            f"mode={mode!r} must be one string; only a minimum, maximum or mean over a window with no holes "
            "takes one for each axis"
        )
    return mode


def _box(axes: list[int], size: Any, origin: Any, mode: Any) -> list[_Span]:
    sizes = [int(_real(each, "size")) for each in _per_axis(size, "size", len(axes))]
    origins, modes = _per_axis(origin, "origin", len(axes)), _per_axis(mode, "mode", len(axes))
    return list(map(_Span, axes, sizes, origins, modes))


def _in_axis_order(axes: list[int], ndim: int, shape: tuple[int, ...], origin: Any, mode: Any) -> list[_Span]:
    """SciPy lays such a window on the sorted axes. Origins and modes follow only a partial ``axes``."""
    if len(shape) != len(axes):
        raise FilterError(f"footprint has shape {shape}, and needs one axis for each of the axes {axes}")
    sizes = dict(zip(sorted(axes), shape, strict=True))
    order = sorted(axes) if len(axes) == ndim else axes
    spans = _box(order, [sizes[axis] for axis in order], origin, mode)
    for span in spans:
        _padding(span)  # Here SciPy checks the origin even along an axis of one tap.
    return spans


def _window_shape(size: Any, count: int) -> tuple[int, ...]:
    shape = tuple(_int(each, "size") for each in _per_axis(size, "size", count))
    if any(length < 1 for length in shape):
        raise FilterError(f"size={size!r} must be at least 1 along every axis")
    return shape


def _footprint(size: Any, footprint: Any) -> Array | None:
    if footprint is None:
        if size is None:
            raise FilterError("the window is not given; pass size or footprint")
        return None
    if size is not None:
        warnings.warn("size has no effect beside a footprint; pass only one", UserWarning, stacklevel=4)
    taps = np.asarray(listed(footprint), bool)
    if not taps.any():
        raise FilterError("footprint has no true element, so every window would be empty")
    return taps


def _axes(axes: Any, ndim: int) -> list[int]:
    if axes is None:
        return list(range(ndim))
    given = [_int(axis, "axes") for axis in (axes if _is_many(axes) else [axes])]
    if not all(-ndim <= axis < ndim for axis in given):
        raise GeometryError(f"axes={axes!r} is out of range for an input of {ndim} axes")
    chosen = [axis % ndim for axis in given]
    if len(set(chosen)) < len(chosen):
        raise GeometryError(f"axes={axes!r} names an axis twice")
    return chosen


def _is_many(value: Any) -> bool:
    return not isinstance(value, str) and np.iterable(value)


def _per_axis(value: Any, name: str, count: int) -> list[Any]:
    entries = list(value) if _is_many(value) else [value] * count
    if len(entries) != count:
        raise FilterError(f"{name} has {len(entries)} entries, {value!r}, but {count} axes are filtered")
    return entries


def _int(value: Any, name: str) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError(f"{name} takes whole numbers, and {value!r} is not an int") from None


def _real(value: Any, name: str) -> float:
    number = dtypes.parse_number(value, name)
    if isinstance(number, complex):
        raise DTypeError(f"{name}={value!r} must be a real number")
    return number


def _real_array(input: Any) -> Any:
    x = as_array(input, "input")
    if _type_of(x).kind == "c":
        raise DTypeError(f"input has type {x.dtype}, whose values have no order; pass a real array")
    return x


def _type_of(array: Any) -> DType:
    return dtypes.native(dtypes.parse_dtype(array.dtype))


def _is_array(output: Any) -> bool:
    return hasattr(output, "reshape") and not isinstance(output, type)


def _result_type(x: Any, output: Any) -> DType:
    if _is_array(output) and tuple(output.shape) != tuple(x.shape):
        raise FilterError(f"output has shape {tuple(output.shape)}, but input has {tuple(x.shape)}")
    source = _type_of(x)
    dtype = source if output is None else dtypes.parse_dtype(output.dtype if _is_array(output) else output)
    for name, each in (("input", source), ("output", dtype)):
        if dtypes.family(each) == "float8":  # The family of every type that has no arithmetic.
            raise FilterError(f"{name} has type {each}; use bool, an integer, or a float of 16 to 64 bits")
    if (source.kind == "c") == (dtype.kind == "c"):
        return dtype
    if dtype.kind == "c" or _is_array(output):
        raise FilterError(f"input has type {source} and output {dtype}; both or neither must be complex")
    promoted = np.promote_types(dtype, np.complex64)
    warnings.warn(f"input is complex, so the result is {promoted}, not {dtype}", UserWarning, stacklevel=3)
    return promoted


def _holds(dtype: DType, value: float) -> bool:
    """Whether it is one of an integer type's values, or within a float type's range."""
    if not dtypes.is_integer(dtype):
        return not math.isfinite(value) or abs(value) <= dtypes.largest_float(dtype)
    low, high = dtypes.integer_range(dtype)
    return low <= value <= high and value == int(value)


def _widened(x: Any) -> Any:
    return _cast(x, np.dtype(np.float64 if adapter_for(x).has_doubles(x) else np.float32))


def _cast(x: Any, dtype: DType) -> Any:
    """Floats are truncated on their way to integers, bool included."""
    if dtype.kind == "b" and not dtypes.is_integer(_type_of(x)):
        return abs(x) >= 1
    if dtypes.parse_dtype(x.dtype) == dtype:
        return x
    if not hasattr(x, "astype"):
        return x.to(forking.load("patchfold.arrays.torch").torch_type(dtype))
    return x.astype(float if dtype == np.float64 else dtype)  # To JAX, `float` is the widest that is enabled.


def _deliver(result: Any, dtype: DType, output: Any) -> Any:
    result = _cast(result, dtype)
    if not _is_array(output):
        return result
    output[...] = result
    return output
