"""What is particular to CUDA: streams, graphs and launches. Nearly all of it needs a device."""

import concurrent.futures
import contextlib
import functools
import weakref
from unittest import mock

import numpy as np
import pytest
from support.cases import random_values
from support.kinds import OnlyDLPack, Target
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.codegen.gpu import dialects
from patchfold.core import cuda as core
from patchfold.core.protocols import Argument
from patchfold.core.view import ArraySignature, Device, View
from patchfold.devices.gpu import cuda, cuda_memory, launch

X = random_values((4, 3, 30, 31), "float32")
COLS = pf.im2col(X, 3, backend="reference")


@pytest.fixture
def torch():
    Target("cuda", "torch_cuda").required()
    return pytest.importorskip("torch")


def test_work_goes_on_the_current_pytorch_stream_without_waiting(torch):
    values, x = torch.from_numpy(X).cuda(), torch.zeros(X.shape, device="cuda")
    stream = torch.cuda.Stream()
    with torch.cuda.stream(stream):
        pf.col2im(pf.im2col(x, 3), X.shape, 3, weights="hann")
        torch.cuda.synchronize()
        torch.cuda._sleep(10**9)
        x.copy_(values)
        cols = pf.im2col(x, 3)
        image = pf.col2im(cols, X.shape, 3, weights="hann")
    assert not stream.query()
    stream.synchronize()
    assert_same_bits(image.cpu().numpy(), pf.col2im(COLS, X.shape, 3, weights="hann"))


# It lets the next kernel start at once, and writes a millisecond later.
LATE_WRITER = """
extern "C" __global__ void write_late(float* x, int count, float value) {
  asm volatile("griddepcontrol.launch_dependents;");
  for (long long start = clock64(); clock64() < start + 2000000;) {}
  for (int at = threadIdx.x; at < count; at += blockDim.x) x[at] = value;
}
"""
READERS = {
    "im2col": lambda x: pf.im2col(x, 3),
    "col2im": lambda x: pf.col2im(x.view(4, 9, 310), (4, 1, 12, 33), 3, reduce="mean"),
    "adaptive_conv": lambda x: pf.adaptive_conv(x, x.view(4, 1, 3, 30, 31), (1, 3), softmax=True),
    "reduce_windows": lambda x: pf.reduce_windows(x, 3, "median"),
}


@pytest.mark.parametrize("name", READERS)
@pytest.mark.parametrize("in_graph", [False, True])
def test_a_kernel_that_is_launched_early_waits_for_its_input(torch, name, in_graph):
    cupy = pytest.importorskip("cupy")
    if not cuda.runtime_for(Device("cuda", 0)).launches_early:
        pytest.skip("this GPU launches no kernel early")
    x, write = torch.zeros(X.shape, device="cuda"), cupy.RawKernel(LATE_WRITER, "write_late")

    def steps():
        with cupy.cuda.ExternalStream(torch.cuda.current_stream().cuda_stream):
            for value in (1, 2, 3):
                write((1,), (256,), (np.uint64(x.data_ptr()), np.int32(x.numel()), np.float32(value)))
                yield READERS[name](x)

    with torch.cuda.stream(torch.cuda.Stream()):
        expected = [READERS[name](torch.full_like(x, value)) for value in (1, 2, 3)]
        torch.cuda.synchronize()
        found = list(steps())
    if in_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            found = list(steps())
        graph.replay()
    torch.cuda.synchronize()
    assert all(map(torch.equal, found, expected))


def test_work_goes_on_the_current_cupy_stream():
    Target("cuda", "cupy").required()
    import cupy

    x, out = cupy.asarray(X), cupy.zeros(COLS.shape, "float32")
    pf.im2col(x, 3)
    cupy.cuda.runtime.deviceSynchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        pf.im2col(x, 3, out=out)
        graph = stream.end_capture()
        assert not out.any()
        graph.launch()
        assert_same_bits(out.get(), COLS)


def test_a_captured_graph_outlives_the_kernel_caches(torch, replan):
    x, graph, bias = torch.zeros(X.shape, device="cuda"), torch.cuda.CUDAGraph(), [1.0, 2.0, 3.0]
    with torch.cuda.graph(graph):
        image = pf.col2im(pf.im2col(x, 3), X.shape, 3, bias=bias)
    replan()
    launch._kernel.cache_clear()
    x.copy_(torch.from_numpy(X))
    graph.replay()
    assert_same_bits(image.cpu().numpy(), pf.col2im(COLS, X.shape, 3, bias=bias))


