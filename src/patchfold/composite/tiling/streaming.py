"""The loop over the batches of tiles: cut, apply, blend."""

from collections.abc import Callable
from typing import Any

from patchfold.composite.tiling import cutting, detour, results, storage
from patchfold.composite.tiling.blending import Blender
from patchfold.composite.tiling.grid import Grid, Run
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.job import Job
from patchfold.composite.tiling.outputs import Output
from patchfold.composite.tiling.pieces import Place
from patchfold.core.protocols import Argument


class Applier:
    """Cuts the same tiles from each image, and calls the function on them."""

    def __init__(self, job: Job, images: list[Image]) -> None:
        self.job, self.images, self.place = job, images, Place(images[0].like)
        self.cutters = [
            cutting.Cutter(_source(image, grid, pad_value), image.like, grid, pad_value)
            for image, grid, pad_value in zip(images, job.grids, job.pad_values, strict=True)
        ]

    def __call__(self, runs: list[Run]) -> results.Returned:
        pairs = zip(self.cutters, self.images, strict=True)
        stacks = [detour.beside(cutter.stack(runs), image.given) for cutter, image in pairs]
        given = self.job.grids[0].stack_shape(runs[-1].slots.stop if runs else 0)
        return results.read(self.job.fn(self.job.structure.build(stacks)), given, self.place)


def _source(image: Image, grid: Grid, pad_value: bytes) -> cutting.Source:
    if image.memory is None:
        return storage.Reader(image.given, grid, pad_value, image.name)
    return cutting.InMemory(image.memory.view, grid)


def run(job: Job, images: list[Image], out: Any, count: Callable[[int], Any]) -> Any:
    apply, blend = Applier(job, images), _Blend(job, images[0], out)
    # With no image at all, an empty batch still tells the result's shape.
    batches = job.cores.batches(job.batch_size) if job.cores.total else iter([list[Run]()])
    try:
        for runs in batches:
            try:
                stacks = blend.accept(apply(runs))
            except BaseException:
                blend.finish(*runs[:1])
                raise
            blend.add(runs, stacks)
            del stacks  # before the next batch is made
            count(runs[-1].slots.stop if runs else 0)
        blend.finish()
    finally:
        for output in blend.outputs:
            output.flush()
    assert blend.results is not None
    return blend.results.structure.build([output.array() for output in blend.outputs])


class _Blend:
    """All results. They are set up by the first batch."""

    def __init__(self, job: Job, image: Image, out: Any) -> None:
        self.job, self.image, self.out, self.place = job, image, out, Place(image.like)
        self.results: results.Results | None = None
        self.outputs: list[Output] = []
        self.blenders: list[Blender] = []

    def accept(self, returned: results.Returned) -> list[Argument]:
        """The stacks to add, once all of them are checked."""
        self.results = self.results or self._set_up(results.describe(self.job, returned))
        stacks = self.results.cores(returned, self.place)
        for blender, stack in zip(self.blenders, stacks, strict=True):
            blender.check(stack)
        return stacks

    def _set_up(self, described: results.Results) -> results.Results:
        structure, job = described.structure, self.job
        outs = structure.spread(self.out, "out", None, "the result of fn", shared=self.out is None)
        for result, out, name in zip(described.each, outs, structure.names("out"), strict=True):
            self.outputs.append(Output(result, self.image, out, name))
            sink = self.outputs[-1].sink
            self.blenders.append(Blender(self.place, result, job.weights, sink, job.batch_size))
        return described

    def add(self, runs: list[Run], stacks: list[Argument]) -> None:
        for blender, stack in zip(self.blenders, stacks, strict=True):
            for each in runs:
                blender.add(each, stack.view)

    def finish(self, following: Run | None = None) -> None:
        for blender in self.blenders:
            blender.finish(following)
