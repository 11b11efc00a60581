"""A repeated call: one lookup, an allocation and a launch.

A small call costs more in Python than in its kernel. So all that follows from the options and from the
arrays' shapes, strides and types is settled by the first call, and later ones need only addresses.
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from patchfold.arrays import IDENTIFIERS
from patchfold.core.operator import Arrays, Signatures
from patchfold.core.overlap import byte_extent
from patchfold.core.protocols import Arguments, Launch, WarmAdapter
from patchfold.core.scripts import Script
from patchfold.core.view import ArrayType
from patchfold.runtime import cache
from patchfold.runtime.arguments import cannot_allocate

# Not a plain array, or options that cannot be a key. The full checks then say what is wrong, if anything is.
NOT_PLAIN = (KeyError, RuntimeError, TypeError, ValueError)
_BARE = frozenset((int, bool, str, type(None)))


def call(operator: Hashable, options: Any, arrays: Arrays, only_key: bool = False) -> Any:
    """The result, or None if no such call has been compiled."""
    try:
        key: tuple[Hashable, ...] = operator, options.key()
        addresses: list[int] = []
        for array in arrays:
            if array is None:
                addresses.append(0)
            else:
                signature, address = IDENTIFIERS[type(array)](array)
                key += len(addresses), signature
                addresses.append(address)
        compiled = cache.find(key)
    except NOT_PLAIN:
        return None
    return key if only_key else compiled and compiled.run(arrays, addresses)


def find(operator: Hashable, options: Any, arrays: Arrays) -> Any:
    return cache.find(call(operator, options, arrays, only_key=True))


def remember(operator: Hashable, options: Any, arrays: Arrays, compiled: Any) -> None:
    """From now on, such a call is ``compiled.run(arrays, addresses)``."""
    if compiled and key_of(options) is not None and (key := call(operator, options, arrays, only_key=True)):
        cache.store(key, compiled)


def key_of(options: Any) -> Hashable:
    """None unless it is safe to store. A NumPy number marshals as bare bytes, which another could share."""
    try:
        hash(key := options.key())
    except NOT_PLAIN:
        return None
    return None if _has_buffer(options) else key


def _has_buffer(value: Any) -> bool:
    if isinstance(value, tuple | list):
        return any(_has_buffer(each) for each in value if type(each) not in _BARE)
    try:
        return memoryview(value) is not None
    except TypeError:
        return False


class CompiledCall:
    """``signatures`` are those of the inputs and results, and ``outs`` the results that were passed."""

    def __init__(self, launch: Launch, adapter: WarmAdapter, signatures: Signatures, outs: Arguments) -> None:
        self.launch, self.adapter, self.count = launch, adapter, len(signatures)
        self.present = {at: each for at, each in enumerate(signatures) if each}
        self.results = range(self.count - len(outs), self.count)
        self.outs = {at: out.adapter for at, out in zip(self.results, outs, strict=True) if out}
        self._run: Callable[[Arrays, list[int]], Any] | None = None

    @property  # Before Python 3.12, `cached_property` holds a lock, which a forked child could inherit.
    def run(self) -> Callable[[Arrays, list[int]], Any]:
        """Of the arrays and their addresses, to which it adds those of the new ones."""
        if self._run is None:
            script, names = Script("arrays", "addresses"), [f"x{at}" for at in range(self.count)]
            script.add(f"[{', '.join(names)}] = arrays")
            self.write(script, names)
            self._run = script.function()
        return self._run

    def write(self, script: Script, arrays: Sequence[str]) -> None:
        """The steps of `run`, on the variables that hold the arrays and on ``addresses``."""
        device, name = self.present[0].device, script.name
        for out, other, least, most in self._hazards():  # Interleaved arrays need the exact test.
            distance = f"addresses[{out}] - addresses[{other}]"
            script.add(f"if {name(least)} < {distance} < {name(most)}: return None")
        new = {at: ArrayType(self.present[at].shape, self.present[at].dtype) for at in self._new()}
        if self.launch.workspace:
            script.add("addresses.append(0)")
            arrays, new[self.count] = [*arrays, "workspace"], self.launch.workspace
        for at, kind in new.items():
            allocate = name(self.adapter.allocator(*kind, device))
            refusal = name(functools.partial(cannot_allocate, *kind, device))
            script.add(f"try: {arrays[at]}, addresses[{at}] = {allocate}({arrays[0]})")
            script.add(f"except MemoryError: raise {refusal}() from None")
        script.add(f"stream = {name(self.adapter.stream_finder(device))}()")
        self.launch.write(script)
        script.add(*(f"{name(adapter.written)}({arrays[at]})" for at, adapter in self.outs.items()))
        script.add(f"return {', '.join(arrays[at] for at in self.results)}")

    def _new(self) -> list[int]:
        return [at for at in self.results if at not in self.outs]

    def _hazards(self) -> list[tuple[int, int, int, int]]:
        """For each array that is written and each other one: the distances at which they might overlap."""
        extents = {at: byte_extent(each) for at, each in self.present.items() if at not in self._new()}
        return [
            (out, other, low - extents[out][1], end - extents[out][0])
            for out in self.outs
            for other, (low, end) in extents.items()
            if other != out and self.present[other].device == self.present[out].device
        ]
