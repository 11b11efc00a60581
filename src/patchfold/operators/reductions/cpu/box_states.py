"""Cheaper keys for a box's minimum or maximum of floats, which converts each element several times."""

from patchfold.codegen.cpu.builder import VectorBuilder
from patchfold.codegen.values import Condition, Value
from patchfold.core import dtypes
from patchfold.operators.reductions.cpu.elementwise import NARROWEST
from patchfold.operators.reductions.problem import Reduction
from patchfold.operators.reductions.states import INFINITIES, State, States


def box_states(b: VectorBuilder, reduction: Reduction) -> States:
    spreads_nan = not dtypes.is_integer(reduction.source) and not reduction.skips_nan
    return (_LateNan if spreads_nan and reduction.name in ("min", "max") else States)(b, reduction, NARROWEST)


class _LateNan(States):
    """Every NaN takes the sign that wins, which costs nothing. Only a result is made the one NaN."""

    def _key(self, bits: Value) -> tuple[Value, Condition]:
        signed, infinity = bits.to(self.kind), INFINITIES[self.reduction.source.name]
        is_negative = signed <= self.lowest + infinity if self.reduction.name == "max" else bits > infinity
        return (signed & self.highest) ^ -is_negative.to(self.kind), False

    def finished(self, state: State) -> Value:
        key, infinity = state[0], INFINITIES[self.reduction.source.name]
        is_nan = key > infinity if self.reduction.name == "max" else key < ~infinity
        return self.element(self.b.select(is_nan, self.nan, key))
