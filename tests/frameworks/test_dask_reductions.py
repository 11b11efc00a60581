"""reduce_windows of Dask arrays: lazy, for any chunking, from halos alone."""

import random

import numpy as np
import pytest
from support import cases
from support.cases import random_values
from support.effort import scaled
from support.memory import assert_same_bits

import patchfold as pf

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

PAD_MODES = [*cases.PAD_MODES, "ignore"]
SELECTIONS = ["min", "max", "median", 0, -1]


def chunked(rng, values):
    """Unevenly, with an empty chunk now and then."""
    cuts = (sorted(rng.choices(range(size + 1), k=rng.randint(0, 2))) for size in values.shape)
    chunks = (np.diff([0, *marks, size]).tolist() for marks, size in zip(cuts, values.shape, strict=True))
    return da.from_array(values, tuple(map(tuple, chunks)))


def computed(lazy):
    """Each block must be what the array says it is."""
    blocks = dask.get(dict(lazy.dask), list(dask.core.flatten(lazy.__dask_keys__())))
    result = np.empty(lazy.shape, lazy.dtype)
    for place, block in zip(da.core.slices_from_chunks(lazy.chunks), blocks, strict=True):
        assert (block.shape, block.dtype) == (result[place].shape, lazy.dtype)
        result[place] = block
    return result


def random_call(rng):
    """Some windows are larger than the image, and some lie wholly in the padding."""
    rank, channels, last = rng.choice([1, 2, 2, 3]), rng.random() < 0.7, rng.random() < 0.5
    spatial, kernel, stride, dilation = (
        tuple(rng.randint(1, most) for _ in range(rank)) for most in (12, 4, 3, 3)
    )
    batch, own = rng.choice([(), (3,)]) if rank < 3 else (), (2,) * channels
    shape = (*batch, *spatial, *own) if last else (*batch, *own, *spatial)
    pairs = [
        (rng.randint(0, 6), (k - 1) * d + rng.randint(0, 3)) for k, d in zip(kernel, dilation, strict=True)
    ]
    footprint = random_values(kernel, bool, rng.randrange(99))
    return (random_values(shape, "float64"), kernel), {
        "stride": stride,
        "dilation": dilation,
        "padding": rng.choice(["same", "cover", pairs]),
        "footprint": footprint if footprint.any() and rng.random() < 0.4 else None,
        "skip_nan": rng.random() < 0.3,
        "channels": channels,
        "channels_last": channels and last,
    }


@pytest.mark.parametrize("pad_mode", PAD_MODES)
def test_any_chunking_of_any_call(pad_mode):
    for seed in range(scaled(15)):
        rng = random.Random(f"{pad_mode} {seed}")
        (x, kernel), options = random_call(rng)
        x[random_values(x.shape, "uint8", seed) < 8] = np.nan
        options |= {"pad_mode": pad_mode, "pad_value": 1.5 * (pad_mode == "constant"), "backend": "reference"}
        reduce = rng.choice([*SELECTIONS, "sum", "mean", "var", "std"])
        result = computed(pf.reduce_windows(chunked(rng, x), kernel, reduce, **options))
        expected = pf.reduce_windows(x, kernel, reduce, **options)
        if reduce in SELECTIONS:
            assert_same_bits(result, expected, nans_alike=True)
        else:
            np.testing.assert_allclose(result, expected, rtol=1e-10, atol=1e-10, strict=True)


@pytest.mark.parametrize(("reduce", "pad_mode"), [("median", "wrap"), ("max", "ignore"), ("sum", "constant")])
def test_chunks_smaller_than_the_kernel_on_the_compiled_kernels(reduce, pad_mode):
    x = random_values((8, 12), "int16")
    lazy = pf.reduce_windows(da.from_array(x, (2, 12)), (5, 3), reduce, pad_mode=pad_mode)
    assert_same_bits(
        lazy.compute(), pf.reduce_windows(x, (5, 3), reduce, pad_mode=pad_mode, backend="reference")
    )


