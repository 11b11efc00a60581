"""`map_patches` with a halo, a scale, several results and several images, wherever they are held."""

import collections
from fractions import Fraction

import numpy as np
import pytest
from support.cases import random_values
from support.memory import assert_same_bits

import patchfold as pf

IMAGE = random_values((2, 48, 72), "float32")
MASK = IMAGE[0] > 0


def same(stack):
    return stack


def pooled(stack):
    return stack[..., ::2, ::2]


@pytest.fixture(params=["numpy", "zarr", "dask"])
def mapped(request):
    """`map_patches` for each way to hold NumPy's arrays."""
    if request.param == "numpy":
        return pf.map_patches
    zarr, da = pytest.importorskip("zarr"), pytest.importorskip("dask.array")

    def held(x):
        return zarr.array(x, chunks=[23] * x.ndim) if request.param == "zarr" else da.from_array(x, 23)

    def run(fn, x, *args, **options):
        if isinstance(x, dict):
            x = {key: held(each) for key, each in x.items()}
        else:
            x = tuple(map(held, x)) if isinstance(x, tuple) else held(x)
        return da.compute(pf.map_patches(fn, x, *args, **options), scheduler="sync")[0]

    return run


@pytest.mark.parametrize(
    ("shape", "kernel"), [((53, 71), (20, 24)), ((19, 26, 31), (12, 14, 16)), ((3, 5), (9, 9))]
)
@pytest.mark.parametrize("options", [{}, {"stride": 5}], ids=str)
@pytest.mark.sampled
def test_a_median_filter_with_a_halo_is_the_untiled_one(mapped, shape, kernel, options):
    ndimage = pytest.importorskip("scipy.ndimage")
    x, size = random_values(shape, "float32"), 5 if len(shape) == 2 else 3

    def median(stack):
        return ndimage.median_filter(stack, size, mode="constant", axes=range(1, stack.ndim))

    result = mapped(median, x, kernel, halo=size // 2, **options)
    assert_same_bits(result, ndimage.median_filter(x, size, mode="mirror"))


@pytest.mark.parametrize(("shape", "tile"), [((36, 36), 16), ((45, 61), 16), ((21, 17, 30), 12)])
def test_an_unpadded_network_with_a_halo_is_the_untiled_one(device, shape, tile):
    torch = pytest.importorskip("torch")
    torch.manual_seed(0)
    layer = {2: torch.nn.Conv2d, 3: torch.nn.Conv3d}[len(shape)]
    model = torch.nn.Sequential(layer(2, 4, 3), torch.nn.ReLU(), layer(4, 3, 3)).to(device, torch.float64)
    x = torch.randn(2, 2, *shape, device=device, dtype=torch.float64)
    with torch.no_grad():
        expected = model(torch.nn.functional.pad(x, [2] * 2 * len(shape), "reflect"))
        torch.testing.assert_close(pf.map_patches(model, x, tile, halo=2), expected, rtol=0, atol=1e-13)


def test_a_crop_is_not_taken_for_a_shrink(mapped):
    x = random_values((256, 256), "float32")

    def crop(stack):
        return stack[:, 16:-16, 16:-16]

    with pytest.raises(pf.GeometryError, match=r"crops its tiles, pass halo=16; .* pass scale=1/2"):
        mapped(crop, x, (64, 64))
    assert_same_bits(mapped(crop, x, (64, 64), halo=16), x)


def test_with_a_halo_the_cores_do_not_overlap():
    counts = []
    pf.map_patches(lambda t: counts.append(len(t)) or t, IMAGE, (16, 16), halo=(2, 4))
    assert sum(counts) == 4 * 9


def test_weights_may_cover_the_tile_or_its_core():
    def run(weights):
        return pf.map_patches(lambda t: t + t[:, :, :1, :1], IMAGE, (8, 8), halo=2, stride=3, weights=weights)

    weights = 1 + np.random.default_rng(0).random((8, 8))
    assert_same_bits(run(weights), run(weights[2:-2, 2:-2]))


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        (pooled, {"scale": 0.5}),
        (pooled, {"scale": 0.5, "halo": 2}),
        (lambda t: t[..., ::3], {"scale": (1, 1 / 3)}),
        (lambda t: t[..., ::12, ::12], {"scale": np.float32(1 / 12)}),
        (lambda t: t.repeat(3, -1).repeat(3, -2)[..., ::2, ::2], {"scale": Fraction(3, 2)}),
        (lambda t: t.repeat(2, -2)[..., ::4], {"scale": [2, 0.25]}),
        (lambda t: t.repeat(2, -1).repeat(2, -2), {"halo": 1}),
    ],
    ids=["half", "halo", "third", "one", "three_halves", "mixed", "inferred"],
)
def test_scales(mapped, fn, options):
    assert_same_bits(mapped(fn, IMAGE, (12, 12), **options), fn(IMAGE))


