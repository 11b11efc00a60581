import itertools
import json
import math
import re
from pathlib import Path

import numpy as np
import pytest
import pyvips
import tifffile
from PIL import Image
from support import kinds

import patchfold as pf
from patchfold.cli import demo, main, photos
from patchfold.cli.arguments import SUITES
from patchfold.cli.bench import sweep, workloads
from patchfold.cli.bench.host import HostRig
from patchfold.cli.bench.measure import Result, measure
from patchfold.cli.bench.rig import Probe


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch, replan):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("THP_MEM_ALLOC_ENABLE", "0")


def psnrs(text):
    return [float(number) for number in re.findall(r"([\d.]+) dB", text)]


def test_info_explains_every_backend(capsys):
    assert main(["info"]) == 0
    text = capsys.readouterr().out
    for name, status in pf.backend_status().items():
        assert re.search(
            rf"{name} +{'' if status.available else 'un'}available +{re.escape(status.detail)}", text
        )


def test_the_demo_denoises_its_photograph(capsys):
    assert main(["demo"]) == 0
    noisy, denoised = psnrs(capsys.readouterr().out)
    assert denoised > noisy + 8
    with Image.open("patchfold-demo.png") as picture:
        assert picture.size == (1024, 600)


def crop():
    with Image.open(photos.sample()) as picture:
        return picture.crop((200, 150, 296, 230))


def sixteen_bit():
    return Image.fromarray(np.asarray(crop().convert("L"), np.uint16) * 257)


PICTURES = {
    "grey.png": (lambda: crop().convert("L"), "L"),
    "grey-alpha.png": (lambda: crop().convert("LA"), "LA"),
    "rgb.jpg": (crop, "RGB"),
    "cmyk.jpg": (lambda: crop().convert("CMYK"), "RGB"),
    "rgba.png": (lambda: crop().convert("RGBA"), "RGBA"),
    "palette.png": (lambda: crop().quantize(), "RGB"),
    "rgb.tif": (crop, "RGB"),
    "deep.png": (sixteen_bit, "I;16"),
    "deep.tif": (sixteen_bit, "I;16"),
    "float.tif": (lambda: crop().convert("F"), "I;16"),
}


@pytest.mark.parametrize("name", PICTURES)
def test_the_demo_reads_a_users_picture(name, capsys):
    make, mode = PICTURES[name]
    make().save(name)
    assert main(["demo", name, "-o", "result.png"]) == 0
    noisy, denoised = psnrs(capsys.readouterr().out)
    assert denoised > noisy + 5
    with Image.open("result.png") as picture:
        assert (picture.size, picture.mode) == ((192, 80), mode)
    shown = photos.read(Path("result.png")).colours[:, 96:].mean(axis=-1)
    assert np.corrcoef(shown.ravel(), np.asarray(crop().convert("L")).ravel())[0, 1] > 0.95


def twelve_bits():
    """Colours from 0 to 4095, with detail in the lowest bits."""
    return np.linspace(0, 4095, 20 * 30 * 3).astype(np.uint16).reshape(20, 30, 3)


def write_png(name, pixels):
    Path(name).write_bytes(pyvips.Image.new_from_array(pixels).copy(interpretation="rgb16").pngsave_buffer())


DEEP = {
    "twelve[1].png": write_png,
    "alpha.png": lambda name, rgb: write_png(name, np.dstack([rgb, np.full_like(rgb[..., 0], 65535)])),
    "twelve.tif": tifffile.imwrite,
    "planar.tif": lambda name, rgb: tifffile.imwrite(
        name, rgb.transpose(2, 0, 1), photometric="rgb", planarconfig="separate"
    ),
    "float.tif": lambda name, rgb: tifffile.imwrite(name, rgb / np.float32(4095), photometric="rgb"),
}


