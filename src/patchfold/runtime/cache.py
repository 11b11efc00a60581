"""The one cache of compiled calls, for every operator, option and array library."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from patchfold.core import forking
from patchfold.devices import float_mode

Function = TypeVar("Function", bound=Callable[..., Any])

# Enough for every layer of a large model in both directions, at a few kilobytes each.
_ENTRIES_KEPT = 3072
_entries: dict[Any, Any] = {}

find, clear = _entries.get, _entries.clear


def store(key: Any, entry: Any) -> None:
    """The oldest entry makes room. Keeping the order of use would cost every warm call."""
    with forking.LOCK:
        if len(_entries) >= _ENTRIES_KEPT:
            del _entries[next(iter(_entries))]
        _entries[key] = entry


@float_mode.standard  # Python computes a kernel's constants.
def compiled(compile: Callable[..., Any], *arguments: Any) -> Any:
    """``compile(*arguments)``, where it is safe to plan, import and compile."""
    with forking.LOCK:
        return compile(*arguments)


def memoized(compile: Function) -> Function:
    """For the parts of a composite call, whose arguments are checked and hashable."""

    @functools.wraps(compile)
    def cached(*arguments: Any) -> Any:
        entry = find(key := (compile, arguments))
        if entry is None:
            store(key, entry := compiled(compile, *arguments))
        return entry

    return cast("Function", cached)
