"""Draws the diagrams of the manual beside this file. `patchfold bench --chart` draws the charts."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

import patchfold as pf

HERE = Path(__file__).parent
BLUE, ORANGE = "#2a6fb0", "#e08a2c"


def grid(panel, values, left, top, marks, caption, colours=(BLUE, ORANGE)):
    for (row, column), value in np.ndenumerate(values):
        panel.add_patch(Rectangle((left + column, top + row), 1, 1, facecolor="#f3f3f3", edgecolor="white"))
        panel.text(left + column + 0.5, top + row + 0.5, value, ha="center", va="center", fontsize=11)
    for (column, row, width, height), colour in zip(marks, colours, strict=True):
        corner = (left + column + 0.04, top + row + 0.04)
        panel.add_patch(
            Rectangle(corner, width - 0.08, height - 0.08, fill=False, edgecolor=colour, linewidth=2)
        )
    panel.text(left + values.shape[1] / 2, 4.55, caption, ha="center", va="center", fontsize=10)


def operations():
    image = np.arange(1, 13).reshape(3, 4)
    cols = pf.im2col(image, 2)
    figure = Figure(figsize=(8.4, 2.1))
    panel = figure.add_axes((0, 0, 1, 1), xlim=(-0.3, 20.3), ylim=(5, -0.2), aspect="equal")
    panel.axis("off")
    windows = [(0, 0, 2, 2), (1, 1, 2, 2)]
    grid(panel, image, 0, 0.5, windows, "an image")
    grid(panel, cols, 7, 0, [(0, 0, 1, 4), (4, 0, 1, 4)], "a column for each 2×2 window")
    grid(panel, pf.col2im(cols, image.shape, 2), 16, 0.5, windows, "overlaps add up")
    for left, name in ((4.4, "im2col"), (13.4, "col2im")):
        panel.annotate("", (left + 2.2, 2.2), (left, 2.2), arrowprops={"arrowstyle": "->"})
        panel.text(left + 1.1, 1.8, name, ha="center", family="monospace")
    figure.savefig(HERE / "operations.png", dpi=110)


def lattice(stride=4, dilation=6, cell=36, windows=11, taps=7):
    figure = Figure(figsize=(6.4, 3.9), layout="constrained")
    panel = figure.subplots()
    window, tap = np.meshgrid(range(windows), range(taps))
    hits = window * stride + tap * dilation == cell
    tried = [o for o in range(windows) if 0 <= cell - o * stride <= (taps - 1) * dilation]
    panel.scatter(window, tap, s=12, color="lightgrey", label="entries of the columns")
    panel.plot(
        tried, [(cell - o * stride) / dilation for o in tried], "x--", color=ORANGE, label="what gather tries"
    )
    panel.scatter(window[hits], tap[hits], s=90, color=BLUE, zorder=3, label="what gcd visits")
    panel.set(
        xlabel="window",
        ylabel="tap",
        xticks=range(windows),
        title=f"window·{stride} + tap·{dilation} = {cell}",
    )
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(HERE / "lattice.png", dpi=100)


def weighted():
    image = np.array([[1, 2, 0, 3], [4, 1, 5, 2], [0, 3, 2, 6], [2, 1, 4, 0]], np.float32)
    weight = np.zeros((1, 9, 4, 4), np.float32)
    weight[0, :, 1, 1] = [0, 1, 0, 2, 0, 0, 0, 0, 3]
    weight[0, :, 2, 2] = [1, 0, 0, 0, 0, 2, 0, 1, 0]
    output = pf.adaptive_conv(image[None], weight, (3, 3))[0].astype(int)
    shown = np.where(output, output.astype(str), "·")
    figure = Figure(figsize=(8.4, 3.0))
    panel = figure.add_axes((0, 0, 1, 1), xlim=(-0.8, 20.8), ylim=(7.4, -0.3), aspect="equal")
    panel.axis("off")
    grid(panel, image.astype(int), 0.5, 0, [(0, 0, 3, 3), (1, 1, 3, 3)], "the image, with two windows")
    for left, at, colour in ((6.8, 1, BLUE), (10.2, 2, ORANGE)):
        own = weight[0, :, at, at].reshape(3, 3).astype(int)
        grid(panel, own, left, 0.5, [(0, 0, 3, 3)], "", [colour])
    panel.text(10, 4.55, "each output's own weights", ha="center", va="center", fontsize=10)
    grid(panel, shown, 15.5, 0, [(1, 1, 1, 1), (2, 2, 1, 1)], "their two outputs")
    for middle, sign in ((5.65, "×"), (14.35, "=")):
        panel.text(middle, 2, sign, ha="center", va="center", fontsize=16)
    for middle, name, given in (
        (2.5, "adaptive_conv_transpose", "weights and outputs"),
        (10, "local_correlation", "image and outputs"),
        (17.5, "adaptive_conv", "image and weights"),
    ):
        panel.annotate("", (middle, 4.95), (middle, 5.85), arrowprops={"arrowstyle": "->"})
        panel.text(middle, 6.25, name, ha="center", va="center", family="monospace")
        panel.text(middle, 6.9, f"from {given}", ha="center", va="center", fontsize=10)
    figure.savefig(HERE / "weighted.png", dpi=110)


if __name__ == "__main__":
    operations()
    lattice()
    weighted()
