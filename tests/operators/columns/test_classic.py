"""The eleven classic kernels, each on the API it was written for, and the faults of the originals."""

import functools
import hashlib
import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from support import kinds
from support.cases import examples, geometries, random_values
from support.memory import assert_same_bits

import patchfold as pf
from patchfold import devices
from patchfold.cli.bench import classic
from patchfold.cli.bench.workloads import Workload
from patchfold.operators.columns.definition import COL2IM
from patchfold.operators.columns.options import FoldOptions
from patchfold.runtime import calls
from patchfold.runtime.arguments import argument

CLASSIC_SHA256 = "1aa5e206264b6e3ae8ced2e2c2875029fba1318fe737ffbbedc973b3f01973c3"
WAYS = [(backend, algorithm) for backend in devices.BACKENDS for algorithm in classic.algorithms(backend)]


@pytest.fixture(params=WAYS, ids="-".join)
def fold(request):
    """col2im by every algorithm on every backend that has it."""
    backend, algorithm = request.param
    return functools.partial(pf.col2im, backend=kinds.require(backend), algorithm=algorithm)


def ones_for(shape, kernel, dtype="float32", **options):
    return np.ones(pf.plan(shape, kernel, **options).cols_shape, dtype)


def test_1_plain_col2im_adds_onto_an_image_at_an_offset():
    cols, buffer = np.arange(20, dtype=np.float32), np.full(14, 100, np.float32)
    image = buffer[3:12].reshape(3, 3)
    pf.col2im(cols[4:].reshape(4, 4), (3, 3), 2, algorithm="scatter", accumulate=True, out=image)
    assert (buffer - 100).tolist() == [0, 0, 0, 4, 13, 9, 18, 46, 28, 14, 33, 19, 0, 0]


@pytest.mark.parametrize(("backend", "algorithm"), [way for way in WAYS if way[1] != "auto"])
def test_1_2_3_each_algorithm_gives_the_same_bits(backend, algorithm):
    kinds.require(backend)

    @examples(3 if backend == "opencl" else 10)
    @given(geometries(pad_modes=("constant",)))
    def check(case):
        cols = random_values(case.plan.cols_shape, ["float32", "float16"][case.seed % 2], case.seed)
        call = functools.partial(case.plan.col2im, cols, bias=random_values((case.channels,), "float32"))
        assert_same_bits(
            call(algorithm=algorithm, backend=backend), call(backend="reference"), nans_alike=True
        )

    check()


@pytest.mark.parametrize(("algorithm", "walk"), [("gather", "Spanning"), ("gcd", "Lattice")])
@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl", "gles"])
def test_2_3_gather_and_gcd_run_their_own_walks(backend, algorithm, walk):
    plan = pf.plan((9, 9), 3, dilation=2)
    cols = argument(np.ones(plan.cols_shape, np.float32), "cols")
    options = FoldOptions(
        plan._geometry.window, None, plan.shape, kinds.require(backend), algorithm=algorithm
    )
    _, text = calls.explain(COL2IM, options, [cols, None, None])
    assert re.findall(r"walk=(\w+)", text) == [walk, walk]
    assert {"opencl": "__kernel", "gles": "#version 310 es"}.get(backend, "kernel") in text


@pytest.mark.parametrize("gpu", ["cuda", "opencl", "gles"])
def test_1_scatter_stays_on_the_host(gpu):
    with pytest.raises(pf.BackendError, match="runs on the host"):
        pf.col2im(np.ones((2, 2), np.float32), (3,), 2, algorithm="scatter", backend=kinds.require(gpu))


@pytest.mark.parametrize("option", [{"reduce": "mean"}, {"weights": "hann"}, {"pad_mode": "edge"}])
def test_the_classic_algorithms_do_only_plain_sums(option):
    with pytest.raises(pf.GeometryError, match=f"only does plain sums, not {next(iter(option))}"):
        pf.col2im(np.ones((2, 2)), (3,), 2, algorithm="gcd", **option)


@functools.lru_cache(1)
def classic_columns():
    return classic.columns(
        Workload("", "", (1, 1, 512, 512), "columns", False, "float32", (16, 16), (1, 1), (8, 8), (1, 1))
    )


def test_4_the_classic_benchmark_has_its_hash(fold):
    image = fold(classic_columns(), (1, 1, 512, 512), 16, padding=8)
    assert hashlib.sha256(image.astype("<f4").tobytes()).hexdigest() == CLASSIC_SHA256


def test_5_opencv_deconvolution_ends_with_a_bias(backend):
    x, weight = np.ones((1, 1, 2, 2), np.float32), np.ones((1, 2, 3, 3), np.float32)
    image = pf.conv_transpose(x, weight, np.float32([10, 20]), stride=2, padding=1, backend=backend)
    assert (image[0] - np.outer([1, 2, 1], [1, 2, 1])).tolist() == [[[10] * 3] * 3, [[20] * 3] * 3]


def test_5_sums_are_not_kept_in_the_storage_type(fold):
    assert fold(np.ones((400, 400), ml_dtypes.bfloat16), (39, 39), 20).max() == 400


def test_6_miopen_halves_are_clamped_on_both_sides(fold):
    cols = np.float16([[0, 60000, -60000], [60000, -60000, 0]])
    assert fold(cols, (4,), 2, saturate=True).tolist() == [0, 65504, -65504, 0]


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_7_arm_weights_become_columns_with_the_bias_last(backend, dtype):
    weight, bias = np.arange(27).astype(dtype).reshape(3, 1, 3, 3), np.array([-1, -2, -3], dtype)
    assert_same_bits(
        pf.pack_weights(weight, bias, backend=backend), np.vstack([weight.reshape(3, 9).T, bias])
    )


