"""A repeated backward pass that is only a few operators: one lookup, and then their launches.

Autograd runs it on a thread of its own, which finds its caches cold. There the rule's Python would take
longer than the kernels of a large layer.
"""

from typing import Any

from patchfold.core.operator import Arrays
from patchfold.runtime import warm


class Recorder:
    """Stands in for a library, and notes how a rule's operators follow from some arrays."""

    def __init__(self, lib: Any, arrays: Arrays) -> None:
        self._lib, self._values = lib, [None, *arrays]
        self._calls: list[tuple[Any, list[int | None], int]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lib, name)

    def apply(self, name: str, options: Any, *inputs: Any, like: Any = None) -> Any:
        result = self._lib.apply(name, options, *inputs, like=like)
        results = result if isinstance(result, tuple) else (result,)
        compiled = (
            None
            if getattr(like, "strides", None)
            else warm.find(self._lib.operator(name), options, (*inputs, *[None] * len(results)))
        )
        self._calls.append((compiled, [*map(self._place, inputs)], len(results)))
        self._values += results
        return result

    def replay(self, found: Arrays) -> "Replay | None":
        """Of the rule that returned these; None if it did anything else than call compiled operators."""
        places = [*map(self._place, found)]
        is_plain = all(
            type(compiled) is warm.CompiledCall and None not in inputs for compiled, inputs, _ in self._calls
        )
        return Replay(self._calls, places) if is_plain and None not in places else None

    def _place(self, array: Any) -> int | None:
        return next((at for at, each in enumerate(self._values) if each is array), None)


class Replay:
    """An entry in the cache of warm calls. A place counts None, the arrays, and then the results."""

    def __init__(self, calls: list[Any], places: list[Any]) -> None:
        self.calls = [
            (compiled.run, inputs, [None] * count, [0] * count) for compiled, inputs, count in calls
        ]
        self.places = places

    def run(self, arrays: Arrays, addresses: list[int]) -> list[Any]:
        values, addresses = [None, *arrays], [0, *addresses]
        for run, inputs, no_outs, zeros in self.calls:
            own = [addresses[at] for at in inputs] + zeros
            result = run([values[at] for at in inputs] + no_outs, own)
            values += result if type(result) is tuple else (result,)
            addresses += own[len(inputs) : len(inputs) + len(zeros)]
        return [values[at] for at in self.places]
