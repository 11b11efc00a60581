"""The drop-ins against their originals where those are installed, and against plain loops."""

import functools
import importlib
import inspect
import itertools
import math
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from support import kinds
from support.onnx_cases import onnx_cases

import patchfold as pf
from patchfold import compat
from patchfold.compat import (
    extract_patches,
    extract_patches_2d,
    matlab_col2im,
    matlab_im2col,
    onnx_col2im,
    reconstruct_from_patches_2d,
)

ONES = [1, 1, 1, 1]


def counting(*shape, dtype=np.float64):
    return np.arange(1, math.prod(shape) + 1).reshape(shape).astype(dtype)


def noise(*shape, dtype=np.float64):
    return (np.random.default_rng(0).random(shape) * 200).astype(dtype)


def assert_same(result, expected):
    np.testing.assert_array_equal(result, expected, strict=True)
    assert result.flags.c_contiguous


# scikit-learn


@pytest.fixture
def sklearn():
    return pytest.importorskip("sklearn.feature_extraction.image")


def sklearn_tests():
    """Each of scikit-learn's own tests of patches, once for each set of its parameters."""
    try:
        module = importlib.import_module("sklearn.feature_extraction.tests.test_image")
    except ModuleNotFoundError:
        return [pytest.param(None, {}, marks=pytest.mark.skip(reason="scikit-learn is not installed"))]
    users = {"extract_patches_2d", "reconstruct_from_patches_2d", "PatchExtractor"}
    cases = []
    for name, test in vars(module).items():
        if name.startswith("test_") and users & set(test.__code__.co_names):
            marks = [mark for mark in getattr(test, "pytestmark", []) if mark.name == "parametrize"]
            names, rows = marks[0].args if marks else ("", [()])
            for row in rows:
                parameters = dict(zip(names.replace(",", " ").split(), row, strict=True))
                cases.append(pytest.param(test, parameters, id=name))
    assert len(cases) >= 15
    return cases


@functools.cache
def sklearn_fixtures():
    """Stand-ins for a photograph that needs the network, with the shapes that the tests rely on."""
    face = np.floor(noise(192, 256, dtype=np.float32)) / 16
    return {
        "downsampled_face": face,
        "orange_face": noise(192, 256, 3),
        "downsampled_face_collection": noise(3, 192, 256),
        "global_random_seed": 42,
    }


@pytest.mark.parametrize(("test", "parameters"), sklearn_tests())
def test_scikit_learns_own_tests_pass(test, parameters, sklearn, monkeypatch):
    # Its tests hold the functions by name, and PatchExtractor finds them in its own module.
    for module in (sys.modules[test.__module__], sklearn):
        for function in (extract_patches_2d, reconstruct_from_patches_2d):
            monkeypatch.setattr(module, function.__name__, function)
    assert test.__globals__["extract_patches_2d"] is extract_patches_2d
    available = sklearn_fixtures() | parameters
    if test.__name__ == "test_extract_patches_less_than_max_patches":
        available["downsampled_face"] = noise(48, 64)  # At full size its patches take 350 MB.
    test(**{name: available[name] for name in inspect.signature(test).parameters})


@pytest.mark.parametrize("name", ["extract_patches_2d", "reconstruct_from_patches_2d"])
def test_signatures_are_scikit_learns(name, sklearn):
    ours, theirs = (
        [(each.name, each.kind, each.default) for each in inspect.signature(function).parameters.values()]
        for function in (getattr(compat, name), getattr(sklearn, name))
    )
    assert ours == theirs


IMAGES = {
    "grey": noise(7, 9),
    "colour": noise(7, 9, 3, dtype=np.uint8),
    "one_channel": noise(7, 9, 1, dtype=np.float32),
    "four_axes": noise(7, 9, 2, 3, dtype=np.int64),
    "bool": noise(7, 9) > 100,
    "objects": noise(7, 9, dtype=object),
    "strided": noise(3, 18, 7).T[::-1, ::2],
    "one_patch": noise(3, 4),
}


@pytest.mark.parametrize("max_patches", [None, 5, np.int64(1000), 0.4, 0.001])
@pytest.mark.parametrize("name", IMAGES)
def test_patches_are_scikit_learns(name, max_patches, sklearn):
    options = {"max_patches": max_patches, "random_state": 7}
    expected = sklearn.extract_patches_2d(IMAGES[name], (3, 4), **options)
    assert_same(extract_patches_2d(IMAGES[name], (3, 4), **options), expected)


