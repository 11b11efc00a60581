"""Cache sizes and thresholds, and the helpers that all planners share."""

import math
from collections.abc import Iterable, Mapping
from itertools import accumulate
from typing import NamedTuple

from patchfold.codegen.axes import Window
from patchfold.codegen.cpu.frame import Tiling
from patchfold.codegen.cpu.target import LINE, PAGE
from patchfold.codegen.cpu.writer import BUFFER_BYTES, OVERSHOOT
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.core.decisions import turn_down
from patchfold.operators.columns.problem import Problem, Span


class Tuning(NamedTuple):
    """Sizes in bytes. The tests shrink them, so that small arrays cross every boundary."""

    # A tile is best kept in a 32 kB L1 cache, beside the passing streams.
    small_tile: int = 20 * 2**10
    # Otherwise it has to stay in L2, of which cores have 512 kB or more, beside the next one's input.
    tile: int = 160 * 2**10
    # The most that one tile reads or writes of the columns, so that threads finish together.
    tile_traffic: int = 4 * 2**20
    # From this much traffic on, a result would not still be in the last-level cache when it is next read.
    streaming: int = 16 * 2**20
    # A last-level cache that takes stores faster than memory does; see `stays_cached`.
    last_cache: int = 0
    # Tiles are several times too slow for short rows of windows, so those get other schedules from this much.
    short_rows: int = 2 * 2**20
    # A streamed piece starts and ends in a shared line; a shorter one would have few lines of its own.
    streamed_piece: int = 128
    # Or this long, if the next piece is far away: the rows of a tile that is summed across its channels.
    scattered_piece: int = 512
    # Where either side could be walked in order, the result is until its pieces fill a page.
    ordered_piece: int = 4 * 2**10
    # Plain stores in shorter pieces wait for each line, even on fresh pages.
    fresh_piece: int = 6 * 2**10
    # A tile that spans more of a fresh result clears more pages at once than the last-level cache keeps.
    fresh_span: int = 8 * 2**20
    # The most of an image that is staged at once so that a fresh result is written in order.
    fresh_tile: int = 2 * 2**20
    # With rows this long, such a plane is better not staged: minding the padding of each costs less.
    fresh_row: int = 2**10
    # Whether "columns" with runs shorter than `fresh_piece` are streamed even into a fresh result. Where that
    # is about as fast on new pages, it pays, since an allocator often hands out old ones.
    streams_columns: bool = False
    # A range of the columns shorter than this ends before the hardware prefetcher has sped up.
    stream: int = 8 * 2**10
    # Longer ones are prefetched this far ahead if several are read at once, and this far if only one is.
    stream_lead: int = 2048
    lone_lead: int = 2048
    # With no more taps than this in a row, the rows of taps advance together, to make enough streams.
    # Zen 5 reads three long streams a tenth to a quarter faster than nine that take turns.
    few_streams: int = 4
    # Where im2col copies long runs in place, starting a piece of the image costs so many times the usual.
    slow_starts: int = 1
    # From this stride on, a tile of "columns" with every tap would have too few windows for long pieces.
    wide_stride: int = 256
    # A plane with many taps to read at once is prefetched whole up to so many times the usual size.
    crowded_plane: float = 1
    # The hardware follows six to nine taps by itself if each has a range this long: on Zen 5, a page.
    followed_stream: float = math.inf
    # How much slower a tile is in L2 than in L1, if each tap sweeps all of it.
    sweeps_in_l2: float = 1.2
    # Transposed columns should stay in L1, where only a row of totals is in use beside them. In small tiles:
    stage_tiles: float = 1.5
    # Reading ahead pays from this length of contiguous piece; it runs past the end of each.
    read_ahead: int = 32 * 2**10
    # Up to so many entries on mirrored elements, for each element of the image, those cost less one by one
    # than a second pass over all.
    thin_border: float = 0.04
    # A large problem compiles in a row of up to so many windows, which then needs no loop.
    few_windows: int = 16
    # With up to so many in a row, starting loops takes much of its time. Its first few sizes, about as many
    # as a network has stages, are then compiled in whole.
    fixed_row: int = 64
    fixed_sizes: int = 6
    # Whether that goes for the problem at hand.
    fixes_sizes: bool = False
    # Summed in registers, each tap of a row has its own code.
    direct_taps: int = 32
    # Beyond so many taps in a row, each pass has its own bounds. Shorter kernels would be a tenth slower so.
    long_kernel: int = 32
    # Longer runs gain less from being summed in groups than their patches lose by being read side by side.
    grouped_run: int = 64
    # Flat windows are given up if their best tile takes this long, over the time to move its bytes.
    poor_tile: float = 2.5
    # Whether a small problem may do without tiles.
    plain: bool = True
    # Whether to use the general schedules for everything.
    elementwise: bool = False

    @staticmethod
    def of(cpu: str) -> "Tuning":
        """Zen reads short pieces slowly even if they are prefetched, so larger tiles in L2 are the faster.

        Before Zen 5, far prefetches crowd out its loads. The defaults were measured on Intel's servers, and
        these on Zen 3 and Zen 5.
        """
        if not cpu.startswith("znver"):
            return Tuning()
        zen = Tuning(stream_lead=256, lone_lead=256, sweeps_in_l2=1, stage_tiles=6)
        if cpu != "znver5":
            return zen
        return zen._replace(
            last_cache=32 * 2**20,
            fresh_span=2 * 2**20,
            stream_lead=1024,
            lone_lead=4096,
            few_streams=0,
            slow_starts=8,
            crowded_plane=2.3,
            streams_columns=True,
            followed_stream=PAGE,
        )

    @property
    def stage(self) -> int:
        return int(self.small_tile * self.stage_tiles)

    def is_large(self, problem: Problem) -> bool:
        return problem.image_bytes + problem.cols_bytes >= self.streaming

    def stays_cached(self, problem: Problem) -> bool:
        """Whether a large im2col does without streaming, and without prefetching its image.

        That doubles its speed if the result's memory was used lately. If not, it loses a fifth, which the
        result's reader mostly gains back. The image counts twice, since streaming would keep it cached.
        """
        return problem.cols_bytes + 2 * problem.image_bytes <= self.last_cache

    def is_too_small(self, problem: Problem, schedule: str, few_windows: int = 0) -> bool:
        """For a schedule that takes longer to plan and compile; it is turned down if so.

        It pays sooner for "columns" with up to ``few_windows`` in a row.
        """
        itemsize = problem.cols.dtype.itemsize
        is_short = any(x.window == itemsize and x.axis.windows <= few_windows for x in problem.spans[-1:])
        least = min(self.streaming, self.short_rows) if is_short else self.streaming
        if is_small := problem.image_bytes + problem.cols_bytes < least:
            turn_down(schedule, f"the image and the columns total less than {least >> 20} MiB")
        return is_small

    def has_short_rows(self, problem: Problem, major: Loop) -> bool:
        windows = problem.spans[major.dim].axis.windows
        return major.role == "window" and windows <= self.few_windows and self.is_large(problem)

    def streams(self, problem: Problem, piece: int, even_if_fresh: bool = False) -> bool:
        """Whether to write contiguous pieces of so many bytes past the caches.

        A fresh page is in the cache, from being cleared, and streaming would have to evict it first.
        """
        fresh = (problem.image if problem.arithmetic else problem.cols).fresh
        cached = fresh and piece >= self.fresh_piece and not even_if_fresh
        return self.is_large(problem) and piece >= self.streamed_piece and not cached


