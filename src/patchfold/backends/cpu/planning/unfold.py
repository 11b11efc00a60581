"""Planning a tiled im2col."""

import functools
import math
from typing import NamedTuple, cast

from patchfold.backends.codegen import loops
from patchfold.backends.codegen.late import Late
from patchfold.backends.codegen.loops import Loop
from patchfold.backends.codegen.values import floor_power_of_two
from patchfold.backends.cpu.frame import Job, Tiling
from patchfold.backends.cpu.kernels.unfold_stage import STAGE_OFFSET, Level, Stage, StagedAxis, Transposing
from patchfold.backends.cpu.kernels.unfold_tiles import UnfoldTiles
from patchfold.backends.cpu.memory import SHUFFLED_STEPS
from patchfold.backends.cpu.nest import nest_of
from patchfold.backends.cpu.pad_value import PadValue
from patchfold.backends.cpu.planning import costs
from patchfold.backends.cpu.planning.tuning import (
    Baking,
    Tuning,
    contiguous_bytes,
    off_page,
)
from patchfold.backends.cpu.target import LINE, Target
from patchfold.backends.cpu.transposing import Block
from patchfold.backends.cpu.writer import BURST_BYTES
from patchfold.core.problem import Problem
from patchfold.core.tiles import shrink, tile_count
from patchfold.core.view import byte_span

# Shorter runs are faster from scratch, where a whole vector may be read whatever their length.
_DIRECT_RUN_BYTES = 32
# From this length, blending lines in registers costs less than passing through a buffer.
_LINED_RUN_BYTES = 128
# The writer's check before each burst should serve about this much.
_GROUP_BYTES = 640
# Staging a large image pays if each element is then copied more often than this.
_STAGED_COPIES = 4


class _Phasing(NamedTuple):
    """How an axis is staged: contiguous along its ``major`` loop, in phases along the ``other``."""

    major: Loop
    other: Loop
    cell_step: int
    phase_step: int
    phases: int
    cells: int
    period: int | None  # None: every round of the other loop has a phase of its own
    shift: int  # the cells between rounds that share a phase


class _Source(NamedTuple):
    """Where a loop's rounds read, as in `Level`."""

    step: int
    period: int | None = None
    carry: int = 0


def plan(problem: Problem, target: Target, tuning: Tuning) -> Job:
    return _Planner(problem, target, tuning).job()