def test_a_random_state_advances_as_under_scikit_learn(sklearn):
    ours, theirs = np.random.RandomState(3), np.random.RandomState(3)
    for _ in range(3):
        expected = sklearn.extract_patches_2d(noise(7, 9), (2, 2), max_patches=4, random_state=theirs)
        assert_same(extract_patches_2d(noise(7, 9), (2, 2), max_patches=4, random_state=ours), expected)


def test_without_a_random_state_numpys_global_one_draws():
    before = np.random.get_state()
    np.random.seed(11)
    patches = extract_patches_2d(noise(7, 9), (2, 2), max_patches=6)
    np.random.set_state(before)
    assert_same(patches, extract_patches_2d(noise(7, 9), (2, 2), max_patches=6, random_state=11))


def test_a_sample_takes_memory_for_its_patches_alone():
    image = noise(2000, 2000, dtype=np.float32)
    extract_patches_2d(image, (100, 100), max_patches=50)  # Compiling takes memory once.
    tracemalloc.start()
    try:
        patches = extract_patches_2d(image, (100, 100), max_patches=50, random_state=0)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert patches.shape == (50, 100, 100)
    assert patches.nbytes <= peak < 1.1 * patches.nbytes


@pytest.mark.parametrize(
    ("shape", "patch", "dtype"),
    [
        ((7, 9), (3, 4), np.float64),
        ((7, 9, 3), (5, 2), np.float32),
        ((7, 9, 1), (7, 1), np.uint8),
        ((4, 5, 2, 3), (2, 2), np.float16),
        ((4, 5), (4, 5), np.bool_),
    ],
)
def test_a_reconstruction_has_scikit_learns_bits(shape, patch, dtype, sklearn):
    count = (shape[0] - patch[0] + 1) * (shape[1] - patch[1] + 1)
    patches = noise(count, *patch, *shape[2:], dtype=dtype)
    expected = sklearn.reconstruct_from_patches_2d(patches, shape)
    assert_same(reconstruct_from_patches_2d(patches, shape), expected)


def assert_same_refusal(ours, theirs, arguments, names):
    with pytest.raises((ValueError, TypeError)) as original:
        theirs(**arguments)
    with pytest.raises(pf.PatchfoldError, match=names) as raised:
        ours(**arguments)
    for kind in (ValueError, TypeError):
        assert isinstance(raised.value, kind) or not isinstance(original.value, kind)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("image", value) for value in (None, "photo.png", np.ones(5), np.ones((4, 5, 0)), np.ones((1, 5)))),
        *(("image", np.diag([1, 1, value])) for value in (np.nan, np.inf, -np.inf, 1j)),
        *(("image", np.full((4, 5), "a", dtype)) for dtype in (str, object)),
        *(("patch_size", value) for value in (2, None, (2,), (2, 2, 2), (2.0, 2), (0, 2), (2, -1))),
        *(("max_patches", value) for value in (0, -1, 0.0, 1.0, 2.0, np.nan, True, "3")),
        *(("random_state", value) for value in (-1, 2**32, 1.5, "seed", np.random.default_rng(0))),
    ],
)
def test_extraction_refuses_what_scikit_learn_does(name, value, sklearn):
    arguments = {"image": noise(4, 5), "patch_size": (2, 2), name: value}
    assert_same_refusal(extract_patches_2d, sklearn.extract_patches_2d, arguments, name)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("patches", value) for value in (None, noise(2, 2), noise(12, 2, 2, 3), noise(12, 2, 2) * 1j)),
        *(("image_size", value) for value in (4, (4,), (4.0, 5), (-4, 5), (4, 5, 3))),
    ],
)
def test_reconstruction_refuses_what_scikit_learn_does(name, value, sklearn):
    arguments = {"patches": noise(12, 2, 2), "image_size": (4, 5), name: value}
    assert_same_refusal(reconstruct_from_patches_2d, sklearn.reconstruct_from_patches_2d, arguments, name)


@pytest.mark.parametrize("count", [11, 13])
def test_a_reconstruction_needs_exactly_every_patch(count):
    with pytest.raises(pf.GeometryError, match=r"needs \(12, 2, 2\)"):
        reconstruct_from_patches_2d(noise(count, 2, 2), (4, 5))


# TensorFlow


