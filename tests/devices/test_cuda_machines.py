"""The CUDA backend under a mocked driver: other GPUs, drivers and packages, and its use of memory."""

import functools
import runpy
import sys
from unittest import mock

import numpy as np
import pytest
from support.cuda_driver import Driver, on_device
from support.memory import assert_same_bits

import patchfold as pf
from patchfold import devices
from patchfold.core import cuda as core
from patchfold.core.view import HOST, Device
from patchfold.devices.gpu import cuda, cuda_memory
from patchfold.operators.columns.arithmetic import taper


@pytest.fixture
def machine(monkeypatch, replan):
    return functools.partial(Driver, monkeypatch)


def fold(weights, kernel=(4, 4), ordinal=0, out_stream=7):
    plan = pf.plan((1, 1, *kernel), kernel)
    cols = on_device(np.zeros(plan.cols_shape, np.float32), ordinal)
    out = on_device(np.zeros((1, 1, *kernel), np.float32), ordinal, out_stream)
    pf.col2im(cols, plan.shape, kernel, weights=weights, out=out)


@pytest.mark.parametrize(
    ("gpu", "version", "early"),
    [(90, 13000, True), (120, 12080, True), (89, 13000, False), (90, 12020, False)],
)
def test_only_a_kernel_that_waits_is_launched_early(machine, gpu, version, early):
    machine(gpus=(gpu,), version=version, compiler=(12, 4) if version < 13000 else (13, 0))
    assert cuda.runtime_for(Device("cuda", 0)).launches_early == early


def filled(value):
    return np.full((4, 4), value, np.float32)


@pytest.mark.parametrize(
    ("installed", "torch_cuda", "extra"),
    [
        ([], None, "cuda"),
        (["torch-2.6.0"], "12.4", "cuda12"),
        (["torch-2.9.0", "cupy_cuda12x-13.0"], "13.0", "cuda"),
        (["torch-2.9.0"], None, "cuda"),
        (["torch-2.9.0", "cupy_cuda12x-13.0"], None, "cuda12"),
        (["jax_cuda12_plugin-0.7.0"], None, "cuda12"),
        (["cuda_bindings-12.9.0"], None, "cuda12"),
        (["cuda_bindings-13.0.0"], None, "cuda"),
    ],
)
def test_the_advice_fits_what_is_installed(tmp_path, installed, torch_cuda, extra):
    for package in installed:
        (tmp_path / f"{package}.dist-info").mkdir()
        text = "Name: {}\nVersion: {}\n".format(*package.split("-"))
        (tmp_path / f"{package}.dist-info/METADATA").write_text(text)
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/version.py").write_text(f"cuda = {torch_cuda!r}")
    path = [str(tmp_path), *(folder for folder in sys.path if not folder.endswith("-packages"))]
    with mock.patch.object(sys, "path", path), mock.patch.dict(sys.modules, {"cuda.bindings": None}):
        with pytest.raises(pf.BackendError, match=rf"with its \[{extra}\] extra"):
            core.library.__wrapped__()


@pytest.mark.parametrize(
    ("gpu", "driver", "compiler", "reason"),
    [
        (70, 13000, (13, 0), r"NVRTC 13.0 no longer compiles for sm_70; .*\[cuda12\]"),
        (37, 11040, (12, 4), "neither CUDA 12 nor 13 compiles for sm_37"),
        (90, 12080, (13, 0), r"the driver is for CUDA 12.8 .*\[cuda12\] extra, or update the driver"),
        (80, 11080, (12, 4), "the driver is for CUDA 11.8 .* NVRTC 12.4; update the driver"),
        (100, 12020, (12, 4), "the driver is for CUDA 12.2 .* NVRTC 12.4; update the driver"),
    ],
)
def test_a_gpu_that_cannot_run_the_code_is_unavailable(machine, gpu, driver, compiler, reason):
    machine([gpu], driver, compiler)
    assert not cuda.status().available
    assert not devices.reaches(Device("cuda", 0))
    with pytest.raises(pf.BackendError, match=f"unavailable.*{reason}"):
        fold(None)


