"""Tests that need a process of their own, or much of the machine's memory."""

import contextlib
import os
import subprocess
import sys
from pathlib import Path

import pytest


def run_alone(function, *arguments):
    """Call a test module's function in a new interpreter, where nothing is compiled or initialised."""
    program = f"import {function.__module__} as module; module.{function.__name__}(*{arguments!r})"
    done = subprocess.run(
        [sys.executable, "-X", "faulthandler", "-c", program],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stderr


def require_memory(size):
    """Twice ``size`` must be free, because other tests run meanwhile."""
    if sys.platform != "linux":
        pytest.skip("reads /proc")
    free = 1024 * int(Path("/proc/meminfo").read_text().partition("MemAvailable:")[2].split()[0])
    for limit in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):
            free = min(free, int(Path("/sys/fs/cgroup", limit).read_text()))
    if free < 2 * size:
        pytest.skip(f"needs {2 * size / 1e9:.0f} GB of free memory")
