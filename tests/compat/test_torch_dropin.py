"""`patchfold.torch` against PyTorch's own functions, and in other people's programs."""

import functools
import inspect
import itertools
import pickle
from unittest import mock

import numpy as np
import pytest
from support.memory import assert_same_bits

import patchfold as pf

torch = pytest.importorskip("torch")

import patchfold.torch as pft  # noqa: E402

F = torch.nn.functional


@pytest.fixture
def no_fallback(monkeypatch):
    monkeypatch.setattr(pft, "UNFOLD", pytest.fail)
    monkeypatch.setattr(pft, "FOLD", pytest.fail)


def test_pytorchs_own_samples(device, no_fallback):
    pytest.importorskip("expecttest")
    from torch.testing._internal.common_methods_invocations import op_db

    (info,) = (each for each in op_db if each.name == "nn.functional.unfold")
    assert len(list(info.sample_inputs(device, torch.float32))) > 100
    for dtype in info.supported_dtypes(device):
        # Each geometry is a new kernel, so the other types take a share of the samples.
        for sample in list(info.sample_inputs(device, dtype))[:: 1 if dtype == torch.float32 else 23]:
            cols = pft.unfold(sample.input, *sample.args, **sample.kwargs)
            torch.testing.assert_close(
                cols, info(sample.input, *sample.args, **sample.kwargs), rtol=0, atol=0
            )
            arguments = sample.input.shape[-2:], *sample.args
            loose = {"rtol": 0.05, "atol": 0} if dtype in (torch.float16, torch.bfloat16) else {}
            torch.testing.assert_close(pft.fold(cols, *arguments), F.fold(cols, *arguments), **loose)


def outcome(function, *arguments):
    try:
        result = function(*arguments)
    except Exception as error:
        return type(error)
    return result.shape, result.dtype, result.tolist()


ODD = [
    0,
    -1,
    2,
    9,
    2**40,
    2.0,
    None,
    "same",
    [2, 1],
    (1, True),
    (),
    (2, 2, 2, 2),
    ((1, 1), (1, 1)),
    range(1, 3),
]
ODD += [np.int64(2), np.array([2, 1]), torch.tensor(2), torch.tensor([1, 2]), torch.Size([2, 2])]


@pytest.mark.parametrize("position", range(4))
def test_odd_options_end_as_in_pytorch(position):
    x, cols = torch.arange(40.0).reshape(1, 2, 4, 5), torch.arange(96.0).reshape(1, 8, 12)
    for value in ODD:
        options = [2, 1, 0, 1]
        options[position] = value
        if position == 2 and isinstance(value, int) and value == 2**40:
            continue  # PyTorch would try to allocate it.
        for ours, theirs, front in [(pft.unfold, F.unfold, [x]), (pft.fold, F.fold, [cols, (4, 5)])]:
            ours_ends, theirs_ends = outcome(ours, *front, *options), outcome(theirs, *front, *options)
            assert ours_ends == theirs_ends or issubclass(ours_ends, theirs_ends), options


def test_odd_inputs_end_as_in_pytorch():
    for rank in range(6):
        for shape in itertools.product([0, 4], repeat=rank):
            x = torch.ones(shape)
            assert outcome(pft.unfold, x, 2) == outcome(F.unfold, x, 2)
            for size in (3, (3, 3), (2, 5), (0, 3), (-1, 3), 3.0):
                assert outcome(pft.fold, x, size, 2) == outcome(F.fold, x, size, 2)
    for x in (np.ones((1, 4, 4)), torch.eye(4)[None].to_sparse()):
        assert outcome(pft.unfold, x, 2) == outcome(F.unfold, x, 2)


