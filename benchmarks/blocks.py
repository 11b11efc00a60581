"""Three blocks that unfold and fold, beside PyTorch eager and `torch.compile`.

    python benchmarks/blocks.py [--device cuda] [--batch N] [--depth N] [--no-compile]

A step is the whole block's forward and backward pass in float32, timed by the clock, launches included. A GPU
also times it with its own events. With --depth, so many blocks share one backward pass, as in a model.
"""

import argparse
import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

import patchfold as pf
import patchfold.torch
from patchfold.cli.bench.measure import interleaved


class OutlookAttention(nn.Module):
    """VOLO's: each 3×3 window of values is mixed by a 9×9 matrix per head, predicted from its centre."""

    shapes = ((28, 28, 192),)

    def __init__(self) -> None:
        super().__init__()
        self.values, self.mixing, self.out = nn.Linear(192, 192), nn.Linear(192, 6 * 81), nn.Linear(192, 192)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        windows = F.unfold(self.values(x).permute(0, 3, 1, 2), 3, padding=1, stride=2)
        centres = F.avg_pool2d(x.permute(0, 3, 1, 2), 2).permute(0, 2, 3, 1)
        mixing = self.mixing(centres).reshape(-1, 196, 6, 9, 9).transpose(1, 2).softmax(-1)
        mixed = mixing @ windows.reshape(-1, 6, 32, 9, 196).permute(0, 1, 4, 3, 2)
        image = F.fold(mixed.permute(0, 1, 4, 3, 2).reshape(-1, 192 * 9, 196), 28, 3, padding=1, stride=2)
        return self.out(image.permute(0, 2, 3, 1))


class SoftSplitAndComposition(nn.Module):
    """FuseFormer's: overlapping 7×7 patches become tokens of 512 numbers, and are added back."""

    shapes = ((128, 60, 108),)

    def __init__(self) -> None:
        super().__init__()
        self.embed, self.expand = nn.Linear(128 * 49, 512), nn.Linear(512, 128 * 49)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        tokens = self.embed(F.unfold(x, 7, padding=3, stride=3).transpose(1, 2))
        return F.fold(self.expand(tokens).transpose(1, 2), (60, 108), 7, padding=3, stride=3)


class ConvexUpsampling(nn.Module):
    """RAFT's: each of 8×8 fine vectors is a convex combination of the 3×3 coarse ones around it."""

    shapes = ((2, 46, 62), (9 * 64, 46, 62))

    def forward(self, flow: torch.Tensor, logits: torch.Tensor) -> torch.Tensor:
        neighbours = F.unfold(8 * flow, 3, padding=1).reshape(-1, 2, 9, 1, 46, 62)
        fine = (neighbours * logits.reshape(-1, 1, 9, 64, 46, 62).softmax(2)).sum(2)
        return F.pixel_shuffle(fine.flatten(1, 2), 8)


def seconds(call: Callable[[], Any], device: str, repeats: int) -> float:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    call()
    wait()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    wait()
    return (time.perf_counter() - start) / repeats


def device_seconds(call: Callable[[], Any]) -> float:
    """Products queued first keep the GPU busy until the whole step is launched."""
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    matrix = torch.ones(4096, 4096, device="cuda")
    for products in (4, 16, 64):
        for _ in range(products):
            matrix @ matrix
        start.record()
        call()
        end.record()
        in_time = not start.query()
        end.synchronize()
        if in_time:
            return start.elapsed_time(end) / 1000
    raise RuntimeError("the step waits for the GPU, so its events would time the host too")


def compare(calls: list[Callable[[], Any]], timer: Callable[[Any], float], rounds: int) -> list[float]:
    """The first call runs under `patch()`, as a whole model would."""
    results, timers = [], []
    for position, call in enumerate(calls):
        wrap = patchfold.torch.patch() if position == 0 else lambda function: function
        results.append(wrap(call)())
        timers.append(wrap(functools.partial(timer, call)))
    for other in results[1:]:
        for ours, theirs in zip(results[0], other, strict=True):
            torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4 * float(theirs.abs().max()))
    return interleaved(timers, rounds, len(calls))


def step(module: Any, inputs: list[torch.Tensor], gradient: torch.Tensor, depth: int = 1) -> Any:
    results = [module(*inputs) for _ in range(depth)]
    return torch.autograd.grad(results, (*inputs, *module.parameters()), [gradient] * depth)


def time_blocks(device: str, batch: int, depths: list[int], rounds: int, compiled: bool) -> None:
    clock = functools.partial(seconds, device=device, repeats=10 if device == "cuda" else 1)
    timings = [("events", device_seconds, 1)] * (device == "cuda")
    timings += [(f"clock, depth {depth}", clock, depth) for depth in depths]
    print(f"{'block':<42}{'patchfold':>11}{'eager':>11}{'compiled':>11}")
    for block in (OutlookAttention, SoftSplitAndComposition, ConvexUpsampling):
        module = block().to(device)
        inputs = [torch.randn(batch, *shape, device=device, requires_grad=True) for shape in block.shapes]
        gradient = torch.randn_like(module(*inputs))
        ways = [module, module, *([torch.compile(module, fullgraph=True)] if compiled else [])]
        for name, timer, depth in timings:
            calls = [functools.partial(step, way, inputs, gradient, depth) for way in ways]
            times = "".join(f"{1e3 * each / depth:>8.2f} ms" for each in compare(calls, timer, rounds))
            print(f"{block.__name__:<26}{name:<16}{times}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--depth", type=int, nargs="+", default=[1])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--compile", action=argparse.BooleanOptionalAction, default=True)
    flags = parser.parse_args()
    print(f"batch {flags.batch}, PyTorch {torch.__version__}, {pf.backend_status()[flags.device].detail}")
    time_blocks(flags.device, flags.batch, flags.depth, flags.rounds, flags.compile)


if __name__ == "__main__":
    main()
