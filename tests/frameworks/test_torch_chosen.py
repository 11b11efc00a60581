"""Listed windows, and the gradients of col2im's options, under PyTorch's transforms and compilers."""

import functools
import io
import weakref

import pytest
from support import kinds

import patchfold as pf
from patchfold import devices

torch = pytest.importorskip("torch")

from torch.autograd import gradcheck, gradgradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402

RULES = {"backend": "reference"}
AT = torch.tensor([[0, 1], [-1, 2], [1, 0], [0, 1]])
SHAPE = (2, 2, 3, 4)
FORMS = {"grid": None, "alike": AT, "each": torch.stack([AT, AT.flip(1)])}
FORMS["listed"] = torch.cat([torch.tensor([[1], [0], [5], [1]]), AT], 1)


def normal(*shape, device="cpu", dtype=torch.float64):
    generator = torch.Generator().manual_seed(len(shape) + sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).to(device).requires_grad_()


def check_derivatives(function, *inputs):
    inputs = [each.detach().requires_grad_() for each in inputs]
    assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
    assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def round_trip(x, at, weights):
    patches = pf.im2col(x, 2, at=at, layout="patches").tanh()
    return pf.col2im(
        patches, x.shape, 2, at=at, layout="patches", window_weights=weights, reduce="mean", fill=0
    )


def with_gradients(function, x, at, weights):
    result = function(x, at, weights)
    return result, *torch.autograd.grad(result.square().sum(), (x, weights))


def arguments(device="cpu", count=4, seed=0):
    at = torch.randint(-1, 3, (count, 2), generator=torch.Generator().manual_seed(seed)).to(device)
    weights = normal(count, device=device).exp().detach().requires_grad_()
    return normal(*SHAPE, device=device), at, weights


@pytest.mark.parametrize("form", FORMS)
def test_derivatives_of_im2col(form):
    window = {"at": FORMS[form], **RULES} | ({"padding": 1} if form == "grid" else {})
    check_derivatives(lambda x: pf.im2col(x, 2, pad_mode="reflect", **window), normal(*SHAPE))
    check_derivatives(
        lambda x, value: pf.im2col(x, 2, pad_value=value, append_ones=True, **window),
        normal(*SHAPE),
        normal(),
    )


@pytest.mark.parametrize(
    ("form", "reduce", "window"),
    [
        ("grid", "sum", {"padding": 1, "pad_mode": "edge", "flip": True}),
        ("grid", "mean", {"layout": "patches", "stride": 2, "channels_last": True}),
        ("alike", "wola", {"layout": "rows", "append_ones": True, "pad_mode": "wrap"}),
        ("each", "mean", {"flip": True}),
        ("listed", "sum", {"layout": "patches", "dilation": (1, 2)}),
        ("listed", "mean", {"layout": "rows", "channels_last": True}),
    ],
)
def test_derivatives_of_col2im_in_its_weights(form, reduce, window):
    window = {"at": FORMS[form], **window, **RULES}
    cols = normal(*pf.im2col(torch.ones(SHAPE), 2, **window).shape)
    rows = pf.im2col(torch.ones(SHAPE), 2, **window | {"layout": "rows"}).shape[:-1]
    bias = normal(SHAPE[-1 if window.get("channels_last") else 1])
    fold = functools.partial(pf.col2im, shape=SHAPE, kernel=2, reduce=reduce, fill=2, **window)
    check_derivatives(lambda cols, taps: fold(cols, weights=taps), cols, normal(2, 2).exp())
    check_derivatives(
        lambda each: fold(cols.detach(), weights="hann", window_weights=each), normal(rows[-1]).exp()
    )
    check_derivatives(
        lambda cols, taps, each, bias: fold(cols, weights=taps, window_weights=each, bias=bias),
        *(cols, normal(2, 2).exp(), normal(*rows).exp(), bias),
    )


@pytest.mark.parametrize("reduce", ["sum", "mean", "wola"])
def test_derivatives_in_the_weights_of_complex_columns(reduce):
    def fold(cols, weights):
        return pf.col2im(cols, 4, 2, weights=weights, reduce=reduce, **RULES)

    check_derivatives(fold, normal(2, 3, dtype=torch.complex128), normal(2).exp())


