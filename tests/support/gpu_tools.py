"""Checking GPU kernels from outside: their source with no GPU, and their accesses under a tool."""

import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest

import patchfold as pf
from patchfold.codegen.gpu import dialects
from patchfold.devices.gpu import launch


class StandIn(launch.Runtime):
    """Takes the place of an H100, and keeps the source of its kernels."""

    dialect, name = dialects.CUDA, "sm_90"

    def __init__(self):
        self.sources = []

    def compile(self, source):
        self.sources.append(source)

    def queue(self, stream, arguments):
        return mock.MagicMock()


def under(tool, *arguments):
    """The output of a checking tool that is run on every schedule."""
    if not shutil.which(tool):
        (pytest.fail if os.environ.get("CI") and tool == "oclgrind" else pytest.skip)(f"install {tool}")
    paths = [
        Path(__file__).parents[1],
        Path(pf.__file__).parents[1],
        os.environ.get("PYTHONPATH", ""),
    ]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(map(str, paths)), "PYOPENCL_NO_CACHE": "1"}
    environment.pop("PATCHFOLD_OPENCL_DEVICE", None)
    done = subprocess.run(
        [tool, *arguments], env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )
    assert done.returncode == 0, done.stdout
    return done.stdout
