"""Window reductions under PyTorch's autograd, transforms and compilers."""

import functools
import io

import pytest
from support import reductions

import patchfold as pf
from patchfold import devices

torch = pytest.importorskip("torch")

from torch.autograd import gradcheck, gradgradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402

REDUCTIONS = ["min", "median", -2, "sum", "mean", "var", "std"]
WINDOWS = [
    {"stride": (2, 1), "dilation": (1, 2), "padding": "cover"},
    {"pad_mode": "constant", "pad_value": 0.3, "channels_last": True, "footprint": [[1, 1, 0], [0, 1, 1]]},
    {"pad_mode": "ignore", "skip_nan": True, "padding": ((0, 0), (1, 1))},
]


def normal(*shape, device="cpu", dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).to(device).requires_grad_()


def reduced(x, reduce, window, **more):
    holes = torch.arange(x.shape[-1]) == (2 if window.get("skip_nan") else -1)
    return pf.reduce_windows(x.masked_fill(holes, torch.nan), (2, 3), reduce, **window, **more)


def with_gradient(function, x):
    result = function(x)
    return result, *torch.autograd.grad(result.square().sum(), x)


def network(x):
    return sum(pf.reduce_windows(x, 3, reduce) for reduce in ("median", "mean", "std"))


@pytest.mark.parametrize("window", WINDOWS)
@pytest.mark.parametrize("reduce", REDUCTIONS)
def test_derivatives_of_two_orders_in_both_modes(reduce, window):
    function, x = (
        functools.partial(reduced, reduce=reduce, window=window, backend="reference"),
        normal(2, 2, 4, 5),
    )
    assert gradcheck(function, [x], check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, [x], check_fwd_over_rev=True, fast_mode=True)


def test_a_selection_s_gradient_goes_to_the_first_tap_that_holds_it(device):
    def gradient(values, reduce, **options):
        x = torch.tensor(values, device=device, requires_grad=True)
        pf.reduce_windows(x, 3, reduce, **options).sum().backward()
        return x.grad.tolist()

    assert gradient([2.0, 2, 2, 1], "median", padding=0) == [1, 1, 0, 0]
    assert gradient([1.0, 5, torch.nan, 7], "max", padding=0) == [0, 0, 2, 0]
    assert gradient([-1.0, -2, -3], "max", pad_mode="constant") == [1, 0, 0]
    assert gradient([torch.nan] * 3 + [4.0], "min", padding=0, skip_nan=True) == [0, 0, 0, 1]
    assert gradient([3.0, 3, 3], "std") == [0, 0, 0]


def test_the_gradient_of_a_variance_far_from_zero(device):
    x = (normal(9, 11, device=device) + 1e6).float()
    narrow, wide = (with_gradient(lambda x: pf.reduce_windows(x, 3, "var"), each) for each in (x, x.double()))
    assert_close(narrow, wide, atol=1e-4, rtol=1e-4, check_dtype=False)


@pytest.mark.parametrize("portable", [False, True])
def test_a_long_window_far_from_zero(portable, monkeypatch, replan):
    def std(x):
        return pf.reduce_windows(x, (1001,), "std", padding=0)

    x = torch.stack([normal(1001) + 1e6, torch.full((1001,), 1000000.3)]).float()
    expected = with_gradient(lambda x: x.double().std(1, correction=0, keepdim=True).float(), x)
    monkeypatch.setattr(devices, "reaches", lambda device: not portable)
    assert_close(with_gradient(std, x), expected, atol=1e-8, rtol=1e-5)


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("reduce", ["mean", "var", "std"])
def test_the_ends_of_a_float_s_range(reduce, portable, monkeypatch, replan):
    x, expected = map(torch.tensor, reductions.extremes(reduce, "f4"))
    monkeypatch.setattr(devices, "reaches", lambda device: not portable)
    got = pf.reduce_windows(x.requires_grad_(), (6,), reduce, padding=0)
    assert_close(got, expected, atol=0, rtol=1e-6)
    wide = getattr(x.double(), reduce)(1, **{} if reduce == "mean" else {"correction": 0})
    kept = got.isfinite()[:, 0] | (not portable)
    gradients = (torch.autograd.grad(each[kept].sum(), x) for each in (got, wide))
    assert_close(*gradients, atol=0, rtol=1e-5)


@pytest.mark.parametrize(("tap", "upstream"), [(2e-35, 65536), (2e-40, 1), (3.4e38, 1e-6)])
def test_the_gradient_of_a_deviation_does_not_depend_on_its_size(tap, upstream):
    def std(x):
        return pf.reduce_windows(x, 2, "std", padding="valid")

    x, change = torch.tensor([0, tap], requires_grad=True), torch.tensor([0.0, upstream])
    (gradient,) = torch.autograd.grad(std(x), x, change[1:])
    assert_close(gradient, torch.tensor([-0.5, 0.5]) * upstream, atol=0, rtol=1e-3)
    assert_close(torch.func.jvp(std, (x.detach(),), (change,))[1], change[1:] / 2, atol=0, rtol=1e-3)


@pytest.mark.parametrize("reduce", ["max", "mean"])
def test_gradients_of_16_bits_are_summed_wider(reduce, device):
    x = torch.ones(1, dtype=torch.bfloat16, device=device, requires_grad=True)
    pf.reduce_windows(x, 2, reduce, padding=((0, 512),)).sum().backward()
    assert x.grad.tolist() == [512]


def test_vmap_of_gradients():
    x, gradient = normal(3, 1, 2, 4, 5), torch.func.grad(lambda x: network(x).square().sum())
    assert_close(torch.vmap(gradient)(x), torch.stack([gradient(each) for each in x]))


def test_compiling_for_any_size(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    def cross(x):
        return pf.reduce_windows(x, (1, 3), "median", footprint=[[1, 0, 1]]) + pf.reduce_windows(x, 2, "mean")

    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(cross, backend=counter, fullgraph=True, dynamic=True)
    for x in (normal(2, 3, 7, 8, device=device), normal(4, 5, 9, 11, device=device)):
        assert_close(with_gradient(compiled, x), with_gradient(cross, x))
    assert counter.frame_count == 1


def test_export():
    class Model(torch.nn.Module):
        def forward(self, x):
            return network(x)

    x, stored = normal(1, 2, 4, 5), io.BytesIO()
    torch.export.save(torch.export.export(Model(), (x,)), stored)
    assert_close(torch.export.load(stored).module()(x), network(x))


@pytest.mark.parametrize("window", WINDOWS)
def test_a_device_with_no_backend(window, monkeypatch, replan):
    def results(**backend):
        x = normal(2, 2, 4, 5).round(decimals=1)
        found = [
            with_gradient(functools.partial(reduced, reduce=each, window=window, **backend), x + 0.0)
            for each in REDUCTIONS
        ]
        return found, [
            pf.reduce_windows(x.int(), 3, each, pad_mode="ignore", **backend) for each in REDUCTIONS
        ]

    expected = results(backend="reference")
    monkeypatch.setattr(devices, "reaches", lambda device: False)
    assert_close(results(), expected)
