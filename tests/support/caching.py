"""For tests that change how calls are planned."""

import contextlib
from unittest import mock

from patchfold.runtime import cache


@contextlib.contextmanager
def uncached():
    """Every call is planned anew. Compiled kernels are still shared."""
    cache.clear()
    with mock.patch.object(cache, "store"):
        yield
