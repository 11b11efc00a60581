"""The drop-ins for mmcv, spatial-correlation-sampler and NATTEN, against loops over their definitions."""

import functools
import inspect
import itertools
import math
from unittest import mock

import numpy as np
import pytest

import patchfold as pf

torch = pytest.importorskip("torch")

import patchfold.torch as pft  # noqa: E402
from patchfold.compat import torch_natten, torch_windows  # noqa: E402


def randoms(device, *shapes, dtype=torch.float32):
    """Small integers, whose sums of products are exact in any order."""
    generator = torch.Generator().manual_seed(0)
    return [torch.randint(-3, 4, shape, generator=generator).to(device, dtype) for shape in shapes]


def with_gradients(function, tensors):
    leaves = [each.detach().requires_grad_() for each in tensors]
    result = function(*leaves)
    (gradient,) = randoms(result.device, result.shape, dtype=result.dtype)
    return [each.cpu() for each in (result, *torch.autograd.grad(result, leaves, gradient))]


def assert_agree(ours, naive, tensors):
    expected = with_gradients(naive, [each.cpu() for each in tensors])
    torch.testing.assert_close(with_gradients(ours, tensors), expected, rtol=0, atol=0)


def inside(point, shape):
    return all(0 <= index < size for index, size in zip(point, shape, strict=True))


def naive_carafe(features, masks, kernel, groups, scale):
    result = features.new_zeros(*features.shape[:2], *masks.shape[2:])
    group = torch.arange(features.shape[1]) // (features.shape[1] // groups)
    for y, x, i, j in np.ndindex(*masks.shape[2:], kernel, kernel):
        row, column = y // scale + i - kernel // 2, x // scale + j - kernel // 2
        if inside((row, column), features.shape[2:]):
            result[..., y, x] += (
                features[..., row, column] * masks[:, (group * kernel + i) * kernel + j, y, x]
            )
    return result


