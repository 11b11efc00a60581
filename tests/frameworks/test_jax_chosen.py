"""Listed windows, and the gradients of col2im's options, under JAX's transformations."""

import numpy as np
import pytest

import patchfold as pf

jax = pytest.importorskip("jax")

from jax.test_util import check_grads  # noqa: E402

jnp = jax.numpy
AT = np.array([[0, 1], [-1, 2], [1, 0], [0, 1]], "i4")


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape).astype("f4")


def round_trip(x, at, taps, windows, value):
    cols = pf.im2col(x, 2, at=at, pad_value=value)
    cols = cols * cols.sum(-2, keepdims=True)
    return pf.col2im(cols, x.shape, 2, at=at, weights=taps, window_weights=windows, reduce="mean", fill=0)


def arguments(at=AT):
    return normal(2, 2, 3, 4), at, np.exp(normal(2, 2)), np.exp(normal(4)), np.float32(0.5)


@pytest.mark.parametrize("at", [AT, np.stack([AT, AT[::-1]]), np.insert(AT, 0, [1, 0, 1, 0], 1)])
def test_positions_are_data(at):
    traces = []
    compiled = jax.jit(lambda *inputs: traces.append(1) or round_trip(*inputs))
    for moved in (at, at + 1):
        np.testing.assert_allclose(compiled(*arguments(moved)), round_trip(*arguments(moved)), 1e-5, 1e-6)
    assert len(traces) == 1


def test_derivatives_of_two_orders():
    with jax.enable_x64(True):
        x, at, *rest = (jnp.asarray(each, None if each is AT else "float64") for each in arguments())
        compiled = jax.jit(lambda x, *rest: round_trip(jnp.asarray(x), at, *rest))
        check_grads(compiled, (x, *rest), 2, modes=["fwd", "rev"], eps=1e-6)


def test_vmap_over_positions():
    x, _, *rest = map(jnp.asarray, arguments())
    mapped = jax.vmap(lambda at: round_trip(x, at, *rest))(jnp.stack([AT, AT + 1]))
    np.testing.assert_allclose(mapped, [round_trip(x, at, *rest) for at in (AT, AT + 1)], 1e-5, 1e-6)


def test_extremes_and_saturate():
    def gradient(values, dtype="float32", **options):
        def total(cols):
            return pf.col2im(cols, 3, 2, layout="rows", **options).astype("float32").sum()

        return jax.grad(total)(jnp.array(values, dtype)).tolist()

    assert gradient([[5, 5], [5, 5]], reduce="min") == [[1, 1], [0, 1]]
    assert gradient([[5, 5], [6, 5]], reduce="max", at=[[1], [0]]) == [[1, 1], [1, 0]]
    assert gradient([[1, 6e4], [6e4, -2]], "float16", saturate=True) == [[1, 0], [0, 1]]


def test_integers_under_traced_positions_need_a_fill():
    def largest(at, **fill):
        return pf.col2im(jnp.array([[5, 6]]), 3, 2, at=at, layout="rows", reduce="max", **fill)

    with pytest.raises(pf.GeometryError, match="int32 has no NaN"):
        jax.jit(largest)(jnp.array([[0]]))
    assert jax.jit(lambda at: largest(at, fill=-1))(jnp.array([[0]])).tolist() == [5, 6, -1]
