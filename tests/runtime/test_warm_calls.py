"""A repeated call skips the checks, so whatever they depend on must be in its key or be tested again."""

import weakref
from unittest import mock

import numpy as np
import pytest
from support import kinds
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.arrays.numpy import ADAPTER
from patchfold.runtime import cache, calls, warm

X = np.arange(2 * 3 * 5 * 6, dtype=np.float32).reshape(2, 3, 5, 6)
COLS = pf.im2col(X, 3, padding=1, backend="reference")
WARM = [
    kinds.Target(*pair)
    for pair in (("cpu", "numpy"), ("cpu", "torch"), ("cuda", "torch_cuda"), ("cuda", "cupy"))
]
OPTIONS = {
    "plain": {},
    "out": {"out": X},
    "accumulate": {"out": X, "accumulate": True},
    "bias": {"bias": np.float32([1, 2, 3])},
    "weights": {"weights": np.arange(1.0, 10).reshape(3, 3), "reduce": "mean"},
    "taper": {"weights": "hann", "reduce": "wola", "fill": 0},
    "dtype": {"dtype": np.float64},
}


def fold(cols, **options):
    return pf.col2im(cols, X.shape, 3, padding=1, **options)


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.parametrize("target", WARM, ids=str)
def test_a_second_call_is_warm_and_reads_its_own_arrays(target, name, replan):
    kind = target.required().kind
    for factor in (1, 2):
        arrays = {
            key: factor * value for key, value in OPTIONS[name].items() if isinstance(value, np.ndarray)
        }
        placed = {key: kind.place(value).array for key, value in arrays.items()}
        cols = kind.place(factor * COLS).array
        with mock.patch.object(calls, "by_views", wraps=calls.by_views) as by_views:
            image = fold(cols, **OPTIONS[name] | placed)
        assert by_views.called == (factor == 1)
        assert_same_bits(
            kind.fetch(image), fold(factor * COLS, **OPTIONS[name] | arrays, backend="reference")
        )


@pytest.mark.parametrize("target", WARM[1:], ids=str)
def test_a_table_on_the_host_may_change_between_warm_calls(target):
    kind, bias = target.required().kind, np.zeros(3, np.float32)
    cols = kind.place(COLS).array
    for value in (1, 2, 3):
        bias[:] = value
        assert_same_bits(kind.fetch(fold(cols, bias=bias)), fold(COLS) + value)


def test_the_address_of_an_array_is_the_one_that_numpy_gives():
    for array in (X, X[::-1, 1:], np.broadcast_to(X, (2, *X.shape)), np.frombuffer(b"1234567", "u2", 3, 1)):
        assert ADAPTER.identify(array)[1] == array.ctypes.data


def test_a_warm_call_still_refuses_an_out_that_overlaps_or_is_read_only():
    memory = np.arange(32, dtype=np.float32)
    for _ in range(2):
        pf.im2col(memory[:8], 1, out=memory[None, 16:24])
    with pytest.raises(pf.GeometryError, match="out overlaps x"):
        pf.im2col(memory[:8], 1, out=memory[None, 4:12])
    out = memory[None, 16:24]
    out.flags.writeable = False
    with pytest.raises(pf.GeometryError, match="read-only"):
        pf.im2col(memory[:8], 1, out=out)
    assert memory[:16].tolist() == list(range(16))


def test_options_that_are_equal_or_share_their_bytes_are_told_apart():
    x = np.ones(3, np.float64)
    for value in (0.0, -0.0, np.int64(1), np.int64(1).view(np.float64), 0.0):
        assert_same_bits(pf.im2col(x, 1, padding=1, pad_value=value)[0, :1], np.float64([value]))
    pf.im2col(x, 1)
    for kernel in (1.0, True):
        with pytest.raises(pf.GeometryError, match="must be made of ints"):
            pf.im2col(x, kernel)


def test_the_values_of_tables_are_checked_by_every_call():
    cols = np.ones((2, 2), np.int32)
    for bias, expected in [(1.0, [2, 3, 2]), (0.5, [2, 2, 2]), (2.0, [3, 4, 3])]:
        assert pf.col2im(cols, 3, 2, bias=np.array(bias)).tolist() == expected
    assert pf.col2im(cols, 3, 2, reduce="mean", weights=np.array([1.0, 2.0])).tolist() == [1, 1, 1]
    with pytest.raises(pf.GeometryError, match="only under weights of 0"):
        pf.col2im(cols, 3, 2, reduce="mean", weights=np.array([1.0, 0.0]))


