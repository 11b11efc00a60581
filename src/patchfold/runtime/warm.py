"""A repeated call: one lookup, an allocation and a launch.

A small call costs more in Python than in its kernel. So all that follows from the options and from the
arrays' shapes, strides and types is settled by the first call, and later ones need only addresses.
"""

from collections.abc import Hashable
from operator import itemgetter
from typing import Any

from patchfold.arrays import IDENTIFIERS
from patchfold.core.operator import Arrays, Signatures
from patchfold.core.overlap import byte_extent
from patchfold.core.protocols import Arguments, Launch, WarmAdapter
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
        present = {at: each for at, each in enumerate(signatures) if each}
        self.launch, self.device = launch.by_address(), (device := present[0].device)
        first_result = len(signatures) - len(outs)
        self.returned = itemgetter(*range(first_result, len(signatures)))
        self.stream = adapter.stream_finder(device)
        self.outs = [(at, out.adapter.written) for at, out in enumerate(outs, first_result) if out]
        new = [at for at, out in enumerate(outs, first_result) if not out]
        self.types = {at: ArrayType(present[at].shape, present[at].dtype) for at in new}
        self.has_workspace = launch.workspace is not None
        if launch.workspace:
            self.types[len(signatures)] = launch.workspace
        self.allocators = [(at, adapter.allocator(*each, device)) for at, each in self.types.items()]
        extents = {at: byte_extent(each) for at, each in present.items() if at not in new}
        # For each array that is written and each other one: the distances at which they might overlap.
        self.hazards = [
            (out, other, low - extents[out][1], end - extents[out][0])
            for out, _ in self.outs
            for other, (low, end) in extents.items()
            if other != out and present[other].device == present[out].device
        ]

    def run(self, arrays: Arrays, addresses: list[int]) -> Any:
        for out, other, least, most in self.hazards:
            if least < addresses[out] - addresses[other] < most:
                return None  # Interleaved arrays need the exact test.
        results = [*arrays]
        if self.has_workspace:
            results.append(None)
            addresses.append(0)
        for at, allocate in self.allocators:
            try:
                results[at], addresses[at] = allocate(arrays[0])
            except MemoryError:
                raise cannot_allocate(*self.types[at], self.device) from None
        self.launch(addresses, self.stream())
        for at, written in self.outs:
            written(arrays[at])
        return self.returned(results)
