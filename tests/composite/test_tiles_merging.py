"""What `map_patches` makes of tiles that overlap, disagree, or leave elements out."""

import math

import ml_dtypes
import numpy as np
import pytest
from support import kinds
from support.cases import random_values
from support.memory import assert_same_bits

import patchfold as pf

LOWEST = np.finfo(np.float32).min
IMAGE = random_values((2, 50, 70), "float32")
BUMP = np.add.outer(np.hanning(18)[1:-1], np.hanning(18)[1:-1])  # no product of two profiles


def same(stack):
    return stack


def numbered(dtype):
    """Each tile of `np.arange` becomes the position at which it starts."""
    return lambda stack: (stack[:, :1] + 0 * stack).astype(dtype)


@pytest.fixture(params=["numpy", "torch_cuda", "cupy"])
def mapped(request):
    """`map_patches` on each device, for a function and an image of NumPy's."""
    kind = kinds.Target("cpu" if request.param == "numpy" else "cuda", request.param).required().kind
    if request.param == "numpy":
        return pf.map_patches

    def run(fn, x, *args, **options):
        def on_device(stack):
            return kind.place(np.ascontiguousarray(fn(kind.fetch(stack)))).array

        return kind.fetch(pf.map_patches(on_device, kind.place(x).array, *args, **options))

    return run


def test_labels_are_never_averaged(mapped):
    labels = mapped(lambda t: np.where(t > t.mean(1, keepdims=True), 9, 1), np.arange(28.0), (16,))
    assert labels.tolist() == [1] * 8 + [9] * 6 + [1] * 6 + [9] * 8


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 0, 0, 0, 3, 3, 3]),  # Element 3 is as far from both centres.
        ({"weights": None}, [0, 0, 0, 0, 3, 3, 3]),
        ({"weights": [1, 2, 3, 4]}, [0, 0, 0, 0, 3, 3, 3]),
        ({"weights": [1 + 1e-12, 1, 1, 1]}, [0, 0, 0, 3, 3, 3, 3]),
        ({"reduce": "max"}, [0, 0, 0, 3, 3, 3, 3]),
        ({"reduce": "min"}, [0, 0, 0, 0, 3, 3, 3]),
        ({"reduce": "min", "weights": [1, 1, 1, 0], "fill": -1}, [0, 0, 0, 3, 3, 3, -1]),
        ({"reduce": "mean", "weights": [2, 1, 1, 1]}, [0, 0, 0, 2, 3, 3, 3]),
    ],
    ids=str,
)
def test_which_tile_wins(mapped, options, expected):
    assert mapped(numbered("int16"), np.arange(7), 4, **options).tolist() == expected


@pytest.mark.parametrize("weights", ["hann", None, BUMP], ids=["hann", "equal", "array"])
@pytest.mark.parametrize("reduce", ["mean", "nearest", "max"])
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", ml_dtypes.bfloat16], ids=str)
@pytest.mark.sampled
def test_tiles_that_agree_keep_their_bits(weights, reduce, dtype):
    limits = ml_dtypes.finfo(dtype)
    special = [
        -9999,
        limits.min,
        limits.max,
        math.inf,
        -math.inf,
        -0.0,
        limits.smallest_subnormal,
        math.nan,
        0.1,
    ]
    x = np.random.default_rng(0).choice(np.array(special, dtype), (2, 50, 70))
    assert_same_bits(pf.map_patches(same, x, (16, 16), stride=5, weights=weights, reduce=reduce), x)


@pytest.mark.parametrize("value", [-9999, LOWEST, -math.inf])
def test_nodata_stays_nodata(mapped, value):
    x = np.full((300, 300), value, np.float32)
    assert_same_bits(mapped(same, x, 64), x)


