"""Emit what happens to a tile's weights in scratch: masking the padding, a softmax, and a clamp's shifts."""

from collections.abc import Iterator, Sequence

from patchfold.codegen.cpu.frame import Piece
from patchfold.codegen.values import Condition, Index, Value, every
from patchfold.operators.weighted.cpu.layout import Block
from patchfold.operators.weighted.cpu.staging import Scratch, Site
from patchfold.operators.weighted.kernels.softmax import Summary, bounded


def _taps(s: Scratch) -> Iterator[tuple[Index, ...]]:
    """Loop over a window's slots and columns."""
    for *outer, last in s.b.nest([cut.span.kernel for cut in s.plan.cuts]):
        yield *outer, last + s.plan.first_column


def _lane_numbers(s: Scratch, first: Index) -> Value:
    kind = s.kind._replace(family="int")
    return s.b.lane_numbers(kind, s.lanes) + s.b.value(first).to(kind)


def _below(s: Scratch, lane: Index, stop: Index) -> Value:
    numbers = _lane_numbers(s, lane)
    return numbers < s.b.value(stop).to(numbers.kind)


def mask_padding(s: Scratch, site: Site, block: Block, value: float) -> None:
    """Give that value to each tap on padding that repeats no element."""
    b, plan, span, last = s.b, s.plan, s.plan.last, site.pieces[-1]
    if plan.repeats or not any(cut.span.padded for cut in plan.cuts):
        return
    lanes = last.size * span.upsample
    for column in b.loop(0, span.kernel):
        borders = (
            b.ceil_div(edge + span.before - column * span.dilation, span.stride) for edge in (0, span.size)
        )
        first, stop = (
            b.minimum(b.maximum(each - last.start, 0), last.size) * span.upsample for each in borders
        )
        for row in s.target_rows(site):
            for taps in b.nest([cut.span.kernel for cut in plan.cuts[:-1]]):
                start, address = (
                    b.select(_is_inside(s, site, row, taps), b.value(first), lanes),
                    s.at(block, *row, *taps, column),
                )
                for lane in b.loop(0, start, s.lanes):
                    b.store(
                        address + lane * s.size,
                        b.select(_below(s, lane, start), value, s.load(address + lane * s.size)),
                    )
                for lane in b.loop(
                    b.select(b.value(stop) < lanes, b.value(stop) // s.lanes * s.lanes, lanes), lanes, s.lanes
                ):
                    b.store(
                        address + lane * s.size,
                        b.select(_below(s, lane, stop), s.load(address + lane * s.size), value),
                    )


def _is_inside(s: Scratch, site: Site, row: Sequence[Index], taps: Sequence[Index]) -> Condition:
    per_axis = zip((cut.span for cut in s.plan.cuts), site.pieces, row, taps, strict=False)
    return every(
        s.b.within(
            (piece.start + at // span.upsample) * span.stride + tap * span.dilation - span.before, span.size
        )
        for span, piece, at, tap in per_axis
    )


def softmax(s: Scratch, site: Site, logits: Block, correlations: Block | None = None) -> None:
    """In place. The correlations pass through it, and become the logits' gradient."""
    b = s.b
    for row in s.target_rows(site):
        for lane in s.vectors(site):
            top, total, moment = (
                b.variable(Summary.empty(b, s.zero).top),
                b.variable(s.zero),
                b.variable(s.zero),
            )
            for tap in _taps(s):
                top.set(b.larger(s.load(s.at(logits, *row, *tap, lane)), top.get()))
            top.set(bounded(b, top.get()))
            for tap in _taps(s):
                address = s.at(logits, *row, *tap, lane)
                b.store(address, power := b.exp(bounded(b, s.load(address)) - top.get()))
                total.set(total.get() + power)
                if correlations:
                    moment.set(b.fma(power, s.load(s.at(correlations, *row, *tap, lane)), moment.get()))
            reciprocal = Summary(top.get(), total.get()).reciprocal(b)
            mean = moment.get() * reciprocal
            for tap in _taps(s):
                address = s.at(logits, *row, *tap, lane)
                b.store(address, share := s.load(address) * reciprocal)
                if correlations:
                    address = s.at(correlations, *row, *tap, lane)
                    b.store(address, share * (s.load(address) - mean))


def add_to(s: Scratch, site: Site, totals: Block, terms: Block) -> None:
    b = s.b
    for row in s.target_rows(site):
        for tap in _taps(s):
            for lane in s.vectors(site):
                exists, address = (
                    _below(s, lane, site.pieces[-1].size * s.plan.last.upsample),
                    s.at(totals, *row, *tap, lane),
                )
                b.store(address, s.load(address) + b.select(exists, s.load(s.at(terms, *row, *tap, lane)), 0))


def _own_tap(s: Scratch, window: Index) -> Index:
    """Of a clamped window, the tap that lies on its own element."""
    b, span = s.b, s.plan.last
    window = b.minimum(b.maximum(window, 0), span.size - 1)
    from_end = span.kernel - 1 - (span.size - 1 - window) // span.dilation
    return b.maximum(b.minimum(window // span.dilation, span.kernel // 2), from_end)


def note_own_taps(s: Scratch, windows: Piece) -> None:
    b, upsample = s.b, s.plan.last.upsample
    for lane in b.loop(0, windows.size * upsample):
        tap = b.value(_own_tap(s, windows.start + lane // upsample))
        b.store(s.at(s.layout.own_taps, 0, lane), tap.to(s.kind._replace(family="int")))


def uses_column(s: Scratch, lane: Index, column: Index) -> Condition:
    """For a vector of windows."""
    if not s.plan.last.clamped:
        return True
    kind, kernel = s.kind._replace(family="uint"), s.plan.last.kernel
    return (
        s.b.load(s.at(s.layout.own_taps, 0, lane), kind, s.lanes) + s.b.value(column - (kernel - 1)).to(kind)
        < kernel
    )


def live_columns(s: Scratch, site: Site, lane: Index) -> tuple[Index, Index]:
    """The range of those that a vector of targets may use."""
    b, plan, span = s.b, s.plan, s.plan.last
    if not span.clamped:
        return 0, plan.columns
    first = b.value(site.pieces[-1].start + lane // span.upsample - plan.before * plan.transposed)
    border = span.kernel * span.dilation if plan.transposed else span.kernel // 2 * span.dilation
    near_start, near_end = first < border, first + s.lanes > span.size - border
    return b.select(near_end, 0, b.value(plan.first_column)), b.select(
        near_start, plan.columns, b.value(plan.first_column + span.kernel)
    )


def shift_moved_windows(s: Scratch, site: Site, windows: Piece, back: bool = False) -> None:
    """Move the weights of clamped windows to the columns of their elements; or from there."""
    b, plan, span, block = s.b, s.plan, s.plan.last, s.layout.weights
    for lane in b.loop(0, windows.size * span.upsample):
        distance = b.value(span.kernel // 2 - _own_tap(s, windows.start + lane // span.upsample))
        with b.when(distance.differs(0)):
            for row in s.target_rows(site):
                for taps in b.nest(s.layout.slots):
                    usual = s.at(block, *row, *taps, plan.first_column, lane)
                    source, target = (usual + distance * block.strides[-2], usual)[:: 1 if back else -1]
                    numbers = [b.load(source + tap * block.strides[-2], s.kind) for tap in range(span.kernel)]
                    for tap, number in enumerate(numbers):
                        b.store(target + tap * block.strides[-2], number)
