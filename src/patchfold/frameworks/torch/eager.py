"""Calls on ordinary tensors that nothing is watching, which need not pay for the dispatcher.

A small call costs more in Python than in its kernel. So all that follows from a tensor's shape, strides and
type and from the options is prepared once, and a later call only allocates and launches.
"""

import math
from collections.abc import Callable
from marshal import dumps, loads
from typing import Any, NamedTuple, cast

import torch
from torch.overrides import has_torch_function_unary

from patchfold import calls, frameworks, recipes
from patchfold.arrays import torch as adapter
from patchfold.arrays.torch import has_tangent
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.geometry import SHAPES_KEPT, resolve
from patchfold.core.protocols import OffersShortcut, Shortcut
from patchfold.core.view import HOST, MAX_ALIGNMENT, ArraySignature, Device, contiguous_strides
from patchfold.core.window import Shape
from patchfold.frameworks.torch import reach
from patchfold.operators.columns import coverage
from patchfold.operators.columns.mismatch import fold_geometry

# These only save time: if a release of PyTorch lacks one, calls go through the registered operators.
is_transformed: Callable[[], bool] = getattr(torch._C, "_are_functorch_transforms_active", lambda: True)
_dispatch_modes: Callable[[], int] = getattr(torch._C, "_len_torch_dispatch_stack", lambda: 1)
_is_tracing: Callable[[], bool] = getattr(torch._C, "_is_tracing", torch.jit.is_tracing)
# The profiler records what passes the dispatcher.
is_profiled: Callable[[], bool] = getattr(torch.autograd, "_profiler_enabled", lambda: True)
# What PyTorch's compiler allocates with, on the current device, in half the time of `new_empty`.
_empty_on_cuda = getattr(
    getattr(getattr(torch._C, "_dynamo", None), "guards", None), "_empty_strided_cuda", None
)
_current_ordinal: Callable[[], int] = getattr(torch._C, "_cuda_getDevice", torch.cuda.current_device)

ORDINARY = (torch.Tensor, torch.nn.Parameter)
# The arguments of `calls.col2im` from ``reduce`` on.
_PLAIN_SUM = ("sum", None, None, False, None, None, False, "auto", None, None)
# A GPU takes longer over a result of this size than Python does over the long way.
_MOST_DEVICE_BYTES = 2**30


class Prepared(NamedTuple):
    launch: Shortcut
    unfolds: bool
    shape: Shape
    strides: Shape  # in elements
    element: Any
    ordinal: int | None  # of a CUDA device
    transpose: Callable[[Any], Any] | None  # as `_Transposable.backward`, if it is only the other operation


_prepared: dict[tuple[Any, ...], Prepared | None] = {}
_UNKNOWN: Any = object()


def address_if_unwatched(tensor: Any) -> int | None:
    """None if a subclass, mode, transform or tracer would notice an operation on the tensor."""
    if type(tensor) not in ORDINARY or has_torch_function_unary(tensor):
        return None
    if _dispatch_modes() or is_transformed() or _is_tracing():
        return None
    try:
        address: int = tensor.data_ptr()
    except RuntimeError:  # as for a batch of gradients
        return None
    return address


def can_bypass_dispatcher(tensor: Any) -> bool:
    return address_if_unwatched(tensor) is not None and not tensor.is_meta


def by_shortcut(
    prepare: Callable[..., Prepared | None],
    source: Any,
    options: tuple[Any, ...],
    dtype: Any = None,
    marshalled: bytes = b"",
) -> Any:
    """Runs what ``prepare(signature, dtype, *options)`` gives. None if the long way is needed."""
    address = address_if_unwatched(source)
    if not address or has_tangent(source) or is_profiled():
        return None
    try:
        # Marshalling is the quickest key that tells (3, 3) from (3.0, 3.0), and 0.0 from -0.0.
        key = (
            prepare,
            source.shape,
            source.stride(),
            source.dtype,
            source.device,
            address % MAX_ALIGNMENT,
            dtype,
            marshalled or dumps(options, 2),
        )
        prepared = _prepared.get(key, _UNKNOWN)
        if prepared is _UNKNOWN:
            prepared = _prepare(key, options)
    except (RuntimeError, TypeError, ValueError):
        return None
    if prepared is None or source.is_neg() or (prepared.element.is_complex and source.is_conj()):
        return None
    if source.requires_grad and torch.is_grad_enabled():
        return prepared.transpose and _with_gradient(source, prepared, address)
    return _run(prepared, source, address)


