"""Random calls of the weighted windows for the fuzzer, under random choices of tiles.

The members of a family differ in their sizes and values, so most of them share its kernels.
"""

import contextlib
import functools
import math
import os
import random
from typing import NamedTuple
from unittest import mock

import numpy as np

from patchfold.codegen.cpu import target
from patchfold.operators.weighted import summing
from patchfold.operators.weighted.cpu import planning as cpu_planning
from patchfold.operators.weighted.gpu import backend as gpu_backend
from patchfold.operators.weighted.gpu import planning as gpu_planning
from patchfold.operators.weighted.kernels import schedules
from patchfold.operators.weighted.kernels.choices import Choices
from patchfold.operators.weighted.walks import Tile
from support import caching, kinds, memory
from support.weighted import OPERATIONS, Case

_PAD_MODES = ("constant", "constant", "ignore", "ignore", "edge", "reflect", "symmetric", "wrap")
_TYPES = (
    "float32",
    "float32",
    "float32",
    "bfloat16",
    "bfloat16",
    "float16",
    "float64",
    "complex64",
    "complex128",
)


class Family(NamedTuple):
    name: str
    operation: str
    case: Case
    kind: str
    strided: bool
    forced: bool  # Tiles are drawn at random, not planned.
    aligned: bool  # Sizes are multiples of 4.
    members: int = 6


def family(name, backend, arrays):
    draw = random.Random(name)
    rank = draw.choice((1, 1, 2, 2, 2, 2, 2, 3, 3, 4, 6))

    def per_axis(usual, *others):
        return tuple(draw.choice(others) for _ in range(rank)) if draw.random() < 0.35 else (usual,) * rank

    kernel = tuple(
        draw.choice({1: (1, 2, 3, 7, 11, 25), 2: (1, 2, 3, 3, 4, 5, 7), 3: (1, 2, 3, 3)}.get(rank, (1, 2)))
        for _ in range(rank)
    )
    padding = draw.choice(
        (
            "same",
            "same",
            "same",
            "clamp",
            tuple(
                (draw.randrange(5), draw.randrange(5)) if rank < 4 else (draw.randrange(2), 0) for _ in kernel
            ),
        )
    )
    operation, kind = draw.choice(OPERATIONS), draw.choice(arrays)
    dtype = draw.choice(
        [
            each
            for each in _TYPES
            if kinds.KINDS[kind].holds(np.dtype(each))
            and not ("complex" in each and operation == "logit_gradient")
        ]
    )
    last, upsample = (
        draw.random() < 0.4,
        per_axis(1, *{1: (2, 3, 8), 2: (1, 2, 2, 3, 4)}.get(rank, (1, 1, 2))),
    )
    phased, batch = not last and draw.random() < 0.4, draw.choice(((), (1,), (2,), (3,), (2, 2)))
    weight_axes = len(batch) + 2 + rank * (1 + phased)
    free = set(range(weight_axes)) - (
        {weight_axes - 2, weight_axes - 1} if last else {len(batch), len(batch) + 1}
    )
    broadcasts = operation != "logit_gradient" and draw.random() < 0.25
    case = Case(
        spatial=(),
        kernel=kernel,
        batch=batch,
        groups=draw.choice((1, 1, 2, 3)),
        channels=draw.choice((1, 2, 3, 4, 8, 11, 16, 24, 37) if rank < 3 else (1, 3, 4, 8)),
        dtype=dtype,
        softmax="complex" not in dtype and draw.random() < 0.5,
        stride=(1,) * rank if padding == "clamp" else per_axis(1, 1, 2, 2, 3),
        padding=padding,
        dilation=per_axis(1, 1, 2, 3) if rank < 4 else (1,) * rank,
        upsample=upsample,
        pad_mode=draw.choice(_PAD_MODES),
        channels_last=last,
        phased=phased,
        broadcast=tuple(dim for dim in sorted(free) if broadcasts and draw.random() < 0.6),
    )
    return Family(name, operation, case, kind, *(draw.random() < share for share in (0.25, 0.7, 0.4)))


