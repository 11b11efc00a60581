"""Every GPU schedule: right at sizes around its widths, free of races and stray accesses, and of spills."""

import contextlib
import importlib
import itertools
import math
import random
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import effort, kinds, tuning
from support.gpu_schedules import CALLS, CHECKS, SHARINGS, SIZES, TILINGS, Call, check_sharing, check_tiling
from support.gpu_tools import under

import patchfold as pf
from patchfold import devices
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import I32, I64
from patchfold.core import decisions
from patchfold.core.geometry import Axis
from patchfold.core.view import HOST
from patchfold.devices.gpu import nvrtc
from patchfold.operators.columns import fixed_sizes
from patchfold.operators.columns.arithmetic import Arithmetic
from patchfold.operators.columns.gpu import jobs, large, planning, search
from patchfold.operators.columns.gpu.tiles import choosing
from patchfold.operators.columns.gpu.tuning import Choices
from patchfold.operators.columns.problem import Operand, Plane, Problem, Span

GPUS = [name for name, entry in devices.BACKENDS.items() if entry.module.startswith("gpu.")]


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
    with mock.patch.object(jobs, "index_kind", return_value=I64):
        CALLS[name].check(kinds.require(gpu), *SIZES[0])


@pytest.mark.parametrize("name", [name for name in CALLS if name not in ("fold-gather", "fold-gcd")])
@pytest.mark.parametrize("gpu", ["cuda", "opencl"])
def test_schedule_as_the_search_may_change_it(gpu, name, replan):
    rng = random.Random(name)

    def any_change(problem, dimensions, ruled, exchanges):
        finder = search.Search(problem, dimensions, exchanges)
        while True:
            changes = itertools.chain.from_iterable(rng.choice(kind).items() for kind in finder.changes())
            choices = finder.completed(ruled._replace(**dict(changes)))
            if finder.cost(choices) < math.inf:
                return search.Found(choices, 0)

    changed = mock.patch.object(search, "improved", any_change)
    runs = [
        (changed, False, SIZES[4]),
        (changed, True, SIZES[6]),
        (contextlib.nullcontext(), False, SIZES[7]),
    ]
    for changing, fixed, size in runs if gpu == "cuda" or effort.LONG else [rng.choice(runs)]:
        with tuning.searched(fixed), changing:
            CALLS[name].check(kinds.require(gpu), *size)


@pytest.mark.parametrize("fold", [{}, {"reduce": "wola", "weights": "hann"}, {"reduce": "min"}], ids=str)
@pytest.mark.parametrize("gpu", ["cuda", "opencl"])
def test_rotated_taps_are_added_in_ascending_order(gpu, fold, replan):
    def rotating(problem, dimensions, ruled, exchanges):
        return search.Found(ruled._replace(rotates=True), 0)

    with tuning.searched(), mock.patch.object(search, "improved", rotating):
        for geometry in ({}, {"stride": 2, "dilation": 3}):
            Call(2, (2, 7), {"padding": 5, "layout": "rows", **geometry}, fold=fold).check(
                kinds.require(gpu), 4, 41
            )


@pytest.mark.parametrize("name", SHARINGS)
@pytest.mark.parametrize("gpu", ["cuda", "opencl"])
def test_results_exchanged_within_a_block_or_shifted_along_their_rows(gpu, name, replan):
    check_sharing(kinds.require(gpu), name)


@pytest.mark.parametrize("name", TILINGS)
@pytest.mark.parametrize("gpu", ["cuda", "opencl"])
def test_tiles_in_shared_memory(gpu, name):
    check_tiling(kinds.require(gpu), name)


@pytest.mark.parametrize("name", TILINGS)
@pytest.mark.parametrize("gpu", ["cuda", pytest.param("opencl", marks=pytest.mark.slow)])
def test_tiles_with_64_bit_indices(gpu, name):
    with mock.patch.object(jobs, "index_kind", return_value=I64):
        check_tiling(kinds.require(gpu), name)


