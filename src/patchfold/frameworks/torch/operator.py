"""What the registered operators share: registration, and the way from a call to autograd and the kernel."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Generic, Protocol, TypeVar

import torch

from patchfold.arrays.torch import needs_gradient
from patchfold.core.window import WindowOptions
from patchfold.frameworks import versions
from patchfold.frameworks.torch import eager, reach


class _Request(Protocol):
    @property
    def backend(self) -> str | None: ...


Request = TypeVar("Request", bound=_Request)
Tensors = Sequence[Any]  # An optional one may be None.

versions.check(torch)
LIBRARY = torch.library.Library("patchfold", "DEF")

# Exported programs store the schemas: they may only gain arguments that have defaults.
SPEC_SCHEMA = (
    "int[] kernel, int[] stride, int[] padding, str? padding_name, int[] dilation, str layout, "
    "bool channels_last, bool channels, str pad_mode, bool flip, bool append_ones"
)
SPEC_ARGUMENTS = SPEC_SCHEMA.count(",") + 1


def spec_arguments(window: WindowOptions) -> tuple[Any, ...]:
    name = window.padding if isinstance(window.padding, str) else None
    sides = [] if name else [side for pair in window.padding for side in pair]
    return window.kernel, window.stride, sides, name, *window[3:]


def spec_of(
    kernel: Any, stride: Any, sides: Any, name: str | None, dilation: Any, *rest: Any
) -> WindowOptions:
    padding = name or tuple(zip(sides[::2], sides[1::2], strict=True))
    return WindowOptions(tuple(kernel), tuple(stride), padding, tuple(dilation), *rest)


class Operator(ABC, Generic[Request]):
    """``torch.ops.patchfold.<name>``: some tensors, and then the fields of a request."""

    name: ClassVar[str]
    tensors: ClassVar[str]  # their part of the schema
    fields: ClassVar[str]  # the request's part

    def __init__(self) -> None:
        self.standard: Callable[..., Any] | None = None  # the same in PyTorch's own operators
        self._count = self.tensors.count(",") + 1
        qualified = f"patchfold::{self.name}"
        LIBRARY.define(
            f"{self.name}({self.tensors}, {self.fields}) -> Tensor", tags=torch.Tag.pt2_compliant_tag
        )
        self.op = getattr(torch.ops.patchfold, self.name).default
        LIBRARY.impl(self.name, lambda *given: self._compute(*self.split(given)), "CompositeExplicitAutograd")
        LIBRARY.impl(self.name, self._autograd, "Autograd", with_keyset=True)
        torch.library.register_fake(qualified, lambda *given: self.fake(*self.split(given)), lib=LIBRARY)
        torch.library.register_vmap(qualified, self._vmap, lib=LIBRARY)

    @abstractmethod
    def arguments(self, request: Request) -> tuple[Any, ...]:
        """The values of `fields`."""

    @abstractmethod
    def request(self, arguments: Sequence[Any]) -> Request: ...

    @abstractmethod
    def compute(self, request: Request, tensors: Tensors) -> Any: ...

    @abstractmethod
    def fake(self, request: Request, tensors: Tensors) -> Any:
        """Checks the shapes and types, and returns an uninitialised result."""

    @abstractmethod
    def tangent(self, request: Request, tensors: Tensors, tangents: Tensors) -> Any:
        """Forward mode. Of ``tensors``, those that `keeps` leaves out are there only as `Outline`s."""

    @abstractmethod
    def gradients(self, request: Request, tensors: Tensors, needed: Sequence[bool], gradient: Any) -> Tensors:
        """Reverse mode, with ``tensors`` as for `tangent`."""

    def keeps(self, position: int) -> bool:
        """Whether the derivatives need the values of a tensor."""
        return False

    def check_differentiable(self, request: Request, needed: Sequence[bool]) -> None:
        """Refuse, before any work, a gradient that will not be given."""

    def batched(self, request: Request, size: int) -> Request | None:
        """The request if the first tensor gets one more batch axis; None if it cannot have one."""
        return request

    def announce(self) -> None:
        """Called before the dispatcher's modes see the operator."""

    def lacks_backend(self, request: Request, tensors: Tensors) -> bool:
        """Whether the call is for `by_pytorch`. A backend that was named is never replaced."""
        return request.backend is None and reach.is_out_of_reach(tensors[0]) and self.standard is not None

    def by_pytorch(self, request: Request, tensors: Tensors, **more: Any) -> Any:
        """`standard`, which PyTorch differentiates itself, after the checks that a backend's call gets."""
        assert self.standard is not None
        self.fake(request, tensors)
        self.check_differentiable(request, [each is not None and needs_gradient(each) for each in tensors])
        return self.standard(request, *tensors, **more).contiguous()

    def __call__(self, request: Request, *tensors: Any) -> Any:
        if self.lacks_backend(request, tensors):
            return self.by_pytorch(request, tensors)
        given = [tensor for tensor in tensors if tensor is not None]
        if all(map(eager.can_bypass_dispatcher, given)):
            return (self._differentiable if any(map(needs_gradient, given)) else self.run)(request, tensors)
        # The tracer is how the older ONNX exporter works, and cannot record an operator with symbolic sizes.
        if self.standard is not None and (torch.jit.is_tracing() or torch.onnx.is_in_onnx_export()):
            return self.standard(request, *tensors)
        self.announce()
        if eager.is_transformed():  # torch.func reaches an autograd.Function only above the dispatcher.
            return self._differentiable(request, tensors)
        return self.op(*tensors, *self.arguments(request))

    def run(self, request: Request, tensors: Tensors) -> Any:
        """With gradients off."""
        if (
            all(tensor is None or eager.can_bypass_dispatcher(tensor) for tensor in tensors)
            and not eager.is_profiled()
        ):
            return self.compute(request, tensors)
        return self.op(*tensors, *self.arguments(request))

    def split(self, given: Sequence[Any]) -> tuple[Request, Tensors]:
        return self.request(given[self._count :]), given[: self._count]

    def _compute(self, request: Request, tensors: Tensors) -> Any:
        """Below autograd, a tensor may still say that it needs a gradient."""
        tensors = [each.detach() if each is not None and each.requires_grad else each for each in tensors]
        return (self.by_pytorch if self.lacks_backend(request, tensors) else self.compute)(request, tensors)

    def _differentiable(self, request: Request, tensors: Tensors) -> Any:
        if torch.is_grad_enabled():
            self.check_differentiable(request, [each is not None and each.requires_grad for each in tensors])
        return (_Transformable if eager.is_transformed() else _Apply).apply(self, request, *tensors)

    def _autograd(self, keys: Any, *given: Any) -> Any:
        """`torch.library.register_autograd` has no forward mode, and would drop tangents in silence."""
        if reach.is_out_of_reach(given[0]) and self.lacks_backend(*self.split(given)):
            return self.by_pytorch(*self.split(given))
        self.announce()
        # The ONNX exporter traces a program that was exported earlier, with tensors of its own classes.
        if type(given[0]) is not torch.Tensor and self.standard and torch.onnx.is_in_onnx_export():
            request, tensors = self.split(given)
            return self.standard(request, *tensors)
        if any(tensor is not None and needs_gradient(tensor) for tensor in given[: self._count]):
            return self._differentiable(*self.split(given))
        return self.op.redispatch(keys.remove(keys.highestPriorityTypeId()), *given)

    def _vmap(self, info: Any, dims: Sequence[int | None], *given: Any) -> tuple[Any, int]:
        request, tensors = self.split(given)
        pairs = list(zip(tensors, dims, strict=False))
        whole = self.batched(request, info.batch_size)
        if whole is not None and all(dim is None for _, dim in pairs[1:]):
            return self.op(tensors[0].movedim(dims[0], 0), *tensors[1:], *self.arguments(whole)), 0
        if not info.batch_size:
            one = [tensor if dim is None else tensor.sum(dim).to(tensor.dtype) for tensor, dim in pairs]
            return self.op(*one, *given[self._count :])[None][:0], 0
        samples = [
            [tensor if dim is None else tensor.select(dim, index) for tensor, dim in pairs]
            for index in range(info.batch_size)
        ]
        return torch.stack([self.op(*sample, *given[self._count :]) for sample in samples]), 0


