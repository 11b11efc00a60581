"""Copying and filling views that the tiling has already checked.

An image is ``[C, *spatial]`` here and a stack of tiles ``[B, C, *kernel]``, whatever their order in memory.
"""

from collections.abc import Sequence

import numpy as np

from patchfold import devices
from patchfold.composite.tiling.merging import merge
from patchfold.composite.tiling.merging.rules import Rule
from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.geometry import Axis, piece
from patchfold.core.parsing import PadMode
from patchfold.core.protocols import Argument, Launch
from patchfold.core.view import HOST, ArraySignature, View, moved, repeated, restrided
from patchfold.core.window import Shape, WindowOptions
from patchfold.operators.columns import compiling
from patchfold.operators.columns.options import pad_bytes
from patchfold.runtime import cache, calls
from patchfold.runtime.arguments import allocate, argument


def channels_first(view: View, window: WindowOptions) -> View:
    """With a channel axis, just before the spatial ones."""
    ndim = len(view.shape)
    if not window.channels:
        return repeated(view, ndim - window.rank, 1)
    return moved(view, ndim - 1, ndim - 1 - window.rank) if window.channels_last else view


def one_image(view: View, index: Shape) -> View:
    shape, strides = view.signature[:2]
    offset = sum(at * stride for at, stride in zip(index, strides, strict=False))
    return restrided(view, shape[len(index) :], strides[len(index) :], offset)


def real(view: View) -> View:
    """The two parts of complex numbers, along a new first dimension; real numbers as they are."""
    if view.dtype.kind != "c":
        return view
    part = dtypes.part_type(view.dtype)
    return repeated(view._replace(signature=view.signature._replace(dtype=part)), 0, 2, part.itemsize)


def unfold(image: View, cols: View, axes: Sequence[Axis], pad_mode: PadMode, pad_value: bytes) -> None:
    """From ``[*planes, *spatial]`` to ``[*planes, *windows, *kernel]``."""
    launch = unfolding(image.signature, cols.signature, tuple(axes), pad_mode, pad_value)
    calls.run_on_views(launch, image, cols)


@cache.memoized
def unfolding(
    image: ArraySignature, cols: ArraySignature, axes: tuple[Axis, ...], pad_mode: PadMode, pad_value: bytes
) -> Launch:
    patches = WindowOptions((), (), (), (), "patches", False, False, pad_mode, False, False)
    geometry = piece(patches, image.shape, axes)
    return compiling.unfold(geometry, pad_value, devices.choose(None, image.device), image, cols)


class Place:
    """The device on which tiles are blended."""

    def __init__(self, like: Argument) -> None:
        self.device = like.view.device
        self.on_host = self.device == HOST
        self.like = argument(np.empty(0), "x") if self.on_host else like
        self.stream = self.like.view.stream

    def empty(self, shape: Shape, dtype: DType) -> View:
        return allocate(self.like, shape, dtypes.native(dtype))

    def upload(self, values: Array) -> View:
        return argument(self.like.adapter.upload(values, self.like.view), "weights").view

    def fill(self, view: View, value: float = 0) -> None:
        """As the padding of an empty image, and so on all cores: the first touch of new memory is slow."""
        *planes, size = view.shape
        if 0 in view.shape:
            return
        nothing = restrided(view, (*planes, 0), view.strides)
        bits = pad_bytes("constant", value, view.dtype)
        unfold(nothing, repeated(view, len(planes) + 1, 1), [Axis(0, 1, 1, 1, 0, size)], "constant", bits)

    def copy(self, source: View, target: View) -> None:
        """Into another type, floats are rounded to nearest and clamped to an integer's range."""
        *planes, size = target.shape
        if 0 in target.shape:
            return
        if dtypes.native(source.dtype) == dtypes.native(target.dtype):
            cols = repeated(target, len(planes) + 1, 1)
            unfold(source, cols, [Axis(size, 1, 1, 1, 0, 0)], "constant", bytes(target.dtype.itemsize))
        elif target.dtype.kind == "c" and source.dtype.kind != "c":
            self.fill(target)
            self.copy(source, one_image(real(target), (0,)))
        else:
            merge(Rule("copy"), repeated(real(target), 0, 1), repeated(real(source), 0, 1))
