"""im2col and col2im on listed windows, as operators."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import numpy as np

from patchfold.core import dtypes, forking, symbolic
from patchfold.core.dtypes import Array
from patchfold.core.errors import GeometryError
from patchfold.core.operator import Arrays, CompiledOperator
from patchfold.core.protocols import Launch
from patchfold.core.view import ArrayType
from patchfold.core.window import Shape
from patchfold.operators.columns import derivatives
from patchfold.operators.columns.chosen import portable
from patchfold.operators.columns.chosen.options import check_fold, check_unfold, cols_shape, kept_batch
from patchfold.operators.columns.definition import COL2IM, IM2COL
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions


def _compiling() -> Any:
    return forking.load("patchfold.operators.columns.chosen.compiling")


def _has_own_list(options: Any, batch_axes: int, at: int | None) -> bool:
    """Whether an `at` of so many axes has one for each image, as it does if there is only one image."""
    return not options.listed and at == batch_axes + 2


class _Im2colAt(CompiledOperator[UnfoldOptions]):
    name, options = "im2col_at", UnfoldOptions
    inputs, batched, tables, saved = ("x", "at"), ("x",), ("at",), ("at",)
    numbers, schema = IM2COL.numbers, f"{IM2COL.schema}, int listed"

    portable = staticmethod(portable.unfold)
    tangents = staticmethod(derivatives.unfold_tangents)
    gradients = staticmethod(derivatives.unfold_gradients)

    def check(self, options: UnfoldOptions, inputs: Arrays, outs: Arrays) -> UnfoldOptions:
        return check_unfold(options, inputs[0], inputs[1], outs[0])

    def check_values(self, options: UnfoldOptions, inputs: Arrays, read: Callable[[str], Any]) -> None:
        IM2COL.check_values(options, inputs, read)

    def result_types(self, options: UnfoldOptions, inputs: Arrays) -> Sequence[ArrayType]:
        x, at = inputs
        return [
            ArrayType(
                cols_shape(options.window, x.shape, at.shape[-2], options.listed), dtypes.native(x.dtype)
            )
        ]

    def batch_axes(self, options: UnfoldOptions, first: Shape) -> int:
        return len(kept_batch(options.window, first, options.listed))

    def batched_inputs(self, options: UnfoldOptions, ranks: Sequence[Any]) -> tuple[str, ...]:
        batch_axes = self.batch_axes(options, (1,) * ranks[0])
        return self.inputs if _has_own_list(options, batch_axes, ranks[1]) else self.batched

    def compile(self, options: UnfoldOptions, backend: str, signatures: Arrays) -> Launch:
        return cast("Launch", _compiling().unfold(options, backend, *signatures))


class _Col2imAt(CompiledOperator[FoldOptions]):
    name, options = "col2im_at", FoldOptions
    inputs, batched = (*COL2IM.inputs, "at", "window_weights"), ("cols",)
    optional = tables = inputs[1:]
    numbers, schema, out_schema = (
        COL2IM.numbers,
        COL2IM.schema.replace("fill=0", "fill, int listed"),
        COL2IM.out_schema,
    )

    portable = staticmethod(portable.fold)
    needs = staticmethod(derivatives.fold_needs)
    tangents = staticmethod(derivatives.fold_tangents)
    gradients = staticmethod(derivatives.fold_gradients)

    def check(self, options: FoldOptions, inputs: Arrays, outs: Arrays) -> FoldOptions:
        return check_fold(options, *inputs, *outs)

    def check_values(self, options: FoldOptions, inputs: Arrays, read: Callable[[str], Array | None]) -> None:
        if options.must_reach_all and symbolic.is_concrete(options.shape) and 0 not in options.shape:
            given = dict(zip(self.inputs, inputs, strict=False))
            values = {
                name: read(name) for name in ("weights", "at", "window_weights") if given[name] is not None
            }
            if all(each is not None for each in values.values()):
                _compiling().check_reached(options, np.dtype(np.float64), **values)

    def check_traced(self, options: FoldOptions, traced: Sequence[str]) -> None:
        if options.must_reach_all and dtypes.is_integer(options.dtype) and {*traced} - {"cols", "bias"}:
            raise GeometryError(
                "a compiled program cannot check that every element lies under a window, and "
                f"{options.dtype} "
                f"has no NaN to show it; give the {options.reduce!r} of such elements a value, such as fill=0"
            )

    def unchecked(self, options: FoldOptions) -> FoldOptions:
        return options.unchecked()

    def result_types(self, options: FoldOptions, inputs: Arrays) -> Sequence[ArrayType]:
        return [ArrayType(options.shape, options.dtype)]

    def batch_axes(self, options: FoldOptions, first: Shape) -> int:
        return len(kept_batch(options.window, options.shape, options.listed))

    def batched_inputs(self, options: FoldOptions, ranks: Sequence[Any]) -> tuple[str, ...]:
        count = self.batch_axes(options, ())
        own = {"at": _has_own_list(options, count, ranks[3]), "window_weights": ranks[4] == count + 1}
        return ("cols", *filter(own.get, own))

    def with_batch(self, options: FoldOptions, change: Callable[[Shape], Shape]) -> FoldOptions:
        count = self.batch_axes(options, ())
        return COL2IM.with_batch(options, lambda batch: (*change(batch[:count]), *batch[count:]))

    def compile(self, options: FoldOptions, backend: str, signatures: Arrays) -> Launch:
        return cast("Launch", _compiling().fold(options, backend, *signatures))


IM2COL_AT, COL2IM_AT = _Im2colAt(), _Col2imAt()
