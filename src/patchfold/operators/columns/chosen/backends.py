"""Problems on listed windows as launches: on the CPU, and on a GPU, where arrays from the host are staged."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from patchfold import devices
from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.gpu.builder import Buffer
from patchfold.codegen.gpu.job import NARROW, GpuJob
from patchfold.codegen.values import I32, I64
from patchfold.core.errors import BackendError
from patchfold.core.protocols import InOrder, Launch
from patchfold.core.view import ArraySignature, ArrayType, byte_span
from patchfold.devices.cpu.launch import CpuLaunch
from patchfold.devices.gpu.launch import Binding, bind
from patchfold.operators.columns.chosen import (
    cpu_access,
    cpu_fold,
    cpu_unfold,
    gpu_access,
    gpu_fold,
    gpu_unfold,
)
from patchfold.operators.columns.chosen.gpu_access import BLOCK, INDEX
from patchfold.operators.columns.chosen.problem import Problem, Signatures, Strides

Lower = Callable[[Signatures], Sequence[Problem]]
# Of each operand among the call's arrays. The workspace, which holds the index of windows, follows them.
Positions = Mapping[str, int]

_WORD = np.dtype(np.uint32)
# Listing a window takes a core about as long as moving so many bytes.
_LISTING_BYTES = 128


def on_cpu(lower: Lower, signatures: Signatures, positions: Positions) -> Launch:
    problems, chosen = lower(signatures), target.current()
    arrays = [(positions.get(name, 0), 0) for name in Strides._fields]
    first = problems[0]
    moved = first.entries * first.types.cols.itemsize
    if first.arithmetic is None:
        return CpuLaunch(cpu_unfold.plan(first, signatures["cols"]), chosen, 2 * moved, [*arrays, (0, 0)])
    arrays.append((max(positions.values()) + 1, 0))
    launches, words = list[Launch](), 0
    for problem in problems:
        job, slabs = cpu_fold.plan(problem)
        if items := slabs.items(problem):
            listing = CpuJob(cpu_access.ListWindows(_placement(problem).for_kernel(False), slabs), items)
            launches.append(CpuLaunch(listing, chosen, items * 32 * _LISTING_BYTES, arrays))
        launches.append(
            CpuLaunch(job, chosen, 2 * moved + problem.elements * problem.types.image.itemsize, arrays)
        )
        words = max(words, slabs.size(problem))
    return InOrder(launches, ArrayType((max(words, 1),), _WORD))


def _placement(problem: Problem) -> Problem:
    """Only what says where the windows lie, so that other types and reductions share the kernel."""
    types = Strides(*(None,) * len(Strides._fields))._replace(at=problem.types.at)
    return problem._replace(
        types=types, channels=problem.channels._replace(size=1), arithmetic=None, ones=None
    )


def on_gpu(lower: Lower, signatures: Signatures, positions: Positions, backend: str, constant: Any) -> Launch:
    """``constant`` names the weights, if they never change."""
    if backend == "gles":
        raise BackendError("backend='gles' takes no at or window_weights; use 'opencl' or 'cpu'")
    device, first = signatures["image"].device, lower(signatures)[0]
    runtime, result = devices.load(backend).runtime_for(device), "image" if first.arithmetic else "cols"
    # Each part of a complex result is a launch, which must not lose the other's on the way to the host.
    updates = first.arithmetic and (first.arithmetic.accumulate or signatures["image"].dtype.kind == "c")
    staged, bindings = dict[str, ArraySignature](), dict[str, Binding]()
    for name, signature in signatures.items():
        access: Any = (
            ("update" if updates else "write")
            if name == result
            else "read"
            if name in ("image", "cols")
            else "table"
        )
        staged[name], binding = bind(positions[name], signature, access)
        bindings[name] = binding._replace(constant=constant if name == "weights" else None)
    problems = lower(staged)
    index = I32 if _largest_index(first, staged) < NARROW else I64

    def launch(schedule: Any, threads: int) -> Launch:
        used = [bindings[each.name.removesuffix("_array")] for each in schedule.buffers]
        return runtime.launch(GpuJob(schedule, threads, index, BLOCK), used)  # type: ignore[no-any-return]

    if first.arithmetic is None:
        schedule = gpu_unfold.plan(
            problems[0], _buffers(problems[0], result), staged["cols"].misalignment, index.bits
        )
        return launch(schedule, schedule.threads)
    if not runtime.abilities.shared_bytes:
        raise BackendError(
            f"{runtime.name} has too little shared memory for at or window_weights; use backend='cpu'"
        )
    plans = [gpu_fold.plan(each, (*_buffers(each, result), Buffer(INDEX, 4))) for each in problems]
    slabs, placement = plans[0][0].slabs, _placement(problems[0])
    workspace = ArrayType((max(slabs.size(placement), 1),), _WORD)
    own = max(positions.values()) + 1, ArraySignature(workspace.shape, (4,), _WORD, device)
    launches = []
    if items := slabs.items(placement):
        bindings[INDEX] = bind(*own, "write")[1]
        buffers = (*_buffers(placement, ""), Buffer(INDEX, 4, written=True))
        launches.append(launch(gpu_access.ListWindows(placement.for_kernel(True), slabs, buffers), items))
    bindings[INDEX] = bind(*own, "read")[1]
    return InOrder(launches + [launch(schedule, blocks * BLOCK) for schedule, blocks in plans], workspace)


def _buffers(problem: Problem, result: str) -> tuple[Buffer, ...]:
    named = problem.types._asdict().items()
    return tuple(
        Buffer(f"{name}_array", dtype.itemsize, name == result) for name, dtype in named if dtype is not None
    )


def _largest_index(problem: Problem, signatures: Signatures) -> int:
    """Of an offset, a position or a thread. Blocks that are not full may take several times as many."""
    spans = (byte_span(each.shape, each.strides, each.dtype.itemsize) for each in signatures.values())
    offsets = [
        2 * (end - low) // each.dtype.itemsize
        for (low, end), each in zip(spans, signatures.values(), strict=True)
    ]
    positions = [2 * (span.size + span.extent) for span in problem.spans] + [
        each.before for each in problem.grid
    ]
    lists = math.prod(problem.batch[dim].size for dim in problem.lists)
    return int(
        max(
            *offsets,
            *positions,
            2 * problem.entries,
            4 * problem.elements,
            128 * lists * problem.windows.size,
        )
    )