class _Planner:
    def __init__(self, problem: Problem, target: Target, tuning: Tuning) -> None:
        self.target = target
        self.problem, self.nest = nest_of(problem)
        self.tuning, self.baking, self.itemsize = tuning, Baking.of(self.problem), problem.cols.dtype.itemsize
        self.counts = {loop: loops.count_of(self.problem, loop) for loop in self.nest.order}
        self.tiles = dict(self.counts)
        self.padded = any(span.axis.padded for span in self.problem.spans)
        row = self.nest.major.dim
        self.axis_order = [*(dim for dim in range(len(self.problem.spans)) if dim != row), row]

    def job(self) -> Job:
        large = self.tuning.is_large(self.problem)
        direct = self._reads_in_place(large)
        if large or not direct:
            excess = functools.partial(self._excess, direct)
            costs.cut(self.tiles, excess, self._cost, self.problem, self.nest, self.tuning)
        # Even a call that is only just worth its threads should have tiles for all of them.
        traffic = min(
            self.tuning.tile_traffic, max(self.problem.cols_bytes // 32, self.tuning.tile_traffic // 8)
        )
        cuts = [(loop, 1) for loop in self.nest.order]
        shrink(self.tiles, cuts, lambda: math.prod(self.tiles.values()) * self.itemsize <= traffic)

        sources, stage = self._stage(large) if not direct else ({}, None)
        run = 2 if self._merges(direct) else 1
        inward = [(self.counts[x], self.tiles[x], abs(self._cols(x))) for x in reversed(self.nest.order)]
        pieces = contiguous_bytes(inward, self.itemsize)
        aligned = self.problem.alignment("cols") >= self.itemsize
        # Only a buffer lets a run of a length not yet known be copied as one vector.
        ragged = pieces[run - 1] < LINE and self.nest.major.role == "window" and not self.baking.tiny
        streaming = aligned and self.tuning.streams(self.problem, pieces[-1], ragged)
        short = streaming and pieces[run - 1] < _LINED_RUN_BYTES
        burst = sum(size <= BURST_BYTES for size in pieces) if short else 0
        extends = 0 < burst < len(pieces) and self._cols(self.nest.order[-burst - 1]) == pieces[burst - 1]
        group = floor_power_of_two(max(1, _GROUP_BYTES // pieces[burst - 1])) if extends else 1
        levels = tuple(self._level(loop, sources.get(loop)) for loop in self.nest.order)
        lowest, end = byte_span(*self.problem.dimensions("image"), self.itemsize)
        schedule = UnfoldTiles(
            image=self.problem.image.dtype,
            cols=self.problem.cols.dtype,
            levels=levels,
            run=run,
            streaming=streaming,
            burst=burst,
            group=group,
            stage=stage,
            prefetches=large and not (stage and stage.reads_ahead),
            readable=(Late(lowest), Late(end)) if direct and streaming and not burst else None,
        )
        scratch = STAGE_OFFSET + (0 if stage is None else cast("int", stage.size)) + 2 * LINE
        return Job(schedule, tile_count(self.counts, self.tiles), scratch)

    def _cols(self, loop: Loop) -> int:
        return loops.cols_stride(self.problem, loop)

    def _reads_in_place(self, large: bool) -> bool:
        innermost = self.nest.order[-1]
        length = self.counts[innermost] * (self.counts[self.nest.major] if self._merges(direct=True) else 1)
        step = loops.image_stride(self.problem, innermost)
        if large:  # Reading in place lets the reads and the writes overlap.
            few = self.problem.cols_elements <= _STAGED_COPIES * self.problem.image_elements
            return not self.padded and few and step == self.itemsize == self._cols(innermost)
        dense = abs(step) == self.itemsize
        # Staging prepares elements for several taps to read; with one tap it would only be a second copy.
        once = all(span.axis.kernel == 1 for span in self.problem.spans) and self.nest.depth is None
        once = once and abs(step) <= SHUFFLED_STEPS * self.itemsize
        return not self.padded and (once or (dense and length * self.itemsize >= _DIRECT_RUN_BYTES))

    def _merges(self, direct: bool) -> bool:
        """Whether the depth and the loop around it are one run, in the result and in its source."""
        depth, major = self.nest.depth, self.nest.major
        if depth is None or self.nest.order[-2] != major or self.tiles[depth] < self.counts[depth]:
            return False
        sides = (loops.cols_stride, loops.image_stride) if direct else (loops.cols_stride,)
        return all(
            stride(self.problem, major) == self.counts[depth] * stride(self.problem, depth) > 0
            for stride in sides
        )

    def _excess(self, direct: bool, budget: int) -> float:
        """Read in place, a tile is only how far to prefetch."""
        return self._staged_bytes() / (self.tuning.tile if direct else budget)

    def _cost(self) -> float:
        """The time that the present tiles take, over that of moving both arrays once."""
        problem, tiles, phasings = self.problem, self.tiles, list(map(self._phasing, self.axis_order))
        read = [(tile, problem.planes[x.dim].image) for x, tile in tiles.items() if x.role == "plane"]
        for each in phasings:
            step = problem.spans[each.major.dim].image
            read += [(each.phases, each.phase_step * step), (each.cells, each.cell_step * step)]
        written = [(tile, self._cols(x)) for x, tile in tiles.items()]
        rows = math.prod(count for count, _ in read) / phasings[-1].cells
        rows += math.prod(tiles.values()) / tiles[self.nest.major]
        runs = rows / (1 if self.nest.depth is None else tiles[self.nest.depth])
        each_tile = costs.TILE + costs.RUN * runs + costs.access(read, self.itemsize, costs.READ_PIECE)
        each_tile += costs.access(written, self.itemsize, costs.WRITTEN_PIECE)
        share = math.prod(tile / self.counts[x] for x, tile in tiles.items())
        return each_tile / share / (problem.image_bytes + problem.cols_bytes)

    def _read(self) -> list[tuple[int, int, int]]:
        """The count, tile and stride of each dimension of the image, from the innermost in scratch."""
        planes = [(x, self.problem.planes[x.dim]) for x in self.nest.order if x.role == "plane"]
        inward = [(plane.size, self.tiles[x], plane.image) for x, plane in planes if x == self.nest.depth]
        for dim in reversed(self.axis_order):
            span, phasing = self.problem.spans[dim], self._phasing(dim)
            spanned = (phasing.phases - 1) * phasing.phase_step + (phasing.cells - 1) * phasing.cell_step + 1
            inward.append((span.axis.size, min(spanned, span.axis.size), span.image))
        return inward + [
            (plane.size, self.tiles[x], plane.image) for x, plane in planes[::-1] if x != self.nest.depth
        ]

    def _phasing(self, dim: int) -> _Phasing:
        axis = self.problem.spans[dim].axis
        major, other, steps = Loop("window", dim), Loop("tap", dim), (axis.stride, axis.dilation)
        if self.nest.major == other:
            major, other, steps = other, major, steps[::-1]
        period, shift = (step // math.gcd(*steps) for step in steps)
        rounds, cells = self.tiles[other], self.tiles[major]
        # Along a row it is quicker to stage short gaps too than to step over them.
        depth = 1 if self.nest.depth is None else self.counts[self.nest.depth]
        gap = LINE // (self.itemsize * depth) if dim == self.nest.major.dim else 0
        if shift < cells + min(gap, cells):
            shared = cells + (rounds - 1) // period * shift
            return _Phasing(major, other, *steps, min(rounds, period), shared, period, shift)
        if shift == cells and period == 1:  # Windows that abut are one long row.
            return _Phasing(major, other, *steps, 1, cells * rounds, period, shift)
        return _Phasing(major, other, *steps, rounds, cells, None, 0)

    def _staged_bytes(self) -> int:
        planes = math.prod(tile for loop, tile in self.tiles.items() if loop.role == "plane")
        phasings = map(self._phasing, self.axis_order)
        return self.itemsize * planes * math.prod(phasing.phases * phasing.cells for phasing in phasings)

    def _stage(self, large: bool) -> tuple[dict[Loop, _Source], Stage]:
        """Lay the tile out in scratch from the inside: depth, the row's axis, other axes, other planes."""
        problem, depth = self.problem, self.nest.depth
        sources = {} if depth is None else {depth: _Source(self.itemsize)}
        pitch = self.itemsize * (1 if depth is None else self.tiles[depth])
        staged: list[StagedAxis] = []
        for dim in reversed(self.axis_order):
            phasing = self._phasing(dim)
            # Along a row, pitches follow from the kernel and the channels alone.
            along_row = not staged and (depth is None or self.tiles[depth] == self.counts[depth])
            cell_pitch, carry = (
                x if along_row else self.baking.size(x) for x in (pitch, phasing.shift * pitch)
            )
            phase_pitch = self.baking.size(off_page(pitch * phasing.cells))
            sources[phasing.major] = _Source(cell_pitch)
            sources[phasing.other] = (
                _Source(carry) if phasing.period == 1 else _Source(phase_pitch, phasing.period, carry)
            )
            staged.insert(0, self._staged_axis(phasing, phase_pitch, cell_pitch))
            pitch = phase_pitch * phasing.phases
        for loop in reversed(self.nest.order):
            if loop.role == "plane" and loop != depth:
                sources[loop], pitch = _Source(Late(off_page(pitch))), off_page(pitch) * self.tiles[loop]
        transposing = self._transposing()
        return sources, Stage(
            axes=tuple(staged),
            depth=depth,
            dense_rows=self._dense_rows(),
            size=Late(pitch),
            pad_mode=problem.pad_mode if self.padded else None,
            pad_value=PadValue.of(problem),
            transposing=transposing,
            reads_ahead=large and transposing is None and self._reads_in_order(),
        )

    def _staged_axis(self, phasing: _Phasing, phase_pitch: int, cell_pitch: int) -> StagedAxis:
        baking, span = self.baking, self.problem.spans[phasing.major.dim]
        return StagedAxis(
            dim=phasing.major.dim,
            size=baking.size(span.axis.size),
            before=baking.size(span.axis.before),
            near=self.padded and self.problem.pad_mode != "constant" and span.axis.near,
            stride=span.axis.stride,
            dilation=span.axis.dilation,
            image=baking.step(span.image),
            phases=phasing.phases if phasing.phases <= 2 else Late(phasing.phases),
            phase_step=phasing.phase_step,
            phase_pitch=phase_pitch,
            cells=baking.size(phasing.cells),
            cell_step=phasing.cell_step,
            cell_pitch=cell_pitch,
        )

    def _dense_rows(self) -> bool:
        depth = self.nest.depth
        if depth is None or self.problem.planes[depth.dim].image != self.itemsize:
            return False
        cell_stride = loops.image_stride(self.problem, self.nest.major)
        return cell_stride == self.tiles[depth] * self.itemsize and self.tiles[depth] == self.counts[depth]

    def _reads_in_order(self) -> bool:
        """Whether staging walks up through the image, and what lies just ahead is staged soon."""
        whole = all(self.tiles[x] == self.counts[x] for x in self.nest.order if x.role == "tap")
        return (
            whole and max(contiguous_bytes(self._read(), self.itemsize), default=0) >= self.tuning.read_ahead
        )

    def _transposing(self) -> Transposing | None:
        """If the image is dense across the cells of a row, or along cells that hold a depth."""
        problem, depth, row = self.problem, self.nest.depth, self._phasing(self.nest.major.dim)
        cell, phase = (loops.image_stride(problem, loop) for loop in (row.major, row.other))
        strides = {x: loops.image_stride(problem, x) for x in self.nest.order if x.role == "plane"}
        dense = [loop for loop, stride in strides.items() if stride == self.itemsize and self.tiles[loop] > 1]
        if depth is not None:
            across, fields, step = depth, self.tiles[depth], int(cell == self.itemsize and depth not in dense)
        elif abs(cell) <= SHUFFLED_STEPS * self.itemsize and not dense:
            return None
        elif dense:
            across, fields, step = dense[0], self.tiles[dense[0]], 1
        else:
            across, fields, step = None, row.phases, 0 if phase % self.itemsize else phase // self.itemsize
        # Padding leaves fewer cells to transpose than a row has.
        axis = problem.spans[row.major.dim].axis
        inside = (axis.size - (row.phases - 1) * row.phase_step * (across is None)) // row.cell_step
        whole = across is None or self.tiles[across] == self.counts[across]
        packed = whole and step == 1 and (depth is not None or cell == fields * self.itemsize)
        block = Block.of(min(row.cells, inside), fields, self.itemsize, self.target.vector_bytes, packed)
        if across is None and row.phases > row.cells:  # Even one by one, the long loop should be inside.
            block = block or Block(1, 1)
        return Transposing(across, block, step) if block and 0 < step <= SHUFFLED_STEPS else None

    def _level(self, loop: Loop, source: _Source | None) -> Level:
        baking, innermost = self.baking, loop in (self.nest.order[-1], self.nest.major)
        tiling = baking.tiling(loop, self.counts[loop], self.tiles[loop], innermost)
        if loop == self.nest.major and tiling.tile is None and self.tuning.has_short_rows(self.problem, loop):
            tiling = Tiling(self.counts[loop])
        image, cols = baking.step(loops.image_stride(self.problem, loop)), self._cols(loop)
        step, period, carry = source or _Source(image)
        fixed_cols = cols if self._in_patch(loop) else baking.size(cols)
        return Level(loop, tiling, fixed_cols, image, step, period, carry, backward=cols < 0)

    def _in_patch(self, loop: Loop) -> bool:
        """Whether a loop's stride in the result is the same for every image size."""
        inside = self.nest.order[self.nest.order.index(loop) + 1 :]
        return (
            not any(other.role == "window" and self.counts[other] > 1 for other in inside)
            and abs(self._cols(loop)) <= BURST_BYTES
        )
