"""The options of a window reduction, and their checks. Sizes may be a compiler's symbols."""

import math
import numbers
from collections.abc import Hashable
from marshal import dumps
from typing import Any, NamedTuple

import numpy as np

from patchfold import devices
from patchfold.core import dtypes, parsing, symbolic
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import DTypeError, GeometryError, one_of
from patchfold.core.geometry import place
from patchfold.core.view import ArrayType
from patchfold.core.window import Shape, WindowOptions, parse

SELECTIONS = ("min", "max", "rank", "median")
# These come out the same if a box is reduced one axis after the other.
SEPARABLE = ("min", "max", "sum", "mean")

_NAMES = ("min", "max", "median", "sum", "mean", "var", "std")
# A float32 counts exactly up to the first. At the second, a megapixel's medians take a minute.
MOST_TAPS, _MOST_VISITED_TAPS = 2**24, 2**16
# Their table must fit the 64 kB that OpenCL promises for constants, in six dimensions too.
_MOST_RUNS = 2048
_SCIPY_MODES = {"nearest": "edge", "mirror": "reflect"}


class ReduceOptions(NamedTuple):
    """In ``window``, the pad mode may also be "ignore"."""

    window: WindowOptions
    backend: str | None = None
    reduce: str = "max"  # one of `_NAMES`, or "rank"
    pad_value: float = 0
    skip_nan: bool = False
    footprint: Any = None  # as nested lists, until it is checked
    taps: tuple[int, ...] = ()  # the footprint's, in row-major order; none for the whole box
    rank: int = 0
    dtype: Any = None  # of the result; None until the options are checked

    def key(self) -> Hashable:
        return dumps(self.window + self[1:-1], 2), self.dtype

    @property
    def ignores(self) -> bool:
        return str(self.window.pad_mode) == "ignore"

    @property
    def plain_window(self) -> WindowOptions:
        """That of im2col with the same windows."""
        return self.window._replace(pad_mode="constant") if self.ignores else self.window

    @property
    def tap_count(self) -> int:
        """Of the taps that take part."""
        return len(self.taps) or math.prod(self.window.kernel)

    def mask(self) -> Array:
        """The footprint."""
        flat = np.full(math.prod(self.window.kernel), not self.taps)
        flat[list(self.taps)] = True
        return flat.reshape(self.window.kernel)

    def result_shape(self, image: Shape) -> Shape:
        batch, channels, _ = self.window.split(image)
        return self.window.join(batch, channels, symbolic.window_counts(self.plain_window, tuple(image)))


def tap_scale(reduce: str, taps: int, dtype: DType) -> float:
    """The power of two that taps are multiplied by, so that a sum of them or their differences is finite."""
    if reduce not in ("mean", "var", "std") or dtypes.is_integer(dtype) or dtype.name == "float16":
        return 1.0
    # A difference can be twice the largest float, and the reciprocal of a sum of them must not be subnormal.
    return 0.5 ** ((taps - 1).bit_length() + 2 * (reduce != "mean"))


def check(given: ReduceOptions, x: ArrayType, out: ArrayType | None) -> ReduceOptions:
    pad_mode: Any = _pad_mode(given.window.pad_mode)
    window = parse(tuple(x.shape), *given.window._replace(pad_mode="constant"))._replace(pad_mode=pad_mode)
    options = given._replace(
        window=window,
        backend=devices.parse(given.backend),
        pad_value=_pad_value(given.pad_value, pad_mode, x.dtype),
        skip_nan=parsing.parse_flag(given.skip_nan, "skip_nan") and not dtypes.is_integer(x.dtype),
        footprint=None,
        taps=given.taps if given.footprint is None else _taps(given.footprint, window.kernel),
    )
    if given.dtype is None:
        options = _with_reduction(options, given.reduce)
        options = options._replace(dtype=_result_type(options.reduce, x.dtype))
    if out is not None and dtypes.native(out.dtype) != options.dtype:
        raise DTypeError(
            f"out has type {out.dtype}, but the result has type {options.dtype}; they must match"
        )
    _check_sizes(options, x)
    return options


def _pad_mode(mode: Any) -> str:
    if isinstance(mode, str) and mode in _SCIPY_MODES:
        raise GeometryError(f"pad_mode={mode!r} is SciPy's name; here it is {_SCIPY_MODES[mode]!r}")
    return parsing.parse_pad_mode(mode, "ignore")


def _pad_value(value: Any, pad_mode: str, dtype: DType) -> Any:
    number = dtypes.parse_number(value, "pad_value")
    if pad_mode == "constant":
        dtypes.encode_element(number, dtype, "pad_value")  # which checks that it fits
        return number
    if number != 0:
        raise GeometryError(
            f"pad_value={number!r} has no effect with pad_mode={pad_mode!r}; pass pad_mode='constant' too"
        )
    return 0


