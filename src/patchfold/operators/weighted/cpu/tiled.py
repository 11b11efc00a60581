"""The CPU's kernels. An item moves a tile into scratch, multiplies in registers, and moves the result out.

Only the moves know an array's type, strides and channel order, so one loop of multiply-adds serves them all.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.cpu.frame import Frame, Piece
from patchfold.codegen.loops import Loop
from patchfold.codegen.values import Index
from patchfold.operators.weighted.cpu import products, repeats, weight_rows
from patchfold.operators.weighted.cpu.layout import Plan
from patchfold.operators.weighted.cpu.staging import Scratch, Site

CHUNK, GROUP = Loop("chunk", 0), Loop("group", 0)


class Tiled(NamedTuple):
    plan: Plan

    def emit(self, b: VectorBuilder, frame: Frame) -> None:
        plan, s = self.plan, Scratch(b, frame, self.plan)
        # Spare lanes and rows are computed too. What another kernel left there could be slow subnormals.
        s.clear(frame.scratch, 0, s.layout.bytes // s.size)
        staged = b.variable(b.value(-1))  # the site whose weights are in scratch
        for item in frame.claimed(b):
            digits, rest = {}, item
            for loop, count in plan.digits:
                digits[loop], rest = rest % count, rest // count
            site = _site(s, digits)
            if plan.kind == "correlation":
                _correlation(s, site)
                continue
            channels, number = (
                _chunk(s, digits[CHUNK] * plan.chunk),
                b.value(item // dict(plan.digits)[CHUNK]),
            )
            if plan.transposed and plan.repeats:
                repeats.transpose(s, site, channels)
                continue
            with b.when(number.differs(staged.get())):
                (_stage_reaching_weights if plan.transposed else _stage_weights)(s, site)
                staged.set(number)
            (_transpose if plan.transposed else _conv)(s, site, channels)


def _site(s: Scratch, digits: dict[Loop, Index]) -> Site:
    pieces = []
    for dim, cut in enumerate(s.plan.cuts):
        first, stop = s.plan.domain(dim)
        start = first + digits[Loop("tile", dim)] * cut.length
        pieces.append(Piece(start, s.b.minimum(cut.length, stop - start)))
    return Site([digits[Loop("batch", dim)] for dim in range(len(s.plan.batch))], digits[GROUP], pieces)


def _chunk(s: Scratch, first: Index) -> Piece:
    plan = s.plan
    is_full = isinstance(plan.channels, int) and plan.channels % plan.chunk == 0
    return Piece(first, plan.chunk if is_full else s.b.minimum(plan.chunk, plan.channels - first))


def _stage_weights(s: Scratch, site: Site) -> None:
    plan, block = s.plan, s.layout.weights
    s.weights(site, "weights", block, inward=True)
    if not plan.softmax or plan.pad_mode == "ignore":
        weight_rows.mask_padding(s, site, block, -math.inf if plan.softmax else 0)
    if plan.softmax:
        weight_rows.softmax(s, site, block)
    _follow_clamp(s, site, site.pieces[-1])


def _stage_reaching_weights(s: Scratch, site: Site) -> None:
    s.reaching_weights_in(site)
    _follow_clamp(s, site, s.sources(site)[-1])


def _follow_clamp(s: Scratch, site: Site, windows: Piece) -> None:
    if s.plan.last.clamped:
        weight_rows.note_own_taps(s, windows)
        weight_rows.shift_moved_windows(s, site, windows)


def _conv(s: Scratch, site: Site, channels: Piece) -> None:
    s.image_in(site, channels)
    products.window_sums(s, site, channels.size)
    s.outputs(site, channels, inward=False)


def _transpose(s: Scratch, site: Site, channels: Piece) -> None:
    s.outputs(site, channels, inward=True)
    products.window_sums(s, site, channels.size)
    for row in s.target_rows(site):
        s.image_out(site, channels, row, *s.gathered(site, channels.size, row))


def _correlation(s: Scratch, site: Site) -> None:
    plan, layout = s.plan, s.layout
    if plan.summed:
        s.clear_block(layout.second)
        for each in _summed_sites(s, site):
            _correlate(s, each)
            weight_rows.add_to(s, each, layout.second, layout.weights)
        s.weights(site, "weights", layout.second, inward=False)
        return
    has_gradient = "weights" in s.arrays
    if has_gradient:
        _correlate(s, site)
    if "logits" in s.arrays:
        s.weights(site, "logits", layout.second, inward=True)
        if plan.pad_mode == "ignore":
            weight_rows.mask_padding(s, site, layout.second, -math.inf)
        weight_rows.softmax(s, site, layout.second, layout.weights if has_gradient else None)
    for role, block in (("weights", layout.weights), ("probabilities", layout.second)):
        if role in s.arrays:
            s.weights(site, role, block, inward=False)


def _correlate(s: Scratch, site: Site) -> None:
    plan = s.plan
    for first in s.b.loop(0, plan.channels, plan.chunk, unroll=1):
        channels = _chunk(s, first)
        s.image_in(site, channels)
        s.outputs(site, channels, inward=True)
        products.correlations(s, site, channels.size, adds=first > 0)
    if plan.last.clamped:
        weight_rows.shift_moved_windows(s, site, site.pieces[-1], back=True)
    weight_rows.mask_padding(s, site, s.layout.weights, 0)


def _summed_sites(s: Scratch, site: Site) -> Iterator[Site]:
    b, plan = s.b, s.plan
    firsts = [*site.batch, *(piece.start for piece in site.pieces)]
    loops = [*plan.batch, *((cut.period, cut.span.windows) for cut in plan.cuts)]
    for rounds in b.nest(
        [b.ceil_div(end - first, period) for first, (period, end) in zip(firsts, loops, strict=True)]
    ):
        starts = [first + at * period for first, at, (period, _) in zip(firsts, rounds, loops, strict=True)]
        spatial = zip(starts[len(site.batch) :], site.pieces, plan.cuts, strict=True)
        pieces = [
            Piece(start, b.minimum(piece.size, cut.span.windows - start)) for start, piece, cut in spatial
        ]
        yield Site(starts[: len(site.batch)], site.group, pieces)
