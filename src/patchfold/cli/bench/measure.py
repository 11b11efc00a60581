"""One case: check every result, then time patchfold, the limit and the peers in interleaved rounds."""

import functools
import importlib
import math
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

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
# A busy host moves a median by a tenth or two, so a smaller lead is timed again for five times as long.
_CLOSE_LEAD, _CLOSE_ROUNDS = 1.25, 5

_Timer: TypeAlias = Callable[[], float]


@dataclass
class Result:
    """Times are medians, in seconds."""

    workload: Workload
    direction: str
    rates: dict[str, float]
    limit: float
    into_out: float
    fresh: float = math.nan
    peers: dict[str, float] = field(default_factory=dict)
    skipped: dict[str, str] = field(default_factory=dict)
    fresh_tensor: float | None = None  # if `fresh` is from a NumPy array, and a peer takes a tensor
    retimed: bool = False  # the times of fresh results are from a second, longer run

    def record(self, times: Iterable[tuple[str, float]]) -> None:
        """Of fresh results, each named by its peer or by its field."""
        for name, seconds in times:
            if name in peers.LIBRARIES:
                self.peers[name] = seconds
            else:
                setattr(self, name, seconds)

    @property
    def of_limit(self) -> float:
        return self.limit / self.into_out

    def speedup(self, peer: str) -> float | None:
        """Over a peer, or over the "fastest" of them, on freshly allocated results."""
        names = [name for name in self.peers if peer in (name, "fastest")]
        return min(map(self.lead_over, names), default=None)

    def lead_over(self, peer: str) -> float:
        """Its time, over ours for the kind of array that it is given."""
        ours = self.fresh_tensor if self.fresh_tensor and peers.LIBRARIES[peer] == "torch" else self.fresh
        return self.peers[peer] / ours


def measure(rig: Rig, workload: Workload, direction: str, peer_names: list[str]) -> Result:
    data = workload.data(direction)
    expected = workload.run(direction, data, backend=rig.checker)
    fresh = workload.call(direction, rig.place(data), backend=rig.backend)
    out = rig.place(np.ones_like(expected))
    into_out = functools.partial(fresh, out=out)
    for call in (fresh, into_out):
        _check(rig.fetch(call()), expected, f"{direction} of {workload.name}", rig)
    own: dict[str, _Timer] = {"fresh": functools.partial(rig.seconds, fresh)}
    if rig.torch_device == "cpu" and "torch" in map(peers.LIBRARIES.get, peer_names):
        own["fresh_tensor"] = _tensor_timer(rig, workload, direction, data, expected)
    rivals, skipped = _rivals(rig, workload, direction, data, expected, peer_names)
    timers: list[_Timer] = [functools.partial(rig.seconds, into_out), *rig.probe_timers()]
    medians = interleaved([*timers, *own.values(), *rivals.values()], rig.rounds, len(timers) + len(own))
    rates = best_rates(rig.probes, medians[1 : len(timers)])
    limit = limit_seconds(rates, *workload.sizes(direction))
    result = Result(workload, direction, rates, limit, into_out=medians[0], skipped=skipped)
    result.record(zip([*own, *rivals], medians[len(timers) :], strict=True))
    if close := {name: timer for name, timer in rivals.items() if result.lead_over(name) < _CLOSE_LEAD}:
        again, result.retimed = own | close, True
        longer = interleaved([*again.values()], _CLOSE_ROUNDS * rig.rounds, len(again))
        result.record(zip(again, longer, strict=True))
    return result


def _rivals(
    rig: Rig, workload: Workload, direction: str, data: Array, expected: Array, names: list[str]
) -> tuple[dict[str, _Timer], dict[str, str]]:
    """A timer for each peer that gives the right result, and why each of the others is skipped."""
    timers, skipped, rounded = {}, {}, direction == "col2im" and workload.reduce != "sum"
    for name in names:
        try:
            timers[name] = _checked(peers.prepare(name, workload, direction, data, rig), expected, rounded)
        except Exception as error:  # Whatever a peer cannot do, the report says so.
            skipped[name] = str(error).strip().partition("\n")[0] or type(error).__name__
    return timers, skipped


def _tensor_timer(rig: Rig, workload: Workload, direction: str, data: Array, expected: Array) -> _Timer:
    tensors = importlib.import_module("patchfold.cli.bench.tensors")
    call = workload.call(direction, tensors.from_numpy(data), backend=rig.backend)
    _check(tensors.to_numpy(call()), expected, f"{direction} of {workload.name} as a tensor", rig)
    return functools.partial(rig.seconds, call)


def _check(result: Array, expected: Array, what: str, rig: Rig) -> None:
    if not np.array_equal(result.view(np.uint8), expected.view(np.uint8)):
        raise BackendError(f"{what} on {rig.backend} differs from {rig.checker}")


def interleaved(timers: list[_Timer], rounds: int, patient: int) -> list[float]:
    """The median of each timer. Those after the first ``patient`` stop early if they are slow."""
    samples: list[list[float]] = [[] for _ in timers]
    for _ in range(rounds):
        for position, (timer, taken) in enumerate(zip(timers, samples, strict=True)):
            if position < patient or not _is_slow(taken):
                taken.append(timer())
    return [statistics.median(taken) for taken in samples]


def _is_slow(taken: list[float]) -> bool:
    return bool(taken) and min(taken) * min(len(taken), 3) >= _ENOUGH_SECONDS


def _checked(peer: peers.Peer, expected: Array, rounded: bool) -> _Timer:
    result: Any = peer.fetch(peer.call())
    every = expected.size // _SAMPLE | 1
    dtype = expected.dtype
    tolerance = 0 if is_integer(dtype) else min(0.1, _PEER_ULPS * float(float_limits(dtype).eps))
    theirs, ours = (np.abs(array.reshape(-1)[::every]).astype(np.float64) for array in (result, expected))
    units = int(rounded and is_integer(dtype))  # A peer divides in float32, and may round the other way.
    if result.shape != expected.shape or not np.allclose(theirs, ours, rtol=tolerance, atol=units):
        raise Unsuited("its result differs")
    return functools.partial(peer.seconds, peer.call)
