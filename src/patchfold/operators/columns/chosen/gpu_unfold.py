"""im2col of listed windows on a GPU. Threads lie as the columns do, and each copies a few entries."""

import math
import sys
from typing import Any, NamedTuple

from patchfold.codegen.gpu.builder import Buffer, KernelBuilder, words_of
from patchfold.codegen.gpu.mapping import Divisor
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import U32, Index, Value, every
from patchfold.core import dtypes
from patchfold.operators.columns.chosen import listing
from patchfold.operators.columns.chosen.gpu_access import GpuAccess
from patchfold.operators.columns.chosen.listing import Start, offset
from patchfold.operators.columns.chosen.problem import Problem

# Entries of a thread. They share the work of finding their window, and their loads are in flight together.
_ENTRIES = 8
# Narrow entries are stored so many bytes at a time, where they follow each other.
_STORED_BYTES = 8


class UnfoldListed(NamedTuple):
    """Dimensions are numbered: the batch axes, the windows, the channels, the taps of each axis."""

    problem: Problem
    buffers: tuple[Buffer, ...]
    threads: Any
    digits: tuple[tuple[int, Divisor], ...]  # of a thread's number, innermost first
    width: int  # entries that are stored at once, along the first digit's dimension
    repeated: int  # the dimension along which a thread does that several times
    repeats: int
    spacing: int

    def emit(self, b: KernelBuilder) -> None:
        problem, access, rest = self.problem, GpuAccess(b, self.buffers, self.problem), b.thread()
        with b.when(rest < self.threads):
            indices: list[Index] = [0] * (len(problem.batch) + 2 + len(problem.spans))
            for dim, divisor in self.digits:
                rest, indices[dim] = divisor.divide(b, rest)
            indices[self.digits[0][0]] *= self.width
            first = len(problem.batch)
            window = listing.start(access, problem, indices[:first], indices[first])
            places = [_moved(indices, self.repeated, at * self.spacing) for at in range(self.repeats)]
            loaded = [
                [self._load(access, window, _moved(each, self.digits[0][0], at)) for at in range(self.width)]
                for each in places
            ]
            dimensions = problem.cols_dimensions
            for place, entries in zip(places, loaded, strict=True):
                words = [word for entry in entries for word in entry]
                words = words_of(words, self.buffers[0].itemsize) if self.buffers[0].itemsize < 4 else words
                access.write(
                    "cols", offset("cols", place, dimensions), words, self._exists(b, place), self.width
                )
            if problem.ones is not None:
                is_first = every(b.value(at).equals(0) for at in indices[first + 1 :])
                one = _words(b, dtypes.encode_element(1, problem.types.cols, "append_ones"))
                access.write(
                    "cols",
                    offset("cols", indices[: first + 1], dimensions) + problem.ones - problem.offsets.cols,
                    one,
                    is_first,
                )

    def _exists(self, b: KernelBuilder, indices: list[Index]) -> Any:
        count = [self.problem.channels.size, *(span.kernel for span in self.problem.spans)][
            self.repeated - len(self.problem.batch) - 1
        ]
        return count % self.repeats == 0 or b.value(indices[self.repeated]) < count

    def _load(self, access: GpuAccess, window: Start, indices: list[Index]) -> list[Value]:
        b, problem, first = access.b, self.problem, len(self.problem.batch)
        per_axis = zip(problem.spans, window.positions, indices[first + 2 :], strict=True)
        found = [
            listing.element(b, problem, span, start + tap * span.dilation) for span, start, tap in per_axis
        ]
        inside = every(
            (self._exists(b, indices), listing.exists(b, problem, window), *(each for _, each in found))
        )
        places = [*indices[:first], *window.images, indices[first + 1], *(at for at, _ in found)]
        source = offset("image", places, problem.image_dimensions)
        return access.words("image", source, inside, _words(b, problem.pad_value))


def _moved(indices: list[Index], dim: int, by: int) -> list[Index]:
    return [*indices[:dim], indices[dim] + by, *indices[dim + 1 :]]


def _words(b: KernelBuilder, element: bytes) -> list[Value]:
    return [
        b.constant(int.from_bytes(element[at : at + 4], sys.byteorder), U32)
        for at in range(0, len(element), 4)
    ]


def plan(problem: Problem, buffers: tuple[Buffer, ...], misalignment: int, index_bits: int) -> UnfoldListed:
    dimensions, first = problem.cols_dimensions, len(problem.batch) + 1
    counts = [each.size for each in dimensions[: first + 1]] + [span.kernel for span in problem.spans]
    strides, itemsize = [each.strides.cols for each in dimensions], problem.types.cols.itemsize
    order = sorted(
        (dim for dim, count in enumerate(counts) if count > 1 or dim < first),
        key=lambda dim: abs(strides[dim]) or math.inf,
    )
    width, inner = 1, order[0]
    if inner >= first and strides[inner] == itemsize:
        others = (stride for dim, stride in enumerate(strides) if dim != inner and counts[dim] > 1)
        width = max(
            1,
            math.gcd(_STORED_BYTES, counts[inner] * itemsize, misalignment, problem.offsets.cols, *others)
            // itemsize,
        )
    counts[inner] //= width
    # The outermost dimension of a window, so that each round of a warp's stores is contiguous.
    repeated = next((dim for dim in reversed(order) if dim >= first and (dim != inner or width == 1)), first)
    most = 1 if repeated == inner and width > 1 else max(2, _ENTRIES // width)
    spacing = -(-counts[repeated] // most)
    repeats, counts[repeated] = -(-counts[repeated] // spacing), spacing
    digits = tuple(
        (dim, Divisor(counts[dim]) if dim >= first else Divisor.at_run_time(counts[dim], index_bits))
        for dim in order
    )
    return UnfoldListed(
        problem.for_kernel(True),
        buffers,
        RuntimeArg(math.prod(counts)),
        digits,
        width,
        repeated,
        repeats,
        spacing,
    )
