"""From a checked call to its launch: one kernel, or for a box too large for tiles, one for each axis."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from patchfold import devices
from patchfold.core import dtypes, forking
from patchfold.core.errors import BackendError
from patchfold.core.geometry import place
from patchfold.core.protocols import InOrder, Launch
from patchfold.core.view import ArraySignature, ArrayType, contiguous_strides
from patchfold.devices.gpu.launch import bind
from patchfold.operators.reductions import gpu, tiles
from patchfold.operators.reductions.options import ReduceOptions
from patchfold.operators.reductions.problem import Problem, lower
from patchfold.operators.reductions.reference import Reference

# If less of a tile than this is not halo, a trip through memory for each axis costs less.
_LEAST_EFFICIENCY = 0.25
# The workspace follows the image and the result among a call's arrays.
_WORKSPACE, _ALIGNMENT = 2, 256


class _Array(NamedTuple):
    position: int
    signature: ArraySignature
    offset: int = 0


class _Kernel:
    """The plan for one pass from one array to another."""

    def __init__(
        self, options: ReduceOptions, locates: bool, backend: str, source: _Array, result: _Array
    ) -> None:
        self.arrays, signatures, self.runtime = (source, result), [source.signature, result.signature], None
        if backend == "cpu":
            self.cpu = forking.load("patchfold.operators.reductions.cpu")
            machine = self.cpu.machine()
        else:
            self.runtime = devices.load(backend).runtime_for(source.signature.device)
            bound = [
                bind(each.position, each.signature, access, each.offset)
                for each, access in zip(self.arrays, ("read", "write"), strict=True)
            ]
            signatures, self.bindings = [each for each, _ in bound], [each for _, each in bound]
            machine = gpu.machine(self.runtime.abilities.shared_bytes)
        self.problem: Problem = lower(options, locates, *signatures)
        self.layout = tiles.plan(self.problem, machine)

    def launch(self) -> Any:
        if self.runtime is None:
            return self.cpu.launch(
                self.problem, self.layout, [(each.position, each.offset) for each in self.arrays]
            )
        return self.runtime.launch(gpu.job(self.problem, self.layout), self.bindings)

    def is_better_by_axis(self) -> bool:
        """A later pass could not tell how many NaN an earlier sum has skipped, or that it has made one."""
        reduction, inner = self.problem.reduction, self.problem.inner
        if not reduction.is_separable or (reduction.name in ("sum", "mean") and reduction.skips_nan):
            return False
        is_wasteful = self.layout is None or self.layout.efficiency(inner) < _LEAST_EFFICIENCY
        return is_wasteful and sum(each.kernel > 1 for each in inner) > 1


def prepare(
    options: ReduceOptions, locates: bool, backend: str, x: ArraySignature, out: ArraySignature
) -> Any:
    if backend == "gles":
        raise BackendError("backend='gles' has no kernels for window reductions; use 'opencl' or 'cpu'")
    if 0 in out.shape:
        return InOrder([])
    if backend == "reference":
        return Reference(options, locates, x, out)
    whole = _Kernel(options, locates, backend, _Array(0, x), _Array(1, out))
    return _by_axis(options, backend, x, out) if whole.is_better_by_axis() else whole.launch()


def _by_axis(options: ReduceOptions, backend: str, x: ArraySignature, out: ArraySignature) -> Launch:
    """Passes write to the two halves of a workspace in turn, and the last one to the result."""
    passes, shapes = list(_passes(options, x)), [x.shape]
    for each in passes[:-1]:
        shapes.append(each.result_shape(shapes[-1]))
    dtype = passes[0].dtype
    half = -(-max(map(math.prod, shapes[1:])) * dtype.itemsize // _ALIGNMENT) * _ALIGNMENT
    between = [
        _Array(
            _WORKSPACE,
            ArraySignature(shape, contiguous_strides(shape, dtype.itemsize), dtype, x.device),
            at % 2 * half,
        )
        for at, shape in enumerate(shapes[1:])
    ]
    arrays = [_Array(0, x), *between, _Array(1, out)]
    launches = [
        _Kernel(each, False, backend, *arrays[at : at + 2]).launch() for at, each in enumerate(passes)
    ]
    return InOrder(launches, ArrayType((half * min(2, len(between)),), np.dtype(np.uint8)))


def _passes(options: ReduceOptions, x: ArraySignature) -> Iterator[ReduceOptions]:
    window, axes = options.window, place(options.plain_window, x.shape)
    is_narrow = options.reduce in ("sum", "mean") and options.dtype.itemsize < 4
    dtype = np.dtype(np.float32) if is_narrow else options.dtype
    source = dtypes.native(x.dtype)
    padding: Any = np.frombuffer(dtypes.encode_element(options.pad_value, source, "pad_value"), source)
    active = [dim for dim, axis in enumerate(axes) if axis[1:] != (1, 1, axis.dilation, 0, 0)]
    for dim in active:
        own = [
            axis if at == dim else axis._replace(kernel=1, stride=1, before=0, after=0)
            for at, axis in enumerate(axes)
        ]
        yield options._replace(
            window=window._replace(
                kernel=tuple(each.kernel for each in own),
                stride=tuple(each.stride for each in own),
                padding=tuple((each.before, each.after) for each in own),
            ),
            pad_value=padding.item(),
            dtype=options.dtype if dim == active[-1] else dtype,
        )
        if options.reduce == "sum":  # The next pass pads with this one's sum of padding.
            with np.errstate(over="ignore"):
                padding = padding.astype(dtype) * np.array(axes[dim].kernel).astype(dtype)
