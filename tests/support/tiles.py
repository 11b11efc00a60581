"""Random calls of `map_patches`, and a slow one to compare with."""

import itertools
import math
import random
from typing import NamedTuple

import numpy as np

from support.cases import PAD_MODES


class Call(NamedTuple):
    x: np.ndarray
    kernel: tuple
    options: dict
    scale: int

    @property
    def halo(self):
        return self.options["halo"]

    @property
    def core(self):
        return tuple(size - 2 * rim for size, rim in zip(self.kernel, self.halo, strict=True))

    @property
    def first(self):
        """The first spatial axis of a stack of tiles."""
        return 1 + (self.options["channels"] and not self.options["channels_last"])

    def fn(self, tiles):
        """Overlapping tiles disagree, by an amount that depends on the tile alone."""
        corner = tiles[(slice(None), *[slice(1)] * (tiles.ndim - 1))]
        changed = tiles // 2 + corner // 2 if tiles.dtype.kind in "iu" else tiles + corner
        for dim in range(self.first, self.first + len(self.kernel)):
            changed = changed.repeat(self.scale, dim)
        return changed


def random_call(seed):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 2, 3])
    kernel = tuple(rng.choice([1, 2, 3, 4, 8, 12][: 7 - rank]) for _ in range(rank))
    spatial = [rng.randint(1, {1: 90, 2: 40, 3: 12}[rank]) for _ in range(rank)]
    pads = [
        (rng.randint(0, 2 * k), max(rng.randint(0, k), k - size))
        for k, size in zip(kernel, spatial, strict=True)
    ]
    options = {
        "stride": rng.choice([None, tuple(rng.randint(1, k + (rng.random() < 0.2) * 2) for k in kernel)]),
        "padding": rng.choice(["shift", "shift", "shift", "same", "cover", pads]),
        "pad_mode": rng.choice(PAD_MODES),
        "channels": rng.random() < 0.8,
        "channels_last": rng.random() < 0.4,
        "weights": rng.choice(["hann", "gaussian", None, np.random.default_rng(seed).integers(0, 4, kernel)]),
    }
    batch, channel = rng.choice([(), (), (1,), (2,), (2, 1)]), (rng.choice([1, 3]),) * options["channels"]
    shape = (*batch, *spatial, *channel) if options["channels_last"] else (*batch, *channel, *spatial)
    dtype = np.dtype(rng.choice(["float32"] * 5 + ["float64", "uint8", "int32", "float16", "complex64"]))
    values = 200 * np.random.default_rng(seed).random(shape)
    scale, halo = rng.choice([1, 1, 1, 2]), tuple(rng.choice([0, 0, 0, 1, 3]) for _ in kernel)
    if isinstance(options["weights"], np.ndarray):
        options["weights"].flat[0] = 2
    options |= {
        "halo": halo,
        "scale": scale if any(halo) else None,
        "reduce": rng.choice(["auto", "mean", "mean", "nearest"] + ["max", "min"] * (dtype.kind != "c")),
        "fill": 9,
        "pad_value": 5 * (options["pad_mode"] == "constant"),
    }
    x = (values * (1 + 2j) if dtype.kind == "c" else values).astype(dtype)
    return Call(x, tuple(size + 2 * rim for size, rim in zip(kernel, halo, strict=True)), options, scale)


