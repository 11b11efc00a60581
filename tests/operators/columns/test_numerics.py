"""The numeric rules, with their right values written out, on every backend."""

import functools

import ml_dtypes
import numpy as np
import pytest
from support import kinds
from support.cases import random_values
from support.memory import assert_same_bits

import patchfold as pf

BF16 = ml_dtypes.bfloat16
INF, NAN = np.inf, np.nan


@pytest.fixture
def pile(backend):
    """Folds each row of contributions onto one element, in the order given."""

    def fold(rows, cols_type, **options):
        rows = np.array(rows, cols_type)
        count = rows.shape[1]
        cols = np.zeros((len(rows), count, count), rows.dtype)
        cols[:, np.arange(count)[::-1], np.arange(count)] = rows
        if "out" in options:
            options["out"] = options["out"][:, None]
        shape = (len(rows), 1)
        return pf.col2im(
            cols, shape, (count,), padding=count - 1, channels=False, backend=backend, **options
        )[:, 0]

    return fold


def test_contributions_are_added_in_ascending_window_order(pile):
    assert pile([[2**24, 1, 1], [1, 1, 2**24]], "float32").tolist() == [2**24, 2**24 + 2]


def test_a_sum_starts_from_plus_zero(pile):
    assert_same_bits(pile([[-0.0]] * 20, "float32"), np.zeros(20, np.float32))


@pytest.mark.wide
def test_a_float64_result_widens_the_sum(pile):
    assert pile([[2**24, 1, 1]], "float32", dtype="float64").tolist() == [2**24 + 2]


@pytest.mark.parametrize(("dtype", "ulp"), [(BF16, 2**-7), (np.float16, 2**-10)])
@pytest.mark.wide
def test_float64_rounds_to_halves_once(pile, dtype, ulp):
    """Just above a tie, by less than float32 can hold."""
    tie = 1 + ulp / 2
    rounded = pile([[tie, 2**-40], [tie, 0], [-tie, -(2**-40)], [tie, -(2**-40)]], "float64", dtype=dtype)
    assert rounded.astype(float).tolist() == [1 + ulp, 1, -1 - ulp, 1]


@pytest.mark.parametrize("dtype", [np.float16, BF16])
def test_every_half_widens_and_narrows_as_numpy_does(backend, dtype):
    fold = functools.partial(pf.col2im, kernel=1, backend=backend)
    halves = np.arange(2**16, dtype=np.uint16).view(dtype)
    if backend == "gles" and dtype is BF16:  # A driver may flush float32 subnormals.
        halves = halves[(halves.view(np.uint16) & 0x7FFF) >= 0x100]
    with np.errstate(all="ignore"):
        singles = halves.astype(np.float32) + 0
        assert_same_bits(fold(halves[None], halves.shape, dtype="float32"), singles, nans_alike=True)
        ties = singles[:-1] / 2 + singles[1:] / 2
        near = np.concatenate(
            [ties, np.nextafter(ties, INF), np.nextafter(ties, -INF), np.float32([65520, 3.4e38])]
        )
        assert_same_bits(fold(near[None], near.shape, dtype=dtype), (near + 0).astype(dtype), nans_alike=True)


def test_saturation_clamps_both_ends_and_keeps_nan(pile):
    rows = [[60000, 60000], [-60000, -60000], [INF, 0], [NAN, 0], [1, 2]]
    np.testing.assert_array_equal(pile(rows, "float16", saturate=True), [65504, -65504, 65504, NAN, 3])
    np.testing.assert_array_equal(pile(rows, "float16"), [INF, -INF, INF, NAN, 3])


@pytest.mark.wide
def test_integers_wrap_unless_saturated(pile):
    rows = [[100, 100], [-100, -100]]
    assert pile(rows, "int8", dtype="int8").tolist() == [-56, 56]
    assert pile(rows, "int8", dtype="int8", saturate=True).tolist() == [127, -128]
    assert pile(rows, "int8", dtype="uint64", saturate=True).tolist() == [200, 0]


@pytest.mark.wide
def test_64_bit_sums_saturate_instead_of_wrapping(pile):
    big = 2**63 - 1
    rows = [[big, big, 0], [-big, -big, 0], [big, big, -big]]
    assert pile(rows, "int64", saturate=True).tolist() == [big, -big - 1, big]
    assert pile([[2**64 - 1, 5]], "uint64", saturate=True).tolist() == [2**64 - 1]


