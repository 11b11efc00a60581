"""Pass the pad value as run-time arguments, so that changing it compiles nothing."""

import sys
from typing import NamedTuple

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import Index, Kind, Value
from patchfold.core.dtypes import DType
from patchfold.operators.columns.problem import Problem


class PadValue(NamedTuple):
    """The bits of the pad value, as two 64-bit run-time arguments."""

    low: Index
    high: Index

    @staticmethod
    def of(problem: Problem) -> "PadValue":
        bits = int.from_bytes(problem.pad_value, sys.byteorder)
        return PadValue(*(RuntimeArg((word + 2**63) % 2**64 - 2**63) for word in (bits, bits >> 64)))

    def element(self, b: VectorBuilder, dtype: DType) -> Value:
        both = b.pack([b.value(self.low), b.value(self.high)]).bits_as(Kind("uint", 128))
        return both.to(memory.bits_kind(dtype))