@pytest.mark.parametrize("reduce", ["max", "min"])
@pytest.mark.parametrize("form", FORMS)
def test_derivatives_of_extremes(form, reduce):
    window = {"at": FORMS[form], "pad_mode": "edge", "flip": form == "each", **RULES}
    cols = normal(*pf.im2col(torch.ones(SHAPE), 2, **window).shape)
    fold = functools.partial(pf.col2im, shape=SHAPE, kernel=2, reduce=reduce, fill=0, **window)
    check_derivatives(lambda cols, bias: fold(cols, bias=bias), cols, normal(2))


def test_the_first_winner_takes_the_gradient(device):
    def gradient(values, **options):
        cols = torch.tensor(values, device=device, requires_grad=True)
        pf.col2im(cols, 3, 2, layout="rows", reduce="max", **options).sum().backward()
        return cols.grad.tolist()

    assert gradient([[5.0, 5], [5, 5]]) == [[1, 1], [0, 1]]
    assert gradient([[5.0, 5], [5, 5]], at=[[1], [0]]) == [[1, 1], [1, 0]]
    assert gradient([[1.0, 9], [torch.nan, -torch.inf]]) == [[1, 0], [1, 1]]


def test_saturate_stops_the_gradient_where_it_clamped(device):
    cols = torch.tensor([[1, 6e4], [6e4, -2]], dtype=torch.float16, device=device, requires_grad=True)
    image = pf.col2im(cols, 3, 2, layout="rows", saturate=True)
    image.backward(torch.ones_like(image))
    assert (image.tolist(), cols.grad.tolist()) == ([1, 65504, -2], [[1, 0], [0, 1]])


def test_a_number_s_gradient_is_never_dropped():
    value, image = normal(), torch.ones(4, 4)
    calls = [
        lambda: pf.im2col(image.numpy(), 2, padding=1, pad_value=value),
        lambda: pf.col2im(image.numpy(), (3, 3), 2, fill=value),
        lambda: pf.map_patches(abs, image, 4, halo=1, pad_mode="constant", pad_value=value),
        lambda: pf.map_patches(abs, image, 4, fill=value),
    ]
    for call in calls:
        with torch.no_grad():
            call()
        with pytest.raises(pf.BackendError, match="needs a gradient"):
            call()


def test_the_gradient_under_tiny_window_weights():
    cols, weights = normal(2, 2, dtype=torch.float32), torch.tensor([1e-60, 3e-60], dtype=torch.float64)
    image = pf.col2im(cols, 2, 2, at=[[0], [0]], layout="rows", reduce="mean", window_weights=weights)
    assert torch.autograd.grad(image.sum(), cols)[0].tolist() == [[0.25, 0.25], [0.75, 0.75]]


def test_a_linear_fold_does_not_keep_its_columns():
    cols = normal(2, 8, 4) * 2
    image, alive = pf.col2im(cols, SHAPE, 2, at=AT, window_weights=torch.ones(4)), weakref.ref(cols)
    del cols
    assert image.requires_grad
    assert alive() is None


def test_positions_that_change_before_the_backward_pass():
    x, at = normal(1, 4), AT[:, :1].numpy().copy()
    cols = pf.im2col(x, (1,), at=at)
    at[:] = 3
    assert torch.autograd.grad(cols.sum(), x)[0].tolist() == [[2, 1, 0, 0]]
    at = torch.tensor([[1]])
    cols = pf.im2col(x, (1,), at=at)
    at += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        cols.sum().backward()


@pytest.mark.parametrize("form", ["alike", "each", "listed"])
@pytest.mark.parametrize("dims", [(0, None, None), (None, 0, None), (0, 0, 0), (None, None, 0)])
def test_vmap(form, dims):
    plain = normal(*SHAPE), FORMS[form], normal(4).exp()
    stacked = [torch.stack([each, each + 1, each * 2]) for each in plain]
    given = [own if dim is None else many for own, many, dim in zip(plain, stacked, dims, strict=True)]
    each = [
        [one if dim is None else one[at] for one, dim in zip(given, dims, strict=True)] for at in range(3)
    ]
    gradient = torch.func.grad(lambda *inputs: round_trip(*inputs).square().sum(), (0, 2))
    for function in (lambda *inputs: (round_trip(*inputs),), gradient):
        expected = [torch.stack(parts) for parts in zip(*(function(*one) for one in each), strict=True)]
        assert_close(torch.vmap(function, dims)(*given), tuple(expected))


