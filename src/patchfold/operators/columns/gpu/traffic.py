"""Estimate a thread mapping's memory traffic and instruction counts, the inputs of the cost model."""

import math
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias, cast

from patchfold.codegen.gpu.mapping import ThreadMapping
from patchfold.codegen.loops import Loop
from patchfold.core.tiles import cut_up
from patchfold.operators.columns import loops
from patchfold.operators.columns.gpu.kernels.fold import UNROLLED_ROUNDS
from patchfold.operators.columns.gpu.thread_mapping import load_width, looped_axes
from patchfold.operators.columns.gpu.tuning import BURST, LINE, SECTOR, WARP, Choices
from patchfold.operators.columns.problem import Problem

_RESIDENT_THREADS = 132 * 2048  # that an H100 runs at once: one wave
# The L2 cache keeps the input for a second use while about this much traffic passes.
_L2_REUSE_BYTES = 16 * 2**20
# In additions and searches: a conversion to 64 bits, and a thread's start.
_WIDENING, _STARTING = 4, 9

_Box: TypeAlias = list[tuple[float, float]]  # of (count, stride)


class Memory(NamedTuple):
    """Memory traffic, summed over a launch."""

    least_bytes: float  # that any kernel must move
    dram_bytes: float  # that this one reads
    l2_lines: float  # loaded from the L2 cache
    evicted_sectors: float  # loaded while the L1 cache is too crowded to keep them
    l1_lines: float  # loaded from the L1 cache
    written_lines: float
    end_stores: float  # of single elements, at the ends of shifted rows
    end_lines: float
    exchanged_words: float  # through shared memory


class Instructions(NamedTuple):
    """Warp-level instructions and stalls, summed over a launch."""

    guarded_loads: float  # predicated on a plane's bounds
    index_steps: float  # a digit decoded, or a step of finding an axis's taps
    iterations: float  # of loops, and their starts
    weight_loads: float
    stalls: float  # times that a warp waits for memory
    held_loads: float  # registers that wait for a load, and so lower occupancy
    held_sums: float  # accumulators, likewise
    looped_values: float  # that are converted and added in a loop, and so cannot be loaded ahead


class _Range(NamedTuple):
    """Some evenly spaced coordinates of the result."""

    loop: Loop
    number: float
    scale: int


def count(problem: Problem, mapping: ThreadMapping, choices: Choices) -> dict[str, float]:
    counter = _Counter(problem, mapping, choices)
    waves = counter.threads / _RESIDENT_THREADS
    return counter.memory()._asdict() | counter.instructions()._asdict() | {"waves": waves}


def cycles(units: Iterable[Mapping[str, float]], counts: Mapping[str, float]) -> float:
    """Given each hardware unit's cycles per count. Units work in parallel, so the slowest counts most."""
    return math.cbrt(sum(sum(counts[name] * each for name, each in unit.items()) ** 3 for unit in units))


