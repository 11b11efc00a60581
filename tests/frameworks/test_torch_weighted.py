"""The weighted windows under PyTorch's autograd, transforms and compilers."""

import functools
import io
import weakref
from unittest import mock

import pytest
from support import kinds

import patchfold as pf
from patchfold import devices
from patchfold.operators.weighted.definition import ADAPTIVE_CONV

torch = pytest.importorskip("torch")

from torch.autograd import gradcheck, gradgradcheck  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch.utils.checkpoint import checkpoint  # noqa: E402

F = torch.nn.functional
# The rules of differentiation are the same on every backend, and the reference compiles nothing.
RULES = {"backend": "reference"}


def normal(*shape, device="cpu", dtype=torch.float64):
    generator = torch.Generator().manual_seed(len(shape) + sum(shape))
    return torch.randn(shape, generator=generator, dtype=dtype).to(device).requires_grad_()


def pair(device="cpu", dtype=torch.float32, batch=2, size=(5, 6)):
    return normal(batch, 4, *size, device=device, dtype=dtype), normal(
        batch, 2, 9, *size, device=device, dtype=dtype
    )


def ours(x, weight):
    return pf.adaptive_conv(x, weight, 3, softmax=True)


def with_columns(x, weight):
    cols = F.unfold(x, 3, padding=1).reshape(len(x), 2, -1, 9, *x.shape[2:])
    return (cols * weight.softmax(2)[:, :, None]).sum(3).flatten(1, 2)


def with_gradients(function, *inputs):
    result = function(*inputs)
    return result, *torch.autograd.grad(
        result.square().sum(), [each for each in inputs if each.requires_grad]
    )


@pytest.mark.parametrize(
    ("weight", "options"),
    [
        ((2, 2, 2, 3), {}),
        ((2, 2, 2, 3), {"softmax": True, "pad_mode": "ignore"}),
        ((1, 1, 2, 1), {"pad_mode": "reflect"}),
        ((1, 2, 2, 1), {"softmax": True, "pad_mode": "ignore"}),
        ((2, 1, 2, 2, 3), {"softmax": True, "upsample": 2, "padding": "clamp"}),
        ((1, 1, 2, 2, 1), {"upsample": 2}),
        ((1, 2, 1, 2), {"softmax": True, "channels_last": True, "stride": 2}),
    ],
)
def test_derivatives_of_two_orders_in_both_modes(weight, options):
    x, weight = normal(2, 3, 2) if options.get("channels_last") else normal(2, 2, 3), normal(*weight)
    conv = functools.partial(pf.adaptive_conv, kernel=(2,), **options, **RULES)
    transpose = functools.partial(pf.adaptive_conv_transpose, shape=x.shape, kernel=(2,), **options, **RULES)
    y, window = (
        normal(*conv(x, weight).shape),
        {name: each for name, each in options.items() if name != "softmax"},
    )
    correlation = functools.partial(pf.local_correlation, kernel=(2,), groups=2, scale=0.7, **window, **RULES)
    for function, inputs in ((conv, (x, weight)), (transpose, (y, weight)), (correlation, (y, x))):
        assert gradcheck(function, inputs, check_forward_ad=True, fast_mode=True)
        assert gradgradcheck(function, inputs, check_fwd_over_rev=True, fast_mode=True)


def test_complex_gradients():
    x, weight = (normal(*shape, dtype=torch.complex128) for shape in ((2, 3), (1, 2, 3)))
    for function, inputs in (
        (lambda x, weight: pf.adaptive_conv(x, weight, (2,), **RULES), (x, weight)),
        (lambda y, weight: pf.adaptive_conv_transpose(y, weight, (2, 3), (2,), **RULES), (x, weight)),
        (lambda y, x: pf.local_correlation(y, x, (2,), **RULES), (x, weight[0])),
    ):
        assert gradcheck(function, inputs, check_forward_ad=True)


@pytest.mark.parametrize("modes", ["fff", "rrr", "frf", "ffr"])
def test_third_derivatives_through_a_softmax(modes):
    x, weight = (each.detach() for each in pair(dtype=torch.float64, batch=1, size=(2, 2)))

    def third(function):
        def along(step):
            return function(x * step.cos(), weight * step).square().sum()

        for mode in modes:
            along = (torch.func.jacfwd if mode == "f" else torch.func.grad)(along)
        return along(torch.tensor(0.7, dtype=torch.float64))

    assert_close(
        third(functools.partial(pf.adaptive_conv, kernel=3, softmax=True, **RULES)), third(with_columns)
    )


def test_repeated_steps_replay_the_backward_pass(device, replan):
    x, weight = pair(device)
    with mock.patch.object(ADAPTIVE_CONV, "gradients", wraps=ADAPTIVE_CONV.gradients) as rule:
        for step in range(5):
            inputs = x + step, weight * step
            assert_close(
                with_gradients(ours, *inputs), with_gradients(with_columns, *inputs), atol=1e-4, rtol=1e-4
            )
        assert rule.call_count == 2
    for inputs in [(x.detach(), weight), (x, weight.detach())] * 3:
        assert_close(
            with_gradients(ours, *inputs), with_gradients(with_columns, *inputs), atol=1e-4, rtol=1e-4
        )
    first, second = (
        torch.autograd.grad(each(x, weight).sum(), x, create_graph=True)[0] for each in (ours, with_columns)
    )
    assert_close(
        *(torch.autograd.grad(each.square().sum(), weight) for each in (first, second)), atol=1e-4, rtol=1e-4
    )


