"""The parameters of `FoldTiles`, and the coordinates of one tile in the image and in scratch."""

from typing import NamedTuple

from patchfold.codegen.axes import Window
from patchfold.codegen.cpu.frame import Piece, Tiling
from patchfold.codegen.cpu.transposing import MicroTile
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Builder, Index, Value
from patchfold.operators.columns.folding import FoldTypes


class TiledPlane(NamedTuple):
    tiling: Tiling
    image: Index
    cols: Index
    bias: Index
    pitch: Index  # in scratch


class TiledAxis(NamedTuple):
    shape: Window
    tiling: Tiling
    image: Index
    tap: Index
    window: Index
    weight: Index
    pitch: Index
    # Scratch cells before the tile's first. With a halo, windows are added whole; without, they are clipped.
    halo: "Index | None"


class Scratch(NamedTuple):
    """Offsets and sizes in a thread's scratch."""

    totals: Index
    tile_bytes: Index
    divisors: Index  # for one plane, laid out as its totals
    plane_bytes: Index
    phase_pitch: Index
    rows: Index  # a row of totals and one of divisors, in the image's order
    row_bytes: Index
    masks: Index
    staged: Index


class FusedTaps(NamedTuple):
    lowest: Index  # the byte range around the columns' element 0 that may be read
    end: Index
    is_long: bool  # each pass finds its own cells, and checks its own loads against that range
    skips_masks: bool  # the middle of a row has code of its own, without them


class Carry(NamedTuple):
    """Tiles follow each other along an axis, and each hands the next the rows that its last windows reach."""

    dim: int
    rows: Index  # as many as those reach past it


class Pace(NamedTuple):
    """Reading ahead: round ``i`` of ``loop`` counts as having come ``lead + i*step`` bytes."""

    loop: Loop
    step: Index
    lead: Index = 0
    jumps: bool = False  # each tile's columns are one range, and the next tile's lie elsewhere


class Prefetching(NamedTuple):
    """How the columns are prefetched: in one of three ways, or not at all."""

    pace: Pace | None = None
    distance: "Index | None" = None  # from each load
    next_tile: bool = False  # the same place in it
    cached: bool = False  # they may well be in a cache already


class WindowStage(NamedTuple):
    """A row of windows is transposed in scratch before it is added."""

    outside: int  # how many of the loops go around that
    steps: tuple[tuple[Loop, Index], ...]  # the loops within a patch, and their strides in entries
    group: "Index | None"  # if the first of those is a plane, how many of it are staged at once
    entries: Index  # of a whole patch
    micro: MicroTile
    pitch: Index  # in scratch, between two entries of a patch


class WindowGroup(NamedTuple):
    """The runs of a few windows in a row are summed in registers."""

    windows: int
    run: int  # its entries
    pitch: int  # the entries from one window to the next
    step: int  # and the totals
    part_loops: int  # how many of the loops over a patch cut it into parts, each with its own prefetches
    part_bytes: int


class Reorder(NamedTuple):
    """A row of totals is transposed into the image's order."""

    across: Loop | None  # the plane that changes places with the row; None if only phases are merged
    micro: MicroTile
    pitch: Index  # in the row buffer: of the plane if it comes out outermost, and else of the row
    finished: bool  # the epilogue runs first, so that only the image's own bits are transposed
    joined: int | None  # if the phases and a short plane are transposed as one, the plane's size


class FoldSchedule(NamedTuple):
    types: FoldTypes
    planes: tuple[TiledPlane, ...]
    axes: tuple[TiledAxis, ...]
    tile_order: tuple[Loop, ...]
    loops: tuple[Loop, ...]
    run: int  # how many of the last loops make one run, or are fused
    run_lanes: int  # how many elements of it to add at once
    row_axis: int
    depth: Loop | None
    phases: int
    skew: int  # if taps are fused, the cell that a tile starts on, modulo the phases
    carry: Carry | None
    fused: FusedTaps | None  # taps along a row are summed in registers
    transposes: bool  # patches are added across the depth
    staging: WindowStage | None
    group: WindowGroup | None
    recycles: bool  # each row of totals is cleared once it is finished, and carried rows stay where they are
    disjoint: bool  # no element has more than one entry
    reorder: Reorder | None
    store_along: Loop | None  # a plane along which the image is denser than along a row
    dense_rows: bool  # a row's elements and that plane are one run in the image
    streaming: bool
    bursts: bool  # rows are too short to stream one by one
    next_row: "Index | None"  # if rows are scattered and not streamed: how far on to prefetch the image
    prefetching: Prefetching
    scratch: Scratch

    def tiling(self, loop: Loop) -> Tiling:
        return (self.planes if loop.role == "plane" else self.axes)[loop.dim].tiling

    def place(self, b: Builder, tile: "Tile", dim: int, row: Index) -> Index:
        """Where among the totals a tile has a row."""
        if tile.turn is None or self.carry is None or self.carry.dim != dim:
            return row
        place, ring = tile.turn + row, self.axes[dim].tiling.most + self.carry.rows
        return b.select(place < ring, place, place - ring)


class Cells(NamedTuple):
    """Along one axis, the padded cells that a tile owns, and the one at the start of scratch."""

    first: Index
    stop: Index
    origin: Index


class Tile(NamedTuple):
    planes: list[Piece]
    elements: list[Piece]
    cells: list[Cells]
    # Whether the totals already hold all the windows that start before the tile. Unless it is None, the
    # tile's last windows are added whole, for the next tile's sake.
    continues: Value | None = None
    turn: "Index | None" = None  # if the rows of the carried axis are a ring, where in it the tile starts

    @staticmethod
    def of(b: Builder, schedule: FoldSchedule, pieces: dict[Loop, Piece]) -> "Tile":
        elements = [pieces[Loop("element", dim)] for dim in range(len(schedule.axes))]
        cells = []
        for axis, piece in zip(schedule.axes, elements, strict=True):
            first = piece.start + axis.shape.before
            origin = first if axis.halo is None else first - axis.halo
            cells.append(Cells(first, first + piece.size, origin))
        return Tile([pieces[Loop("plane", dim)] for dim in range(len(schedule.planes))], elements, cells)
