"""What is particular to OpenGL ES: its limits, its contexts, and its division."""

import concurrent.futures
import multiprocessing
import os
import random
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import assume, given
from support import cases, kinds
from support.cases import examples, geometries, random_values
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.core.view import HOST
from patchfold.devices.gpu import egl, gles

X = random_values((2, 3, 20, 21), "float32")
PLAN = pf.plan(X.shape, 3, padding=1)
COLS = PLAN.im2col(X, backend="reference")


@pytest.fixture(autouse=True)
def runtime(replan):
    kinds.require("gles")
    return gles.runtime_for(HOST)


def test_work_past_the_buffer_limit_is_split(runtime, replan, monkeypatch):
    @examples(10)
    @given(geometries(4000))
    def check(case):
        rng, plan = random.Random(case.seed), case.plan
        dtype = rng.choice(cases.NARROW[:3])
        x, cols = random_values(case.shape, dtype), random_values(plan.cols_shape, dtype)
        planes = max(1, x.size // np.prod([axis.size for axis in plan._geometry.axes]))
        assume(planes <= 4 and len(case.kernel) <= 3 and cols.size > 100)
        monkeypatch.setattr(runtime, "most_bytes", max(x.nbytes, cols.nbytes) // planes // 2)
        replan()
        assert_same_bits(plan.im2col(x, backend="gles"), plan.im2col(x, backend="reference"))
        one_element = cols.itemsize * np.prod(
            [min(axis.windows, axis.extent + 1) * axis.kernel for axis in plan._geometry.axes]
        )
        if case.options["pad_mode"] == "constant" and one_element <= runtime.most_bytes:
            options = {
                "weights": random_values(case.kernel, "float32"),
                "bias": random_values((case.channels,), "float32"),
            }
            folds = (
                plan.col2im(cols, x.copy(), **options, accumulate=True, backend=name)
                for name in ("gles", "reference")
            )
            assert_same_bits(*folds, nans_alike=True)

    check()


@pytest.mark.parametrize("pad_mode", cases.PAD_MODES)
def test_one_plane_with_any_padding_is_split(runtime, monkeypatch, pad_mode):
    monkeypatch.setattr(runtime, "most_bytes", 4000)
    plan, cols = (
        pf.plan((1, 1, 20, 21), 3, padding=2, pad_mode=pad_mode),
        random_values((1, 9, 22 * 23), "float16"),
    )
    assert "pieces" in plan.explain(X[:1, :1], backend="gles")
    assert_same_bits(
        *(plan.col2im(cols, bias=[0.5], weights="hann", backend=name) for name in ("gles", "reference"))
    )


def test_what_cannot_be_split_is_refused(runtime, monkeypatch):
    monkeypatch.setattr(runtime, "most_bytes", 1000)
    with pytest.raises(pf.BackendError, match="needs a whole padded plane"):
        pf.col2im(COLS, X.shape, 3, padding=1, pad_mode="wrap", backend="gles")


def test_work_past_the_dispatch_limit_is_split(runtime, monkeypatch):
    monkeypatch.setattr(runtime, "most_groups", 3)
    assert_same_bits(PLAN.im2col(X, backend="gles"), COLS)


def test_loops_past_65535_rounds_are_not_cut_short():
    ones = np.ones((1, 100_001), np.float32)
    assert pf.col2im(ones, (1,), 1, padding=50_000, pad_mode="edge", backend="gles").tolist() == [100_001]
    # The window with the last tap on the one element is the last of 301² that span it.
    cols = np.ones((4, 301**2), np.float32)
    assert pf.col2im(
        cols, (1, 1), 2, dilation=300, padding=300, algorithm="gather", backend="gles"
    ).tolist() == [[4]]


@pytest.mark.parametrize("reduce", ["mean", "wola"])
def test_division_is_within_what_the_specification_allows(reduce):
    got, expected = (
        PLAN.col2im(COLS, reduce=reduce, weights="hann", backend=name) for name in ("gles", "reference")
    )
    np.testing.assert_array_max_ulp(got, expected, 3)


@pytest.mark.parametrize("dtype", ["float64", "int32", "uint8", "complex128"])
def test_types_that_it_lacks_are_named(dtype):
    with pytest.raises(pf.DTypeError, match="sums only float32, float16 and bfloat16"):
        PLAN.col2im(np.ones(COLS.shape, dtype), backend="gles")


def test_any_thread_may_call():
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for cols in pool.map(lambda _: PLAN.im2col(X, backend="gles"), range(16)):
            assert_same_bits(cols, COLS)


def test_the_callers_own_context_stays_current(runtime):
    with egl.Context(runtime.context.display).current() as gl:
        theirs = gl.glGenBuffers(1)
        gl.glBindBuffer(gl.GL_SHADER_STORAGE_BUFFER, theirs)
        assert_same_bits(PLAN.im2col(X, backend="gles"), COLS)
        assert gl.glIsBuffer(theirs)


def unfold_on_gles():
    return PLAN.im2col(X, backend="gles")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_why_it_cannot():
    unfold_on_gles()
    with multiprocessing.get_context("fork").Pool(1) as pool, pytest.raises(pf.BackendError, match="spawn"):
        pool.apply_async(unfold_on_gles).get(60)


def printed_by(program, **variables):
    environment = {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(sys.path)}
    return subprocess.check_output([sys.executable, "-c", program], env=environment, text=True)


def test_every_schedule_on_strict_gles_3_1(runtime):
    if "Mesa" not in runtime.name:
        pytest.skip("only Mesa can be held to an older version")
    program = "from support.gpu_schedules import *; print(pf.backend_status()['gles'].detail)\n"
    program += "for name in CALLS.keys() - {'fold-exact'}: CALLS[name].check('gles', 5, 9)"
    assert "ES 3.1" in printed_by(program, MESA_GLES_VERSION_OVERRIDE="3.1")


def test_too_old_a_driver_is_noticed_without_the_checks_of_pyopengl(runtime):
    if "Mesa" not in runtime.name:
        pytest.skip("only Mesa can be held to an older version")
    program = "from patchfold.devices.gpu import gles; print(gles.status().detail)"
    detail = printed_by(program, MESA_GLES_VERSION_OVERRIDE="3.0", PYOPENGL_ERROR_CHECKING="0")
    assert "no EGL device offers OpenGL ES 3.1" in detail


FAILING_ONCE = """
from unittest import mock
import pytest, patchfold as pf
from patchfold.devices.gpu import egl

with mock.patch.object(egl.api("GLES3"), "glBufferData"), pytest.raises(pf.BackendError, match="ES failed"):
    pf.im2col([1, 2, 3], 2, backend="gles")
print(pf.im2col([1, 2, 3], 2, backend="gles").tolist())
"""


@pytest.mark.parametrize("checking", ["0", "1"])
def test_a_buffer_without_storage_fails_only_its_own_call(checking):
    assert printed_by(FAILING_ONCE, PYOPENGL_ERROR_CHECKING=checking) == "[[1, 2], [2, 3]]\n"


@pytest.mark.parametrize("backend", ["gles", "opencl"])
def test_the_user_chooses_the_device(backend, monkeypatch):
    variable, name = f"PATCHFOLD_{kinds.require(backend).upper()}_DEVICE", pf.backend_status()[backend].detail
    monkeypatch.setenv(variable, name[1:7].upper())
    assert pf.backend_status()[backend].detail == name
    monkeypatch.setenv(variable, "no such device")
    with pytest.raises(pf.BackendError, match=f"{variable}='no such device' matches no device"):
        PLAN.im2col(X, backend=backend)