def naive_extract_patches(images, kernel, stride, rate, padding):
    starts = []
    for size, taps, step, gap in zip(images.shape[1:3], kernel, stride, rate, strict=True):
        span = (taps - 1) * gap + 1
        corners = range(0, size if padding == "SAME" else size - span + 1, step)
        shift = max(0, corners[-1] + span - size) // 2
        starts.append([corner - shift for corner in corners])
    patches = np.zeros((len(images), *map(len, starts), *kernel, images.shape[3]), images.dtype)
    for down, across, i, j in np.ndindex(patches.shape[1:5]):
        row, column = starts[0][down] + i * rate[0], starts[1][across] + j * rate[1]
        if 0 <= row < images.shape[1] and 0 <= column < images.shape[2]:
            patches[:, down, across, i, j] = images[:, row, column]
    return patches.reshape(*patches.shape[:3], -1)


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize(
    "geometry",
    [
        ((3, 2), (1, 1), (1, 1)),
        ((2, 4), (3, 2), (1, 1)),
        ((4, 2), (2, 1), (2, 3)),
        ((1, 2), (4, 5), (3, 1)),
        ((8, 9), (1, 2), (1, 1)),
    ],
)
def test_tensorflow_patches_match_a_plain_loop(geometry, padding):
    images = counting(2, 8, 9, 3, dtype=np.int32)
    patches = extract_patches(images, *([1, *pair, 1] for pair in geometry), padding, name="patches")
    assert_same(patches, naive_extract_patches(images, *geometry, padding))


def test_the_values_in_tensorflows_documentation():
    images = counting(1, 10, 10, 1, dtype=int).tolist()
    options = {"images": images, "sizes": [1, 3, 3, 1], "strides": [1, 5, 5, 1], "padding": "VALID"}
    assert extract_patches(**options, rates=ONES)[0].tolist() == [
        [[1, 2, 3, 11, 12, 13, 21, 22, 23], [6, 7, 8, 16, 17, 18, 26, 27, 28]],
        [[51, 52, 53, 61, 62, 63, 71, 72, 73], [56, 57, 58, 66, 67, 68, 76, 77, 78]],
    ]
    assert extract_patches(**options, rates=[1, 2, 2, 1])[0].tolist() == [
        [[1, 3, 5, 21, 23, 25, 41, 43, 45], [6, 8, 10, 26, 28, 30, 46, 48, 50]],
        [[51, 53, 55, 71, 73, 75, 91, 93, 95], [56, 58, 60, 76, 78, 80, 96, 98, 100]],
    ]


@pytest.mark.parametrize(
    ("shape", "rows", "stride", "padding", "expected"),
    [
        ((2, 4, 5, 3), 5, 1, "VALID", (2, 0, 4, 30)),
        ((2, 4, 5, 3), 7, 2, "VALID", (2, 0, 4, 42)),
        ((2, 0, 5, 3), 2, 1, "SAME", (2, 0, 5, 12)),
        ((0, 4, 5, 3), 2, 1, "VALID", (0, 3, 4, 12)),
    ],
)
def test_tensorflow_allows_no_patches(shape, rows, stride, padding, expected):
    patches = extract_patches(np.ones(shape, np.int16), [1, rows, 2, 1], [1, stride, 1, 1], ONES, padding)
    assert_same(patches, np.empty(expected, np.int16))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"images": noise(4, 5, 3)}, r"images has shape \(4, 5, 3\)"),
        ({"sizes": [2, 2]}, r"sizes=\[2, 2\].*\[1, rows, columns, 1\]"),
        ({"sizes": [1, 2, 2, 3]}, r"pass \[1, 2, 2, 1\]"),
        ({"sizes": [1, 6, 2, 1]}, "span 6 elements.*'SAME'"),
        ({"strides": [2, 1, 1, 1]}, "strides=.*start and end with 1"),
        ({"rates": [1, 0, 1, 1]}, "rates=.*at least 1"),
        ({"padding": "same"}, "'VALID' or 'SAME'"),
    ],
)
def test_tensorflow_errors(change, message):
    valid = {"images": noise(1, 4, 5, 3), "sizes": ONES, "strides": ONES, "rates": ONES, "padding": "VALID"}
    with pytest.raises(pf.GeometryError, match=message):
        extract_patches(**valid | change)


@pytest.mark.parametrize(("sizes", "padding"), [(2, "SAME"), (ONES, 1)])
def test_tensorflows_type_errors(sizes, padding):
    with pytest.raises(pf.DTypeError, match=r"sizes=2|padding=1"):
        extract_patches(noise(1, 4, 5, 3), sizes, ONES, ONES, padding)


