"""Emit one result straight from the image, for windows that span more than a tile can hold."""

from collections.abc import Callable, Sequence

from patchfold.codegen.values import Condition, Index, Value, dot, every, unravel
from patchfold.operators.reductions import tiles
from patchfold.operators.reductions.problem import Problem
from patchfold.operators.reductions.states import State, States
from patchfold.operators.reductions.windows import Windows


def reduce_one(
    states: States, problem: Problem, number: Index, load: Callable[[Index, Condition], Value]
) -> tuple[Index, Value]:
    """Its offset and its bits. ``load`` gives the pad value's bits unless its condition holds."""
    dimensions, first = [*problem.outer, *problem.inner], len(problem.outer)
    indices = unravel(number, [each.windows for each in dimensions])

    def read(taps: Sequence[Index]) -> State:
        found = [
            tiles.element(states.b, problem, each, at * each.stride - each.before + tap * each.step)
            for each, at, tap in zip(
                problem.inner, indices[first:], [*taps, *[0] * len(indices)], strict=False
            )
        ]
        elements, inside = [at for at, _ in found], every(is_in for _, is_in in found)
        bits = load(dot([*indices[:first], *elements], (each.source for each in dimensions)), inside)
        return states.of_tap(bits, inside, tiles.index_of(problem, elements))

    (bits,) = Windows(states, problem.inner, lambda condition: condition).strip(read, 0, 1, False)
    return dot(indices, (each.result for each in dimensions)), bits
