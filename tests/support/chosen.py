"""Random calls on listed windows for the fuzzer, compared bit for bit with the reference."""

import contextlib
import os
import random
import sys
from typing import NamedTuple
from unittest import mock

import numpy as np

import patchfold as pf
from patchfold import devices
from patchfold.codegen.cpu import target
from patchfold.operators.columns.chosen import cpu_fold, cpu_unfold, gpu_fold, listing
from support import caching, cases, kinds, memory

_INTEGERS = ("int64", "int64", "int32", "int16", "int8", "uint8", "uint32", "uint64")


class Family(NamedTuple):
    name: str
    kind: str
    kernel: tuple
    window: dict
    batch: tuple
    channels: int
    form: str  # "alike", "each", "listed", or "grid" for window weights alone
    dtype: np.dtype
    fold: dict | None  # None for im2col. Tables are named by their types.
    at_type: str = "int64"
    strided: bool = False
    small_tiles: bool = False
    members: int = 8


def family(name, backend, arrays):
    draw = random.Random(name)
    rank, kind = draw.choice((1, 2, 2, 2, 3, 4)), draw.choice(arrays)
    kernel = tuple(
        draw.choice({1: (1, 3, 8, 21, 70), 2: (1, 2, 3, 5, 8, 17)}.get(rank, (1, 2, 3))) for _ in range(rank)
    )
    layout = draw.choice(("columns", "rows", "patches"))
    window = {
        "dilation": tuple(draw.choice((1, 1, 1, 2, 3)) for _ in kernel),
        "layout": layout,
        "channels_last": draw.random() < 0.4,
        "pad_mode": draw.choice(("constant", "constant", *cases.PAD_MODES)),
        "flip": draw.random() < 0.2,
        "append_ones": layout != "patches" and draw.random() < 0.15,
    }
    types = [each for each in cases.FOLDABLE if kinds.KINDS[kind].holds(each)]
    dtype = np.dtype("f4") if draw.random() < 0.3 else draw.choice(types)
    fold = _fold_options(draw, dtype, types) if draw.random() < 0.65 else None
    form = draw.choice(("alike", "each", "listed", *["grid"] * bool(fold and fold["window_weights"])))
    if form == "grid":
        window |= {"stride": tuple(draw.choice((1, 2, 3)) for _ in kernel), "padding": "same"}
    batch, channels = draw.choice(((), (1,), (3,), (2, 2))), draw.choice((1, 1, 2, 3, 8, 19, 40))
    flags = (draw.random() < share for share in (0.25, 0.6))
    return Family(
        name, kind, kernel, window, batch, channels, form, dtype, fold, draw.choice(_INTEGERS), *flags
    )


def _fold_options(draw, dtype, types):
    result = (
        draw.choice([each for each in types if each.kind == "c" or dtype.kind != "c"])
        if draw.random() < 0.3
        else dtype
    )
    reduce = draw.choice(("sum", "sum", "sum", "mean", "wola", *("max", "min") * (result.kind != "c")))
    adds = reduce not in ("max", "min")
    return {
        "reduce": reduce,
        "dtype": result,
        "weights": draw.choice((None, None, "hann", "float32", "int32")) if adds else None,
        "window_weights": draw.choice((None, "float32", "float64")) if adds else None,
        "bias": draw.choice((None, None, "float32", "int16", *["complex64"] * (result.kind == "c"))),
        "fill": draw.choice((0, 1, *[None] * (reduce == "sum"))),
        "saturate": draw.random() < 0.2,
        "accumulate": adds and draw.random() < 0.2,
    }


def member(family, index):
    """The image's spatial shape, and the number of windows."""
    draw = random.Random(f"{family.name}.{index}")
    most = {1: 700, 2: 45}.get(len(family.kernel), 7)
    return tuple(draw.randint(1, most) for _ in family.kernel), draw.choice((0, 1, 5, 33, 90))


