"""The checks of `at` and `window_weights` against the other arguments. Sizes may be a compiler's symbols."""

import math
from typing import Any

from patchfold import devices
from patchfold.core import dtypes, parsing, symbolic
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.view import ArrayType
from patchfold.core.window import Shape, WindowOptions, parse
from patchfold.operators.columns import options as grid
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions

# A GPU lists windows by 32-bit numbers.
_MOST_WINDOWS = 2**31


def check_unfold(options: UnfoldOptions, x: ArrayType, at: ArrayType, out: ArrayType | None) -> UnfoldOptions:
    window = _window(options.window, x.shape)
    listed = _listed(window, x.shape, at, options.listed)
    return UnfoldOptions(
        window, devices.parse(options.backend), grid.check_copy(options, window, x, out), listed
    )


def check_fold(given: FoldOptions, *types: Any) -> FoldOptions:
    """Of the operator's inputs, and its `out`."""
    cols, weights, bias, at, window_weights, out = types
    if at is None:
        shape, window = grid.fold_shape(given, cols.shape)
        listed, count = 0, math.prod(symbolic.window_counts(window, shape))
    else:
        shape = symbolic.parse_shape(given.shape)
        window = _window(given.window, shape)
        listed, count = _listed(window, shape, at, given.listed), at.shape[-2]
        if cols.shape != (expected := cols_shape(window, shape, count, listed)):
            raise GeometryError(
                f"cols has shape {cols.shape}, but {count} windows of an image of shape {shape} need "
                f"{expected} in layout={window.layout!r}; `shape` includes the batch axes and the channels"
            )
    if window_weights is not None:
        _check_window_weights(window_weights, kept_batch(window, shape, listed), count)
    if given.algorithm != "auto":
        raise GeometryError(
            f"algorithm={given.algorithm!r} takes no at or window_weights; use algorithm='auto'"
        )
    placed = given._replace(window=window, shape=shape, listed=listed)
    options = grid.check_arithmetic(placed, cols, weights, bias, out, window_weights is not None)
    if at is None:
        grid.check_reached(options, None)
    return options


def kept_batch(window: WindowOptions, image: Shape, listed: int) -> Shape:
    """The batch axes that the columns have too."""
    batch = window.split(image)[0]
    return batch[: len(batch) - listed]


def cols_shape(window: WindowOptions, image: Shape, count: int, listed: int) -> Shape:
    return window.cols_shape(
        window.join(kept_batch(window, image, listed), *window.split(image)[1:]), (count,)
    )


def _window(given: WindowOptions, image: Shape) -> WindowOptions:
    window = parse(tuple(image), *given)
    if set(window.stride) != {1} or window.padding not in ("valid", ((0, 0),) * window.rank):
        raise GeometryError(
            f"at says where each window starts, so stride={given.stride!r} and padding={given.padding!r} "
            "cannot apply; drop them. A window may hang over the border, where pad_mode applies"
        )
    for dim, size in enumerate(window.split(image)[2]):
        if size == 0:
            raise GeometryError(f"spatial axis {dim} of shape {image} is empty, so at can choose nothing")
        if (window.kernel[dim] - 1) * window.dilation[dim] >= parsing.OPTION_LIMIT:
            raise GeometryError(
                f"a window spans 2**31 or more elements of spatial axis {dim}; use a smaller one"
            )
    return window


def _listed(window: WindowOptions, image: Shape, at: ArrayType, known: int) -> int:
    """How many batch axes a row of `at` starts with. Once that is ``known``, `vmap` may add others before."""
    if at.dtype.kind not in "iu" and len(at.shape) >= 2:  # An empty list has floats, and needs a shape.
        raise DTypeError(
            f"at has type {at.dtype}, but holds the first element of each window; round it, and convert "
            "it to an integer type"
        )
    (batch, _, _), rank, shape = window.split(image), window.rank, at.shape
    listed = len(batch) if known < 0 else known
    if len(shape) >= 2 and type(shape[-2]) is int and shape[-2] >= _MOST_WINDOWS:
        raise GeometryError(
            f"at has {shape[-2]} windows, and may have fewer than 2**31; take a part at a time"
        )
    if len(shape) >= 2 and shape[-1] == rank and (len(shape) == 2 or shape[:-2] == batch):
        return 0
    if len(shape) == 2 and shape[-1] == listed + rank:
        return listed
    forms = f"(L, {rank}) for L windows"
    if batch:
        each = ", ".join(map(str, batch))
        forms += (
            f" of every image, ({each}, L, {rank}) for each image's own, or (L, {len(batch) + rank}) for one "
        )
        forms += "list whose rows start with the batch index"
    raise GeometryError(f"at has shape {shape}, but for an image of shape {image} it must be {forms}")


def _check_window_weights(weights: ArrayType, batch: Shape, count: int) -> None:
    dtypes.check_arithmetic(weights.dtype, "window_weights")
    if weights.dtype.kind == "c":
        raise DTypeError(
            f"window_weights has type {weights.dtype} but must be real; multiply cols by it instead"
        )
    if weights.shape not in ((count,), (*batch, count)):
        shapes = f"{(count,)} or {(*batch, count)}" if batch else (count,)
        raise GeometryError(
            f"window_weights has shape {weights.shape} but needs one value per window: {shapes}"
        )