@pytest.mark.parametrize("name", DEEP)
def test_deep_colour_keeps_its_depth(name):
    DEEP[name](name, twelve_bits())
    photo = photos.read(Path(name))
    np.testing.assert_allclose(photo.colours * 4095, twelve_bits(), atol=0.01)
    photos.write_side_by_side(Path("copy.png"), [photo.colours], photo)
    copy = photos.read(Path("copy.png"))
    np.testing.assert_allclose(copy.colours * 4095, twelve_bits(), atol=0.1)
    assert np.all(copy.alpha == 1) if name == "alpha.png" else copy.alpha is None


@pytest.mark.parametrize(("dtype", "most"), [(np.uint8, 255), (np.uint16, 4095)])
def test_a_tiff_in_which_zero_is_white(dtype, most):
    tifffile.imwrite("ink.tif", np.array([[0, most]], dtype), photometric="miniswhite")
    assert photos.read(Path("ink.tif")).colours.ravel().tolist() == [1, 0]


def test_a_photograph_is_turned_upright():
    tags = Image.Exif()
    tags[0x0112] = 6  # Orientation: a quarter turn
    crop().save("turned.jpg", exif=tags)
    assert photos.read(Path("turned.jpg")).colours.shape == (96, 80, 3)


def test_the_demo_takes_a_picture_smaller_than_a_patch():
    Image.new("RGB", (1, 2), "teal").save("dot.png")
    assert main(["demo", "dot.png"]) == 0


def test_bands_leave_no_seams(monkeypatch):
    noisy = np.asarray(crop(), np.float32) / 255
    whole, _ = demo.denoise(noisy, 0.1, "cpu")
    monkeypatch.setattr(demo, "_BAND_PIXELS", 96 * 20)
    np.testing.assert_allclose(demo.denoise(noisy, 0.1, "cpu")[0], whole, atol=1e-3)


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("demo missing.png", "missing.png cannot be read: No such file"),
        ("demo notes.txt", "not in a known format"),
        ("demo stack.tif", "a stack of 20 images"),
        ("demo bands.tif", "has 6 channels"),
        ("demo nan.tif", "NaN"),
        ("demo cut.tif", "cut.tif cannot be read"),
        ("demo cut.png", "cut.png cannot be read"),
        ("demo whole.png -o whole.png", "the photograph itself"),
        ("demo -o nowhere/out.png", "no folder nowhere"),
        ("demo -o out.jpg", "must end in .png"),
        ("bench --only resnet", "'resnet-3x3'"),
        ("bench --sweep 1 --shape 1,1,8,8 --kernel 3", "draws its own shapes"),
        ("bench --suite standard --shape 1,1,8,8 --kernel 3", "--suite and --shape both choose"),
        ("bench --suite tuned --sweep 0", "--suite and --sweep both choose"),
        ("bench --suite standard --classic", "--suite does not go with --classic"),
        ("bench --suite awkward --only resnet-3x3", "'swin-patch'"),
        ("bench --kernel 3", "pass --shape too"),
        ("bench --shape 8,8 --kernel 3", "--shape takes a batch"),
        ("bench --shape 1,1,8,8 --kernel 9", "no window fits"),
        ("bench --shape 1,1,8,8 --kernel 3 --dtype real", "not an element type"),
        ("bench --shape 100000,1000,1000,1000 --kernel 3", "allocate"),
        ("bench --chart chart.txt", "must end in"),
    ],
)
def test_bad_commands_say_why_and_write_nothing(command, message, capsys, tmp_path):
    crop().save("whole.png")
    (tmp_path / "cut.png").write_bytes((tmp_path / "whole.png").read_bytes()[:2000])
    tifffile.imwrite("stack.tif", twelve_bits(), photometric="minisblack")
    tifffile.imwrite("bands.tif", np.tile(twelve_bits(), 2), photometric="minisblack", planarconfig="contig")
    tifffile.imwrite("nan.tif", np.full((2, 2), np.nan, np.float32))
    tifffile.imwrite("cut.tif", twelve_bits())
    (tmp_path / "cut.tif").write_bytes((tmp_path / "cut.tif").read_bytes()[:2000])
    (tmp_path / "notes.txt").write_text("no picture")
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    assert main(command.split()) == 1
    assert message in capsys.readouterr().err
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    "shape",
    [
        "--shape 2,3,20,21 --kernel 3,2 --stride 2 --padding 1",
        "--shape 2,20,21,3 --kernel 3 --dilation 2 --channels-last --layout rows --dtype bfloat16",
        "--shape 2,30,2 --kernel 4 --channels-last",
        "--shape 1,2,6,7,8 --kernel 2 --layout rows",
    ],
)
def test_bench_checks_and_times_a_users_shape_beside_its_peers(shape, capsys, tmp_path):
    peers = ["eager", "tensor-unfold", "numpy", "jax"]
    assert (
        main(f"bench {shape} --peers {','.join(peers)} --rounds 1 --json run.json --chart run.png".split())
        == 0
    )
    assert "geometric mean" in capsys.readouterr().out
    report = json.loads((tmp_path / "run.json").read_text())
    assert [(case["direction"], list(case["peers"])) for case in report["cases"]] == [
        ("im2col", peers),
        ("col2im", peers),
    ]
    assert all(case["fresh_tensor"] > 0 for case in report["cases"])
    assert report["summary"]["of_limit"]["worst"] == min(
        case["limit"] / case["into_out"] for case in report["cases"]
    )
    with Image.open("run.png") as chart:
        assert chart.format == "PNG"