def test_tensorflow_takes_whole_floats_as_sizes():
    assert extract_patches(noise(1, 4, 5, 3), [1, 2.0, 2, 1], ONES, ONES, "VALID").shape == (1, 3, 4, 12)


# ONNX


def test_onnxs_own_cases():
    for attributes, inputs, expected in onnx_cases("col2im", "Col2Im"):
        np.testing.assert_allclose(onnx_col2im(*inputs, **attributes), expected, rtol=1e-6, strict=True)


def run_onnxruntime(cols, image_shape, block_shape, attributes):
    helper = pytest.importorskip("onnx").helper
    runtime = pytest.importorskip("onnxruntime")
    feeds = {"input": cols, "image": np.array(image_shape), "block": np.array(block_shape)}
    inputs = [
        helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
        for name, value in feeds.items()
    ]
    node = helper.make_node("Col2Im", list(feeds), ["output"], **attributes)
    graph = helper.make_graph([node], "col2im", inputs, [helper.make_empty_tensor_value_info("output")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=8)
    session = runtime.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
    return session.run(None, feeds)[0]


@pytest.mark.parametrize(
    ("image", "block", "attributes", "blocks"),
    [
        ([9], [3], {"pads": [2, 1], "strides": [2]}, 5),
        ([5, 6], [2, 3], {}, 16),
        ([7, 8], [2, 3], {"pads": [0, 1, 2, 3], "strides": [2, 3], "dilations": [3, 2]}, 9),
        ([4, 5, 6], [2, 1, 3], {"pads": [1, 0, 2, 0, 1, 1], "strides": [1, 2, 1]}, 84),
        ([3, 4, 3, 4], [2, 2, 1, 3], {"strides": [1, 2, 2, 1]}, 16),
    ],
)
def test_onnxruntime_agrees(image, block, attributes, blocks):
    cols = np.floor(noise(2, 3 * math.prod(block), blocks, dtype=np.float32))
    expected = run_onnxruntime(cols, image, block, attributes)
    assert_same(onnx_col2im(cols, image, block, **attributes), expected)


def test_a_dilated_volume_matches_onnxs_reference():
    # onnxruntime cannot judge this one: on dilated volumes it differs from the reference.
    reference = pytest.importorskip("onnx.reference.ops.op_col2im").col2im_naive_implementation
    cols, image, block = np.floor(noise(1, 6, 90)), [4, 5, 6], [2, 1, 3]
    attributes = {"dilations": [2, 1, 2], "pads": [1, 0, 2, 0, 1, 1], "strides": [1, 1, 1]}
    expected = reference(cols[0], image, block, *attributes.values())
    assert_same(onnx_col2im(cols, image, block, **attributes)[0, 0], expected)


@pytest.mark.parametrize(("dtype", "overlap"), [(np.uint8, 144), (np.int32, 400), (np.bool_, True)])
def test_onnx_keeps_the_type(dtype, overlap):
    image = onnx_col2im(np.full((1, 2, 2), 200).astype(dtype), [1, 3], [1, 2])
    assert_same(image, np.array([[[[200, overlap, 200]]]]).astype(dtype))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"input": noise(6, 9)}, r"input has shape \(6, 9\)"),
        ({"input": noise(1, 7, 9)}, "has 6 elements"),
        ({"input": noise(1, 6, 10)}, "9 blocks were expected"),
        ({"image_shape": 4}, "image_shape=4"),
        ({"image_shape": [1] * 7}, "1 to 6"),
        ({"block_shape": [2]}, r"block_shape=\[2\].*2 int"),
        ({"block_shape": [5, 3]}, "span 5 elements"),
        ({"pads": [1, 1]}, r"pads=\[1, 1\].*4 int"),
        ({"pads": [0, 0, -1, 0]}, "pads=.*at least 0"),
        ({"strides": [0, 1]}, "strides=.*at least 1"),
        ({"dilations": 1}, "dilations=1"),
    ],
)
def test_onnx_errors(change, message):
    with pytest.raises(pf.GeometryError, match=message):
        onnx_col2im(**{"input": noise(1, 6, 9), "image_shape": [4, 5], "block_shape": [2, 3]} | change)


# MATLAB


