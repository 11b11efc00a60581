"""`map_patches` with a mask, coordinates, a grid, `finish`, `meta` and `device`."""

import random
import time
import tracemalloc

import numpy as np
import pytest
from support import tiles
from support.cases import random_values
from support.effort import scaled
from support.memory import assert_same_bits
from support.tiles import Chunked

import patchfold as pf

IMAGE = random_values((2, 50, 70), "float32")
TILE = (16, 16)
SPOT = np.zeros((50, 70), bool)
SPOT[20:23, 40] = True


def same(stack):
    return stack


def uneven(stack):
    """Overlapping tiles disagree."""
    return stack + stack[:, :1, :1, :1]


@pytest.fixture(params=["numpy", "stored", "dask"])
def mapped(request, short_bands):
    """`map_patches` for each way to hold an image."""
    if request.param == "numpy":
        return pf.map_patches
    if request.param == "stored":
        return lambda fn, x, *args, **options: pf.map_patches(fn, Chunked(x, [23] * x.ndim), *args, **options)
    da = pytest.importorskip("dask.array")

    def run(fn, x, *args, **options):
        lazy = pf.map_patches(fn, da.from_array(x, 23), *args, **options)
        (result,) = da.compute(lazy, scheduler="sync")
        assert isinstance(result, dict | tuple) or (lazy.shape, lazy.dtype) == (result.shape, result.dtype)
        return result

    return run


@pytest.mark.parametrize("seed", range(scaled(4)))
def test_random_masks_and_regions_however_the_image_is_held(seed, short_bands):
    da, rng, call = pytest.importorskip("dask.array"), random.Random(seed), tiles.random_call(seed)
    last = call.options["channels"] and call.options["channels_last"]
    spatial = call.x.shape[call.x.ndim - len(call.kernel) - last :][: len(call.kernel)]
    where = np.random.default_rng(seed).random(spatial) < 0.5 / np.prod(call.core) if seed % 3 else None

    def run(x, **options):
        return pf.map_patches(call.fn, x, call.kernel, **call.options, where=where, **options)

    whole = run(call.x)
    slack = 0.501 if call.x.dtype.kind in "iu" else 0
    np.testing.assert_allclose(whole, tiles.naive(call, where), 1e-3 if whole.dtype == "f2" else 1e-5, slack)
    region = tuple(slice(*sorted(rng.sample(range(size + 1), 2))) for size in spatial)
    part = (
        ...,
        *(slice(call.scale * each.start, call.scale * each.stop) for each in region),
        *[slice(None)] * last,
    )
    chunks = [rng.randint(2, 9) for _ in whole.shape]
    x, out, expected = (
        Chunked(call.x, chunks),
        Chunked(np.full_like(whole, 7), chunks),
        np.full_like(whole, 7),
    )
    expected[part] = whole[part]
    assert_same_bits(run(x, region=region, out=out, batch_size=rng.randint(1, 7)).values, expected)
    assert x.reads.max() <= 1 == out.writes.max()
    assert_same_bits(run(call.x, region=region), whole[part])
    lazy = run(da.from_array(call.x, [3 * each for each in chunks]), region=region)
    assert_same_bits(lazy.compute(scheduler="sync"), whole[part])


@pytest.mark.parametrize("reduce", ["mean", "nearest"])
def test_only_tiles_with_something_true_run(mapped, reduce):
    seen = []

    def fn(stack, starts):
        seen.extend(starts.tolist())
        return uneven(stack)

    result = mapped(
        fn, IMAGE, TILE, where=SPOT, fill=np.nan, coords=True, reduce=reduce, meta=np.empty(0, "f")
    )
    assert sorted(seen) == [[12, 36]]
    expected = np.full_like(IMAGE, np.nan)
    expected[:, 12:28, 36:52] = uneven(IMAGE[None, :, 12:28, 36:52])[0]
    assert_same_bits(result, expected)


def test_true_elements_get_what_they_would_without_the_mask():
    where = IMAGE[0] > np.quantile(IMAGE[0], 0.997)
    for reduce, tolerance in {"mean": 1e-5, "nearest": 0}.items():
        masked = pf.map_patches(uneven, IMAGE, TILE, where=where, fill=0, reduce=reduce)
        whole = pf.map_patches(uneven, IMAGE, TILE, reduce=reduce)
        np.testing.assert_allclose(masked[:, where], whole[:, where], 0, tolerance * abs(whole).max())


