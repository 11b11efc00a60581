"""Windows at listed positions, beside what users write without them.

    python benchmarks/chosen.py [--device cuda] [--only matching sampling scattering]

Times are by the clock, launches included. Each peer's result is first checked against patchfold's.
"""

import argparse
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from weighted import timer

import patchfold as pf
from patchfold.cli.bench.command import make_rig
from patchfold.cli.bench.measure import interleaved
from patchfold.cli.bench.rig import best_rates, limit_seconds

Calls = dict[str, Callable[[], Any]]

# Feature maps, the window's size and the number of matches. The first is LoFTR's; none of the rest was tuned.
MATCHING = [((4, 128, 240, 320), 5, 5000), ((2, 64, 211, 317), 7, 3000), ((8, 3, 480, 640), 16, 16000)]
# A volume, a patch's side and their number.
SAMPLING = [((1, 512, 512, 512), 64, 64), ((4, 155, 240, 240), 96, 6), ((3, 6001, 7003), 224, 128)]
# An image, a patch's side and their number. The second is the first with a tenth of the windows.
SCATTERING = [((1, 2048, 2048), 8, 500_000), ((1, 2048, 2048), 8, 50_000), ((3, 1081, 1923), 7, 200_000)]


def corners(sizes: tuple[int, ...], side: int, count: int, device: str) -> torch.Tensor:
    return torch.stack([torch.randint(size - side + 1, (count,)) for size in sizes], -1).to(device)


def matching(shape: tuple[int, ...], side: int, count: int, device: str) -> Calls:
    """Forward and backward. One list covers the batch, and windows hang over the border."""
    x, half = torch.randn(shape, device=device, requires_grad=True), side // 2
    matches = corners((shape[0], *shape[2:]), 1, count, device)
    (image, row, column), taps = matches.T, torch.arange(side, device=device)
    at = matches - torch.tensor([0, half, half], device=device)
    gradient = torch.randn(count, shape[1], side, side, device=device)
    padding = (half, side - 1 - half) * 2

    def unfold_then_index() -> torch.Tensor:
        cols = F.unfold(F.pad(x, padding), side)
        return cols[image, :, row * shape[3] + column].view_as(gradient)

    def advanced_indexing() -> torch.Tensor:
        rows, columns = (row[:, None] + taps)[:, :, None], (column[:, None] + taps)[:, None]
        return F.pad(x, padding)[image[:, None, None], :, rows, columns].permute(0, 3, 1, 2)

    def step(forward: Callable[[], torch.Tensor]) -> Any:
        patches = forward()
        return patches, *torch.autograd.grad(patches, x, gradient)

    forms = {
        "patchfold": lambda: pf.im2col(x, side, at=at, layout="patches"),
        "unfold, then index": unfold_then_index,
        "advanced indexing": advanced_indexing,
    }
    return {name: functools.partial(step, form) for name, form in forms.items()}


def sampling(shape: tuple[int, ...], side: int, count: int, device: str) -> Calls:
    x, at = torch.randn(shape, device=device), corners(shape[1:], side, count, device)
    kernel = (side,) * (len(shape) - 1)
    boxes = [(..., *(slice(first, first + side) for first in row)) for row in at.tolist()]
    out, stacked = (torch.zeros(count, shape[0], *kernel, device=device) for _ in range(2))
    return {
        "patchfold": lambda: [pf.im2col(x, kernel, at=at, layout="patches", out=out)],
        "stacked slices": lambda: [torch.stack([x[box] for box in boxes], out=stacked)],
    }


def scattering(shape: tuple[int, ...], side: int, count: int, device: str) -> Calls:
    """The peers' indices are made beforehand."""
    at, taps = corners(shape[1:], side, count, device), torch.arange(side, device=device)
    patches = torch.randn(count, shape[0], side, side, device=device)
    rows, columns = (at[:, :1] + taps)[:, None, :, None], (at[:, 1:] + taps)[:, None, None]
    planes = torch.arange(shape[0], device=device)[:, None, None]
    indices, flat = (planes, rows, columns), ((planes * shape[1] + rows) * shape[2] + columns).flatten()

    def add_at(index: Any, values: Any, sizes: tuple[int, ...]) -> Any:
        np.add.at(image := np.zeros(sizes, np.float32), index, values)
        return [torch.from_numpy(image).view(shape)]

    def zeros() -> torch.Tensor:
        return torch.zeros(shape, device=device)

    calls = {
        "patchfold": lambda: [pf.col2im(patches, shape, (side, side), at=at, layout="patches")],
        "index_put_": lambda: [zeros().index_put_(indices, patches, accumulate=True)],
        "index_add_, flat": lambda: [zeros().view(-1).index_add_(0, flat, patches.view(-1)).view(shape)],
    }
    if device == "cuda":
        return calls
    return calls | {
        "numpy.add.at": lambda: add_at(tuple(each.numpy() for each in indices), patches.numpy(), shape),
        "numpy.add.at, flat": lambda: add_at(flat.numpy(), patches.view(-1).numpy(), (math.prod(shape),)),
    }


def with_limit(calls: Calls, size: int, device: str, rounds: int) -> tuple[list[float], float]:
    """The calls' seconds, and those to read and to write so many bytes at the best rates of plain streams.

    A shared machine's rates change from one second to the next, so all are timed in the same rounds. On the
    CPU the rig times the calls as it does its streams, after one run that outlasts a peer's spinning threads.
    """
    rig = make_rig(device, rounds)
    timers = [
        functools.partial(rig.seconds, call) if device == "cpu" else timer(call, device)
        for call in calls.values()
    ]
    seconds = interleaved([*timers, *rig.probe_timers()], rounds, 99)
    return seconds[: len(calls)], limit_seconds(best_rates(rig.probes, seconds[len(calls) :]), size, size)


def compare(calls: Calls, device: str, rounds: int, is_a_copy: bool) -> str:
    ours = calls["patchfold"]()
    for call in list(calls.values())[1:]:
        torch.testing.assert_close(ours, call(), rtol=1e-4, atol=1e-4)
    if is_a_copy:
        (own, *others), limit = with_limit(calls, ours[0].nbytes, device, rounds)
        share = f"; {limit / own:.2f} of the limit"
    else:
        own, *others = interleaved([timer(call, device) for call in calls.values()], rounds, 2)
        share = ""
    ratios = (f"{each / own:.2f}× {name}" for name, each in zip(list(calls)[1:], others, strict=True))
    return f"{1e3 * own:.3f} ms; {', '.join(ratios)}{share}"


def main() -> None:
    tasks = {"matching": (matching, MATCHING), "sampling": (sampling, SAMPLING)}
    tasks["scattering"] = scattering, SCATTERING
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", nargs="+", choices=tasks, default=list(tasks))
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    torch.manual_seed(0)
    for name in flags.only:
        make, cases = tasks[name]
        for shape, side, count in cases:
            line = compare(
                make(shape, side, count, flags.device), flags.device, flags.rounds, make is sampling
            )
            print(f"{name}, {count} of {side} from {'×'.join(map(str, shape))}: {line}", flush=True)


if __name__ == "__main__":
    main()
