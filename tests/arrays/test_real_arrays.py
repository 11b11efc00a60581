"""Images as users have them: photographs, masked variables, labelled arrays, and holders of one."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from support.cases import random_values
from support.memory import assert_same_bits

import patchfold as pf
from patchfold import compat
from patchfold.composite.tiling import storage

RED = np.zeros((200, 300, 3), np.uint8) + np.uint8([255, 0, 0])
IMAGE = random_values((40, 50), "float32")
CALLS = {
    "map_patches": lambda x: pf.map_patches(same, x, (2, 2)),
    "im2col": lambda x: pf.im2col(x, (2, 2)),
    "col2im": lambda x: pf.col2im(x, (2, 3), (2, 2)),
    "weights": lambda x: pf.col2im(np.ones((8, 1)), (4, 2), (4, 2), weights=x),
    "conv": lambda x: pf.conv(x, np.ones((1, 4, 2))),
    "compat": lambda x: compat.extract_patches_2d(x, (2, 2)),
}


def same(stack):
    return stack


def swapped(stack):
    return stack[..., ::-1]


def test_a_photograph_is_not_tiled_along_its_colours():
    for x in (RED, RED[None], RED[..., :1], np.dstack([RED, RED[..., 0]])):
        with pytest.raises(pf.GeometryError, match="pass channels_last=True"):
            pf.map_patches(pytest.fail, x, (64, 64))
    assert_same_bits(pf.map_patches(swapped, RED, (64, 64), channels_last=True), swapped(RED))
    assert_same_bits(pf.map_patches(same, RED[:5], (64, 64), channels_last=False), RED[:5])


def test_a_pil_image_has_its_channels_last():
    picture = pytest.importorskip("PIL.Image").fromarray(RED)
    assert_same_bits(pf.map_patches(swapped, picture, (64, 64)), swapped(RED))
    darker = pf.map_patches(
        lambda t: np.minimum(t[0], t[1][..., None]), (picture, picture.convert("L")), (64, 64)
    )
    assert_same_bits(darker, np.minimum(RED, 76))
    assert_same_bits(
        pf.im2col(picture, (2, 2), channels_last=True), pf.im2col(RED, (2, 2), channels_last=True)
    )
    with pytest.raises(pf.GeometryError, match=r"PIL image.*channels_last=True"):
        pf.im2col(picture, (2, 2))


@pytest.mark.parametrize("name", CALLS)
def test_masked_elements_are_refused_wherever_they_hide(name, tmp_path):
    masked = np.ma.masked_equal(np.arange(8.0).reshape(4, 2), 3)
    with pytest.importorskip("netCDF4").Dataset(tmp_path / "x.nc", "w") as file:
        axes = [file.createDimension(axis, size) for axis, size in zip("yx", (4, 2), strict=True)]
        holed, whole = (file.createVariable(each, "f8", axes) for each in ("holed", "whole"))
        holed[:], whole[:] = masked, masked.data
        for x in (masked, holed, list(masked), [list(row) for row in masked]):
            with pytest.raises(pf.DTypeError, match=r"masked elements.*\.filled"):
                CALLS[name](x)
        assert_same_bits(CALLS[name](whole), CALLS[name](masked.data))


@pytest.mark.parametrize("name", ["map_patches", "im2col", "col2im"])
def test_masked_chunks_are_refused(name):
    da = pytest.importorskip("dask.array")
    values = np.arange(8.0).reshape(4, 2)
    mixed = da.from_array(values, 2).map_blocks(
        lambda x: np.ma.masked_equal(x, 7) if x.max() > 3 else x, dtype=float
    )
    with pytest.raises(pf.DTypeError, match="masked elements"):
        CALLS[name](mixed).compute()
    assert_same_bits(
        CALLS[name](da.ma.masked_equal(da.from_array(values, 2), 9)).compute(), CALLS[name](values)
    )


def test_a_stored_array_that_reads_as_masked_is_refused():
    class Stored:
        shape, dtype, chunks = IMAGE.shape, IMAGE.dtype, None

        def __getitem__(self, index):
            return np.ma.masked_less(IMAGE, 0)[index]

    with pytest.raises(pf.DTypeError, match="masked elements"):
        pf.map_patches(same, Stored(), 8)


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("chunks", ["auto", None])
def test_an_out_that_would_not_be_stored_is_refused(tmp_path, chunks):
    xarray = pytest.importorskip("xarray")
    xarray.Dataset({"v": (("y", "x"), IMAGE)}).to_zarr(tmp_path / "x.zarr")
    with pytest.raises(pf.GeometryError, match="never stored; pass the Zarr or HDF5 array itself"):
        pf.map_patches(pytest.fail, IMAGE, 8, out=xarray.open_zarr(tmp_path / "x.zarr", chunks=chunks).v)
    out = xarray.DataArray(np.zeros_like(IMAGE))
    assert_same_bits(pf.map_patches(same, IMAGE, 8, out=out).values, IMAGE)
    with pytest.raises(pf.GeometryError, match="out overlaps x"):
        pf.map_patches(pytest.fail, out.values, 8, out=out)


@pytest.mark.parametrize("failure", [KeyError, KeyboardInterrupt])
@pytest.mark.parametrize("kind", ["zarr", "numpy"])
def test_the_finished_rows_are_written_when_the_function_fails(failure, kind):
    x, calls = 1 + abs(random_values((176, 176), "float32")), iter(range(121))
    shape = {"shape": x.shape, "dtype": "f", "chunks": (16, 16), "shards": x.shape}
    out = pytest.importorskip("zarr").create_array({}, **shape) if kind == "zarr" else np.zeros_like(x)

    def fn(stack):
        if next(calls) == 116:
            raise failure
        return stack

    with pytest.raises(failure):
        pf.map_patches(fn, x, 16, stride=16, batch_size=1, out=out)
    assert_same_bits(out[:160], x[:160])
    assert not out[160:].any()


def test_a_failure_at_the_start_of_an_image_leaves_the_earlier_ones_whole():
    x = np.stack([IMAGE, np.full_like(IMAGE, np.nan)])[:, None]
    out = np.zeros_like(x)
    with pytest.raises(ValueError, match="NaN"):
        pf.map_patches(np.asarray_chkfinite, x, 16, batch_size=1, out=out)
    assert_same_bits(out[0], x[0])


class Rectilinear:
    """As a Zarr array whose chunks have unequal sizes. It records the rows that are read or written."""

    write_chunk_sizes = (7, 20, 13), (50,)

    def __init__(self, values):
        self.values, self.shape, self.dtype, self.rows = values, values.shape, values.dtype, []

    @property
    def chunks(self):
        raise NotImplementedError

    shards = chunks

    def __getitem__(self, index):
        self.rows.append((index[0].start, index[0].stop))
        return self.values[index]

    def __setitem__(self, index, values):
        self[index][...] = values


def test_chunks_of_unequal_sizes(monkeypatch):
    monkeypatch.setattr(storage, "_LEAST_BYTES", 1)
    x, out = Rectilinear(IMAGE), Rectilinear(np.zeros_like(IMAGE))
    assert_same_bits(pf.map_patches(same, x, 8, out=out).values, IMAGE)
    assert x.rows == out.rows == [(0, 7), (7, 27), (27, 40)]


def test_dask_with_query_planning():
    pytest.importorskip("dask.array")
    program = """
