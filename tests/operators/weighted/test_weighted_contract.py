"""What the weighted windows promise: their definition, values that are not finite, and their errors."""

import tracemalloc

import numpy as np
import pytest
from support import kinds
from support.weighted import OPERATIONS, Case

import patchfold as pf
from patchfold.core.window import WindowOptions
from patchfold.operators.weighted.definition import CORRELATION
from patchfold.operators.weighted.options import WeightedOptions
from patchfold.runtime import calls

X = np.random.default_rng(0).normal(size=(2, 4, 6, 7)).astype("f4")
WEIGHT = np.random.default_rng(1).normal(size=(2, 2, 9, 6, 7)).astype("f4")


@pytest.fixture(params=["cpu", "reference", "cuda", "opencl"])
def backend(request):
    return kinds.require(request.param)


@pytest.mark.parametrize("pad_mode", ["constant", "edge", "reflect", "symmetric", "wrap", "zeros"])
@pytest.mark.parametrize("padding", ["same", "valid", "cover", ((2, 0), (1, 3))])
def test_the_windows_are_those_of_im2col(padding, pad_mode):
    window = {
        "stride": (2, 1),
        "dilation": (1, 2),
        "padding": padding,
        "pad_mode": pad_mode,
        "backend": "reference",
    }
    patches = pf.im2col(X, (3, 2), layout="patches", **window)
    weight = np.random.default_rng(2).normal(size=(2, 1, 6, *patches.shape[1:3])).astype("f4")
    expected = np.einsum("nhwck,nkhw->nchw", patches.reshape(*patches.shape[:4], 6), weight[:, 0])
    np.testing.assert_allclose(pf.adaptive_conv(X, weight, (3, 2), **window), expected, atol=1e-5)


def test_a_clamped_window_moves_inward_along_its_own_line():
    picked = pf.local_correlation(
        np.ones(7), np.arange(7.0), (3,), padding="clamp", dilation=2, backend="reference"
    )
    assert picked[0].T.tolist() == [
        [0, 2, 4],
        [1, 3, 5],
        [0, 2, 4],
        [1, 3, 5],
        [2, 4, 6],
        [1, 3, 5],
        [2, 4, 6],
    ]


def test_six_dimensions():
    for operation in OPERATIONS[:3]:
        Case((2, 1, 3, 2, 2, 3), (2, 1, 2, 1, 2, 2), batch=()).check(operation, "cpu")


@pytest.mark.parametrize("operation", ["conv", "logit_gradient"])
def test_a_softmax_takes_any_logits(operation, backend):
    arrays = Case((6, 7), (3, 3), softmax=True, pad_mode="ignore").arrays()
    lowest, logits = float(np.finfo("f4").min), arrays.weights[0, 0]
    logits[:, 0] *= 2.0**100
    logits[:, 1], logits[:, 2], logits[:, 3, :3] = lowest, -lowest, -np.inf
    logits[::2, 4], logits[:8, 5, 1:] = -np.inf, np.float32(-1e9)
    logits[2:5:2, 4, 3] = np.inf
    logits[0, 0, 0], logits[4, 3, 5] = np.nan, np.nan  # on the padding, and in one window
    arrays.check(operation, backend)


def test_a_window_with_every_tap_masked_gives_zeros(backend):
    assert not pf.adaptive_conv(X, np.full_like(WEIGHT, -np.inf), 3, softmax=True, backend=backend).any()


@pytest.mark.parametrize("padding", ["same", "clamp"])
@pytest.mark.parametrize("operation", OPERATIONS[:3])
def test_what_is_not_finite_reaches_only_the_windows_that_hold_it(operation, padding, backend):
    arrays = Case((9, 20), (3, 3), padding=padding).arrays()
    for values in (arrays.x, arrays.y):
        values[0, 0, 0, 0, 0], values[0, 0, 1, 3, 3], values[1, 0, 2, -1, -4] = np.inf, np.nan, -np.inf
    arrays.weights[1, 0, 0, 0, 5] = arrays.weights[1, 0, 8, 4, -1] = np.nan
    arrays.check(operation, backend)


