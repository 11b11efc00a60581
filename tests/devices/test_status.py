"""Asking for the backends' status changes nothing in the process that asks."""

import multiprocessing
import signal
import sys
from unittest import mock

import numpy as np
import pytest
from support.processes import run_alone

import patchfold as pf
from patchfold import devices
from patchfold.devices import probe


def use_all(statuses):
    signal.alarm(100)  # A hang becomes a failure.
    for name, status in statuses.items():
        assert devices.load(name).status() == status
        if status.available:
            assert pf.im2col(np.arange(3), 2, backend=name).tolist() == [[0, 1], [1, 2]]


def ask_and_fork():
    statuses = pf.backend_status()
    assert not {"cuda", "pyopencl", "OpenGL"} & set(sys.modules)
    child = multiprocessing.get_context("fork").Process(target=use_all, args=(statuses,))
    child.start()
    child.join()
    assert child.exitcode == 0


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_a_child_can_use_every_backend_that_its_parent_asked_about():
    run_alone(ask_and_fork)


@pytest.mark.parametrize("host", [{"frozen": True}, {"executable": ""}, {"executable": "no such program"}])
def test_a_program_that_cannot_start_python_gets_no_answer_from_outside(host):
    probe._ask.cache_clear()
    with mock.patch.multiple(sys, create=True, **host):
        assert probe.statuses(["reference"]).get("reference") is None
    probe._ask.cache_clear()
