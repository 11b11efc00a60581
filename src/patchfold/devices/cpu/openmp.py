"""Run a kernel on PyTorch's own threads, which are an OpenMP team.

After each of PyTorch's operators they spin for some milliseconds, waiting for the next. Threads of our own
would have to fight them for the cores, and would then hold up that next operator.

GNU OpenMP does not survive `fork`: the child would wait for the parent's threads for ever. So a forked
process never uses the team, and a process that has used it lets its threads go before it forks.
"""

import ctypes
import functools
import os
import sys
import threading
from pathlib import Path

from patchfold.devices.cpu.sharing import Shares

# Linux's PF_FORKNOEXEC, in the seventh field after the name in /proc/self/stat.
_FORKED, _FLAGS_FIELD = 0x40, 6
_SOFT_PAUSE = 1


class Team:
    def __init__(self, library: ctypes.CDLL) -> None:
        self.size, self.cores = library.omp_get_max_threads, library.omp_get_num_procs
        # OMP_PROC_BIND pins the main thread to one core, and with it any pool that it starts.
        self.is_bound = bool(library.omp_get_proc_bind())
        self._parallel, self._pause = library.GOMP_parallel, library.omp_pause_resource_all
        self._parallel.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
        self._thread_number = ctypes.c_int64.from_buffer(library.omp_get_thread_num).value
        self._is_ours = True
        os.register_at_fork(before=self._dismiss, after_in_child=self._disown)

    def _dismiss(self) -> None:
        if self._is_ours:
            self._pause(_SOFT_PAUSE)

    def _disown(self) -> None:
        self._is_ours = False
        _loaded.cache_clear()

    def run(self, shares: Shares, scratch: int, pitch: int) -> None:
        """Each worker's scratch follows the last one's by ``pitch``."""
        shares.run_all(self._start, self._thread_number, scratch, pitch)

    def _start(self, function: int, argument: int) -> None:
        # Always the whole team: a smaller one would end the other threads, for PyTorch to start them again.
        self._parallel(function, argument, 0, 0)


def team() -> Team | None:
    """Only for the main thread. Each other thread that asked would get a whole team to itself."""
    return _loaded() if threading.current_thread() is threading.main_thread() else None


@functools.cache
def _loaded() -> Team | None:
    if sys.platform != "linux":
        return None
    try:
        flags = int(Path("/proc/self/stat").read_bytes().rpartition(b")")[2].split()[_FLAGS_FIELD])
        if not flags or flags & _FORKED:  # A sandbox that shows no flags could be hiding a fork.
            return None
        # Symbols are looked up in its dependencies too, so this finds whichever OpenMP it was built with.
        library = Path(sys.modules["torch"].__path__[0], "lib", "libtorch_cpu.so")
        return Team(ctypes.CDLL(str(library), os.RTLD_NOLOAD))
    except (OSError, AttributeError):  # There is no OpenMP, or it is older than 5.0.
        return None
