"""Exact tests of whether arrays share memory, on any device. They read addresses, never elements."""

import functools
from typing import Any

import numpy as np

from patchfold.core.dtypes import Array
from patchfold.core.geometry import SHAPES_KEPT
from patchfold.core.view import ArraySignature, View, array_at, byte_span

# The exact test is NP-hard. Slices of one buffer take a handful of steps; this many take about a second.
_MAX_WORK: Any = 10**7
# Keeps the stand-in addresses of OpenCL offsets and of lone signatures clear of null.
_ORIGIN = 2**20


def overlap(first: View, second: View) -> bool:
    (first_memory, first_start), (second_memory, second_start) = first.within, second.within
    if first.device != second.device or first_memory != second_memory:
        return False
    (first_low, first_end) = byte_extent(first.signature)
    (second_low, second_end) = byte_extent(second.signature)
    address = first_start + first.address
    distance = second_start + second.address - address
    if first_end <= distance + second_low or distance + second_end <= first_low:
        return False
    return _share(_outline(first.signature, address), _outline(second.signature, address + distance))


def overlaps_itself(signature: ArraySignature) -> bool:
    """Two elements that collide first differ on some axis: compare its first slice with the others."""
    if 0 in signature.shape:
        return False
    array = _outline(signature, -byte_extent(signature)[0])
    for _ in signature.shape:
        if _share(array[:1], array[1:]):
            return True
        array = array[0, ...]
    return False


@functools.lru_cache(SHAPES_KEPT)
def byte_extent(signature: ArraySignature) -> tuple[int, int]:
    shape, strides, dtype = signature[:3]
    return (0, 0) if 0 in shape else byte_span(shape, strides, dtype.itemsize)


def _outline(signature: ArraySignature, address: int) -> Array:
    return array_at(_ORIGIN + address, signature.shape, signature.strides, signature.dtype, None)


def _share(first: Array, second: Array) -> bool:
    try:
        return bool(np.shares_memory(first, second, max_work=_MAX_WORK))
    except np.exceptions.TooHardError:
        return True
