"""Asking a GPU backend for its status in another process.

To answer, a backend starts its driver, which a forked child can then not use, and imports PyOpenGL, which
then keeps its window system.
"""

import concurrent.futures
import functools
import json
import os
import subprocess
import sys

from patchfold.core.protocols import Status

# Drivers print too, so the answer is marked.
_MARK = "patchfold status: "
_PROGRAM = f"""
import json, sys
name, sys.path[:] = sys.argv[1], sys.argv[2:]
from patchfold import devices
status = devices.load(name).status()
print("\\n{_MARK}" + json.dumps([status.available, status.detail]), flush=True)
"""


def statuses(names: list[str]) -> dict[str, Status | None]:
    """None where no Python answers, as in a program that embeds it."""
    if getattr(sys, "frozen", False) or not sys.executable:  # A frozen program would start itself again.
        return {}
    ask = functools.partial(_ask, path=tuple(map(str, sys.path)), variables=frozenset(os.environ.items()))
    with concurrent.futures.ThreadPoolExecutor() as pool:
        return dict(zip(names, pool.map(ask, names), strict=True))


@functools.lru_cache(8)  # The latest answer of each backend; a variable may choose another device.
def _ask(name: str, path: tuple[str, ...], variables: frozenset[tuple[str, str]]) -> Status | None:
    # -P keeps a json.py in the working folder from being imported.
    command = [sys.executable, "-P", "-c", _PROGRAM, name, *path]
    try:
        done = subprocess.run(command, env=dict(variables), stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return None
    answer = done.stdout.decode(errors="replace").partition(_MARK)[2]
    return Status(*json.loads(answer.splitlines()[0])) if answer else None
