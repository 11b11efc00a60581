"""Choose a thread's tile and a block's shape, by short rules that were timed on an H100.

These kernels are bound by loads from the L1 cache, and by their latency, as often as by memory. A
multiprocessor does four multiply-adds in the time that it loads one number, so a tile uses each several
times.
"""

import math

from patchfold.codegen.values import floor_power_of_two
from patchfold.operators.weighted.kernels import schedules, vectors
from patchfold.operators.weighted.kernels.choices import Choices
from patchfold.operators.weighted.problem import Problem, Span
from patchfold.operators.weighted.walks import Tile

# Positions of a tile: one 16-byte load of float32. Longer ones collide in the cache's banks.
_POSITIONS = 4
# Sums of a thread. More would leave too few threads on a multiprocessor to cover the latency of their loads.
_SUMS, _CHANNELS = 64, 32
# Multiply-adds that are written out, and taps of one axis among them. A correlation keeps a sum for each tap.
_MULTIPLY_ADDS, _TAPS, _CORRELATED_TAPS = 1024, 21, 11
# A window this small is written out whole, so that all its loads are in flight at once.
_SMALL_WINDOW = 9
_WARP, _BLOCK, _MOST_BLOCK = 32, 128, 512
# Fewer threads than this leave a large GPU idle, so tiles shrink.
_THREADS = 2**15


