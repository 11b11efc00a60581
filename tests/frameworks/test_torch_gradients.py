"""Derivatives of every order and mode, torch.func, and autocast."""

import random

import numpy as np
import pytest
from hypothesis import given
from support import layers
from support.cases import PAD_MODES, examples, geometries

import patchfold as pf

torch = pytest.importorskip("torch")
F = torch.nn.functional

LAYOUTS = ("columns", "rows", "patches")


def leaf(shape, device="cpu", dtype=torch.float64):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).to(device).requires_grad_()


def check_derivatives(function, *inputs):
    settings = {"fast_mode": True, "check_batched_grad": False}
    assert torch.autograd.gradcheck(function, inputs, check_forward_ad=True, **settings)
    assert torch.autograd.gradgradcheck(function, inputs, check_fwd_over_rev=True, **settings)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("pad_mode", PAD_MODES)
def test_every_pad_mode_and_layout(device, pad_mode, layout):
    options = {"stride": (2, 1), "padding": ((1, 3), 1), "dilation": (1, 2), "pad_value": 7}
    options |= {"pad_mode": pad_mode, "layout": layout, "append_ones": layout == "rows"}
    plan = pf.plan((2, 2, 3, 4), 2, **options)
    check_derivatives(plan.im2col, leaf(plan.shape, device))
    check_derivatives(
        lambda cols, bias: plan.col2im(cols, bias=bias), leaf(plan.cols_shape, device), leaf((2,), device)
    )


def test_random_calls(device):
    @examples(8)
    @given(geometries(3000))
    def check(case):
        rng, plan = random.Random(case.seed), case.plan
        if 0 in plan.shape:
            return
        dtype = rng.choice([torch.float64, torch.float64, torch.complex128])
        weights = rng.choice([None, "hann", leaf(case.kernel).detach().numpy() + 4])
        reduce = rng.choice(["sum", "mean", "wola"])
        bias = leaf(rng.choice([(), (case.channels,)]), device, rng.choice([dtype, torch.float64]))
        check_derivatives(plan.im2col, leaf(plan.shape, device, dtype))
        check_derivatives(
            lambda cols, bias: plan.col2im(
                cols, None, reduce, weights=weights, bias=bias, fill=0, dtype=dtype
            ),
            leaf(plan.cols_shape, device, rng.choice([dtype, torch.float64])),
            bias,
        )

    check()


def test_gradcheck_in_full_with_batched_gradients():
    def round_trip(x):
        return pf.col2im(pf.im2col(x, 2, padding=1) ** 2, x.shape, 2, padding=1, reduce="mean")

    x = leaf((1, 1, 3, 3))
    assert torch.autograd.gradcheck(
        round_trip, x, check_forward_ad=True, check_batched_forward_grad=True, check_batched_grad=True
    )
    assert torch.autograd.gradgradcheck(round_trip, x, check_batched_grad=True)


@pytest.mark.parametrize("case", layers.ALL, ids=layers.name_of)
def test_convolutions(device, case):
    name, variant, x, weight, options = case
    dtype = torch.complex128 if variant in ("plain", "grouped") else torch.float64
    inputs = [leaf(shape, device, dtype) for shape in (x, weight, (layers.filters(case),))]
    check_derivatives(lambda *tensors: getattr(pf, name)(*tensors, **options), *inputs)


def test_one_input_alone_may_need_a_gradient():
    x, weight, bias = leaf((1, 2, 4, 4)), leaf((3, 2, 2, 2)), leaf((3,))
    check_derivatives(lambda b: pf.conv(x.detach(), weight.detach(), b), bias)
    check_derivatives(lambda w: pf.conv(x.detach(), w, bias.detach().numpy()), weight)
    check_derivatives(lambda w, b: pf.pack_weights(w, b, channels_last=True), weight, bias)
    counts = torch.ones(1, 12, 9, dtype=torch.int32)
    check_derivatives(lambda b: pf.col2im(counts, (1, 3, 4, 4), 2, reduce="max", bias=b, dtype=b.dtype), bias)


@pytest.mark.parametrize("channels_last", [False, True])
def test_packing_with_a_gradient_gives_the_same_matrix(channels_last):
    weight, bias = leaf((3, 2, 4, 5)), leaf((3,))
    packed = pf.pack_weights(weight, bias, channels_last=channels_last)
    assert packed.is_contiguous()
    assert torch.equal(packed, pf.pack_weights(weight.detach(), bias.detach(), channels_last=channels_last))


