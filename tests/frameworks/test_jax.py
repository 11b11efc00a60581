"""JAX's transformations, on whichever device is its default."""

import functools
import os
import random
import re
import subprocess
import sys
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from support import cases, layers
from support.cases import PAD_MODES, examples, geometries, random_values
from support.memory import assert_same_bits
from support.processes import run_alone

import patchfold as pf
from patchfold import devices
from patchfold.core.protocols import Status
from patchfold.runtime.arguments import is_out_of_reach

jax = pytest.importorskip("jax")

from jax.test_util import check_grads  # noqa: E402

from patchfold.arrays.jax import device_of  # noqa: E402
from patchfold.frameworks.jax import kernels  # noqa: E402

jnp = jax.numpy


@pytest.fixture
def wide():
    with jax.enable_x64(True):
        yield


def normal(shape, dtype="float64"):
    return jnp.asarray(np.random.default_rng(len(shape)).standard_normal(shape), dtype)


def test_jit_gives_the_references_bits(wide):
    types = [dtype for dtype in cases.FOLDABLE if dtype.isnative]

    @examples(15)
    @given(geometries(5000))
    def check(case):
        rng, plan = random.Random(case.seed), pf.plan(case.shape, case.kernel, **case.options, pad_value=1)
        dtype, result, options = cases.fold_options(rng, case, types)
        options = {**options, "accumulate": False, "dtype": result}
        x, cols = random_values(plan.shape, dtype), random_values(plan.cols_shape, dtype)
        assert_same_bits(np.asarray(jax.jit(plan.im2col)(x)), plan.im2col(x, backend="reference"))
        image = jax.jit(functools.partial(plan.col2im, **options))(cols)
        assert_same_bits(
            np.asarray(image), plan.col2im(cols, **options, backend="reference"), nans_alike=True
        )

    check()


def gpu(build):
    return SimpleNamespace(
        platform="gpu", client=SimpleNamespace(platform_version=build), local_hardware_id=0
    )


def lowered(platform, **options):
    def round_trip(x):
        return pf.col2im(pf.im2col(x, 3, **options), x.shape, 3, **options)

    return jax.jit(round_trip).trace(jnp.ones((5, 5))).lower(lowering_platforms=(platform,)).as_text()


@pytest.mark.parametrize("usable", [True, False])
def test_platforms_with_a_backend_run_the_kernels_and_others_plain_jax(monkeypatch, usable):
    monkeypatch.setattr(jax, "local_devices", lambda backend: [gpu("PJRT C API\ncuda 13000")])
    monkeypatch.setattr(devices, "reaches", lambda device: usable)
    for platform, calls in [("cpu", 2), ("cuda", 2 * usable), ("rocm", 0), ("tpu", 0)]:
        assert lowered(platform).count("custom_call") == calls
    assert [device_of(gpu(build)).kind for build in ("cuda 13000", "rocm 60400")] == ["cuda", "rocm"]


def test_a_named_backend_is_not_replaced(monkeypatch):
    monkeypatch.setattr(devices.load("cuda"), "status", lambda: Status(False, "no cuda-bindings"))
    with pytest.raises(pf.BackendError, match="unavailable: no cuda-bindings"):
        lowered("cuda", backend="cuda")
    with pytest.raises(pf.BackendError, match="cannot reach an array on rocm"):
        lowered("rocm", backend="cuda")


def test_only_an_array_with_values_can_be_out_of_reach(monkeypatch):
    x = jax.device_put(np.ones(3), jax.devices("cpu")[0])
    assert not is_out_of_reach(x)
    monkeypatch.setattr(devices, "reaches", lambda device: False)
    assert is_out_of_reach(x)
    assert not jax.jit(is_out_of_reach)(x)


def test_an_old_jax_is_told_the_version_needed():
    program = "import jax, patchfold; jax.__version__ = '0.5.3'; patchfold.im2col(jax.numpy.ones(3), 2)"
    error = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "BackendError: patchfold needs jax 0.6.2 or later, but 0.5.3 is installed" in error


