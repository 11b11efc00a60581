"""What is particular to OpenCL: its queues, its buffers' flags, and its limits."""

from unittest import mock

import numpy as np
import pytest
from support import kinds
from support.cases import random_values
from support.memory import assert_same_bits

import patchfold as pf
from patchfold.devices.gpu import opencl

X = random_values((2, 3, 20, 21), "float32")
COLS = pf.im2col(X, 3, backend="reference")


@pytest.fixture
def cl():
    kinds.require("opencl")
    import pyopencl.array
    import pyopencl.tools

    return pyopencl


@pytest.fixture
def queue(cl):
    return opencl.host_queue()


@pytest.fixture
def place(cl, queue):
    def in_buffer(values, flags):
        return cl.array.to_device(queue, values, allocator=cl.tools.ImmediateAllocator(queue, flags))

    return in_buffer


def test_a_read_only_buffer_is_read_but_not_written(cl, place):
    x, out = (place(values, cl.mem_flags.READ_ONLY) for values in (X, COLS))
    cols = pf.im2col(x, 3)
    assert not cols.base_data.flags & cl.mem_flags.READ_ONLY
    assert_same_bits(cols.get(), COLS)
    with pytest.raises(pf.GeometryError, match="read-only"):
        pf.im2col(x, 3, out=out)


def test_a_write_only_buffer_is_written_but_not_read(cl, queue, place):
    out = place(np.zeros_like(COLS), cl.mem_flags.WRITE_ONLY)
    assert_same_bits(pf.im2col(cl.array.to_device(queue, X), 3, out=out).get(), COLS)
    with pytest.raises(pf.BackendError, match="cols is in a WRITE_ONLY buffer"):
        pf.col2im(out, X.shape, 3)


def test_nothing_is_accumulated_into_a_write_only_buffer(cl, queue, place):
    out = place(X, cl.mem_flags.WRITE_ONLY)
    with pytest.raises(pf.BackendError, match="WRITE_ONLY buffer, which accumulate=True"):
        pf.col2im(cl.array.to_device(queue, COLS), X.shape, 3, out=out, accumulate=True)
    assert_same_bits(out.get(), X)


@pytest.mark.parametrize("sharing", ["two parts", "a part and the whole", "host memory"])
def test_buffers_that_share_memory_are_known_to(cl, queue, sharing):
    step = 1024  # elements; a sub-buffer must start at a multiple of the device's alignment
    memory = np.arange(5 * step, dtype=np.float32)
    whole = cl.array.to_device(queue, memory)

    def part(start):
        if sharing == "host memory":
            buffer = cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory[start:][: 2 * step])
        else:
            buffer = whole.base_data.get_sub_region(4 * start, 8 * step)
        return cl.array.Array(queue, 2 * step, np.float32, data=buffer)

    x = whole[step : 3 * step] if sharing == "a part and the whole" else part(step)
    for start in (0, step, 2 * step):
        with pytest.raises(pf.GeometryError, match="out overlaps x"):
            pf.im2col(x, 1, out=part(start).reshape(1, -1))
    assert pf.im2col(x, 1, out=part(3 * step).reshape(1, -1)).get().tolist() == [[*range(step, 3 * step)]]


def test_a_result_comes_from_the_pool_of_its_input(cl, queue):
    pool = cl.tools.MemoryPool(cl.tools.ImmediateAllocator(queue))
    x = cl.array.to_device(queue, X, allocator=pool)
    cols = pf.im2col(x, 3)
    assert pool.active_blocks == 2
    assert_same_bits(cols.get(), COLS)


def test_a_buffer_over_host_memory_must_be_aligned(cl, queue):
    x, memory = cl.array.to_device(queue, X), np.zeros(1 + COLS.size, np.float32)
    whole, shifted = (
        cl.Buffer(queue.context, cl.mem_flags.USE_HOST_PTR, hostbuf=memory[start:]) for start in (0, 1)
    )
    with pytest.raises(pf.BackendError, match="not aligned to 16 bytes"):
        pf.im2col(x, 3, out=cl.array.Array(queue, COLS.shape, COLS.dtype, data=shifted))
    out = cl.array.Array(queue, COLS.shape, COLS.dtype, data=whole, offset=4)
    assert_same_bits(pf.im2col(x, 3, out=out).get(), COLS)


def test_queues_that_wait_for_each_other_are_flushed(cl, queue):
    other = cl.CommandQueue(queue.context)
    x, out = cl.array.to_device(queue, X), cl.array.empty(other, COLS.shape, COLS.dtype)
    queueless = cl.UserEvent(queue.context)
    queueless.set_status(cl.command_execution_status.COMPLETE)
    out.add_event(queueless)
    out.add_event(cl.enqueue_marker(other))
    flushed = []
    with mock.patch.object(cl.CommandQueue, "flush", lambda each: flushed.append(each)):
        pf.im2col(x, 3, out=out)
    assert flushed == [other, queue]
    assert_same_bits(out.get(), COLS)


def test_a_work_group_stays_within_the_first_dimension(cl):
    with (
        mock.patch.object(cl.Device, "max_work_item_sizes", [32, 32, 32]),
        mock.patch.object(cl, "enqueue_nd_range_kernel", wraps=cl.enqueue_nd_range_kernel) as enqueue,
    ):
        assert_same_bits(pf.im2col(X, 3, backend="opencl"), COLS)
    assert enqueue.call_args.args[3] == (32,)
