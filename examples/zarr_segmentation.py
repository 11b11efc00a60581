"""Segment a volume from Zarr to Zarr with a PyTorch network, skip the background, stop, and resume.

    python examples/zarr_segmentation.py [SIZE]

The volume is a noisy ball with a brighter core. The network is not trained: its weights are set so that it
smooths the volume and picks the nearest of three intensities. It needs zarr and PyTorch, and uses a GPU if
there is one.
"""

import functools
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import zarr

import patchfold as pf

LEVELS = torch.tensor([0.0, 1.0, 2.0])  # of the background, the ball and its core
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def phantom(size: int) -> tuple[np.ndarray, np.ndarray]:
    """A volume with one channel, and its true classes."""
    radius = np.sqrt(sum(axis**2 for axis in np.ix_(*[np.linspace(-1, 1, size)] * 3)))
    classes = (radius < 0.6).astype(np.uint8) + (radius < 0.3)
    noise = np.random.default_rng(0).normal(0, 0.3, classes.shape)
    return (classes + noise).astype(np.float32)[None], classes


def network() -> torch.nn.Module:
    """It has no padding, so it loses one voxel on each side of a tile."""
    smooth, score = torch.nn.Conv3d(1, 1, 3, bias=False), torch.nn.Conv3d(1, 3, 1)
    smooth.weight.data.fill_(1 / 27)
    score.weight.data, score.bias.data = 2 * LEVELS.view(3, 1, 1, 1, 1), -(LEVELS**2)
    return torch.nn.Sequential(smooth, score).to(DEVICE).requires_grad_(False)


class Interrupting:
    """Stands in for Ctrl-C, or for a job that runs out of time."""

    def __init__(self, model: torch.nn.Module, calls: int) -> None:
        self.model, self.left = model, calls

    def __call__(self, tiles: torch.Tensor) -> torch.Tensor:
        self.left -= 1
        if self.left < 0:
            raise KeyboardInterrupt
        return self.model(tiles)


def main(size: int = 192) -> None:
    values, classes = phantom(size)
    core, model = size // 6, network()
    with tempfile.TemporaryDirectory() as folder:
        volume = zarr.create_array(Path(folder, "volume"), data=values, chunks=(1, *[2 * core] * 3))
        labels = zarr.create_array(
            Path(folder, "labels"), shape=classes.shape, dtype="u1", chunks=[2 * core] * 3
        )
        segment = functools.partial(
            pf.map_patches,
            x=volume,
            kernel=(core + 2,) * 3,
            halo=1,
            where=classes > 0,  # In practice, a threshold of a coarse copy, enlarged.
            fill=0,  # Where all logits are equal, the argmax is class 0.
            finish=lambda logits: logits.argmax(0).astype(np.uint8),
            device=DEVICE,
            batch_size=1,
        )
        try:
            segment(Interrupting(model, 30), out=labels)
        except KeyboardInterrupt as stop:
            print(*stop.__notes__)
            segment(model, out=labels, region=stop.remaining_region)
        print(f"equal to an unbroken run: {np.array_equal(labels[...], segment(model))}")
        print(f"voxels in the right class: {(labels[...] == classes).mean():.1%}")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
