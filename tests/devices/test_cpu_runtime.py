"""Threads, forks, memory and recompilation on the CPU."""

import concurrent.futures
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
import tracemalloc
import types

import numpy as np
import pytest
from llvmlite import ir
from support.cases import random_values
from support.memory import assert_same_bits
from support.processes import run_alone

import patchfold as pf
from patchfold.codegen.cpu import target
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.values import I64, Value
from patchfold.devices.cpu import jit, threads
from patchfold.devices.cpu import launch as cpu
from patchfold.runtime import arguments

X = random_values((8, 16, 64, 64), "float32")  # Large enough for threads.
PLAN = pf.plan(X.shape, 3, padding=1)


def round_trip(_=None):
    return PLAN.col2im(PLAN.im2col(X))


@pytest.fixture(scope="module")
def expected():
    return PLAN.col2im(PLAN.im2col(X, backend="reference"), backend="reference")


@pytest.mark.parametrize("count", [1, 2, 5])
def test_every_thread_count_gives_the_same_bits(replan, expected, count):
    pf.set_num_threads(count)
    assert pf.get_num_threads() == count
    assert_same_bits(round_trip(), expected)


@pytest.mark.parametrize(
    ("openmp", "files", "count"),
    [
        ("", {}, 8),
        ("1", {}, 1),
        (" 3,2", {}, 3),
        ("64", {}, 8),
        ("0", {}, 8),
        ("many", {}, 8),
        ("", {"cpu.max": "250000 100000"}, 3),
        ("", {"cpu.max": "10000 100000"}, 1),
        ("", {"cpu.max": "max 100000"}, 8),
        ("", {"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "50000"}, 2),
        ("", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, 8),
        ("4", {"cpu.max": "200000 100000"}, 2),
    ],
)
def test_openmp_and_a_quota_limit_the_default_count(openmp, files, count, tmp_path, monkeypatch):
    (tmp_path / "cpu").mkdir()
    for name, content in files.items():
        (tmp_path / name).write_text(content + "\n")
    monkeypatch.setenv("OMP_NUM_THREADS", openmp)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(8), raising=False)
    for name, value in {"_CGROUP": tmp_path, "_quota": threads._quota.__wrapped__, "_chosen": None}.items():
        monkeypatch.setattr(threads, name, value)
    assert pf.get_num_threads() == count
    pf.set_num_threads(12)
    assert pf.get_num_threads() == 12


def test_concurrent_callers(replan, expected):
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for result in pool.map(round_trip, range(32)):
            assert_same_bits(result, expected)


@pytest.mark.skipif(sys.platform == "win32", reason="has no fork")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_works_after_the_pool_was_used(replan, expected):
    pf.set_num_threads(2)
    round_trip()
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert_same_bits(pool.apply_async(round_trip).get(120), expected)


def first_fold():
    return pf.col2im(np.ones((3, 4), np.float32), 6, 3).tolist()


def fork_during_a_first_call(module):
    importing = threading.Event()

    class SlowImport:
        def find_spec(self, name, *_):
            if name == module and not importing.is_set():
                importing.set()
                spec = importlib.util.find_spec(name)
                run = spec.loader.exec_module
                spec.loader.exec_module = lambda loaded: time.sleep(0.5) or run(loaded)
                return spec
            return None

    sys.meta_path.insert(0, SlowImport())
    threading.Thread(target=first_fold).start()
    assert importing.wait(60)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(first_fold).get(30) == [1, 2, 3, 3, 2, 1]


@pytest.mark.skipif(sys.platform == "win32", reason="has no fork")
def test_a_child_forked_during_another_threads_first_call_works():
    run_alone(fork_during_a_first_call, "patchfold.operators.columns.cpu.planning.fold_choice")


def test_an_interrupt_while_a_worker_starts_still_waits_for_it(monkeypatch):
    started, finished = threading.Event(), []

    def work(_):
        started.set()
        time.sleep(0.2)
        finished.append(True)

    def submit(function, number):
        threading.Thread(target=function, args=[number]).start()
        started.wait()
        raise KeyboardInterrupt

    monkeypatch.setattr(threads, "_workers", lambda: types.SimpleNamespace(submit=submit))
    with pytest.raises(KeyboardInterrupt):
        threads.share(work, 2)
    assert finished


@pytest.mark.skipif(sys.platform == "win32", reason="has no timer signal")
def test_an_interrupt_ends_a_long_call_and_the_next_one_works(replan, expected):
    pf.set_num_threads(2)
    plan = pf.plan((4096, 4096), 300)
    cols = np.broadcast_to(np.float32(1), plan.cols_shape)  # A trillion additions.
    out = np.zeros(plan.shape, np.float32)

    def interrupt(*_):
        if out[0, 0]:
            raise KeyboardInterrupt

    previous = signal.signal(signal.SIGALRM, interrupt)
    signal.setitimer(signal.ITIMER_REAL, 0.2, 0.2)
    try:
        with pytest.raises(KeyboardInterrupt):
            plan.col2im(cols, out)
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, previous)
    assert out[-1, -1] == 0
    assert_same_bits(round_trip(), expected)