def naive_matlab_im2col(matrix, block, distinct):
    (height, width), steps = block, block if distinct else (1, 1)
    if distinct:
        matrix = np.pad(matrix, [(0, -len(matrix) % height), (0, -matrix.shape[1] % width)])
    lefts = range(0, matrix.shape[1] - width + 1, steps[1])
    tops = range(0, len(matrix) - height + 1, steps[0])
    cols = np.empty((height * width, len(lefts) * len(tops)), matrix.dtype)
    for index, (left, top) in enumerate(itertools.product(lefts, tops)):
        cols[:, index] = matrix[top : top + height, left : left + width].ravel(order="F")
    return cols


MATLAB_SIZES = [((4, 6), (2, 3)), ((5, 7), (3, 2)), ((1, 5), (1, 5)), ((3, 4), (5, 2)), ((5, 1), (2, 1))]


@pytest.mark.parametrize(("shape", "block"), [*MATLAB_SIZES, ((0, 3), (2, 2))])
def test_matlab_columns_match_a_plain_loop(shape, block):
    matrix = counting(*shape, dtype=np.int16)
    assert_same(matlab_im2col(matrix, block), naive_matlab_im2col(matrix, block, distinct=False))
    assert_same(matlab_im2col(matrix, block, "distinct"), naive_matlab_im2col(matrix, block, distinct=True))


@pytest.mark.parametrize(("shape", "block"), MATLAB_SIZES)
def test_matlab_col2im_undoes_the_order(shape, block):
    matrix = counting(*shape, dtype=np.uint8)
    tiles = naive_matlab_im2col(matrix, block, distinct=True)
    assert_same(matlab_col2im(tiles, block, shape, "distinct"), matrix)
    corners = naive_matlab_im2col(matrix, block, distinct=False)[:1]
    down, across = np.maximum(np.subtract(shape, block) + 1, 0)
    assert_same(matlab_col2im(corners, block, shape), matrix[:down, :across])


def test_the_values_in_matlabs_documentation():
    means = matlab_im2col(np.linspace(0, 1, 16).reshape(4, 4), [2, 2]).mean(axis=0)
    expected = [[0.1667, 0.2333, 0.3], [0.4333, 0.5, 0.5667], [0.7, 0.7667, 0.8333]]
    np.testing.assert_allclose(matlab_col2im(means, [1, 1], [3, 3]), expected, atol=5e-5)
    matrix = counting(5, 5, dtype=np.uint8)
    assert_same(matlab_im2col(matrix, [1, 5]), matrix.T)
    assert_same(matlab_col2im(matrix.T, [1, 5], [5, 5], "distinct"), matrix)


@pytest.mark.parametrize(
    ("dtype", "pad"),
    [("bool", 0), ("uint8", 0), ("uint16", 0), (">u2", 0), ("int16", 1), ("uint32", 1), ("float64", 1)],
)
def test_an_indexed_image_is_padded_with_its_first_colour(dtype, pad):
    assert matlab_im2col(np.ones((1, 1), dtype), "indexed", [2, 1], "distinct").tolist() == [[1], [pad]]


def test_distinct_blocks_keep_every_bit():
    matrix = np.array([[-0.0, np.nan, np.inf], [5e-324, 1, -np.inf]])
    back = matlab_col2im(matlab_im2col(matrix, [2, 2], "distinct"), [2, 2], [2, 3], "distinct")
    assert back.tobytes() == matrix.tobytes()


def test_matlabs_other_spellings():
    matrix = counting(5, 7)
    tiles = matlab_im2col(matrix, [3, 2], "distinct")
    assert_same(matlab_im2col(matrix, np.array([[3.0, 2.0]]), "D"), tiles)
    assert_same(matlab_im2col(matrix.tolist(), (3.0, 2), block_type="dist"), tiles)
    assert_same(matlab_im2col(matrix, "indexed", [3, 2]), matlab_im2col(matrix, [3, 2], "sliding"))
    assert matlab_im2col([1, 2, 3], [1, 2]).tolist() == [[1, 2], [2, 3]]
    assert matlab_col2im([[1, 2, 3], [4, 5, 6]], [1, 1], [3, 2]).tolist() == [[1, 5], [4, 3], [2, 6]]