def test_saved_tensors_may_come_back_with_other_strides():
    x, weight = pair()
    expected = [with_gradients(ours, x, weight) for _ in range(3)][-1]
    with torch.autograd.graph.saved_tensors_hooks(
        lambda each: each.mT.contiguous() if each.ndim else each, lambda each: each.mT if each.ndim else each
    ):
        assert_close(with_gradients(ours, x, weight), expected)
    assert_close(
        with_gradients(functools.partial(checkpoint, ours, use_reentrant=False), x, weight), expected
    )


def test_a_step_keeps_no_tensor_alive():
    for _ in range(3):
        inputs = pair()
        alive = [weakref.ref(each) for each in (*inputs, *with_gradients(ours, *inputs))]
        del inputs
        assert [each() for each in alive] == [None] * 5


@pytest.mark.parametrize("dims", [(0, 0), (0, None), (None, 0)])
def test_vmap_with_gradients(dims):
    x, weight = (each.detach() for each in pair(dtype=torch.float64))
    inputs = [
        each if dim is None else torch.stack([each, -each, 2 * each])
        for each, dim in zip((x, weight[:1]), dims, strict=True)
    ]
    results = (
        torch.vmap(torch.func.grad(lambda *given, each=each: each(*given).square().sum(), (0, 1)), dims)(
            *inputs
        )
        for each in (functools.partial(pf.adaptive_conv, kernel=3, softmax=True, **RULES), with_columns)
    )
    assert_close(*results)


class Network(torch.nn.Module):
    def forward(self, x, weight):
        mixed = pf.local_attention(x, x, ours(x, weight), 3, heads=2, bias=weight[:1], padding="same")
        return pf.adaptive_conv_transpose(mixed, weight, x.shape, 3)


def test_one_graph_serves_many_sizes(device):
    from torch._dynamo.testing import CompileCounterWithBackend

    counter, counts = CompileCounterWithBackend("aot_eager"), []
    compiled = torch.compile(Network(), fullgraph=True, dynamic=True, backend=counter)
    for batch, size in ((3, (5, 6)), (5, (7, 8))):
        inputs = pair(device, batch=batch, size=size)
        assert_close(
            with_gradients(compiled, *inputs), with_gradients(Network(), *inputs), atol=1e-4, rtol=1e-4
        )
        counts.append(counter.frame_count)
    assert counts[0] == counts[1] > 0


def test_the_default_compiler(device):
    kinds.require_cpp_compiler()
    inputs = pair(device)
    assert_close(with_gradients(torch.compile(ours, fullgraph=True), *inputs), with_gradients(ours, *inputs))


def test_an_exported_program_is_saved_and_loaded():
    inputs, file = tuple(each.detach() for each in pair()), io.BytesIO()
    batch = {0: torch.export.Dim("batch")}
    torch.export.save(torch.export.export(Network(), inputs, dynamic_shapes=(batch, batch)), file)
    file.seek(0)
    other = tuple(each.detach() for each in pair(batch=3))
    assert_close(torch.export.load(file).module()(*other), Network()(*other))


def test_onnx_gets_standard_operators():
    onnxruntime = pytest.importorskip("onnxruntime")
    inputs = tuple(each.detach() for each in pair())
    model = torch.onnx.export(Network().eval(), inputs, verbose=False).model_proto
    session = onnxruntime.InferenceSession(model.SerializeToString())
    (result,) = session.run(None, {"x": inputs[0].numpy(), "weight": inputs[1].numpy()})
    assert_close(torch.from_numpy(result), Network()(*inputs), atol=1e-4, rtol=1e-4)


def test_a_device_with_no_backend_gets_pytorchs_own_operators(monkeypatch, replan):
    inputs = pair()
    expected = with_gradients(Network(), *inputs)
    replan()
    monkeypatch.setattr(devices, "reaches", lambda device: False)
    monkeypatch.setattr(devices, "choose", None)
    assert_close(with_gradients(Network(), *inputs), expected, atol=1e-3, rtol=1e-4)


def test_autocast_follows_matmul(device):
    x, weight = pair(device)
    expected = with_gradients(ours, x.bfloat16(), weight.bfloat16())
    for function in (ours, ours, torch.compile(ours, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, torch.bfloat16):
            result = function(x, weight.bfloat16())
        assert_close(result, expected[0], atol=0, rtol=0)
        assert_close(torch.autograd.grad(result.square().sum(), x)[0], expected[1].float(), atol=0, rtol=0)
    with torch.autocast(device, torch.bfloat16):
        assert ours(x.to("meta").double(), weight.to("meta").double()).dtype == torch.float64


@pytest.mark.parametrize("channels_last", [False, True])
def test_attention_under_autocast_keeps_its_logits_wide(device, channels_last):
    def attend(x):
        return pf.local_attention(
            x, x.flip(1), x, 3, heads=2, bias=x.new_zeros(1), channels_last=channels_last
        )

    x = (4 * normal(1, 8, 8, 8, device=device)).bfloat16().float()
    expected = with_gradients(attend, x.double())
    for function in (attend, torch.compile(attend, fullgraph=True, backend="aot_eager")):
        with torch.autocast(device, torch.bfloat16):
            found = with_gradients(function, x)
        assert found[0].dtype == torch.bfloat16
        errors = [(own - right).norm() / right.norm() for own, right in zip(found, expected, strict=True)]
        assert errors[0] < 3e-3
        assert errors[1] < 1e-2


def test_a_cuda_graph_holds_a_whole_step():
    kinds.Target("cuda", "torch_cuda").required()
    x, weight = pair("cuda")

    def step():
        return with_gradients(
            lambda x, weight: pf.adaptive_conv_transpose(
                ours(x, weight), weight[:1, :, :, :1, :1], x.shape, 3, softmax=True
            ),
            x,
            weight,
        )

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        captured = step()
    x.data.mul_(3)
    graph.replay()
    assert_close(captured, step(), atol=0, rtol=0)
