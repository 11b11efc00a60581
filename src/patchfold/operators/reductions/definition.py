"""`reduce_windows` as an operator, and the one that tells its derivatives where a selection came from."""

import math
from collections.abc import Sequence
from typing import cast

import numpy as np

from patchfold.core import forking
from patchfold.core.errors import GeometryError
from patchfold.core.library import Library
from patchfold.core.operator import Arrays, CompiledOperator
from patchfold.core.protocols import Launch
from patchfold.core.view import ArrayType
from patchfold.operators.reductions import derivatives, portable
from patchfold.operators.reductions.options import ReduceOptions, check


class _Reduction(CompiledOperator[ReduceOptions]):
    options, numbers = ReduceOptions, ("pad_value",)
    inputs = batched = ("x",)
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


REDUCE, SOURCES = _Reduce(), _Sources()
