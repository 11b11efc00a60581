"""`at` and `window_weights` against plain loops, then each path through the kernels against the reference."""

import itertools
import re
import sys
from unittest import mock

import fuzz
import numpy as np
import pytest
from support import cases, chosen, effort, kinds
from support.gpu_tools import under
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.api import routing
from patchfold.codegen.cpu import target as cpu_target
from patchfold.devices.cpu import launch
from patchfold.devices.gpu import nvrtc
from patchfold.operators.columns.chosen import backends, cpu_unfold

REFERENCE = {"backend": "reference"}
AT = np.array([[1, 2], [-2, 4], [4, 5], [1, 2], [-9, 11], [0, 0]])


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype("f4")


def cut(x, at, mode="constant", dilation=1):
    """Windows of 3×2 from the last two axes."""
    padded = np.pad(x, [(0, 0)] * (x.ndim - 2) + [(20, 20)] * 2, mode)
    taps = [
        np.ix_(20 + top + dilation * np.arange(3), 20 + left + dilation * np.arange(2)) for top, left in at
    ]
    return np.stack([padded[..., rows, columns] for rows, columns in taps], -4)


@pytest.mark.parametrize("mode", cases.PAD_MODES)
def test_im2col_cuts_what_numpy_pads(mode):
    x, options = normal(2, 3, 5, 6), {"layout": "patches", "pad_mode": mode, "dilation": 2, **REFERENCE}
    assert_same_bits(pf.im2col(x, (3, 2), at=AT, **options), cut(x, AT, mode, 2))
    each = pf.im2col(x, (3, 2), at=[AT, AT[::-1]], **options)
    assert_same_bits(each, np.stack([cut(x[0], AT, mode, 2), cut(x[1], AT[::-1], mode, 2)]))
    images = [1, 0, 0, 1, 1, 0]
    listed = pf.im2col(x, (3, 2), at=np.column_stack([images, AT]), **options)
    assert_same_bits(listed, cut(x, AT, mode, 2)[images, range(6)])


def test_an_image_that_is_not_in_the_batch_is_all_padding():
    cols = pf.im2col(np.ones((2, 1, 4)), (2,), at=[[-1, 0], [2, 0], [1, 0]], pad_value=7, layout="rows")
    assert cols.tolist() == [[7, 7], [7, 7], [1, 1]]
    image = pf.col2im(cols, (2, 1, 4), (2,), at=[[-1, 0], [2, 0], [1, 0]], layout="rows")
    assert image[:, 0].tolist() == [[0, 0, 0, 0], [1, 1, 0, 0]]


@pytest.mark.parametrize("channels_last", [False, True])
@pytest.mark.parametrize("layout", ["columns", "rows"])
def test_the_list_of_a_grid_gives_its_columns(layout, channels_last):
    x, at = normal(2, 5, 6, 7), list(itertools.product(*[range(-1, size - 1, 2) for size in (6, 7)]))
    x = np.moveaxis(x, 1, -1) if channels_last else x
    options = {
        "layout": layout,
        "channels_last": channels_last,
        "flip": True,
        "append_ones": True,
        **REFERENCE,
    }
    cols = pf.im2col(x, 3, stride=2, padding=1, **options)
    assert_same_bits(pf.im2col(x, 3, at=at, **options), cols)
    grid = pf.col2im(cols, x.shape, 3, stride=2, padding=1, **options)
    np.testing.assert_allclose(pf.col2im(cols, x.shape, 3, at=at, **options), grid, 1e-6)


@pytest.mark.parametrize("reduce", ["sum", "mean", "wola"])
@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_col2im_adds_in_the_order_of_the_list(backend, reduce):
    at = np.random.default_rng(0).integers(-2, 5, (60, 2))
    patches, of_taps, of_windows = normal(60, 1, 3, 2), abs(normal(3, 2)), abs(normal(60))
    sums, divisors = np.zeros((2, 12, 12), "f4")
    for (top, left), patch, own in zip(at + 2, patches, of_windows, strict=True):
        weights = own * of_taps
        sums[top : top + 3, left : left + 2] += weights * patch[0]
        divisors[top : top + 3, left : left + 2] += weights * weights if reduce == "wola" else weights
    expected = sums[None, 2:7, 2:7] / (1 if reduce == "sum" else divisors[2:7, 2:7])
    tables = {"at": at, "weights": of_taps, "window_weights": of_windows}
    image = pf.col2im(patches, (1, 5, 5), (3, 2), **tables, reduce=reduce, layout="patches", backend=backend)
    assert_same_bits(image, expected)