def naive_correlation(a, b, kernel_size=1, patch_size=1, stride=1, padding=0, dilation=1, dilation_patch=1):
    kernel, patch = np.broadcast_to(kernel_size, 2), np.broadcast_to(patch_size, 2)
    windows = (np.array(a.shape[2:]) + 2 * np.array(padding) - (kernel - 1) * dilation - 1) // stride + 1
    result = a.new_zeros(len(a), *patch, *windows)
    for shift, window, tap in itertools.product(*(np.ndindex(*each) for each in (patch, windows, kernel))):
        here = np.array(window) * stride - padding + np.array(tap) * dilation
        there = here + (shift - (patch - 1) // 2) * dilation_patch
        if inside(here, a.shape[2:]) and inside(there, a.shape[2:]):
            result[(..., *shift, *window)] += (a[(..., *here)] * b[(..., *there)]).sum(1)
    return result


def nearest(index, size, taps, gap):
    """The elements closest to one, among those a multiple of ``gap`` away."""
    return sorted(sorted(range(index % gap, size, gap), key=lambda other: abs(other - index))[:taps])


def neighbourhoods(spatial, kernel, dilation):
    """For each element and tap: the neighbour's flat index, and that of its offset in a bias."""
    neighbours, offsets = [], []
    for point in np.ndindex(*spatial):
        others = np.array(list(itertools.product(*map(nearest, point, spatial, kernel, dilation))))
        neighbours.append(np.ravel_multi_index(others.T, spatial))
        steps = (others - point) // dilation + kernel - 1
        offsets.append(np.ravel_multi_index(steps.T, 2 * np.array(kernel) - 1))
    return [torch.tensor(np.array(each)).unflatten(0, spatial) for each in (neighbours, offsets)]


def attended(image, tokens, kernel, dilation):
    """``(B, heads, *spatial, taps + tokens, dim)``"""
    near = image.flatten(2, -2)[:, :, neighbourhoods(image.shape[2:-1], kernel, dilation)[0]]
    if tokens is None:
        return near
    far = tokens[(slice(None), slice(None), *[None] * len(kernel))]
    return torch.cat([near, far.expand(*image.shape[:-1], -1, -1)], -2)


def naive_qk(query, key, kernel, dilation, additional_keys=None, rpb=None):
    logits = (query[..., None, :] * attended(key, additional_keys, kernel, dilation)).sum(-1)
    if rpb is not None:
        offsets = neighbourhoods(query.shape[2:-1], kernel, dilation)[1]
        logits[..., : math.prod(kernel)] += rpb.flatten(1)[:, offsets]
    return logits


def naive_av(attn, value, kernel, dilation, additional_values=None):
    return (attn[..., None] * attended(value, additional_values, kernel, dilation)).sum(-2)


def test_the_signatures_are_the_originals():
    qk = "query key kernel_size dilation=1 additional_keys=None is_causal=False rpb=None"
    av = "attn value kernel_size dilation=1 additional_values=None is_causal=False"
    sampler = "input1 input2 kernel_size=1 patch_size=1 stride=1 padding=0 dilation=1 dilation_patch=1"
    expected = {
        "carafe": "features masks kernel_size group_size scale_factor",
        "spatial_correlation_sample": sampler,
        **dict.fromkeys(["na1d_qk", "na2d_qk", "na3d_qk"], qk),
        **dict.fromkeys(["na1d_av", "na2d_av"], av),
        "na3d_av": av.replace("dilation=1", "dilation"),
    }
    for name, spelled in expected.items():
        parameters = inspect.signature(getattr(pft, name)).parameters.values()
        assert " ".join(str(each.replace(annotation=each.empty)) for each in parameters) == spelled
        assert name in pft.__all__


CARAFE_SHAPES = (2, 4, 3, 4), (2, 18, 6, 8)


def test_carafe(device):
    tensors = randoms(device, *CARAFE_SHAPES)
    assert_agree(lambda *x: pft.carafe(*x, 3, 2, 2), lambda *x: naive_carafe(*x, 3, 2, 2), tensors)


IMAGES = (2, 3, 5, 6), (2, 3, 5, 6)
POINTWISE = {"patch_size": (4, 3), "stride": (2, 3), "dilation_patch": (2, 1)}


@pytest.mark.parametrize(
    "options",
    [
        POINTWISE,
        POINTWISE | {"padding": (2, 0), "dilation": 5},
        POINTWISE | {"kernel_size": (3, 2), "stride": (4, 3), "padding": (2, 3), "dilation": (2, 3)},
        {"kernel_size": 3, "patch_size": 2, "stride": 2, "padding": 1},
    ],
    ids=["pointwise", "padded", "dilated box", "box"],
)
def test_correlation(device, options):
    ours, naive = (
        functools.partial(f, **options) for f in (pft.spatial_correlation_sample, naive_correlation)
    )
    assert_agree(ours, naive, randoms(device, *IMAGES))


def recording(module, name):
    """Replaces a function by one that keeps its last result."""

    def call(*arguments, **options):
        spy.result = getattr(pf, name)(*arguments, **options)
        return spy.result

    spy = mock.Mock(side_effect=call)
    return mock.patch.object(module, name, spy)


def test_a_pointwise_correlation_is_one_call_whose_result_may_be_overwritten(device):
    a, b = (each.requires_grad_() for each in randoms(device, *IMAGES))
    with recording(torch_windows, "local_correlation") as spy:
        result = pft.spatial_correlation_sample(a, b, **POINTWISE)
    assert spy.call_count == 1
    assert [each.data_ptr() for each in spy.call_args.args[:2]] == [a.data_ptr(), b.data_ptr()]
    assert result.data_ptr() == spy.result.data_ptr()
    assert result.is_contiguous()
    expected = torch.autograd.grad(result.relu().sum(), a, retain_graph=True)
    torch.testing.assert_close(torch.autograd.grad(result.relu_().sum(), a), expected)


LINE = (11,), (5,), (2,)
NEIGHBOURHOODS = [LINE, ((7, 8), (3, 5), (2, 1)), ((3, 2, 7), (3, 1, 3), (1, 1, 2))]


def natten_tensors(device, spatial, kernel, tokens=0):
    """Query, key and value as views of one projection, weights, a bias, and additional tokens."""
    attn, rpb = (2, 3, *spatial, math.prod(kernel) + tokens), (3, *(2 * taps - 1 for taps in kernel))
    projection, *others = randoms(device, (2, *spatial, 3, 3, 4), attn, rpb, (2, 3, tokens, 4))
    return *projection.movedim((-3, -2), (0, 2)), *others


@pytest.mark.parametrize(("spatial", "kernel", "dilation"), NEIGHBOURHOODS, ids=["1d", "2d", "3d"])
@pytest.mark.parametrize("tokens", [0, 2])
def test_natten(device, spatial, kernel, dilation, tokens):
    query, key, value, attn, rpb, extra = natten_tensors(device, spatial, kernel, tokens)
    extras = [extra] if tokens else []

    def qk(function):
        return lambda q, k, bias, *rest: function(q, k, kernel, dilation, *rest, rpb=bias)

    def av(function):
        return lambda a, v, *rest: function(a, v, kernel, dilation, *rest)

    assert_agree(qk(getattr(pft, f"na{len(kernel)}d_qk")), qk(naive_qk), [query, key, rpb, *extras])
    assert_agree(av(getattr(pft, f"na{len(kernel)}d_av")), av(naive_av), [attn, value, *extras])


def test_natten_reads_views_in_place(device):
    query, key, value, attn, *_ = natten_tensors(device, *LINE[:2])
    with recording(torch_natten, "local_correlation") as qk, recording(torch_natten, "adaptive_conv") as av:
        results = pft.na1d_qk(query, key, 5, 2), pft.na1d_av(attn, value, [5], [2], None, [False])
    seen = (*qk.call_args.args[:2], *av.call_args.args[:2], qk.result, av.result)
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in (query, key, value, attn, *results)]
    assert torch.equal(results[0].cpu(), naive_qk(query.cpu(), key.cpu(), *LINE[1:]))


