"""The shapes that the benchmark runs."""

import functools
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from importlib import resources
from typing import Any

import numpy as np

import patchfold as pf
from patchfold.core import dtypes
from patchfold.core.dtypes import Array

DIRECTIONS = ("im2col", "col2im")
# The data repeats after this many numbers, which is quicker to draw. No stride is a multiple of this prime.
_PERIOD = 1_000_003


@dataclass(frozen=True)
class Workload:
    name: str
    use: str
    shape: tuple[int, ...]  # (N, C, *spatial), or (N, *spatial, C)
    layout: str
    channels_last: bool
    dtype: str
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    dilation: tuple[int, ...]
    pad_mode: str = "constant"
    reduce: str = "sum"
    weights: str | None = None
    permuted: bool = False  # the input is a view, of an array in the other channel order or layout

    @property
    def options(self) -> dict[str, Any]:
        names = ("kernel", "stride", "padding", "dilation", "layout", "channels_last", "pad_mode")
        return {name: getattr(self, name) for name in names}

    @property
    def plan(self) -> pf.Plan:
        return pf.plan(self.shape, **self.options)

    @property
    def channels(self) -> int:
        return self.shape[-1 if self.channels_last else 1]

    @property
    def spatial(self) -> tuple[int, ...]:
        return self.shape[1:-1] if self.channels_last else self.shape[2:]

    @property
    def cols_order(self) -> list[int]:
        """The axes of the columns, numbered as in (N, C, *windows, *taps)."""
        rank = len(self.kernel)
        windows, taps = list(range(2, 2 + rank)), list(range(2 + rank, 2 + 2 * rank))
        entry = [*taps, 1] if self.channels_last else [1, *taps]
        return [0, *entry, *windows] if self.layout == "columns" else [0, *windows, *entry]

    @property
    def pads(self) -> tuple[tuple[int, int], ...]:
        return self.index([(pad, pad) for pad in self.padding], (0, 0))

    def index(self, spatial: list[Any], other: Any = slice(None)) -> tuple[Any, ...]:
        """An entry for each axis of the image."""
        return (other, *spatial, other) if self.channels_last else (other, other, *spatial)

    def shapes(self, direction: str) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """Of the input and of the result."""
        cols = self.plan.cols_shape
        return (self.shape, cols) if direction == "im2col" else (cols, self.shape)

    def sizes(self, direction: str) -> tuple[int, int]:
        """The bytes read and the bytes written."""
        read, written = (
            math.prod(shape) * dtypes.named(self.dtype).itemsize for shape in self.shapes(direction)
        )
        return read, written

    def memory_order(self, direction: str) -> list[int]:
        """The axes of the input, from the outermost in memory."""
        batch, *rest = range(len(self.shapes(direction)[0]))
        cut = len(rest) // 2 if self.layout != "patches" else len(self.kernel)
        if direction == "im2col":
            cut = -1 if self.channels_last else 1
        return [batch, *rest[cut:], *rest[:cut]] if self.permuted else [batch, *rest]

    def data(self, direction: str) -> Array:
        values = np.random.default_rng(0).random(_PERIOD, np.float32)
        values *= 100 if dtypes.is_integer(dtypes.named(self.dtype)) else 1
        shape, order = self.shapes(direction)[0], self.memory_order(direction)
        size = math.prod(shape)
        # `np.resize` would list every repeat, for half a minute, before it found a size too large for memory.
        stored = np.tile(values.astype(self.dtype), -(-size // _PERIOD))[:size]
        return stored.reshape([shape[axis] for axis in order]).transpose(np.argsort(order))

    def call(self, direction: str, data: Any, **more: Any) -> Callable[..., Any]:
        """With its arguments gathered, which takes a fifth as long as a small call itself."""
        if direction == "im2col":
            return functools.partial(pf.im2col, data, **self.options, **more)
        how: dict[str, Any] = {"reduce": self.reduce, "weights": self.weights, "dtype": self.dtype}
        return functools.partial(pf.col2im, data, self.shape, **self.options, **how, fill=0, **more)

    def run(self, direction: str, data: Any, **more: Any) -> Any:
        return self.call(direction, data, **more)()


def suite(name: str) -> list[Workload]:
    entries = json.loads(resources.files(__package__).joinpath(f"{name}.json").read_text())
    lists = ("shape", "kernel", "stride", "padding", "dilation")
    return [Workload(**{**entry, **{key: tuple(entry[key]) for key in lists}}) for entry in entries]