def starts_of(size, kernel, stride, padding):
    if padding == "shift":
        return (
            [-((kernel - size) // 2)] if size < kernel else [*range(0, size - kernel, stride), size - kernel]
        )
    if padding == "cover":
        return [at for at in range(0, size, stride) if at == 0 or at - stride + kernel < size]
    if padding == "same":
        last = (size - 1) // stride * stride
        return [at - max(0, last + kernel - size) // 2 for at in range(0, size, stride)]
    return range(-padding[0], size + padding[1] - kernel + 1, stride)


def naive(call, where=None):
    """In double precision, unrounded."""
    x, kernel, options, scale = call
    rank, margin, core = len(kernel), 3 * max(kernel), call.core
    last = options["channels"] and options["channels_last"]
    images = np.moveaxis(x, -1, -rank - 1) if last else x
    lead, spatial = images.shape[:-rank], images.shape[-rank:]
    images = images.reshape(-1, *lead[len(lead) - options["channels"] :], *spatial)
    widths = [(0, 0)] * (images.ndim - rank) + [(margin, margin)] * rank
    constant = {"constant_values": options["pad_value"]} if options["pad_mode"] == "constant" else {}
    padded = np.pad(images, widths, options["pad_mode"], **constant)
    reduce = options["reduce"]
    if reduce == "auto":
        reduce = "nearest" if x.dtype.kind in "iu" else "mean"
    weights = _weights(options["weights"], core, scale)
    weighed = np.zeros([scale * size for size in padded.shape[-rank:]])
    merged = np.zeros((*padded.shape[:-rank], *weighed.shape), np.result_type(x, float))
    stride = options["stride"] or (core if any(call.halo) else [max(1, 3 * k // 4) for k in core])
    pads = [options["padding"]] * rank if isinstance(options["padding"], str) else options["padding"]
    pads = ["cover" if pad == "shift" and any(call.halo) else pad for pad in pads]
    for corner in itertools.product(*map(starts_of, spatial, core, stride, pads)):
        under = (slice(max(at, 0), max(at + size, 0)) for at, size in zip(corner, core, strict=True))
        if where is not None and not where[*under].any():
            continue
        axes = [(at + margin, size, rim) for at, size, rim in zip(corner, core, call.halo, strict=True)]
        tiles = padded[..., *(slice(at - rim, at + size + rim) for at, size, rim in axes)]
        tiles = np.moveaxis(call.fn(np.moveaxis(tiles, 1, -1)), -1, 1) if last else call.fn(tiles)
        tiles = tiles[..., *(slice(scale * rim, scale * (rim + size)) for _, size, rim in axes)]
        box = [slice(scale * at, scale * (at + size)) for at, size, _ in axes]
        _merge(reduce, merged[..., *box], weighed[*box], tiles, weights)
    if reduce == "mean":
        merged /= np.where(weighed == 0, 1, weighed)
    merged = np.where(weighed == 0, options["fill"], merged)[
        ..., *[slice(scale * margin, -scale * margin)] * rank
    ]
    merged = merged.reshape(*lead, *merged.shape[-rank:])
    return np.moveaxis(merged, -rank - 1, -1) if last else merged


def _merge(reduce, merged, weighed, tiles, weights):
    if reduce == "nearest":
        np.copyto(merged, tiles, where=weights > weighed * (1 + 1e-9))
        np.maximum(weighed, weights, out=weighed)
        return
    if reduce == "mean":
        merged += weights * tiles
    else:
        extreme = (np.maximum if reduce == "max" else np.minimum)(merged, tiles)
        np.copyto(merged, np.where(weighed > 0, extreme, tiles), where=weights > 0)
    weighed += weights


def _weights(weights, kernel, scale):
    if isinstance(weights, np.ndarray):
        return np.kron(weights, np.ones([scale] * len(kernel)))
    profile = {
        "hann": lambda u: np.sin(np.pi * u) ** 2,
        "gaussian": lambda u: np.exp(-32 * (u - 0.5) ** 2),
        None: np.ones_like,
    }
    return math.prod(np.ix_(*(profile[weights]((np.arange(scale * k) + 0.5) / (scale * k)) for k in kernel)))


class Chunked:
    """A stored array that counts how often each of its chunks is read and written."""

    def __init__(self, values, chunks):
        self.values, self.shape, self.dtype, self.chunks = values, values.shape, values.dtype, tuple(chunks)
        counts = [-(-size // chunk) for size, chunk in zip(self.shape, chunks, strict=True)]
        self.reads, self.writes = np.zeros(counts, int), np.zeros(counts, int)

    def _under(self, index):
        pairs = zip(index, self.chunks, strict=True)
        return tuple(slice(part.start // chunk, -(-part.stop // chunk)) for part, chunk in pairs)

    def __getitem__(self, index):
        self.reads[self._under(index)] += 1
        return self.values[index].copy()

    def __setitem__(self, index, values):
        self.writes[self._under(index)] += 1
        self.values[index] = values


class Failing:
    """A function that raises at one of its calls."""

    def __init__(self, fn, call, error=KeyboardInterrupt):
        self.fn, self.left, self.error = fn, call, error

    def __call__(self, *arguments):
        self.left -= 1
        if self.left == -1:
            raise self.error
        return self.fn(*arguments)
