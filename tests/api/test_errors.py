"""Bad input gets an error of the right class that names the cause, and nothing is written."""

import re

import ml_dtypes
import numpy as np
import pytest

import patchfold as pf
from patchfold import BackendError, DTypeError, GeometryError

X = np.ones((1, 2, 4, 4), np.float32)
COLS = np.ones((1, 8, 9), np.float32)


def test_the_classes():
    for ours, builtin in ((GeometryError, ValueError), (DTypeError, TypeError), (BackendError, RuntimeError)):
        assert issubclass(ours, pf.PatchfoldError)
        assert issubclass(ours, builtin)


GEOMETRY_FAULTS = [
    ({"kernel": 0}, "kernel=0 is out of range"),
    ({"kernel": 2.0}, "kernel=2.0 must be made of ints"),
    ({"kernel": (2.0, 2.0)}, "kernel=(2.0, 2.0) must be made of ints"),
    ({"kernel": True}, "kernel=True"),
    ({"kernel": "2"}, "kernel='2'"),
    ({"kernel": None}, "kernel=None"),
    ({"kernel": ()}, "may have 1 to 6"),
    ({"kernel": (1,) * 7}, "may have 1 to 6"),
    ({"kernel": (1,) * 5}, "has only 4"),
    ({"kernel": (2, 5)}, "no window fits spatial axis 1 (axis 3"),
    ({"kernel": 5}, 'padding="cover"'),
    ({"stride": (1, 0)}, "stride=(1, 0) is out of range"),
    ({"stride": [1, 1, 1]}, "has 3 entries but the kernel has 2"),
    ({"stride": 2**31}, "below 2**31"),
    ({"dilation": -1}, "dilation=-1"),
    ({"padding": -1}, "padding=-1 is out of range"),
    ({"padding": (0, 0, 0, 0)}, "has 4 entries"),
    ({"padding": ((0, 0, 0), 0)}, "(before, after) pair"),
    ({"padding": "full"}, "'valid', 'same' or 'cover'"),
    ({"kernel": 2**30, "dilation": 2**30, "padding": "same"}, "below 2**31"),
    ({"pad_mode": "mirror"}, "pad_mode='mirror' is not known"),
    ({"layout": "cols"}, "'columns', 'rows' or 'patches'"),
    ({"layout": ["rows"]}, "layout=['rows']"),
    ({"flip": "no"}, "flip='no' must be True or False"),
    ({"layout": "patches", "append_ones": True}, "append_ones"),
    ({"channels": False}, "kernel=(2, 2) for images"),
]


@pytest.mark.parametrize(("fault", "message"), GEOMETRY_FAULTS, ids=str)
def test_bad_geometry_is_refused_everywhere(fault, message):
    pf.im2col(X, 2), pf.im2col(X, (2, 2))  # Equal but valid spellings are now in the caches.
    options = {"kernel": 2, **fault}
    for call in (
        lambda: pf.im2col(X, **options),
        lambda: pf.col2im(COLS, X.shape, **options),
        lambda: pf.plan(X.shape, **options),
    ):
        with pytest.raises(GeometryError, match=re.escape(message)):
            call()


def test_three_axes_are_ambiguous():
    with pytest.raises(
        GeometryError, match=re.escape("kernel=(2,) for signals, kernel=(2, 2) for images, kernel=(2, 2, 2)")
    ):
        pf.im2col(X[0], 2)


def test_numpy_ints_and_lists_are_ints_and_sequences():
    plan = pf.plan([1, np.int8(2), 4, 4], np.array([2, 2]), stride=np.int64(1), padding=[[0, 0], np.uint8(0)])
    assert plan == pf.plan(X.shape, 2)


@pytest.mark.parametrize("layout", ["columns", "rows", "patches"])
@pytest.mark.parametrize(
    ("shape", "spatial", "last"), [((2, 3, 5, 6), (5, 6), False), ((2, 4, 5, 6, 3), (4, 5, 6), True)]
)
def test_a_spatial_shape_is_answered_with_the_whole_one(layout, shape, spatial, last):
    cols = pf.im2col(np.ones(shape), 2, layout=layout, channels_last=last)
    with pytest.raises(GeometryError, match=re.escape(f"pass shape={shape}")):
        pf.col2im(cols, spatial, 2, layout=layout, channels_last=last)


