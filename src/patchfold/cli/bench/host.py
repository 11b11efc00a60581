"""Timing on the CPU, and the rates at which its memory streams."""

import functools
import time
from collections.abc import Callable
from typing import Any

import numpy as np

from patchfold.cli.bench.rig import PROBE_BYTES, Probe, Rig
from patchfold.cli.bench.stream import BLOCK_BYTES, Stream
from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.cpu.target import LINE
from patchfold.core.dtypes import Array
from patchfold.core.view import host_view
from patchfold.devices.cpu.launch import CpuLaunch
from patchfold.runtime.calls import run_on_views

_BYTES = PROBE_BYTES // BLOCK_BYTES * BLOCK_BYTES
# Whatever ran before leaves its own data in the caches, and OpenMP's threads spin for up to this long.
_SETTLING_SECONDS = 0.02
# Processors differ in which of these is fastest, so all are timed and the best of each kind counts.
_STREAMS = (
    *(Stream(writes=False, streams=count) for count in (1, 4, 8)),
    Stream(writes=False, streams=4, prefetch=1024),
    *(Stream(writes=True, streaming=streaming) for streaming in (True, False)),
)


class HostRig(Rig):
    checker = "reference"
    torch_device = "cpu"

    def seconds(self, call: Callable[[], Any]) -> float:
        settled = time.perf_counter() + _SETTLING_SECONDS
        call()
        while time.perf_counter() < settled:
            call()
        start = time.perf_counter()
        result = call()
        elapsed = time.perf_counter() - start
        del result
        return elapsed

    @functools.cached_property
    def probes(self) -> list[Probe]:
        views = [host_view(_aligned_bytes()) for _ in range(2)]
        launches = [
            CpuLaunch(
                CpuJob(stream, _BYTES // BLOCK_BYTES, LINE), target.current(), 2 * _BYTES, [(0, 0), (1, 0)]
            )
            for stream in _STREAMS
        ]
        return [
            Probe(
                "write" if stream.writes else "read", _BYTES, functools.partial(run_on_views, launch, *views)
            )
            for stream, launch in zip(_STREAMS, launches, strict=True)
        ]


def _aligned_bytes() -> Array:
    memory = np.random.default_rng(0).integers(0, 256, _BYTES + LINE, np.uint8)
    return memory[-memory.ctypes.data % LINE :][:_BYTES]
