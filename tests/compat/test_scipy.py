"""The filters against SciPy's own tests of them, and against SciPy."""

import functools
import importlib
import inspect
import itertools
from unittest import mock

import numpy as np
import pytest
from support import effort, kinds

import patchfold as pf
from patchfold import compat
from patchfold.api.reductions import reduce_windows

ndimage = pytest.importorskip("scipy.ndimage")

# Each filter, with what it needs besides a window.
FILTERS = {
    "minimum_filter": {},
    "maximum_filter": {},
    "median_filter": {},
    "rank_filter": {"rank": -2},
    "percentile_filter": {"percentile": 30},
    "uniform_filter": {},
}
MODES = ["reflect", "constant", "nearest", "mirror", "wrap", "grid-mirror", "grid-constant", "grid-wrap"]
IMAGE = np.random.default_rng(0).integers(0, 256, (6, 9)).astype(np.uint8)
HOLED = np.array([[1, 0, 1], [1, 1, 0]], bool)


@pytest.fixture
def uncompiled(monkeypatch):
    """The reference backend, for tests of so many windows that compiling them would take minutes."""
    monkeypatch.setattr(
        compat.scipy, "reduce_windows", functools.partial(reduce_windows, backend="reference")
    )


def assert_same(result, expected, note=""):
    assert result.flags.c_contiguous
    if expected.dtype.kind in "fc":
        tolerance = 1000 * np.finfo(expected.dtype).eps  # The values are up to 256.
        np.testing.assert_allclose(result, expected, rtol=0, atol=tolerance, strict=True, err_msg=note)
    else:
        np.testing.assert_array_equal(result, expected, strict=True, err_msg=note)


def compare(name, x, **options):
    options = FILTERS[name] | options
    ours, theirs = (getattr(module, name)(x, **options) for module in (compat, ndimage))
    assert_same(ours, theirs, f"{name} of {x.dtype} {x.shape} with {options}")


# SciPy's own tests


def cases_of(test):
    """Its keyword arguments, for each combination of its `parametrize` marks."""
    choices = []
    for mark in getattr(test, "pytestmark", []):
        if mark.name == "parametrize":
            names, rows = mark.args
            names = names.replace(",", " ").split() if isinstance(names, str) else names
            choices.append([dict(zip(names, values_of(row, names), strict=True)) for row in rows])
    return [functools.reduce(dict.__or__, parts, {}) for parts in itertools.product(*choices)]


def values_of(row, names):
    if isinstance(row, type(pytest.param())):
        return row.values
    return row if len(names) > 1 else [row]


def cases_with_our_filters(test):
    """A test either takes the filter as a parameter, or names it."""
    cases = cases_of(test)
    if "filter_func" in cases[0]:
        return [case for case in cases if case["filter_func"].__name__ in FILTERS]
    body = test.hypothesis.inner_test if hasattr(test, "hypothesis") else inspect.unwrap(test)
    return cases if FILTERS.keys() & body.__code__.co_names else []


def scipy_tests():
    with mock.patch.object(pytest.mark, "_config", None):  # SciPy's marks are not registered here.
        module = importlib.import_module("scipy.ndimage.tests.test_filters")
    owners = [module, module.TestNdimageFilters(), module.TestThreading()]
    tests = [getattr(owner, name) for owner in owners for name in dir(owner) if name.startswith("test_")]
    found = [(test, cases) for test in tests if (cases := cases_with_our_filters(test))]
    assert len(found) >= 60
    return [pytest.param(test, cases, id=test.__name__) for test, cases in found]


@pytest.mark.filterwarnings("ignore:size has no effect")
@pytest.mark.parametrize(("test", "cases"), scipy_tests())
def test_scipys_own_tests_pass(test, cases, monkeypatch, request):
    if not test.__qualname__.startswith("TestThreading"):  # Those filter large images.
        request.getfixturevalue("uncompiled")
    if test.__name__ == "test_multiple_modes_sequentially":  # It compares our mean's last bit with SciPy's.
        close = functools.partial(np.testing.assert_allclose, rtol=1e-15, strict=True)
        monkeypatch.setitem(test.__globals__, "xp_assert_equal", close)
    spies = {name: mock.Mock(wraps=getattr(compat, name)) for name in FILTERS}
    for name, spy in spies.items():
        monkeypatch.setattr(ndimage, name, spy)
    # The errors have SciPy's classes, and their own words.
    monkeypatch.setattr(pytest, "raises", lambda error, match=None, raises=pytest.raises: raises(error))
    namespace = {"xp": np} if "xp" in inspect.signature(test).parameters else {}
    for case in cases:
        ours = {"filter_func": spies[case["filter_func"].__name__]} if "filter_func" in case else {}
        test(**case | ours | namespace)
    assert any(spy.called for spy in spies.values())


# Comparisons


@pytest.mark.parametrize("name", FILTERS)
def test_signatures_are_scipys(name):
    def described(module):
        parameters = inspect.signature(getattr(module, name)).parameters.values()
        return [(each.name, each.kind, each.default) for each in parameters]

    assert described(compat) == described(ndimage)


