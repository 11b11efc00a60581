"""JAX's transformations, on whichever device is its default."""

import functools
import os
import random
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from support import cases, layers
from support.cases import PAD_MODES, examples, geometries, random_values
from support.memory import assert_same_bits

import patchfold as pf

jax = pytest.importorskip("jax")

from jax.test_util import check_grads  # noqa: E402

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


def test_cpu_and_cuda_run_the_kernels_and_other_platforms_plain_jax():
    def round_trip(x):
        return pf.col2im(pf.im2col(x, 3), x.shape, 3)

    traced = jax.jit(round_trip).trace(jnp.ones((5, 5)))
    for platform, calls in [("cpu", 2), ("cuda", 2), ("tpu", 0)]:
        assert traced.lower(lowering_platforms=(platform,)).as_text().count("custom_call") == calls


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
        with pytest.raises(pf.GeometryError, match="XLA makes all the columns at once"):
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


@pytest.mark.parametrize("options", [{"reduce": "max"}, {"saturate": True}])
def test_a_gradient_that_is_not_given_raises(options):
    with pytest.raises(pf.BackendError, match="cols needs a gradient"):
        jax.grad(lambda cols: pf.col2im(cols, 3, 2, **options).sum())(jnp.ones((2, 2)))
    with pytest.raises(pf.BackendError, match="weights needs a gradient"):
        jax.grad(lambda weights: pf.col2im(jnp.ones((2, 2)), 3, 2, weights=weights).sum())(jnp.ones(2))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda x: pf.im2col(x, 9), pf.GeometryError, "no window fits"),
        (lambda x: pf.im2col(x, 2, out=x), pf.GeometryError, "immutable"),
        (lambda x: pf.im2col(x, 2, pad_value=x[0, 0]), pf.DTypeError, "pad_value is being traced"),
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
explicit = jax.make_mesh((2,), ("batch",), (jax.sharding.AxisType.Explicit,))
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
