"""`map_patches` on arrays in memory and in storage."""

import subprocess
import sys
import tracemalloc
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from support import kinds, tiles
from support.cases import random_values
from support.effort import scaled
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.composite.tiling import blending, merging, strips
from patchfold.core.view import HOST, array_at, byte_span

IMAGE = random_values((2, 50, 70), "float32")


def same(stack):
    return stack


@pytest.mark.parametrize("seed", range(scaled(20)))
def test_the_merged_tiles_with_the_same_bits_however_it_is_batched_and_stored(seed, short_bands):
    zarr = pytest.importorskip("zarr")
    call = tiles.random_call(seed)
    before, expected = call.x.copy(), tiles.naive(call)
    result = pf.map_patches(call.fn, call.x, call.kernel, **call.options)
    assert (result.dtype, result.shape) == (call.x.dtype, expected.shape)
    slack = 0.501 if call.x.dtype.kind in "iu" else 0
    np.testing.assert_allclose(
        result, expected, {"float16": 1e-3, "float64": 1e-12}.get(result.dtype.name, 1e-5), slack
    )
    out = np.full_like(result, 7, order="F")
    assert (
        pf.map_patches(call.fn, call.x, call.kernel, **call.options, batch_size=1 + seed % 7, out=out) is out
    )
    assert_same_bits(out, result)
    stored = zarr.array(call.x, chunks=[*call.x.shape[:-1], 32] if seed % 2 else [7] * call.x.ndim)
    target = zarr.full(result.shape, 7, dtype=result.dtype, chunks=[11] * result.ndim)
    assert pf.map_patches(call.fn, stored, call.kernel, **call.options, batch_size=5, out=target) is target
    assert_same_bits(target[...], result)
    assert_same_bits(call.x, before)


@pytest.mark.parametrize("name", ["torch", "torch_cuda", "cupy"])
def test_other_libraries_give_the_same_bits(name, short_bands):
    kind = kinds.Target("cpu" if name == "torch" else "cuda", name).required().kind
    for call in map(tiles.random_call, range(4 if name == "torch" else scaled(24))):

        def fn(stack, call=call):
            return kind.place(call.fn(kind.fetch(stack))).array

        expected = pf.map_patches(call.fn, call.x, call.kernel, **call.options)
        x, out = kind.place(call.x).array, kind.place(np.ones_like(expected)).array
        results = [pf.map_patches(fn, x, call.kernel, **call.options, out=each) for each in (None, out)]
        for result in results:
            assert_same_bits(kind.fetch(result), expected)


@pytest.fixture
def merging_on_opencl(monkeypatch):
    """The GPU's kernel, with the host's arrays copied there and back."""
    kinds.require("opencl")
    import pyopencl as cl

    from patchfold.composite.tiling.merging import gpu
    from patchfold.devices.gpu import opencl

    queue = cl.CommandQueue(cl.Context(cl.get_platforms()[0].get_devices()[:1]))
    runtime, original = opencl._Runtime(queue.context, queue), merging._prepared.__wrapped__

    def prepared(rule, overlapping, *signatures):
        with mock.patch.object(
            merging, "_on", lambda _, element, shape, __: gpu.prepare(runtime, element, shape)
        ):
            launch = original(rule, overlapping, *signatures)

        def run(addresses, stream):
            spans = [byte_span(*each[:2], each.dtype.itemsize) for each in signatures]
            hosts = [
                array_at(at + low, (end - low,), (1,), np.dtype("u1"), None)
                for at, (low, end) in zip(addresses, spans, strict=True)
            ]
            buffers = [cl.Buffer(queue.context, cl.mem_flags.COPY_HOST_PTR, hostbuf=host) for host in hosts]
            arguments = [mock.Mock(view=mock.Mock(buffer=buffer, device=HOST)) for buffer in buffers]
            launch([-low for low, _ in spans], queue, arguments)
            for at in (each.position for each in launch.bindings if each.access == "update"):
                cl.enqueue_copy(queue, hosts[at], buffers[at])

        return launch if 0 in signatures[0].shape else mock.Mock(side_effect=run, by_address=lambda: run)

    def enable():
        monkeypatch.setattr(merging, "_prepared", prepared)
        monkeypatch.setattr(blending, "cover", lambda line, run, may_overlap: strips.cover(line, run, False))

    return enable


