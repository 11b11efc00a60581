"""Imports point one way, and importing the package is light."""

import ast
import graphlib
import importlib
import inspect
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.processes import run_alone

import patchfold as pf

ROOT = Path(pf.__file__).parent
# Lowest first. The last layer's parts may import each other.
LAYERS = ["core", "arrays", "codegen", "devices", "runtime", "operators", "composite", "frameworks", "api"]
MODULES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported(module):
    """By statements anywhere in it, and by strings that name a module or a package's modules."""
    for node in ast.walk(ast.parse(MODULES[module].read_text())):
        if isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            yield from (name if name in MODULES else node.module for name in names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            own = (node.value, f"{module}.{node.value}", f"{module.rpartition('.')[0]}.{node.value}")
            yield from (name for name in own if name in MODULES and "." in node.value)


def graph():
    return {module: {name for name in imported(module) if name in MODULES} - {module} for module in MODULES}


def height(module):
    layer = [*module.split("."), ""][1]
    return LAYERS.index(layer) if layer in LAYERS else len(LAYERS)


def test_imports_point_down():
    assert [(a, b) for a, names in graph().items() for b in names if height(b) > height(a)] == []


def test_no_imports_form_a_circle():
    assert len(list(graphlib.TopologicalSorter(graph()).static_order())) == len(MODULES)


def test_lazy_imports_are_seen():
    edges = graph()
    assert "patchfold.frameworks.jax" in edges["patchfold.api.routing"]
    assert "patchfold.devices.gpu.cuda" in edges["patchfold.devices"]
    assert "patchfold.operators.columns.cpu.backend" in edges["patchfold.operators.columns.compiling"]
    assert "patchfold.operators.columns.gpu.large" in edges["patchfold.operators.columns.gpu.planning"]


def test_families_do_not_import_each_other():
    inside = {name: name.split(".")[2] for name in MODULES if name.startswith("patchfold.operators.")}
    pairs = [(a, b) for a, names in graph().items() if a in inside for b in names]
    assert [(a, b) for a, b in pairs if inside.get(b, inside[a]) != inside[a]] == []


def test_only_one_file_uses_private_parts_of_pytorch():
    private = re.compile(r"\b(torch|forward_ad)(\.\w+)*\._[a-zA-Z]|from torch\S* import _")
    users = {
        name for name, path in MODULES.items() if private.search(re.sub(r'"[\w.]*"', "", path.read_text()))
    }
    assert users == {"patchfold.arrays.torch_private"}


def test_importing_loads_no_framework_and_no_compiler():
    program = "import sys, patchfold; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, check=True
    ).stdout.split()
    assert "patchfold.api.columns" in loaded
    assert not {
        "torch",
        "jax",
        "cupy",
        "llvmlite",
        "cuda",
        "pyopencl",
        "OpenGL",
        "ml_dtypes",
        "matplotlib",
        "rich",
        "dask",
        "tqdm",
    } & set(loaded)


def register_operators_only_when_asked():
    torch = importlib.import_module("torch")
    assert pf.col2im(pf.im2col(torch.arange(4.0), 2), 4, 2).tolist() == [0, 2, 4, 3]
    assert not hasattr(torch.ops.patchfold, "im2col")
    importlib.import_module("patchfold.torch")
    for line in (Path(__file__).parent / "data/operators.txt").read_text().splitlines():
        assert hasattr(torch.ops.patchfold, line.partition("(")[0].removeprefix("patchfold::"))


def test_a_plain_call_registers_no_operator_and_the_torch_module_registers_all():
    pytest.importorskip("torch")
    run_alone(register_operators_only_when_asked)


def test_bfloat16_works_before_anyone_imports_ml_dtypes():
    program = (
        "import numpy, patchfold; print(patchfold.col2im(numpy.ones((1, 1)), 1, 1, dtype='bfloat16').dtype)"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "bfloat16\n"


def public_interface():
    """A line for each public name, and for each public member of the classes that patchfold defines."""
    for module in map(importlib.import_module, ("patchfold", "patchfold.compat", "patchfold.torch")):
        for name in module.__all__:
            value = getattr(module, name)
            yield f"{module.__name__}.{name}{spelled(value)}"
            for member, inner in sorted(vars(value).items()) if inspect.isclass(value) else ():
                if not member.startswith("_"):
                    yield f"{module.__name__}.{name}.{member}{spelled(inner)}"


def spelled(value):
    if inspect.isclass(value):
        return f": {', '.join(base.__name__ for base in value.__bases__)}"
    if not callable(value):
        return ""
    parameters = inspect.signature(value).parameters.values()
    return str(inspect.Signature([each.replace(annotation=each.empty) for each in parameters]))


def test_the_public_names_and_signatures_are_the_pinned_ones():
    pytest.importorskip("torch")
    assert list(public_interface()) == (Path(__file__).parent / "data/interface.txt").read_text().splitlines()
