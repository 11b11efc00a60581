"""How far to unroll a shader's innermost loop, for drivers that cap a thread's loop iterations (rounds)."""

from typing import Any, cast

from patchfold.codegen.walks import Spanning
from patchfold.core.errors import BackendError
from patchfold.operators.columns.gpu.kernels.fold import Fold

# Beyond this many copies of a loop's body, compiling takes minutes.
_MOST_BODIES = 256


def bodies_for(schedule: Any, limit: int) -> int:
    """How many bodies a round of the innermost loop must hold, so that all rounds stay in the limit."""
    lengths = _loop_lengths(schedule) if isinstance(schedule, Fold) else []
    bodies = 1
    while lengths and _rounds(lengths, bodies) * schedule.mapping.width * schedule.mapping.repeat >= limit:
        bodies *= 2
        if bodies > _MOST_BODIES:
            raise BackendError(
                f"one element would take loops of {lengths} rounds, and this driver stops at {limit}; use "
                "less padding, algorithm='auto', or another backend"
            )
    return bodies


def _loop_lengths(fold: Fold) -> list[int]:
    """The most rounds of each loop, outermost first."""
    lengths = []
    for axis in fold.axes if fold.pad_mode != "constant" else ():
        size, reach, before = (cast("int", n) for n in (axis.shape.size, axis.shape.reach, axis.shape.before))
        if fold.pad_mode == "edge":
            lengths.append(reach if size == 1 else max(before, reach - before - size) + 1)
        else:
            mirrored = max(2 * size - 2 * (fold.pad_mode == "reflect"), 1)
            copies, period = (1, size) if fold.pad_mode == "wrap" else (2, mirrored)
            lengths.append(min(reach, copies * -(-reach // period)))
    for axis in fold.axes[: fold.looped]:
        shape = axis.shape
        most = -(-shape.extent // shape.stride) if isinstance(axis.walk, Spanning) else shape.most_taps
        lengths.append(min(most, cast("int", shape.windows)))
    return lengths


def _rounds(lengths: list[int], bodies: int) -> int:
    """A loop also spends a round on finding that it is done."""
    rounds, entries = 0, 1
    for length in [*lengths[:-1], -(-lengths[-1] // bodies)]:
        rounds, entries = rounds + entries * (length + 1), entries * length
    return rounds
