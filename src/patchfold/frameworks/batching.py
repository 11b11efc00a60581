"""`vmap` over any of an operator's inputs."""

from collections.abc import Callable, Sequence
from typing import Any

from patchfold.core.library import Library
from patchfold.core.operator import Arrays, Operator


def vmap(
    lib: Library,
    operator: Operator[Any],
    apply: Callable[[Any, Arrays], Arrays],
    options: Any,
    inputs: Arrays,
    dims: Sequence[int | None],
) -> Arrays:
    """Results have the mapped axis first. It is one more batch axis; a mapped table takes a call each."""
    mapped = {at: _to_front(lib, inputs[at], dim) for at, dim in enumerate(dims) if dim is not None}
    ranks = [None if each is None else each.ndim - (at in mapped) for at, each in enumerate(inputs)]
    batched = operator.batched_inputs(options, ranks)
    if not all(operator.inputs[at] in batched for at in mapped):
        return lib.map(
            lambda one: apply(options, [one.get(at, each) for at, each in enumerate(inputs)]), mapped
        )
    size, whole = next(iter(mapped.values())).shape[0], list(inputs)
    for at, (name, each) in enumerate(zip(operator.inputs, inputs, strict=True)):
        if name in batched and each is not None:
            whole[at] = mapped[at] if at in mapped else lib.xp.broadcast_to(each, (size, *each.shape))
    return apply(operator.with_batch(options, lambda batch: (size, *batch)), whole)


def batched_inputs(operator: Operator[Any], options: Any, inputs: Arrays) -> tuple[str, ...]:
    return operator.batched_inputs(options, [None if each is None else each.ndim for each in inputs])


def _to_front(lib: Library, array: Any, dim: int) -> Any:
    return lib.permute(array, [dim, *range(dim), *range(dim + 1, array.ndim)])
