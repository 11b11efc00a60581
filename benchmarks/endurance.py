"""Whether memory stays flat over a million calls, and then over 10,000 geometries.

    python benchmarks/endurance.py [--device cuda]

The geometries need several hundred kernels, so memory grows until the caches are full and then stops.
"""

import argparse
import gc
import itertools
import mmap
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

import patchfold as pf

REPORTS = 10
# A window's height, width, stride and dilation; each compiles at least one kernel for each direction.
WINDOWS = list(itertools.product(range(1, 7), range(2, 9), (1, 2, 3), (1, 2)))
SIZES = list(itertools.product(range(20, 140), repeat=2))


class Host:
    def ones(self, shape: tuple[int, ...]) -> Any:
        return np.ones(shape, np.float32)

    def memory(self) -> str:
        resident = mmap.PAGESIZE * int(Path("/proc/self/statm").read_text().split()[1])
        return f"{resident / 1e6:9.1f} MB resident"


class Cuda(Host):
    def __init__(self) -> None:
        import torch

        self.torch = torch

    def ones(self, shape: tuple[int, ...]) -> Any:
        return self.torch.ones(shape, device="cuda")

    def memory(self) -> str:
        self.torch.cuda.synchronize()
        self.torch.cuda.empty_cache()
        return f"{super().memory()}{self.torch.cuda.mem_get_info()[0] / 1e6:10.1f} MB free on the device"


def calls(device: Host) -> Iterator[None]:
    """Plain calls, one into ``out``, and one whose tables a GPU must copy."""
    x, bias = device.ones((1, 3, 20, 20)), np.ones(3, np.float32)
    cols = pf.im2col(x, 3, padding=1)
    kinds: list[Callable[[], Any]] = [
        lambda: pf.im2col(x, 3, padding=1),
        lambda: pf.col2im(cols, x.shape, 3, padding=1),
        lambda: pf.im2col(x, 3, padding=1, out=cols),
        lambda: pf.col2im(cols, x.shape, 3, padding=1, reduce="mean", weights="hann", bias=bias),
    ]
    for call in itertools.cycle(kinds):
        call()
        yield


def geometries(device: Host) -> Iterator[None]:
    """A hundred sizes for each window. The windows are shuffled, so that later kernels are no larger."""
    rng = random.Random(0)
    for *kernel, stride, dilation in itertools.cycle(rng.sample(WINDOWS, len(WINDOWS))):
        options = {"stride": stride, "dilation": dilation, "padding": 1}
        for size in rng.sample(SIZES, 100):
            x = device.ones((1, 3, *size))
            pf.col2im(pf.im2col(x, kernel, **options), x.shape, kernel, **options)
            yield


def watch(work: Callable[[Host], Iterator[None]], count: int, device: Host, cache: Path) -> None:
    start = time.perf_counter()
    for done, _ in enumerate(itertools.islice(work(device), count), 1):
        if done % max(1, count // REPORTS) == 0:
            gc.collect()
            progress = f"{done:>9,} {work.__name__:<10}{time.perf_counter() - start:5.0f} s"
            print(f"{progress}{len(list(cache.iterdir())):6} kernels{device.memory()}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--calls", type=int, default=1_000_000)
    parser.add_argument("--geometries", type=int, default=10_000)
    flags = parser.parse_args()
    device = Cuda() if flags.device == "cuda" else Host()
    with tempfile.TemporaryDirectory() as folder:
        os.environ["PATCHFOLD_CACHE_DIR"] = folder
        watch(calls, flags.calls, device, Path(folder))
        watch(geometries, flags.geometries, device, Path(folder))


if __name__ == "__main__":
    main()
