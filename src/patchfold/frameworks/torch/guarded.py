"""A warm call on tensors, recognised by one check in C++.

`runtime.warm` asks each tensor for seven of its properties, and hashes them. That is a third of a small
call's time, and more on autograd's thread, whose caches are cold.
"""

from marshal import dumps
from operator import itemgetter
from typing import Any

from torch import is_grad_enabled

from patchfold.arrays.torch import ADAPTER
from patchfold.arrays.torch_private import TensorGuards, is_quiet, may_autocast
from patchfold.core.operator import Arrays
from patchfold.core.view import MAX_ALIGNMENT
from patchfold.runtime import cache, warm

# Calls that share their options and their first shape are tried in turn. Any more of them take the long way.
_MOST_VARIANTS = 4


def call(operator: Any, options: Any, arrays: Arrays) -> Any:
    """As `warm.call`, but the options may be `Spelled`. None also if more than autograd is watching."""
    is_spelled = type(options) is tuple
    if not is_quiet(arrays[0]) or (is_spelled and operator.autocasts and may_autocast()):
        return None
    try:
        spelling = dumps(options, 2) if is_spelled else options.key()
        key = operator, spelling, arrays[0].shape, is_grad_enabled(), *map(type, arrays)
        variants = cache.find(key, ())
    except (AttributeError, *warm.NOT_PLAIN):
        return None
    for matches, tensors, misalignments, run in variants:
        if matches(*tensors(arrays)):
            addresses = [0] * len(arrays)
            for at, misalignment in misalignments:
                addresses[at] = address = arrays[at].data_ptr()
                if address % MAX_ALIGNMENT != misalignment or not address:
                    break
            else:
                return run(arrays, addresses)
    options = operator.named(options) if is_spelled else options
    if len(variants) < _MOST_VARIANTS and _are_tensors(arrays):
        if not (compiled := warm.find(operator, options, arrays)):
            return None
        cache.store(key, (*variants, _variant(arrays, compiled)))
    return warm.call(operator, options, arrays)


def _are_tensors(arrays: Arrays) -> bool:
    return TensorGuards is not None and all(
        each is None or type(each) in ADAPTER.plain_types for each in arrays
    )


def _variant(arrays: Arrays, compiled: Any) -> tuple[Any, ...]:
    """The guard compares shapes, strides, types, devices, lazy conjugation and the need for a gradient."""
    places = [at for at, each in enumerate(arrays) if each is not None]
    tensors = itemgetter(*places) if len(places) > 1 else itemgetter(slice(1))
    guard = TensorGuards(*tensors(arrays), dynamic_dims_sizes=None, dynamic_dims_strides=None)
    return guard.check, tensors, [(at, arrays[at].data_ptr() % MAX_ALIGNMENT) for at in places], compiled.run
