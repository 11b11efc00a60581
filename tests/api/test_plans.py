import pickle
import pickletools
import re
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from support import kinds
from support.cases import examples, geometries, random_values
from support.memory import assert_same_bits

import patchfold as pf


def test_a_plan_does_what_the_functions_do():
    options = {"stride": 2, "padding": "same", "layout": "rows", "pad_value": 3}
    x, plan = random_values((2, 3, 9, 8), "float32"), pf.plan((2, 3, 9, 8), 3, **options)
    assert (plan.cols_shape, plan.windows, plan.padding) == ((2, 20, 27), (5, 4), ((1, 1), (0, 1)))
    cols = plan.im2col(x)
    assert_same_bits(cols, pf.im2col(x, 3, **options))
    assert_same_bits(plan.col2im(cols, reduce="max"), pf.col2im(cols, x.shape, 3, **options, reduce="max"))


def test_a_plan_refuses_other_shapes():
    plan = pf.plan((4, 4), 2)
    with pytest.raises(pf.GeometryError, match=r"the plan is for \(4, 4\)"):
        plan.im2col(np.ones((4, 5)))
    with pytest.raises(pf.GeometryError, match="9 windows were expected"):
        plan.col2im(np.ones((4, 8)))


def test_a_plan_is_immutable():
    with pytest.raises(AttributeError):
        pf.plan((4, 4), 2).windows = (1, 1)


def test_plans_are_equal_when_they_do_the_same():
    def plan(**options):
        return pf.plan((4, 4), 3, **options)

    assert (
        len(
            {
                plan(padding=1),
                plan(padding="same"),
                plan(padding=[(1, 1), 1], pad_mode="zeros", pad_value=0.0),
            }
        )
        == 1
    )
    assert plan(pad_value=float("nan")) == plan(pad_value=float("nan"))
    assert len({plan(), plan(pad_value=-0.0), plan(flip=True), plan(layout="rows")}) == 4


@examples(50)
@given(geometries())
def test_a_plan_survives_pickling(case):
    again = pickle.loads(pickle.dumps(case.plan))
    assert again == case.plan
    assert again.cols_shape == case.plan.cols_shape


def test_plans_pickled_by_the_first_release_do_the_same():
    plans, *expected = pickle.loads(
        (Path(__file__).parents[1] / "data/release-0.1/plans.pickle").read_bytes()
    )
    assert plans[0] == pf.plan((1, 2, 5, 6), 3, stride=2, padding="same", pad_value=-0.5, layout="rows")
    for plan, cols, image in zip(plans, *expected, strict=True):
        ours = plan.im2col(np.arange(np.prod(plan.shape), dtype=np.float32).reshape(plan.shape))
        assert (ours.tolist(), plan.col2im(ours).tolist()) == (cols, image)


def test_a_pickle_names_only_the_public_function():
    stored = pickle.dumps(pf.plan((4, 4), 2), protocol=0)
    names = {argument for opcode, argument, _ in pickletools.genops(stored) if opcode.name == "GLOBAL"}
    assert names == {"functools partial", "patchfold plan"}


def test_repr_shows_shapes_and_sizes():
    assert "(1, 3, 32, 32) -> (1, 27, 900), 3,072 -> 24,300 elements" in repr(pf.plan((1, 3, 32, 32), 3))


def test_explain_shows_backend_schedule_and_source(backend):
    text = pf.plan((1, 3, 32, 32), 3).explain(np.ones((1, 3, 32, 32), np.float32), backend=backend)
    assert f"im2col on backend {backend}" in text
    assert f"col2im on backend {backend}" in text
    assert text.count("schedule:") == 2
    assert ("void" in text) == (backend != "reference")


@pytest.mark.parametrize("backend", ["cpu", "opencl"])
def test_explain_says_why_other_schedules_were_turned_down_every_time(backend):
    plan, x = pf.plan((9, 9), 3), np.ones((9, 9), np.float32)
    plan.im2col(x, backend=kinds.require(backend))
    for _ in range(2):
        assert re.search(r"\nnot (UnfoldFlat: .* 2|Tiled.* 16) MiB", plan.explain(x, backend=backend))
