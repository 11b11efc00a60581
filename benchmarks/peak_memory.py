"""The most memory that a call holds at once, for the benchmarks that report it."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch


def peak_bytes(call: Callable[[], Any], device: str) -> int:
    """The peak during ``call``, above what was in use before. Warm the call up first, or compiling counts.

    On CUDA these are the bytes that PyTorch's allocator has handed out. On the CPU they are the process's
    resident pages, so NumPy's arrays count as well as PyTorch's, and so do the gaps that malloc leaves
    between them. That needs Linux with glibc.
    """
    gc.collect()
    if torch.device(device).type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        call()
        return torch.cuda.max_memory_allocated(device) - before
    ctypes.CDLL(None).malloc_trim(0)  # Free pages that stayed resident would be reused unseen.
    Path("/proc/self/clear_refs").write_text("5")  # The high-water mark drops to what is resident now.
    before = _high_water_mark()
    call()
    return max(0, _high_water_mark() - before)


def _high_water_mark() -> int:
    (kibibytes,) = re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())
    return 1024 * int(kibibytes)
