"""Where a result goes: a new array, the caller's memory, or storage."""

from typing import Any

import numpy as np

from patchfold import arrays
from patchfold.composite.tiling import detour, finishing, labels, storage
from patchfold.composite.tiling.arranging import Arranger
from patchfold.composite.tiling.bands import Assembler
from patchfold.composite.tiling.blending import Blender
from patchfold.composite.tiling.grid import Layout
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.job import Job
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.results import Result, Results
from patchfold.composite.tiling.sinks import InMemory, Sink, Writer
from patchfold.composite.tiling.structure import Structure
from patchfold.composite.tiling.walk import Walk
from patchfold.composite.tiling.weighting import Weights
from patchfold.core import dtypes
from patchfold.core.dtypes import DType
from patchfold.core.errors import GeometryError
from patchfold.core.overlap import overlap
from patchfold.core.protocols import Argument
from patchfold.core.view import HOST, View, sliced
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
            if storage.is_same(labels.without(array), given) or (view and memory and overlap(view, memory)):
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
    """One result, from its tiles to its array. Made once its shape and type are known."""

    def __init__(
        self, result: Result, weights: Weights, walk: Walk, image: Image, out: Any = None, name: str = "out"
    ) -> None:
        self.result, self.image, self.out, self.name, self.place = result, image, out, name, Place(image.like)
        self.images = walk.most_images
        self.view: View | None = None
        self.target: Argument | None = None
        self.sink: Sink
        if result.finish is None:
            self.sink = self._open(result.layout, result.dtype)
        else:
            self.sink = finishing.Finisher(result, image, self._open)
        self.assembler: Assembler
        if result.reduce == "grid":
            self.assembler = Arranger(self.place, result, self.sink, walk)
        else:
            self.assembler = Blender(self.place, result, weights, self.sink, walk)

    def _open(self, layout: Layout, dtype: DType) -> Sink:
        if self.out is None:
            self.view = allocate(self.image.like, layout.part, dtype)
            return InMemory(self.place, self.view, layout, is_own=True)
        if (shape := shape_of(self.out, self.name)) != layout.shape:
            whole = "" if layout.part == layout.shape else ", since region picks a part of out"
            raise GeometryError(
                f"{self.name} has shape {shape} but the result has shape {layout.shape}; they must be "
                f"equal{whole}"
            )
        if storage.is_stored(self.out):
            return Writer(self.place, storage.Stored(self.out, self.name), layout, self.images)
        self.target = destination(detour.reachable(self.out))
        return InMemory(self.place, sliced(self.target.view, 0, *layout.box), layout, is_own=False)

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
        if self.view is None:  # The result is empty, so that `finish` was given no piece.
            layout, dtype = finishing.outcome(self.result, self.image)
            self.view = allocate(like, layout.part, dtype)
        return detour.beside(like.adapter.result(self.view, like.array), self.image.given)


def returned(job: Job, image: Image, described: Results, made: list[Any], out: Any) -> Any:
    """The results in their structure. New arrays get the first image's labels."""
    if image.labelled is not None:
        outs, place = (
            Structure.of(out).leaves(out),
            (job.grids[0].window, job.region.batch, job.region.spatial),
        )
        made = [
            array
            if any(array is each for each in outs)
            else labels.restored(array, image.labelled, *place, result.scale, result.channels_last)
            for array, result in zip(made, described.each, strict=True)
        ]
    return described.structure.build(made)
