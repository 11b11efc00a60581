"""One call for each kind of GPU schedule. As a program, it takes a backend and the names to check."""

import functools
import sys
from typing import NamedTuple
from unittest import mock

import ml_dtypes

import patchfold as pf
from patchfold.codegen.loops import Loop
from patchfold.operators.columns.gpu import search
from patchfold.operators.columns.gpu.tiles import banks
from patchfold.operators.columns.gpu.tiles.shapes import Tile
from patchfold.operators.columns.gpu.tiles.whole import Whole
from patchfold.operators.columns.gpu.tuning import Choices, Exchange
from support import tuning
from support.cases import random_values
from support.memory import assert_same_bits

ROWS, LAST = {"layout": "rows"}, {"layout": "rows", "channels_last": True}


class Call(NamedTuple):
    channels: int
    kernel: object
    options: dict
    dtype: object = "float32"
    fold: dict | None = None  # None for im2col

    def bound(self, height, width):
        """The call, its input, and what its result holds beforehand."""
        spatial = (height, width)
        shape = (
            (3, *spatial, self.channels)
            if self.options.get("channels_last")
            else (3, self.channels, *spatial)
        )
        plan = pf.plan(shape, self.kernel, **self.options)
        image, cols = random_values(shape, self.dtype, 1), random_values(plan.cols_shape, self.dtype, 2)
        return (
            (plan.im2col, image, cols)
            if self.fold is None
            else (functools.partial(plan.col2im, fill=0, **self.fold), cols, image)
        )

    def check(self, backend, height, width):
        call, values, old = self.bound(height, width)
        expected = call(values, old.copy(), backend="reference")
        assert_same_bits(call(values, old, backend=backend), expected, nans_alike=True)


CALLS = {
    "unfold-planes": Call(3, 3, {"padding": 1}),
    "unfold-halves": Call(3, 3, {"padding": 1}, "float16"),
    "unfold-bytes-flipped": Call(1, 2, {"flip": True, "append_ones": True}, "uint8"),
    "unfold-strided": Call(2, 3, {"stride": 2, "pad_mode": "reflect", "padding": 2}, ml_dtypes.bfloat16),
    "unfold-patches": Call(4, 3, {"padding": 1, **ROWS}),
    "unfold-wide": Call(8, 3, {"padding": 1, "pad_value": 2, **LAST}, "float16"),
    "unfold-transposed": Call(20, 2, {"channels_last": True}),
    "unfold-complex": Call(1, 2, {"padding": 1, "pad_value": 1j}, "complex128"),
    "fold-unrolled": Call(3, 3, {"padding": 1}, fold={}),
    "fold-halves": Call(3, 3, {"padding": 1}, "float16", {"saturate": True}),
    "fold-few-taps": Call(3, 4, {"stride": 2, "padding": 1}, ml_dtypes.bfloat16, {"bias": [1, 2, 3]}),
    "fold-lattice": Call(2, 3, {"stride": 4, "dilation": 6, "padding": 6}, fold={"accumulate": True}),
    "fold-looped": Call(1, (3, 40), {"padding": (1, 20)}, fold={"weights": "hann"}),
    "fold-deep": Call(8, 3, {"padding": 1, **LAST}, "float16", {"reduce": "max"}),
    "fold-transposed": Call(20, 3, {"padding": 1, **ROWS}, fold={}),
    "fold-mirrored": Call(2, 3, {"padding": 3, "pad_mode": "symmetric"}, fold={}),
    "fold-gather": Call(2, 3, {"stride": 2, "dilation": 3, "padding": 3}, "float16", {"algorithm": "gather"}),
    "fold-gcd": Call(2, 3, {"stride": 4, "dilation": 6, "padding": 6}, fold={"algorithm": "gcd"}),
    "fold-exact": Call(2, 3, {"padding": 1}, "int64", {"reduce": "mean"}),
}
# Widths around those of a thread, and results around a block of threads.
SIZES = [(7, 7), (5, 8), (5, 9), (8, 16), (15, 17), (16, 16), (3, 85), (3, 86)]

