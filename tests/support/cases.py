"""Hypothesis strategies for whole calls, and the data to run them on."""

import math
import random
from typing import NamedTuple

import ml_dtypes
import numpy as np
from hypothesis import assume, settings
from hypothesis import strategies as st

import patchfold as pf
from support.effort import scaled
from support.memory import Arrangement

FLOATS = [np.dtype(name) for name in ("float32", "float16", ml_dtypes.bfloat16, "float64")]
INTEGERS = [np.dtype(f"{sign}int{bits}") for bits in (8, 16, 32, 64) for sign in ("u", "")] + [np.dtype(bool)]
COMPLEX = [np.dtype("complex64"), np.dtype("complex128")]
SWAPPED = [np.dtype(name).newbyteorder() for name in ("float32", "int16", "float64", "complex64")]
FLOAT8 = [np.dtype(ml_dtypes.float8_e4m3fn), np.dtype(ml_dtypes.float8_e5m2)]
FOLDABLE = FLOATS + INTEGERS + COMPLEX + SWAPPED
NARROW = [*FLOATS[:3], COMPLEX[0], SWAPPED[0]]  # summed in float32
PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap")


def examples(count):
    """By name, since importing another library's tests can load that library's profile."""
    return settings(settings.get_profile("patchfold"), max_examples=scaled(count))


def random_values(shape, dtype, seed=0):
    """Integers over their whole range; floats of mixed magnitude, so that the order of a sum shows."""
    rng, dtype = np.random.default_rng(seed), np.dtype(dtype)
    if dtype.kind == "b":
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        limits = np.iinfo(dtype)
        return rng.integers(limits.min, limits.max, shape, dtype.name, endpoint=True).astype(dtype)
    size = (1 + (dtype.kind == "c"), *shape)
    parts = rng.standard_normal(size) * np.logspace(-2, 2, 5)[rng.integers(0, 5, size, np.uint8)]
    return np.asarray(parts[0] + 1j * parts[1] if dtype.kind == "c" else parts[0]).astype(dtype)


def random_bits(shape, dtype, seed=0):
    """Any pattern at all, NaN payloads included."""
    if dtype.kind == "b":
        return random_values(shape, dtype, seed)
    return np.frombuffer(np.random.default_rng(seed).bytes(math.prod(shape) * dtype.itemsize), dtype).reshape(
        shape
    )


class Case(NamedTuple):
    shape: tuple[int, ...]
    kernel: tuple[int, ...]
    options: dict
    channels: int
    seed: int

    @property
    def plan(self):
        return pf.plan(self.shape, self.kernel, **self.options)


def _axis(rng, rank):
    longest, most_taps = {1: (200, 20), 2: (36, 9), 3: (8, 3)}.get(rank, (3, 2))
    size, taps = rng.randint(1, rng.choice([min(8, longest), longest])), rng.randint(1, most_taps)
    stride, dilation = rng.choice([1, 1, 1, 2, 2, 3, 4, taps, 17]), rng.choice([1, 1, 1, 2, 3, 6])
    before, after = (rng.choice([0, 0, 1, 2, taps, 2 * size + 1 if rank < 4 else 1]) for _ in range(2))
    return size, taps, stride, dilation, (before, max(after, dilation * (taps - 1) + 1 - size - before))


def layout_options(rng, pad_modes=PAD_MODES):
    options = {
        "layout": rng.choice(["columns", "rows", "patches"]),
        "channels_last": rng.random() < 0.4,
        "channels": rng.random() < 0.9,
        "pad_mode": rng.choice([pad_modes[0]] * 4 + list(pad_modes)),
        "flip": rng.random() < 0.2,
    }
    options["append_ones"] = options["layout"] != "patches" and rng.random() < 0.15
    return options


@st.composite
def geometries(draw, most_entries=60_000, pad_modes=PAD_MODES):
    # Drawing each number from Hypothesis would crowd the examples around the trivial ones.
    rng = draw(st.randoms(use_true_random=True))
    rank = rng.choice([1, 1, 2, 2, 2, 2, 3, 3, 4, 5, 6])
    spatial, kernel, stride, dilation, pads = zip(*(_axis(rng, rank) for _ in range(rank)), strict=True)
    options = {
        "stride": stride,
        "dilation": dilation,
        "padding": rng.choice([pads, pads, "same", "cover"]),
        **layout_options(rng, pad_modes),
    }
    batch = rng.choice([(), (1,), (2,), (3,), (5,), (2, 2), (0,) if rng.random() < 0.2 else ()])
    channel = (rng.choice([1, 2, 3, 4, 8, 17]),) * options["channels"]
    shape = (*batch, *spatial, *channel) if options["channels_last"] else (*batch, *channel, *spatial)
    case = Case(shape, kernel, options, math.prod(channel), rng.randrange(2**32))
    assume(math.prod(case.plan.cols_shape) <= most_entries)
    return case


def arrangement(rng, rank):
    if rng.random() < 0.5:
        return Arrangement(margin=rng.choice([0, 0, 1, 4]))
    order = rng.sample(range(rank), rank) if rng.random() < 0.5 else range(rank)
    steps = [rng.choice([1, 1, 1, -1] + [2] * (rank < 8)) for _ in range(rank)]
    return Arrangement(tuple(order), tuple(steps), rng.choice([0, 3]))


def fold_options(rng, case, types):
    """The columns' type, the result's, and the other arguments of col2im."""
    cols = rng.choice(types[:1] * 3 + types)
    result = rng.choice(
        [cols, cols, rng.choice([each for each in types if each.kind == "c" or cols.kind != "c"])]
    )
    reduce = rng.choice(["sum"] * 4 + ["mean", "mean", "wola"] + ["max", "min"] * (result.kind != "c"))
    options = {"reduce": reduce, "saturate": rng.random() < 0.3}
    if reduce not in ("max", "min"):
        options["accumulate"] = rng.random() < 0.2
        if rng.random() < 0.3:
            table = random_values(case.kernel, "float32", case.seed)
            options["weights"] = rng.choice(["hann", "gaussian", np.where(abs(table) < 0.02, 0, table)])
    if rng.random() < 0.3:
        bias = rng.choice(["float32", "int16", "float16"] + [result.name] * (result in COMPLEX + INTEGERS))
        options["bias"] = random_values((case.channels,), bias, case.seed)
    fills = {"b": [1], "u": [200], "i": [-7]}.get(result.kind, [-2.5, math.nan])
    options["fill"] = random.Random(case.seed).choice([0] * 3 * len(fills) + fills)
    return cols, result, options