def test_what_autograd_needs_is_part_of_the_key():
    torch = pytest.importorskip("torch")
    cols, bias, out = torch.from_numpy(COLS), torch.ones(3, requires_grad=True), torch.empty(X.shape)
    for _ in range(2):
        with torch.no_grad():
            assert not fold(cols, bias=bias).requires_grad
            fold(COLS, bias=bias)
            version = out._version
            assert fold(cols, bias=bias, out=out)._version > version
        assert torch.autograd.grad(fold(cols, bias=bias).sum(), bias)[0].tolist() == [60] * 3
    for first, more in [(COLS, {}), (cols, {"out": out})]:
        with pytest.raises(pf.BackendError, match="bias needs a gradient"):
            fold(first, bias=bias, **more)


def test_a_lazily_conjugated_tensor_is_not_read_as_it_lies():
    z = pytest.importorskip("torch").tensor([1j, 2j])
    assert [pf.im2col(each, 1).imag.tolist() for each in (z, z, z.conj(), z.conj())] == [[[1, 2]]] * 2 + [
        [[-1, -2]]
    ] * 2


@pytest.mark.parametrize("target", WARM[1:3], ids=str)
def test_tensors_of_one_shape_are_told_apart_by_all_else(target, replan):
    torch, kind = pytest.importorskip("torch"), target.required().kind
    memory = kind.place(np.arange(200, dtype=np.float32)).array
    x = memory[:64].view(1, 1, 8, 8)
    z = torch.complex(x, x + 1)
    others = [x.mT, memory[1:65].view(x.shape), x.view(torch.int32), x.double(), x.cpu(), torch._neg_view(x)]
    for usual, other in [*((x, each) for each in others), (z, z.conj()), (x, x.clone().requires_grad_())]:
        replan()
        for each in (usual, usual, usual, other, other, other, usual):
            cols = pf.im2col(each, 2)
            expected = each.unfold(2, 2, 1).unfold(3, 2, 1).reshape(49, 4).T[None]
            assert (cols.dtype, cols.requires_grad) == (each.dtype, each.requires_grad)
            assert torch.equal(cols, expected)


def test_a_third_call_on_tensors_needs_only_its_guard(replan):
    torch = pytest.importorskip("torch")
    x, weight = torch.rand(1, 2, 5, 5, requires_grad=True), torch.rand(1, 1, 9, 5, 5, requires_grad=True)

    def step():
        return torch.autograd.grad(pf.adaptive_conv(x, weight, 3).sum(), (x, weight))

    expected, *_ = (step() for _ in range(3))
    with mock.patch.object(warm, "call", side_effect=AssertionError):
        assert all(map(torch.equal, step(), expected))
    with torch.autocast("cpu", torch.bfloat16):
        assert [pf.adaptive_conv(x, weight, 3).dtype for _ in range(4)] == [torch.bfloat16] * 4
    with torch.no_grad():
        assert not any(pf.adaptive_conv(x, weight, 3).requires_grad for _ in range(4))
    assert pf.adaptive_conv(x, weight, 3).requires_grad


def test_a_guarded_call_checks_its_other_arrays(replan):
    torch = pytest.importorskip("torch")
    memory, cols = torch.arange(32.0), torch.ones(2, 2)
    for _ in range(3):
        pf.im2col(memory[:8], 1, out=memory[None, 16:24])
        assert pf.col2im(cols, 3, 2).tolist() == [1, 2, 1]
    with pytest.raises(pf.GeometryError, match="out overlaps x"):
        pf.im2col(memory[:8], 1, out=memory[None, 4:12])
    with pytest.raises(pf.GeometryError, match="out has shape"):
        pf.im2col(memory[:8], 1, out=memory[None, 16:20])
    for value in range(8):
        assert pf.col2im(cols, 3, 2, bias=torch.tensor(1.0 * value)).tolist() == [
            1 + value,
            2 + value,
            1 + value,
        ]
    with pytest.raises(pf.GeometryError, match="must be made of ints"):
        pf.col2im(cols, 3, 2.0)
    cols.untyped_storage().resize_(0)
    with pytest.raises(pf.DTypeError, match="memory of its own"):
        pf.col2im(cols, 3, 2)


