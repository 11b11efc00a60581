"""The fuzzer's calls. A family fixes what a kernel compiles in, and its members vary the rest."""

import math
import random
from typing import NamedTuple

import numpy as np

from support import cases, kinds, tuning
from support.cases import Case
from support.placement import Placement, random_placement

# The CPU compiles a kernel for each image whose sizes are all below this.
_LEAST_LATE_SIZE = 17
_LONGEST = 200
_MOST_TAPS = 100
# "blocks" tile the image exactly, "sums" are plain and contiguous, and "tiny" keeps one small size.
_STYLES = ["any"] * 14 + ["blocks"] * 2 + ["sums"] * 2 + ["tiny"] * 5


class Family(NamedTuple):
    name: str
    members: int
    style: str
    function: str
    base: Case  # the options; its shape is the spatial size of a "tiny" family
    padding: str
    long_axis: int
    batch_axes: int
    most_entries: int
    source_type: np.dtype
    result_type: np.dtype
    options: dict  # those of only one function
    special_values: bool
    arrays: str  # a key of `KINDS`
    source: Placement
    out: Placement | None
    level: str
    thresholds: dict
    planner: str  # a key of `GPU_PLANNERS`


class Member(NamedTuple):
    case: Case
    source: Placement
    out: Placement | None
    threads: int


def family(name, backend, arrays=("numpy",)):
    rng = random.Random(name)
    style, arrays = rng.choice(_STYLES), rng.choice(arrays)
    base = _base(rng, style)
    function = "col2im" if style == "sums" or rng.random() < 0.6 else "im2col"
    types = _types(rng, function, backend, kinds.KINDS[arrays])
    source_type, result_type, options = (
        _unfolding(rng, types) if function == "im2col" else _folding(rng, style, base, types, backend)
    )
    rank, batch_axes = len(base.kernel), 1 if style == "sums" else rng.choice([0, 1, 1, 1, 2])
    source, out = _placements(rng, style, function, base, batch_axes, aligned=arrays != "numpy")
    has_out = options.get("accumulate") or rng.random() < 0.8
    is_refused = backend == "gles" and function == "col2im" and source_type not in cases.NARROW
    planner = random.Random(f"{name} on a GPU").choice(list(tuning.GPU_PLANNERS))
    each_compiles = planner == "tiled" and backend in ("cuda", "opencl")
    return Family(
        name=name,
        members=1 if is_refused else 8 if each_compiles else 24 if style == "tiny" else 300,
        style=style,
        function=function,
        base=base,
        padding="valid"
        if style == "blocks"
        else rng.choice(["valid", "same", "cover", *["pairs"] * 3, "wide"]),
        long_axis=rng.choice([rank - 1, rank - 1, rng.randrange(rank)]),
        batch_axes=batch_axes,
        most_entries=150_000 if style == "sums" else rng.choice([10_000, 30_000, 30_000, 150_000]),
        source_type=source_type,
        result_type=result_type,
        options=options,
        special_values=rng.random() < 0.25 and backend != "gles",
        arrays=arrays,
        source=source,
        out=out if has_out else None,
        level=rng.choice(["native", "native", "avx2", "sse2"]),
        thresholds=tuning.random_thresholds(rng)
        | ({"streaming": 0, "direct_taps": 32, "poor_tile": 10**4} if style == "sums" else {}),
        planner=planner,
    )


def _base(rng, style):
    rank = (
        rng.choice([1, 2, 2, 2, 3])
        if style == "sums"
        else rng.choice([1] * 5 + [2] * 12 + [3] * 3 + [rng.randint(4, 6)])
    )
    kernel = _kernel(rng, rank, style)
    stride = tuple(rng.choice([1, 1, 1, 1, 2, 2, 3, 4, taps, rng.randint(1, 17)]) for taps in kernel)
    dilation = tuple(rng.choice([1] * 6 + [2, 2, 3, 6]) for _ in kernel)
    options = {"stride": stride, "dilation": dilation, **cases.layout_options(rng)}
    if style == "blocks":
        options |= {"stride": kernel, "dilation": (1,) * rank}
    if style == "sums":
        options |= {"layout": rng.choice(["columns", "rows"]), "pad_mode": "constant"}
        if options["layout"] == "rows":  # Patches that overlap little, which are transposed.
            options["stride"] = tuple(max(1, taps - rng.randint(-1, 1)) for taps in kernel)
        options |= {"channels_last": options["channels_last"] and options["layout"] == "rows"}
        options |= {"flip": False, "append_ones": False}
    channels = rng.choice([1, 2, 3, 3, 4, 8, 16, rng.randint(1, 70), rng.randint(1, 70)])
    if not options["channels"]:
        channels = 1
    spatial = tuple(rng.randint(1, _LEAST_LATE_SIZE - 1 if rank < 3 else 4) for _ in kernel)
    return Case(spatial, kernel, options, channels, rng.randrange(2**32))


def _kernel(rng, rank, style):
    while True:
        kernel = [rng.choice([1, 2, 2, 3, 3, 3, 4, 5, 7][: 9 if rank < 3 else 4]) for _ in range(rank)]
        if rng.random() < {"blocks": 0.7, "sums": 0.4}.get(style, 0.25):
            kernel[rng.choice([-1, rng.randrange(rank)])] = rng.choice([8, 16, *[rng.randint(6, 20)] * 2])
        if math.prod(kernel) <= _MOST_TAPS:
            return tuple(kernel)


