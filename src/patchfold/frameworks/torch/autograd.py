"""An operator's derivatives as a node of PyTorch's autograd graph, in reverse and forward mode."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from patchfold.arrays import torch_private as private
from patchfold.arrays.torch import HUGE_PAGES_FROM, can_bypass_dispatcher
from patchfold.core.library import Library
from patchfold.core.operator import Arrays, Operator
from patchfold.core.view import contiguous_strides
from patchfold.core.window import Shape
from patchfold.frameworks.torch import guarded
from patchfold.frameworks.torch.replay import Recorder
from patchfold.runtime import warm


class Outline(NamedTuple):
    """What the derivatives know of a tensor whose values they do not need."""

    shape: Shape
    dtype: Any
    device: Any
    strides: Shape | None = None  # for its gradient, if they are not the contiguous ones

    @staticmethod
    def of(tensor: Any) -> "Outline":
        """A gradient in its tensor's order saves a copy. A large one on the host needs huge pages more."""
        outline = Outline(tuple(tensor.shape), tensor.dtype, tensor.device)
        if not _is_channels_last(tensor) or (tensor.is_cpu and tensor.nbytes >= HUGE_PAGES_FROM):
            return outline
        batch, channels, *rest = outline.shape
        first, *middle, second = contiguous_strides((batch, *rest, channels), 1)
        return outline._replace(strides=(first, second, *middle))

    def new_gradient(self) -> Any:
        """None if any will do."""
        shape, dtype, device, strides = self
        return strides and torch.empty_strided(shape, strides, dtype=dtype, device=device)


def _is_channels_last(tensor: Any) -> bool:
    """The second axis is innermost, as it is too in columns that are transposed rows."""
    is_strided = tensor.ndim > 2 and can_bypass_dispatcher(tensor) and not tensor.is_contiguous()
    return bool(is_strided and tensor.stride(1) == 1)


class Node:
    """A call that needs derivatives. ``compute(arrays, addresses)`` runs it, with gradients off."""

    def __init__(
        self,
        lib: Library,
        operator: Operator[Any],
        options: Any,
        tensors: Arrays,
        compute: Callable[..., Any],
    ) -> None:
        self.lib, self.operator, self.options, self.compute = lib, operator, options, compute
        self.backward: Callable[[Any], Any] | None = None  # a quicker way than `_Function.backward`
        self.is_warm = False  # It serves every call with these signatures, so its backward pass is recorded.
        self.no_outs = (None,) * len(operator.results)
        self.outlines = [None if each is None else Outline.of(each) for each in tensors]
        # Under a transform or in forward mode, a tensor does not show whether it is differentiated.
        is_unknown = private.is_transformed() or private.may_have_tangents()
        needed = [each is not None and (is_unknown or each.requires_grad) for each in tensors]
        self.saved = [
            at for at in map(operator.inputs.index, operator.needs(options, needed)) if self.outlines[at]
        ]

    def apply(self, tensors: Arrays) -> Any:
        return (_Transformable if private.is_transformed() else _Function).apply(self, None, *tensors)

    def run(self, arrays: Arrays, addresses: list[int]) -> Any:
        """As an entry in the cache of warm calls."""
        return _apply_untransformed(self, addresses, *arrays[: len(self.outlines)])

    def save(self, context: Any, tensors: Arrays, for_forward_mode: bool) -> None:
        context.node = self
        if self.backward:
            context.apply = self.backward  # Autograd calls this name, on its way to `_Function.backward`.
            return
        if self.saved:
            context.save_for_backward(*(kept := [tensors[at] for at in self.saved]))
            if for_forward_mode:
                context.save_for_forward(*kept)
        context.set_materialize_grads(False)

    def inputs(self, saved: Arrays) -> Arrays:
        inputs: list[Any] = list(self.outlines)
        for at, tensor in zip(self.saved, saved, strict=True):
            inputs[at] = tensor
        return inputs

    def gradients(self, needed: Sequence[bool], gradients: Arrays, saved: Arrays) -> Arrays:
        if all(gradient is None for gradient in gradients):
            return [None] * len(needed)
        if not (self.is_warm and private.is_quiet(gradients[0])) or torch.is_grad_enabled():
            return self.operator.gradients(self.lib, self.options, self.inputs(saved), needed, gradients)
        recorder: Any = Recorder(self.lib, arrays := (*gradients, *saved))
        found = self.operator.gradients(recorder, self.options, self.inputs(saved), needed, gradients)
        warm.remember(needed, self, arrays, replay := recorder.replay(found))
        self.is_warm = replay is not None
        return found

    def key(self) -> "Node":
        return self


class _Function(torch.autograd.Function):  # type: ignore[misc]
    @staticmethod
    def forward(context: Any, node: Node, addresses: list[int] | None, *tensors: Any) -> Any:
        node.save(context, tensors, addresses is None)
        return node.compute(tensors + node.no_outs, addresses)

    @staticmethod
    def backward(context: Any, *gradients: Any) -> tuple[Any, ...]:
        node, needed, saved = context.node, context.needs_input_grad[2:], context.saved_tensors
        found = node.is_warm and guarded.call(needed, node, gradients + saved)
        return None, None, *(found or node.gradients(needed, gradients, saved))

    @staticmethod
    def jvp(context: Any, _node: None, _addresses: None, *tangents: Any) -> Any:
        node = context.node
        return returned(
            node.operator.tangents(node.lib, node.options, node.inputs(context.saved_tensors), tangents)
        )


class _Transformable(_Function):
    """In the form that torch.func needs, which costs 20 µs more a call."""

    generate_vmap_rule = True

    @staticmethod
    def forward(node: Node, addresses: None, *tensors: Any) -> Any:  # type: ignore[override]
        return node.compute(tensors + node.no_outs, None)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        inputs[0].save(context, inputs[2:], True)


_apply_untransformed = private.apply_untransformed(_Function)


def returned(results: Arrays) -> Any:
    """One result as it is, and several as a tuple."""
    return results[0] if len(results) == 1 else tuple(results)


class Step(torch.autograd.Function):  # type: ignore[misc]
    """Inside `Function.jvp`, PyTorch's own operators drop the tangents of an outer `torch.func.jvp`.

    A second derivative would be zero. Another `Function` keeps them.
    """

    generate_vmap_rule = True

    @staticmethod
    def forward(function: Callable[..., Any], *tensors: Any) -> Any:
        return function(*tensors)

    @staticmethod
    def setup_context(context: Any, inputs: tuple[Any, ...], output: Any) -> None:
        context.function, *tensors = inputs
        context.save_for_backward(*tensors)
        context.save_for_forward(*tensors)

    @staticmethod
    def backward(context: Any, gradient: Any) -> tuple[Any, ...]:
        return None, *torch.func.vjp(context.function, *context.saved_tensors)[1](gradient)

    @staticmethod
    def jvp(context: Any, _function: None, *tangents: Any) -> Any:
        function, count = context.function, len(tangents)

        def tangent(*both: Any) -> Any:
            both = tuple(each.contiguous() for each in both)  # A dual tensor may not be expanded.
            return torch.func.jvp(function, both[:count], both[count:])[1]

        return Step.apply(tangent, *context.saved_tensors, *tangents)
