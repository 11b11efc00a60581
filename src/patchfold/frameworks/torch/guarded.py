"""A warm call on tensors, recognised by one check in C++.

`runtime.warm` asks each tensor for seven of its properties, and hashes them. That is a fifth of a small
call's time, and more on autograd's thread, whose caches are cold.
"""

from marshal import dumps
from operator import itemgetter
from typing import Any

from torch import is_grad_enabled

from patchfold.arrays.torch import ADAPTER
from patchfold.arrays.torch_private import TensorGuards, hides_lazy_views, is_quiet, may_autocast
from patchfold.core.operator import Arrays
from patchfold.core.view import MAX_ALIGNMENT
from patchfold.runtime import cache, warm

# Calls that share their options and their first shape are tried in turn. Any more of them take the long way.
_MOST_VARIANTS = 4


def call(operator: Any, options: Any, arrays: Arrays) -> Any:
    """As `warm.call`, but the options may be `Spelled`. None also if more than autograd is watching."""
    is_spelled, found = type(options) is tuple, None
    if not is_quiet(arrays[0]) or (is_spelled and operator.autocasts and may_autocast()):
        return None
    try:
        spelling = dumps(options, 2) if is_spelled else options.key()
        key = operator, spelling, arrays[0].shape, is_grad_enabled(), *map(type, arrays)
        variants, addresses = () if hides_lazy_views() else cache.find(key, ()), [0] * len(arrays)
        for matches, tensors, alignments, run in variants:
            for at, alignment in alignments:
                addresses[at] = address = arrays[at].data_ptr()
                # A guard that asks a nested tensor for its strides aborts the process.
                if (address and address % MAX_ALIGNMENT + 1) != alignment or arrays[at].is_nested:
                    break
            else:
                if matches(*tensors(arrays)):
                    found = run
                    break
    except (AttributeError, *warm.NOT_PLAIN):
        return None
    if found:
        return found(arrays, addresses)
    options = operator.named(options) if is_spelled else options
    if len(variants) < _MOST_VARIANTS and _can_guard(arrays):
        if not (compiled := warm.find(operator, options, arrays)):
            return None
        cache.store(key, (*variants, _variant(arrays, compiled)))
    return warm.call(operator, options, arrays)


def _can_guard(arrays: Arrays) -> bool:
    are_plain = all(each is None or type(each) in ADAPTER.plain_types for each in arrays)
    return are_plain and TensorGuards is not None and not hides_lazy_views()


def _variant(arrays: Arrays, compiled: Any) -> tuple[Any, ...]:
    """A guard, what picks its tensors, their places and alignments, and the call. No memory counts as 0."""
    addresses = {at: each.data_ptr() for at, each in enumerate(arrays) if each is not None}
    tensors = itemgetter(*addresses) if len(addresses) > 1 else itemgetter(slice(1))
    alignments = [(at, address and address % MAX_ALIGNMENT + 1) for at, address in addresses.items()]
    return _guard(*tensors(arrays)), tensors, alignments, compiled.run


def _guard(*tensors: Any) -> Any:
    """It compares shapes, strides, types, devices, lazy signs and the need for a gradient."""
    if len({*map(id, tensors)}) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    guards = [*map(_guard, tensors)]  # One of them would never match a tensor that is passed twice.
    return lambda *given: all(guard(each) for guard, each in zip(guards, given, strict=True))