def test_an_empty_batch_has_zero_gradients():
    x, weight = leaf((0, 2, 4, 4)), leaf((2, 2, 3, 3))
    (pf.conv(x, weight).sum() + pf.conv_transpose(x, weight).sum() + pf.im2col(x, 2).sum()).backward()
    assert x.grad.shape == x.shape
    assert not weight.grad.any()


def test_out_gives_no_gradient():
    cols, message = leaf((4, 9)), "not given with out"

    def fold(cols):
        return pf.col2im(cols, (4, 4), 2, out=torch.zeros(4, 4, dtype=torch.float64))

    with pytest.raises(pf.BackendError, match=message):
        fold(cols)
    with pytest.raises(pf.BackendError, match=message), torch.autograd.forward_ad.dual_level():
        fold(torch.autograd.forward_ad.make_dual(cols.detach(), cols.detach()))
    with pytest.raises(pf.BackendError, match=message):
        torch.func.grad(lambda cols: fold(cols).sum())(cols)
    with torch.no_grad():
        assert fold(cols).shape == (4, 4)


def test_a_refused_gradient_names_its_one_cause():
    cols, bias = np.ones((4, 9)), leaf(())
    with pytest.raises(
        pf.BackendError, match=r"^bias .* only if the call's first array is a tensor too; conv"
    ):
        pf.col2im(cols, (4, 4), 2, bias=bias)
    assert pf.col2im(torch.as_tensor(cols), (4, 4), 2, bias=bias).requires_grad
    for x in (cols, torch.as_tensor(cols)):
        with pytest.raises(pf.BackendError, match=r"^out .* not given with out; .* pass out.detach\(\)$"):
            pf.col2im(x, (4, 4), 2, out=leaf((4, 4)))
    assert "im2col on backend cpu" in pf.plan((4, 4), 2).explain(leaf((4, 4)))


@pytest.mark.parametrize("size", [8, 1024])
def test_results_can_be_changed_in_place_and_keep_no_input(size):
    x = leaf((size, size), dtype=torch.float32)
    with torch.autograd.graph.saved_tensors_hooks(pytest.fail, pytest.fail):
        cols = pf.im2col(x, 2, stride=2)
        image = pf.col2im(cols.add_(1), x.shape, 2, stride=2)
    image.mul_(3).sum().backward()
    assert torch.equal(x.grad, torch.full_like(x, 3))


def block(x, weight, unfold, fold, conv):
    return fold(unfold(conv(x, weight)).sin()).square().sum()


OURS = (lambda y: pf.im2col(y, 2), lambda c: pf.col2im(c, (*c.shape[:-2], 2, 3, 3), 2), pf.conv)
THEIRS = (lambda y: F.unfold(y, 2), lambda c: F.fold(c, (3, 3), 2), F.conv2d)


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:Attempted to insert a get_attr")
@pytest.mark.parametrize(
    "transform",
    [
        lambda f: torch.func.grad(f, (0, 1)),
        lambda f: torch.func.jacfwd(f, (0, 1)),
        lambda f: torch.func.hessian(f, (0, 1)),
        lambda f: lambda x, w: torch.vmap(torch.func.grad(f, 1), (0, None))(torch.stack([x, -x]), w),
        lambda f: lambda x, w: torch.vmap(f, (None, 0))(x, torch.stack([w, 2 * w])),
        lambda f: lambda x, w: torch.func.linearize(f, x, w)[1](x.cos(), w.cos()),
    ],
    ids=["grad", "jacfwd", "hessian", "per_sample", "ensemble", "linearize"],
)
def test_function_transforms_agree_with_pytorchs_operators(device, transform):
    x, weight = leaf((1, 1, 4, 4), device).detach(), leaf((2, 1, 2, 2), device).detach()
    ours, theirs = (transform(lambda x, w, way=way: block(x, w, *way))(x, weight) for way in (OURS, THEIRS))
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: pf.conv(x, x * x),
        lambda x: pf.conv_transpose(x, x * x, x[0, 0, :1] ** 2),
        lambda x: pf.im2col(x**3, (2,), append_ones=True),
        lambda x: pf.col2im(x**3, (1, 1, 3), (1,), reduce="mean", weights="hann", bias=x.sum() ** 2),
    ],
    ids=["conv", "conv_transpose", "im2col", "col2im"],
)
def test_forward_over_forward(function):
    x = leaf((1, 1, 3)).detach()
    forward, reverse = (way(way(function))(x) for way in (torch.func.jacfwd, torch.func.jacrev))
    assert reverse.any()
    torch.testing.assert_close(forward, reverse)


