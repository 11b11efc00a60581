"""Prefetching into a GPU's L2 cache: which problems do it, and that it stays inside the input."""

from typing import NamedTuple

import numpy as np
import pytest
from support import kinds

from patchfold.codegen.gpu import readahead
from patchfold.codegen.gpu.builder import Buffer
from patchfold.codegen.gpu.job import Abilities, GpuJob
from patchfold.codegen.gpu.readahead import ReadAhead
from patchfold.codegen.values import I32
from patchfold.core.geometry import Axis
from patchfold.core.view import HOST, contiguous_strides
from patchfold.devices.gpu import launch, opencl
from patchfold.devices.gpu.staging import Transfer
from patchfold.operators.columns.arithmetic import Arithmetic
from patchfold.operators.columns.gpu import large, planning
from patchfold.operators.columns.gpu.strides import dimensions_of
from patchfold.operators.columns.gpu.tuning import Choices
from patchfold.operators.columns.problem import Operand, Plane, Problem, Span


class Marking(NamedTuple):
    buffers: tuple
    ahead: ReadAhead

    def emit(self, b):
        self.ahead.emit(b, self.buffers[0])


@pytest.mark.parametrize(("size", "blocks"), [(1000, 1), (1000, 7), (1024, 64), (4099, 3001), (70001, 999)])
def test_each_piece_past_the_lead_is_asked_for_once(size, blocks, monkeypatch):
    kinds.require("opencl")
    runtime = opencl.runtime_for(HOST)
    counting = "for (uint at = 0; at < {size}; at++) ({memory})[at] += 1;"
    monkeypatch.setattr(runtime, "dialect", runtime.dialect._replace(read_ahead=counting))
    monkeypatch.setattr(readahead, "PIECE", 16)
    monkeypatch.setattr(readahead, "LEAD", 48)
    marks = np.zeros(2 * size, np.uint8)
    job = GpuJob(Marking((Buffer("marks", 1, True),), ReadAhead.of(size, blocks)), 4 * blocks, I32, 4)
    binding = launch.Binding(0, 0, "update", Transfer.of(marks.shape, marks.strides, marks.dtype, True))
    runtime.launch(job, [binding])([marks.ctypes.data], None)
    np.testing.assert_array_equal(marks, np.isin(np.arange(2 * size), np.arange(48, size - size % 16)))


def rows_of_images(images, side, kernel, stride, pitch=1, folds=False):
    """Of float32, whose rows lie so many times their length apart."""
    axis, single = Axis(side, kernel, stride, 1, 0, 0), Operand(np.dtype("f4"))
    cols, *windows, tall, wide = contiguous_strides([images, axis.windows, axis.windows, kernel, kernel], 4)
    spans = Span(axis, 4 * side * pitch, tall, windows[0]), Span(axis, 4, wide, windows[1])
    problem = Problem((Plane(images, 4 * side * side * pitch, cols),), spans, single, single, HOST)
    return problem._replace(
        pad_value=bytes(4), arithmetic=Arithmetic("sum", single.dtype, False, False) if folds else None
    )


@pytest.mark.parametrize(
    ("problem", "reads_ahead"),
    [
        (rows_of_images(400, 224, 16, 16), True),
        (rows_of_images(400, 224, 16, 16, folds=True), True),
        (rows_of_images(100, 224, 16, 8), True),
        (rows_of_images(100, 224, 16, 8, folds=True), False),
        (rows_of_images(100, 224, 16, 16), False),
        (rows_of_images(20, 224, 16, 4), False),
        (rows_of_images(400, 224, 8, 16), False),
        (rows_of_images(400, 224, 16, 16, pitch=2), False),
    ],
    ids=["patches", "fold", "overlapping", "sums", "cached", "small-image", "gaps", "sliced"],
)
def test_only_a_large_copy_of_its_whole_input_reads_ahead(problem, reads_ahead):
    assert bool(planning.plan(problem, Abilities()).schedule.ahead) == reads_ahead


def test_threads_that_take_distant_planes_do_not_read_ahead():
    problem = rows_of_images(8, 2048, 16, 16)
    planes = dimensions_of(problem)[0].loop
    assert large.direct(problem, Choices(4)).schedule.ahead
    assert not large.direct(problem, Choices(4, repeat=4, repeated=planes)).schedule.ahead