def test_the_plain_lowering_agrees_with_the_reference(wide, monkeypatch):
    monkeypatch.setattr(kernels, "AVAILABLE", False)
    monkeypatch.setattr(kernels, "staged", pytest.fail)
    types = [np.dtype(name) for name in ("float32", "float64", "int32", "uint8", "complex64")]

    @examples(10)
    @given(geometries(2000))
    def check(case):
        rng, plan = random.Random(case.seed), pf.plan(case.shape, case.kernel, **case.options, pad_value=3)
        dtype, result, options = cases.fold_options(rng, case, types)
        options = {name: options[name] for name in ("reduce", "saturate", "fill")} | {"dtype": result}
        x, cols = (
            np.random.default_rng(1).integers(0, 99, s).astype(dtype) for s in (plan.shape, plan.cols_shape)
        )
        ours = jax.jit(lambda x, cols: (plan.im2col(x), plan.col2im(cols, **options)))(x, cols)
        np.testing.assert_array_equal(ours[0], plan.im2col(x, backend="reference"), strict=True)
        # XLA may divide by way of a reciprocal, which moves a tie that is rounded to an integer.
        slack = int(result.kind in "iu" and dtype.kind == "f" and options["reduce"] in ("mean", "wola"))
        np.testing.assert_allclose(ours[1], plan.col2im(cols, **options, backend="reference"), 1e-5, slack)

    check()


def test_an_exported_function_is_serialised_run_and_differentiated():
    x, unfold = normal((2, 2, 4, 4), "float32"), jax.jit(lambda x: pf.im2col(x, 3))
    cols = unfold(x)  # The program that calls a kernel must not be taken from a cache.
    loaded = jax.export.deserialize(jax.export.export(unfold)(x).serialize(vjp_order=1))
    np.testing.assert_array_equal(loaded.call(x), cols)
    gradient = jax.grad(lambda x: loaded.call(x).sum())(x)
    np.testing.assert_array_equal(gradient, pf.col2im(np.ones(cols.shape), x.shape, 3))


@pytest.mark.parametrize("kernels_run", [True, False])
def test_a_mean_of_nothing_is_refused_or_nan_but_never_zero(monkeypatch, kernels_run):
    monkeypatch.setattr(kernels, "AVAILABLE", kernels_run)
    jax.clear_caches()

    def mean(cols, weights, **options):
        return pf.col2im(cols, 3, 2, reduce="mean", weights=weights, **options)

    cols, weights = jnp.ones((2, 2)), jax.device_put(np.float32([1, 0]), jax.devices("cpu")[0])
    for known in (weights, [1, 0], np.asarray(weights)):
        with pytest.raises(pf.GeometryError, match="only under weights of 0"):
            jax.eval_shape(functools.partial(mean, weights=known), cols)
    np.testing.assert_array_equal(jax.jit(mean)(cols, np.asarray(weights)), [1, 1, np.nan])
    assert jax.jit(functools.partial(mean, fill=0))(cols, np.asarray(weights)).tolist() == [1, 1, 0]
    any_batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 1"), jnp.float32)
    with pytest.raises(pf.GeometryError, match="beyond every window"):
        jax.eval_shape(lambda c: pf.col2im(c, (c.shape[0], 1, 3), (2,), stride=2, reduce="max"), any_batch)
    jax.clear_caches()


def test_an_exported_function_of_any_batch():
    def function(x):
        return pf.col2im(pf.im2col(x, 2), x.shape, 2, reduce="max")

    argument = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2, 4, 4"), jnp.float32)
    exported, x = jax.export.export(jax.jit(function))(argument), normal((3, 2, 4, 4), "float32")
    np.testing.assert_array_equal(exported.call(x), x)


@pytest.mark.parametrize(
    ("pad_mode", "layout"), list(zip(PAD_MODES, ["rows", "columns", "patches"] * 2, strict=False))
)
def test_derivatives_of_the_two_operations(wide, pad_mode, layout):
    options = {"stride": (2, 1), "padding": ((1, 3), 1), "pad_value": 7, "append_ones": layout == "rows"}
    plan = pf.plan((2, 2, 3, 4), 2, pad_mode=pad_mode, layout=layout, **options)
    check_grads(jax.jit(lambda x: plan.im2col(x) ** 2), (normal(plan.shape),), order=2)
    how = {"constant": {"reduce": "wola", "weights": "hann"}, "edge": {"reduce": "mean"}}.get(pad_mode, {})
    fold = jax.jit(lambda cols, bias: plan.col2im(cols, bias=bias, **how) ** 2)
    check_grads(fold, (normal(plan.cols_shape), normal((2,))), order=2)


