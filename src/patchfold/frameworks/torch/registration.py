"""Any operator as ``torch.ops.patchfold.<name>``, and the way from there to autograd and the kernel."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from patchfold.arrays import torch_private as private
from patchfold.arrays.torch import ADAPTER, can_bypass_dispatcher, needs_gradient, torch_type
from patchfold.core import symbolic
from patchfold.core.dtypes import Array, DType
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.library import Library
from patchfold.core.operator import Arrays, Operator
from patchfold.frameworks import batching
from patchfold.frameworks.torch.autograd import Node, returned
from patchfold.frameworks.torch.schema import Schema
from patchfold.runtime.arguments import host_copy, is_out_of_reach

LIBRARY = torch.library.Library("patchfold", "DEF")


class Registered:
    """``compute(options, arrays)`` runs it on ordinary tensors, as `runtime.calls.call` does."""

    def __init__(self, lib: Library, operator: Operator[Any], compute: Callable[[Any, Arrays], Any]) -> None:
        self.lib, self.operator, self.compute = lib, operator, compute
        self.no_outs = (None,) * len(operator.results)
        self.schema = Schema(operator, writes=False)
        self.op = self._define(self.schema, self._kernel, self._fake, tags=torch.Tag.pt2_compliant_tag)
        LIBRARY.impl(operator.name, self._autograd, "Autograd", with_keyset=True)
        torch.library.register_vmap(f"patchfold::{operator.name}", self._vmap, lib=LIBRARY)
        for device_type in ("cpu", "cuda") if operator.autocasts else ():
            kernel = functools.partial(self._autocast, device_type)
            LIBRARY.impl(operator.name, kernel, f"Autocast{device_type.upper()}")

    def _define(self, schema: Schema, kernel: Any, fake: Any, **tags: Any) -> Any:
        LIBRARY.define(schema.text, **tags)
        LIBRARY.impl(
            schema.name, lambda *given: kernel(*schema.unflatten(given)), "CompositeExplicitAutograd"
        )
        torch.library.register_fake(
            f"patchfold::{schema.name}", lambda *given: fake(*schema.unflatten(given)), lib=LIBRARY
        )
        return getattr(torch.ops.patchfold, schema.name).default

    def with_writing(self) -> "Registered":
        """Adds ``<name>_into``, which fills the tensors that it is given and has no gradient."""
        schema = Schema(self.operator, writes=True)
        op = self._define(schema, self._kernel_into, self._fake_into)
        self.write: Callable[..., None] = lambda *call: op(*schema.flatten(*call))
        return self

    def announce(self) -> None:
        """Called before the dispatcher's modes see the operator."""

    def __call__(self, options: Any, *tensors: Any) -> Any:
        if self._lacks_backend(options, tensors):
            return self._by_pytorch(options, tensors, self.no_outs)
        given = [tensor for tensor in tensors if tensor is not None]
        if all(map(can_bypass_dispatcher, given)):
            return (self._differentiable if any(map(needs_gradient, given)) else self._run)(options, tensors)
        # The tracer is how the older ONNX exporter works, and cannot record an operator with symbolic sizes.
        if torch.jit.is_tracing() or torch.onnx.is_in_onnx_export():
            return returned(self.operator.portable(self.lib, options, tensors, self.no_outs))
        self.announce()
        if private.is_transformed():  # torch.func reaches an autograd.Function only above the dispatcher.
            return self._differentiable(options, tensors)
        return self.op(*self.schema.flatten(options, tensors))

    def check(self, options: Any, inputs: Arrays, outs: Arrays) -> Any:
        def read(name: str) -> Array | None:
            values = inputs[self.operator.inputs.index(name)]
            at_hand = values.is_cpu and can_bypass_dispatcher(values)
            return host_copy(values.detach(), name) if at_hand else None

        options = self.operator.check(options, self.lib.types(inputs), self.lib.types(outs))
        self.operator.check_values(options, inputs, read)
        return options

    def _run(self, options: Any, tensors: Arrays) -> Any:
        """With gradients off."""
        if not private.is_profiled() and all(each is None or can_bypass_dispatcher(each) for each in tensors):
            return self.compute(options, (*tensors, *self.no_outs))
        return self.op(*self.schema.flatten(options, tensors))

    def _differentiable(self, options: Any, tensors: Arrays) -> Any:
        # The node outlives the call, so it must not hold the tensors.
        run = functools.partial(self._run_node, options)
        return Node(self.lib, self.operator, options, tensors, run).apply(tensors)

    def _run_node(self, options: Any, arrays: Arrays, addresses: None) -> Any:
        return self._run(options, arrays[: len(self.operator.inputs)])

    def _lacks_backend(self, options: Any, tensors: Arrays) -> bool:
        """A named backend is never replaced. A check that depends on symbolic sizes waits for the run."""
        if options.backend is not None or not is_out_of_reach(tensors[0]):
            return False
        if self.operator.unchecked(options) is options:
            return True
        (shape, _), *_ = self.operator.result_types(options, self.lib.types(tensors))
        return symbolic.is_concrete(options.window.split(shape)[2])

    def _by_pytorch(self, options: Any, tensors: Arrays, outs: Arrays) -> Any:
        """By its own operators, which it differentiates itself, after the usual checks."""
        for _, dtype in self.operator.result_types(
            self.check(options, tensors, outs), self.lib.types(tensors)
        ):
            if dtype.name in ("float64", "complex128") and not ADAPTER.has_doubles(tensors[0]):
                raise DTypeError(f"dtype={dtype} does not exist on {tensors[0].device}; use 32-bit floats")
        results = self.operator.portable(self.lib, options, tensors, outs)
        return returned([each.contiguous() for each in results])

    def _kernel(self, options: Any, tensors: Arrays, outs: Arrays) -> Any:
        """Below autograd, a tensor may still say that it needs a gradient."""
        tensors = [each.detach() if each is not None and each.requires_grad else each for each in tensors]
        if self._lacks_backend(options, tensors):
            return self._by_pytorch(options, tensors, outs or self.no_outs)
        return self.compute(options, (*tensors, *(outs or self.no_outs)))

    def _kernel_into(self, options: Any, tensors: Arrays, outs: Arrays) -> None:
        if self._lacks_backend(options, tensors):
            self._fake_into(options, tensors, outs)
        for out, result in zip(outs, _listed(self._kernel(options, tensors, outs)), strict=True):
            if result is not out:
                out.copy_(result)

    def _fake(self, options: Any, tensors: Arrays, outs: Arrays) -> Any:
        for name, tensor in zip(self.operator.inputs, tensors, strict=True):
            if tensor is not None and tensor.is_meta and not tensors[0].is_meta:
                raise GeometryError(
                    f"{name} is on the meta device, so it has no values, but {self.operator.inputs[0]} is on "
                    f"{tensors[0].device}; move them to one device"
                )
        inputs = self.lib.types(tensors)
        options = self.operator.check(options, inputs, self.lib.types(outs or self.no_outs))
        results = self.operator.result_types(options, inputs)
        return returned([new_like(tensors[0], *result) for result in results])

    def _fake_into(self, options: Any, tensors: Arrays, outs: Arrays) -> None:
        for out, result in zip(outs, _listed(self._fake(options, tensors, outs)), strict=True):
            if (out.shape, out.dtype, out.device) != (result.shape, result.dtype, result.device):
                raise GeometryError(
                    f"out is {out.dtype} of shape {tuple(out.shape)} on {out.device}, but the result is "
                    f"{result.dtype} of shape {tuple(result.shape)} on {result.device}; they must be equal"
                )

    def _autograd(self, keys: Any, *given: Any) -> Any:
        """`torch.library.register_autograd` has no forward mode, and would drop tangents in silence."""
        if is_out_of_reach(given[0]) and self._lacks_backend(*(call := self.schema.unflatten(given)[:2])):
            return self._by_pytorch(*call, self.no_outs)
        self.announce()
        # The ONNX exporter traces a program that was exported earlier, with tensors of its own classes.
        if type(given[0]) is not torch.Tensor and torch.onnx.is_in_onnx_export():
            options, tensors, _ = self.schema.unflatten(given)
            return returned(self.operator.portable(self.lib, options, tensors, self.no_outs))
        if any(each is not None and needs_gradient(each) for each in given[: len(self.operator.inputs)]):
            return self._differentiable(*self.schema.unflatten(given)[:2])
        return self.op.redispatch(keys.remove(keys.highestPriorityTypeId()), *given)

    def autocast(self, options: Any, tensors: Arrays) -> Arrays:
        """The inputs among them."""
        named, device_type = zip(self.operator.inputs, tensors, strict=False), tensors[0].device.type
        keeps = functools.partial(self.operator.keeps_type, options)
        return tuple(each if keeps(name) else autocast(device_type, [each])[0] for name, each in named)

    def _autocast(self, device_type: str, *given: Any) -> Any:
        options, tensors, _ = self.schema.unflatten(given)
        lowered = self.autocast(options, tensors)
        with torch.autocast(device_type, enabled=False):
            return self.op(*lowered, *given[len(lowered) :])

    def _vmap(self, info: Any, dims: Sequence[int | None], *given: Any) -> tuple[Any, Any]:
        def apply(options: Any, tensors: Arrays) -> Arrays:
            return _listed(self.op(*self.schema.flatten(options, tensors)))

        options, tensors, _ = self.schema.unflatten(given)
        results = batching.vmap(self.lib, self.operator, apply, options, tensors, dims[: len(tensors)])
        return returned(results), returned([0] * len(results))


def autocast(device_type: str, tensors: Arrays) -> Arrays:
    """As autocast treats PyTorch's own `matmul` and convolution."""
    if not (torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)):
        return tensors
    lower = torch.get_autocast_dtype(device_type)
    castable = (torch.float32, torch.float16, torch.bfloat16)
    return [each.to(lower) if getattr(each, "dtype", None) in castable else each for each in tensors]


def new_like(tensor: Any, shape: Any, dtype: DType) -> Any:
    return tensor.new_empty(shape, dtype=torch_type(dtype))


def _listed(results: Any) -> Arrays:
    return results if isinstance(results, tuple) else (results,)
