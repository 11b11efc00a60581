"""One case: check every result, then time patchfold, the limit and the peers in interleaved rounds."""

import functools
import importlib
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from patchfold.cli.bench import peers
from patchfold.cli.bench.rig import Rig, Unsuited, best_rates, limit_seconds
from patchfold.cli.bench.workloads import Workload
from patchfold.core.dtypes import Array, float_limits, is_integer
from patchfold.core.errors import BackendError

# A peer stops once up to three rounds have taken this long; its spread is small beside its ratio.
_ENOUGH_SECONDS = 0.3
# Peers add in other orders, and some in the storage type; a wrong index costs far more ulps than this.
_PEER_ULPS = 64
# Of a peer's result, about this many elements are compared.
_SAMPLE = 2**20


@dataclass
class Result:
    """Times are medians, in seconds."""

    workload: Workload
    direction: str
    rates: dict[str, float]
    limit: float
    into_out: float
    fresh: float
    peers: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    fresh_tensor: float | None = None  # if `fresh` is from a NumPy array, and a peer takes a tensor

    @property
    def of_limit(self) -> float:
        return self.limit / self.into_out

    def speedup(self, peer: str) -> float | None:
        """Over a peer, or over the "fastest" of them, on freshly allocated results."""
        names = [name for name in self.peers if peer in (name, "fastest")]
        return min((self.peers[name] / self._beside(name) for name in names), default=None)

    def _beside(self, peer: str) -> float:
        """Our time for the kind of array that the peer is given."""
        return self.fresh_tensor if self.fresh_tensor and peers.LIBRARIES[peer] == "torch" else self.fresh


def measure(rig: Rig, workload: Workload, direction: str, peer_names: list[str]) -> Result:
    data = workload.data(direction)
    expected = workload.run(direction, data, backend=rig.checker)
    fresh = workload.call(direction, rig.place(data), backend=rig.backend)
    out = rig.place(np.ones_like(expected))
    into_out = functools.partial(fresh, out=out)
    for call in (fresh, into_out):
        _check(rig.fetch(call()), expected, f"{direction} of {workload.name}", rig)
    timers: list[Callable[[], float]] = [
        *(functools.partial(rig.seconds, call) for call in (into_out, fresh)),
        *rig.probe_timers(),
    ]
    probed, rivals, skipped = len(timers), {}, {}
    if rig.torch_device == "cpu" and "torch" in map(peers.LIBRARIES.get, peer_names):
        timers.append(_tensor_timer(rig, workload, direction, data, expected))
    for name in peer_names:
        try:
            peer = peers.prepare(name, workload, direction, data, rig)
            rivals[name] = _checked(
                peer, expected, rounded=direction == "col2im" and workload.reduce != "sum"
            )
        except Exception as error:  # Whatever a peer cannot do, the report says so.
            skipped[name] = str(error).strip().partition("\n")[0] or type(error).__name__
    medians = interleaved([*timers, *rivals.values()], rig.rounds, patient=len(timers))
    rates = best_rates(rig.probes, medians[2:probed])
    limit = limit_seconds(rates, *workload.sizes(direction))
    peer_times = dict(zip(rivals, medians[len(timers) :], strict=True))
    fresh_tensor = medians[probed] if len(timers) > probed else None
    return Result(
        workload, direction, rates, limit, medians[0], medians[1], peer_times, skipped, fresh_tensor
    )


def _tensor_timer(
    rig: Rig, workload: Workload, direction: str, data: Array, expected: Array
) -> Callable[[], float]:
    tensors = importlib.import_module("patchfold.cli.bench.tensors")
    call = workload.call(direction, tensors.from_numpy(data), backend=rig.backend)
    _check(tensors.to_numpy(call()), expected, f"{direction} of {workload.name} as a tensor", rig)
    return functools.partial(rig.seconds, call)


def _check(result: Array, expected: Array, what: str, rig: Rig) -> None:
    if not np.array_equal(result.view(np.uint8), expected.view(np.uint8)):
        raise BackendError(f"{what} on {rig.backend} differs from {rig.checker}")


def interleaved(timers: list[Callable[[], float]], rounds: int, patient: int) -> list[float]:
    """The median of each timer. Those after the first ``patient`` stop early if they are slow."""
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for position, (timer, taken) in enumerate(zip(timers, samples, strict=True)):
            if position < patient or not _is_slow(taken):
                taken.append(timer())
    return [statistics.median(taken) for taken in samples]


def _is_slow(taken: list[float]) -> bool:
    return bool(taken) and min(taken) * min(len(taken), 3) >= _ENOUGH_SECONDS


def _checked(peer: peers.Peer, expected: Array, rounded: bool) -> Callable[[], float]:
    result: Any = peer.fetch(peer.call())
    every = expected.size // _SAMPLE | 1
    dtype = expected.dtype
    tolerance = 0 if is_integer(dtype) else min(0.1, _PEER_ULPS * float(float_limits(dtype).eps))
    theirs, ours = (np.abs(array.reshape(-1)[::every]).astype(np.float64) for array in (result, expected))
    units = int(rounded and is_integer(dtype))  # A peer divides in float32, and may round the other way.
    if result.shape != expected.shape or not np.allclose(theirs, ours, rtol=tolerance, atol=units):
        raise Unsuited("its result differs")
    return functools.partial(peer.seconds, peer.call)