@pytest.mark.parametrize("name", ["unfold-patches", "fold-transposed"])
@pytest.mark.parametrize("gpu", ["cuda", "opencl"])
def test_the_tiles_that_the_model_chooses(gpu, name):
    def best(problem, shared_bytes, to_beat, model=choosing.best):
        return model(problem, shared_bytes, math.inf)

    with (
        tuning.searched(fixed=True),
        mock.patch.object(choosing, "best", best),
        mock.patch.object(large, "tiled", wraps=large.tiled) as tiled,
    ):
        CALLS[name].check(kinds.require(gpu), 37, 61)
    tiled.assert_called_once()


@pytest.mark.parametrize(
    ("dtype", "kernel", "options", "fold", "size"),
    [
        ("float32", 32, {"stride": 24}, {}, (80, 104)),
        ("float16", (3, 48), {"stride": (1, 32), "padding": (1, 16)}, {"reduce": "mean"}, (5, 96)),
        ("float32", 16, {"stride": (8, 24)}, {"reduce": "max"}, (32, 72)),
    ],
)
@pytest.mark.parametrize("gpu", ["cuda", "opencl"])
def test_tiles_of_large_windows_take_a_range_of_phases(gpu, dtype, kernel, options, fold, size):
    def coarse(problem, shared_bytes):
        whole = choosing.wholes(problem)[-1].problem
        assert whole.spans[-1].axis.kernel * 8 <= problem.spans[-1].axis.kernel
        return tuning.any_tile(whole, shared_bytes)

    with tuning.tiled(coarse), mock.patch.object(large, "tiled", wraps=large.tiled) as tiled:
        Call(2, kernel, options, dtype, fold).check(kinds.require(gpu), *size)
    tiled.assert_called_once()


def test_threads_that_outnumber_the_results_get_64_bit_numbers():
    byte, rows = Operand(np.dtype("u1")), 40_000_000
    problem = Problem((Plane(rows, 1, 33), Plane(33, rows, 1)), (), byte, byte, HOST, pad_value=b"\0")
    assert jobs.index_kind(problem) == I32
    job = jobs.direct(problem, Choices(1, fastest=((Loop("plane", 1), 32),)))
    assert (job.threads, job.index_kind) == (64 * rows, I64)


@pytest.mark.parametrize(("padding", "kind"), [(2**10, I32), (2**22, I64)])
def test_a_pointer_far_into_the_padding_gets_64_bits(padding, kind):
    byte, rows = Operand(np.dtype("u1")), Span(Axis(4, 2, padding, 1, padding, padding), 2**10, 3, 1)
    problem = Problem((Plane(2, 1, 6),), (rows,), byte, byte, HOST, pad_value=b"\0")
    assert planning.plan(problem, planning.Abilities()).index_kind == kind
    assert planning.plan(problem, planning.Abilities(shader=True)).index_kind == I32


def test_a_pointer_far_before_the_columns_gets_64_bits():
    """Windows that would reach an element, if there were so many, lie outside the columns."""
    byte, far = Operand(np.dtype("u1")), 2**21
    arithmetic = Arithmetic("max", np.dtype("i4"), False, False)
    for dilation, kind in [(2, I32), (2**11, I64)]:
        span = Span(Axis(dilation + 4, 2, 1, dilation, 0, 0), 1, 1, far)
        problem = Problem((), (span,), byte, byte, HOST, arithmetic=arithmetic)
        assert planning.plan(problem, planning.Abilities()).index_kind == kind


def assert_no_spills(sources):
    assert sources
    for source in sources:
        log = nvrtc.build(source, 90, "--ptxas-options=-v")[1]
        assert re.search(r"\b0 bytes stack frame, 0 bytes spill stores, 0 bytes spill loads", log), log


@pytest.mark.parametrize("name", CALLS)
def test_nvrtc_compiles_without_spills(name, sources):
    for size in (SIZES[0], SIZES[3]):
        call, values, old = CALLS[name].bound(*size)
        call(values, old, backend="cuda")
    assert_no_spills(sources)


