"""A stage of a call as one kernel on a GPU. Arrays on the host are staged on the device."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

from patchfold import devices
from patchfold.codegen import runtime_args
from patchfold.codegen.gpu.builder import Buffer
from patchfold.codegen.gpu.job import NARROW, GpuJob
from patchfold.codegen.values import I32, I64
from patchfold.core import dtypes
from patchfold.core.protocols import Launch
from patchfold.core.view import byte_span
from patchfold.devices.gpu.launch import Binding, Runtime, bind
from patchfold.operators.weighted.gpu import planning
from patchfold.operators.weighted.gpu.memory import OnGpu
from patchfold.operators.weighted.kernels import schedules
from patchfold.operators.weighted.problem import Argument, Problem, Signatures, Total

_TOTALS_BLOCK = 128
_REGISTERS = 2**16  # of a multiprocessor
# With its sizes compiled in, a kernel computes no addresses between its loads. That is worth a compilation
# from so many multiply-adds on, for the first few sizes of each kernel; so many kernels are remembered.
_FIXED_FROM, _SIZES_FIXED, _KERNELS_KEPT = 2**26, 8, 256


def prepare(lower: Callable[[Signatures], Problem], arrays: dict[str, Argument], backend: str) -> Launch:
    written = lower({role: each.signature for role, each in arrays.items()}).written
    stage = _Stage(arrays, written, backend)
    problem = lower(stage.signatures)
    machine = stage.machine(_largest_index(problem))
    choices = planning.choose(
        problem, stage.runtime.abilities.shared_bytes if machine.index_bits == 32 else 0
    )
    kernel, registers = schedules.schedule(problem, choices, machine), choices.registers
    grid: Any = kernel.grid
    blocks = -(-grid.sites // grid.block_sites) * grid.blocks_per_site
    if problem.weight_count * max(problem.channels, 1) >= _FIXED_FROM and _may_fix(stage.runtime, kernel):
        kernel = runtime_args.fixed(kernel)
    else:
        registers += registers // 3  # for addresses
    return stage.launch(kernel, machine, blocks, grid.block_sites * grid.block_parts, registers)


def prepare_total(lower: Callable[[Signatures], Total], arrays: dict[str, Argument], backend: str) -> Launch:
    stage = _Stage(arrays, ("total",), backend)
    results = math.prod(arrays["total"].signature.shape)
    kernel = schedules.totals(lower(stage.signatures), machine := stage.machine(results), _TOTALS_BLOCK)
    return stage.launch(kernel, machine, -(-results // _TOTALS_BLOCK), _TOTALS_BLOCK)


def _largest_index(problem: Problem) -> int:
    """Of a position or a thread. Tiles and blocks that are not full take at most as many again."""
    reaches = (
        each.size + 2 * each.kernel * each.dilation + each.windows * each.stride for each in problem.spans
    )
    return 2 * max(*reaches, problem.weight_count, problem.weight_count // problem.taps * problem.channels)


def _may_fix(runtime: Runtime, kernel: Any) -> bool:
    template, numbers = runtime_args.split(kernel)
    sizes = _fixed_sizes((runtime, template))
    if len(sizes) < _SIZES_FIXED:
        sizes.add(tuple(numbers))
    return tuple(numbers) in sizes


@functools.lru_cache(_KERNELS_KEPT)
def _fixed_sizes(kernel: Hashable) -> set[tuple[int, ...]]:
    return set()


class _Stage:
    def __init__(self, arrays: dict[str, Argument], written: tuple[str, ...], backend: str) -> None:
        self.runtime: Runtime = devices.load(backend).runtime_for(
            next(iter(arrays.values())).signature.device
        )
        self.signatures: Signatures = {}
        self.bindings, self.buffers = list[Binding](), list[Buffer]()
        for role, (position, signature, offset) in arrays.items():
            self.signatures[role], binding = bind(
                position, signature, "write" if role in written else "read", offset
            )
            self.bindings.append(binding)
            self.buffers.append(Buffer(role, dtypes.part_type(signature.dtype).itemsize, role in written))

    def machine(self, count: int) -> schedules.Machine:
        """Its indices hold that count, and every offset."""
        for shape, strides, dtype, *_ in self.signatures.values():
            low, end = byte_span(shape, strides, dtype.itemsize)
            count = max(count, (end - low) // dtypes.part_type(dtype).itemsize)
        return schedules.Machine(True, 32 if count < NARROW else 64)

    def launch(
        self, kernel: Any, machine: schedules.Machine, blocks: int, block: int, registers: int = 0
    ) -> Launch:
        least_blocks = max(1, _REGISTERS // (registers * block)) if registers else 0
        job = GpuJob(
            OnGpu(kernel, tuple(self.buffers)),
            blocks * block,
            I32 if machine.index_bits == 32 else I64,
            block,
            least_blocks,
        )
        return self.runtime.launch(job, self.bindings)