@pytest.mark.parametrize("kernel", [1, 2])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_8_arm_im2col_keeps_padding_dilation_and_the_one_in_halves(backend, dtype, kernel):
    x = np.arange(1, 1 + 2 * 3 * 5 * 14).astype(dtype).reshape(2, 3, 5, 14)[..., ::2]
    pads = ((1, 0), (2, 1))
    rows = pf.im2col(x, kernel, padding=pads, dilation=2, layout="rows", append_ones=True, backend=backend)
    extent = 2 * kernel - 1
    windows = np.lib.stride_tricks.sliding_window_view(
        np.pad(x, ((0, 0), (0, 0), *pads)), (extent, extent), (2, 3)
    )
    expected = windows[..., ::2, ::2].transpose(0, 2, 3, 1, 4, 5).reshape(2, -1, 3 * kernel**2)
    assert_same_bits(rows, np.pad(expected, ((0, 0), (0, 0), (0, 1)), constant_values=1))


@pytest.mark.parametrize("width", [3, 2, 4, 8])
def test_9_arm_reduced_im2col_is_a_wide_copy_with_its_one(backend, width):
    x = np.arange(2 * 3 * 5 * width, dtype=np.float16).reshape(2, 3, 5, width)
    rows = pf.im2col(x, (5, width), layout="rows", append_ones=True, backend=backend)
    assert_same_bits(rows[:, 0], np.hstack([x.reshape(2, -1), np.ones((2, 1), np.float16)]))
    text = pf.plan(x.shape, (5, width), layout="rows").explain(x, backend=backend).partition("== col2im")[0]
    if backend not in ("cpu", "reference"):
        assert "axes: ()" in text
        assert f"itemsize={np.gcd(16, x.nbytes)}" in text


@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_10_arm_col2im_is_a_transpose(backend, dtype):
    product = np.arange(35 * 3).astype(dtype).reshape(35, 3)
    plan = pf.plan((3, 5, 7), (1, 1), layout="rows")
    image = plan.col2im(product, backend=backend)
    assert_same_bits(image, product.T.reshape(3, 5, 7))
    if backend not in ("cpu", "reference"):
        assert "axes: ()" in plan.explain(image, backend=backend).partition("== col2im")[2]


@pytest.mark.parametrize("dtype", ["int8", "float16", "float64"])
def test_11_composable_kernel_nhwc_rows(backend, dtype):
    x = np.arange(1, 121).astype(dtype).reshape(2, 4, 5, 3)
    options = {"stride": (1, 2), "dilation": (2, 1), "padding": ((0, 1), (1, 0))}
    rows = pf.im2col(x, 2, **options, layout="rows", channels_last=True, backend=backend).reshape(18, 12)
    padded = np.pad(x, ((0, 0), *options["padding"], (0, 0)))
    expected = [padded[n, y : y + 3 : 2, 2 * o : 2 * o + 2].ravel() for n, y, o in np.ndindex(2, 3, 3)]
    assert_same_bits(rows, np.array(expected))


def test_a_common_factor_does_not_skip_the_first_row_and_column(fold):
    options = {"stride": 2, "dilation": 2}
    image = fold(ones_for((5, 5), 2, **options), (5, 5), 2, **options)
    assert image.tolist() == np.outer([1, 0, 2, 0, 1], [1, 0, 2, 0, 1]).tolist()


def test_a_common_factor_does_not_write_into_the_next_channel(fold):
    options, buffer = {"stride": 2, "dilation": 2, "padding": 1}, np.full(30, -1, np.float32)
    fold(
        ones_for((1, 2, 3, 3), 2, **options), (1, 2, 3, 3), 2, **options, out=buffer[:18].reshape(1, 2, 3, 3)
    )
    assert buffer.tolist() == [0, 0, 0, 0, 4, 0, 0, 0, 0] * 2 + [-1] * 12


@pytest.mark.parametrize(("stride", "dilation"), [(50021, 50023), (70001, 100003)])
def test_the_modular_product_may_pass_32_bits(fold, stride, dilation):
    size, expected = 2 * stride + 2 * dilation + 1, {}
    cols = np.arange(1, 10, dtype=np.float32).reshape(3, 3)
    for tap, window in np.ndindex(3, 3):
        expected[window * stride + tap * dilation] = cols[tap, window]
    image = fold(cols, (size,), 3, stride=stride, dilation=dilation)
    assert {int(at): image[at] for at in np.flatnonzero(image)} == expected


def test_a_kernel_larger_than_the_image_is_an_error_unless_covered(fold):
    cols = np.arange(25, dtype=np.float32)[:, None]
    with pytest.raises(pf.GeometryError, match="no window fits"):
        fold(cols, (3, 3), 5)
    assert_same_bits(fold(cols, (3, 3), 5, padding="cover"), cols.reshape(5, 5)[:3, :3])


@pytest.mark.parametrize(
    "backend", ["cpu", "cuda", *(pytest.param(name, marks=pytest.mark.slow) for name in ("opencl", "gles"))]
)
def test_offsets_past_32_bits(backend):
    kinds.require(backend)
    x = np.random.default_rng(0).integers(0, 256, (1, 1, 2048, 2048), np.uint8)
    cols = pf.im2col(x, 23, backend=backend)
    assert cols.size > 2**31
    np.testing.assert_array_equal(cols[0, :, -1], x[0, 0, -23:, -23:].ravel())
    if backend in ("cpu", "cuda"):
        np.testing.assert_array_equal(pf.col2im(cols, x.shape, 23, reduce="max", backend=backend), x)
