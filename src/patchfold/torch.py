"""Drop-ins for `torch.nn.functional.unfold` and `fold`, their modules, and three extensions of PyTorch.

`unfold` and `fold` take PyTorch's arguments and give its shapes and errors. They also take integer tensors,
and a ``kernel_size`` of one or three entries for signals and volumes.

`carafe` stands in for mmcv's, `spatial_correlation_sample` for spatial-correlation-sampler's, and `na1d_qk`
to `na3d_av` for those of NATTEN 0.17. They raise patchfold's errors.

Importing this module registers the operators ``torch.ops.patchfold.*``, which a program saved by
`torch.export` needs in order to load.
"""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator
from marshal import dumps
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_compiling, is_dynamo_compiling

from patchfold.arrays import torch_private as private
from patchfold.arrays.torch import ADAPTER
from patchfold.compat.torch_natten import na1d_av, na1d_qk, na2d_av, na2d_qk, na3d_av, na3d_qk
from patchfold.compat.torch_windows import carafe, spatial_correlation_sample
from patchfold.core import parsing
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.parsing import Ints
from patchfold.core.window import Shape, WindowOptions
from patchfold.frameworks.torch import dispatch, entries, guarded
from patchfold.frameworks.torch.library import FOLD, UNFOLD
from patchfold.operators.columns.definition import COL2IM, IM2COL
from patchfold.operators.columns.options import FoldOptions, UnfoldOptions
from patchfold.runtime import warm
from patchfold.runtime.arguments import is_out_of_reach

__all__ = [
    "Fold",
    "Unfold",
    "carafe",
    "fold",
    "install",
    "na1d_av",
    "na1d_qk",
    "na2d_av",
    "na2d_qk",
    "na3d_av",
    "na3d_qk",
    "patch",
    "spatial_correlation_sample",
    "unfold",
]


class _ShapeError(GeometryError, RuntimeError):
    """PyTorch raises a `RuntimeError` for shapes that do not fit."""


