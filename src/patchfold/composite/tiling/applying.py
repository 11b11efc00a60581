"""The loop over the batches: cut the same tiles from each image, call the function, pass on its results."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np

from patchfold.composite.tiling import cutting, masks, results, walk
from patchfold.composite.tiling.carrier import Carrier
from patchfold.composite.tiling.grid import Grid
from patchfold.composite.tiling.images import Image
from patchfold.composite.tiling.job import Job
from patchfold.composite.tiling.pieces import Place
from patchfold.composite.tiling.reading import Reader
from patchfold.composite.tiling.walk import Front, Run, Walk
from patchfold.core import dtypes, forking


class Applied(NamedTuple):
    """One batch."""

    runs: list[Run]  # those that the function was given
    returned: results.Returned | None  # None if there were none
    cut: int  # how many tiles were cut
    following: Front | None  # that of the next batch
    wait: Callable[[], None] | None = None


def _cutter(image: Image, grid: Grid, pad_value: bytes, order: Walk) -> cutting.Cutter:
    if image.stored is None:
        return cutting.Cutter(cutting.InMemory(image.like.view, grid), grid, pad_value)
    return cutting.Cutter(Reader(image.stored, grid, pad_value, order), grid, pad_value)


class Applier:
    """``origin`` is where in the whole the images start, if they are one block of it."""

    def __init__(self, job: Job, images: list[Image], origin: Sequence[int] | int = 0) -> None:
        self.job, self.images, self.origin, self.place = job, images, origin, Place(images[0].like)
        if job.device is None:
            self.carriers = list(map(Carrier, images))
        else:
            transfers = forking.load("patchfold.composite.tiling.transfers")
            self.carriers = [transfers.carrier(image, job.device) for image in images]
        self.cutters: list[cutting.Cutter] = []
        self.tiles = [
            (grid.stack_shape(), dtypes.native(image.dtype))
            for grid, image in zip(job.grids, images, strict=True)
        ]

    def over(self, order: Walk, take: Callable[[Applied], None]) -> None:
        """``take`` gets the batches in order. It is not running once this returns or raises."""
        each = zip(self.images, self.job.grids, self.job.pad_values, strict=True)
        self.cutters = [_cutter(image, grid, pad_value, order) for image, grid, pad_value in each]
        pairs = itertools.pairwise(itertools.chain(order.batches(), [list[Run]()]))
        if self.carriers[0].overlaps:
            self._overlapped(pairs, take)
        else:
            for runs, following in pairs:
                take(self._apply(runs, self._cut(runs), following))

    def _overlapped(
        self, pairs: Iterator[tuple[list[Run], list[Run]]], take: Callable[[Applied], None]
    ) -> None:
        """While the function has one batch, a helper takes the one before and then cuts the next.

        The function stays on the caller's thread, whose modes it needs. One helper does all the reading and
        writing, since libraries such as netCDF must not be entered by two threads.
        """

        def taken(applied: Applied) -> None:
            if applied.wait:
                applied.wait()
            take(applied)

        cut: Future[list[Any]] | None = None
        taking: Future[None] | None = None
        with ThreadPoolExecutor(1, "patchfold-tiles") as helper:
            for runs, following in pairs:
                sent = (cut or helper.submit(self._cut, runs)).result()
                cut = helper.submit(self._cut, following) if following else None
                applied = self._apply(runs, sent, following)
                if taking:  # No batch is taken after one that failed.
                    taking.result()
                taking = helper.submit(taken, applied)
                del sent, applied
            if taking:
                taking.result()

    def _cut(self, runs: list[Run]) -> list[Any]:
        sent, count = [], walk.count(runs)
        for cutter, carrier, (tile, dtype) in zip(self.cutters, self.carriers, self.tiles, strict=True):
            stack = carrier.empty((count, *tile), dtype)
            for run in runs:
                cutter.cut(run, stack)
            sent.append(carrier.send(stack))
        return sent

    def _apply(self, runs: list[Run], sent: list[Any], following: list[Run]) -> Applied:
        job, count, front = self.job, walk.count(runs), following[0].front if following else None
        stacks = [carrier.receive(each) for carrier, each in zip(self.carriers, sent, strict=True)]
        if callable(job.where):
            keep = masks.answered(job.where(job.structure.build(stacks)), count)
            if not keep.any():
                return Applied([], None, count, front)
            if not keep.all():
                runs = walk.selected(runs, keep, packed=True)
                stacks = [stack[np.flatnonzero(keep)] for stack in stacks]
        starts = walk.starts(runs, job.grids[0].lines) + self.origin if job.coords else None
        returned, wait = self._call(stacks, starts, walk.count(runs))
        return Applied(runs, returned, count, front, wait)

    def _call(
        self, stacks: list[Any], starts: Any, count: int
    ) -> tuple[results.Returned, Callable[[], None] | None]:
        job, carrier = self.job, self.carriers[0]
        tiles = job.structure.build(stacks)
        value, wait = carrier.fetch(job.fn(tiles, carrier.beside(starts)) if job.coords else job.fn(tiles))
        return results.read(value, (count, *self.tiles[0][0]), self.place), wait

    def on_ones(self, count: int) -> results.Returned:
        """What the function makes of so many tiles of ones, each in the place of the first."""
        stacks, cores = [], self.job.grids[0]
        for carrier, (tile, dtype) in zip(self.carriers, self.tiles, strict=True):
            self.place.fill(stack := carrier.empty((count, *tile), dtype), 1)
            stacks.append(carrier.receive(carrier.send(stack)))
        first = np.array([*(0 for _ in cores.batch), *(line.first for line in cores.lines)], np.int64)
        with np.errstate(all="ignore"):
            returned, wait = self._call(stacks, np.tile(first, (count, 1)), count)
        if wait:
            wait()
        return returned
