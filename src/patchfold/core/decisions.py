"""Why a planner turned a schedule down, for `Plan.explain`."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

_notes: ContextVar[list[str] | None] = ContextVar("notes", default=None)


def turn_down(schedule: str, reason: str) -> None:
    """Call it where a planner gives up on a schedule. The reason is a clause that a user can read."""
    notes = _notes.get()
    if notes is not None and (note := f"not {schedule}: {reason}") not in notes:
        notes.append(note)


@contextlib.contextmanager
def recorded() -> Iterator[list[str]]:
    """A line for each schedule that is turned down meanwhile."""
    notes: list[str] = []
    token = _notes.set(notes)
    try:
        yield notes
    finally:
        _notes.reset(token)
