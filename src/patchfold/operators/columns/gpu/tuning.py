"""Rules that choose vector width, results per thread and block shape from strides. Measured on an H100."""

import functools
from typing import NamedTuple

from patchfold.codegen.loops import Loop
from patchfold.codegen.values import floor_power_of_two
from patchfold.operators.columns import loops
from patchfold.operators.columns.problem import Problem

SECTOR, LINE = 32, 128  # bytes that are fetched together, and that are looked up together
MOST_BYTES = 16  # in one vector load or store
BURST = 64  # bytes that memory delivers at once
WARP, BLOCK = 32, 256  # threads
# A thread needs about this many loads under way to hide the latency of memory.
_LOADS_IN_FLIGHT = 8
# Bytes. A smaller problem takes little longer than its launch, so it matters more that sizes share a kernel.
LARGE = 16 * 2**20
L2_BYTES = 50 * 2**20
SEARCHED = "a searched thread mapping"  # as `turn_down` names it


class Exchange(NamedTuple):
    """A transpose through shared memory: threads load along this loop, and store along the result's rows."""

    loop: Loop
    lanes: int
    step: int = 1  # between the lanes, along the loop


class Choices(NamedTuple):
    """The tuning parameters of a thread mapping. `map_threads` narrows them to what alignment allows."""

    width: int  # neighbouring results for each thread
    repeat: int = 1  # vectors for each thread, along `repeated`
    repeated: Loop | None = None
    fastest: tuple[tuple[Loop, int], ...] = ()  # the first digits and radices, if not in the result's order
    streaming: bool = False  # stores are marked evict-first
    unrolled: int = 32  # the most taps that are unrolled
    block: int = BLOCK
    rotates: bool = False  # see `Fold`
    exchange: Exchange | None = None  # in place of `fastest`
    apart: int = 1  # the least step between repeats
    looped: int = 0  # the first axes that are loops in any case, which skip the taps that do not land
    shifts: bool = False  # aligns the stores of rows that are no multiple of the width; see `mapping`
    always_shifts: bool = False  # and of all other rows, so that sizes share a kernel


# One thread for each element, and loops over the taps.
CLASSIC = Choices(width=1, unrolled=0)


def is_large(problem: Problem) -> bool:
    return problem.algorithm == "auto" and _bytes_of(problem) >= LARGE


@functools.lru_cache(1)
def _bytes_of(problem: Problem) -> int:
    """Cached, since planning asks once for each stride."""
    return problem.image_bytes + problem.cols_bytes


def streams(problem: Problem) -> bool:
    """Whether stores are marked evict-first, so that the columns do not push the image out of the L2 cache.

    That gains up to a fifth. If the image cannot stay there anyway, it loses about 1%.
    """
    return not problem.folds and problem.image_bytes <= L2_BYTES


def for_any_size(choices: Choices, problem: Problem, inner: Loop) -> Choices:
    """Without what would depend on how the rows and planes of one size are aligned."""
    if choices.repeated is not None and choices.repeated.role == "plane":
        choices = choices._replace(repeat=1, repeated=None)
    # Shifting wastes about one thread in each row.
    long_rows = inner.role in ("window", "element") and loops.count_of(problem, inner) >= 8 * choices.width
    return choices._replace(always_shifts=long_rows)


