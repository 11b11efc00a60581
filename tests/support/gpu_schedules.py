"""One call for each kind of GPU schedule. Run as a program, it checks them all on the backend named."""

import functools
import sys
from typing import NamedTuple
from unittest import mock

import ml_dtypes

import patchfold as pf
from patchfold.backends.codegen.loops import Loop
from patchfold.backends.gpu import search
from patchfold.backends.gpu.tuning import Choices, Exchange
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
            else (functools.partial(plan.col2im, **self.fold), cols, image)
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
    for size, large in [((4, 9), search.LARGE), ((3, 43), 0)]:  # A large problem has more compiled in.
        with mock.patch.multiple(search, improved=mock.Mock(return_value=choices), LARGE=large):
            call.check(backend, *size)


if __name__ == "__main__":
    print(pf.backend_status()[sys.argv[1]].detail)
    for name, each in CALLS.items():
        for size in SIZES[:4]:
            each.check(sys.argv[1], *size)
        print(name, "ok")
    for name in SHARINGS:
        check_sharing(sys.argv[1], name)
        print(name, "ok")