def test_a_guarded_call_notices_an_array_that_comes_or_goes(replan):
    torch = pytest.importorskip("torch")
    cols, two = torch.ones(2, 2), torch.tensor(2.0)
    calls = [
        ({}, [1, 2, 1]),
        ({"bias": two}, [3, 4, 3]),
        ({"bias": torch.nn.Parameter(two, requires_grad=False)}, [3, 4, 3]),
        ({"bias": torch._neg_view(two)}, [-1, 0, -1]),
        ({"bias": two.numpy()}, [3, 4, 3]),
        ({"bias": 2}, [3, 4, 3]),
        ({"weights": two.repeat(2)}, [2, 4, 2]),
    ]
    for arrays, expected in calls * 4:
        assert pf.col2im(cols, 3, 2, **arrays).tolist() == expected


def test_one_tensor_may_be_passed_twice(replan):
    x, y = pytest.importorskip("torch").rand(2, 1, 4, 6, 6)
    for other in (x, x, x, y, y.mT, y.mT, y.mT, x):
        expected = pf.local_correlation(x.numpy(), other.numpy(), 3)
        np.testing.assert_allclose(pf.local_correlation(x, other, 3), expected, rtol=1e-6)


def test_a_guard_is_not_trusted_where_it_cannot_see_a_lazy_view(replan):
    torch = pytest.importorskip("torch")

    class Box(torch.Tensor):
        def __new__(cls, inner):
            box = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
            box.inner = inner
            return box

        @classmethod
        def __torch_dispatch__(cls, function, types, arguments=(), options=None):
            return pf.im2col(arguments[0].inner, 2)

    z, unfold = torch.randn(1, 1, 4, 4, dtype=torch.complex64), torch.nn.functional.unfold
    with torch.inference_mode():
        for _ in range(3):
            pf.im2col(z, 2)
    for each in (z, z, z, z.conj(), torch._neg_view(z)):
        assert torch.equal(unfold(Box(each), 2), unfold(each.clone(), 2))


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("earlier_calls", [0, 3])
def test_a_second_tensor_with_no_plain_memory_is_refused(earlier_calls, replan):
    torch = pytest.importorskip("torch")
    x, weight, taps = torch.rand(2, 2, 6, 6), torch.rand(2, 1, 9, 6, 6), torch.rand(3, 3)
    for call, other in [
        (lambda each: pf.adaptive_conv(x, each, 3), weight),
        (lambda each: pf.local_correlation(x, each, 3), x.clone()),
        (lambda each: pf.col2im(pf.im2col(x, 3), x.shape, 3, weights=each), taps),
        (lambda each: pf.conv(x, each), torch.rand(4, 2, 3, 3)),
    ]:
        for _ in range(earlier_calls):
            call(other)
        with pytest.raises(pf.GeometryError, match="on the meta device"):
            call(other.to("meta"))
        with pytest.raises((pf.DTypeError, RuntimeError)):
            call(torch.nested.nested_tensor(list(other)))


def test_the_cache_is_bounded(monkeypatch, replan):
    monkeypatch.setattr(cache, "_ENTRIES_KEPT", 5)
    for size in range(20, 30):
        assert pf.im2col(np.ones(size), 2).shape == (2, size - 1)
    assert len(cache._entries) == 5


def test_out_may_be_another_librarys_array_every_time():
    ones, total = pytest.importorskip("torch").ones(2, 2), np.zeros(3, np.float32)
    for _ in range(3):
        pf.col2im(ones, 3, 2, out=total, accumulate=True)
    assert total.tolist() == [3, 6, 3]


@pytest.mark.parametrize("name", ["im2col", "col2im", "conv"])
def test_no_call_keeps_an_input_once_its_gradient_is_done(name, replan):
    torch = pytest.importorskip("torch")
    function = {
        "im2col": lambda x: pf.im2col(x, (2,)),
        "col2im": lambda x: pf.col2im(x, (1, 1, 4), (2,), weights=np.ones(2)),
        "conv": lambda x: pf.conv(x, torch.ones(1, 2, 2)),
    }[name]
    for _ in range(2):
        x = 2 * torch.ones(1, 2, 3, requires_grad=True)
        alive, loss = weakref.ref(x), function(x).sum()
        loss.backward()
        del x
        assert alive() is None
