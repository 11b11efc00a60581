"""Indices that keep their compile-time parts apart: ``variable·scale + constant``.

Offsets with the same variable share a pointer, and their constants become immediates. The scale shows when
an access is aligned.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from patchfold.codegen.values import Index, Value


class Multiple(NamedTuple):
    """In a schedule: a number that may arrive at run time, but is known to be a multiple of ``unit``."""

    number: Index  # of units
    unit: int


@dataclass(frozen=True, slots=True)
class Affine:
    variable: Value | None = None
    scale: int = 0
    constant: int = 0

    @staticmethod
    def of(number: "Term") -> "Affine":
        if isinstance(number, Affine):
            return number
        if isinstance(number, Multiple):
            return Affine.of(number.number) * number.unit
        return Affine(number, 1) if isinstance(number, Value) else Affine(constant=number)

    @property
    def value(self) -> Index:
        return self.constant if self.variable is None else self.variable * self.scale + self.constant

    def __add__(self, term: "Term") -> "Affine":
        other = Affine.of(term)
        constant = self.constant + other.constant
        if self.variable is None or other.variable is None:
            varying = other if self.variable is None else self
            return Affine(varying.variable, varying.scale, constant)
        scale = math.gcd(self.scale, other.scale)
        variable = self.variable * (self.scale // scale) + other.variable * (other.scale // scale)
        return Affine(variable, scale, constant)

    def __sub__(self, term: "Term") -> "Affine":
        return self + Affine.of(term) * -1

    def __mul__(self, term: "Term") -> "Affine":
        other = Affine.of(term)
        if other.variable is None:
            factor = other.constant
            return Affine(self.variable, self.scale * factor, self.constant * factor) if factor else Affine()
        if self.variable is None:
            return other * self
        assert not other.constant
        unit = math.gcd(self.scale, self.constant)
        return Affine(self.in_units(unit)[0].value * other.variable, unit * other.scale)

    def in_units(self, unit: int) -> tuple["Affine", int]:
        """Python's `divmod`, by a factor of the scale."""
        assert self.scale % unit == 0
        return Affine(self.variable, self.scale // unit, self.constant // unit), self.constant % unit


Term = Affine | Multiple | Value | int
