"""Running the CPU's schedules of im2col and col2im between guard pages, and telling which ran."""

import contextlib
from unittest import mock

import numpy as np

from patchfold.codegen.cpu import target
from patchfold.devices.cpu import launch as cpu
from patchfold.operators.columns.cpu import backend
from support import memory
from support.caching import uncached
from support.memory import assert_same_bits, guarded_array


@contextlib.contextmanager
def forced(tuning):
    """Plan with ``tuning`` and always use three threads. Yields the schedules that run."""
    schedules, run = [], cpu.CpuLaunch.__call__

    def scratch(size):
        guarded = memory.guarded(np.full(size, memory.POISON, np.uint8), True, target.LINE)
        return guarded, guarded.ctypes.data

    def recorded(part, *arrays):
        schedules.append(part.schedule)
        run(part, *arrays)

    with (
        mock.patch.object(backend, "TUNING", tuning),
        mock.patch.multiple(cpu, BYTES_PER_THREAD=1, _scratch=scratch),
        mock.patch.object(cpu.CpuLaunch, "__call__", recorded),
        mock.patch.object(cpu.threads, "_chosen", 3),
        uncached(),
    ):
        yield schedules


def check(call, values, old):
    """Once against the page after the arrays, and once against the page before."""
    expected = call(values, out=old.copy(), backend="reference")
    for at_end in (True, False):
        got = call(guarded_array(values, at_end), out=guarded_array(old, at_end), backend="cpu")
        assert_same_bits(got, expected, nans_alike=True)


def named(name, **facts):
    def matches(schedule):
        return type(schedule).__name__ == name and all(
            bool(getattr(schedule, key)) == value for key, value in facts.items()
        )

    return matches
