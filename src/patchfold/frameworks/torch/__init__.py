"""PyTorch: from the public functions to the kernels, directly or through the registered operators."""

from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from patchfold import calls
from patchfold.arrays.torch import ADAPTER, check_no_gradient, needs_gradient
from patchfold.composite.convolution import forward, packing, program, transposed
from patchfold.core import parsing
from patchfold.core.errors import BackendError, DTypeError
from patchfold.core.geometry import resolve
from patchfold.core.view import host_view
from patchfold.core.window import Shape, WindowOptions, parse
from patchfold.frameworks import layers, portable, requests
from patchfold.frameworks.torch import convolution, eager, standard, windows
from patchfold.frameworks.torch import reach as reach
from patchfold.frameworks.torch.windows import TORCH
from patchfold.operators.columns.mismatch import fold_geometry

windows.UNFOLD.standard, windows.FOLD.standard = standard.unfold, standard.fold
convolution.CONV.standard, convolution.CONV_TRANSPOSE.standard = standard.conv, standard.conv_transpose


def im2col(x: Any, kernel: Any, spelled: tuple[Any, ...], pad_value: Any, out: Any, backend: Any) -> Any:
    if is_dynamo_compiling():
        return in_graph(__name__, "im2col", x, kernel, spelled, pad_value, out, backend)
    cols = eager.im2col(x, kernel, spelled, pad_value, out, backend)
    if cols is not None:
        return cols
    pad_value = _constant(pad_value)
    if _is_direct(backend, out, x):
        return calls.im2col(x, kernel, spelled, pad_value, out, backend)
    request = requests.unfolding(_window(tuple(x.shape), kernel, spelled), TORCH.dtype(x), pad_value, backend)
    if out is not None:
        _check_writable(out, x=x)
        windows.UNFOLD_INTO(out, x, *windows.UNFOLD.arguments(request))
        return out
    return windows.UNFOLD(request, x)


def col2im(cols: Any, shape: Any, kernel: Any, spelled: tuple[Any, ...], *how: Any) -> Any:
    if is_dynamo_compiling():
        return in_graph(__name__, "col2im", cols, shape, kernel, spelled, *how)
    image = eager.col2im(cols, shape, kernel, spelled, how)
    if image is not None:
        return image
    _, weights, bias, _, _, out, accumulate, _, backend, _ = how
    if _is_direct(backend, out, cols, weights, bias):
        return calls.col2im(cols, shape, kernel, spelled, *how)
    if out is not None:
        _check_writable(out, cols=cols, weights=weights, bias=bias)
    shape, window = _fold_spec(tuple(cols.shape), shape, kernel, spelled)
    request = requests.folding(
        window, shape, TORCH.dtype(cols), None if out is None else TORCH.dtype(out), how
    )
    tensors = cols, None if request.taper else _tensor(weights, "weights"), _tensor(bias, "bias")
    if out is not None:
        windows.FOLD_INTO(out, bool(accumulate), *tensors, *windows.FOLD.arguments(request))
        return out
    return windows.FOLD(request, *tensors)


def conv(x: Any, weight: Any, bias: Any, *spelled: Any) -> Any:
    if is_dynamo_compiling():
        return in_graph(__name__, "conv", x, weight, bias, *spelled)
    x, weight, bias = convolution.autocast(x.device.type, (x, weight, bias))
    if _is_direct(spelled[-1], None, x, weight, bias):
        return program.run(forward.convolve, x, weight, bias, *spelled)
    tensors = x, _tensor(weight, "weight"), _tensor(bias, "bias")
    request = layers.convolving(tuple(x.shape), tuple(tensors[1].shape), spelled)
    return convolution.CONV(request, *tensors)