def test_window_weights_on_a_grid_scale_its_windows():
    cols, weights = normal(2, 12, 20), normal(2, 20)
    image = pf.col2im(cols, (2, 3, 5, 6), 2, window_weights=weights)
    np.testing.assert_allclose(image, pf.col2im(cols * weights[:, None], (2, 3, 5, 6), 2), atol=1e-6)


def test_elements_under_no_window_need_a_fill():
    def fold(at, **options):
        return pf.col2im(np.array([[2.0, 4], [6, 8]]), 4, 2, at=at, layout="rows", reduce="mean", **options)

    assert fold([[0], [2]]).tolist() == [2, 4, 6, 8]
    with pytest.raises(pf.GeometryError, match=r"such as \(3,\), lie under no window.*fill=0"):
        fold([[0], [1]])  # The same call with other values, which its cache must not hide.
    with pytest.raises(pf.GeometryError, match="only under weights of 0"):
        fold([[0], [2]], window_weights=[1, 0])
    assert fold([[0], [1]], fill=-1).tolist() == [2, 5, 8, -1]


def test_tiny_weights_are_not_taken_for_a_mean_of_0():
    def mean(**weights):
        return pf.col2im(np.full((1, 2), 100, "f4"), 2, 2, layout="rows", reduce="mean", **weights).tolist()

    assert mean(at=[[0]], window_weights=[1e-50]) == mean(at=[[0]], window_weights=[1e40]) == [100, 100]
    vanishing = {"weights": np.full(2, 1e-10, "f4"), "window_weights": np.full(1, 1e-37, "f4")}
    for weights in (vanishing, {"weights": [1e-50, 1]}, {"weights": [1e-50, 1], "at": [[0]]}):
        with pytest.raises(pf.GeometryError, match=r"weights of 0|too small for float32"):
            mean(**weights)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"reduce": "mean", "weights": [1e-50, 1]}, [0.25, 3]),
        ({"reduce": "mean", "weights": [-1e-300, 1]}, [0.25, 3]),
        ({"reduce": "mean", "weights": np.float32([3e-45, 1])}, [0.25, 3]),
        ({"reduce": "mean", "weights": [1e-50, 1], "window_weights": np.float32([1e30])}, [0.25, 3]),
        ({"reduce": "mean", "weights": [1e-30, 1], "window_weights": np.float32([1e-30])}, [0.25, 3]),
        ({"reduce": "wola", "weights": np.float32([1e-25, 1])}, [0.25e25, 3]),
        ({"reduce": "wola", "weights": "hann", "window_weights": np.float32([1e-25])}, [0.5e25, 6e25]),
        ({"reduce": "sum", "window_weights": [1e-50]}, [0.25e-50, 3e-50]),
    ],
)
def test_weights_that_underflow_never_give_the_fill(options, expected):
    def fold(**more):
        return pf.col2im(np.float32([[0.25, 3]]), 3, 2, at=[[0]], layout="rows", fill=-1, **options, **more)

    out = np.full(3, 7, "f4")
    with pytest.raises(pf.GeometryError, match=r"such as \(0,\).*too small for float32.*float64"):
        fold(out=out)
    assert out.tolist() == [7, 7, 7]
    np.testing.assert_allclose(fold(dtype="f8"), [*expected, -1], rtol=1e-6)


@pytest.mark.parametrize("fill", [None, -1])
@pytest.mark.parametrize("weight", [1e-50, 3e-45, 1e50])
def test_weights_beyond_float32_on_a_grid(weight, fill):
    cols, options = np.float32([[0.25, 3]]), {"layout": "rows", "reduce": "mean", "weights": [weight, 1]}
    with pytest.raises(pf.GeometryError, match=r"too (small|large) for float32"):
        pf.col2im(cols, 2, 2, fill=fill, **options)
    assert pf.col2im(cols, 2, 2, fill=fill, dtype="f8", **options).tolist() == [0.25, 3]