@pytest.mark.parametrize("name", TILINGS)
def test_nvrtc_compiles_tiles_without_spills(name, sources):
    call, values, old = TILINGS[name].call.bound(11, 43)
    with tuning.tiled(TILINGS[name].choose):
        call(values, old, backend="cuda")
    assert_no_spills(sources)


@pytest.mark.parametrize("name", ["unfold-planes", "fold-looped"])
def test_nvrtc_leaves_every_access_behind_the_wait_for_earlier_kernels(name, sources):
    call, values, old = CALLS[name].bound(*SIZES[0])
    call(values, old, backend="cuda")
    ptx = nvrtc.build(sources[0], 9999)[0].decode()  # No compiler knows this GPU, so it gets PTX.
    before, after = ptx.split("griddepcontrol.wait")
    assert not re.search(r"(ld|st)\.global", before)
    assert re.search(r"\bbra\b|(ld|st)\.global", after)[0] == "bra"
    assert "ld.global" in after


def test_small_images_of_any_size_share_a_kernel_for_each_direction(sources):
    for height, width in itertools.product(range(64, 68), range(100, 108)):
        image = np.empty((1, 3, height, width), np.float32)
        pf.col2im(pf.im2col(image, 3, padding=1, backend="cuda"), image.shape, 3, padding=1, backend="cuda")
    assert len(sources) == 2


def test_only_the_first_few_large_sizes_get_a_kernel_of_their_own(sources, monkeypatch):
    monkeypatch.setattr(large, "_SIZES_FIXED", 3)
    counts = []
    for height in range(200, 280, 8):
        pf.im2col(np.empty((8, 5, height, 201), np.float16), 3, layout="rows", backend="cuda")
        counts.append(len(sources))
    assert counts[:4] == [1, 2, 3, 4]
    assert counts[-1] <= 5


@pytest.mark.parametrize(("l2_bytes", "streams"), [(2**25, True), (2**20, False)])
def test_stores_are_evicted_first_only_if_the_image_can_stay_cached(l2_bytes, streams, monkeypatch):
    monkeypatch.setattr("patchfold.operators.columns.gpu.tuning.L2_BYTES", l2_bytes)
    single, span = Operand(np.dtype("f4")), Span(Axis(2**22, 16, 16, 1, 0, 0), 4, 2**20, 4)
    problem = Problem((), (span,), single, single, HOST, pad_value=bytes(4))
    with tuning.GPU_PLANNERS["tiled"]():
        assert planning.plan(problem, planning.Abilities()).schedule.streaming == streams
    assert planning.plan(problem, planning.Abilities(shared_bytes=0)).schedule.mapping.streaming == streams


def test_a_taper_that_cannot_change_a_mean_is_not_loaded(sources):
    cols = np.empty((1, 4, 9), np.uint8)
    for size, stride in ((6, 2), (4, 1)):
        options = {"reduce": "mean", "weights": "hann", "dtype": np.uint8, "backend": "cuda"}
        pf.col2im(cols, (1, 1, size, size), 2, stride=stride, **options)
    assert ["weights[" in source or "weights +" in source for source in sources] == [False, True]


def turned_down(rows, *, flip=False, bias=None, **abilities):
    """The planner's notes on a col2im of 3 taps, with the taps innermost."""
    single, axis = Operand(np.dtype("f4")), Axis(rows + 2, 3, 1, 1, 0, 0)
    span = Span(axis, 4, -4 if flip else 4, 12)
    arithmetic = Arithmetic("sum", single.dtype, False, False)
    problem = Problem((), (span,), single, single, HOST, arithmetic=arithmetic, bias=bias)
    with decisions.recorded() as notes:
        planning.plan(problem, planning.Abilities(**abilities))
    return notes