def test_the_way_that_a_gpu_blends_gives_the_same_bits(merging_on_opencl):
    def results():
        for call in map(tiles.random_call, range(scaled(10))):
            yield pf.map_patches(call.fn, call.x, call.kernel, **call.options)
        where = IMAGE[0] > np.quantile(IMAGE[0], 0.997)
        yield pf.map_patches(lambda t: t + t[..., :1, :1], IMAGE, (16, 16), where=where, fill=0)

    expected = list(results())
    merging_on_opencl()
    for result, wanted in zip(results(), expected, strict=True):
        assert_same_bits(result, wanted)


def test_a_model_on_the_gpu_for_an_image_on_the_host(device):
    torch = pytest.importorskip("torch")
    result = pf.map_patches(lambda stack: torch.from_numpy(stack).to(device).bfloat16(), IMAGE, (16, 16))
    assert_same_bits(result, IMAGE.astype(ml_dtypes.bfloat16))


@pytest.mark.parametrize("mode", ["constant", "gaussian"])
@pytest.mark.parametrize("size", [(37, 50, 41), (10, 33, 5)])
@pytest.mark.sampled
def test_monai_agrees(mode, size):
    torch, inferers = pytest.importorskip("torch"), pytest.importorskip("monai.inferers")
    from monai.data.utils import compute_importance_map

    torch.manual_seed(0)
    model, volume, tile = torch.nn.Conv3d(2, 3, 3, padding=1), torch.randn(2, 2, *size), (16, 24, 12)
    with torch.no_grad():
        theirs = inferers.sliding_window_inference(volume, tile, 4, model, 0.25, mode)
        ours = pf.map_patches(
            model, volume, tile, pad_mode="constant", weights=compute_importance_map(tile, mode)
        )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int16", "uint16", "uint32", ">i4"])
def test_integers_come_back_exactly(dtype):
    x = random_values((45, 52), dtype)
    assert np.array_equal(pf.map_patches(same, x, 12, stride=5, weights="gaussian", reduce="mean"), x)


def test_the_function_gets_tiles_as_the_image_is_laid_out_and_may_keep_and_change_them():
    kept, x = [], np.arange(5 * 7 * 3.0).reshape(5, 7, 3)

    def keep(stack):
        kept.append(stack[:, 0])
        stack += 1
        return stack

    result = pf.map_patches(keep, x, (4, 4), channels_last=True, batch_size=3)
    assert [each.shape for each in kept] == [(3, 4, 3), (1, 4, 3)]
    assert np.concatenate(kept)[:, 0, 0].tolist() == [
        1 + x[row, column, 0] for row in (0, 1) for column in (0, 3)
    ]
    np.testing.assert_allclose(result, np.arange(5 * 7 * 3.0).reshape(5, 7, 3) + 1)


