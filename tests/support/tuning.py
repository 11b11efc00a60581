"""Making the backends treat small arrays as they treat large ones."""

import contextlib
import os
from unittest import mock

import patchfold as pf
from patchfold import recipes
from patchfold.backends.cpu import backend, target
from patchfold.backends.cpu.planning.tuning import Tuning
from patchfold.backends.gpu import search


def random_thresholds(rng):
    """Fields of `Tuning`, mostly so small that a few kilobytes are tiled, streamed and read ahead."""
    if rng.random() < 0.15:
        return {"elementwise": rng.random() < 0.3}
    return {
        "small_tile": rng.choice([64, 600, 2048, 2048, 8192]),
        "tile": rng.choice([600, 3000, 12288, 12288, 40000]),
        "tile_traffic": rng.choice([2**13, 2**15, 2**22]),
        "streaming": rng.choice([0, 0, 2**40]),
        "streamed_piece": rng.choice([0, 0, 256]),
        "scattered_piece": rng.choice([4, 4, 512]),
        "ordered_piece": rng.choice([32, 32, 4096]),
        "thin_border": rng.choice([0, 0, 2**40]),
        "poor_tile": rng.choice([0, 10**4, 10**4]),
        "cleared_slice": rng.choice([0, 0, 2048]),
        "stream": rng.choice([64, 64, 8192]),
        "read_ahead": rng.choice([64, 64, 2**15]),
    }


@contextlib.contextmanager
def tuned(thresholds, level):
    """Any call is shared among all the threads. A level that this processor lacks becomes its own."""
    level = level if level in target.runnable_levels() else "native"
    threads = pf.get_num_threads()
    with (
        mock.patch.multiple(backend, TUNING=Tuning(**thresholds), BYTES_PER_THREAD=1),
        mock.patch.multiple(recipes, unfold=recipes.unfold.__wrapped__, fold=recipes.fold.__wrapped__),
        mock.patch.dict(os.environ, PATCHFOLD_CPU=level),
    ):
        try:
            yield
        finally:
            pf.set_num_threads(threads)


@contextlib.contextmanager
def searched():
    """A GPU shares out any call by its model, as if it were large enough to fill the device."""
    with (
        mock.patch.multiple(search, LARGE=0, _FAIR=0, _RULES_BIAS=100, _IDLE_WAVES=0),
        mock.patch.multiple(recipes, unfold=recipes.unfold.__wrapped__, fold=recipes.fold.__wrapped__),
    ):
        yield