@pytest.mark.parametrize("dtype", ["uint8", "int32", "uint32", "int64", "uint64", "bool"])
@pytest.mark.wide
def test_floats_stored_as_integers_are_rounded_and_clamped(pile, dtype):
    low, high = (0, 1) if dtype == "bool" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    rows = [[0.5], [1.5], [2.5], [-1.5], [NAN], [1e30], [-INF]]
    expected = [min(max(value, low), high) for value in (0, 2, 2, -2, 0, high, low)]
    assert pile(rows, "float32", dtype=dtype).tolist() == expected


@pytest.mark.wide
def test_an_integer_mean_rounds_ties_to_even_after_the_bias(pile):
    rows = [[0, 1], [1, 2], [-1, 0], [-2, -1], [-3, -3]]
    assert pile(rows, "int16", reduce="mean").tolist() == [0, 2, 0, -2, -3]
    assert pile(rows, "int16", reduce="mean", bias=[1]).tolist() == [2, 2, 0, 0, -2]


@pytest.mark.wide
def test_only_a_fractional_bias_makes_an_integer_sum_inexact(pile):
    assert pile([[2**53, 1]], "int64", bias=[2.0]).tolist() == [2**53 + 3]
    assert pile([[2**53, 1], [1, 1]], "int64", bias=[0.75]).tolist() == [2**53, 3]


@pytest.mark.parametrize("dtype", ["uint8", "int64", "uint64", "bool"])
@pytest.mark.wide
def test_integer_images_round_trip_exactly(backend, dtype):
    x = random_values((2, 3, 11, 13), dtype)
    plan = pf.plan(x.shape, 4, stride=(1, 3), padding="cover")
    assert_same_bits(plan.col2im(plan.im2col(x, backend=backend), reduce="mean", backend=backend), x)


