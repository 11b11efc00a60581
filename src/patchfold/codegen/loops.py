"""Identify one loop of a kernel's nest by its role and dimension."""

from typing import NamedTuple


class Loop(NamedTuple):
    role: str  # "plane", "tap", "window", or "element" for a spatial axis of the image
    dim: int  # which plane or axis

    def __repr__(self) -> str:
        return f"{self.role}{self.dim}"
