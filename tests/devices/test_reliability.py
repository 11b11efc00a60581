"""Huge arrays, races, forks, interrupts and exhaustion: a result or a clear error, and then a good call."""

import concurrent.futures
import contextlib
import gc
import math
import mmap
import multiprocessing
import resource
import signal
import sys
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from support import kinds
from support.cases import random_values
from support.memory import assert_same_bits
from support.processes import require_memory, run_alone

import patchfold as pf
from patchfold import devices
from patchfold.core import cuda
from patchfold.devices.cpu import jit

COMPILED = [name for name in devices.BACKENDS if name != "reference"]
X = random_values((2, 3, 20, 21), "float32")


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHFOLD_CACHE_DIR", str(tmp_path))
    return tmp_path


def check_round_trip(backend, x=X, kernel=3):
    plan = pf.plan(x.shape, kernel, padding=1)
    cols = plan.im2col(x, backend=backend)
    assert_same_bits(cols, plan.im2col(x, backend="reference"))
    assert_same_bits(plan.col2im(cols, backend=backend), plan.col2im(cols, backend="reference"))


def device_memory():
    """The free bytes, and all of them."""
    with cuda.on(cuda.current_device()) as api:
        return api.cuMemGetInfo()[1:]


@pytest.mark.parametrize("shape", [(2**32 + 2**20,), (2**16 + 16, 2**16)], ids=["signal", "image"])
@pytest.mark.parametrize("name", [pytest.param("cpu", marks=pytest.mark.slow), "cuda"])
def test_an_image_and_columns_past_2_to_the_32_elements(name, shape):
    size, rng = math.prod(shape), np.random.default_rng(0)
    kinds.require(name)
    require_memory(2 * size)
    if name == "cuda" and device_memory()[0] < 3 * size:
        pytest.skip("the device has too little free memory")
    # Marks on a ground of ones, half of them around and past 2³²; the padding and unwritten pages are zeros.
    places = np.unique([rng.integers(first, size, 1000) for first in (0, 2**32 - 2**18)])
    marks, x = rng.integers(2, 256, places.size, np.uint8), np.ones(shape, np.uint8)
    places = np.unravel_index(places, shape)
    x[places] = marks
    plan = pf.plan(shape, 2, stride=2, padding=1)
    taps = np.ravel_multi_index([(place + 1) % 2 for place in places], (2,) * len(shape))
    windows = np.ravel_multi_index([(place + 1) // 2 for place in places], plan.windows)

    cols = plan.im2col(x, backend=name)
    assert_same_bits(cols[taps, windows], marks)
    assert np.count_nonzero(cols) == size

    x[...] = 0
    plan.col2im(cols, x, backend=name)
    assert_same_bits(x[places], marks)
    assert np.count_nonzero(x) == size
    check_round_trip(name)


def race(backend):
    """Four threads share each kernel. The first round also races to start the backend."""
    start = threading.Barrier(8)

    def caller(number):
        start.wait()
        for repeat in range(4):
            check_round_trip(backend, random_values(X.shape, "float32", 4 * number + repeat), 2 + number % 2)

    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        list(pool.map(caller, range(8)))
    check_round_trip(backend)


@pytest.mark.parametrize("name", COMPILED)
def test_eight_threads_make_the_first_calls_at_once(name, empty_cache):
    run_alone(race, kinds.require(name))


def use_in_child(backend):
    signal.alarm(20)  # A hang becomes a failure.
    with contextlib.suppress(pf.BackendError):
        check_round_trip(backend)
    signal.alarm(0)
    check_round_trip("cpu")


def fork_after_use(backend):
    check_round_trip(backend)
    child = multiprocessing.get_context("fork").Process(target=use_in_child, args=(backend,))
    child.start()
    child.join()
    assert child.exitcode == 0
    check_round_trip(backend)


@pytest.mark.parametrize("name", ["cuda", "opencl", "gles"])
def test_a_forked_child_gets_a_result_or_an_error_and_keeps_the_cpu(name):
    run_alone(fork_after_use, kinds.require(name))


@contextlib.contextmanager
def interrupted_before(owner, name):
    """Ctrl-C arrives just as this function is called."""
    original, previous = getattr(owner, name), signal.signal(signal.SIGINT, signal.default_int_handler)

    def interrupted(*arguments):
        signal.raise_signal(signal.SIGINT)
        return original(*arguments)

    try:
        with mock.patch.object(owner, name, interrupted), pytest.raises(KeyboardInterrupt):
            yield
    finally:
        signal.signal(signal.SIGINT, previous)


def check_on_two_threads(backend):
    """The interrupted thread could re-enter a lock that it had failed to release."""
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        pool.submit(check_round_trip, backend).result()
    check_round_trip(backend)


def interrupt(backend):
    where = (jit, "_free") if backend == "cpu" else (devices.load(backend)._Queue, "download")
    with interrupted_before(*where):
        check_round_trip(backend)
    check_on_two_threads(backend)


@pytest.mark.parametrize("name", COMPILED)
def test_an_interrupt_while_the_cpu_compiles_or_a_gpu_runs(name, empty_cache):
    run_alone(interrupt, kinds.require(name))


def collect_interrupted_compiles():
    """The collector finalises the objects of a cycle in any order, such as a context before its module."""
    for owner, name in [(jit.llvm, "create_pass_builder"), (jit, "_free")]:
        with mock.patch.object(owner, name, side_effect=KeyboardInterrupt):
            try:
                check_round_trip("cpu")
            except KeyboardInterrupt as error:
                error.cycle = error
            else:
                raise AssertionError(f"{name} was not called")
        gc.collect()
    check_round_trip("cpu")


def test_an_interrupted_compile_may_be_left_to_the_garbage_collector(empty_cache, monkeypatch):
    monkeypatch.setenv("MALLOC_PERTURB_", "165")  # glibc then spoils freed memory.
    run_alone(collect_interrupted_compiles)


def limit_memory(room):
    used = mmap.PAGESIZE * int(Path("/proc/self/statm").read_text().split()[0])
    resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.getrlimit(resource.RLIMIT_AS)[1]))


