"""Choose the tiles of a problem on the CPU: first what the registers hold, then what the L2 cache does."""

import math

from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.cpu.memory import SHUFFLED_STEPS
from patchfold.codegen.cpu.target import Target
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.codegen.values import Index
from patchfold.core.decisions import turn_down
from patchfold.operators.weighted.cpu.layout import Cut, Layout, Plan, Strided
from patchfold.operators.weighted.cpu.tiled import CHUNK, GROUP, Tiled
from patchfold.operators.weighted.problem import Operand, Problem, Span
from patchfold.operators.weighted.walks import Tile

# Of scratch, to stay in the L2 cache: for a tile's weights, and for its channels.
_WEIGHT_BYTES = _CHANNEL_BYTES = 2**18
# Rows are shortened only if the weights of the lowest tile pass the first. Past the second there is no tile.
_ROW_BYTES, _MOST_BYTES = 2**20, 2**26
# Lanes of a row: enough to read memory in pieces of a kilobyte, and at least a few vectors. A signal has
# only that row.
_ROW_LANES, _LEAST_LANES, _SIGNAL_LANES = 256, 64, 1024
# Channels in scratch: enough to fill the registers, and beyond the second, nothing more is shared.
_LEAST_CHUNK, _MOST_CHUNK = 8, 64
# Independent sums that keep two multiply-add units of four cycles busy.
_CHAINS = 8
# Taps that are written out, and the stride times the upsampling, bound the size of the code.
_MOST_TAPS, _MOST_PHASES = 32, 16
# With more taps than this and no more channels than that, only moving the weights counts.
_MANY_TAPS, _FEW_CHANNELS = 128, 4
# Enough tiles to share among a machine's cores, unless one would have fewer multiply-adds than this.
_ITEMS, _LEAST_WORK = 32, 2**21


def plan(problem: Problem, target: Target) -> CpuJob | None:
    if reason := _obstacle(problem):
        turn_down("Tiled", reason)
        return None
    chosen = _with_chunk(problem, _with_rows(problem, _with_lanes(_in_registers(problem, target))))
    size = Layout(chosen).bytes + chosen.lanes * chosen.number_bytes
    if size > _MOST_BYTES:
        turn_down("Tiled", "the halo of its smallest tile is too large")
        return None
    digits = _digits(problem, chosen)
    cuts = tuple(
        cut._replace(span=cut.span.at_run_time(), period=RuntimeArg(cut.period)) for cut in chosen.cuts
    )
    chosen = chosen._replace(cuts=cuts, digits=tuple((loop, RuntimeArg(count)) for loop, count in digits))
    return CpuJob(Tiled(chosen), math.prod(count for _, count in digits), size)


def _obstacle(problem: Problem) -> str | None:
    last = problem.spans[-1]
    if problem.dtype.kind == "c" or len(problem.spans) > 3:
        return "it takes real numbers in 1 to 3 dimensions"
    if last.stride * last.upsample > _MOST_PHASES or (last.clamped and last.kernel > _MOST_TAPS):
        return "its shuffles along the last axis would be too long"
    return "there are no channels" if "image" in problem.operands and not problem.channels else None


def _in_registers(problem: Problem, target: Target) -> Plan:
    """With the smallest tile in scratch."""
    number_bytes, last = max(4, problem.dtype.itemsize), problem.spans[-1]
    registers = 32 if target.vector_bytes == 64 or not target.is_x86 else 16
    tiles, held = (_for_correlation if problem.kind == "correlation" else _for_sums)(problem, registers)
    per_axis = zip(problem.spans, tiles, problem.periods, strict=True)
    operands = enumerate(problem.operands.items())
    return Plan(
        kind=problem.kind,
        operands=tuple((role, _strided(slot, each, last)) for slot, (role, each) in operands),
        cuts=tuple(Cut(span, tile, tile.size * tile.spacing, period) for span, tile, period in per_axis),
        digits=(),
        batch=tuple(zip(map(RuntimeArg, problem.batch_periods), map(RuntimeArg, problem.batch), strict=True)),
        summed=problem.is_summed,
        channels=problem.channels,
        chunk=1,
        held=held,
        pad_mode=problem.pad_mode,
        softmax=problem.softmax,
        scale=problem.scale,
        number_bytes=number_bytes,
        lanes=target.vector_bytes // number_bytes,
    )


