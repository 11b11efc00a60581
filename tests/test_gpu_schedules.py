"""Every GPU schedule: right at sizes around its widths, free of races and stray accesses, and of spills."""

import itertools
import math
import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import effort, kinds, tuning
from support.gpu_schedules import CALLS, SHARINGS, SIZES, Call, check_sharing

import patchfold as pf
from patchfold import backends
from patchfold.backends.codegen.loops import Loop
from patchfold.backends.codegen.values import I32, I64
from patchfold.backends.gpu import dialects, launch, nvrtc, planning, search
from patchfold.backends.gpu.tuning import Choices
from patchfold.core.geometry import Axis
from patchfold.core.problem import Operand, Plane, Problem, Span
from patchfold.core.view import HOST

GPUS = [name for name, entry in backends.BACKENDS.items() if entry.module.startswith("gpu.")]


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("gpu", GPUS)
def test_schedule_around_its_widths(gpu, name):
    if (gpu, name) == ("gles", "fold-exact"):
        pytest.skip("GLSL ES has no 64-bit numbers")
    for size in SIZES if gpu != "opencl" or effort.LONG else SIZES[::3]:  # PoCL compiles slowly.
        CALLS[name].check(kinds.require(gpu), *size)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("gpu", ["cuda", pytest.param("opencl", marks=pytest.mark.slow)])
def test_schedule_with_64_bit_indices(gpu, name, replan):
    with mock.patch.object(planning, "index_kind", return_value=I64):
        CALLS[name].check(kinds.require(gpu), *SIZES[0])


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("fold-gather", "fold-gcd")])
@pytest.mark.parametrize("gpu", ["cuda", "opencl"])
def test_schedule_as_the_search_may_change_it(gpu, name, replan):
    rng = random.Random(name)

    def any_change(problem, dimensions, ruled, exchanges):
        finder = search._Search(problem, dimensions, exchanges)
        while True:
            changes = itertools.chain.from_iterable(rng.choice(kind).items() for kind in finder.changes())
            choices = finder.fitted(ruled._replace(**dict(changes)))
            if finder.cost(choices) < math.inf:
                return choices

    changed = mock.patch.object(search, "improved", any_change)
    runs = [(changed, SIZES[4]), (changed, SIZES[6]), (tuning.searched(), SIZES[7])]
    for choosing, size in runs if gpu == "cuda" or effort.LONG else [rng.choice(runs)]:
        with choosing:
            CALLS[name].check(kinds.require(gpu), *size)


@pytest.mark.parametrize("fold", [{}, {"reduce": "wola", "weights": "hann"}, {"reduce": "min"}], ids=str)
@pytest.mark.parametrize("gpu", ["cuda", "opencl"])
def test_rotated_taps_are_added_in_ascending_order(gpu, fold, replan):
    with mock.patch.object(search, "improved", lambda *given: given[2]._replace(rotates=True)):
        for geometry in ({}, {"stride": 2, "dilation": 3}):
            Call(2, (2, 7), {"padding": 5, "layout": "rows", **geometry}, fold=fold).check(
                kinds.require(gpu), 4, 41
            )


@pytest.mark.parametrize("name", SHARINGS)
@pytest.mark.parametrize("gpu", ["cuda", "opencl"])
def test_results_exchanged_within_a_block_or_shifted_along_their_rows(gpu, name, replan):
    check_sharing(kinds.require(gpu), name)


def test_threads_that_outnumber_the_results_get_64_bit_numbers():
    byte, rows = Operand(np.dtype("u1")), 40_000_000
    problem = Problem((Plane(rows, 1, 33), Plane(33, rows, 1)), (), byte, byte, HOST, pad_value=b"\0")
    assert planning.index_kind(problem) == I32
    with mock.patch.object(search, "improved", return_value=Choices(1, fastest=((Loop("plane", 1), 32),))):
        job = planning.plan(problem, planning.Abilities())
    assert (job.threads, job.index_kind) == (64 * rows, I64)


@pytest.mark.parametrize(("padding", "kind"), [(2**10, I32), (2**22, I64)])
def test_a_pointer_far_into_the_padding_gets_64_bits(padding, kind):
    byte, rows = Operand(np.dtype("u1")), Span(Axis(4, 2, padding, 1, padding, padding), 2**10, 3, 1)
    problem = Problem((Plane(2, 1, 6),), (rows,), byte, byte, HOST, pad_value=b"\0")
    assert planning.plan(problem, planning.Abilities()).index_kind == kind
    assert planning.plan(problem, planning.Abilities(shader=True)).index_kind == I32


class Compiler(launch.Runtime):
    """Compiles for an H100, with no device to run on."""

    dialect, name = dialects.CUDA, "sm_90"

    def __init__(self):
        self.logs = []

    def compile(self, source):
        self.logs.append(nvrtc.build(source, 90, "--ptxas-options=-v")[1])

    def queue(self, views, source):
        return mock.MagicMock()


@pytest.mark.parametrize("name", CALLS)
def test_nvrtc_compiles_without_spills(name, replan):
    compiler = Compiler()
    stand_in = {"status": mock.Mock(), "prepare": lambda problem: launch.Launch(compiler, problem)}
    with mock.patch.multiple(backends.load("cuda"), **stand_in), mock.patch.object(launch.Launch, "__call__"):
        for size in (SIZES[0], SIZES[3]):
            call, values, old = CALLS[name].bound(*size)
            call(values, old, backend="cuda")
    assert compiler.logs
    for log in compiler.logs:
        assert re.search(r"\b0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", log), log


def under(tool, *arguments):
    """The output of a checking tool that is run on every schedule."""
    if not shutil.which(tool):
        (pytest.fail if os.environ.get("CI") and tool == "oclgrind" else pytest.skip)(f"install {tool}")
    paths = [Path(__file__).parent, Path(pf.__file__).parents[1], os.environ.get("PYTHONPATH", "")]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "PYOPENCL_NO_CACHE": "1"}
    environment.pop("PATCHFOLD_OPENCL_DEVICE", None)
    done = subprocess.run(
        [tool, *arguments], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout


def test_oclgrind_finds_no_race_and_no_stray_access():
    kinds.require("opencl")
    # It exits with 0 whatever it finds, and reports among the program's own output.
    output = under(
        "oclgrind",
        "--data-races",
        "--uniform-writes",
        sys.executable,
        "-m",
        "support.gpu_schedules",
        "opencl",
    )
    assert output.splitlines() == [
        "Oclgrind Simulator (Oclgrind)",
        *(f"{name} ok" for name in [*CALLS, *SHARINGS]),
    ]


def test_compute_sanitizer_finds_no_stray_access():
    kinds.require("cuda")
    output = under(
        "compute-sanitizer", "--error-exitcode=1", sys.executable, "-m", "support.gpu_schedules", "cuda"
    )
    assert "ERROR SUMMARY: 0 errors" in output