def test_derivatives_of_one_input_and_of_complex_numbers(wide):
    counts = jnp.ones((12, 9), jnp.int32)
    check_grads(lambda b: pf.col2im(counts, (3, 4, 4), (2, 2), bias=b, dtype=float), (normal((3,)),), order=1)
    check_grads(lambda c: pf.col2im(c, 4, 2, dtype=complex, weights=[1, 2]) * 1j, (normal((2, 3)),), order=1)
    check_grads(lambda x: pf.im2col(x * (1 + 2j), 2), (normal((4,), "complex128"),), order=1)


@pytest.mark.parametrize("case", layers.ALL, ids=layers.name_of)
def test_convolutions(wide, case):
    name, variant, x, weight, options = case
    function = functools.partial(getattr(pf, name), **options)
    arrays = [normal(shape) for shape in (x, weight, (layers.filters(case),))]
    if variant == "pieces":
        with pytest.raises(pf.GeometryError, match="makes all the columns at once"):
            jax.jit(function)(*arrays)
        return
    np.testing.assert_allclose(
        jax.jit(function)(*arrays), function(*map(np.asarray, arrays)), atol=1e-12, strict=True
    )
    if variant in ("strided", "surplus"):
        check_grads(jax.jit(function), arrays, order=1)


def test_pack_weights():
    weight, bias = normal((3, 2, 4, 5), "float32"), normal((3,), "float32")
    pack = functools.partial(pf.pack_weights, channels_last=True)
    assert_same_bits(np.asarray(jax.jit(pack)(weight, bias)), pack(np.asarray(weight), np.asarray(bias)))


def test_vmap_and_scan():
    signals, biases = normal((9, 4), "float32"), normal((4,), "float32")
    cols = jax.vmap(lambda signal: pf.im2col(signal, 3), 1)(signals)
    np.testing.assert_array_equal(cols, pf.im2col(np.asarray(signals).T, (3,), channels=False))

    def fold(cols, bias):
        return pf.col2im(cols, 9, 3, reduce="mean", bias=bias)

    looped = np.stack([fold(*pair) for pair in zip(cols, biases, strict=True)])
    np.testing.assert_array_equal(jax.vmap(fold)(cols, biases), looped)
    np.testing.assert_array_equal(
        jax.lax.scan(lambda _, pair: (0, fold(*pair)), 0, (cols, biases))[1], looped
    )
    np.testing.assert_array_equal(jax.vmap(fold, (0, None))(cols, biases[2])[2], looped[2])


@pytest.mark.parametrize("wrap", [lambda function: function, jax.jit])
def test_integers_are_as_wide_as_jax_is_set_to(wrap):
    fold = wrap(lambda cols: pf.col2im(cols, 3, 2))
    for x64, dtype in [(False, jnp.uint32), (True, jnp.uint64)]:
        with jax.enable_x64(x64):
            image = fold(jnp.full((2, 2), 200, jnp.uint8))
        assert (image.dtype, image.tolist()) == (dtype, [200, 400, 200])


def test_the_cache_of_programs_tells_the_zeros_apart():
    x = jnp.ones(2, ml_dtypes.bfloat16)
    padded = jax.vmap(lambda x: [pf.im2col(x, 1, padding=1, pad_value=zero) for zero in (0.0, -0.0)])(x[None])
    assert [bool(jnp.signbit(each[0, 0, 0])) for each in padded] == [False, True]


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: pf.im2col(x, 9), pf.GeometryError, "no window fits"),
        (lambda x: pf.im2col(x, 2, out=x), pf.GeometryError, "immutable"),
        (lambda x: pf.im2col(x, 2, pad_value=x[0]), pf.DTypeError, "one number"),
        (lambda x: pf.im2col(x, 2, backend="tpu"), pf.BackendError, "not known"),
        (lambda x: pf.col2im(x, 9, 4), pf.GeometryError, "6 windows were expected"),
        (lambda x: pf.col2im(x, 7, 4, bias=x[0]), pf.GeometryError, "one value per channel"),
    ],
)
def test_errors_come_while_tracing(function, error, message):
    with pytest.raises(error, match=message):
        jax.eval_shape(function, jnp.ones((4, 4)))


