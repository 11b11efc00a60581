"""`map_patches` on the lazy and labelled images of other libraries."""

import collections

import numpy as np
import pytest
from support.cases import random_values
from support.memory import assert_same_bits
from support.tiles import Chunked

import patchfold as pf

IMAGE = random_values((2, 50, 70), "float32")
TILE = (16, 16)


def uneven(stack):
    return stack + stack[(slice(None), *[slice(1)] * (stack.ndim - 1))]


def test_zarr_chunks_across_a_batch_axis_are_read_and_written_once():
    zarr, accesses = pytest.importorskip("zarr"), collections.Counter()

    class Counting(zarr.storage.MemoryStore):
        async def get(self, key, *args, **options):
            accesses["reads"] += key.startswith("c/")
            return await super().get(key, *args, **options)

        async def set(self, key, *args, **options):
            accesses["writes"] += key.startswith("c/")
            await super().set(key, *args, **options)

    values = random_values((32, 128, 128), "float32")
    x, out = (zarr.create_array(Counting(), shape=values.shape, dtype="f", chunks=(32, 64, 64)) for _ in "xy")
    x[...] = values
    accesses.clear()
    pf.map_patches(uneven, x, (32, 32), channels=False, out=out)
    assert accesses == {"reads": 4, "writes": 4}
    assert_same_bits(out[...], pf.map_patches(uneven, values, (32, 32), channels=False))


@pytest.mark.parametrize("pad_mode", ["reflect", "wrap"])
def test_unlike_chunks_and_padding_cost_no_second_access(pad_mode, short_bands):
    values = random_values((7, 2, 50, 70), "float32")
    x, out = Chunked(values, (2, 1, 5, 30)), Chunked(np.zeros_like(values), (3, 2, 7, 9))
    pf.map_patches(uneven, x, TILE, halo=2, pad_mode=pad_mode, out=out)
    assert {*x.reads.flat} == {*out.writes.flat} == {1}
    assert_same_bits(out.values, pf.map_patches(uneven, values, TILE, halo=2, pad_mode=pad_mode))


def test_a_region_reads_only_its_own_chunks():
    x = Chunked(IMAGE, (2, 10, 10))
    pf.map_patches(uneven, x, TILE, region=np.s_[17:20, 42:44])
    assert x.reads.sum() == x.reads[:, 1:3, 3:6].sum() == 6


@pytest.mark.parametrize("chunks", [None, (1, 9, 9)])
def test_netcdf_variables_of_packed_integers(tmp_path, chunks, short_bands):
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "x.nc", "w") as file:
        axes = [file.createDimension(axis, size) for axis, size in zip("cyx", IMAGE.shape, strict=True)]
        x, out = (file.createVariable(name, "i2", axes, chunksizes=chunks) for name in ("a", "b"))
        x.scale_factor = out.scale_factor = np.float32(0.25)
        x[:] = values = np.arange(IMAGE.size, dtype="f").reshape(IMAGE.shape) / 4
        assert_same_bits(pf.map_patches(uneven, x, TILE), pf.map_patches(uneven, values, TILE))
        assert pf.map_patches(np.negative, x, TILE, out=out) is out
        assert_same_bits(out[:].filled(), 0 - values)
        lazy = pytest.importorskip("dask.array").from_array(values, 30)
        assert not pf.map_patches(lambda t: t[0] - t[1], (lazy, x), TILE).compute().any()


@pytest.mark.parametrize("name", ["x.nii", "x.nii.gz"])
def test_nibabels_proxy_gives_scaled_values(tmp_path, name):
    nibabel = pytest.importorskip("nibabel")
    nibabel.save(nibabel.Nifti1Image(IMAGE, np.eye(4), dtype="i2"), tmp_path / name)
    proxy = nibabel.load(tmp_path / name).dataobj
    assert proxy.dtype == "i2"
    expected = pf.map_patches(uneven, np.asarray(proxy), TILE, region=np.s_[20:, 30:])
    assert_same_bits(pf.map_patches(uneven, proxy, TILE, region=np.s_[20:, 30:]), expected)
    with pytest.raises(pf.GeometryError, match="ArrayProxy, which cannot be written"):
        pf.map_patches(pytest.fail, IMAGE, TILE, out=proxy)


def test_a_tiled_tiff_to_a_mapped_one(tmp_path):
    tifffile, zarr = pytest.importorskip("tifffile"), pytest.importorskip("zarr")
    tifffile.imwrite(tmp_path / "x.tif", IMAGE, tile=(16, 32), compression="zlib", photometric="minisblack")
    out = tifffile.memmap(tmp_path / "y.tif", shape=IMAGE.shape, dtype="f", photometric="minisblack")
    with tifffile.TiffFile(tmp_path / "x.tif") as file:
        with pytest.raises(pf.DTypeError, match=r"zarr.open\(x.aszarr\(\)\)"):
            pf.map_patches(pytest.fail, file.series[0], TILE)
        pf.map_patches(uneven, zarr.open(file.series[0].aszarr()), TILE, out=out).flush()
    assert_same_bits(tifffile.imread(tmp_path / "y.tif"), pf.map_patches(uneven, IMAGE, TILE))


