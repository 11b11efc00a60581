"""Random window reductions for the fuzzer. Selections have the reference's bits; sums agree to rounding."""

import contextlib
import math
import os
import random
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np

import patchfold as pf
from patchfold import devices
from patchfold.codegen.cpu import target
from patchfold.core import dtypes
from patchfold.operators.reductions.cpu import backend as cpu
from patchfold.operators.reductions.cpu import box_planning, tiled
from patchfold.operators.reductions.definition import REDUCE, SOURCE_SUMS, SOURCES
from patchfold.operators.reductions.gpu import backend as gpu
from patchfold.operators.reductions.options import SEPARABLE
from patchfold.runtime import calls
from support import caching, cases, kinds, memory

NAMES = ("min", "max", "median", "sum", "mean", "var", "std")


class Family(NamedTuple):
    name: str
    kernel: tuple
    reduce: object
    options: dict
    dtype: np.dtype = np.dtype("f4")
    channels: int = 2
    budget: int | None = None  # of a tile, in bytes
    locates: bool = False
    kind: str = "numpy"
    batch: tuple = ()
    strided: bool = False
    members: int = 8


def family(name, backend, arrays):
    draw = random.Random(name)
    rank, kind = draw.choice((1, 2, 2, 2, 3, 4)), draw.choice(arrays)
    sides = {1: (1, 2, 5, 12, 33, 140), 2: (1, 2, 3, 3, 4, 5, 11, 13), 3: (1, 2, 3, 6)}.get(rank, (1, 2, 3))
    kernel = tuple(draw.choice(sides) for _ in range(rank))
    types = [each for each in cases.FOLDABLE if kinds.KINDS[kind].holds(each) and each.kind != "c"]
    dtype = np.dtype("f4") if draw.random() < 0.3 else draw.choice(types)
    options = {
        "stride": tuple(draw.choice((1, 1, 1, 1, 2, 3, 5)) for _ in kernel),
        "dilation": tuple(draw.choice((1, 1, 1, 1, 2, 3)) for _ in kernel),
        "padding": draw.choice(("same", "same", "cover", tuple((side + 1, 3 * side) for side in kernel))),
        "pad_mode": draw.choice(("constant", "ignore", "ignore", *cases.PAD_MODES)),
        "pad_value": 1 if dtypes.is_integer(dtype) else draw.choice((1, -0.3, math.nan)),
        "skip_nan": draw.random() < 0.3,
        "channels_last": draw.random() < 0.4,
    }
    if options["pad_mode"] != "constant":
        del options["pad_value"]
    mask = np.ones(kernel, bool)
    if draw.random() < 0.3:
        mask.flat = [draw.random() < 0.6 for _ in mask.flat]
        mask.flat[draw.randrange(mask.size)] = True
        options["footprint"] = mask
    reduce = draw.choice((*NAMES, "median", "max", draw.randrange(-mask.sum(), mask.sum())))
    if draw.random() < 0.25:  # Boxes have schedules of their own, and long ones take other paths.
        reduce, _ = draw.choice(SEPARABLE), options.pop("footprint", None)
        longest, axis = draw.choice((1, 1, 40, 75, 130, 450 if rank == 1 else 1)), draw.randrange(rank)
        kernel = tuple(max(side, longest * (dim == axis)) for dim, side in enumerate(kernel))
    if draw.random() < 0.25:
        kernel = _with_plain_axis(kernel, options, draw.choice((rank, draw.randrange(rank))))
    locates = reduce not in NAMES[3:] and not dtypes.is_integer(dtype) and draw.random() < 0.3
    rest = draw.choice((1, 1, 2, 3, 17, 65)), draw.choice((None, None, 0, 2**12, 2**14)), locates, kind
    return Family(
        name, kernel, reduce, options, dtype, *rest, draw.choice(((), (2,), (2, 1))), draw.random() < 0.2
    )


def _with_plain_axis(kernel, options, dim):
    """The kernel with one more axis, along which nothing slides. The options gain it too."""

    def inserted(values, value):
        return (*values[:dim], value, *values[dim:])

    options |= {name: inserted(options[name], 1) for name in ("stride", "dilation")}
    if isinstance(options["padding"], tuple):
        options["padding"] = inserted(options["padding"], (0, 0))
    if "footprint" in options:
        options["footprint"] = np.expand_dims(options["footprint"], dim)
    return inserted(kernel, 1)


