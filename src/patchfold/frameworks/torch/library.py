"""PyTorch's spelling of the operations in which derivatives and portable versions are written."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from patchfold.arrays import torch_private as private
from patchfold.arrays.torch import ADAPTER, numpy_type, torch_type
from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import DTypeError
from patchfold.core.geometry import Axis
from patchfold.core.library import Library
from patchfold.frameworks.torch.autograd import Step

# Taken at import, which is before `patchfold.torch.patch` can replace them.
UNFOLD, FOLD = F.unfold, F.fold


class TorchLibrary(Library):
    xp = torch

    def step(self, function: Callable[..., Any], *arrays: Any) -> Any:
        return Step.apply(function, *arrays) if private.is_transformed() else function(*arrays)

    def detached(self, array: Any) -> Any:
        return array.detach()

    def conjugate(self, factor: Any) -> Any:
        return factor.conj() if factor.dtype.is_complex else factor

    def map(self, function: Callable[[dict[int, Any]], Any], arrays: dict[int, Any]) -> Sequence[Any]:
        size = len(next(iter(arrays.values())))
        samples = [{at: each[index] for at, each in arrays.items()} for index in range(size)]
        # With no sample, one of zeros tells the shapes.
        samples = samples or [{at: each.new_zeros(each.shape[1:]) for at, each in arrays.items()}]
        return [torch.stack(results)[:size] for results in zip(*map(function, samples), strict=True)]

    def overlap_add(self, grid: Any, axes: Sequence[Axis]) -> Any:
        """`F.fold`, which becomes ONNX's Col2Im. onnxruntime has that only for float32."""
        if len(axes) > 2 or grid.dtype != torch.float32 or 0 in grid.shape:
            return None
        planes, plane = grid.shape[: -2 * len(axes)], [Axis(1, 1, 1, 1, 0, 0), *axes][-2:]
        size, kernel, stride, dilation, before, after = zip(*plane, strict=True)
        cols = grid.reshape(-1, planes[-1] * math.prod(kernel), math.prod(axis.windows for axis in plane))
        if all(type(side) is int for side in before + after) and before == after:
            image = FOLD(cols, size, kernel, dilation, before, stride)
        else:
            padded_size = [axis.before + axis.size + axis.after for axis in plane]
            padded = FOLD(cols, padded_size, kernel, dilation, 0, stride)
            image = padded[(..., *(slice(axis.before, axis.before + axis.size) for axis in plane))]
        return image.reshape((*planes, *(axis.size for axis in axes)))

    def dtype(self, array: Any) -> DType:
        return numpy_type(array.dtype)

    def computable(self, accumulator: DType, like: Any) -> DType:
        if accumulator == np.uint64:
            raise DTypeError(
                "cols has type uint64, which PyTorch's own operators cannot add; pass cols.long()"
            )
        narrow = accumulator == np.float64 and not ADAPTER.has_doubles(like)
        return np.dtype(np.float32) if narrow else accumulator

    def beside(self, table: Any, like: Any) -> Any:
        return table.to(like.device)

    def cast(self, array: Any, dtype: DType) -> Any:
        return array.to(torch_type(dtype))

    def constant(self, values: Array, like: Any) -> Any:
        return torch.tensor(values, device=like.device)

    def one(self, dtype: DType, like: Any) -> Any:
        return torch.ones((), dtype=torch_type(dtype), device=like.device)

    def arange(self, count: int, like: Any) -> Any:
        return torch.arange(count, device=like.device)

    def permute(self, array: Any, order: Sequence[int]) -> Any:
        return array if list(order) == sorted(order) else array.permute(order)

    def append(self, array: Any, dim: int, value: complex) -> Any:
        entry = array.new_full((*array.shape[:dim], 1, *array.shape[dim + 1 :]), value)
        return torch.cat([array, entry], dim)

    def take(self, array: Any, dim: int, index: Any) -> Any:
        return array.index_select(dim, index)

    def scatter(self, array: Any, dim: int, index: Any, size: int, reduce: str) -> Any:
        shape = (*array.shape[:dim], size + 1, *array.shape[dim + 1 :])
        spread = index.reshape(-1, *[1] * (array.ndim - dim - 1)).expand(array.shape)
        if reduce == "sum":
            return array.new_zeros(shape).scatter_add(dim, spread, array).narrow(dim, 0, size)
        low, high = (
            (-torch.inf, torch.inf) if array.is_floating_point() else dtypes.integer_range(self.dtype(array))
        )
        start = array.new_full(shape, low if reduce == "max" else high)
        return start.scatter_reduce(dim, spread, array, f"a{reduce}").narrow(dim, 0, size)
