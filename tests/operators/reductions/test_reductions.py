"""The reference against im2col's windows, the contract's corners, and each path through the kernels."""

import itertools
import re
import sys

import fuzz
import numpy as np
import pytest
from support import caching, cases, effort, kinds, reductions
from support.gpu_tools import StandIn, under
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.codegen.gpu.job import Abilities
from patchfold.core.window import WindowOptions
from patchfold.devices.cpu import launch
from patchfold.devices.gpu import nvrtc
from patchfold.operators.reductions.cpu import backend as cpu
from patchfold.operators.reductions.cpu import box_planning
from patchfold.operators.reductions.definition import SOURCE_SUMS
from patchfold.operators.reductions.gpu import backend as gpu
from patchfold.operators.reductions.gradient import gpu as gather
from patchfold.operators.reductions.options import ReduceOptions
from patchfold.runtime import calls

NAN, INF = np.nan, np.inf
BACKENDS = ["reference", "cpu", "cuda"]
FOOTPRINT = np.array([[1, 0, 1], [0, 1, 1]], bool)


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape)


@pytest.mark.parametrize("mode", [*cases.PAD_MODES, "ignore"])
@pytest.mark.parametrize("channels_last", [False, True])
def test_the_reference_reduces_the_windows_of_im2col(mode, channels_last):
    x, window = (
        normal(2, 5, 6, 7),
        {"stride": (2, 1), "dilation": (1, 2), "padding": "same", "backend": "reference"},
    )
    padding = (
        {"pad_mode": "constant", "pad_value": NAN}
        if mode == "ignore"
        else {"pad_mode": mode, "pad_value": 0.5}
    )
    taps = np.moveaxis(pf.im2col(x, (2, 3), layout="patches", **window, **padding), 3, 1)[..., FOOTPRINT]
    ordered, count = np.sort(taps), (taps == taps).sum(-1, keepdims=True)
    ranks = {"median": count // 2, 1: np.minimum(1, count - 1), -2: np.maximum(count - 2, 0)}
    expected = {
        name: getattr(np, "nan" + name)(taps, -1) for name in ("min", "max", "sum", "mean", "var", "std")
    }
    expected |= {name: np.take_along_axis(ordered, rank, -1)[..., 0] for name, rank in ranks.items()}
    order, options = (0, 2, 3, 1) if channels_last else (0, 1, 2, 3), window | {"pad_mode": mode}
    options |= padding if mode == "constant" else {}
    for reduce, values in expected.items():
        got = pf.reduce_windows(
            x.transpose(order), (2, 3), reduce, footprint=FOOTPRINT, channels_last=channels_last, **options
        )
        np.testing.assert_allclose(got, values.transpose(order), 1e-12, 1e-15)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("reduce", "skipping", "spreading"),
    [
        ("min", [NAN, 1, 1, -INF, -INF, 3], [NAN, NAN, 1, -INF, -INF, 3]),
        ("max", [NAN, 1, 2, 2, 3, 5], [NAN, NAN, 2, 2, 3, 5]),
        ("median", [NAN, 1, 2, 2, 3, 5], [NAN, NAN, 2, 2, 3, 5]),
        ("sum", [NAN, 1, 3, -INF, -INF, 8], [NAN, NAN, 3, -INF, -INF, 8]),
        ("var", [NAN, 0, 0.25, NAN, NAN, 1], [NAN, NAN, 0.25, NAN, NAN, 1]),
    ],
)
def test_nan_and_infinity_stay_in_their_windows(reduce, skipping, spreading, backend):
    x = np.array([NAN, -NAN, 1, 2, -INF, 3, 5], "f4")
    for skip_nan, expected in ((True, skipping), (False, spreading)):
        got = pf.reduce_windows(x, 2, reduce, padding=0, skip_nan=skip_nan, backend=kinds.require(backend))
        np.testing.assert_array_equal(got, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_far_from_zero(backend):
    x = (1e6 + normal(60, 70)).astype("f4")
    x[0, 0], windows = 1e30, pf.im2col(x.astype("f8"), 11, layout="patches")[1:].reshape(49, 60, -1)
    for reduce, tolerance in (("var", 1e-4), ("mean", 1e-6)):
        got = pf.reduce_windows(x, 11, reduce, padding=0, backend=kinds.require(backend))
        np.testing.assert_allclose(got[1:], getattr(windows, reduce)(-1), tolerance)


def whole_window(x, reduce, backend, **options):
    return pf.reduce_windows(
        x, x.shape, reduce, padding=0, channels=False, backend=kinds.require(backend), **options
    ).item()


@pytest.mark.parametrize("backend", ["reference", "cpu", "opencl"])
@pytest.mark.parametrize(
    ("shape", "options"),
    [
        ((50001,), {}),
        ((255, 255), {"skip_nan": True}),
        ((1500, 30), {"footprint": np.arange(30) >= np.arange(1500)[:, None] % 3}),
    ],
    ids=["long", "gaps", "runs"],
)
def test_a_large_window_far_from_zero(shape, options, backend):
    x, flat = (1e6 + normal(*shape)).astype("f4"), np.full(shape, 1000000.3, "f4")
    if options.get("skip_nan"):
        x[0] = flat[0] = NAN
    taps = x[options.get("footprint", x == x)].astype("f8")
    assert whole_window(x, "std", backend, **options) == pytest.approx(taps.std(), 1e-5)
    assert whole_window(flat, "std", backend, **options) == 0
    assert whole_window(flat, "mean", backend, **options) == pytest.approx(1000000.3, 1e-5)


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
@pytest.mark.parametrize("taps", [4001, 50001])
def test_a_long_sum_down_the_columns_does_not_drift(taps, backend):
    x = np.full((taps, 16), 0.1, "f4")
    got = pf.reduce_windows(x, (taps,), "sum", padding=0, channels_last=True, backend=kinds.require(backend))
    np.testing.assert_allclose(got, 0.1 * taps, 1e-5)


@pytest.mark.parametrize("backend", [*BACKENDS, "opencl"])
@pytest.mark.parametrize("dtype", ["f4", "f8"])
@pytest.mark.parametrize("reduce", ["mean", "var", "std"])
def test_the_ends_of_a_float_s_range(reduce, dtype, backend):
    x, expected = reductions.extremes(reduce, dtype)
    got = pf.reduce_windows(x, (6,), reduce, padding=0, backend=kinds.require(backend))
    np.testing.assert_allclose(got, expected, 8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("backend", BACKENDS)
def test_integers_beyond_a_double_s_precision_are_rounded_as_in_numpy(backend):
    for reduce, values in (("var", 2**63 - np.arange(1, 6, 2, "u8")), ("mean", [2**53 + 1, -(2**53), 0])):
        x = np.array(values, "i8")
        assert whole_window(x, reduce, backend) == getattr(x, reduce)()


@pytest.mark.parametrize(("dtype", "side"), [("u1", 181), ("u2", 256), ("i2", 256)])
def test_the_sums_of_squares_of_the_largest_boxes_are_exact(dtype, side):
    limits = np.iinfo(dtype)
    for lows in (0, 1, side * side // 2):
        x = np.where(np.arange(side * side) < lows, limits.min, limits.max).astype(dtype).reshape(side, side)
        assert whole_window(x, "var", "cpu") == pytest.approx(x.var(), 1e-14)


@pytest.mark.parametrize("backend", BACKENDS)
def test_integers(backend):
    def reduced(values, dtype, reduce):
        result = pf.reduce_windows(
            np.array(values, dtype), 2, reduce, padding=0, backend=kinds.require(backend)
        )
        return result.dtype.name, result.tolist()

    assert reduced([255, 255, 0], "u1", "sum") == ("uint64", [510, 255])
    assert reduced([True, True, False], bool, "sum") == ("int64", [2, 1])
    assert reduced([-128, -127], "i1", "mean") == ("float64", [-127.5])
    assert reduced([2**64 - 1, 2**64 - 2, 0], "u8", "median") == ("uint64", [2**64 - 1, 2**64 - 2])


@pytest.mark.parametrize("kernel", [(3, 3), (2, 5), (4, 3)])
def test_a_network_selects_from_all_zeros_and_ones(kernel):
    """Which shows that it selects from any numbers. Each image puts the window at one place in a strip."""
    patterns = np.array(list(itertools.product((0, 1), repeat=np.prod(kernel))), "u1").reshape(-1, *kernel)
    row = patterns.transpose(1, 0, 2).reshape(kernel[0], -1)
    x = np.stack([np.pad(row, ((above, 3 - above), (0, 0)), constant_values=above % 2) for above in range(4)])
    for reduce in ("median", 1):
        call = {"padding": 0, "channels": False}
        assert_same_bits(
            *(pf.reduce_windows(x, kernel, reduce, **call, backend=each) for each in ("cpu", "reference"))
        )


@pytest.mark.parametrize(
    ("shape", "kernel"), [((301, 1103), (151, 151)), ((40, 50, 60), (31, 31, 31)), ((9001,), (4001,))]
)
@pytest.mark.parametrize("backend", ["cpu", "cuda"])
def test_large_boxes(shape, kernel, backend):
    ndimage, x = pytest.importorskip("scipy.ndimage"), normal(*shape).astype("f4")
    assert_same_bits(
        pf.reduce_windows(x, kernel, "max", backend=kinds.require(backend)), ndimage.maximum_filter(x, kernel)
    )
    np.testing.assert_allclose(
        pf.reduce_windows(x, kernel, "mean", backend=backend), ndimage.uniform_filter(x, kernel), atol=1e-6
    )


@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
def test_tiles_inside_an_image_and_on_several_threads(backend, replan, monkeypatch):
    monkeypatch.setattr(launch, "BYTES_PER_THREAD", 1)
    pf.set_num_threads(3)
    reductions.check(reductions.CALLS["network"], (203, 1101), kinds.require(backend))


@pytest.mark.parametrize(
    ("spatial", "kernel", "reduce", "dtype", "options", "budget"),
    [
        ((30, 400), (7, 151), "sum", "f4", {"pad_mode": "reflect"}, 2**14),
        ((700,), (333,), "min", "f2", {"pad_mode": "ignore"}, None),
        ((5, 3, 70), (7, 8, 90), "max", "u1", {"channels_last": True}, None),
        ((9, 20, 40), (2, 6, 9), "mean", "f8", {"pad_mode": "wrap"}, 2**15),
        ((40, 17, 30), (6, 6, 3), "sum", "i2", {"pad_mode": "constant", "pad_value": 3}, None),
        ((50, 45), (6, 7), "max", "f4", {"dilation": (3, 2), "stride": (2, 3), "pad_mode": "edge"}, 2**13),
        ((40, 41), (6, 6), "mean", "f4", {"stride": 7, "skip_nan": True}, None),
        ((9, 10, 13), (7, 6, 3), "mean", "i1", {"pad_mode": "constant", "pad_value": -5}, 2**9),
    ],
    ids=["levels", "long", "far", "wrap", "slabs", "phases", "apart", "narrow-sums"],
)
def test_a_path_through_the_cpu_s_boxes(spatial, kernel, reduce, dtype, options, budget):
    family = reductions.Family("box", kernel, reduce, options, np.dtype(dtype), 3, budget)
    with reductions.conditions(family, "cpu"):
        reductions.check(family, spatial, "cpu")


@pytest.mark.parametrize("reduce", ["min", "max"])
def test_every_nan_of_a_box_has_the_same_bits_as_from_other_kernels(reduce):
    x = np.array([0x7F80_0001, 0xFF80_0000, 0x7F80_0000, 0xFF80_0001, 0x8000_0000, 0, 1 << 31], "u4").view(
        "f4"
    )
    assert_same_bits(
        pf.reduce_windows(x, 2, reduce, padding=0),
        pf.reduce_windows(x, 3, reduce, padding=[(0, 1)], footprint=[1, 1, 0]),
    )


def test_the_sums_of_a_box_do_not_depend_on_the_threads(replan, monkeypatch):
    monkeypatch.setattr(launch, "BYTES_PER_THREAD", 1)
    x, sums = normal(301, 1103).astype("f4"), []
    for threads in (1, 3):
        pf.set_num_threads(threads)
        sums.append(pf.reduce_windows(x, 11, "mean"))
    assert_same_bits(*sums)


def test_trailing_axes_with_no_window_get_the_kernel_of_channels(monkeypatch):
    x, schedules = normal(9, 40, 3).astype("f4"), []
    monkeypatch.setattr(
        cpu, "CpuLaunch", lambda job, *rest: schedules.append(job) or launch.CpuLaunch(job, *rest)
    )
    with caching.uncached():
        plain = pf.reduce_windows(x, (3, 3, 1), "max", channels=False)
        assert_same_bits(plain, pf.reduce_windows(x, (3, 3), "max", channels_last=True))
    assert schedules == schedules[:1] * 2


@pytest.mark.parametrize(
    ("spatial", "kernel", "reduce", "options", "locates"),
    [
        ((30, 4), (2, 3), "median", {"footprint": FOOTPRINT}, False),
        ((30, 25, 3), (2, 3, 1), "max", {"footprint": FOOTPRINT[..., None]}, True),
        ((30, 5), (1, 3), "mean", {}, False),
    ],
)
def test_a_short_last_axis(spatial, kernel, reduce, options, locates):
    reductions.check(reductions.Family("short", kernel, reduce, options, locates=locates), spatial, "cpu")


def test_skip_nan_keeps_the_nan_of_opposite_infinities_in_a_large_box(replan, monkeypatch):
    monkeypatch.setattr(box_planning, "_BUDGETS", ((0, 0.5),))
    x = np.array([[INF, 1], [-INF, 1]], "f4")
    assert np.isnan(pf.reduce_windows(x, 2, "sum", padding=0, skip_nan=True)).all()


def test_swapped_bytes_and_an_empty_batch():
    x = normal(7, 40).astype("f4")
    assert_same_bits(pf.reduce_windows(x.astype(">f4"), 3, "median"), pf.reduce_windows(x, 3, "median"))
    assert pf.reduce_windows(np.ones((0, 2, 4, 5)), 3, "max", stride=2).shape == (0, 2, 2, 3)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((3, 9), {}, "rank outside a window of 9 taps; it must be from -9 to 8"),
        (((2, 3), -5), {"footprint": FOOTPRINT}, "window of 4 taps"),
        ((3, "mode"), {}, "reduce='mode' is not known"),
        ((3, "rank"), {}, "is not known"),
        ((3, 0.5), {}, "is not known"),
        ((3, True), {}, "is not known"),
        ((2, "max"), {"footprint": np.zeros((2, 2), bool)}, "no true tap"),
        ((3, "max"), {"footprint": FOOTPRINT}, r"shape \(2, 3\), but must have the kernel's, \(3, 3\)"),
        ((2, "max"), {"footprint": np.full((2, 2), 0.5)}, "other than true and false"),
        ((80, "max"), {"footprint": np.indices((80, 80)).sum(0) % 2}, "3200 runs"),
        ((257, "median"), {}, "takes at most 65536"),
        ((5000, "max"), {}, "takes at most 16777216"),
        ((3, "max"), {"pad_mode": "constant", "pad_value": -1}, "pad_value"),
        ((3, "max"), {"pad_value": 99}, "no effect with pad_mode='symmetric'; pass pad_mode='constant'"),
        ((3, "max"), {"pad_mode": "nearest"}, "here it is 'edge'"),
        ((3, "sum"), {}, "the result has type uint64"),
        ((1, "max"), {"pad_mode": "ignore", "padding": 1}, "no tap on the image"),
        (
            (3, "max"),
            {"pad_mode": "ignore", "footprint": np.arange(9).reshape(3, 3) % 8 == 0},
            "no tap on the image",
        ),
    ],
)
def test_bad_arguments(arguments, options, message):
    out = np.full((4, 5), 7, "u1")
    with pytest.raises(pf.PatchfoldError, match=message):
        pf.reduce_windows(np.ones((4, 5), "u1"), *arguments, **options, out=out)
    assert (out == 7).all()


def test_the_limit_on_taps_names_skip_nan():
    with pytest.raises(pf.GeometryError, match="with skip_nan=True takes at most 65536"):
        pf.reduce_windows(np.ones((4, 5)), 257, "mean", skip_nan=True)


def test_complex_numbers_are_refused():
    with pytest.raises(pf.DTypeError, match="complex128, which has no order"):
        pf.reduce_windows(np.ones(4, complex), 3, "median")


@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
@pytest.mark.parametrize("name", reductions.CALLS)
def test_a_path_through_the_kernels(name, backend):
    reductions.check_named(name, kinds.require(backend))


@pytest.mark.parametrize("backend", ["cuda", "opencl"])
@pytest.mark.parametrize(
    ("shape", "kernel", "reduce"),
    [((150, 420), (3, 3), "median"), ((700, 2500), (151, 131), "sum"), ((40_000,), (9001,), "max")],
)
def test_a_gpu_s_tiles_inside_an_image(shape, kernel, reduce, backend):
    x = np.random.default_rng(0).integers(-(2**15), 2**15, shape, np.int16)
    got = pf.reduce_windows(x, kernel, reduce, backend=kinds.require(backend))
    assert_same_bits(got, pf.reduce_windows(x, kernel, reduce, backend="cpu"))


def test_a_box_on_a_device_that_cannot_run_a_whole_block(sources, monkeypatch):
    monkeypatch.setattr(StandIn, "abilities", Abilities(shared_bytes=0))
    pf.reduce_windows(np.ones((90, 300), "f4"), 7, "max", backend="cuda")
    assert ["__shared__" in source for source in sources] == [False, False]


def test_every_kind_of_array(target):
    if target.backend == "gles":
        with pytest.raises(pf.BackendError, match="'gles' has no kernels for window reductions"):
            reductions.check_named("network", "gles")
        return
    for name in ("network", "by-axis"):
        reductions.check_named(name, target.backend, target.name)


@pytest.mark.parametrize("backend", ["cuda", "opencl"])
def test_indices_of_64_bits(backend, monkeypatch):
    monkeypatch.setattr(gpu, "NARROW", 0)
    monkeypatch.setattr(gather, "NARROW", 0)
    reductions.check_named("sources", kinds.require(backend))


@pytest.mark.parametrize("reduce", ["median", "std", "max"])
def test_nvrtc_compiles(reduce, sources):
    footprint = np.indices((7, 7)).sum(0) % 2 if reduce == "std" else None
    pf.reduce_windows(np.ones((90, 300), "f2"), 7, reduce, footprint=footprint, skip_nan=True, backend="cuda")
    assert [bool(nvrtc.build(source, 75)[0]) for source in sources] == [True]


def test_nvrtc_compiles_a_selection_s_gradient(sources):
    x = np.ones((9, 30), "f4")
    options = ReduceOptions(
        WindowOptions((3, 3), 1, "same", 2, "columns", False, True, "reflect", False, False), "cuda"
    )
    calls.call(SOURCE_SUMS, options, (x, np.zeros(x.shape, "i4"), x, None))
    assert [bool(nvrtc.build(source, 75)[0]) for source in sources] == [True]


def test_oclgrind_finds_no_race_and_no_stray_access():
    names = list(reductions.CALLS) if effort.LONG else ["strips", "phases", "totals", "sources-mirrored"]
    program = [sys.executable, "-m", "support.reductions", kinds.require("opencl"), *names]
    output = under("oclgrind", "--data-races", "--uniform-writes", *program)
    assert output.splitlines() == ["Oclgrind Simulator (Oclgrind)", *(f"{name} ok" for name in names)]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool):
    program = [sys.executable, "-m", "support.reductions", kinds.require("cuda")]
    output = under("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *program)
    assert output.count(" ok\n") == len(reductions.CALLS)


@pytest.mark.parametrize(("name", "count"), [("cpu", 20), ("cuda", 30)])
def test_a_slice_of_the_fuzzer(name, count, capsys):
    flags = f"--operators reductions --backend {kinds.require(name)} --cases {count} --members 2 --jobs 1"
    assert fuzz.main(flags.split()) == 0
    assert re.search(rf"ran {count} of {count} .*: {count} agreed", capsys.readouterr().out)