def test_tiny_weights_beside_others_are_harmless_and_each_call_is_checked():
    cols, weights, at = np.float32([[1, 2, 3], [4, 5, 6]]), np.array([0, 1, 1e-50]), np.array([[0], [1]])

    def mean():
        return pf.col2im(cols, 3, 3, at=at, layout="rows", reduce="mean", weights=weights, fill=-1)

    assert mean().tolist() == mean().tolist() == [-1, 2, 5]
    at[1] = 0
    with pytest.raises(pf.GeometryError, match="too small for float32"):
        mean()


@pytest.mark.parametrize("level", cpu_target.runnable_levels())
@pytest.mark.parametrize(("dtype", "width"), [("u1", 144), ("f4", 32), ("f4", 300), ("c16", 9)])
def test_large_windows_are_streamed_to_any_alignment(level, dtype, width, replan, monkeypatch):
    monkeypatch.setenv("PATCHFOLD_CPU", level)
    monkeypatch.setattr(cpu_unfold, "_STREAMED_FROM", 0)
    x, kernel = cases.random_bits((2, 5, 20, 310), np.dtype(dtype)), (3, 13, width)
    at = np.array([[2, 7, 310 - width], [0, 0, 0], [-1, 9, 5], [1, 3, 1]])
    expected = pf.im2col(x, kernel, at=at, layout="patches", **REFERENCE)
    for misalignment in (0, 16):
        memory = np.zeros(expected.nbytes + 128, "u1")
        start = 32 + -memory.ctypes.data % 32 + misalignment
        out = memory[start : start + expected.nbytes].view(dtype).reshape(expected.shape)
        assert_same_bits(pf.im2col(x, kernel, at=at, layout="patches", out=out), expected)
        assert not memory[:start].any()
        assert not memory[start + expected.nbytes :].any()


@pytest.mark.parametrize("pad_value", [0, 0.5])
def test_the_array_is_routed_once(pad_value):
    with mock.patch.object(routing, "route", wraps=routing.route) as route:
        cols = pf.im2col([[1.0, 2, 3]], (2,), at=[[2]], pad_value=pad_value)
    assert cols.tolist() == [[3], [pad_value]]
    assert route.call_count == 1


def test_no_windows():
    at = np.zeros((0, 2), int)
    cols = pf.im2col(np.ones((2, 3, 4, 4)), 2, at=at)
    assert cols.shape == (2, 12, 0)
    assert pf.col2im(cols, (2, 3, 4, 4), 2, at=at, fill=5).tolist() == np.full((2, 3, 4, 4), 5).tolist()


def test_positions_as_users_have_them():
    x, mask = normal(1, 5, 6), normal(5, 6) > 0
    clean = np.ascontiguousarray(np.argwhere(mask))
    forms = np.argwhere(mask), clean.astype(">i2"), clean.tolist(), list(zip(*mask.nonzero(), strict=True))
    for at in forms:
        assert_same_bits(pf.im2col(x, (3, 2), at=at, layout="patches"), cut(x, clean))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"at": AT + 0.0}, pf.DTypeError, "at has type float64.*round it"),
        ({"at": AT > 0}, pf.DTypeError, "at has type bool"),
        ({"at": AT[0]}, pf.GeometryError, r"\(L, 2\) for L windows of every image, \(2, L, 2\).*\(L, 3\)"),
        ({"at": []}, pf.GeometryError, r"at has shape \(0,\)"),
        ({"at": np.eye(2).nonzero()}, pf.GeometryError, "tuple of arrays.*argwhere"),
        ({"at": AT.T}, pf.GeometryError, r"at has shape \(2, 6\)"),
        ({"at": [AT] * 3}, pf.GeometryError, r"at has shape \(3, 6, 2\)"),
        ({"at": AT, "stride": 2}, pf.GeometryError, "stride=2 and padding=0 cannot apply"),
        ({"at": AT, "padding": "same"}, pf.GeometryError, "cannot apply"),
        ({"at": np.broadcast_to(0, (2**31, 2))}, pf.GeometryError, r"fewer than 2\*\*31"),
        ({"at": np.ma.masked_equal(AT, 1)}, pf.PatchfoldError, "mask"),
    ],
)
def test_bad_positions(options, error, message):
    with pytest.raises(error, match=message):
        pf.im2col(np.ones((2, 1, 5, 6)), 2, **options)
    with pytest.raises(error, match=message):
        pf.col2im(np.ones((2, 4, 6)), (2, 1, 5, 6), 2, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": AT[1:]}, r"5 windows of an image of shape \(2, 1, 5, 6\) need \(2, 4, 5\)"),
        ({"window_weights": np.ones(5)}, r"one value per window: \(6,\) or \(2, 6\)"),
        ({"window_weights": np.ones(6, complex)}, "must be real"),
        ({"window_weights": np.ones(6), "reduce": "max"}, "weights"),
        ({"algorithm": "atomic"}, "algorithm"),
    ],
)
def test_a_bad_fold_leaves_out_as_it_was(options, message):
    out = np.full((2, 1, 5, 6), 3.0)
    with pytest.raises(pf.PatchfoldError, match=message):
        pf.col2im(np.ones((2, 4, 6)), out.shape, 2, **{"at": AT} | options, out=out)
    assert (out == 3).all()