@pytest.mark.parametrize(
    ("fn", "x", "options"),
    [
        (lambda t: np.concatenate([t, -t, t], -3), IMAGE, {}),
        (lambda t: t.argmax(-3), IMAGE, {}),
        (lambda t: t > 0, IMAGE, {}),
        (lambda t: np.stack([t, -t], -3), IMAGE[0], {}),
        (lambda t: np.stack([t, -t], -1), IMAGE[0], {"channels_last": True}),
        (lambda t: t.repeat(3, -1), IMAGE, {}),
        (lambda t: t[..., ::2, ::2], IMAGE, {"scale": 0.5}),
        (lambda t: t.astype(np.float64), IMAGE[:, :3, :1], {"channels_last": False}),
        (lambda t: t[..., :1, :, :], np.empty((0, 2, 20, 20), "f"), {}),
    ],
    ids=["more", "fewer", "type", "added", "added_last", "larger", "smaller", "tiny", "no_images"],
)
def test_functions_that_change_channels_type_or_scale(fn, x, options):
    np.testing.assert_allclose(pf.map_patches(fn, x, (16, 16), **options), fn(x), 1e-6, strict=True)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda t: t[1:], r"shape \(4, 2, 16, 16\) and returned shape \(3, 2, 16, 16\)"),
        (lambda t: t[..., 1:], r"shape \(4, 2, 16, 16\) and returned shape \(4, 2, 16, 15\)"),
        (lambda t: t[..., :8], r"halo=\(0, 4\).*scale=\(1, 1/2\)"),
        (lambda t: t[..., :0, :0], "cannot be empty"),
        (lambda t: t.sum((1, 2, 3)), r"returned shape \(4,\)"),
        (lambda t: t if t[0, 0, 0, 0] == IMAGE[0, 0, 0] else t[:, :1], r"it must return \(4, 2, 16, 16\)"),
    ],
)
def test_a_wrong_shape_is_shown(fn, message):
    with pytest.raises(pf.GeometryError, match=message):
        pf.map_patches(fn, IMAGE, (16, 16), batch_size=4)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"fn": IMAGE}, pf.DTypeError, "pass a function"),
        ({"fn": lambda t: None}, pf.DTypeError, "one array of tiles"),
        ({"fn": lambda t: t * 1j, "out": IMAGE.copy()}, pf.DTypeError, "imaginary part"),
        ({"padding": "mirror"}, pf.GeometryError, "'shift', 'valid'"),
        ({"batch_size": 0}, pf.GeometryError, "batch_size=0"),
        ({"weights": np.ones(3)}, pf.GeometryError, "the kernel's shape"),
        ({"weights": "box"}, pf.GeometryError, "'hann' or 'gaussian'"),
        ({"out": IMAGE[::-1]}, pf.GeometryError, "out overlaps x"),
        ({"out": IMAGE[0].copy(), "fn": same}, pf.GeometryError, r"result has shape \(2, 50, 70\)"),
        ({"out": np.broadcast_to(IMAGE.copy(), IMAGE.shape)}, pf.GeometryError, "read-only"),
        ({"x": np.empty((2, 0, 5))}, pf.GeometryError, "no window fits"),
    ],
)
def test_bad_input(options, error, message):
    with pytest.raises(error, match=message):
        pf.map_patches(**{"fn": pytest.fail, "x": IMAGE, "kernel": (16, 16), **options})


def test_an_exception_passes_through_and_the_input_is_untouched():
    x, failure = IMAGE.copy(), KeyError("the model")

    def fail(stack):
        stack[...] = 0
        raise failure

    with pytest.raises(KeyError) as caught:
        pf.map_patches(fail, x, x.shape[1:])
    assert caught.value is failure
    assert_same_bits(x, IMAGE)


def test_the_progress_bar_counts_tiles(capsys):
    pytest.importorskip("tqdm")
    pf.map_patches(same, IMAGE, (16, 16), batch_size=5, progress=True)
    assert "24/24" in capsys.readouterr().err


@pytest.mark.parametrize("chunks", [None, (1, 9, 9)])
def test_hdf5(tmp_path, chunks, short_bands):
    with pytest.importorskip("h5py").File(tmp_path / "images.h5", "w") as file:
        file.create_dataset("x", data=IMAGE.astype(">f4"), chunks=chunks)
        pf.map_patches(
            np.abs, file["x"], (16, 16), out=file.create_dataset("y", IMAGE.shape, "i2", chunks=chunks)
        )
        assert_same_bits(file["y"][...], np.rint(np.abs(IMAGE)).astype("i2"))
        assert_same_bits(pf.map_patches(same, file["x"], (16, 16)), pf.map_patches(same, IMAGE, (16, 16)))
        with pytest.raises(pf.GeometryError, match="out overlaps x"):
            pf.map_patches(same, file["x"], (16, 16), out=file["x"])


