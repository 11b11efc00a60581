"""Every CPU schedule, on every vector width, at sizes around its tiles, between guard pages."""

import functools
import itertools
import random
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from support import cases, effort
from support.cases import examples, geometries, random_values
from support.cpu_schedules import check, forced, named
from support.memory import assert_same_bits, guarded_array

import patchfold as pf
from patchfold.codegen import runtime_args
from patchfold.codegen.cpu import target
from patchfold.core import decisions
from patchfold.devices.cpu import jit
from patchfold.devices.cpu import launch as cpu
from patchfold.operators.columns import fixed_sizes
from patchfold.operators.columns.cpu import backend
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.planning.tuning import Tuning
from patchfold.runtime import arguments

# Small enough that arrays of a few kilobytes are cut into tiles, streamed and read ahead.
SMALL = Tuning(
    small_tile=2048,
    tile=12288,
    tile_traffic=2**15,
    streaming=0,
    streamed_piece=0,
    scattered_piece=4,
    ordered_piece=32,
    stream=64,
    read_ahead=64,
    poor_tile=0,
    direct_taps=0,
    fixed_row=0,
    plain=False,
)
UNGROUPED = SMALL._replace(grouped_run=0)
DIRECT = UNGROUPED._replace(direct_taps=32)
FLAT = SMALL._replace(poor_tile=10**4)
CACHED = SMALL._replace(streaming=2**40)
GENERAL = Tuning(elementwise=True)


def transposes(across):
    """While staging or finishing: with a "plane", or with the phases if None."""

    def matches(schedule):
        found = schedule.stage.transposing if hasattr(schedule, "stage") else schedule.reorder
        return found is not None and (found.across and found.across.role) == across

    return matches


ROWS, LAST = {"layout": "rows"}, {"layout": "rows", "channels_last": True}
# The direction, the tuning, what the schedule must be, the channels, the kernel and the options.
SCHEDULES = {
    "lines": ("im2col", SMALL, named("UnfoldTiles", streaming=True, burst=False), 2, 3, {"padding": 1}),
    "phases": ("im2col", SMALL, named("UnfoldTiles", streaming=True), 1, 5, {"padding": 2, "stride": 2}),
    "bursts": ("im2col", SMALL, named("UnfoldTiles", burst=True), 37, 3, {"padding": 1, **ROWS}),
    "backward": ("im2col", SMALL, named("UnfoldTiles", burst=True), 2, 3, {"flip": True, **ROWS}),
    "depth": (
        "im2col",
        SMALL,
        named("UnfoldTiles", streaming=True),
        12,
        3,
        {"padding": 2, "pad_mode": "reflect", **LAST},
    ),
    "staged": ("im2col", CACHED, named("UnfoldTiles", streaming=False, stage=True), 2, 3, {"padding": 1}),
    "in-place": ("im2col", CACHED, named("UnfoldTiles", stage=False), 2, 2, {}),
    "lines-in-place": ("im2col", SMALL, named("UnfoldTiles", readable=True), 37, 2, {"stride": 2, **LAST}),
    "bursts-in-place": (
        "im2col",
        SMALL,
        named("UnfoldTiles", stage=False, burst=True),
        3,
        (3, 5),
        {"stride": 4, **ROWS},
    ),
    "split-planes": ("im2col", SMALL, transposes("plane"), 11, 2, {"padding": 1, "channels_last": True}),
    "split-phases": (
        "im2col",
        SMALL,
        transposes(None),
        1,
        (2, 9),
        {"stride": (2, 7), "padding": 4, "pad_mode": "wrap"},
    ),
    "flat-windows": (
        "im2col",
        FLAT,
        named("UnfoldFlat", whole_rows=True, streaming=True),
        2,
        (2, 5),
        {"stride": (2, 6), "padding": (1, 3)},
    ),
    "flat-pixels": (
        "im2col",
        FLAT,
        named("UnfoldFlat"),
        2,
        (3, 19),
        {"stride": (2, 8), "padding": (1, 9), "pad_mode": "reflect", "channels_last": True},
    ),
    "copy-each": ("im2col", GENERAL, named("UnfoldElementwise"), 2, 3, {"padding": 1}),
    "taps": ("col2im", SMALL, named("FoldTiles", fused=True, streaming=True), 2, 3, {"padding": 1}),
    "taps-apart": (
        "col2im",
        SMALL._replace(few_streams=0),
        named("FoldTiles", fused=True),
        2,
        3,
        {"padding": 1},
    ),
    "registers": ("col2im", DIRECT, named("FoldDirect"), 2, (3, 5), {"padding": 2, "stride": (1, 2)}),
    "short-rows": (
        "col2im",
        UNGROUPED,
        named("FoldTiles", bursts=True),
        3,
        4,
        {"padding": 2, "stride": 3, **ROWS},
    ),
    "many-taps": ("col2im", CACHED, named("FoldTiles", fused=True), 1, (2, 19), {"padding": 9}),
    "strided-taps": ("col2im", SMALL, named("FoldTiles", fused=True), 2, 4, {"padding": 3, "stride": 2}),
    "runs": (
        "col2im",
        SMALL,
        named("FoldTiles", fused=False, transposes=False),
        2,
        3,
        {"stride": 3, "padding": 1},
    ),
    "carry": (
        "col2im",
        UNGROUPED,
        named("FoldTiles", carry=True, transposes=False, recycles=False),
        3,
        3,
        {"padding": 1, **LAST},
    ),
    "ring": ("col2im", SMALL, named("FoldTiles", carry=True, recycles=True), 24, 3, {"padding": 1, **LAST}),
    "groups": (
        "col2im",
        SMALL,
        named("FoldTiles", group=True, carry=True),
        3,
        7,
        {"padding": 3, "stride": 4, **ROWS},
    ),
    "patches": ("col2im", SMALL, named("FoldTiles", transposes=True), 16, 3, {"padding": 1, **ROWS}),
    "ragged-patches": (
        "col2im",
        UNGROUPED,
        named("FoldTiles", transposes=True),
        13,
        (3, 5),
        {"padding": 1, **ROWS},
    ),
    "staged-pixels": (
        "col2im",
        UNGROUPED,
        named("FoldTiles", staging=True),
        1,
        (1, 5),
        {"padding": 1, **LAST},
    ),
    "staged-patches": (
        "col2im",
        UNGROUPED,
        named("FoldTiles", staging=True),
        50,
        3,
        {"padding": 1, "stride": 2, **ROWS},
    ),
    "small-pixels": ("col2im", UNGROUPED, lambda schedule: schedule.depth and schedule.run == 2, 2, 2, LAST),
    "merge-planes": ("col2im", SMALL, transposes("plane"), 11, 2, {"padding": 1, "channels_last": True}),
    "merge-phases": ("col2im", SMALL, transposes(None), 1, (2, 9), {"stride": (1, 7), "padding": 4}),
    "shifts": ("col2im", FLAT, named("FoldPhases"), 2, (3, 13), {"stride": (2, 6), "padding": (3, 7)}),
    "shifted-pixels": (
        "col2im",
        FLAT,
        lambda schedule: named("FoldPhases")(schedule) and schedule.axes[-1].phases.tile,
        37,
        (2, 5),
        {"stride": 3, "padding": 2, "channels_last": True},
    ),
    "joined-phases": (
        "col2im",
        SMALL,
        lambda schedule: schedule.reorder.joined,
        3,
        (2, 3),
        {"stride": (1, 5), "dilation": 2, "channels_last": True},
    ),
    "lone-entries": (
        "col2im",
        SMALL,
        named("FoldTiles", disjoint=True),
        3,
        3,
        {"stride": 4, "padding": 1, **ROWS},
    ),
    "blocks": ("col2im", SMALL, named("FoldBlocks", streaming=True), 2, (1, 8), {"stride": (1, 8), **ROWS}),
    "borders": (
        "col2im",
        SMALL._replace(thin_border=2**40),
        named("FoldElementwise"),
        2,
        3,
        {"padding": 2, "pad_mode": "symmetric"},
    ),
    "mirrored-taps": (
        "col2im",
        SMALL,
        named("FoldMirrors"),
        2,
        5,
        {"padding": 5, "stride": 2, "pad_mode": "reflect"},
    ),
    "mirrored-pixels": (
        "col2im",
        SMALL,
        named("FoldMirrors"),
        5,
        3,
        {"padding": 2, "pad_mode": "symmetric", **LAST},
    ),
    "scatter": ("col2im", SMALL, named("Scatter"), 2, 3, {"padding": 2, "stride": 2}),
    "gather-each": (
        "col2im",
        GENERAL,
        named("FoldElementwise"),
        2,
        3,
        {"padding": 2, "stride": 2, "dilation": 3},
    ),
}
# Around one, two and four vectors of any width, and around the tiles of SMALL.
SIZES = [(7, width) for width in (17, 31, 32, 33, 63, 64, 65, 127, 128, 129)]
SIZES += [(height, 40) for height in (11, 12, 13, 23, 24, 25, 77)] + [
    (4, width) for width in (511, 512, 513, 3100)
]
# Tiles are cut alike on every level, so the narrower ones need only the widths around their vectors.
FEW_SIZES = [(7, 31), (7, 32), (7, 33), (25, 40), (4, 513)]