_BATCH, _CHANNELS, _ROW = Loop("plane", 0), Loop("plane", 1), Loop("element", 1)
SHARINGS = {
    "exchange-channels": (
        Call(20, 2, {"channels_last": True, "padding": 1}, "uint8"),
        Choices(2, 3, _CHANNELS, block=224, exchange=Exchange(_CHANNELS, 7)),
    ),
    "exchange-pixels": (
        Call(6, 2, {"channels_last": True}, "float64", {"accumulate": True}),
        Choices(2, 2, _BATCH, exchange=Exchange(_ROW, 8)),
    ),
    "exchange-phases": (
        Call(2, (1, 7), {"stride": (1, 5), "padding": 3}, "float16", {}),
        Choices(1, 3, _BATCH, exchange=Exchange(_ROW, 4, 5)),
    ),
    "exchange-phases-of-pixels": (
        Call(
            9,
            (2, 7),
            {"stride": (1, 5), "padding": "cover", "channels_last": True},
            "uint8",
            {"reduce": "mean"},
        ),
        Choices(4, 2, _BATCH, exchange=Exchange(_ROW, 4, 5), shifts=True),
    ),
    "shifted-entries": (
        Call(5, 2, {"padding": (1, 0), "dilation": (1, 2), "pad_value": 3}, "uint8"),
        Choices(2, 2, Loop("tap", 0), shifts=True),
    ),
    "shifted-pixels": (
        Call(7, 3, {"padding": 2, "pad_mode": "reflect", **ROWS}, "float16", {"accumulate": True}),
        Choices(4, 2, _CHANNELS, fastest=((_CHANNELS, 3),), shifts=True),
    ),
}


def check_sharing(backend, name):
    call, choices = SHARINGS[name]
    # A large problem has more compiled in, and its first sizes have everything.
    for size, fixed in [((4, 9), True), ((3, 43), False)]:
        with (
            tuning.searched(fixed),
            mock.patch.object(search, "improved", return_value=search.Found(choices, 0)),
        ):
            call.check(backend, *size)


class Tiling(NamedTuple):
    call: Call
    advances: dict  # by the role and the dimension of a loop; the others are whole
    skewed: tuple = ()
    hands_over: bool = False

    def choose(self, problem, shared_bytes):
        whole = Whole(problem, self.skewed)
        tile = Tile(
            whole, {loop: min(size, self.advances.get(loop, size)) for loop, size in whole.sizes.items()}
        )
        assert tile.bytes <= shared_bytes
        assert tile.number > 1
        assert bool(tile.overlaps) == self.hands_over
        return tile, min(banks.sharings(tile.part), key=lambda each: each.instructions * each.threads)


_ONE_IMAGE = {("plane", 0): 1}
TILINGS = {
    "tiles-handing-over": Tiling(
        Call(3, 3, {"padding": 1}, "float16"), {**_ONE_IMAGE, ("window", 0): 3}, hands_over=True
    ),
    "tiles-with-ragged-ends": Tiling(
        Call(5, 2, {"padding": 2, "pad_mode": "reflect", **LAST}, "uint8"),
        {**_ONE_IMAGE, ("plane", 1): 2, ("window", 0): 4, ("window", 1): 7},
    ),
    "tiles-of-every-other-row": Tiling(
        Call(2, 3, {"stride": 2, "dilation": 2, "padding": 3, "pad_value": 5, **ROWS}, "float64"),
        {**_ONE_IMAGE, ("window", 0): 2},
        hands_over=True,
    ),
    "tiles-with-halos": Tiling(
        Call(3, 4, {"stride": 2, "padding": 1, **ROWS}, ml_dtypes.bfloat16, {}),
        {**_ONE_IMAGE, ("plane", 1): 2, ("element", 0): 4, ("element", 1): 20},
        hands_over=True,
    ),
    "tiles-skewed": Tiling(
        Call(
            2,
            3,
            {"stride": (2, 1), "dilation": (3, 2), "padding": 3},
            fold={"reduce": "mean", "weights": "hann"},
        ),
        {**_ONE_IMAGE, ("element", 0): 3, ("element", 1): 5},
        skewed=(0, 1),
    ),
    "tiles-mirrored": Tiling(
        Call(
            5, 2, {"padding": 2, "pad_mode": "symmetric", "channels_last": True}, "uint8", {"reduce": "max"}
        ),
        {**_ONE_IMAGE, ("plane", 1): 2},
    ),
}


def check_tiling(backend, name):
    choose = mock.Mock(side_effect=TILINGS[name].choose)
    with tuning.tiled(choose):
        TILINGS[name].call.check(backend, 11, 43)
    choose.assert_called()


def check_call(backend, name):
    for size in SIZES[:4]:
        CALLS[name].check(backend, *size)


CHECKS = (
    dict.fromkeys(CALLS, check_call)
    | dict.fromkeys(SHARINGS, check_sharing)
    | dict.fromkeys(TILINGS, check_tiling)
)

if __name__ == "__main__":
    backend, *names = sys.argv[1:]
    print(pf.backend_status()[backend].detail)
    for name in names or CHECKS:
        CHECKS[name](backend, name)
        print(name, "ok")