def choose(problem: Problem, shared_bytes: int) -> Choices:
    """``shared_bytes`` is what a block may have."""
    for positions in (_POSITIONS, 2, 1):
        if problem.kind == "correlation":
            choices = _correlation(problem, positions, shared_bytes)
            parts = schedules.runs(problem, choices.tiles)
        else:
            choices = _sums(problem, positions)
            parts = -(-problem.channels // choices.channels)
        if parts * math.prod(count for _, count in schedules.digits(problem, choices.tiles)) >= _THREADS:
            break
    return choices


def _sums(problem: Problem, positions: int) -> Choices:
    tiles, interleaved = _tiles(problem, positions, _TAPS), problem.leading.is_interleaved
    # A transpose's phases are more to load. Those of a conv are more sums.
    phases = tiles[-1].phases if problem.kind == "transpose" else 1
    targets, terms = math.prod(tile.size * tile.phases for tile in tiles) // phases, _terms(tiles)
    most = min(_SUMS // (targets * phases), _CHANNELS, floor_power_of_two(max(1, _MULTIPLY_ADDS // terms)))
    if interleaved:  # Four threads then read a whole line. But each of them would repeat a softmax.
        most = min(most, 16 if problem.softmax else 8)
    words = max(1, problem.dtype.itemsize // 4)
    unit = math.gcd(problem.channels, 16 // problem.dtype.itemsize) if interleaved else 1
    parts = -(-problem.channels // (max(1, most * positions // (_POSITIONS * words * unit)) * unit))
    channels = -(-problem.channels // (parts * unit)) * unit
    # Left alone, the compiler may delay loads to save registers. Beside a run's sums and weights, there
    # should be room for a few dozen loads in flight. With few channels, more threads serve as well.
    registers = (
        128 if (targets * channels + terms * (1 + (problem.kind == "transpose"))) * words <= 88 else 255
    )
    if phases > 1:
        registers = 168 if channels > 4 else 0
    block_parts = min(parts, 8) if interleaved else 1
    return Choices(tiles, channels, _sites(_BLOCK, block_parts), block_parts, interleaved, False, registers)


def _correlation(problem: Problem, positions: int, shared_bytes: int) -> Choices:
    has_logits, interleaved = "logits" in problem.operands, problem.leading.is_interleaved
    tiles = _softmax_tiles(problem, positions) if has_logits else _tiles(problem, positions, _CORRELATED_TAPS)
    runs, targets = schedules.runs(problem, tiles), math.prod(tile.size * tile.phases for tile in tiles)
    written = problem.operands[problem.written[0]]
    # A plain correlation of 32-bit numbers has the time to store parts of sectors.
    by_records = written.inner == written.dtype.itemsize and (problem.dtype.itemsize == 2 or has_logits)
    sites = max(_WARP, _sites(_BLOCK, runs)) if runs * _WARP <= _MOST_BLOCK else _sites(_MOST_BLOCK, runs)
    needed = 4 * targets * sites * (3 * runs * has_logits + (problem.taps + 2) * by_records)
    exchanges = (
        (has_logits or by_records) and written.dtype.itemsize <= 4 and runs <= 64 and needed <= shared_bytes
    )
    if exchanges:
        parts = runs
    elif has_logits or (targets == 1 and not interleaved):
        sites, parts = _BLOCK, 1
    else:  # A site's runs share its queries, and the rows of the image with their neighbours.
        parts = runs if runs <= 7 else next((count for count in (3, 4, 5, 7) if runs % count == 0), 4)
        sites = max(_WARP, _sites(_BLOCK, parts))
    by_records &= exchanges
    parts_first = interleaved and written.is_interleaved and not by_records
    unroll, registers = _channel_loop(problem, tiles)
    return Choices(tiles, unroll, sites, parts, parts_first, by_records, registers)


def _channel_loop(problem: Problem, tiles: tuple[Tile, ...]) -> tuple[int, int]:
    """The channels of a round, and the registers. Long rounds or many threads must hide the latency."""
    terms, itemsize = _terms(tiles), problem.dtype.itemsize
    if _is_general(problem) or itemsize > 4:
        unroll, registers = 1, 0
    elif "logits" in problem.operands:
        unroll, registers = 16 // itemsize if problem.leading.is_interleaved else 8, 128
        if terms <= 32:
            registers = 80 if problem.leading.is_interleaved else 96
    elif problem.leading.is_interleaved:
        unroll, registers = 16 // itemsize, 128
    elif terms <= _CORRELATED_TAPS:
        unroll, registers = 8, 64
    else:
        unroll, registers = 32 if problem.channels >= 64 else 4, 168
    return max(1, min(unroll, problem.channels)), registers


def _softmax_tiles(problem: Problem, positions: int) -> tuple[Tile, ...]:
    """Each tap takes a second register, for its logit. A window's runs must all fit in one block."""
    if problem.spans[-1].kernel > 16:
        positions = 1
    elif problem.leading.is_interleaved or problem.taps <= _SMALL_WINDOW:
        positions = min(positions, 2)
    tiles = _tiles(problem, positions, _TAPS if problem.taps > 64 else _CORRELATED_TAPS)
    return _whole_if_small(problem, tiles)


def _is_general(problem: Problem) -> bool:
    """One position to a thread, in plain loops."""
    return len(problem.spans) > 3 or problem.dtype.kind == "c"


def _tiles(problem: Problem, positions: int, most_taps: int) -> tuple[Tile, ...]:
    tiles = [Tile()] * len(problem.spans)
    if _is_general(problem):
        return tuple(tiles)
    dim, size = _tiled_axis(problem, positions)
    tiles[dim] = _tile(problem, dim, size, most_taps)
    is_plain = problem.kind != "correlation" and tiles[dim].phases == 1
    return _whole_if_small(problem, tuple(tiles)) if is_plain else tuple(tiles)


def _whole_if_small(problem: Problem, tiles: tuple[Tile, ...]) -> tuple[Tile, ...]:
    if problem.taps > _SMALL_WINDOW or _is_general(problem):
        return tiles
    return tuple(tile._replace(taps=span.kernel) for tile, span in zip(tiles, problem.spans, strict=True))


def _tiled_axis(problem: Problem, positions: int) -> tuple[int, int]:
    """The axis along which a thread has several positions, and how many."""
    last, span, narrow = len(problem.spans) - 1, problem.spans[-1], problem.dtype.itemsize == 2
    if problem.leading.is_interleaved:
        # Down the image, neighbouring threads read neighbouring records. But each row then waits in the L1
        # cache for the next tap, which only 16-bit rows of a plane are short enough for.
        down = (
            problem.kind == "correlation" or span.clamped or (narrow and problem.kind == "conv" and last == 1)
        )
        return last - 1 if down and last else last, positions
    if span.upsample > 1:
        return last, positions
    if (span.spacing > 1 or span.clamped) and last:  # Along the row, there would be no vectors to load.
        return last - 1, positions
    probe = Choices((*[Tile()] * last, _tile(problem, last, positions, _TAPS)))
    # Without vectors, a warp's load spans as many more lines as a thread has positions.
    return last, max(min(positions, 2 if narrow else 1), vectors.of_leading(problem, probe).windows)


def _tile(problem: Problem, dim: int, positions: int, most_taps: int) -> Tile:
    """Outputs of one window share all their loads, so they come before more windows."""
    span, written = problem.spans[dim], problem.operands[problem.written[0]]
    most = 2 * _POSITIONS  # Threads that each read half of a sector would evict it before the other half.
    if problem.kind == "correlation":  # Its stores count most. Those of one phase may lie together.
        most = 1 if abs(written.phase[dim]) > abs(written.spatial[dim]) else _POSITIONS
    phases = max(count for count in range(1, most + 1) if span.upsample % count == 0)
    size = max(1, (_POSITIONS if phases > 1 and positions == 2 else positions) // phases)
    # Each element of such a transpose has a walk of its own, and a summed axis has a loop.
    is_irregular = problem.kind == "transpose" and (span.stride > 1 or problem.repeats)
    if is_irregular or problem.periods[dim] != span.windows or (phases > 1 and problem.kind == "conv"):
        size = 1
    return Tile(size, span.spacing if size > 1 else 1, phases, _taps(span, most_taps))


def _taps(span: Span, most: int) -> int:
    """Of runs of about equal length. A multiple of 4 keeps vectors aligned from one to the next."""
    runs = -(-span.kernel // most)
    if runs > 1 and span.spacing == 1:
        return min(most // 4, -(-span.kernel // (4 * runs))) * 4
    runs += span.kernel % runs > 0 and span.kernel % (runs + 1) == 0
    return -(-span.kernel // runs)


def _terms(tiles: tuple[Tile, ...]) -> int:
    """Of a run, for one channel."""
    return math.prod(tile.size * tile.phases * tile.taps for tile in tiles)


def _sites(threads: int, parts: int) -> int:
    """A power of two that gives a block about so many."""
    return floor_power_of_two(max(1, threads // parts))
