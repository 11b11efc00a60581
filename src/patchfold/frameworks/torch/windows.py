"""The operators ``patchfold::im2col`` and ``patchfold::col2im``, and their forms that write to ``out``."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from patchfold import calls
from patchfold.arrays.torch import numpy_type, torch_type
from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.frameworks import derivatives, requests
from patchfold.frameworks.library import Library
from patchfold.frameworks.requests import Folding, Unfolding
from patchfold.frameworks.torch import eager, linear, reach
from patchfold.frameworks.torch.operator import (
    LIBRARY,
    SPEC_ARGUMENTS,
    SPEC_SCHEMA,
    Operator,
    Tensors,
    spec_arguments,
    spec_of,
)


class _Unfold(Operator[Unfolding]):
    name, tensors, fields = "im2col", "Tensor x", f"{SPEC_SCHEMA}, str? backend, Scalar pad_value"

    def arguments(self, request: Unfolding) -> tuple[Any, ...]:
        value = request.pad_value
        if isinstance(value, int) and not -(2**63) <= value < 2**64:  # beyond a Scalar's ints
            value = float(value)
        return *spec_arguments(request.window), request.backend, value

    def request(self, arguments: Sequence[Any]) -> Unfolding:
        return Unfolding(spec_of(*arguments[:SPEC_ARGUMENTS]), *arguments[SPEC_ARGUMENTS:])

    def compute(self, request: Unfolding, tensors: Tensors, out: Any = None) -> Any:
        call = tensors[0], request.window.kernel, request.window[1:], request.pad_value, out, request.backend
        cols = eager.im2col(*call)
        return calls.im2col(*call) if cols is None else cols

    def fake(self, request: Unfolding, tensors: Tensors) -> Any:
        return tensors[0].new_empty(requests.cols_shape(request.window, tensors[0].shape))

    def tangent(self, request: Unfolding, tensors: Tensors, tangents: Tensors) -> Any:
        return derivatives.unfold_tangent(TORCH, request, tangents[0], linear.append_zero)

    def gradients(
        self, request: Unfolding, tensors: Tensors, needed: Sequence[bool], gradient: Any
    ) -> Tensors:
        return [derivatives.unfold_transpose(TORCH, request, tensors[0].shape, gradient)]


class _Fold(Operator[Folding]):
    name, tensors = "col2im", "Tensor cols, Tensor? weights, Tensor? bias"
    fields = (
        f"{SPEC_SCHEMA}, SymInt[] shape, ScalarType dtype, str? backend, str reduce, str? taper, "
        "bool saturate, str algorithm, Scalar? fill=0"
    )

    def arguments(self, request: Folding) -> tuple[Any, ...]:
        how = request.backend, request.reduce, request.taper, request.saturate, request.algorithm
        return *spec_arguments(request.window), request.shape, torch_type(request.dtype), *how, request.fill

    def request(self, arguments: Sequence[Any]) -> Folding:
        shape, element, *how = arguments[SPEC_ARGUMENTS:]
        return Folding(spec_of(*arguments[:SPEC_ARGUMENTS]), tuple(shape), numpy_type(element), *how)

    def compute(self, request: Folding, tensors: Tensors, out: Any = None, accumulate: bool = False) -> Any:
        (cols, weights, bias), window = tensors, request.window
        how = request.reduce, request.taper or weights, bias, request.saturate, request.dtype, out, accumulate
        call = cols, request.shape, window.kernel, window[1:]
        whole = *how, request.algorithm, request.backend, request.fill
        image = eager.col2im(*call, whole)
        return calls.col2im(*call, *whole) if image is None else image

    def fake(self, request: Folding, tensors: Tensors) -> Any:
        cols, *tables = tensors
        requests.check_cols(request, cols.shape)
        weights, bias = (
            None if each is None else (tuple(each.shape), numpy_type(each.dtype)) for each in tables
        )
        requests.check_tables(request, weights, bias)
        return cols.new_empty(request.shape, dtype=torch_type(request.dtype))

    def lacks_backend(self, request: Folding, tensors: Tensors) -> bool:
        """Whether windows reach every element depends on the sizes, so symbolic ones wait for the run."""
        return super().lacks_backend(request, tensors) and (
            not requests.must_reach_all(request)
            or requests.is_concrete(request.window.split(request.shape)[2])
        )

    def by_pytorch(self, request: Folding, tensors: Tensors, **more: Any) -> Any:
        cols, weights, _ = tensors
        if request.dtype.name in ("float64", "complex128") and not reach.has_doubles(cols.device):
            raise DTypeError(f"dtype={request.dtype} does not exist on {cols.device}; use 32-bit floats")
        if requests.must_reach_all(request):
            known = weights is not None and weights.is_cpu and eager.can_bypass_dispatcher(weights)
            requests.check_reached(request, calls.host_copy(weights.detach(), "weights") if known else None)
        return super().by_pytorch(request, tensors, **more)

    def keeps(self, position: int) -> bool:
        return position == 1

    def check_differentiable(self, request: Folding, needed: Sequence[bool]) -> None:
        requests.check_differentiable(request, *needed)

    def batched(self, request: Folding, size: int) -> Folding:
        return derivatives.batched(request, size)

    def tangent(self, request: Folding, tensors: Tensors, tangents: Tensors) -> Any:
        cols, tangent = tensors[0], tangents[0]
        if tangent is None:
            tangent = torch.zeros((), dtype=cols.dtype, device=cols.device).expand(cols.shape)
        return self(derivatives.linear_part(request), tangent, tensors[1], tangents[2])

    def gradients(self, request: Folding, tensors: Tensors, needed: Sequence[bool], gradient: Any) -> Tensors:
        cols, weights, bias = tensors
        of_cols = of_bias = None
        if needed[0]:
            of_cols = derivatives.fold_transpose(TORCH, request, numpy_type(cols.dtype), weights, gradient)
        if needed[2]:
            of_bias = derivatives.bias_transpose(TORCH, request, bias.shape, numpy_type(bias.dtype), gradient)
            of_bias = of_bias.to(bias.device)
        return of_cols, None, of_bias


UNFOLD, FOLD = _Unfold(), _Fold()


def _define_writing(operator: Any, extra: Sequence[str]) -> Any:
    """The operator with ``out`` and ``extra`` in front, which returns nothing and has no gradient."""
    name, count = f"{operator.name}_into", 1 + len(extra)
    front = ", ".join(("Tensor(a!) out", *extra))
    LIBRARY.define(f"{name}({front}, {operator.tensors}, {operator.fields}) -> ()")

    def compute(*given: Any) -> None:
        (out, *accumulate), (request, tensors) = given[:count], operator.split(given[count:])
        if operator.lacks_backend(request, tensors):
            fake(*given)
            out.copy_(operator.by_pytorch(request, tensors, **({"onto": out} if any(accumulate) else {})))
        else:
            operator.compute(request, tensors, out, *accumulate)

    def fake(out: Any, *given: Any) -> None:
        result = operator.fake(*operator.split(given[count - 1 :]))
        if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
            raise GeometryError(
                f"out is {out.dtype} of shape {tuple(out.shape)} on {out.device}, but the result is "
                f"{result.dtype} of shape {tuple(result.shape)} on {result.device}; they must be equal"
            )

    LIBRARY.impl(name, compute, "CompositeExplicitAutograd")
    torch.library.register_fake(f"patchfold::{name}", fake, lib=LIBRARY)
    return getattr(torch.ops.patchfold, name).default


UNFOLD_INTO, FOLD_INTO = _define_writing(UNFOLD, []), _define_writing(FOLD, ["bool accumulate"])


class _Torch(Library):
    xp = torch

    def unfold(self, request: Unfolding, x: Any) -> Any:
        return UNFOLD(request, x)

    def fold(self, request: Folding, cols: Any, weights: Any = None, bias: Any = None) -> Any:
        return FOLD(request, cols, weights, bias)

    def dtype(self, array: Any) -> DType:
        return numpy_type(array.dtype)

    def place(self, array: Any) -> tuple[Any, DType]:
        return array.device, self.dtype(array)

    def computable(self, accumulator: DType, like: Any) -> DType:
        if accumulator == np.uint64:
            raise DTypeError(
                "cols has type uint64, which PyTorch's own operators cannot add; pass cols.long()"
            )
        narrow = accumulator == np.float64 and not reach.has_doubles(like.device)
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
        return torch.cat(
            [array, array.new_full((*array.shape[:dim], 1, *array.shape[dim + 1 :]), value)], dim
        )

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


TORCH = _Torch()
