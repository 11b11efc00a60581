"""Devices with no backend. The CPU stands in for one with values, and fake tensors for ROCm, MPS and XPU."""

import random
from unittest import mock

import numpy as np
import pytest
from hypothesis import given
from support import cases, layers
from support.cases import examples, geometries, random_bits
from support.memory import assert_same_bits

import patchfold as pf
from patchfold import compat, devices
from patchfold.devices.gpu import cuda
from patchfold.runtime.arguments import is_out_of_reach

torch = pytest.importorskip("torch")

from torch._subclasses import FakeTensorMode  # noqa: E402
from torch.utils._python_dispatch import TorchDispatchMode  # noqa: E402

import patchfold.torch as pft  # noqa: E402
from patchfold.arrays.torch import ADAPTER, torch_type  # noqa: E402
from patchfold.core.view import host_view  # noqa: E402

F = torch.nn.functional


@pytest.fixture
def no_backend(monkeypatch, replan):
    """NumPy arrays keep theirs, and give the right values."""
    view = ADAPTER.view

    def only_for_tables(tensor, name):
        assert name == "weights", f"a backend was to be given {name}"
        return view(tensor, name)

    monkeypatch.setattr(devices, "reaches", lambda device: False)
    monkeypatch.setattr(ADAPTER, "view", only_for_tables)
    torch.compiler.reset()
    return monkeypatch


def tensor(array):
    return ADAPTER.from_host(array.copy(), host_view(array))


def test_im2col_moves_the_bits_of_every_type(no_backend):
    for dtype in [each for each in cases.FOLDABLE + cases.FLOAT8 if each.isnative]:
        x, options = random_bits((2, 3, 4), dtype), {"padding": 1, "pad_value": 1, "append_ones": True}
        cols = pf.im2col(tensor(x), (2,), **options)
        assert cols.dtype == torch_type(dtype)
        assert_same_bits(cols.view(torch.uint8).numpy().view(dtype), pf.im2col(x, (2,), **options))


def test_random_calls_agree_with_the_reference(no_backend):
    names = "float32", "float64", "float16", "int32", "uint8", "uint16", "bool", "complex64"
    types = [np.dtype(name) for name in names]

    @examples(150)
    @given(geometries(2000))
    def check(case):
        rng, plan = random.Random(case.seed), pf.plan(case.shape, case.kernel, **case.options, pad_value=1)
        dtype, result, options = cases.fold_options(rng, case, types)
        if type(options.get("weights")) is np.ndarray:
            options["weights"] = abs(options["weights"])  # Divisors that cancel would magnify the rounding.
        draw = np.random.default_rng(case.seed).integers
        x, cols, image = (draw(0, 99, shape) for shape in (plan.shape, plan.cols_shape, plan.shape))
        x, cols, image = x.astype(dtype), cols.astype(dtype), image.astype(result)
        ours = plan.im2col(tensor(x), tensor(cols) if rng.random() < 0.3 else None)
        assert ours.is_contiguous()
        assert_same_bits(ours.numpy(), plan.im2col(x, backend="reference"))
        out = tensor(image) if options.get("accumulate") or rng.random() < 0.3 else None
        ours = plan.col2im(tensor(cols), out, **options, dtype=result)
        assert ours.is_contiguous() if out is None else ours is out
        expected = plan.col2im(cols, image, **options, backend="reference")
        assert ours.numpy().dtype == result
        rounded = result.kind in "iu" and (dtype.kind == "f" or bool({"weights", "bias"} & set(options)))
        np.testing.assert_allclose(ours, expected, 2e-3 if result == "float16" else 1e-5, max(rounded, 1e-4))

    check()


