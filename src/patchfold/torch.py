"""Drop-ins for `torch.nn.functional.unfold` and `fold`, and their modules.

They take PyTorch's arguments and give its shapes and errors. They also take integer tensors, and a
``kernel_size`` of one or three entries for signals and volumes. Importing this module registers the operators
``torch.ops.patchfold.*``, which a program saved by `torch.export` needs in order to load.
"""

import contextlib
import math
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_compiling, is_dynamo_compiling

from patchfold.core import parsing
from patchfold.core.errors import DTypeError, GeometryError
from patchfold.core.parsing import Ints
from patchfold.core.view import ArraySignature
from patchfold.core.window import Shape
from patchfold.frameworks import torch as framework
from patchfold.frameworks.torch import eager, reach, standard

__all__ = ["Fold", "Unfold", "fold", "install", "patch", "unfold"]


class _ShapeError(GeometryError, RuntimeError):
    """PyTorch raises a `RuntimeError` for shapes that do not fit."""


def unfold(input: Any, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1) -> Any:
    """`torch.nn.functional.unfold`: from ``([N,] C, *spatial)`` to ``([N,] C·K, L)``."""
    given = kernel_size, dilation, padding, stride
    if is_dynamo_compiling():
        return framework.in_graph(__name__, "unfold", input, *given)
    cols = eager.by_shortcut(_prepare_unfold, input, given)
    if cols is not None:
        return cols
    listed = tuple(map(_listed, given))
    rank = _rank(listed[0])
    try:
        kernel, spelled = _unfold_options(_shape_of(input), *listed)
        if not (reach.is_out_of_reach(input) and _pytorch_takes(input, kernel)):
            return framework.im2col(input, kernel, spelled, 0, None, None)
    except (GeometryError, DTypeError) as error:
        _raise_if_ours(error, rank)
    return standard.UNFOLD(input, *listed)


def fold(
    input: Any, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Any:
    """`torch.nn.functional.fold`: from ``([N,] C·K, L)`` to ``([N,] C, *output_size)``, of the same type."""
    if is_dynamo_compiling():
        return framework.in_graph(
            __name__, "fold", input, output_size, kernel_size, dilation, padding, stride
        )
    size = tuple(output_size) if isinstance(output_size, tuple) else output_size
    given = size, kernel_size, dilation, padding, stride
    image = eager.by_shortcut(_prepare_fold, input, given)
    if image is not None:
        return image
    listed = tuple(map(_listed, given))
    rank = _rank(listed[1], listed[0])
    try:
        shape, kernel, spelled = _fold_options(_shape_of(input), *listed)
        # A sum of bools is their "or" in PyTorch.
        how = "sum", None, None, input.dtype is torch.bool, input.dtype, None, False, "auto", None, None
        if not (reach.is_out_of_reach(input) and _pytorch_takes(input, kernel)):
            return framework.col2im(input, shape, kernel, spelled, *how)
    except (GeometryError, DTypeError) as error:
        _raise_if_ours(error, rank)
    return standard.FOLD(input, *listed)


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
    function = standard.UNFOLD if _is_left_to_pytorch(input, kernel_size) else unfold
    return function(input, kernel_size, dilation, padding, stride)


def _patched_fold(
    input: Any, output_size: Ints, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Any:
    function = standard.FOLD if _is_left_to_pytorch(input, kernel_size, output_size) else fold
    return function(input, output_size, kernel_size, dilation, padding, stride)


def _is_left_to_pytorch(input: Any, *sizes: Any) -> bool:
    """The compiler's later stages pass subclasses of tensors. Others may not know our operators."""
    is_traced = is_compiling() or type(input) not in eager.ORDINARY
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


def _prepare_unfold(image: ArraySignature, _: None, *given: Any) -> eager.Prepared | None:
    return eager.unfolding(image, None, *_unfold_options(image.shape, *map(_listed, given)), 0)


def _prepare_fold(cols: ArraySignature, _: None, *given: Any) -> eager.Prepared | None:
    geometry = _fold_options(cols.shape, *map(_listed, given))
    return eager.folding(cols, cols.dtype, *geometry, "sum", cols.dtype.kind == "b", "auto")


def _unfold_options(image: Shape, kernel_size: Any, *rest: Any) -> tuple[Any, tuple[Any, ...]]:
    """The kernel, and the options that follow it, as `im2col` takes them."""
    kernel = kernel_size if type(kernel_size) is tuple else (kernel_size, kernel_size)
    return kernel, _spelled(image, len(kernel), len(kernel) + 1, *rest)


def _fold_options(
    cols: Shape, output_size: Any, kernel_size: Any, *rest: Any
) -> tuple[Shape, Any, tuple[Any, ...]]:
    """The image's whole shape, and then as `_unfold_options`."""
    rank = _rank(kernel_size, output_size)
    spelled, kernel = _spelled(cols, rank, 2, *rest), parsing.per_axis(kernel_size, "kernel_size", rank)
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
    return (*cols[:-2], cols[-2] // taps, *spatial), kernel, spelled


def _spelled(shape: Shape, rank: int, axes: int, dilation: Any, padding: Any, stride: Any) -> tuple[Any, ...]:
    """Refuses what PyTorch does and `im2col` would not. The input has ``axes`` axes, or a batch axis more."""
    if not 1 <= rank <= 3:
        raise GeometryError(f"kernel_size has {rank} entries; it may have 1 to 3")
    if not axes <= len(shape) <= axes + 1 or 0 in shape[-axes:]:
        raise GeometryError(
            f"input has shape {shape}; with a kernel of {rank} axes it needs {axes} axes that are not empty, "
            "and may have a batch axis in front"
        )
    if type(padding) is not int:
        padding = parsing.per_axis(padding, "padding", rank, least=0)
    return stride, padding, dilation, "columns", False, True, "constant", False, False


def _raise_if_ours(error: Exception, rank: int) -> None:
    """But for signals and volumes, PyTorch has the last word: its own error, or a result past our limits."""
    if rank in (1, 3):
        raise error if isinstance(error, DTypeError) else _ShapeError(str(error)) from None


def _pytorch_takes(tensor: Any, *sizes: Any) -> bool:
    """Whether PyTorch's own function has this rank and type."""
    return _rank(*map(_listed, sizes)) == 2 and (tensor.dtype.is_floating_point or tensor.dtype.is_complex)
