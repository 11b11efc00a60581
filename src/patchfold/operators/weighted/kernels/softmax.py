"""Emit a softmax that sees its logits a few at a time (Milakov and Gimelshein, 2018)."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from patchfold.codegen.values import Builder, Value


def bounded(b: Builder, logit: Value) -> Value:
    """+inf, as a sum of halves may be, counts as the largest float. Less itself, it would be NaN."""
    return b.at_most(logit, _largest(logit))


def _largest(like: Value) -> float:
    return float(np.finfo(f"f{like.kind.bits // 8}").max)


class Summary(NamedTuple):
    """Of the logits so far. Sums of their powers, e^(logit - top), must be rescaled when the top rises."""

    top: Value
    total: Value

    @staticmethod
    def empty(b: Builder, zero: Value) -> "Summary":
        """The lowest float, and not -inf: subtracted from a masked logit, that would give NaN."""
        return Summary(b.value(-_largest(zero), zero), zero)

    def extended(self, b: Builder, logits: Sequence[Value]) -> tuple["Summary", Value, list[Value]]:
        """Also the factor for earlier sums, and the powers of these logits."""
        top = self.top
        for logit in logits:
            top = b.larger(logit, top)
        factor, powers = b.exp(self.top - top), [b.exp(logit - top) for logit in logits]
        return Summary(top, sum(powers, self.total * factor)), factor, powers

    def reciprocal(self, b: Builder) -> Value:
        """Of the total; 0 if every tap is masked."""
        return b.divide_unless(self.total.equals(0), b.value(1, self.total), self.total)