def _for_sums(problem: Problem, registers: int) -> tuple[list[Tile], int]:
    """Each channel has a sum for each row, and a register for its value. A weight takes one more.

    With four rows, a load already serves nearly three multiply-adds of a 7×7 window.
    """
    tiles = _row_tiles(problem, 4 if registers > 16 else 3, _MOST_TAPS)
    rows = math.prod(tile.size * tile.phases for tile in tiles)
    return tiles, _balanced(problem.channels, min(_CHAINS, (registers - 2) // (rows + 1)))


def _for_correlation(problem: Problem, registers: int) -> tuple[list[Tile], int]:
    """Each row has a sum for each tap, and a register for its query. Spare ones hold more columns."""
    rows = 4 if len(problem.spans) > 1 and problem.spans[-2].upsample % 2 == 0 else 3
    tiles = _row_tiles(problem, rows, (registers - 1) // rows - 1)
    sums = math.prod(tile.size * tile.phases * tile.taps for tile in tiles)
    return tiles, _balanced(problem.spans[-1].kernel, min(_CHAINS, (registers - 1 - rows) // sums))


def _row_tiles(problem: Problem, rows: int, taps: int) -> list[Tile]:
    """Along the axis before the last. Outputs of one window share all their loads, so they come first."""
    tiles, transposed = [Tile()] * len(problem.spans), problem.kind == "transpose"
    if len(tiles) == 1 or (transposed and problem.spans[-2].stride > 1):
        return tiles
    span = problem.spans[-2]
    if problem.taps > _MANY_TAPS and problem.channels <= _FEW_CHANNELS:
        rows = 1
    phases = 1 if transposed else max(count for count in range(1, rows + 1) if span.upsample % count == 0)
    size = rows // phases if span.kernel > 1 else 1
    tiles[-2] = Tile(size, span.spacing if size > 1 else 1, phases, _balanced(span.kernel, taps))
    return tiles


def _with_lanes(plan: Plan) -> Plan:
    """An upsampled row keeps a few vectors of windows, since those are what a transpose gathers."""
    last, upsample = len(plan.cuts) - 1, plan.last.upsample
    lanes, most_bytes = (_ROW_LANES, _ROW_BYTES) if last else (_SIGNAL_LANES, _WEIGHT_BYTES)
    windows = max(lanes // upsample, _LEAST_LANES)
    while _weight_bytes(_resized(plan, last, windows)) > most_bytes and windows * upsample > _LEAST_LANES:
        windows //= 2
    return _resized(plan, last, windows)


def _with_rows(problem: Problem, plan: Plan) -> Plan:
    """Grow the axis with the most halo, for as long as the tile fits and there are enough of them."""
    wanted = min(_ITEMS, problem.weight_count * max(problem.channels, _FEW_CHANNELS) // _LEAST_WORK)
    most = [cut.length for cut in plan.cuts[:-1]]
    while growing := [dim for dim, length in enumerate(most) if length < _extent(plan, dim)]:
        dim = min(growing, key=lambda dim: most[dim] / problem.spans[dim].kernel)
        most[dim] += plan.cuts[dim].tile.size * plan.cuts[dim].tile.spacing
        larger = _resized(plan, dim, most[dim])
        items = math.prod(count for _, count in _digits(problem, larger._replace(chunk=_MOST_CHUNK // 2)))
        channel_bytes = _channel_bytes(larger) * min(_LEAST_CHUNK, problem.channels)
        if _weight_bytes(larger) > _WEIGHT_BYTES or channel_bytes > _CHANNEL_BYTES or items < wanted:
            break
        plan = larger
    return plan


def _with_chunk(problem: Problem, plan: Plan) -> Plan:
    most = min(_MOST_CHUNK, max(_LEAST_CHUNK, _CHANNEL_BYTES // _channel_bytes(plan)))
    chunk = _balanced(problem.channels, most, 1 if plan.kind == "correlation" else plan.held)
    return plan._replace(chunk=max(1, min(problem.channels, chunk)))


def _resized(plan: Plan, dim: int, most: int) -> Plan:
    """With tiles of whole register tiles, or of whole vectors, along that axis."""
    cut = plan.cuts[dim]
    multiple = cut.tile.size * cut.tile.spacing
    if dim == len(plan.cuts) - 1:
        multiple = plan.lanes // math.gcd(plan.lanes, cut.span.upsample)
    cut = cut._replace(length=_balanced(_extent(plan, dim), most, multiple))
    return plan._replace(cuts=(*plan.cuts[:dim], cut, *plan.cuts[dim + 1 :]))


def _balanced(count: int, most: int, multiple: int = 1) -> int:
    """The size of the fewest equal pieces that are at most so large."""
    units = max(1, -(-count // multiple))
    pieces = -(-units // max(1, most // multiple))
    return -(-units // pieces) * multiple


def _extent(plan: Plan, dim: int) -> int:
    first, stop = plan.domain(dim)
    return int(stop - first)


def _weight_bytes(plan: Plan) -> int:
    layout = Layout(plan)
    return layout.second.end - layout.weights.start


def _channel_bytes(plan: Plan) -> int:
    layout = Layout(plan)
    return layout.image.strides[0] + layout.outputs.strides[0]


def _digits(problem: Problem, plan: Plan) -> list[tuple[Loop, int]]:
    """The chunks of a tile follow each other, so that a thread keeps its weights for the next."""
    chunks = [] if plan.kind == "correlation" else [(CHUNK, -(-problem.channels // plan.chunk))]
    tiles = [(Loop("tile", dim), -(-_extent(plan, dim) // cut.length)) for dim, cut in enumerate(plan.cuts)]
    batch = [(Loop("batch", dim), period) for dim, period in enumerate(problem.batch_periods)]
    group, tiles = [(GROUP, problem.groups)], tiles[::-1]
    return chunks + (group + tiles if problem.leading.is_interleaved else tiles + group) + batch[::-1]


def _strided(slot: int, operand: Operand, last: Span) -> Strided:
    """Short steps along the last axis are compiled in, so that whole vectors are loaded."""
    dtype, _, batch, group, inner, spatial, phase = operand

    def along(strides: tuple[int, ...]) -> tuple[Index, ...]:
        *outer, step = strides
        is_short = step % dtype.itemsize == 0 and 0 <= step <= SHUFFLED_STEPS * dtype.itemsize
        return *map(RuntimeArg, outer), step if is_short else RuntimeArg(step)

    between_planes = RuntimeArg(group), inner if inner == dtype.itemsize else RuntimeArg(inner)
    in_order = spatial[-1] == phase[-1] * last.upsample
    return Strided(
        slot, dtype, tuple(map(RuntimeArg, batch)), *between_planes, along(spatial), along(phase), in_order
    )
