"""The parameters of `FoldPhases`."""

from typing import NamedTuple

from patchfold.codegen.cpu.frame import Tiling
from patchfold.codegen.cpu.transposing import MicroTile
from patchfold.codegen.values import Index
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.problem import Plane


class PhasedAxis(NamedTuple):
    """The last one counts the channels of a channels-last image among its taps and elements."""

    kernel: Index
    size: Index
    windows: Index
    skipped: Index  # whole cells of padding before the image
    skew: Index  # the phase of its first element
    cells: Tiling  # only those of the first axis are cut
    phases: Tiling
    image: Index
    tap: Index
    window: Index
    weight: Index
    cell_pitch: Index  # in the totals
    phase_pitch: Index


class PhasedScratch(NamedTuple):
    totals: Index
    divisors: Index
    tile_bytes: Index
    whole: Index  # the transposed taps of a shift that has every phase
    partial: Index  # those of the last shift, with zeros between them if a cell is short
    staged_bytes: Index
    table: Index


class Frames(NamedTuple):
    """Along a single axis, taps are summed before they are transposed."""

    micro: MicroTile  # of the sums
    last_safe: Index  # loads that start beyond this offset may leave the columns


class PhasesSchedule(NamedTuple):
    types: FoldTypes
    planes: tuple[Plane, ...]
    axes: tuple[PhasedAxis, ...]
    channels: int  # in the last axis
    micro: MicroTile
    by_taps: bool  # its records are the taps, because there are too few windows to fill a vector
    period: int  # of the table of weights, in elements: a few cells
    streaming: bool
    scratch: PhasedScratch
    frames: Frames | None
