"""The worker threads, shared by all callers."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, SupportsIndex

from patchfold.core import forking
from patchfold.core.parsing import parse_int

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

# More than any machine has; the pool starts only the threads that calls ask for.
_THREAD_LIMIT = 2**12
# Where cgroups of version 2 and 1 show a container the microseconds that it may run, and the period.
_CGROUP = Path("/sys/fs/cgroup")
_QUOTA_FILES = (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"])

_chosen: int | None = None
_pool: "ThreadPoolExecutor | None" = None
_pool_lock = threading.Lock()


def set_num_threads(n: SupportsIndex) -> None:
    """Set how many threads a large call on the ``cpu`` backend uses. Results do not depend on it."""
    global _chosen
    _chosen = parse_int(n, "n", n, 1, _THREAD_LIMIT)


def get_num_threads() -> int:
    """The count given to `set_num_threads`, or else the number of cores that this process may use.

    Its affinity, a container's CPU quota and ``OMP_NUM_THREADS`` each limit that number.
    """
    return count_within(
        len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    )


def count_within(cores: int) -> int:
    if _chosen is not None:
        return _chosen
    return min(limit for limit in (cores, _quota(), _openmp_count()) if limit > 0)


@functools.cache
def _quota() -> int:
    """The cores' worth of time that the container may use, rounded up; 0 if it has no limit."""
    for names in _QUOTA_FILES:
        with contextlib.suppress(OSError, ValueError):  # No limit is "max", or -1 in version 1.
            allowed, period = (int(word) for name in names for word in (_CGROUP / name).read_text().split())
            return -(-allowed // period) if allowed > 0 else 0
    return 0


def _openmp_count() -> int:
    """OpenMP takes a count for each level of nesting, and ignores what is not a positive number."""
    outermost = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(outermost) if outermost.isdecimal() else 0


def share(work: Callable[[int], None], threads: int) -> None:
    """Run ``work(0)`` here and ``work(1)`` and so on elsewhere; each takes what is left until nothing is.

    A worker that is busy elsewhere is not waited for. One that has started always is, even after Ctrl-C,
    because it writes to memory that the caller is about to release.
    """
    team = _Team(work)
    try:
        for number in range(1, threads):
            try:
                _workers().submit(team.help, number)
            except RuntimeError:  # The interpreter is exiting, or the system has no more threads.
                break
        work(0)
    finally:
        team.disband()


class _Team:
    """The workers of one call. Each signs in itself, because Ctrl-C can interrupt the caller anywhere."""

    def __init__(self, work: Callable[[int], None]) -> None:
        self.work: Callable[[int], None] | None = work
        self.busy: list[threading.Lock] = []
        self.failures: list[BaseException] = []

    def help(self, number: int) -> None:
        with (busy := threading.Lock()):
            self.busy.append(busy)
            work = self.work  # Read after signing in: the caller sees this worker, or it sees no work.
            try:
                if work is not None:
                    work(number)
            except BaseException as failure:
                self.failures.append(failure)

    def disband(self) -> None:
        try:
            self.work = None
            for busy in self.busy:
                with busy:
                    pass
        except BaseException:  # another interrupt
            self.disband()
            raise
        if self.failures:
            raise self.failures[0]


def _workers() -> "ThreadPoolExecutor":
    global _pool
    with _pool_lock:
        if _pool is None:
            _pool = forking.load("concurrent.futures.thread").ThreadPoolExecutor(_THREAD_LIMIT, "patchfold")
        return _pool


def _forget_workers() -> None:
    """A forked child has the pool's object but none of its threads."""
    global _pool, _pool_lock
    _pool, _pool_lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
