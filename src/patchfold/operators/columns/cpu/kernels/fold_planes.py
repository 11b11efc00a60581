"""col2im of many small planes with few taps: every sum is made in registers and goes straight to the result.

    for each plane, row, and group of vectors along it:
        for each row of taps that reaches it, and each of its taps:   totals[phase] += masked load
        interleave the phases, finish, and stream

The masks are those of `fold_taps`. Loads pass the end of a plane, so the last one is not this schedule's.
"""

from contextlib import nullcontext
from typing import NamedTuple

from patchfold.codegen.axes import Window
from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Tiling, locate
from patchfold.codegen.cpu.readahead import ReadAhead
from patchfold.codegen.cpu.writer import BUFFER_BYTES, BurstWriter
from patchfold.codegen.values import Index, Kind, Value
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.fold_taps import fill_masks, most_shift
from patchfold.operators.columns.folding import Folder, FoldTypes

MASKS_OFFSET = BUFFER_BYTES


class FoldPlanes(NamedTuple):
    """The image and the columns are both contiguous, and the options are those of a plain sum."""

    types: FoldTypes
    planes: Tiling
    rows: Window
    row: Window  # its padding is compiled in
    lanes: int  # the cells of each phase that are summed at once
    at_once: bool  # a plane is one burst, and its loops are written out

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        rows, row, itemsize = self.rows, self.row, self.types.image.itemsize
        folder, writer, ahead = Folder(b, self.types), BurstWriter(b, frame.scratch), ReadAhead(b)
        group, row_bytes = self.lanes * row.stride, row.size * itemsize
        first_window = row.before // row.stride - most_shift(row)
        cells = row.size // row.stride + self.lanes + most_shift(row)
        fill_masks(b, frame.scratch + MASKS_OFFSET, folder.kind, first_window, cells, row.windows)
        plane_bytes = rows.kernel * row.kernel * rows.windows * row.windows * self.types.cols.itemsize
        row_pace, unroll = plane_bytes // rows.size, 64 if self.at_once else 1
        for item in frame.claimed(b):
            (piece,) = locate(b, item, [self.planes])
            for plane in b.loop(piece.start, piece.start + piece.size):
                cols, image = frame.cols + plane * plane_bytes, frame.image + plane * rows.size * row_bytes
                whole = writer.burst(image, rows.size * row_bytes) if self.at_once else nullcontext(image)
                with whole as target:
                    for y in b.loop(0, rows.size, unroll=unroll):
                        if not (self.at_once and y):
                            ahead.reach(cols + plane_bytes + y * row_pace)
                        for x in b.loop(0, row.size, group, unroll=unroll):
                            sums = self._sums(b, frame, folder, cols, y, x // row.stride)
                            bits = folder.finish(sums, None, None, None)
                            place = target + y * row_bytes + x * itemsize
                            size = b.minimum(group, row.size - x) * itemsize
                            with nullcontext(place) if self.at_once else writer.burst(place, size) as slot:
                                memory.store(b, slot, self.types.image, bits, itemsize)
        writer.close()

    def _sums(
        self, b: VectorBuilder, frame: ColumnsFrame, folder: Folder, cols: Index, y: Index, cell: Index
    ) -> Value:
        """Those of ``lanes`` cells of each phase, in the image's order."""
        rows, row, lanes, itemsize = self.rows, self.row, self.lanes, self.types.cols.itemsize
        assert isinstance(row.before, int)
        bits, tap_bytes = Kind("uint", folder.kind.bits), rows.windows * row.windows * itemsize
        totals = [b.variable(b.constant(0, folder.kind, lanes)) for _ in range(row.stride)]
        for each in rows.lattice.candidates(b, y + rows.before):
            tap_row, window_row = each.tap + each.more_taps, each.window + each.more_windows
            with b.when(each.valid, likely=True):
                first = cols + tap_row * row.kernel * tap_bytes
                first += (window_row * row.windows + row.before // row.stride + cell) * itemsize
                for tap in reversed(range(row.kernel)):
                    shift, phase = divmod(tap * row.dilation - row.before % row.stride, row.stride)
                    source = first + tap * tap_bytes - shift * itemsize
                    entries = memory.load(b, source, self.types.cols, lanes, itemsize)
                    mask = frame.scratch + MASKS_OFFSET + (most_shift(row) - shift + cell) * (bits.bits // 8)
                    kept = folder.contribution(entries, None).bits_as(bits) & b.load(mask, bits, lanes)
                    totals[phase].set(totals[phase].get() + kept.bits_as(folder.kind))
        return b.interleave([total.get() for total in totals])