def plan_of(name, height, width):
    _, _, _, channels, kernel, options = SCHEDULES[name]
    width *= 8 if name == "blocks" else 1
    shape = (2, height, width, channels) if options.get("channels_last") else (2, channels, height, width)
    return pf.plan(shape, kernel, **options)


def fold_of(name, plan):
    return functools.partial(plan.col2im, algorithm="scatter" if name == "scatter" else "auto")


def check_schedule(name, dtype, sizes):
    direction, tuning, is_meant, *_ = SCHEDULES[name]
    with forced(tuning) as schedules:
        for height, width in sizes:
            plan = plan_of(name, height, width)
            image, cols = random_values(plan.shape, dtype, 1), random_values(plan.cols_shape, dtype, 2)
            check(plan.im2col, image, cols) if direction == "im2col" else check(
                fold_of(name, plan), cols, image
            )
    assert any(map(is_meant, schedules))


@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.sampled
def test_schedule_around_its_tile_sizes(name, dtype):
    check_schedule(name, dtype, SIZES)


@pytest.mark.parametrize("level", ["avx2", "sse2"], indirect=True)
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("name", SCHEDULES)
@pytest.mark.sampled
def test_schedule_on_narrower_vectors(level, name, dtype):
    check_schedule(name, dtype, SIZES if effort.LONG else FEW_SIZES)


@pytest.mark.parametrize(
    "name", [name for name, entry in SCHEDULES.items() if entry[0] == "col2im" and name != "scatter"]
)
def test_schedule_with_the_whole_epilogue(name):
    with forced(SCHEDULES[name][1]):
        pairs = list(itertools.product([(25, 40), (4, 1100)], ["wola", "max"]))
        for (height, width), reduce in pairs if effort.LONG else pairs[1:3]:
            plan = plan_of(name, height, width)
            options = {
                "reduce": reduce,
                "bias": random_values((SCHEDULES[name][3],), "float32"),
                "saturate": True,
            }
            options |= {"weights": "hann", "accumulate": True} if reduce == "wola" else {}
            cols, old = (
                random_values(plan.cols_shape, "float32"),
                random_values(plan.shape, ml_dtypes.bfloat16),
            )
            check(
                lambda *args, plan=plan, options=options, **more: plan.col2im(
                    *args, **options, fill=0, **more
                ),
                cols,
                old,
            )


