"""`reduce_windows` as an operator, and the two that move a selection's derivatives."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from patchfold.core import dtypes, forking
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.library import Library
from patchfold.core.operator import Arrays, CompiledOperator
from patchfold.core.protocols import Launch
from patchfold.core.view import ArrayType
from patchfold.operators.reductions import derivatives, portable
from patchfold.operators.reductions.options import ReduceOptions, check


class _Reduction(CompiledOperator[ReduceOptions]):
    options, numbers = ReduceOptions, ("pad_value",)
    inputs: tuple[str, ...] = ("x",)
    batched: tuple[str, ...] = inputs
    schema = (
        "str? backend, str reduce, Scalar pad_value, bool skip_nan, int[] taps, int rank, ScalarType dtype"
    )
    locates = False

    def compile(self, options: ReduceOptions, backend: str, signatures: Arrays) -> Launch:
        prepare = forking.load("patchfold.operators.reductions.compiling").prepare
        return cast("Launch", prepare(options, self.locates, backend, *signatures))


class _Reduce(_Reduction):
    name, saved = "reduce_windows", ("x",)

    portable = staticmethod(portable.reduce)
    tangents = staticmethod(derivatives.tangents)
    gradients = staticmethod(derivatives.gradients)

    def check(self, options: ReduceOptions, inputs: Arrays, outs: Arrays) -> ReduceOptions:
        return check(options, inputs[0], outs[0])

    def result_types(self, options: ReduceOptions, inputs: Arrays) -> Sequence[ArrayType]:
        return [ArrayType(options.result_shape(inputs[0].shape), options.dtype)]


class _Sources(_Reduction):
    """Of each selection's first tap that holds it: the row-major index in its plane, or -1 for padding."""

    name, locates = "window_sources", True

    portable = staticmethod(portable.sources)

    def check(self, options: ReduceOptions, inputs: Arrays, outs: Arrays) -> ReduceOptions:
        plane = math.prod(options.window.split(inputs[0].shape)[2])
        if type(plane) is int and plane >= 2**31:
            raise GeometryError(
                f"a selection has gradients on fewer than 2**31 elements a channel, not {plane}"
            )
        return check(options, inputs[0], None)

    def result_types(self, options: ReduceOptions, inputs: Arrays) -> Sequence[ArrayType]:
        return [ArrayType(options.result_shape(inputs[0].shape), np.dtype(np.int32))]

    def tangents(self, lib: Library, options: ReduceOptions, inputs: Arrays, tangents: Arrays) -> Arrays:
        return [None]

    def gradients(
        self, lib: Library, options: ReduceOptions, inputs: Arrays, needed: Sequence[bool], gradients: Arrays
    ) -> Arrays:
        return [None]


class _SourceSums(_Reduction):
    """For each element of x, the sum of y over the windows whose source it is. Only x's shape counts."""

    name, saved = "window_source_sums", ("sources", "x")
    inputs = batched = ("y", "sources", "x")

    portable = staticmethod(portable.source_sums)
    tangents = staticmethod(derivatives.source_sum_tangents)
    gradients = staticmethod(derivatives.source_sum_gradients)

    def check(self, options: ReduceOptions, inputs: Arrays, outs: Arrays) -> ReduceOptions:
        (y, sources, x), options = inputs, check(options, inputs[2], None)
        if not tuple(y.shape) == tuple(sources.shape) == (shape := tuple(options.result_shape(x.shape))):
            raise GeometryError(f"y and sources have shapes {y.shape} and {sources.shape}, and need {shape}")
        numbers = {dtypes.native(each.dtype).name for each in (y, outs[0]) if each is not None}
        if numbers not in ({"float32"}, {"float64"}) or sources.dtype != np.int32:
            raise DTypeError(f"{self.name} takes int32 sources, and y and out both in float32 or in float64")
        return options

    def result_types(self, options: ReduceOptions, inputs: Arrays) -> Sequence[ArrayType]:
        return [ArrayType(inputs[2].shape, dtypes.native(inputs[0].dtype))]

    def compile(self, options: ReduceOptions, backend: str, signatures: Arrays) -> Launch:
        prepare = forking.load("patchfold.operators.reductions.gradient.compiling").prepare
        return cast("Launch", prepare(options, backend, signatures))


REDUCE, SOURCES, SOURCE_SUMS = _Reduce(), _Sources(), _SourceSums()
