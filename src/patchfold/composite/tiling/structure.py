"""Several arrays in a tuple or a dict, and options that are given once or for each of them."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from patchfold.core.errors import GeometryError

Fit = TypeVar("Fit")


class Structure(NamedTuple):
    kind: type | None = None  # None for one array on its own
    keys: tuple[Hashable, ...] = (0,)

    @staticmethod
    def of(value: Any) -> "Structure":
        if isinstance(value, dict):
            return Structure(dict, tuple(value))
        if not isinstance(value, (tuple, list)):
            return _ONE
        kind = type(value) if hasattr(value, "_make") else list if isinstance(value, list) else tuple
        return Structure(kind, tuple(range(len(value))))

    def __str__(self) -> str:
        if self.kind is None:
            return "one array"
        return f"a {self.kind.__name__} of {list(self.keys) if self.kind is dict else len(self.keys)}"

    def matches(self, other: "Structure") -> bool:
        """A dict's order does not matter, nor the kind of a sequence."""
        mine, theirs = ((each.kind is None, each.kind is dict, set(each.keys)) for each in (self, other))
        return mine == theirs

    def leaves(self, value: Any) -> list[Any]:
        return [value] if self.kind is None else [value[key] for key in self.keys]

    def build(self, leaves: Sequence[Any]) -> Any:
        if self.kind is None:
            return leaves[0]
        if self.kind is dict:
            return dict(zip(self.keys, leaves, strict=True))
        return getattr(self.kind, "_make", self.kind)(leaves)

    def names(self, name: str) -> list[str]:
        return [name] if self.kind is None else [f"{name}[{key!r}]" for key in self.keys]

    def spread(self, option: Any, name: str, default: Any, owner: str, shared: bool = True) -> list[Any]:
        """The option for each array. A dict may leave some to the default; a ``shared`` value serves all."""
        given = Structure.of(option)
        if given.kind is None and shared:
            return [option] * len(self.keys)
        if given.kind is dict is self.kind and set(given.keys) <= set(self.keys):
            return [option.get(key, default) for key in self.keys]
        if not self.matches(given):
            raise GeometryError(f"{name} is {given} but {owner} is {self}; give them the same structure")
        return self.leaves(option)


_ONE = Structure()


def mapped(parse: Callable[[Any], Any], option: Any) -> Any:
    """An option, with each of its entries parsed."""
    structure = Structure.of(option)
    return structure.build([parse(leaf) for leaf in structure.leaves(option)])


def only_fit(readings: Iterable[Callable[[], Fit]], ambiguous: str) -> Fit:
    """The one reading of some input that raises no error. If all do, the first one's."""
    fits, errors = list[Fit](), list[GeometryError]()
    for reading in readings:
        try:
            fits.append(reading())
        except GeometryError as error:
            errors.append(error)
    if not fits:
        raise errors[0]
    if any(fit != fits[0] for fit in fits):
        raise AmbiguityError(ambiguous)
    return fits[0]


class AmbiguityError(GeometryError):
    """Input fits two readings."""
