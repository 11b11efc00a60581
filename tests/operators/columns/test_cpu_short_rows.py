"""The CPU's schedules for "columns" with only a few windows in a row, as late feature maps have."""

import functools

import ml_dtypes
import pytest
from support.cases import random_values
from support.cpu_schedules import check, forced, named

import patchfold as pf
from patchfold.codegen import runtime_args
from patchfold.operators.columns import fixed_sizes
from patchfold.operators.columns.cpu.planning.tuning import Tuning

WINDOWS = [(3, 1, 1), (3, 2, 1), (6, 4, 1), (7, 7, 0), (14, 8, 3), (24, 16, 4)]


def check_both(shape, dtype, kernel, stride, padding):
    plan = pf.plan(shape, kernel, stride=stride, padding=padding)
    image, cols = random_values(shape, dtype, 1), random_values(plan.cols_shape, dtype, 2)
    check(plan.im2col, image, cols)
    check(plan.col2im, cols, image)


@pytest.mark.parametrize("dtype", ["float32", ml_dtypes.bfloat16])
@pytest.mark.parametrize(("kernel", "stride", "padding"), WINDOWS)
@pytest.mark.parametrize("fixed_row", [0, 64])
@pytest.mark.sampled
def test_two_or_three_windows_in_a_row_are_summed_in_registers(
    level, dtype, kernel, stride, padding, fixed_row
):
    fixed_sizes._sizes.cache_clear()
    sides = [(windows - 1) * stride + kernel - 2 * padding for windows in (2, 3)]
    with forced(Tuning(streaming=0, fixed_row=fixed_row)) as schedules:
        for spatial in (sides, sides[::-1]):
            check_both((3, 17, *spatial), dtype, kernel, stride, padding)
            assert named("FoldDirect")(schedules[-1])


@pytest.mark.parametrize("dtype", ["uint8", "float16"])
@pytest.mark.parametrize(("side", "kernel"), [(14, 4), (21, 7), (42, 3)])
def test_small_planes_of_abutting_windows_are_transposed_whole(dtype, side, kernel):
    plan = pf.plan((3, 17, side, side), kernel, stride=kernel)
    with forced(Tuning(streaming=0)) as schedules:
        check(plan.im2col, random_values(plan.shape, dtype, 1), random_values(plan.cols_shape, dtype, 2))
    assert named("UnfoldFlat")(schedules[-1])


@pytest.mark.parametrize(
    ("dtype", "options"), [("float16", {}), ("uint8", {"reduce": "mean", "weights": "hann"}), ("float32", {})]
)
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(64, 48, 0), (43, 41, 0), (56, 35, 40), (33, 40, 0)]
)
@pytest.mark.sampled
def test_a_few_large_windows_are_transposed_along_their_taps(level, dtype, options, kernel, stride, padding):
    with forced(Tuning(streaming=0, poor_tile=10**4)) as schedules:
        for windows in ((1, 3), (2, 3), (3, 3)):
            sides = [max(1, (count - 1) * stride + kernel - 2 * padding) for count in windows]
            plan = pf.plan((1, 2, *sides), kernel, stride=stride, padding=padding)
            fold = functools.partial(plan.col2im, dtype=dtype, fill=0, **options)
            check(fold, random_values(plan.cols_shape, dtype), random_values(plan.shape, dtype))
    assert any(map(named("FoldPhases", by_taps=True), schedules))


def test_flat_windows_compile_in_their_first_sizes():
    fixed_sizes._sizes.cache_clear()
    with forced(Tuning(streaming=0, fixed_sizes=1)) as schedules:
        for side in (64, 80):
            check_both((2, 3, side, side), "float32", 24, 16, 4)
    sizes = [each.axes[0].size for each in schedules if named("UnfoldFlat")(each)]
    assert [isinstance(size, runtime_args.RuntimeArg) for size in sizes] == [False, False, True, True]


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ((1, 4, 64, 64), ["UnfoldTiles", "FoldTiles"]),
        ((1, 60, 64, 64), ["UnfoldFlat", "FoldDirect"]),
        ((1, 8, 64, 480), ["UnfoldTiles", "FoldTiles"]),
    ],
)
def test_short_rows_leave_the_tiles_from_a_few_megabytes(shape, expected):
    with forced(Tuning()) as schedules:
        check_both(shape, "float32", 24, 16, 4)
    assert [type(each).__name__ for each in schedules[::2]] == expected