def _types(rng, function, backend, kind):
    types = cases.FOLDABLE + cases.FLOAT8 * (function == "im2col")
    if backend == "gles" and function == "col2im":
        types = cases.NARROW if rng.random() < 0.9 else cases.INTEGERS
    elif rng.random() < 0.4:
        types = cases.FLOATS
    return [dtype for dtype in types if kind.holds(dtype)]


def _unfolding(rng, types):
    dtype = rng.choice(types)
    others = {"f": [-0.0, math.nan, 2.5], "c": [1j], "i": [-3]}.get(dtype.kind, [])
    result = rng.choice([each for each in types if each.name == dtype.name])  # in either byte order
    return dtype, result, {"pad_value": rng.choice([0, 0, 1, *others])}


def _folding(rng, style, base, types, backend):
    cols, result, options = cases.fold_options(rng, base, types)
    if style == "sums" or rng.random() < 0.15:
        plain = style != "sums" and base.options["pad_mode"] == "constant"
        classic = ["gather", "gcd"] + ["scatter"] * (backend == "cpu")
        options = {"algorithm": rng.choice(["auto"] * 3 + classic * plain)}
    if backend == "gles" and options.get("reduce") in ("mean", "wola") and cols in cases.NARROW:
        # Its division may be a little off, which has a bound only if nothing is added or rounded afterwards.
        result = np.dtype("complex64" if cols.kind == "c" else "float32")
        options = {name: value for name, value in options.items() if name not in ("bias", "accumulate")}
    return cols, result, options


def _placements(rng, style, function, base, batch_axes, aligned):
    if style == "sums":
        return Placement(), Placement()
    rank, options = len(base.kernel), base.options
    image = batch_axes + options["channels"] + rank
    cols = image + rank if options["layout"] == "patches" else batch_axes + 2
    source, out = (image, cols) if function == "im2col" else (cols, image)
    return random_placement(rng, source, aligned, written=False), random_placement(
        rng, out, aligned, written=True
    )


def member(family, index):
    rng = random.Random(f"{family.name}.{index}")
    aligned = family.arrays != "numpy"
    return Member(
        _case(rng, family),
        family.source.moved(rng, family.source_type.itemsize, aligned),
        family.out and family.out.moved(rng, family.result_type.itemsize, aligned),
        rng.choice([1, 1, 2, 3, 5]),
    )


def _case(rng, family):
    """Sizes are drawn ever smaller until the reference is cheap; the long axis is the last to give way."""
    base, most = family.base, family.most_entries
    for attempt in range(24):
        scale = 0.6**attempt
        spatial, padding = _spatial(rng, family, scale)
        batch, channel = _batch(rng, family, scale), (base.channels,) * base.options["channels"]
        shape = (
            (*batch, *spatial, *channel) if base.options["channels_last"] else (*batch, *channel, *spatial)
        )
        case = Case(
            shape, base.kernel, base.options | {"padding": padding}, base.channels, rng.randrange(2**32)
        )
        # Even an empty array is laid out in a buffer that has room for its other axes.
        cols, image = (math.prod(size or 1 for size in each) for each in (case.plan.cols_shape, shape))
        if scale < 0.01 or max(cols, 2 * image) <= most:
            break
    return case


def _batch(rng, family, scale):
    most = max(2, round((40 if family.style in ("tiny", "sums") else 5) * scale))
    batch = [rng.randint(2, most) if rng.random() < 0.9 else 1 for _ in range(family.batch_axes)]
    return [0, *batch[1:]] if batch and rng.random() < 0.005 else batch


def _spatial(rng, family, scale):
    base = family.base
    if family.style == "tiny":
        rng, sizes = random.Random(base.seed), base.shape
    else:
        sizes = [_size(rng, axis == family.long_axis, scale) for axis in range(len(base.kernel))]
    extents = [d * (k - 1) + 1 for k, d in zip(base.kernel, base.options["dilation"], strict=True)]
    axes = [_axis(rng, family, *each) for each in zip(sizes, extents, strict=True)]
    spatial, pairs = zip(*axes, strict=True)
    return spatial, pairs if family.padding in ("pairs", "wide") else family.padding


def _size(rng, is_long, scale):
    if not is_long:
        return rng.randint(1 if rng.random() < 0.05 else 2, 2 + round(40 * scale))
    longest = _LEAST_LATE_SIZE + round((_LONGEST - _LEAST_LATE_SIZE) * min(1, 10 * scale))
    near_vectors = 16 * rng.randint(1, longest // 16) + rng.randint(-1, 1)
    return max(_LEAST_LATE_SIZE, rng.choice([near_vectors, rng.randint(_LEAST_LATE_SIZE, longest)]))


def _axis(rng, family, size, extent):
    """A size and a padding that hold at least one window."""
    if family.style == "blocks":
        return -(-size // extent) * extent, (0, 0)
    if family.padding == "valid":
        return size + extent - 1, (0, 0)
    most = min(extent, 8) if len(family.base.kernel) < 4 else 1
    if family.padding == "wide" and len(family.base.kernel) < 3:
        most = min(2 * size + 1, 40)
    before, after = rng.randint(0, most), rng.randint(0, most)
    return size, (before, max(after, extent - size - before))
