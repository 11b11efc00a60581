"""The whole problem before it is tiled: each operand's dimensions in memory order."""

import math
from typing import NamedTuple

from patchfold.codegen.loops import Loop
from patchfold.codegen.walks import Lattice
from patchfold.operators.columns import loops
from patchfold.operators.columns.gpu.tuning import SECTOR
from patchfold.operators.columns.problem import Problem

ROLES = {"image": ("plane", "element"), "cols": ("plane", "tap", "window")}


class LayoutDimension(NamedTuple):
    loop: Loop
    size: int
    stride: int  # in elements, as all below
    joins: bool = True  # It may be part of a run.


class Layout(NamedTuple):
    name: str
    itemsize: int
    start: int  # its address, as far as that is known
    extent: int
    strides: tuple[tuple[Loop, int], ...]
    dimensions: tuple[LayoutDimension, ...]  # fastest first
    grain: int  # what the skewed axes move a box by a multiple of


class Whole:
    def __init__(self, problem: Problem, skewed: tuple[int, ...] = ()) -> None:
        """``skewed`` are some axes of a col2im; see `Tiled`."""
        self.problem, self.folds, self.skewed = problem, problem.folds, skewed
        self.source, self.result = (self._layout(name) for name in list(ROLES)[:: -1 if self.folds else 1])
        self.sector = SECTOR // self.result.itemsize
        self.sizes = {each.loop: each.size for each in self.result.dimensions}
        # What tiles advance by a multiple of: those of a col2im then all lie alike among the windows.
        self.units = dict.fromkeys(self.sizes, 1)
        self.phases: dict[Loop, int] = {}
        for dim, (axis, *_) in enumerate(problem.spans if self.folds else ()):
            if dim in skewed:
                self.phases[Loop("phase", dim)] = min(axis.stride, axis.size)
            else:
                self.units[Loop("element", dim)] = axis.stride

    def behind(self, loop: Loop) -> list[Loop]:
        """The result's loops that a loop of either operand grows with."""
        roles = ("element",) if self.folds else ("tap", "window")
        return [loop] if loop in self.sizes else [Loop(role, loop.dim) for role in roles]

    def _layout(self, name: str) -> Layout:
        operand, (sizes, steps) = getattr(self.problem, name), self.problem.dimensions(name)
        itemsize = operand.dtype.itemsize
        strides = dict(
            zip(loops.loops_of(self.problem, *ROLES[name]), (step // itemsize for step in steps), strict=True)
        )
        plain = list(map(LayoutDimension, strides, sizes, strides.values()))
        moving = [each for each in plain if each.loop.role != "plane" and each.loop.dim in self.skewed]
        found = [self._skewed(each, strides) if each in moving else each for each in plain]
        return Layout(
            name=name,
            itemsize=itemsize,
            start=(operand.misalignment + operand.offset) // itemsize,
            extent=1 + sum((each.size - 1) * each.stride for each in plain),
            strides=tuple(strides.items()),
            dimensions=tuple(
                sorted(found, key=lambda each: (not each.joins, abs(each.stride) * (each.size > 1)))
            ),
            grain=math.gcd(*(each.stride for each in moving)),
        )

    def _skewed(self, plain: LayoutDimension, strides: dict[Loop, int]) -> LayoutDimension:
        (loop, size, stride, _), axis = plain, self.problem.spans[plain.loop.dim].axis
        if loop.role == "element":
            return LayoutDimension(loop, -(-size // axis.stride), stride * axis.stride, axis.stride == 1)
        if loop.role == "window":  # A tile takes as many as it has elements, and so never just all.
            return plain._replace(size=size + axis.size)
        lattice = Lattice.of(axis.kernel, axis.stride, axis.dilation, axis.windows)
        step = lattice.tap_step * stride - lattice.window_step * strides[Loop("window", loop.dim)]
        assert isinstance(step, int)
        return LayoutDimension(loop, lattice.most, step, joins=False)