def member(family, index):
    """The image's spatial shape."""
    draw, most = random.Random(f"{family.name}.{index}"), {1: 900, 2: 50, 3: 9}.get(len(family.kernel), 4)
    sizes = [draw.randint(1, most) for _ in family.kernel]
    if most < 50 and draw.random() < 0.3:  # One axis that is long enough to take the vectors.
        sizes[draw.randrange(len(sizes))] = draw.randint(24, 40)
    return tuple(sizes)


def values(shape, dtype, exact):
    """With ties, extremes, NaN and both zeros."""
    generator = np.random.default_rng(sum(shape))
    if dtypes.is_integer(dtype):
        x = cases.random_bits(shape, dtype) if dtype.kind != "b" else generator.random(shape) < 0.5
        return np.where(generator.random(shape) < 0.3, np.array(dtypes.integer_range(dtype)[1], dtype), x)
    x = generator.standard_normal(shape).astype(dtype)
    odd = [
        (0.1, 0.0),
        (0.1, -0.0),
        (0.003, math.nan),
        (0.003, -math.nan),
        (0.003, math.inf),
        (0.003, -math.inf),
    ]
    for share, value in odd + [(0.05, dtypes.float_limits(dtype).smallest_subnormal)] * exact:
        x[generator.random(shape) < share] = value
    return x


def extremes(reduce, dtype):
    """Rows of six whose sums or squares leave the type's range, and the column of their right results."""
    limits, signs = np.finfo(dtype), np.array([1, -1] * 3)
    top, root, tiny = float(limits.max), float(limits.max) ** 0.5 * 0.9, float(limits.tiny) ** 0.75
    rows = [
        ([-top] * 6, -top, 0),
        ([top / 3] * 6, top / 3, 0),
        (signs * top, 0, top),
        ([-top] * 3 + [1] * 3, -top / 2, top / 2),
        (signs * root, 0, root),
        ((2 + signs) * tiny, 2 * tiny, tiny),
    ]
    x, means, deviations = (np.array(each, dtype) for each in zip(*rows, strict=True))
    with np.errstate(all="ignore"):
        return x, {"mean": means, "std": deviations, "var": deviations**2}[reduce][:, None]


def _as_sources(operator, *rest):
    return _CALL(SOURCES if operator is REDUCE else operator, *rest)


_CALL = calls.call


def check(family, spatial, backend):
    kind, draw, channels = kinds.KINDS[family.kind], random.Random(family.name), (family.channels,)
    shape = (
        *family.batch,
        *((*spatial, *channels) if family.options.get("channels_last") else (*channels, *spatial)),
    )
    x, ndim = values(shape, family.dtype, family.reduce not in NAMES[3:]), len(shape) * family.strided
    order, steps = (
        tuple(draw.sample(range(ndim), ndim)),
        tuple(draw.choice((1, 1, -1, 2)) for _ in range(ndim)),
    )
    with mock.patch.object(calls, "call", _as_sources if family.locates else _CALL):
        try:
            expected = pf.reduce_windows(
                x, family.kernel, family.reduce, **family.options, backend="reference"
            )
        except pf.GeometryError as error:
            if "no tap on the image" in str(error) or "no window fits" in str(error):
                return
            raise
        old = np.ones_like(expected)
        buffer, offset, strides = memory.Arrangement(steps=(1 + family.strided,) * old.ndim).lay(old)
        out = kind.wrap(buffer.copy(), offset, old.shape, strides, old.dtype)
        placed = kind.place(x, memory.Arrangement(order, steps)).array
        pf.reduce_windows(
            placed, family.kernel, family.reduce, **family.options, out=out.array, backend=backend
        )
    written = np.array(out.buffer())
    got = np.ndarray(old.shape, old.dtype, written, offset, strides)
    _compare(family, x, got, expected)
    got[...] = old
    assert np.array_equal(written, buffer), "bytes beside the result have changed"
    if family.locates:
        _check_source_sums(family, x, expected, backend, memory.Arrangement(order, steps))