def test_an_enlarged_core_is_told_from_an_enlarged_tile():
    def enlarged(stack):
        return stack.repeat(2, -1).repeat(2, -2)

    result = pf.map_patches(lambda t: enlarged(t[..., 4:-4, 4:-4]), IMAGE, (16, 12), halo=4)
    assert_same_bits(result, enlarged(IMAGE))
    with pytest.raises(pf.GeometryError, match="scale=2 if it is the whole tile resized, or scale=4"):
        pf.map_patches(enlarged, IMAGE, (16, 16), halo=4)


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (pytest.fail, {"halo": 8}, "leaves no core"),
        (pytest.fail, {"halo": -1}, "at least 0"),
        (pytest.fail, {"scale": 0}, "positive number"),
        (pytest.fail, {"scale": 0.3}, "the kernel, less its halo, is 16; make that a multiple of 10"),
        (pytest.fail, {"scale": 1 / 16}, "spatial axis 1, where the image's size is 72"),
        (pytest.fail, {"scale": 0.5, "stride": 5}, "the stride is 5"),
        (pytest.fail, {"scale": 0.5, "padding": 1, "fill": 0}, "the padding is 1"),
        (same, {"scale": (1, 1, 1)}, "3 entries for one result"),
        (same, {"scale": 0.5}, "scale=1/2 needs tiles of 8"),
        (pooled, {"scale": 0.5, "halo": 1}, "halo that scales to a whole number"),
        (
            lambda t: t[..., 1:-1, 1:-1],
            {"halo": 2},
            "if fn crops its tiles, pass halo=",
        ),
        (lambda t: t[..., 1:, 1:], {}, "crop both sides alike"),
        (lambda t: pooled(t.repeat(3, -1).repeat(3, -2)), {}, "pass scale=3/2"),
        (
            lambda t: (t, t),
            {"reduce": ("max",) * 3},
            "reduce is a tuple of 3 but the result of fn is a tuple of 2",
        ),
        (lambda t: {"a": t}, {"fill": {"b": 0}}, r"fill is a dict of \['b'\]"),
        (lambda t: (t, t), {"out": IMAGE.copy()}, "out is one array but the result of fn is a tuple of 2"),
        (same, {"out": (IMAGE.copy(),)}, "out is a tuple of 1 but the result of fn is one array"),
        (pytest.fail, {"out": (IMAGE.copy(),) * 2}, r"out\[1\] overlaps out\[0\]"),
        (lambda t: (t, (t, t)), {}, r"the result of fn\[1\] is a tuple"),
        (lambda t: {"a": t, "b": t[1:]}, {}, r"as \['b'\]"),
        (
            lambda t: t if len(t) == 4 else (t,),
            {"stride": 16, "batch_size": 4},
            "a tuple of 1 after one array",
        ),
        (lambda t: (), {}, "an empty tuple"),
    ],
)
def test_bad_input(fn, options, message):
    with pytest.raises(pf.PatchfoldError, match=message):
        pf.map_patches(fn, IMAGE, (16, 16), **options)


def test_a_dict_of_results(mapped):
    def fn(stack):
        return {
            "cells": stack[..., :1, :, :] + 1,
            "kinds": (2 * stack).argmax(-3),
            "large": stack.repeat(2, -1),
        }

    result = mapped(fn, IMAGE, (16, 16))
    assert list(result) == ["cells", "kinds", "large"]
    for key, expected in fn(IMAGE).items():
        assert_same_bits(result[key], expected)


def test_each_result_has_its_own_options(mapped):
    def fn(stack):
        return stack + stack[..., :1, :1], pooled(stack > 0)

    options = {"stride": (10, 20), "padding": "valid"}
    both = mapped(fn, IMAGE, (16, 16), scale=(1, 0.5), reduce=("max", "auto"), fill=(np.nan, 1), **options)
    first = pf.map_patches(lambda t: fn(t)[0], IMAGE, (16, 16), reduce="max", fill=np.nan, **options)
    assert_same_bits(both[0], first)
    assert_same_bits(
        both[1], pf.map_patches(lambda t: fn(t)[1], IMAGE, (16, 16), scale=0.5, fill=1, **options)
    )
    narrow = mapped(lambda t: (t[..., ::2], -t[..., ::2]), IMAGE, (16, 16), scale=(1, 0.5))
    assert_same_bits(narrow[1], -IMAGE[..., ::2])


def test_out_has_the_structure_of_the_results():
    pair, stored = (
        collections.namedtuple("Pair", "plus minus"),
        pytest.importorskip("zarr").zeros(IMAGE.shape),
    )
    result = pf.map_patches(lambda t: pair(t, -t), IMAGE, (16, 16), out=(None, stored))
    assert result.minus is stored
    assert_same_bits(result.plus, IMAGE)
    assert_same_bits(stored[...], -IMAGE.astype(float))
    out = np.empty_like(IMAGE)
    assert pf.map_patches(lambda t: {"a": t, "b": -t}, IMAGE, (16, 16), out={"b": out})["b"] is out
    assert_same_bits(out, -IMAGE)


