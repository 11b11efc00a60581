"""Python functions that are written out for one kind of call.

Loops over a call's few arrays, and the frames between its steps, would take a sixth of a small call's time.
"""

import functools
from collections.abc import Callable
from typing import Any


class Script:
    """Its lines hold no sizes, so calls of all sizes share a few compiled texts."""

    def __init__(self, *parameters: str) -> None:
        self._lines = [f"def warm_call({', '.join(parameters)}):"]
        self._values: dict[str, Any] = {}

    def name(self, value: Any) -> str:
        """What a line calls the value."""
        self._values[name := f"value{len(self._values)}"] = value
        return name

    def add(self, *lines: str) -> None:
        self._lines += lines

    def function(self) -> Callable[..., Any]:
        return _closing(", ".join(self._values), "\n        ".join(self._lines))(*self._values.values())


@functools.cache
def _closing(names: str, definition: str) -> Callable[..., Callable[..., Any]]:
    """A function of the named values that returns the defined one."""
    scope: dict[str, Callable[..., Callable[..., Any]]] = {}
    exec(f"def close({names}):\n    {definition}\n    return warm_call", scope)
    return scope["close"]