@pytest.mark.parametrize("dtype", ["float32", "float16", ml_dtypes.bfloat16, "uint8"])
@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "padding"),
    [
        ((3, 3), 1, 1, 1),
        ((4, 4), 2, 1, 1),
        ((2, 5), (3, 2), (1, 3), (0, 6)),
        ((2, 2), 2, 1, 0),
        ((7, 1), 1, 1, (3, 0)),
        ((1, 7), (1, 3), 1, (0, 3)),
        ((9, 9), (1, 4), 1, 4),
        ((2, 3, 3), (1, 2, 1), 1, 1),
        ((31,), 1, 1, 15),
        ((10,), 5, 1, 0),
        ((2, 5), 3, 1, (1, (28, 39))),
        ((3, 24), (2, 16), 1, (1, 13)),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_sums_in_registers_around_a_group_of_vectors(level, dtype, kernel, stride, dilation, padding):
    """Bytes are summed into 64 bits, of which a group would fill the writer's buffer twice."""
    with forced(DIRECT._replace(tile=2**16)) as schedules:
        for sizes in [(3, 7, 7), (2, 4, 16), (2, 3, 17), (2, 4, 64), (2, 3, 65), (2, 5, 256), (2, 3, 4099)]:
            shape = (2, 3, *sizes[-len(kernel) : -1], max(sizes[-1], kernel[-1]))
            plan = pf.plan(shape, kernel, stride=stride, dilation=dilation, padding=padding)
            image = random_values(shape, "uint64" if dtype == "uint8" else dtype)
            check(plan.col2im, random_values(plan.cols_shape, dtype), image)
    assert sum(map(named("FoldDirect"), schedules)) >= 2


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16, "uint8"])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"),
    [((3, 3), 2, 1), ((1, 2, 2), (1, 2, 2), 0), ((2, 3), (3, 2), ((4, 1), (5, 9))), ((3,), 2, 1)],
    ids=str,
)
@pytest.mark.sampled
def test_small_patches_of_rows_are_transposed_for_sums_in_registers(level, dtype, kernel, stride, padding):
    """The tiles cut the channels, the first axis, both or neither."""
    with forced(DIRECT._replace(poor_tile=10**4)) as schedules:
        for channels, *sizes in [
            (1, 2, 8, 10),
            (3, 3, 61, 24),
            (37, 2, 14, 14),
            (7, 2, 41, 35),
            (3, 1, 4, 301),
        ]:
            plan = pf.plan(
                (2, channels, *sizes[-len(kernel) :]), kernel, stride=stride, padding=padding, **ROWS
            )
            check(plan.col2im, random_values(plan.cols_shape, dtype), random_values(plan.shape, dtype))
    assert any(map(named("FoldDirect", stage=True), schedules))


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16, "int16"])
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "options"),
    [
        ((12, 12), 8, 2, ROWS),
        ((3, 14), (3, 14), 0, ROWS),
        ((2, 2, 9), (2, 1, 12), (0, 1, (15, 30)), ROWS),
        ((3, 7), (2, 10), ((6, 1), (0, 16)), ROWS),
        ((5, 5), 4, 2, LAST),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_longer_runs_of_rows_are_summed_where_they_lie(level, dtype, kernel, stride, padding, options):
    with forced(DIRECT._replace(poor_tile=10**4)) as schedules:
        for channels, *sizes in [(1, 2, 16, 17), (2, 3, 61, 45), (29, 2, 17, 16), (2, 2, 13, 131)]:
            sizes = sizes[-len(kernel) :]
            shape = (2, *sizes, channels) if options is LAST else (2, channels, *sizes)
            plan = pf.plan(shape, kernel, stride=stride, padding=padding, **options)
            check(plan.col2im, random_values(plan.cols_shape, dtype), random_values(shape, dtype))
    assert any(map(named("FoldDirect", patches=True, stage=False), schedules))


@pytest.mark.parametrize(
    ("dtype", "fold"),
    [
        ("float32", {}),
        ("float16", {"reduce": "mean"}),
        (ml_dtypes.bfloat16, {}),
        (ml_dtypes.bfloat16, {"reduce": "max"}),
        ("uint8", {"reduce": "mean"}),
        (">i2", {}),
        ("float64", {}),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    ("kernel", "stride", "padding", "options"),
    [
        ((3, 7, 7), (2, 4, 4), (1, 3, 3), ROWS),
        ((5, 5), (3, 1), ((0, 7), (6, 2)), ROWS),
        ((2, 2), 1, 0, ROWS),
        ((8,), 5, 0, ROWS),
        ((2, 24), (1, 8), (0, 8), ROWS),
        ((5, 7), 2, 3, {"pad_mode": "reflect", **ROWS}),
        ((4, 3), 2, 1, LAST),
    ],
    ids=str,
)
@pytest.mark.sampled
def test_short_runs_are_summed_in_groups(level, dtype, fold, kernel, stride, padding, options):
    """A row ends in a whole group, a shorter one or single windows, and the tiles cut every axis or none."""
    schedules = []
    for fixed_row, channels, *sizes in [
        (64, 1, 3, 9, 13),
        (0, 2, 7, 23, 16),
        (0, 2, 5, 11, 131),
        (0, 1, 3, 6, 2500),
    ]:
        sizes = sizes[-len(kernel) :]
        shape = (2, *sizes, channels) if options is LAST else (2, channels, *sizes)
        plan = pf.plan(shape, kernel, stride=stride, padding=padding, **options)
        cols, old = random_values(plan.cols_shape, dtype), random_values(shape, dtype)
        with forced(SMALL._replace(fixed_row=fixed_row, fixed_sizes=2**40, thin_border=0)) as ran:
            check(functools.partial(plan.col2im, **fold, **({"fill": 0} if fold else {})), cols, old)
        schedules += [getattr(each, "padded", each) for each in ran]
    assert any(map(named("FoldTiles", group=True), schedules))


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize("channels", [16, 21])
def test_a_large_tile_of_whole_patches_is_transposed_a_few_channels_at_a_time(channels, dtype):
    plan = pf.plan((2, channels, 41, 256), 3, stride=2, padding=1, **ROWS)
    row_of_windows = 128 * channels * 9 * np.dtype(dtype).itemsize
    with forced(DIRECT._replace(poor_tile=10**4, tile=5 * row_of_windows)) as schedules:
        check(plan.col2im, random_values(plan.cols_shape, dtype), random_values(plan.shape, dtype))
    assert schedules[-1].stage.channels < schedules[-1].planes[-1].tiling.tile == channels


@pytest.mark.parametrize("tuning", [SMALL, DIRECT], ids=["tiles", "direct"])
def test_sums_of_every_bfloat16_are_rounded_as_the_reference_does(level, tuning):
    """NaNs with all their bits set stay NaN, and so do sums of opposite infinities."""
    plan = pf.plan((1, 1, 2**16 + 1), (2,))
    every = np.arange(2**16, dtype=np.uint16)
    for others in (every[::-1], every ^ 0x8000, every - 0x0400):
        cols = np.stack([np.roll(every, -1), others])[None].view(ml_dtypes.bfloat16)
        with forced(tuning):
            check(plan.col2im, cols, np.zeros(plan.shape, cols.dtype))


@pytest.mark.parametrize("channels", [3, 4, 37, 401])
def test_lone_copies_of_a_burst_are_made_several_at_a_time(channels):
    plan = pf.plan((2, channels, 45), (3,), stride=2, padding=1, **ROWS)
    with forced(SMALL) as schedules:
        check(plan.im2col, random_values(plan.shape, "float16"), random_values(plan.cols_shape, "float16"))
    assert named("UnfoldTiles", burst=True, stage=True)(schedules[-1])


@pytest.mark.parametrize("before", range(5))
@pytest.mark.parametrize("options", [ROWS, LAST], ids=str)
@pytest.mark.sampled
def test_carried_rows_go_round_their_ring_wherever_the_windows_start(options, before):
    """The tiles have less than a stride of rows, one stride or several. The widest rows are cut."""
    with forced(SMALL) as schedules:
        for width in (9, 20, 60, 150, 900):
            shape = (2, 83, width, 7) if options is LAST else (2, 2, 83, width)
            plan = pf.plan(shape, (9, 5), stride=(4, 3), padding=((before, 3), (1, 1)), **options)
            check(plan.col2im, random_values(plan.cols_shape, "float32"), random_values(shape, "float32"))
    rings = list(filter(named("FoldTiles", carry=True, recycles=True), schedules))
    assert {each.prefetching.pace.jumps for each in rings if each.prefetching.pace} == {True, False}


@pytest.mark.parametrize("dtype", ["float32", "uint8"])
@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((2, 2, 70, 300), (4, 5), {"padding": (3, 2), "pad_value": 7, "stride": (2, 1)}),
        ((1, 1, 5, 33, 270), (2, 3, 2), {"padding": 1, "dilation": 2, "flip": True}),
    ],
)
@pytest.mark.sampled
def test_a_fresh_result_of_large_planes_is_written_in_order(level, dtype, shape, kernel, options):
    plan = pf.plan(shape, kernel, **options)
    image = random_values(shape, dtype)
    tuning = SMALL._replace(plain=True, fresh_row=256)
    with forced(tuning) as schedules, mock.patch.object(arguments, "FRESH_BYTES", 0):
        for at_end in (True, False):
            got = plan.im2col(guarded_array(image, at_end), backend="cpu")
            assert_same_bits(got, plan.im2col(image, backend="reference"), nans_alike=True)
        assert named("UnfoldPlain", in_order=True)(schedules[-1])
        plan.im2col(image, out=got, backend="cpu")
        assert named("UnfoldTiles")(schedules[-1])


