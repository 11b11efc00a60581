"""The stages of a correlation that is summed, as the gradient of weights that broadcast is.

A few long sums would leave the device idle. So partial sums go to the workspace, and are then added up.
"""

import math

import numpy as np

from patchfold.core import dtypes
from patchfold.core.protocols import InOrder, Launch
from patchfold.core.view import ArrayType
from patchfold.core.window import Shape
from patchfold.operators.weighted.lowering import Call
from patchfold.operators.weighted.problem import Argument, Signatures, Total

# Independent sums that keep each kind of device busy.
_CPU_SUMS, _GPU_SUMS = 2**13, 2**20
# Along the last axis there are at least so many: a few vectors or warps.
_LAST_PERIOD = 128


def summed_correlation(call: Call) -> Launch:
    result, upsample, (batch, periods) = call.arguments["weights"], call.options.upsample, _periods(call)

    def correlation(into: Argument) -> Launch:
        return call.stage(
            "correlation", call.arguments | {"weights": into}, batch_periods=batch, periods=periods
        )

    outputs = periods if call.weights.phases else tuple(map(math.prod, zip(periods, upsample, strict=True)))
    partial = call.weights._replace(batch=batch, phases=call.weights.phases and upsample, outputs=outputs)
    shape, final = partial.joined(call.options.window), result.signature.shape
    if shape == final:
        return correlation(result)
    number = np.result_type(dtypes.native(result.signature.dtype), np.float32)
    terms = call.in_workspace(shape, number)
    # The longest axis is added up first, so that no thread has to add all the terms of its result.
    longest = max(range(len(shape)), key=lambda dim: shape[dim] // final[dim])
    shorter = (*shape[:longest], final[longest], *shape[longest + 1 :])
    if shorter == final:
        return InOrder([correlation(terms), _total(call, terms, result)], ArrayType(shape, number))
    halfway = call.in_workspace(shorter, number, after=terms)
    stages = [correlation(terms), _total(call, terms, halfway), _total(call, halfway, result)]
    return InOrder(stages, ArrayType((math.prod(shape) + math.prod(shorter),), number))


def _periods(call: Call) -> tuple[Shape, Shape]:
    """Of the batch axes and of the windows. They grow from the last axis on, until there are enough sums."""
    own, full = call.weights, (*call.sizes.batch, *call.sizes.windows)
    periods = [
        1 if size == 1 else count for size, count in zip((*own.batch, *own.outputs), full, strict=True)
    ]
    per_window = own.groups * own.taps * math.prod(call.options.upsample)
    enough = (_CPU_SUMS if call.backend == "cpu" else _GPU_SUMS) // per_window
    periods[-1] = max(periods[-1], min(full[-1], _LAST_PERIOD))
    for dim in [*reversed(range(len(full) - 1)), len(full) - 1]:
        periods[dim] = max(periods[dim], min(full[dim], periods[dim] * enough // math.prod(periods)))
    return tuple(periods[: len(own.batch)]), tuple(periods[len(own.batch) :])


def _total(call: Call, terms: Argument, result: Argument) -> Launch:
    def total(signatures: Signatures) -> Total:
        source, target = signatures.values()
        dims = list(zip(source.shape, source.strides, target.shape, target.strides, strict=True))
        kept = tuple((count, stride, own) for count, stride, size, own in dims if size > 1)
        summed = tuple((count, stride) for count, stride, size, _ in dims if count > size)
        return Total((source.dtype, target.dtype), kept, summed)

    launch: Launch = call.device.prepare_total(total, {"terms": terms, "total": result}, call.backend)
    return launch
