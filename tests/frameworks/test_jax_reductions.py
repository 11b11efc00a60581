"""Window reductions under JAX's transformations."""

import numpy as np
import pytest

import patchfold as pf

jax = pytest.importorskip("jax")

from jax.test_util import check_grads  # noqa: E402

jnp = jax.numpy
X = np.random.default_rng(0).standard_normal((2, 2, 4, 5)).astype("f4")


@pytest.mark.parametrize("reduce", ["median", "mean", "std"])
def test_jit_vmap_and_derivatives(reduce):
    def reduced(x):
        return pf.reduce_windows(
            x, (2, 2), reduce, stride=(1, 2), pad_mode="ignore", padding=((0, 0), (1, 1))
        )

    np.testing.assert_allclose(jax.jit(jax.vmap(reduced))(X), reduced(X), 1e-6)
    with jax.enable_x64(True):
        check_grads(jax.jit(reduced), (jnp.asarray(X, "float64"),), 1, modes=["fwd", "rev"], eps=1e-6)


def test_results_of_integers_are_as_wide_as_jax_is_set_to():
    x = jnp.array([255, 254], "uint8")
    for wrap in (lambda function: function, jax.jit):
        total, mean = wrap(lambda x: [pf.reduce_windows(x, 2, each, padding=0) for each in ("sum", "mean")])(
            x
        )
        assert (total.dtype, total.tolist(), mean.dtype, mean.tolist()) == (
            "uint32",
            [509],
            "float32",
            [254.5],
        )


def test_export_uses_plain_jax():
    exported = jax.export.export(jax.jit(lambda x: pf.reduce_windows(x, 3, "median")))(X)
    np.testing.assert_array_equal(exported.call(X), pf.reduce_windows(X, 3, "median"))
