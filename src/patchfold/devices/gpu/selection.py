"""Letting the user choose a device, through an environment variable, by number or by part of its name."""

import os
from collections.abc import Sequence

from patchfold.core.errors import BackendError


def chosen(variable: str, names: Sequence[str]) -> int:
    """The first device, unless the variable names another."""
    wish = os.environ.get(variable, "")
    if wish.isdecimal() and int(wish) < len(names):
        return int(wish)
    for number, name in enumerate(names):
        if wish.lower() in name.lower() and len(wish) != 1:
            return number
    raise BackendError(
        f"{variable}={wish!r} matches no device; give a number or part of a name from {_listing(names)}"
    )


def described(variable: str, names: Sequence[str]) -> str:
    others = f"; {variable} chooses from {_listing(names)}" if len(names) > 1 else ""
    return names[chosen(variable, names)] + others


def _listing(names: Sequence[str]) -> str:
    return ", ".join(f"{number}: {name}" for number, name in enumerate(names))