def random_call(name, rng):
    shape = rng.integers(4, 8, rng.integers(2, 5))
    dtype = rng.choice(["bool", "uint8", "int16", "int64", "float32", "float64"])
    x = rng.integers(0 if dtype in ("bool", "uint8") else -100, 2 if dtype == "bool" else 100, shape)
    axes = rng.permutation(len(shape))[: rng.integers(1, 4)]
    size = rng.integers(1, 6, len(axes))
    size[0] += 1
    options = {"size": size, "axes": axes, "mode": rng.choice(MODES), "output": rng.choice([None, "float64"])}
    options["cval"] = rng.choice([0, 1] if dtype == "bool" else [0, 7, 20.5])
    boxed = name == "uniform_filter" or (name in ("minimum_filter", "maximum_filter") and rng.random() < 0.5)
    if boxed and rng.random() < 0.5:
        options["mode"] = rng.choice(MODES, len(axes))
    if not boxed and rng.random() < 0.5:
        options["footprint"] = rng.random(options.pop("size")) < 0.6
        options["footprint"].flat[:2] = True
    reach = size if boxed else np.full_like(size, size.min())
    return x.astype(dtype), options | {"origin": rng.integers(0, reach) - reach // 2}


@pytest.mark.parametrize("name", FILTERS)
def test_random_calls_match_scipy(name, uncompiled):
    rng = np.random.default_rng(0)
    for _ in range(effort.scaled(100)):
        x, options = random_call(name, rng)
        compare(name, x, **options)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
@pytest.mark.parametrize("name", FILTERS)
def test_the_compiled_kernels_match_scipy(name, dtype):
    compare(name, IMAGE.astype(dtype), size=(4, 3), origin=(1, -1))


def test_a_colour_image_matches_scipy():
    compare("median_filter", IMAGE.reshape(6, 3, 3), footprint=HOLED[..., None])


def test_an_integer_mean_that_is_whole_is_not_truncated_below_it():
    compare("uniform_filter", np.arange(256, dtype=np.uint8).repeat(49), size=49)


@pytest.mark.parametrize(
    ("name", "x", "options"),
    [
        ("minimum_filter", IMAGE, {"size": 3, "mode": "constant", "cval": np.inf}),
        ("maximum_filter", IMAGE, {"size": 3, "mode": "constant", "cval": -1}),
        ("maximum_filter", IMAGE, {"size": (0, 2.5)}),
        ("rank_filter", IMAGE, {"rank": 0, "size": 3, "mode": ["wrap", "nearest"]}),
        ("percentile_filter", IMAGE, {"percentile": 100, "footprint": HOLED}),
        ("percentile_filter", IMAGE, {"percentile": -20, "size": 3}),
        ("median_filter", IMAGE, {"size": 3, "cval": 300}),
        ("median_filter", IMAGE, {"size": 3, "axes": 1}),
        ("median_filter", IMAGE, {"size": 3, "axes": ()}),
        ("median_filter", IMAGE.astype(">i2"), {"size": 3}),
        ("median_filter", IMAGE[:0], {"size": 3}),
        ("median_filter", IMAGE[:, :0], {"size": 3}),
        ("median_filter", np.array(5), {"size": 3}),
        ("uniform_filter", IMAGE, {"mode": "constant", "cval": 300}),
        ("uniform_filter", IMAGE + 1j * IMAGE[::-1], {"mode": "constant", "cval": 2 - 3j}),
    ],
)
def test_unusual_calls_match_scipy(name, x, options, uncompiled):
    compare(name, x, **options)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *(("median_filter", {"size": size}) for size in (None, 0, -1, 2.0, (3,))),
        *(("median_filter", {"footprint": taps}) for taps in (HOLED[0], HOLED & False)),
        *(("median_filter", {"size": 3, "mode": mode}) for mode in ("edge", None, ["wrap", "wrap"])),
        *(("median_filter", {"size": 3, "origin": origin}) for origin in (2, 1.0, (0,))),
        *(("median_filter", {"size": 3, "output": output}) for output in (np.empty(3), "x", complex, object)),
        *(("rank_filter", {"size": 3, "rank": rank}) for rank in (9, -10, 1.0)),
        *(("percentile_filter", {"size": 3, "percentile": share}) for share in (101, -101, np.nan, "a")),
        *(("uniform_filter", {"cval": cval}) for cval in ("a", 1j)),
        ("median_filter", {"size": 1, "origin": 1}),
        ("uniform_filter", {"size": None}),
        ("uniform_filter", {"input": IMAGE + 1j, "output": np.empty(IMAGE.shape)}),
        ("minimum_filter", {"input": IMAGE + 1j, "size": 3}),
        ("minimum_filter", {"input": IMAGE.astype(object), "size": 3}),
        ("minimum_filter", {"footprint": HOLED, "mode": ["wrap", "wrap"]}),
    ],
)
def test_errors_have_scipys_classes(name, options):
    options = {"input": IMAGE} | options
    with pytest.raises((RuntimeError, TypeError, ValueError)) as theirs:
        getattr(ndimage, name)(**options)
    with pytest.raises(theirs.type) as ours:
        getattr(compat, name)(**options)
    assert isinstance(ours.value, pf.PatchfoldError)