def test_signatures_and_modules(no_fallback):
    for ours, theirs in [(pft.unfold, F.unfold), (pft.fold, F.fold)]:
        listed = [
            [(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (ours, theirs)
        ]
        assert listed[0] == listed[1]
    ours = pickle.loads(
        pickle.dumps(torch.nn.Sequential(pft.Unfold(2, stride=2), pft.Fold((4, 6), 2, stride=2)))
    )
    x = torch.randn(3, 4, 6)
    assert isinstance(ours[0], torch.nn.Unfold)
    assert repr(ours[1]) == repr(torch.nn.Fold((4, 6), 2, stride=2))
    assert torch.equal(ours(x), x)


@pytest.mark.parametrize("kernel", [(2,), (2, 1, 3)])
def test_signals_volumes_and_integers(kernel):
    x = torch.randint(-9, 9, (2, 3, *[5] * len(kernel)), dtype=torch.int16)
    cols = pft.unfold(x, kernel, padding=1, stride=2)
    assert torch.equal(cols, pf.im2col(x, kernel, padding=1, stride=2))
    image = pft.fold(cols[0], x.shape[2:], kernel, padding=1, stride=2)
    assert image.dtype == torch.int16
    assert torch.equal(image, pf.col2im(cols, x.shape, kernel, padding=1, stride=2)[0])
    with pytest.raises(RuntimeError, match="windows were expected"):
        pft.fold(cols, x.shape[2:], kernel)
    with pytest.raises(RuntimeError, match="no window fits"):
        pft.unfold(x, kernel, dilation=9)


def test_install_outlasts_patch_and_reaches_a_checkpoints_backward(monkeypatch):
    from torch.utils import checkpoint

    for name in ("unfold", "fold"):
        monkeypatch.setattr(F, name, getattr(F, name))
    monkeypatch.setattr(pft, "_replaced", [])
    x, kept = torch.randn(2, 3, 6, 6, requires_grad=True), []

    def block(x):
        return F.fold(F.unfold(x, 3).sin(), 6, 3)

    def save_all(context, op, *args, **kwargs):
        kept.append(op.name())
        return checkpoint.CheckpointPolicy.MUST_SAVE

    expected = torch.autograd.grad(block(x).square().sum(), x)
    with pft.patch():
        pft.install()
    contexts = functools.partial(checkpoint.create_selective_checkpoint_contexts, save_all)
    with pft.patch():
        y = checkpoint.checkpoint(block, x, use_reentrant=False, context_fn=contexts)
    torch.testing.assert_close(torch.autograd.grad(y.square().sum(), x), expected)
    assert {"patchfold::im2col", "patchfold::col2im"} <= set(kept)


def test_patch_nests_and_restores_after_an_exception():
    original, volume = (F.unfold, F.fold), torch.ones(1, 1, 3, 3, 3)

    def fail_inside():
        with pft.patch():
            raise KeyError

    with pft.patch():
        with pytest.raises(KeyError):
            fail_inside()
        assert torch.nn.Unfold((2, 2, 2))(volume).shape == (1, 8, 8)
        with pytest.raises(RuntimeError, match="sliding blocks"):
            F.unfold(volume[0], 4)
    assert (F.unfold, F.fold) == original
    with pytest.raises(KeyError):
        fail_inside()
    assert (F.unfold, F.fold) == original


@pytest.mark.slow
def test_mobilevit_v2_is_the_same_under_patch(device, no_fallback):
    transformers = pytest.importorskip("transformers")
    torch.manual_seed(0)
    config = transformers.MobileViTV2Config(width_multiplier=0.5, initializer_range=0.2)
    model = transformers.MobileViTV2ForImageClassification(config).to(device, torch.float64)
    images = torch.randn(2, 3, 64, 128, dtype=torch.float64, device=device)

    def step():
        logits = model(images).logits
        return logits, torch.autograd.grad(logits.square().sum(), list(model.parameters()))

    expected = step()
    with pft.patch(), mock.patch.object(pft, "_window", wraps=pft._window) as calls:
        torch.testing.assert_close(step(), expected)
    assert calls.call_count == 6  # three layers, there and back
    assert expected[1][0].abs().max() > 1e-3


@pytest.mark.parametrize("shape", [(2, 3, 6, 7), (3, 6, 7), (1, 1, 6, 7)])
@pytest.mark.parametrize("turned", [False, True])
def test_a_gradient_has_the_order_of_its_tensor(device, shape, turned):
    x = torch.randn(shape, dtype=torch.float64, device=device)
    for ours, theirs, tensor, options in [
        (pft.unfold, F.unfold, x, (3, 1, 1, 2)),
        (pft.fold, F.fold, F.unfold(x, 3, 1, 1, 2), ((6, 7), 3, 1, 1, 2)),
    ]:
        source = (tensor.movedim(1, -1).contiguous().movedim(-1, 1) if turned else tensor).requires_grad_()
        result = ours(source, *options)
        outer = torch.randn_like(result)
        (gradient,) = torch.autograd.grad(result, source, outer)
        assert result.is_contiguous()
        assert (gradient.movedim(1, -1) if turned and source.ndim > 2 else gradient).is_contiguous()
        torch.testing.assert_close(gradient, *torch.autograd.grad(theirs(source, *options), source, outer))
        assert torch.autograd.gradgradcheck(
            lambda each, f=ours, o=options: f(each, *o), source, fast_mode=True
        )


def patches_of_the_first(images):
    return pft.fold(pft.unfold(images[0], 4, stride=4), images[0].shape[-2:], 4, stride=4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_data_loader_workers(start):
    images = [torch.randn(3, size, size) for size in (8, 1024, 12, 1024)]
    assert torch.equal(
        patches_of_the_first(images[1:]), images[1]
    )  # The parent's threads exist before a fork.
    settings = {"num_workers": 2, "multiprocessing_context": start, "timeout": 120}
    loaded = list(torch.utils.data.DataLoader(images, collate_fn=patches_of_the_first, **settings))
    torch.testing.assert_close(loaded, images, rtol=0, atol=0)


def test_the_shortcut_tells_equal_options_apart(device):
    x = torch.randn(2, 3, 5, 5, device=device)
    expected = pf.im2col(x.cpu().numpy(), 2, padding=1)
    for _ in range(2):
        assert np.array_equal(pf.im2col(x, (2, 2), padding=1).cpu(), expected)
    with pytest.raises(pf.GeometryError, match="must be made of ints"):
        pf.im2col(x, (2.0, 2), padding=1)
    for value in (0.0, -0.0, np.int32(1), np.int32(1).view(np.float32)):
        assert_same_bits(
            pf.im2col(x, (2, 2), padding=1, pad_value=value)[0, 0, :1].cpu().numpy(), np.float32([value])
        )
    for _ in range(2):
        with pytest.raises(pf.GeometryError, match="cover"):
            pf.col2im(pf.im2col(x, 2, stride=2), x.shape, 2, stride=2, reduce="mean")