def conv_transpose(x: Any, weight: Any, bias: Any, *spelled: Any) -> Any:
    if is_dynamo_compiling():
        return in_graph(__name__, "conv_transpose", x, weight, bias, *spelled)
    x, weight, bias = convolution.autocast(x.device.type, (x, weight, bias))
    if _is_direct(spelled[-1], None, x, weight, bias):
        return program.run(transposed.deconvolve, x, weight, bias, *spelled)
    tensors = x, _tensor(weight, "weight"), _tensor(bias, "bias")
    request = layers.transposing(tuple(x.shape), tuple(tensors[1].shape), spelled)
    return convolution.CONV_TRANSPOSE(request, *tensors)


def pack_weights(weight: Any, bias: Any, channels_last: Any, backend: Any) -> Any:
    if is_dynamo_compiling():
        return in_graph(__name__, "pack_weights", weight, bias, channels_last, backend)
    if _is_direct(backend, None, weight, bias):
        return packing.pack(weight, bias, channels_last, backend)
    bias = _tensor(bias, "bias")
    channels_last = layers.check_packing(TORCH, weight, bias, channels_last, backend)
    return portable.packed(TORCH, weight, bias, channels_last).contiguous()


def in_graph(module: str, function: str, *arguments: Any) -> Any:
    """Under TorchDynamo: the call as one node of its graph."""
    from patchfold.frameworks.torch.opaque import call

    return call(module, function, *arguments)


def _constant(pad_value: Any) -> Any:
    """A compiler's symbol is fixed at its present value."""
    if isinstance(pad_value, torch.Tensor) and not _are_plain(pad_value):
        reason = "needs a gradient" if needs_gradient(pad_value) else "is being traced"
        raise BackendError(f"pad_value {reason}, but must be a constant; pass a Python number")
    if isinstance(pad_value, torch.SymFloat):
        return float(pad_value)
    return int(pad_value) if isinstance(pad_value, torch.SymInt) else pad_value


def _is_direct(backend: Any, out: Any, first: Any, *others: Any) -> bool:
    """Whether a call goes straight to a backend, past the operators."""
    if backend is None and reach.is_out_of_reach(first):
        return False
    # An operator cannot write to another library's array, and being profiled must not make a call fail.
    if eager.is_profiled() and (out is None or isinstance(out, torch.Tensor)):
        return False
    return _are_plain(first, *others, out)


def _are_plain(*arguments: Any) -> bool:
    for each in arguments:
        if isinstance(each, torch.Tensor) and (needs_gradient(each) or not eager.can_bypass_dispatcher(each)):
            return False
    return True


def _window(shape: Shape, kernel: Any, spelled: tuple[Any, ...]) -> WindowOptions:
    """By way of the cached geometry, if the sizes are known."""
    return (
        resolve(shape, kernel, *spelled).window
        if requests.is_concrete(shape)
        else parse(shape, kernel, *spelled)
    )


def _fold_spec(
    given: Shape, shape: Any, kernel: Any, spelled: tuple[Any, ...]
) -> tuple[Shape, WindowOptions]:
    """A size is a `SymInt` under the compilers, and a tensor under `torch.jit.trace`."""
    symbols = (torch.SymInt, torch.Tensor) if torch.jit.is_tracing() else torch.SymInt
    entries = shape if parsing.is_sequence(shape) else (shape,)
    if not any(isinstance(size, symbols) for size in (*given, *entries)):
        geometry = fold_geometry(given, shape, kernel, spelled)
        return geometry.shape, geometry.window
    sizes = tuple(size if isinstance(size, symbols) else parsing.parse_shape(size)[0] for size in entries)
    return sizes, parse(sizes, kernel, *spelled)


def _tensor(values: Any, name: str) -> Any:
    if values is None or isinstance(values, torch.Tensor):
        return values
    copy = calls.host_copy(values, name)
    return ADAPTER.from_host(copy, host_view(copy))


def _check_writable(out: Any, **inputs: Any) -> None:
    for name, tensor in {**inputs, "out": out}.items():
        if isinstance(tensor, torch.Tensor):
            check_no_gradient(tensor, name, with_out=True)
    if not isinstance(out, torch.Tensor):
        raise DTypeError(
            f"out is a {type(out).__name__}, which PyTorch's operators cannot fill; pass a tensor"
        )
