"""``patchfold info``."""

import platform

import patchfold as pf
from patchfold.devices import disk_cache

_NO_CACHE = "none, because there is no home folder; set PATCHFOLD_CACHE_DIR to a full path to keep kernels"


def run() -> None:
    print(f"patchfold {pf.__version__} on Python {platform.python_version()}, {platform.machine()}")
    for name, status in pf.backend_status().items():
        print(f"  {name:<10} {'available' if status.available else 'unavailable':<12} {status.detail}")
    print(f"threads for cpu: {pf.get_num_threads()}")
    print(f"kernel cache: {disk_cache.directory() or _NO_CACHE}")
