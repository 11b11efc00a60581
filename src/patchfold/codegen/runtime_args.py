"""Split a schedule into compile-time constants and run-time arguments.

A schedule is a tree of named tuples. Its planner wraps in `RuntimeArg` the numbers that should not cause a
recompile, such as the image's size. `split` takes those out, leaving a template that keys the kernel, and
`bind` gives the generator the same tree with kernel arguments in their place.
"""

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

from patchfold.codegen.loops import Loop

Tree = TypeVar("Tree")

# The commonest parts of a schedule that hold no run-time argument.
_FIXED = frozenset((int, bool, type(None), Loop))


class RuntimeArg(int):
    """A number that the kernel reads at run time."""

    __slots__ = ()


class _Slot:
    """Where a template has a run-time argument. Its number is its place among the slots, in reading order."""


_SLOT = _Slot()


def _mapped(tree: Any, leaf: type, replace: Callable[[Any, str], Any], name: str = "") -> Any:
    fields, children = getattr(tree, "_fields", None), list(tree)
    for position, child in enumerate(children):
        if isinstance(child, leaf):
            children[position] = replace(child, fields[position] if fields else name)
        elif isinstance(child, tuple):
            children[position] = _mapped(child, leaf, replace, fields[position] if fields else name)
    return tuple.__new__(type(tree) if fields else tuple, children)


def split(schedule: Tree) -> tuple[Tree, list[int]]:
    """The template and its arguments. It runs for every new image size, so a leaf costs no call."""
    arguments: list[int] = []

    def template(tree: Any) -> Any:
        children = []
        for child in tree:
            if (kind := type(child)) is RuntimeArg:
                arguments.append(int(child))
                child = _SLOT
            elif kind not in _FIXED and isinstance(child, tuple):
                child = template(child)
            children.append(child)
        return tuple.__new__(type(tree), children)

    return template(schedule), arguments


def bind(template: Tree, argument: Callable[[int, str], Any]) -> Tree:
    """The template with ``argument(position, field name)`` for each run-time argument."""
    positions = itertools.count()
    bound: Tree = _mapped(template, _Slot, lambda _, name: argument(next(positions), name))
    return bound


def fixed(schedule: Tree) -> Tree:
    """With every number compiled in."""
    known: Tree = _mapped(schedule, RuntimeArg, lambda number, _: int(number))
    return known


def describe(schedule: Any) -> str:
    """A schedule for people, one field a line."""
    lines = [f"schedule: {type(schedule).__name__}"]
    for name, value in schedule._asdict().items():
        entries = value if type(value) is tuple and value else (value,)
        lines += [f"  {name}: {entry}" for entry in entries]
    return "\n".join(lines)
