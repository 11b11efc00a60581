"""The derivatives of im2col and col2im, on a grid or on listed windows.

Both are linear in their data, and each is the other's transpose. A col2im is ``fold(weights · cols) / divisor
+ bias``, so its transpose is ``weights · unfold(g / divisor)``. `nonlinear` has what else a col2im depends
on.
"""

from collections.abc import Sequence
from typing import Any

from patchfold.core.library import Library
from patchfold.core.operator import Arrays
from patchfold.operators.columns import nonlinear
from patchfold.operators.columns.linear import Fold
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions


def unfold_tangents(lib: Library, options: UnfoldOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
    """The pad value and the appended ones are constants."""
    window, (_, *at) = options.window, inputs
    plain = UnfoldOptions(window._replace(append_ones=False), options.backend, listed=options.listed)
    cols = lib.apply("im2col_at" if at else "im2col", plain, tangents[0], *at)
    if not window.append_ones:
        return [cols]
    dim = window.entry_axis(cols.ndim) - cols.ndim  # from the end, which a vmap leaves in place
    return [lib.step(lambda each: lib.append(each, each.ndim + dim, 0), cols)]


def unfold_adjoint(options: UnfoldOptions, inputs: Arrays) -> tuple[str, FoldOptions]:
    return "col2im", FoldOptions(
        options.window, inputs[0].dtype, inputs[0].shape, options.backend, listed=options.listed
    )


def fold_adjoint(options: FoldOptions, inputs: Arrays) -> tuple[str, UnfoldOptions] | None:
    (cols, *tables), is_sum = inputs, options.reduce == "sum" and not (options.taper or options.saturate)
    plain = is_sum and not any(tables) and cols.dtype == options.dtype and not options.window.append_ones
    return ("im2col", UnfoldOptions(options.window, options.backend)) if plain else None


def unfold_gradients(
    lib: Library, options: UnfoldOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
) -> Arrays:
    (x, *at), (name, adjoint) = inputs, unfold_adjoint(options, lib.types(inputs[:1]))
    if not at:
        return [lib.apply(name, adjoint, *gradients, None, None, like=x)]
    return lib.apply("col2im_at", adjoint, *gradients, None, None, *at, None, like=x), None


def fold_needs(options: FoldOptions, needed: Sequence[bool]) -> tuple[str, ...]:
    """The columns are large, so they are kept only for the derivatives that are not linear in them."""
    tables = ("weights", "at", "window_weights")[: len(needed) - 2]
    return ("cols", "bias", *tables) if nonlinear.applies(options, needed) else tables


def fold_tangents(lib: Library, options: FoldOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
    """The fill is a constant."""
    if not nonlinear.applies(options, [each is not None for each in tangents]):
        return [Fold(lib, options, *inputs).tangent(tangents[0], tangents[2])]
    # Positions have no tangents, and integers none that a library would follow.
    given = [*inputs, *tangents]
    varying = [at for at, each in enumerate(given) if each is not None and lib.dtype(each).kind not in "biu"]

    def tangent(*arrays: Any) -> Any:
        own = [dict(zip(varying, arrays, strict=True)).get(at, each) for at, each in enumerate(given)]
        return nonlinear.tangent(Fold(lib, options, *own[: len(inputs)]), own[len(inputs) :])

    return [lib.step(tangent, *(given[at] for at in varying))]


def fold_gradients(
    lib: Library, options: FoldOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
) -> Arrays:
    fold, (gradient,) = Fold(lib, options, *inputs), gradients
    if nonlinear.applies(options, needed):
        return nonlinear.gradients(fold, needed, gradient)[: len(inputs)]
    of_cols, of_bias = (
        fold.of_cols(gradient) if needed[0] else None,
        fold.of_bias(gradient) if needed[2] else None,
    )
    return (of_cols, None, of_bias, None, None)[: len(inputs)]
