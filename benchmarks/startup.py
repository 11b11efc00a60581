"""What a new process pays: the import, a first call, and many images of different sizes.

    python benchmarks/startup.py [--device cuda]

Each figure is the median over fresh processes, with Python's bytecode cached. A round runs each case once.
"""

import argparse
import functools
import os
import subprocess
import sys
import tempfile

from patchfold.cli.bench.measure import interleaved

TIMED = "{setup}\nimport time; start = time.perf_counter()\n{work}\nprint(time.perf_counter() - start)"
IMAGES = """
import random, torch, torch.nn.functional as F
random.seed(0)
window = dict(stride=2, padding=2)
sizes = [({least} + i, {least} + random.randint(0, 236)) for i in range(200)]
images = [torch.randn(1, 3, *size, device="{device}") for size in sizes]
"""
OURS = """
import patchfold as pf
for x in images: last = pf.col2im(pf.im2col(x, 5, **window), x.shape, 5, **window)
last.cpu()
"""
EAGER = """
for x in images: last = F.fold(F.unfold(x, 5, **window), x.shape[2:], 5, **window)
last.cpu()
"""


def seconds(folder: str, setup: str, work: str, cold: bool) -> float:
    """``cold``: the process gets an empty kernel cache."""
    cache = tempfile.mkdtemp(dir=folder) if cold else f"{folder}/warm"
    settings = {"PATCHFOLD_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    command = [sys.executable, "-c", TIMED.format(setup=setup, work=work)]
    return float(subprocess.check_output(command, env=os.environ | settings))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    call = f"patchfold.im2col(numpy.ones((1, 3, 64, 64), 'f'), 3, backend='{flags.device}')"
    tensor = f"import torch, patchfold; x = torch.ones(1, 3, 64, 64, device='{flags.device}')"
    on_tensor = "patchfold.im2col(x, 3).cpu()"
    small, large = (IMAGES.format(device=flags.device, least=least) for least in (64, 256))
    cases = [
        ("import, after NumPy's", "import numpy", "import patchfold", False),
        ("first call, cold cache", "import numpy, patchfold", call, True),
        ("first call, warm cache", "import numpy, patchfold", call, False),
        ("first call on a tensor, cold", tensor, on_tensor, True),
        ("first call on a tensor, warm", tensor, on_tensor, False),
        ("200 sizes from 64, cold", small, OURS, True),
        ("the same, warm", small, OURS, False),
        ("the same in PyTorch eager", small, EAGER, False),
        ("200 sizes from 256, cold", large, OURS, True),
        ("the same in PyTorch eager", large, EAGER, False),
    ]
    with tempfile.TemporaryDirectory() as folder:
        timers = [functools.partial(seconds, folder, *case) for _, *case in cases]
        interleaved(timers, 1, len(timers))  # It fills the caches.
        medians = interleaved(timers, flags.rounds, len(timers))
    for (name, *_), median in zip(cases, medians, strict=True):
        print(f"{name:<34}{1e3 * median:>7.0f} ms")


if __name__ == "__main__":
    main()