def _run(prepared: Prepared, source: Any, address: int) -> Any:
    launch, unfolds, shape, strides, element, ordinal, _ = prepared
    try:
        if ordinal is not None and _empty_on_cuda and ordinal == _current_ordinal():
            result = _empty_on_cuda(shape, strides, element)
        else:
            result = source.new_empty_strided(shape, strides, dtype=element)
    except torch.cuda.OutOfMemoryError as error:
        device = Device("cuda", ordinal)
        raise recipes.cannot_allocate(shape, adapter.numpy_type(element), device) from error
    stream = 0 if ordinal is None else adapter.current_stream(ordinal)
    if unfolds:
        launch(address, result.data_ptr(), stream)
    else:
        launch(result.data_ptr(), address, stream)
    return result


class _Transposable(torch.autograd.Function):  # type: ignore[misc]
    """A model on a GPU is often bound by the host, and the operators' general rules cost twice as much."""

    @staticmethod
    def forward(context: Any, source: Any, prepared: Prepared, address: int) -> Any:
        # Autograd calls this name, which otherwise reaches `backward` through two more functions.
        context.apply = prepared.transpose
        return _run(prepared, source, address)

    @staticmethod
    def backward(context: Any, gradient: Any) -> Any:
        return context.apply(gradient)


# `Function.apply` only adds what transforms need, and none is active here.
_with_gradient = super(torch.autograd.Function, _Transposable).apply


def _transpose(prepare: Callable[..., Prepared | None], *options: Any) -> Callable[[Any], Any]:
    """Autograd's thread finds its caches cold, and would spend a fifth of its time on marshalling."""
    marshalled = dumps(options, 2)

    def rule(gradient: Any) -> tuple[Any, None, None]:
        result = by_shortcut(prepare, gradient, options, None, marshalled)
        if result is not None:
            return result, None, None
        if prepare is unfolding:
            return frameworks.route(gradient).im2col(gradient, *options[:3], None, None), None, None
        return frameworks.route(gradient).col2im(gradient, *options[:3], *_PLAIN_SUM), None, None

    return rule


def _prepare(key: tuple[Any, ...], options: tuple[Any, ...]) -> Prepared | None:
    prepare, shape, strides, element, device, misalignment, dtype, _ = key
    # A NumPy number marshals as bare bytes, which one of another type could share.
    if repr(loads(dumps(options))) != repr(options):
        return None
    prepared: Prepared | None = None
    if reach.has_backend(device):
        ordinal = device.index if device.type == "cuda" else None
        prepared = prepare(
            adapter.signature_of(shape, strides, element, ordinal, misalignment), dtype, *options
        )
    if len(_prepared) >= SHAPES_KEPT:
        _prepared.clear()
    _prepared[key] = prepared
    return prepared


def im2col(x: Any, kernel: Any, spelled: tuple[Any, ...], pad_value: Any, out: Any, backend: Any) -> Any:
    """`calls.im2col` by a shortcut, or None."""
    return by_shortcut(unfolding, x, (kernel, spelled, pad_value)) if out is backend is None else None


def col2im(cols: Any, shape: Any, kernel: Any, spelled: tuple[Any, ...], how: tuple[Any, ...]) -> Any:
    """`calls.col2im` by a shortcut, or None."""
    reduce, weights, bias, saturate, dtype, out, accumulate, algorithm, backend, fill = how
    if weights is bias is out is backend is None and accumulate is False:
        shape = tuple(shape) if type(shape) is torch.Size else shape
        return by_shortcut(folding, cols, (shape, kernel, spelled, reduce, saturate, algorithm, fill), dtype)
    return None


