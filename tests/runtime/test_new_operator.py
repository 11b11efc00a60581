"""A family that patchfold does not have, written as docs/architecture.md says. It has two large inputs, a
table and two results, and gets its checks, its cache and all the frameworks' rules for nothing."""

import functools
from marshal import dumps
from typing import NamedTuple

import numpy as np
import pytest

import patchfold as pf
from patchfold.api import routing
from patchfold.codegen.cpu import memory, target
from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.formats import decode, encode_float
from patchfold.core.operator import CompiledOperator
from patchfold.core.view import ArrayType, contiguous_strides
from patchfold.core.window import WindowOptions, parse
from patchfold.devices.cpu.launch import CpuLaunch

SINGLE = np.dtype(np.float32)


class Options(NamedTuple):
    window: WindowOptions
    backend: str | None = None

    def key(self):
        return dumps((self.window[:], self.backend), 2)


class Butterfly(NamedTuple):
    shape: tuple
    strides: tuple  # of each array

    def emit(self, b, frame):
        for _ in frame.claimed(b):
            for index in np.ndindex(self.shape):
                at = [
                    array + int(np.dot(index, each))
                    for array, each in zip(frame.arrays, self.strides, strict=True)
                ]
                x, y, gain = (decode(b, memory.load(b, each, SINGLE, 1, 4), SINGLE) for each in at[:3])
                for address, value in zip(at[3:], (x + gain * y, x - gain * y), strict=True):
                    memory.store(b, address, SINGLE, encode_float(b, value, SINGLE), 4)


class ButterflyOperator(CompiledOperator):
    name, options, schema = "test_butterfly", Options, "str? backend"
    inputs, results = ("x", "y", "gain"), ("plus", "minus")
    batched, tables, saved = ("x", "y"), ("gain",), ("gain",)

    def check(self, options, inputs, outs):
        return options._replace(window=parse(inputs[0].shape, *options.window))

    def result_types(self, options, inputs):
        return [ArrayType(inputs[0].shape, SINGLE)] * 2

    def compile(self, options, backend, signatures):
        shape = signatures[0].shape
        strides = tuple(each.strides or contiguous_strides(shape, 0) for each in signatures)
        return CpuLaunch(
            CpuJob(Butterfly(shape, strides), 1), target.current(), 1, [(at, 0) for at in range(5)]
        )

    def portable(self, lib, options, inputs, outs):
        return plain(*inputs)

    def tangents(self, lib, options, inputs, tangents):
        some = next(each for each in tangents if each is not None)
        pair = (lib.xp.zeros_like(some) if each is None else each for each in tangents[:2])
        return lib.apply(self.name, options, *pair, inputs[2])

    def gradients(self, lib, options, inputs, needed, gradients):
        some = next(each for each in gradients if each is not None)
        pair = (lib.xp.zeros_like(some) if each is None else each for each in gradients)
        of_x, of_y = lib.apply(self.name, options, *pair, lib.one(SINGLE, some))
        return of_x if needed[0] else None, inputs[2] * of_y if needed[1] else None, None


OPERATOR = ButterflyOperator()
OPTIONS = Options(WindowOptions((1,), 1, 0, 1, "rows", False, False, "constant", False, False))
X, Y, GAIN = np.float32([[1, 2, 3], [4, 5, 6]]), np.float32([[1, 0, 2], [7, 1, 1]]), np.array(2, SINGLE)


def butterfly(x, y, gain, plus=None, minus=None):
    return routing.route(x).call(OPERATOR, OPTIONS, (x, y, gain, plus, minus))


def plain(x, y, gain):
    return x + gain * y, x - gain * y


def loss(function, *arrays):
    plus, minus = function(*arrays)
    return (plus * plus * minus).sum()


@functools.cache
def registered(module):
    pytest.importorskip(f"patchfold.frameworks.{module}").register(OPERATOR)


@pytest.fixture
def jax():
    """On the CPU, where the operator has its only kernel."""
    jax = pytest.importorskip("jax")
    registered("jax.primitives")
    with jax.default_device(jax.devices("cpu")[0]):
        yield jax


def test_numpy_cold_and_warm_with_either_out():
    for _ in range(2):
        np.testing.assert_array_equal(butterfly(X, Y, GAIN), plain(X, Y, GAIN))
        plus, minus = butterfly(X, Y, GAIN, minus=(out := np.empty_like(X)))
        assert minus is out
        np.testing.assert_array_equal((plus, minus), plain(X, Y, GAIN))
        butterfly(X, Y, GAIN, np.empty_like(X), out)
    with pytest.raises(pf.GeometryError, match="minus overlaps plus"):
        butterfly(X, Y, GAIN, out, out)


@pytest.mark.parametrize("dims", [(0, 0, None), (None, 0, None), (None, None, 0), (0, None, 0)])
def test_vmap_over_any_operand(dims, jax):
    torch = pytest.importorskip("torch")
    registered("torch.dispatch")
    arrays = [
        each if dim is None else np.stack([each, 3 * each])
        for each, dim in zip((X, Y, GAIN), dims, strict=True)
    ]
    expected = jax.vmap(lambda *given: plain(*given), dims)(*arrays)
    np.testing.assert_array_equal(jax.vmap(butterfly, dims)(*map(jax.numpy.asarray, arrays)), expected)
    np.testing.assert_array_equal(
        torch.stack(torch.vmap(butterfly, dims)(*map(torch.tensor, arrays))), expected
    )


def test_pytorch_differentiates_compiles_and_writes():
    torch = pytest.importorskip("torch")
    registered("torch.dispatch")
    x, y, gain = (torch.tensor(each, requires_grad=each.ndim > 0) for each in (X, Y, GAIN))
    compiled = torch.compile(butterfly, fullgraph=True, backend="aot_eager")
    for function in (butterfly, butterfly, compiled):
        gradients = (torch.autograd.grad(loss(each, x, y, gain), (x, y)) for each in (function, plain))
        torch.testing.assert_close(*gradients)
    torch.testing.assert_close(
        *(torch.func.hessian(loss, 2)(each, x, y, gain) for each in (butterfly, plain))
    )
    outs = torch.empty_like(x), torch.empty_like(x)
    with torch.no_grad():
        compiled(x, y, gain, *outs)
        torch.testing.assert_close(outs, plain(x, y, gain))
        torch.testing.assert_close(compiled(x, 2 * y, gain, minus=outs[0]), plain(x, 2 * y, gain))


def test_jax_differentiates_compiles_and_exports(jax):
    ours, theirs = (
        jax.jit(jax.hessian(functools.partial(loss, each), (0, 1))) for each in (butterfly, plain)
    )
    np.testing.assert_array_equal(ours(X, Y, GAIN), theirs(X, Y, GAIN))
    exported = jax.export.export(jax.jit(butterfly), platforms=["cpu"])(X, Y, GAIN)
    np.testing.assert_array_equal(exported.call(X, Y, GAIN), plain(X, Y, GAIN))