def test_a_large_table_does_not_make_the_host_wait(torch):
    shape, kernel = (1, 1, 1024, 1024), (1024, 1024)
    cols, weights = torch.ones(1, 1024**2, 1, device="cuda"), np.ones(kernel, np.float32)
    for each in ("hann", weights):  # Loads the kernels, and leaves PyTorch with memory for the results.
        images = [pf.col2im(cols, shape, kernel, weights=each) for _ in range(3)]
    del images
    torch.cuda.synchronize()
    torch.cuda._sleep(2 * 10**9)
    weights[500, 501] = 2
    tables = "hann", "gaussian", weights
    images = [pf.col2im(cols, shape, kernel, weights=each) for each in tables]
    assert not torch.cuda.current_stream().query()
    for image, each in zip(images, tables, strict=True):
        assert_same_bits(image.cpu().numpy(), pf.col2im(cols.cpu().numpy(), shape, kernel, weights=each))


def test_a_table_outlives_the_kernels_that_wait_to_read_it(torch, monkeypatch):
    monkeypatch.setattr(cuda_memory, "_TABLES_KEPT", 1)
    cols, bias, images = torch.from_numpy(COLS).cuda(), np.zeros(3, np.float32), []
    pf.col2im(cols, X.shape, 3, bias=bias)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**9)
        for number in range(20):
            bias[:] = number
            images.append(pf.col2im(cols, X.shape, 3, bias=bias))
    torch.cuda.synchronize()
    for number, image in enumerate(images):
        assert_same_bits(image.cpu().numpy(), pf.col2im(COLS, X.shape, 3, bias=[number] * 3))


def test_a_graph_with_a_table_can_be_cloned_and_outlives_the_cache(torch, monkeypatch):
    monkeypatch.setattr(cuda_memory, "_TABLES_KEPT", 1)
    cols, out, stream = (
        torch.from_numpy(COLS).cuda(),
        torch.zeros(X.shape, device="cuda"),
        torch.cuda.Stream(),
    )
    api, weights = core.driver(), random_values((3, 3), "float32", 77)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        mode = api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_GLOBAL
        core.check(api.cuStreamBeginCapture(stream.cuda_stream, mode))
        pf.col2im(cols, X.shape, 3, weights=weights, out=out)
        graph = core.check(api.cuStreamEndCapture(stream.cuda_stream))
    clone = core.check(api.cuGraphInstantiate(core.check(api.cuGraphClone(graph)), 0))
    for number in range(5):
        pf.col2im(cols, X.shape, 3, weights=weights + number + 1).cpu()
    core.check(api.cuGraphLaunch(clone, 0))
    assert_same_bits(out.cpu().numpy(), pf.col2im(COLS, X.shape, 3, weights=weights))


