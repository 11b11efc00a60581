"""Export to standard ONNX operators, and the versions in PyTorch's own operators that it rests on."""

import io
import random

import numpy as np
import pytest
from hypothesis import given
from support import cases, layers
from support.cases import examples, geometries

import patchfold as pf

torch = pytest.importorskip("torch")
onnx = pytest.importorskip("onnx")
onnxruntime = pytest.importorskip("onnxruntime")

import patchfold.torch as pft  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def check_export(function, shape, other_shape, dynamo=True):
    """Runs the exported graph on an input of another shape, and returns the types of its nodes."""
    module, example = Calling(function).eval(), (torch.randn(shape),)
    free = [dim for dim, sizes in enumerate(zip(shape, other_shape, strict=True)) if len(set(sizes)) > 1]
    if dynamo:
        sizes = [dict.fromkeys(free, torch.export.Dim.AUTO)]
        model = torch.onnx.export(
            module, example, dynamo=True, dynamic_shapes=sizes, verbose=False
        ).model_proto
    else:
        file = io.BytesIO()
        names = {"input_names": ["x"], "dynamic_axes": {"x": free}}
        torch.onnx.export(module, example, file, dynamo=False, opset_version=18, **names)
        model = onnx.load_from_string(file.getvalue())
    onnx.checker.check_model(model)
    assert {node.domain for node in model.graph.node} == {""}
    session, x = onnxruntime.InferenceSession(model.SerializeToString()), torch.randn(other_shape)
    (result,) = session.run(None, {session.get_inputs()[0].name: x.numpy()})
    torch.testing.assert_close(torch.from_numpy(result), function(x), atol=1e-4, rtol=1e-4)
    return {node.op_type for node in model.graph.node}


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize(
    "fold",
    [lambda c: pft.fold(c, (4, 5), 2), lambda c: pf.col2im(c, (c.shape[0], 3, 4, 5), 2)],
    ids=["torch", "pf"],
)
def test_a_fold_with_a_dynamic_batch_is_col2im(fold, dynamo):
    assert "Col2Im" in check_export(fold, (2, 12, 12), (5, 12, 12), dynamo)


def round_trip(kernel, how, **options):
    return lambda x: pf.col2im(pf.im2col(x, kernel, **options).sin(), x.shape, kernel, **options, **how)


@pytest.mark.parametrize(
    ("function", "shape", "other_shape"),
    [
        (lambda x: pft.unfold(x, 3, 2, 1, 2), (2, 3, 8, 9), (3, 3, 11, 7)),
        pytest.param(
            round_trip(3, {"reduce": "mean", "weights": "hann"}, stride=2, padding="same"),
            (2, 3, 8, 9),
            (3, 3, 11, 6),
            marks=pytest.mark.slow,
        ),
        (
            round_trip((4,), {"bias": [1, 2.0]}, padding=2, pad_mode="reflect", layout="rows"),
            (3, 2, 9),
            (4, 2, 6),
        ),
        pytest.param(
            round_trip(2, {"reduce": "max"}, channels_last=True, flip=True),
            (2, 4, 4, 4, 3),
            (3, 4, 4, 4, 3),
            marks=pytest.mark.slow,
        ),
    ],
    ids=["unfold", "blend", "reflect", "volume"],
)
def test_other_options_and_dynamic_sizes(function, shape, other_shape):
    assert check_export(function, shape, other_shape)


def test_a_program_that_was_exported_first():
    module = Calling(lambda x: pf.col2im(pf.im2col(x, 2), x.shape, 2))
    program = torch.export.export(module, (torch.randn(2, 3, 4, 4),))
    graph = torch.onnx.export(program, verbose=False).model_proto.graph
    assert "Col2Im" in {node.op_type for node in graph.node}


def test_convolutions_are_conv_and_conv_transpose():
    weight, bias = torch.randn(4, 2, 3, 3), torch.randn(4)

    def function(x):
        y = pf.conv(x, weight, bias, groups=2, padding=1, pad_mode="edge", channels_last=True)
        return pf.conv_transpose(
            y, weight, bias[:2], stride=2, padding=1, output_padding=1, channels_last=True
        )

    assert {"Conv", "ConvTranspose"} <= check_export(function, (2, 6, 7, 4), (3, 8, 5, 4))


@pytest.fixture
def as_if_exporting(monkeypatch):
    monkeypatch.setattr("patchfold.arrays.torch_private.dispatch_modes", lambda: 1)
    monkeypatch.setattr(torch.onnx, "is_in_onnx_export", lambda: True)
    monkeypatch.setattr("patchfold.frameworks.torch.registration.Registered._kernel", pytest.fail)
    monkeypatch.setattr("patchfold.frameworks.torch.registration.Registered._run", pytest.fail)


def test_the_standard_operators_agree_with_the_reference(as_if_exporting):
    types = [np.dtype(name) for name in ("float32", "float64", "int16", "uint8", "complex64")]

    @examples(150)
    @given(geometries(5000))
    def check(case):
        rng, plan = random.Random(case.seed), pf.plan(case.shape, case.kernel, **case.options, pad_value=3)
        dtype, result, options = cases.fold_options(rng, case, types)
        options = {**options, "accumulate": False, "dtype": result}
        if "weights" in options:  # Powers of two keep every sum exact, whatever its order.
            options["weights"] = 2.0 ** np.random.default_rng(0).integers(0, 3, case.kernel)
        x, cols = (
            np.random.default_rng(1).integers(0, 99, s).astype(dtype) for s in (plan.shape, plan.cols_shape)
        )
        np.testing.assert_array_equal(plan.im2col(torch.from_numpy(x)), plan.im2col(x, backend="reference"))
        if "bias" in options:
            options["bias"] = options["bias"].real.astype("int8" if result.kind in "iu" else result)
        expected = plan.col2im(cols, **options, backend="reference")
        np.testing.assert_allclose(
            plan.col2im(torch.from_numpy(cols), **options), expected, 1e-5, 1e-4, strict=True
        )

    check()


@pytest.mark.parametrize("case", layers.ALL, ids=layers.name_of)
def test_the_standard_convolutions_agree(as_if_exporting, case):
    name, _, x, weight, options = case
    arrays = [np.random.default_rng(0).standard_normal(shape) for shape in (x, weight, layers.filters(case))]
    result = getattr(pf, name)(*map(torch.from_numpy, arrays), **options)
    np.testing.assert_allclose(result, getattr(pf, name)(*arrays, **options), atol=1e-12, strict=True)
