"""Dask arrays: lazy, for any chunking, with one machine's bits."""

import os
import random
import signal
import time
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from support import cases, tiles
from support.cases import examples, geometries, random_values
from support.effort import scaled
from support.kinds import Target
from support.memory import assert_same_bits

import patchfold as pf

dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")


def chunked(rng, values):
    """Unevenly, with an empty chunk now and then."""
    chunks, most = [], 40
    for size in values.shape[::-1]:
        cuts = sorted(rng.choices(range(size + 1), k=rng.randint(0, min(most - 1, 6))))
        chunks.insert(0, tuple(np.diff([0, *cuts, size]).tolist()))
        most //= len(cuts) + 1
    return da.from_array(values, tuple(chunks)) if values.size else da.from_array(values, -1)


def computed(lazy):
    """Each block must be what the array says it is."""
    blocks = dask.get(dict(lazy.dask), list(dask.core.flatten(lazy.__dask_keys__())))
    for index, block in zip(np.ndindex(lazy.numblocks), blocks, strict=True):
        assert block.shape == tuple(axis[at] for axis, at in zip(lazy.chunks, index, strict=True))
        assert block.dtype == lazy.dtype
    return lazy.compute(scheduler="sync")


def test_any_chunking_of_any_call():
    @examples(100)
    @given(geometries(4000))
    def check(case):
        rng, plan = random.Random(case.seed), pf.plan(case.shape, case.kernel, **case.options, pad_value=1)
        dtype, result, options = cases.fold_options(
            rng, case, [each for each in cases.FOLDABLE if each.isnative]
        )
        options |= {"accumulate": False, "dtype": result, "backend": "reference"}
        x, cols = random_values(plan.shape, dtype), random_values(plan.cols_shape, dtype)
        with dask.config.set({"array.chunk-size": rng.choice(["128MiB", "300B"])}):
            lazy = (
                plan.im2col(chunked(rng, x), backend="reference"),
                plan.col2im(chunked(rng, cols), **options),
            )
        assert_same_bits(computed(lazy[0]), plan.im2col(x, backend="reference"))
        assert_same_bits(computed(lazy[1]), plan.col2im(cols, **options), nans_alike=True)

    check()


@pytest.mark.parametrize("layout", ["columns", "rows", "patches"])
@pytest.mark.parametrize("pad_mode", cases.PAD_MODES)
@pytest.mark.sampled
def test_chunks_smaller_than_the_kernel_on_the_compiled_kernels(layout, pad_mode):
    x = random_values((1, 2, 31, 14), "float32")
    plan = pf.plan(x.shape, 5, stride=(1, 2), padding=2, layout=layout, pad_mode=pad_mode)
    cols = plan.im2col(da.from_array(x, (1, 1, 3, 4)))
    assert_same_bits(plan.col2im(cols).compute(), plan.col2im(plan.im2col(x)))


@pytest.mark.parametrize("seed", range(scaled(10)))
def test_map_patches_has_the_same_bits(seed):
    call = tiles.random_call(seed)
    lazy = pf.map_patches(
        call.fn, chunked(random.Random(seed), call.x), call.kernel, **call.options, batch_size=9
    )
    assert_same_bits(computed(lazy), pf.map_patches(call.fn, call.x, call.kernel, **call.options))


def test_cupy_chunks():
    Target("cuda", "cupy").required()
    import cupy

    x, options = random_values((2, 20, 30), "float32"), {"padding": 2, "pad_mode": "reflect"}

    def work(x):
        image = pf.col2im(pf.im2col(x, (3, 3), **options), x.shape, (3, 3), **options)
        return pf.map_patches(abs, image, (8, 8), **options, fill=0)

    assert_same_bits(work(da.from_array(cupy.asarray(x), 9, asarray=False)).compute().get(), work(x))


def test_nothing_is_read_until_asked_and_each_tile_is_computed_once():
    seen = []

    def fn(stack):
        seen.append(len(stack))
        return stack[:, None].repeat(2, -1)

    unread = da.ones((40, 40), chunks=5).map_blocks(pytest.fail, meta=np.empty((0, 0)))
    assert pf.col2im(pf.im2col(unread, 3), (40, 40), 3).shape == (40, 40)
    assert pf.map_patches(fn, unread, 16).shape == (1, 40, 80)
    assert seen == [1]
    pf.map_patches(fn, da.ones((40, 40), chunks=5), 16).compute(scheduler="sync")
    assert sum(seen) == 2 + 9