def test_a_mean_stays_between_its_tiles(mapped):
    ends = np.float32([LOWEST, np.nextafter(LOWEST, 0)])
    mean = mapped(lambda t: ends[t[:, :1] // 3 % 2] + 0 * t.astype("f"), np.arange(500), 20, stride=3)
    assert set(mean) == set(ends)


def test_infinities_and_nan_spread_as_in_a_sum():
    def merged(first, second, reduce):
        fn = lambda t: np.where(t[:, :1] + 0 * t, second, first)  # noqa: E731
        return pf.map_patches(fn, np.arange(3), 2, reduce=reduce)[1]

    assert merged(math.inf, 1, "mean") == merged(1, math.inf, "mean") == math.inf
    assert math.isnan(merged(math.inf, -math.inf, "mean"))
    for reduce in ("mean", "max", "min"):
        assert math.isnan(merged(math.nan, 1, reduce))
        assert math.isnan(merged(1, math.nan, reduce))


@pytest.mark.parametrize("reduce", ["mean", "nearest", "max"])
@pytest.mark.parametrize("options", [{}, {"padding": 2, "stride": 12}], ids=str)
def test_a_weight_of_zero_hides_nan(mapped, reduce, options):
    weights, x = np.pad(BUMP[2:-2, 2:-2], 2), IMAGE[:, :48, :60]
    result = mapped(
        lambda t: np.where(weights, t, np.nan), x, (16, 16), weights=weights, reduce=reduce, **options
    )
    assert_same_bits(result, x)


def test_numpys_own_windows_with_their_zero_ends():
    signal = random_values((200,), "float64")
    for window in (np.hanning, np.blackman, np.bartlett):
        assert_same_bits(pf.map_patches(same, signal, 16, weights=window(16)), signal)


@pytest.mark.parametrize(
    ("options", "message", "holes"),
    [
        ({"stride": 6}, "stride of 6 leaves gaps on spatial axis 0.*fill=0", [4, 5]),
        ({"stride": 4, "padding": "valid"}, 'last 2 element.*padding="shift".*fill=0', [8, 9]),
        ({"stride": 2, "padding": "valid", "weights": [0, 1, 2, 1]}, "only under weights of 0", [0]),
        ({"stride": 4, "weights": [1, 0, 1, 1]}, "only under weights of 0", [1, 5]),
    ],
)
def test_elements_that_no_tile_reaches(mapped, options, message, holes):
    x = np.arange(10.0)
    with pytest.raises(pf.GeometryError, match=message):
        mapped(pytest.fail, x, 4, **options)
    assert mapped(same, x, 4, **options, fill=-5).tolist() == [-5 if at in holes else at for at in range(10)]


def test_the_check_for_zero_weights_agrees_with_the_result():
    rng = np.random.default_rng(0)
    for _ in range(150):
        weights, x = np.append(rng.integers(0, 2, rng.integers(1, 7)), 1), np.ones(rng.integers(8, 120), "f")
        options = {
            "stride": rng.integers(1, 6),
            "padding": tuple(rng.integers(0, 9, 2)),
            "weights": rng.permutation(weights),
        }
        try:
            reached = pf.map_patches(same, x, len(weights), **options).all()
        except pf.GeometryError:
            reached = False
        assert reached == pf.map_patches(same, x, len(weights), **options, fill=0).all(), options


def test_wide_integers_are_kept_or_refused():
    x = np.arange(40) + 2**62
    for reduce in ("auto", "max"):
        assert_same_bits(pf.map_patches(same, x, 8, reduce=reduce), x)
    with pytest.raises(pf.DTypeError, match=r'a mean keeps only.*reduce="nearest"'):
        pf.map_patches(same, x, 8, reduce="mean")
    assert_same_bits(pf.map_patches(same, x >> 10, 8, reduce="mean"), x >> 10)


@pytest.mark.parametrize(("dtype", "most"), [("uint8", 255), ("bool", 1), ("float16", 2048), (">i2", 32767)])
def test_labels_must_fit_out(dtype, most):
    labels, out = np.arange(40) % 2 * most, np.zeros(40, dtype)
    assert pf.map_patches(same, labels, 8, out=out).tolist() == labels.tolist()
    with pytest.raises(pf.DTypeError, match=f"from 1 to {most + 1}, and out of type {np.dtype(dtype)}"):
        pf.map_patches(same, labels + 1, 8, out=out)


@pytest.mark.parametrize("reduce", ["mean", "nearest"])
def test_out_of_another_type(reduce):
    x = np.float32([-3, 0.5, 1.5, 254.6, 300] * 4)
    rounded = pf.map_patches(same, x, 8, reduce=reduce, out=np.ones(20, "u1"))
    assert rounded.tolist() == [0, 0, 2, 255, 255] * 4
    assert_same_bits(pf.map_patches(same, x, 8, reduce=reduce, out=np.full(20, 1j)), x.astype(complex))


def test_a_pad_value():
    scan, seen = np.zeros((5, 6), np.int16), []
    pf.map_patches(lambda t: seen.append(t.copy()) or t, scan, 8, pad_mode="constant", pad_value=-1024)
    assert_same_bits(seen[0][0], np.pad(scan, ((1, 2), (1, 1)), constant_values=-1024))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"reduce": "sum"}, "'auto', 'mean', 'nearest', 'max', 'min' or 'grid'"),
        ({"weights": -BUMP}, "not negative"),
        ({"weights": 0 * BUMP}, "not all 0"),
        ({"weights": BUMP * math.nan}, "finite"),
        ({"pad_value": -1024}, 'pass pad_mode="constant" too'),
        ({"fill": "none"}, "single number"),
        ({"fn": lambda t: t > 0, "fill": math.nan}, "fill=nan does not fit bool"),
        ({"fn": lambda t: t * 1j, "reduce": "max"}, "needs an order"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(pf.PatchfoldError, match=message):
        pf.map_patches(**{"fn": pytest.fail, "x": IMAGE, "kernel": (16, 16), **options})