def _taps(footprint: Any, kernel: Shape) -> tuple[int, ...]:
    mask = np.array(footprint, object)
    if mask.shape != kernel:
        raise GeometryError(f"footprint has shape {mask.shape}, but must have the kernel's, {kernel}")
    if not all(each in (0, 1) for each in mask.flat):
        raise DTypeError("footprint holds values other than true and false; for a mask, pass footprint != 0")
    mask = mask.astype(bool)
    if not mask.any():
        raise GeometryError("footprint has no true tap, so its windows are empty")
    if (runs := np.count_nonzero(np.diff(mask, prepend=False) & mask)) > _MOST_RUNS and not mask.all():
        raise GeometryError(
            f"footprint has {runs} runs of true taps along its last axis, and may have {_MOST_RUNS}; use a "
            "smaller or a more solid one"
        )
    return () if mask.all() else tuple(np.flatnonzero(mask).tolist())


def _with_reduction(options: ReduceOptions, reduce: Any) -> ReduceOptions:
    if isinstance(reduce, str) and reduce in _NAMES:
        return options._replace(reduce=str(reduce))
    if not isinstance(reduce, numbers.Integral) or isinstance(reduce, bool):
        raise GeometryError(f"reduce={reduce!r} is not known; use an int for a rank, or {one_of(_NAMES)}")
    rank, count = int(reduce), options.tap_count
    if not -count <= rank < count:
        raise GeometryError(
            f"reduce={rank} is a rank outside a window of {count} taps; it must be from {-count} "
            f"to {count - 1}"
        )
    # With fewer taps left, a rank beyond them gives the last, so the ends stay the ends.
    name = "min" if rank in (0, -count) else "max" if rank in (-1, count - 1) else "rank"
    return options._replace(reduce=name, rank=rank if name == "rank" else 0)


def _result_type(reduce: str, dtype: DType) -> DType:
    dtypes.check_arithmetic(dtype, "x")
    if dtype.kind == "c":
        why = "has no order" if reduce in SELECTIONS else "is not real"
        raise DTypeError(f"x has type {dtype}, which {why}; reduce its real and imaginary parts, or abs(x)")
    if reduce in SELECTIONS or not dtypes.is_integer(dtype):
        return dtypes.native(dtype)
    return np.dtype(np.float64 if reduce != "sum" else np.uint64 if dtype.kind == "u" else np.int64)


def _check_taps(options: ReduceOptions) -> None:
    kernel, separable = options.window.kernel, options.reduce in SEPARABLE and not options.taps
    skips_in_sums = options.skip_nan and options.reduce not in SELECTIONS
    taps, most = math.prod(kernel), MOST_TAPS if separable and not skips_in_sums else _MOST_VISITED_TAPS
    if taps <= most:
        return
    cause = "this reduction"
    if options.reduce in SEPARABLE and taps <= MOST_TAPS:
        cause += " with skip_nan=True" if separable else " with a footprint"
    raise GeometryError(
        f"a window of shape {kernel} has {taps} taps, and {cause} takes at most {most}; use a smaller "
        "window, or shrink the image first"
    )


def _check_sizes(options: ReduceOptions, x: ArrayType) -> None:
    _check_taps(options)
    if 0 in options.window.split(x.shape)[2]:
        raise GeometryError(f"a spatial axis of shape {x.shape} is empty, so no window has an element")
    options.result_shape(x.shape)
    needs_taps = options.ignores and dtypes.is_integer(options.dtype)
    if needs_taps and symbolic.is_concrete(x.shape) and _has_empty_window(options, x.shape):
        raise GeometryError(
            f"some windows have no tap on the image of shape {x.shape}, and {options.dtype} has no NaN for "
            "them; use less padding, or another pad_mode"
        )


def _has_empty_window(options: ReduceOptions, shape: Shape) -> bool:
    """Along an axis, the taps on the image are a range, and few windows differ in it."""
    counts = options.mask().astype(np.int32) if options.taps else None
    for axis in place(options.plain_window, shape):
        starts = np.arange(axis.windows) * axis.stride - axis.before
        first, stop = (-(-(edge - starts) // axis.dilation) for edge in (0, axis.size))
        first, stop = first.clip(0, axis.kernel), stop.clip(0, axis.kernel)
        if (first == stop).any():
            return True
        if counts is not None:
            first, stop = np.unique([first, stop], axis=1)
            sums = np.insert(counts.cumsum(0), 0, 0, 0)
            counts = np.moveaxis(sums[stop] - sums[first], 0, -1)
    return counts is not None and not counts.all()
