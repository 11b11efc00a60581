"""Add up the partial sums of a summed correlation: one result to a thread."""

from typing import Any, NamedTuple

from patchfold.codegen.affine import Affine
from patchfold.codegen.gpu.mapping import Divisor
from patchfold.codegen.values import Index, Value, dot
from patchfold.operators.weighted.kernels.arrays import Array, Memory, Store, Sum, zero_of


class Totals(NamedTuple):
    terms: Array
    total: Array
    block: int
    results: Index
    kept: tuple[tuple[Divisor, Index, Index], ...]  # innermost first: a count, and its stride in each array
    counts: tuple[Index, ...]  # of the summed dimensions
    strides: tuple[Index, ...]

    def emit(self, memory: Memory, block: Value, lane: Index) -> None:
        b: Any = memory.b
        rest = block * self.block + lane
        with b.when(rest < self.results):
            source, target = Affine(), Affine()
            for divisor, between_terms, between_results in self.kept:
                rest, at = divisor.divide(b, rest)
                source, target = source + at * between_terms, target + at * between_results
            total = Sum(b, zero_of(b, self.terms.dtype))
            for indices in b.nest(self.counts):
                term = memory.load(self.terms, source + dot(indices, self.strides))
                total.set(tuple(old + new for old, new in zip(total.get(), term, strict=True)))
            memory.store(self.total, [Store(target, total.get(), True)])
