"""`im2col` and `col2im`."""

from typing import Any

from patchfold.api import routing
from patchfold.core import forking
from patchfold.core.errors import GeometryError
from patchfold.core.parsing import Ints, Padding
from patchfold.core.window import WindowOptions
from patchfold.operators.columns.chosen.definition import COL2IM_AT, IM2COL_AT
from patchfold.operators.columns.definition import COL2IM, IM2COL
from patchfold.operators.columns.options import UnfoldOptions

# Until they are checked, options hold whatever the caller passed.
_window: Any = WindowOptions


def im2col(
    x: Any,
    kernel: Ints,
    *,
    at: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str = "columns",
    channels_last: bool = False,
    channels: bool = True,
    pad_mode: str = "constant",
    pad_value: complex = 0,
    flip: bool = False,
    append_ones: bool = False,
    out: Any = None,
    backend: str | None = None,
) -> Any:
    """Copy every window of an image into a column, a row or a patch.

    Along each axis, tap ``k`` of window ``o`` is element ``o*stride + k*dilation - before``.

    Args:
        x: The image, ``(*batch, C, *spatial)``: an array of any supported library, with any strides.
        kernel: Taps per axis. An int suits images of 1, 2, 4 or 5 axes; a sequence gives the rank itself.
        at: Each window's first element, in place of ``stride`` and ``padding``: integers of shape
            ``(L, rank)`` for every image, ``(*batch, L, rank)`` for each image's own, or
            ``(L, batch axes + rank)`` for one list over the batch, whose result has no batch axes.
        stride: The step between windows; an int, or one per axis.
        padding: An int, one int or ``(before, after)`` pair per axis, "valid", "same" or "cover".
        dilation: The step between taps; an int, or one per axis.
        layout: "columns" is ``(*batch, C·K, L)``, "rows" is ``(*batch, L, C·K)`` and "patches" is
            ``(*batch, *windows, C, *kernel)``, for K taps and L windows.
        channels_last: The image is ``(*batch, *spatial, C)``, and C follows the taps in the result.
        channels: False if there is no channel axis, so that every leading axis is batch.
        pad_mode: "constant", "edge", "reflect", "symmetric" or "wrap", as in `numpy.pad`.
        pad_value: What "constant" pads with. A tensor or a JAX array may have a gradient.
        flip: Reverse the taps on every axis.
        append_ones: End each column or row with a 1, so that a matrix product adds a bias.
        out: Write here instead of to a new array.
        backend: A name from `backend_status`. By default, where ``x`` lives.

    Returns:
        ``out``, or a new contiguous array of the same kind and type as ``x``, on the same device.
    """
    spelled = kernel, stride, padding, dilation, layout, channels_last, channels, pad_mode, flip, append_ones
    if at is None and type(pad_value) is int:
        cols = routing.call(IM2COL, (spelled, backend, pad_value), (x, out))
        return routing.as_fx_node(im2col, locals()) if cols is None else cols
    if (framework := routing.route(x)) is None:
        return routing.as_fx_node(im2col, locals())
    window = _window(*spelled)
    if out is None and routing.is_variable(framework, pad_value):
        return framework.padded(
            lambda image: _unfold(framework, UnfoldOptions(window, backend), image, at, None), x, pad_value
        )
    return _unfold(framework, UnfoldOptions(window, backend, pad_value), x, at, out)


def _unfold(framework: Any, options: UnfoldOptions, x: Any, at: Any, out: Any) -> Any:
    if at is None:
        return framework.call(IM2COL, options, (x, out))
    _check_rows(at)
    options = UnfoldOptions(options.window, options.backend, options.pad_value, -1)
    if routing.is_stored(framework, x):
        return forking.load("patchfold.composite.sampling").from_storage(options, x, at, out)
    return framework.call(IM2COL_AT, options, (x, at, out))


def _check_rows(at: Any) -> None:
    """`nonzero` gives a tuple with an array for each axis, whose shape can be that of a list of windows."""
    if isinstance(at, tuple) and any(hasattr(each, "shape") for each in at):
        raise GeometryError(
            "at is a tuple of arrays, which could each be an axis or a window; pass one array with a row for "
            "each window, such as argwhere(mask) or stack(nonzero(mask), -1)"
        )


def col2im(
    cols: Any,
    shape: Ints,
    kernel: Ints,
    *,
    at: Any = None,
    stride: Ints = 1,
    padding: Padding = 0,
    dilation: Ints = 1,
    layout: str = "columns",
    channels_last: bool = False,
    channels: bool = True,
    pad_mode: str = "constant",
    pad_value: complex = 0,
    flip: bool = False,
    append_ones: bool = False,
    reduce: str = "sum",
    weights: Any = None,
    window_weights: Any = None,
    bias: Any = None,
    fill: float | None = None,
    saturate: bool = False,
    dtype: Any = None,
    out: Any = None,
    accumulate: bool = False,
    algorithm: str = "auto",
    backend: str | None = None,
) -> Any:
    """Put windows back where they came from, combining those that overlap.

    With ``reduce="sum"`` this is the exact adjoint of `im2col` under the same options, which `im2col`
    describes. ``pad_value`` is ignored, so that one set of options serves both calls.

    Args:
        cols: The windows, shaped as `im2col` returns them.
        shape: The whole shape of the result, batch and channels included.
        reduce: "sum"; "mean", Σw·x / Σw; "wola", Σw·x / Σw²; "max" or "min".
        weights: A real array of the kernel's shape, "hann" or "gaussian".
        window_weights: One real number for each window, ``(L,)`` or ``(*batch, L)``. A term's weight is its
            window's times its tap's.
        bias: One value per channel, added to every element.
        fill: The value, before the bias, of elements that no window touches. Without it their sum is 0, and
            any other reduction of them is an error.
        saturate: Clamp to the result type's finite range instead of overflowing.
        dtype: The result's type. By default that of ``out`` or ``cols``; integer sums are 64 bits wide.
        out: Write here instead of to a new array.
        accumulate: Add to what ``out`` holds.
        algorithm: "auto" is the tuned path. "scatter", "gather" and "gcd" are the classic kernels, for
            comparison: they do plain sums, with the same bits, and "scatter" needs the CPU.
        backend: A name from `backend_status`. By default, where ``cols`` lives.

    Returns:
        ``out``, or a new contiguous array of the same kind as ``cols``, on the same device.
    """
    window = kernel, stride, padding, dilation, layout, channels_last, channels, pad_mode, flip, append_ones
    shape = (*shape,) if isinstance(shape, tuple) else shape  # A `torch.Size` is no key for the cache.
    taper, table = (weights, None) if isinstance(weights, str) else (None, weights)
    spelled = window, dtype, shape, backend, reduce, taper, saturate, algorithm, fill, accumulate
    if at is None and window_weights is None:
        image = routing.call(COL2IM, spelled, (cols, table, bias, out))
    else:
        _check_rows(at)
        image = routing.call(COL2IM_AT, (*spelled, -1), (cols, table, bias, at, window_weights, out))
    return routing.as_fx_node(col2im, locals()) if image is None else image