def test_a_call_on_another_thread_leaves_a_capture_whole(torch, monkeypatch):
    monkeypatch.setattr(cuda_memory, "_TABLES_KEPT", 1)
    cols, out, graph = (
        torch.from_numpy(COLS).cuda(),
        torch.zeros(X.shape, device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    with concurrent.futures.ThreadPoolExecutor(1) as pool, torch.cuda.graph(graph):
        image = pf.col2im(cols, X.shape, 3, weights="hann")
        for weights in (np.ones((3, 3)), "hann", "gaussian"):
            pool.submit(pf.col2im, cols, X.shape, 3, weights=weights, out=out).result()
        on_host = pool.submit(pf.im2col, X, 3, backend="cuda").result()
    graph.replay()
    assert_same_bits(image.cpu().numpy(), pf.col2im(COLS, X.shape, 3, weights="hann"))
    assert_same_bits(out.cpu().numpy(), pf.col2im(COLS, X.shape, 3, weights="gaussian"))
    assert_same_bits(on_host, COLS)


def test_a_gpu_without_memory_pools(torch, monkeypatch, replan):
    real = core.attribute
    monkeypatch.setattr(core, "attribute", lambda device, name: "POOLS" not in name and real(device, name))
    monkeypatch.setattr(cuda, "_runtime", functools.cache(cuda._Runtime))
    monkeypatch.setattr(cuda_memory, "_TABLES_KEPT", 1)
    cols, graph = torch.from_numpy(COLS).cuda(), torch.cuda.CUDAGraph()
    assert_same_bits(pf.im2col(X, 3, backend="cuda"), COLS)
    assert isinstance(cuda._runtime(Device("cuda", 0)).memory.allocator, cuda_memory.Heap)
    images = [pf.col2im(cols, X.shape, 3, bias=[number] * 3) for number in range(3)]
    with torch.cuda.graph(graph):
        images.append(pf.col2im(cols, X.shape, 3, bias=[3] * 3))
    graph.replay()
    for number, image in enumerate(images):
        assert_same_bits(image.cpu().numpy(), pf.col2im(COLS, X.shape, 3, bias=[number] * 3))


def test_a_kernel_may_be_unloaded_during_a_capture(torch):
    x, graph = torch.from_numpy(X).cuda(), torch.cuda.CUDAGraph()
    runtime = cuda._runtime(Device("cuda", 0))
    kernel = runtime.compile(f'extern "C" __global__ void {dialects.ENTRY}() {{}}')
    reference = weakref.ref(kernel)
    with torch.cuda.graph(graph):
        cols = pf.im2col(x, 3)
        del kernel
        assert reference() is None
    graph.replay()
    assert_same_bits(cols.cpu().numpy(), COLS)


def test_a_pinned_table_may_change_once_the_call_returns(torch):
    cols, bias = torch.from_numpy(COLS).cuda(), torch.ones(3).pin_memory()
    expected = pf.col2im(cols, X.shape, 3, bias=bias).cpu()
    torch.cuda._sleep(10**8)
    image = pf.col2im(cols, X.shape, 3, bias=bias)
    bias.zero_()
    assert torch.equal(image.cpu(), expected)


def test_a_call_is_ordered_with_the_stream_of_another_librarys_array(torch):
    Target("cuda", "cupy").required()
    import cupy

    x, out = cupy.asarray(X), torch.zeros(COLS.shape, device="cuda")
    pf.im2col(x, 3, out=out).zero_()  # Loading a kernel would wait for the device.
    torch.cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True), torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        out.zero_()
        assert_same_bits(pf.im2col(x, 3, out=out).cpu().numpy(), COLS)


@pytest.mark.parametrize(
    ("own", "other", "capturing", "steps"),
    [
        (7, 9, 0, ["record 9", "wait 7", "launch", "record 7", "wait 9"]),
        (7, 0, 0, ["record 1", "wait 7", "launch", "record 7", "wait 1"]),
        (7, 7, 0, ["launch"]),
        (0, 1, 0, ["launch"]),
        (7, 9, 1, ["launch"]),
    ],
)
def test_events_are_used_only_between_different_streams(own, other, capturing, steps):
    api, seen = mock.MagicMock(), []
    api.cuStreamIsCapturing.return_value, api.cuEventCreate.return_value = (0, capturing), (0, "event")
    api.cuEventRecord = lambda event, stream: seen.append(f"record {stream}") or (0,)
    api.cuStreamWaitEvent = lambda stream, event, flags: seen.append(f"wait {stream}") or (0,)
    signature = ArraySignature((1,), (4,), X.dtype, Device("cuda", 0))
    arguments = [Argument(None, None, View(signature, 0, None, stream=stream)) for stream in (own, other)]
    with mock.patch.multiple(core, on=lambda device: contextlib.nullcontext(api), driver=lambda: api):
        with cuda._Runtime.queue(mock.Mock(device=signature.device), own, arguments):
            seen.append("launch")
    assert seen == steps


def test_a_dlpack_result_is_copied_on_request(torch):
    result = pf.im2col(OnlyDLPack(torch.from_numpy(X).cuda()), 3)
    copy = torch.from_dlpack(result.__dlpack__(copy=True))
    assert_same_bits(copy.cpu().numpy(), COLS)
    copy.zero_()
    assert_same_bits(np.from_dlpack(result, device="cpu"), COLS)
    with pytest.raises(BufferError, match="only as a copy"):
        np.from_dlpack(result, device="cpu", copy=False)


def test_a_batch_is_one_launch(torch):
    cols = torch.ones(1000, 256, 10, device="cuda")
    with mock.patch.object(cuda._Queue, "launch", autospec=True, side_effect=cuda._Queue.launch) as launches:
        image = pf.col2im(cols, (1000, 1, 1, 1408), (1, 256), stride=(1, 128), backend="cuda")
    assert launches.call_count == 1
    assert image.sum() == cols.numel()


def test_a_call_allocates_only_its_result(torch):
    cols = torch.from_numpy(COLS).cuda()
    with mock.patch.object(cuda._Queue, "allocate") as allocate:
        image = pf.col2im(cols.flip(0), X.shape, 3, reduce="mean", pad_mode="reflect")
    assert not allocate.called
    assert image.untyped_storage().nbytes() == X.nbytes


def test_threads_that_have_no_context_yet(torch):
    x = torch.from_numpy(X).cuda()
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        for cols in pool.map(lambda _: pf.im2col(x, 3).cpu().numpy(), range(16)):
            assert_same_bits(cols, COLS)


def test_a_result_too_large_for_the_device(torch):
    with pytest.raises(MemoryError, match="TB"):
        pf.im2col(torch.ones(4096, 4096, device="cuda"), 1024)
    assert_same_bits(pf.im2col(torch.from_numpy(X).cuda(), 3).cpu().numpy(), COLS)


def test_more_than_2_to_the_32_entries(torch):
    x = torch.randint(0, 256, (2, 1, 2048, 2048), dtype=torch.uint8, device="cuda")
    cols = pf.im2col(x, 23)
    assert cols.numel() > 2**32
    assert torch.equal(cols[-1, :, -1], x[-1, 0, -23:, -23:].flatten())
    assert torch.equal(pf.col2im(cols, x.shape, 23, reduce="mean"), x)
