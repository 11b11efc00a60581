import os
import tempfile
from pathlib import Path
from unittest import mock

import hypothesis
import pytest
from support import effort, gpu_tools, kinds

import patchfold as pf
from patchfold import devices
from patchfold.codegen.cpu.target import runnable_levels
from patchfold.devices.gpu import launch
from patchfold.operators.columns import fixed_sizes
from patchfold.runtime import cache

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

hypothesis.settings.register_profile(
    "patchfold",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("patchfold")


def pytest_configure(config):
    """One empty kernel cache for the run, which its workers inherit."""
    if not hasattr(config, "workerinput"):
        folder = tempfile.TemporaryDirectory(prefix="patchfold-tests-")
        config.add_cleanup(folder.cleanup)
        os.environ["PATCHFOLD_CACHE_DIR"] = str(Path(folder.name, "kernels"))


def pytest_collection_modifyitems(config, items):
    """A command that picks tests, by name or by `-k` or `-m`, runs all their cases."""
    named = config.option.keyword or config.option.markexpr or any("::" in each for each in config.args)
    if not (effort.LONG or named):
        left_out = effort.left_out(items)
        config.hook.pytest_deselected(items=list(left_out))
        items[:] = [item for item in items if item not in left_out]


@pytest.fixture(params=list(devices.BACKENDS))
def backend(request):
    """Every backend, for tests on NumPy arrays."""
    if request.param == "gles" and request.node.get_closest_marker("wide"):
        pytest.skip("GLSL ES has no 64-bit numbers")
    return kinds.require(request.param)


@pytest.fixture(params=kinds.TARGETS, ids=str)
def target(request):
    """Every compiled backend with every kind of array that it reaches."""
    return request.param.required()


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    """Each kind of device that PyTorch has here."""
    if request.param == "cuda":
        kinds.Target("cuda", "torch_cuda").required()
    return request.param


@pytest.fixture
def replan():
    """Forgets compiled calls, for tests that change how they are planned."""

    threads = pf.get_num_threads()
    cache.clear()
    yield cache.clear
    cache.clear()
    pf.set_num_threads(threads)


@pytest.fixture(params=["native", "avx2", "sse2"])
def level(request, monkeypatch):
    if request.param not in ("native", *runnable_levels()):
        pytest.skip(f"this processor has no {request.param}")
    monkeypatch.setenv("PATCHFOLD_CPU", request.param)
    return request.param


@pytest.fixture
def sources(replan):
    """Of the kernels that calls on "cuda" ask for. Nothing runs."""
    device = gpu_tools.StandIn()
    stand_in = {"status": mock.Mock(), "runtime_for": lambda _: device}
    fixed_sizes._sizes.cache_clear()
    with (
        mock.patch.multiple(devices.load("cuda"), **stand_in),
        mock.patch.object(launch.GpuLaunch, "__call__"),
    ):
        yield device.sources
