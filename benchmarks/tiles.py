"""Cutting and blending a volume: `patchfold.map_patches` beside MONAI and tiler.

    python benchmarks/tiles.py [--device cuda] [--size 512] [--tile 128] [--overlap 0.25] [--array] [--host]
    python benchmarks/tiles.py --all [--device cuda]
    python benchmarks/tiles.py --labels 32 --tile 64 [--device cuda --host]

All get the same tiles and weights, and a function that returns its tiles, so all the time is the library's.
With --host, the volume and the result stay on the host, and only the tiles go to the device. --all runs each
case of the manual. --labels keeps only the argmax of a model with so many classes, and compares it with the
argmax of the logits. Peak memory includes the result; on the host, measuring it needs Linux.
"""

import argparse
import functools
import time

import numpy as np
import torch
from blocks import seconds
from monai.data.utils import compute_importance_map
from monai.inferers import sliding_window_inference
from peak_memory import peak_bytes

import patchfold as pf
from patchfold.cli.bench.measure import interleaved
from patchfold.cli.bench.report import duration

CASES = [{}, {"size": 384, "tile": 96}, {"size": 256, "tile": 64}, {"array": True}, {"host": True}]
# The logits are checked a slab of about this size at a time, so that they need not fit in memory.
SLAB_BYTES = 4 * 2**30


def with_tiler(volume: np.ndarray, weights: np.ndarray, overlap: int, batch: int) -> torch.Tensor:
    from tiler import Merger, Tiler

    tiler = Tiler(volume.shape, weights.shape, overlap=(overlap,) * 3)
    merger = Merger(tiler, window=weights)
    for number, tiles in tiler(volume, batch_size=batch):
        merger.add_batch(number, batch, tiles)
    return torch.from_numpy(merger.merge(dtype=np.float32))[None, None]


def compare(flags: argparse.Namespace) -> None:
    tile, stride = (flags.tile,) * 3, int(flags.tile * (1 - flags.overlap))
    home, visited = ("cpu", flags.device) if flags.host else (flags.device, None)
    volume = torch.rand(1, 1, *[flags.size] * 3, device=home)
    # patchfold's Gaussian, as an array for the others; or MONAI's, whose floor makes it no product of axes.
    weights = pf.col2im(volume.new_ones(1, 1, 1, *tile), tile, tile, layout="patches", weights="gaussian")
    weights = compute_importance_map(tile, "gaussian", device=home) if flags.array else weights
    ours = {
        "stride": stride,
        "weights": weights if flags.array else "gaussian",
        "batch_size": flags.batch,
        "device": visited,
    }
    theirs = {"roi_weight_map": weights.to(flags.device), "sw_device": flags.device, "device": home}
    calls = {
        "patchfold": lambda: pf.map_patches(lambda tiles: tiles, volume, tile, **ours),
        "MONAI": lambda: sliding_window_inference(
            volume, tile, flags.batch, lambda tiles: tiles, flags.overlap, **theirs
        ),
    }
    if flags.device == "cpu" and not (flags.host or flags.all):
        calls["tiler"] = lambda: with_tiler(
            volume[0, 0].numpy(), weights.numpy(), flags.tile - stride, flags.batch
        )
    for call in calls.values():
        torch.testing.assert_close(call(), volume)
    times = interleaved(
        [functools.partial(seconds, call, flags.device, 1) for call in calls.values()], flags.rounds, 2
    )
    remarks = ", an array of weights" * flags.array + ", from the host" * flags.host
    print(f"{flags.size}³ float32, tiles of {flags.tile}³, stride {stride}{remarks}")
    for (name, call), taken in zip(calls.items(), times, strict=True):
        print(
            f"{name:<10}{duration(taken):>11}{taken / times[0]:>7.1f}×{peak_bytes(call, home) / 1e6:>7.0f} MB"
        )


def labels(flags: argparse.Namespace) -> None:
    home, visited = ("cpu", flags.device) if flags.host else (flags.device, None)
    volume, made = torch.rand(1, 1, *[flags.size] * 3, device=home), []
    levels = torch.linspace(0, 1, flags.labels, device=flags.device).view(-1, 1, 1, 1)

    def model(tiles: torch.Tensor) -> torch.Tensor:
        """The nearest level wins. A shift by the tile's corner makes overlapping tiles disagree."""
        return (tiles + tiles[..., :1, :1, :1] / 8 - levels).abs_().neg_()

    def argmax(logits: torch.Tensor) -> torch.Tensor:
        return logits.max(1).indices.to(torch.uint8)

    options = {"stride": int(flags.tile * (1 - flags.overlap)), "batch_size": flags.batch, "device": visited}
    run = functools.partial(pf.map_patches, model, volume, flags.tile, **options)
    run(finish=argmax, region=np.s_[:1, :1, :1])
    start = time.perf_counter()
    peak = peak_bytes(lambda: made.append(run(finish=argmax).cpu()), home)
    taken, logits = time.perf_counter() - start, flags.labels * volume.nbytes
    print(f"labels of {flags.labels} classes, {flags.size}³, tiles of {flags.tile}³: {duration(taken)}")
    print(f"peak {peak / 1e6:.0f} MB, {peak / logits:.3f} of the logits' {logits / 1e6:.0f} MB")
    step = flags.size if home == "cuda" else max(1, flags.size * SLAB_BYTES // logits)
    for row in range(0, flags.size, step):
        slab = slice(row, row + step)
        assert torch.equal(argmax(run(region=np.s_[slab, :, :])).cpu(), made[0][:, slab])
    print("they equal the argmax of the logits")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    for name, default in {
        "size": 512,
        "tile": 128,
        "overlap": 0.25,
        "batch": 4,
        "rounds": 7,
        "labels": 0,
    }.items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.add_argument("--array", action="store_true", help="weights that are not a taper")
    parser.add_argument("--host", action="store_true", help="only the tiles go to the device")
    parser.add_argument("--all", action="store_true", help="each case of the manual, without tiler")
    flags = parser.parse_args()
    print(pf.backend_status()[flags.device].detail)
    for case in CASES if flags.all else [{}]:
        (labels if flags.labels else compare)(argparse.Namespace(**vars(flags) | case))


if __name__ == "__main__":
    main()