def pipeline(x, layout):
    plan = pf.plan(x.shape, 5, padding=2, pad_mode="reflect", layout=layout)
    return pf.map_patches(np.sin, plan.col2im(plan.im2col(x)), 16)


@pytest.mark.parametrize("layout", ["columns", "patches"])
def test_the_graph_is_linear_in_the_chunks(layout):
    def size(chunks):
        graph = pipeline(da.ones((32 * chunks,) * 2, chunks=32), layout).dask
        return sum(1 + len(needs) for needs in graph.get_all_dependencies().values()) / chunks**2

    assert size(24) < 1.25 * size(8)


def test_only_halos_leave_a_chunk():
    cols = pf.im2col(da.ones((64, 64), chunks=32), 3, padding=1, layout="patches")
    graph = dict(cols.dask)
    needs = dask.core.get_dependencies(graph, (cols.name, 0, 0, 0, 0))
    arrays = [each for each in dask.get(graph, list(needs)) if isinstance(each, np.ndarray)]
    assert sorted(each.size for each in arrays) == [4, 64, 64, 1024]


def test_calls_that_differ_do_not_share_keys():
    x = da.ones(4, chunks=2)
    cols = [pf.im2col(x, 1, padding=1, pad_value=zero) for zero in (0.0, -0.0)]
    assert [np.signbit(each[0, 0]) for each in dask.compute(*cols)] == [False, True]
    images = [pf.col2im(cols[0], 4, 1, padding=1, bias=bias) for bias in (1, 2)]
    mapped = [pf.map_patches(lambda t, by=by: t + by, x, 2) for by in (3, 4)]
    assert [each[0] for each in dask.compute(*images, *mapped)] == [2, 3, 4, 5]
    assert pf.im2col(x, 2).name == pf.im2col(x, 2).name


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: pf.im2col(x, 2, out=np.empty((2, 3))), "there is no out"),
        (lambda x: pf.im2col(np.ones(4), 2, out=x), "cannot be written"),
        (lambda x: pf.map_patches(abs, x, 2, out=np.empty(4)), "there is no out"),
        (lambda x: pf.map_patches(abs, np.ones(4), 2, out=x), "cannot be written"),
        (lambda x: pf.map_patches(abs, x, 2, progress=True), "TqdmCallback"),
        (lambda x: pf.im2col(x[x > 0], 2), "compute_chunk_sizes"),
        (lambda x: pf.plan(4, 2).im2col(x[x > 0]), "the plan is for"),
        (lambda x: pf.col2im(x[None], 9, 1), "9 windows were expected"),
        (lambda x: pf.col2im(x[None], 4, 1, bias=[1, 2]), "one value per channel"),
    ],
)
def test_errors_come_before_any_computing(call, message):
    with pytest.raises(pf.PatchfoldError, match=message):
        call(da.ones(4, chunks=2))


def test_a_cluster_gives_the_same_bits_even_if_a_worker_is_killed(tmp_path):
    distributed = pytest.importorskip("distributed")
    x, client_process = random_values((96, 128), "float32"), os.getpid()

    def dying(stack):
        """The worker that makes the sixth call is killed, with the chunks that it holds."""
        if os.getpid() != client_process:
            Path(tmp_path, f"call-{time.monotonic_ns()}").touch()
            if len(list(tmp_path.glob("call-*"))) >= 6 and not (tmp_path / "killed").exists():
                (tmp_path / "killed").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        return stack * stack[:, :1, :1]

    def work(x):
        plan = pf.plan(x.shape, 5, padding=2, layout="patches")
        return plan.col2im(plan.im2col(pf.map_patches(dying, plan.col2im(plan.im2col(x)), 16)))

    settings = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(**settings, local_directory=tmp_path) as cluster,
        distributed.Client(cluster),
    ):
        result = work(da.from_array(x, 32)).compute()
    assert (tmp_path / "killed").exists()
    assert_same_bits(result, work(x))