def test_slices_that_break_the_arrays_promise_are_refused():
    x = Chunked(IMAGE, IMAGE.shape)
    x.dtype = np.dtype("i2")
    with pytest.raises(pf.DTypeError, match=r"came as float32.*promise int16"):
        pf.map_patches(pytest.fail, x, TILE)
    x.hdu = "as in a FITS section, whose dtype is that of the stored integers"
    assert_same_bits(pf.map_patches(np.negative, x, TILE), -IMAGE)


@pytest.fixture
def scene():
    coords = {"band": ["red", "nir"], "y": np.arange(50) * 10, "x": np.arange(70) * 10, "time": 3}
    coords["height"] = ("y", "x"), IMAGE[0]
    return pytest.importorskip("xarray").DataArray(IMAGE, coords, ("band", "y", "x"), "scene", {"crs": 4326})


@pytest.mark.parametrize("held", ["memory", "dask", "file"])
def test_a_data_array_keeps_the_coordinates_that_still_hold(scene, held, tmp_path):
    xarray, x = pytest.importorskip("xarray"), scene
    if held == "dask":
        pytest.importorskip("dask.array")
        x = scene.chunk(30)
    if held == "file":
        pytest.importorskip("netCDF4")
        scene.to_netcdf(tmp_path / "x.nc")
        x = xarray.open_dataarray(tmp_path / "x.nc")

    def fn(stack):
        return {"same": stack, "one": stack[:, :1], "narrow": stack[:, 0, :, ::2], "score": stack[:, :, 0, 0]}

    result = pf.map_patches(
        fn, x, TILE, scale={"narrow": (1, 0.5)}, reduce={"score": "grid"}, region=np.s_[10:, :]
    )
    assert {each.chunks is not None for each in result.values()} == {held == "dask"}
    part = scene[:, 10:]
    xarray.testing.assert_identical(result["same"], part)
    xarray.testing.assert_identical(result["one"], part[:1].drop_vars("band"))
    xarray.testing.assert_identical(result["narrow"], part[0, :, ::2].drop_vars(["band", "x", "height"]))
    assert (result["score"].sizes, list(result["score"].coords)) == (
        {"y": 3, "x": 6, "result_0": 2},
        ["time"],
    )
    x.close()


def test_a_lazy_data_array_is_read_only_when_asked_and_once(scene):
    source = Chunked(IMAGE, (2, 25, 35))
    source.ndim = 3
    lazy = pytest.importorskip("dask.array").from_array(source, source.chunks, name=False, meta=IMAGE[:0])
    result = pf.map_patches(
        uneven, scene.copy(data=lazy).rename(None), TILE, finish=lambda piece: piece.argmax(0)
    )
    assert (result.name, result.dims, source.reads.sum()) == (None, ("y", "x"), 0)
    assert_same_bits(result.values, pf.map_patches(uneven, IMAGE, TILE).argmax(0))
    assert {*source.reads.flat} == {1}


def test_named_axes(scene):
    square = scene[0, :, :50]
    with pytest.raises(pf.GeometryError, match=r"where has dimensions \('x', 'y'\).*transpose it"):
        pf.map_patches(pytest.fail, square, TILE, where=square.T > 0, fill=0)
    added = pf.map_patches(lambda t: t[..., None], square, TILE, channels_last=True, where=square > 0, fill=0)
    assert added.dims == ("y", "x", "channel")


def test_a_meta_tensor_keeps_its_metadata_and_its_place_in_the_world(device):
    torch, data = pytest.importorskip("torch"), pytest.importorskip("monai.data")
    affine = torch.tensor([[2.0, 0, 0, 100], [0, 3, 0, 200], [0, 0, 1, 0], [0, 0, 0, 1]], dtype=torch.float64)
    x = data.MetaTensor(torch.from_numpy(IMAGE).to(device), affine, {"patient": 7}, [{"class": "Flip"}])
    result = pf.map_patches(torch.neg, x, TILE)
    assert (type(result), result.meta["patient"], result.applied_operations) == (
        type(x),
        7,
        [{"class": "Flip"}],
    )
    assert torch.equal(result.as_tensor(), -x.as_tensor())
    assert torch.equal(result.affine, affine)
    half = pf.map_patches(lambda t: t[..., ::2, ::2], x, TILE, scale=0.5, region=np.s_[10:, :])
    assert half.affine[:2].tolist() == [[4, 0, 0, 121], [0, 6, 0, 201.5]]
    assert x.affine[0].tolist() == [2, 0, 0, 100]