@pytest.mark.parametrize(
    ("dtype", "fold"),
    [("float32", {}), ("float16", {"reduce": "wola", "weights": "hann"}), ("int16", {"reduce": "max"})],
)
@pytest.mark.parametrize(
    ("size", "kernel", "options"),
    [
        (140, 129, {}),
        (3000, 251, {"padding": 125, "flip": True}),
        (50, 128, {"padding": 64}),
        (400, 70, {"stride": 3, "dilation": 2, "padding": [(5, 9)]}),
    ],
)
@pytest.mark.sampled
def test_each_pass_of_a_long_kernel_visits_its_own_cells(level, dtype, fold, size, kernel, options):
    """With one plane, the first and last passes would load from beyond both ends of the columns."""
    for planes in (1, 3):
        plan = pf.plan((1, planes, size), (kernel,), **options)
        cols, old = random_values(plan.cols_shape, dtype), random_values(plan.shape, dtype)
        with forced(SMALL) as schedules:
            check(functools.partial(plan.col2im, **fold, fill=0), cols, old)
        assert schedules[-1].fused.is_long


@pytest.mark.parametrize(
    ("dtype", "fold"),
    [("float32", {}), ("float64", {"reduce": "wola", "weights": "hann"}), ("float32", {"reduce": "min"})],
)
@pytest.mark.parametrize(
    ("kernel", "options"),
    [((2, 8), {}), ((1, 19), {"padding": 9, "flip": True}), ((2, 35), {"stride": 2, "dilation": (1, 3)})],
)
@pytest.mark.sampled
def test_the_middle_of_a_row_needs_no_masks(level, dtype, fold, kernel, options):
    """The widths put the last window in each lane in turn, and the widest row is cut into tiles."""
    for width in (*range(210, 227), 3500):
        plan = pf.plan((1, 2, 3, width), kernel, **options)
        cols, old = random_values(plan.cols_shape, dtype), random_values(plan.shape, dtype)
        with forced(SMALL._replace(followed_stream=64)) as schedules:
            check(functools.partial(plan.col2im, **fold, fill=0), cols, old)
        assert schedules[-1].fused.skips_masks


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("float32", {}),
        ("float32", {"padding": 50, "flip": True}),
        ("float16", {"padding": [(3, 90)], "pad_mode": "reflect"}),
        ("uint8", {"padding": 64, "pad_value": 7}),
    ],
)
@pytest.mark.parametrize(("kernel", "stride"), [(100, 40), (128, 32), (38, 37)])
@pytest.mark.sampled
def test_frames_are_transposed_once_for_all_their_shifts(level, dtype, options, kernel, stride):
    """The second size of tile cuts the phases too."""
    plan = pf.plan((2, 1, 4001), (kernel,), stride=stride, **options)
    image, old = random_values(plan.shape, dtype), random_values(plan.cols_shape, dtype)
    for tile in (2**15, 600):
        with forced(SMALL._replace(tile=tile, small_tile=tile, wide_stride=0)) as schedules:
            check(plan.im2col, image, old)
        shifts = schedules[-1].shifts
        assert (shifts.kernel, shifts.stride) == (kernel, stride)
    assert schedules[-1].levels[shifts.level].tiling.tile is not None


