"""Window reductions under JAX's transformations."""

import numpy as np
import pytest
from support import reductions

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


def test_a_traced_footprint_is_named():
    with pytest.raises(pf.DTypeError, match="footprint is being traced"):
        jax.jit(lambda x, taps: pf.reduce_windows(x, 2, "max", footprint=taps))(X, np.eye(2, dtype=bool))


def test_export_uses_plain_jax():
    exported = jax.export.export(jax.jit(lambda x: pf.reduce_windows(x, 3, "median")))(X)
    np.testing.assert_array_equal(exported.call(X), pf.reduce_windows(X, 3, "median"))


@pytest.mark.parametrize("reduce", ["mean", "var", "std"])
def test_an_export_keeps_the_ends_of_a_float_s_range(reduce):
    x, expected = reductions.extremes(reduce, "f4")
    exported = jax.export.export(jax.jit(lambda x: pf.reduce_windows(x, (6,), reduce, padding=0)))(x)
    np.testing.assert_allclose(exported.call(x), expected, 1e-6)


def test_an_exported_mean_of_the_lowest_float_is_finite():
    x = np.full(7, np.finfo("f4").min)
    exported = jax.export.export(jax.jit(lambda x: pf.reduce_windows(x, 7, "mean")))(x)
    np.testing.assert_allclose(exported.call(x), x, 1e-6)
