"""The derivatives of im2col and col2im. Both are linear, and each is the other's transpose.

A col2im is ``fold(weights · cols) / divisor + bias``, so its transpose is ``weights · unfold(g / divisor)``.
"""

import math
from collections.abc import Sequence
from typing import Any

from patchfold.core import symbolic
from patchfold.core.dtypes import DType
from patchfold.core.errors import BackendError
from patchfold.core.library import Library
from patchfold.core.operator import Arrays
from patchfold.core.window import Shape, WindowOptions
from patchfold.operators.columns.arithmetic import choose_arithmetic
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions


def unfold_tangents(lib: Library, options: UnfoldOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
    """The pad value and the appended ones are constants."""
    window = options.window
    cols = lib.apply("im2col", UnfoldOptions(window._replace(append_ones=False), options.backend), *tangents)
    if not window.append_ones:
        return [cols]
    dim = window.entry_axis(cols.ndim) - cols.ndim  # from the end, which a vmap leaves in place
    return [lib.step(lambda each: lib.append(each, each.ndim + dim, 0), cols)]


def unfold_adjoint(options: UnfoldOptions, inputs: Arrays) -> tuple[str, FoldOptions]:
    return "col2im", FoldOptions(options.window, inputs[0].dtype, inputs[0].shape, options.backend)


def fold_adjoint(options: FoldOptions, inputs: Arrays) -> tuple[str, UnfoldOptions] | None:
    (cols, *tables), is_sum = inputs, options.reduce == "sum" and not (options.taper or options.saturate)
    plain = is_sum and not any(tables) and cols.dtype == options.dtype and not options.window.append_ones
    return ("im2col", UnfoldOptions(options.window, options.backend)) if plain else None


def unfold_gradients(
    lib: Library, options: UnfoldOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
) -> Arrays:
    return [lib.apply(*unfold_adjoint(options, lib.types(inputs)), *gradients, None, None, like=inputs[0])]


def fold_tangents(lib: Library, options: FoldOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
    """The fill is a constant."""
    (_, weights, _), (of_cols, _, of_bias) = inputs, tangents
    if of_cols is not None:
        return [lib.apply("col2im", options._replace(fill=0), of_cols, weights, of_bias)]

    def spread(bias: Any) -> Any:
        window = options.window
        shape = (-1, *[1] * (0 if window.channels_last else window.rank)) if window.channels else ()
        per_channel = lib.table(bias, options.dtype, inputs[0]).reshape(shape)
        return lib.xp.broadcast_to(per_channel, options.shape) * 1  # as an array of its own

    return [lib.step(spread, of_bias)]


def fold_gradients(
    lib: Library, options: FoldOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
) -> Arrays:
    (cols, weights, bias), (gradient,) = inputs, gradients
    of_cols = _of_cols(lib, options, cols, weights, gradient) if needed[0] else None
    return of_cols, None, _of_bias(lib, options, bias, gradient) if needed[2] else None


def _of_cols(lib: Library, options: FoldOptions, cols: Any, weights: Any, gradient: Any) -> Any:
    window, dtype = options.window, lib.dtype(cols)
    if window.append_ones:
        without_ones = options._replace(window=window._replace(append_ones=False))
        rest = _of_cols(lib, without_ones, cols, weights, gradient)
        return lib.append(rest, window.entry_axis(rest.ndim), 0)
    gradient = gradient.real if dtype.kind != "c" and options.dtype.kind == "c" else gradient
    table = None
    if weights is not None or options.taper or options.reduce != "sum":
        accumulator = choose_arithmetic(dtype, options.dtype, "sum", True, False, False, False).accumulator
        table = lib.table(weights, accumulator, gradient)
        table = _taper(lib, options, accumulator, gradient) if options.taper else table
        if options.reduce != "sum":
            window = window._replace(pad_mode="constant")
            gradient = gradient * _reciprocal_divisor(lib, options, table, accumulator, gradient)
    adjoint = UnfoldOptions(window, options.backend)
    if table is None:
        gradient = gradient if lib.dtype(gradient) == dtype else lib.cast(gradient, dtype)
        return lib.apply("im2col", adjoint, gradient, like=cols)
    per_entry = _per_entry(lib, window, window.split(options.shape)[1], table)
    weighted = lib.apply("im2col", adjoint, gradient) * per_entry
    return lib.cast(weighted, dtype)


def _of_bias(lib: Library, options: FoldOptions, bias: Any, gradient: Any) -> Any:
    window, ndim, dtype = options.window, len(options.shape), lib.dtype(bias)
    kept = ndim - 1 - (0 if window.channels_last else window.rank) if window.channels and bias.shape else None
    gradient = gradient.real if dtype.kind != "c" and options.dtype.kind == "c" else gradient
    total = gradient.sum(tuple(dim for dim in range(ndim) if dim != kept))
    return lib.table(total.reshape(bias.shape), dtype, bias)


def _fold_one_plane(
    lib: Library, options: FoldOptions, shape: Shape, patches: Any, taper: str | None = None
) -> Any:
    window = _one_plane(options.window)
    plain = FoldOptions(window, lib.dtype(patches), shape, options.backend, taper=taper)
    cols = lib.xp.broadcast_to(patches, symbolic.cols_shape(window, shape))
    return lib.apply("col2im", plain, cols, None, None)


def _one_plane(window: WindowOptions) -> WindowOptions:
    return window._replace(layout="patches", channels=False, channels_last=False, pad_mode="constant")


def _taper(lib: Library, options: FoldOptions, accumulator: DType, like: Any) -> Any:
    """As the col2im of one window of ones, since a CUDA graph cannot capture the library's own upload."""
    window = options.window._replace(padding="valid", dilation=(1,) * options.window.rank, flip=False)
    one = lib.one(accumulator, like)
    return _fold_one_plane(lib, options._replace(window=window), window.kernel, one, options.taper)


def _reciprocal_divisor(lib: Library, options: FoldOptions, table: Any, accumulator: DType, like: Any) -> Any:
    """One plane of it, which broadcasts against the image; 0 where the divisor is."""
    if table is None:
        table = lib.one(accumulator, like)
    elif options.reduce == "wola":
        table = table * table
    divisor = _fold_one_plane(lib, options, options.window.split(options.shape)[2], table)
    reciprocal = lib.xp.where(divisor == 0, 0, 1 / divisor)
    return reciprocal[..., None] if options.window.channels_last else reciprocal


def _per_entry(lib: Library, window: WindowOptions, channels: int, table: Any) -> Any:
    """The weights, to broadcast against the columns."""
    table = table[..., None] if window.channels_last else table
    if window.layout == "patches":
        return table
    entries = lib.xp.broadcast_to(table, window.join((), channels, window.kernel))
    count = channels * math.prod(window.kernel)
    return entries.reshape((count, 1) if window.layout == "columns" else (count,))


def check_fold(options: FoldOptions, needed: Sequence[bool]) -> None:
    cols, weights, bias = needed
    if weights:
        raise BackendError(
            "weights needs a gradient, which col2im does not give; detach it, or " + _by_hand(options)
        )
    if cols and options.reduce in ("max", "min"):
        raise BackendError(
            f"cols needs a gradient, which reduce={options.reduce!r} does not give; detach it, or use "
            "reduce='sum', 'mean' or 'wola'"
        )
    if options.saturate and (cols or bias):
        raise BackendError(
            f"{'cols' if cols else 'bias'} needs a gradient, which saturate=True does not give; detach it, "
            "or clip the result instead"
        )


def _by_hand(options: FoldOptions) -> str:
    """A weighted result from plain sums, as expressions that suit both PyTorch and JAX."""
    window = options.window
    channels, taps = window.split(options.shape)[1], math.prod(window.kernel)
    if window.layout == "patches":
        spread = "weights[..., None]" if window.channels_last else "weights"
    else:
        tap = f"np.arange({channels * taps}) " + (f"// {channels}" if window.channels_last else f"% {taps}")
        tap = f"np.append({tap}, 0)" if window.append_ones else tap
        spread = f"weights.reshape(-1)[{tap}{', None' if window.layout == 'columns' else ''}]"
    if options.reduce == "sum":
        return f"set `w = {spread}` and take `col2im(cols * w, ...)` without weights"
    share = "w * w" if options.reduce == "wola" else "w"
    padding = "" if window.pad_mode == "constant" else ", pad_mode"
    gaps = "" if options.fill is None else ", putting fill where the divisor is 0"
    return (
        f"set `w = {spread}` and take `col2im(cols * w, ...) / col2im(ones_like(cols) * {share}, ...)` "
        f"without weights, reduce{padding}, fill and bias{gaps}; add any bias afterwards"
    )