def _check_source_sums(family, x, sources, backend, arrangement):
    """Whole numbers have the same sum in any order."""
    y = np.random.default_rng(x.size).integers(1, 99, sources.shape).astype("f8" if x.itemsize == 8 else "f4")

    def summed(backend, *arrays):
        with mock.patch.object(calls, "call", lambda _, options, __: _CALL(SOURCE_SUMS, options, arrays)):
            return pf.reduce_windows(x, family.kernel, family.reduce, **family.options, backend=backend)

    expected, kind = summed("reference", y, sources, x, None), kinds.KINDS[family.kind]
    buffer, offset, strides = arrangement.lay(np.ones_like(expected))
    out = kind.wrap(buffer.copy(), offset, x.shape, strides, y.dtype)
    summed(backend, *(kind.place(each, arrangement).array for each in (y, sources, x)), out.array)
    np.ndarray(x.shape, y.dtype, buffer, offset, strides)[...] = expected
    assert np.array_equal(np.array(out.buffer()), buffer), "the sums at the sources differ"


def _compare(family, x, got, expected):
    if family.reduce not in NAMES[3:] or dtypes.is_integer(expected.dtype):
        memory.assert_same_bits(got, expected, nans_alike=True)
        return
    wide, rounding = x.astype("f8"), 2 * float(dtypes.float_limits(expected.dtype).eps)
    summing = 1e-13 if expected.itemsize == 8 else 1e-5
    scale = max(1, abs(wide[np.isfinite(wide)]).max(initial=0)) ** (1 + (family.reduce == "var"))
    scale *= math.prod(family.kernel) if family.reduce == "sum" else 1
    np.testing.assert_allclose(got.astype("f8"), expected.astype("f8"), rounding, summing * scale)


@contextlib.contextmanager
def conditions(family, backend):
    level = random.Random(family.name).choice(["native", *target.runnable_levels()])
    with contextlib.ExitStack() as stack:
        stack.enter_context(caching.uncached())
        stack.enter_context(mock.patch.dict(os.environ, PATCHFOLD_CPU=level))
        if family.budget is not None:
            for module, name, value in _limits(family.budget):
                stack.enter_context(mock.patch.object(module, name, value))
        yield


def _limits(budget):
    """They cut a small image into tiles along every axis. With no budget, no tile fits."""
    yield from [(module, "_BUDGETS", (budget,)) for module in (gpu, tiled)]
    yield box_planning, "_BUDGETS", ((budget, 4),)
    yield from [(box_planning, name, 4) for name in ("_ROW_HALO", "_BAND_HALO")]
    yield from [(box_planning, name, budget // 64) for name in ("_ROW_BYTES", "_BAND_BYTES")]
    if not budget:
        yield cpu, "_MOST_SCRATCH", 0


_RING = np.array([[0, 1, 1, 0], [1, 0, 0, 1], [1, 1, 1, 0]], bool)
# One for each path through the kernels.
CALLS = {
    each.name: each
    for each in (
        Family("network", (3, 3), "median", {}),
        Family("network-gaps", (3, 2), -2, {"pad_mode": "ignore", "skip_nan": True}, np.dtype("f2")),
        Family("bisection", (12, 11), "median", {"stride": (3, 2)}, np.dtype("i1")),
        Family("strips", (11, 4), "max", {"pad_mode": "wrap"}, np.dtype("i8")),
        Family("phases", (2, 11), "mean", {"channels_last": True, "pad_mode": "ignore"}, np.dtype("u1"), 3),
        Family("totals", (70, 2), "sum", {"dilation": (2, 1)}, np.dtype("i2"), 1),
        Family("totals-of-a-row", (1, 45), "min", {"stride": (1, 2)}, channels=1),
        Family("channels", (3, 4), "std", {"channels_last": True, "footprint": _RING}, channels=17),
        Family("table", (17, 17), "median", {"footprint": np.indices((17, 17)).sum(0) % 4 < 2}),
        Family("by-axis", (9, 9), "sum", {"pad_mode": "constant", "pad_value": 2}, budget=2**11),
        Family("direct", (3, 4), 2, {"footprint": _RING, "dilation": 9, "pad_mode": "reflect"}, budget=0),
        Family("sources-mirrored", (3, 4), "max", {"dilation": (1, 2), "stride": (2, 1)}, locates=True),
        Family("sources", (2, 3), "min", {"channels_last": True, "pad_mode": "constant"}, locates=True),
    )
}


def check_named(name, backend, kind="numpy"):
    with conditions(CALLS[name], backend):
        check(CALLS[name]._replace(kind=kind), (21, 37), backend)


if __name__ == "__main__":
    print(devices.load(sys.argv[1]).status().detail)
    for each in sys.argv[2:] or CALLS:
        check_named(each, sys.argv[1])
        print(each, "ok")