@pytest.mark.parametrize(
    ("rows", "options", "reason"),
    [
        (100, {}, "under 16 MiB"),
        (2**22, {"shader": True}, "shaders"),
        (2**22, {"bias": Operand(np.dtype("f4"))}, "bias"),
        (2**22, {"flip": True}, "negative stride"),
        (2**22, {"shared_bytes": 64}, "no tile fits the 64 bytes"),
    ],
)
def test_the_planner_gives_one_reason_against_tiles(rows, options, reason, monkeypatch):
    monkeypatch.setattr(search, "_FAIR_FOLD", 0)
    (note,) = [note for note in turned_down(rows, **options) if note.startswith("not Tiled")]
    assert reason in note


@pytest.mark.parametrize(
    ("module", "limits", "reason"),
    [
        (search, {"_FAIR_FOLD": math.inf}, "speed of memory"),
        (search, {"_RULES_BIAS": 0.01}, "none that is clearly faster"),
        (choosing, {"_DIRECT_BIAS": 0}, "no clear gain"),
        (large, {"_SIZES_FIXED": 0}, "compiled for one size"),
    ],
)
def test_the_planner_says_which_of_its_limits_it_met(module, limits, reason, monkeypatch):
    monkeypatch.setattr(search, "_FAIR_FOLD", 0)
    fixed_sizes._sizes.cache_clear()
    with mock.patch.multiple(module, **limits):
        assert any(reason in note for note in turned_down(2**22))


@pytest.mark.parametrize("model", ["direct", "tiled"])
def test_refitting_recovers_known_weights_despite_outliers(model, gpu_costs):
    pytest.importorskip("scipy")
    table, start = gpu_costs.load(gpu_costs.DATA)[model], gpu_costs.MODELS[model]
    rng = np.random.default_rng(0)
    known = [{name: each * rng.uniform(0.5, 2) for name, each in unit.items()} for unit in start]
    table["cycles"] = gpu_costs.predict(known, table)
    table["cycles"][::200] *= 5
    for found, unit in zip(gpu_costs.refit(start, table), known, strict=True):
        assert found == pytest.approx(unit, rel=0.1)


def test_the_weights_in_the_source_predict_the_stored_times(gpu_costs):
    for model, table in gpu_costs.load(gpu_costs.DATA).items():
        ratios = gpu_costs.predict(gpu_costs.MODELS[model], table) / table["cycles"]
        assert np.median(np.abs(np.log(ratios))) < 0.15


@pytest.fixture
def gpu_costs(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[3] / "benchmarks")
    return importlib.import_module("gpu_costs")


# Optimised, tiles that hand over may switch on a 2-bit number, which oclgrind runs wrongly.
HANDING_OVER = [name for name, tiling in TILINGS.items() if tiling.hands_over]


@pytest.mark.parametrize(
    ("names", "flags"),
    [
        ([name for name in CHECKS if name not in HANDING_OVER], []),
        (HANDING_OVER, ["--build-options", "-cl-opt-disable"]),
    ],
    ids=["optimised", "handing-over"],
)
def test_oclgrind_finds_no_race_and_no_stray_access(names, flags):
    kinds.require("opencl")
    names = names if effort.LONG else names[::3]
    program = [sys.executable, "-m", "support.gpu_schedules", "opencl", *names]
    # It exits with 0 whatever it finds, and reports among the program's own output.
    output = under("oclgrind", "--data-races", "--uniform-writes", *flags, *program)
    assert output.splitlines() == ["Oclgrind Simulator (Oclgrind)", *(f"{name} ok" for name in names)]


def test_compute_sanitizer_finds_no_stray_access():
    kinds.require("cuda")
    output = under(
        "compute-sanitizer", "--error-exitcode=1", sys.executable, "-m", "support.gpu_schedules", "cuda"
    )
    assert "ERROR SUMMARY: 0 errors" in output


def test_compute_sanitizer_finds_no_race_in_shared_memory():
    kinds.require("cuda")
    program = [sys.executable, "-m", "support.gpu_schedules", "cuda", *SHARINGS, *TILINGS]
    output = under("compute-sanitizer", "--tool=racecheck", "--error-exitcode=1", *program)
    assert "RACECHECK SUMMARY: 0 hazards" in output
