"""Blocks of weighted windows, beside the same blocks in plain PyTorch and under `torch.compile`.

    python benchmarks/weighted.py [--device cuda] [--blocks tuned unseen] [--only NAME ...] [--jobs N]

A step is the forward and the backward pass, timed by the clock with launches included. The CPU takes a
sixteenth of each batch, at least 1. Every form's result and gradients are first checked against patchfold's.
"Extra weights" is a step's peak memory beyond its inputs, result and gradients, over the weights' size.
"""

import argparse
import concurrent.futures
import functools
import json
import math
import multiprocessing
import os
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
from blocks import seconds
from peak_memory import peak_bytes
from weighted_forms import Block

import patchfold as pf
from patchfold.cli.bench.measure import interleaved

# Beyond this, compiling the loop over slices takes minutes.
MOST_COMPILED_TAPS = 81
# A GPU's timer repeats a call for about this long, so that launches overlap with kernels as in a model.
GPU_SECONDS = 0.03
# Of the error's norm. The other forms add in the arrays' own type.
TOLERANCES = {"float32": 1e-5, "float16": 1e-2, "bfloat16": 5e-2}

_compiled: dict[tuple[str, str], Callable[..., torch.Tensor]] = {}


def read_blocks(name: str, device: str, only: list[str]) -> list[Block]:
    blocks = [
        Block(**each) for each in json.loads(Path(__file__).with_name(f"weighted_{name}.json").read_text())
    ]
    if device == "cpu":
        blocks = [each._replace(shape=[max(1, each.shape[0] // 16), *each.shape[1:]]) for each in blocks]
    return [each for each in blocks if not only or each.name in only]


def peer_names(block: Block, device: str) -> list[str]:
    compiled = ["compiled columns", *["compiled slices"] * (block.taps <= MOST_COMPILED_TAPS)]
    return ["columns", *["slices"] * (device == "cpu"), *compiled]


def form(block: Block, name: str) -> Callable[..., torch.Tensor]:
    function = getattr(block, name.removeprefix("compiled "))
    if not name.startswith("compiled"):
        return function
    return _compiled.setdefault((block.name, name), torch.compile(function, fullgraph=True, dynamic=False))


def tensors(block: Block, device: str) -> tuple[list[torch.Tensor], torch.Tensor]:
    """The inputs, and the result's gradient."""
    *inputs, gradient = (
        torch.randn(each, device=device, dtype=getattr(torch, block.dtype)) for each in block.shapes()
    )
    return [each.requires_grad_() for each in inputs], gradient


def step(function: Callable[..., torch.Tensor], inputs: list[torch.Tensor], gradient: torch.Tensor) -> Any:
    result = function(*inputs)
    return result, *torch.autograd.grad(result, inputs, gradient)


def warm(block: Block, device: str, peers: list[str]) -> None:
    for name in ["patchfold", *(each for each in peers if each.startswith("compiled"))]:
        step(form(block, name), *tensors(block, device))
        torch.cuda.empty_cache()


def timer(call: Callable[[], Any], device: str) -> Callable[[], float]:
    repeats = math.ceil(GPU_SECONDS / seconds(call, device, 1)) if device == "cuda" else 1
    return functools.partial(seconds, call, device, repeats)


@functools.cache
def gpu_rates() -> tuple[float, float]:
    """Per second: the bytes that a copy reads and writes, and the peak of float32 multiply-adds."""
    source, gpu = torch.rand(2**27, device="cuda"), torch.cuda.get_device_properties()
    copy = timer(functools.partial(torch.empty_like(source).copy_, source), "cuda")
    return 2 * source.nbytes / min(
        copy() for _ in range(5)
    ), 128 * gpu.multi_processor_count * gpu.clock_rate * 1e3


def check(block: Block, name: str, ours: Any, theirs: Any) -> None:
    """The eager forms show that patchfold is right. A form that the compiler gets wrong still competes."""
    pairs = ((own.detach().float(), other.detach().float()) for own, other in zip(ours, theirs, strict=True))
    error = float(torch.stack([(own - other).norm() / own.norm() for own, other in pairs]).max())
    if not error < TOLERANCES[block.dtype]:
        message = f"{block.name}: {name} differs from patchfold by {error:.2g}"
        if not name.startswith("compiled"):
            raise AssertionError(message)
        print(message)


def measure(block: Block, device: str, rounds: int, peers: list[str]) -> dict[str, float]:
    inputs, gradient = tensors(block, device)
    names = ["patchfold", *peers]
    steps = {name: functools.partial(step, form(block, name), inputs, gradient) for name in names}
    ours = steps["patchfold"]()
    for name in names[1:]:
        check(block, name, ours, steps[name]())
    calls = {"forward": functools.partial(block.patchfold, *(each.detach() for each in inputs))} | steps
    times = dict(
        zip(calls, interleaved([timer(call, device) for call in calls.values()], rounds, 2), strict=True)
    )
    weights = (inputs[1] if block.op == "adaptive_conv" else gradient).nbytes
    row = {"forward µs": 1e6 * times.pop("forward"), "step µs": 1e6 * (own := times.pop("patchfold"))}
    if peers:
        row |= {"× columns": times.pop("columns") / own, "× best other": min(times.values()) / own}
    if device == "cuda":
        copied, multiplied = gpu_rates()
        floor = max(sum(each.nbytes for each in ours) / copied, block.multiply_adds() / multiplied)
        row["forward, of floor"] = 1e6 * floor / row["forward µs"]
    return row | {
        "extra weights": (peak_bytes(steps["patchfold"], device) - sum(each.nbytes for each in ours))
        / weights
    }


def measure_all(blocks: list[Block], flags: argparse.Namespace) -> Iterator[dict[str, float]]:
    """Each block has a process of its own. Several compile at once, and are then timed one by one."""
    for first in range(0, len(blocks), flags.jobs):
        some = blocks[first : first + flags.jobs]
        jobs = [(new_process(), block, peer_names(block, flags.device) * flags.peers) for block in some]
        concurrent.futures.wait(
            [pool.submit(warm, block, flags.device, peers) for pool, block, peers in jobs]
        )
        for pool, block, peers in jobs:
            try:
                with pool:
                    yield pool.submit(measure, block, flags.device, flags.rounds, peers).result()
            except BrokenProcessPool:  # PyTorch's compiler can emit code that corrupts the heap.
                print(f"{block.name}: crashed; trying again without the compiled columns")
                peers = [name for name in peers if name != "compiled columns"]
                with new_process() as again:
                    yield again.submit(measure, block, flags.device, flags.rounds, peers).result()


def new_process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def report(blocks: list[Block], results: Iterator[dict[str, float]]) -> None:
    rows = []
    for block, row in zip(blocks, results, strict=False):
        if not rows:
            print(f"{'block':<22}" + "".join(f"{title:>19}" for title in row))
        print(f"{block.name:<22}" + "".join(f"{value:>19.2f}" for value in row.values()), flush=True)
        rows.append(row)
    means = (statistics.geometric_mean(each[title] for each in rows) for title in list(rows[0])[:-1])
    print(f"{'geometric mean':<22}" + "".join(f"{value:>19.2f}" for value in means), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--blocks", nargs="+", choices=("tuned", "unseen"), default=["tuned", "unseen"])
    parser.add_argument("--only", nargs="+", default=[])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--peers", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--jobs", type=int, default=1, help="blocks that compile at once")
    flags = parser.parse_args()
    groups = [blocks for name in flags.blocks if (blocks := read_blocks(name, flags.device, flags.only))]
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")
    print(f"PyTorch {torch.__version__}, {pf.backend_status()[flags.device].detail}")
    results = measure_all([block for blocks in groups for block in blocks], flags)
    for blocks in groups:
        report(blocks, results)


if __name__ == "__main__":
    main()
