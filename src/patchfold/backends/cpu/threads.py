"""The worker threads, shared by all callers."""

import os
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, SupportsIndex

from patchfold.core.options import parse_int

if TYPE_CHECKING:
    from concurrent.futures import ThreadPoolExecutor

# More than any machine has; the pool starts only the threads that calls ask for.
_THREAD_LIMIT = 2**12

_chosen: int | None = None
_pool: "ThreadPoolExecutor | None" = None
_pool_lock = threading.Lock()


def set_num_threads(n: SupportsIndex) -> None:
    """Set how many threads a large call on the ``cpu`` backend uses. Results do not depend on it."""
    global _chosen
    _chosen = parse_int(n, "n", n, 1, _THREAD_LIMIT)


def get_num_threads() -> int:
    """The count given to `set_num_threads`, or else the number of cores that this process may use."""
    if _chosen is not None:
        return _chosen
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def share(work: Callable[[], None], cancel: Callable[[], None], threads: int) -> None:
    """Run ``work`` here and on up to ``threads - 1`` workers; each takes what is left until nothing is.

    A worker that is busy elsewhere is not waited for. One that has started always is, even after Ctrl-C,
    because it writes to memory that the caller is about to release.
    """
    team = _Team(work)
    try:
        for _ in range(threads - 1):
            try:
                _workers().submit(team.help)
            except RuntimeError:  # The interpreter is exiting, or the system has no more threads.
                break
        work()
    finally:
        team.disband(cancel)


class _Team:
    """The workers of one call. Each signs in itself, because Ctrl-C can interrupt the caller anywhere."""

    def __init__(self, work: Callable[[], None]) -> None:
        self.work: Callable[[], None] | None = work
        self.busy: list[threading.Lock] = []
        self.failures: list[BaseException] = []

    def help(self) -> None:
        with (busy := threading.Lock()):
            self.busy.append(busy)
            work = self.work  # Read after signing in: the caller sees this worker, or it sees no work.
            try:
                if work is not None:
                    work()
            except BaseException as failure:
                self.failures.append(failure)

    def disband(self, cancel: Callable[[], None]) -> None:
        try:
            self.work = None
            cancel()
            for busy in self.busy:
                with busy:
                    pass
        except BaseException:  # another interrupt
            self.disband(cancel)
            raise
        if self.failures:
            raise self.failures[0]


def _workers() -> "ThreadPoolExecutor":
    global _pool
    with _pool_lock:
        if _pool is None:
            from concurrent.futures import ThreadPoolExecutor

            _pool = ThreadPoolExecutor(_THREAD_LIMIT, "patchfold")
        return _pool


def _forget_workers() -> None:
    """A forked child has the pool's object but none of its threads."""
    global _pool, _pool_lock
    _pool, _pool_lock = None, threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)
