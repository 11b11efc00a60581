"""The inner loop of `FoldPhases` along one axis, as for audio frames: sum first, and transpose the sums.

    tap p              a b c d          phase p      a b+e c+f d+g       transpose     cell 0   p p+1 ..
    tap p + stride       e f g h        phase p + 1  ..                  -------->     cell 1   p p+1 ..

So each element is transposed once, however many frames overlap on it, and the totals are never read back.
"""

from typing import cast

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Piece
from patchfold.codegen.cpu.readahead import Prefetcher
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.cpu.transposing import Matrix, store_transposed
from patchfold.codegen.values import Index, Value, Variable
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.fold_taps import windows_exist
from patchfold.operators.columns.cpu.kernels.phases_schedule import PhasesSchedule
from patchfold.operators.columns.folding import Folder


class FrameAdder:
    def __init__(
        self, b: VectorBuilder, frame: ColumnsFrame, schedule: PhasesSchedule, folder: Folder
    ) -> None:
        assert schedule.frames is not None
        self.b, self.frame, self.types, self.folder = b, frame, schedule.types, folder
        (self.axis,), (self.micro, self.last_safe) = schedule.axes, schedule.frames
        self.kernel, self.stride = cast("int", self.axis.kernel), cast("int", self.axis.phases.size)
        self.itemsize = folder.kind.bits // 8

    def is_safe(self, cols: Index, cells: Piece) -> Value:
        """Whether the vectors of a tile stay within the columns. They pass the last window of each tap."""
        axis = self.axis
        farthest = (self.kernel - 1) * axis.tap + (cells.start + cells.size + axis.skipped) * axis.window
        return self.b.value(cols - self.frame.cols + farthest) <= self.last_safe

    def sum(self, cols: Index, cells: Piece, phases: Piece, totals: Index, prefetcher: Prefetcher) -> None:
        """A line of the totals' phases at a time, so that few taps are read at once."""
        b, micro, most, block = self.b, self.micro, self.axis.phases.most, LINE // self.itemsize
        for first in b.loop(0, phases.size, block):
            for cell in b.loop(0, cells.size, micro.records):
                for field in b.loop(first, b.minimum(first + block, phases.size), micro.fields):
                    phase = b.minimum(field, most - micro.fields)  # The last overlaps its neighbour.
                    window = cells.start + self.axis.skipped + cell
                    sums = self._sums(cols, window, phases.start + phase, prefetcher)
                    target = totals + cell * self.axis.cell_pitch + phase * self.itemsize
                    store_transposed(
                        b, sums, Matrix(target, self.axis.cell_pitch, self.types.arithmetic.accumulator)
                    )

    def _sums(self, cols: Index, window: Index, phase: Index, prefetcher: Prefetcher) -> list[Value]:
        """A vector of cells for each of a few phases. Windows ascend as shifts descend."""
        b, micro, counting = self.b, self.micro, self.folder.kind._replace(family="int")
        totals = [b.variable(b.constant(0, self.folder.kind, micro.records)) for _ in range(micro.fields)]
        for shift in reversed(range(-(-self.kernel // self.stride))):
            first, whole = shift * self.stride + phase, (shift + 1) * self.stride <= self.kernel
            with b.when(whole or first < self.kernel):
                exists = windows_exist(b, window - shift, self.axis.windows, counting, micro.records)
                for field, total in enumerate(totals):
                    tap = (
                        first + field
                        if whole and self.axis.phases.tile is None
                        else b.minimum(first + field, self.kernel - 1)
                    )
                    address = cols + tap * self.axis.tap + (window - shift) * self.axis.window
                    prefetcher.touch(address)
                    self._add(
                        total, address, tap, exists if whole else exists & (first + field < self.kernel)
                    )
        return [total.get().bits_as(memory.bits_kind(self.types.arithmetic.accumulator)) for total in totals]

    def _add(self, total: Variable, address: Index, tap: Index, exists: Value) -> None:
        b, types, weight = self.b, self.types, None
        if types.weights is not None:
            weight = self.folder.weight(
                memory.load(b, self.frame.weights + tap * self.axis.weight, types.weights)
            )
        bits = memory.load(b, address, types.cols, self.micro.records, types.cols.itemsize)
        total.set(total.get() + b.select(exists, self.folder.contribution(bits, weight), 0))