def test_the_debugging_modes():
    with jax.disable_jit():
        assert jax.grad(lambda x: pf.im2col(x, 2).sum())(jnp.ones(3)).tolist() == [1, 2, 1]
    cols = jnp.array([[0, np.inf], [-np.inf, 0]])
    with jax.debug_nans(True), pytest.raises(FloatingPointError):
        jax.jit(lambda cols: 2 * pf.col2im(cols, 3, 2))(cols)


def test_several_devices():
    program = """
import jax, numpy as np, patchfold as pf
from jax.sharding import Mesh, NamedSharding, PartitionSpec
mesh, by_batch = Mesh(np.array(jax.devices()), ("batch",)), PartitionSpec("batch")
values = np.arange(64, dtype="f").reshape(4, 1, 4, 4)
x, expected = jax.device_put(values, NamedSharding(mesh, by_batch)), pf.im2col(values, 2)
unfold = lambda x: pf.im2col(x, 2)
mapped = jax.shard_map(unfold, mesh=mesh, in_specs=by_batch, out_specs=by_batch)
for function in (unfold, jax.jit(unfold), jax.jit(mapped)):
    assert np.array_equal(function(x), expected)
    gradient = jax.grad(lambda x: function(x).sum())(x)
    assert np.array_equal(gradient, pf.col2im(np.ones_like(expected), x.shape, 2))
assert not unfold(jax.numpy.asarray(values)).committed
fold = lambda x, bias: pf.col2im(unfold(x), x.shape, 2, bias=bias)
mapped = jax.shard_map(fold, mesh=mesh, in_specs=(by_batch, PartitionSpec()), out_specs=by_batch)
assert jax.grad(lambda bias: mapped(x, bias).sum())(jax.numpy.ones(1)) == 64
explicit = jax.make_mesh((2,), ("batch",), axis_types=(jax.sharding.AxisType.Explicit,))
assert np.array_equal(unfold(jax.device_put(values, NamedSharding(explicit, by_batch))), expected)
try:
    print(unfold(jax.device_put(values, NamedSharding(explicit, PartitionSpec(None, None, "batch")))))
except pf.GeometryError as error:
    assert "only its 1 batch axes" in str(error)
print(*(device.id for device in unfold(jax.device_put(values, jax.devices()[1])).devices()))
"""
    settings = {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "2"}
    assert (
        subprocess.check_output([sys.executable, "-c", program], text=True, env=os.environ | settings)
        == "1\n"
    )


def check_shards_stay_put():
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    def network(x, weight, bias):
        y = pf.conv(x, weight, bias, padding=1, pad_mode="reflect")
        y = pf.col2im(pf.im2col(y, 2), y.shape, 2, reduce="mean", weights="hann", bias=bias)
        return pf.conv_transpose(y, weight, bias, stride=2)

    slopes = jax.jit(jax.grad(lambda *arrays: (network(*arrays) ** 2).sum(), (0, 1, 2)))
    x, weight, bias = (np.asarray(normal(shape, "float32")) for shape in ((8, 4, 5, 5), (4, 4, 3, 3), (4,)))
    expected = network(x, weight, bias), *slopes(x, weight, bias)
    for kind, kernel_calls in [(AxisType.Explicit, 4), (AxisType.Auto, 0)]:
        mesh = jax.make_mesh((4,), ("batch",), axis_types=(kind,))
        by_batch = NamedSharding(mesh, PartitionSpec("batch"))
        arrays = (
            jax.device_put(x, by_batch),
            *jax.device_put((weight, bias), NamedSharding(mesh, PartitionSpec())),
        )
        results = network(*arrays), *slopes(*arrays)
        for ours, theirs in zip(results, expected, strict=True):
            np.testing.assert_allclose(ours, theirs, atol=1e-5 * abs(theirs).max())
        assert all(each.sharding.is_equivalent_to(by_batch, 4) for each in results[:2])
        program = jax.jit(network).lower(*arrays).compile().as_text()
        assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", program)
        assert program.count("custom-call(") == kernel_calls
        assert "all-gather" not in slopes.lower(*arrays).compile().as_text()
        image = pf.col2im(pf.im2col(arrays[0], 1), x.shape, 1, bias=jax.device_put(bias, by_batch))
        np.testing.assert_array_equal(image, x + bias[:, None, None])


def test_shards_of_a_batch_stay_on_their_devices(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "4")
    run_alone(check_shards_stay_put)
