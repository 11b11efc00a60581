"""The derivatives of col2im that need its columns: in its weights, and through max, min and `saturate`.

With w a term's weight, c its entry, D an element's divisor and y its value before the bias, y changes with w
by c in a sum, by (c − y) / D in a mean, and by (c − 2·w·y) / D under "wola".
"""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.operator import Arrays
from patchfold.operators.columns.linear import Fold
from patchfold.operators.columns.options import FoldOptions


def applies(options: FoldOptions, needed: Sequence[bool]) -> bool:
    cols, weights, _, *listed = needed
    return weights or any(listed[1:]) or options.saturate or (cols and options.reduce in ("max", "min"))


def tangent(fold: Fold, tangents: Arrays) -> Any:
    (of_cols, of_weights, of_bias, _, of_windows), lib = (*tangents, None, None)[:5], fold.lib
    terms = [] if of_bias is None else [fold.spread(of_bias)]
    if of_cols is not None and fold.options.reduce in ("max", "min"):
        terms.append(fold.summed(lib.xp.where(_winners(fold), fold.entries.of(of_cols), 0)))
    elif of_cols is not None:
        terms.append(fold.again(of_cols, saturate=False))
    if of_weights is not None or of_windows is not None:
        taps, windows = fold.tables(fold.cols)
        changed = [(lib.table(of_weights, fold.accumulator, fold.cols), windows)] * (of_weights is not None)
        changed += [(taps, lib.table(of_windows, fold.accumulator, fold.cols))] * (of_windows is not None)
        change = functools.reduce(operator.add, (fold.entries.weights(*pair) for pair in changed))
        terms.append(_divided(fold, fold.summed(_slopes(fold, lambda each: each) * change)))
    return _unless_clamped(
        fold, functools.reduce(operator.add, (lib.cast(each, fold.options.dtype) for each in terms))
    )


def gradients(fold: Fold, needed: Sequence[bool], gradient: Any) -> Arrays:
    (cols, weights, bias, _, windows), lib = (*needed, False, False)[:5], fold.lib
    gradient, found = _unless_clamped(fold, gradient), [None] * 5
    if cols and fold.options.reduce in ("max", "min"):
        chosen = lib.xp.where(_winners(fold), fold.unfolded_entries(gradient), 0)
        found[0] = fold.with_ones(lib.cast(fold.entries.as_cols(chosen), lib.dtype(fold.cols)))
    elif cols:
        found[0] = fold.of_cols(gradient)
    if bias:
        found[2] = fold.of_bias(gradient)
    if weights or windows:
        spread = fold.unfolded_entries(_divided(fold, lib.cast(gradient, _number(fold))))
        of_terms = fold.real_like(
            lib.xp.sum(spread * _slopes(fold, lib.conjugate), axis=-3, keepdims=True),
            lib.one(fold.accumulator, gradient),
        )
        taps, of_windows = fold.tables(gradient)
        found[1] = (
            _of_table(fold, of_terms, fold.entries.weights(None, of_windows), fold.weights, True)
            if weights
            else None
        )
        found[4] = (
            _of_table(fold, of_terms, fold.entries.weights(taps, None), fold.window_weights, False)
            if windows
            else None
        )
    return found


def _of_table(fold: Fold, of_terms: Any, others: Any, table: Any, is_of_taps: bool) -> Any:
    """From the gradient of each term's weight, (*batch, 1, K, L), to that of one of its two factors."""
    product, ndim = of_terms if others is None else of_terms * others, of_terms.ndim
    kept = [ndim - 2] if is_of_taps else [*range(table.ndim - 1), ndim - 1]
    total = fold.lib.xp.sum(product, axis=tuple(dim for dim in range(ndim) if dim not in kept))
    return fold.lib.table(total.reshape(table.shape), fold.lib.dtype(table), table)


def _number(fold: Fold) -> DType:
    return (
        np.result_type(fold.accumulator, np.complex64) if fold.options.dtype.kind == "c" else fold.accumulator
    )


def _divided(fold: Fold, image: Any) -> Any:
    return image if fold.options.reduce == "sum" else image * fold.reciprocal(*fold.tables(image), image)


def _slopes(fold: Fold, conjugate: Any) -> Any:
    """For each entry, how its element changes with its weight, times the divisor."""
    lib, reduce = fold.lib, fold.options.reduce
    entries, weights = (
        lib.cast(fold.entries.of(fold.cols), _number(fold)),
        fold.entries.weights(*fold.tables(fold.cols)),
    )
    entries = lib.xp.where((weights == 0) & ~lib.xp.isfinite(entries), 0, entries)  # as in the result
    if reduce == "sum":
        return conjugate(entries)
    values = fold.unfolded_entries(fold.again(fold.cols, dtype=_number(fold), saturate=False))
    return conjugate(entries - (values if reduce == "mean" else 2 * weights * values))


def _winners(fold: Fold) -> Any:
    """For each entry, whether it is the first that has its element's value."""
    lib, xp, cols = fold.lib, fold.lib.xp, fold.lib.detached(fold.cols)
    best = fold.unfolded_entries(fold.again(cols, dtype=lib.dtype(cols), saturate=False))
    entries, order = fold.entries.of(cols), lib.arange(fold.entries.count, cols)
    ties = xp.where((entries == best) | (entries != entries), order, fold.entries.count)
    window = fold.window._replace(append_ones=False)
    first = fold.again(
        fold.entries.as_cols(ties), window=window, reduce="min", dtype=lib.dtype(order), saturate=False
    )
    # Padding unfolds as 0, so the first window is counted as 1.
    return fold.unfolded_entries(first + 1) == ties + 1


def _unless_clamped(fold: Fold, change: Any) -> Any:
    """0 for each element, or each part of a complex one, that `saturate` clamps."""
    if not fold.options.saturate:
        return change
    lib, largest = fold.lib, dtypes.largest_float(fold.options.dtype)
    fixed = Fold(
        lib,
        fold.options,
        *(
            None if each is None else lib.detached(each)
            for each in (fold.cols, fold.weights, fold.bias, fold.at, fold.window_weights)
        ),
    )
    whole = fixed.again(
        fixed.cols, fixed.bias, dtype=_number(fold), saturate=False, fill=fold.options.fill or 0
    )

    def masked(value: Any, part: Any) -> Any:
        return lib.xp.where(abs(value) > largest, 0, part)

    if fold.options.dtype.kind != "c":
        return masked(whole, change)
    return masked(whole.real, change.real) + 1j * masked(whole.imag, change.imag)
