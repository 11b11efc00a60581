"""Each feature of the kernels, on every backend. NumPy's arrays lie between guard pages."""

import re
import sys
from unittest import mock

import fuzz
import numpy as np
import pytest
from support import caching, effort, kinds, weighted_families
from support.gpu_tools import under
from support.memory import Arrangement, assert_same_bits
from support.weighted import OPERATIONS, Case
from support.weighted_schedules import CALLS, check

import patchfold as pf
from patchfold.codegen.cpu import target as levels
from patchfold.devices.cpu import launch
from patchfold.devices.gpu import nvrtc
from patchfold.operators.weighted import summing
from patchfold.operators.weighted.cpu import planning
from patchfold.operators.weighted.gpu import backend as gpu_backend


@pytest.mark.parametrize("backend", ["cpu", "reference", "cuda", "opencl"])
@pytest.mark.parametrize("name", CALLS)
def test_a_feature(name, backend):
    check(name, kinds.require(backend))


@pytest.mark.sampled
@pytest.mark.parametrize("level", [each for each in levels.runnable_levels() if each != "avx512"])
@pytest.mark.parametrize(
    "name", ["conv-last-clamped", "transpose-repeats", "correlation-dilated", "logits-exchanged"]
)
def test_narrower_vectors(name, level, monkeypatch):
    monkeypatch.setenv("PATCHFOLD_CPU", level)
    check(name, "cpu")


@pytest.mark.parametrize("name", ["conv-last-clamped", "transpose-repeats", "logits-exchanged"])
def test_the_general_kernel_on_the_cpu(name, monkeypatch):
    monkeypatch.setattr(planning, "_MOST_BYTES", 0)
    check(name, "cpu")


def test_every_kind_of_array(target):
    if target.backend == "gles":
        with pytest.raises(pf.BackendError, match="'gles' has no kernels for weighted windows"):
            check("conv-vectors", "gles")
        return
    for name in ("conv-vectors", "transpose-upsampled"):
        check(name, target.backend, target.name)


@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
@pytest.mark.parametrize("operation", OPERATIONS[:3])
def test_any_strides(operation, backend):
    def arrange(ndim):
        return Arrangement(tuple(range(ndim))[::-1], (1,) * (ndim - 2) + (2, -1), margin=1)

    kind = {"cpu": "numpy", "cuda": "cupy", "opencl": "pyopencl"}[backend]
    kinds.Target(backend, kind).required()
    Case((5, 19), (2, 3), groups=2).check(operation, backend, kind, arrange=arrange)


def test_swapped_and_unaligned_arrays_give_the_same_bits():
    arrays = Case((5, 19), (2, 3)).arrays()
    x, weight = arrays.case.as_data(arrays.x).astype("f4"), arrays.given_weights.astype("f4")
    unaligned = np.ndarray(weight.shape, "f4", np.zeros(weight.nbytes + 1, "u1"), 1)
    unaligned[...] = weight
    assert_same_bits(
        pf.adaptive_conv(x.astype(">f4"), unaligned, (2, 3)), pf.adaptive_conv(x, weight, (2, 3))
    )


@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
def test_a_correlation_that_is_summed_in_the_kernel(backend):
    with mock.patch.multiple(summing, _CPU_SUMS=1, _GPU_SUMS=1, _LAST_PERIOD=16):
        check("correlation-summed", kinds.require(backend))


@pytest.mark.parametrize("name", ["transpose-repeats", "correlation-summed", "logits-exchanged"])
def test_the_bits_do_not_depend_on_the_threads(name, replan, monkeypatch):
    monkeypatch.setattr(launch, "BYTES_PER_THREAD", 1)
    (operation, case), results = CALLS[name], []
    with weighted_families.small_tiles():
        for threads in (1, 3):
            pf.set_num_threads(threads)
            results.append(case.arrays().run(operation, "cpu", np.ascontiguousarray)[0])
    assert_same_bits(*results)


@pytest.mark.parametrize("backend", ["cuda", "opencl"])
def test_the_bits_do_not_depend_on_whether_sizes_are_compiled_in(backend):
    (operation, case), results = CALLS["conv-vectors"], []
    for least in (0, 2**60):
        with (
            caching.uncached(),
            weighted_families.large_tiles(),
            mock.patch.object(gpu_backend, "_FIXED_FROM", least),
        ):
            results.append(case.arrays().run(operation, kinds.require(backend), np.ascontiguousarray)[0])
    assert_same_bits(*results)


@pytest.mark.parametrize("backend", ["cuda", "opencl"])
def test_indices_of_64_bits(backend, monkeypatch):
    monkeypatch.setattr(gpu_backend, "NARROW", 0)
    for name in ("transpose-upsampled", "correlation-last-clamped"):
        check(name, kinds.require(backend))


@pytest.mark.parametrize(
    "name", ["conv-last-clamped", "transpose-upsampled", "correlation-summed", "logits-last-clamped"]
)
def test_nvrtc_compiles_for_old_and_new_gpus(name, sources):
    operation, case = CALLS[name]
    with weighted_families.large_tiles():
        case.arrays().run(operation, "cuda", np.ascontiguousarray)
    assert sources
    for source in sources:
        assert nvrtc.build(source, 75)[0]
        log = nvrtc.build(source, 90, "--ptxas-options=-v")[1]
        assert int(re.search(r"(\d+) bytes stack frame", log)[1]) <= 64  # The sums stay in registers.


def test_oclgrind_finds_no_race_and_no_stray_access():
    kinds.require("opencl")
    names = list(CALLS) if effort.LONG else [name for name in CALLS if "last" in name or "upsampled" in name]
    program = [sys.executable, "-m", "support.weighted_schedules", "opencl", *names]
    output = under("oclgrind", "--data-races", "--uniform-writes", *program)
    assert output.splitlines() == ["Oclgrind Simulator (Oclgrind)", *(f"{name} ok" for name in names)]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool):
    program = [sys.executable, "-m", "support.weighted_schedules", kinds.require("cuda")]
    assert under("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *program).count(" ok\n") == len(
        CALLS
    )


@pytest.mark.parametrize(("name", "cases"), [("cpu", 12), ("cuda", 30), ("opencl", 4)])
def test_a_slice_of_the_fuzzer(name, cases, capsys):
    flags = f"--operators weighted --backend {kinds.require(name)} --cases {cases} --members 2 --jobs 1"
    assert fuzz.main(flags.split()) == 0
    assert re.search(rf"ran {cases} of {cases} .*: {cases} agreed", capsys.readouterr().out)


def test_the_check_notices_a_wrong_weight():
    arrays = Case((5, 6), (3, 3)).arrays()
    run = arrays.run

    def with_one_changed(operation, backend, place):
        arrays.weights[1, 0, 4, 2, 2] += 1e-3
        results = run(operation, backend, place)
        arrays.weights[1, 0, 4, 2, 2] -= 1e-3
        return results

    with mock.patch.object(arrays, "run", with_one_changed), pytest.raises(AssertionError, match="are off"):
        arrays.check("conv", "reference")