def test_sums_of_halves_are_wider(backend):
    ones = np.ones((1, 3000, 3), "f2")
    assert pf.local_correlation(ones, ones, (1,), backend=backend).tolist() == [[[[3000] * 3]]]


def test_empty_batches_and_no_channels(backend):
    assert pf.adaptive_conv(X[:0], WEIGHT[:1], 3, backend=backend).shape == (0, 4, 6, 7)
    assert (
        pf.adaptive_conv_transpose(X[:, :0], WEIGHT, (2, 0, 6, 7), 3, softmax=True, backend=backend).size == 0
    )
    sums = pf.local_correlation(X[:, :0], X[:, :0], 3, backend=backend)
    assert sums.shape == (2, 1, 9, 6, 7)
    assert not sums.any()
    options = WeightedOptions(
        WindowOptions((3, 3), 1, 1, 1, "columns", False, True, "constant", False, False),
        backend,
        1,
        shape=(1, 1, 9, 1, 1),
    )
    assert calls.call(CORRELATION, options, (X[:0], X[:0], None)).tolist() == [[[[[0]]] * 9]]


def test_out_is_filled_on_the_first_call_and_on_later_ones():
    expected, whole = (
        pf.adaptive_conv_transpose(X, WEIGHT, X.shape, 3, softmax=True),
        np.zeros((2, 4, 6, 9), "f4"),
    )
    for _ in range(2):
        whole[...] = 7
        out = whole[..., 1:8]
        assert pf.adaptive_conv_transpose(X, WEIGHT, X.shape, 3, softmax=True, out=out) is out
        np.testing.assert_array_equal(out, expected)
        assert (whole[..., ::8] == 7).all()
    with pytest.raises(pf.GeometryError, match="out overlaps x"):
        pf.adaptive_conv(X, WEIGHT, 3, out=X)


def test_broadcast_weights_are_read_in_place():
    x, weight = np.ones((8, 1, 200, 200), "f4"), np.ones((1, 1, 9, 1, 1), "f4")
    pf.adaptive_conv(x, weight, 3)
    tracemalloc.start()
    pf.adaptive_conv(x, weight, 3)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.1 * x.nbytes


@pytest.mark.parametrize("padding", ["clamp", "same"])
def test_attention_is_a_softmax_over_each_window(padding):
    case, bias = (
        Case((6, 7), (3, 3), groups=2, channels=2, softmax=True, padding=padding, pad_mode="ignore"),
        WEIGHT[0, :, :, :1],
    )
    arrays = case.arrays()
    query, key = (case.as_data(each).astype("f4") for each in (arrays.y, arrays.x))
    arrays.weights = 2 * arrays.expected("correlation")[0] / np.sqrt(2) + bias
    np.testing.assert_allclose(
        pf.local_attention(query, key, key, 3, heads=2, bias=bias, padding=padding),
        arrays.expected("conv")[0],
        atol=1e-5,
    )


def test_attention_on_halves_keeps_its_logits_wide():
    """They pass the largest float16 here, and differ by less than its rounding."""
    query, key, value = (
        np.full((2, 3), 256, "f2"),
        np.float16([[300] * 3, [0, 2**-8, 0]]),
        np.float16([[0, 1, 0]]),
    )
    result = pf.local_attention(query, key, value, (3,), scale=1)
    assert result.dtype == np.float16
    np.testing.assert_allclose(result, np.e / (np.e + 2), rtol=1e-3)


