"""The geometry of a tile: its input box with the halo, its pitches in shared memory, and the tile grid."""

import functools
import math
from collections.abc import Mapping
from typing import NamedTuple

from patchfold.codegen.loops import Loop
from patchfold.core.geometry import Axis
from patchfold.operators.columns import loops
from patchfold.operators.columns.gpu.kernels.boxes import CHUNK, Box, Extent
from patchfold.operators.columns.gpu.kernels.tiled import Cut, TiledAxis
from patchfold.operators.columns.gpu.tiles.whole import ROLES, Layout, Whole
from patchfold.operators.columns.problem import Operand, Problem

# Bytes. Closer slices are better loaded together, with those between them.
_LEAST_SKIP = 128
# Tiles overlap if a run is this many times the overlap.
_OVERLAPS_IN_A_RUN = 4


class Runs(NamedTuple):
    """The contiguous pieces of global memory that a box lies in."""

    length: int  # elements
    number: int
    dimensions: int  # that make up one


class Tile:
    """``advances`` are the distances from one tile to the next, along each loop of the result."""

    def __init__(self, whole: Whole, advances: Mapping[Loop, int]) -> None:
        self.whole, self.advances = whole, advances
        self.lengths, self.steps = dict(advances), dict[Loop, int]()
        self.overlaps = self._overlaps()
        for loop, overlap in self.overlaps.items():
            self.lengths[loop] += overlap
        for dim in range(len(whole.problem.spans)):
            (self._add_windows if whole.folds else self._add_elements)(dim)
        self.read, self.written = self._runs(whole.source), self._runs(whole.result)

    def _overlaps(self) -> dict[Loop, int]:
        """How far tiles overlap along the result's runs, if they would end within a sector."""
        whole, runs = self.whole, self._runs(self.whole.result)
        if not runs.dimensions:
            return {}
        loop, size, stride, _ = whole.result.dimensions[runs.dimensions - 1]
        missing = whole.sector - self._aligned(whole.result, runs, whole.sector)
        unit = whole.units[loop]
        overlap = -(-missing // (stride * unit)) * unit if missing > 0 and stride else 0
        fits = 0 < overlap * _OVERLAPS_IN_A_RUN <= self.advances[loop] < size - overlap
        return {loop: overlap} if fits else {}

    def _add_windows(self, dim: int) -> None:
        """The windows that reach a col2im's tile, halo included, from one that starts no later."""
        axis, element = self.whole.problem.spans[dim].axis, Loop("element", dim)
        if dim in self.whole.skewed:
            self.lengths |= {Loop("tap", dim): axis.most_taps, Loop("window", dim): self.lengths[element]}
            return
        length, back = self.lengths[element], max(axis.extent, axis.stride) - 1
        # The worst cell to start at; but tiles of whole strides all lie like the first, or like the last.
        cells = (back,) if length % axis.stride else (axis.before, axis.before + axis.size - length)
        most = max((cell + length - 1) // axis.stride + (back - cell) // axis.stride + 1 for cell in cells)
        self.lengths[Loop("tap", dim)] = axis.kernel
        self.lengths[Loop("window", dim)] = axis.windows if length == axis.size else min(axis.windows, most)

    def _add_elements(self, dim: int) -> None:
        problem, element = self.whole.problem, Loop("element", dim)
        axis, stride, *_ = problem.spans[dim]
        windows, taps = (self.lengths[Loop(role, dim)] - 1 for role in ("window", "tap"))
        reach = windows * axis.stride + taps * axis.dilation + 1
        step = math.gcd(axis.stride * (windows > 0), axis.dilation * (taps > 0))
        repeats = axis.padded and problem.pad_mode != "constant"
        if step > 1 and step * stride >= _LEAST_SKIP and not repeats:
            self.steps[element], self.lengths[element] = step, reach // step + 1
            return
        # The tile must hold what the padding repeats.
        repeated = {"edge": 1, "wrap": axis.size}.get(problem.pad_mode, max(axis.before, axis.overhang) + 1)
        self.lengths[element] = min(axis.size, max(reach, repeated * repeats))

    def _runs(self, layout: Layout) -> Runs:
        length, taken = 1, 0
        for loop, size, stride, joins in layout.dimensions:
            if loop in self.steps or not joins or (size > 1 and stride != length):
                break
            length, taken = length * self.lengths[loop], taken + 1
            if self.lengths[loop] < size:
                break
        return Runs(length, math.prod(self.lengths[each.loop] for each in layout.dimensions[taken:]), taken)

    def _aligned(self, layout: Layout, runs: Runs, most: int) -> int:
        """What the start and the length of every run are multiples of."""
        numbers = [most, layout.start, layout.grain, runs.length]
        for at, (loop, size, stride, _) in enumerate(layout.dimensions):
            if at >= runs.dimensions and size > 1:
                numbers.append(stride)
            elif self.lengths[loop] < size:
                numbers.append(stride * (math.gcd(self.advances[loop], size) if loop in self.advances else 1))
        return math.gcd(*numbers)

    @property
    def ragged_runs(self) -> float:
        """Of the result's, those that end within a sector, on average."""
        whole = self.whole
        if self._aligned(whole.result, self.written, whole.sector) == whole.sector:
            return 0
        return self.written.number / math.prod(self._cut(loop).tiles for loop in self.overlaps)

    def box(self, layout: Layout) -> Box:
        runs, chunk = self._runs(layout), CHUNK // layout.itemsize
        aligned, within, across = self._aligned(layout, runs, chunk), [], []
        room = runs.length + chunk - aligned  # No two runs share a chunk.
        for at, (loop, _, stride, _) in enumerate(layout.dimensions):
            side = Extent(loop, self.lengths[loop], stride * self.steps.get(loop, 1), stride)
            if at < runs.dimensions:
                within.append(side)
            else:
                across.append(side._replace(pitch=_pitch(room, side.stride, chunk)))
                room += (side.length - 1) * across[-1].pitch
        strays = bool(self.whole.skewed) and layout is self.whole.source
        return Box(tuple(within), tuple(across), chunk, layout.start % chunk, aligned, layout.extent, strays)

    @functools.cached_property
    def bytes(self) -> int:
        """The shared memory that a block needs."""
        return CHUNK * sum(self.box(layout).chunks for layout in (self.whole.source, self.whole.result))

    @functools.cached_property
    def number(self) -> int:
        """The number of tiles, and so of blocks."""
        return math.prod([*(self._cut(loop).tiles for loop in self.advances), *self.whole.phases.values()])

    def _cut(self, loop: Loop) -> Cut:
        return Cut(loop, self.whole.sizes[loop], self.lengths[loop], self.overlaps.get(loop, 0))

    def cuts(self) -> tuple[Cut, ...]:
        """Tiles that lie close together on either side run at about the same time, and share their lines."""
        whole = self.whole
        strides = [
            (loop, stride) for loop, stride in (*whole.source.strides, *whole.result.strides) if stride
        ]

        def distance(cut: Cut) -> int:
            own = Loop("element", cut.loop.dim) if cut.loop in whole.phases else cut.loop
            return min((stride for loop, stride in strides if own in whole.behind(loop)), default=0)

        phases = (Cut(loop, size, 1) for loop, size in whole.phases.items())
        return tuple(sorted([*phases, *map(self._cut, self.advances)], key=distance))

    def tiled_axes(self) -> tuple[TiledAxis, ...]:
        return tuple(
            TiledAxis(span.axis, self.steps.get(Loop("element", dim), 1), dim in self.whole.skewed)
            for dim, span in enumerate(self.whole.problem.spans)
        )

    @functools.cached_property
    def part(self) -> Problem:
        """The problem in shared memory. The padding before it is found when it runs."""
        problem = self.whole.problem
        planes = (
            each._replace(size=self.lengths[Loop("plane", dim)]) for dim, each in enumerate(problem.planes)
        )
        spans = (span._replace(axis=self._axis(dim, span.axis)) for dim, span in enumerate(problem.spans))
        problem = problem._replace(planes=tuple(planes), spans=tuple(spans))
        for layout in (self.whole.source, self.whole.result):
            box = self.box(layout)
            pitches = {side.loop: side.pitch * layout.itemsize for side in (*box.within, *box.across)}
            for dim in self.whole.skewed if layout is self.whole.source else ():
                pitches[Loop("tap", dim)] += problem.spans[dim].axis.dilation * pitches[Loop("window", dim)]
            strides = [pitches[loop] for loop in loops.loops_of(problem, *ROLES[layout.name])]
            operand = Operand(getattr(problem, layout.name).dtype, 0, box.aligned * layout.itemsize % CHUNK)
            problem = problem.moved(layout.name, operand, strides)
        return problem

    def _axis(self, dim: int, axis: Axis) -> Axis:
        elements, taps, windows = (self.lengths[Loop(role, dim)] for role in ("element", "tap", "window"))
        if dim in self.whole.skewed:
            dilation = axis.dilation // math.gcd(axis.stride, axis.dilation)
            return Axis(elements, taps, 1, dilation, (taps - 1) * dilation, 0)
        step = self.steps.get(Loop("element", dim), 1)
        closer = axis._replace(stride=max(1, axis.stride // step), dilation=max(1, axis.dilation // step))
        return closer.part(range(elements), range(windows), range(taps))


def _pitch(least: int, stride: int, chunk: int) -> int:
    """One that equals the stride modulo a chunk. An odd number of chunks spreads the runs over the banks."""
    pitch = least + (stride - least) % chunk
    return pitch + chunk * (pitch % (2 * chunk) == 0)
