"""Window reductions, beside SciPy, OpenCV, CuPy and `F.unfold`.

    python benchmarks/reductions.py [--device cuda] [--only GROUP ...] [--rounds N]

The CPU's groups are scipy, opencv, boxes, gradient, per-tap and first-call. CUDA's are cupy, limit, boxes
and gradient. A group whose peer is not installed is skipped.

Times are by the clock, launches and the result's allocation included. Each peer's result is first checked
against patchfold's. A peer that takes over half a second on the CPU is timed by that one call.
"""

import argparse
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import startup
import torch
import torch.nn.functional as F
from chosen import with_limit
from peak_memory import peak_bytes
from weighted import timer

import patchfold as pf
from patchfold.cli.bench.measure import interleaved

Call = Callable[[], Any]
Shape = tuple[int, ...]

# By device and number of axes. None has over 2**24 elements, so float32 can give each a value of its own.
SHAPES = {"cpu": {2: (1001, 1003), 3: (99, 101, 103)}, "cuda": {2: (4093, 4099), 3: (251, 255, 257)}}
SMALL_MEDIANS = [(3, 3), (5, 5), (7, 7), (3, 3, 3)]
LARGE_MEDIANS = [(15, 15), (7, 7, 7)]
BOX_SIDES = (3, 15, 51, 151)
# The largest box is wider than the CPU's small volume, so the large one is timed there too.
BOX_SHAPES = {
    "cpu": [(1_000_003,), *SHAPES["cpu"].values(), SHAPES["cuda"][3]],
    "cuda": [(16_000_003,), *SHAPES["cuda"].values()],
}
# The sides, with the types that OpenCV has for each.
MEDIAN_BLURS = {**dict.fromkeys((3, 5), ("uint8", "uint16", "int16", "float32")), 7: ("uint8",)}
DILATIONS = dict.fromkeys((3, 11, 31), ("uint8", "uint16", "int16", "float32", "float64"))
# A kernel, and an image so small that the first call's time is that of compiling.
FIRST_CALLS = [((31, 31), (65, 67)), ((9, 9, 9), (17, 19, 21))]
SLOW_SECONDS = 0.5


def spelled(shape: Shape) -> str:
    return "×".join(map(str, shape))


def noise(shape: Shape, dtype: str = "float32") -> np.ndarray:
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.standard_normal(shape, dtype)
    return rng.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, shape, dtype, endpoint=True)


def image(rank: int, device: str) -> torch.Tensor:
    return torch.randn(SHAPES[device][rank], device=device)


def check_equal(ours: Any, theirs: Any) -> None:
    torch.testing.assert_close(torch.from_dlpack(ours), torch.from_dlpack(theirs), rtol=0, atol=0)


def race(ours: Call, theirs: Call, peer: str, device: str, rounds: int, check: Any = check_equal) -> str:
    start = time.perf_counter()
    expected = theirs()
    other = time.perf_counter() - start
    check(ours(), expected)
    del expected
    once = device == "cpu" and other > SLOW_SECONDS
    if once:
        (own,) = interleaved([timer(ours, device)], rounds, 1)
    else:
        own, other = interleaved([timer(ours, device), timer(theirs, device)], rounds, 1)
    return f"{1e3 * own:.3f} ms; {other / own:.2f}× {peer} ({1e3 * other:.3f} ms{', timed once' * once})"


def against_scipy(device: str, rounds: int) -> Iterator[str]:
    from scipy import ndimage

    filters = {"median": ndimage.median_filter, "max": ndimage.maximum_filter}
    medians = [("median", kernel) for kernel in SMALL_MEDIANS + LARGE_MEDIANS]
    for reduce, kernel in [*medians, ("max", (11, 11))]:
        x = noise(SHAPES[device][len(kernel)])
        ours = functools.partial(pf.reduce_windows, x, kernel, reduce)
        line = race(ours, functools.partial(filters[reduce], x, kernel), "SciPy", device, rounds)
        yield f"{reduce} {spelled(kernel)} of float32 {spelled(x.shape)}: {line}"


def against_opencv(device: str, rounds: int) -> Iterator[str]:
    """`medianBlur` repeats the edge. `dilate` ignores what is beyond it, which for a box is the same."""
    import cv2

    def dilate(x: np.ndarray, side: int) -> np.ndarray:
        return cv2.dilate(x, np.ones((side, side), np.uint8))

    grey = SHAPES[device][2]
    for reduce, peer, types in (("median", cv2.medianBlur, MEDIAN_BLURS), ("max", dilate, DILATIONS)):
        for side, dtypes in types.items():
            for x in [*(noise(grey, dtype) for dtype in dtypes), noise((*grey, 3), "uint8")]:
                options = {"pad_mode": "edge", "channels_last": x.ndim == 3}
                ours = functools.partial(pf.reduce_windows, x, (side, side), reduce, **options)
                line = race(ours, functools.partial(peer, x, side), "OpenCV", device, rounds)
                yield f"{reduce} {side}×{side} of {x.dtype} {spelled(x.shape)}: {line}"


def against_cupy(device: str, rounds: int) -> Iterator[str]:
    """Both libraries work on the default stream, and read the same memory."""
    import cupy
    from cupyx.scipy import ndimage

    for kernel in SMALL_MEDIANS:
        x = image(len(kernel), device)
        ours = functools.partial(pf.reduce_windows, x, kernel, "median")
        theirs = functools.partial(ndimage.median_filter, cupy.asarray(x), size=kernel)
        line = race(ours, theirs, "CuPy", device, rounds)
        yield f"median {spelled(kernel)} of float32 {spelled(x.shape)}: {line}"