def test_a_wrong_weight_is_told_its_shape_and_axes():
    with pytest.raises(pf.GeometryError) as caught:
        pf.adaptive_conv(X, WEIGHT.reshape(2, 18, 6, 7), 3, upsample=2)
    for part in (
        "(2, 18, 6, 7)",
        "(2, G, 9, 12, 14)",
        "(*batch, G, K, *outputs)",
        "(2, G, 9, 2, 2, 6, 7)",
        "row-major",
    ):
        assert part in str(caught.value)
    with pytest.raises(pf.GeometryError, match=r"\(2, 4, 6, G, 9\), which is \(\*batch, \*outputs, G, K\)"):
        pf.adaptive_conv(X, WEIGHT, 3, channels_last=True)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: pf.adaptive_conv(X, WEIGHT, 5), pf.GeometryError, "its K is 9"),
        (lambda: pf.adaptive_conv(X[:, :3], WEIGHT, 3), pf.GeometryError, "its G is 2"),
        (lambda: pf.adaptive_conv(X[:1], WEIGHT, 3), pf.GeometryError, "batch or output axes differ"),
        (lambda: pf.adaptive_conv(X, WEIGHT.astype("f8"), 3), pf.DTypeError, "weight has type float64 but x"),
        (lambda: pf.adaptive_conv(X.astype("u1"), WEIGHT, 3), pf.DTypeError, "x has type uint8; convert it"),
        (lambda: pf.adaptive_conv(X + 0j, WEIGHT + 0j, 3, softmax=True), pf.DTypeError, "needs real weights"),
        (lambda: pf.adaptive_conv(X, WEIGHT, 3, padding="clamp", stride=2), pf.GeometryError, "must be 1"),
        (lambda: pf.adaptive_conv(X, WEIGHT, 3, padding="clamp", dilation=3), pf.GeometryError, "needs 9"),
        (lambda: pf.adaptive_conv(X, WEIGHT, 3, padding="clip"), pf.GeometryError, "'clamp'"),
        (lambda: pf.adaptive_conv(X, WEIGHT, 3, pad_mode="skip"), pf.GeometryError, "'ignore'"),
        (lambda: pf.adaptive_conv(X, WEIGHT, 3, upsample=0), pf.GeometryError, "upsample=0"),
        (lambda: pf.adaptive_conv(X[..., :0], WEIGHT, 3, padding=2), pf.GeometryError, "is empty"),
        (lambda: pf.adaptive_conv(X, WEIGHT, 3, out=X.astype("f8")), pf.DTypeError, "out has type float64"),
        (lambda: pf.local_correlation(X, X, 3, groups=3), pf.GeometryError, "do not split into 3 groups"),
        (
            lambda: pf.local_correlation(X, X, 3, stride=2),
            pf.GeometryError,
            r"query .* must have shape \(2, 4, 3, 4\).* stride=\(2, 2\)",
        ),
        (lambda: pf.local_correlation(X, X, 3, scale=1j), pf.DTypeError, "must be a real number"),
        (
            lambda: pf.adaptive_conv_transpose(X, WEIGHT, (6, 7), 3),
            pf.GeometryError,
            r"y .* must have shape \(6, 7\).* of shape=\(6, 7\)",
        ),
        (
            lambda: pf.adaptive_conv_transpose(X, WEIGHT, X.shape, 3, dilation=10**6, pad_mode="wrap"),
            pf.GeometryError,
            "elements of padding",
        ),
        (lambda: pf.adaptive_conv(X, WEIGHT[:, 0], 3), pf.GeometryError, "G needs an axis"),
        (lambda: pf.local_attention(X[:1], X[:1], X, 3), pf.GeometryError, "only their channels may differ"),
        (lambda: pf.local_attention(X, X.astype("f8"), X, 3), pf.DTypeError, "key has type float64"),
        (lambda: pf.local_attention(X, X, X[:, :3], 3, heads=2), pf.GeometryError, "channels of value"),
        (lambda: pf.local_attention(X, X, X, 3, heads=0), pf.GeometryError, "heads=0"),
        (lambda: pf.local_attention(X, X, X, 3, bias=np.ones(9)), pf.GeometryError, "does not broadcast"),
        (lambda: pf.local_attention(X, X, X, 3, bias=WEIGHT[:, :1] > 0), pf.DTypeError, "-inf to mask"),
        (lambda: pf.local_attention(X, X, X, 3, bias=np.ones((6, 7), int)), pf.DTypeError, "-inf to mask"),
        (lambda: pf.local_attention(X, X, X, 3, pad_mode="wrap"), pf.GeometryError, "would do nothing"),
        (lambda: pf.adaptive_conv(X, WEIGHT, 3, padding="reflect"), pf.GeometryError, "pass pad_mode="),
        (lambda: pf.im2col(X, 3, pad_mode="ignore"), pf.GeometryError, "is not known"),
    ],
)
def test_bad_input_gets_a_clear_error(call, error, message):
    with pytest.raises(error, match=message):
        call()
