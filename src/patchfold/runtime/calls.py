"""One call from arrays to results: view, check, allocate, compile, launch.

Nothing is written until all is checked. ``arrays`` are an operator's inputs, and then an ``out`` or None for
each of its results. One result comes back as it is, and several as a tuple.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from patchfold import devices
from patchfold.core import decisions
from patchfold.core.errors import GeometryError
from patchfold.core.operator import Arrays, CompiledOperator, Types
from patchfold.core.overlap import overlap
from patchfold.core.protocols import Argument, Arguments, Launch, WarmAdapter
from patchfold.core.view import HOST, ArraySignature, ArrayType, View
from patchfold.runtime import cache, warm
from patchfold.runtime.arguments import allocate, argument, check_writable, destination


class _Checked(NamedTuple):
    """What a call's options and the signatures of its arguments settle."""

    options: Any
    backend: str
    types: Sequence[ArrayType]  # of the results
    launches: dict[tuple[ArraySignature, ...], Launch]  # by the results' signatures


def call(operator: CompiledOperator[Any], options: Any, arrays: Arrays) -> Any:
    result = warm.call(operator, options, arrays)
    return by_views(operator, options, arrays) if result is None else result


def by_views(operator: CompiledOperator[Any], options: Any, arrays: Arrays) -> Any:
    """A first call, or one on arrays that `warm` does not take."""
    count = len(operator.inputs)
    first = argument(arrays[0], operator.inputs[0])
    named = zip(arrays[1:count], operator.inputs[1:], strict=True)
    given = [first, *(None if array is None else argument(array, name) for array, name in named)]
    given += [None if out is None else destination(out) for out in arrays[count:]]
    checked = _checked(operator, options, given)
    _check_apart(operator, given)
    pairs = list(zip(given[count:], checked.types, strict=True))
    results = [out or first._replace(view=allocate(first, *wanted)) for out, wanted in pairs]
    arguments = [*given[:count], *results]
    signatures = [each and each.view.signature for each in arguments]
    launch = checked.launches.get(key := tuple(result.view.signature for result in results))
    if launch is None:
        launch = cache.compiled(operator.compile, checked.options, checked.backend, signatures)
        checked.launches[key] = launch
    workspace = [first._replace(view=allocate(first, *launch.workspace))] if launch.workspace else []
    run(launch, arguments + workspace, given[count:])
    if isinstance(first.adapter, WarmAdapter) and _can_be_warm(launch, first, arrays, arguments):
        compiled = warm.CompiledCall(launch, first.adapter, signatures, given[count:])
        warm.remember(operator, options, arrays, compiled)
    returned = [
        out.array if out else first.adapter.result(result.view, first.array)
        for (out, _), result in zip(pairs, results, strict=True)
    ]
    return returned[0] if len(returned) == 1 else tuple(returned)


def run(launch: Launch, arguments: Arguments, outs: Arguments = ()) -> None:
    """On the stream of the first argument. ``outs`` are those that are the caller's own to overwrite."""
    present = list(filter(None, arguments))
    launch([each.view.address if each else 0 for each in arguments], present[0].view.stream, arguments)
    for each in present:
        each.adapter.finished(each.view)
    for out in filter(None, outs):
        out.adapter.written(out.array)


def run_on_views(launch: Launch, *views: View | None) -> None:
    """For parts of arrays that are all on the host or on one CUDA stream."""
    launch([view.address if view else 0 for view in views], views[0] and views[0].stream)


def explain(operator: CompiledOperator[Any], options: Any, inputs: Arguments) -> tuple[list[Argument], str]:
    """The results, not filled in; and how they would be computed, for people."""
    checked, first = _checked(operator, options, [*inputs, *[None] * len(operator.results)]), inputs[0]
    assert first is not None
    results = [first._replace(view=allocate(first, *wanted)) for wanted in checked.types]
    signatures = [each and each.view.signature for each in (*inputs, *results)]
    with decisions.recorded() as reasons:
        launch = cache.compiled(operator.compile, checked.options, checked.backend, signatures)
    title = f"== {operator.name} on backend {checked.backend} =="
    return results, "\n".join([title, *reasons, "", launch.explain()])


def _checked(operator: CompiledOperator[Any], options: Any, given: Arguments) -> _Checked:
    arguments = tuple(each and (type(each.array), each.view.signature) for each in given)
    types: Types = [each and ArrayType(each.view.shape, each.view.dtype) for each in given]
    inputs, outs = types[: len(operator.inputs)], types[len(operator.inputs) :]
    if (spelling := warm.key_of(options)) is None:
        options = operator.check(options, inputs, outs)
        spelling = options.key()
    checked: _Checked | None = cache.find(key := (operator, spelling, arguments))
    if checked is None:
        options = operator.check(options, inputs, outs)
        operator.check_values(options, [each and each.array for each in given], lambda _: None)
        results = operator.result_types(options, inputs)
        _check_places(operator, given, results)
        assert given[0] is not None
        backend = devices.choose(options.backend, given[0].view.device)
        cache.store(key, checked := _Checked(options, backend, results, {}))
    return checked


def _check_places(operator: CompiledOperator[Any], given: Arguments, results: Sequence[ArrayType]) -> None:
    named = zip(operator.inputs + operator.results, given, strict=True)
    views, first = {name: each.view for name, each in named if each}, operator.inputs[0]
    for name, (shape, _) in zip(operator.results, results, strict=True):
        if out := views.get(name):
            if out.shape != shape:
                raise GeometryError(
                    f"{name} has shape {out.shape} but the result has shape {shape}; they must be equal"
                )
            check_writable(out.signature)
    device = views[first].device
    for name, view in views.items():
        if view.device != device and not (view.device == HOST and name in operator.tables):
            remedy = "keep it there or on the host" if name in operator.tables else "move them to one device"
            raise GeometryError(f"{name} is on {view.device} but {first} is on {device}; {remedy}")


def _check_apart(operator: CompiledOperator[Any], given: Arguments) -> None:
    named = list(zip(operator.inputs + operator.results, given, strict=True))
    for at, (name, out) in enumerate(named[len(operator.inputs) :], len(operator.inputs)):
        for other, each in named[:at]:
            if out and each and overlap(out.view, each.view):
                raise GeometryError(
                    f"{name} overlaps {other}, which is in use while {name} is written; pass a copy of one"
                )


def _can_be_warm(launch: Launch, first: Argument, arrays: Arrays, arguments: Arguments) -> bool:
    """Whether each array is read in place, by the first one's library or by NumPy, or is new and aligned."""
    return not launch.needs_arguments and all(
        not each.view.signature.misalignment
        if array is None
        else each.view.owner is array and (each.adapter is first.adapter or type(array) is np.ndarray)
        for array, each in zip(arrays, arguments, strict=True)
        if each
    )