def test_a_function_chooses_as_the_mask_does(mapped):
    x = np.stack([0 * IMAGE, IMAGE * SPOT, 0 * IMAGE, IMAGE * SPOT[::-1], 0 * IMAGE])

    def fn(stack, starts):
        return uneven(stack) + starts.sum(1, "f")[:, None, None, None]

    options = {"fill": -1, "coords": True, "batch_size": 5}
    result = mapped(fn, x, TILE, where=lambda t: t.any((1, 2, 3)), **options)
    assert_same_bits(result, pf.map_patches(fn, x, TILE, where=x.any(1), **options))
    assert (result[::2] == -1).all()
    assert (result[1, :, SPOT] != -1).all()


def test_a_mask_with_nothing_true(mapped):
    options = {"where": np.zeros_like(SPOT), "fill": 3}
    assert_same_bits(mapped(lambda t: t[:, 0], IMAGE, TILE, **options), np.full_like(IMAGE[0], 3))
    assert_same_bits(
        mapped(pytest.fail, IMAGE, TILE, **options, meta=np.empty(0, "f")), np.full_like(IMAGE, 3)
    )


def test_chunks_under_skipped_tiles_are_not_read():
    da, zarr = pytest.importorskip("dask.array"), pytest.importorskip("zarr")
    expected = np.zeros((1, 5, 7), int)
    expected[:, 1:3, 3:6] = 1
    for hold, where in [
        (same, zarr.array(SPOT, chunks=(9, 9))),
        (same, da.from_array(SPOT, 9)),
        (None, SPOT),
    ]:
        x = Chunked(IMAGE, (2, 10, 10))
        x.ndim = 3
        held = x if hold else da.from_array(x, x.chunks, name=False, meta=IMAGE[:0])
        result = np.asarray(pf.map_patches(same, held, TILE, where=where, fill=0))
        assert_same_bits(result[:, SPOT], IMAGE[:, SPOT])
        assert_same_bits(x.reads, expected)


def test_coords_tell_where_each_tile_was_cut(mapped):
    x = np.stack([IMAGE, -IMAGE])
    padded = np.pad(x, [(0, 0), (0, 0), (2, 16), (2, 16)], "reflect")

    def recut(stack, starts):
        assert starts.dtype == np.int64
        return np.stack(
            [padded[image, :, 2 + row :, 2 + column :][:, :16, :16] for image, row, column in starts]
        )

    assert_same_bits(mapped(recut, x, TILE, halo=2, coords=True, batch_size=7), x)


def test_one_number_for_each_tile(mapped):
    x = IMAGE[0, :26, :35]
    expected = x[:24, :32].reshape(3, 8, 4, 8).max((1, 3))
    assert_same_bits(mapped(lambda t: t.max((1, 2)), x, 8, padding="valid", reduce="grid"), expected)
    assert_same_bits(mapped(lambda t: list(map(np.max, t)), x, 8, padding="valid", reduce="grid"), expected)


def test_a_grid_of_any_shape_with_a_mask_regions_and_finish(mapped):
    x = np.stack([IMAGE, -IMAGE])

    def run(**options):
        return mapped(lambda t: t[:, :, 0, :3], x, TILE, stride=12, reduce="grid", batch_size=5, **options)

    whole, rows, columns = run(), [0, 12, 24, 34], [0, 12, 24, 36, 48, 54]
    assert_same_bits(
        whole, np.array([[[each[:, r, c : c + 3] for c in columns] for r in rows] for each in x])
    )
    assert_same_bits(np.concatenate([run(region=np.s_[:, :30]), run(region=np.s_[:, 30:])], 2), whole)
    assert_same_bits(run(finish=lambda piece: piece.max((-1, -2))), whole.max((-1, -2)))
    expected = np.zeros_like(whole)
    expected[:, 1, 3] = whole[:, 1, 3]
    assert_same_bits(run(where=SPOT, fill=0), expected)