def positions(family, spatial, count, values):
    """Inside, over the border, and as far outside as their type goes."""
    sizes = [*family.batch] * (family.form == "listed") + [*spatial]
    shape = (*family.batch * (family.form == "each"), count, len(sizes))
    limits = np.iinfo(family.at_type)
    near = values.integers(-max(family.kernel), np.add(sizes, 2), shape)
    at = np.where(values.random((*shape[:-1], 1)) < 0.6, values.integers(0, sizes, shape), near).clip(
        max(limits.min, -(2**62)), min(limits.max, 2**62)
    )
    at = at.astype(family.at_type)
    for extreme in (limits.min, limits.max, limits.max // 3):
        at[values.random(shape) < 0.02] = extreme
    return at


def check(family, case, backend):
    (spatial, count), kind, draw = case, kinds.KINDS[family.kind], random.Random(family.name)
    values, channels = np.random.default_rng(sum(spatial) + count), (family.channels,)
    shape = (
        *family.batch,
        *((*spatial, *channels) if family.window["channels_last"] else (*channels, *spatial)),
    )
    tables = {} if family.form == "grid" else {"at": positions(family, spatial, count, values)}
    cols = pf.im2col(
        np.zeros(shape, bool), family.kernel, **tables, **family.window, backend="reference"
    ).shape

    def place(array):
        ndim = array.ndim if family.strided else 0
        return kind.place(
            array,
            memory.Arrangement(
                tuple(draw.sample(range(ndim), ndim)), tuple(draw.choice((1, 1, -1, 2)) for _ in range(ndim))
            ),
        ).array

    if family.fold is None:
        options, source, old = (
            {"pad_value": 1},
            cases.random_bits(shape, family.dtype),
            np.zeros(cols, family.dtype),
        )
        function, arguments = pf.im2col, (family.kernel,)
    else:
        options, source = dict(family.fold), cases.random_values(cols, family.dtype, count)
        function, arguments, old = (
            pf.col2im,
            (shape, family.kernel),
            cases.random_values(shape, options.pop("dtype"), 1),
        )
        count = count if tables else int(np.prod(pf.plan(shape, family.kernel, **family.window).windows))
        each = family.batch * (family.form != "listed" and draw.random() < 0.5)
        for name, own in (("weights", family.kernel), ("window_weights", (*each, count)), ("bias", channels)):
            if options[name] not in (None, "hann"):
                tables[name] = (values.integers(0, 4, own) * values.choice((1, 0.7))).astype(
                    options.pop(name)
                )
    expected = function(
        source, *arguments, **tables, **options, **family.window, out=old.copy(), backend="reference"
    )
    placed = {name: place(table) if draw.random() < 0.7 else table for name, table in tables.items()}
    buffer, offset, strides = memory.Arrangement(steps=(1 + family.strided,) * old.ndim).lay(old)
    out = kind.wrap(buffer.copy(), offset, old.shape, strides, old.dtype)
    function(place(source), *arguments, **placed, **options, **family.window, out=out.array, backend=backend)
    written = np.array(out.buffer())
    got = np.ndarray(old.shape, old.dtype, written, offset, strides)
    selects = options.get("reduce") in ("max", "min")  # They need not tell the zeros apart.
    memory.assert_same_bits(
        *(each + 0 if selects and each.dtype.kind == "f" else each for each in (got, expected)),
        nans_alike=family.fold is not None,
    )
    got[...] = old
    assert np.array_equal(written, buffer), "bytes beside the result have changed"


def small_tiles():
    """So that small calls have many tiles, share slabs, stream, and fill a GPU's queue more than once."""
    stack = contextlib.ExitStack()
    stack.enter_context(mock.patch.multiple(cpu_fold, _TILE_BYTES=2**11, _WORDS=1))
    stack.enter_context(
        mock.patch.multiple(cpu_unfold, _WINDOW_BYTES=2**6, _ITEM_BYTES=2**9, _STREAMED_FROM=0)
    )
    stack.enter_context(mock.patch.multiple(cpu_unfold, _SMALL_WINDOW_BYTES=2**5, _BYTES_AHEAD=2**6))
    stack.enter_context(mock.patch.object(gpu_fold, "_QUEUE", 8))
    stack.enter_context(mock.patch.object(listing, "_MOST_SLABS", 2))
    return stack


@contextlib.contextmanager
def conditions(family, backend):
    level = random.Random(family.name).choice(["native", *target.runnable_levels()])
    tiles = small_tiles() if family.small_tiles else contextlib.nullcontext()
    with caching.uncached(), tiles, mock.patch.dict(os.environ, PATCHFOLD_CPU=level):
        yield


def _named(name, kernel, form, channels, fold=None, dtype="f4", batch=(2,), small_tiles=True, **window):
    window = {"layout": "patches", "channels_last": False} | window
    if fold is not None:
        tables = dict.fromkeys(("weights", "window_weights", "bias"))
        fold = {"dtype": np.dtype(dtype), "fill": 0} | tables | fold
    return Family(
        name, "numpy", kernel, window, batch, channels, form, np.dtype(dtype), fold, small_tiles=small_tiles
    )


_WEIGHTED = {"reduce": "mean", "weights": "hann", "window_weights": "float32", "bias": "float32"}
# One for each path through the kernels.
CALLS = {
    each.name: each
    for each in (
        _named("unfold-listed", (5, 5), "listed", 3),
        _named("unfold-long-rows", (2, 32), "each", 2, dtype="u1", pad_mode="reflect"),
        _named("unfold-last", (3, 2), "alike", 8, dtype="f2", channels_last=True, layout="rows"),
        _named("unfold-columns", (2, 2, 3), "alike", 2, dtype="c16", layout="columns", append_ones=True),
        _named("fold-listed", (5, 5), "listed", 19, {}),
        _named("fold-weighted", (8, 8), "each", 1, _WEIGHTED, small_tiles=False),
        _named("fold-last", (3, 2), "alike", 40, {"reduce": "max"}, "i2", channels_last=True, flip=True),
        _named("fold-wrapped", (4,), "alike", 2, {}, "c8", pad_mode="wrap", dilation=3, layout="columns"),
        _named("fold-grid", (3, 3), "grid", 2, _WEIGHTED, stride=2, padding="same"),
    )
}


def check_named(name, backend, kind="numpy"):
    call = CALLS[name]._replace(kind=kind)
    with caching.uncached(), small_tiles() if call.small_tiles else contextlib.nullcontext():
        check(call, ({1: (301,), 2: (19, 21), 3: (5, 6, 7)}[len(call.kernel)], 90), backend)


if __name__ == "__main__":
    print(devices.load(sys.argv[1]).status().detail)
    for each in sys.argv[2:] or CALLS:
        check_named(each, sys.argv[1])
        print(each, "ok")
