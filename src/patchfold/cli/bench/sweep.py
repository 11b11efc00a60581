"""Large random problems, which show the shapes that no rule was tuned for."""

import bisect
import dataclasses
import itertools
import math
import random
from collections.abc import Iterator

from patchfold.cli.bench.workloads import Workload

PROBLEMS = 100
# Image and columns together: about that of the standard workloads, and several times any last-level cache.
_BYTES = 240 * 10**6
_TYPES = ("uint8", "int16", "float16", "bfloat16", "float32", "float32", "float32", "float64")
_LONGEST_KERNEL = {1: 64, 2: 64, 3: 16}
_HUGE_KERNEL, _HUGE_EVERY = 1000, 25


def problems(seed: int) -> list[Workload]:
    rng = random.Random(seed)
    return [next(_candidates(rng, number)) for number in range(PROBLEMS)]


def _candidates(rng: random.Random, number: int) -> Iterator[Workload]:
    """Those draws that can be brought to the right size."""
    while True:
        workload = _sized(rng, _draw(rng, huge=number % _HUGE_EVERY == _HUGE_EVERY - 1))
        if 0.8 * _BYTES < sum(workload.sizes("im2col")) < 1.5 * _BYTES:
            yield dataclasses.replace(workload, name=f"{number}", use=_description(workload))


def _log_uniform(rng: random.Random, most: int) -> int:
    return round(math.pow(most, rng.random()))


def _draw(rng: random.Random, huge: bool) -> Workload:
    """All but the spatial size."""
    rank, dtype = rng.choice([1, 2] if huge else [1, 2, 2, 3]), rng.choice(_TYPES)
    kernel = [_log_uniform(rng, _LONGEST_KERNEL[rank])] * rank
    if rng.random() < 0.25:
        kernel[0] = _log_uniform(rng, _LONGEST_KERNEL[rank])
    if huge:
        kernel[-1] = _HUGE_KERNEL
    spacing = rng.choice([0, 0, rng.random(), rng.random(), 1, 1 + rng.random() / 2])
    dilation = rng.choice([1] * 8 + [2, 3])
    padded, weighted = rng.random() < 0.6, rng.random() < 0.15
    return Workload(
        name="",
        use="",
        shape=(_log_uniform(rng, 32), _log_uniform(rng, 512)),
        layout=rng.choice(["columns", "columns", "rows", "patches"]),
        channels_last=rng.random() < 0.4,
        dtype=dtype,
        kernel=tuple(kernel),
        stride=tuple(max(1, math.ceil(spacing * taps)) for taps in kernel),
        padding=tuple(padded * dilation * (taps // 2) for taps in kernel),
        dilation=(dilation,) * rank,
        pad_mode="reflect" if padded and rng.random() < 0.25 else "constant",
        reduce="mean" if weighted or "int" in dtype else "sum",  # A sum of integers would not fit their type.
        weights="hann" if weighted else None,
        permuted=rng.random() < 0.15,
    )


def _sized(rng: random.Random, drawn: Workload) -> Workload:
    """With odd or prime sizes, of at least two windows' extent."""
    (batch, channels), aspects = drawn.shape, [rng.uniform(0.7, 1.4) for _ in drawn.kernel]
    least = [2 * taps * step for taps, step in zip(drawn.kernel, drawn.dilation, strict=True)]
    wants_primes = rng.random() < 0.5

    def scaled(scale: int) -> Workload:
        sizes = [max(low, int(scale * aspect)) | 1 for low, aspect in zip(least, aspects, strict=True)]
        sizes = [_next_prime(size) if wants_primes else size for size in sizes]
        shape = (batch, *sizes, channels) if drawn.channels_last else (batch, channels, *sizes)
        return dataclasses.replace(drawn, shape=shape)

    scales = range(math.ceil(2 * _BYTES ** (1 / len(least))))
    return scaled(bisect.bisect(scales, _BYTES, key=lambda scale: sum(scaled(scale).sizes("im2col"))))


def _next_prime(odd: int) -> int:
    return next(n for n in itertools.count(odd, 2) if all(n % d for d in range(3, math.isqrt(n) + 1, 2)))


def _description(w: Workload) -> str:
    def listed(numbers: tuple[int, ...]) -> str:
        return "×".join(map(str, numbers if len(set(numbers)) > 1 else numbers[:1]))

    words = [
        "×".join(map(str, w.shape)),
        w.dtype,
        f"k{listed(w.kernel)} s{listed(w.stride)} p{listed(w.padding)} d{listed(w.dilation)}",
        w.layout,
        "last" * w.channels_last,
        "permuted" * w.permuted,
        "reflect" * (w.pad_mode == "reflect"),
        "mean" * (w.reduce == "mean"),
        w.weights,
    ]
    return " ".join(filter(None, words))