# Loops up to this long cost more in overhead than in work, and there are too few such lengths to matter.
_SHORT = 16


class Baking(NamedTuple):
    """Which numbers to compile in. Sizes are run-time arguments, so that most images share a kernel."""

    tiny: bool  # the image is so small that its sizes are compiled in too

    @staticmethod
    def of(problem: Problem, tuning: Tuning) -> "Baking":
        return Baking(tuning.fixes_sizes or all(span.axis.size <= _SHORT for span in problem.spans))

    def size(self, number: int) -> int:
        """A number that follows from the spatial size."""
        return number if self.tiny else RuntimeArg(number)

    def step(self, stride: int) -> int:
        """A stride that decides how a vector is loaded."""
        return stride if abs(stride) <= LINE else RuntimeArg(stride)

    def tiling(self, loop: Loop, count: int, tile: int, innermost: bool = False) -> Tiling:
        if tile == count and (loop.role == "tap" or (innermost and loop.role == "plane")):
            return Tiling(count)
        if tile == count and loop.role != "plane" and (self.tiny or innermost):
            return Tiling(self.size(count))
        return Tiling(RuntimeArg(count), RuntimeArg(tile))

    def window(self, span: Span) -> Window:
        axis = span.axis
        size, before, windows = map(self.size, (axis.size, axis.before, axis.windows))
        return Window(axis.kernel, axis.stride, axis.dilation, size, before, windows)


def ruled_out(schedule: str, objections: Mapping[str, object]) -> bool:
    """Whether any objection holds. The first that does is the reason that `Plan.explain` gives."""
    if reason := next((reason for reason, holds in objections.items() if holds), None):
        turn_down(schedule, reason)
    return reason is not None


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def scratch_offsets(parts: Iterable[int], itemsize: int) -> list[int]:
    """Where parts of so many bytes start, and where the last ends, with room for vectors to overshoot."""
    slack = OVERSHOOT * itemsize
    return list(accumulate((round_up(part, LINE) + slack for part in parts), initial=BUFFER_BYTES + slack))


def padded_pitch(pitch: int) -> int:
    """Rows whose pitch is near a multiple of four lines would crowd into a quarter of the cache's sets."""
    crowds = pitch >= 8 * LINE and min(pitch % (4 * LINE), -pitch % (4 * LINE)) < LINE // 2
    return pitch + LINE if crowds else pitch


def contiguous_bytes(dimensions: Iterable[tuple[int, int, int]], itemsize: int) -> list[int]:
    """How many bytes are contiguous within each level of (count, tile, stride), from the innermost."""
    sizes = [itemsize]
    for count, tile, stride in dimensions:
        if count > 1 and stride != sizes[-1]:
            break
        sizes.append(sizes[-1] * tile)
        if tile < count:
            break
    return sizes[1:]
