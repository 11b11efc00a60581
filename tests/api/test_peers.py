"""Other projects' own cases and kernels, from their installed packages."""

import os

import numpy as np
import pytest
from support import kinds
from support.onnx_cases import onnx_cases

import patchfold as pf
from patchfold.cli.bench.rig import Unsuited
from patchfold.cli.bench.workloads import Workload


def onnx_options(attributes, rank):
    pads = attributes.get("pads", [0] * 2 * rank)
    pairs = list(zip(pads[:rank], pads[rank:], strict=True))
    return {
        "stride": attributes.get("strides", 1),
        "dilation": attributes.get("dilations", 1),
        "padding": pairs,
    }


def test_onnx_col2im(backend):
    for attributes, (cols, spatial, kernel), expected in onnx_cases("col2im", "Col2Im"):
        shape = (len(cols), cols.shape[1] // np.prod(kernel), *spatial)
        image = pf.col2im(cols, shape, kernel, **onnx_options(attributes, len(kernel)), backend=backend)
        np.testing.assert_allclose(image, expected, rtol=1e-6)


def test_onnx_conv(backend):
    for attributes, (x, weight, *bias), expected in onnx_cases("conv", "Conv"):
        options = onnx_options(attributes, x.ndim - 2)
        if attributes.get("auto_pad", b"").startswith(b"SAME"):
            same = pf.plan(x.shape, weight.shape[2:], **{**options, "padding": "same"}).padding
            options["padding"] = (
                [pair[::-1] for pair in same] if attributes["auto_pad"] == b"SAME_LOWER" else "same"
            )
        result = pf.conv(x, weight, *bias, **options, groups=attributes.get("group", 1), backend=backend)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


def test_onnx_conv_transpose(backend):
    for attributes, (x, weight, *bias), expected in onnx_cases("convtranspose", "ConvTranspose"):
        options = onnx_options(attributes, x.ndim - 2) | {
            "groups": attributes.get("group", 1),
            "backend": backend,
        }
        extra = attributes.get("output_padding", 0)
        if attributes.get("auto_pad") == b"SAME_UPPER":
            options["padding"] = "same"
        elif "output_shape" in attributes:
            extra = np.subtract(attributes["output_shape"], pf.conv_transpose(x, weight, **options).shape[2:])
        result = pf.conv_transpose(x, weight, *bias, output_padding=extra, **options)
        np.testing.assert_allclose(result, expected, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("direction", ["im2col", "col2im"])
@pytest.mark.parametrize(("stride", "dilation"), [((1, 1), (1, 1)), ((2, 1), (3, 2)), ((3, 4), (2, 1))])
def test_clblast_agrees_where_stride_and_dilation_are_coprime(direction, stride, dilation):
    kinds.require("opencl")
    from patchfold.cli.bench import clblast

    workload = Workload("", "", (2, 3, 17, 20), "columns", False, "float32", (3, 4), stride, (2, 1), dilation)
    data = np.floor(workload.data(direction) * 100)
    try:
        theirs = clblast.Call(workload, direction, data)().get()
    except Unsuited as reason:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(str(reason))
    np.testing.assert_array_equal(workload.run(direction, data, backend="opencl"), theirs)