def against_the_limit(device: str, rounds: int) -> Iterator[str]:
    """For a box's maximum, mirrored padding comes to the same as `max_pool2d`'s."""
    x = image(2, device)
    ours = functools.partial(pf.reduce_windows, x, (15, 15), "max")
    check_equal(ours(), F.max_pool2d(x[None], 15, stride=1, padding=7)[0])
    (own,), limit = with_limit({"patchfold": ours}, x.nbytes, device, rounds)
    yield f"max 15×15 of float32 {spelled(x.shape)}: {1e3 * own:.3f} ms; {limit / own:.2f} of the limit"


def boxes(device: str, rounds: int) -> Iterator[str]:
    for shape, dtype, reduce in itertools.product(BOX_SHAPES[device], ("float32", "uint8"), ("max", "mean")):
        x = torch.from_numpy(noise(shape, dtype)).cuda() if device == "cuda" else noise(shape, dtype)
        kernels = [(side,) * len(shape) for side in BOX_SIDES]
        calls = [functools.partial(pf.reduce_windows, x, kernel, reduce) for kernel in kernels]
        times = interleaved([timer(call, device) for call in calls], rounds, len(calls))
        parts = (
            f"{spelled(kernel)} {1e3 * each:.3f} ms" for kernel, each in zip(kernels, times, strict=True)
        )
        yield f"{reduce} of {dtype} {spelled(shape)}: {', '.join(parts)}"


def gradient(device: str, rounds: int) -> Iterator[str]:
    """Forward and backward. No two elements are equal, since the two may break a tie differently."""
    shape = (1, 1, *SHAPES[device][2])
    x = (torch.randperm(math.prod(shape), device=device) + 1).float().view(shape).requires_grad_()
    upstream = torch.randn(shape, device=device)

    def step(forward: Call) -> Any:
        result = forward()
        return result.detach(), *torch.autograd.grad(result, x, upstream)

    def check(ours: Any, theirs: Any) -> None:
        check_equal(ours[0], theirs[0])
        torch.testing.assert_close(ours[1], theirs[1], rtol=1e-4, atol=1e-4)

    ours = functools.partial(step, lambda: pf.reduce_windows(x, 5, "median", pad_mode="constant"))
    theirs = functools.partial(step, lambda: F.unfold(x, 5, padding=2).median(1).values.view(shape))
    line = race(ours, theirs, "F.unfold", device, rounds, check)
    own, other = (peak_bytes(call, device) / x.nbytes for call in (ours, theirs))
    yield f"median 5×5 of float32 {spelled(shape)}: {line}; peak of {own:.1f} images against {other:.1f}"


def per_tap(device: str, rounds: int) -> Iterator[str]:
    """Long windows, where a peer updates one window to get the next and patchfold visits every tap."""
    import cv2
    import pandas
    from scipy import ndimage

    signal, grey = noise((200_000,), "float64"), noise((427, 640), "uint8")
    ours = functools.partial(pf.reduce_windows, signal, 1001, "median")
    line = race(ours, lambda: ndimage.median_filter(signal, 1001), "SciPy", device, rounds)
    yield f"median 1001 of float64 {signal.size}: {line}"
    ours = functools.partial(pf.reduce_windows, signal, 1001, "var", padding="valid")
    rolling, close = pandas.Series(signal).rolling(1001), np.testing.assert_allclose
    line = race(ours, lambda: rolling.var(ddof=0).to_numpy()[1000:], "pandas", device, rounds, close)
    yield f"var 1001 of float64 {signal.size}: {line}"
    ours = functools.partial(pf.reduce_windows, grey, (31, 31), "median", pad_mode="edge")
    line = race(ours, lambda: cv2.medianBlur(grey, 31), "OpenCV", device, rounds)
    yield f"median 31×31 of uint8 {spelled(grey.shape)}: {line}"
    for x in (grey, grey.astype("float32")):
        (own,) = interleaved([timer(functools.partial(pf.reduce_windows, x, 51, "std"), device)], rounds, 1)
        yield f"std 51×51 of {x.dtype} {spelled(x.shape)}: {1e3 * own:.3f} ms"


def first_call(device: str, rounds: int) -> Iterator[str]:
    """Each in new processes, with an empty kernel cache."""
    for kernel, shape in FIRST_CALLS:
        setup = f"import numpy, patchfold; x = numpy.random.rand(*{shape}).astype('float32')"
        work = f"patchfold.reduce_windows(x, {kernel}, 'median', backend='{device}')"
        seconds = startup.seconds(setup, work, cold=True, rounds=min(rounds, 3))
        yield f"median {spelled(kernel)} of float32 {spelled(shape)}: {1e3 * seconds:.0f} ms"


SHARED = {"boxes": boxes, "gradient": gradient}
GROUPS = {
    "cpu": {
        "scipy": against_scipy,
        "opencv": against_opencv,
        **SHARED,
        "per-tap": per_tap,
        "first-call": first_call,
    },
    "cuda": {"cupy": against_cupy, "limit": against_the_limit, **SHARED},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", choices=GROUPS, default="cpu")
    parser.add_argument("--only", nargs="+", metavar="GROUP")
    parser.add_argument("--rounds", type=int, default=5)
    flags = parser.parse_args()
    groups = GROUPS[flags.device]
    if not set(flags.only or ()) <= set(groups):
        parser.error(f"the groups for --device {flags.device} are {', '.join(groups)}")
    torch.manual_seed(0)
    for name in flags.only or groups:
        try:
            for line in groups[name](flags.device, flags.rounds):
                print(f"{name}, {line}", flush=True)
        except ModuleNotFoundError as error:
            print(f"{name}: skipped, since {error.name} is not installed", flush=True)


if __name__ == "__main__":
    main()