def test_a_second_handle_on_the_input_is_no_out(tmp_path):
    zarr = pytest.importorskip("zarr")
    zarr.save_array(tmp_path / "x.zarr", IMAGE)
    np.save(tmp_path / "x.npy", IMAGE)
    for opened in (
        lambda: zarr.open_array(tmp_path / "x.zarr", mode="r+"),
        lambda: np.load(tmp_path / "x.npy", "r+"),
    ):
        with pytest.raises(pf.GeometryError, match="out overlaps x"):
            pf.map_patches(same, opened(), (16, 16), out=opened())


def test_only_handles_that_share_elements_are_refused(tmp_path, monkeypatch):
    zarr = pytest.importorskip("zarr")
    monkeypatch.chdir(tmp_path)
    zarr.save_array("x.zarr", IMAGE)
    IMAGE.tofile("x.raw")

    def mapped(shape=IMAGE.shape, **options):
        return np.memmap("x.raw", "f", "r+", shape=shape, **options)

    for x, out in [
        (zarr.open_array(tmp_path / "x.zarr", mode="r"), zarr.open_array("x.zarr", mode="r+")),
        (mapped()[0], mapped((50, 70), offset=400)),
    ]:
        with pytest.raises(pf.GeometryError, match="out overlaps x"):
            pf.map_patches(pytest.fail, x, (16, 16), out=out)
    with pytest.raises(pf.GeometryError, match="read-only"):
        pf.map_patches(pytest.fail, IMAGE, (16, 16), out=zarr.open_array("x.zarr", mode="r"))
    for x, out in [(zarr.array(IMAGE[0]), zarr.array(IMAGE[0])), (mapped()[0], mapped()[1])]:
        np.testing.assert_allclose(pf.map_patches(np.negative, x, 16, out=out)[...], -IMAGE[0], 1e-6)


class Counted:
    """A stored array that holds nothing, and counts the accesses to each row."""

    dtype, chunks = np.dtype("float32"), (100, 100)

    def __init__(self, *shape):
        self.shape, self.accesses = shape, np.zeros(shape[0], int)

    def __getitem__(self, index):
        self[index] = None
        return np.ones((len(self.accesses[index[0]]), self.shape[1]), self.dtype)

    def __setitem__(self, index, values):
        assert index[0].start % 100 == 0
        self.accesses[index[0]] += 1


def test_each_chunk_is_read_and_written_once_and_memory_does_not_follow_the_height():
    peaks = []
    for height in (6000, 6000, 30000):  # The first call also compiles.
        x, out = Counted(height, 1000), Counted(height, 1000)
        tracemalloc.start()
        pf.map_patches(same, x, 128, out=out)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert set(x.accesses) == set(out.accesses) == {1}
    assert peaks[2] < 1.2 * peaks[1]


@pytest.mark.skipif(sys.platform != "linux", reason="the limit on private memory is Linux's")
def test_a_mapped_file_larger_than_the_memory_allowed(tmp_path):
    program = """
import re, resource, numpy as np, patchfold as pf
x, out = (np.memmap(name, "f", "w+", shape=(6000, 6000)) for name in "xy")
x[::7, ::11] = 3
pf.map_patches(np.negative, x[:2000], 256, out=out[:2000])
used = 1024 * int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1])
resource.setrlimit(resource.RLIMIT_DATA, (used + x.nbytes // 2,) * 2)
pf.map_patches(np.negative, x, 256, out=out)
print(all(np.allclose(a, -b) for a, b in zip(out, x)))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True, cwd=tmp_path) == "True\n"