def test_bench_sets_each_peer_against_the_same_kind_of_array():
    result = Result(None, "im2col", {}, 1, 1, fresh=4, peers={"compile": 6, "numpy": 10}, fresh_tensor=2)
    assert [result.speedup(name) for name in ("compile", "numpy", "fastest", "jax")] == [3, 2.5, 2.5, None]


def test_bench_refuses_to_time_a_wrong_result(monkeypatch, capsys):
    im2col = pf.im2col
    monkeypatch.setattr(
        pf, "im2col", lambda *args, **more: im2col(*args, **more) + (more["backend"] == "cpu")
    )
    assert main(["bench", "--shape", "1,1,8,8", "--kernel", "3"]) == 1
    assert "differs from reference" in capsys.readouterr().err


def test_the_standard_workloads_are_all_larger_than_a_cache():
    sizes = [sum(workload.sizes("im2col")) for workload in workloads.suite("standard")]
    assert len(sizes) == 14
    assert min(sizes) > 200e6


def test_every_suite_holds_valid_shapes_under_names_of_their_own():
    suites = {name: workloads.suite(name) for name in SUITES}
    assert [len(listed) for listed in suites.values()] == [14, 10, 32, 32]
    everything = list(itertools.chain(*suites.values()))
    assert len({workload.name for workload in everything}) == len(everything)
    assert all(math.prod(workload.plan.cols_shape) > 0 for workload in everything)
    for workload in suites["tuned"] + suites["unseen"]:
        assert 20e6 <= sum(workload.sizes("im2col")) <= 300e6


@pytest.mark.parametrize("suite", [None, *SUITES])
def test_bench_runs_the_suite_that_is_named(suite, monkeypatch):
    measured = []

    def record(rig, workload, direction, peers):
        measured.append(workload)
        return Result(workload, direction, {}, 1.0, 1.0, 1.0)

    monkeypatch.setattr("patchfold.cli.bench.command.make_rig", lambda backend, rounds: None)
    monkeypatch.setattr("patchfold.cli.bench.command.measure", record)
    flags = ["--suite", suite] if suite else []
    assert main(["bench", "--direction", "im2col", "--peers", "none", *flags]) == 0
    assert measured == workloads.suite(suite or "standard")


