"""The lock that `fork` waits for.

A child that is forked while another thread imports a module or compiles a kernel inherits that work half
done, and its locks held for good. So whatever is imported or compiled on first use is done under `LOCK`.
"""

import functools
import importlib
import os
import threading
from types import ModuleType

LOCK = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


@functools.cache
def load(module: str) -> ModuleType:
    with LOCK:
        return importlib.import_module(module)
