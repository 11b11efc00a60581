"""Emit the weight of a listed window's terms, for `Folder`."""

from collections.abc import Sequence

from patchfold.codegen import formats
from patchfold.codegen.values import Index, Value
from patchfold.core import dtypes
from patchfold.operators.columns.chosen.listing import Access, offset
from patchfold.operators.columns.chosen.problem import Problem
from patchfold.operators.columns.folding import Folder, FoldTypes


def folder_for(access: Access, problem: Problem) -> Folder:
    types = problem.types
    assert problem.arithmetic is not None
    weighted = types.weights is not None or types.window_weights is not None
    masks = weighted and not dtypes.is_integer(types.cols)
    return Folder(
        access.b,
        FoldTypes(problem.arithmetic, types.image, types.cols, types.weights, types.bias, False, masks),
    )


def window_weight(
    access: Access, folder: Folder, problem: Problem, batch: Sequence[Index], window: Index
) -> Value | None:
    if problem.types.window_weights is None:
        return None
    bits = access.read(
        "window_weights", offset("window_weights", [*batch, window], [*problem.batch, problem.windows])
    )
    return formats.decode(access.b, bits, problem.types.window_weights).to(folder.kind)


def term_weight(of_window: Value | None, of_tap: Value | None) -> Value | None:
    if of_window is None or of_tap is None:
        return of_tap if of_window is None else of_window
    return of_window * of_tap