@pytest.mark.parametrize(
    ("dtype", "fold"),
    [
        ("float32", {}),
        ("uint8", {"reduce": "mean"}),
        ("float16", {"reduce": "wola", "weights": "hann"}),
        ("float64", {"flip": True}),
    ],
)
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(100, 40, 50), (128, 32, 0), (35, 37, 80)])
@pytest.mark.sampled
def test_frames_are_summed_before_they_are_transposed(level, dtype, fold, kernel, stride, padding):
    """The second size of tile cuts the phases too. Flipped taps descend, and are transposed first."""
    fold = dict(fold)
    plan = pf.plan((2, 1, 4001), (kernel,), stride=stride, padding=padding, flip=fold.pop("flip", False))
    cols, old = random_values(plan.cols_shape, dtype), random_values(plan.shape, dtype)
    for tile in (2**15, 1200):
        with forced(FLAT._replace(tile=tile)) as schedules:
            check(functools.partial(plan.col2im, **fold, fill=0), cols, old)
        assert named("FoldPhases", frames=dtype != "float64")(schedules[-1])


@pytest.mark.parametrize(("width", "staged"), [(64, True), (66, False)])
def test_channels_that_share_cache_sets_are_staged(width, staged):
    plan = pf.plan((1, 24, 32, width), 2, stride=2, **ROWS)
    with forced(SMALL) as schedules:
        check(plan.im2col, random_values(plan.shape, "float16"), random_values(plan.cols_shape, "float16"))
    assert named("UnfoldTiles", stage=staged)(schedules[-1])


@pytest.mark.parametrize("tuning", [SMALL, DIRECT], ids=["tiles", "direct"])
def test_the_first_sizes_with_short_rows_are_compiled_in_for_any_batch(tuning):
    fixed_sizes._sizes.cache_clear()
    with forced(tuning._replace(fixed_row=64, fixed_sizes=2)) as schedules:
        for batch, width in [(20, 27), (20, 29), (20, 31), (20, 200), (30, 27)]:
            plan = pf.plan((batch, 2, 19, width), 3, stride=2, padding=1)
            image, cols = (
                random_values(plan.shape, "float16", 1),
                random_values(plan.cols_shape, "float16", 2),
            )
            check(plan.im2col, image, cols)
            check(plan.col2im, cols, image)
    for sizes in (
        [each.stage.axes[-1].size for each in schedules[::4]],
        [getattr(each, "sums", each).axes[-1].shape.size for each in schedules[2::4]],
    ):
        assert [not isinstance(size, runtime_args.RuntimeArg) for size in sizes] == [1, 1, 0, 0, 1]
    assert runtime_args.split(schedules[-1])[0] == runtime_args.split(schedules[2])[0]


@pytest.mark.parametrize("dtype", ["uint8", "float16", "float32", "float64"])
@pytest.mark.sampled
def test_transposing_between_the_channel_orders(level, dtype):
    with forced(SMALL) as schedules:
        for width, channels in [(3, 40), (33, 17), (70, 3)]:
            plan = pf.plan((2, 3, width, channels), 2, padding=1, **LAST)
            planar = np.moveaxis(guarded_array(random_values((2, channels, 3, width), dtype), True), 1, -1)
            cols = plan.im2col(planar)
            assert_same_bits(cols, plan.im2col(planar, backend="reference"))
            expected = plan.col2im(cols, reduce="mean", backend="reference")
            assert_same_bits(plan.col2im(cols, planar, reduce="mean"), expected)
    assert {type(each).__name__ for each in schedules if transposes("plane")(each)} == {
        "UnfoldTiles",
        "FoldTiles",
    }


@pytest.mark.parametrize(
    ("dtype", "reduce", "tuning"),
    [
        ("float32", "wola", SMALL),
        ("uint8", "mean", CACHED),
        ("float16", "sum", SMALL),
        ("float64", "mean", SMALL),
    ],
)
@pytest.mark.parametrize("channels", [2, 3, 5, 16, 19])
@pytest.mark.sampled
def test_weighted_rows_of_pixels(level, dtype, reduce, tuning, channels):
    with forced(tuning._replace(tile=2**15)) as schedules:
        for kernel, stride in [(21, 6), (70, 33), (300, 310)]:
            shape = (2, 4, 2 * kernel + 9, channels)
            plan = pf.plan(shape, (2, kernel), stride=(1, stride), padding=(0, 5), **LAST)
            image, cols = random_values(shape, dtype, 1), random_values(plan.cols_shape, dtype, 2)
            table = np.random.default_rng(3).random((2, 2 * kernel), np.float32).round(1)
            for weights in (table[:, :kernel].copy(), table[:, ::-2]):
                check(functools.partial(plan.col2im, reduce=reduce, weights=weights, fill=0), cols, image)
    runs = {each.run for each in schedules if named("FoldTiles", depth=True)(each)}
    assert max(runs) == (2 if channels <= 16 else 1)


