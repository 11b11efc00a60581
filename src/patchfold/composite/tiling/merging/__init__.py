"""The kernel that merges tiles into an image, element by element, under one of the `rules`."""

from patchfold import devices
from patchfold.composite.tiling.merging.rules import Element, Operand, Rule
from patchfold.core.protocols import InOrder, Launch
from patchfold.core.view import HOST, ArraySignature, Device, View
from patchfold.core.window import Shape
from patchfold.runtime import cache, calls

# Fewer elements do not fill a CPU's vector.
_LEAST_ROW = 8


def merge(rule: Rule, target: View, source: View) -> None:
    calls.run_on_views(prepare(rule, target, source), target, source)


def prepare(rule: Rule, target: View, source: View, *weights: View, overlapping: bool = False) -> Launch:
    """For any views of these shapes and strides. All are real, and the weights broadcast to the target.

    They are the tile's weight and `before`. For a separable rule they are instead two pairs of those, each
    stacked along a first axis: the last axis's, and that of the row of tiles.

    On the host, an ``overlapping`` target may repeat elements along its last two dimensions.
    """
    signatures = (ArraySignature(*view.signature[:4]) for view in (target, source, *weights))
    return _prepared(rule, overlapping, *signatures)


@cache.memoized
def _prepared(rule: Rule, overlapping: bool, *signatures: ArraySignature) -> Launch:
    shape, device = signatures[0].shape, signatures[0].device
    if 0 in shape:
        return InOrder([])
    order = _order(signatures[0], overlapping, device == HOST)
    operands = tuple(
        each._replace(strides=tuple(each.strides[dim] for dim in order))
        for each in _operands(rule, signatures)
    )
    return _on(device, Element(rule, operands), tuple(shape[dim] for dim in order), 1 + overlapping)


def _on(device: Device, element: Element[int], shape: Shape, serial: int) -> Launch:
    backend = devices.choose(None, device)
    if device == HOST:
        from patchfold.composite.tiling.merging import cpu

        return cpu.prepare(element, shape, serial)
    from patchfold.composite.tiling.merging import gpu

    return gpu.prepare(devices.load(backend).runtime_for(device), element, shape)


def _operands(rule: Rule, signatures: tuple[ArraySignature, ...]) -> list[Operand[int]]:
    pairs = [("weight", "before"), ("row_weight", "row_before")]
    names = [("target",), ("source",), *(pairs if rule.separable else [("weight",), ("before",)])]
    operands = []
    for pointer, (stacked, (shape, strides, dtype, *_)) in enumerate(zip(names, signatures, strict=False)):
        own = [0 if count == 1 else stride for count, stride in zip(shape, strides, strict=True)]
        own = own[len(stacked) - 1 :]
        broadcast = (*[0] * (len(signatures[0].shape) - len(own)), *own)
        operands += [
            Operand(name, pointer, at * strides[0], dtype, broadcast) for at, name in enumerate(stacked)
        ]
    return operands


def _order(target: ArraySignature, overlapping: bool, on_host: bool) -> list[int]:
    """The dimensions, outermost first, as the target lies in memory."""
    shape, strides = target.shape, target.strides
    dims = list(range(len(shape)))
    free = dims[:-2] if overlapping else dims
    order = sorted(free, key=lambda dim: (shape[dim] > 1, -abs(strides[dim])))
    if on_host and not overlapping and shape[order[-1]] < _LEAST_ROW <= shape[order[-2]]:
        order[-2:] = order[-1], order[-2]
    return order + dims[len(free) :]
