"""Elements of a col2im that no window touches, and entries whose weight is 0."""

import itertools
import math
import random

import numpy as np
import pytest
from support import kinds
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.core.geometry import Axis
from patchfold.operators.columns import coverage

COLS = np.float32([[-1, -3], [-2, -4]])
GAPS = {"stride": 3, "padding": (0, 1)}  # on 6 elements, the third and the last are untouched


@pytest.mark.parametrize("reduce", ["mean", "wola", "max", "min"])
@pytest.mark.parametrize(
    ("size", "options", "message"),
    [
        (5, {"stride": 2}, 'the last 1 element.*padding="cover".*fill=0'),
        (5, {"stride": 3}, "kernel 2, stride 3; use a smaller stride.*fill=0"),
        (5, {"dilation": 3}, "dilation 3; use a smaller stride or dilation"),
    ],
)
def test_a_reduction_of_nothing_is_refused_before_anything_is_written(reduce, size, options, message):
    out = np.full(size, 7, "f")
    with pytest.raises(pf.GeometryError, match=message):
        pf.col2im(COLS, size, 2, **options, reduce=reduce, out=out)
    assert (out == 7).all()


@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_the_fill_comes_before_the_bias(backend, reduce):
    image = pf.col2im(COLS, 6, 2, **GAPS, reduce=reduce, fill=-9999, bias=0.5, backend=backend)
    assert image.tolist() == [-0.5, -1.5, -9998.5, -2.5, -3.5, -9998.5]


def test_a_sum_of_nothing_is_zero():
    assert pf.col2im(COLS, 6, 2, **GAPS).tolist() == [-1, -2, 0, -3, -4, 0]


@pytest.mark.wide
@pytest.mark.parametrize(
    ("dtype", "fill"), [("uint8", 255), ("int64", -(2**63)), ("uint64", 2**64 - 1), ("complex64", math.inf)]
)
def test_a_fill_has_the_type_of_the_result(backend, dtype, fill):
    image = pf.col2im((-COLS).astype(dtype), 6, 2, **GAPS, reduce="mean", fill=fill, backend=backend)
    assert_same_bits(image, np.array([1, 2, fill, 3, 4, fill], dtype))


def test_repeated_padding_touches_the_element_that_it_repeats(backend):
    image = pf.col2im(COLS, 6, 2, stride=3, padding=(1, 0), pad_mode="wrap", fill=9, backend=backend)
    assert image.tolist() == [-2, 9, -3, -4, 9, -1]


def test_a_weight_of_zero_hides_its_entry(backend):
    cols = np.float32([[math.nan, math.inf], [5, 6]])
    assert pf.col2im(cols, 3, 2, weights=[0, 2], backend=backend).tolist() == [0, 10, 12]
    assert pf.col2im(cols, 3, 2, weights=[0, 2], reduce="mean", fill=1, backend=backend).tolist() == [1, 5, 6]
    with pytest.raises(pf.GeometryError, match="only under weights of 0"):
        pf.col2im(cols, 3, 2, weights=[0, 2], reduce="mean", backend=backend)
    assert pf.col2im(cols, 2, 2, padding=(1, 0), weights=[0, 2], reduce="mean").tolist() == [5, 6]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fill": -1, "dtype": "uint8"}, "fill=-1 does not fit uint8"),
        ({"fill": math.nan, "dtype": "int32"}, "fill=nan does not fit int32"),
        ({"fill": 99_999_999, "dtype": "int32"}, "would become 100000000"),
        ({"fill": 1j}, "imaginary"),
        ({"fill": [1, 2]}, "single number"),
        ({"fill": 1, "algorithm": "gcd"}, "plain sums, not fill"),
    ],
)
def test_bad_fills(options, message):
    with pytest.raises(pf.PatchfoldError, match=message):
        pf.col2im(COLS, 6, 2, **GAPS, **options)


def test_coverage_agrees_with_counting():
    rng = random.Random(0)
    for _ in range(2000):
        axis = Axis(*(rng.randint(*each) for each in [(1, 90), (1, 5), (1, 5), (1, 4), (0, 9), (0, 9)]))
        if axis.windows > 0:
            pairs = itertools.product(range(axis.windows), range(axis.kernel))
            touched = {window * axis.stride + tap * axis.dilation - axis.before for window, tap in pairs}
            assert coverage.covers(axis) == (touched >= set(range(axis.size))), axis
    assert coverage.covers(Axis(10**15, 3, 3, 2, 4, 4))


def test_tensors_and_their_derivatives(device):
    torch = pytest.importorskip("torch")
    cols = torch.tensor(COLS, dtype=torch.float64, device=device, requires_grad=True)

    def fold(cols, fill=7):
        return pf.col2im(cols, 6, 2, **GAPS, reduce="mean", fill=fill)

    for call in (fold, torch.compile(fold, backend="aot_eager", fullgraph=True)):
        assert call(cols).tolist() == call(cols.detach()).tolist() == [-1, -2, 7, -3, -4, 7]
    assert torch.autograd.gradcheck(fold, cols, check_forward_ad=True)
    for each in (cols, cols.detach(), cols.to("meta")):
        with pytest.raises(pf.GeometryError, match="fill=0"):
            fold(each, None)


def test_jax_and_dask():
    jax, da = pytest.importorskip("jax"), pytest.importorskip("dask.array")

    def fold(cols, fill=7):
        return pf.col2im(cols, 6, 2, **GAPS, reduce="mean", fill=fill)

    cols, lazy = jax.numpy.asarray(COLS), da.from_array(COLS, chunks=1)
    assert jax.jit(fold)(cols).tolist() == fold(lazy).compute().tolist() == [-1, -2, 7, -3, -4, 7]
    assert jax.jvp(fold, (cols,), (cols,))[1].tolist() == [-1, -2, 0, -3, -4, 0]
    for call in (lambda: jax.jit(lambda each: fold(each, None))(cols), lambda: fold(lazy, None)):
        with pytest.raises(pf.GeometryError, match="fill=0"):
            call()


@pytest.mark.parametrize("pad_mode", ["edge", "reflect", "wrap"])
def test_a_sum_over_vast_repeated_padding_is_refused(pad_mode):
    options = {"dilation": 10**7, "padding": "same"}
    cols = pf.im2col(np.ones((64, 64), "f"), 3, **options, pad_mode=pad_mode)
    with pytest.raises(pf.GeometryError, match=r"20000000 elements of padding.*at most 65536"):
        pf.col2im(cols, (64, 64), 3, **options, pad_mode=pad_mode)
    assert pf.col2im(cols, (64, 64), 3, dilation=2**15, padding="same", pad_mode=pad_mode).sum() == cols.size


@pytest.mark.parametrize(
    "target", [kinds.Target("opencl", "pyopencl"), kinds.Target("cuda", "torch_cuda")], ids=str
)
def test_a_mean_under_zeros_on_a_device_is_never_zero(target):
    kind = target.required().kind
    cols, weights = (kind.place(np.float32(each)).array for each in ([[1, 1], [1, 1]], [1, 0]))
    image = pf.col2im(cols, 3, 2, reduce="mean", weights=weights)
    np.testing.assert_array_equal(kind.fetch(image), [1, 1, np.nan])
    with pytest.raises(pf.GeometryError, match="only under weights of 0"):
        pf.col2im(cols, 3, 2, reduce="mean", weights=weights, dtype="uint8")
