"""How a kernel's items are shared among threads."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.frame import CpuJob
from patchfold.devices.cpu import launch, threads
from patchfold.devices.cpu.sharing import Shares, Split


class Visits(NamedTuple):
    """Counts each item's visits in the first array, and numbers them in the second."""

    word: int = 8

    def emit(self, b, frame):
        counts, order = frame.arrays
        for item in frame.claimed(b):
            b.fetch_add(counts + self.word * item, 1)
            b.store(order + self.word * (1 + item), b.fetch_add(order, 1))


def visited(items, run):
    counts, order = np.zeros(items + 1, np.int64), np.zeros(items + 2, np.int64)
    job = launch.CpuLaunch(CpuJob(Visits(), items), target.current(), 2**31, [(0, 0), (1, 0)])
    run(job, [counts.ctypes.data, order.ctypes.data])
    assert counts.tolist() == [1] * items + [0]
    return np.argsort(order[1:-1]).tolist()


@pytest.mark.parametrize("workers", [1, 2, 3, 7])
@pytest.mark.parametrize("items", [0, 1, 2, 9, 1000, 100_003])
def test_every_item_is_done_once(items, workers, monkeypatch):
    monkeypatch.setattr(threads, "_chosen", workers)
    assert len(visited(items, functools.partial(launch.CpuLaunch.__call__, stream=0))) == items


def test_a_thread_starts_on_its_own_part_and_then_does_those_of_absent_ones():
    def second_of_three(job, arrays):
        Shares(job.kernel, (0, *arrays), Split.of(range(9), workers=3, least=1)).run(scratch=0, number=1)

    assert visited(9, second_of_three) == [3, 4, 5, 6, 7, 8, 0, 1, 2]
