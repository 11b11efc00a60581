"""Inputs that trip other libraries' unfold and fold."""

import ml_dtypes
import numpy as np
import pytest
from support.memory import assert_same_bits

import patchfold as pf


def test_large_int64_is_copied_exactly(backend):
    assert pf.im2col(np.full((1, 1, 3, 3), 2**53 + 1), 2, backend=backend).tolist() == [[[2**53 + 1] * 4] * 4]


def test_an_infinity_stays_one_infinity(backend):
    x = np.ones((4, 4), np.float32)
    x[0, 0] = np.inf
    assert sorted(pf.im2col(x, 3, backend=backend).ravel()) == [1] * 35 + [np.inf]


def test_bfloat16_is_not_summed_in_bfloat16(backend):
    image = pf.col2im(np.ones((1, 400, 400), ml_dtypes.bfloat16), (1, 1, 39, 39), 20, backend=backend)
    assert image.dtype == ml_dtypes.bfloat16
    assert image.max() == 400


def test_same_padding_puts_the_odd_element_after(backend):
    plan = pf.plan((1, 1, 4, 4), 2, padding="same")
    assert plan.padding == ((0, 1), (0, 1))
    cols = plan.im2col(np.arange(1, 17, dtype=np.float32).reshape(plan.shape), backend=backend)
    assert cols.shape == (1, 4, 16)
    assert cols[0, :, -1].tolist() == [16, 0, 0, 0]


def test_padding_axes_are_not_swapped(backend):
    cols = pf.im2col(np.ones((1, 1, 4, 5), np.float32), (2, 3), padding=(0, 1), backend=backend)
    assert cols.shape == (1, 6, 15)
    assert cols[0, :, 0].tolist() == [0, 1, 1, 0, 1, 1]


def test_cover_round_trips(backend):
    x = np.arange(35, dtype=np.float32).reshape(5, 7)
    cols = pf.im2col(x, 2, stride=2, padding="cover", backend=backend)
    assert cols.shape == (4, 12)
    assert_same_bits(pf.col2im(cols, x.shape, 2, stride=2, padding="cover", backend=backend), x)


def test_cover_adds_no_window_that_starts_past_the_end():
    assert pf.plan((8,), 2, stride=5, padding="cover").windows == (2,)


def test_an_empty_batch(backend):
    cols = pf.im2col(np.ones((0, 3, 4, 4), np.float32), 2, backend=backend)
    assert cols.shape == (0, 12, 9)
    assert pf.col2im(cols, (0, 3, 4, 4), 2, backend=backend).shape == (0, 3, 4, 4)


def test_an_unbatched_input_is_left_as_it_was(backend):
    x = np.arange(32, dtype=np.float32).reshape(2, 4, 4)
    assert pf.im2col(x, (2, 2), backend=backend).shape == (8, 9)
    assert_same_bits(x, np.arange(32, dtype=np.float32).reshape(2, 4, 4))


def test_a_strided_input_equals_its_copy(backend):
    x = np.arange(128, dtype=np.float32).reshape(1, 2, 8, 8)[..., ::2]
    assert_same_bits(pf.im2col(x, 2, backend=backend), pf.im2col(x.copy(), 2, backend="reference"))


def test_too_many_windows_are_refused(backend):
    with pytest.raises(pf.GeometryError, match="9 windows were expected"):
        pf.col2im(np.ones((1, 6, 10), np.float32), (1, 1, 4, 5), (2, 3), backend=backend)


def test_options_near_2_to_the_63_are_refused(backend):
    with pytest.raises(pf.GeometryError, match=r"below 2\*\*31"):
        pf.im2col(np.ones((1, 1, 4, 4), np.float32), 2, padding=2**63 - 2, stride=2**63 - 1, backend=backend)


@pytest.mark.parametrize("pad_mode", ["constant", "reflect"])
@pytest.mark.wide
def test_options_just_below_2_to_the_31_work(backend, pad_mode):
    most = 2**31 - 1
    cols = pf.im2col(
        np.float32([1, 2, 3]), 2, padding=most, stride=most, dilation=most, pad_mode=pad_mode, backend=backend
    )
    assert cols.tolist() == ([[0, 1], [1, 0]] if pad_mode == "constant" else [[2, 1], [1, 2]])
    image = pf.col2im(
        np.float32([[1, 2], [4, 8]]), (3,), 2, padding=most, stride=most, dilation=most, backend=backend
    )
    assert image.tolist() == [6, 0, 0]


def test_the_result_owns_only_its_own_bytes(backend):
    image = pf.col2im(np.ones((1, 144, 4096), np.float32), (1, 16, 64, 64), 3, padding=1, backend=backend)
    assert image.flags.owndata
    assert image.nbytes == 262_144


def test_a_result_is_never_a_view(backend):
    x = np.ones((1, 2, 3, 3), np.float32)
    assert not np.shares_memory(pf.im2col(x, 1, backend=backend), x)


def test_a_permuted_view_gives_the_other_order(backend):
    x = np.arange(2 * 3 * 32 * 32, dtype=np.float32).reshape(2, 3, 32, 32)
    tokens = pf.im2col(
        np.moveaxis(x, 1, -1), 16, stride=16, layout="rows", channels_last=True, backend=backend
    )
    assert_same_bits(tokens, x.reshape(2, 3, 2, 16, 2, 16).transpose(0, 2, 4, 3, 5, 1).reshape(2, 4, 768))


@pytest.mark.parametrize(
    ("alias", "mode"), [("zeros", "constant"), ("replicate", "edge"), ("circular", "wrap")]
)
def test_pytorch_names_of_pad_modes(alias, mode):
    x = np.arange(1.0, 5)
    assert_same_bits(pf.im2col(x, 1, padding=(2, 3), pad_mode=alias)[0], np.pad(x, (2, 3), mode))
