"""A warm call on tensors, recognised by one check in C++.

`runtime.warm` asks each tensor for seven of its properties, and hashes them. That is a fifth of a small
call's time, and more on autograd's thread, whose caches are cold.
"""

import functools
from collections.abc import Callable, Iterator
from marshal import dumps
from types import CodeType
from typing import Any, cast

from torch import is_grad_enabled

from patchfold.arrays.torch import ADAPTER
from patchfold.arrays.torch_private import TensorGuards, is_quiet, may_autocast
from patchfold.core.operator import Arrays
from patchfold.core.view import MAX_ALIGNMENT
from patchfold.frameworks.torch.direct import is_direct
from patchfold.runtime import cache, calls, warm

# Calls that share their options and their first shape are tried in turn. Any more of them take the long way.
_MOST_VARIANTS = 8


def call(operator: Any, options: Any, arrays: Arrays) -> Any:
    """As `warm.call`, but the options may be `Spelled`. None also if more than autograd is watching.

    A first call with such options runs here too if it is direct, since registering the operators takes 20 ms.
    """
    first, is_spelled = arrays[0], type(options) is tuple
    if not is_quiet(first) or (is_spelled and operator.autocasts and may_autocast()):
        return None
    try:
        key = operator, dumps(options, 2) if is_spelled else options.key(), first.shape
        variants, addresses = cache.find(key, ()), None
        for variant in variants:
            if addresses := variant[0](*arrays):
                break
    except (AttributeError, *warm.NOT_PLAIN):
        return None
    if addresses:
        return variant[1](arrays, addresses)
    options = operator.named(options) if is_spelled else options
    if len(variants) < _MOST_VARIANTS and _can_guard(arrays):
        if not (compiled := warm.find(operator, options, arrays)):
            is_first = is_spelled and is_direct(options.backend, arrays)
            return calls.by_views(operator, options, arrays) if is_first else None
        cache.store(key, (*variants, (_recogniser(arrays), compiled.run)))
    return warm.call(operator, options, arrays)


def _can_guard(arrays: Arrays) -> bool:
    are_plain = all(each is None or type(each) in ADAPTER.plain_types for each in arrays)
    return are_plain and TensorGuards is not None


def _recogniser(arrays: Arrays) -> Callable[..., list[int] | None]:
    """A function of arrays that gives their addresses if they are like these, and otherwise something false.

    It is written out for each array, because loops over them would take an eighth of a small call's time.
    """
    tensors = {f"x{at}": each for at, each in enumerate(arrays) if each is not None}
    names = [f"x{at}" for at in range(len(arrays))]
    conditions = [f"{name} is None" for name in names if name not in tensors] + [*_conditions(tensors)]
    addresses = ", ".join(f"{name}_address" if name in tensors else "0" for name in names)
    source = f"lambda {', '.join(names)}: {' and '.join(conditions)} and [{addresses}]"
    scope = {f"{name}_type": type(each) for name, each in tensors.items()}
    scope |= {"matches": _guard(*tensors.values()), "is_grad_enabled": is_grad_enabled}
    return cast("Callable[..., list[int] | None]", eval(_compiled(source), scope))


def _conditions(tensors: dict[str, Any]) -> Iterator[str]:
    for name, tensor in tensors.items():
        address, found = tensor.data_ptr(), f"({name}_address := {name}.data_ptr())"
        yield f"type({name}) is {name}_type"
        yield found if address else f"not {found}"  # Some tensors have no memory.
        yield f"{name}_address % {MAX_ALIGNMENT} == {address % MAX_ALIGNMENT}"
        # Inside `__torch_dispatch__`, a guard does not see that a view is lazily negated or conjugated.
        yield f"not {name}.is_neg()" + f" and not {name}.is_conj()" * tensor.is_complex()
    # A guard that asks a nested tensor for its strides aborts the process. The first one has shown a shape.
    yield from (f"not {name}.is_nested" for name in [*tensors][1:])
    if any(tensor.requires_grad for tensor in tensors.values()):
        yield f"is_grad_enabled() is {is_grad_enabled()}"
    yield f"matches({', '.join(tensors)})"


@functools.cache
def _compiled(source: str) -> CodeType:
    return compile(source, "<patchfold guard>", "eval")


def _guard(*tensors: Any) -> Any:
    """It compares shapes, strides, types, devices and the need for a gradient."""
    if len({*map(id, tensors)}) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    guards = [*map(_guard, tensors)]  # One of them would never match a tensor that is passed twice.
    return lambda *given: all(guard(each) for guard, each in zip(guards, given, strict=True))