@pytest.mark.parametrize("options", [{"pad_mode": "reflect"}, {"layout": "rows"}, {"stride": 2}])
def test_memory_is_the_result_and_cache_sized_scratch(replan, options):
    """No padded copy, no array of counts, no contiguous copy of a strided input: each would be 8 MB."""
    pf.set_num_threads(2)
    x = np.ones((1, 2, 1024, 2048), np.float32)[..., ::2]
    plan = pf.plan(x.shape, 3, padding=1, **options)
    cols = plan.im2col(x)
    for call in (lambda: plan.im2col(x), lambda: plan.col2im(cols[..., ::-1], reduce="mean", weights="hann")):
        call()  # Compiling is not the call's memory.
        cpu._local.__dict__.clear()
        tracemalloc.start()
        result = call()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert result.nbytes <= peak < result.nbytes + 2**20


@pytest.mark.parametrize(("layout", "size"), [("columns", 256), ("rows", 256), ("columns", 17)])
def test_a_result_on_fresh_pages_has_the_same_bits(layout, size):
    x = random_values((2**20 // size**2, 1, size, size), "float32")
    plan = pf.plan(x.shape, 3, padding=1, layout=layout)
    cols = plan.im2col(x)
    assert cols.nbytes >= arguments.FRESH_BYTES
    assert_same_bits(cols, plan.im2col(x, np.empty_like(cols)))


def test_images_of_many_sizes_share_a_few_kernels(replan):
    before = cpu._kernel.cache_info().misses
    for size in range(40, 240):
        x = np.ones((1 + size % 3, 3, size, size + 7), np.float32)
        pf.col2im(pf.im2col(x, 3, padding=1), x.shape, 3, padding=1)
    assert cpu._kernel.cache_info().misses - before <= 12


def test_an_unknown_level_is_reported(replan, monkeypatch):
    monkeypatch.setenv("PATCHFOLD_CPU", "z80")
    assert not pf.backend_status()["cpu"].available
    with pytest.raises(pf.BackendError, match="PATCHFOLD_CPU='z80'"):
        PLAN.im2col(X)


def test_a_kernel_with_a_large_stack_frame_loads():
    """On Windows, a frame of more than a page calls the system to extend the stack."""
    b = VectorBuilder(target.native(), 1)
    frame = b.prologue.alloca(ir.IntType(8), 2**16)
    b.store(b.parameters[0], Value(b, b.code.ptrtoint(frame, ir.IntType(64)), I64))
    kernel, address = jit.Function(b.finish(), b.target, 1), np.zeros(1, np.int64)
    kernel.call(address.ctypes.data)
    assert address[0] > 0


@pytest.mark.skipif(sys.platform != "linux", reason="relies on where Linux puts mappings")
def test_kernels_load_into_a_scattered_address_space():
    """GPU drivers leave small holes gigabytes apart, and a kernel's code and constants must not take two."""
    program = """if True:
        import ctypes, mmap, numpy as np, patchfold as pf
        from patchfold.devices.cpu import jit
        libc = ctypes.CDLL(None)
        libc.mmap.restype, libc.mmap.argtypes = ctypes.c_size_t, [ctypes.c_size_t] * 6
        def reserve(size):
            return libc.mmap(0, size, 0, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, 2**64 - 1, 0)
        def scattered(generation, linker=jit._linker(0)):
            block = reserve(2**34)
            while reserve(mmap.PAGESIZE) > block:
                pass
            for hole in (2**32, 3 * 2**32):
                libc.munmap(ctypes.c_size_t(block + hole), ctypes.c_size_t(mmap.PAGESIZE))
            return linker
        jit._linker = scattered
        cols = np.ones((3, 100), np.float32)
        print([int(pf.col2im(cols, (102,), 3, dtype=name)[50]) for name in ("float32", "uint8", "int16")])
    """
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[3, 3, 3]\n"


def growth(statement, times):
    """How many bytes a process grows as it repeats a statement about the ``source`` of a kernel in use."""
    program = f"""
import gc, numpy as np, patchfold as pf
from patchfold.devices.cpu import jit, launch as backend
from patchfold.codegen.cpu import target
def resident():
    gc.collect()
    return 4096 * int(open("/proc/self/statm").read().split()[1])
sources, generate = [], backend.generate
backend.generate = lambda *given: sources.append(generate(*given)) or sources[-1]
x = np.arange(1600, dtype="f").reshape(40, 40)
first, source = pf.im2col(x, (1, 3), stride=2), sources[0]
for _ in range(2):
    before = resident()
    for _ in range({times}):
        {statement}
print(resident() - before)
assert np.array_equal(pf.im2col(x, (1, 3), stride=2), first) and len(sources) == 1
"""
    return int(subprocess.check_output([sys.executable, "-c", program]))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_compiling_frees_its_pipeline():
    assert growth("jit.compile_object(source, target.current())", 20) < 2**20  # Twenty pipelines take 4 MB.


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_unloading_frees_a_kernel_and_spares_the_others():
    assert growth("jit.Function(source, target.current(), 10)", 512) < 2**20  # One linker would keep 4 MB.
