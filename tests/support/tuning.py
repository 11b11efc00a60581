"""Making the backends treat small arrays as they treat large ones."""

import contextlib
import os
import random
from unittest import mock

import patchfold as pf
from patchfold.codegen.cpu import target
from patchfold.codegen.gpu import readahead
from patchfold.devices.cpu import launch
from patchfold.operators.columns.cpu import backend
from patchfold.operators.columns.cpu.planning.tuning import Tuning
from patchfold.operators.columns.gpu import large, reading_ahead, search, tuning
from patchfold.operators.columns.gpu.tiles import banks, choosing, growing, shapes
from patchfold.runtime import arguments
from support.caching import uncached


def random_thresholds(rng):
    """Fields of `Tuning`, mostly so small that a few kilobytes are tiled, streamed and read ahead."""
    if rng.random() < 0.15:
        return {"elementwise": rng.random() < 0.3, "fixed_row": 0}
    return {
        "small_tile": rng.choice([64, 600, 2048, 2048, 8192]),
        "tile": rng.choice([600, 3000, 12288, 12288, 40000]),
        "tile_traffic": rng.choice([2**13, 2**15, 2**22]),
        "streaming": rng.choice([0, 0, 2**40]),
        "last_cache": rng.choice([0, 0, 2**40]),
        "short_rows": rng.choice([0, 2**40]),
        "streamed_piece": rng.choice([0, 0, 256]),
        "scattered_piece": rng.choice([4, 4, 512]),
        "ordered_piece": rng.choice([32, 32, 4096]),
        "thin_border": rng.choice([0, 0, 2**40]),
        "poor_tile": rng.choice([0, 10**4, 10**4]),
        "stream": rng.choice([64, 64, 8192]),
        "few_streams": rng.choice([0, 4]),
        "slow_starts": rng.choice([1, 8]),
        "wide_stride": rng.choice([0, 0, 256]),
        "crowded_plane": rng.choice([1, 2.3]),
        "followed_stream": rng.choice([64, 2**40]),
        "read_ahead": rng.choice([64, 64, 2**15]),
        "long_kernel": rng.choice([0, 32]),
        "direct_taps": rng.choice([0, 32, 32]),
        # Rarely, since each size then compiles; and with no cap, so that no case depends on those before it.
        "fixed_row": rng.choice([0] * 15 + [64]),
        "fixed_sizes": 2**40,
        "fresh_tile": rng.choice([0, 2**21, 2**21]),
        "fresh_row": rng.choice([0, 0, 1024]),
        "all_fresh": rng.random() < 0.5,
        "streams_columns": rng.random() < 0.5,
        "plain": rng.random() < 0.7,
    }


@contextlib.contextmanager
def tuned(thresholds, level):
    """Any call is shared among all the threads. A level that this processor lacks becomes its own.

    ``thresholds`` are fields of `Tuning`, and ``all_fresh``: whether every new result is on fresh pages.
    """
    level = level if level in target.runnable_levels() else "native"
    threads = pf.get_num_threads()
    thresholds = dict(thresholds)
    fresh_bytes = 0 if thresholds.pop("all_fresh", False) else arguments.FRESH_BYTES
    with (
        mock.patch.object(backend, "TUNING", Tuning(**thresholds)),
        mock.patch.object(launch, "BYTES_PER_THREAD", 1),
        mock.patch.object(arguments, "FRESH_BYTES", fresh_bytes),
        uncached(),
        mock.patch.dict(os.environ, PATCHFOLD_CPU=level),
    ):
        try:
            yield
        finally:
            pf.set_num_threads(threads)


@contextlib.contextmanager
def searched(fixed=False):
    """A GPU shares out any call by its model, as if it were large enough to fill the device."""
    with (
        mock.patch.object(tuning, "LARGE", 0),
        mock.patch.object(large, "_may_fix", return_value=fixed),
        mock.patch.multiple(search, _FAIR_FOLD=0, _FAIR_UNFOLD=0, _RULES_BIAS=100),
        mock.patch.multiple(search, _IDLE_WAVES=0, _IDLE_UNFOLD_WAVES=0),
        mock.patch.multiple(readahead, PIECE=64, LEAD=128),
        mock.patch.object(reading_ahead, "_waits_for_memory", return_value=True),
        uncached(),
    ):
        yield


@contextlib.contextmanager
def tiled(choose):
    """A GPU takes ``choose(problem, shared_bytes)`` wherever tiles are possible. Even small ones overlap."""
    with (
        searched(fixed=True),
        mock.patch.object(
            choosing, "best", lambda p, size, _: choose(p, size) if choosing.suits(p) else None
        ),
        mock.patch.multiple(shapes, _LEAST_SKIP=0, _OVERLAPS_IN_A_RUN=1),
    ):
        yield


def any_tile(problem, shared_bytes):
    """The same one for the same sizes."""
    rng = random.Random(repr((problem.planes, problem.spans)))
    tile = growing._least(rng.choice(choosing.wholes(problem)))
    if tile.bytes > shared_bytes:
        return None
    for loop in rng.choices(list(tile.advances), k=rng.randint(1, 12)):
        if tile.advances[loop] < tile.whole.sizes[loop]:
            larger = growing._grown(tile, loop, rng.choice([1.5, 2, 4, 16]))
            tile = larger if larger.bytes <= shared_bytes else tile
    sharings = banks.sharings(tile.part)
    return (tile, rng.choice(sharings)) if sharings else None


GPU_PLANNERS = {"ruled": contextlib.nullcontext, "searched": searched, "tiled": lambda: tiled(any_tile)}
