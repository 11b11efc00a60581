"""im2col of listed windows from images that are not in memory."""

import functools

import numpy as np
import pytest
from support import cases
from support.memory import assert_same_bits

import patchfold as pf

da, zarr = pytest.importorskip("dask.array"), pytest.importorskip("zarr")

X = np.random.default_rng(0).standard_normal((2, 3, 9, 11)).astype("f4")
AT = np.array([[1, 2], [-2, 4], [7, 9], [1, 2], [-30, 41], [2**62, 0]])
FORMS = [AT, np.stack([AT, AT[::-1]]), np.insert(AT, 0, [1, 0, 1, 2, 0, 1], 1), AT[:0]]


class Sliced:
    """Has no chunks."""

    shape, dtype, ndim = X.shape, X.dtype, X.ndim

    def __getitem__(self, key):
        return X[key]


@pytest.mark.parametrize("at", FORMS)
@pytest.mark.parametrize(
    "options",
    [
        {"layout": "patches", "pad_value": 3},
        {"layout": "patches", "channels_last": True, "pad_mode": "edge"},
        {"layout": "rows", "channels_last": True, "flip": True, "append_ones": True},
        *({"pad_mode": mode, "dilation": (2, 1)} for mode in cases.PAD_MODES),
    ],
)
def test_the_result_is_that_of_the_image_in_memory(at, options):
    expected = pf.im2col(X, (3, 2), at=at, **options, backend="reference")
    for image in (zarr.array(X, chunks=(1, 2, 4, 3)), Sliced()):
        assert_same_bits(pf.im2col(image, (3, 2), at=at, **options), expected)
    assert_same_bits(pf.im2col(da.from_array(X, (1, 2, 4, 3)), (3, 2), at=at, **options).compute(), expected)


READ = []


class Counting(zarr.storage.WrapperStore):
    async def get(self, key, *arguments, **more):
        READ.append(key)
        return await super().get(key, *arguments, **more)


@pytest.mark.parametrize("wrap", [lambda array: array, da.from_zarr])
def test_only_the_chunks_under_the_windows_are_read_and_each_once(wrap):
    store = Counting(zarr.storage.MemoryStore())
    image = wrap(zarr.create_array(store, data=np.ones((40, 40)), chunks=(10, 10)))
    READ.clear()
    patches = pf.im2col(image, 3, at=[[1, 1], [31, 18], [5, 5], [-9, 0]], layout="patches")
    assert np.asarray(patches).sum() == 27
    assert sorted(READ) == ["c/0/0", "c/3/1", "c/3/2"]


def test_out_and_errors():
    image, out = zarr.array(X), np.zeros((2, 12, 6), "f4")
    assert pf.im2col(image, 2, at=AT, out=out) is out
    assert_same_bits(out, pf.im2col(X, 2, at=AT))
    with pytest.raises(pf.GeometryError, match="out must be a NumPy array of shape"):
        pf.im2col(image, 2, at=AT, out=out[1:])
    with pytest.raises(pf.DTypeError, match="round it"):
        pf.im2col(image, 2, at=AT / 2)
    with pytest.raises(pf.BackendError, match="with at or window_weights does not take Dask arrays"):
        pf.col2im(da.from_array(out), X.shape, 2, at=AT)


@pytest.mark.parametrize("library", ["zarr", "h5py"])
@pytest.mark.parametrize("at", [None, AT])
def test_an_out_in_storage_is_refused_with_a_remedy(library, at, tmp_path):
    def stored(values):
        if library == "zarr":
            return zarr.array(values)
        return pytest.importorskip("h5py").File(tmp_path / "a", "a").create_dataset(None, data=values)

    cols = pf.im2col(X, 3, at=at)
    for call in (
        functools.partial(pf.im2col, X, 3, at=at),
        functools.partial(pf.im2col, stored(X), 3, at=at),
        functools.partial(pf.col2im, cols, X.shape, 3, at=at),
    ):
        result = call()
        out = stored(np.zeros_like(result))
        with pytest.raises(pf.DTypeError, match=rf"out is {library}'s .* by slices.*out\[\.\.\.\] = result"):
            call(out=out)
        assert not out[...].any()
        out[...] = result
        assert_same_bits(out[...], result)
