"""A convolution as steps on parts of its arrays, recorded by the first call and replayed by the next.

Checking a layer and slicing its pieces takes as long as a small layer's GEMM, and comes out the same whenever
the arrays have the same signatures and the options are the same.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from patchfold.composite.convolution.shapes import LayerOptions
from patchfold.core.dtypes import DType
from patchfold.core.protocols import Argument, Arguments, Launch
from patchfold.core.view import ArraySignature, View, byte_span
from patchfold.runtime import cache, calls, warm
from patchfold.runtime.arguments import allocate, argument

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
    action: Callable[..., Any]  # a launch, or a function of the library's arrays
    parts: tuple[_Part | None, ...]


class Program:
    """Does each step at once, and notes it."""

    def __init__(self, arguments: list[Argument]) -> None:
        self.source, self.slots = arguments[0], [each.view for each in arguments]
        self.allocations: list[tuple[tuple[int, ...], DType]] = []
        self.steps: list[_Step] = []
        self.replayable = all(each.adapter is self.source.adapter for each in arguments)

    def allocate(self, like: Argument, shape: tuple[int, ...], dtype: DType) -> View:
        """The first allocation is the result."""
        self.allocations.append((shape, dtype))
        self.slots.append(allocate(like, shape, dtype))
        return self.slots[-1]

    def launch(self, launch: Launch, arguments: Arguments) -> None:
        calls.run(launch, arguments)
        self._note(launch, [each and each.view for each in arguments])

    def apply(self, function: Callable[..., Any], *arrays: Any) -> None:
        function(*arrays)
        self._note(function, [argument(array, "x").view for array in arrays] if self.replayable else [])

    def _note(self, action: Callable[..., Any], views: list[View | None]) -> None:
        self.replayable &= len(self.steps) < _MOST_STEPS
        if self.replayable:
            self.steps.append(_Step(action, tuple(view and self._part(view) for view in views)))

    def _part(self, view: View) -> _Part | None:
        """None for a copy that a library made, or where two arguments share memory."""
        holders = [slot for slot, whole in enumerate(self.slots) if _holds(whole, view.address)]
        self.replayable &= len(holders) == 1
        if not self.replayable:
            return None
        return _Part(holders[0], view.address - self.slots[holders[0]].address, view.signature)

    def replayer(self) -> Callable[[list[Argument]], Any]:
        """It keeps none of this call's arrays."""
        return functools.partial(_replay, self.allocations, self.steps)


def _holds(whole: View, address: int) -> bool:
    low, end = byte_span(whole.shape, whole.strides, whole.dtype.itemsize)
    return low <= address - whole.address < end


def _replay(
    allocations: list[tuple[tuple[int, ...], DType]], steps: list[_Step], arguments: list[Argument]
) -> Any:
    source = arguments[0]
    slots = [each.view for each in arguments] + [allocate(source, *each) for each in allocations]
    for action, parts in steps:
        views: list[Any] = [part and part.view(slots) for part in parts]
        if isinstance(action, Launch):
            calls.run_on_views(action, *views)
        else:
            action(*map(source.adapter.array_of, views))
    return slots[len(arguments)].owner


def run(compute: Callable[..., Any], options: LayerOptions, x: Any, weight: Any, bias: Any) -> Any:
    """``compute(program, arguments, options)``, or a replay of it."""
    arguments = [argument(x, "x"), argument(weight, "weight")]
    arguments += [] if bias is None else [argument(bias, "bias")]
    spelling = arguments[0].adapter.namespace and warm.key_of(options)
    key = compute, spelling, *((each.adapter, each.view.signature) for each in arguments)
    if replay := cache.find(key):
        return replay(arguments)
    program = Program(arguments)
    result = compute(program, arguments, options)
    if spelling and program.replayable:
        cache.store(key, program.replayer())
    return result
