"""The main col2im kernel: accumulate a tile of the image in scratch, then run the epilogue on each row.

    for each tile of the image:
        totals = 0
        for the entries that land on it, in the columns' own order:   totals[run] += cols[run]
        for each row:                                                 image[row] = finish(totals[row])

Each tile has one owner and sees its contributions in ascending window order, so the bits do not depend on the
tiling or the threads. A stride along the rows splits them into phases, which makes every run contiguous.

The last windows of a tile may be added whole, onto rows that are *carried* to the next tile. They are copied
to its top; or, if the epilogue clears each row that it finishes, the rows are a *ring* and stay in place.
"""

from collections.abc import Sequence

from patchfold.codegen.cpu import memory
from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import locate
from patchfold.codegen.cpu.readahead import Prefetcher, RangesAhead
from patchfold.codegen.cpu.target import LINE
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import U32, Condition, Index, Value, Variable, total
from patchfold.operators.columns.cpu.frame import ColumnsFrame
from patchfold.operators.columns.cpu.kernels.finishing import CpuFolder
from patchfold.operators.columns.cpu.kernels.fold_epilogue import RowEpilogue
from patchfold.operators.columns.cpu.kernels.fold_groups import GroupAdder
from patchfold.operators.columns.cpu.kernels.fold_patches import PatchAdder
from patchfold.operators.columns.cpu.kernels.fold_pixels import PixelAdder
from patchfold.operators.columns.cpu.kernels.fold_runs import RunAdder
from patchfold.operators.columns.cpu.kernels.fold_schedule import Carry, FoldSchedule, Tile
from patchfold.operators.columns.cpu.kernels.fold_stage import StagingAdder
from patchfold.operators.columns.cpu.kernels.fold_taps import TapAdder
from patchfold.operators.columns.folding import Folder


class FoldTiles(FoldSchedule):
    __slots__ = ()

    def emit(self, b: VectorBuilder, frame: ColumnsFrame) -> None:
        folder = CpuFolder(b, self.types)
        adder = self.adder(b, frame, folder)
        epilogue = RowEpilogue(b, frame, self, folder)
        last_places = [b.variable(b.value(-(2**63))) for _ in self.axes]
        last_item, turn = b.variable(b.value(-2)), b.variable(b.value(0))
        for item in frame.claimed(b):
            tile = self._tile(b, item)
            if self.prefetching.next_tile:
                adder.prefetcher = Prefetcher(b, self.offset(self._tile(b, item + 1)) - self.offset(tile))
            adder.begin(tile)
            reuses = self.types.needs_divisor or self.disjoint
            moved = self._differs_from_last(b, tile, last_places) if reuses else True
            if self.types.needs_divisor:
                with b.when(moved):
                    divisors = frame.scratch + self.scratch.divisors
                    memory.fill(b, divisors, self.scratch.plane_bytes, b.constant(0, folder.kind))
                    adder.add(tile, divisors, for_divisor=True)
                    epilogue.merge_divisors(tile)
            totals = frame.scratch + self.scratch.totals
            identity = b.constant(folder.identity, folder.kind)
            if self.carry is None:
                # Lone entries replace those of the last tile, and the gaps between them stay as they are.
                dirty = moved if self.disjoint else True
                with b.when(last_item.get() < 0 if self.recycles else dirty):
                    memory.fill(b, totals, self.scratch.tile_bytes, identity)
            else:
                follows = last_item.get().equals(item - 1) & (tile.elements[self.carry.dim].start > 0)
                tile = tile._replace(continues=follows, turn=turn.get() if self.recycles else None)
                self._start_from_carry(b, self.carry, totals, follows, identity)
                turn.set(self.place(b, tile, self.carry.dim, self.axes[self.carry.dim].tiling.most))
            last_item.set(item)
            if isinstance(adder.ahead, RangesAhead):
                adder.ahead.begin(adder.ends(tile)[1], adder.ends(self._following(b, item))[0])
            adder.add(tile, totals, for_divisor=False)
            epilogue.finish(tile)
        epilogue.close()

    def adder(self, b: VectorBuilder, frame: ColumnsFrame, folder: Folder) -> RunAdder:
        if self.group is not None:
            return GroupAdder(b, frame, self, folder)
        run = self.loops[-self.run :]
        if self.types.weights is not None and run == (Loop("tap", self.row_axis), self.depth):
            return PixelAdder(b, frame, self, folder)
        in_place = TapAdder if self.fused else PatchAdder if self.transposes else RunAdder
        return (StagingAdder if self.staging else in_place)(b, frame, self, folder)

    def _tile(self, b: VectorBuilder, item: Index) -> Tile:
        pieces = locate(b, item, [self.tiling(loop) for loop in self.tile_order])
        return Tile.of(b, self, dict(zip(self.tile_order, pieces, strict=True)))

    def _following(self, b: VectorBuilder, item: Index) -> Tile:
        """The next tile, as it will be if it falls to this thread too."""
        assert self.carry is not None
        tile = self._tile(b, item + 1)
        return tile._replace(continues=b.value(tile.elements[self.carry.dim].start) > 0)

    def offset(self, tile: Tile) -> Index:
        """Roughly where a tile's entries start in the columns."""
        offsets = [piece.start * plane.cols for piece, plane in zip(tile.planes, self.planes, strict=True)]
        for piece, axis in zip(tile.elements, self.axes, strict=True):
            window, rest = piece.start // axis.shape.stride, piece.start % axis.shape.stride
            offsets.append(window * axis.window + rest // axis.shape.dilation * axis.tap)
        return total(offsets)

    def _start_from_carry(
        self, b: VectorBuilder, carry: Carry, totals: Index, follows: Value, identity: Value
    ) -> None:
        """Start each plane's totals from the rows that the last tile left below its own, if it follows."""
        if self.recycles:  # They are where they belong, and all others are clear.
            with b.when(follows.equals(0)):
                memory.fill(b, totals, self.scratch.tile_bytes, identity)
            return
        axis = self.axes[carry.dim]
        own, kept = axis.tiling.most * axis.pitch, b.select(follows, carry.rows * axis.pitch, 0)
        for plane in b.loop(0, self.scratch.tile_bytes, self.scratch.plane_bytes):
            start = totals + plane + (0 if axis.halo is None else axis.halo * axis.pitch)
            # Upward and exact, so the two ranges may overlap: pitches are whole lines.
            for at in b.loop(0, kept, LINE):
                b.store(start + at, b.load(start + own + at, U32, LINE // 4))
            memory.fill(b, start + kept, own + carry.rows * axis.pitch - kept, identity)

    def _differs_from_last(self, b: VectorBuilder, tile: Tile, last_places: Sequence[Variable]) -> Condition:
        """Whether the windows lie otherwise on this tile than on the last.

        Away from the borders only the position within a stride matters.
        """
        moved: Condition = False
        for axis, cells, last in zip(self.axes, tile.cells, last_places, strict=True):
            shape, end = axis.shape, cells.first + axis.tiling.most
            interior = (cells.first >= shape.extent - 1) & (end <= shape.windows * shape.stride)
            interior &= end <= cells.stop
            place = b.select(interior, -1 - cells.first % shape.stride, cells.first)
            moved = moved | last.get().differs(place)
            last.set(place)
        return moved
