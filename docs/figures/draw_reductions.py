"""Draws the picture of window-reductions.md beside this file."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import patchfold as pf


def speckled(side=96):
    """A disc, a square and a thin line, with one pixel in a hundred turned white."""
    row, column = np.mgrid[:side, :side]
    image = np.full((side, side), 0.15, np.float32)
    image[np.hypot(row - 32, column - 32) < 20] = 0.8
    image[52:84, 50:84] = 0.5
    image[72:75, 8:40] = 0.8
    image[np.random.default_rng(0).random(image.shape) < 0.01] = 1
    return image


def reductions():
    image = speckled()
    figure = Figure(figsize=(8.4, 1.95), layout="constrained")
    first, *others = figure.subplots(1, 5)
    show(first, image, "an image")
    for panel, reduce in zip(others, ("median", "max", "mean", "std"), strict=True):
        result = pf.reduce_windows(image, 5, reduce)
        show(panel, result / result.max() if reduce == "std" else result, f'"{reduce}"', family="monospace")
    figure.savefig(Path(__file__).with_name("reductions.png"), dpi=110)


def show(panel, values, title, **font):
    panel.imshow(values, cmap="gray", vmin=0, vmax=1, interpolation="nearest")
    panel.set_title(title, fontsize=10, **font)
    panel.axis("off")


if __name__ == "__main__":
    reductions()