def for_unfold(problem: Problem, order: list[Loop]) -> Choices:
    """``order`` is the result's, outermost first."""
    if not order:
        return Choices(1)
    itemsize, inner, streaming = problem.cols.dtype.itemsize, order[-1], streams(problem)
    step = abs(loops.image_stride(problem, inner))
    windows = [loop for loop in order if loop.role == "window"]
    if inner.role == "tap" and windows and loops.count_of(problem, inner) * step < SECTOR:
        # A warp's loads touch a sector for each row of a patch; the next windows use the rest of it.
        return Choices(max(2, _per_word(itemsize)), 8, windows[-1], streaming=streaming, block=512)
    densest = min(order, key=lambda loop: abs(loops.image_stride(problem, loop)))
    if step >= SECTOR > abs(loops.image_stride(problem, densest)) and densest.role == "plane":
        # A block covers a 2-D patch of the transpose, with whole sectors on both sides.
        patch = (inner, 4), (densest, min(16, loops.count_of(problem, densest)))
        return Choices(MOST_BYTES // max(itemsize, 4), fastest=patch, streaming=streaming)
    # A warp's load costs a cycle for each cache line that it spans, so spread sources go narrow.
    width = MOST_BYTES // itemsize if step <= itemsize else min(4, max(_per_word(itemsize), SECTOR // step))
    # Four planes share one decoding; wide elements have little of it to share.
    repeat = 2 if itemsize == MOST_BYTES else 4
    return Choices(min(8, floor_power_of_two(width)), repeat, _outermost_plane(order), streaming=streaming)


def for_fold(problem: Problem, order: list[Loop]) -> Choices:
    """``order`` is the result's, outermost first."""
    if not order:
        return Choices(1)
    if problem.pad_mode != "constant":  # The loops over mirrors would be unrolled for every neighbour.
        return Choices(1, unrolled=16)
    itemsize, inner = problem.cols.dtype.itemsize, order[-1]
    steps = {loop: cols_step(problem, loop) for loop in order}
    densest = min(order, key=steps.__getitem__)
    if steps[inner] >= SECTOR and steps[densest] < steps[inner] and steps[densest] <= LINE:
        # A warp reads along the columns, and a block covers enough of the image to use what it has fetched.
        rest = [(loop, 8) for loop in order[::-1] if loop.role == "element" and loop not in (inner, densest)]
        radix = min(16, loops.count_of(problem, densest))
        return Choices(4, fastest=((densest, radix), (inner, 32 // floor_power_of_two(radix)), *rest[:1]))
    if inner.role == "plane" and steps[inner] == itemsize and loops.count_of(problem, inner) % 2 == 0:
        return Choices(MOST_BYTES // itemsize)
    if inner.role == "plane" and steps[inner] == itemsize and _has_long_rows_of_pixels(problem, inner):
        # A warp reads a row of one window, and of few others.
        row = Loop("element", len(problem.spans) - 1)
        return Choices(1, fastest=((inner, 4), (row, 8)), unrolled=64, rotates=True)
    loads = problem.cols_elements / problem.image_elements
    if loads < _LOADS_IN_FLIGHT:
        return Choices(2 * _per_word(itemsize), 2, _outermost_plane(order))
    plain = problem.weights is None and itemsize <= 4
    if loads > 128 and plain and problem.cols_elements >= 2**24:
        # Hundreds of taps leave few threads, so each needs many loads in flight, at some compile time.
        return Choices(_per_word(itemsize), unrolled=256 // _per_word(itemsize))
    return Choices(_per_word(itemsize), unrolled=64 // _per_word(itemsize) if plain else 32)


def _has_long_rows_of_pixels(problem: Problem, depth: Loop) -> bool:
    """Whether windows of three channels overlap in rows of about a cache line."""
    pixel = loops.count_of(problem, depth) * problem.cols.dtype.itemsize
    return loops.count_of(problem, depth) == 3 and any(
        span.tap == pixel and LINE // 2 <= span.axis.most_taps * pixel <= 2 * LINE
        for span in problem.spans[-1:]
    )


def cols_step(problem: Problem, loop: Loop) -> int:
    """How far the entries of two neighbouring results lie apart."""
    if loop.role == "plane":
        return abs(problem.planes[loop.dim].cols)
    span = problem.spans[loop.dim]
    # Where windows are far apart, neighbours are mostly taps of one window; otherwise they are windows.
    by_taps = span.axis.windows == 1 or (span.axis.stride >= 8 and abs(span.tap) < abs(span.window))
    return abs(span.tap if by_taps and span.axis.kernel > 1 else span.window)


def _outermost_plane(order: list[Loop]) -> Loop | None:
    return order[0] if len(order) > 1 and order[0].role == "plane" else None


def _per_word(itemsize: int) -> int:
    return max(1, 4 // itemsize)
