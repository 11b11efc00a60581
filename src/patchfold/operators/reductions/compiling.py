"""From a checked call to its launch: one kernel, or for a box too large for tiles, passes along its axes."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, Protocol, cast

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


class _Plan(Protocol):
    """For one pass from one array to another."""

    problem: Problem

    def is_wasteful(self) -> bool:
        """Whether a trip through memory between the axes of a box would cost less."""

    def launch(self) -> Launch: ...


class _GpuPlan:
    def __init__(self, options: ReduceOptions, locates: bool, backend: str, arrays: Sequence[_Array]) -> None:
        self.runtime = devices.load(backend).runtime_for(arrays[0].signature.device)
        bound = [
            bind(each.position, each.signature, access, each.offset)
            for each, access in zip(arrays, ("read", "write"), strict=True)
        ]
        self.problem = lower(options, locates, *(each for each, _ in bound))
        self.bindings = [each for _, each in bound]
        self.layout = tiles.plan(self.problem, gpu.machine(self.runtime.abilities.shared_bytes))

    def is_wasteful(self) -> bool:
        return self.layout is None or self.layout.efficiency(self.problem.inner) < _LEAST_EFFICIENCY

    def launch(self) -> Any:
        return self.runtime.launch(gpu.job(self.problem, self.layout), self.bindings)


def _plan(options: ReduceOptions, locates: bool, backend: str, arrays: Sequence[_Array]) -> _Plan:
    if backend != "cpu":
        return _GpuPlan(options, locates, backend, arrays)
    signatures, places = (
        [each.signature for each in arrays],
        [(each.position, each.offset) for each in arrays],
    )
    cpu = forking.load("patchfold.operators.reductions.cpu.backend")
    return cast("_Plan", cpu.Plan(options, locates, signatures, places))


def _is_better_by_axis(plan: _Plan) -> bool:
    """A later pass could not tell how many NaN an earlier sum has skipped, or that it has made one."""
    reduction, _, inner = plan.problem
    if not reduction.is_separable or (reduction.name in ("sum", "mean") and reduction.skips_nan):
        return False
    return plan.is_wasteful() and sum(each.kernel > 1 for each in inner) > 1


def prepare(
    options: ReduceOptions, locates: bool, backend: str, x: ArraySignature, out: ArraySignature
) -> Any:
    if backend == "gles":
        raise BackendError("backend='gles' has no kernels for window reductions; use 'opencl' or 'cpu'")
    if 0 in out.shape:
        return InOrder([])
    if backend == "reference":
        return Reference(options, locates, x, out)
    whole = _plan(options, locates, backend, (_Array(0, x), _Array(1, out)))
    if not _is_better_by_axis(whole):
        return whole.launch()
    axes = place(options.plain_window, x.shape)
    active = [dim for dim, axis in enumerate(axes) if axis[1:] != (1, 1, axis.dilation, 0, 0)]
    # The CPU streams through the first axis of a pass, so the later axes may well fit one pass together.
    for alone in range(1 if backend == "cpu" else len(active) - 1, len(active)):
        groups = [*([dim] for dim in active[:alone]), active[alone:]]
        plans, workspace = _in_passes(list(_passes(options, x, groups)), backend, x, out)
        if not _is_better_by_axis(plans[-1]):
            break
    return InOrder([each.launch() for each in plans], workspace)


def _in_passes(
    passes: Sequence[ReduceOptions], backend: str, x: ArraySignature, out: ArraySignature
) -> tuple[list[_Plan], ArrayType]:
    """They write to the two halves of a workspace in turn, and the last one to the result."""
    shapes = [x.shape]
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
    plans = [_plan(each, False, backend, arrays[at : at + 2]) for at, each in enumerate(passes)]
    return plans, ArrayType((half * min(2, len(between)),), np.dtype(np.uint8))


def _passes(
    options: ReduceOptions, x: ArraySignature, groups: Sequence[list[int]]
) -> Iterator[ReduceOptions]:
    """One for each group of axes. Only the last may have several."""
    window, axes = options.window, place(options.plain_window, x.shape)
    is_narrow = options.reduce in ("sum", "mean") and options.dtype.itemsize < 4
    dtype = np.dtype(np.float32) if is_narrow else options.dtype
    source = dtypes.native(x.dtype)
    padding: Any = np.frombuffer(dtypes.encode_element(options.pad_value, source, "pad_value"), source)
    for group in groups:
        own = [
            axis if at in group else axis._replace(kernel=1, stride=1, before=0, after=0)
            for at, axis in enumerate(axes)
        ]
        yield options._replace(
            window=window._replace(
                kernel=tuple(each.kernel for each in own),
                stride=tuple(each.stride for each in own),
                padding=tuple((each.before, each.after) for each in own),
            ),
            pad_value=padding.item(),
            dtype=options.dtype if group is groups[-1] else dtype,
        )
        if options.reduce == "sum":  # The next pass pads with this one's sum of padding.
            with np.errstate(over="ignore"):
                padding = padding.astype(dtype) * np.array(axes[group[0]].kernel).astype(dtype)
