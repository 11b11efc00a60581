"""Running one of the fuzzer's calls on a backend and on the reference, and comparing them."""

import contextlib
import functools
import math
import random
from unittest import mock

import ml_dtypes
import numpy as np

import patchfold as pf
from patchfold.arrays.numpy import NumpyAdapter
from support import cases, kinds, memory, tuning
from support.memory import POISON, assert_same_bits
from support.placement import Placement

_POOL = 2**16 + 1
_GLES_DIVISION_ULPS = 3


@contextlib.contextmanager
def conditions(family, backend):
    """What all members of a family run under."""
    with (
        tuning.tuned(family.thresholds, family.level)
        if backend == "cpu"
        else tuning.GPU_PLANNERS[family.planner](),
        mock.patch.object(NumpyAdapter, "empty", _guarded_result),
    ):
        yield


def _guarded_result(adapter, like, shape, dtype):
    return adapter.view(memory.guarded_array(_poison(shape, dtype), at_end=sum(shape) % 2), "the result")


def _poison(shape, dtype):
    return np.full(math.prod(shape) * dtype.itemsize, POISON, np.uint8).view(dtype).reshape(shape)


@functools.cache
def _pool(dtype, sort):
    """Drawing fresh numbers for each call would take longer than the call."""
    if sort == "bits":
        return cases.random_bits((_POOL,), dtype)
    values = cases.random_values((_POOL,), dtype)
    if sort == "special" and dtype.kind not in "iub":
        limits, rng = ml_dtypes.finfo(dtype.newbyteorder("=")), np.random.default_rng(0)
        rare = [math.nan, math.inf, -math.inf, *[limits.max, limits.min, limits.smallest_subnormal] * 3]
        for special, count in ((rare, _POOL // 40), ([0.0, -0.0], _POOL // 8)):
            values[rng.integers(_POOL, size=count)] = rng.choice(np.array(special, float), count)
    return values


def _values(rng, shape, dtype, sort):
    start = rng.randrange(_POOL)
    return _pool(dtype, sort).take(np.arange(start, start + math.prod(shape)) % _POOL).reshape(shape)


class _Array:
    """An argument in memory of some kind, and what that memory held before the call."""

    def __init__(self, values, placement, kind):
        self.laid = placement.lay(values, kind.backward)
        self.values = self.laid.within(self.laid.buffer)
        if kind is kinds.KINDS["numpy"]:
            pages = placement.guard(self.laid)
            self.array, self.buffer = self.laid.within(pages), lambda: pages
        else:
            self.array, self.buffer = kind.wrap(self.laid.buffer.copy(), *self.laid[1:])

    def assert_unchanged(self, name):
        assert np.array_equal(self.buffer(), self.laid.buffer), f"{name} was written to"

    def written(self):
        buffer = self.buffer().copy()
        result = self.laid.within(buffer).copy()
        self.laid.within(buffer)[...] = self.values
        assert np.array_equal(buffer, self.laid.buffer), "bytes outside out were written to"
        return result


def check(family, member, backend):
    """Raises unless the backend gives the reference's result and touches nothing else."""
    case, kind, rng = member.case, kinds.KINDS[family.arrays], random.Random(member.case.seed)
    inputs, out = _arguments(rng, family, member, kind)
    if backend == "cpu":
        pf.set_num_threads(member.threads)
    got = _call(
        family, case, backend, out and out.array, **{name: each.array for name, each in inputs.items()}
    )
    assert out is None or got is out.array, "out was not returned"
    got = kind.fetch(got) if out is None else out.written()
    for name, each in inputs.items():
        each.assert_unchanged(name)
    values = {name: each.values for name, each in inputs.items()}
    _compare(got, _call(family, case, "reference", out and out.values.copy(), **values), family, backend)


def _arguments(rng, family, member, kind):
    shapes = member.case.shape, member.case.plan.cols_shape
    source_shape, result_shape = shapes if family.function == "im2col" else shapes[::-1]
    sort = "bits" if family.function == "im2col" else "special" if family.special_values else "plain"
    inputs = {"source": _Array(_values(rng, source_shape, family.source_type, sort), member.source, kind)}
    for name, table in family.options.items():
        if isinstance(table, np.ndarray):
            values = _values(rng, table.shape, table.dtype, "plain")
            values[table == 0] = 0
            inputs[name] = _Array(values, Placement(at_end=rng.random() < 0.5), kind)
    if member.out is None:
        return inputs, None
    if family.options.get("accumulate"):
        return inputs, _Array(_values(rng, result_shape, family.result_type, sort), member.out, kind)
    return inputs, _Array(_poison(result_shape, family.result_type), member.out, kind)


def _call(family, case, backend, out, source, **tables):
    options = case.options | family.options | tables | {"out": out, "backend": backend}
    if family.function == "im2col":
        return pf.im2col(source, case.kernel, **options)
    if out is None and family.result_type != family.source_type:
        options["dtype"] = family.result_type
    return pf.col2im(source, case.shape, case.kernel, **options)


def _compare(got, expected, family, backend):
    reduce = family.options.get("reduce")
    if backend == "gles" and reduce in ("mean", "wola"):
        assert (got.shape, got.dtype.name) == (expected.shape, expected.dtype.name)
        for part in (np.real, np.imag):
            np.testing.assert_array_max_ulp(part(got), part(expected), _GLES_DIVISION_ULPS)
        return
    if reduce in ("max", "min"):
        got, expected = (np.where(each == 0, np.zeros_like(each), each) for each in (got, expected))
    assert_same_bits(got, expected, nans_alike=family.function == "col2im")
