"""Build the `Unfold` or `Fold` schedule and the launch configuration for a chosen thread mapping."""

from typing import cast

import numpy as np

from patchfold.codegen import runtime_args
from patchfold.codegen.gpu.builder import Buffer
from patchfold.codegen.gpu.job import NARROW, GpuJob
from patchfold.codegen.gpu.mapping import ThreadMapping
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import I32, I64, Kind
from patchfold.codegen.walks import classic_walk
from patchfold.core.view import MAX_ALIGNMENT, byte_span
from patchfold.operators.columns import loops
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.gpu.kernels.fold import Fold, FoldAxis
from patchfold.operators.columns.gpu.kernels.unfold import Unfold, UnfoldAxis
from patchfold.operators.columns.gpu.strides import OperandStrides, dimensions_of, window_of
from patchfold.operators.columns.gpu.thread_mapping import load_width, looped_axes, map_threads
from patchfold.operators.columns.gpu.tuning import Choices
from patchfold.operators.columns.problem import Problem, Span

# Told that so few threads will do, CUDA spends registers on keeping a col2im's loads in flight. Left to
# itself it saves them, which only suits a thread with one plain sum.
_FEW_THREADS = 512


def direct(problem: Problem, choices: Choices, pointers: bool = True) -> GpuJob:
    """A kernel without tiles: threads read and write global memory. A shader has no ``pointers``."""
    dimensions, result = dimensions_of(problem), getattr(problem, problem.result)
    index = pointer_kind(problem) if pointers else index_kind(problem)
    mapping = map_threads(dimensions, result, choices, index)
    # Digits that pass the ends of their dimensions can take more threads than there are results.
    if index == I32 and cast("int", mapping.threads) >= NARROW:
        mapping, index = map_threads(dimensions, result, choices, I64), I64
    job = GpuJob(schedule_of(problem, mapping, choices), cast("int", mapping.threads), index, choices.block)
    if not problem.folds or problem.algorithm != "auto":
        return job
    busy = job.schedule.looped or choices.rotates or mapping.repeat > 1 or problem.pad_mode != "constant"
    return job._replace(least_blocks=_FEW_THREADS // choices.block if busy else 0)


def fixed(job: GpuJob) -> GpuJob:
    """Specialised for this one size. Strides become constant offsets, and counts constant divisors."""
    return job._replace(schedule=runtime_args.fixed(job.schedule))


def index_kind(problem: Problem) -> Kind:
    """32 bits unless an offset or a position could pass them."""
    numbers = [problem.image_elements, problem.cols_elements]
    for name, operand in problem.operands().items():
        low, end = byte_span(*problem.dimensions(name), operand.dtype.itemsize)
        numbers.append((end - low) // operand.dtype.itemsize)
    for span in problem.spans:
        axis = span.axis
        numbers.append(2 * (axis.size + abs(axis.before)) + axis.reach + max(axis.stride, axis.dilation))
    return I32 if max(numbers) < NARROW else I64


def pointer_kind(problem: Problem) -> Kind:
    """`index_kind`, in a language whose loads share a pointer."""
    return I64 if _pointer_is_far(problem) else index_kind(problem)


def _pointer_is_far(problem: Problem) -> bool:
    """Whether the pointer that loads share, which may lie outside their array, could pass 32 bits."""
    source, beyond = "cols" if problem.folds else "image", 0
    for axis, image, _, window, _ in problem.spans:
        if source == "image":
            shift = MAX_ALIGNMENT * max(axis.stride, axis.dilation)
            beyond += (abs(axis.before) + abs(axis.overhang) + shift) * abs(image)
        else:
            beyond += (axis.extent // axis.stride + MAX_ALIGNMENT * (axis.stride == 1)) * abs(window)
    low, end = byte_span(*problem.dimensions(source), 1)
    return bool(end - low + beyond >= NARROW * getattr(problem, source).dtype.itemsize)


def buffers_of(problem: Problem) -> tuple[Buffer, ...]:
    named = problem.operands().items()
    return tuple(Buffer(name, operand.dtype.itemsize, name == problem.result) for name, operand in named)


def schedule_of(problem: Problem, mapping: ThreadMapping, choices: Choices) -> Unfold | Fold:
    return _fold(problem, mapping, choices) if problem.folds else _unfold(problem, mapping)


def _unfold(problem: Problem, mapping: ThreadMapping) -> Unfold:
    source, result = OperandStrides.of(problem, "image"), OperandStrides.of(problem, "cols")
    every_loop = loops.loops_of(problem, "plane", "tap", "window")
    words = np.frombuffer(problem.pad_value.ljust(4, b"\0"), np.int32)
    image, cols = buffers_of(problem)
    return Unfold(
        buffers=(image, cols),
        mapping=mapping,
        planes=source.strides(loops.loops_of(problem, "plane")),
        axes=tuple(
            UnfoldAxis(window_of(problem, span), source.step(span.image), span.axis.padded)
            for span in problem.spans
        ),
        cols=result.strides(every_loop),
        pad_mode=problem.pad_mode,
        pad_words=tuple(RuntimeArg(word) if words.any() else 0 for word in words),
    )


def _fold(problem: Problem, mapping: ThreadMapping, choices: Choices) -> Fold:
    planes, every_loop = loops.loops_of(problem, "plane"), loops.loops_of(problem, "plane", "element")
    source, result = OperandStrides.of(problem, "cols"), OperandStrides.of(problem, "image")
    axes = tuple(_fold_axis(problem, source, span) for span in problem.spans)
    looped = looped_axes(problem, choices)
    return Fold(
        buffers=buffers_of(problem),
        mapping=mapping,
        types=FoldTypes.of(problem),
        pad_mode=problem.pad_mode,
        axes=axes,
        looped=looped,
        load_width=load_width(problem, mapping),
        rotates=choices.rotates and looped < len(axes),
        cols=source.strides(planes),
        bias=OperandStrides.of(problem, "bias").strides(planes),
        image=result.strides(every_loop),
    )


def _fold_axis(problem: Problem, cols: OperandStrides, span: Span) -> FoldAxis:
    weight = OperandStrides.of(problem, "weights").step(span.weight)
    walk = None if problem.algorithm == "auto" else classic_walk(problem.algorithm, span.axis)
    return FoldAxis(window_of(problem, span), cols.step(span.tap), cols.step(span.window), weight, walk)