def test_natten_converts_the_bias_and_the_weights(device):
    query, key, value, attn, rpb, _ = natten_tensors(device, *LINE[:2])
    logits, sums = pft.na1d_qk(query, key, 5, 2, rpb=rpb), pft.na1d_av(attn, value, 5, 2)
    torch.testing.assert_close(pft.na1d_qk(query, key, 5, 2, None, None, rpb.double()), logits)
    torch.testing.assert_close(pft.na1d_av(attn.double(), value, 5, 2), sums)


@pytest.mark.parametrize(("taps", "gap"), list(itertools.product([1, 3, 7], [1, 2, 3])))
def test_the_bias_at_every_remainder_of_the_length(taps, gap):
    rpb = torch.arange(2 * taps - 1.0)[None]
    for size in range(taps * gap, (taps + 2) * gap):
        table = torch_natten._bias(rpb, torch.empty(2, 1, size, 1), (taps,), (gap,))
        assert torch.equal(table, rpb[:, neighbourhoods((size,), (taps,), (gap,))[1]])


def test_the_gradient_of_the_bias_scatters_nothing():
    rpb = torch.zeros(1, 5, 5, requires_grad=True)
    nodes, names = [torch_natten._bias(rpb, torch.empty(2, 1, 4, 6, 1), (3, 3), (1, 2)).grad_fn], set()
    while nodes:
        names.add((node := nodes.pop()).name().partition("Backward")[0])
        nodes += [each for each, _ in node.next_functions]
    assert names <= {"View", "Cat", "Expand", "Slice", "Unsqueeze", "torch::autograd::AccumulateGrad"}


def model(features, masks, a, b, query, key, value, rpb, tokens):
    attn = pft.na1d_qk(query, key, 5, 2, tokens, rpb=rpb).float().clamp(-2, 2)
    results = (
        pft.carafe(features, masks, 3, 2, 2),
        pft.spatial_correlation_sample(a, b, **POINTWISE, padding=(2, 0)),
        pft.na1d_av(attn, value, 5, 2, tokens),
    )
    return torch.cat([each.flatten() for each in results])