def unfolding(
    image: ArraySignature,
    _: None,
    kernel: Any,
    spelled: tuple[Any, ...],
    pad_value: Any,
    turned: bool = False,
) -> Prepared | None:
    geometry = resolve(image.shape, kernel, *spelled)
    cols = _fresh(image, geometry.cols_shape, recipes.unfold_type(image.dtype, None), turned)
    padding = calls.pad_bytes(geometry.pad_mode, pad_value, image.dtype)
    window = geometry.window
    transpose = _transpose(
        folding, geometry.shape, window.kernel, window[1:], "sum", False, "auto", None, _is_turned(image)
    )
    return cols and _shortened(
        recipes.unfold(geometry, image, cols, padding, None), True, image, cols, transpose
    )


def folding(
    cols: ArraySignature,
    dtype: Any,
    shape: Any,
    kernel: Any,
    spelled: tuple[Any, ...],
    reduce: Any,
    saturate: Any,
    algorithm: Any,
    fill: Any = None,
    turned: bool = False,
) -> Prepared | None:
    geometry = fold_geometry(cols.shape, shape, kernel, spelled)
    dtype = None if dtype is None else dtypes.parse_dtype(dtype)
    result, arithmetic = recipes.fold_types(cols.dtype, dtype, None, reduce, False, False, saturate, False)
    image = _fresh(cols, geometry.shape, result, turned)
    if image is None:
        return None
    if fill is None:
        coverage.check_reached(geometry, reduce)
    arithmetic = recipes.with_fill(arithmetic, coverage.parse_fill(fill), result)
    recipe = recipes.fold(geometry, image, cols, arithmetic, None, None, algorithm, None)
    plain = reduce == "sum" and result == cols.dtype and not (arithmetic.saturate or geometry.append_ones)
    transpose = _transpose(unfolding, geometry.window.kernel, geometry.window[1:], 0, _is_turned(cols))
    return _shortened(recipe, False, cols, image, transpose if plain else None)


def _turned_strides(shape: Shape, itemsize: int) -> Shape:
    """With the second axis innermost: channels-last images, and columns that are transposed rows."""
    first, *middle, second = contiguous_strides((shape[0], *shape[2:], shape[1]), itemsize)
    return first, second, *middle


def _is_turned(signature: ArraySignature) -> bool:
    """Such a tensor's gradient is written in the same order, which spares the layer before it a copy."""
    return len(signature.shape) > 2 and signature.strides == _turned_strides(
        signature.shape, signature.dtype.itemsize
    )


def _fresh(source: ArraySignature, shape: Shape, dtype: DType, turned: bool) -> ArraySignature | None:
    """The signature of a result from PyTorch's own allocator, if that is the one to use."""
    most = adapter.HUGE_PAGES_FROM if source.device == HOST else _MOST_DEVICE_BYTES
    if not 0 < math.prod(shape) * dtype.itemsize < most:
        return None
    strides = _turned_strides if turned else contiguous_strides
    return ArraySignature(shape, strides(shape, dtype.itemsize), dtype, source.device)


def _shortened(
    recipe: recipes.Recipe, unfolds: bool, source: ArraySignature, result: ArraySignature, transpose: Any
) -> Prepared | None:
    launch, *more = recipe.launches
    # Unlike `isinstance` with a protocol, `issubclass` remembers its answer.
    if more or not issubclass(type(launch), OffersShortcut):
        return None
    shortcut = cast("OffersShortcut", launch).shortcut()
    if shortcut is None:
        return None
    strides = tuple(stride // result.dtype.itemsize for stride in result.strides)
    element = adapter.torch_type(result.dtype)
    ordinal: Any = None if source.device == HOST else source.device.key
    return Prepared(shortcut, unfolds, result.shape, strides, element, ordinal, transpose)