@pytest.mark.parametrize(("dtype", "reduce"), [("float32", "sum"), ("uint8", "mean"), ("float64", "max")])
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(11, 5, 5), (5, 6, 2), (40, 40, 0)])
@pytest.mark.sampled
def test_rows_of_few_windows(level, dtype, reduce, kernel, stride, padding):
    with forced(SMALL._replace(tile=2**16)) as schedules:
        for windows in (3, 4, 7, 16, 17):
            width = (windows - 1) * stride + kernel - 2 * padding + 1
            plan = pf.plan((2, 2, 19, width), (2, kernel), stride=(3, stride), padding=(1, padding))
            image, cols = random_values(plan.shape, dtype, 1), random_values(plan.cols_shape, dtype, 2)
            check(plan.im2col, image, cols)
            check(functools.partial(plan.col2im, reduce=reduce, fill=0), cols, image)
    rows = [each.axes[-1].shape.windows for each in schedules if named("FoldTiles")(each)]
    assert [isinstance(count, runtime_args.RuntimeArg) for count in rows[-4:]] == [False, False, True, True]


@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("uint8", {"reduce": "mean"}),
        ("int16", {"reduce": "mean", "weights": "hann"}),
        ("float16", {"reduce": "wola", "weights": "gaussian"}),
        ("float64", {}),
    ],
)
@pytest.mark.parametrize(("kernel", "stride"), [((2, 3, 4), (3, 2, 9)), ((8, 8), 8), ((301,), 100)])
@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.sampled
def test_flat_windows_with_gaps_and_overlaps(level, dtype, options, kernel, stride, channels_last):
    """The second size of tile cuts the phases too."""
    sizes = [taps * 3 + 26 for taps in kernel]
    shape = (2, *sizes, 3) if channels_last else (2, 3, *sizes)
    plan = pf.plan(shape, kernel, stride=stride, padding=1, channels_last=channels_last)
    image, cols = random_values(shape, dtype, 1), random_values(plan.cols_shape, dtype, 2)
    for tile in (2**16, 1500):
        with forced(FLAT._replace(tile=tile, poor_tile=10**6)) as schedules:
            check(plan.im2col, image, cols)
            check(functools.partial(plan.col2im, **options, fill=0), cols, image)
        assert named("FoldPhases")(schedules[-1])


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize(
    ("width", "stride", "padding"), [(7, 1, 0), (5, 1, 1), (8, 2, 0), (9, 30, 0), (4, 3, (0, 4))], ids=str
)
def test_rows_of_one_window_run_on_into_each_other(width, stride, padding, channels_last):
    shape = (2, 90, width, 2) if channels_last else (2, 2, 90, width)
    plan = pf.plan(shape, (3, 7), stride=(2, stride), padding=(1, padding), channels_last=channels_last)
    image, cols = random_values(shape, "float32", 1), random_values(plan.cols_shape, "float32", 2)
    with forced(FLAT) as schedules:
        check(plan.im2col, image, cols)
        check(plan.col2im, cols, image)
    assert named("FoldPhases")(schedules[-1])


@pytest.mark.parametrize("fold", [{}, {"reduce": "mean", "weights": "hann"}], ids=str)
@pytest.mark.parametrize("stride", [1, 2, (3, 7)], ids=str)
@pytest.mark.parametrize(
    ("channels", "options"), [(3, ROWS), (3, LAST), (9, LAST), (9, {"channels_last": True})], ids=str
)
@pytest.mark.sampled(each="options")
def test_a_kernel_of_one_column_still_goes_along_the_rows(channels, options, stride, fold):
    shape = (2, 23, 61, channels) if options.get("channels_last") else (2, channels, 23, 61)
    plan = pf.plan(shape, (5, 1), stride=stride, padding=(2, 0), **options)
    image, cols = random_values(shape, "float32", 1), random_values(plan.cols_shape, "float32", 2)
    with forced(SMALL) as schedules:
        check(plan.im2col, image, cols)
        check(functools.partial(plan.col2im, **fold, fill=0), cols, image)
    assert schedules[-1].row_axis == 1


@pytest.mark.parametrize(
    ("dtype", "fold"), [("uint8", {"reduce": "mean"}), ("float16", {"reduce": "wola", "weights": "hann"})]
)
@pytest.mark.parametrize(("kernel", "stride", "padding"), [(2, 2, 0), (3, 3, 1), (2, 4, 3)])
@pytest.mark.sampled
def test_tiny_lone_runs_are_staged(dtype, fold, kernel, stride, padding):
    plan = pf.plan((2, 5, 9, 203), kernel, stride=stride, padding=padding, **ROWS)
    cols, old = random_values(plan.cols_shape, dtype), random_values(plan.shape, dtype)
    with forced(SMALL) as schedules:
        check(functools.partial(plan.col2im, **fold, fill=0), cols, old)
    assert named("FoldTiles", staging=True, disjoint=True)(schedules[-1])


@pytest.mark.parametrize(
    ("dtype", "fold"), [("float32", {}), ("float32", {"weights": "hann"}), ("uint8", {"reduce": "mean"})]
)
@pytest.mark.parametrize("layout", ["columns", "patches"])
@pytest.mark.parametrize(("kernel", "stride"), [((3, 4), 1), ((5, 3), (2, 3)), ((2, 3, 3), 2)], ids=str)
@pytest.mark.sampled
def test_columns_with_their_axes_reversed_keep_the_order_of_sums(kernel, stride, layout, dtype, fold):
    plan = pf.plan((1, 1, *(17, 23, 11)[: len(kernel)]), kernel, stride=stride, padding=1, layout="patches")
    image, cols = random_values(plan.shape, dtype, 1), random_values(plan.cols_shape, dtype, 2)
    windows, taps = range(len(kernel), 0, -1), range(cols.ndim - 1, cols.ndim - 1 - len(kernel), -1)
    order = [0, len(kernel) + 1, *([*taps, *windows] if layout == "columns" else [*windows, *taps])]
    cols = cols.transpose(order).copy().transpose(np.argsort(order))
    with forced(SMALL) as schedules:
        expected = plan.col2im(cols, **fold, backend="reference")
        assert_same_bits(plan.col2im(cols, **fold, backend="cpu"), expected, nans_alike=True)
        assert_same_bits(plan.im2col(image, out=cols, backend="cpu"), plan.im2col(image, backend="reference"))
    assert [type(each).__name__ for each in schedules] == ["FoldTiles", "UnfoldTiles"]


