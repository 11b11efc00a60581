"""Copying and filling views that the tiling has already checked.

An image is ``[C, *spatial]`` here and a stack of tiles ``[B, C, *kernel]``, whatever their order in memory.
"""

import functools
from collections.abc import Sequence

import numpy as np

from patchfold import calls, recipes
from patchfold.core import dtypes
from patchfold.core.dtypes import Array, DType
from patchfold.core.geometry import RECIPES_KEPT, Axis, Geometry
from patchfold.core.options import PadMode
from patchfold.core.problem import Views
from patchfold.core.spec import Shape, Spec
from patchfold.core.view import HOST, View, moved, repeated, restrided
from patchfold.tiling.merging import merge
from patchfold.tiling.merging.rules import Rule


def channels_first(view: View, spec: Spec) -> View:
    """With a channel axis, just before the spatial ones."""
    ndim = len(view.form.shape)
    if not spec.channels:
        return repeated(view, ndim - spec.rank, 1)
    return moved(view, ndim - 1, ndim - 1 - spec.rank) if spec.channels_last else view


def one_image(view: View, index: Shape) -> View:
    shape, strides = view.form[:2]
    offset = sum(at * stride for at, stride in zip(index, strides, strict=False))
    return restrided(view, shape[len(index) :], strides[len(index) :], offset)


def real(view: View) -> View:
    """The two parts of complex numbers, along a new first dimension; real numbers as they are."""
    if view.form.dtype.kind != "c":
        return view
    part = dtypes.part_type(view.form.dtype)
    return repeated(view._replace(form=view.form._replace(dtype=part)), 0, 2, part.itemsize)


@functools.lru_cache(RECIPES_KEPT)
def _geometry(shape: Shape, axes: tuple[Axis, ...], pad_mode: PadMode) -> Geometry:
    return Geometry(shape, axes, "patches", False, False, pad_mode, False, False, None)


def unfold(image: View, cols: View, axes: Sequence[Axis], pad_mode: PadMode, pad_value: bytes) -> None:
    """From ``[*planes, *spatial]`` to ``[*planes, *windows, *kernel]``."""
    geometry = _geometry(image.form.shape, tuple(axes), pad_mode)
    for launch in recipes.unfold(geometry, image.form, cols.form, pad_value, None).launches:
        launch(Views(image, cols))


class Place:
    """The device on which tiles are blended."""

    def __init__(self, like: calls.Argument) -> None:
        self.device = like.view.form.device
        self.on_host = self.device == HOST
        self.like = calls.argument(np.empty(0), "x") if self.on_host else like

    def empty(self, shape: Shape, dtype: DType) -> View:
        return calls.allocate(self.like, shape, dtypes.native(dtype))

    def upload(self, values: Array) -> View:
        return calls.argument(self.like.adapter.from_host(values, self.like.view), "weights").view

    def fill(self, view: View, value: float = 0) -> None:
        """As the padding of an empty image, and so on all cores: the first touch of new memory is slow."""
        *planes, size = view.form.shape
        nothing = restrided(view, (*planes, 0), view.form.strides)
        bits = calls.pad_bytes("constant", value, view.form.dtype)
        unfold(nothing, repeated(view, len(planes) + 1, 1), [Axis(0, 1, 1, 1, 0, size)], "constant", bits)

    def copy(self, source: View, target: View) -> None:
        """Into another type, floats are rounded to nearest and clamped to an integer's range."""
        *planes, size = target.form.shape
        if 0 in target.form.shape:
            return
        if dtypes.native(source.form.dtype) == dtypes.native(target.form.dtype):
            cols = repeated(target, len(planes) + 1, 1)
            unfold(source, cols, [Axis(size, 1, 1, 1, 0, 0)], "constant", bytes(target.form.dtype.itemsize))
        elif target.form.dtype.kind == "c" and source.form.dtype.kind != "c":
            self.fill(target)
            self.copy(source, one_image(real(target), (0,)))
        else:
            merge(Rule("copy"), repeated(real(target), 0, 1), repeated(real(source), 0, 1))