@pytest.mark.parametrize("reduce", ["max", "sum", "mean", "std"])
@pytest.mark.parametrize("dtype", ["uint8", ">i2", "float16"])
def test_the_type_is_known_beforehand(reduce, dtype):
    x = np.arange(7).astype(dtype)
    lazy = pf.reduce_windows(da.from_array(x, 3), 3, reduce, backend="reference")
    assert_same_bits(computed(lazy), pf.reduce_windows(x, 3, reduce, backend="reference"))


@pytest.mark.parametrize("pad_mode", ["constant", "ignore"])
def test_empty_arrays(pad_mode):
    options = {"padding": 2, "pad_mode": pad_mode, "backend": "reference"}
    for x in (np.ones((0, 2, 5)), np.ones((3, 0, 5))):
        lazy = pf.reduce_windows(da.from_array(x, -1), (3,), "mean", **options)
        assert_same_bits(computed(lazy), pf.reduce_windows(x, (3,), "mean", **options), nans_alike=True)


@pytest.mark.parametrize("pad_mode", ["constant", "ignore"])
@pytest.mark.parametrize(("stride", "padding"), [(1, (5, 5)), (4, (4, 9)), (20, (5, 0))])
def test_blocks_that_see_only_padding(stride, padding, pad_mode):
    x, options = (
        np.arange(3.0),
        {
            "stride": stride,
            "padding": [padding],
            "pad_mode": pad_mode,
            "pad_value": -(pad_mode == "constant"),
        },
    )
    lazy = pf.reduce_windows(da.from_array(x, ((0, 1, 2, 0),)), 2, "max", **options, backend="reference")
    expected = pf.reduce_windows(x, 2, "max", **options, backend="reference")
    assert_same_bits(computed(lazy), expected, nans_alike=True)


@pytest.mark.parametrize("kernel", [(3, 4), (25, 2)])
def test_nothing_is_read_until_asked_and_a_filter_keeps_the_chunks(kernel):
    x = da.ones((3, 40, 30), chunks=((2, 1), (7, 20, 13), 9)).map_blocks(
        pytest.fail, meta=np.empty((0, 0, 0))
    )
    assert pf.reduce_windows(x, kernel, "median", dilation=(1, 3)).chunks == x.chunks


@pytest.mark.parametrize("pad_mode", PAD_MODES)
def test_only_halos_leave_a_chunk(pad_mode):
    lazy = pf.reduce_windows(da.ones((96, 96), chunks=32), 5, "max", pad_mode=pad_mode)
    graph = dict(lazy.dask)
    needs = dask.core.get_dependencies(graph, (lazy.name, 0, 0))
    sizes = sorted(each.size for each in dask.get(graph, list(needs)) if isinstance(each, np.ndarray))
    assert sizes == ([4] * 4 + [64] * 4 + [1024] if pad_mode == "wrap" else [4, 64, 64, 1024])


def test_calls_that_differ_do_not_share_keys():
    def name(reduce="max", **options):
        return pf.reduce_windows(da.ones(6, chunks=2), 3, reduce, **options).name

    names = [name(), name("min"), name(1), name(skip_nan=True), name(pad_mode="ignore")]
    names += [name(pad_mode="constant", pad_value=zero) for zero in (0.0, -0.0)]
    names += [name(footprint=np.array(taps, bool)) for taps in ([1, 0, 1], [0, 1, 1])]
    assert len(set(names)) == len(names)
    assert name() == name()


def test_a_footprint_may_change_before_the_graph_runs():
    footprint = np.array([True, False, True])
    lazy = pf.reduce_windows(da.ones(4, chunks=2), 3, "sum", footprint=footprint, backend="reference")
    footprint[:] = True
    assert computed(lazy).tolist() == [2, 2, 2, 2]


def test_errors_come_before_anything_is_computed():
    x = da.ones(6, chunks=2, dtype=int)
    with pytest.raises(pf.GeometryError, match="there is no out"):
        pf.reduce_windows(x, 3, "max", out=np.empty(6, int))
    with pytest.raises(pf.GeometryError, match="no window fits"):
        pf.reduce_windows(x, 7, "max", padding="valid")
    with pytest.raises(pf.GeometryError, match="no tap on the image"):
        pf.reduce_windows(x, 3, "max", padding=3, pad_mode="ignore")
