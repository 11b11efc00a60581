"""The definition of the right result: `portable`, run by NumPy in double precision and rounded once."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.library import Library
from patchfold.core.protocols import Arguments, Launch
from patchfold.core.view import ArraySignature, array_at
from patchfold.devices import float_mode
from patchfold.operators.weighted.options import WeightedOptions


class _NumPy(Library):
    xp = np

    def apply(self, name: str, options: Any, *inputs: Any, like: Any = None) -> Any:
        raise NotImplementedError("NumPy has no derivatives")

    def map(self, function: Callable[[dict[int, Any]], Any], arrays: dict[int, Any]) -> Sequence[Any]:
        raise NotImplementedError("NumPy has no vmap")

    def dtype(self, array: Array) -> DType:
        return dtypes.native(array.dtype)

    def computable(self, accumulator: DType, like: Any) -> DType:
        return np.result_type(accumulator, np.float64)

    def cast(self, array: Array, dtype: DType) -> Array:
        return dtypes.round_once(array, dtype)

    def constant(self, values: Array, like: Any) -> Array:
        return values

    def one(self, dtype: DType, like: Any) -> Array:
        return np.ones((), dtype)

    def arange(self, count: int, like: Any) -> Array:
        return np.arange(count)

    def permute(self, array: Array, order: Sequence[int]) -> Array:
        return array.transpose(order)

    def append(self, array: Array, dim: int, value: complex) -> Array:
        return np.insert(array, array.shape[dim], value, dim)

    def take(self, array: Array, dim: int, index: Array) -> Array:
        return np.take(array, index, dim)

    def scatter(self, array: Array, dim: int, index: Array, size: int, reduce: str) -> Array:
        assert reduce == "sum"
        entries = np.moveaxis(array, dim, 0)
        sums = np.zeros((size + 1, *entries.shape[1:]), array.dtype)
        np.add.at(sums, index, entries)
        return np.moveaxis(sums[:size], 0, dim)


class Reference(Launch):
    """``signatures`` are those of so many inputs, and then of the results."""

    def __init__(
        self, portable: Any, options: WeightedOptions, signatures: Sequence[ArraySignature], inputs: int
    ) -> None:
        self.portable, self.options, self.signatures, self.inputs = portable, options, signatures, inputs

    @float_mode.standard
    def __call__(self, addresses: list[int], stream: Any, arguments: Arguments = ()) -> None:
        placed = zip(addresses, self.signatures, strict=True)
        arrays = [array_at(address, *signature[:3], None) for address, signature in placed]
        inputs, outs = arrays[: self.inputs], arrays[self.inputs :]
        if not any(out.size for out in outs):
            return
        with np.errstate(all="ignore"):
            for out, result in zip(outs, self.portable(_NumPy(), self.options, inputs, outs), strict=True):
                out[...] = result

    def explain(self) -> str:
        return "schedule: NumPy indexing, tap by tap; nothing is generated"
