"""The options of im2col and col2im, and their checks against the shapes and types of the arrays."""

import math
from collections.abc import Hashable
from marshal import dumps
from numbers import Number
from typing import Any, NamedTuple

from patchfold import devices
from patchfold.core import dtypes, parsing, symbolic
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.geometry import resolve
from patchfold.core.view import ArrayType
from patchfold.core.window import Shape, WindowOptions, parse
from patchfold.devices import float_mode
from patchfold.operators.columns import coverage
from patchfold.operators.columns.arithmetic import (
    REDUCTIONS,
    TAPERS,
    Arithmetic,
    choose_arithmetic,
    result_type,
)
from patchfold.operators.columns.mismatch import fold_geometry

ALGORITHMS = ("auto", "scatter", "gather", "gcd")


class UnfoldOptions(NamedTuple):
    window: WindowOptions
    backend: str | None = None
    pad_value: complex = 0
    listed: int = 0  # the batch axes that each row of `at` starts with; -1 until that is checked

    def key(self) -> Hashable:
        return dumps(self.window + self[1:], 2)


class FoldOptions(NamedTuple):
    window: WindowOptions
    dtype: DType
    shape: Shape
    backend: str | None = None
    reduce: str = "sum"
    taper: str | None = None  # `weights`, if that is a name
    saturate: bool = False
    algorithm: str = "auto"
    fill: float | None = 0  # None: elements that nothing reaches are an error, unless this is a sum
    accumulate: bool = False
    listed: int = 0  # as in `UnfoldOptions`

    def key(self) -> Hashable:
        return dumps(self.window + self[2:], 2), self.dtype

    @property
    def must_reach_all(self) -> bool:
        return self.fill is None and self.reduce != "sum"

    def arithmetic(self, cols: DType, weighted: bool, fractional_bias: bool = False) -> Arithmetic:
        weighted = weighted or self.taper is not None
        return choose_arithmetic(
            cols, self.dtype, self.reduce, weighted, fractional_bias, self.saturate, self.accumulate
        )

    def unchecked(self) -> "FoldOptions":
        """What `check_reached` could not see shows as NaN, in a type that has it."""
        if not self.must_reach_all:
            return self
        return self._replace(fill=0 if dtypes.is_integer(self.dtype) else math.nan)


def check_unfold(options: UnfoldOptions, x: ArrayType, out: ArrayType | None) -> UnfoldOptions:
    concrete = symbolic.is_concrete(x.shape)
    window = resolve(x.shape, *options.window).window if concrete else parse(x.shape, *options.window)
    return UnfoldOptions(window, devices.parse(options.backend), check_copy(options, window, x, out))


def check_copy(options: UnfoldOptions, window: WindowOptions, x: ArrayType, out: ArrayType | None) -> complex:
    """The types of an im2col. Returns its pad value."""
    dtypes.check_movable(x.dtype, "x")
    if out is not None and dtypes.native(out.dtype) != dtypes.native(x.dtype):
        raise DTypeError(
            f"out has type {out.dtype} but x has type {x.dtype}; im2col copies bits, so they must match"
        )
    value = dtypes.parse_number(options.pad_value, "pad_value") if window.pad_mode == "constant" else 0
    pad_bytes(window.pad_mode, value, x.dtype)  # which checks that it fits
    return value


@float_mode.standard
def pad_bytes(pad_mode: str, pad_value: Any, dtype: DType) -> bytes:
    if pad_mode != "constant" or (type(pad_value) is int and pad_value == 0):
        return bytes(dtype.itemsize)
    return dtypes.encode_element(dtypes.parse_number(pad_value, "pad_value"), dtype, "pad_value")


def check_fold(
    given: FoldOptions,
    cols: ArrayType,
    weights: ArrayType | None,
    bias: ArrayType | None,
    out: ArrayType | None,
) -> FoldOptions:
    shape, window = fold_shape(given, cols.shape)
    options = check_arithmetic(given._replace(window=window, shape=shape), cols, weights, bias, out)
    check_reached(options, None)
    return options


