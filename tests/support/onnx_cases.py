"""ONNX's own test cases, from its installed package."""

import importlib
from unittest import mock

import pytest


def onnx_cases(module_name, class_name):
    """What the generators pass to ONNX's ``expect``: the attributes, the inputs and the output."""
    onnx = pytest.importorskip("onnx")
    module = importlib.import_module(f"onnx.backend.test.case.node.{module_name}")
    with mock.patch.object(module, "expect") as expect:
        for name, generate in vars(getattr(module, class_name)).items():
            if name.startswith("export"):
                generate.__func__()
    assert expect.call_count >= 5
    for (node,), case in expect.call_args_list:
        yield (
            {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute},
            case["inputs"],
            case["outputs"][0],
        )
