"""Calls on tensors share PyTorch's threads, but never across a fork."""

import concurrent.futures
import os
import signal
import sys

import pytest
from support.processes import run_alone

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux shares them")


def round_trip(convert=torch.from_numpy):
    """Imports patchfold only now, and runs none of PyTorch's operators."""
    import numpy as np

    import patchfold as pf

    x = np.random.default_rng(0).random((4, 16, 63, 65), np.float32)
    cols = pf.im2col(convert(x), 3, padding=1)
    results = pf.col2im(cols, x.shape, 3, padding=1), pf.reduce_windows(convert(x), 5, "median")
    return [np.asarray(each).tobytes() for each in (cols, *results)]


@pytest.fixture
def teams(replan, monkeypatch):
    """The number of workers in each call that the team has run."""
    from patchfold.devices.cpu import openmp

    counts, run, before = [], openmp.Team.run, torch.get_num_threads()

    def recorded(team, shares, *rest):
        counts.append(shares.workers)
        run(team, shares, *rest)

    monkeypatch.setattr(openmp.Team, "run", recorded)
    yield counts
    torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("theirs", "ours", "workers"), [(2, 2, {2}), (5, 3, {3}), (3, 8, {3}), (4, 1, set()), (1, 2, set())]
)
def test_tensors_get_the_bits_of_arrays(theirs, ours, workers, teams):
    import patchfold as pf

    torch.set_num_threads(theirs)
    pf.set_num_threads(ours)
    expected = round_trip(lambda x: x)
    assert not teams
    for _ in range(2):  # A first call and a repeated one.
        teams.clear()
        assert round_trip() == expected
        assert set(teams) == workers


def test_a_long_call_returns_to_python_between_its_rounds(teams, monkeypatch):
    import patchfold as pf
    from patchfold.devices.cpu import launch

    torch.set_num_threads(2)
    pf.set_num_threads(2)
    expected = round_trip(lambda x: x)
    monkeypatch.setattr(launch, "_ROUND_BYTES", 2**19)
    assert round_trip() == expected
    assert len(teams) > 9


def with_bound_threads():
    from unittest import mock

    from patchfold.devices.cpu import openmp

    with mock.patch.object(openmp.Team, "run", autospec=True, side_effect=openmp.Team.run) as run:
        assert round_trip() == round_trip(lambda x: x)
    assert len(os.sched_getaffinity(0)) == 1
    assert {call.args[1].workers for call in run.call_args_list} == {2}


def test_a_main_thread_that_openmp_has_pinned_still_gets_its_team(monkeypatch):
    from patchfold.devices.cpu import threads

    if threads.get_num_threads() < 2:
        pytest.skip("needs two cores")
    for name, value in {"OMP_PROC_BIND": "true", "OMP_PLACES": "threads", "OMP_NUM_THREADS": "2"}.items():
        monkeypatch.setenv(name, value)
    run_alone(with_bound_threads)


def test_other_threads_use_the_pool(teams):
    import patchfold as pf

    torch.set_num_threads(2)
    pf.set_num_threads(2)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        theirs = pool.submit(round_trip).result()
    assert not teams
    assert theirs == round_trip()
    assert teams


def by_patchfold():
    import patchfold as pf

    pf.set_num_threads(2)
    round_trip()


def by_torch():
    assert torch.ones(2**22).add(1)[-1] == 2


def across_a_fork(before, after):
    torch.set_num_threads(2)
    globals()[before]()
    if (child := os.fork()) == 0:
        signal.alarm(120)
        globals()[after]()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    by_patchfold()
    by_torch()


@pytest.mark.parametrize(
    ("before", "after"),
    [("by_patchfold", "by_patchfold"), ("by_patchfold", "by_torch"), ("by_torch", "by_patchfold")],
)
def test_a_forked_child_does_not_wait_for_its_parent_s_threads(before, after):
    run_alone(across_a_fork, before, after)