@pytest.mark.parametrize(
    ("function", "arguments", "error", "message"),
    [
        (matlab_im2col, (noise(4, 4, 3), [2, 2]), pf.GeometryError, "must be a matrix"),
        (matlab_im2col, (noise(4, 4),), pf.DTypeError, "arguments after A"),
        (matlab_im2col, (noise(4, 4), "distinct", [2, 2]), pf.DTypeError, "in that order"),
        (matlab_im2col, (noise(4, 4), 2), pf.GeometryError, "block_size=2"),
        (matlab_im2col, (noise(4, 4), [2.5, 2]), pf.GeometryError, "2.5 is not one"),
        (matlab_im2col, (noise(4, 4), [2, 2], ""), pf.GeometryError, "'sliding' or 'distinct'"),
        (matlab_im2col, ([[1, 2], [3]], [1, 1]), pf.DTypeError, "A is a list that is not an array"),
        (matlab_im2col, (np.ma.masked_less([[1, 2]], 2), [1, 1]), pf.DTypeError, r"A has masked.*\.filled"),
        (matlab_col2im, (noise(4, 9), [2, 2], [4, 4]), pf.GeometryError, r"needs \(1, 9\).*patchfold.col2im"),
        (matlab_col2im, (noise(4, 9), [2, 2], [4, 4], "distinct"), pf.GeometryError, r"needs \(4, 4\)"),
        (matlab_col2im, (noise(4, 4), [2, 2], [4, 0], "distinct"), pf.GeometryError, "image_size="),
    ],
)
def test_matlab_errors(function, arguments, error, message):
    with pytest.raises(error, match=message):
        function(*arguments)


# All of them

CALLS = {
    "patches": ((4, 5, 3), lambda x: extract_patches_2d(x, (2, 3))),
    "sample": ((4, 5, 3), lambda x: extract_patches_2d(x, (2, 3), max_patches=4, random_state=0)),
    "whole_patch": ((4, 5), lambda x: extract_patches_2d(x, (4, 5))),
    "reconstruct": ((1, 4, 5), lambda x: reconstruct_from_patches_2d(x, (4, 5))),
    "tensorflow": ((1, 4, 5, 3), lambda x: extract_patches(x, ONES, ONES, ONES, "SAME")),
    "tensorflow_empty": ((1, 4, 5, 3), lambda x: extract_patches(x, [1, 5, 1, 1], ONES, ONES, "VALID")),
    "onnx": ((1, 2, 20), lambda x: onnx_col2im(x, [4, 5], [1, 1])),
    "im2col_sliding": ((4, 5), lambda x: matlab_im2col(x, [4, 1])),
    "im2col_indexed": ((4, 5), lambda x: matlab_im2col(x, "indexed", [3, 2], "distinct")),
    "col2im_sliding": ((1, 5), lambda x: matlab_col2im(x, [1, 1], [1, 5])),
    "col2im_distinct": ((4, 5), lambda x: matlab_col2im(x, [4, 1], [4, 5], "distinct")),
}


@pytest.mark.parametrize("name", CALLS)
def test_a_result_is_never_a_view_of_the_input(name):
    shape, call = CALLS[name]
    x = counting(*shape)
    result = call(x)
    assert not np.shares_memory(result, x)
    assert result.flags.writeable
    assert_same(x, counting(*shape))


@pytest.mark.parametrize("library", ["torch", "jax.numpy"])
@pytest.mark.parametrize("name", CALLS)
def test_a_result_is_of_the_callers_kind(name, library):
    shape, call = CALLS[name]
    x = counting(*shape, dtype=np.uint8)
    foreign = pytest.importorskip(library).asarray(x)
    result = call(foreign)
    assert type(result) is type(foreign)
    assert result.shape == call(x).shape
    assert result.tolist() == call(x).tolist()


@pytest.mark.parametrize("name", CALLS)
def test_gradients_and_jit_pass_through(name):
    torch, jax = pytest.importorskip("torch"), pytest.importorskip("jax")
    shape, call = CALLS[name]
    x = counting(*shape, dtype=np.float64)
    assert torch.autograd.gradcheck(call, torch.tensor(x, requires_grad=True), fast_mode=True)
    assert jax.jit(call)(x).tolist() == call(x).tolist()


def test_an_array_that_offers_only_dlpack_is_read():
    matrix = counting(4, 5)
    assert_same(matlab_im2col(kinds.OnlyDLPack(matrix), [4, 1]), matrix)


def test_importing_loads_none_of_the_originals():
    program = "import sys, patchfold.compat; print(*sys.modules)"
    loaded = set(subprocess.check_output([sys.executable, "-c", program], text=True).split())
    assert "patchfold.compat" in loaded
    assert not loaded & {"sklearn", "scipy", "tensorflow", "onnx", "torch", "jax", "dask"}