def test_new_positions_compile_nothing(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter = CompileCounterWithBackend("inductor" if device == "cuda" else "aot_eager")
    compiled = torch.compile(round_trip, backend=counter, fullgraph=True, dynamic=True)
    for count, seed in ((7, 0), (7, 1), (11, 2)):
        given = arguments(device, count, seed)
        assert_close(with_gradients(compiled, *given), with_gradients(round_trip, *given))
    assert counter.frame_count == 1


def test_the_gradient_of_a_pad_value_compiles():
    x, value = normal(3), normal()
    compiled = torch.compile(
        lambda x, value: pf.im2col(x, 1, padding=1, pad_value=value), backend="aot_eager", fullgraph=True
    )
    cols = compiled(x, value)
    assert cols[0].tolist() == [value.item(), *x.tolist(), value.item()]
    assert torch.autograd.grad(cols.sum(), value)[0] == 2


def test_an_exported_program_takes_other_positions():
    class Model(torch.nn.Module):
        def forward(self, x, at, weights):
            return round_trip(x, at, weights)

    count, stored = {0: torch.export.Dim("windows")}, io.BytesIO()
    torch.export.save(torch.export.export(Model(), arguments(), dynamic_shapes=(None, count, count)), stored)
    given = arguments(count=9, seed=3)
    assert_close(torch.export.load(stored).module()(*given), round_trip(*given))


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("reduce", ["sum", "mean", "max"])
def test_a_device_with_no_backend(form, reduce, monkeypatch, replan):
    def results():
        window = {"at": FORMS[form], "pad_mode": "symmetric", "flip": True}
        cols = pf.im2col(x := normal(*SHAPE), 2, **window)
        weights = None if reduce == "max" else normal(cols.shape[-1]).exp()
        image = pf.col2im(
            cols * normal(*cols.shape), SHAPE, 2, window_weights=weights, reduce=reduce, fill=1, **window
        )
        return cols, image, *torch.autograd.grad(image.square().sum(), x)

    expected = results()
    replan()
    monkeypatch.setattr(devices, "reaches", lambda device: False)
    assert_close(results(), expected)


def test_cuda_does_not_make_the_host_wait():
    kinds.Target("cuda", "torch_cuda").required()
    x, at, weights = arguments("cuda")
    with_gradients(round_trip, x, at, weights)
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    with torch.no_grad(), torch.cuda.graph(graph, stream=stream):  # A capture fails at any wait.
        image = round_trip(x, at, weights)
        mean = pf.col2im(pf.im2col(x, 2, at=at), SHAPE, 2, at=at, reduce="mean")
    at.copy_(AT)
    graph.replay()
    assert_close(image.cpu(), round_trip(x.cpu(), AT, weights.cpu()))
    assert mean[..., 2, 3].isnan().all()
    assert_close(mean[..., 1, 1], x[..., 1, 1])


def fold_two(**tables):
    return pf.col2im(torch.tensor([[1.0, 2], [3, 4]]), (2, 2), (1,), **{"at": [[0], [1]], **tables})


@pytest.mark.parametrize("holder", [list, tuple, torch.nn.ParameterList, lambda items: [1.0, items[0]]])
@pytest.mark.parametrize("name", ["window_weights", "weights", "bias", "at"])
def test_a_list_of_tensors_that_need_gradients_is_refused(name, holder):
    items = holder([torch.nn.Parameter(torch.tensor(each)) for each in (2.0, 3.0)])
    with pytest.raises(pf.DTypeError, match=f"{name} is a .* need gradients.*torch.stack"):
        fold_two(**{name: [items] if name == "at" else items})


def test_a_list_of_tensors_works_once_stacked_or_without_gradients():
    items = [torch.tensor(each, requires_grad=True) for each in (2.0, 3.0)]
    fold_two(window_weights=torch.stack(items)).sum().backward()
    assert [each.grad for each in items] == [4, 6]
    with torch.no_grad():
        assert fold_two(window_weights=items).tolist() == [[2, 6], [6, 12]]
    with pytest.raises(pf.DTypeError, match=r"(?s)pad_value=.* must be a single number"):
        pf.im2col(torch.ones(1, 2), (1,), at=[[0]], pad_value=items[:1])


def test_a_list_of_tensors_loses_no_tangent_and_no_batch():
    def fold(weight):
        return fold_two(window_weights=[weight, weight])

    one, forward_ad = torch.tensor(1.0), torch.autograd.forward_ad
    with forward_ad.dual_level():
        assert fold(one).tolist() == [[1, 2], [3, 4]]
        with pytest.raises(pf.DTypeError, match=r"have tangents.*torch\.stack"):
            fold(forward_ad.make_dual(one, one))
    with pytest.raises(pf.DTypeError, match=r"being traced.*torch\.stack"):
        torch.vmap(fold)(torch.ones(3))
