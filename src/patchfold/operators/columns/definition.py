"""im2col and col2im as operators."""

from collections.abc import Callable, Sequence
from typing import Any

from patchfold.arrays.numpy import is_picture
from patchfold.core import dtypes, forking, symbolic
from patchfold.core.dtypes import Array
from patchfold.core.errors import GeometryError
from patchfold.core.geometry import placed
from patchfold.core.operator import Arrays, CompiledOperator
from patchfold.core.protocols import Launch
from patchfold.core.view import ArrayType
from patchfold.core.window import Shape
from patchfold.operators.columns import compiling, derivatives, portable, tables
from patchfold.operators.columns.options import (
    FoldOptions,
    UnfoldOptions,
    check_fold,
    check_reached,
    check_unfold,
    pad_bytes,
)


class _Im2col(CompiledOperator[UnfoldOptions]):
    name, options = "im2col", UnfoldOptions
    inputs = batched = ("x",)
    numbers = ("pad_value",)
    schema = "str? backend, Scalar pad_value"

    portable = staticmethod(portable.unfold)
    adjoint = staticmethod(derivatives.unfold_adjoint)
    tangents = staticmethod(derivatives.unfold_tangents)
    gradients = staticmethod(derivatives.unfold_gradients)

    def check(self, options: UnfoldOptions, inputs: Arrays, outs: Arrays) -> UnfoldOptions:
        return check_unfold(options, *inputs, *outs)

    def check_values(self, options: UnfoldOptions, inputs: Arrays, read: Callable[[str], Any]) -> None:
        if is_picture(inputs[0]) and len(inputs[0].getbands()) > 1 and not options.window.channels_last:
            raise GeometryError(
                "x is a PIL image, whose colours are on the last axis; pass channels_last=True"
            )

    def result_types(self, options: UnfoldOptions, inputs: Arrays) -> Sequence[ArrayType]:
        ((shape, dtype),) = inputs
        return [ArrayType(symbolic.cols_shape(options.window, shape), dtypes.native(dtype))]

    def compile(self, options: UnfoldOptions, backend: str, signatures: Arrays) -> Launch:
        (x, cols), window = signatures, options.window
        padding = pad_bytes(window.pad_mode, options.pad_value, x.dtype)
        return compiling.unfold(placed(x.shape, window), padding, backend, x, cols)


class _Col2im(CompiledOperator[FoldOptions]):
    name, options = "col2im", FoldOptions
    inputs, batched = ("cols", "weights", "bias"), ("cols",)
    optional = tables = ("weights", "bias")
    numbers = ("fill",)
    schema = (
        "SymInt[] shape, ScalarType dtype, str? backend, str reduce, str? taper, bool saturate, str "
        "algorithm, "
        "Scalar? fill=0"
    )
    out_schema = "bool accumulate"

    portable = staticmethod(portable.fold)
    needs = staticmethod(derivatives.fold_needs)
    adjoint = staticmethod(derivatives.fold_adjoint)
    tangents = staticmethod(derivatives.fold_tangents)
    gradients = staticmethod(derivatives.fold_gradients)

    def check(self, options: FoldOptions, inputs: Arrays, outs: Arrays) -> FoldOptions:
        return check_fold(options, *inputs, *outs)

    def check_values(self, options: FoldOptions, inputs: Arrays, read: Callable[[str], Array | None]) -> None:
        if options.must_reach_all and inputs[1] is not None:
            check_reached(options, read("weights"))

    def unchecked(self, options: FoldOptions) -> FoldOptions:
        return options.unchecked()

    def result_types(self, options: FoldOptions, inputs: Arrays) -> Sequence[ArrayType]:
        return [ArrayType(options.shape, options.dtype)]

    def batch_axes(self, options: FoldOptions, first: Shape) -> int:
        return len(options.window.split(options.shape)[0])

    def with_batch(self, options: FoldOptions, change: Callable[[Shape], Shape]) -> FoldOptions:
        batch, channels, spatial = options.window.split(options.shape)
        return options._replace(shape=options.window.join(change(batch), channels, spatial))

    def compile(self, options: FoldOptions, backend: str, signatures: Arrays) -> Launch:
        cols, weights, *_ = signatures
        launch = compiling.fold(placed(options.shape, options.window), options, backend, *signatures)
        if weights is None or 0 in options.shape:
            return launch
        listed = forking.load("patchfold.operators.columns.chosen.compiling")
        accumulator = options.arithmetic(cols.dtype, True).accumulator
        checks = listed.range_checks(options, accumulator, {"weights": weights})
        return tables.after(checks, launch, launch.needs_arguments)


IM2COL, COL2IM = _Im2col(), _Col2im()