def test_an_argument_that_is_overridden_warns(uncompiled):
    with pytest.warns(UserWarning, match="size has no effect") as caught:
        compat.median_filter(IMAGE, 3, HOLED)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="input is complex"):
        assert compat.uniform_filter(IMAGE + 1j, output=np.float32).dtype == np.complex64


def test_a_mean_of_the_lowest_float_is_finite():
    x = np.full(4, np.finfo("f4").min)
    np.testing.assert_allclose(compat.uniform_filter(x, 3), x, 1e-6)


def test_a_box_with_more_taps_than_one_call_takes(uncompiled):
    compare("maximum_filter", IMAGE.reshape(6, 3, 3), size=301, mode="nearest", origin=-150)


def test_a_result_is_never_the_input():
    assert not np.shares_memory(compat.uniform_filter(IMAGE, 1), IMAGE)


# Differences


@pytest.mark.parametrize("cval", [300, -1, np.inf, np.nan])
def test_a_cval_that_would_wrap_raises(cval):
    with pytest.raises(pf.DTypeError, match="cval"):
        compat.median_filter(IMAGE, 3, mode="constant", cval=cval)


def test_too_many_axes_are_named():
    with pytest.raises(pf.GeometryError, match="input has 8 axes, and only those from 2 on"):
        compat.median_filter(np.ones((2,) * 8), 2)


def test_a_signals_footprint_keeps_its_holes(uncompiled):
    taps = np.array([1, 0, 0, 1, 1])
    expected = ndimage.median_filter(IMAGE[:1], footprint=taps[None])[0]
    assert_same(compat.median_filter(IMAGE[0], footprint=taps), expected)


@pytest.mark.parametrize("name", FILTERS)
def test_nan_reaches_only_the_windows_that_hold_it(name, uncompiled):
    x = np.where(np.arange(9) == 3, np.nan, 1).astype(np.float16)
    result = getattr(compat, name)(x, size=3, **FILTERS[name])
    np.testing.assert_array_equal(result, np.float16([1, 1, *[np.nan] * 3, 1, 1, 1, 1]), strict=True)


def test_64_bit_integers_keep_every_bit(uncompiled):
    assert_same(compat.maximum_filter(2**60 + np.arange(4), 3), 2**60 + np.array([1, 2, 3, 3]))


# Other libraries


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("library", ["torch", "jax.numpy", "dask.array", "cupy"])
@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("median_filter", {"footprint": HOLED, "output": np.float32}),
        ("uniform_filter", {"size": (1, 4), "mode": "constant", "cval": 0.5}),
        ("maximum_filter", {"size": 1}),
    ],
)
def test_a_result_is_of_the_callers_kind(name, options, library):
    if library == "cupy":
        kinds.require("cuda")
    xp = pytest.importorskip(library)
    x = xp.from_array(IMAGE, chunks=4) if library == "dask.array" else xp.asarray(IMAGE)
    result = getattr(compat, name)(x, **options)
    assert type(result) is type(x)
    values = result.get() if library == "cupy" else np.asarray(result)
    assert_same(values, getattr(ndimage, name)(IMAGE, **options))


def test_a_tensor_takes_gradients_and_output():
    torch = pytest.importorskip("torch")
    x = torch.tensor([1.0, 5, 2, 0], requires_grad=True)
    compat.maximum_filter(x, 3).sum().backward()
    assert x.grad.tolist() == [0, 3, 1, 0]
    output = torch.empty(4, dtype=torch.int32)
    assert compat.maximum_filter(x.detach(), 3, output=output) is output
    assert output.tolist() == [5, 5, 5, 2]


def test_the_filters_compile_to_one_graph():
    torch = pytest.importorskip("torch")

    def filtered(x):
        results = [getattr(compat, name)(x, size=(4, 3), **options) for name, options in FILTERS.items()]
        holed = compat.median_filter(x, footprint=[[1, 0, 1]], output=np.float64, mode="constant", cval=0.5)
        return *results, holed

    x = torch.tensor(IMAGE, dtype=torch.float32)
    compiled = torch.compile(filtered, backend="aot_eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(x), filtered(x))


def test_an_array_as_a_footprint_ends_a_graph():
    torch = pytest.importorskip("torch")

    def filtered(x):
        return compat.median_filter(x, footprint=HOLED)

    x = torch.tensor(IMAGE)
    with pytest.raises(Exception, match="footprint is an array"):
        torch.compile(filtered, backend="eager", fullgraph=True)(x)
    assert torch.equal(torch.compile(filtered, backend="eager")(x), filtered(x))
