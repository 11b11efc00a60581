"""Imports point one way, and importing the package is light."""

import ast
import importlib
import inspect
import subprocess
import sys
from pathlib import Path

import pytest

import patchfold as pf

ROOT = Path(pf.__file__).parent
MAY_IMPORT = {"core": {"core"}, "arrays": {"arrays", "core"}}


def imported(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_adapters_and_backends_know_only_the_core(layer):
    names = {name for path in (ROOT / layer).rglob("*.py") for name in imported(path)}
    assert {[*name.split("."), ""][1] for name in names if name.startswith("patchfold")} == MAY_IMPORT[layer]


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
