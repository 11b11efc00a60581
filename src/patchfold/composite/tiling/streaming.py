"""`map_patches` for images that are in memory or in storage, from the first batch to the last row."""

import contextlib
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from patchfold.composite.tiling import probing, regions, results, storage
from patchfold.composite.tiling.applying import Applied, Applier
from patchfold.composite.tiling.grid import Box
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.job import Job
from patchfold.composite.tiling.outputs import Output
from patchfold.composite.tiling.results import Results
from patchfold.composite.tiling.structure import Structure
from patchfold.composite.tiling.walk import Walk
from patchfold.core.errors import PatchfoldError


def run(job: Job, images: list[Image], out: Any, count: Callable[[int], Any]) -> tuple[Results, list[Any]]:
    applier, expected = Applier(job, images), probing.from_meta(job)
    assembly = _Assembly(applier, _walk(job, images, out), out, count, expected)
    try:
        applier.over(assembly.walk, assembly.take)
        described = assembly.finish()
    except BaseException as error:
        assembly.save(error)
        raise
    return described, [output.array() for output in assembly.outputs]


def _walk(job: Job, images: list[Image], out: Any) -> Walk:
    outs = [storage.Stored(each, "out") for each in Structure.of(out).leaves(out) if storage.is_stored(each)]
    stored, region = [image.stored for image in images if image.stored] + outs, job.region
    element_bytes = sum(
        grid.channels * image.dtype.itemsize for grid, image in zip(job.grids, images, strict=True)
    )
    band_bytes = element_bytes * job.grids[0].kernel[0] * math.prod(map(len, region.spatial[1:]))
    groups, chosen = (
        storage.groups(stored, region.batch, band_bytes),
        job.where if isinstance(job.where, np.ndarray) else None,
    )
    return Walk(groups, region.tiles, job.cores.lines[-1], job.batch_size, chosen, job.where is not None)


class _Assembly:
    """All results. They are set up by `meta`, or else by the first batch."""

    def __init__(
        self, applier: Applier, walk: Walk, out: Any, count: Callable[[int], Any], expected: Results | None
    ) -> None:
        self.applier, self.job, self.walk, self.out, self.count = applier, applier.job, walk, out, count
        self.expected, self.outputs = expected, list[Output]()
        self.results: Results | None = None
        if expected:
            self._set_up(expected)

    def _set_up(self, described: Results) -> Results:
        structure, image = described.structure, self.applier.images[0]
        outs = structure.spread(self.out, "out", None, "the result of fn", shared=self.out is None)
        self.outputs = [
            Output(result, self.job.weights, self.walk, image, out, name)
            for result, out, name in zip(described.each, outs, structure.names("out"), strict=True)
        ]
        return described

    def take(self, applied: Applied) -> None:
        place = self.applier.place
        if (returned := applied.returned) is not None:
            if self.results is None and self.expected:
                self.results = probing.confirmed(self.job, self.expected, returned, place)
            elif self.results is None:
                self.results = self._set_up(results.describe(self.job, returned))
            pairs = list(zip(self.outputs, self.results.cores(returned, place), strict=True))
            for output, stack in pairs:
                output.assembler.check(stack)
            for output, stack in pairs:
                for each in applied.runs:
                    output.assembler.add(each, stack.view)
        for output in self.outputs:
            output.assembler.advance(applied.following)
        self.count(applied.cut)

    def finish(self) -> Results:
        """If no tile has run, the results must still have a shape and a type."""
        described = self.results or self.expected or self._set_up(probing.probe(self.applier))
        for output in self.outputs:
            output.assembler.finish()
            output.flush()
        return described

    def save(self, error: BaseException) -> None:
        """Writes the finished rows, and tells the exception what remains."""
        failures = self._write_finished()
        if isinstance(error, PatchfoldError) and not self._has_progress():  # The call itself is at fault.
            return
        for failure in failures:
            error.add_note(failure)
        if (
            self.out is None
            or any(output.out is None for output in self.outputs)
            or not all(self.walk.groups)
        ):
            return
        region = self._remaining()
        error.add_note(
            "map_patches stopped early. To resume, call it with the same out and "
            f"region={regions.spelled(region)}"
        )
        with contextlib.suppress(AttributeError):  # as from a frozen dataclass
            error.remaining_region = region  # type: ignore[attr-defined]

    def _write_finished(self) -> list[str]:
        """Returns a note for each step that failed."""
        failures = []
        for output in self.outputs:
            for step in (output.assembler.save, output.flush) if output.out is not None else ():
                try:
                    step()
                except Exception as failure:
                    failures.append(f"Some finished rows could not be written to {output.name}: {failure!r}")
        return failures

    def _has_progress(self) -> bool:
        """Whether a resumed job could skip any row, which it can only if every result has that row."""
        return bool(self.outputs) and all(output.sink.mark is not None for output in self.outputs)

    def _remaining(self) -> tuple[slice, ...]:
        job, groups = self.job, self.walk.groups
        start = tuple(each[0] for each in groups), job.region.spatial[0].start
        reached = [self._reached(output) or start for output in self.outputs] or [start]
        group, row = min(reached, key=lambda each: ([part.start for part in each[0]], each[1]))
        unit = math.lcm(*(ratio.denominator for output in self.outputs for ratio in output.result.scale[:1]))
        return regions.remaining(job.region, job.cores, groups, group, row // unit * unit)

    def _reached(self, output: Output) -> tuple[Box, int] | None:
        """The group and the row of the image before which this result is written."""
        if (mark := output.sink.mark) is None:
            return None
        result, rows = output.result, self.job.region.spatial[0]
        own = result.layout.box[result.layout.spatial.start]
        if mark.rows == len(own):
            return mark.group, rows.stop
        if result.scale:
            return mark.group, own[mark.rows] // result.scale[0]
        return mark.group, min(max(self.job.cores.lines[0].start(own[mark.rows]), rows.start), rows.stop - 1)