def test_vmap_over_no_biases():
    assert torch.vmap(lambda b: pf.col2im(torch.ones(2, 2), 3, 2, bias=b))(torch.ones(0, 1)).shape == (0, 3)


def test_vmap_keeps_the_meaning_of_each_samples_axes():
    signals, biases, tapers = torch.randn(9, 4), torch.randn(4), torch.rand(4, 3) + 1
    cols = torch.vmap(lambda signal: pf.im2col(signal, 3), 1)(signals)
    assert torch.equal(cols, pf.im2col(signals.T, (3,), channels=False))

    def fold(cols, bias, weights):
        return pf.col2im(cols, 9, 3, reduce="mean", bias=bias, weights=weights)

    for dims in [(0, None, None), (0, 0, None), (None, 0, 0)]:
        whole = [
            each[0] if dim is None else each for each, dim in zip((cols, biases, tapers), dims, strict=True)
        ]
        looped = [
            fold(*(e if d is None else e[i] for e, d in zip(whole, dims, strict=True))) for i in range(4)
        ]
        assert torch.equal(torch.vmap(fold, dims)(*whole), torch.stack(looped))


@pytest.mark.parametrize(("ours", "theirs"), [(pf.conv, F.conv2d), (pf.conv_transpose, F.conv_transpose2d)])
def test_autocast_lowers_a_convolution_and_leaves_the_two_operations(device, ours, theirs):
    x, weight = (leaf(shape, device, torch.float32) for shape in ((2, 3, 6, 6), (3, 3, 3, 3)))
    with torch.autocast(device, torch.bfloat16):
        results = [way(x, weight) for way in (ours, theirs)]
        assert ours(x.detach(), weight.detach()).dtype == torch.bfloat16
        assert ours(x.double(), weight.double()).dtype == torch.float64
        assert pf.col2im(pf.im2col(x, 3), x.shape, 3).dtype == torch.float32
    torch.testing.assert_close(*results, atol=0.1, rtol=0.02)
    gradients = [torch.autograd.grad(result.float().sum(), (x, weight)) for result in results]
    torch.testing.assert_close(*gradients, atol=0.1, rtol=0.02)


@pytest.mark.parametrize(("length", "hop"), [(400, 160), (512, 128), (64, 48)])
def test_wola_reproduces_istft(device, length, hop):
    window = torch.hann_window(length, dtype=torch.float64, device=device)
    spectrum = leaf((3, length // 2 + 1, 20), device, torch.complex128)
    expected = torch.istft(spectrum, length, hop, window=window)
    frames = torch.fft.irfft(spectrum, length, dim=1)
    options = {"stride": hop, "padding": length // 2, "channels": False}
    audio = pf.col2im(frames, expected.shape, (length,), reduce="wola", weights=window, **options)
    torch.testing.assert_close(audio, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(each.sin().sum(), spectrum) for each in (audio, expected))
    )


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x: pf.im2col(x, 3), [(1, 2, 5, 5)]),
        (lambda cols, bias: pf.col2im(cols, (1, 2, 5, 5), 3, reduce="mean", bias=bias), [(1, 18, 9), (2,)]),
        (pf.conv, [(1, 2, 5, 5), (3, 2, 3, 3)]),
        (pf.conv_transpose, [(1, 2, 5, 5), (2, 3, 3, 3)]),
    ],
)
def test_a_gradient_of_zeros_that_has_no_memory(device, function, shapes):
    inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
    gradients = torch.autograd.grad(function(*inputs).sgn().sum(), inputs)
    assert all(map(torch.equal, gradients, map(torch.zeros_like, inputs)))


def test_a_weights_gradient_may_be_changed_in_place(device):
    x, weight = (torch.randn(shape, device=device, requires_grad=True) for shape in [(2, 5, 5), (3, 2, 3, 3)])
    (gradient,) = torch.autograd.grad(pf.conv(x, weight).sum(), weight, create_graph=True)
    (once,) = torch.autograd.grad(gradient.sum(), x, retain_graph=True)
    (twice,) = torch.autograd.grad(gradient.mul_(2).sum(), x)
    assert torch.equal(twice, 2 * once)