def unfold(input: Any, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Any:
    """`torch.nn.functional.unfold`: from ``([N,] C, *spatial)`` to ``([N,] C·K, L)``."""
    if is_dynamo_compiling():
        return dispatch.in_graph(__name__, "unfold", input, kernel_size, dilation, padding, stride)
    given = _Given((kernel_size, dilation, padding, stride))
    if (cols := guarded.call(UNFOLD, given, (input, None))) is not None:
        return cols
    return _first_call(IM2COL, _unfold_options, UNFOLD, given, (input, None))


def fold(
    input: Any, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Any:
    """`torch.nn.functional.fold`: from ``([N,] C·K, L)`` to ``([N,] C, *output_size)``, of the same type."""
    if is_dynamo_compiling():
        return dispatch.in_graph(__name__, "fold", input, output_size, kernel_size, dilation, padding, stride)
    size = tuple(output_size) if isinstance(output_size, tuple) else output_size
    given, arrays = _Given((size, kernel_size, dilation, padding, stride)), (input, None, None, None)
    if (image := guarded.call(FOLD, given, arrays)) is not None:
        return image
    return _first_call(COL2IM, _fold_options, FOLD, given, arrays)


class _Given(tuple[Any, ...]):
    """PyTorch's arguments. Translating them takes as long as a small call, so they are its key."""

    def key(self) -> bytes:
        return dumps(self[:], 2)


def _first_call(operator: Any, translate: Any, own: Any, given: _Given, arrays: tuple[Any, ...]) -> Any:
    tensor, listed = arrays[0], tuple(map(_listed, given))
    sizes = listed[-4::-1]  # the kernel's, and any output's
    try:
        options = translate(_shape_of(tensor), tensor, *listed)
        if not (is_out_of_reach(tensor) and _pytorch_takes(tensor, *sizes)):
            result = entries.call(operator, options, arrays)
            if private.is_quiet(tensor):
                warm.remember(own, given, arrays, warm.find(operator, options, arrays))
            return result
    except (GeometryError, DTypeError) as error:
        _raise_if_ours(error, _rank(*sizes))
    return own(tensor, *listed)


class Unfold(torch.nn.Unfold):  # type: ignore[misc]
    """`torch.nn.Unfold`, by `unfold`."""

    def forward(self, input: Any) -> Any:
        return unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(torch.nn.Fold):  # type: ignore[misc]
    """`torch.nn.Fold`, by `fold`."""

    def forward(self, input: Any) -> Any:
        return fold(input, self.output_size, self.kernel_size, self.dilation, self.padding, self.stride)


_replaced: list[tuple[Any, Any]] = []
_lock = threading.Lock()


def install() -> None:
    """`patch`, for the rest of the process.

    Use it if a model runs again where no ``with`` would reach, as a checkpointed one does in ``backward``.
    """
    with _lock:
        _replaced.append((F.unfold, F.fold))
        F.unfold, F.fold = _patched_unfold, _patched_fold


@contextlib.contextmanager
def patch() -> Iterator[None]:
    """Route `torch.nn.functional.unfold` and `fold`, and so `nn.Unfold` and `nn.Fold`, through patchfold.

    It holds for all threads, until the last open ``with`` ends. A name that was bound by
    ``from torch.nn.functional import unfold`` beforehand keeps PyTorch's function. So does a model that is
    being compiled or exported, because the compiler can fuse that function's columns away.
    """
    install()
    try:
        yield
    finally:
        with _lock:
            F.unfold, F.fold = _replaced.pop()


def _patched_unfold(
    input: Any, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Any:
    function = UNFOLD if _is_left_to_pytorch(input, kernel_size) else unfold
    return function(input, kernel_size, dilation, padding, stride)


def _patched_fold(
    input: Any, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Any:
    function = FOLD if _is_left_to_pytorch(input, kernel_size, output_size) else fold
    return function(input, output_size, kernel_size, dilation, padding, stride)


def _is_left_to_pytorch(input: Any, *sizes: Any) -> bool:
    """The compiler's later stages pass subclasses of tensors. Others may not know our operators."""
    is_traced = is_compiling() or type(input) not in ADAPTER.plain_types
    return is_traced and isinstance(input, torch.Tensor) and _pytorch_takes(input, *sizes)


def _listed(option: Any) -> Any:
    """PyTorch takes any iterable for a pair."""
    return option if type(option) in (int, tuple) or not isinstance(option, Iterable) else tuple(option)


def _rank(*sizes: Any) -> int:
    for each in sizes:
        if type(each) is tuple:
            return len(each)
    return 2


def _shape_of(tensor: Any) -> Shape:
    if not isinstance(tensor, torch.Tensor):
        raise DTypeError(f"input is a {type(tensor).__name__}; pass a tensor, or use patchfold.im2col")
    return tuple(tensor.shape)


def _unfold_options(image: Shape, _: Any, kernel_size: Any, *rest: Any) -> UnfoldOptions:
    kernel = kernel_size if type(kernel_size) is tuple else (kernel_size, kernel_size)
    return UnfoldOptions(_window(image, kernel, len(kernel) + 1, *rest))


def _fold_options(cols: Shape, tensor: Any, output_size: Any, kernel_size: Any, *rest: Any) -> FoldOptions:
    rank = _rank(kernel_size, output_size)
    kernel = parsing.per_axis(kernel_size, "kernel_size", rank)
    window = _window(cols, kernel, 2, *rest)
    spatial, taps = output_size if type(output_size) is tuple else (output_size,) * rank, math.prod(kernel)
    if len(spatial) != rank or 0 in spatial:
        raise GeometryError(
            f"output_size={spatial} needs a positive entry for each axis of kernel_size={kernel}"
        )
    if cols[-2] % taps:
        raise GeometryError(
            f"input of shape {cols} has {cols[-2]} entries in each column, which is no multiple of the "
            f"{taps} taps of kernel_size={kernel}"
        )
    # A sum of bools is their "or" in PyTorch.
    shape, is_or = (*cols[:-2], cols[-2] // taps, *spatial), tensor.dtype is torch.bool
    return FoldOptions(window, tensor.dtype, shape, saturate=is_or)


def _window(
    shape: Shape, kernel: Shape, axes: int, dilation: Any, padding: Any, stride: Any
) -> WindowOptions:
    """Refuses what PyTorch does and `im2col` would not. The input has ``axes`` axes, or a batch axis more."""
    if not 1 <= (rank := len(kernel)) <= 3:
        raise GeometryError(f"kernel_size has {rank} entries; it may have 1 to 3")
    if not axes <= len(shape) <= axes + 1 or 0 in shape[-axes:]:
        raise GeometryError(
            f"input has shape {shape}; with a kernel of {rank} axes it needs {axes} axes that are not empty, "
            "and may have a batch axis in front"
        )
    if type(padding) is not int:
        padding = parsing.per_axis(padding, "padding", rank, least=0)
    return WindowOptions(kernel, stride, padding, dilation, "columns", False, True, "constant", False, False)


def _raise_if_ours(error: Exception, rank: int) -> None:
    """But for signals and volumes, PyTorch has the last word: its own error, or a result past our limits."""
    if rank in (1, 3):
        raise error if isinstance(error, DTypeError) else _ShapeError(str(error)) from None


def _pytorch_takes(tensor: Any, *sizes: Any) -> bool:
    """Whether PyTorch's own function has this rank and type."""
    return _rank(*map(_listed, sizes)) == 2 and (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
