"""The CPU's schedules for "columns" with only a few windows in a row, as late feature maps have."""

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