def with_gradients(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    result = function(*inputs)
    return result, *torch.autograd.grad(result.sin().sum(), inputs)


FOUR_AXES = [
    ("conv", "4d", (2, 2, 3, 3, 3, 3), (2, 1, 2, 2, 1, 2), {"groups": 2, "padding": 1}),
    ("conv_transpose", "4d", (2, 2, 2, 2, 2), (2, 3, 2, 1, 2, 2), {"dilation": 2, "output_padding": 1}),
]


@pytest.mark.parametrize("case", layers.ALL + FOUR_AXES, ids=layers.name_of)
def test_convolutions_and_their_gradients(request, case):
    name, _, x, weight, options = case
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in (x, weight, layers.filters(case))]

    def layer(*tensors):
        return getattr(pf, name)(*tensors, **options)

    expected = with_gradients(layer, *inputs)
    request.getfixturevalue("no_backend")
    torch.testing.assert_close(with_gradients(layer, *inputs), expected)
    assert layer(*inputs).is_contiguous()
    assert layer(inputs[0].new_empty(0, *x), *inputs[1:]).shape == (0, *expected[0].shape)


def network(x, weight, bias):
    y = pf.conv(x, weight, bias, padding=1, pad_mode="reflect")
    rows = pf.im2col(y, 3, stride=2, padding="same", layout="rows")
    y = pf.col2im(rows, y.shape, 3, stride=2, padding="same", layout="rows", reduce="mean", weights="hann")
    y = pft.fold(pft.unfold(y, 2), y.shape[-2:], 2)
    y = pft.fold(pft.unfold(y[:, None], (1, 2, 2)), y.shape[1:], (1, 2, 2))[:, 0]
    return pf.conv_transpose(y, weight, bias, stride=2) + pf.pack_weights(weight, bias)[0, 0]


class Network(torch.nn.Module):
    forward = staticmethod(network)


def operands(device="cpu"):
    return [torch.rand(shape, device=device) / 8 for shape in ((2, 3, 5, 6), (3, 3, 3, 3), (3,))]


def test_eager_compiled_mapped_and_stored_programs(request):
    inputs = operands()
    expected, stored = (
        with_gradients(network, *inputs),
        torch.export.export(Network(), tuple(inputs)).module(),
    )
    request.getfixturevalue("no_backend")
    for function in (
        network,
        stored,
        torch.compile(network, fullgraph=True, backend="aot_eager"),
        lambda x, *rest: torch.vmap(network, (0, None, None))(x[None], *rest)[0],
    ):
        torch.testing.assert_close(with_gradients(function, *inputs), expected, rtol=1e-4, atol=1e-3)
    with torch.inference_mode():
        torch.testing.assert_close(stored(*inputs), expected[0])


def test_compiled_for_any_size_a_mean_of_nothing_is_still_refused(no_backend):
    def halves(x, out):
        pf.im2col(x, (2,), stride=2, out=out)
        return pf.col2im(pf.im2col(x, (2,), stride=2), x.shape, (2,), stride=2, reduce="mean")

    compiled = torch.compile(halves, fullgraph=True, dynamic=True, backend="aot_eager")
    x, out = torch.arange(10.0), torch.zeros(2, 5)
    assert torch.equal(compiled(x, out), x)
    assert torch.equal(out, x.view(5, 2).T)
    with pytest.raises(pf.GeometryError, match="beyond every window"):
        compiled(torch.arange(11.0), out)