class _Counter:
    def __init__(self, problem: Problem, mapping: ThreadMapping, choices: Choices) -> None:
        self.problem, self.mapping, self.block = problem, mapping, choices.block
        self.folds, self.threads = problem.folds, cast("int", mapping.threads)
        sizes = problem.image.dtype.itemsize, problem.cols.dtype.itemsize
        self.read_size, self.written_size = sizes[::-1] if self.folds else sizes
        self.load_width = load_width(problem, mapping) if self.folds else 1
        self.looped = looped_axes(problem, choices) if self.folds else 0
        self.rotates = choices.rotates and self.looped < len(problem.spans)
        self.step = choices.exchange.step if choices.exchange else 1
        self.warp, self.warps = self._box(WARP), self.threads / WARP
        self.taps, self.rounds = self._taps()
        self.loads = self.warps * self.taps * (mapping.width // self.load_width) * mapping.repeat
        self.loaded_size = self.read_size * self.load_width

    def memory(self) -> Memory:
        problem, mapping, loaded = self.problem, self.mapping, self._one_load()
        # Lanes whose tap does not land load nothing.
        landing = WARP * (problem.cols_elements / (problem.image_elements * self.taps) if self.folds else 1)
        sectors, lines = (min(landing, _units(loaded, self.loaded_size, unit)) for unit in (SECTOR, LINE))
        l2_lines = self._fetched(self.block, LINE)
        # The cache has about a line for each thread.
        crowding = (l2_lines / self.threads / max(self.rounds, 1)) ** 2
        remembered = self.threads * _L2_REUSE_BYTES / (problem.image_bytes + problem.cols_bytes)
        storing, stores = self._storing(), self.warps * mapping.repeat
        written_lines, ends = stores * self._lines_of(storing), mapping.width * self._share_at_ends(storing)
        return Memory(
            least_bytes=problem.cols_bytes
            + (problem.image_bytes if self.folds else min(problem.image_bytes, problem.cols_bytes)),
            dram_bytes=self._fetched(remembered, BURST) * BURST,
            l2_lines=l2_lines,
            evicted_sectors=self.loads * sectors * crowding / (crowding + 1),
            l1_lines=self.loads * lines,
            written_lines=written_lines,
            end_stores=stores * ends,
            end_lines=written_lines * ends,
            exchanged_words=self.warps * mapping.exchanged_words(self.written_size) * mapping.exchanges,
        )

    def instructions(self) -> Instructions:
        problem, mapping, warps, rounds = self.problem, self.mapping, self.warps, self.rounds
        apart, arithmetic = mapping.positions(len(problem.spans)), problem.arithmetic
        doubles = arithmetic is not None and arithmetic.accumulator.itemsize == 8
        turns = self.rotates and arithmetic is not None and arithmetic.accumulator.kind == "f"
        own, each = mapping.width * mapping.repeat, 1 + turns + _WIDENING * (doubles and self.read_size < 8)
        serial = mapping.positions(self.looped) if problem.pad_mode == "constant" or not self.folds else apart
        together = min(rounds, UNROLLED_ROUNDS) if self.looped == len(problem.spans) else 1
        stalls = warps * rounds / together * serial
        return Instructions(
            guarded_loads=self.loads * any(limit.loop.role == "plane" for limit in mapping.limits),
            index_steps=warps * self._index_steps(apart),
            iterations=warps * (self.looped + rounds * bool(self.looped)) * serial,
            weight_loads=warps * self.taps * apart * (problem.weights is not None),
            stalls=stalls,
            held_loads=self.loads * serial * max(1, self.loaded_size / 4),
            held_sums=stalls * own * (1 + doubles),
            looped_values=warps * self.taps * own * bool(self.looped) * each,
        )

    def _lines_of(self, storing: list[_Range]) -> float:
        stride = loops.image_stride if self.folds else loops.cols_stride
        stored: _Box = [(each.number, each.scale * stride(self.problem, each.loop)) for each in storing]
        return _units(stored, self.written_size * self.mapping.width, LINE)

    def _share_at_ends(self, storing: list[_Range]) -> float:
        """Of the warps, those that store the end of a shifted row."""
        along, width = self.mapping.along, self.mapping.width
        if along is None or self.mapping.phase is None:
            return 0
        reach = max((each.number * each.scale for each in storing if each.loop == along.loop), default=width)
        return min(1, (reach + width) / loops.count_of(self.problem, along.loop))

    def _index_steps(self, apart: int) -> float:
        decodings = self.mapping.width if self.mapping.along is None else 1
        starting = _STARTING * (3 if self.mapping.exchanges else 1)
        each_axis = (3 if self.folds else 1) * (1 if self.problem.pad_mode == "constant" else 2)
        axes = len(self.problem.spans) * decodings + apart - 1
        return starting + len(self.mapping.digits) * (decodings + self.mapping.exchanges) + axes * each_axis

    def _taps(self) -> tuple[float, float]:
        """How many taps a result tries, and in how many rounds of loops."""
        axes = [span.axis for span in self.problem.spans] if self.folds else []
        rounds = unrolled = 1.0
        for dim, axis in enumerate(axes):
            loop, common = Loop("element", dim), math.gcd(axis.stride, axis.dilation)
            spanned = math.prod(each.number for each in self.warp if each.loop == loop)
            if dim < self.looped:  # A warp goes round as often as the busiest of its lanes.
                rounds *= min(axis.most_taps, axis.windows, spanned * axis.kernel * axis.windows / axis.reach)
            else:
                unrolled *= axis.most_taps
            if self.problem.pad_mode != "constant":  # It goes round again if any of them has a mirror.
                rounds *= 1 + axis.padded * min(1, (axis.before + axis.overhang + spanned) / axis.size)
            elif self.mapping.multiple(loop) % common == 0:  # The cells between are left out.
                unrolled /= common
        return rounds * unrolled, rounds

    def _storing(self) -> list[_Range]:
        """What a warp stores at once."""
        if not self.mapping.exchanges:
            return self.warp
        lanes, *_ = self.warp
        rows = self.block / lanes.number
        return [*self._box(min(WARP, rows), skipped=1), lanes._replace(number=WARP / rows)]

    def _box(self, threads: float, skipped: int = 0) -> list[_Range]:
        """Where so many consecutive threads have their first result."""
        box, step = [], float(self.mapping.width if self.mapping.along is None else 1)
        for loop, radix, scale in self.mapping.digits[skipped:]:
            size = cast("int", radix.number) if radix else math.inf
            number = min(threads, max(1, size / step))
            box.append(_Range(loop, number, round(abs(cast("int", scale)) * step)))
            threads, step = threads / number, max(1, step / size)
        return [each for each in box if each.number > 1]

    def _one_load(self) -> _Box:
        """What a warp loads at once."""
        problem, stride = self.problem, loops.cols_stride if self.folds else loops.image_stride
        box: _Box = []
        for loop, number, scale in self.warp:
            if loop.role != "element":
                box.append((number, scale * stride(problem, loop)))
                continue
            span = problem.spans[loop.dim]
            rotated = self.rotates and loop.dim == len(problem.spans) - 1
            # Neighbours go through the taps of one window, and of a few at once if those are dilated.
            windows = min(number, span.axis.dilation) if rotated else 1
            turn = span.axis.most_taps if rotated else 1
            common = math.gcd(scale, span.axis.stride * turn)
            taps = min(number / windows, span.axis.stride * turn / common)
            box += [(taps, common * span.tap), (number / taps, scale // common * turn * span.window)]
        return box

    def _fetched(self, threads: float, unit: int) -> float:
        """The units of memory that are read, if so many threads share what they fetch."""
        problem, mapping, threads = self.problem, self.mapping, min(threads, self.threads)
        own = [(mapping.along or mapping.digits[0], mapping.width), (mapping.repeated, mapping.repeat)]
        reaches = [(each.loop, each.number * each.scale) for each in self._box(threads)]
        spans: dict[Loop, float] = {}
        for loop, reach in [*reaches, *((step.loop, number) for step, number in own if step)]:
            spans[loop] = min(max(spans.get(loop, 1), reach), loops.count_of(problem, loop))
        box: _Box = (
            self._entries(spans, self._share_of_phases(threads))
            if self.folds
            else [(n, loops.image_stride(problem, x)) for x, n in spans.items()]
        )
        return _units(box, self.read_size, unit) * self.threads / threads

    def _share_of_phases(self, threads: float) -> float:
        """Of the last axis's stride, if the first digit steps from window to window."""
        if self.step == 1:
            return 1
        first, *rest = self._box(threads)
        phases = next((each.number for each in rest if each.loop == first.loop), 1)
        own = first.scale / self.step  # that each thread does
        return min(1, phases * own / self.step)

    def _entries(self, spans: dict[Loop, float], phases: float) -> _Box:
        """Those that land on a box of the image."""
        box: _Box = [(n, self.problem.planes[x.dim].cols) for x, n in spans.items() if x.role == "plane"]
        for dim, span in enumerate(self.problem.spans):
            own = spans.get(Loop("element", dim), 1) / span.axis.stride
            halo = max(0, span.axis.extent / span.axis.stride - 1) * (abs(span.tap) < abs(span.window))
            windows = max(1, min(own + halo, span.axis.windows))
            taps = (
                span.axis.kernel * min(1, own / windows) * (phases if span is self.problem.spans[-1] else 1)
            )
            box += [(windows, span.window), (taps, span.tap)]
        return box


def _units(box: _Box, size: int, unit: int) -> float:
    """The lines or sectors that a box of aligned accesses of ``size`` bytes touches, on average."""
    piece, pieces = cut_up(box, size, unit - size)
    return pieces * (1 + (piece - size) / unit)