@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
@pytest.mark.parametrize("name", chosen.CALLS)
def test_a_path_through_the_kernels(name, backend):
    chosen.check_named(name, kinds.require(backend))


def test_every_kind_of_array(target):
    if target.backend == "gles":
        with pytest.raises(pf.BackendError, match="'gles' takes no at"):
            chosen.check_named("unfold-listed", "gles")
        return
    for name in ("unfold-listed", "fold-weighted"):
        chosen.check_named(name, target.backend, target.name)


@pytest.mark.parametrize("backend", ["cpu", "cuda", "opencl"])
def test_many_windows_on_one_spot(backend, replan, monkeypatch):
    monkeypatch.setattr(launch, "BYTES_PER_THREAD", 1)
    pf.set_num_threads(3)
    at, patches = np.random.default_rng(0).integers(14, 18, (70_000, 1)), normal(70_000, 3)
    expected = np.zeros(600, "f4")
    np.add.at(expected, at + np.arange(3), patches)
    assert_same_bits(
        pf.col2im(patches, 600, 3, at=at, layout="rows", backend=kinds.require(backend)), expected
    )


@pytest.mark.parametrize("backend", ["cuda", "opencl"])
def test_indices_of_64_bits(backend, monkeypatch):
    monkeypatch.setattr(backends, "NARROW", 0)
    for name in ("unfold-listed", "fold-listed"):
        chosen.check_named(name, kinds.require(backend))


@pytest.mark.parametrize("name", ["unfold-last", "fold-weighted"])
def test_nvrtc_compiles_with_no_atomics(name, sources):
    with pytest.raises(AssertionError):  # Nothing runs.
        chosen.check_named(name, "cuda")
    assert sources
    for source in sources:
        assert nvrtc.build(source, 75)[0]
        assert not re.search(r"atomic\w+\(", source)


def test_oclgrind_finds_no_race_and_no_stray_access():
    names = list(chosen.CALLS) if effort.LONG else ["unfold-listed", "fold-last"]
    program = [sys.executable, "-m", "support.chosen", kinds.require("opencl"), *names]
    output = under("oclgrind", "--data-races", "--uniform-writes", *program)
    assert output.splitlines() == ["Oclgrind Simulator (Oclgrind)", *(f"{name} ok" for name in names)]


@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
def test_compute_sanitizer_finds_nothing(tool):
    program = [sys.executable, "-m", "support.chosen", kinds.require("cuda")]
    output = under("compute-sanitizer", f"--tool={tool}", "--error-exitcode=1", *program)
    assert output.count(" ok\n") == len(chosen.CALLS)


@pytest.mark.parametrize(("name", "count"), [("cpu", 16), ("cuda", 40)])
def test_a_slice_of_the_fuzzer(name, count, capsys):
    flags = f"--operators chosen --backend {kinds.require(name)} --cases {count} --members 2 --jobs 1"
    assert fuzz.main(flags.split()) == 0
    assert re.search(rf"ran {count} of {count} .*: {count} agreed", capsys.readouterr().out)
