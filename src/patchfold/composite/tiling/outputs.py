"""Where a result goes: a new array, the caller's memory, or storage."""

from typing import Any

import numpy as np

from patchfold import arrays
from patchfold.composite.tiling import blending, detour, storage
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.results import Result
from patchfold.composite.tiling.structure import Structure
from patchfold.core import dtypes
from patchfold.core.errors import GeometryError
from patchfold.core.overlap import overlap
from patchfold.core.protocols import Argument
from patchfold.core.view import HOST, View
from patchfold.runtime.arguments import allocate, check_writable, destination, shape_of


def check(out: Any, images: list[Image]) -> None:
    """All that can be checked before the function has run."""
    structure = Structure.of(out)
    others = [
        (image.name, image.given, image.memory.view if image.memory else storage.memory_of(image.given))
        for image in images
    ]
    for name, array in zip(structure.names("out"), structure.leaves(out), strict=True):
        if array is None:
            continue
        view = _writable(array, name)
        for other, given, memory in others:
            if storage.is_same(array, given) or (view and memory and overlap(view, memory)):
                raise GeometryError(
                    f"{name} overlaps {other}, which is in use while it is written; pass another array"
                )
        if (device := view.device if view else HOST) != images[0].device:
            raise GeometryError(
                f"{name} is on {device} but x is on {images[0].device}; move them to one device"
            )
        others.append((name, array, view))


def _writable(array: Any, name: str) -> View | None:
    """Its memory, if that is written in place."""
    if arrays.is_lazy(array):
        raise GeometryError(f"{name} is a Dask array, which cannot be written; pass the array that it reads")
    if storage.is_stored(array):
        storage.check_writable(array, name)
        dtypes.check_arithmetic(np.dtype(array.dtype), name)
        return storage.memory_of(array)
    if detour.can_write(array):
        return None
    view = destination(array).view
    check_writable(view.signature)
    dtypes.check_arithmetic(view.dtype, name)
    return view


class Output:
    """Made once the first batch has told the result's shape and type."""

    def __init__(self, result: Result, image: Image, out: Any, name: str) -> None:
        self.image, self.out, grid = image, out, result.grid
        self.target: Argument | None = None
        self.sink: blending.Sink
        if out is None:
            self.view = allocate(image.like, grid.shape, result.dtype)
            self.sink = blending.InMemory(self.view, grid, is_own=True)
        elif (shape := shape_of(out, name)) != grid.shape:
            raise GeometryError(
                f"{name} has shape {shape} but the result has shape {grid.shape}; they must be equal"
            )
        elif storage.is_stored(out):
            self.sink = storage.Writer(out, grid)
        else:
            self.target = destination(detour.reachable(out))
            self.sink = blending.InMemory(self.target.view, grid, is_own=False)

    def flush(self) -> None:
        """Whether or not all rows are finished."""
        self.sink.flush()
        if self.target is not None:
            self.target.adapter.finished(self.target.view)
            self.target.adapter.written(self.target.array)
            if self.target.array is not self.out:
                self.out.copy_(self.target.array)

    def array(self) -> Any:
        if self.out is not None:
            return self.out
        like = self.image.like
        return detour.beside(like.adapter.result(self.view, like.array), self.image.given)