import dask.array as da, numpy as np, patchfold as pf
def work(x):
    image = pf.col2im(pf.im2col(x, 3, padding=1), x.shape, 3, padding=1)
    return pf.map_patches(lambda t: (t[0] + t[1], -t[0]), (image, x), 8)[0][2:] + 1
x = np.arange(600.0).reshape(20, 30)
lazy = work(da.from_array(x[::-1], 7)[::-1].rechunk(9))
print(hasattr(lazy, "expr"), np.array_equal(lazy.compute(), work(x)))
"""
    environment = os.environ | {"DASK_ARRAY__QUERY_PLANNING": "True"}
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True, env=environment) == "True True\n"
    )


@pytest.mark.parametrize("name", ["map_patches", "im2col", "conv"])
def test_what_only_holds_an_array_is_told_how_to_give_it(name):
    zarr, nibabel, sparse = map(pytest.importorskip, ("zarr", "nibabel", "scipy.sparse"))
    group = zarr.group()
    group["a"] = IMAGE
    raster = type("DatasetReader", (), {"shape": (4, 4), "read": None, "read_masks": None})()
    for holder, advice in [
        (group, r"is a Group, which holds arrays by name; pass one of them, such as x\[name\]"),
        (nibabel.Nifti1Image(IMAGE, np.eye(4)), r"pass x.get_fdata\(\)"),
        (raster, r"pass x.read\(\)"),
        (sparse.csr_array(IMAGE), r"pass x.toarray\(\)"),
        (Path("x.tif"), "load the image first"),
    ]:
        with pytest.raises(pf.DTypeError, match=advice):
            CALLS[name](holder)


def test_gradients_are_refused_with_the_remedy():
    torch = pytest.importorskip("torch")
    model, x = torch.nn.Conv2d(1, 1, 1), torch.ones(1, 20, 20)
    with pytest.raises(pf.BackendError, match=r"result of fn needs a gradient.*under torch.no_grad\(\)"):
        pf.map_patches(model, x, (8, 8))
    with pytest.raises(pf.BackendError, match=r"pass x.detach\(\)"):
        pf.map_patches(pytest.fail, x.requires_grad_(), (8, 8))
