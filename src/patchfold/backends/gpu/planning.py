"""From a problem to a GPU schedule."""

from typing import Any, NamedTuple, cast

import numpy as np

from patchfold.backends.codegen import loops
from patchfold.backends.codegen.folding import FoldTypes
from patchfold.backends.codegen.late import Late
from patchfold.backends.codegen.values import I32, I64, Kind
from patchfold.backends.codegen.walks import classic_walk
from patchfold.backends.gpu import search, tuning
from patchfold.backends.gpu.builder import Buffer
from patchfold.backends.gpu.kernels.fold import Fold, FoldAxis
from patchfold.backends.gpu.kernels.mapping import Threads
from patchfold.backends.gpu.kernels.unfold import Unfold, UnfoldAxis
from patchfold.backends.gpu.sharing import Dimension, depth_of, loaded_together, looped_axes, share
from patchfold.backends.gpu.staging import result_name
from patchfold.backends.gpu.strides import Side, window_of
from patchfold.core.errors import BackendError
from patchfold.core.narrowing import narrowed, without_idle_taper
from patchfold.core.problem import Problem, Span, Views
from patchfold.core.simplify import deepened, interleaved, simplify
from patchfold.core.view import MAX_ALIGNMENT, byte_span

# What 32 bits count to, with room for the threads that fill the last block.
_NARROW = 2**31 - 2**28
# Told that so few threads will do, CUDA spends registers on keeping a col2im's loads in flight. Left to
# itself it saves them, which only suits a thread with one plain sum.
_FEW_THREADS = 512


class Job(NamedTuple):
    schedule: Any  # a named tuple with `buffers` and `emit(builder)`
    threads: int
    index_kind: Kind
    block: int
    least_blocks: int = 0  # that must fit on a multiprocessor together; 0 leaves it to the compiler
    loop_bodies: int = 1  # see `ShaderBuilder`


class Abilities(NamedTuple):
    """Of a device."""

    divides_exactly: bool = True  # a quotient of floats is correctly rounded
    exchanges: bool = True  # a whole block runs together, and has shared memory
    shader: bool = False  # no two threads may store to one 32-bit word, provided that the result is dense


def plan(problem: Problem, abilities: Abilities) -> Job:
    if problem.algorithm == "scatter":
        raise BackendError(
            "algorithm='scatter' runs on the host, because on a GPU it would need atomic additions, whose "
            "order varies; use backend='cpu', or algorithm='gather' or 'gcd'"
        )
    if problem.algorithm == "auto" and not abilities.shader:
        problem = narrowed(simplify(without_idle_taper(problem)), abilities.divides_exactly)
    else:
        problem = simplify(problem)
    return (_plan_unfold if problem.arithmetic is None else _plan_fold)(problem, abilities)


