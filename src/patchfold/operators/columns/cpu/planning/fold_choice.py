"""Try the col2im schedules, from the most specialised to `FoldTiles`, and split off padded borders."""

import math

from patchfold.codegen.cpu.frame import CpuJob
from patchfold.codegen.cpu.target import Target
from patchfold.core.geometry import Axis
from patchfold.operators.columns.cpu.planning import elementwise, fold_blocks, fold_tiles
from patchfold.operators.columns.cpu.planning.tuning import Tuning, ruled_out
from patchfold.operators.columns.folding import FoldTypes
from patchfold.operators.columns.narrowing import as_bit_copy, narrowed, with_int16_sums, with_mean_as_shift
from patchfold.operators.columns.problem import Problem

# Windows. A small problem with longer rows gains too little from FoldDirect to repay compiling it.
_SHORT_ROW = 24


def plan(problem: Problem, target: Target, tuning: Tuning) -> list[tuple[Problem, CpuJob]]:
    classic = {f'algorithm="{problem.algorithm}" asks for a classic kernel': problem.algorithm != "auto"}
    if ruled_out("FoldTiles", classic) or tuning.elementwise:
        planner = elementwise.scatter if problem.algorithm == "scatter" else elementwise.fold
        return [(problem, planner(problem))]
    problem = narrowed(problem, divides_exactly=True)
    return (_fold if problem.pad_mode == "constant" else _fold_mirrored)(problem, target, tuning)


def _fold(problem: Problem, target: Target, tuning: Tuning) -> list[tuple[Problem, CpuJob]]:
    """With constant padding."""
    problem = with_mean_as_shift(with_int16_sums(as_bit_copy(problem)))
    if ruled_out("FoldTiles", {"exact sums need more than 64 bits": FoldTypes.of(problem).two_words}):
        return [(problem, elementwise.fold(problem))]
    if blocks := fold_blocks.plan(problem, tuning):
        return [(problem, blocks)]
    if not tuning.is_too_small(problem, "FoldDirect", _SHORT_ROW):
        from patchfold.operators.columns.cpu.planning import fold_direct

        if direct := fold_direct.plan(problem, target, tuning):
            return [(problem, direct)]
    if not tuning.is_too_small(problem, "FoldPhases"):
        from patchfold.operators.columns.cpu.planning import fold_phases

        if wide := fold_phases.plan(problem, target, tuning):
            return [(problem, wide)]
    return [(problem, fold_tiles.plan(problem, target, tuning))]


def _fold_mirrored(problem: Problem, target: Target, tuning: Tuning) -> list[tuple[Problem, CpuJob]]:
    """Thin borders go an element at a time, and leave the interior to the faster constant padding."""
    from patchfold.operators.columns.cpu.planning import fold_mirrors

    interior = [_unmirrored(span.axis, problem.pad_mode) for span in problem.spans]
    inside = math.prod(len(kept) / span.axis.size for kept, span in zip(interior, problem.spans, strict=True))
    entries = (1 - inside) * max(1, problem.cols_elements / problem.image_elements)
    thin = {"the border is thin enough to sum an element at a time": entries <= tuning.thin_border}
    if not ruled_out("FoldMirrors", thin) and (whole := fold_mirrors.plan(problem, target, tuning)):
        return [(problem, whole)]
    if not all(interior):
        return [(problem, elementwise.fold(problem))]
    borders = [(problem, elementwise.fold(problem, box)) for box in _around(problem, interior)]
    return [*_fold(_cropped(problem, interior), target, tuning), *borders]


def _unmirrored(axis: Axis, pad_mode: str) -> range:
    """The elements that no cell of the padding repeats."""
    sides = axis.before, max(axis.overhang, 0)
    if pad_mode == "wrap":
        first, last = sides[::-1]
    elif pad_mode == "edge":
        first, last = (min(side, 1) for side in sides)
    else:
        first, last = (side + (side > 0 and pad_mode == "reflect") for side in sides)
    return range(first, axis.size - last)


def _cropped(problem: Problem, box: list[range]) -> Problem:
    """The problem of a box of the image, to which all the rest is constant padding."""
    for dim, kept in enumerate(box):
        axis = problem.spans[dim].axis
        problem = problem.part(dim, kept, range(axis.windows), range(axis.kernel))
    return problem._replace(pad_mode="constant")


def _around(problem: Problem, interior: list[range]) -> list[list[range]]:
    """Disjoint boxes that cover the image but for its interior."""
    whole = [range(span.axis.size) for span in problem.spans]
    return [
        [*interior[:dim], side, *whole[dim + 1 :]]
        for dim, kept in enumerate(interior)
        for side in (whole[dim][: kept.start], whole[dim][kept.stop :])
        if side
    ]
