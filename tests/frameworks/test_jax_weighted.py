"""The weighted windows under JAX's transformations, on whichever device is its default."""

import numpy as np
import pytest
from support.processes import run_alone
from support.weighted import Case, assert_close

import patchfold as pf

jax = pytest.importorskip("jax")

from jax.test_util import check_grads  # noqa: E402

jnp = jax.numpy


def normal(*shape, dtype="float32"):
    return jnp.asarray(np.random.default_rng(sum(shape)).standard_normal(shape), dtype)


def network(x, weight):
    mixed = pf.adaptive_conv(x, weight, (3,), softmax=True, pad_mode="ignore")
    attended = pf.local_attention(x, mixed, x, (3,), heads=2, bias=weight)
    return pf.adaptive_conv_transpose(attended, weight, x.shape, (3,), softmax=True)


def loss(x, weight):
    return (network(x, weight) ** 2).sum()


@pytest.mark.parametrize("operation", ["conv", "transpose", "correlation"])
def test_arrays_give_the_right_values(operation):
    arrays = Case((6, 7), (3, 3), softmax=True, pad_mode="ignore").arrays()
    (result,) = arrays.run(operation, None, jnp.asarray)
    assert isinstance(result, jax.Array)
    assert_close(np.asarray(result), arrays.expected(operation)[0], arrays.expected(operation, np.abs)[0])


@pytest.mark.parametrize("weight", [(2, 2, 3, 5), (1, 2, 3, 1)])
def test_derivatives_of_two_orders(weight):
    with jax.enable_x64(True):
        inputs = normal(2, 4, 5, dtype="float64"), normal(*weight, dtype="float64")
        check_grads(jax.jit(network), inputs, order=1, eps=1e-6)
        check_grads(jax.jit(jax.grad(loss, (0, 1))), inputs, order=1, eps=1e-6, modes=["rev"])


def test_complex_gradients_are_not_conjugated():
    x, weight = normal(2, 5) + 1j * normal(1, 5), normal(1, 3, 5) * (1 + 2j)
    check_grads(jax.jit(lambda x, weight: pf.adaptive_conv(x, weight, (3,))), (x, weight), 1, eps=1e-2)


def test_vmap_and_export_agree_with_a_loop():
    x, weights = normal(2, 4, 5), normal(3, 1, 2, 3, 5)
    slope = jax.jit(jax.grad(loss, 1))
    expected = np.stack([slope(x, each) for each in weights])
    np.testing.assert_allclose(jax.vmap(slope, (None, 0))(x, weights), expected, atol=1e-4)
    np.testing.assert_allclose(
        jax.export.export(slope)(x, weights[0]).call(x, weights[0]), expected[0], atol=1e-4
    )


def check_sharded_batches():
    from jax.sharding import AxisType, NamedSharding, PartitionSpec

    def conv(x, weight):
        return pf.adaptive_conv(x, weight, (3,), softmax=True)

    def slopes(function):
        return jax.jit(jax.grad(lambda *arrays: (function(*arrays) ** 2).sum(), (0, 1)))

    x, by_batch = np.asarray(normal(4, 4, 5)), PartitionSpec("batch")
    for weight, spec in ((normal(4, 2, 3, 5), by_batch), (normal(1, 2, 3, 5), PartitionSpec())):
        expected = slopes(conv)(x, np.asarray(weight))
        for kind in (AxisType.Explicit, AxisType.Auto):
            mesh = jax.make_mesh((2,), ("batch",), axis_types=(kind,))
            arrays = jax.device_put((x, weight), (NamedSharding(mesh, by_batch), NamedSharding(mesh, spec)))
            mapped = jax.shard_map(conv, mesh=mesh, in_specs=(by_batch, spec), out_specs=by_batch)
            with jax.set_mesh(mesh):
                for function in (conv, mapped):
                    for got, right in zip(slopes(function)(*arrays), expected, strict=True):
                        np.testing.assert_allclose(got, right, atol=1e-4)


def test_sharded_batches(monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "2")
    run_alone(check_sharded_batches)


def test_a_traced_kernel_is_to_be_made_static():
    x = np.ones((2, 4, 5, 6), "f4")
    with pytest.raises(pf.GeometryError, match=r"under jax\.jit, make it static"):
        jax.jit(pf.local_correlation)(x, x, 3)
