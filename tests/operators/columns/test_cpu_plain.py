"""The CPU's kernels for small problems in "columns", on every vector width and between guard pages."""

import random

import ml_dtypes
import numpy as np
import pytest
from support.cases import random_values
from support.cpu_schedules import check, forced, named
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.codegen import runtime_args
from patchfold.operators.columns.cpu.planning.tuning import Tuning
from patchfold.runtime import arguments

TYPES = ["float32", "float16", ml_dtypes.bfloat16, "float64", "uint8", "complex128"]


def random_plan(rng, dtype):
    rank = rng.choice([1, 2, 2, 3])
    kernel = (*(rng.randint(1, 4) for _ in range(rank - 1)), rng.choice([2, 3, 5, 8]))
    stride = (*(rng.randint(1, 3) for _ in range(rank - 1)), rng.choice([1, 1, 2, 2, 3, 4]))
    dilation = [rng.choice([1, 1, 2, 3]) for _ in range(rank)]
    padding = [(rng.choice([0, 1, 2, 4]), rng.choice([0, 1, 3])) for _ in range(rank)]
    windows = max(32, 128 // np.dtype(dtype).itemsize) + rng.choice([0, 1, 7, 8, 9, 40])
    heights = [rng.choice([10, 11, 35, 67][: 2 + 2 * (rank == 2)]) for _ in range(rank - 1)]
    width = windows * stride[-1] + (kernel[-1] - 1) * dilation[-1] + rng.randint(0, 3)
    options = {"stride": stride, "dilation": dilation, "padding": padding, "pad_value": rng.choice([0, 3])}
    return pf.plan((rng.randint(1, 2), rng.randint(1, 2), *heights, width), kernel, **options)


@pytest.mark.parametrize("dtype", TYPES, ids=lambda each: np.dtype(each).name)
@pytest.mark.usefixtures("level")
def test_random_windows_over_long_rows(dtype):
    rng = random.Random(str(dtype))
    with forced(Tuning()) as schedules:
        for _ in range(8):
            plan = random_plan(rng, dtype)
            image, cols = random_values(plan.shape, dtype, 1), random_values(plan.cols_shape, dtype, 2)
            check(plan.im2col, image, cols)
            if np.dtype(dtype).kind not in "uc":
                check(plan.col2im, cols, image)
    assert any(map(named("UnfoldPlain"), schedules))
    assert any(map(named("FoldPlain"), schedules)) == (np.dtype(dtype).kind not in "uc")


@pytest.mark.parametrize("dtype", TYPES[:-1], ids=lambda each: np.dtype(each).name)
@pytest.mark.usefixtures("level")
@pytest.mark.sampled
def test_a_wide_stride_is_transposed_straight_into_the_result(dtype):
    rng = random.Random(str(dtype))
    for taps, stride, windows in [(16, 16, 14), (14, 14, 33), (3, 3, 70), (11, 4, 5), (2, 2, 17), (5, 9, 4)]:
        width = (windows - 1) * stride + taps + rng.randrange(stride)
        options = {"stride": (rng.randint(1, 3), stride), "padding": (rng.randint(0, 2), 0), "pad_value": 3}
        plan = pf.plan((2, 2, rng.choice([7, 70]), width), (3, taps), **options)
        with forced(Tuning()) as schedules:
            check(plan.im2col, random_values(plan.shape, dtype, 1), random_values(plan.cols_shape, dtype, 2))
        assert [named("UnfoldPlain", micro=True)(each) for each in schedules] == [True, True]


@pytest.mark.parametrize(
    ("stride", "last_cache", "matches"),
    [
        (8, 2**20, named("UnfoldPlain", micro=True)),
        (8, 2**16, named("UnfoldTiles", streaming=True)),
        (1, 2**22, named("UnfoldTiles", streaming=False, prefetches=False, writes_ahead=True)),
        (1, 2**20, named("UnfoldTiles", streaming=True)),
    ],
)
def test_a_large_problem_is_streamed_unless_the_last_cache_holds_it(stride, last_cache, matches):
    plan = pf.plan((1, 1, 48, 256), 8, stride=stride)
    with forced(Tuning(streaming=0, last_cache=last_cache)) as schedules:
        check(plan.im2col, random_values(plan.shape, "float32"), np.ones(plan.cols_shape, np.float32))
    assert [matches(each) for each in schedules] == [True, True]


def test_a_large_fresh_result_is_transposed_into_too(monkeypatch):
    monkeypatch.setattr(arguments, "FRESH_BYTES", 0)
    image = random_values((2, 1, 48, 256), "float32")
    with forced(Tuning(streaming=0)) as schedules:
        assert_same_bits(pf.im2col(image, 8, stride=8), pf.im2col(image, 8, stride=8, backend="reference"))
    assert [named("UnfoldPlain", micro=True, in_order=False)(each) for each in schedules] == [True]


def test_entries_of_other_windows_never_reach_a_sum():
    plan = pf.plan((1, 1, 3, 80), 3, stride=2, padding=1)
    for window in (0, 39, 40, 79):
        cols = np.zeros(plan.cols_shape, np.float32)
        cols[..., window] = np.nan
        with forced(Tuning()) as schedules:
            check(plan.col2im, cols, np.ones(plan.shape, np.float32))
        assert all(map(named("FoldPlain"), schedules))


@pytest.mark.parametrize(
    "view", [lambda x: x[::-1], lambda x: x[:, ::-1], lambda x: np.broadcast_to(x[:, :1], x.shape)]
)
def test_views_whose_rows_are_whole(view):
    plan = pf.plan((2, 3, 6, 70), 3, padding=1)
    image, cols = (view(random_values(shape, "float32")) for shape in (plan.shape, plan.cols_shape))
    assert_same_bits(plan.im2col(image), plan.im2col(image, backend="reference"))
    assert_same_bits(plan.col2im(cols), plan.col2im(cols, backend="reference"), nans_alike=True)


def test_images_of_many_sizes_share_one_kernel_for_each_direction():
    with forced(Tuning()) as schedules:
        for height, width in [(64, 64), (65, 300), (263, 71), (130, 129)]:
            image = np.ones((1, 3, height, width), np.float32)
            pf.col2im(pf.im2col(image, 5, stride=2, padding=2), image.shape, 5, stride=2, padding=2)
    assert [type(each).__name__ for each in schedules] == ["UnfoldPlain", "FoldPlain"] * 4
    assert len({runtime_args.split(each)[0] for each in schedules}) == 2
