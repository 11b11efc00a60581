"""The reference against naive loops and against PyTorch. Everything else is tested against the reference."""

from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import naive
from support.cases import examples, geometries, random_values
from support.memory import assert_same_bits

import patchfold as pf

REDUCTIONS = st.sampled_from(["sum", "sum", "mean", "wola", "max", "min"])


@examples(200)
@given(geometries(3000))
def test_im2col_matches_loops_over_numpy_pad(case):
    x = random_values(case.shape, "int32", case.seed)
    cols = pf.im2col(x, case.kernel, **case.options, pad_value=-7, backend="reference")
    assert_same_bits(cols, naive.im2col(x, case, -7))


@examples(300)
@given(geometries(2000), REDUCTIONS, st.booleans())
def test_col2im_adds_in_the_order_of_the_loops(case, reduce, weighted):
    cols = random_values(case.plan.cols_shape, "float32", case.seed)
    weights = (
        np.abs(random_values(case.kernel, "float32", 1))
        if weighted and reduce not in ("max", "min")
        else None
    )
    image = case.plan.col2im(cols, reduce=reduce, weights=weights, fill=0, backend="reference")
    assert_same_bits(image, naive.col2im(cols, case, np.float32, reduce, weights))


@examples(100)
@given(geometries(1000), REDUCTIONS, st.sampled_from(["uint8", "int64", "uint64"]))
def test_integer_col2im_is_exact(case, reduce, dtype):
    cols = random_values(case.plan.cols_shape, dtype, case.seed)
    image = case.plan.col2im(cols, reduce=reduce, dtype=dtype, saturate=True, fill=0, backend="reference")
    limits = np.iinfo(dtype)
    exact = naive.col2im(cols, case, Fraction, reduce).flat
    assert image.ravel().tolist() == [min(max(round(value), limits.min), limits.max) for value in exact]


@examples(100)
@given(st.randoms(use_true_random=True))
def test_both_directions_match_pytorch(rng):
    torch = pytest.importorskip("torch")
    kernel, stride, dilation, padding = ((rng.randint(low, 4), rng.randint(low, 4)) for low in (1, 1, 1, 0))
    shape = (rng.randint(1, 3), rng.randint(1, 3), rng.randint(13, 24), rng.randint(13, 24))
    options = {"stride": stride, "dilation": dilation, "padding": padding}
    x = random_values(shape, "float64")
    cols = pf.im2col(x, kernel, **options, backend="reference")
    assert_same_bits(cols, torch.nn.functional.unfold(torch.from_numpy(x), kernel, **options).numpy())
    cols = random_values(cols.shape, "float64")
    folded = torch.nn.functional.fold(torch.from_numpy(cols), shape[2:], kernel, **options)
    np.testing.assert_allclose(
        pf.col2im(cols, shape, kernel, **options, backend="reference"), folded, atol=1e-11
    )
