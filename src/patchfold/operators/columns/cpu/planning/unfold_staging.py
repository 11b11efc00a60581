"""Lay out the scratch copy of an image tile for `UnfoldTiles`: its phases, pitches and transposes."""

import math
from typing import NamedTuple

from patchfold.codegen.cpu.memory import SHUFFLED_STEPS
from patchfold.codegen.cpu.target import LINE, Target
from patchfold.codegen.cpu.transposing import SCALAR, MicroTile
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.operators.columns import loops
from patchfold.operators.columns.cpu.kernels.unfold_stage import ImageStage, RowTranspose, StagedAxis
from patchfold.operators.columns.cpu.nest import Nest
from patchfold.operators.columns.cpu.pad_value import PadValue
from patchfold.operators.columns.cpu.planning.tuning import Baking, Tuning, contiguous_bytes, padded_pitch
from patchfold.operators.columns.problem import Problem

# Two phases are picked out of whole vectors one after the other. More are split faster all at once.
_PICKED_PHASES = 2


class PhaseSplit(NamedTuple):
    """How an axis is staged: contiguous along its ``major`` loop, in phases along the ``other``."""

    major: Loop
    other: Loop
    cell_step: int
    phase_step: int
    phases: int
    cells: int
    period: int | None  # None: every round of the other loop has a phase of its own
    shift: int  # the cells between rounds that share a phase


class SourceSteps(NamedTuple):
    """Where a loop's rounds read, as in `LoopLevel`."""

    step: int
    period: int | None = None
    carry: int = 0


