"""The checked arguments of a convolution, in either direction, and the library that multiplies them."""

import functools
import math
from typing import Any

from patchfold import devices
from patchfold.composite.convolution import shapes
from patchfold.composite.convolution.program import Program
from patchfold.core import dtypes, parsing
from patchfold.core.errors import BackendError, DTypeError, GeometryError, format_bytes
from patchfold.core.protocols import Argument
from patchfold.core.view import HOST, contiguous_strides, host_array
from patchfold.runtime.arguments import argument

# Columns of this size are still in the last-level cache when the GEMM reads them, and wide enough for it.
_HOST_WORKSPACE = 4 * 2**20
# A GPU needs large products to fill it, and has no cache to stay in.
_DEVICE_WORKSPACE = 256 * 2**20


def default_workspace(on_cpu: bool) -> int:
    return _HOST_WORKSPACE if on_cpu else _DEVICE_WORKSPACE


def check_beside(table: Argument, name: str, first: Argument, first_name: str) -> None:
    """An argument must have the type and the device of the first."""
    signature, wanted = table.view.signature, first.view.signature
    shapes.check_alike(name, (signature.device, signature.dtype), first_name, (wanted.device, wanted.dtype))


def check_bias(table: Argument, filters: int, first: Argument, first_name: str) -> None:
    check_beside(table, "bias", first, first_name)
    shapes.check_bias(table.view.shape, filters)


class Layer:
    """``x`` has one batch axis here, and every array is of the library that has the GEMM."""

    def __init__(self, program: Program, arguments: list[Argument], options: shapes.LayerOptions) -> None:
        self.program, (self.given, kernels, *rest) = program, arguments
        signature = self.given.view.signature
        dtypes.check_arithmetic(signature.dtype, "x")
        self.dtype, self.device = dtypes.native(signature.dtype), signature.device
        self.backend = devices.choose(options.backend, signature.device)
        self.groups = parsing.parse_int(options.groups, "groups", options.groups, 1)
        self.channels_last = parsing.parse_flag(options.channels_last, "channels_last")
        check_beside(kernels, "weight", self.given, "x")
        self.batch, self.channels, self.spatial, self.filters, self.kernel = shapes.of_layer(
            signature.shape, kernels.view.shape, self.groups, self.channels_last, options.transposed
        )
        offsets = rest[0] if rest else None
        if offsets is not None:
            check_bias(offsets, self.filters, self.given, "x")
        # Arrays of different libraries, or of one with no GEMM to write in place, meet in NumPy.
        self.is_native = self.given.adapter.namespace is not None and all(
            each.adapter is self.given.adapter for each in arguments
        )
        if not self.is_native and signature.device != HOST:
            raise BackendError(
                f"the GEMM is the array library's own, so on {signature.device} x, weight and bias must all "
                "be "
                "PyTorch tensors or all CuPy arrays; convert them, or pass host arrays and name a backend"
            )
        self.x = self._usable(self.given).reshape(math.prod(self.batch), *signature.shape[len(self.batch) :])
        self.weight, self.bias = self._usable(kernels), None if offsets is None else self._usable(offsets)
        self.like = argument(self.x, "x")
        self.xp = self.like.adapter.namespace
        if dtypes.is_integer(self.dtype):
            self._check_product()

    def _check_product(self) -> None:
        """Libraries differ in which integers they multiply."""
        one = self.weight[(slice(1),) * self.weight.ndim].reshape(1, 1)
        try:
            self.xp.matmul(one, one)
        except (RuntimeError, TypeError) as error:
            raise DTypeError(
                f"x has type {self.dtype}, which {self.xp.__name__} cannot multiply on {self.device}; "
                "convert x and weight to a float type"
            ) from error

    def _usable(self, table: Argument) -> Any:
        return table.view.owner if self.is_native else host_array(table.view)

    @property
    def by_rows(self) -> bool:
        """Channels-last suits "rows", except that it interleaves the groups within each row."""
        return self.channels_last and self.groups == 1

    def channels_first(self, image: Any) -> Any:
        return self.xp.moveaxis(image, -1, 1) if self.channels_last else image

    def is_contiguous(self) -> bool:
        signature = self.like.view.signature
        dense = contiguous_strides(signature.shape, signature.dtype.itemsize)
        return all(count == 1 or a == b for count, a, b in zip(*signature[:2], dense, strict=True))

    def budget(self, workspace: Any, least: int) -> int:
        """How many entries of the columns may be alive at once; one piece needs at least ``least``."""
        itemsize = self.dtype.itemsize
        if workspace is None:
            return max(least, default_workspace(devices.BACKENDS[self.backend].home == "host") // itemsize)
        size = parsing.parse_int(workspace, "workspace", workspace, 1, 2**63)
        if size < least * itemsize:
            raise GeometryError(
                f"workspace={size} is too small: the least piece takes {least * itemsize} bytes "
                f"({format_bytes(least * itemsize)}); pass that much, or None"
            )
        return size // itemsize

    def empty(self, *shape: int) -> Any:
        return self.program.allocate(self.like, shape, self.dtype).owner

    def new_result(self, spatial: tuple[int, ...]) -> Any:
        """The result with one batch axis; `result` gives it to the caller."""
        own = (*spatial, self.filters) if self.channels_last else (self.filters, *spatial)
        self._result = self.program.allocate(self.given, (*self.batch, *own), self.dtype)
        array = self._result.owner if self.is_native else host_array(self._result)
        return array.reshape(math.prod(self.batch), *own)

    def result(self) -> Any:
        return self.given.adapter.result(self._result, self.given.array)

    def multiply(self, left: Any, right: Any, out: Any) -> None:
        """A stack of matrix products; a stack of one is passed as a plain GEMM, which is the faster."""
        if math.prod(out.shape[:-2]) == 1:
            left, right, out = (array[(0,) * (array.ndim - 2)] for array in (left, right, out))
        elif left.ndim < out.ndim:  # PyTorch would otherwise transpose and copy the right side.
            left = self.xp.broadcast_to(left, (*out.shape[:-2], *left.shape[-2:]))
        self.program.apply(functools.partial(_multiply, self.xp), left, right, out)


def _multiply(xp: Any, left: Any, right: Any, out: Any) -> None:
    xp.matmul(left, right, out=out)


def part(indices: range) -> slice:
    return slice(indices.start, indices.stop)
