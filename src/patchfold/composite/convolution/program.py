"""A convolution as steps on parts of its arrays, recorded by the first call and replayed by the next.

Checking a layer and slicing its pieces takes as long as a small layer's GEMM, and comes out the same whenever
the arrays have the same signatures and the options are the same.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from patchfold import calls
from patchfold.core.dtypes import DType
from patchfold.core.geometry import SHAPES_KEPT, is_plain
from patchfold.core.protocols import Launch
from patchfold.core.view import ArraySignature, View, byte_span
from patchfold.operators.columns.problem import Views

# A layer of more steps than this gains nothing from replay, and its program would be large.
_MOST_STEPS = 256


class _Part(NamedTuple):
    slot: int  # the arguments come first, and then what the call allocates
    offset: int
    signature: ArraySignature

    def view(self, slots: list[View]) -> View:
        whole = slots[self.slot]
        return View(self.signature, whole.address + self.offset, whole.owner, True, whole.stream)


class _Step(NamedTuple):
    launches: tuple[Launch, ...]
    function: Callable[..., Any] | None  # of the library's arrays, if there are no launches
    parts: tuple[_Part | None, ...]


class Program:
    """Does each step at once, and notes it."""

    def __init__(self, arguments: list[calls.Argument]) -> None:
        self.source, self.slots = arguments[0], [argument.view for argument in arguments]
        self.allocations: list[tuple[tuple[int, ...], DType]] = []
        self.steps: list[_Step] = []
        self.replayable = all(argument.adapter is self.source.adapter for argument in arguments)

    def allocate(self, like: calls.Argument, shape: tuple[int, ...], dtype: DType) -> View:
        """The first allocation is the result."""
        self.allocations.append((shape, dtype))
        self.slots.append(calls.allocate(like, shape, dtype))
        return self.slots[-1]

    def launch(self, call: calls.Call) -> None:
        call.run()
        self._note(call.recipe.launches, None, call.views)

    def apply(self, function: Callable[..., Any], *arrays: Any) -> None:
        function(*arrays)
        self._note(
            (), function, [calls.argument(array, "x").view for array in arrays] if self.replayable else []
        )

    def _note(self, launches: tuple[Launch, ...], function: Callable[..., Any] | None, views: Any) -> None:
        self.replayable &= len(self.steps) < _MOST_STEPS
        if self.replayable:
            self.steps.append(_Step(launches, function, tuple(view and self._part(view) for view in views)))

    def _part(self, view: View) -> _Part | None:
        """None for a copy that a library made, or where two arguments share memory."""
        holders = [slot for slot, whole in enumerate(self.slots) if _holds(whole, view.address)]
        self.replayable &= len(holders) == 1
        return (
            _Part(holders[0], view.address - self.slots[holders[0]].address, view.signature)
            if self.replayable
            else None
        )

    def replayer(self) -> Callable[[list[calls.Argument]], Any]:
        """It keeps none of this call's arrays."""
        return functools.partial(_replay, self.allocations, self.steps)


def _holds(whole: View, address: int) -> bool:
    low, end = byte_span(whole.shape, whole.strides, whole.dtype.itemsize)
    return low <= address - whole.address < end


def _replay(
    allocations: list[tuple[tuple[int, ...], DType]], steps: list[_Step], arguments: list[calls.Argument]
) -> Any:
    source = arguments[0]
    slots = [argument.view for argument in arguments] + [
        calls.allocate(source, *each) for each in allocations
    ]
    for launches, function, parts in steps:
        views: list[Any] = [part and part.view(slots) for part in parts]
        for launch in launches:
            launch(Views(*views))
        if function is not None:
            function(*map(source.adapter.array_of, views))
    return slots[len(arguments)].owner


@functools.lru_cache(SHAPES_KEPT, typed=True)
def _recorded(*key: Any) -> list[Callable[[list[calls.Argument]], Any]]:
    """Empty, or the one replayer."""
    return []


def run(compute: Callable[..., Any], x: Any, weight: Any, bias: Any, *options: Any) -> Any:
    """``compute(program, arguments, *options)``, or a replay of it."""
    arguments = [calls.argument(x, "x"), calls.argument(weight, "weight")]
    arguments += [] if bias is None else [calls.argument(bias, "bias")]
    adapter = arguments[0].adapter
    known = []
    if adapter.namespace is not None and is_plain(
        tuple(each for each in options if each is not None and type(each) is not bool)
    ):
        known = _recorded(
            compute,
            *(each.adapter for each in arguments),
            *(each.view.signature for each in arguments),
            *options,
        )
    if known:
        return known[0](arguments)
    program = Program(arguments)
    result = compute(program, arguments, *options)
    if program.replayable:
        known[:] = [program.replayer()]
    return result