def test_fused_taps_prefetch_the_next_channel_if_it_lies_between_them():
    plan = pf.plan((2, 3943, 35), (48,), channels_last=True)
    cols, old = random_values(plan.cols_shape, "float16"), random_values(plan.shape, "float16")
    with forced(Tuning(streaming=0)) as schedules:
        check(plan.col2im, cols, old)
    assert schedules[-1].prefetching.distance == cols.strides[1]


@pytest.mark.parametrize(("dtype", "extreme"), [("uint8", 255), ("int8", -128), ("bool", True)])
@pytest.mark.parametrize("taps", [128, 129, 255, 256, 257])
@pytest.mark.sampled
def test_sums_of_bytes_at_the_end_of_16_bits(dtype, extreme, taps):
    plan = pf.plan((600,), taps)
    cols = np.full(plan.cols_shape, extreme, dtype)
    assert plan.col2im(cols, backend="cpu")[300] == taps * extreme
    assert (plan.col2im(cols, reduce="mean", backend="cpu") == extreme).all()


@pytest.mark.parametrize("dtype", ["uint8", "int8", "bool"])
@pytest.mark.parametrize("rank", [1, 2, 4])
@pytest.mark.sampled
def test_means_of_bytes_by_halving_round_ties_to_even(level, rank, dtype):
    """The last element of each axis is not reached, and two channels hold the type's extremes."""
    plan = pf.plan((3, *[6] * (rank - 1), 30), (3,) * rank, stride=2)
    cols = random_values(plan.cols_shape, dtype)
    extremes = (False, True) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    cols[: 3**rank], cols[3**rank : 2 * 3**rank] = extremes
    with forced(SMALL) as schedules:
        check(functools.partial(plan.col2im, reduce="mean", fill=0), cols, random_values(plan.shape, dtype))
    assert schedules[-1].types.arithmetic.halvings == rank


@pytest.mark.parametrize("pad_mode", ["edge", "reflect", "symmetric", "wrap"])
@pytest.mark.parametrize("options", [{"stride": 2}, {"stride": 3, "dilation": 2, **ROWS}, LAST])
@pytest.mark.sampled
def test_mirrors_of_cut_and_whole_axes(pad_mode, options):
    """Some paddings are wider than the image, which then repeats several times."""
    with forced(SMALL) as schedules:
        for height, width in [(4, 40), (70, 5), (23, 24), (5, 900)]:
            shape = (2, height, width, 3) if options is LAST else (2, 3, height, width)
            plan = pf.plan(shape, (3, 4), padding=((9, 2), (3, 11)), pad_mode=pad_mode, **options)
            check(plan.col2im, random_values(plan.cols_shape, "float32"), random_values(shape, "float32"))
    cuts = {
        axis.tiling.tile is None for each in filter(named("FoldMirrors"), schedules) for axis in each.axes
    }
    assert cuts == {True, False}


@pytest.mark.parametrize("options", [{}, {"stride": 4}, ROWS])
def test_code_does_not_grow_with_the_taps(options):
    def lines(taps):
        plan = pf.plan((1, 1, 40 * taps), (taps,), padding=1, **options)
        with forced(Tuning(plain=False)) as schedules:
            plan.col2im(plan.im2col(np.ones(plan.shape, np.float32)))
        return np.array(
            [
                cpu.generate(runtime_args.split(each)[0], target.native(), ColumnsFrame, 4).count("\n")
                for each in schedules
            ]
        )

    assert (np.maximum(lines(63), lines(255)) < 2 * lines(15)).all()


@pytest.mark.parametrize(
    ("shape", "kernel", "options"),
    [
        ((1, 1, 30_001, 40), (30_000, 2), ROWS),
        ((1, 1, 20, 9000), (2, 3), {"padding": (1, 9000), "pad_mode": "edge"}),
    ],
)
def test_a_huge_patch_or_padding_keeps_scratch_and_work_small(shape, kernel, options):
    plan = pf.plan(shape, kernel, **options)
    with forced(Tuning()) as schedules:
        assert plan.col2im(np.ones(plan.cols_shape, np.float32)).sum() == np.prod(plan.cols_shape)
    assert not any(named("FoldMirrors")(each) or getattr(each, "staging", None) for each in schedules)


@pytest.mark.parametrize(
    ("kernel", "stride", "dilation", "padding"),
    [(3, 2, 2, 1), (2, 3, 6, ((4, 0), (2, 7))), (1, 4, 1, 3), (3, 40, 5, 0)],
)
@pytest.mark.parametrize(
    ("dtype", "fold", "options"),
    [("float32", {}, {}), ("uint8", {"reduce": "mean"}, LAST), ("float16", {"reduce": "min"}, ROWS)],
)
def test_slices_that_nothing_reaches_are_zero(kernel, stride, dilation, padding, dtype, fold, options):
    with forced(SMALL):
        for height, width in [(23, 35), (24, 13), (25, 16)]:
            shape = (2, height, width, 70) if options is LAST else (2, 3, height, width)
            plan = pf.plan(shape, kernel, stride=stride, dilation=dilation, padding=padding, **options)
            cols, old = random_values(plan.cols_shape, dtype), random_values(shape, dtype)
            check(functools.partial(plan.col2im, **fold, fill=0), cols, old)


@pytest.mark.parametrize("fold", [{"bias": [1, 2, 3]}, {"accumulate": True}], ids=str)
def test_slices_that_nothing_reaches_still_get_their_addends(fold):
    plan = pf.plan((3, 23, 35), (3, 3), stride=3, dilation=3)
    cols, old = random_values(plan.cols_shape, "float32"), random_values(plan.shape, "float32")
    with forced(SMALL):
        check(functools.partial(plan.col2im, **fold, fill=0), cols, old)