def test_the_drop_ins_of_other_libraries(no_backend):
    x = np.arange(30, dtype=np.float32).reshape(5, 6)
    for function in (
        lambda x: compat.reconstruct_from_patches_2d(compat.extract_patches_2d(x, (2, 3)), (5, 6)),
        lambda x: compat.extract_patches_2d(x, (2, 3), max_patches=4, random_state=0),
        lambda x: compat.matlab_col2im(
            compat.matlab_im2col(x, [2, 4], "distinct"), [2, 4], [5, 6], "distinct"
        ),
        lambda x: compat.matlab_im2col(x, [9, 9]),
        lambda x: compat.extract_patches(x[None, ..., None], [1, 2, 2, 1], [1] * 4, [1] * 4, "SAME"),
        lambda x: compat.onnx_col2im(x.T[None], [6], [2]),
    ):
        np.testing.assert_array_equal(function(tensor(x)).numpy(), function(x), strict=True)
    integers = tensor(x[None]).short()
    assert torch.equal(
        pft.fold(pft.unfold(integers, 2), (5, 6), 2), F.fold(F.unfold(tensor(x[None]), 2), (5, 6), 2)
    )
    assert "the array library's own operators" in pf.plan((5, 6), 2).explain(tensor(x))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"bias": [1, 2]}, pf.GeometryError, "one value per channel"),
        ({"out": torch.ones(4)}, pf.GeometryError, "they must be equal"),
        ({"reduce": "mean", "weights": [1, 0]}, pf.GeometryError, "only under weights of 0"),
    ],
)
def test_errors_are_those_of_any_device(monkeypatch, replan, options, error, message):
    monkeypatch.setattr(devices, "reaches", lambda device: False)
    with pytest.raises(error, match=message):
        pf.col2im(torch.ones(2, 2), 3, 2, **options)


class NoDoubles(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if torch.is_tensor(result) and not result.is_cpu:
            assert result.dtype not in (torch.float64, torch.complex128), op
        return result


def test_a_device_without_float64_never_gets_one(no_backend):
    no_backend.setattr(ADAPTER, "has_doubles", lambda device: False)
    pixels = torch.tensor([[10, 20], [31, 40]], dtype=torch.uint8)
    assert pf.col2im(pixels, 3, 2, reduce="mean", weights=[1.0, 3.0], bias=[0.25]).tolist() == [10, 28, 40]
    with NoDoubles():
        cols = pixels.to("meta")
        assert pf.col2im(cols, 3, 2, weights=[1.0, 3.0], bias=[0.25], fill=1).is_meta
        assert pf.col2im(cols, 3, 2, reduce="wola", weights="hann", dtype="float32").is_meta
        assert compat.reconstruct_from_patches_2d(cols[None], (2, 2)).dtype == torch.float32
        with pytest.raises(pf.DTypeError, match="dtype=float64 does not exist on meta"):
            pf.col2im(cols, 3, 2, dtype="float64")


@pytest.fixture
def asked(monkeypatch):
    """The questions put to the backends, which reach no GPU."""
    monkeypatch.setattr(cuda, "reaches", mock.Mock(return_value=False))
    devices.reaches.cache_clear()
    yield cuda.reaches
    devices.reaches.cache_clear()


def test_a_device_is_asked_about_once(asked):
    with FakeTensorMode():
        for name in ("cuda:0", "cuda:0", "mps", "xpu", "cpu", "meta"):
            assert is_out_of_reach(torch.empty(1, device=name)) == (name not in ("cpu", "meta"))
        assert not ADAPTER.has_doubles(torch.empty(1, device="mps"))
    assert asked.call_count == 1


def test_no_cuda_kernel_is_given_a_pointer_of_rocm(asked, monkeypatch):
    asked.return_value = True  # The machine has an NVIDIA card too.
    with FakeTensorMode():
        x = torch.empty(4, 4, device="cuda:0")
    monkeypatch.setattr(torch.version, "hip", "6.4")
    assert is_out_of_reach(x)
    with pytest.raises(pf.BackendError, match="cuda:0 under ROCm, which no backend reaches"):
        ADAPTER.view(x, "x")


def test_a_named_backend_is_not_replaced(no_backend):
    x = torch.ones(1, 2, 2)
    for function in (
        lambda: pf.im2col(x, (2,), backend="cpu"),
        lambda: pf.col2im(x[0], 3, 2, backend="cpu"),
        lambda: pf.conv(x, x, backend="cpu"),
        lambda: pf.pack_weights(x, backend="cpu"),
    ):
        with pytest.raises(AssertionError, match="a backend was to be given"):
            function()