class Outline:
    """A tensor's shape, type and device, without keeping its memory."""

    def __init__(self, tensor: Any) -> None:
        self.shape, self.dtype, self.device = tuple(tensor.shape), tensor.dtype, tensor.device


class _Apply(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, operator: Operator[Any], request: Any, *tensors: Any) -> Any:
        _save(context, operator, request, *tensors)
        return operator.run(request, tensors)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        operator, request, needed = context.operator, context.request, context.needs_input_grad[2:]
        if gradient is None:
            return (None,) * (2 + len(needed))
        operator.check_differentiable(request, needed)
        return None, None, *operator.gradients(request, _saved(context), needed, gradient)

    @staticmethod
    def jvp(context: Any, _operator: None, _request: None, *tangents: Any) -> Any:
        context.operator.check_differentiable(context.request, [each is not None for each in tangents])
        return context.operator.tangent(context.request, _saved(context), tangents)


class _Transformable(_Apply):
    """In the form that torch.func needs, which costs 20 µs more a call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(operator: Operator[Any], request: Any, *tensors: Any) -> Any:  # type: ignore[override]
        return operator.run(request, tensors)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        _save(context, *inputs)


def _save(context: Any, operator: Operator[Any], request: Any, *tensors: Any) -> None:
    context.operator, context.request = operator, request
    context.outlines = [None if tensor is None else Outline(tensor) for tensor in tensors]
    kept = [tensor if operator.keeps(at) else None for at, tensor in enumerate(tensors)]
    context.save_for_backward(*kept)
    context.save_for_forward(*kept)
    context.set_materialize_grads(False)


def _saved(context: Any) -> Tensors:
    pairs = zip(context.saved_tensors, context.outlines, strict=True)
    return [outline if tensor is None else tensor for tensor, outline in pairs]