class ImageStagePlanner:
    """It follows ``tiles`` as they are cut. With `Shifts`, a row's taps come in so many ``repeats``."""

    def __init__(
        self,
        problem: Problem,
        nest: Nest,
        tiles: dict[Loop, int],
        repeats: int,
        target: Target,
        tuning: Tuning,
    ) -> None:
        self.problem, self.nest, self.target, self.tuning = problem, nest, target, tuning
        self.counts, self.tiles, self.repeats = dict(tiles), tiles, repeats
        self.baking, self.itemsize = Baking.of(problem, tuning), problem.cols.dtype.itemsize
        self.padded = any(span.axis.padded for span in problem.spans)
        row = nest.major.dim
        self.axis_order = [*(dim for dim in range(len(problem.spans)) if dim != row), row]

    def splits(self) -> list[PhaseSplit]:
        """Of each axis, that of the rows last."""
        return [self._split(dim) for dim in self.axis_order]

    def _image_dimensions(self) -> list[tuple[int, int, int]]:
        """The count, tile and stride of each dimension of the image, from the innermost in scratch."""
        planes = [(x, self.problem.planes[x.dim]) for x in self.nest.order if x.role == "plane"]
        inward = [(plane.size, self.tiles[x], plane.image) for x, plane in planes if x == self.nest.depth]
        for dim in reversed(self.axis_order):
            span, split = self.problem.spans[dim], self._split(dim)
            spanned = (split.phases - 1) * split.phase_step + (split.cells - 1) * split.cell_step + 1
            inward.append((span.axis.size, min(spanned, span.axis.size), span.image))
        return inward + [
            (plane.size, self.tiles[x], plane.image) for x, plane in planes[::-1] if x != self.nest.depth
        ]

    def _split(self, dim: int) -> PhaseSplit:
        axis = self.problem.spans[dim].axis
        major, other, steps = Loop("window", dim), Loop("tap", dim), (axis.stride, axis.dilation)
        if self.nest.major == other:
            major, other, steps = other, major, steps[::-1]
        period, shift = (step // math.gcd(*steps) for step in steps)
        rounds, cells = self.tiles[other], self.tiles[major]
        # Along a row it is quicker to stage short gaps too than to step over them.
        depth = 1 if self.nest.depth is None else self.counts[self.nest.depth]
        is_row = dim == self.nest.major.dim
        gap, repeats = (LINE // (self.itemsize * depth), self.repeats) if is_row else (0, 1)
        if shift < cells + min(gap, cells):
            shared = cells + (rounds - 1) // period * shift + repeats - 1
            return PhaseSplit(major, other, *steps, min(rounds, period), shared, period, shift)
        if shift == cells and period == 1:  # Windows that abut are one long row.
            return PhaseSplit(major, other, *steps, 1, cells * rounds, period, shift)
        return PhaseSplit(major, other, *steps, rounds, cells, None, 0)

    def size(self) -> int:
        planes = math.prod(tile for loop, tile in self.tiles.items() if loop.role == "plane")
        return self.itemsize * planes * math.prod(split.phases * split.cells for split in self.splits())

    def stage(self, large: bool) -> tuple[dict[Loop, SourceSteps], ImageStage]:
        """Lay the tile out in scratch from the inside: depth, the row's axis, other axes, other planes."""
        problem, depth = self.problem, self.nest.depth
        sources = {} if depth is None else {depth: SourceSteps(self.itemsize)}
        pitch = self.itemsize * (1 if depth is None else self.tiles[depth])
        staged: list[StagedAxis] = []
        for dim in reversed(self.axis_order):
            split = self._split(dim)
            # Along a row, pitches follow from the kernel and the channels alone.
            along_row = not staged and (depth is None or self.tiles[depth] == self.counts[depth])
            cell_pitch, carry = (
                x if along_row else self.baking.size(x) for x in (pitch, split.shift * pitch)
            )
            phase_pitch = self.baking.size(padded_pitch(pitch * split.cells))
            sources[split.major] = SourceSteps(cell_pitch)
            sources[split.other] = (
                SourceSteps(carry) if split.period == 1 else SourceSteps(phase_pitch, split.period, carry)
            )
            staged.insert(0, self._staged_axis(split, phase_pitch, cell_pitch))
            pitch = phase_pitch * split.phases
        for loop in reversed(self.nest.order):
            if loop.role == "plane" and loop != depth:
                sources[loop] = SourceSteps(RuntimeArg(padded_pitch(pitch)))
                pitch = padded_pitch(pitch) * self.tiles[loop]
        transposing = self._transposing()
        return sources, ImageStage(
            axes=tuple(staged),
            depth=depth,
            dense_rows=self._dense_rows(),
            size=RuntimeArg(pitch),
            pad_mode=problem.pad_mode if self.padded else None,
            pad_value=PadValue.of(problem),
            transposing=transposing,
            reads_ahead=large and transposing is None and self._reads_in_order(),
        )

    def _staged_axis(self, split: PhaseSplit, phase_pitch: int, cell_pitch: int) -> StagedAxis:
        baking, span = self.baking, self.problem.spans[split.major.dim]
        return StagedAxis(
            dim=split.major.dim,
            size=baking.size(span.axis.size),
            before=baking.size(span.axis.before),
            near=self.padded and self.problem.pad_mode != "constant" and span.axis.near,
            stride=span.axis.stride,
            dilation=span.axis.dilation,
            image=baking.step(span.image),
            phases=split.phases if split.phases <= 2 else RuntimeArg(split.phases),
            phase_step=split.phase_step,
            phase_pitch=phase_pitch,
            cells=baking.size(split.cells),
            cell_step=split.cell_step,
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
            whole
            and max(contiguous_bytes(self._image_dimensions(), self.itemsize), default=0)
            >= self.tuning.read_ahead
        )

    def _transposing(self) -> RowTranspose | None:
        """If the image is dense across the cells of a row, or along cells that hold a depth."""
        problem, depth, row = self.problem, self.nest.depth, self._split(self.nest.major.dim)
        cell, phase = (loops.image_stride(problem, loop) for loop in (row.major, row.other))
        strides = {x: loops.image_stride(problem, x) for x in self.nest.order if x.role == "plane"}
        dense = [loop for loop, stride in strides.items() if stride == self.itemsize and self.tiles[loop] > 1]
        if depth is not None:
            across, fields, step = depth, self.tiles[depth], int(cell == self.itemsize and depth not in dense)
        elif abs(cell) <= SHUFFLED_STEPS * self.itemsize and row.phases <= _PICKED_PHASES and not dense:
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
        micro = MicroTile.of(min(row.cells, inside), fields, self.itemsize, self.target.vector_bytes, packed)
        if across is None and row.phases > row.cells:  # Even one by one, the long loop should be inside.
            micro = micro or SCALAR
        return RowTranspose(across, micro, step) if micro and 0 < step <= SHUFFLED_STEPS else None