def _for_shaders(choices: tuning.Choices, itemsize: int) -> tuning.Choices:
    """Their compilers do best with moderate unrolling and blocks, and a thread must own whole words."""
    choices = choices._replace(unrolled=min(choices.unrolled, 64), block=min(choices.block, 256))
    return choices if itemsize >= 4 else choices._replace(width=max(choices.width, 4 // itemsize), fastest=())


def index_kind(problem: Problem) -> Kind:
    """32 bits unless an offset or a position could pass them."""
    numbers = [problem.image_elements, problem.cols_elements]
    for name, operand in zip(Views._fields, problem.operands(), strict=True):
        if operand is not None:
            low, end = byte_span(*problem.dimensions(name), operand.dtype.itemsize)
            numbers.append((end - low) // operand.dtype.itemsize)
    for span in problem.spans:
        axis = span.axis
        numbers.append(2 * (axis.size + abs(axis.before)) + axis.reach + max(axis.stride, axis.dilation))
    return I32 if max(numbers) < _NARROW else I64


def _pointer_is_far(problem: Problem) -> bool:
    """Whether the pointer that loads share, which may lie outside their array, could pass 32 bits."""
    source, beyond = "image" if problem.arithmetic is None else "cols", 0
    for axis, image, _, window, _ in problem.spans:
        if source == "image":
            shift = MAX_ALIGNMENT * max(axis.stride, axis.dilation)
            beyond += (abs(axis.before) + abs(axis.overhang) + shift) * abs(image)
        else:
            beyond += (axis.extent // axis.stride + MAX_ALIGNMENT * (axis.stride == 1)) * abs(window)
    low, end = byte_span(*problem.dimensions(source), 1)
    return bool(end - low + beyond >= _NARROW * getattr(problem, source).dtype.itemsize)


def _mapped(
    problem: Problem, dimensions: list[Dimension], choices: tuning.Choices, abilities: Abilities
) -> tuple[Threads, Kind]:
    """Digits that pass the ends of their dimensions can take more threads than there are results."""
    wide = not abilities.shader and _pointer_is_far(problem)
    result, index = getattr(problem, result_name(problem)), I64 if wide else index_kind(problem)
    mapping = share(dimensions, result, choices, index)
    if index == I32 and cast("int", mapping.threads) >= _NARROW:
        return share(dimensions, result, choices, I64), I64
    return mapping, index


def buffers(problem: Problem) -> tuple[Buffer, ...]:
    named = zip(Views._fields, problem.operands(), strict=True)
    return tuple(
        Buffer(name, operand.dtype.itemsize, name == result_name(problem))
        for name, operand in named
        if operand
    )


def _widened(problem: Problem) -> Problem:
    """An im2col of wider elements, where neighbours always move together."""
    deep = deepened(problem, MAX_ALIGNMENT // problem.cols.dtype.itemsize)
    group = depth_of(deep, ("image", "cols"))
    if group == 1:
        return problem
    *planes, plane = deep.planes
    wide = np.dtype(f"V{plane.cols * group}")
    plane = plane._replace(size=plane.size // group, image=wide.itemsize, cols=wide.itemsize)
    image, cols = (operand._replace(dtype=wide) for operand in (deep.image, deep.cols))
    return simplify(
        deep._replace(planes=(*planes, plane), image=image, cols=cols, pad_value=deep.pad_value * group)
    )


def _plan_unfold(problem: Problem, abilities: Abilities) -> Job:
    problem = max(
        _widened(problem), _widened(interleaved(problem)), key=lambda each: each.cols.dtype.itemsize
    )
    source, result = Side.of(problem, "image"), Side.of(problem, "cols")
    every_loop = loops.loops_of(problem, "plane", "tap", "window")
    dimensions = result.dimensions(every_loop)
    choices = tuning.for_unfold(problem, [dimension.loop for dimension in dimensions])
    if abilities.shader:
        choices = _for_shaders(choices, result.itemsize)
    else:
        choices = search.improved(problem, dimensions, choices, abilities.exchanges)
    mapping, index = _mapped(problem, dimensions, choices, abilities)
    words = np.frombuffer(problem.pad_value.ljust(4, b"\0"), np.int32)
    image, cols = buffers(problem)
    schedule = Unfold(
        buffers=(image, cols),
        mapping=mapping,
        planes=source.strides(loops.loops_of(problem, "plane")),
        axes=tuple(
            UnfoldAxis(window_of(problem, span), source.step(span.image), span.axis.padded)
            for span in problem.spans
        ),
        cols=result.strides(every_loop),
        pad_mode=problem.pad_mode,
        pad_words=tuple(Late(word) if words.any() else 0 for word in words),
    )
    return Job(schedule, cast("int", mapping.threads), index, choices.block)


def _plan_fold(problem: Problem, abilities: Abilities) -> Job:
    types, classic = FoldTypes.of(problem), problem.algorithm != "auto"
    deep = deepened(problem, MAX_ALIGNMENT // types.cols.itemsize)
    problem = deep if not classic and depth_of(deep, ("image", "cols")) > 1 else problem
    planes = loops.loops_of(problem, "plane")
    every_loop = loops.loops_of(problem, "plane", "element")
    source, result = Side.of(problem, "cols"), Side.of(problem, "image")
    dimensions = result.dimensions(every_loop)
    choices = tuning.CLASSIC if classic else tuning.for_fold(problem, [each.loop for each in dimensions])
    if abilities.shader:
        choices = _for_shaders(choices, types.image.itemsize)
    elif not classic:
        choices = search.improved(problem, dimensions, choices, abilities.exchanges)
    mapping, index = _mapped(problem, dimensions, choices, abilities)
    axes = tuple(_fold_axis(problem, source, span) for span in problem.spans)
    looped = looped_axes(problem, choices.unrolled)
    schedule = Fold(
        buffers=buffers(problem),
        mapping=mapping,
        types=types,
        pad_mode=problem.pad_mode,
        axes=axes,
        looped=looped,
        lanes=loaded_together(problem, mapping),
        rotates=choices.rotates and looped < len(axes),
        cols=source.strides(planes),
        bias=Side.of(problem, "bias").strides(planes),
        image=result.strides(every_loop),
    )
    plain = classic or not (looped or choices.rotates or mapping.repeat > 1 or problem.pad_mode != "constant")
    least_blocks = 0 if plain else _FEW_THREADS // choices.block
    return Job(schedule, cast("int", mapping.threads), index, choices.block, least_blocks)


def _fold_axis(problem: Problem, cols: Side, span: Span) -> FoldAxis:
    weight = Side.of(problem, "weights").step(span.weight)
    walk = None if problem.algorithm == "auto" else classic_walk(problem.algorithm, span.axis)
    return FoldAxis(window_of(problem, span), cols.step(span.tap), cols.step(span.window), weight, walk)
