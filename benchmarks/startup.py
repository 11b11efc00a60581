"""What a new process pays: the import, a first call, and many images of different sizes.

    python benchmarks/startup.py [--device cuda]

Each figure is the median over fresh processes, with Python's bytecode cached.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile

TIMED = "{setup}\nimport time; start = time.perf_counter()\n{work}\nprint(time.perf_counter() - start)"
IMAGES = """
import random, torch, torch.nn.functional as F
random.seed(0)
images = [torch.randn(1, 3, 64 + i, random.randint(64, 300), device="{device}") for i in range(200)]
"""
OURS = """
import patchfold as pf
for x in images: last = pf.col2im(pf.im2col(x, 3, padding=1), x.shape, 3, padding=1)
last.cpu()
"""
EAGER = """
for x in images: last = F.fold(F.unfold(x, 3, padding=1), x.shape[2:], 3, padding=1)
last.cpu()
"""


def seconds(setup: str, work: str, cold: bool, rounds: int) -> float:
    """``cold``: each process gets an empty kernel cache. The first is not counted."""
    times = []
    with tempfile.TemporaryDirectory() as folder:
        for number in range(rounds + 1):
            settings = {"PATCHFOLD_CACHE_DIR": f"{folder}/{number * cold}", "PYTHONDONTWRITEBYTECODE": ""}
            command = [sys.executable, "-c", TIMED.format(setup=setup, work=work)]
            times.append(float(subprocess.check_output(command, env=os.environ | settings)))
    return statistics.median(times[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    call = f"patchfold.im2col(numpy.ones((1, 3, 64, 64), 'f'), 3, backend='{flags.device}')"
    tensor = f"import torch, patchfold; x = torch.ones(1, 3, 64, 64, device='{flags.device}')"
    on_tensor = "patchfold.im2col(x, 3).cpu()"
    images = IMAGES.format(device=flags.device)
    for name, *case in [
        ("import, after NumPy's", "import numpy", "import patchfold", False),
        ("first call, cold cache", "import numpy, patchfold", call, True),
        ("first call, warm cache", "import numpy, patchfold", call, False),
        ("first call on a tensor, cold", tensor, on_tensor, True),
        ("first call on a tensor, warm", tensor, on_tensor, False),
        ("200 sizes, cold, with the import", images, OURS, True),
        ("200 sizes, PyTorch eager", images, EAGER, False),
    ]:
        print(f"{name:<34}{1e3 * seconds(*case, flags.rounds):>7.0f} ms", flush=True)


if __name__ == "__main__":
    main()
