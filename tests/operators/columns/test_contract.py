"""The one contract, on every backend and kind of array: the reference's bits, and not a byte elsewhere."""

import random

import numpy as np
from hypothesis import given
from support import cases
from support.cases import examples, geometries, random_bits, random_values
from support.memory import assert_same_bits

import patchfold as pf


def budget(target):
    """Each example compiles a kernel, which takes PoCL several times as long as the others."""
    return examples({"opencl": 5, "gles": 15}.get(target.backend, 60 if target.name == "numpy" else 15))


def check_call(target, rng, call, values, old, exact_nans):
    """Run ``call(input, backend=..., out=...)`` on strided arrays, and compare with the reference."""
    kind = target.kind
    expected = call(values, backend="reference", out=old.copy())
    source = kind.place(values, cases.arrangement(rng, values.ndim))
    before = source.buffer().copy()
    where = cases.arrangement(rng, old.ndim)
    out = kind.place(old, where)
    assert call(source.array, backend=target.backend, out=out.array) is out.array
    wanted, _, _ = where.lay(expected, kind.backward)
    assert_same_bits(out.buffer().view(old.dtype), wanted.view(old.dtype), nans_alike=not exact_nans)
    assert_same_bits(source.buffer(), before)
    return source.array, expected


def test_im2col(target):
    types = [dtype for dtype in cases.FOLDABLE + cases.FLOAT8 if target.kind.holds(dtype)]

    @budget(target)
    @given(geometries())
    def check(case):
        rng = random.Random(case.seed)
        dtype = rng.choice(types[:3] + types)
        plan = pf.plan(case.shape, case.kernel, **case.options, pad_value=rng.choice([0, 1]))
        x, old = random_bits(case.shape, dtype, 1), random_bits(plan.cols_shape, dtype, 2)
        placed, expected = check_call(target, rng, plan.im2col, x, old, exact_nans=True)
        if rng.random() < 0.3:
            assert_same_bits(target.kind.fetch(plan.im2col(placed, backend=target.backend)), expected)

    check()


def test_col2im(target):
    foldable = cases.NARROW if target.backend == "gles" else cases.FOLDABLE
    types = [dtype for dtype in foldable if target.kind.holds(dtype)]

    @budget(target)
    @given(geometries())
    def check(case):
        rng = random.Random(case.seed)
        cols_type, result_type, options = cases.fold_options(rng, case, types)
        if target.backend == "gles" and options["reduce"] in ("mean", "wola"):
            options["reduce"] = "sum"  # Its division is not correctly rounded; see test_gles.py.
        beside = {
            name: target.kind.place(table, cases.arrangement(rng, table.ndim)).array
            for name, table in options.items()
            if isinstance(table, np.ndarray) and rng.random() < 0.6
        }

        def call(cols, backend, out):
            return case.plan.col2im(
                cols, out, **options | (beside if backend != "reference" else {}), backend=backend
            )

        cols, old = (
            random_values(case.plan.cols_shape, cols_type, 1),
            random_values(case.shape, result_type, 2),
        )
        check_call(target, rng, call, cols, old, exact_nans=False)

    check()


def test_col2im_is_the_adjoint_of_im2col(target):
    @examples(4)
    @given(geometries(5000))
    def check(case):
        # Small whole numbers, so that both inner products are exact.
        options = {**case.options, "append_ones": False}
        rng = np.random.default_rng(case.seed)
        x = rng.integers(-9, 9, case.shape).astype(np.float32)
        cols = target.im2col(x, case.kernel, **options)
        y = rng.integers(-9, 9, cols.shape).astype(np.float32)
        back = target.col2im(y, case.shape, case.kernel, **options)
        assert np.sum(cols * y, dtype=np.float64) == np.sum(x * back, dtype=np.float64)

    check()