def test_bench_classic_prints_one_hash_for_every_algorithm_and_backend(capsys, tmp_path):
    flags = "--shape 1,2,20,21 --kernel 3 --stride 2 --dilation 2 --padding 1 --rounds 1 --json run.json"
    assert main(f"bench --classic {flags}".split()) == 0
    assert "kernel=(3, 3), stride=(2, 2)" in capsys.readouterr().out
    rows = json.loads((tmp_path / "run.json").read_text())["rows"]
    assert len({row["sha256"] for row in rows}) == 1
    assert {row["backend"] for row in rows} == {
        name for name, status in pf.backend_status().items() if status.available
    }
    assert [row["algorithm"] for row in rows if row["backend"] == "cpu"] == [
        "scatter",
        "gather",
        "gcd",
        "auto",
    ]


@pytest.mark.parametrize(("backend", "peers"), [("opencl", ["clblast"]), ("gles", []), ("cuda", ["eager"])])
def test_bench_on_a_gpu_backend(backend, peers, tmp_path, monkeypatch):
    monkeypatch.setattr("patchfold.cli.bench.staged.PROBE_BYTES", 2**24)  # Mesa may be copying in software.
    flags = "--shape 1,2,20,21 --kernel 3 --direction im2col --rounds 1 --json run.json"
    assert main(f"bench --backend {kinds.require(backend)} {flags}".split()) == 0
    (case,) = json.loads((tmp_path / "run.json").read_text())["cases"]
    assert 0 < case["limit"] < case["into_out"]
    assert [*case["peers"], *case["skipped"]] == peers


def test_bench_classic_skips_a_backend_that_lacks_the_type(capsys):
    kinds.require("gles")
    assert main(["bench", "--classic", "--shape=1,1,8,8", "--kernel=3", "--dtype=float64", "--rounds=1"]) == 0
    assert "gles skipped" in capsys.readouterr().out


def test_a_sweep_is_seeded_and_varied():
    drawn = sweep.problems(0)
    assert len(drawn) == 100
    assert drawn[:3] != sweep.problems(1)[:3]
    assert {len(each.kernel) for each in drawn} == {1, 2, 3}
    assert {each.layout for each in drawn} == {"columns", "rows", "patches"}
    assert {np.sign(each.stride[0] - each.kernel[0]) for each in drawn} == {-1, 0, 1}
    assert max(max(each.kernel) for each in drawn) == 1000
    assert all(sum(each.sizes("im2col")) > 10**8 for each in drawn)


@pytest.mark.slow
def test_eager_agrees_on_the_kinds_of_a_sweep(monkeypatch):
    """`measure` checks each peer's result, and skips one that differs."""
    monkeypatch.setattr(sweep, "_BYTES", 10**5)
    monkeypatch.setattr(sweep, "_HUGE_EVERY", 10**9)
    rig = HostRig("reference", 1)
    rig.probes = [Probe("copy", 1, int)]
    drawn = [each for each in sweep.problems(0) if math.prod(each.kernel) <= 30]
    assert {"permuted", "reflect", "hann", "uint8", "patches"} <= {x for w in drawn for x in w.use.split()}
    for workload, direction in itertools.product(drawn, workloads.DIRECTIONS):
        assert measure(rig, workload, direction, ["eager"]).skipped == {}, workload.use


@pytest.mark.parametrize(
    ("first", "retimed", "lead"), [(1.3, False, 1.3), (1.2, True, 0.9), (0.5, True, 0.9)]
)
def test_a_close_case_is_timed_again_and_that_time_stands(monkeypatch, first, retimed, lead):
    rig, theirs = HostRig("reference", 3), iter([first] * 3 + [0.9] * 15)
    rig.probes, rig.seconds = [Probe("copy", 1, int)], lambda call: 1e-3
    rival = {"numpy": lambda: next(theirs) * 1e-3}
    monkeypatch.setattr("patchfold.cli.bench.measure._rivals", lambda *_: (rival, {}))
    workload = workloads.Workload("small", "", (1, 1, 8), "rows", False, "float32", (3,), (1,), (0,), (1,))
    result = measure(rig, workload, "im2col", ["numpy"])
    assert (result.retimed, result.speedup("fastest")) == (retimed, pytest.approx(lead))
    assert len(list(theirs)) == (0 if retimed else 15)
