"""From a problem and a planner's choices to the schedule of a thread kernel."""

import math
from typing import NamedTuple

from patchfold.codegen.affine import Multiple
from patchfold.codegen.gpu.mapping import Divisor
from patchfold.codegen.loops import Loop
from patchfold.codegen.runtime_args import RuntimeArg
from patchfold.operators.weighted.kernels import vectors
from patchfold.operators.weighted.kernels.arrays import Array
from patchfold.operators.weighted.kernels.choices import Choices
from patchfold.operators.weighted.kernels.correlations import Correlations
from patchfold.operators.weighted.kernels.threads import Axis, Grid
from patchfold.operators.weighted.kernels.totals import Totals
from patchfold.operators.weighted.kernels.window_sums import Channels, WindowSums
from patchfold.operators.weighted.problem import Operand, Problem, Total
from patchfold.operators.weighted.walks import Tile


class Machine(NamedTuple):
    """Offsets count elements on a GPU, which also has vector accesses and a quick way to divide."""

    is_gpu: bool
    index_bits: int = 64

    def divisor(self, count: int) -> Divisor:
        return Divisor.at_run_time(count, self.index_bits)

    def stride(self, stride: int, itemsize: int, vector: int = 1) -> Multiple:
        """The commonest are compiled in."""
        unit = itemsize if self.is_gpu else 1
        if stride == 0 or stride == itemsize or (vector > 1 and stride // unit % vector):
            return Multiple(stride // unit, 1)
        return Multiple(RuntimeArg(stride // unit // vector), vector)


def schedule(problem: Problem, choices: Choices, machine: Machine) -> WindowSums | Correlations:
    widths = {
        role: vectors.widest(problem, choices, role) if machine.is_gpu else vectors.Vector()
        for role in problem.operands
    }
    arrays = {
        role: _array(slot, operand, widths[role].size, machine)
        for slot, (role, operand) in enumerate(problem.operands.items())
    }
    windowed = ["outputs", "weights"] if problem.kind == "transpose" else ["image"]
    along = max(widths[role].windows for role in windowed if role in widths) if problem.channels else 1
    axes = _axes(problem, choices, along)
    vector = max((each.size for each in widths.values() if each.of_channels), default=1)
    if problem.kind == "correlation":
        return _correlations(problem, choices, machine, axes, vector, arrays)
    source, result = ("outputs", "image") if problem.kind == "transpose" else ("image", "outputs")
    channels = Channels(problem.channels, choices.channels, vector, choices.parts_first)
    grid = _grid(problem, choices, machine, channels.chunks)
    arithmetic = problem.pad_mode, problem.softmax, problem.scale
    operands = arrays[source], arrays["weights"], arrays[result]
    return WindowSums(problem.kind == "transpose", grid, axes, channels, *arithmetic, *operands)


def totals(total: Total, machine: Machine, block: int) -> Totals:
    of_terms, of_total = (each.itemsize if machine.is_gpu else 1 for each in total.dtypes)
    return Totals(
        Array(0, total.dtypes[0]),
        Array(1, total.dtypes[1]),
        block,
        RuntimeArg(math.prod(count for count, *_ in total.kept)),
        tuple(
            (machine.divisor(n), RuntimeArg(a // of_terms), RuntimeArg(b // of_total))
            for n, a, b in total.kept[::-1]
        ),
        tuple(RuntimeArg(count) for count, _ in total.summed),
        tuple(RuntimeArg(stride // of_terms) for _, stride in total.summed),
    )


def runs(problem: Problem, tiles: tuple[Tile, ...]) -> int:
    return math.prod(-(-span.kernel // tile.taps) for span, tile in zip(problem.spans, tiles, strict=True))


def digits(problem: Problem, tiles: tuple[Tile, ...]) -> list[tuple[Loop, int]]:
    """Of a site's number, innermost first. Neighbouring sites have neighbouring weights or channels."""
    weights = problem.operands.get("logits") or problem.operands["weights"]
    spatial, late = list[tuple[Loop, int]](), list[tuple[Loop, int]]()
    for dim, (span, tile, extent) in enumerate(zip(problem.spans, tiles, problem.extents, strict=True)):
        spatial.insert(0, (Loop("tile", dim), -(-extent // (tile.size * tile.spacing)) * tile.spacing))
        if problem.kind != "transpose" and span.upsample > tile.phases:
            is_far = abs(weights.phase[dim]) > abs(weights.spatial[dim])
            (late if is_far else spatial).insert(0, (Loop("phase", dim), span.upsample // tile.phases))
    spatial += late
    group = [(Loop("group", 0), problem.groups)] * (problem.groups > 1)
    batch = [(Loop("batch", dim), count) for dim, count in enumerate(problem.batch_periods)][::-1]
    return [*group, *spatial, *batch] if problem.leading.is_interleaved else [*spatial, *group, *batch]


def _grid(problem: Problem, choices: Choices, machine: Machine, parts: int) -> Grid:
    counts = digits(problem, choices.tiles)
    sites = RuntimeArg(math.prod(count for _, count in counts))
    divisors = tuple((loop, machine.divisor(count)) for loop, count in counts)
    return Grid(divisors, sites, parts, choices.block_sites, choices.block_parts, choices.parts_first)


def _axes(problem: Problem, choices: Choices, vector: int) -> tuple[Axis, ...]:
    found, transposed = [], problem.kind == "transpose"
    for span, tile, extent in zip(problem.spans, choices.tiles, problem.extents, strict=True):
        # Threads of a summed axis start within its period, but go on to its end.
        ragged, end = extent % (tile.size * tile.spacing) > 0, span.size if transposed else span.windows
        found.append(Axis(span.at_run_time(), tile, RuntimeArg(end), ragged))
    return (*found[:-1], found[-1]._replace(vector=vector))


def _correlations(
    problem: Problem,
    choices: Choices,
    machine: Machine,
    axes: tuple[Axis, ...],
    vector: int,
    arrays: dict[str, Array],
) -> Correlations:
    parts = runs(problem, choices.tiles)
    alone = "logits" in arrays and choices.block_parts < parts
    periods = (*problem.batch_periods, *problem.periods)
    ends = (*problem.batch, *(each.windows for each in problem.spans))
    rounds, rest = divmod(problem.channels, choices.channels)
    # Eight 16-byte loads fill the banks. Records whose size has a factor in common with that would collide.
    rotates = machine.is_gpu and problem.leading.is_interleaved and vector == choices.channels and not rest
    return Correlations(
        grid=_grid(problem, choices, machine, 1 if alone else parts),
        axes=axes,
        channels=problem.channels,
        unroll=choices.channels,
        rotations=math.gcd(rounds, 8) if rotates and rounds else 1,
        groups=RuntimeArg(problem.groups),
        pad_mode=problem.pad_mode,
        scale=problem.scale,
        summed=tuple(
            None if a == b else (RuntimeArg(a), RuntimeArg(b)) for a, b in zip(periods, ends, strict=True)
        ),
        by_records=choices.by_records,
        **{role: arrays.get(role) for role in ("image", "outputs", "weights", "logits", "probabilities")},
    )


def _array(slot: int, operand: Operand, vector: int, machine: Machine) -> Array:
    def strides(*each: int) -> tuple[Multiple, ...]:
        return tuple(machine.stride(stride, operand.dtype.itemsize, vector) for stride in each)

    dtype, _, batch, group, inner, spatial, phase = operand
    between_groups, within_group = strides(group, inner)
    planes = strides(*batch), between_groups, within_group
    return Array(slot, dtype, *planes, strides(*spatial), strides(*phase), vector)
