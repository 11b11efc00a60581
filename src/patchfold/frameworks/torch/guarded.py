"""A warm call on tensors, recognised by one check in C++.

`runtime.warm` asks each tensor for seven of its properties, and hashes them. That is a fifth of a small
call's time, and more on autograd's thread, whose caches are cold.
"""

from collections.abc import Callable, Hashable, Iterator
from marshal import dumps
from typing import Any

from torch import is_grad_enabled

from patchfold.arrays.torch import ADAPTER
from patchfold.arrays.torch_private import TensorGuards, is_quiet, may_autocast
from patchfold.core.operator import Arrays
from patchfold.core.scripts import Script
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
        variants = cache.find(key, ())
    except (AttributeError, *warm.NOT_PLAIN):
        return None
    for variant in variants:
        if (result := variant(arrays)) is not False:
            return result
    return _unguarded(operator, options, arrays, key, variants)


def _unguarded(operator: Any, options: Any, arrays: Arrays, key: Hashable, variants: tuple[Any, ...]) -> Any:
    """A call that matches none of its key's variants. If it is compiled, it becomes one."""
    is_spelled = type(options) is tuple
    options = operator.named(options) if is_spelled else options
    if len(variants) < _MOST_VARIANTS and _can_guard(arrays):
        if not (compiled := warm.find(operator, options, arrays)):
            is_first = is_spelled and is_direct(options.backend, arrays)
            return calls.by_views(operator, options, arrays) if is_first else None
        cache.store(key, (*variants, _variant(arrays, compiled)))
    return warm.call(operator, options, arrays)


def _can_guard(arrays: Arrays) -> bool:
    are_plain = all(each is None or type(each) in ADAPTER.plain_types for each in arrays)
    return are_plain and TensorGuards is not None


def _variant(arrays: Arrays, compiled: Any) -> Callable[[Arrays], Any]:
    """A function of arrays: False unless they are like these, and otherwise what ``compiled.run`` gives."""
    names = [f"x{at}" for at in range(len(arrays))]
    script, given = Script("arrays"), dict(zip(names, arrays, strict=True))
    script.add(f"[{', '.join(names)}] = arrays")
    script.add(f"try: alike = {' and '.join(_conditions(script, given))}")
    script.add(f"except {script.name(warm.NOT_PLAIN)}: return False", "if not alike: return False")
    addresses = ("0" if each is None else f"{name}_address" for name, each in given.items())
    script.add(f"addresses = [{', '.join(addresses)}]")
    if type(compiled) is warm.CompiledCall:
        compiled.write(script, names)
    else:
        script.add(f"return {script.name(compiled.run)}(arrays, addresses)")
    return script.function()


def _conditions(script: Script, arrays: dict[str, Any]) -> Iterator[str]:
    tensors = {name: each for name, each in arrays.items() if each is not None}
    yield from (f"{name} is None" for name in arrays if name not in tensors)
    for name, tensor in tensors.items():
        address, found = tensor.data_ptr(), f"({name}_address := {name}.data_ptr())"
        yield f"type({name}) is {script.name(type(tensor))}"
        yield found if address else f"not {found}"  # Some tensors have no memory.
        yield f"{name}_address % {MAX_ALIGNMENT} == {address % MAX_ALIGNMENT}"
        # Inside `__torch_dispatch__`, a guard does not see that a view is lazily negated or conjugated.
        yield f"not {name}.is_neg()" + f" and not {name}.is_conj()" * tensor.is_complex()
    # A guard that asks a nested tensor for its strides aborts the process. The first one has shown a shape.
    yield from (f"not {name}.is_nested" for name in [*tensors][1:])
    if any(tensor.requires_grad for tensor in tensors.values()):
        yield f"{script.name(is_grad_enabled)}() is {is_grad_enabled()}"
    yield f"{script.name(_guard(*tensors.values()))}({', '.join(tensors)})"


def _guard(*tensors: Any) -> Any:
    """It compares shapes, strides, types, devices and the need for a gradient."""
    if len({*map(id, tensors)}) == len(tensors):
        return TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
    guards = [*map(_guard, tensors)]  # One of them would never match a tensor that is passed twice.
    return lambda *given: all(guard(each) for guard, each in zip(guards, given, strict=True))