def model_inputs(device):
    query, key, value, _, rpb, tokens = natten_tensors(device, *LINE[:2], tokens=2)
    return [*randoms(device, *CARAFE_SHAPES, *IMAGES), query, key, value, rpb, tokens]


def test_compiled(device):
    compiled, tensors = torch.compile(model, fullgraph=True, backend="aot_eager"), model_inputs(device)
    torch.testing.assert_close(with_gradients(compiled, tensors), with_gradients(model, tensors))


def test_autocast_takes_mixed_types(device):
    tensors = model_inputs(device)
    mixed = [each.bfloat16() if index % 2 == 0 else each for index, each in enumerate(tensors)]
    with torch.autocast(device, torch.bfloat16):
        result = model(*mixed)
    torch.testing.assert_close(result, model(*tensors).bfloat16())


X, MASKS, Q = torch.zeros(1, 4, 5, 5), torch.zeros(1, 9, 10, 10), torch.zeros(1, 2, 5, 5, 4)
VALID = {
    "carafe": {"features": X, "masks": MASKS, "kernel_size": 3, "group_size": 1, "scale_factor": 2},
    "spatial_correlation_sample": {"input1": X, "input2": X},
    "na2d_qk": {"query": Q, "key": Q, "kernel_size": 3},
    "na2d_av": {"attn": torch.zeros(1, 2, 5, 5, 9), "value": Q, "kernel_size": 3},
}
NESTED = torch.nested.nested_tensor([torch.zeros(2, 3), torch.zeros(4, 3)], layout=torch.jagged)
BAD_GEOMETRY = {
    "carafe": {
        "features": [X[0], X[:, :, :0]],
        "masks": [MASKS[:, :8], MASKS[..., :1], MASKS.expand(2, -1, -1, -1)],
        "kernel_size": [2, (3, 3)],
        "group_size": [0, 3],
        "scale_factor": [0, 2.0, 3],
    },
    "spatial_correlation_sample": {
        "input1": [X[0]],
        "input2": [X[..., :4]],
        "kernel_size": [0, 6],
        "patch_size": [0, (3, 3, 3)],
        "stride": [0],
        "padding": [-1, "same"],
        "dilation": [0],
        "dilation_patch": [1.5],
    },
    "na2d_qk": {
        "query": [Q[0], Q[:, :, :2]],
        "key": [Q[..., :3]],
        "kernel_size": [(3, 4), 7, (3,)],
        "dilation": [0, (1, 2)],
        "additional_keys": [Q, torch.zeros(1, 1, 3, 4)],
        "is_causal": [True, (False, True), "no"],
        "rpb": [torch.zeros(2, 3, 3), torch.zeros(1, 5, 5)],
    },
    "na2d_av": {
        "attn": [Q, torch.zeros(1, 1, 5, 5, 9)],
        "value": [Q[0]],
        "additional_values": [torch.zeros(1, 2, 3, 4)],
        "is_causal": [True],
    },
}
BAD_TYPES = {
    "carafe": {"features": [X.numpy(), X.int()], "masks": [MASKS.double(), MASKS.to("meta")]},
    "spatial_correlation_sample": {"input1": [None, X.to_sparse()], "input2": [X.half()]},
    "na2d_qk": {"query": [NESTED], "rpb": [1.0], "additional_keys": [torch.zeros(1, 2, 3, 4).double()]},
    "na2d_av": {"attn": [NESTED], "value": [Q.long()]},
}


@pytest.mark.parametrize("function", VALID)
@pytest.mark.parametrize(("error", "cases"), [(pf.GeometryError, BAD_GEOMETRY), (pf.DTypeError, BAD_TYPES)])
def test_errors_name_the_argument(function, error, cases):
    for name, values in cases[function].items():
        for value in values:
            with pytest.raises(error, match=rf"\b{name}\b"):
                getattr(pft, function)(**VALID[function] | {name: value})
