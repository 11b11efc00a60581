"""Convolution by GEMM, against PyTorch's own. On small whole numbers every order of adding agrees."""

import re
import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.cases import PAD_MODES, examples
from support.kinds import OnlyDLPack, Target
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.runtime import calls

torch = pytest.importorskip("torch")
F = torch.nn.functional

TARGETS = [Target(name, "numpy") for name in ("reference", "cpu", "cuda", "opencl", "gles")]
TARGETS += [Target("cpu", "torch"), Target("cuda", "torch_cuda"), Target("cuda", "cupy")]


def whole(*shape, dtype="float32", most=3):
    return np.random.default_rng(sum(shape)).integers(-most, most + 1, shape).astype(dtype)


def random_layer(rng):
    rank, groups = rng.randint(1, 3), rng.choice([1, 1, 2, 3])
    kernel = [rng.choice([1, 1, 2, 3, 4][: 6 - rank]) for _ in range(rank)]
    stride, dilation = ([rng.choice([1, 1, 2, 3]) for _ in range(rank)] for _ in range(2))
    spatial = [d * (k - 1) + rng.randint(1, 18 // rank) for k, d in zip(kernel, dilation, strict=True)]
    channels, filters = (groups * rng.randint(1, 3) for _ in range(2))
    options = {"stride": stride, "dilation": dilation, "groups": groups}
    return whole(rng.randint(1, 3), channels, *spatial), filters, kernel, options


def run(target, function, rng, x, weight, bias, **options):
    """In either image order, with a workspace from the least possible up to the default."""
    last = rng.random() < 0.5
    arrays = [np.moveaxis(x, 1, -1) if last else x, weight, bias]
    placed = [None if array is None else target.kind.place(array).array for array in arrays]
    options = {name: tuple(value) if isinstance(value, list) else value for name, value in options.items()}
    options |= {"channels_last": last, "backend": target.backend}
    with pytest.raises(pf.GeometryError, match="workspace=1 is too small") as refusal:
        function(*placed, workspace=1, **options)
    least = int(re.search(r"takes (\d+) bytes", str(refusal.value))[1])
    # Every piece of another size is another kernel, so the slow compilers get few pieces.
    workspace = rng.choice(
        [None, 200 * least] + [least, 7 * least, 30 * least] * (target.backend == "reference" or x.ndim == 3)
    )
    with mock.patch.object(calls, "run", wraps=calls.run) as made:
        result = target.kind.fetch(function(*placed, workspace=workspace, **options))
    pairs = [(call.args[1][0].view.shape, call.args[1][-1].view.shape) for call in made.call_args_list]
    pairs = [
        pair[::-1] if len(call.args[1]) > 2 else pair
        for pair, call in zip(pairs, made.call_args_list, strict=True)
    ]
    columns = [cols for image, cols in pairs if cols[1:] != (1, np.prod(image[1:]))]
    # A second call is a replay, here on other memory.
    doubled = [
        None if array is None else target.kind.place(array * scale).array
        for array, scale in zip(arrays, (2, 1, 2), strict=True)
    ]
    np.testing.assert_array_equal(
        target.kind.fetch(function(*doubled, workspace=workspace, **options)), 2 * result
    )
    assert workspace is None or all(4 * np.prod(shape) <= workspace for shape in columns)
    return np.moveaxis(result, -1, 1) if last else result


def budget(target):
    return examples({"reference": 25, "cpu": 10, "cuda": 10}.get(target.backend, 3))


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_conv(target):
    target.required()

    @budget(target)
    @given(st.randoms(use_true_random=True))
    def check(rng):
        x, filters, kernel, options = random_layer(rng)
        weight, bias = (
            whole(filters, x.shape[1] // options["groups"], *kernel),
            rng.choice([None, whole(filters)]),
        )
        pads, mode = (
            [(rng.choice([0, 0, 1, 3]), rng.choice([0, 0, 2])) for _ in kernel],
            rng.choice(PAD_MODES),
        )
        tensors = [
            None if a is None else torch.from_numpy(a)
            for a in (np.pad(x, [(0, 0)] * 2 + pads, mode), weight, bias)
        ]
        expected = getattr(F, f"conv{len(kernel)}d")(*tensors, **options)
        got = run(target, pf.conv, rng, x, weight, bias, padding=pads, pad_mode=mode, **options)
        np.testing.assert_array_equal(got, expected.numpy(), strict=True)

    check()


@pytest.mark.parametrize("target", TARGETS, ids=str)
def test_conv_transpose(target):
    target.required()

    @budget(target)
    @given(st.randoms(use_true_random=True))
    def check(rng):
        x, filters, kernel, options = random_layer(rng)
        weight, bias = (
            whole(x.shape[1], filters // options["groups"], *kernel),
            rng.choice([None, whole(filters)]),
        )
        options["padding"] = [rng.randint(0, k // 2) for k in kernel]
        options["output_padding"] = [
            rng.randrange(max(steps)) for steps in zip(options["stride"], options["dilation"], strict=True)
        ]
        tensors = [None if a is None else torch.from_numpy(a).double() for a in (x, weight, bias)]
        expected = getattr(F, f"conv_transpose{len(kernel)}d")(*tensors, **options).float()
        np.testing.assert_array_equal(
            run(target, pf.conv_transpose, rng, x, weight, bias, **options), expected.numpy(), strict=True
        )

    check()


@pytest.mark.parametrize("dtype", ["float16", ml_dtypes.bfloat16, "float64", "complex64", "int32"])
def test_other_types(dtype):
    x, weight, bias = whole(2, 2, 5, 6, most=2), whole(2, 2, 3, 2, most=2), whole(2)
    for function in (pf.conv, pf.conv_transpose):
        got = function(x.astype(dtype), weight.astype(dtype), bias.astype(dtype), padding=1)
        np.testing.assert_array_equal(got, function(x, weight, bias, padding=1).astype(dtype), strict=True)


@pytest.mark.parametrize("batch", [(), (0,), (2, 3)])
def test_any_number_of_batch_axes(batch):
    x, weight = whole(*batch, 2, 6), whole(2, 2, 3)
    for ours, theirs in ((pf.conv, F.conv1d), (pf.conv_transpose, F.conv_transpose1d)):
        expected = theirs(torch.from_numpy(x.reshape(-1, 2, 6)), torch.from_numpy(weight)).numpy()
        np.testing.assert_array_equal(
            ours(x, weight), expected.reshape(batch + expected.shape[1:]), strict=True
        )


def test_same_padding_multiplies_the_size_by_the_stride():
    for kernel in (1, 2, 5):
        assert pf.conv_transpose(whole(1, 1, 7), whole(1, 1, kernel), stride=3, padding="same").shape == (
            1,
            1,
            21,
        )


def test_a_second_call_is_replayed_unless_the_first_had_ambiguous_arguments():
    x, weight = whole(2, 2, 3), whole(2, 2, 3) + 1
    expected = F.conv1d(torch.from_numpy(x), torch.from_numpy(weight), padding=2).numpy()
    pf.conv(x, x, padding=2)
    np.testing.assert_array_equal(pf.conv(x, weight, padding=2), expected)
    with mock.patch("patchfold.composite.convolution.forward.Layer", side_effect=AssertionError):
        np.testing.assert_array_equal(pf.conv(x, weight, padding=2), expected)


def test_other_libraries_meet_in_numpy():
    jax = pytest.importorskip("jax")
    x, weight = whole(1, 2, 5, 5), whole(3, 2, 2, 2)
    for given_x, kind in (
        (jax.device_put(x, jax.devices("cpu")[0]), jax.Array),
        (torch.from_numpy(x), torch.Tensor),
        (OnlyDLPack(x), np.ndarray),
    ):
        result = pf.conv(given_x, weight)
        assert isinstance(result, kind)
        assert_same_bits(np.asarray(result), pf.conv(x, weight))


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize("groups", [1, 2])
def test_a_pointwise_convolution_copies_nothing(last, groups, replan):
    x, weight = whole(2, 64, 64, 64), whole(4, 64 // groups, 1, 1)
    tracemalloc.start()
    result = pf.conv(x, weight, groups=groups, channels_last=last)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < result.nbytes + x.nbytes // 16


@pytest.mark.parametrize("last", [False, True])
def test_packed_weights_times_rows_are_the_convolution(target, last):
    x, weight, bias = whole(2, 3, 3, 3), whole(5, 3, 2, 3), whole(5)
    placed = (target.kind.place(array).array for array in (weight, bias))
    packed = target.kind.fetch(pf.pack_weights(*placed, channels_last=last, backend=target.backend))
    rows = pf.im2col(x, (2, 3), layout="rows", append_ones=True, channels_last=last)
    expected = pf.conv(x, weight, bias, channels_last=last)
    np.testing.assert_array_equal(
        rows @ packed, (expected if last else np.moveaxis(expected, 1, -1)).reshape(2, -1, 5)
    )


X, W = whole(1, 4, 5, 5), whole(4, 4, 3, 3)


@pytest.mark.parametrize("function", [pf.conv, pf.conv_transpose])
@pytest.mark.parametrize(
    ("arguments", "options", "error", "message"),
    [
        ((X, W[0, 0]), {}, pf.GeometryError, "weight has shape (3, 3)"),
        ((X[0, 0], W), {}, pf.GeometryError, "x has shape (5, 5)"),
        ((X, W), {"channels_last": True}, pf.GeometryError, "has 5 channel(s)"),
        ((X, W), {"groups": 3}, pf.GeometryError, "groups=3 must divide"),
        ((X, W), {"groups": 0}, pf.GeometryError, "groups=0"),
        ((X, W, whole(3)), {}, pf.GeometryError, "one value per filter"),
        ((X, W.astype(float)), {}, pf.DTypeError, "weight has type float64"),
        ((X, W), {"workspace": 1.5}, pf.GeometryError, "workspace=1.5"),
        ((X, W), {"stride": 0}, pf.GeometryError, "stride=0"),
        ((X, W), {"backend": "tpu"}, pf.BackendError, "backend='tpu'"),
        ((X, torch.from_numpy(W).requires_grad_()), {}, pf.BackendError, "weight needs a gradient"),
    ],
)
def test_bad_layers(function, arguments, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        function(*arguments, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"output_padding": 1}, "below the stride"),
        ({"padding": 4}, "nothing is left"),
        ({"padding": "cover"}, "no meaning"),
    ],
)
def test_bad_transposed_geometry(options, message):
    with pytest.raises(pf.GeometryError, match=message):
        pf.conv_transpose(X, W, **options)


@pytest.mark.parametrize("function", [pf.conv, pf.conv_transpose])
def test_a_type_that_the_library_cannot_multiply(function):
    with pytest.raises(pf.DTypeError, match="which torch cannot multiply"):
        function(torch.from_numpy(X > 0), torch.from_numpy(W > 0))


def test_errors_name_the_callers_own_shape():
    with pytest.raises(pf.GeometryError, match=re.escape("axis 1 of shape (2, 4, 4, 2)")):
        pf.conv(whole(2, 4, 4, 2), whole(2, 1, 5, 5), channels_last=True, groups=2)
