"""IEEE 754's default arithmetic for Python and NumPy, on a thread that flushes or rounds otherwise."""

import functools
import sys
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from patchfold.core import forking

P = ParamSpec("P")
R = TypeVar("R")

_LEAST_NORMAL, _EPSILON = sys.float_info.min, sys.float_info.epsilon


def standard(function: Callable[P, R]) -> Callable[P, R]:
    """Make ``function`` keep subnormals and round to nearest."""

    @functools.wraps(function)
    def in_standard_mode(*arguments: P.args, **options: P.kwargs) -> R:
        # Python's floats obey the same controls, so asking needs no compiled code.
        if _LEAST_NORMAL / 2 > 0 and 1 + _EPSILON / 4 == 1 and 1 - _EPSILON / 8 == 1:
            return function(*arguments, **options)
        controls = forking.load("patchfold.devices.cpu.controls")
        found = controls.exchange()
        try:
            return function(*arguments, **options)
        finally:
            controls.exchange(found)

    return in_standard_mode
