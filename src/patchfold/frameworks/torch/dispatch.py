"""From a public call on a tensor to the kernels: directly if nothing is watching, or else through PyTorch."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from patchfold import operators
from patchfold.arrays import torch_private as private
from patchfold.arrays.torch import can_bypass_dispatcher, check_no_gradient, needs_gradient, shared
from patchfold.core.errors import BackendError, DTypeError
from patchfold.core.operator import Arrays, CompiledOperator, Spelled
from patchfold.frameworks.torch import guarded
from patchfold.frameworks.torch.autograd import Node, Outline, returned
from patchfold.frameworks.torch.direct import are_plain, is_direct
from patchfold.frameworks.torch.library import TorchLibrary
from patchfold.frameworks.torch.registration import Registered, new_like
from patchfold.runtime import calls, warm
from patchfold.runtime.arguments import host_copy

_registered: dict[str, Registered] = {}


class _Torch(TorchLibrary):
    def apply(self, name: str, options: Any, *inputs: Any, like: Any = None) -> Any:
        registered = _registered[name]
        out = like.new_gradient() if type(like) is Outline and like.strides and are_plain(*inputs) else None
        arrays = inputs + (registered.no_outs if out is None else (out,))
        return call(registered.operator, options, arrays, casts=False)

    def operator(self, name: str) -> Any:
        return _registered[name].operator


TORCH = _Torch()


def register(operator: CompiledOperator[Any]) -> None:
    compute = functools.partial(calls.call, operator)
    _registered[operator.name] = Registered(TORCH, operator, compute).with_writing()


for _operator in operators.ALL:
    register(_operator)


def call(operator: Any, options: Any, arrays: Arrays, casts: bool = True) -> Any:
    """As `runtime.calls.call`. A derivative keeps the types of its call, so autocast never ``casts`` it."""
    if is_dynamo_compiling():
        window, *rest = options
        return in_graph(__name__, "_call_in_graph", operator.name, ((*window,), *rest), *arrays)
    if (
        operator.autocasts and casts and private.may_autocast() and arrays[-1] is None
    ):  # `matmul(out=)` is not cast.
        arrays = (*_registered[operator.name].autocast(options, arrays), *arrays[len(operator.inputs) :])
    if (result := guarded.call(operator, options, arrays)) is not None:
        return result
    given, inputs, outs = options, arrays[: len(operator.inputs)], arrays[len(operator.inputs) :]
    options = options._replace(**{name: _constant(getattr(options, name), name) for name in operator.numbers})
    if is_direct(options.backend, inputs, outs):
        return calls.call(operator, options, arrays)
    registered, tensors = _registered[operator.name], tuple(map(as_tensor, inputs, operator.inputs))
    if any(out is not None for out in outs):
        _check_writable(operator, arrays)
        options = registered.check(options, tensors, outs)
        pairs = zip(outs, operator.result_types(options, TORCH.types(tensors)), strict=True)
        outs = [new_like(tensors[0], *wanted) if out is None else out for out, wanted in pairs]
        registered.write(options, tensors, outs)
        return returned(outs)
    options = registered.check(options, tensors, outs)
    result = registered(options, *tensors)
    if private.is_quiet(arrays[0]) and all(each is None or can_bypass_dispatcher(each) for each in tensors):
        with torch.no_grad():
            compiled = warm.find(operator, options, (*tensors, *outs))
        if compiled and all(tensor is each for tensor, each in zip(tensors, inputs, strict=True)):
            node = Node(TORCH, operator, options, tensors, compiled.run)
            if adjoint := operator.adjoint(options, TORCH.types(tensors)):
                node.backward = _by_adjoint(adjoint[0], adjoint[1], node.outlines[0], len(tensors))
            node.is_warm = True
            warm.remember(operator, given, arrays, node)
    return result


def _by_adjoint(name: str, options: Any, like: Any, count: int) -> Callable[[Any], Any]:
    """Autograd's thread finds its caches cold, so each line of Python costs several times as much there."""
    operator, key = _registered[name].operator, options.key()
    keyed = SimpleNamespace(key=lambda: key)
    absent = [None] * len(operator.inputs[1:])
    others = [None] * (count - 1)

    def backward(gradient: Any) -> tuple[Any, ...]:
        result = guarded.call(operator, keyed, (gradient, *absent, like.new_gradient()))
        if result is None:
            result = TORCH.apply(name, options, gradient, *absent, like=like)
        return None, None, result, *others

    return backward


def _call_in_graph(name: str, spelled: Spelled, *arrays: Any) -> Any:
    operator = _registered[name].operator
    return call(operator, operator.named(spelled), arrays)


def in_graph(module: str, function: str, *arguments: Any) -> Any:
    """Under TorchDynamo: the call as one node of its graph."""
    from patchfold.frameworks.torch.opaque import call

    return call(module, function, *arguments)


def _constant(number: Any, name: str) -> Any:
    if isinstance(number, torch.Tensor) and not are_plain(number):
        reason = "needs a gradient" if needs_gradient(number) else "is being traced"
        raise BackendError(f"{name} {reason}, but must be a constant; pass a Python number")
    return present_value(number)


def present_value(number: Any) -> Any:
    """A compiler's symbol is fixed at it. Anything else stays as it is."""
    if isinstance(number, torch.SymFloat):
        return float(number)
    return int(number) if isinstance(number, torch.SymInt) else number


def as_tensor(values: Any, name: str) -> Any:
    return values if values is None or isinstance(values, torch.Tensor) else shared(host_copy(values, name))


def _check_writable(operator: CompiledOperator[Any], arrays: Arrays) -> None:
    for name, array in zip(operator.inputs + operator.results, arrays, strict=True):
        if isinstance(array, torch.Tensor):
            check_no_gradient(array, name, with_out=True)
        elif name in operator.results and array is not None:
            raise DTypeError(
                f"{name} is a {type(array).__name__}, which PyTorch's operators cannot fill; pass a tensor"
            )