def exhaust_host():
    x = random_values((8, 16, 64, 64), "float32")
    plan = pf.plan(x.shape, 3, padding=1)
    pf.set_num_threads(1)
    expected, out = plan.im2col(x, backend="reference"), np.zeros(plan.cols_shape, "float32")
    plan.im2col(np.zeros_like(x), out)
    check_round_trip("cpu")
    pf.set_num_threads(4)
    threading.stack_size(2**28)
    limit_memory(2**27)  # No room for a worker's stack.
    check_too_large(kinds.Target("cpu", "numpy"), 2**30)
    assert_same_bits(plan.im2col(x, out), expected)
    assert threading.active_count() == 1
    check_round_trip("cpu")


def check_too_large(target, size, out_for=lambda shape: None):
    """Columns and then an image of over ``size`` bytes, each from a tiny input."""
    side = math.isqrt(size // 4) + 1
    padding, shape = side // 6 + 1, (side, side)
    x, cols = np.ones((8, 8), "float32"), np.ones((9, 1), "float32")
    for call in (
        lambda: target.im2col(
            x, 3, padding=padding, out=out_for(pf.plan(x.shape, 3, padding=padding).cols_shape)
        ),
        lambda: target.col2im(cols, shape, 3, stride=side, out=out_for(shape)),
    ):
        with pytest.raises(MemoryError, match=r"GB.* cannot be allocated") as caught:
            call()
        assert isinstance(caught.value, pf.BackendError)
        assert_same_bits(target.im2col(X, 3, padding=1), pf.im2col(X, 3, padding=1, backend="reference"))


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_host_with_no_memory_for_results_or_threads():
    run_alone(exhaust_host)


@pytest.mark.parametrize("arrays", ["cupy", "torch_cuda", "dlpack_cuda"])
def test_a_device_with_no_memory_for_the_result(arrays):
    check_too_large(kinds.Target("cuda", arrays).required(), 2 * device_memory()[1])


def test_a_device_with_no_memory_for_a_copy_of_a_host_result(tmp_path):
    def sparse_file(shape):
        path = tmp_path / "out"
        array = np.memmap(path, "float32", "w+", shape=shape)
        path.unlink()
        return array

    check_too_large(kinds.Target("cuda", "numpy").required(), 2 * device_memory()[1], sparse_file)


def test_truncated_cuda_kernels_are_compiled_again(empty_cache):
    run_alone(check_round_trip, kinds.require("cuda"))
    halves = {entry: entry.read_bytes()[: entry.stat().st_size // 2] for entry in empty_cache.iterdir()}
    assert halves
    for entry, half in halves.items():
        entry.write_bytes(half)
    run_alone(check_round_trip, "cuda")
    assert all(entry.stat().st_size > len(half) for entry, half in halves.items())