@pytest.mark.parametrize(
    ("x", "options", "error", "message"),
    [
        (X.astype(object), {}, DTypeError, "x has type object"),
        (X.astype("U1"), {}, DTypeError, "x has type <U1"),
        (X.astype("M8[s]"), {}, DTypeError, "datetime64"),
        (None, {}, pf.PatchfoldError, "x is a NoneType"),
        ([[1, 2], [3]], {}, DTypeError, "not an array"),
        (np.ma.masked_equal(X, 1), {}, DTypeError, "array.filled"),
        (np.float32(1), {}, GeometryError, "at least one axis"),
        (X.astype("uint8"), {"pad_value": -1}, DTypeError, "from 0 to 255"),
        (X.astype("int32"), {"pad_value": 0.5}, DTypeError, "pad_value=0.5"),
        (X.astype("int32"), {"pad_value": np.nan}, DTypeError, "pad_value=nan"),
        (X, {"pad_value": 1j}, DTypeError, "complex"),
        (X, {"pad_value": [0, 1]}, DTypeError, "single number"),
        (X[..., :0], {"padding": 1, "pad_mode": "edge"}, GeometryError, "no element to repeat"),
        (X, {"out": np.ones((1, 8, 8), np.float32)}, GeometryError, "(1, 8, 9)"),
        (X, {"out": COLS.astype(float)}, DTypeError, "out has type float64"),
        (X, {"out": COLS.tolist()}, DTypeError, "out is a list"),
        (X, {"out": np.broadcast_to(COLS, COLS.shape)}, GeometryError, "read-only"),
        (
            X,
            {"out": np.lib.stride_tricks.as_strided(COLS, strides=(0, 8, 4))},
            GeometryError,
            "overlaps itself",
        ),
        (X, {"backend": "gpu"}, BackendError, "backend='gpu' is not known"),
        (X, {"padding": 2**27}, MemoryError, "EB"),
        (X, {"padding": 2**31 - 1}, pf.PatchfoldError, "cannot be allocated"),
    ],
)
def test_bad_im2col_arguments(x, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        pf.im2col(x, 2, **options)


@pytest.mark.parametrize(
    ("dtype", "options", "error", "message"),
    [
        ("float32", {"reduce": "avg"}, GeometryError, "reduce='avg'"),
        ("float32", {"reduce": ["sum"]}, GeometryError, "reduce=['sum']"),
        ("float32", {"algorithm": "fast"}, GeometryError, "algorithm='fast'"),
        ("float32", {"reduce": "max", "weights": "hann"}, GeometryError, "weights does not go with"),
        ("float32", {"reduce": "min", "accumulate": True}, GeometryError, "accumulate=True does not go with"),
        ("float32", {"accumulate": True, "out": None}, GeometryError, "pass out"),
        ("float32", {"weights": "hamming"}, GeometryError, "'hann' or 'gaussian'"),
        ("float32", {"weights": np.ones(4)}, GeometryError, "kernel's shape, (2, 2)"),
        ("float32", {"weights": np.ones((2, 2), complex)}, DTypeError, "must be real"),
        ("float32", {"bias": [1, 2, 3]}, GeometryError, "2 channel(s)"),
        ("float32", {"bias": [1j, 2]}, DTypeError, "bias has type complex128"),
        ("float32", {"dtype": "float64"}, DTypeError, "differs from the type of out"),
        ("float32", {"dtype": "real"}, DTypeError, "dtype='real'"),
        ("complex64", {}, DTypeError, "imaginary part"),
        ("complex64", {"reduce": "max", "out": None}, DTypeError, "needs an order"),
        (ml_dtypes.float8_e5m2, {}, DTypeError, "only im2col"),
    ],
)
def test_bad_col2im_arguments_leave_out_alone(dtype, options, error, message):
    out = np.full(X.shape, 7, np.float32)
    with pytest.raises(error, match=re.escape(message)):
        pf.col2im(COLS.astype(dtype), X.shape, 2, **{"out": out, **options})
    assert (out == 7).all()


def test_out_may_not_overlap_an_input(target):
    whole = target.kind.place(np.zeros((1, 8), np.float32)).array
    with pytest.raises(GeometryError, match="out overlaps x"):
        pf.im2col(whole, (1, 1), out=whole, backend=target.backend)


def test_out_may_not_overlap_a_table():
    out = np.ones(X.shape, np.float32)
    with pytest.raises(GeometryError, match="out overlaps bias"):
        pf.col2im(COLS, X.shape, 2, out=out, bias=out[0, :, 0, 0])


def test_out_may_interleave_with_its_input():
    whole = np.arange(8.0)
    pf.im2col(whole[::2], 1, out=whole[None, 1::2])
    assert whole.tolist() == [0, 0, 2, 2, 4, 4, 6, 6]


def test_a_named_backend_never_falls_back():
    missing = [name for name, status in pf.backend_status().items() if not status.available]
    if not missing:
        pytest.skip("every backend is available here")
    with pytest.raises(BackendError, match=re.escape(pf.backend_status()[missing[0]].detail)):
        pf.im2col(X, 2, backend=missing[0])


@pytest.mark.parametrize("count", [0, -1, 1.5, "2", None])
def test_bad_thread_counts(count):
    with pytest.raises(GeometryError, match=re.escape(f"n={count!r}")):
        pf.set_num_threads(count)


@pytest.mark.parametrize(
    ("options", "shape"), [({"channels": False}, (2, 1024)), ({"channels_last": True}, (2, 1024, 3))]
)
def test_the_whole_shape_of_signals_is_named_too(options, shape):
    cols = pf.im2col(np.ones(shape), (256,), stride=128, **options)
    with pytest.raises(GeometryError, match=re.escape(f"pass shape={shape}")):
        pf.col2im(cols, (1024,), 256, stride=128, **options)


def test_columns_with_more_axes_than_an_array_can_have():
    with pytest.raises(GeometryError, match="at most 64"):
        pf.im2col(np.ones((1,) * 62 + (3, 3)), (2, 2), layout="patches")


@pytest.mark.parametrize("length", [3900, 3650])
def test_an_inverse_stft_to_a_shorter_length_is_told_the_padding(length):
    signal, framing = np.arange(4000.0), {"stride": 100, "padding": 200}
    frames = pf.im2col(signal, 400, **framing)
    hint = (
        "cols holds 41; first check that stride, padding and dilation are those that made cols. If they are, "
        "then for a result of this shape, pass"
    )
    with pytest.raises(GeometryError, match=re.escape(hint)) as raised:
        pf.col2im(frames, length, 400, **framing, reduce="mean")
    framing["padding"] = eval(str(raised.value).rpartition("padding=")[2])
    assert np.array_equal(pf.col2im(frames, length, 400, **framing, reduce="mean"), signal[:length])


@pytest.mark.parametrize("layout", ["columns", "patches"])
def test_a_forgotten_padding_is_named_before_one_that_would_shift_the_result(layout):
    frames = pf.im2col(np.arange(4000.0), 400, stride=100, padding=200, layout=layout)
    with pytest.raises(
        GeometryError, match="first check that stride, padding and dilation are those that made"
    ):
        pf.col2im(frames, 4000, 400, stride=100, layout=layout)


@pytest.mark.parametrize(
    ("given", "options", "cause"),
    [
        ((2, 12, 27), {}, "pass layout='rows'"),
        ((2, 3, 4, 3, 3, 3), {}, "pass layout='patches'"),
        ((27, 12), {}, "that is 3 axes, not 2"),
        ((4, 27, 12), {}, "start shape with (4,)"),
        ((2, 18, 12), {}, "a window of 3 channel(s) of 9 taps was expected"),
        ((2, 27, 11), {}, "12 windows were expected, as (3, 4), and cols holds 11; shape, stride"),
        ((2, 3, 2, 3, 3, 3), {"layout": "patches"}, "fit shape=(2, 3, 5, 4) with padding=[(0, 0), (0, 0)]"),
        ((2, 4, 4, 3, 3, 3), {"layout": "patches"}, "pass padding=[(0, 1), (0, 0)]"),
    ],
)
def test_columns_that_do_not_fit_are_told_the_one_cause(given, options, cause):
    with pytest.raises(GeometryError, match=re.escape(cause)):
        pf.col2im(np.ones(given), (2, 3, 5, 6), 3, **options)