@pytest.mark.parametrize("taps", [255, 257, 1001])
@pytest.mark.wide
def test_an_integer_mean_just_beside_a_tie(pile, taps):
    """With more than 256 of these, a float32 would take the quotient for a tie."""
    rows = [
        [low] * (taps - more) + [low + 1] * more
        for low in (32765, 32766)
        for more in (taps // 2, taps // 2 + 1)
    ]
    assert pile(rows, "int16", reduce="mean").tolist() == [32765, 32766, 32766, 32767]


@pytest.mark.wide
def test_a_sum_of_narrow_integers_passes_32_bits(backend):
    if backend == "reference":
        pytest.skip("it sums Python's ints, and would visit all of a billion entries")
    taps = 32769
    cols = np.broadcast_to(np.uint16(65535), (taps, taps))
    assert pf.col2im(cols, (1,), taps, padding=taps - 1, backend=backend).tolist() == [65535 * taps]


@pytest.mark.parametrize("dtype", ["float16", BF16, "float32"])
@pytest.mark.parametrize("reduce", ["sum", "mean"])
def test_a_lone_negative_zero_is_added_to_zero(backend, dtype, reduce):
    cols = np.tile(np.array([-0.0, -1], dtype), (40, 1))
    image = pf.col2im(cols, (119,), 2, stride=3, layout="rows", reduce=reduce, fill=0, backend=backend)
    assert_same_bits(image, np.tile(np.array([0, -1, 0], dtype), 40)[:119])


@pytest.mark.parametrize(
    ("cols", "reduce", "result"),
    [
        ("uint8", "sum", "uint64"),
        ("int8", "sum", "int64"),
        ("bool", "sum", "int64"),
        ("uint8", "max", "uint8"),
    ],
)
def test_default_result_types(cols, reduce, result):
    assert pf.col2im(np.ones((2, 3), cols), (4,), 2, reduce=reduce).dtype == result


def test_max_and_min_propagate_nan(pile):
    rows = [[NAN, 1, 2], [1, NAN, 2], [-3, -1, -2], [-INF, -INF, -INF]]
    np.testing.assert_array_equal(pile(rows, "float32", reduce="max"), [NAN, NAN, -1, -INF])
    np.testing.assert_array_equal(pile(rows, "float32", reduce="min"), [NAN, NAN, -3, -INF])


@pytest.mark.parametrize("reduce", ["sum", "mean", "wola", "max", "min"])
def test_untouched_elements_are_zero_plus_bias(backend, reduce):
    cols = np.full((1, 2, 3), -5, np.float32)
    image = pf.col2im(cols, (1, 2, 5), (1,), stride=2, reduce=reduce, bias=[0, 10], fill=0, backend=backend)
    assert image.tolist() == [[[-5, 0, -5, 0, -5], [5, 10, 5, 10, 5]]]


def test_a_divisor_of_zero_gives_zero(backend):
    image = pf.col2im(np.ones((2, 2), np.float32), (3,), 2, reduce="mean", weights=[1, -1], backend=backend)
    assert image.tolist() == [1, 0, 1]


def test_a_weight_is_multiplied_and_then_added(backend):
    """Fused, the middle element would keep the product's last bit, 2⁻²⁴."""
    near_one = 1 + 2**-12
    cols = np.array([[0, near_one], [-(1 + 2**-11), 0]], np.float32)
    assert pf.col2im(cols, (3,), 2, weights=[near_one, 1], backend=backend)[1] == 0


@pytest.mark.parametrize(
    ("name", "profile"),
    [("hann", lambda u: np.sin(np.pi * u) ** 2), ("gaussian", lambda u: np.exp(-32 * (u - 0.5) ** 2))],
)
def test_tapers_are_outer_products_formed_in_float64(backend, name, profile):
    image = pf.col2im(np.ones((15, 1), np.float32), (3, 5), (3, 5), weights=name, backend=backend)
    expected = np.outer(profile((np.arange(3) + 0.5) / 3), profile((np.arange(5) + 0.5) / 5))
    assert_same_bits(image, expected.astype(np.float32))


@pytest.mark.parametrize("dtype", ["float16", "uint8", "int16", "int32", BF16])
@pytest.mark.parametrize("taper", ["hann", "gaussian"])
@pytest.mark.parametrize("compiled", ["cpu", "cuda"])
@pytest.mark.sampled(each="compiled")
def test_a_taper_on_lone_entries_keeps_the_references_bits(compiled, dtype, taper):
    """Every 16-bit pattern, under every weight. Only bfloat16 has the range to underflow."""
    width = np.dtype(dtype).itemsize
    values = np.arange(256 ** min(width, 2), dtype=f"u{width}").view(dtype)
    plan = pf.plan((values.size, 1, 9, 9), 9)
    cols = np.broadcast_to(values[:, None, None], plan.cols_shape)
    got, expected = (
        plan.col2im(cols, reduce="mean", weights=taper, backend=name)
        for name in (kinds.require(compiled), "reference")
    )
    assert_same_bits(got, expected, nans_alike=True)
    assert (got[1] == values[1]).all() == (dtype != BF16 or taper == "hann")


def test_bias_comes_before_the_old_value(pile):
    assert pile([[1]], "float32", bias=[1], out=np.float32([2**24]), accumulate=True).tolist() == [2**24 + 2]


def test_complex_numbers_fold_part_by_part(pile):
    assert pile([[complex(INF, 1), 2 + 3j]], "complex64", reduce="mean", bias=[1 + 1j]).tolist() == [
        complex(INF, 3)
    ]
    assert pile([[1, 2]], "float32", dtype="complex64", bias=[1j]).tolist() == [3 + 1j]


@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        ("float32", -0.0),
        ("float16", NAN),
        (BF16, 1.5),
        ("int64", 2**63 - 1),
        ("uint64", 2**64 - 1),
        ("complex128", 1 - 2j),
        ("bool", True),
    ],
)
def test_pad_values_are_stored_exactly(backend, dtype, value):
    cols = pf.im2col(np.zeros(1, dtype), 3, padding=1, pad_value=value, backend=backend)
    assert_same_bits(cols[:, 0], np.array([value, 0, value], dtype))


def test_an_empty_axis_is_all_padding(backend):
    assert pf.im2col(np.zeros((0, 2)), 2, padding=(1, 0), pad_value=7, backend=backend).tolist() == [[7]] * 4
