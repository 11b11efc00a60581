"""Timing kernels alone on a GPU that is given host arrays. The transfers are not counted."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

import patchfold as pf
from patchfold.cli.bench.rig import PROBE_BYTES, Probe, Rig
from patchfold.core.dtypes import Array
from patchfold.devices.gpu.launch import Stopwatch

# A graphics driver's clocks wander, and a slow copy would flatter every case, so the best of several counts.
_COPIES = 8


class StagedRig(Rig):
    checker = "cpu"
    torch_device = None

    def __init__(self, backend: str, rounds: int) -> None:
        # The transfers take a thousand times as long as the kernel, so all rounds share one.
        super().__init__(backend, 1)
        self._repeats = rounds

    def probe_timers(self) -> list[Callable[[], float]]:
        return [lambda: self._copy_seconds]

    @functools.cached_property
    def _copy_seconds(self) -> float:
        return min(self.seconds(self.probes[0].call) for _ in range(_COPIES))

    def seconds(self, call: Callable[[], Any]) -> float:
        with Stopwatch(self._repeats) as watch:
            call()
        return watch.seconds

    @functools.cached_property
    def probes(self) -> list[Probe]:
        """A kernel of one tap is a plain copy, 16 bytes to a thread."""
        source: Array = np.random.default_rng(0).random(PROBE_BYTES // 4, np.float32)
        copy = functools.partial(pf.im2col, source, 1, out=np.ones_like(source)[None], backend=self.backend)
        return [Probe("copy", 2 * PROBE_BYTES, copy)]