@pytest.mark.parametrize(("gpu", "driver"), [(70, 13000), (90, 12000), (120, 12080)])
def test_cuda_12_serves_old_gpus_old_drivers_and_newer_gpus(machine, gpu, driver):
    machine([gpu], driver, (12, 4))
    assert cuda.status().available
    assert devices.reaches(Device("cuda", 0))


def test_each_device_has_its_own_answer(machine):
    driver = machine([70, 90])
    assert cuda.status().available
    assert [devices.reaches(Device("cuda", ordinal)) for ordinal in range(3)] == [False, True, False]
    with pytest.raises(pf.BackendError, match=r"unavailable on cuda:0 GPU \(sm_70\)"):
        fold(None)
    fold(None, ordinal=1)
    assert driver.calls.count("cuLaunchKernel") == 1
    assert "cuda:1" in pf.plan((9,), 3).explain(np.zeros(9), backend="cuda")


def test_a_device_out_of_reach_is_tried_once():
    devices.reaches.cache_clear()
    with mock.patch.object(core, "library", side_effect=pf.BackendError("missing")) as library:
        assert [devices.reaches(Device("cuda", 0)) for _ in range(3)] == [False] * 3
    devices.reaches.cache_clear()
    assert library.call_count == 1
    assert devices.reaches(HOST)


@pytest.mark.parametrize("pools", [True, False])
@pytest.mark.parametrize("named", [True, False])
def test_a_warm_call_neither_allocates_nor_copies_nor_waits(machine, named, pools):
    driver, hann = machine(pools=pools), taper("hann", (4, 4), np.dtype(np.float32))
    for _ in range(2):
        driver.calls.clear()
        fold("hann" if named else hann.copy())
        assert_same_bits(driver.table(), hann.ravel())
    assert not [name for name in driver.calls if "Mem" in name or "Synchronize" in name]


def test_a_table_that_changes_in_any_element_is_sent_again(machine):
    driver, weights = machine(), np.zeros((16, 16), np.float32)
    seen = weights.view()
    seen.flags.writeable = False
    for place in range(12):
        weights.flat[place] = 2
        fold(seen, weights.shape)
        assert_same_bits(driver.table(), weights.ravel())


@pytest.mark.parametrize("pools", [True, False])
@pytest.mark.parametrize(("limit", "value"), [("_TABLES_KEPT", 3), ("_TABLE_BYTES", 3 * 64)])
def test_the_least_recent_tables_are_freed_behind_their_readers(machine, monkeypatch, pools, limit, value):
    driver = machine(pools=pools)
    monkeypatch.setattr(cuda_memory, limit, value)
    for number in (1, 2, 3, 1):
        fold(filled(number))
    driver.calls.clear()
    fold(filled(4))
    assert set(driver.memory.values()) == {filled(number).tobytes() for number in (1, 3, 4)}
    assert driver.calls.index("cuStreamWaitEvent") < driver.calls.index("cuMemFree" + "Async" * pools)


@pytest.mark.parametrize("joins", [False, True])
def test_a_captured_table_is_never_freed(machine, monkeypatch, joins):
    driver = machine()
    monkeypatch.setattr(cuda_memory, "_TABLES_KEPT", 1)
    # A stream joins the capture of out's stream when it waits for that one.
    monkeypatch.setattr(cuda, "_order", lambda *_: setattr(driver, "capturing", True))
    driver.capturing = not joins
    fold(filled(1), out_stream=9)
    driver.capturing = False
    fold(filled(2))
    fold(filled(3))
    assert set(driver.memory.values()) == {filled(number).tobytes() for number in (1, 3)}


def test_host_arrays_need_no_memory_pool(machine):
    driver = machine(pools=False)
    pf.im2col(np.zeros(9), 3, backend="cuda")
    assert driver.calls.count("cuMemAlloc") == driver.calls.count("cuMemFree") == 2


def test_a_cupy_array_on_rocm_is_not_taken_for_one_on_cuda():
    with mock.patch.dict(sys.modules, cupy=mock.Mock()):
        adapter = runpy.run_module("patchfold.arrays.cupy")["ADAPTER"]
    with pytest.raises(pf.BackendError, match="x is a CuPy array on ROCm"):
        adapter.view(mock.Mock(), "x")
