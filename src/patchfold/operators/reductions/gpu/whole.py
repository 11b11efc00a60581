"""A thread reduces whole windows: from its block's tile, or straight from the image."""

import functools
import math
from typing import NamedTuple

from patchfold.codegen.gpu.builder import Address, Buffer, KernelBuilder
from patchfold.operators.reductions import direct, tiles
from patchfold.operators.reductions.gpu.blocks import NARROWEST, Block, load_or_pad, words
from patchfold.operators.reductions.problem import Problem
from patchfold.operators.reductions.states import States


class Direct(NamedTuple):
    problem: Problem
    buffers: tuple[Buffer, Buffer]

    def emit(self, b: KernelBuilder) -> None:
        problem, (image, result) = self
        with b.when(b.thread() < math.prod(each.windows for each in (*problem.outer, *problem.inner))):
            states = States(b, problem.reduction, NARROWEST)
            load = functools.partial(load_or_pad, b, problem, image)
            offset, bits = direct.reduce_one(states, problem, b.thread(), load)
            b.store(result, Address(offset), words(bits, result.itemsize), True)


class Tiled(NamedTuple):
    problem: Problem
    buffers: tuple[Buffer, Buffer]
    layout: tiles.Layout

    def emit(self, b: KernelBuilder) -> None:
        problem, buffers, layout = self
        block = Block(b, problem, buffers, layout.lengths, layout.size)
        block.fill(layout.cells)
        b.barrier()
        counts, load = list(layout.lengths), functools.partial(block.load, layout.cells)
        counts[layout.axis] //= layout.strip
        for place in block.places(counts):
            place[layout.axis] *= layout.strip
            for each in tiles.reduce_strip(block.states, problem, layout, place, load, lambda own: own):
                block.write(*each)