def test_each_result_has_its_own_reduce_and_finish(mapped):
    def fn(stack):
        return {"labels": uneven(stack), "score": stack[:, 0, 0, 0], "half": stack[..., ::2, ::2]}

    options = {
        "reduce": {"score": "grid"},
        "finish": {"labels": lambda piece: piece.argmax(0)},
        "scale": {"half": 0.5},
    }
    result = mapped(fn, IMAGE, TILE, region=np.s_[14:40, 20:], **options)
    assert_same_bits(result["labels"], pf.map_patches(uneven, IMAGE, TILE).argmax(0)[14:40, 20:])
    assert_same_bits(result["score"], IMAGE[0, [24, 34]][:, [24, 36, 48, 54]])
    assert_same_bits(result["half"], IMAGE[:, 14:40:2, 20::2])


@pytest.mark.parametrize(
    ("x", "finish", "options"),
    [
        (IMAGE[None], lambda piece: piece.argmax(1, keepdims=True), {}),
        (IMAGE.astype("f2"), lambda piece: piece.argmax(0).astype("u1"), {}),
        (np.moveaxis(IMAGE, 0, -1), lambda piece: piece[..., [1, 0, 1]], {"channels_last": True}),
        (IMAGE, lambda piece: piece.max(0), {"region": np.s_[5:5, :]}),
    ],
    ids=["batch", "float16", "last", "empty"],
)
@pytest.mark.sampled
def test_finish_gives_what_it_would_of_the_whole(mapped, x, finish, options):
    expected = finish(pf.map_patches(uneven, x, TILE, **options))
    assert_same_bits(mapped(uneven, x, TILE, finish=finish, **options), expected)


def test_with_finish_the_logits_never_exist_whole():
    x, out = np.zeros((2, 4000, 300), "f"), np.ones((4000, 300), "u1")
    for rows in (200, None):  # The first call also compiles.
        tracemalloc.start()
        options = {"finish": lambda piece: piece.argmax(0), "region": np.s_[:rows, :], "batch_size": 4}
        pf.map_patches(lambda t: t.repeat(16, 1), x, (32, 32), out=out, **options)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert not out.any()
    assert peak < 16 * x.nbytes / 8


@pytest.mark.parametrize(
    "meta",
    [np.empty((0, 1, 12, 12), "f"), np.empty((3, 1, 16, 16), "f"), np.empty((0, 1, 0, 0), "f")],
    ids=np.shape,
)
def test_meta_spares_the_probe(meta):
    x, calls = pytest.importorskip("dask.array").from_array(IMAGE, 40), []
    lazy = pf.map_patches(lambda t: calls.append(t) or t[:, :1], x, TILE, halo=2, meta=meta)
    assert (lazy.shape, calls) == ((1, 50, 70), [])
    assert_same_bits(lazy.compute(), IMAGE[:1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"where": SPOT}, "such as fill=0"),
        (
            {"where": SPOT.T, "fill": 0},
            r"where has shape \(70, 50\); it needs the image's spatial shape, \(50, 70\)",
        ),
        ({"where": SPOT.astype("u1"), "fill": 0}, "pass booleans, such as mask > 0"),
        ({"where": np.any, "fill": 0}, r"returned bool of shape \(\); it must return one bool for each"),
        ({"fn": lambda t: {"a": t, "b": t}, "where": SPOT, "fill": {"a": 0}}, r"\['b'\] needs a fill too"),
        ({"region": slice(3)}, "a slice for each of the 2 spatial axes"),
        ({"region": np.s_[3, :]}, "pass slices of integers"),
        ({"region": np.s_[::2, :]}, "has a step"),
        ({"fn": lambda t: t[..., ::2, ::2], "scale": 0.5, "region": np.s_[3:, :]}, "multiples of 2"),
        ({"finish": "argmax"}, "pass a function of a piece"),
        ({"finish": lambda piece: piece[..., ::2]}, "must keep the batch and spatial axes"),
        ({"finish": lambda piece: None}, "the result of finish is None"),
        ({"fn": lambda t: t.max((1, 2, 3))}, "reduce='grid'"),
        ({"fn": np.max, "reduce": "grid"}, "its first axis must count"),
        ({"meta": np.float32}, "an array like the stacks that fn returns"),
        ({"meta": np.empty((0, 3, 16, 16), "f")}, r"but meta shows float32 tiles of shape \(3, 16, 16\)"),
        ({"meta": np.empty(0)}, "but meta shows float64"),
        ({"meta": (np.empty(0),) * 2}, "one array where meta is a tuple of 2"),
        ({"coords": "yes"}, "coords"),
        ({"device": "abacus"}, "device="),
    ],
)
def test_bad_input(mapped, options, message):
    with pytest.raises(pf.PatchfoldError, match=message):
        mapped(options.get("fn", same), IMAGE, TILE, **{key: options[key] for key in options.keys() - {"fn"}})