def member(family, index):
    draw, case = random.Random(f"{family.name}.{index}"), family.case
    most = {1: (150,), 2: (13, 40), 3: (4, 6, 19)}.get(len(case.kernel), (2,) * len(case.kernel))
    spatial = []
    for dim, (kernel, dilation, size) in enumerate(zip(case.kernel, case.dilation, most, strict=True)):
        least = {"same": 1, "clamp": kernel * dilation}.get(case.padding) or max(
            1, (kernel - 1) * dilation + 1 - sum(case.padding[dim])
        )
        size = least + draw.randrange(size)
        spatial.append(-(-size // 4) * 4 if family.aligned and dim == len(most) - 1 else size)
    return case._replace(spatial=tuple(spatial))


def check(family, case, backend):
    draw = random.Random(f"{family.name}.strides")

    def arrange(ndim):
        return memory.Arrangement(
            tuple(draw.sample(range(ndim), ndim)),
            tuple(draw.choice((1, 1, 1, 1, -1, 2)) for _ in range(ndim)),
            draw.randrange(3),
        )

    case.check(family.operation, backend, family.kind, sum(case.spatial), arrange if family.strided else None)


@contextlib.contextmanager
def conditions(family, backend):
    draw = random.Random(f"{family.name}.conditions")
    with contextlib.ExitStack() as stack:
        stack.enter_context(caching.uncached())
        if backend == "cpu":
            level = draw.choice(["native", "native", *target.runnable_levels()])
            stack.enter_context(mock.patch.dict(os.environ, PATCHFOLD_CPU=level))
            stack.enter_context(
                small_tiles(draw.choice((1, 2**15))) if family.forced else contextlib.nullcontext()
            )
        elif family.forced:
            stack.enter_context(
                mock.patch.object(gpu_planning, "choose", functools.partial(_any_choices, family.name))
            )
        else:
            stack.enter_context(large_tiles())
        if draw.random() < 0.3:
            stack.enter_context(mock.patch.object(gpu_backend, "_FIXED_FROM", 0))
        if draw.random() < 0.7:  # Otherwise a small correlation is summed only in the workspace.
            sums = draw.choice((1, 200))
            stack.enter_context(
                mock.patch.multiple(
                    summing, _CPU_SUMS=sums, _GPU_SUMS=sums, _LAST_PERIOD=draw.choice((1, 5, 16))
                )
            )
        yield


def small_tiles(size=1):
    """Of so many bytes on the CPU, and a vector or two wide, so that a small image has several."""
    lanes = dict.fromkeys(("_ROW_LANES", "_LEAST_LANES", "_SIGNAL_LANES"), 16)
    return mock.patch.multiple(cpu_planning, _WEIGHT_BYTES=size, _CHANNEL_BYTES=size, **lanes)


def large_tiles():
    """Those of a problem that fills a GPU."""
    return mock.patch.object(gpu_planning, "_THREADS", 0)


def _any_choices(name, problem, shared_bytes):
    """Any that a kernel can run, and that compile quickly."""
    draw, tiles, budget = random.Random(f"{name}.tiles"), [], 48
    for span, period in zip(problem.spans[::-1], problem.periods[::-1], strict=True):
        size = 1 if period != span.windows else draw.choice((1, 2, 3, 4, 4))
        phases = draw.choice([each for each in range(1, span.upsample + 1) if span.upsample % each == 0])
        taps = draw.choice((1, min(3, span.kernel), span.kernel, span.kernel))
        tile = (
            Tile(size, span.spacing if size > 1 else 1, phases, taps)
            if size * phases * taps <= budget
            else Tile()
        )
        budget //= tile.size * tile.phases * tile.taps
        tiles.insert(0, tile)
    tiles, runs = tuple(tiles), schedules.runs(problem, tuple(tiles))
    choices = Choices(
        tiles,
        max(1, min(problem.channels, draw.choice((1, 2, 3, 4, 8)))),
        draw.choice((3, 8)),
        draw.choice((1, 2)),
        draw.random() < 0.5,
    )
    if problem.kind != "correlation":
        return choices
    targets = math.prod(tile.size * tile.phases for tile in tiles)
    together = (
        problem.dtype.itemsize <= 4 and problem.dtype.kind != "c" and runs <= 25 and draw.random() < 0.7
    )
    fits = 4 * targets * choices.block_sites * (problem.taps + 3 + 3 * runs) <= shared_bytes
    if not (together and fits):
        return choices._replace(block_parts=1 if "logits" in problem.operands else choices.block_parts)
    return choices._replace(block_parts=runs, by_records=draw.random() < 0.5)