def test_a_list_is_tiles_or_results_whichever_fits(mapped):
    x = IMAGE[:1]
    assert_same_bits(mapped(lambda t: [-tile for tile in t], x, (16, 16), batch_size=23), -x)
    plus, minus = mapped(lambda t: [t, -t], x, (16, 16), batch_size=11)
    assert_same_bits(np.stack([plus, minus]), np.stack([x, -x]))


def test_a_list_that_fits_both_is_refused():
    with pytest.raises(pf.GeometryError, match="could be those tiles or several results"):
        pf.map_patches(lambda t: [t, -t], np.ones((64, 112)), (64, 64))


def test_several_images(mapped):
    def masked(pair):
        assert type(pair) is tuple
        return pair[0] * pair[1][:, None]

    assert_same_bits(mapped(masked, (IMAGE, MASK), (16, 16)), IMAGE * MASK)
    images = {"mask": np.stack([MASK, ~MASK]), "image": np.stack([IMAGE, -IMAGE])}
    result = mapped(lambda t: t["image"] * t["mask"][:, None], images, 16, halo=3)
    assert_same_bits(result, images["image"] * images["mask"][:, None])


def test_each_image_keeps_its_kind_and_has_its_own_pad_value():
    torch, da, seen = pytest.importorskip("torch"), pytest.importorskip("dask.array"), []
    x = torch.zeros(2, 2), np.ones((2, 2), np.uint8)
    pf.map_patches(lambda t: seen.extend(t) or t[0], x, 4, pad_mode="constant", pad_value=(-1024, 255))
    assert [(type(each), int(each[0, 0, 0])) for each in seen] == [(torch.Tensor, -1024), (np.ndarray, 255)]
    lazy = pf.map_patches(lambda t: t[0] * t[1][:, None], (IMAGE, da.from_array(MASK, 20)), (16, 16))
    assert_same_bits(lazy.compute(), IMAGE * MASK)


def test_images_must_have_one_spatial_shape():
    with pytest.raises(pf.GeometryError, match=r"x\[1\] has shape \(48, 71\) and x\[0\] has shape"):
        pf.map_patches(pytest.fail, (IMAGE, MASK[:, 1:]), (16, 16))
    assert pf.map_patches(same, (1.0, 2.0, 3.0), 2).tolist() == [1, 2, 3]


@pytest.mark.parametrize("shape", [(101, 133), (10, 31)])
def test_a_halo_keeps_the_tiles_on_the_grid_of_a_network_that_pools(shape):
    def down_and_up(x):
        return x[..., ::2, ::2].repeat(2, -1).repeat(2, -2)

    x = random_values(shape, "float32")
    assert_same_bits(pf.map_patches(down_and_up, x, (32, 32), halo=4), down_and_up(x)[: shape[0], : shape[1]])


def test_an_axis_shorter_than_the_kernel_is_padded_to_suit_the_scale():
    x = random_values((22, 132), "float32")
    assert_same_bits(pf.map_patches(lambda t: t[:, ::2, ::2], x, (32, 32), scale=0.5), x[::2, ::2])


@pytest.mark.parametrize(
    ("fn", "options", "advice"),
    [
        (lambda t: np.moveaxis(t, 1, -1), {}, "move them to axis 1"),
        (lambda t: np.moveaxis(t, -1, 1), {"channels_last": True}, "move them last"),
        (lambda t: t[..., 1:-1, 1:-1].repeat(2, -1).repeat(2, -2), {}, "pass halo=1;"),
        (lambda t: t[..., 2:-2, 2:-2], {"halo": 1}, "pass halo=2;"),
    ],
)
def test_a_result_that_does_not_fit_is_told_what_would(fn, options, advice):
    with pytest.raises(pf.GeometryError, match=advice):
        pf.map_patches(fn, np.ones((5, 40, 7)), (16, 16), **options)


def test_a_pad_value_that_one_image_cannot_hold_names_it():
    with pytest.raises(pf.DTypeError, match=r"x\[1\], which is bool.*pad_value=\(-1024, 0\)"):
        pf.map_patches(pytest.fail, (IMAGE, IMAGE > 0), (16, 16), pad_mode="constant", pad_value=-1024)


@pytest.mark.parametrize("reduce", ["mean", "nearest", "max"])
def test_nan_is_not_stored_as_an_integer(reduce):
    x, out = np.full((20, 20), 7.4, np.float32), np.zeros((20, 20), np.int16)
    assert (pf.map_patches(same, x, 8, reduce=reduce, out=out) == 7).all()
    x[11, 3] = np.nan
    with pytest.raises(pf.DTypeError, match="holds NaN, which out of type int16 cannot"):
        pf.map_patches(same, x, 8, reduce=reduce, out=out)
    assert (out == 7).all()