def test_clearing_leaves_the_holes_of_a_strided_result_alone():
    plan = pf.plan((3, 23, 35), (3, 3), stride=3, dilation=3)
    cols, wide = random_values(plan.cols_shape, "float32"), np.ones((3, 23, 40), np.float32)
    with forced(SMALL):
        plan.col2im(cols, out=wide[..., :35], backend="cpu")
    assert_same_bits(wide[..., :35], plan.col2im(cols, backend="reference"), nans_alike=True)
    assert (wide[..., 35:] == 1).all()


def test_a_strided_row_of_few_channels_is_added_in_runs_of_pixels():
    plan = pf.plan((1, 20, 200, 4), 4, stride=2, **LAST)
    with forced(SMALL) as schedules:
        check(plan.col2im, random_values(plan.cols_shape, "float32"), random_values(plan.shape, "float32"))
    assert schedules[0].run == 2


def test_divisors_serve_every_tile_of_a_cut_depth():
    plan = pf.plan((1, 5, 5, 1300), 3, **LAST)
    with forced(SMALL) as schedules:
        cols, old = random_values(plan.cols_shape, "float32"), random_values(plan.shape, "float32")
        for _ in range(10):  # The fault would need a thread to start on a short tile.
            check(lambda *args, **more: plan.col2im(*args, reduce="mean", **more), cols, old)
    assert schedules[0].planes[-1].tiling.tile is not None


@pytest.mark.parametrize(
    ("tuning", "options", "fold", "note"),
    [
        (Tuning(), {"stride": 2}, {}, "not FoldPlain: the rows are too short"),
        (CACHED, {}, {}, "not UnfoldFlat: the image and the columns total less than"),
        (FLAT, {"stride": 2}, {}, "not UnfoldFlat: the stride along a row is less than 3"),
        (SMALL, {}, {}, "not FoldBlocks: the windows do not tile the image exactly"),
        (DIRECT, {}, {"reduce": "mean"}, "not FoldDirect: it does only plain sums"),
        (FLAT, {"stride": (1, 3)}, {"reduce": "max"}, "not FoldPhases: it does not support max"),
        (Tuning(thin_border=99), {"padding": 1, "pad_mode": "wrap"}, {}, "not FoldMirrors: the border is"),
        (SMALL, {}, {"algorithm": "gcd"}, 'not FoldTiles: algorithm="gcd" asks for a classic kernel'),
    ],
)
def test_planners_say_why_they_turn_a_schedule_down(tuning, options, fold, note):
    plan = pf.plan((2, 2, 12, 39), 3, **options)
    image = np.ones(plan.shape, np.float32)
    with forced(tuning) as schedules, decisions.recorded() as notes:
        plan.col2im(plan.im2col(image), out=image, **fold)
    assert any(each.startswith(note) for each in notes)
    assert not any(each.startswith(f"not {type(ran).__name__}:") for each in notes for ran in schedules)


def test_random_calls_with_tiny_tiles(level):
    @examples(12)
    @given(geometries())
    def run(case):
        rng = random.Random(case.seed)
        tuning = rng.choice([SMALL, CACHED])._replace(
            small_tile=rng.choice([64, 600]), tile=rng.choice([600, 3000, 12288])
        )
        cols_type, image_type, options = cases.fold_options(rng, case, cases.FOLDABLE)
        plan = case.plan
        cols = random_values(plan.cols_shape, cols_type, 1)
        with forced(tuning):
            check(plan.im2col, random_values(case.shape, cols_type), cols)
            check(
                lambda *args, **more: plan.col2im(*args, **options, **more),
                cols,
                random_values(case.shape, image_type),
            )

    run()


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.uint8])
def test_conversions_on_every_level(level, dtype):
    """Every half, and every exponent of a float32 with its rounding ties."""
    plan = pf.plan((2**18,), 1)
    singles = (np.arange(2**18, dtype=np.uint32) << 14 | np.arange(2**18, dtype=np.uint32) % 5 << 11).view(
        np.float32
    )
    narrow = np.arange(2**18).astype(f"u{np.dtype(dtype).itemsize}").view(dtype)
    with forced(Tuning()):
        check(plan.col2im, singles[None], narrow)
        check(plan.col2im, narrow[None], singles)


@pytest.mark.parametrize(
    "other",
    [
        target.Target("aarch64-unknown-linux-gnu", "generic", "", 16, True),
        target.Target("aarch64-unknown-linux-gnu", "generic", "", 16, True, quick=True),
        pytest.param(target.x86("avx512"), marks=pytest.mark.slow),
    ],
    ids=lambda other: other.cpu + "-quick" * other.quick,
)
def test_every_schedule_compiles_for_other_processors(other, monkeypatch):
    calls = ("\tbl\t", "\tcall")
    for name, (direction, tuning, *_) in SCHEDULES.items():
        plan = plan_of(name, 25, 40)
        with forced(tuning) as schedules, monkeypatch.context() as patch:
            planner = backend.choice.plan
            patch.setattr(
                backend.choice,
                "plan",
                lambda problem, _, tuning, planner=planner: planner(problem, other, tuning),
            )
            patch.setattr(cpu, "_kernel", lambda template, *_: (mock.Mock(), template))
            patch.setattr(
                cpu.CpuLaunch,
                "__call__",
                lambda part, *_, schedules=schedules: schedules.append(part.schedule),
            )
            (plan.im2col if direction == "im2col" else fold_of(name, plan))(
                np.ones(plan.shape if direction == "im2col" else plan.cols_shape, np.float16)
            )
        code = jit.assembly(cpu.generate(runtime_args.split(schedules[0])[0], other, ColumnsFrame, 4), other)
        assert "ret" in code
        assert not any(call in code for call in calls), (
            f"{name} calls a library that the linker does not have"
        )
