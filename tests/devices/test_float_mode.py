"""Results do not depend on how the caller, or the thread that started the workers, rounds and flushes."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest
from support import kinds
from support.cases import random_values
from support.memory import assert_same_bits
from support.processes import run_alone

import patchfold as pf
from patchfold.codegen.cpu import target
from patchfold.devices.cpu import controls, threads

if target.native().is_x86:
    MODES = {"flush": 0x9FC0, "down": 0x3F80, "up": 0x5F80, "to-zero": 0x7F80}
else:
    MODES = {"flush": 1 << 24, "down": 2 << 22, "up": 1 << 22, "to-zero": 3 << 22}
TINY = np.float32(1e-40)
TINY_BITS = 71362  # Subnormals add as their bits do.


@contextlib.contextmanager
def mode(name):
    found = controls.exchange(MODES[name])
    try:
        yield
    finally:
        controls.exchange(found)


def flushes():
    return (TINY + TINY).view(np.int32) == 0


def tiny_sums(cols, **options):
    """The bits of elements that each got three entries."""
    windows = cols.shape[-1]
    return np.asarray(pf.col2im(cols, (windows + 2,), 3, **options)).view(np.int32)[2:-2]


@pytest.fixture(params=["cpu", "reference", "opencl"])
def exact(request, replan):
    """The backends that may compute on the host, and promise the reference's bits."""
    return kinds.require(request.param)


def test_subnormals_are_summed_on_a_thread_that_flushes_and_it_still_flushes(exact):
    cols = np.full((3, 100), TINY)
    with mode("flush"):
        assert flushes()
        assert set(tiny_sums(cols, backend=exact)) == {3 * TINY_BITS}
        assert flushes()
    assert not flushes()


def test_subnormal_options_are_kept(exact):
    zeros, ones = np.zeros((3, 100), np.float32), np.ones((3, 100), np.float32)
    with mode("flush"):
        assert set(tiny_sums(zeros, bias=1e-40, backend=exact)) == {TINY_BITS}
        assert set(tiny_sums(ones, weights=np.full(3, 1e-40), backend=exact)) == {3 * TINY_BITS}
        assert pf.col2im(ones[:1], (199,), 1, stride=2, fill=1e-40, backend=exact).view("i4")[1] == TINY_BITS
        assert pf.im2col(ones[0], 3, padding=1, pad_value=1e-40, backend=exact).view("i4")[0, 0] == TINY_BITS


@pytest.mark.parametrize("name", ["down", "up", "to-zero"])
def test_results_are_rounded_to_nearest(exact, name, replan):
    cols, options = (
        random_values((3, 100), "float32"),
        {"reduce": "mean", "weights": np.array([0.1, 0.7, 0.3])},
    )
    expected = pf.col2im(cols, (102,), 3, **options, backend="reference")
    replan()
    with mode(name):
        result = pf.col2im(cols, (102,), 3, **options, backend=exact)
    assert_same_bits(result, expected)


def test_a_worker_that_flushes_does_all_the_work(replan, monkeypatch):
    """On Linux a worker starts with the controls of the thread that first needs it."""
    pf.set_num_threads(2)
    cols = np.full((3, 10**6), TINY)
    with ThreadPoolExecutor(1, initializer=controls.exchange, initargs=[MODES["flush"]]) as worker:
        share = mock.Mock(side_effect=lambda work, _: worker.submit(work, 1).result())
        monkeypatch.setattr(threads, "share", share)
        assert (tiny_sums(cols) == 3 * TINY_BITS).all()
        assert share.called
        assert worker.submit(flushes).result()


def start_opencl_while_flushing():
    cols = np.full((3, 100), TINY)
    with mode("flush"):
        assert set(tiny_sums(cols, backend="opencl")) == {3 * TINY_BITS}


def test_an_opencl_driver_that_was_started_while_flushing():
    kinds.require("opencl")
    run_alone(start_opencl_while_flushing)


def test_after_pytorch_is_told_to_flush():
    torch = pytest.importorskip("torch")
    cols = torch.from_numpy(np.full((3, 100), TINY))
    try:
        assert torch.set_flush_denormal(True)
        assert set(tiny_sums(cols)) == {3 * TINY_BITS}
    finally:
        torch.set_flush_denormal(False)


@pytest.mark.parametrize("name", ["cpu", "reference"])
def test_under_jax_jit(name):
    jax = pytest.importorskip("jax")
    cols = jax.device_put(np.full((3, 100), TINY), jax.devices("cpu")[0])
    sums = jax.jit(lambda cols: pf.col2im(cols, (102,), 3, backend=name))(cols)
    assert set(np.asarray(sums).view(np.int32)[2:-2]) == {3 * TINY_BITS}
