"""Timing on a CUDA device with its own events. PyTorch holds the arrays."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from patchfold.cli.bench import tensors
from patchfold.cli.bench.rig import PROBE_BYTES, Probe, Rig
from patchfold.core.dtypes import Array

# Calls between the two events. Back to back, each pays for writing back what the last left in the L2 cache.
_CALLS = 4
# Copies queued first, which keep the GPU busy while Python launches those calls, even on a loaded host.
_HEAD_START = 12


class CudaRig(Rig):
    checker = "cpu"
    torch_device = "cuda"

    def __init__(self, backend: str, rounds: int) -> None:
        super().__init__(backend, rounds)
        source = torch.rand(PROBE_BYTES // 4, device="cuda")
        self._copy = functools.partial(torch.empty_like(source).copy_, source)

    def place(self, array: Array) -> Any:
        return tensors.from_numpy(array).cuda()

    def fetch(self, array: Any) -> Array:
        return tensors.to_numpy(array)

    def seconds(self, call: Callable[[], Any]) -> float:
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        for _ in range(_HEAD_START):
            self._copy()
        call()
        start.record()
        for _ in range(_CALLS):
            call()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000 / _CALLS

    @property
    def probes(self) -> list[Probe]:
        return [Probe("copy", 2 * PROBE_BYTES, self._copy)]