def check_arithmetic(
    given: FoldOptions,
    cols: ArrayType,
    weights: ArrayType | None,
    bias: ArrayType | None,
    out: ArrayType | None,
    weighted: bool = False,
) -> FoldOptions:
    """The rest of a col2im whose shape and window are checked. It may be ``weighted`` by window."""
    shape, window, weighted = given.shape, given.window, weighted or weights is not None
    reduce = parsing.parse_choice(given.reduce, "reduce", REDUCTIONS)
    asked = None if given.dtype is None else dtypes.parse_dtype(given.dtype)
    options = FoldOptions(
        window=window,
        dtype=result_type(cols.dtype, reduce, asked, out and out.dtype),
        shape=shape,
        backend=devices.parse(given.backend),
        reduce=reduce,
        taper=None if given.taper is None else parsing.parse_choice(given.taper, "weights", TAPERS),
        saturate=parsing.parse_flag(given.saturate, "saturate"),
        algorithm=parsing.parse_choice(given.algorithm, "algorithm", ALGORITHMS),
        fill=coverage.parse_fill(given.fill),
        accumulate=parsing.parse_flag(given.accumulate, "accumulate"),
        listed=given.listed,
    )
    arithmetic = with_fill(options.arithmetic(cols.dtype, weighted), options.fill, options.dtype)
    if options.accumulate and out is None:
        raise GeometryError("accumulate=True adds to what out holds, but out=None; pass out")
    if weights is not None:
        check_weights(*weights, window.kernel)
    if bias is not None:
        _check_bias(bias, window.split(shape)[1], options.dtype)
    if options.algorithm != "auto":
        _check_classic(options, cols.dtype, arithmetic, weights is not None or options.taper is not None)
    return options


def fold_shape(options: FoldOptions, cols: Shape) -> tuple[Shape, WindowOptions]:
    if symbolic.is_concrete(cols):
        geometry = fold_geometry(cols, options.shape, options.window)
        return geometry.shape, geometry.window
    entries: Any = options.shape if parsing.is_sequence(options.shape) else (options.shape,)
    shape = tuple(
        parsing.parse_shape(size)[0] if isinstance(size, Number | str) else size for size in entries
    )
    window = parse(shape, *options.window)
    if cols != (expected := symbolic.cols_shape(window, shape)):
        raise GeometryError(
            f"cols has shape {cols}, but an image of shape {shape} needs {expected}; check shape, stride and "
            "padding"
        )
    return shape, window


@float_mode.standard
def with_fill(arithmetic: Arithmetic, fill: float | None, result: DType) -> Arithmetic:
    bits = coverage.encode_fill(fill, result, arithmetic.accumulator) if fill else b""
    return arithmetic._replace(fill=bits)


def check_reached(options: FoldOptions, weights: Array | None) -> None:
    """As far as the sizes are known. ``weights`` are the caller's, if their values are known."""
    window = options.window
    batch, channels, spatial = window.split(options.shape)
    if options.must_reach_all and symbolic.is_concrete(spatial):
        planes = [size if type(size) is int else 1 for size in (*batch, channels)]
        geometry = resolve(window.join(planes[:-1], planes[-1], spatial), *window)
        coverage.check_reached(geometry, options.reduce, weights)


def check_weights(shape: Shape, dtype: DType, kernel: Shape) -> None:
    dtypes.check_arithmetic(dtype, "weights")
    if dtype.kind == "c":
        raise DTypeError(f"weights has type {dtype} but must be real; multiply cols by it instead")
    if shape != kernel:
        raise GeometryError(
            f"weights has shape {shape} but needs the kernel's shape, {kernel}; pass one value per tap, or "
            "'hann' or 'gaussian'"
        )


def _check_bias(bias: ArrayType, channels: int, result: DType) -> None:
    dtypes.check_arithmetic(bias.dtype, "bias")
    if bias.shape not in ((channels,), ()):
        raise GeometryError(
            f"bias has shape {bias.shape} but the image has {channels} channel(s); pass one value per "
            "channel, "
            f"shape {(channels,)}"
        )
    if bias.dtype.kind == "c" and result.kind != "c":
        raise DTypeError(
            f"bias has type {bias.dtype} but the result is {result}; pass a real bias or a complex dtype"
        )


def _check_classic(options: FoldOptions, cols: DType, arithmetic: Arithmetic, weighted: bool) -> None:
    exact, pad_mode = dtypes.is_integer(arithmetic.accumulator), options.window.pad_mode
    beyond = {
        f"reduce={options.reduce!r}": options.reduce != "sum",
        "weights": weighted,
        "fill": arithmetic.fill,
        f"pad_mode={pad_mode!r}": pad_mode != "constant",
        f"saturate=True on {cols}": options.saturate and exact and cols.itemsize == 8,
    }
    for option in filter(beyond.get, beyond):
        raise GeometryError(
            f"algorithm={options.algorithm!r} only does plain sums, not {option}; use algorithm='auto'"
        )