def test_what_finish_returns_must_fit_out():
    for value, message in {
        300: "finish returned integers from 300",
        np.nan: "NaN.*replace it in finish",
    }.items():
        out = np.ones((50, 70), "u1")
        with pytest.raises(pf.DTypeError, match=message):
            pf.map_patches(
                same, IMAGE, TILE, finish=lambda piece, value=value: np.full(piece.shape[1:], value), out=out
            )
        assert out.all()


def test_tiles_visit_the_device_and_the_result_stays(mapped, device):
    torch = pytest.importorskip("torch")
    reused = torch.empty(3, 2, *TILE, device=device)

    def fn(stack, starts):
        assert stack.device.type == starts.device.type == device
        return torch.add(stack, stack[:, :1, :1, :1], out=reused[: len(stack)]), starts

    options = {
        "coords": True,
        "reduce": ("mean", "grid"),
        "batch_size": 3,
        "fill": 0,
        "where": lambda t: t[:, 0, 0, 0] > 0,
    }
    expected = pf.map_patches(lambda t, starts: (uneven(t), starts), IMAGE, TILE, **options)
    for result, wanted in zip(mapped(fn, IMAGE, TILE, device=device, **options), expected, strict=True):
        assert type(result) is np.ndarray
        assert_same_bits(result, wanted)


def test_tensors_stay_on_their_own_device(device):
    torch = pytest.importorskip("torch")
    model = torch.nn.Conv2d(2, 3, 1)
    for home, visited in {(device, "cpu"), ("cpu", device), (device, device)}:
        pair = torch.from_numpy(IMAGE).to(home), torch.from_numpy(SPOT).to(home)
        with torch.no_grad():
            expected = (model.cpu()(pair[0].cpu()) * pair[1].cpu()).to(home)
            model.to(visited)
            result = pf.map_patches(
                lambda t: model(t[0]) * t[1][:, None], pair, TILE, device=visited, batch_size=5
            )
        torch.testing.assert_close(result, expected, atol=1e-2 * float(expected.abs().max()), rtol=0)
        with pytest.raises(pf.BackendError, match="no_grad"):
            pf.map_patches(model, pair[0], TILE, device=visited)


def test_every_option_on_an_image_that_lives_on_the_device(device, short_bands):
    torch = pytest.importorskip("torch")
    weights = 1 + np.random.default_rng(0).random(TILE, "f")

    def run(hold, **options):
        def fn(stack, starts):
            return uneven(stack), starts

        common = {
            "coords": True,
            "reduce": ("mean", "grid"),
            "region": np.s_[7:, :61],
            "batch_size": 5,
            "fill": 0,
        }
        return pf.map_patches(fn, hold(np.stack([IMAGE, -IMAGE])), TILE, **common, **options)

    def on_device(values):
        return torch.from_numpy(values).to(device) if isinstance(values, np.ndarray) else values

    for options in (
        {"weights": weights},
        {"where": IMAGE[0] > np.quantile(IMAGE[0], 0.997)},
        {"where": lambda t: t[:, 0, 0, 0] > 0},
        {"finish": (lambda piece: piece.argmax(1), None)},
    ):
        results = run(on_device, **{key: on_device(value) for key, value in options.items()})
        for result, wanted in zip(results, run(same, **options), strict=True):
            assert result.device.type == device
            assert_same_bits(result.cpu().numpy(), wanted)


def test_reading_and_writing_go_on_while_the_function_runs(device, short_bands):
    pytest.importorskip("torch")
    x, out = (Chunked(values[:, :48, :16], (2, 16, 16)) for values in (IMAGE, np.zeros_like(IMAGE)))

    def fn(stack, starts):
        """Waits until the next tile is read, and the rows that the last one finished are written."""
        row = int(starts[0, 0]) // 16
        for _ in range(3000):
            if x.reads.sum() >= min(row + 2, 3) and out.writes.sum() >= row - 1:
                return stack
            time.sleep(0.01)
        return pytest.fail("the helper stood still")

    pf.map_patches(fn, x, TILE, stride=16, coords=True, batch_size=1, device=device, out=out)
    assert_same_bits(out.values, x.values)
