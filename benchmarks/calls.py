"""What a warm call costs in Python: tiny calls beside PyTorch's, and on a GPU, large ones by the clock.

    python benchmarks/calls.py [--device cuda] [--suite NAME] [--rounds 15]

Calls go back to back, and the clock stops when the device has finished. So a large call reaches the memory
limit only if the host launches it in less time than its kernel runs.
"""

import argparse
import functools
import statistics
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from blocks import seconds

import patchfold as pf
import patchfold.torch
from patchfold.cli.bench import tensors, workloads
from patchfold.cli.bench.measure import interleaved
from patchfold.cli.bench.rig import PROBE_BYTES

SHAPE = (1, 3, 32, 32)


def tiny_calls(device: str) -> dict[str, tuple[Callable[[], Any], Callable[[], Any]]]:
    """Ours, and PyTorch's on the same tensors."""
    x, bias, weights = (torch.rand(shape, device=device) for shape in (SHAPE, 3, (3, 3)))
    cols, out = F.unfold(x, 3), torch.empty_like(x)
    leaf, array = cols.clone().requires_grad_(), cols.cpu().numpy()

    def fold() -> Any:
        return F.fold(cols, (32, 32), 3)

    def tracked() -> Any:
        return F.fold(leaf, (32, 32), 3)

    torch.testing.assert_close(pf.col2im(cols, SHAPE, 3), fold())
    return {
        "im2col": (lambda: pf.im2col(x, 3), lambda: F.unfold(x, 3)),
        "torch.unfold": (lambda: patchfold.torch.unfold(x, 3), lambda: F.unfold(x, 3)),
        "torch.fold": (lambda: patchfold.torch.fold(cols, (32, 32), 3), fold),
        "col2im": (lambda: pf.col2im(cols, SHAPE, 3), fold),
        **({"  of a NumPy array": (lambda: pf.col2im(array, SHAPE, 3), fold)} if device == "cpu" else {}),
        "  out=": (lambda: pf.col2im(cols, SHAPE, 3, out=out), fold),
        "  bias": (lambda: pf.col2im(cols, SHAPE, 3, bias=bias), fold),
        "  weights": (lambda: pf.col2im(cols, SHAPE, 3, weights=weights), fold),
        '  weights="hann"': (lambda: pf.col2im(cols, SHAPE, 3, weights="hann"), fold),
        "  needing a gradient": (lambda: pf.col2im(leaf, SHAPE, 3), tracked),
        "  the same, with bias": (lambda: pf.col2im(leaf, SHAPE, 3, bias=bias), tracked),
        "  and its backward pass": (
            lambda: torch.autograd.grad(pf.col2im(leaf, SHAPE, 3), leaf, x),
            lambda: torch.autograd.grad(tracked(), leaf, x),
        ),
    }


def time_tiny_calls(device: str, rounds: int) -> None:
    pairs = tiny_calls(device)
    timers = [functools.partial(seconds, call, device, 200) for pair in pairs.values() for call in pair]
    times = interleaved(timers, rounds, len(timers))
    print(f"{'1×3×32×32, kernel 3':<26}{'patchfold':>11}{'PyTorch':>11}")
    for name, ours, theirs in zip(pairs, times[::2], times[1::2], strict=True):
        print(f"{name:<26}{1e6 * ours:>8.1f} µs{1e6 * theirs:>8.1f} µs{ours / theirs:>7.2f}×", flush=True)


def copier(size: int) -> Callable[[], Any]:
    source = torch.rand(size // 4, device="cuda")
    return functools.partial(torch.empty_like(source).copy_, source)


def time_large_calls(suite: str, rounds: int) -> None:
    copy, shares, of_copies = copier(PROBE_BYTES), {}, []
    for workload in workloads.suite(suite):
        for direction in workloads.DIRECTIONS:
            source = tensors.from_numpy(workload.data(direction)).cuda()
            expected = workload.run(direction, source)
            call = workload.call(direction, source, out=torch.ones_like(expected))
            if not all(torch.equal(call(), expected) for _ in range(2)):
                raise SystemExit(f"{direction} of {workload.name} differs with out=")
            moved = sum(workload.sizes(direction))
            timers = [
                functools.partial(seconds, each, "cuda", 100) for each in (call, copy, copier(moved // 2))
            ]
            ours, large, alike = interleaved(timers, rounds, 3)
            limit = large * moved / (2 * PROBE_BYTES)
            shares[workload.name, direction] = limit / ours
            of_copies.append(limit / alike)
            print(f"{workload.name:<26}{direction}{1e6 * ours:>8.1f} µs{limit / ours:>7.2f}", flush=True)
    worst = min(shares, key=shares.__getitem__)
    print(f"with out=, of the limit by the clock: {statistics.geometric_mean(shares.values()):.3f}")
    print(f"worst: {shares[worst]:.3f}, {' '.join(worst)}")
    print(f"plain copies that move as many bytes: {statistics.geometric_mean(of_copies):.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--suite", default="standard", help="of the large calls, as in `patchfold bench`")
    parser.add_argument("--rounds", type=int, default=15)
    flags = parser.parse_args()
    print(f"PyTorch {torch.__version__}, {pf.backend_status()[flags.device].detail}")
    time_tiny_calls(flags.device, flags.rounds)
    if flags.device == "cuda":
        time_large_calls(flags.suite, flags.rounds)


if __name__ == "__main__":
    main()
